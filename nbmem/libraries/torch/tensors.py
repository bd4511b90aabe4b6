"""Tensors and storages. Read them inside `no_overrides()`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from gc import get_referents
from itertools import chain, repeat
from typing import Any, NamedTuple

from nbmem.devices.host import malloc
from nbmem.heap import Allocation, Extent, Reader, safe_access
from nbmem.libraries.torch import parked

BASE_STEP = "._base"  # How a path goes from a view to its base.
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("torch.sparse_csr", "torch.sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("torch.sparse_csc", "torch.sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}


def loaded_torch() -> Any:
    """torch, if the user has finished importing it."""
    return sys.modules["torch"] if safe_access.loaded("torch", "optim") else None


@contextlib.contextmanager
def no_overrides() -> Iterator[None]:
    """Turn off the `__torch_function__` and `__torch_dispatch__` of subclasses and modes."""
    torch = loaded_torch()
    if torch is None:
        yield
        return
    with (
        torch._C.DisableTorchFunction(),
        getattr(torch._C, "_DisableTorchDispatch", contextlib.nullcontext)(),
    ):
        yield


@contextlib.contextmanager
def no_inference_mode() -> Iterator[None]:
    """Make ordinary tensors, even if the user has `inference_mode` on."""
    torch = loaded_torch()
    with torch.inference_mode(False) if torch else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Record a graph, even if the user has `inference_mode` or `no_grad` on."""
    with no_inference_mode(), sys.modules["torch"].enable_grad():
        yield


def field(tensor: Any, name: str) -> Any:
    """A tensor's attribute or bound method, bypassing whatever its subclass defines."""
    return _getter(name)(tensor)


@functools.cache
def _getter(name: str) -> Any:
    return getattr(sys.modules["torch"]._C.TensorBase, name).__get__


def is_storage(obj: object) -> bool:
    return safe_access.is_instance(obj, "torch._C", "StorageBase")


def base_of(tensor: Any) -> Any:
    return field(tensor, "_base")


def grad_fn(tensor: Any) -> Any:
    try:
        return field(tensor, "grad_fn")
    except RuntimeError:  # It is a view whose base was modified in place.
        return None


def is_leaf(tensor: Any) -> bool:
    try:
        return bool(field(tensor, "is_leaf"))
    except RuntimeError:  # See `grad_fn`.
        return False


def grad(tensor: Any) -> Any:
    # Asking any other tensor for its gradient gives a warning.
    return field(tensor, "grad") if is_leaf(tensor) or field(tensor, "retains_grad") else None


def is_strided(tensor: Any) -> bool:
    return str(field(tensor, "layout")) == "torch.strided" and not field(tensor, "is_nested")


@functools.cache
def device_name(device: Any) -> str:
    return "cpu" if device.type == "cpu" else str(device)


def shown_bytes(tensor: Any) -> int:
    """The size that a copy would have."""
    return int(field(tensor, "numel")() * field(tensor, "element_size")())


def has_hooks(tensor: Any) -> bool:
    """Whether a backward through it runs the user's code, or sets its `.grad` though it is not a leaf."""
    return any(field(tensor, name) for name in (*HOOK_TABLES, "retains_grad"))


class Calibration(NamedTuple):
    """How many Python references (0 or 1) an object's C++ holders share. It varies with torch's version."""

    tensor: int
    storage: int
    node: int
    malloc_is_readable: bool


@functools.cache
def calibration() -> Calibration:
    torch = loaded_torch()
    with no_overrides(), with_autograd():
        leaf = torch.empty(4096, device="cpu", dtype=torch.float32, requires_grad=True)
        result = leaf.view(-1)  # This saves nothing, so none of the user's saved-tensor hooks runs.
        storage, node = leaf.untyped_storage(), result.grad_fn
        readable = malloc.is_whole_allocation(storage.data_ptr(), storage.nbytes())
        held = [sys.getrefcount(leaf), sys.getrefcount(storage), sys.getrefcount(node)]
        del result
        node_drop = held[2] - sys.getrefcount(node)
        del node
        tensor_drop = held[0] - sys.getrefcount(leaf)
        del leaf
        return Calibration(tensor_drop, held[1] - sys.getrefcount(storage), node_drop, readable)


