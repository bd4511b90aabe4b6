"""Watches RAM while a cell runs: warns near the limit, stops the cell before it, and keeps a crash record.

`Guard` reads RAM on the sampler's thread, and `trend` decides from those numbers. To act, it signals the main
thread, where `growth` finds the variable that is growing and `stopping` raises the error. A stop waits for
`unfinished` work such as a save, and `tracing` then raises it before the next statement. Its message ends
with a command from `way_out`, and `tracebacks` keeps nbmem's frames out of it. `crash` keeps a file that
outlives the kernel. A "level" is the RAM that this process and its workers use, and "room" is what is left
under a limit.
"""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from nbmem import render, thresholds
from nbmem.analysis.scan import Scope
from nbmem.devices.host import malloc, process
from nbmem.devices.host.limits import HardLimit, Limit, Ram, nearest_that_kills
from nbmem.errors import Faults, MemoryGuardError
from nbmem.guard import crash, messages, stopping, tracebacks, way_out
from nbmem.guard.growth import (
    Growth,
    GrowthWatch,
    Variable,
    can_search_the_heap,
    largest_holder,
    measure_variables,
)
from nbmem.guard.trend import AcrossCells, Trend
from nbmem.guard.unfinished import Files
from nbmem.heap import safe_access
from nbmem.heap.frames import clearing_frames
from nbmem.history import History
from nbmem.libraries.torch.steps import Steps
from nbmem.rules.growing import planned_too_large
from nbmem.settings import Nbmem
from nbmem.tracking.sampler import INTERVAL, CellSampler, Watcher
from nbmem.wording import GIB, MIB

# SIGURG is ignored by default, so a late one is harmless. Job schedulers use SIGUSR1.
_SIGNAL = getattr(signal, "SIGURG", None) or signal.SIGABRT
_FASTEST_GROWTH = 20 * GIB  # bytes a second; it sets how long the system's figures may go unread
_LONGEST_GAP = 0.5  # seconds between readings of those figures
_FAST_INTERVAL, _SLOW_INTERVAL = 0.004, 0.2
_STEP_FACTOR = 7  # Gradients and an optimizer's first step need at most this many times the model's size.


class _CellGrowth(NamedTuple):
    """What a cell did to RAM."""

    start: int  # what the kernel itself had, without its workers
    gained: int
    gained_by_workers: int  # They run by themselves, so this is not charged to the cell.
    was_warned: bool
    was_stopped: bool
    used_nbmem: bool  # It ran a report or a cleanup, which is what helps near the limit.


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _output_context() -> contextvars.Context:
    """A context in which a thread prints under this cell, and not under a later one in a subshell."""
    context = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if variable.name == "parent_header":  # This is ipykernel's. Others may hold the user's objects.
            context.run(variable.set, value)
    return context


