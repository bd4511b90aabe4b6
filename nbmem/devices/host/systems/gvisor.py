"""gVisor, the sandbox of many hosted notebooks. It imitates Linux, but much of its /proc is placeholders.

Its resident size has the whole of each library that was touched, which for PyTorch is gigabytes. Only `smaps`
tells those pages apart, and that takes about 15 ms to read.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
import time
from typing import NamedTuple

from nbmem.devices.host.systems.base import System
from nbmem.devices.host.systems.linux import RAM_PATHS, Linux
from nbmem.devices.host.systems.proc_files import parse_figures, read_small_file, status
from nbmem.wording import KIB, MIB

# A mapping's path, and then its resident and its anonymous KiB.
_MAPPING_WITH_PATH = re.compile(r" (/.*)\nSize:.*\nRss: +(\d+) kB\n(?:.*\n)*?Anonymous: +(\d+) kB")
_CHANGE_WORTH_A_READING = 8 * MIB
_SAMPLERS_PAUSE = 0.25  # seconds between its readings of one process


class _Reading(NamedTuple):
    time: float
    resident: int
    in_files: int
    in_shared_memory: int


def is_gvisor() -> bool:
    """Linux has had RssAnon since 4.5. What lacks it is treated alike, whatever its name."""
    resident, anonymous = parse_figures(status(), "VmRSS", "RssAnon")
    return resident is not None and anonymous is None


def _read_smaps(pid: int, resident: int) -> _Reading:
    in_files = in_shared_memory = 0
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps", errors="replace") as file:
        for path, present, anonymous in _MAPPING_WITH_PATH.findall(file.read()):
            if path.startswith(RAM_PATHS):
                in_shared_memory += int(present) - int(anonymous)
            else:
                in_files += int(present) - int(anonymous)
    return _Reading(time.monotonic(), resident, in_files * KIB, in_shared_memory * KIB)


@functools.lru_cache(maxsize=1024)
def _latest_reading(pid: int) -> list[_Reading]:
    """A place for one reading. Those of processes that have ended drop out of the cache."""
    return []


def _without_files(pid: int) -> int | None:
    resident, writable = parse_figures(status(pid), "VmRSS", "VmData")
    if not resident:
        return None
    latest = _latest_reading(pid)
    if not latest or (abs(resident - latest[0].resident) >= _CHANGE_WORTH_A_READING and _may_read(latest[0])):
        latest[:] = [_read_smaps(pid, resident)]
    # The second figure keeps a library that was loaded since the reading from looking like a leak.
    return max(0, min(resident - latest[0].in_files, (writable or resident) + latest[0].in_shared_memory))


def _may_read(latest: _Reading) -> bool:
    is_sampler = threading.current_thread() is not threading.main_thread()
    return not is_sampler or time.monotonic() > latest.time + _SAMPLERS_PAUSE


def _is_a_fork(pid: int) -> bool:
    theirs, ours = (read_small_file(f"/proc/{each}/cmdline") for each in (pid, "self"))
    return pid != os.getpid() and theirs == ours


@functools.lru_cache(maxsize=1024)
def _inherited(fork: int) -> int:
    """The most that it can have shared with this process when it was first seen."""
    return min(_without_files(fork) or 0, _without_files(os.getpid()) or 0)


class GVisor(Linux):
    name = "gVisor"
    has_hard_limit = False  # It accepts an RLIMIT_DATA, and does not apply it to `mmap`.

    def anonymous(self, pid: int | None = None) -> int | None:
        """No figure tells shared pages from private ones, so a fork counts only for what it has added."""
        nbytes = _without_files(pid or os.getpid())
        return max(0, nbytes - _inherited(pid)) if nbytes and pid and _is_a_fork(pid) else nbytes

    # The newest pid is always 0, `smaps` calls every page private, and `mincore` calls every page resident.
    newest_pid = System.newest_pid
    private_and_share = System.private_and_share
    charged_to = System.charged_to
    absent_bytes = System.absent_bytes
