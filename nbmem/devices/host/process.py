"""This process's share of RAM and its address space, as the system reports them."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from nbmem.errors import NbmemError
from nbmem.wording import KIB, parse_size

_MOST_BYTES = 8192
# These have a path but live in RAM: shared tensors, DataLoader batches, pinned and anonymous mappings.
_RAM_PATHS = ("/dev/", "/memfd:", "/SYSV", "/anon_hugepage")
# Bits 63, 62 and 61 of a pagemap entry, which end up in its last byte: present, swapped, file page.
_WRITTEN = bytes(int(bool(byte & 0xC0) and not byte & 0x20) for byte in range(256))
_PAGES_PER_READ = 2**16


@functools.cache
def _libc() -> Any:
    return ctypes.PyDLL(None) if sys.platform == "linux" else None


def read_small_file(path: str | os.PathLike[str]) -> bytes:
    """Empty if there is no such file, or on other systems than Linux.

    It keeps the GIL: a thread that releases it waits 5 ms to get it back from a busy cell. With several calls
    for each file, a sample would take longer than a fast leak needs to reach the limit.
    """
    libc = _libc()
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC) if libc else -1
    if descriptor < 0:
        return b""
    try:
        buffer = ctypes.create_string_buffer(_MOST_BYTES)
        length = libc.read(descriptor, buffer, ctypes.c_size_t(_MOST_BYTES))
        return ctypes.string_at(buffer, max(0, length))
    finally:
        libc.close(descriptor)


def status(pid: int | str = "self") -> bytes:
    return read_small_file(f"/proc/{pid}/status")


def parse_figures(text: bytes, *names: str) -> list[int | None]:
    """The number after each name, in bytes, from lines like `RssAnon:  12 kB` or `active_file 4096`."""
    text = b"\n" + text.replace(b":", b" ")
    lines = (text.partition(b"\n%s " % name.encode())[2].partition(b"\n")[0].split() for name in names)
    return [int(words[0]) * (1024 if b"kB" in words else 1) if words else None for words in lines]


def sum_figures(text: bytes, *names: str) -> int:
    return sum(filter(None, parse_figures(text, *names)))


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def is_users(pid: int) -> bool:
    """Whether the process exists, and belongs to the user who runs this one."""
    with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
        return bool(psutil.Process(pid).username() == _process(os.getpid()).username())
    return False


def resident() -> int:
    pages = read_small_file("/proc/self/statm").split()
    return int(pages[1]) * mmap.PAGESIZE if pages else int(_process(os.getpid()).memory_info().rss)


def anonymous() -> int:
    """What the system cannot take back from this process: all but the pages of files."""
    return sum_figures(status(), "RssAnon", "RssShmem", "VmSwap") or resident()


def swapped() -> int:
    return sum_figures(status(), "VmSwap")


def writable_address_space() -> int:
    """What has been asked for, written to or not. Zero where that is unknown."""
    return sum_figures(status(), "VmData")


def highest_resident() -> int:
    """The highest resident size so far. It is never reset: that would change the user's `ru_maxrss`."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)


def machine_memory(meminfo: Path) -> tuple[int, int, int, int]:
    """The RAM that is available, all RAM, free swap and all swap."""
    names = "MemAvailable", "MemTotal", "SwapFree", "SwapTotal"
    available, total, free_swap, swap = parse_figures(read_small_file(meminfo), *names)
    if available is not None and total is not None:
        return available, total, free_swap or 0, swap or 0
    # macOS and Windows add swap as it is needed, so its present size is no limit. Allow as much as RAM.
    memory, swapped = psutil.virtual_memory(), psutil.swap_memory()
    return memory.available, memory.total, swapped.free + memory.total, swapped.total + memory.total


def advised_limit() -> int | None:
    """The limit that JupyterHub announces, which may not be enforced."""
    with contextlib.suppress(KeyError, NbmemError):
        return parse_size(os.environ["MEM_LIMIT"])
    return None


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "nbmem")


class MappedRange(NamedTuple):
    start: int
    end: int
    permissions: str
    path: str

    @property
    def is_file(self) -> bool:
        return self.path.startswith("/") and not self.path.startswith(_RAM_PATHS)

    @property
    def is_shared(self) -> bool:
        return self.permissions.endswith("s")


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


def mapping_at(mappings: list[MappedRange], address: int) -> MappedRange | None:
    at = bisect.bisect(mappings, address, key=lambda mapping: mapping.start) - 1
    return mappings[at] if at >= 0 and address < mappings[at].end else None


def written_bytes(address: int, nbytes: int) -> int:
    """How much of a privately mapped file has been written to, and so has turned into ordinary RAM.

    Fine-tuning does this to weights that were loaded from a safetensors file.
    """
    first, end = address // mmap.PAGESIZE, -(-(address + nbytes) // mmap.PAGESIZE)
    written = 0
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(first * 8)
            for page in range(first, end, _PAGES_PER_READ):
                entries = pagemap.read(min(_PAGES_PER_READ, end - page) * 8)
                written += entries[7::8].translate(_WRITTEN).count(1)
    except OSError:
        return 0
    return min(nbytes, written * mmap.PAGESIZE)