class Guard(Watcher):
    job = "guard against running out of memory"

    def __init__(
        self,
        shell: Any,
        settings: Nbmem,
        ram: Ram,
        history: History,
        faults: Faults,
        scope: Callable[[], Scope],
    ) -> None:
        self._shell, self._settings, self._ram, self._history = shell, settings, ram, history
        self._contained, self._scope, self._pid = faults.contained, scope, os.getpid()
        self._hard_limit = HardLimit()
        self._watch: GrowthWatch | None = None
        self._stopper: stopping.Stopper | None = None  # It is made when the cell first needs one.
        self._files, self._steps, self._across_cells = Files(), Steps(self._before_step), AcrossCells()
        self._start, self._start_in_workers, self._used_nbmem = 0, 0, False
        self._cell_growth: _CellGrowth | None = None
        self._limits: list[Limit] = []
        self._read_at, self._level_read, self._setting_read = 0.0, 0, ""
        self._request: tuple[str, Limit, Trend] | None = None  # what the main thread is asked to do
        self._unprinted: list[str] = []
        self._printer: threading.Thread | None = None
        self._output_context = contextvars.Context()
        self._pauses, self._is_acting = 0, False
        self._is_preparing_warning = False
        self._previous_handler: Any = None
        self._recorder, self._has_told_crash = crash.Recorder(shell), False

    def close(self) -> None:
        self.code_ended()
        self._steps.remove()
        self._recorder.close()
        if signal.getsignal(_SIGNAL) == self._on_signal:
            signal.signal(_SIGNAL, self._previous_handler or signal.SIG_DFL)

    def cell_started(self, cell: int | None, source: str) -> None:
        kills = self._ram.kills_so_far()
        self._recorder.begin(cell, source, kills)
        # Nobody sees what is printed during startup, and VS Code names the notebook only after that.
        if not self._has_told_crash:
            self._has_told_crash = True
            if previous_crash := self._recorder.take_previous(kills):
                render.show(previous_crash)
        self._files, self._output_context = Files(), _output_context()
        self._arm()

    def rearm(self) -> None:
        """The settings have changed. Unless the running cell did that, the next reading picks them up."""
        if self._watch and _is_main_thread():
            self._arm()

    def _arm(self) -> None:
        """Start from the present level and settings."""
        level, in_workers, limits = self._read()
        self._close_stopper()
        self._watch, self._request = GrowthWatch(level, in_workers), None
        self._start, self._start_in_workers, self._used_nbmem = level - in_workers, in_workers, False
        self._watch_steps_if_near(level, limits)
        self._record(limits[0], is_running=True)
        if _is_main_thread() and signal.getsignal(_SIGNAL) != self._on_signal:
            self._previous_handler = signal.signal(_SIGNAL, self._on_signal)
        self._impose_hard_limit(limits)

    def sampled(self, sampler: CellSampler) -> None:
        if self._unprinted and not (self._printer and self._printer.is_alive()):
            # Printing can take long enough for a fast leak to reach the limit, so it gets its own thread.
            in_cell = functools.partial(self._output_context.run, self._print_messages)
            self._printer = threading.Thread(target=in_cell, name="nbmem warning", daemon=True)
            self._printer.start()
        if (watch := self._watch) is None:
            return
        trend = watch.trend
        level, in_workers, limits = self._read()
        request = watch.add(level, in_workers, limits)
        if (stopper := self._stopper) and stopper.is_due:
            request = "stop", nearest_that_kills(limits)
        self._watch_steps_if_near(level, limits)
        is_close = limits[0].room < max(256 * MIB, 3 * watch.trend.burst)
        is_far = sampler.seconds > _LONGEST_GAP and limits[0].room > _FASTEST_GROWTH * _SLOW_INTERVAL
        usual = _SLOW_INTERVAL if is_far else INTERVAL
        sampler.interval = _FAST_INTERVAL if request or (is_close and watch.trend.is_growing) else usual
        sampler.in_workers = max(sampler.in_workers, in_workers)
        if request and self._settings.guard != "off" and not self._pauses and not self._is_acting:
            # While the main thread cannot respond, as during `backward()`, only trimming can make room.
            if self._request and request[0] == "stop":
                malloc.trim()
            self._request = (*request, trend)
        is_overdue = self._is_preparing_warning and request and request[0] == "stop"
        # The signal is sent again and again, since one that arrives just before a wait does not end it.
        if is_overdue or (self._request and not self._is_acting):
            self._signal_main_thread()
        if self._recorder.is_outdated(limits[0]):
            self._record(limits[0], is_running=True)

    def code_ended(self) -> None:
        watch, self._watch, self._request = self._watch, None, None
        was_stopped = bool(self._stopper and self._stopper.raised)
        self._close_stopper()
        self._steps.forget()
        self._hard_limit.lift()
        if watch:
            level, in_workers, _ = self._read()
            gains = level - in_workers - self._start, in_workers - self._start_in_workers
            self._cell_growth = _CellGrowth(
                self._start, *gains, watch.has_warned, was_stopped, self._used_nbmem
            )

    def _close_stopper(self) -> None:
        if self._stopper:
            self._unprinted += self._stopper.close()
            self._stopper = None

    def cell_ended(self, result: Any) -> None:
        if self._printer:
            self._printer.join()
        self._print_messages()
        error = result and result.error_in_exec
        if safe_access.is_a(error, stopping.ERRORS) and error.__traceback__:
            tracebacks.trim(error)
            # IPython notes a traceback for `%debug` only when it has formatted that one itself.
            self._shell.InteractiveTB.tb = error.__traceback__
        growth, self._cell_growth = self._cell_growth, None
        level, _, limits = self._read()
        if growth:
            self._check_after_cell(growth, result, level, limits)
            self._warn_of_planned_buffers()
            self._print_messages()
        self._record(limits[0], is_running=False)

    def _read_now(self) -> tuple[int, Limit]:
        """The level, and the nearest limit that kills, from fresh figures."""
        level = self._ram.level(pause_factor=3)
        return level, nearest_that_kills(self._ram.limits(level))

    def _read(self) -> tuple[int, int, list[Limit]]:
        """The level, the workers' part of it, and the limits, nearest first. Recent figures are reused."""
        now, known = time.monotonic(), self._limits
        is_near = bool(known) and known[0].room < known[0].total / 3
        in_workers = self._ram.workers.estimate(pause_factor=3 if is_near else 50)
        level = process.anonymous() + in_workers
        room = known[0].room - max(0, level - self._level_read) if known else 0
        is_stale = now - self._read_at >= min(_LONGEST_GAP, room / _FASTEST_GROWTH)
        setting = self._settings.guard  # The main thread may change it while the limits are being read.
        if is_stale or setting != self._setting_read:
            self._limits, self._read_at, self._level_read = self._ram.limits(level), now, level
            self._setting_read = setting
        gain = level - self._level_read
        return level, in_workers, [limit._replace(used=limit.used + gain) for limit in self._limits]

    def _signal_main_thread(self) -> None:
        if signal.getsignal(_SIGNAL) != self._on_signal:
            self._request = None  # The cell has installed its own handler for this signal.
        elif hasattr(signal, "pthread_kill"):  # A real signal also ends a wait, such as one for workers.
            signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
        else:
            _thread.interrupt_main(_SIGNAL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        watch, request = self._watch, self._request
        if request is None and callable(self._previous_handler):
            self._previous_handler(number, frame)
        if self._is_preparing_warning and self._stopper:
            # A warning can take seconds to prepare, and meanwhile the jobs of a pool go on allocating.
            self._is_preparing_warning = False  # A further signal must not interrupt the next line.
            self._is_preparing_warning = not self._stopper.cancel_jobs_if_due()
        if request is None or self._is_acting:
            return
        self._is_acting = True
        try:
            action, limit, trend = request
            # Each stop starts a new trend, so a request from an older one has been answered already.
            if watch and watch.trend is trend and frame and not self._pauses and os.getpid() == self._pid:
                self._act(watch, action, limit, frame)
        except stopping.ERRORS as stop:
            stop.__traceback__ = None  # See `tracebacks`.
            raise
        finally:
            self._request, self._is_acting = None, False

    def _act(self, watch: GrowthWatch, action: str, limit: Limit, frame: FrameType) -> None:
        stopper = self._ensure_stopper(watch)
        if action != "stop":
            self._is_preparing_warning = True
            try:
                self._prepare_warning(watch, limit, frame)
            finally:
                self._is_preparing_warning = False
            if not stopper.unreported_cancellations:
                return
            limit = self._read_now()[1]
        stopper.on_signal(limit, frame, lambda: self._explain_stop(watch, limit, frame))

    def _prepare_warning(self, watch: GrowthWatch, limit: Limit, frame: FrameType) -> None:
        """The first measurements may show no cause yet, and those after the warning serve a later stop."""
        if not watch.variables and can_search_the_heap(limit.room):
            with self._contained("tell logs from saves"), self._paused():
                self._files.ignore_logs()
        growth = self._find_growth(watch, limit, frame)
        if watch.is_time_to_warn(growth):
            watch.has_warned = True
            self._unprinted.append(messages.warning(growth))

    def _explain_stop(self, watch: GrowthWatch, limit: Limit, frame: FrameType) -> Growth:
        watch.has_warned = True
        growth = self._find_growth(watch, limit, frame)
        return growth._replace(command=self._command(growth.variable or growth.largest, limit))

    def _command(self, variable: Variable | None, limit: Limit) -> str:
        # Another thread may change something meanwhile, and the stop matters more than its advice.
        with contextlib.suppress(Exception), self._paused(), clearing_frames():
            return way_out.command(variable, self._scope(), limit.room) if variable else ""
        return ""

    def _find_growth(self, watch: GrowthWatch, limit: Limit, frame: FrameType) -> Growth:
        try:
            with self._paused(), clearing_frames():
                return watch.find_growth(limit, self._scope(), frame, self._ram.workers.read)
        except Exception as error:  # The stop matters more than its explanation.
            return watch.unexplained_growth(limit, error)
        finally:
            self._recorder.mark_outdated()

    def _ensure_stopper(self, watch: GrowthWatch) -> stopping.Stopper:
        if self._stopper is None:
            self._stopper = stopping.Stopper(
                watch, self._files, self._steps, self._read_now, self._is_users, self._contained
            )
        return self._stopper

    def _is_users(self, frame: FrameType) -> bool:
        return frame.f_globals is self._shell.user_global_ns

    def _before_step(self, optimizer: object) -> None:
        watch, need = self._watch, 0
        is_in_the_cell = _is_main_thread() and os.getpid() == self._pid
        if watch is None or not is_in_the_cell or self._pauses or self._settings.guard == "off":
            return
        with self._contained("predict an optimizer's step"):
            need = self._steps.begin(optimizer)
        if need >= thresholds.LEAST_GROWTH:
            self._is_acting = True
            try:
                self._ensure_stopper(watch).before_step(
                    need,
                    sys._getframe(),
                    lambda: self._explain_stop(watch, self._read_now()[1], sys._getframe()),
                )
            finally:
                self._is_acting = False

    def _watch_steps_if_near(self, level: int, limits: list[Limit]) -> None:
        """Hook optimizers' steps only when one of them could need all the room that is left."""
        if self._settings.guard != "off" and nearest_that_kills(limits).room < _STEP_FACTOR * level:
            self._steps.install()

    def _check_after_cell(self, growth: _CellGrowth, result: Any, level: int, limits: list[Limit]) -> None:
        """A quick cell ends before any sample. Failing it afterwards still ends a Run All."""
        across, gained = self._across_cells, growth.gained
        across.add(gained, limits[0])
        if growth.was_stopped:
            across.note_stop(limits[0])
        elif growth.was_warned:
            across.note_warning(limits[0])
        if growth.was_stopped or growth.used_nbmem or self._settings.guard == "off":
            return
        if result and result.success and across.must_stop(gained, level, nearest_that_kills(limits)):
            malloc.trim()
            level, limit = self._read_now()
            if across.must_stop(min(gained, process.anonymous() - growth.start), level, limit):
                across.note_stop(limit)
                largest = self._largest_holder(level)
                text = messages.stop_after_a_cell(limit, gained, largest, self._command(largest, limit))
                result.error_in_exec = error = MemoryGuardError(text.replace("`", ""))
                self._shell.last_execution_succeeded = False
                self._shell.showtraceback((MemoryGuardError, error, None), exception_only=True)
                return
        if across.must_warn(max(gained, growth.gained_by_workers), level, limits[0]):
            across.note_warning(limits[0])
            largest = self._largest_holder(level)
            self._unprinted.append(
                messages.warning_after_a_cell(limits[0], gained, growth.gained_by_workers, largest)
            )

    def _warn_of_planned_buffers(self) -> None:
        """The guard cannot stop what fills inside one native call, so it warns when that gets a name."""
        for name in sorted(self._history.rebound) if self._settings.guard != "off" else ():
            for _, summary, advice in planned_too_large(name, self._shell.user_ns.get(name), self._ram):
                self._unprinted.append(f"nbmem: {summary} {advice}")

    def _largest_holder(self, level: int) -> Variable | None:
        with contextlib.suppress(RuntimeError), clearing_frames():  # Another thread changed something.
            return largest_holder(measure_variables(self._scope()).values(), level)
        return None

    def _print_messages(self) -> None:
        """Never call this from the signal's handler, which may have interrupted a `print`."""
        while self._unprinted:
            print(self._unprinted.pop(0), file=sys.stderr, flush=True)

    def paused_for_nbmem(self) -> contextlib.AbstractContextManager[None]:
        if not _is_main_thread():  # A report in a subshell or a thread must not leave the cell unguarded.
            return contextlib.nullcontext()
        self._used_nbmem = True
        return self._paused()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """nbmem's own snapshots and cleanups are what helps near the limit, so they are never stopped."""
        self._pauses += 1
        self._hard_limit.lift()
        before = process.anonymous()
        try:
            yield
        finally:
            if self._watch and self._pauses == 1:
                self._watch.trend.discount(max(0, process.anonymous() - before))
            self._pauses -= 1
            if self._watch and not self._pauses and self._settings.guard_is_hard:
                self._impose_hard_limit(self._ram.limits())

    def _impose_hard_limit(self, limits: list[Limit]) -> None:
        if self._settings.guard_is_hard and self._settings.guard != "off":
            limit = nearest_that_kills(limits)
            self._hard_limit.impose(limit.room - limit.total // 100)
        else:
            self._hard_limit.lift()

    def record_between_cells(self) -> None:
        """A click has changed what other kernels' `%memtop` should show of this one."""
        self._record(self._read()[2][0], is_running=False)

    def _record(self, limit: Limit, is_running: bool) -> None:
        watch, cells = self._watch, self._history.cells
        if watch and watch.variables:
            held = {variable.label: variable.nbytes for variable in watch.variables.values()}
        else:
            sizes = cells[-1]._held if cells else {}
            held = {f"`{name}`": nbytes for (name, device), nbytes in sizes.items() if device == "cpu"}
        self._recorder.write(limit, held, watch.trend.burst if watch else 0, is_running)
