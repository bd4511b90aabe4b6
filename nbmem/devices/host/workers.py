"""Child processes, such as a DataLoader's workers, and the memory that each has to itself."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass

import psutil

from nbmem.devices.host.systems import SYSTEM
from nbmem.records import Worker

_MOST_NEW_PIDS = 500  # With more new pids than this since the last sample, a full scan is no slower.
_SCAN_PAUSE_FACTOR = 50  # After a scan of all processes, the next waits this many times as long,
_SCAN_PAUSES = 0.2, 2.0  # but within these bounds, in seconds.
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


def private_memory(pid: int) -> int:
    """What ending the process would free. Zero if it has ended."""
    return (SYSTEM.private_and_share(pid) or (0, 0))[0]


def _has_ended(child: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return child.status() == psutil.STATUS_ZOMBIE
    return True


def added_ram() -> int | None:
    """What child processes add to this one's RAM, with shared pages counted once. None if it is hidden."""
    try:
        children, total = psutil.Process().children(recursive=True), 0
        for child in children:
            if (nbytes := SYSTEM.charged_to(child.pid)) is None and not _has_ended(child):
                return None
            total += nbytes or 0
    except (psutil.Error, OSError):
        return None
    return max(0, total - SYSTEM.charged_to_forks()) if children else 0


def latest_estimate() -> int:
    """What `Workers.estimate` last returned. The guard keeps it fresh while a cell runs."""
    return _latest_estimate


class Workers:
    """Measuring one takes about 15 ms a GiB, so a sample measures one, and estimates the rest."""

    def __init__(self) -> None:
        self._children: dict[int, _Child] = {}
        self._newest_pid: int | None = None
        self._paused_until = self._next_scan = self._changed_at = self._summed_at = 0.0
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
                if (anonymous := SYSTEM.anonymous(pid)) is None:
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
            self._next_scan = 0.0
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
        examined, newest = self._newest_pid, SYSTEM.newest_pid()
        if not SYSTEM.may_have_children():
            self._children, self._shared = {}, 0
        elif examined is not None and newest is not None and 0 <= newest - examined <= _MOST_NEW_PIDS:
            for pid in range(examined + 1, newest + 1):
                if (parent := SYSTEM.parent(pid)) == os.getpid() or parent in self._children:
                    self._add(pid)
        elif newest is not None or time.monotonic() >= self._next_scan:
            self._scan()
        self._newest_pid = newest
        return bool(self._children)

    def _scan(self) -> None:
        started, (shortest, longest) = time.monotonic(), _SCAN_PAUSES
        with contextlib.suppress(psutil.Error, OSError):
            for child in psutil.Process().children(recursive=True):
                self._add(child.pid)
        now = time.monotonic()
        self._next_scan = now + min(longest, max(shortest, _SCAN_PAUSE_FACTOR * (now - started)))

    def _add(self, pid: int) -> None:
        if pid not in self._children:
            self._children[pid] = _Child(anonymous=SYSTEM.anonymous(pid) or 0)
            self._changed_at = time.monotonic()

    def _remove(self, pid: int) -> None:
        del self._children[pid]
        self._shared, self._changed_at = 0, time.monotonic()

    def _measure_shared_pages(self) -> None:
        """Call it once all children are measured since one last came or went. Only then do shares add up."""
        shares = sum(child.share for child in self._children.values())
        self._shared = max(0, shares - SYSTEM.charged_to_forks())
        self._summed_at = time.monotonic()

    def _measure(self, pid: int) -> None:
        child, anonymous = self._children[pid], SYSTEM.anonymous(pid)
        measured = None if anonymous is None else SYSTEM.private_and_share(pid)
        child.measured_at = time.monotonic()
        if anonymous is None:
            self._remove(pid)
        elif measured is not None:
            private, share = measured
            # Pages that it has stopped sharing are now among its private ones, and must not count twice.
            self._shared, child.share = max(0, self._shared - max(0, child.share - share)), share
            child.first = private if child.first is None else child.first
            # If it started another program meanwhile, the measurement goes with the earlier, larger figure.
            child.private, child.anonymous = private, max(anonymous, SYSTEM.anonymous(pid) or 0)
            child.measurements += 1
            child.name = SYSTEM.program(pid) or "process"
