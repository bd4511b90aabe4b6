"""Change and peak over short, nested stretches of code. Far finer than a cell's gauge, and far slower."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbmem.adapters import tensors
from nbmem.meters import cuda, host, malloc

_INTERVAL = 0.002  # seconds
_SMALL_OBJECT = 56  # bytes, on average: Python keeps these apart from malloc, and only counts them


def levels() -> dict[str, int]:
    """What is allocated. Unlike the resident size, it falls on each free and rises on each reuse."""
    in_use = malloc.in_use()
    ram = host.resident() if in_use is None else in_use + _SMALL_OBJECT * sys.getallocatedblocks()
    return {"cpu": ram, **{f"cuda:{index}": each.allocated for index, each in cuda.counters().items()}}


@dataclass(eq=False)
class Stretch:
    start: dict[str, int]
    highest: dict[str, int]

    def above_start(self, figures: dict[str, int]) -> dict[str, int]:
        return {device: level - self.start.get(device, 0) for device, level in figures.items()}


class Closeup:
    def __init__(self) -> None:
        if tensors.loaded_torch():  # or the first operator would import it, and be charged for that
            importlib.import_module("torch._dynamo")
        self.open: list[Stretch] = []
        self.latest = levels()

    def begin(self) -> Stretch:
        self.open.append(Stretch(self.latest, self.latest))
        return self.open[-1]

    def read(self) -> None:
        """On the thread that is being measured."""
        self.latest = self._sample()

    def _sample(self) -> dict[str, int]:
        stretches, now = list(self.open), levels()
        for each in stretches:
            each.highest = {device: max(level, each.highest.get(device, 0)) for device, level in now.items()}
        return now

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Samples after each of torch's operators, and on a thread for NumPy and the like."""
        done = threading.Event()

        def keep_sampling() -> None:
            while not done.wait(_INTERVAL):
                with contextlib.suppress(RuntimeError, LookupError, AttributeError):  # CUDA is starting
                    self._sample()

        thread = threading.Thread(target=keep_sampling, name="nbmem close-up", daemon=True)
        thread.start()
        try:
            with self._after_each_operator():
                self.read()
                yield
        finally:
            done.set()
            thread.join()

    def _after_each_operator(self) -> Any:
        torch = tensors.loaded_torch()
        if torch is None:
            return contextlib.nullcontext()
        sample = self._sample

        class Sampling(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[name-defined,misc]
            def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = func(*args, **(kwargs or {}))
                sample()
                return result

        return Sampling()
