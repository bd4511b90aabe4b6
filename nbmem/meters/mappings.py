"""This process's address space: which memory is backed by a file (Linux only)."""

from __future__ import annotations

import bisect
import mmap
from typing import NamedTuple

# These have a path but live in RAM: shared tensors, DataLoader batches, pinned and anonymous mappings.
_RAM_PATHS = ("/dev/", "/memfd:", "/SYSV", "/anon_hugepage")
# Bits 63, 62 and 61 of a pagemap entry, which end up in its last byte: present, swapped, file page.
_WRITTEN = bytes(int(bool(byte & 0xC0) and not byte & 0x20) for byte in range(256))
_PAGES_PER_READ = 2**16


class Mapping(NamedTuple):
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


def read() -> list[Mapping]:
    """Every mapping in address order, or none where the system does not tell."""
    try:
        with open("/proc/self/maps", errors="replace") as file:
            rows = [line.rstrip("\n").split(maxsplit=5) for line in file]
    except OSError:
        return []
    spans = (row[0].partition("-") for row in rows)
    return [
        Mapping(int(start, 16), int(end, 16), row[1], row[5] if len(row) > 5 else "")
        for row, (start, _, end) in zip(rows, spans, strict=True)
    ]


def containing(mappings: list[Mapping], address: int) -> Mapping | None:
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
