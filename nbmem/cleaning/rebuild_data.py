"""Recipes for tensors, arrays and tables: views stay views, and gradients and hooks stay attached."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from nbmem.adapters import arrays, freed_graphs, models, native, tensors
from nbmem.cleaning import streams
from nbmem.cleaning.rebuild import Recipe, add_missing, recipe
from nbmem.heap import inert


class Streamed(NamedTuple):
    """Stands for the bytes of an array with no gaps, which go to the data file."""

    array: Any


def tensor_recipe(tensor: Any) -> Recipe:
    is_leaf = tensors.is_leaf(tensor)
    hooks = {name: tensors.field(tensor, name) for name in tensors.HOOK_TABLES} if is_leaf else {}
    state = (dict(inert.instance_vars(tensor)), tensors.grad(tensor) if is_leaf else None, hooks, is_leaf)
    requires_grad = is_leaf and tensors.field(tensor, "requires_grad")
    storage = dict(tensors.TensorReader().hidden_edges(tensor)).get("")
    has_memory = storage is not None and tensors.StorageReader().extent(storage) is not None
    if not (has_memory and tensors.is_strided(tensor)) or tensors.field(tensor, "is_quantized"):
        make, arguments = tensor.__reduce_ex__(4)[:2]  # sparse, nested, quantized, wrappers: torch knows how
        return recipe(make, arguments, _fill_tensor, state)
    layout = [
        tensors.field(tensor, name)() for name in ("storage_offset", "size", "stride", "is_conj", "is_neg")
    ]
    arguments = (type(tensor), storage, tensors.field(tensor, "dtype"), requires_grad, *layout)
    return recipe(_new_tensor, arguments, _fill_tensor, state)


def _new_tensor(
    cls: type,
    storage: Any,
    dtype: Any,
    requires_grad: bool,
    offset: int,
    size: Any,
    stride: Any,
    is_conj: bool,
    is_neg: bool,
) -> Any:
    torch = sys.modules["torch"]
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)
    tensor = torch.Tensor._make_subclass(cls, tensor, requires_grad)
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)
    return tensor


def _fill_tensor(tensor: Any, state: tuple[dict[str, Any], Any, dict[str, Any], bool]) -> None:
    variables, gradient, hooks, is_leaf = state
    if not is_leaf:
        freed_graphs.mark(tensors.field(tensor, "detach_")(), {"raises": True})
    inert.instance_vars(tensor).update(variables)
    for name, value in {"grad": gradient, **hooks}.items():
        if value is not None:
            getattr(sys.modules["torch"]._C.TensorBase, name).__set__(tensor, value)


def borrowed_storage_recipe(storage: Any, owner: Any) -> Recipe:
    """A storage from `from_numpy` or `frombuffer` goes on sharing the memory of its source."""
    return _storage_in, (owner, storage.data_ptr() - _start(owner), storage.nbytes())


def _start(owner: Any) -> int:
    if inert.is_a(owner, arrays.array_type() or ()):
        return arrays.ArrayReader().start(owner)
    span = native.writable_range(owner)
    return span.start if span else int(owner.data_ptr())


def _flat_bytes(owner: Any) -> Any:
    if inert.is_a(owner, arrays.array_type() or ()):
        return arrays.plain(owner).ravel("K").view("uint8")
    return memoryview(owner).cast("B") if native.writable_range(owner) else streams.as_bytes(owner).numpy()


def _storage_in(owner: Any, offset: int, nbytes: int) -> Any:
    torch, part = sys.modules["torch"], _flat_bytes(owner)[offset : offset + nbytes]
    is_array = type(part) is not memoryview
    return (
        torch.from_numpy(part) if is_array else torch.frombuffer(part, dtype=torch.uint8)
    ).untyped_storage()


def array_recipe(array: Any, lender_of: Callable[[Any], Any]) -> Recipe | None:
    """`lender_of` gives the object in whose memory a borrowing array lies, or None."""
    bare = arrays.plain(array)
    state = (dict(inert.instance_vars(array)), bare.flags.writeable, None)
    if bare.dtype.kind == "O":
        return recipe(
            _new_objects, (type(array), bare.shape), _fill_array, (*state[:2], bare.ravel().tolist())
        )
    if bare.dtype.hasobject or not bare.nbytes:
        return None
    owner = array
    while inert.is_a(arrays.field(owner, "base"), arrays.array_type()):
        owner = arrays.field(owner, "base")
    base, layout = arrays.field(owner, "base"), (bare.shape, bare.dtype, bare.strides)
    if models.is_tensor(base):
        lender = tensors.field(base, "untyped_storage")()
    else:
        lender = owner if base is None else lender_of(owner)
    if lender is not None and lender is not array:
        offset = _start(array) - _start(lender)
        return recipe(_new_view, (type(array), lender, offset, *layout), _fill_array, state)
    dense = bare if base is None else sys.modules["numpy"].ascontiguousarray(bare)
    return recipe(_as_class, (type(array), Streamed(dense)), _fill_array, state)


def _as_class(cls: type, array: Any) -> Any:
    return array if cls is arrays.array_type() else array.view(cls)


def _new_objects(cls: type, shape: Any) -> Any:
    return _as_class(cls, arrays.array_type()(shape, object))


def _new_view(cls: type, owner: Any, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return _as_class(cls, arrays.array_type()(shape, dtype, _flat_bytes(owner), offset, strides))


def _fill_array(array: Any, state: tuple[dict[str, Any], bool, list[Any] | None]) -> None:
    variables, is_writeable, items = state
    inert.instance_vars(array).update(variables)
    flat = arrays.plain(array).reshape(-1) if items else None
    for position, item in enumerate(items or ()):
        flat[position] = item  # type: ignore[index]
    if not is_writeable:
        array.flags.writeable = False


def table_recipe(table: Any) -> Recipe:
    make, arguments, state = table.__reduce_ex__(4)[:3]
    variables = inert.instance_vars(table).items()
    own = (pair for pair in variables if pair[0] not in table._internal_names_set)
    added = {name: value for name, value in own if arrays.is_table(value) or not arrays.is_pandas(value)}
    return recipe(make, arguments, _fill_table, (state, added))


def _fill_table(table: Any, state: tuple[Any, dict[str, Any]]) -> None:
    table.__setstate__(state[0])
    add_missing(table, state[1])
    arrays.unshare(table)  # pandas' copy-on-write no longer knows which other tables share these values
