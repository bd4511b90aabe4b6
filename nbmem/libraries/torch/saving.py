"""Recipes for undo that keep views as views, and gradients and hooks attached."""

from __future__ import annotations

import mmap
import sys
from typing import Any

from nbmem.heap import RAM, Parked, safe_access
from nbmem.libraries import CHUNK, DataFile, Recipe, recipe
from nbmem.libraries.numpy import flat_bytes, start_of
from nbmem.libraries.torch import autograd, parked, tensors
from nbmem.libraries.torch.tensors import field


def tensor_recipe(tensor: Any) -> Recipe:
    is_leaf = tensors.is_leaf(tensor)
    hooks = {name: field(tensor, name) for name in tensors.HOOK_TABLES} if is_leaf else {}
    gradient = tensors.grad(tensor) if is_leaf else None
    state = (dict(safe_access.instance_vars(tensor)), gradient, hooks, is_leaf)
    requires_grad = is_leaf and field(tensor, "requires_grad")
    storage = dict(tensors.TensorReader().hidden_edges(tensor)).get("")
    has_memory = storage is not None and tensors.StorageReader().extent(storage) is not None
    if not (has_memory and tensors.is_strided(tensor)) or field(tensor, "is_quantized"):
        # torch knows how to rebuild sparse, nested, quantized and wrapper tensors.
        make, arguments = tensor.__reduce_ex__(4)[:2]
        return recipe(make, arguments, _fill_tensor, state)
    layout = [field(tensor, name)() for name in ("storage_offset", "size", "stride", "is_conj", "is_neg")]
    arguments = (type(tensor), storage, field(tensor, "dtype"), requires_grad, *layout)
    return recipe(_new_tensor, arguments, _fill_tensor, state)


def _new_tensor(cls: type, storage: Any, dtype: Any, requires_grad: bool, *layout: Any) -> Any:
    offset, size, stride, is_conj, is_neg = layout
    torch = sys.modules["torch"]
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, size, stride)
    tensor = torch.Tensor._make_subclass(cls, tensor, requires_grad)
    torch._C._set_conj(tensor, is_conj)
    torch._C._set_neg(tensor, is_neg)
    return tensor


def _fill_tensor(tensor: Any, state: tuple[dict[str, Any], Any, dict[str, Any], bool]) -> None:
    variables, gradient, hooks, is_leaf = state
    if not is_leaf:
        autograd.mark_graph_freed(field(tensor, "detach_")(), {"raises": True})
    safe_access.instance_vars(tensor).update(variables)
    for name, value in {"grad": gradient, **hooks}.items():
        if value is not None:
            getattr(sys.modules["torch"]._C.TensorBase, name).__set__(tensor, value)


def storage_recipe(storage: Any, file: DataFile, lender: Any) -> Recipe:
    """A storage from `from_numpy` or `frombuffer` goes on sharing the memory of its `lender`."""
    if lender is None or tensors.is_storage(lender):
        position, mark = write_storage(file, storage), parked.marks.get(id(storage))
        return _read_storage, (file, position, storage.nbytes(), str(storage.device), mark and mark.home)
    return _storage_in, (lender, storage.data_ptr() - start_of(lender), storage.nbytes())


def _storage_in(owner: Any, offset: int, nbytes: int) -> Any:
    torch, part = sys.modules["torch"], flat_bytes(owner)[offset : offset + nbytes]
    if type(part) is memoryview:
        return torch.frombuffer(part, dtype=torch.uint8).untyped_storage()
    return torch.from_numpy(part).untyped_storage()


def as_bytes(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _in_ram(part: Any) -> Any:
    """The part itself, or a buffer of its size. malloc would keep such buffers, and seldom reuse them."""
    if part.is_cpu:
        return part
    return sys.modules["torch"].frombuffer(
        mmap.mmap(-1, len(part), access=mmap.ACCESS_COPY), dtype=part.dtype
    )


def write_storage(file: DataFile, storage: Any) -> int:
    """Returns the position to give to `read_into`. A GPU's storage passes through RAM a chunk at a time."""
    flat, position = as_bytes(storage), int(file.file.tell())
    for start in range(0, len(flat), CHUNK):
        part = flat[start : start + CHUNK]
        if (staged := _in_ram(part)) is not part:
            staged.copy_(part)
        file.write(staged.data_ptr(), len(part))
    return position


def _read_storage(file: DataFile, position: int, nbytes: int, device: str, home: str | None) -> Any:
    torch = sys.modules["torch"]
    storage = torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    read_into(file, position, storage)
    if home and home != device:
        parked.mark(storage, Parked(RAM, home))
    return storage


def read_into(file: DataFile, position: int, storage: Any) -> None:
    flat = as_bytes(storage)
    for start in range(0, len(flat), CHUNK):
        part = flat[start : start + CHUNK]
        staged = _in_ram(part)
        file.read(position + start, staged.data_ptr(), len(part))
        if staged is not part:
            part.copy_(staged)
