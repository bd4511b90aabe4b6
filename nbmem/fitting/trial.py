"""Runs the user's training code at one batch size, ends it early, and notes each storage's lifetime."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from nbmem.devices import Backend
from nbmem.devices import registry as backends
from nbmem.errors import NbmemError, uninterrupted
from nbmem.fitting.backup import StorageBackup, TrainingStateBackup, roles_in, storages_in
from nbmem.fitting.prediction import Allocation
from nbmem.heap import gc_queries, safe_access
from nbmem.libraries.torch import tensors

_MOST_OPERATORS = 200_000  # A trial ends after this many operators with no optimizer step.
_UNDECLARED_WRITES = ("running_mean", "running_var", "running_min", "running_max")


@dataclass
class TrainingCode:
    """The code to try, and where its state is."""

    step: Callable[[int], object]
    namespace: dict[str, Any]
    roots: list[object]
    contents: StorageBackup
    unguarded: Callable[[], Any]


@dataclass
class Outcome:
    allocations: list[Allocation]
    used: Counter[str]  # bytes from before that are in `allocations`, or that a real run would have replaced
    steps: int
    is_cut_short: bool


def backend_of(device: str) -> Backend:
    """That of an accelerator which a buffer is on. It refuses one whose room cannot be measured."""
    backends.note_in_use([device])
    backend = backends.backend_of(device)
    if backend is None or backend.free(device) is None:
        raise NbmemError(f"nbmem cannot tell how much room {device} has, so it cannot tell what fits there.")
    return backend


def run_trial(code: TrainingCode, batch_size: int) -> Outcome:
    backup = TrainingStateBackup(code.namespace, code.roots)
    trace, steps = Trace(backup.existing, code.contents.protect), Counter[int]()
    stepping: list[int] = []

    def before_step(optimizer: Any, *_: object) -> None:
        stepping.append(id(optimizer))

    def after_step(optimizer: Any, *_: object) -> None:
        del stepping[stepping.index(id(optimizer)) :]
        if stepping:  # A subclass or a wrapper is still in its own `step`.
            return
        _label(trace, [optimizer])
        trace.note_step()
        steps[id(optimizer)] += 1
        if steps[id(optimizer)] == 2:
            raise TrialOver

    old_gradients: list[tuple[Any, Any]] = []
    used: Counter[str] = Counter()
    try:
        old_gradients = backup.set_gradients_aside()
        with (
            register_optimizer_step_pre_hook(before_step),
            register_optimizer_step_post_hook(after_step),
            _no_checkpoints(lambda: bool(steps)),
            _eager(),
        ):
            _run_until_over(trace, code.step, batch_size)
            # Only a second step shows a forward pass with the optimizer's state in place.
            if steps and max(steps.values()) == 1 and steps.keys() <= set(map(id, backup.stateful)):
                _run_until_over(trace, code.step, batch_size)
        _label(trace, gc_queries.instances(safe_access.subclasses(torch.nn.Module)), only_if_used=True)
        for tensor, grad in old_gradients:
            if trace.has_used(tensor):
                used.update({str(each.device): each.nbytes() for each in storages_in(grad)})
        for each in trace.allocations:
            used[each.device] += each.nbytes * (each.step < 0)
        return Outcome(trace.finish(), used, trace.steps, trace.is_cut_short)
    finally:
        with uninterrupted(), code.unguarded():
            code.contents.restore()
            backup.restore()
            del backup, old_gradients
            gc.collect(1)


def _label(trace: Trace, stateful: list[Any], only_if_used: bool = False) -> None:
    for role, found in roles_in(stateful):
        trace.label(role, [each for each in found if not only_if_used or trace.has_used(each)])


def _run_until_over(trace: Trace, step: Callable[[int], object], batch_size: int) -> None:
    try:
        with trace:
            step(batch_size)
    except TrialOver as over:
        traceback.clear_frames(over.__traceback__)
    if trace.refusal:
        raise NbmemError(trace.refusal)


@contextlib.contextmanager
def _no_checkpoints(has_stepped: Callable[[], bool]) -> Iterator[None]:
    """Saving a checkpoint ends the trial. Before the first optimizer step, it writes nothing instead.

    It patches the helpers that `torch.save` looks up on each call, so it covers `from torch import save`.
    """

    def end_if_stepped(*_: object, **__: object) -> None:
        if has_stepped():
            raise TrialOver

    def open_nowhere(open_file: Callable[..., Any], file: object, *mode: str) -> Any:
        if isinstance(file, io.BytesIO) or (mode and "r" in mode[0]):
            return open_file(file, *mode)
        end_if_stepped()
        return open_file(_Nowhere(), *mode)

    with contextlib.ExitStack() as stack:
        for name in ("_open_zipfile_writer", "_open_file_like"):
            opener = functools.partial(open_nowhere, getattr(torch.serialization, name))
            stack.enter_context(mock.patch.object(torch.serialization, name, opener))
        if safe_access.loaded("safetensors.torch", "serialize_file"):
            module = sys.modules["safetensors.torch"]
            stack.enter_context(mock.patch.object(module, "serialize_file", end_if_stepped))
        if model_class := safe_access.loaded("transformers.modeling_utils", "PreTrainedModel"):
            stack.enter_context(mock.patch.object(model_class, "save_pretrained", end_if_stepped))
        yield


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


def _eager() -> Any:
    """Compiled code hides its operators, and would be compiled again for each size."""
    is_possible = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if is_possible else contextlib.nullcontext()


class TrialOver(BaseException):
    """Not an `Exception`, so that the user's own handlers let it through."""


