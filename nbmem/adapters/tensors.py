"""Readers for tensors, storages and autograd nodes. Use them inside `quietly()`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbmem.adapters import deep_graphs, old_saved
from nbmem.heap import inert
from nbmem.heap.terms import Extent, Reader
from nbmem.heap.walk import Walk
from nbmem.meters import malloc

SAVED = "_raw_saved_"
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("torch.sparse_csr", "torch.sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("torch.sparse_csc", "torch.sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}


def loaded_torch() -> Any:
    """torch, if the user has finished importing it."""
    return sys.modules["torch"] if inert.loaded("torch", "optim") else None


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Turn off the `__torch_function__` and `__torch_dispatch__` of subclasses and modes."""
    torch = loaded_torch()
    if torch is None:
        yield
        return
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Make ordinary tensors, even if the user has `inference_mode` on."""
    torch = loaded_torch()
    with torch.inference_mode(False) if torch else contextlib.nullcontext():
        yield


def field(tensor: Any, name: str) -> Any:
    """A tensor's attribute or bound method, bypassing whatever its subclass defines."""
    return _getter(name)(tensor)


@functools.cache
def _getter(name: str) -> Any:
    return getattr(sys.modules["torch"]._C.TensorBase, name).__get__


def grad_fn(tensor: Any) -> Any:
    try:
        return field(tensor, "grad_fn")
    except RuntimeError:  # a view whose base was modified in place
        return None


def is_leaf(tensor: Any) -> bool:
    try:
        return bool(field(tensor, "is_leaf"))
    except RuntimeError:  # as in `grad_fn`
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


def sequence_number(node: Any) -> int:
    """The order in which a thread made its autograd nodes."""
    base = sys.modules["torch"]._C._FunctionBase
    return int((base if inert.is_a(node, base) else type(node))._sequence_nr(node))


def has_hooks(tensor: Any) -> bool:
    """Whether a backward through it runs the user's code, or leaves it a `.grad` though it is no leaf."""
    return any(field(tensor, name) for name in (*HOOK_TABLES, "retains_grad"))


def leaf_of(node: Any) -> Any:
    """The tensor whose `.grad` an autograd node adds to, or None."""
    return node.variable if inert.type_name(node) == "AccumulateGrad" else None


def is_users_function(node: Any) -> bool:
    """Whether an autograd node runs Python code, which may do anything. nbmem's own does nothing."""
    is_custom = inert.is_a(node, sys.modules["torch"]._C._FunctionBase)
    return is_custom and inert.type_name(node) != "GraphFreedBackward"


def can_read_saved_tensors() -> bool:
    """Older versions hide what was saved through hooks, as checkpointing does. See `old_saved`."""
    return hasattr(inert.loaded("torch._C._autograd", "SavedTensor"), "data")


class Calibration(NamedTuple):
    """Whether all the C++ holders of an object share one Python reference, which varies by version."""

    tensor: int
    storage: int
    node: int
    malloc_is_readable: bool


@functools.cache
def calibration() -> Calibration:
    torch = loaded_torch()
    with quietly(), torch.inference_mode(False), torch.enable_grad():
        leaf = torch.empty(4096, device="cpu", dtype=torch.float32, requires_grad=True)
        result = leaf.view(-1)  # saves nothing, so no saved-tensor hook of the user's runs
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
    def __init__(self) -> None:
        # Looked up once: `field` would double the time that a tensor takes.
        self._base, self._grad, self._grad_fn = map(_getter, ("_base", "grad", "grad_fn"))
        self._is_mkldnn, self._storage = (
            _getter("is_mkldnn"),
            sys.modules["torch"]._C.TensorBase.untyped_storage,
        )

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        edges = [] if (base := self._base(obj)) is None else [("._base", base)]
        try:
            node = self._grad_fn(obj)
            gradient = self._grad(obj) if node is None else grad(obj)
        except RuntimeError:  # as in `grad_fn`
            node, gradient = None, grad(obj)
        if gradient is not None:
            edges.append((".grad", gradient))
        if node is not None:
            edges.append((".grad_fn", node))
        return edges + self.storages(obj)

    def storages(self, obj: Any) -> list[tuple[str, Any]]:
        try:
            return [("", self._storage(obj))]
        except (RuntimeError, NotImplementedError):
            found = []
            with contextlib.suppress(RuntimeError, NotImplementedError):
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
        mkldnn = sys.modules["torch"].ops.mkldnn  # these have no storage, and their aliases are invisible
        return Extent("cpu", mkldnn.data_ptr(obj), mkldnn._nbytes(obj), own=False, certain=False)

    def start(self, obj: Any) -> int | None:
        try:
            has_memory = StorageReader().extent(field(obj, "untyped_storage")())
            return int(field(obj, "data_ptr")()) if has_memory else None
        except (RuntimeError, NotImplementedError):
            return None


