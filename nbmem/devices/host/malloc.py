"""malloc, which keeps freed memory as PyTorch's CUDA allocator does.

Only glibc's and a preloaded tcmalloc are measured.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbmem.devices.host import tcmalloc
from nbmem.devices.host.systems import SYSTEM
from nbmem.devices.host.systems.linux import read_mappings
from nbmem.heap import safe_access
from nbmem.wording import KIB, MIB

_THREAD_HEAP = 64 * MIB  # glibc gives threads heaps of up to this size, each at a multiple of it.
_INFO_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
_SECONDS_PER_CHUNK = 1e-7
_PROBE_BYTES = 64 * KIB  # Freeing a block from 128 KiB would change how glibc places later ones.
_free_chunks = 0  # at the last reading
last_cached: int | None = None  # the latest result of `cached`, for when there is no time for another


class _Counts(NamedTuple):
    in_use: int
    free: int  # whether trimmed or not
    untrimmed: int | None = None  # glibc does not tell


class _Info(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _INFO_FIELDS.split()]


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None) if sys.platform == "linux" else None


@functools.cache
def _is_tcmalloc() -> bool:
    return tcmalloc.replaces_malloc(_libc())


def _info() -> _Counts | None:
    global _free_chunks
    if _is_tcmalloc():
        counts = tcmalloc.counts(_libc())
        return counts and _Counts(*counts)
    mallinfo = getattr(_libc(), "mallinfo2", None)
    if mallinfo is None:
        return None
    mallinfo.restype = _Info
    info: _Info = mallinfo()
    _free_chunks = info.ordblks + info.smblks
    # All is zero when another malloc is preloaded.
    return _Counts(info.uordblks + info.hblkhd, info.fordblks) if info.arena else None


def is_quick_after(cell_seconds: float) -> bool:
    """Whether a reading would add little to the cell's time. It visits each free chunk, one per tensor."""
    return _free_chunks * _SECONDS_PER_CHUNK <= max(0.004, cell_seconds / 200)


def misses_tensors() -> bool:
    """Whether PyTorch takes RAM from an allocator of its own: mimalloc, on Windows and on Linux for Arm."""
    is_imported = safe_access.loaded("torch", "optim") is not None  # It is set after storages are ready.
    with contextlib.suppress(RuntimeError):  # There is no room even for the probe.
        return is_imported and _misses(safe_access.loaded("torch", "UntypedStorage"))
    return True


@functools.cache
def _misses(new_storage: Any) -> bool:
    for _ in range(3):  # Another thread may free something meanwhile.
        before, storage, after = _info(), new_storage(_PROBE_BYTES, device="cpu"), _info()
        del storage
        if before is None or after is None:
            return SYSTEM.torch_has_mimalloc
        if after.in_use - before.in_use >= _PROBE_BYTES // 2:
            return False
    return True


def in_use() -> int | None:
    """None unless it has the tensors too."""
    info = None if misses_tensors() else _info()
    return info and info.in_use


def kept() -> int:
    """Free bytes in malloc's arenas, trimmed or not. Zero where that is unknown."""
    info = _info()
    return info.free if info else 0


def cached() -> int | None:
    """An estimate of the freed memory that `trim` would hand back."""
    global last_cached
    info = _info()
    if info is None:
        return None
    # Free pages that were trimmed or never written are not resident, and cannot be handed back.
    absent = [SYSTEM.absent_bytes(*heap) for heap in _heaps()]
    resident = None if None in absent else max(0, info.free - sum(filter(None, absent)))
    last_cached = min((each for each in (resident, info.untrimmed) if each is not None), default=None)
    return last_cached


def why_cache_is_unknown() -> str:
    if _info():
        return f"{SYSTEM.name} does not tell which of malloc's pages are in RAM"
    return "only tcmalloc and glibc's malloc, from 2.33 on, tell what they keep"


def _heaps() -> Iterator[tuple[int, int]]:
    """The address and size of each range that malloc's count of free bytes covers."""
    for start, end, permissions, path in read_mappings(with_files=False):
        if path == "[heap]":
            yield start, end - start
        elif permissions == "rw-p" and start % _THREAD_HEAP == 0:
            # Full heaps merge into one mapping, and a library's mapping can start here by chance.
            for address in range(start, end, _THREAD_HEAP):
                # glibc's `heap_info` points to its arena, which is at the start of the thread's first heap.
                arena, _previous, size = _read_words(address, 3)
                if not (0 < arena % _THREAD_HEAP < mmap.PAGESIZE and size <= _THREAD_HEAP):
                    break
                yield address, size


def _read_words(address: int, count: int) -> tuple[int, ...]:
    """Zeros if the address cannot be read. It goes through /proc, so that a bad address cannot crash."""
    words = struct.Struct(f"{count}N")
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            memory.seek(address)
            return words.unpack(memory.read(words.size))
    except (OSError, ValueError, OverflowError, struct.error):
        return (0,) * count


def trim_call() -> tuple[str, tuple[int, ...]]:
    """The C function that gives freed memory back, and its arguments."""
    return ("MallocExtension_ReleaseFreeMemory", ()) if _is_tcmalloc() else ("malloc_trim", (0,))


def trim() -> None:
    global last_cached
    name, arguments = trim_call()
    if hasattr(_libc(), name):
        getattr(_libc(), name)(*arguments)
        last_cached = 0


def is_whole_allocation(address: int, nbytes: int) -> bool:
    """Whether malloc handed out just this range. Trust it only if it is true of a known allocation."""
    if _libc() is None or _is_tcmalloc():
        return False
    chunk = _read_words(address - 8, 1)[0] & ~7  # The chunk's size precedes it.
    return max(nbytes, 1) <= chunk <= nbytes + 2 * mmap.PAGESIZE
