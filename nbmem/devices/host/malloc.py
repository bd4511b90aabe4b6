"""glibc's malloc, which keeps freed memory as PyTorch's CUDA allocator does. Others are not measured."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
from typing import Any

from nbmem.devices.host.systems import SYSTEM
from nbmem.devices.host.systems.linux import MappedRange, read_mappings
from nbmem.wording import MIB

_THREAD_ARENA_ALIGNMENT = 64 * MIB
_INFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_SECONDS_PER_CHUNK = 1e-7
_free_chunks = 0  # at the last reading
last_cached: int | None = None  # the latest result of `cached`, for when there is no time for another


class _Info(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _INFO_FIELDS.split()]


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


def _info() -> _Info | None:
    global _free_chunks
    mallinfo = getattr(_libc(), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _Info
    info: _Info = mallinfo()
    _free_chunks = info.ordblks + info.smblks
    return info if info.arena else None  # All is zero when another malloc is preloaded.


def is_quick_after(cell_seconds: float) -> bool:
    """Whether a reading would add little to the cell's time. It visits each free chunk, one per tensor."""
    return _free_chunks * _SECONDS_PER_CHUNK <= max(0.004, cell_seconds / 200)


def in_use() -> int | None:
    info = _info()
    return None if info is None else int(info.uordblks + info.hblkhd)


def kept() -> int:
    """Free bytes in malloc's arenas, trimmed or not. Zero where that is unknown."""
    info = _info()
    return 0 if info is None else int(info.fordblks)


def cached() -> int | None:
    """An estimate of the freed memory that `trim` would hand back."""
    global last_cached
    info = _info()
    if info is None:
        return None
    # malloc goes on counting trimmed pages as free, so take off those that are not resident.
    arenas = filter(_is_arena, read_mappings(with_files=False))
    trimmed = [SYSTEM.absent_bytes(each.start, each.end - each.start) for each in arenas]
    if None in trimmed:
        return None
    last_cached = max(0, int(info.fordblks) - sum(filter(None, trimmed)))
    return last_cached


def _is_arena(mapping: MappedRange) -> bool:
    if mapping.path or mapping.permissions != "rw-p":
        return mapping.path == "[heap]"
    aligned = mapping.start % _THREAD_ARENA_ALIGNMENT == 0
    return aligned and mapping.end - mapping.start <= _THREAD_ARENA_ALIGNMENT


def trim() -> None:
    global last_cached
    if hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)
        last_cached = 0


def is_whole_allocation(address: int, nbytes: int) -> bool:
    """Whether malloc handed out just this range. Trust it only if it is true of a known allocation."""
    try:
        # The chunk's size precedes it. Reading it through /proc cannot crash on a bad address.
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            memory.seek(address - 8)
            chunk = int.from_bytes(memory.read(8), sys.byteorder) & ~7
    except (OSError, ValueError, OverflowError):
        return False
    return nbytes <= chunk <= nbytes + 2 * mmap.PAGESIZE