class Trace(TorchDispatchMode):
    """`existing` has the roles of earlier storages, by id. `protect` gets each before it is written to."""

    def __init__(self, existing: dict[int, str], protect: Callable[[Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._existing, self._protect = existing, protect
        self._alive: dict[int, tuple[int, object]] = {}  # the place in `allocations`, and a weak reference
        self._made_here: set[int] = set()
        self._now = self._stepped_at = 0
        self.allocations: list[Allocation] = []
        self.steps = 0
        self.is_cut_short = False
        self.refusal = ""
        self._backends: dict[str, Backend] = {}  # of the accelerators that the code has used

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, origin = kwargs or {}, (str(func), _call_site())
        inputs = list(storages_in([*args, *kwargs.values()]))
        for storage in inputs:
            self._record_storage(storage, ("given to", origin))
        for position, name in _written(func):
            for storage in storages_in(args[position] if position < len(args) else kwargs.get(name)):
                if id(storage) not in self._made_here:
                    self._protect(storage)
        device = next((name for each in inputs if (name := str(each.device)) in self._backends), "cpu")
        gpu = self._backends.get(device)
        freed = gpu.freed_so_far(device) if gpu else 0
        result = func(*args, **kwargs)
        outputs = list(storages_in(result))
        self._made_here.update([id(storage) for storage in outputs if self._record_storage(storage, origin)])
        if "convolution" in origin[0]:
            # oneDNN works on reordered copies. cuDNN takes what room there is, and makes do with less.
            scratch, most = 0 if gpu else sum(each.nbytes() for each in [*inputs, *outputs]), None
        elif gpu and _sums_the_batch(func, args) and (most := gpu.most_for_a_sum(device)):
            # A sum over the batch, as for a bias's gradient, takes a buffer that tiny batches do without.
            scratch = 2 * args[0].numel() * args[0].element_size()
        else:
            scratch, most = gpu.freed_so_far(device) - freed if gpu else 0, None
        if scratch:
            now = self._now
            allocation = Allocation(device, scratch, "activations", self.steps, origin, now, now + 1)
            self.allocations.append(allocation._replace(is_scratch=True, most=most))
        self._now += 1
        if self._now > self._stepped_at + _MOST_OPERATORS:
            self.is_cut_short = True
            raise TrialOver
        return result

    def _record_storage(self, storage: Any, origin: Hashable) -> bool:
        """Returns whether it is new."""
        key, extent = id(storage), tensors.StorageReader().extent(storage)
        is_known = key in self._alive
        if extent is None or (is_known and self.allocations[self._alive[key][0]].nbytes == extent.nbytes):
            return False
        if is_known:  # It was resized.
            self._end(key)
        is_old = not is_known and key in self._existing
        device, nbytes = extent.device, extent.nbytes
        if device != "cpu" and device not in self._backends:
            try:
                self._backends[device] = backend_of(device)
            except NbmemError as error:  # The user's own handlers would catch it.
                self.refusal = str(error)
                raise TrialOver from None
        if is_old:
            allocation = Allocation(device, nbytes, self._existing[key], -1, key, 0, None)
        else:
            allocation = Allocation(device, nbytes, "activations", self.steps, origin, self._now, None)
        self._alive[key] = len(self.allocations), weakref.ref(storage, functools.partial(self._died, key))
        self.allocations.append(allocation)
        return not is_known and not is_old

    def _end(self, key: int) -> None:
        position, _ = self._alive.pop(key)
        allocation = self.allocations[position]
        self.allocations[position] = allocation._replace(died=max(self._now, allocation.born + 1))

    def _died(self, key: int, _: object) -> None:
        self._end(key)
        self._made_here.discard(key)

    def has_used(self, tensor: Any) -> bool:
        return any(id(storage) in self._alive for storage in storages_in(tensor))

    def label(self, role: str, found: list[Any]) -> None:
        for storage in storages_in(found):
            self._record_storage(storage, role)
            if known := self._alive.get(id(storage)):
                self.allocations[known[0]] = self.allocations[known[0]]._replace(role=role)

    def note_step(self) -> None:
        self.steps, self._stepped_at = self.steps + 1, self._now

    def finish(self) -> list[Allocation]:
        self._alive.clear()
        return self.allocations


def _sums_the_batch(func: Any, args: Any) -> bool:
    return bool(func is torch.ops.aten.sum.dim_IntList and args[1] and 0 in args[1])


@functools.cache
def _written(func: Any) -> list[tuple[int, str]]:
    """The arguments that an operator writes to. Batch norm does not declare its running statistics."""
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _UNDECLARED_WRITES
    ]


def _call_site() -> Hashable:
    """Tells a dataset's operators, whose number depends on the batch size, from the model's."""
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(("torch._dynamo", "torch._compile")):
        frame = frame.f_back
    return frame and (frame.f_code.co_name, frame.f_lineno, frame.f_globals.get("__name__"))