class StorageReader(Reader):
    def __init__(self) -> None:
        self._base = sys.modules["torch"]._C.StorageBase
        self._device = self._base.device.__get__

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        core = sys.modules["torch"]._C
        if hasattr(core, "_storage_Use_Count"):
            others: int = core._storage_Use_Count(core.StorageBase._cdata.__get__(obj)) - 1
        else:
            others = hidden_edges_in
        return others - calibration().storage if others else 0

    def extent(self, obj: Any) -> Extent | None:
        base, name = self._base, device_name(self._device(obj))
        if name.startswith("meta"):  # fake tensors too
            return None
        try:
            address, nbytes = base.data_ptr(obj), base.nbytes(obj)
        except RuntimeError:  # a wrapper subclass, whose bytes are in the tensors that it wraps
            return None
        if not address or not nbytes:
            return None
        # `torch.from_file` gives storages that claim to be resizable, so ask about files as well.
        own = base.resizable(obj) and not (name == "cpu" and base._get_filename(obj))
        return Extent(name, address, nbytes, own, True, True)

    def start(self, obj: Any) -> int | None:
        extent = self.extent(obj)
        return extent.address if extent else None


class NodeReader(Reader):
    """An autograd node. Saved tensors are read raw: unpacking them would rerun checkpointed code."""

    def __init__(self, cls: type, is_custom: bool) -> None:
        self._name = inert.class_name(cls)
        self._is_custom = is_custom
        fields = inert.class_vars(sys.modules["torch"]._C._FunctionBase if is_custom else cls)
        self._inputs = fields["next_functions"].__get__
        self._saved = [
            (
                f" -> {name.removeprefix(SAVED)} saved by {self._name}",
                descriptor.__get__,
                fields.get(name.removeprefix("_raw")) or fields.get("saved_tensors"),
            )
            for name, descriptor in fields.items()
            if name.startswith(SAVED)
        ]
        self._is_old = not can_read_saved_tensors()

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        edges = [(" -> parameter", obj.variable)] if self._name == "AccumulateGrad" else []
        for step, read, unpacker in self._saved:
            try:
                saved = read(obj)
                saved = saved if type(saved) is tuple else (saved,)
                if self._is_old:
                    edges += [
                        (step, each)
                        for each in old_saved.read(saved, functools.partial(unpacker.__get__, obj))
                    ]
                else:
                    for each in saved:
                        edges += (
                            (step, getattr(each, "data", None)),
                            (step, getattr(each, "unpack_hook", None)),
                        )
            except RuntimeError:  # freed by backward()
                continue
        try:  # noqa: SIM105 - `suppress` would take longer than the rest
            edges += [("", node) for node, _ in self._inputs(obj)]
        except RuntimeError:
            pass
        return [edge for edge in edges if edge[1] is not None]

    def is_spent(self, obj: Any) -> bool:
        """Whether a backward has freed what the node saved, so that another would raise."""
        for _, read, unpacker in self._saved:
            try:
                saved = read(obj)
                saved = saved if type(saved) is tuple else (saved,)
                # Only unpacking tells "freed" from "never saved", and it is harmless when nothing is there.
                if self._is_old:
                    old_saved.read(saved, functools.partial(unpacker.__get__, obj))
                elif all(each.data is None and each.unpack_hook is None for each in saved):
                    unpacker.__get__(obj)
            except RuntimeError:
                return True
        return False

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        # No count of a node's C++ holders is exposed, so take those that were seen.
        shared = self._is_custom or calibration().node
        return hidden_edges_in - int(bool(shared and hidden_edges_in)) - deep_graphs.references_to(obj)


def protect_deep_graphs(walk: Walk, first: int) -> None:
    nodes = {node for node, reader in walk.readers.items() if node >= first and type(reader) is NodeReader}
    unfinished = {node for node in nodes if node in walk.skipped or node >= len(walk.kids)}
    # Many short walks, each of the newest part of a graph, add up to a long one.
    if (unfinished or len(nodes) >= deep_graphs.STRETCH) and calibration().node:
        inputs = {
            node: [] if node in unfinished else [kid for kid in walk.kids[node] if kid in nodes]
            for node in nodes
        }
        deep_graphs.protect(walk.objects, inputs, unfinished)


def reader_for(cls: type) -> Reader | None:
    torch = loaded_torch()
    if torch is None:
        return None
    core = torch._C
    if issubclass(cls, core.TensorBase):
        return TensorReader()
    if issubclass(cls, core.StorageBase):
        return StorageReader()
    if issubclass(cls, core._FunctionBase):
        return NodeReader(cls, is_custom=True)
    is_builtin = not inert.class_flags(cls) & inert.HEAP_TYPE
    if is_builtin and {"next_functions", "register_prehook"} <= inert.class_vars(cls).keys():
        return NodeReader(cls, is_custom=False)
    return None
