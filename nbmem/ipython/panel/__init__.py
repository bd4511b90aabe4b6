"""The sidebar. `Panel` decides when things run, `view` is what it shows, and `widgets` has the small parts.

It takes snapshots and acts between cells, on the main thread. Clicks can arrive on another thread, or in the
middle of an `await`, so they only join a queue.

A click can reach the kernel long after it was made, when the panel already shows something else. So a button
belongs to one job for life, and is replaced when what it would do changes. The old button is off the screen,
but a click on it is still carried out or answered. It is closed once the kernel has been idle for a while.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from nbmem import reports, wording
from nbmem.analysis.scan import Purpose
from nbmem.cleaning import CleanupRequest
from nbmem.devices import registry as backends
from nbmem.errors import CannotSave, NbmemError, on_interrupt
from nbmem.heap import Cancelled, cancelled_if
from nbmem.ipython.hooks import CellHooks
from nbmem.ipython.panel import widgets
from nbmem.ipython.panel.view import Offer, View
from nbmem.ipython.panel.widgets import Clean, Job, Park, UndoJob, Wake, Why, identity
from nbmem.parking.manager import parking
from nbmem.records import ByName, Holder, Report
from nbmem.render import panel as markup
from nbmem.session import Session
from nbmem.tracking.sampler import CellSampler, Watcher

DOCK_TYPE = "application/vnd.nbmem.panel+json"
_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_REFRESH_DELAY = 0.2  # seconds without a cell before a refresh, so that "Run All" gets only one
_REDRAW_INTERVAL = 1.0  # seconds between redraws of the chart while a cell runs
_MOST_DELAYS = 5  # A library that keeps the event loop busy must not put off a refresh for ever.
_LATE_CLICK = 10.0  # seconds for which an idle kernel still expects clicks on retired buttons


class Panel(Watcher):
    job = "update the panel"

    def __init__(self, session: Session, hooks: CellHooks, loop: Any) -> None:
        self._session, self._hooks, self._loop = session, hooks, loop
        self._lock = threading.RLock()  # for the widgets and the queue
        self._queue: list[Job] = []
        self._report, self._frees = Report(ByName(), (), ()), 0
        self._generation = 0  # Each cell and click advances it, which cancels refreshes planned earlier.
        self._next_redraw = 0.0
        self._is_current = False  # whether the panel was refreshed since the last cell and the last cleanup
        self._moved_at = float("-inf")  # when a click last moved the rows at once, by the browser's clock
        self._last_undone: Hashable = None
        self._closing_timer: Any = None
        self._widgets = widgets.Widgets(self._handle, self._request)
        self._view = View(self._widgets)

    @property
    def is_open(self) -> bool:
        return self._view.root.comm is not None

    def bundle(self) -> dict[str, Any]:
        """One output for every front end, which shows the richest kind that it knows."""
        self._refresh()
        view = {"version_major": 2, "version_minor": 0, "model_id": self._view.root.model_id}
        static = {"text/html": self._report._repr_html_(), "text/plain": repr(self._report)}
        return {DOCK_TYPE: view, _WIDGET_TYPE: view, **static}

    def close(self) -> None:
        with self._lock:
            self._queue.clear()
            self._view.close()

    def before_cell(self) -> None:
        if threading.current_thread() is threading.main_thread():  # A subshell can run cells too.
            self._run_jobs()

    def cell_started(self, cell: int | None, source: str) -> None:
        self._generation += 1
        self._is_current = False
        self._next_redraw = time.monotonic() + _REDRAW_INTERVAL / 2

    def sampled(self, sampler: CellSampler) -> None:
        if time.monotonic() >= self._next_redraw and self.is_open:
            self._next_redraw = time.monotonic() + _REDRAW_INTERVAL
            self._draw_chart(sampler)

    def cell_ended(self, result: Any) -> None:
        # Jobs must wait, since the kernel has yet to read `result`, which a cleanup may empty.
        self._loop.add_callback(self._run_jobs_and_refresh)

    def _handle(self, callback: Callable[[], None]) -> None:
        with self._lock, self._showing_errors():
            callback()
        self._loop.add_callback(self._plan_closing)

    @contextlib.contextmanager
    def _showing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._add_outcome(_error_notice("", error))

    def _request(self, job: Job) -> None:
        if self._is_current:  # Otherwise the click may have waited, and be older than the outcomes.
            self._view.outcomes.clear_old()
        if not isinstance(job, Why) and self._is_second_click():
            text = "This was taken for the second half of a double click. Click again if you meant it."
            self._add_outcome(markup.message("question", job.label, text))
        elif job not in self._queue:
            self._queue.append(job)
        self._show()
        self._loop.add_callback(self._run_jobs_and_refresh)

    def _is_second_click(self) -> bool:
        """An outcome moves the rows, so the second half of a double click can land on another button.

        Clicks that waited for a cell or a cleanup moved nothing, however quickly they were made.
        """
        now = widgets.time_of_click()
        if abs(now - self._moved_at) <= widgets.DOUBLE_CLICK:
            return True
        if self._is_current:
            self._moved_at = now
        return False

    def _add_outcome(self, html: str, offer: Offer | None = None) -> None:
        with self._lock:
            self._view.outcomes.add(html, offer)

    def _run_jobs_and_refresh(self) -> None:
        if self._hooks.is_running or not self.is_open:
            return
        has_acted = self._run_jobs()
        self._generation += 1
        delay = 0 if has_acted else _REFRESH_DELAY
        self._loop.call_later(delay, self._refresh_when_idle, self._generation, 0)

    def _refresh_when_idle(self, generation: int, delays: int) -> None:
        if generation != self._generation or self._hooks.is_running or not self.is_open:
            return
        try:
            with (
                self._showing_errors(),
                cancelled_if(lambda: delays < _MOST_DELAYS and has_work_waiting(self._loop)),
            ):
                self._refresh()
        except Cancelled:
            self._loop.call_later(_REFRESH_DELAY, self._refresh_when_idle, generation, delays + 1)
        else:
            self._is_current = True
            self._plan_closing()

    def _plan_closing(self) -> None:
        if self._closing_timer:
            self._loop.remove_timeout(self._closing_timer)
        self._closing_timer = self._loop.call_later(_LATE_CLICK, self._close_retired)

    def _close_retired(self) -> None:
        if self._is_current:  # Otherwise clicks may be waiting, and the coming refresh plans this again.
            with self._lock:
                self._widgets.close_retired()

    def _refresh(self) -> None:
        with self._session.snapshot(Purpose(batches=True)) as snapshot:
            report, frees = reports.report_and_forecast(snapshot)
        # The panel shows no numbers, so those on the user's screen keep their meaning.
        report = replace(report, findings=tuple(replace(each, number=0) for each in report.findings))
        with self._lock:
            self._report, self._frees = report, frees
            self._show()
        self._draw_chart()

    def _show(self) -> None:
        with self._lock:
            self._view.show(self._report, self._frees, self._session.store.top, tuple(self._queue))
            labels = wording.listing(job.label for job in self._queue)
            queued = f"Queued: {labels}. It runs when this cell ends."
            text = queued if self._hooks.is_running else f"{labels}..."
            self._view.waiting.value = markup.message("waiting", "", text) if labels else ""

    def _draw_chart(self, running: CellSampler | None = None) -> None:
        curves = list(self._session.history.curves)
        curves = [*curves[-11:], running.curve(self._session.history.cell)] if running else curves
        now = backends.levels() | {"cpu": self._session.ram.level(pause_factor=50)}
        self._view.chart.value = markup.chart(curves, now, bool(running))

    def _run_jobs(self) -> bool:
        """Run the queued jobs. Returns whether there were any."""
        if not self._queue:
            return False
        # Between cells the kernel ignores Ctrl-C, and saving for undo can take minutes.
        with on_interrupt(signal.SIG_IGN):  # Only the job itself may be interrupted, never its outcome.
            while self._queue:
                self._show()
                job = self._queue[0]
                try:
                    with on_interrupt(signal.default_int_handler):
                        self._run(job)
                except KeyboardInterrupt:
                    self._cancel_all()
                except Exception as error:
                    self._add_outcome(_error_notice(job.label, error), _offer_without_undo(job, error))
                finally:
                    with self._lock:
                        self._queue = [each for each in self._queue if each is not job]
                        self._show()
        return True

    def _run(self, job: Job) -> None:
        """Each job takes a new snapshot, and leaves alone what has changed since it was shown."""
        if isinstance(job, Why):
            self._explain(job)
            return
        self._is_current = False
        try:
            if isinstance(job, UndoJob):
                self._undo(job)
            elif isinstance(job, (Park, Wake)):
                self._move(job)
            else:
                self._clean(job)
        finally:
            with self._session.faults.contained("date new buffers"):
                self._session.tracker.note_click(self._session.scope())
                if self._session.guard:
                    self._session.guard.record_between_cells()

    def _move(self, job: Park | Wake) -> None:
        parking.start_cell()  # The last cell has ended, so what it used may make room.
        if isinstance(job, Park):
            result = parking.park([job.name], job.disk, self._show_progress)
        else:
            result = parking.wake([job.name], self._show_progress)
        self._add_outcome(markup.moved(job.label, result))

    def _explain(self, job: Why) -> None:
        with self._session.snapshot() as snapshot:
            answer = markup.explanation(reports.why_holder(snapshot, job.holder.name))
        with self._lock:
            # A refresh that is still to come could replace the row, and the answer with it.
            if not (self._is_current and self._view.holders.answer(job.holder, answer)):
                self._add_outcome(markup.notice("done", job.label, answer))

    def _undo(self, job: UndoJob) -> None:
        if job.top == self._session.store.top:
            self._add_outcome(markup.undo(job.label, self._session.undo((), self._show_progress)))
            self._last_undone = job.top
        elif job.top == self._last_undone:
            self._add_outcome(markup.message("question", job.label, "That cleanup has already been undone."))
        else:
            raise NbmemError(
                "Nothing was undone, since the last cleanup is no longer the one that was shown."
            )

    def _clean(self, job: Clean) -> None:
        if not job.targets:  # With no targets, `cleanup` would free whatever is safe, shown or not.
            raise NbmemError(markup.NOTHING_IS_SAFE)
        result = self._session.cleanup(CleanupRequest(job.targets, undo=job.undo), self._show_progress)
        target, offer = job.targets[0], None
        if isinstance(target, Holder) and not result.steps:
            offer = self._offer_as_it_is_now(target)
        self._add_outcome(markup.cleanup(job.label, result), offer)

    def _offer_as_it_is_now(self, old: Holder) -> Offer | None:
        self._refresh()
        for holder in self._report.holders:
            if identity(holder) == identity(old) and holder._binding:
                job = widgets.free(holder)
                return Offer(f"{job.label} ({wording.size(holder.retained)})", job)
        return None

    def _cancel_all(self) -> None:
        """An interrupt stops the running job, and those behind it."""
        with self._lock:
            jobs, self._queue = self._queue, []
        with self._showing_errors():
            self._add_outcome(markup.message("question", jobs[0].label, self._how_far_it_got(jobs[0])))
        for job in jobs[1:]:
            self._add_outcome(markup.message("question", job.label, "Interrupted before it began."))

    def _how_far_it_got(self, job: Job) -> str:
        """A change is never left half made, but the interrupt may have come after it."""
        if isinstance(job, Why):
            return "Interrupted."
        if isinstance(job, (Park, Wake)):
            return "Interrupted. What is parked wakes when it is used."
        if isinstance(job, UndoJob):
            is_done = job.top != self._session.store.top
            return "Interrupted, but it is already back." if is_done else "Interrupted. Nothing was undone."
        self._refresh()
        left = {*map(identity, self._report.holders), *map(identity, self._report.findings)}
        targets = [each for each in job.targets if isinstance(each, Holder) or each.verdict != "cache"]
        is_done = bool(targets) and left.isdisjoint(map(identity, targets))
        return "Interrupted, but it is already gone." if is_done else "Interrupted. Nothing was removed."

    def _show_progress(self, line: str | None) -> None:
        if line:
            self._view.waiting.value = markup.notice("waiting", "", markup.line(line, "progress"))


def _offer_without_undo(job: Job, error: Exception) -> Offer | None:
    if isinstance(error, CannotSave) and isinstance(job, Clean):
        return Offer(f"{job.label} anyway. This cannot be undone.", replace(job, undo=False))
    return None


def _error_notice(label: str, error: Exception) -> str:
    if isinstance(error, CannotSave):
        text = f"Nothing was removed: {error.args[0]}."
    elif isinstance(error, NbmemError):
        text = str(error)
    else:
        text = f"The panel failed ({type(error).__name__}: {error}). `%memreport` shows the same in a cell."
    return markup.message("error", label, text)


def has_work_waiting(loop: Any) -> bool:
    """Whether something, such as the next cell, is waiting for the loop. Asking consumes nothing."""
    try:
        return bool(loop.asyncio_loop._ready or loop.asyncio_loop._selector.select(0))
    except AttributeError:  # It is not asyncio's own selector loop.
        return False
