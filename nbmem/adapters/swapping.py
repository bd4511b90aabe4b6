"""Replacing a tensor's contents in place."""

from __future__ import annotations

import sys
import weakref
from typing import Any


def can_swap(tensor: Any) -> bool:
    """Whether `swap` is safe: nothing in C++ may be pointing at the tensor."""
    torch = sys.modules["torch"]
    return type(tensor) is torch.Tensor and tensor._use_count() == 1 and not weakref.getweakrefs(tensor)


def swap(tensor: Any, other: Any) -> None:
    """Give `tensor` the contents of `other`. Every reference to it, and its attributes, stay valid."""
    vars(other).update(vars(tensor))
    sys.modules["torch"].utils.swap_tensors(tensor, other)