class TensorReader(Reader):
    overhead = 300

    def __init__(self, can_batch: bool = False) -> None:
        self.can_batch = can_batch
        # These are looked up once, since `field` would double the time that a tensor takes.
        self._base, self._grad, self._grad_fn = map(_getter, ("_base", "grad", "grad_fn"))
        self._is_mkldnn = _getter("is_mkldnn")
        self._storage = sys.modules["torch"]._C.TensorBase.untyped_storage

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        edges = [] if (base := self._base(obj)) is None else [(BASE_STEP, base)]
        try:
            node = self._grad_fn(obj)
            gradient = self._grad(obj) if node is None else grad(obj)
        except RuntimeError:  # See `grad_fn`.
            node, gradient = None, grad(obj)
        if gradient is not None:
            edges.append((".grad", gradient))
        if node is not None:
            edges.append((".grad_fn", node))
        return edges + self.storages(obj)

    def storages(self, obj: Any) -> list[tuple[str, Any]]:
        try:
            return [("", self._storage(obj))]
        except RuntimeError:  # A sparse tensor has a storage for each of its parts.
            found = []
            with contextlib.suppress(RuntimeError):
                for part in _SPARSE_PARTS.get(str(field(obj, "layout")), ()):
                    inner = field(field(obj, "data"), part)()
                    found.append((f".{part}()", field(inner, "untyped_storage")()))
            return found

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        others: int = field(obj, "_use_count")() - 1
        return others - calibration().tensor if others else 0

    def extent(self, obj: Any) -> Extent | None:
        if not self._is_mkldnn(obj):
            return None
        mkldnn = sys.modules["torch"].ops.mkldnn  # These have no storage, and their aliases cannot be seen.
        return Extent("cpu", mkldnn.data_ptr(obj), mkldnn._nbytes(obj), own=False, certain=False)

    def shown_bytes(self, obj: Any) -> int:
        return shown_bytes(obj)

    def batch(self, objects: list[Any]) -> Allocation | None:
        """Only tensors with their own storage, and no graph, gradient, base or attributes, are batched."""
        core = sys.modules["torch"]._C
        tensor, storage = core.TensorBase, core.StorageBase
        if any(map(tensor.requires_grad.__get__, objects)) or max(map(tensor._use_count, objects)) > 1:
            return None
        links = chain(map(self._base, objects), map(self._grad, objects))
        if not all(map(operator.is_, links, repeat(None))):
            return None
        if not all(map(operator.is_, get_referents(*objects), repeat(type(objects[0])))):
            return None
        try:
            storages = list(map(tensor.untyped_storage, objects))
            most_users = max(map(core._storage_Use_Count, map(storage._cdata.__get__, storages)))
        except (RuntimeError, AttributeError):  # They are sparse, or torch is older.
            return None
        others = max(map(sys.getrefcount, storages)) - max(map(sys.getrefcount, [object()]))
        if most_users > 2 or others > calibration().storage:
            return None
        first = StorageReader().extent(storages[0])
        if first is None or not first.own or not all(map(storage.resizable, storages)):
            return None
        if first.device == "cpu":
            if parked.marks and not parked.marks.keys().isdisjoint(map(id, storages)):
                return None
            if not all(map(tensor.is_cpu.__get__, objects)) or any(map(storage._get_filename, storages)):
                return None
        elif len(set(map(storage.device.__get__, storages))) > 1:
            return None
        parts = () if first.device == "cpu" else tuple(map(storage.data_ptr, storages))
        nbytes = sum(map(storage.nbytes, storages))
        extent = Extent(first.device, first.address, nbytes, own=True, parts=parts)
        members = [*objects, *storages]
        return Allocation(self.noun, extent, len(objects), members, (storages[0], first))

    def start(self, obj: Any) -> int | None:
        try:
            has_memory = StorageReader().extent(field(obj, "untyped_storage")())
            return int(field(obj, "data_ptr")()) if has_memory else None
        except RuntimeError:
            return None


class StorageReader(Reader):
    overhead = 100

    def __init__(self) -> None:
        self._base = sys.modules["torch"]._C.StorageBase
        self._device = self._base.device.__get__

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        core = sys.modules["torch"]._C
        if hasattr(core, "_storage_Use_Count"):
            others: int = core._storage_Use_Count(self._base._cdata.__get__(obj)) - 1
        else:
            others = hidden_edges_in
        return others - calibration().storage if others else 0

    def extent(self, obj: Any) -> Extent | None:
        base, name = self._base, device_name(self._device(obj))
        if name.startswith("meta"):  # Fake tensors are on this device too.
            return None
        try:
            address, nbytes = base.data_ptr(obj), base.nbytes(obj)
        except RuntimeError:  # It is a wrapper subclass, whose bytes are in the tensors that it wraps.
            return None
        if not address or not nbytes:
            return None
        # `torch.from_file` gives storages that claim to be resizable, so ask about files as well.
        own = base.resizable(obj) and not (name == "cpu" and base._get_filename(obj))
        return Extent(name, address, nbytes, own, watchable=True, parked=parked.marks.get(id(obj)))

    def start(self, obj: Any) -> int | None:
        extent = self.extent(obj)
        return extent.address if extent else None


def can_swap(tensor: Any) -> bool:
    """Whether `swap` is safe: nothing in C++ may be pointing at the tensor."""
    torch = sys.modules["torch"]
    return type(tensor) is torch.Tensor and tensor._use_count() == 1 and not weakref.getweakrefs(tensor)


def swap(tensor: Any, other: Any) -> None:
    """Give `tensor` the contents of `other`. Every reference to it, and its attributes, stay valid."""
    vars(other).update(vars(tensor))
    sys.modules["torch"].utils.swap_tensors(tensor, other)


@contextlib.contextmanager
def after_each_operator(callback: Callable[[], object]) -> Iterator[None]:
    torch = sys.modules["torch"]

    class Calling(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[name-defined,misc]
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            callback()
            return result

    with Calling():
        yield


def prepare_after_each_operator() -> None:
    """The first operator under a dispatch mode imports this, and would be charged for its memory."""
    importlib.import_module("torch._dynamo")
