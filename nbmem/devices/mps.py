"""Apple's GPU, whose memory is a part of RAM.

PyTorch does not tell whether MPS is in use. Reading any of its counters starts Metal and the allocator, which
also freezes PYTORCH_MPS_HIGH_WATERMARK_RATIO. So none is read until a tensor or an error shows that the user
has started it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil

from nbmem.devices import FailedAllocation, InRam, KnownCause, Usage, amount_in
from nbmem.devices.counters import Accelerator, ask
from nbmem.heap import safe_access
from nbmem.wording import size

_ONE_BUFFER = KnownCause(
    "too-large",
    "One tensor is larger than Metal allows for a single buffer, however much is free.",
    "No cleanup would help. Check the shapes in the failing line, or work in smaller pieces.",
)


class Mps(Accelerator):
    kind, name = "mps", "mps:0"

    def __init__(self) -> None:
        super().__init__()
        self._started_in: int | None = None  # It is a pid, since a forked child may not use Metal.

    def note_in_use(self, name: str) -> None:
        if name == self.name and self._started_in is None:
            self._started_in = os.getpid()

    def module(self) -> Any:
        return sys.modules.get("torch.mps") if self._started_in == os.getpid() else None

    def usage(self, precise: bool = False) -> dict[str, Usage]:
        if (mps := self.module()) is None:
            return {}
        used, reserved = ask(mps, "current_allocated_memory"), ask(mps, "driver_allocated_memory")
        if used is None or reserved is None:
            return {}
        return {self.name: Usage(used, None, max(used, reserved), used)}

    def limit(self, name: str) -> int | None:
        """What Metal recommends. By default PyTorch allows 1.7 times that, and the system then swaps."""
        return ask(self.module(), "recommended_max_memory") or None

    def free(self, name: str) -> int | None:
        limit, usage = self.limit(name), self.usage().get(name)
        if limit is None or usage is None:
            return None
        with contextlib.suppress(ValueError):  # A ratio of zero means no limit.
            limit = int(limit * min(1, float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "")) or 1))
        return max(0, min(limit - usage.reserved, int(psutil.virtual_memory().available)))

    def in_ram(self) -> InRam:
        return InRam(accelerators=sum(each.reserved for each in self.usage().values()))

    def save_random_state(self) -> list[Callable[[], object]]:
        return [partial(mps.set_rng_state, mps.get_rng_state())] if (mps := self.module()) else []

    def parse_oom(self, error: BaseException, text: str) -> FailedAllocation | None:
        if not safe_access.is_a(error, RuntimeError):
            return None
        if nbytes := amount_in(text, "Invalid buffer size: {}"):
            self.note_in_use(self.name)
            return FailedAllocation(self.name, nbytes, cause=_ONE_BUFFER)
        if "MPS backend out of memory" not in text:
            return None
        self.note_in_use(self.name)
        allocated, other = (
            amount_in(text, "MPS allocated: {}") or 0,
            amount_in(text, "other allocations: {}") or 0,
        )
        cap, nbytes = amount_in(text, "max allowed: {}"), amount_in(text, "Tried to allocate {}")
        free = cap and max(0, cap - allocated - other)
        cause = _outside_the_allocator(other) if other > allocated + (nbytes or 0) else None
        return FailedAllocation(self.name, nbytes, free, allocated, cap=cap, cause=cause)


def _outside_the_allocator(nbytes: int) -> KnownCause:
    return KnownCause(
        "other-library",
        f"Not tensors: Metal has {size(nbytes)} for this kernel outside PyTorch's allocator.",
        "That is likely the scratch space of Metal's own operators, or what it keeps for each new shape. "
        "Use a smaller batch, and pad batches to a few shapes. If `%memclean` does not free it, restart.",
    )
