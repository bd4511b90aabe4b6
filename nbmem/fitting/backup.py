"""Puts back everything that a trial changes."""

from __future__ import annotations

import contextlib
import io
import operator
import random
import shutil
import sys
import tempfile
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from nbmem.cleaning import store
from nbmem.devices.registry import BACKENDS, note_in_use
from nbmem.heap import Reader, gc_queries, safe_access
from nbmem.heap.safe_access import class_mro, class_vars, instance_vars, is_a
from nbmem.heap.walk import Policy, Walk
from nbmem.libraries import DataFile
from nbmem.libraries.torch import models, saving, tensors

_CONTAINERS = (OrderedDict, dict, list, deque, set)
_LONG = 10_000  # A longer container is copied, but not searched.
_MOST_ITEMS = 3_000_000
_GENERATORS = (
    ("torch", "Generator"),
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
)


class StorageBackup:
    """Storages that were about to be overwritten: in RAM while that is plentiful, and then on disk."""

    def __init__(self, ram_allowance: int, undo_folder: str) -> None:
        self._allowance, self._undo_folder = ram_allowance, undo_folder
        self._folder: Path | None = None
        self._in_ram = io.BytesIO()
        self._on_disk: IO[bytes] | None = None
        self._saved: dict[int, tuple[Any, IO[bytes], int, int]] = {}

    def protect(self, storage: Any) -> None:
        if id(storage) in self._saved or tensors.StorageReader().extent(storage) is None:
            return
        file = self._in_ram if self._in_ram.tell() + storage.nbytes() <= self._allowance else self._disk()
        with tensors.no_overrides(), tensors.no_inference_mode():
            start = saving.write_storage(DataFile(file), storage)
        file.flush()
        self._saved[id(storage)] = storage, file, start, storage.nbytes()

    def _disk(self) -> IO[bytes]:
        if self._on_disk is None:
            self._folder = store.create_folder(self._undo_folder)
            self._on_disk = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        return self._on_disk

    def restore(self) -> None:
        with tensors.no_overrides(), tensors.no_inference_mode():
            for storage, file, start, nbytes in self._saved.values():
                if storage.nbytes() != nbytes:
                    storage.resize_(nbytes)
                saving.read_into(DataFile(file), start, storage)
        self._saved.clear()
        self._in_ram = io.BytesIO()
        if self._on_disk is not None and self._folder:
            with contextlib.suppress(OSError):
                self._on_disk.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._on_disk = None


