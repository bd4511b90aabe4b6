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
from typing import TYPE_CHECKING, Any, NamedTuple

from nbmem import lazy
from nbmem.errors import MemoryGuardError, MemoryGuardInterrupt
from nbmem.guard import crash
from nbmem.guard.hard_limit import HardLimit
from nbmem.guard.steps import Steps
from nbmem.guard.trend import LEAST_GROWTH, AcrossCells, Trend
from nbmem.guard.unfinished import Files
from nbmem.guard.watch import Watch
from nbmem.heap import inert
from nbmem.heap.frames import holding_nothing
from nbmem.ipython.watcher import Watcher
from nbmem.meters import host, malloc
from nbmem.meters.pressure import Line, nearest_that_kills
from nbmem.session import Session
from nbmem.tracking.gauge import INTERVAL, Gauge
from nbmem.wording import GIB, MIB

if TYPE_CHECKING:
    from nbmem import render
    from nbmem.guard import messages, stopping, suspects
else:
    messages = lazy.Module("nbmem.guard.messages")
    stopping = lazy.Module("nbmem.guard.stopping")
    suspects = lazy.Module("nbmem.guard.suspects")
    render = lazy.Module("nbmem.render")

# Ignored by default, so a late one is harmless, and unlike SIGUSR1 it is no scheduler's.
_SIGNAL = getattr(signal, "SIGURG", None) or signal.SIGABRT
_FASTEST_GROWTH = 20 * GIB  # a second; sets how long the system's own figures may go unread
_LONGEST_GAP = 0.5  # seconds
_HASTY_INTERVAL, _RELAXED_INTERVAL = 0.004, 0.2
_STOPS = MemoryGuardError, MemoryGuardInterrupt
_MOST_STEP = 7  # times the weights: the gradients, and what an optimizer's first step needs


class _Added(NamedTuple):
    """What a cell did to RAM."""

    start: int
    level: int
    was_warned: bool
    was_stopped: bool
    is_nbmems: bool  # It ran a report or a cleanup, which is what helps near the limit.


