"""gVisor, the sandbox of many hosted notebooks. It imitates Linux, but much of its /proc is placeholders."""

from __future__ import annotations

import functools
import os

from nbmem.devices.host.systems.base import System
from nbmem.devices.host.systems.linux import Linux
from nbmem.devices.host.systems.proc_files import parse_figures, read_small_file, status


def is_gvisor() -> bool:
    """Linux has had RssAnon since 4.5. What lacks it is treated alike, whatever its name."""
    resident, anonymous = parse_figures(status(), "VmRSS", "RssAnon")
    return resident is not None and anonymous is None


def _resident(pid: int | None = None) -> int:
    return parse_figures(status(pid), "VmRSS")[0] or 0


def _is_a_fork(pid: int) -> bool:
    theirs, ours = (read_small_file(f"/proc/{each}/cmdline") for each in (pid, "self"))
    return pid != os.getpid() and theirs == ours


@functools.lru_cache(maxsize=1024)
def _inherited(fork: int) -> int:
    """The most that it can have shared with this process when it was first seen."""
    return min(_resident(fork), _resident())


class GVisor(Linux):
    name = "gVisor"
    measure = System.measure
    has_hard_limit = False  # It accepts an RLIMIT_DATA, and applies it only to `brk`.

    def anonymous(self, pid: int | None = None) -> int | None:
        """No figure tells shared pages from private ones, so a fork counts only for what it has added."""
        if not (resident := _resident(pid)):
            return None
        return max(0, resident - _inherited(pid)) if pid and _is_a_fork(pid) else resident

    # The newest pid is always 0, `smaps` calls every page private, and `mincore` calls every page resident.
    newest_pid = System.newest_pid
    private_and_share = System.private_and_share
    charged_to = System.charged_to
    absent_bytes = System.absent_bytes
