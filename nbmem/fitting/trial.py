"""Runs the user's training code at one batch size, ends it early, and leaves no trace. It imports torch."""

from __future__ import annotations

import contextlib
import gc
import io
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nbmem.cleaning.apply import uninterrupted
from nbmem.fitting.extrapolate import Allocation
from nbmem.fitting.keepsake import Contents, Keepsake, roles_in
from nbmem.fitting.trace import Trace, TrialOver, storages_in
from nbmem.heap import census, inert


@dataclass
class Subject:
    """The code to try, and where its state is."""

    step: Callable[[int], object]
    namespace: dict[str, Any]
    roots: list[object]
    contents: Contents
    unguarded: Callable[[], Any]


@dataclass
class Outcome:
    allocations: list[Allocation]
    used: Counter[str]  # bytes from before that are in `allocations`, or that a real run would have replaced
    steps: int
    is_cut_short: bool


def run(subject: Subject, batch_size: int) -> Outcome:
    keepsake = Keepsake(subject.namespace, subject.roots)
    trace, steps = Trace(keepsake.existing, subject.contents.protect), Counter[int]()
    stepping: list[int] = []

    def before_step(optimizer: Any, *_: object) -> None:
        stepping.append(id(optimizer))

    def after_step(optimizer: Any, *_: object) -> None:
        del stepping[stepping.index(id(optimizer)) :]
        if stepping:  # a subclass or a wrapper is still in its own `step`
            return
        _label(trace, [optimizer])
        trace.note_step()
        steps[id(optimizer)] += 1
        if steps[id(optimizer)] == 2:
            raise TrialOver

    old_gradients: list[tuple[Any, Any]] = []
    used: Counter[str] = Counter()
    try:
        old_gradients = keepsake.set_gradients_aside()
        with (
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(after_step),
            _no_checkpoints(lambda: bool(steps)),
            _eager(),
        ):
            _until_over(trace, subject.step, batch_size)
            # Only a second step shows a forward pass with the optimizer's state in place.
            if steps and max(steps.values()) == 1 and steps.keys() <= set(map(id, keepsake.stateful)):
                _until_over(trace, subject.step, batch_size)
        _label(trace, census.instances(inert.subclasses(torch.nn.Module)), only_if_used=True)
        for tensor, grad in old_gradients:
            if trace.has_used(tensor):
                used.update({str(each.device): each.nbytes() for each in storages_in(grad)})
        for each in trace.allocations:
            used[each.device] += each.nbytes * (each.step < 0)
        return Outcome(trace.finish(), used, trace.steps, trace.is_cut_short)
    finally:
        with uninterrupted(), subject.unguarded():
            subject.contents.restore()
            keepsake.restore()
            del keepsake, old_gradients
            gc.collect(1)


def _label(trace: Trace, stateful: list[Any], only_if_used: bool = False) -> None:
    for role, found in roles_in(stateful):
        trace.label(role, [each for each in found if not only_if_used or trace.has_used(each)])


def _until_over(trace: Trace, step: Callable[[int], object], batch_size: int) -> None:
    try:
        with trace:
            step(batch_size)
    except TrialOver as over:
        traceback.clear_frames(over.__traceback__)


@contextlib.contextmanager
def _no_checkpoints(has_stepped: Callable[[], bool]) -> Iterator[None]:
    """Saving ends the trial, or before the first step goes nowhere.

    What is replaced are the helpers that `save` looks up on each call, which also covers
    `from torch import save`.
    """

    def diverted(open_file: Callable[..., Any]) -> Callable[..., Any]:
        def opener(file: object, *mode: str) -> Any:
            if isinstance(file, io.BytesIO) or (mode and "r" in mode[0]):
                return open_file(file, *mode)
            if has_stepped():
                raise TrialOver
            return open_file(_Nowhere(), *mode)

        return opener

    def end_trial(*_: object, **__: object) -> None:
        if has_stepped():
            raise TrialOver

    with contextlib.ExitStack() as stack:
        for name in ("_open_zipfile_writer", "_open_file_like"):
            stack.enter_context(
                mock.patch.object(torch.serialization, name, diverted(getattr(torch.serialization, name)))
            )
        for module, name in (
            ("safetensors.torch", "serialize_file"),
            ("transformers.modeling_utils", "PreTrainedModel"),
        ):
            if found := inert.loaded(module, name):
                owner, attribute = (
                    (found, "save_pretrained") if isinstance(found, type) else (sys.modules[module], name)
                )
                stack.enter_context(mock.patch.object(owner, attribute, end_trial))
        yield


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


def _eager() -> Any:
    """Compiled code hides its operators, and would be compiled again for each size."""
    is_possible = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if is_possible else contextlib.nullcontext()
