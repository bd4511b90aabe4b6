"""PyTorch. A tensor holds its storage, base, gradient and autograd graph in C++, unseen by the collector.

`tensors` and `autograd` have the readers that add those references to a walk. `models` takes modules and
optimizers apart, `layers` sums them up by layer, `saving` rebuilds tensors for undo, `steps` tells the
guard what an optimizer's step needs, and `loaders` gives a DataLoader its workers. `moving` moves storages
for `%mempark`, and `parked` knows which are away.
"""

from __future__ import annotations

import keyword
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from nbmem import thresholds
from nbmem.heap import Reader, batches, gc_queries, safe_access
from nbmem.heap.walk import Walk
from nbmem.libraries import DataFile, Library, Recipe, is_from
from nbmem.libraries.torch import autograd, loaders, models, saving, tensors

_KEY = re.compile(r"\['(\w+)'\]")
_UNUSED_CLASSES = "the reference count of each class that had no instance, by its id"
_SEQUENCES = ("Sequential", "ModuleList")


class Torch(Library):
    module = "torch"

    def is_imported(self) -> bool:
        return tensors.loaded_torch() is not None

    def reader_for(self, cls: type) -> Reader | None:
        torch = tensors.loaded_torch()
        if issubclass(cls, torch._C.TensorBase):
            return tensors.TensorReader(can_batch=cls is torch.Tensor)
        if issubclass(cls, torch._C.StorageBase):
            return tensors.StorageReader()
        return loaders.WorkerReader() if loaders.has_workers(cls) else autograd.reader_for(cls)

    def describe(self, obj: Any) -> str | None:
        if not (models.is_tensor(obj) and tensors.is_strided(obj)):
            return None
        dtype = str(tensors.field(obj, "dtype")).removeprefix("torch.")
        shape = "x".join(str(n) for n in tensors.field(obj, "shape"))
        return f"{dtype} tensor {shape}" if shape else f"{dtype} scalar"

    def length(self, obj: Any) -> int | None:
        return (
            int(tensors.field(obj, "numel")()) if models.is_tensor(obj) and tensors.is_strided(obj) else None
        )

    def is_opaque(self, cls: type) -> bool | None:
        is_script = safe_access.class_name(cls) in ("ScriptModule", "ScriptObject")
        return is_script if is_from(cls, "torch") else None

    def reduce(self, obj: Any, file: DataFile, lender_of: Callable[[Any], Any]) -> Recipe | None:
        if loaders.has_workers(type(obj)) and loaders.is_persistent(obj):
            return type(None), ()  # Its loader makes a new one.
        if models.is_tensor(obj):
            return saving.tensor_recipe(obj)
        return saving.storage_recipe(obj, file, lender_of(obj)) if tensors.is_storage(obj) else None

    def unnamed_objects(self, walk: Walk, notes: dict[str, Any]) -> Iterator[object]:
        if walk.skipped:  # The budget has run out, so it cannot cover a list of every tensor.
            return
        torch, known = tensors.loaded_torch(), len(walk.extents)
        yield from _instances(walk, notes, torch.Tensor, torch.UntypedStorage)
        walk.drain()
        new_bytes = sum(each.nbytes for each in islice(walk.extents.values(), known, None))
        if new_bytes >= thresholds.WORTH_EXPLAINING:
            # Starting from whole models saves the backward walk many passes over the heap.
            yield from _instances(walk, notes, torch.nn.Module, torch.optim.Optimizer)

    def path_cost(self, obj: Any) -> float | None:
        """A model's own path to a weight reads better than an optimizer's or a graph's, however long."""
        if models.is_module(obj):
            return 0.1
        if models.is_optimizer(obj):
            return 8
        if safe_access.is_a(obj, dict) and models.is_tensor(next(iter(dict.keys(obj)), None)):
            return 4  # Python has no way to spell a tensor as a key.
        if models.is_tensor(obj):
            return 1 if tensors.grad_fn(obj) is None else 8
        return None

    def shorten_path(self, root: str, objects: list[Any], steps: list[str], at: int, holder: Any) -> None:
        if steps[at][1:] in models.MEMBER_TABLES and models.is_module(holder):
            _as_member(holder, steps, at)
        elif steps[at] == ".state" and models.is_optimizer(holder) and steps[at + 1].startswith(" -> value"):
            optimizer = root + "".join(steps[:at])
            if " " not in optimizer and (parameter := _path_to_parameter(holder, objects[at + 2])):
                steps[at + 1] = f"[{optimizer}{parameter}]"

    def while_reading(self) -> AbstractContextManager[object]:
        return tensors.no_overrides()

    def after_walk(self, walk: Walk, first: int) -> None:
        autograd.protect_deep_graphs(walk, first)


def _instances(walk: Walk, notes: dict[str, Any], *bases: type) -> list[object]:
    """The instances of these classes and their subclasses that are in no batch.

    Each class slows the search down, so one that had no instance is skipped until its reference count
    changes, as it does with each new instance.
    """
    classes, unused = safe_access.subclasses(*bases), notes.setdefault(_UNUSED_CLASSES, {})
    counts = {key: sys.getrefcount(cls) for key, cls in classes.items()}
    found = gc_queries.instances({key: cls for key, cls in classes.items() if unused.get(key) != counts[key]})
    used = set(map(id, map(type, found)))
    unused.update((key, None if key in used else count) for key, count in counts.items())
    return batches.not_in_batches(walk, found)


def _as_member(module: object, steps: list[str], at: int) -> None:
    """Rewrite `._modules['fc']` as `.fc`, and `._modules['0']` as `[0]`."""
    key = _KEY.fullmatch(steps[at + 1])
    is_sequence = any(safe_access.is_instance(module, "torch.nn", name) for name in _SEQUENCES)
    if key and key[1].isidentifier() and not keyword.iskeyword(key[1]):
        steps[at : at + 2] = "", f".{key[1]}"
    elif key and steps[at] == "._modules" and is_sequence:
        names = [name for name, _ in models.table(module, "_modules")]
        steps[at : at + 2] = "", f"[{names.index(key[1])}]"


def _path_to_parameter(optimizer: object, state: object) -> str | None:
    parameter = next((key for key, entry in models.table(optimizer, "state") if entry is state), None)
    for number, group in enumerate(models.parameter_groups(optimizer)):
        for position, each in enumerate(group):
            if each is parameter:
                return f".param_groups[{number}]['params'][{position}]"
    return None
