"""A small file that outlives SIGKILL, so that the next kernel can say what happened to this one."""

from __future__ import annotations

import atexit
import contextlib
import heapq
import json
import os
import sys
import tempfile
import time
from typing import Any

from nbmem.devices import registry as backends
from nbmem.devices.host import process
from nbmem.devices.host.kernel_records import FORMAT, RECORD_SIZE, files, folder, is_alive, own_prefix, parse
from nbmem.devices.host.limits import Limit
from nbmem.devices.host.systems import SYSTEM
from nbmem.records import Crash
from nbmem.wording import MIB

_MOST_POINTS = 24
_MOST_RECORDS = 20
_ABANDONED_AFTER = 14 * 24 * 3600  # seconds
_RAN_OUT_SHARE = 0.9  # A kernel that died this near its limit probably ran out of memory.


def _lock(descriptor: int) -> bool:
    """The lock ends with its process, is seen from other containers and hosts, and is not inherited."""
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
    """Writes this kernel's record. Without a folder that it can write to, it does nothing."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        kernel = os.path.basename(getattr(getattr(shell.parent, "parent", None), "connection_file", ""))
        self._state: dict[str, Any] = {"format": FORMAT, "pid": os.getpid(), "started": process.started()}
        self._state |= {"notebook": os.environ.get("JPY_SESSION_NAME", "")[-200:], "kernel": kernel[-100:]}
        self._state |= {"cell": None, "source": "", "kills": {}}
        self._points: list[tuple[float, int]] = []  # (seconds into the cell, bytes used)
        self._started = self._written_at = 0.0
        self._descriptor: int | None = None
        self.path = ""
        with contextlib.suppress(OSError):
            folder().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder().mkdir(mode=0o700, exist_ok=True)
            self._descriptor, self.path = tempfile.mkstemp(".json", own_prefix(), folder())
            self._state["locked"] = _lock(self._descriptor)
            atexit.register(self.close)

    def begin(self, cell: int | None, source: str, kills: dict[str, int]) -> None:
        """A cell starts. `kills` are the cgroups' counts so far."""
        self._state |= {"cell": cell, "source": source, "kills": dict(list(kills.items())[:2])}
        if type(path := self._shell.user_ns.get("__vsc_ipynb_file__")) is str:
            self._state |= {"notebook": path[-200:], "in_vscode": True}
        self._started, self._points = time.monotonic(), []

    def is_outdated(self, limit: Limit) -> bool:
        is_old = not self._points or time.monotonic() > self._written_at + 1
        return is_old or abs(limit.used - self._points[-1][1]) > limit.total / 100

    def mark_outdated(self) -> None:
        self._written_at = 0.0

    def write(self, limit: Limit, held: dict[str, int], burst: int, is_running: bool) -> None:
        """`burst` is how much memory may be added before the next write."""
        self._written_at = time.monotonic()
        points = self._points = [*self._points, (round(self._written_at - self._started, 2), limit.used)]
        if len(points) > _MOST_POINTS:  # Drop the point that is nearest in time to its neighbours.
            del points[min(range(1, len(points) - 1), key=lambda at: points[at + 1][0] - points[at - 1][0])]
        largest = heapq.nlargest(5, held.items(), key=lambda pair: pair[1])
        state = self._state | {"time": time.time(), "running": is_running, "climb": points, "burst": burst}
        state |= {"limit": limit.total, "limit_name": limit.name, "others": limit.others}
        # `%memtop` in other kernels shows this. While a cell runs, it would soon be out of date.
        state["cached"] = {} if is_running else backends.spare_caches()
        state["holders"] = [(name[:80], nbytes) for name, nbytes in largest if nbytes >= MIB]
        data = json.dumps(state, ensure_ascii=False).encode(errors="replace").ljust(RECORD_SIZE)
        if self._descriptor is not None and len(data) == RECORD_SIZE:
            with contextlib.suppress(OSError):
                _write_at_start(self._descriptor, data)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._descriptor is not None and os.getpid() == self._state["pid"]:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                os.close(descriptor)
                os.unlink(self.path)

    def take_previous(self, kills: dict[str, int]) -> Crash | None:
        """Returns this notebook's latest crash, and deletes the records of all its dead kernels.

        It also deletes other notebooks' records once they are old.
        """
        found = []
        others = (each for each in files() if each[0].name != os.path.basename(self.path))
        for position, (path, age) in enumerate(others):
            with contextlib.suppress(OSError), open(path, "r+b") as file:
                record = parse(file.read(2 * RECORD_SIZE))
                is_unlocked = _lock(file.fileno())
                crash = _crash(record, kills) if record else None
                if crash and record:
                    if not is_unlocked if record.get("locked") else is_alive(record):
                        continue
                    if self._is_same_notebook(record):
                        found += [crash] if crash.ran_out or not _may_be_a_restart(record) else []
                        file.close()
                        path.unlink()
                        continue
                if (is_unlocked or crash) and (age > _ABANDONED_AFTER or position >= _MOST_RECORDS):
                    file.close()
                    path.unlink()
        return max(found, key=lambda crash: (crash.was_running, crash.time), default=None)

    def _is_same_notebook(self, record: dict[str, Any]) -> bool:
        """Failing a name, the connection file tells: Jupyter restarts a dead kernel with the same one."""
        key = "notebook" if record["notebook"] and self._state["notebook"] else "kernel"
        return bool(record[key] == self._state[key])


def _may_be_a_restart(record: dict[str, Any]) -> bool:
    """VS Code restarts a kernel by killing it. Jupyter kills an idle one that is slow to end."""
    return bool(record.get("in_vscode") or not record["running"])


def _crash(record: dict[str, Any], kills: dict[str, int]) -> Crash | None:
    try:
        points = tuple((float(seconds), int(used)) for seconds, used in record["climb"])
        total, used = int(record["limit"]), points[-1][1]
        if not 0 < record["pid"] < 2**31 or type(record["notebook"] + record["kernel"]) is not str:
            return None
        for moment in (record["time"], record.get("started") or 0):
            time.localtime(moment)  # This raises unless the time is a valid date.
        was_killed = any(kills.get(group, 0) > count for group, count in record["kills"].items())
        # The last figure is one sample old, so allow for the growth since then.
        is_near = min(used + int(record["burst"]), 1.25 * used) >= _RAN_OUT_SHARE * total > 0
        # A kernel that is smaller than the room left is not what filled a shared machine.
        is_large = used - int(record.get("others", 0)) >= total - used
        return Crash(
            time=float(record["time"]),
            cell=None if record["cell"] is None else int(record["cell"]),
            source=str(record["source"]),
            was_running=bool(record["running"]),
            limit=total,
            limit_name=str(record["limit_name"]),
            climb=points,
            holders=tuple((str(name), int(nbytes)) for name, nbytes in record["holders"]),
            ran_out=was_killed or (is_near and is_large),
            has_hard_limit=SYSTEM.has_hard_limit,
        )
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, OSError):
        return None
