"""What a graph has saved, in a torch that has no `SavedTensor.data`, such as 2.6.

There it can only be unpacked, and if it was saved through hooks, that runs the user's code. No API tells
which were. But the first field of torch's C++ object is the tensor, and hooks leave it undefined.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any


def _first_field(saved: object) -> int | None:
    # pybind11 puts the address of the C++ object right after Python's header.
    address = ctypes.c_void_p.from_address(id(saved) + object.__basicsize__).value
    return ctypes.c_void_p.from_address(address).value if address else None


@functools.cache
def _undefined() -> int | None:
    """The field's value with hooks, or None if this torch is not laid out as expected."""
    torch = sys.modules["torch"]
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(id, id),  # in place of any that the user has on
        ):
            leaf = torch.empty(1, device="cpu", dtype=torch.float32, requires_grad=True)
            results = leaf.sin(), leaf.cos()
    except RuntimeError:  # hooks are disabled inside `torch.func`
        return None
    first, second = (_first_field(each.grad_fn._raw_saved_self) for each in results)
    return first if first == second else None


def read(saved: tuple[Any, ...], unpack: Callable[[], Any]) -> list[Any]:
    """The tensors or storages that `saved` hold. Empty if any has hooks, or has been freed."""
    fields = list(map(_first_field, saved))
    if _undefined() is None or _undefined() in fields:
        return []
    base, unpacked = sys.modules["torch"]._C.TensorBase, unpack()
    # A saved output unpacks as a new tensor, which nothing holds. Its storage is what the graph keeps.
    return [
        tensor if base._cdata.__get__(tensor) == field else base.untyped_storage(tensor)
        for tensor, field in zip(unpacked if type(unpacked) is tuple else (unpacked,), fields, strict=True)
    ]