class Guard(Watcher):
    job = "guard against running out of memory"

    def __init__(self, session: Session, shell: Any) -> None:
        self._session, self._shell, self._pid = session, shell, os.getpid()
        self._hard_limit = HardLimit()
        self._watch: Watch | None = None
        self._stops: stopping.Stopper | None = None  # It is made when the cell first needs one.
        self._files, self._steps, self._across_cells = Files(), Steps(self._before_step), AcrossCells()
        self._start, self._has_asked_nbmem = 0, False
        self._added: _Added | None = None
        self._lines: list[Line] = []
        self._read_at, self._level_read, self._setting_read = 0.0, 0, ""
        self._wanted: tuple[str, Line, Trend] | None = None
        self._to_say: list[str] = []
        self._speaker: threading.Thread | None = None
        self._pauses, self._is_acting = 0, False
        self._is_preparing_warning = False
        self._previous_handler: Any = None
        notebook = os.environ.get("JPY_SESSION_NAME", "")
        kernel = os.path.basename(getattr(getattr(shell.parent, "parent", None), "connection_file", ""))
        kills = session.pressure.kills_so_far()
        self._crash = crash.take(notebook, kernel, kills)
        self._recorder = crash.Recorder(notebook, kernel, kills)
        session.unguarded = self._unguarded

    def close(self) -> None:
        self.code_ended()
        self._session.unguarded = contextlib.nullcontext
        self._steps.remove()
        self._recorder.close()
        if signal.getsignal(_SIGNAL) == self._on_signal:
            signal.signal(_SIGNAL, self._previous_handler or signal.SIG_DFL)

    def cell_started(self, cell: int | None, source: str) -> None:
        if self._crash:  # told in a cell, since nobody sees what autoload prints
            told, self._crash = self._crash, None
            render.show(told)
        self._recorder.begin(cell, source)
        self._files = Files()
        self.rearm()

    def rearm(self) -> None:
        """Start from the present level and settings."""
        level, in_workers, lines = self._read()
        self._end_stops()
        self._watch, self._wanted = Watch(level, in_workers), None
        self._start, self._has_asked_nbmem = level, False
        self._watch_steps_if_near(level, lines)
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
        trend = watch.trend
        level, in_workers, lines = self._read()
        wanted = watch.add(level, in_workers, lines)
        if (stops := self._stops) and stops.is_due:
            wanted = "stop", nearest_that_kills(lines)
        self._watch_steps_if_near(level, lines)
        is_close = lines[0].room < max(256 * MIB, 3 * watch.trend.burst)
        is_relaxed = gauge.seconds > _LONGEST_GAP and lines[0].room > _FASTEST_GROWTH * _RELAXED_INTERVAL
        usual = _RELAXED_INTERVAL if is_relaxed else INTERVAL
        gauge.interval = _HASTY_INTERVAL if wanted or (is_close and watch.trend.is_growing) else usual
        gauge.note_workers(in_workers)
        if wanted and self._session.settings.guard != "off" and not self._pauses and not self._is_acting:
            if (
                self._wanted and wanted[0] == "stop"
            ):  # no answer yet: all that can be done during `backward()`
                malloc.trim()
            self._wanted = (*wanted, trend)
        is_overdue = self._is_preparing_warning and wanted and wanted[0] == "stop"
        # The signal is sent again and again, since one can slip in just before a wait.
        if is_overdue or (self._wanted and not self._is_acting):
            self._signal_main_thread()
        if self._recorder.is_behind(lines[0]):
            self._record(lines[0], is_running=True)

    def code_ended(self) -> None:
        watch, self._watch, self._wanted = self._watch, None, None
        was_stopped = bool(self._stops and self._stops.raised)
        self._end_stops()
        self._steps.forget()
        self._hard_limit.lift()
        if watch:
            self._added = _Added(
                self._start, self._read()[0], watch.has_warned, was_stopped, self._has_asked_nbmem
            )

    def _end_stops(self) -> None:
        if self._stops:
            self._to_say += self._stops.close()
            self._stops = None

    def cell_ended(self, result: Any) -> None:
        if self._speaker:
            self._speaker.join()
        self._say()
        error = result and result.error_in_exec
        if inert.is_a(error, _STOPS) and inert.attribute(error, "_render_traceback_"):
            # IPython notes a traceback for `%debug` only when it has formatted that one itself.
            self._shell.InteractiveTB.tb = error.__traceback__
        added, self._added = self._added, None
        if added:
            self._check_what_was_added(added, result)
            self._say()
        self._record(self._read()[2][0], is_running=False)

    def _read_now(self) -> tuple[int, Line]:
        """The level, and the nearest line that kills, from fresh figures."""
        level = host.anonymous() + self._session.workers.estimate(patience=3)
        return level, nearest_that_kills(self._session.lines(level))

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
        if self._is_preparing_warning and self._stops:
            # A warning can take seconds to prepare, and meanwhile the jobs of a pool go on allocating.
            self._is_preparing_warning = False  # A further signal must not interrupt the next line.
            self._is_preparing_warning = not self._stops.cancel_jobs_if_due()
        if wanted is None or self._is_acting:
            return
        self._is_acting = True
        try:
            step, line, trend = wanted
            # Each stop starts a new trend, so a request from an older one has been answered already.
            if watch and watch.trend is trend and frame and not self._pauses and os.getpid() == self._pid:
                self._act(watch, step, line, frame)
        finally:
            self._wanted, self._is_acting = None, False

    def _act(self, watch: Watch, step: str, line: Line, frame: FrameType) -> None:
        __tracebackhide__ = True
        stopper = self._stopper(watch)
        if step != "stop":
            self._is_preparing_warning = True
            try:
                self._prepare_warning(watch, step, line, frame)
            finally:
                self._is_preparing_warning = False
            if not stopper.untold_cancellations:
                return
            line = self._read_now()[1]
        stopper.on_signal(line, frame, lambda: self._find_growth(watch, line, frame))

    def _prepare_warning(self, watch: Watch, step: str, line: Line, frame: FrameType) -> None:
        if step == "weigh":
            try:
                with self._paused(), holding_nothing():
                    watch.weigh(line, self._session.scope())
                    if suspects.can_search_the_heap(line.room):
                        self._files.ignore_logs()
                return
            except Exception as error:
                growth = watch.give_up(line, error)
        else:
            growth = self._find_growth(watch, line, frame)
        self._to_say.append(messages.warning(growth))

    def _find_growth(self, watch: Watch, line: Line, frame: FrameType) -> messages.Growth:
        try:
            with self._paused(), holding_nothing():
                return watch.find_growth(line, self._session.scope(), frame, self._session.workers.read)
        except Exception as error:  # the stop matters more than its explanation
            return watch.give_up(line, error)
        finally:
            self._recorder.fall_behind()

    def _stopper(self, watch: Watch) -> stopping.Stopper:
        if self._stops is None:
            self._stops = stopping.Stopper(
                watch, self._files, self._steps, self._read_now, self._is_users, self._session.guarded
            )
        return self._stops

    def _is_users(self, frame: FrameType) -> bool:
        return frame.f_globals is self._shell.user_global_ns

    def _before_step(self, optimizer: object) -> None:
        __tracebackhide__ = True
        watch, need = self._watch, 0
        is_in_the_cell = threading.current_thread() is threading.main_thread() and os.getpid() == self._pid
        if watch is None or not is_in_the_cell or self._pauses or self._session.settings.guard == "off":
            return
        with self._session.guarded("predict an optimizer's step"):
            need = self._steps.begin(optimizer)
        if need >= LEAST_GROWTH:
            self._is_acting = True
            try:
                self._stopper(watch).before_step(
                    need,
                    sys._getframe(),
                    lambda: self._find_growth(watch, self._read_now()[1], sys._getframe()),
                )
            finally:
                self._is_acting = False

    def _watch_steps_if_near(self, level: int, lines: list[Line]) -> None:
        """With ample room no step can need it all, and torch gets no hook."""
        if self._session.settings.guard != "off" and nearest_that_kills(lines).room < _MOST_STEP * level:
            self._steps.install()

    def _check_what_was_added(self, added: _Added, result: Any) -> None:
        """A quick cell ends before any sample. Failing it afterwards still ends a Run All."""
        across, gained = self._across_cells, added.level - added.start
        level, _, lines = self._read()
        across.add(gained, lines[0])
        if added.was_stopped:
            across.note_stop(lines[0])
        elif added.was_warned:
            across.note_warning(lines[0])
        if added.was_stopped or added.is_nbmems or self._session.settings.guard == "off":
            return
        if result and result.success and across.must_stop(gained, level, nearest_that_kills(lines)):
            malloc.trim()
            level, line = self._read_now()
            if across.must_stop(min(gained, level - added.start), level, line):
                across.note_stop(line)
                text = messages.stop_after_a_cell(line, gained, self._largest_holder())
                result.error_in_exec = error = MemoryGuardError(text.replace("`", ""))
                self._shell.last_execution_succeeded = False
                self._shell.showtraceback((MemoryGuardError, error, None), exception_only=True)
                return
        if across.must_warn(gained, level, lines[0]):
            across.note_warning(lines[0])
            self._to_say.append(messages.warning_after_a_cell(lines[0], gained, self._largest_holder()))

    def _largest_holder(self) -> suspects.Place | None:
        with contextlib.suppress(RuntimeError), holding_nothing():  # Another thread changed something.
            return suspects.largest(suspects.weigh_everything(self._session.scope()).values())
        return None

    def _say(self) -> None:
        """Not from the signal's handler, which may have interrupted a `print`."""
        while self._to_say:
            print(self._to_say.pop(0), file=sys.stderr, flush=True)

    def _unguarded(self) -> contextlib.AbstractContextManager[None]:
        self._has_asked_nbmem = True
        return self._paused()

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
