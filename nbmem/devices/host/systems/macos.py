"""macOS, through libproc. The structures follow XNU's `bsd/sys/resource.h` and `bsd/sys/proc_info.h`.

The resident size leaves out compressed pages, so it levels off when RAM is short. Activity Monitor shows the
footprint instead, and the system kills by it. It has compressed and swapped pages and the GPU's memory, and
no pages of files. So here it is both `resident` and `anonymous`.
"""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import Any

from nbmem.devices.host.systems.base import Machine, Mapping, System
from nbmem.wording import KIB

_RUSAGE_INFO_V4 = 4
_PROC_PIDREGIONPATHINFO = 8
_VREG = 1  # a regular file
_F_GETPATH = 50
_MAXPATHLEN = 1024


class _Usage(ctypes.Structure):
    """`struct rusage_info_v4`. The call takes no size, so this must be whole."""

    _fields_ = (
        ("ri_uuid", ctypes.c_uint8 * 16),
        ("ri_user_time_to_ri_resident_size", ctypes.c_uint64 * 7),
        ("ri_phys_footprint", ctypes.c_uint64),
        ("ri_proc_start_abstime_to_ri_logical_writes", ctypes.c_uint64 * 20),
        ("ri_lifetime_max_phys_footprint", ctypes.c_uint64),
        ("ri_instructions_to_ri_runnable_time", ctypes.c_uint64 * 6),
    )


class _Region(ctypes.Structure):
    """`struct proc_regionwithpathinfo`, with its nested structures written out."""

    _fields_ = (
        ("pri_protection_to_pri_depth", ctypes.c_uint8 * 80),
        ("pri_address", ctypes.c_uint64),
        ("pri_size", ctypes.c_uint64),
        ("vi_stat", ctypes.c_uint8 * 136),
        ("vi_type", ctypes.c_int),
        ("vi_pad_and_vi_fsid", ctypes.c_int32 * 3),
        ("vip_path", ctypes.c_char * _MAXPATHLEN),
    )


@functools.cache
def _libproc() -> Any:
    """It is part of libSystem, which every process has. PyDLL keeps the GIL, for the sampler's sake."""
    return ctypes.PyDLL(None)


def _usage(pid: int | None = None) -> _Usage | None:
    usage, call = _Usage(), getattr(_libproc(), "proc_pid_rusage", None)
    return usage if call and call(pid or os.getpid(), _RUSAGE_INFO_V4, ctypes.byref(usage)) == 0 else None


class MacOS(System):
    name = "macOS"
    measure = "footprint"
    has_memray = True

    def machine(self, meminfo: Path, own: int) -> Machine:
        """macOS compresses and swaps to keep some RAM available, and does not say when it will kill.

        So the limit is where this process and its workers would not fit even with RAM to themselves.
        """
        machine = super().machine(meminfo, own)
        return machine._replace(room=machine.total - own)

    def resident(self) -> int:
        return self.anonymous() or super().resident()

    def highest_resident(self) -> int:
        usage = _usage()  # Failing that, `ru_maxrss` is in bytes here, and not in KiB.
        return int(usage.ri_lifetime_max_phys_footprint) if usage else super().highest_resident() // KIB

    def anonymous(self, pid: int | None = None) -> int | None:
        usage = _usage(pid)
        return (int(usage.ri_phys_footprint) or None) if usage else None

    def _mapping_at(self, address: int) -> Mapping | None:
        region, size, call = _Region(), ctypes.sizeof(_Region), getattr(_libproc(), "proc_pidinfo", None)
        arguments = os.getpid(), _PROC_PIDREGIONPATHINFO, ctypes.c_uint64(address), ctypes.byref(region), size
        # For an address in no region, the call gives the next one.
        if call and call(*arguments) == size and region.pri_address <= address and region.vi_type == _VREG:
            return Mapping(region.pri_address, region.pri_address + region.pri_size, is_file=True)
        return None

    def path(self, descriptor: int) -> str | None:
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, _F_GETPATH, bytes(_MAXPATHLEN)).partition(b"\0")[0])
