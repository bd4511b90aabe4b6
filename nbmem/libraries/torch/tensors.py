"""Tensors and storages. Read them inside `no_overrides()`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from gc import get_referents
from itertools import compress, filterfalse, repeat
from typing import Any, NamedTuple

from nbmem.devices.host import malloc
from nbmem.heap import LARGE_BUFFER, Allocation, Batch, Extent, Reader, no_address, safe_access
from nbmem.heap.walk import classes_of
from nbmem.libraries.torch import parked

BASE_STEP = "._base"  # How a path goes from a view to its base.
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("torch.sparse_csr", "torch.sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("torch.sparse_csc", "torch.sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}


_is_something = functools.partial(operator.is_not, None)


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

    def batchable(self, objects: list[Any], bases: Container[int] | None) -> list[Any]:
        """Attributes, hooks and unusual layouts take a node."""
        tensor, strided = sys.modules["torch"]._C.TensorBase, sys.modules["torch"].strided
        if _have_attributes(objects):
            objects = [each for each in objects if not _have_attributes([each])]
        is_strided = map(operator.is_, map(tensor.layout.__get__, objects), repeat(strided))
        objects = list(filterfalse(tensor.retains_grad.__get__, compress(objects, is_strided)))
        if bases is not None and any(map(_is_something, map(self._base, objects))):
            return [
                each
                for each, base in zip(objects, map(self._base, objects), strict=True)
                if base is None or (id(base) in bases and not field(each, "requires_grad"))
            ]
        return objects

    def children(self, objects: list[Any]) -> list[Any]:
        try:
            nodes = list(map(self._grad_fn, objects))
            leaves = compress(objects, map(operator.is_, nodes, repeat(None)))
            found = [*nodes, *map(self._base, objects), *map(self._grad, leaves)]
            return [*filter(_is_something, found), *map(self._storage, objects)]
        except RuntimeError:  # See `grad_fn`.
            return [child for each in objects for _, child in self.hidden_edges(each)]

    def native_holders_of_each(self, objects: list[Any]) -> Iterable[int]:
        own, counts = 1 + calibration().tensor, map(sys.modules["torch"]._C.TensorBase._use_count, objects)
        return [n - own if n > 1 else 0 for n in counts]

    def start(self, obj: Any) -> int | None:
        try:
            has_memory = StorageReader().extent(field(obj, "untyped_storage")())
            return int(field(obj, "data_ptr")()) if has_memory else None
        except RuntimeError:
            return None


def _have_attributes(objects: list[Any]) -> bool:
    """Otherwise the collector sees only their class, and sometimes their `grad_fn` or an empty dict."""
    others = filter(functools.partial(operator.is_not, type(objects[0])), get_referents(*objects))
    held = [each for each in others if type(each) is not dict or each]
    return not all(map(is_node_class, classes_of(held).values()))


def is_node_class(cls: type) -> bool:
    """Whether its instances are autograd nodes."""
    if safe_access.is_heap_type(cls):
        return issubclass(cls, sys.modules["torch"]._C._FunctionBase)
    return {"next_functions", "register_prehook"}.issubset(safe_access.class_vars(cls))


class StorageReader(Reader):
    overhead = 100

    def __init__(self) -> None:
        self._base = sys.modules["torch"]._C.StorageBase
        self._device = self._base.device.__get__
        self.can_batch = hasattr(sys.modules["torch"]._C, "_storage_Use_Count")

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

    def batchable(self, objects: list[Any], bases: Container[int] | None) -> list[Any]:
        """Those that are small, and have their own memory."""
        base = self._base
        objects = list(filterfalse(base._get_filename, filter(base.resizable, objects)))
        if max(map(base.nbytes, objects), default=0) >= LARGE_BUFFER:
            objects = [each for each in objects if base.nbytes(each) < LARGE_BUFFER]
        return [each for each in objects if id(each) not in parked.marks] if parked.marks else objects

    def native_holders_of_each(self, objects: list[Any]) -> Iterable[int]:
        own, count_of = 1 + calibration().storage, sys.modules["torch"]._C._storage_Use_Count
        return [n - own if n > 1 else 0 for n in map(count_of, map(self._base._cdata.__get__, objects))]

    def memory_of(self, objects: list[Any]) -> Iterator[Allocation]:
        objects = list(filter(self._base.nbytes, objects))
        devices = list(map(self._device, objects))
        for device in dict.fromkeys(devices):
            here = list(compress(objects, map(device.__eq__, devices)))
            if one := self.extent(middle := here[len(here) // 2]):
                parts = () if one.device == "cpu" else tuple(map(self._base.data_ptr, here))
                nbytes = sum(map(self._base.nbytes, here))
                extent = Extent(one.device, no_address(middle), nbytes, own=True, parts=parts)
                yield Allocation(self.noun, extent, len(here), (middle, one))


def results_in(batch: Batch) -> list[Any]:
    """The members that have an autograd graph."""
    is_tensor = map(operator.is_, map(type, batch.members), repeat(sys.modules["torch"].Tensor))
    return list(filterfalse(_getter("is_leaf"), compress(batch.members, is_tensor)))


def shown_by_device(obj: Any) -> Counter[str]:
    """The size that a copy would have, of a tensor or of the results in a batch."""
    if type(obj) is not Batch:
        return Counter({device_name(field(obj, "device")): shown_bytes(obj)})
    results, found = results_in(obj), Counter[str]()
    devices = list(map(_getter("device"), results))
    for device in set(devices):
        found[device_name(device)] += sum(
            map(_getter("nbytes"), compress(results, map(device.__eq__, devices)))
        )
    return found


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
