"""Child processes, such as a DataLoader's workers, and the memory that each has to itself."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass

import psutil

from nbmem.devices.host.process import parse_figures, read_small_file, status, sum_figures
from nbmem.records import Worker

_MOST_NEW_PIDS = 500  # With more new pids than this since the last sample, a full scan is no slower.
_latest_estimate = 0


@dataclass(eq=False, repr=False)
class _Child:
    """What the measurements of one process have shown."""

    name: str = ""
    first: int | None = None  # private bytes at the first measurement
    private: int = 0
    anonymous: int = 0  # at the last measurement
    share: int = 0  # of the anonymous pages that it shares, at the last measurement
    measurements: int = 0
    measured_at: float = 0.0


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # This reaps no child.
    except ChildProcessError:
        return False
    except (AttributeError, OSError):  # The system has no such call.
        pass
    return True


def _newest_pid() -> int | None:
    fields = read_small_file("/proc/loadavg").split()
    return int(fields[-1]) if fields else None


def _anonymous(pid: int) -> int | None:
    """None if the process has ended."""
    if text := status(pid):
        return parse_figures(text, "RssAnon")[0]
    return 0 if psutil.pid_exists(pid) else None


def _runs_in_our_memory(pid: int) -> bool:
    """A child of `vfork` does, until it starts its program. A true fork has far fewer pages of files."""
    theirs, ours = parse_figures(status(pid), "RssFile"), parse_figures(status(), "RssFile")
    return theirs == ours != [None]


def _rollup(pid: int) -> bytes:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb", buffering=0) as file:
        return file.read(4096)
    return b""


def _private_and_share(pid: int) -> tuple[int, int] | None:
    """Its private pages, apart from those of files, and its share of the pages that forks share."""
    if rollup := _rollup(pid):
        private = sum_figures(rollup, "Private_Dirty")
        return private, max(0, sum_figures(rollup, "Pss_Anon") - private)
    with contextlib.suppress(psutil.Error, OSError):
        return int(psutil.Process(pid).memory_full_info().uss), 0
    return None


def private_memory(pid: int) -> int:
    """What ending the process would free. Zero if it has ended."""
    return (_private_and_share(pid) or (0, 0))[0]


def _charged_to_forks() -> int:
    """The part of this process's pages that Linux charges to its forks. Its resident size has them too."""
    anonymous, own_share = parse_figures(_rollup(os.getpid()), "Anonymous", "Pss_Anon")
    return 0 if anonymous is None or own_share is None else anonymous - own_share


def added_ram() -> int | None:
    """What child processes add to this one's RAM, with shared pages counted once. None if it is hidden."""
    try:
        children, total = psutil.Process().children(recursive=True), 0
        for child in children:
            anonymous, shared = parse_figures(_rollup(child.pid), "Pss_Anon", "Pss_Shmem")
            with contextlib.suppress(psutil.NoSuchProcess):
                total += child.memory_full_info().uss if anonymous is None else anonymous + (shared or 0)
    except (psutil.Error, OSError):
        return None
    return max(0, total - _charged_to_forks()) if children else 0


def latest_estimate() -> int:
    """What `Workers.estimate` last returned. The guard keeps it fresh while a cell runs."""
    return _latest_estimate


class Workers:
    """Measuring one takes about 15 ms a GiB, so a sample measures one, and estimates the rest by RssAnon."""

    def __init__(self) -> None:
        self._children: dict[int, _Child] = {}
        self._newest_pid: int | None = None
        self._paused_until = self._changed_at = self._summed_at = 0.0
        self._shared = 0  # bytes that the children still share, but this process no longer does
        self._lock = threading.RLock()

    def estimate(self, pause_factor: float) -> int:
        """The bytes that all children add. After a measurement it waits `pause_factor` times as long."""
        global _latest_estimate
        with self._lock:
            if not self._find():
                _latest_estimate = 0
                return 0
            if (started := time.monotonic()) >= self._paused_until:
                pid = min(self._children, key=lambda pid: self._children[pid].measured_at)
                if self._children[pid].measured_at > max(self._changed_at, self._summed_at):
                    self._measure_shared_pages()
                else:
                    self._measure(pid)
                self._paused_until = started + pause_factor * min(0.05, time.monotonic() - started)
            total = 0
            for pid, child in list(self._children.items()):
                if (anonymous := _anonymous(pid)) is None:
                    self._remove(pid)
                    continue
                if anonymous < 2 * child.share:
                    # It has let go of pages that it shared, as a fork does when it starts another program.
                    child.share, self._shared, self._changed_at = 0, 0, time.monotonic()
                total += max(0, child.private + anonymous - child.anonymous)
            _latest_estimate = total + self._shared
            return _latest_estimate

    def read(self) -> tuple[Worker, ...]:
        """Each child, largest first."""
        with self._lock:
            if self._find():
                for pid in list(self._children):
                    self._measure(pid)
            rows = []
            for pid, child in self._children.items():
                if child.first is not None:
                    growth = child.private - child.first if child.measurements > 1 else None
                    rows.append(Worker(pid, child.name, child.private, growth))
            return tuple(sorted(rows, key=lambda row: -row.private))

    def _find(self) -> bool:
        """Add new descendants. Returns whether there are any at all."""
        examined, newest = self._newest_pid, _newest_pid()
        if not _has_children():
            self._children, self._shared = {}, 0
        elif examined is not None and newest is not None and 0 <= newest - examined <= _MOST_NEW_PIDS:
            for pid in range(examined + 1, newest + 1):
                group_id, parent = parse_figures(status(pid), "Tgid", "PPid")
                if group_id == pid and (parent == os.getpid() or parent in self._children):
                    self._add(pid)
        elif newest is not None or time.monotonic() >= self._paused_until:
            with contextlib.suppress(psutil.Error, OSError):
                for child in psutil.Process().children(recursive=True):
                    self._add(child.pid)
        self._newest_pid = newest
        return bool(self._children)

    def _add(self, pid: int) -> None:
        if pid not in self._children:
            self._children[pid] = _Child(anonymous=_anonymous(pid) or 0)
            self._changed_at = time.monotonic()

    def _remove(self, pid: int) -> None:
        del self._children[pid]
        self._shared, self._changed_at = 0, time.monotonic()

    def _measure_shared_pages(self) -> None:
        """Call it once all children are measured since one last came or went. Only then do shares add up."""
        self._shared = max(0, sum(child.share for child in self._children.values()) - _charged_to_forks())
        self._summed_at = time.monotonic()

    def _measure(self, pid: int) -> None:
        child, anonymous = self._children[pid], _anonymous(pid)
        measured = None if anonymous is None or _runs_in_our_memory(pid) else _private_and_share(pid)
        child.measured_at = time.monotonic()
        if anonymous is None:
            self._remove(pid)
        elif measured is not None:
            private, share = measured
            # Pages that it has stopped sharing are now among its private ones, and must not count twice.
            self._shared, child.share = max(0, self._shared - max(0, child.share - share)), share
            child.first = private if child.first is None else child.first
            # If it started another program meanwhile, the measurement goes with the earlier, larger RssAnon.
            child.private, child.anonymous = private, max(anonymous, _anonymous(pid) or 0)
            child.measurements += 1
            child.name = read_small_file(f"/proc/{pid}/comm").decode(errors="replace").strip() or "process"
