"""Runs the guard and the crash record around each cell."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from nbmem import lazy
from nbmem.errors import MemoryGuardError
from nbmem.guard import crash
from nbmem.guard.hard_limit import HardLimit
from nbmem.guard.watch import Watch
from nbmem.heap import frames
from nbmem.heap.frames import holding_nothing
from nbmem.ipython.watcher import Watcher
from nbmem.meters import host, malloc
from nbmem.meters.pressure import Line, nearest_that_kills
from nbmem.session import Session
from nbmem.tracking.gauge import INTERVAL, Gauge
from nbmem.wording import GIB, MIB

if TYPE_CHECKING:
    from nbmem import render
else:
    render = lazy.Module("nbmem.render")

# Ignored by default, so a late one is harmless, and unlike SIGUSR1 it is no scheduler's.
_SIGNAL = getattr(signal, "SIGURG", None) or signal.SIGABRT
_FASTEST_GROWTH = 20 * GIB  # a second; sets how long the system's own figures may go unread
_LONGEST_GAP = 0.5  # seconds
_HASTY_INTERVAL, _RELAXED_INTERVAL = 0.004, 0.2
_RELIEF = 0.02  # of the limit


class Guard(Watcher):
    job = "guard against running out of memory"

    def __init__(self, session: Session, shell: Any) -> None:
        self._session, self._shell, self._pid = session, shell, os.getpid()
        self._hard_limit = HardLimit()
        self._watch: Watch | None = None
        self._lines: list[Line] = []
        self._read_at, self._level_read, self._setting_read = 0.0, 0, ""
        self._wanted: tuple[str, Line] | None = None
        self._to_say: list[str] = []
        self._speaker: threading.Thread | None = None
        self._pauses, self._is_acting = 0, False
        self._previous_handler: Any = None
        notebook = os.environ.get("JPY_SESSION_NAME", "")
        kernel = os.path.basename(getattr(getattr(shell.parent, "parent", None), "connection_file", ""))
        kills = session.pressure.kills_so_far()
        self._crash = crash.take(notebook, kernel, kills)
        self._recorder = crash.Recorder(notebook, kernel, kills)
        session.unguarded = self._paused

    def close(self) -> None:
        self.code_ended()
        self._session.unguarded = contextlib.nullcontext
        self._recorder.close()
        if signal.getsignal(_SIGNAL) == self._on_signal:
            signal.signal(_SIGNAL, self._previous_handler or signal.SIG_DFL)

    def cell_started(self, cell: int | None, source: str) -> None:
        if self._crash:  # told in a cell, since nobody sees what autoload prints
            told, self._crash = self._crash, None
            render.show(told)
        self._recorder.begin(cell, source)
        self.rearm()

    def rearm(self) -> None:
        """Start from the present level and settings."""
        level, in_workers, lines = self._read()
        self._watch, self._wanted = Watch(level, in_workers), None
        self._record(lines[0], is_running=True)
        if (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(_SIGNAL) != self._on_signal
        ):
            self._previous_handler = signal.signal(_SIGNAL, self._on_signal)
        self._impose_hard_limit(lines)

    def sampled(self, gauge: Gauge) -> None:
        if self._to_say and not (self._speaker and self._speaker.is_alive()):
            # Printing can take long enough for a fast leak to reach the limit, so the sampler leaves it.
            self._speaker = threading.Thread(target=self._say, name="nbmem warning", daemon=True)
            self._speaker.start()
        if (watch := self._watch) is None:
            return
        level, in_workers, lines = self._read()
        wanted = watch.add(level, in_workers, lines)
        is_close = lines[0].room < max(256 * MIB, 3 * watch.trend.burst)
        is_relaxed = gauge.seconds > _LONGEST_GAP and lines[0].room > _FASTEST_GROWTH * _RELAXED_INTERVAL
        usual = _RELAXED_INTERVAL if is_relaxed else INTERVAL
        gauge.interval = _HASTY_INTERVAL if is_close and watch.trend.is_growing else usual
        gauge.note_workers(in_workers)
        if wanted and self._session.settings.guard != "off" and not self._pauses and not self._is_acting:
            if (
                self._wanted and wanted[0] == "stop"
            ):  # no answer yet: all that can be done during `backward()`
                malloc.trim()
            self._wanted = wanted
        if self._wanted and not self._is_acting:  # again and again, since one can slip in just before a wait
            self._signal_main_thread()
        if self._recorder.is_behind(lines[0]):
            self._record(lines[0], is_running=True)

    def code_ended(self) -> None:
        self._watch = self._wanted = None
        self._hard_limit.lift()

    def cell_ended(self, result: Any) -> None:
        if self._speaker:
            self._speaker.join()
        self._say()
        self._record(self._read()[2][0], is_running=False)

    def _read(self) -> tuple[int, int, list[Line]]:
        """(this process and its workers, its workers, the lines)."""
        now, known = time.monotonic(), self._lines
        is_near = bool(known) and known[0].room < known[0].limit / 3
        in_workers = self._session.workers.estimate(patience=3 if is_near else 50)
        level = host.anonymous() + in_workers
        room = known[0].room - max(0, level - self._level_read) if known else 0
        is_stale = now - self._read_at >= min(_LONGEST_GAP, room / _FASTEST_GROWTH)
        if is_stale or self._session.settings.guard != self._setting_read:
            self._lines, self._read_at, self._level_read = self._session.lines(level), now, level
            self._setting_read = self._session.settings.guard
        gain = level - self._level_read
        return level, in_workers, [line._replace(used=line.used + gain) for line in self._lines]

    def _signal_main_thread(self) -> None:
        if signal.getsignal(_SIGNAL) != self._on_signal:
            self._wanted = None  # the cell has taken the signal for itself
        elif hasattr(signal, "pthread_kill"):  # a real signal also ends a wait, as for workers
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
        else:
            _thread.interrupt_main(_SIGNAL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        watch, wanted = self._watch, self._wanted
        if wanted is None and callable(self._previous_handler):
            self._previous_handler(number, frame)
        if wanted is None or self._is_acting:
            return
        self._is_acting = True
        try:
            if watch and frame and not self._pauses and os.getpid() == self._pid:
                self._act(watch, *wanted, frame)
        finally:
            self._wanted, self._is_acting = None, False

    def _act(self, watch: Watch, step: str, line: Line, frame: FrameType) -> None:
        __tracebackhide__ = True
        # Anywhere but in the user's code, such as in the event loop, an error would end the kernel.
        if step == "stop" and not any(map(self._is_users, frames.stack(frame))):
            if sys.getprofile() is None:
                sys.setprofile(self._on_resuming)
            return
        if step == "stop" and self._has_passed(watch, line):
            return
        try:
            with self._paused(), holding_nothing():
                text = watch.act(step, line, self._session.scope(), frame, self._session.workers.read)
        except Exception as error:  # the stop matters more than its explanation
            text = watch.give_up(step, line, error)
        self._recorder.fall_behind()
        if step == "stop":
            raise MemoryGuardError(text.replace("`", ""))
        self._to_say += [text] if text else []

    def _is_users(self, frame: FrameType) -> bool:
        return frame.f_globals is self._shell.user_global_ns

    def _on_resuming(self, frame: FrameType, event: str, _: object) -> None:
        """A cell that awaits is mostly not running. Catch it the moment that it is."""
        if self._watch is None or (event == "call" and self._is_users(frame)):
            sys.setprofile(None)
            if self._watch:
                self._wanted = "stop", nearest_that_kills(self._read()[2])
                self._on_signal(_SIGNAL, frame)

    def _has_passed(self, watch: Watch, line: Line) -> bool:
        """Much of a training loop's growth can be freed memory that malloc is sitting on."""
        malloc.trim()
        watch.trend.forget_highest()
        now = nearest_that_kills(self._session.lines())
        return now.room > max(0, line.room) + _RELIEF * now.limit

    def _say(self) -> None:
        """Not from the signal's handler, which may have interrupted a `print`."""
        while self._to_say:
            print(self._to_say.pop(0), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """nbmem's own looks and cleanups are what helps near the limit, so they are never stopped."""
        self._pauses += 1
        self._hard_limit.lift()
        before = host.anonymous()
        try:
            yield
        finally:
            if self._watch and self._pauses == 1:
                self._watch.trend.excuse(max(0, host.anonymous() - before))
            self._pauses -= 1
            if self._watch and not self._pauses and self._session.settings.guard_is_hard:
                self._impose_hard_limit(self._session.lines())

    def _impose_hard_limit(self, lines: list[Line]) -> None:
        settings = self._session.settings
        if settings.guard_is_hard and settings.guard != "off":
            line = nearest_that_kills(lines)
            self._hard_limit.impose(line.room - line.limit // 100)
        else:
            self._hard_limit.lift()

    def _record(self, line: Line, is_running: bool) -> None:
        watch, cells = self._watch, self._session.history.cells
        if watch and watch.places:
            held = {place.label: place.nbytes for place in watch.places.values()}
        else:
            held = {
                f"`{name}`": n for (name, on), n in (cells[-1]._held if cells else {}).items() if on == "cpu"
            }
        self._recorder.write(line, held, watch.trend.burst if watch else 0, is_running)
