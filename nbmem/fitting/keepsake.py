"""Puts everything that a trial changes back as it was. This module imports torch."""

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
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import torch

from nbmem.adapters import models, tensors
from nbmem.cleaning import folder, streams
from nbmem.fitting.trace import storages_in
from nbmem.heap import census, inert

_CONTAINERS = (OrderedDict, dict, list, deque, set)
_LONG = 10_000  # a longer container is copied, but not searched
_MOST_ITEMS = 3_000_000
_GENERATORS = (
    ("torch", "Generator"),
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
)


class Contents:
    """Storages that were about to be overwritten: in RAM while that is plentiful, and then on disk."""

    def __init__(self, ram_allowance: int, undo_folder: str) -> None:
        self._allowance, self._undo_folder = ram_allowance, undo_folder
        self._folder: Path | None = None
        self._in_ram, self._on_disk = io.BytesIO(), None
        self._saved: dict[int, tuple[Any, IO[bytes], int, int]] = {}

    def protect(self, storage: Any) -> None:
        if id(storage) in self._saved or tensors.StorageReader().extent(storage) is None:
            return
        file = self._in_ram if self._in_ram.tell() + storage.nbytes() <= self._allowance else self._disk()
        start = file.tell()
        with tensors.quietly(), tensors.plainly():
            streams.write_storage(file, storage, lambda _: None)
        file.flush()
        self._saved[id(storage)] = storage, file, start, storage.nbytes()

    def _disk(self) -> IO[bytes]:
        if self._on_disk is None:
            self._folder = folder.create(self._undo_folder)
            self._on_disk = tempfile.TemporaryFile(dir=self._folder)  # type: ignore[assignment]  # noqa: SIM115
        assert self._on_disk is not None
        return self._on_disk

    def restore(self) -> None:
        with tensors.quietly(), tensors.plainly():
            for storage, file, start, nbytes in self._saved.values():
                file.seek(start)
                if storage.nbytes() != nbytes:
                    storage.resize_(nbytes)
                streams.read_into(file, storage, lambda _: None)
        self._saved.clear()
        self._in_ram = io.BytesIO()
        if self._on_disk is not None and self._folder:
            with contextlib.suppress(OSError):
                self._on_disk.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._on_disk = None


class Keepsake:
    """The Python side: containers, attributes, gradients and random state.

    It covers what has a `state_dict`, the user's own classes, and built-in containers. Other libraries'
    objects are left alone, since winding back a loader or a logger would break it.
    """

    def __init__(self, namespace: dict[str, Any], roots: Iterable[object]) -> None:
        self._user_module = namespace.get("__name__")
        self._copies: list[tuple[Any, Any, list[Any]]] = [(namespace, dict, list(namespace.items()))]
        self._generators: list[tuple[Any, Any]] = []
        self._cells: list[tuple[types.CellType, object]] = []
        self._seen = {id(namespace)}
        classes = (
            torch.nn.Module,
            torch.optim.Optimizer,
            torch.optim.lr_scheduler.LRScheduler,
            torch.amp.GradScaler,
        )
        self.stateful = census.instances(inert.subclasses(*classes))
        self._search([*self.stateful, *roots])
        everything = census.instances(inert.subclasses(torch._C.TensorBase))
        with tensors.quietly():
            leaves = [
                each for each in everything if tensors.is_leaf(each) and tensors.field(each, "requires_grad")
            ]
            self._leaves = [(each, tensors.field(each, "data"), tensors.grad(each)) for each in leaves]
            frozen = [
                each
                for each in everything
                if models.is_parameter(each) and not tensors.field(each, "requires_grad")
            ]
            self._frozen = [(each, tensors.field(each, "data"), tensors.grad(each)) for each in frozen]
            self._versions = [
                (each, tensors.field(each, "_version")) for each in leaves if not each.is_inference()
            ]
        self.existing = dict.fromkeys(map(id, held := list(storages_in(everything))), "other")
        self._held = held  # so that no new storage gets one of those ids
        for role, found in roles_in(self.stateful):
            self.existing.update((id(each), role) for each in storages_in(found))
        self._random = _random_state()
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
        with tensors.quietly():
            for requires_grad, group in ((True, self._leaves), (False, self._frozen)):
                for tensor, data, grad in group:
                    _put_back(tensor, data, grad, requires_grad)
            for tensor, version in self._versions:  # or a graph that awaits its backward would refuse it
                _set_version(tensor, version)
        for generator, state in [*self._generators, *self._random]:
            _set_state(generator, state)
        torch.set_grad_enabled(self._is_grad_enabled)

    def _search(self, waiting: list[Any]) -> None:
        copied = 0
        for obj in waiting:
            if id(obj) in self._seen or copied > _MOST_ITEMS:
                continue
            self._seen.add(id(obj))
            base: Any = next((base for base in _CONTAINERS if inert.is_a(obj, base)), None)
            if base:
                items = _items(obj, base)
                self._copies.append((obj, base, items))
                copied += len(items)
                inner = (value for _, value in items) if issubclass(base, dict) else items
                waiting += inner if len(items) <= _LONG else ()
            elif type(obj) is tuple and len(obj) <= _LONG:
                waiting += obj
            elif any(models.is_instance(obj, *name) for name in _GENERATORS):
                with contextlib.suppress(NotImplementedError):  # SystemRandom has no state
                    self._generators.append((obj, _get_state(obj)))
            elif type(obj) is types.FunctionType and obj.__module__ == self._user_module:
                for cell in obj.__closure__ or ():
                    with contextlib.suppress(ValueError):  # it is empty
                        self._cells.append((cell, cell.cell_contents))
                        waiting.append(cell.cell_contents)
            elif type(obj) is types.MethodType:
                waiting += [obj.__self__, obj.__func__]
            elif models.is_instance(obj, "torch.utils.data", "DataLoader"):
                waiting.append(inert.attribute(obj, "generator"))
            elif self._has_state(obj):
                waiting.append(inert.instance_vars(obj))

    def _has_state(self, obj: object) -> bool:
        if inert.is_a(obj, (type, types.ModuleType)):
            return False
        is_users = inert.class_module(type(obj)) == self._user_module or type(obj) is types.SimpleNamespace
        return is_users or any("state_dict" in inert.class_vars(cls) for cls in inert.class_mro(type(obj)))


def roles_in(stateful: Iterable[Any]) -> list[tuple[str, list[Any]]]:
    """The tensors of these modules and optimizers. Later roles win."""
    state, weights = [], []
    for each in stateful:
        state += [tensor for _, tensor in models.optimizer_state(each)] if models.is_optimizer(each) else []
        weights += (
            models.trained_by(each) if models.is_optimizer(each) else [t for _, t in models.own_state(each)]
        )
    with tensors.quietly():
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
    # Never emptied, since it may be the globals of code that another thread is running.
    kept = {id(key) for key, _ in items}
    for key, _ in now:
        if id(key) not in kept:
            base.__delitem__(container, key)
    for key, value in items:
        base.__setitem__(container, key, value)


def _set_version(tensor: Any, version: int) -> None:
    for arguments in (((tensor,), (version,)), (tensor, version)):  # the second is torch 2.6's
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
    found += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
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