class TrainingStateBackup:
    """The Python side: containers, attributes, gradients and random state.

    It covers what has a `state_dict`, the user's own classes, and built-in containers. Other libraries'
    objects are left alone, since resetting a loader or a logger would break it.
    """

    def __init__(self, namespace: dict[str, Any], roots: Iterable[object]) -> None:
        self._user_module = namespace.get("__name__")
        self._copies: list[tuple[Any, Any, list[Any]]] = [(namespace, dict, list(namespace.items()))]
        self._generators: list[tuple[Any, Any]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._copied = 0
        classes = torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler
        self.stateful = gc_queries.instances(safe_access.subclasses(*classes))
        walk = Walk(Policy(_reader_unless_atom, boundaries={id(namespace)}))
        walk.add_all([*self.stateful, *roots])
        walk.drain(self._copy)
        del walk
        everything = gc_queries.instances(safe_access.subclasses(torch._C.TensorBase))
        field = tensors.field
        with tensors.no_overrides():
            leaves = [each for each in everything if tensors.is_leaf(each) and field(each, "requires_grad")]
            self._leaves = [(each, field(each, "data"), tensors.grad(each)) for each in leaves]
            parameters = filter(models.is_parameter, everything)
            frozen = [each for each in parameters if not field(each, "requires_grad")]
            self._frozen = [(each, field(each, "data"), tensors.grad(each)) for each in frozen]
            self._versions = [(each, field(each, "_version")) for each in leaves if not each.is_inference()]
        self._held = list(storages_in(everything))  # While these live, no new storage can get their ids.
        self.existing = dict.fromkeys(map(id, self._held), "other")
        for role, found in roles_in(self.stateful):
            self.existing.update((id(each), role) for each in storages_in(found))
        self._random = _random_state()
        note_in_use(tensors.device_name(each.device) for each in self._held)
        self._on_devices = [each for backend in BACKENDS for each in backend.save_random_state()]
        self._is_grad_enabled = torch.is_grad_enabled()

    def set_gradients_aside(self) -> list[tuple[Any, Any]]:
        """A trial makes its own, so that they are counted, and the user's stay as they are."""
        pairs = [(tensor, grad) for tensor, _, grad in self._leaves if grad is not None]
        for tensor, _ in pairs:
            tensor.grad = None
        return pairs

    def restore(self) -> None:
        for container, base, items in self._copies:
            _refill(container, base, items)
        for cell, value in self._cells:
            cell.cell_contents = value
        with tensors.no_overrides():
            for requires_grad, group in ((True, self._leaves), (False, self._frozen)):
                for tensor, data, grad in group:
                    _put_back(tensor, data, grad, requires_grad)
            for tensor, version in self._versions:  # A pending backward refuses a tensor whose version moved.
                _set_version(tensor, version)
        for generator, state in [*self._generators, *self._random]:
            _set_state(generator, state)
        for put_back in self._on_devices:
            put_back()
        torch.set_grad_enabled(self._is_grad_enabled)

    def _copy(self, obj: Any) -> list[Any]:
        """Note one object's state, and return the objects in it that may have state of their own."""
        base: Any = next((base for base in _CONTAINERS if is_a(obj, base)), None)
        if self._copied > _MOST_ITEMS:
            return []
        if base:
            items = _items(obj, base)
            self._copies.append((obj, base, items))
            self._copied += len(items)
            if len(items) > _LONG:
                return []
            return [value for _, value in items] if issubclass(base, dict) else items
        if type(obj) is tuple:
            return list(obj) if len(obj) <= _LONG else []
        if any(safe_access.is_instance(obj, *name) for name in _GENERATORS):
            with contextlib.suppress(NotImplementedError):  # SystemRandom has no state.
                self._generators.append((obj, _get_state(obj)))
            return []
        if type(obj) is types.FunctionType and obj.__module__ == self._user_module:
            first = len(self._cells)
            for cell in obj.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    self._cells.append((cell, cell.cell_contents))
            return [value for _, value in self._cells[first:]]
        if type(obj) is types.MethodType:
            return [obj.__self__, obj.__func__]
        if safe_access.is_instance(obj, "torch.utils.data", "DataLoader"):
            return [safe_access.attribute(obj, "generator")]
        return [instance_vars(obj)] if self._has_state(obj) else []

    def _has_state(self, obj: object) -> bool:
        if is_a(obj, (type, types.ModuleType)):
            return False
        cls = type(obj)
        is_users = safe_access.class_module(cls) == self._user_module or cls is types.SimpleNamespace
        return is_users or any("state_dict" in class_vars(each) for each in class_mro(cls))


def _reader_unless_atom(cls: type) -> Reader | None:
    return None if any(cls is each for each in safe_access.ATOMS) else Reader()


def roles_in(stateful: Iterable[Any]) -> list[tuple[str, list[Any]]]:
    """The tensors of these modules and optimizers. Later roles win."""
    state, weights = [], []
    for each in stateful:
        if models.is_optimizer(each):
            state += [tensor for _, tensor in models.optimizer_state(each)]
            weights += models.trained_by(each)
        else:
            weights += [tensor for _, tensor in models.own_state(each)]
    with tensors.no_overrides():
        gradients = list(map(tensors.grad, weights))
    return [("optimizer_state", state), ("gradients", gradients), ("weights", weights)]


def _items(container: Any, base: Any) -> list[Any]:
    return list(base.items(container) if issubclass(base, dict) else base.__iter__(container))


def _refill(container: Any, base: Any, items: list[Any]) -> None:
    now, is_dict = _items(container, base), issubclass(base, dict)
    same = (lambda a, b: a[0] is b[0] and a[1] is b[1]) if is_dict else operator.is_
    if len(now) == len(items) and all(map(same, now, items)):
        return
    if not is_dict:
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)
        return
    # A dict is never emptied, since it may be the globals of code that another thread is running.
    kept = {id(key) for key, _ in items}
    for key, _ in now:
        if id(key) not in kept:
            base.__delitem__(container, key)
    for key, value in items:
        base.__setitem__(container, key, value)


def _set_version(tensor: Any, version: int) -> None:
    for arguments in (((tensor,), (version,)), (tensor, version)):  # torch 2.6 takes the second form.
        with contextlib.suppress(AttributeError, TypeError):
            torch._C._autograd._unsafe_set_version_counter(*arguments)
            return


def _put_back(tensor: Any, data: Any, grad: Any, requires_grad: bool) -> None:
    """`model.to(...)` and some optimizers give a parameter other data without writing to the old."""
    if list(map(id, storages_in(tensor))) != list(map(id, storages_in(data))):
        tensor.grad = None
        tensor.data = data
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    if tensors.grad(tensor) is not grad:
        tensor.grad = grad


def _random_state() -> list[tuple[Any, Any]]:
    found: list[Any] = [random, torch.default_generator, *filter(None, [sys.modules.get("numpy.random")])]
    return [(each, _get_state(each)) for each in found]


def _get_state(generator: Any) -> Any:
    if hasattr(generator, "bit_generator") and not isinstance(generator, types.ModuleType):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if hasattr(generator, "bit_generator") and not isinstance(generator, types.ModuleType):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def storages_in(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for each in value:
            yield from storages_in(each)
    elif isinstance(value, torch.Tensor):
        with tensors.no_overrides():
            found = [each for _, each in tensors.TensorReader().storages(value)]
        yield from found
