"""Windows, which kills nothing for memory, and refuses an allocation that would pass the commit limit.

That limit is RAM and the page files together. Memory counts against it from the moment it is allocated,
written or not, so that is `anonymous` here. `resident` is the working set, which shrinks when RAM is short.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from nbmem.devices.host.systems.base import Machine, Mapping, System, own_process

_THIS_PROCESS = ctypes.c_void_p(-1)
_MEM_MAPPED = 0x40000
_PAGE_READWRITE, _PAGE_WRITECOPY = 0x04, 0x08
_MAX_PATH = 260  # A longer path is cut short, which does no harm here.


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX. Despite their names, the two fields about the page file are about the commit limit."""

    _fields_ = (
        ("dwLength", ctypes.c_uint32),
        ("dwMemoryLoad", ctypes.c_uint32),
        ("ullTotalPhys", ctypes.c_uint64),
        ("ullAvailPhys", ctypes.c_uint64),
        ("ullTotalPageFile", ctypes.c_uint64),
        ("ullAvailPageFile", ctypes.c_uint64),
        ("ullTotalVirtual_to_ullAvailExtendedVirtual", ctypes.c_uint64 * 3),
    )


class _Region(ctypes.Structure):
    """MEMORY_BASIC_INFORMATION: pages in a row that are alike. Its PartitionId falls in the padding."""

    _fields_ = (
        ("BaseAddress", ctypes.c_size_t),
        ("AllocationBase", ctypes.c_size_t),
        ("AllocationProtect", ctypes.c_uint32),
        ("RegionSize", ctypes.c_size_t),
        ("State", ctypes.c_uint32),
        ("Protect", ctypes.c_uint32),
        ("Type", ctypes.c_uint32),
    )


@functools.cache
def _kernel32() -> Any:
    """PyDLL keeps the GIL, for the sampler's sake. 64-bit Windows has only one calling convention."""
    return ctypes.PyDLL("kernel32")


def _region(address: int) -> _Region | None:
    region, size = _Region(), ctypes.c_size_t(ctypes.sizeof(_Region))
    return region if _kernel32().VirtualQuery(ctypes.c_void_p(address), ctypes.byref(region), size) else None


def _regions_from(address: int) -> Iterator[_Region]:
    """To the end of the allocation that holds `address`."""
    region = first = _region(address)
    while region and first and region.AllocationBase == first.AllocationBase:
        yield region
        region = _region(region.BaseAddress + region.RegionSize)


class Windows(System):
    name = "Windows"
    measure = "commit size"
    spare_folders = ()
    deletes_on_close = torch_has_mimalloc = True

    def machine(self, meminfo: Path, own: int) -> Machine:
        # `psutil.swap_memory` is no help: it raises where performance counters are turned off.
        status = _MemoryStatus(dwLength=ctypes.sizeof(_MemoryStatus))
        if not _kernel32().GlobalMemoryStatusEx(ctypes.byref(status)):
            return super().machine(meminfo, own)
        room, limit = status.ullAvailPageFile, status.ullTotalPageFile
        return Machine(status.ullAvailPhys, status.ullTotalPhys, room, limit)

    def highest_resident(self) -> int:
        memory: Any = own_process().memory_info()
        return int(memory.peak_wset)

    def anonymous(self, pid: int | None = None) -> int | None:
        with contextlib.suppress(psutil.Error, OSError):
            return int((psutil.Process(pid) if pid else own_process()).memory_info().vms) or None
        return None

    def _mapping_at(self, address: int) -> Mapping | None:
        region = _region(address)
        if region is None or region.Type != _MEM_MAPPED:
            return None
        start, name = region.AllocationBase, ctypes.create_unicode_buffer(_MAX_PATH)
        end = max((each.BaseAddress + each.RegionSize for each in _regions_from(address)), default=address)
        # Shared memory is a mapping too, but has no name.
        length = _kernel32().K32GetMappedFileNameW(_THIS_PROCESS, ctypes.c_void_p(start), name, _MAX_PATH)
        return Mapping(start, end, length > 0, region.AllocationProtect == _PAGE_WRITECOPY)

    def written_bytes(self, address: int, nbytes: int) -> int | None:
        """A write turns a page from copy-on-write into an ordinary one."""
        written = (each for each in _regions_from(address) if each.Protect == _PAGE_READWRITE)
        spans = ((each.BaseAddress, each.BaseAddress + each.RegionSize) for each in written)
        return sum(max(0, min(end, address + nbytes) - max(start, address)) for start, end in spans)

    def descriptors(self) -> list[int]:
        return []
