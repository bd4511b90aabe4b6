"""Child processes, such as a DataLoader's workers, and the memory that each has to itself."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nbmem import lazy
from nbmem.meters import quick
from nbmem.readings import Worker

if TYPE_CHECKING:
    import psutil
else:
    psutil = lazy.Module("psutil")

_MOST_NEW_PIDS = 500  # to examine in one sample; beyond that a full scan is no slower


@dataclass(eq=False, repr=False)
class _Child:
    """What the weighings of one process have shown."""

    name: str
    first: int | None = None  # private bytes at the first weighing
    private: int = 0
    anonymous: int = 0  # at the last weighing
    share: int = 0  # of the anonymous pages that it shares, at the last weighing
    weighings: int = 0
    weighed_at: float = 0.0


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # reaps nothing
    except ChildProcessError:
        return False
    except (AttributeError, OSError):  # the system has no such call
        pass
    return True


def _newest_pid() -> int | None:
    fields = quick.read("/proc/loadavg").split()
    return int(fields[-1]) if fields else None


def _anonymous(pid: int) -> int | None:
    """None if the process has ended."""
    if status := quick.read(f"/proc/{pid}/status"):
        return quick.figures(status, "RssAnon")[0]
    return 0 if psutil.pid_exists(pid) else None


def _runs_in_our_memory(pid: int) -> bool:
    """A child of `vfork` does, until it starts its program. A true fork has far fewer pages of files."""
    theirs, ours = (quick.figures(quick.read(f"/proc/{each}/status"), "RssFile") for each in (pid, "self"))
    return theirs == ours != [None]


def _rollup(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb", buffering=0) as file:
        return file.read(4096)
    return b""


def _private_and_share(pid: int) -> tuple[int, int] | None:
    """Its own pages, files aside, and its share of those that a fork has left it in common with others."""
    if rollup := _rollup(pid):
        private = quick.total(rollup, "Private_Dirty")
        return private, max(0, quick.total(rollup, "Pss_Anon") - private)
    with contextlib.suppress(psutil.Error, OSError):
        return int(psutil.Process(pid).memory_full_info().uss), 0
    return None


def _lent() -> int:
    """The share of this process's pages that its forks carry, and that its resident size counts in full."""
    anonymous, own_share = quick.figures(_rollup(os.getpid()), "Anonymous", "Pss_Anon")
    return 0 if anonymous is None or own_share is None else anonymous - own_share


def added_ram() -> int | None:
    """What child processes add to this one's RAM, with shared pages counted once. None if it is hidden."""
    try:
        children, total = psutil.Process().children(recursive=True), 0
        for child in children:
            anonymous, shared = quick.figures(_rollup(child.pid), "Pss_Anon", "Pss_Shmem")
            with contextlib.suppress(psutil.NoSuchProcess):
                total += child.memory_full_info().uss if anonymous is None else anonymous + (shared or 0)
    except (psutil.Error, OSError):
        return None
    return max(0, total - _lent()) if children else 0


class Workers:
    """Weighing one takes about 15 ms a GiB, so samples take turns, and follow a cheap counter in between."""

    def __init__(self) -> None:
        self._children: dict[int, _Child] = {}
        self._newest_pid: int | None = None
        self._rested_at = self._changed_at = self._summed_at = 0.0
        self._in_common = 0  # pages that this process has left behind, and that they still share
        self._lock = threading.RLock()

    def estimate(self, patience: float) -> int:
        """The private bytes of them all. It rests `patience` times as long as a weighing took."""
        with self._lock:
            if not self._find():
                return 0
            if (started := time.monotonic()) >= self._rested_at:
                pid = min(self._children, key=lambda pid: self._children[pid].weighed_at)
                if self._children[pid].weighed_at > max(self._changed_at, self._summed_at):
                    self._weigh_what_is_in_common()
                else:
                    self._weigh(pid)
                self._rested_at = started + patience * min(0.05, time.monotonic() - started)
            total = 0
            for pid, child in list(self._children.items()):
                if (anonymous := _anonymous(pid)) is None:
                    self._remove(pid)
                    continue
                if anonymous < 2 * child.share:
                    # It has let go of pages that it shared, as a fork does when it starts another program.
                    child.share, self._in_common, self._changed_at = 0, 0, time.monotonic()
                total += max(0, child.private + anonymous - child.anonymous)
            return total + self._in_common

    def read(self, afresh: bool = True) -> tuple[Worker, ...]:
        """Each of them, largest first."""
        with self._lock:
            if afresh and self._find():
                for pid in list(self._children):
                    self._weigh(pid)
            rows = (
                Worker(
                    pid, each.name, each.private, each.private - each.first if each.weighings > 1 else None
                )
                for pid, each in self._children.items()
                if each.first is not None
            )
            return tuple(sorted(rows, key=lambda row: -row.private))

    def _find(self) -> bool:
        """Take in new descendants. Returns whether there are any at all."""
        examined, newest = self._newest_pid, _newest_pid()
        if not _has_children():
            self._children, self._in_common = {}, 0
        elif examined is not None and newest is not None and 0 <= newest - examined <= _MOST_NEW_PIDS:
            for pid in range(examined + 1, newest + 1):
                process, parent = quick.figures(quick.read(f"/proc/{pid}/status"), "Tgid", "PPid")
                if process == pid and (parent == os.getpid() or parent in self._children):
                    self._add(pid)
        elif newest is not None or time.monotonic() >= self._rested_at:
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process().children(recursive=True):
                    self._add(child.pid)
        self._newest_pid = newest
        return bool(self._children)

    def _add(self, pid: int) -> None:
        if pid not in self._children:
            self._children[pid], self._changed_at = (
                _Child("", anonymous=_anonymous(pid) or 0),
                time.monotonic(),
            )

    def _remove(self, pid: int) -> None:
        del self._children[pid]
        self._in_common, self._changed_at = 0, time.monotonic()

    def _weigh_what_is_in_common(self) -> None:
        """Shares only add up when all were weighed with the same processes around."""
        self._in_common = max(0, sum(child.share for child in self._children.values()) - _lent())
        self._summed_at = time.monotonic()

    def _weigh(self, pid: int) -> None:
        child, anonymous = self._children[pid], _anonymous(pid)
        weight = None if anonymous is None or _runs_in_our_memory(pid) else _private_and_share(pid)
        child.weighed_at = time.monotonic()
        if anonymous is None:
            self._remove(pid)
        elif weight is not None:
            private, child.share = weight
            child.first = private if child.first is None else child.first
            # If it started another program meanwhile, the weight belongs with the earlier counter.
            child.private, child.anonymous = private, max(anonymous, _anonymous(pid) or 0)
            child.weighings += 1
            child.name = quick.read(f"/proc/{pid}/comm").decode(errors="replace").strip() or "process"
