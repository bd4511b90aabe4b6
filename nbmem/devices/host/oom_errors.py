"""The errors that mean that RAM ran out."""

from __future__ import annotations

import re

from nbmem.devices import FailedAllocation, amount_in
from nbmem.errors import MemoryGuardError, MemoryGuardInterrupt
from nbmem.heap import safe_access

_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")


def parse(error: BaseException, text: str) -> FailedAllocation | None:
    if safe_access.is_a(error, (MemoryGuardError, MemoryGuardInterrupt)):
        return FailedAllocation("cpu", is_guard_stop=True)
    if safe_access.is_a(error, MemoryError):
        is_numpys = safe_access.class_module(type(error)).startswith("numpy.")
        return FailedAllocation("cpu", getattr(error, "_total_size", None) if is_numpys else None)
    if safe_access.is_a(error, RuntimeError) and _OUT_OF_MEMORY.search(text):
        return FailedAllocation("cpu", amount_in(text, "tried to allocate {}"))
    return None
