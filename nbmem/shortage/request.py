"""What a failed allocation asked for, read from its error."""

from __future__ import annotations

import re
from typing import NamedTuple

from nbmem.errors import MemoryGuardError, MemoryGuardInterrupt
from nbmem.heap import inert
from nbmem.meters import cuda
from nbmem.wording import parse_size

_AMOUNT = r"(\d+(?:\.\d*)?) ?([KMGTPE]iB|bytes)"
_CUDA = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|CU\w+_STATUS_ALLOC_FAILED|Allocation on device"
)
_CPU = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")
_LONGEST_CHAIN = 8


class Request(NamedTuple):
    """The figures after `nbytes` are the GPU's at the moment of failure."""

    device: str
    nbytes: int | None = None
    free: int | None = None
    allocated: int | None = None
    unallocated: int | None = None  # reserved, but in pieces
    is_guard_stop: bool = False


def behind(error: BaseException | None) -> Request | None:
    """None unless the error, or one that led to it, is about memory."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        if found := _read(error):
            return found
        error = error.__cause__ or error.__context__
    return None


def _read(error: BaseException) -> Request | None:
    if inert.is_a(error, (MemoryGuardError, MemoryGuardInterrupt)):
        return Request("cpu", is_guard_stop=True)
    text = next((each for each in error.args if type(each) is str), "")
    if inert.is_a(error, MemoryError):
        is_numpys = inert.class_module(type(error)).startswith("numpy.")
        return Request("cpu", getattr(error, "_total_size", None) if is_numpys else None)
    if not inert.is_a(error, RuntimeError):
        return None
    if _CPU.search(text):
        return Request("cpu", _amount(text, "tried to allocate {}"))
    if not _CUDA.search(text) or not cuda.counters():
        return None
    index = re.search(r"GPU (\d+)", text)
    free, allowed = _amount(text, "of which {} is free"), _amount(text, "{} allowed")
    allocated = _amount(text, "{} is allocated by PyTorch")
    unallocated = _amount(text, "{} is reserved by PyTorch but unallocated")
    if free is not None and allowed is not None:  # set_per_process_memory_fraction
        free = max(0, min(free, allowed - (allocated or 0) - (unallocated or 0)))
    device = f"cuda:{index[1] if index else cuda.initialised_torch().cuda.current_device()}"
    return Request(
        device, _amount(text, r"(?:Tried to allocate|Requested\s*:) {}"), free, allocated, unallocated
    )


def _amount(text: str, pattern: str) -> int | None:
    match = re.search(pattern.format(_AMOUNT), text)
    if match is None:
        return None
    larger = {"PiB": 2**50, "EiB": 2**60}.get(match[2])
    return int(float(match[1]) * larger) if larger else parse_size(match[1] + match[2])
