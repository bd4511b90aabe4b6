"""Reads the small text files in which Linux gives its figures."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

_MOST_BYTES = 8192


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


def status(pid: int | None = None) -> bytes:
    return read_small_file(f"/proc/{pid or 'self'}/status")


def parse_figures(text: bytes, *names: str) -> list[int | None]:
    """The number after each name, in bytes, from lines like `RssAnon:  12 kB` or `active_file 4096`."""
    text = b"\n" + text.replace(b":", b" ")
    lines = (text.partition(b"\n%s " % name.encode())[2].partition(b"\n")[0].split() for name in names)
    return [int(words[0]) * (1024 if b"kB" in words else 1) if words else None for words in lines]


def sum_figures(text: bytes, *names: str) -> int:
    return sum(filter(None, parse_figures(text, *names)))
