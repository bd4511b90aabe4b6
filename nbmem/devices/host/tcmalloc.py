"""gperftools' tcmalloc, which some images preload in place of glibc's. It keeps all that is freed."""

from __future__ import annotations

import ctypes
from typing import Any

_OWNED = 1  # MallocExtension_kOwned


def replaces_malloc(libc: Any) -> bool:
    """A library may load tcmalloc for its own use, so its presence is not enough."""
    if not hasattr(libc, "MallocExtension_GetOwnership"):
        return False
    block = ctypes.c_void_p(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("malloc", libc))(8))
    owner = libc.MallocExtension_GetOwnership(block)
    libc.free(block)
    return bool(owner == _OWNED)


def counts(libc: Any) -> tuple[int, int, int] | None:
    """The bytes that are in use, that are free, and of those the ones that it can give back."""
    figures = []
    for name in (b"generic.current_allocated_bytes", b"generic.heap_size", b"tcmalloc.pageheap_free_bytes"):
        figures.append(ctypes.c_size_t())
        if not libc.MallocExtension_GetNumericProperty(name, ctypes.byref(figures[-1])):
            return None
    in_use, heap, releasable = (each.value for each in figures)
    return in_use, heap - in_use, releasable
