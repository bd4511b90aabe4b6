"""The private folder for saved copies: on a real disk, and gone when the kernel ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
import shutil
import socket
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from nbmem import lazy
from nbmem.errors import NbmemError
from nbmem.meters import host

if TYPE_CHECKING:
    import psutil
else:
    psutil = lazy.Module("psutil")

_IN_RAM = ("tmpfs", "ramfs", "devtmpfs")
_NAME = r"undo-(?P<host>.*)-(?P<pid>\d+)-[^-]+"
_ABANDONED_AFTER = 14 * 24 * 3600  # for the folders of other hosts, whose processes cannot be seen


def _places(chosen: str) -> list[Path]:
    usual = [
        str(host.cache_folder()),
        tempfile.gettempdir(),
        *(["/var/tmp"] if os.name == "posix" else []),
    ]
    return [Path(os.path.expanduser(place)) for place in ([chosen] if chosen else usual)]


def create(chosen: str) -> Path:
    """A new folder that only the user can read, inside `chosen` or else the first usual place that works."""
    problems = []
    for place in _places(chosen):
        if is_in_ram(place):
            problems.append(f"{place} is in RAM")
            continue
        try:
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = Path(
                tempfile.mkdtemp(prefix=f"undo-{socket.gethostname()}-{os.getpid()}-", dir=place.resolve())
            )
        except OSError as error:
            problems.append(f"{place}: {error.strerror}")
            continue
        (folder / ".nbmem").touch(0o600)
        atexit.register(_remove_own, folder, os.getpid())
        sweep(chosen)
        return folder
    raise NbmemError(
        f"there is no folder to save to ({'; '.join(problems)}). "
        "Set one with %config Nbmem.undo_folder = PATH"
    )


def is_in_ram(path: Path) -> bool:
    real = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in _IN_RAM


def _remove_own(folder: Path, pid: int) -> None:
    if os.getpid() == pid:  # and not a forked worker
        shutil.rmtree(folder, ignore_errors=True)


def _undo_folders(place: Path) -> list[Path]:
    try:
        return [place / name for name in os.listdir(place) if name.startswith("undo-")]
    except OSError:
        return []


def sweep(chosen: str) -> None:
    """Remove the folders of kernels that were killed."""
    for folder in (each for place in _places(chosen) for each in _undo_folders(place)):
        name = re.fullmatch(_NAME, folder.name)
        with contextlib.suppress(OSError):
            if name and (folder / ".nbmem").exists():
                is_here = name["host"] == socket.gethostname()
                is_old = time.time() - folder.stat().st_mtime > _ABANDONED_AFTER
                if not psutil.pid_exists(int(name["pid"])) if is_here else is_old:
                    shutil.rmtree(folder)
