"""The host: this process's share of its RAM, the limit, and where to keep files."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from nbmem import lazy
from nbmem.errors import NbmemError
from nbmem.meters import cgroup, quick
from nbmem.wording import KIB, parse_size

if TYPE_CHECKING:
    import psutil
else:
    psutil = lazy.Module("psutil")


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def resident() -> int:
    pages = quick.read("/proc/self/statm").split()
    return int(pages[1]) * mmap.PAGESIZE if pages else int(_process(os.getpid()).memory_info().rss)


def anonymous() -> int:
    """What the system cannot take back from this process: all but the pages of files."""
    return quick.total(quick.read("/proc/self/status"), "RssAnon", "RssShmem", "VmSwap") or resident()


def writable_address_space() -> int:
    """What has been asked for, written to or not. Zero where that is unknown."""
    return quick.total(quick.read("/proc/self/status"), "VmData")


def highest_resident() -> int:
    """The process's record resident size. Only read: resetting it would change the user's `ru_maxrss`."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)


def limit() -> int:
    """The tightest of physical RAM, the cgroup's limit and JupyterHub's MEM_LIMIT."""
    return min(filter(None, [psutil.virtual_memory().total, cgroup.limit(), advised_limit()]))


def advised_limit() -> int | None:
    with contextlib.suppress(KeyError, NbmemError):
        return parse_size(os.environ["MEM_LIMIT"])
    return None


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "nbmem")
