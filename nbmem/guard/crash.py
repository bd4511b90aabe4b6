"""A small file that outlives SIGKILL, so that the next kernel can say what happened to this one."""

from __future__ import annotations

import atexit
import contextlib
import heapq
import json
import os
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbmem import lazy
from nbmem.meters import host
from nbmem.meters.pressure import Line
from nbmem.wording import MIB

if TYPE_CHECKING:
    import psutil

    from nbmem import records
else:
    psutil = lazy.Module("psutil")
    records = lazy.Module("nbmem.records")

FORMAT = 1
_SIZE = 4096  # one page, always written whole
_MOST_POINTS = 24
_MOST_RECORDS = 20
_ABANDONED_AFTER = 14 * 24 * 3600
_NEAR = 0.9


def folder() -> Path:
    return host.cache_folder() / "crashes"


def _lock(descriptor: int) -> bool:
    """The lock goes with its process, and is seen from other containers and hosts. A fork does not get it."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def _write_at_start(descriptor: int, data: bytes) -> None:
    if sys.platform == "win32":
        os.lseek(descriptor, 0, os.SEEK_SET)
        os.write(descriptor, data)
    else:
        os.pwrite(descriptor, data, 0)


class Recorder:
    """Without a folder that it can write to, it does nothing."""

    def __init__(self, notebook: str, kernel: str, kills: dict[str, int]) -> None:
        self._state: dict[str, Any] = {"format": FORMAT, "notebook": notebook[-200:], "kernel": kernel[-100:]}
        self._state |= {
            "pid": os.getpid(),
            "kills": dict(list(kills.items())[:2]),
            "cell": None,
            "source": "",
        }
        self._climb: list[tuple[float, int]] = []
        self._started = self._written_at = 0.0
        self._descriptor: int | None = None
        self.path = ""
        with contextlib.suppress(OSError):
            folder().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder().mkdir(mode=0o700, exist_ok=True)
            self._descriptor, self.path = tempfile.mkstemp(".json", dir=folder())
            self._state["locked"] = _lock(self._descriptor)
            atexit.register(self.close)

    def begin(self, cell: int | None, source: str) -> None:
        self._state |= {"cell": cell, "source": source}
        self._started, self._climb = time.monotonic(), []

    def is_behind(self, line: Line) -> bool:
        is_old = not self._climb or time.monotonic() > self._written_at + 1
        return is_old or abs(line.used - self._climb[-1][1]) > line.limit / 100

    def fall_behind(self) -> None:
        self._written_at = 0.0

    def write(self, line: Line, held: dict[str, int], burst: int, is_running: bool) -> None:
        """`burst` is how much memory may be added before the next write."""
        self._written_at = time.monotonic()
        climb = self._climb = [*self._climb, (round(self._written_at - self._started, 2), line.used)]
        if len(climb) > _MOST_POINTS:  # drop the point that is nearest in time to its neighbours
            del climb[min(range(1, len(climb) - 1), key=lambda at: climb[at + 1][0] - climb[at - 1][0])]
        largest = heapq.nlargest(5, held.items(), key=lambda pair: pair[1])
        state = self._state | {"time": time.time(), "running": is_running, "climb": climb, "burst": burst}
        state |= {"limit": line.limit, "limit_name": line.name}
        state["holders"] = [(name[:80], nbytes) for name, nbytes in largest if nbytes >= MIB]
        data = json.dumps(state, ensure_ascii=False).encode(errors="replace").ljust(_SIZE)
        if self._descriptor is not None and len(data) == _SIZE:
            with contextlib.suppress(OSError):
                _write_at_start(self._descriptor, data)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._descriptor is not None and os.getpid() == self._state["pid"]:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                os.close(descriptor)
                os.unlink(self.path)


def take(notebook: str, kernel: str, kills: dict[str, int]) -> records.Crash | None:
    """The latest record of a dead kernel of this notebook. Each is told once. Call it before recording."""
    found = []
    for position, (path, age) in enumerate(_files()):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            record = _parse(file.read(2 * _SIZE))
            is_free = _lock(file.fileno())
            crash = record and _crash(record, kills)
            if crash and record:
                if not is_free if record.get("locked") else psutil.pid_exists(int(record["pid"])):
                    continue  # it is running
                is_ours = record["notebook"] == notebook[-200:] or (
                    kernel and record["kernel"] == kernel[-100:]
                )
                found += [crash] if is_ours else []
            else:
                is_ours = False
            if is_ours or ((is_free or crash) and (age > _ABANDONED_AFTER or position >= _MOST_RECORDS)):
                file.close()
                path.unlink()
    return max(found, key=lambda crash: (crash.was_running, crash.time), default=None)


def _files() -> Iterator[tuple[Path, float]]:
    """The user's own records with their ages, newest first."""
    ages = {}
    with contextlib.suppress(OSError):
        for path in (each for each in folder().iterdir() if each.suffix == ".json"):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and (sys.platform == "win32" or status.st_uid == os.getuid()):
                    ages[path] = time.time() - status.st_mtime
    yield from sorted(ages.items(), key=lambda pair: pair[1])


def _parse(data: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(data)
        if type(record) is dict and record.get("format") == FORMAT:
            return record
    return None


def _crash(record: dict[str, Any], kills: dict[str, int]) -> records.Crash | None:
    try:
        climb = tuple((float(seconds), int(used)) for seconds, used in record["climb"])
        limit, used = int(record["limit"]), climb[-1][1]
        if not 0 < record["pid"] < 2**31 or type(record["notebook"] + record["kernel"]) is not str:
            return None
        time.localtime(record["time"])  # refuses what is no date
        was_killed = any(kills.get(group, 0) > count for group, count in record["kills"].items())
        return records.Crash(
            time=float(record["time"]),
            cell=None if record["cell"] is None else int(record["cell"]),
            source=str(record["source"]),
            was_running=bool(record["running"]),
            limit=limit,
            limit_name=str(record["limit_name"]),
            climb=climb,
            holders=tuple((str(name), int(nbytes)) for name, nbytes in record["holders"]),
            # The last figure is one sample old, so allow for what it was gaining.
            ran_out=was_killed or min(used + int(record["burst"]), 1.25 * used) >= _NEAR * limit > 0,
        )
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, OSError):
        return None
