"""One trial: every storage's size and lifetime, counted in operators. This module imports torch."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nbmem.adapters import tensors
from nbmem.fitting.extrapolate import Allocation
from nbmem.wording import MIB

_MOST_OPERATORS = 200_000  # with no optimizer step
_UNDECLARED_WRITES = ("running_mean", "running_var", "running_min", "running_max")


class TrialOver(BaseException):
    """Not an `Exception`, so that the user's own handlers let it through."""


def storages_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from storages_in(each)
    elif isinstance(value, torch.Tensor):
        with tensors.quietly():
            found = [each for _, each in tensors.TensorReader().storages(value)]
        yield from found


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

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, origin = kwargs or {}, (str(func), _call_site())
        inputs = list(storages_in([*args, *kwargs.values()]))
        for storage in inputs:
            self._see(storage, ("given to", origin))
        for position, name in _written(func):
            for storage in storages_in(args[position] if position < len(args) else kwargs.get(name)):
                if id(storage) not in self._made_here:
                    self._protect(storage)
        gpu = next((each.device for each in inputs if each.device.type == "cuda"), None)
        freed = _freed_so_far(gpu)
        result = func(*args, **kwargs)
        outputs = list(storages_in(result))
        self._made_here.update([id(storage) for storage in outputs if self._see(storage, origin)])
        if "convolution" in origin[0]:
            # oneDNN works on reordered copies. cuDNN takes what room there is, and makes do with less.
            scratch, most = 0 if gpu else sum(each.nbytes() for each in [*inputs, *outputs]), None
        elif gpu and func is torch.ops.aten.sum.dim_IntList and args[1] and 0 in args[1]:
            # A sum over the batch, as for a bias's gradient, takes a buffer that tiny batches do without.
            most = torch.cuda.get_device_properties(gpu).multi_processor_count * MIB
            scratch = 2 * args[0].numel() * args[0].element_size()
        else:
            scratch, most = _freed_so_far(gpu) - freed, None
        if scratch:
            lifetime = self._now, self._now + 1
            device = str(gpu or "cpu")
            self.allocations.append(
                Allocation(device, scratch, "activations", self.steps, origin, *lifetime, True, most)
            )
        self._now += 1
        if self._now > self._stepped_at + _MOST_OPERATORS:
            self.is_cut_short = True
            raise TrialOver
        return result

    def _see(self, storage: Any, origin: Hashable) -> bool:
        """Returns whether it is new."""
        key, extent = id(storage), tensors.StorageReader().extent(storage)
        is_known = key in self._alive
        if extent is None or (is_known and self.allocations[self._alive[key][0]].nbytes == extent.nbytes):
            return False
        if is_known:  # it was resized
            self._end(key)
        is_old = not is_known and key in self._existing
        if is_old:
            allocation = Allocation(extent.device, extent.nbytes, self._existing[key], -1, key, 0, None)
        else:
            allocation = Allocation(
                extent.device, extent.nbytes, "activations", self.steps, origin, self._now, None
            )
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
            self._see(storage, role)
            if known := self._alive.get(id(storage)):
                self.allocations[known[0]] = self.allocations[known[0]]._replace(role=role)

    def note_step(self) -> None:
        self.steps, self._stepped_at = self.steps + 1, self._now

    def finish(self) -> list[Allocation]:
        self._alive.clear()
        return self.allocations


def _freed_so_far(gpu: Any) -> int:
    statistics = torch.cuda.memory_stats_as_nested_dict(gpu) if gpu is not None else {}
    return int(statistics.get("requested_bytes", {}).get("all", {}).get("freed", 0))


@functools.cache
def _written(func: Any) -> list[tuple[int, str]]:
    """Batch norm updates its running statistics without declaring that it does."""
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
