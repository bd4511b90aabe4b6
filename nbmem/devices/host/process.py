"""This process: its share of RAM, its identity, and what its environment says."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

from nbmem.devices.host.systems import SYSTEM
from nbmem.devices.host.systems.base import own_process
from nbmem.errors import NbmemError
from nbmem.wording import parse_size

_CLOCK_ERROR = 2  # seconds by which two readings of a process's start can differ


def anonymous() -> int:
    """What limits count of this process. If the system does not say, the resident size is the nearest."""
    return SYSTEM.anonymous() or SYSTEM.resident()


def writable_address_space() -> int:
    """What has been asked for, written to or not. If the system does not say, what has been written."""
    return SYSTEM.writable_address_space() or anonymous()


def is_users(pid: int) -> bool:
    """Whether the process exists, and belongs to the user who runs this one."""
    with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
        return bool(psutil.Process(pid).username() == own_process().username())
    return False


def started() -> float | None:
    """When this process started. With its pid, that identifies it."""
    with contextlib.suppress(psutil.Error, OSError):
        return SYSTEM.start_time(own_process())
    return None


def is_running(pid: int, started: float | None) -> bool:
    """False if the process has ended, even if another has got its pid. True in doubt."""
    try:
        other = psutil.Process(pid)
        return started is None or abs(SYSTEM.start_time(other) - started) < _CLOCK_ERROR
    except (psutil.NoSuchProcess, ValueError, OverflowError):
        return False
    except (psutil.Error, OSError):
        return True


def advised_limit() -> int | None:
    """The limit that JupyterHub announces, which may not be enforced."""
    with contextlib.suppress(KeyError, NbmemError):
        return parse_size(os.environ["MEM_LIMIT"])
    return None


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "nbmem")
