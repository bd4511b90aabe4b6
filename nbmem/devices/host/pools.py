"""Allocators beside malloc that keep freed RAM: Python's for small objects, Arrow's, and PyTorch's."""

from __future__ import annotations

import contextlib
import ctypes
import re
import sys
import time

from nbmem.devices.host import malloc
from nbmem.devices.host.systems import SYSTEM
from nbmem.devices.host.systems.linux import read_mappings
from nbmem.heap import safe_access
from nbmem.wording import MIB, TIB

_MIMALLOC_ADDRESSES = range(2 * TIB, 31 * TIB)  # It asks the system for these, and nothing else lands there.
_MIMALLOC_DELAY = 0.12  # seconds; it keeps a freed segment for 0.1
_MIMALLOC_OWN_SEGMENT = 17 * MIB  # It gives a block of over 16 MiB a segment to itself.
_TABLE_BYTES = 16_384
_FREE_IN_ARENAS = re.compile(rb"(?:bytes in available blocks|unused pools \* \d+ bytes) *= *([\d,]+)")
_kept_by_arrows_threads = 0  # what the last release left


def free_in_pythons_arenas() -> int | None:
    """An arena of 1 MiB goes back to the system only when the last object in it has died."""
    write_table = getattr(ctypes.pythonapi, "_PyObject_DebugMallocStats", None)
    if sys.platform != "linux" or write_table is None:
        return None
    libc, table = ctypes.PyDLL(None), ctypes.create_string_buffer(_TABLE_BYTES)
    libc.fmemopen.restype = ctypes.c_void_p
    if not (stream := libc.fmemopen(table, ctypes.c_size_t(_TABLE_BYTES), b"w")):
        return None
    has_own_allocator = write_table(ctypes.c_void_p(stream))
    libc.fclose(ctypes.c_void_p(stream))
    figures = [int(each.replace(b",", b"")) for each in _FREE_IN_ARENAS.findall(table.value)]
    # Free-threaded Python uses mimalloc, whose table has no such figures.
    return None if has_own_allocator and not figures else sum(figures)


def used_in_arrows_pool() -> int:
    """Zero if Arrow uses malloc, which counts it."""
    get_pool = safe_access.loaded("pyarrow", "default_memory_pool")
    return int(pool.bytes_allocated()) if get_pool and (pool := get_pool()).backend_name != "system" else 0


def free_in_arrows_pool() -> int:
    """Arrow only counts what is in use, so this is the rest of what is resident in its ranges."""
    get_pool = safe_access.loaded("pyarrow", "default_memory_pool")
    if get_pool is None or (pool := get_pool()).backend_name != "mimalloc" or pool.max_memory() < MIB:
        return 0
    if malloc.misses_tensors():  # PyTorch's own mimalloc then has tensors in the same ranges.
        return 0
    ranges = (each for each in read_mappings(with_files=False) if each.start in _MIMALLOC_ADDRESSES)
    lengths = ((each.start, each.end - each.start) for each in ranges if each.permissions == "rw-p")
    absent = ((nbytes, SYSTEM.absent_bytes(start, nbytes)) for start, nbytes in lengths)
    resident = sum(nbytes - missing for nbytes, missing in absent if missing is not None)
    return max(0, resident - int(pool.bytes_allocated()))


def cached_by_arrow() -> int:
    """An estimate of what `release_arrows_pool` would hand back."""
    global _kept_by_arrows_threads
    free = free_in_arrows_pool()
    _kept_by_arrows_threads = min(free, _kept_by_arrows_threads)
    return free - _kept_by_arrows_threads


def release_torchs_mimalloc() -> None:
    """PyTorch exports no call for this. mimalloc gives back its overdue segments when it frees another."""
    if malloc.misses_tensors():
        time.sleep(_MIMALLOC_DELAY)
        with contextlib.suppress(RuntimeError):  # There is no room for the block.
            sys.modules["torch"].UntypedStorage(_MIMALLOC_OWN_SEGMENT, device="cpu")


def release_arrows_pool() -> None:
    global _kept_by_arrows_threads
    if get_pool := safe_access.loaded("pyarrow", "default_memory_pool"):
        get_pool().release_unused()
        _kept_by_arrows_threads = free_in_arrows_pool()
