"""Linux, which tells nearly everything in /proc."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from nbmem.devices.host.systems.base import Machine, Mapping, System
from nbmem.devices.host.systems.proc_files import parse_figures, read_small_file, status, sum_figures
from nbmem.wording import GIB

# These have a path but live in RAM: shared tensors, DataLoader batches, pinned and anonymous mappings.
RAM_PATHS = ("/dev/", "/memfd:", "/SYSV", "/anon_hugepage")
_START_TIME = 19  # its place in /proc/PID/stat, among the fields after the name
# Bits 63, 62 and 61 of a pagemap entry, which end up in its last byte: present, swapped, file page.
_WRITTEN = bytes(int(bool(byte & 0xC0) and not byte & 0x20) for byte in range(256))
_PAGES_PER_READ = 2**16
_BYTES_PER_QUERY = GIB  # The answer takes a byte for each page, and RAM may be nearly full.


class MappedRange(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str


def read_mappings(with_files: bool = True) -> list[MappedRange]:
    """Every mapping in address order, or none where the system does not tell. Most are libraries' files."""
    try:
        with open("/proc/self/maps", errors="replace") as file:
            rows = [line.rstrip("\n").split(maxsplit=5) for line in file if with_files or "/" not in line]
    except OSError:
        return []
    spans = (row[0].partition("-") for row in rows)
    return [
        MappedRange(int(start, 16), int(end, 16), row[1], row[5] if len(row) > 5 else "")
        for row, (start, _, end) in zip(rows, spans, strict=True)
    ]


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)


def _rollup(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb", buffering=0) as file:
        return file.read(4096)
    return b""


def _unique_bytes(pid: int) -> int | None:
    """This is slower than `_rollup`, which old kernels lack."""
    with contextlib.suppress(psutil.Error, OSError):
        return int(psutil.Process(pid).memory_full_info().uss)
    return None


class Linux(System):
    name = "Linux"
    measure = "anonymous memory"
    has_hard_limit = has_memray = True

    def machine(self, meminfo: Path, own: int) -> Machine:
        names = "MemAvailable", "MemTotal", "SwapFree", "SwapTotal"
        available, total, free_swap, swap = parse_figures(read_small_file(meminfo), *names)
        if available is None or total is None:
            return super().machine(meminfo, own)
        return Machine(available, total, available + (free_swap or 0), total + (swap or 0), free_swap or 0)

    def resident(self) -> int:
        pages = read_small_file("/proc/self/statm").split()
        return int(pages[1]) * mmap.PAGESIZE if pages else super().resident()

    def anonymous(self, pid: int | None = None) -> int | None:
        if pid:  # A child's shared memory is mostly batches, which are this process's too.
            return parse_figures(status(pid), "RssAnon")[0]
        return sum_figures(status(), "RssAnon", "RssShmem", "VmSwap") or None

    def swapped(self) -> int | None:
        return parse_figures(status(), "VmSwap")[0]

    def writable_address_space(self) -> int | None:
        return parse_figures(status(), "VmData")[0]

    def newest_pid(self) -> int | None:
        fields = read_small_file("/proc/loadavg").split()
        return int(fields[-1]) if fields else None

    def parent(self, pid: int) -> int | None:
        group_id, parent = parse_figures(status(pid), "Tgid", "PPid")
        return parent if group_id == pid else None

    def start_time(self, process: psutil.Process) -> float:
        """It counts from the boot. psutil adds the date of that, which moves with the clock."""
        after_name = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2]
        return int(after_name.split()[_START_TIME]) / os.sysconf("SC_CLK_TCK")

    def program(self, pid: int) -> str:
        return read_small_file(f"/proc/{pid}/comm").decode(errors="replace").strip()

    def private_and_share(self, pid: int) -> tuple[int, int] | None:
        # A child of `vfork` runs in our memory until its program starts. A fork has fewer pages of files.
        if parse_figures(status(pid), "RssFile") == parse_figures(status(), "RssFile") != [None]:
            return None
        if rollup := _rollup(pid):
            private = sum_figures(rollup, "Private_Dirty")
            return private, max(0, sum_figures(rollup, "Pss_Anon") - private)
        unique = _unique_bytes(pid)
        return None if unique is None else (unique, 0)

    def charged_to(self, pid: int) -> int | None:
        anonymous, shared = parse_figures(_rollup(pid), "Pss_Anon", "Pss_Shmem")
        return _unique_bytes(pid) if anonymous is None else anonymous + (shared or 0)

    def charged_to_forks(self) -> int:
        anonymous, own_share = parse_figures(_rollup(os.getpid()), "Anonymous", "Pss_Anon")
        return 0 if anonymous is None or own_share is None else anonymous - own_share

    def mappings(self, addresses: Iterable[int]) -> list[Mapping]:
        return [
            Mapping(start, end, not path.startswith(RAM_PATHS), permissions.endswith("p"))
            for start, end, permissions, path in read_mappings()
            if path.startswith("/")
        ]

    def written_bytes(self, address: int, nbytes: int) -> int | None:
        first, end = address // mmap.PAGESIZE, -(-(address + nbytes) // mmap.PAGESIZE)
        written = 0
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
                pagemap.seek(first * 8)
                for page in range(first, end, _PAGES_PER_READ):
                    entries = pagemap.read(min(_PAGES_PER_READ, end - page) * 8)
                    written += entries[7::8].translate(_WRITTEN).count(1)
        except OSError:
            return None
        return min(nbytes, written * mmap.PAGESIZE)

    def absent_bytes(self, address: int, nbytes: int) -> int | None:
        first = address + -address % mmap.PAGESIZE
        end, absent = first + (address + nbytes - first) // mmap.PAGESIZE * mmap.PAGESIZE, 0
        for start in range(first, end, _BYTES_PER_QUERY):
            length = min(_BYTES_PER_QUERY, end - start)
            resident = ctypes.create_string_buffer(length // mmap.PAGESIZE)
            if _libc().mincore(ctypes.c_void_p(start), ctypes.c_size_t(length), resident):
                return 0  # Another thread has just unmapped some of it.
            absent += resident.raw.count(0) * mmap.PAGESIZE
        return absent

    def path(self, descriptor: int) -> str | None:
        return os.readlink(f"/dev/fd/{descriptor}")
