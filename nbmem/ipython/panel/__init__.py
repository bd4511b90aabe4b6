"""The sidebar. `Panel` decides when things run, and `content` what is shown, as plain `parts`.

Those are drawn twice, since the kernel cannot know its front end: by `widgets`, and by the `dock`.

The panel takes snapshots and acts between cells, on the main thread. Clicks can arrive on another thread, or
in the middle of an `await`, so they only add `jobs` to a queue. A click on a button that has left the screen
is still carried out or answered. Such buttons are forgotten once the kernel has been idle for a while.
"""

from __future__ import annotations

import contextlib
import datetime
import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from nbmem import blocks, reports, wording
from nbmem.cleaning import CleanupRequest, training
from nbmem.devices import registry as backends
from nbmem.errors import CannotSave, NbmemError, on_interrupt
from nbmem.heap import Cancelled, cancelled_if
from nbmem.ipython.hooks import CellHooks
from nbmem.ipython.panel import widgets
from nbmem.ipython.panel.content import Content, Offer, Outcome
from nbmem.ipython.panel.dock import DOCK_TYPE, Dock
from nbmem.ipython.panel.jobs import Clean, Job, Park, UndoJob, Wake, Why, free, identity
from nbmem.parking.manager import parking
from nbmem.records import ByName, Curve, Holder, Report
from nbmem.render import levels
from nbmem.render import panel as markup
from nbmem.session import Session
from nbmem.tracking.sampler import CellSampler, Watcher, curve_levels

_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_REFRESH_DELAY = 0.2  # seconds without a cell before a refresh, so that "Run All" gets only one
_REDRAW_INTERVAL = 1.0  # seconds between redraws of the bars and the chart while a cell runs
_RESEND_INTERVAL = 10.0  # seconds; a page that is opened while a cell runs cannot ask for anything
_MOST_DELAYS = 5  # A library that keeps the event loop busy must not put off a refresh for ever.
_LATE_CLICK = 10.0  # seconds for which an idle kernel still expects clicks on retired buttons


class Panel(Watcher):
    job = "update the panel"

    def __init__(self, session: Session, hooks: CellHooks, loop: Any) -> None:
        self._session, self._hooks, self._loop = session, hooks, loop
        self._lock = threading.RLock()  # for the content, its two drawings and the queue
        self._queue: list[Job] = []
        self._running: Job | None = None
        self._progress = ""
        self._report = Report(ByName(), (), ())
        self._age = ""  # how old the report is, in words, once a cell has run since it was made
        self._generation = 0  # Each cell and click advances it, which cancels refreshes planned earlier.
        self._next_redraw, self._next_resend = 0.0, time.monotonic() + _RESEND_INTERVAL
        self._is_current = False  # whether the panel was refreshed since the last cell and the last cleanup
        self._moved_at = float("-inf")  # when a click last moved the rows at once, by the browser's clock
        self._last_undone: Hashable = None
        self._closing_timer: Any = None
        self._content = Content(self._request, self._cancel)
        self._widgets = widgets.Widgets(self._handle, self._content.click)
        self._dock = Dock(self._widgets.root, self._handle, self._content.click)

    @property
    def is_open(self) -> bool:
        return self._widgets.root.comm is not None

    def bundle(self) -> dict[str, Any]:
        """One output for every front end, which shows the richest kind that it knows."""
        self._dock.has_answered = False  # This output may go to another front end.
        self._dock.start_again()
        report = self._refresh()
        cell = self._session.history.cell
        self._age = f"from partway through cell {cell}" if cell else ""
        # The notebook keeps the static kinds long after this kernel has ended.
        when = f"{datetime.datetime.now():%d %b %Y at %H:%M}"
        date = blocks.Line(f"Memory as it was on {when}. Run `%mempanel` to see it now.", "quiet")
        static = [date, *blocks.layout(report)]
        view = {"version_major": 2, "version_minor": 0, "model_id": self._widgets.root.model_id}
        return {
            DOCK_TYPE: view,
            _WIDGET_TYPE: view,
            "text/html": blocks.as_html(static),
            "text/plain": blocks.as_text(static),
        }

    def close(self) -> None:
        with self._lock:
            self._queue.clear()
            self._widgets.close()

    def before_cell(self) -> None:
        if threading.current_thread() is threading.main_thread():  # A subshell can run cells too.
            self._run_jobs()

    def cell_started(self, cell: int | None, source: str) -> None:
        with self._lock:
            if self._is_current:  # Otherwise this cell was queued, and the user may not have looked.
                self._content.remove_read_outcomes()
            self._content.date_outcomes(cell)
        if cell and not self._age:
            self._age = f"from before cell {cell}"
        self._generation += 1
        self._is_current = False
        self._next_redraw = time.monotonic() + _REDRAW_INTERVAL / 2

    def sampled(self, sampler: CellSampler) -> None:
        if time.monotonic() < self._next_redraw or not self.is_open:
            return
        self._next_redraw = time.monotonic() + _REDRAW_INTERVAL
        with self._lock:
            if time.monotonic() >= self._next_resend:
                self._next_resend = time.monotonic() + _RESEND_INTERVAL
                self._dock.start_again()
            self._show_levels(sampler.curve(self._session.history.cell))
            self._show()

    def cell_ended(self, result: Any) -> None:
        # Jobs must wait, since the kernel has yet to read `result`, which a cleanup may empty.
        self._loop.add_callback(self._run_jobs_and_refresh)

    def _handle(self, callback: Callable[[], None]) -> None:
        with self._lock:
            with self._showing_errors():
                callback()
            self._show()
        self._loop.add_callback(self._plan_closing)

    @contextlib.contextmanager
    def _showing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._add_outcome(_error_notice("", error))

    def _request(self, job: Job) -> None:
        if self._is_current:  # Otherwise the click may have waited, and be older than the outcomes.
            self._content.remove_read_outcomes()
        if not isinstance(job, Why) and self._is_second_click():
            text = "This was taken for the second half of a double click. Click again if you meant it."
            self._add_outcome(markup.message("question", job.label, text))
        elif job != self._running and job not in self._queue:
            self._queue.append(job)
        self._loop.add_callback(self._run_jobs_and_refresh)

    def _cancel(self, job: Job) -> None:
        if job in self._queue:
            self._queue.remove(job)
        else:
            self._add_outcome(markup.message("question", job.label, "It was too late to cancel that."))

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

    def _add_outcome(self, html: str, offer: Offer | None = None, cleanup: Hashable = None) -> None:
        with self._lock:
            self._content.add(Outcome(html, offer, cleanup))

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
            self._show()  # The refresh may have failed, and left a notice.
            self._plan_closing()

    def _plan_closing(self) -> None:
        if self._closing_timer:
            self._loop.remove_timeout(self._closing_timer)
        self._closing_timer = self._loop.call_later(_LATE_CLICK, self._close_retired)

    def _close_retired(self) -> None:
        if self._is_current:  # Otherwise clicks may be waiting, and the coming refresh plans this again.
            with self._lock:
                self._content.forget_old_buttons()
                if not self._dock.has_answered:
                    self._widgets.close_retired()

    def _refresh(self) -> Report:
        with self._session.snapshot() as snapshot:
            report, frees = reports.report_and_forecast(snapshot)
            rows = training.merge_rows(snapshot, report.holders)
        # The panel shows no numbers, so those on the user's screen keep their meaning.
        report = replace(report, findings=tuple(replace(each, number=0) for each in report.findings))
        store = self._session.store
        with self._lock:
            self._report, self._age = replace(report, holders=tuple(rows)), ""
            self._content.show_report(self._report, frees)
            self._content.remove_outcomes(lambda each: each.cleanup and not store.can_undo(each.cleanup))
            self._show_levels()
            self._show()
        return report

    def _show_levels(self, running: Curve | None = None) -> None:
        history, usage = self._session.history, backends.usage()
        curves, ram = list(history.curves), self._session.ram.level(pause_factor=50)
        if running:
            curves, age = [*curves[-11:], running], self._age or "from before this cell"
            bars = levels.running_bars(self._report, usage, backends.limits(), running, ram, age)
            self._content.show_age(age)
        else:
            bars = levels.bars(self._report, usage, history.cells)
        self._content.show_text("devices", "".join(map(levels.bar_html, bars)))
        self._content.show_text("legend", levels.meanings(bars))
        self._content.show_text("chart", levels.chart(curves, curve_levels(usage, ram), usage, bool(running)))

    def _show(self) -> None:
        with self._lock:
            if not self.is_open:
                return
            # Between cells a job starts at once, so there is nothing to cancel.
            waiting = self._queue if self._hooks.is_running else []
            self._content.show_top(self._session.store.top, waiting, self._progress)
            queued = self._content.keys_of([*self._queue, *filter(None, [self._running])])
            self._dock.show(self._content.sections, queued)
            if self._dock.has_answered:
                self._widgets.hide()
            else:
                self._widgets.show(self._content.sections, queued)

    def _run_jobs(self) -> bool:
        """Run the queued jobs. Returns whether there were any."""
        if not self._queue:
            return False
        # Between cells the kernel ignores Ctrl-C, and saving for undo can take minutes.
        with on_interrupt(signal.SIG_IGN):  # Only the job itself may be interrupted, never its outcome.
            while job := self._start_next_job():
                try:
                    with on_interrupt(signal.default_int_handler):
                        self._run(job)
                except KeyboardInterrupt:
                    self._cancel_all(job)
                except Exception as error:
                    self._add_outcome(_error_notice(job.label, error), _offer_without_undo(job, error))
        return True

    def _start_next_job(self) -> Job | None:
        with self._lock:
            job = self._running = self._queue.pop(0) if self._queue else None
            self._progress = markup.message("waiting", "", f"{job.label}...") if job else ""
            self._show()
        return job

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
            if not (self._is_current and self._content.answer(job.holder, answer)):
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
        cleanup = None if result.saved is None else self._session.store.top
        self._add_outcome(markup.cleanup(job.label, result), offer, cleanup)

    def _offer_as_it_is_now(self, old: Holder) -> Offer | None:
        self._refresh()
        for holder in (each for row in self._report.holders for each in (row, row._training)):
            if holder and identity(holder) == identity(old) and holder._binding:
                job = free(holder)
                return Offer(f"{job.label} ({wording.size(holder.retained)})", job)
        return None

    def _cancel_all(self, running: Job) -> None:
        """An interrupt stops the running job, and those behind it."""
        with self._lock:
            jobs, self._queue = self._queue, []
        with self._showing_errors():
            self._add_outcome(markup.message("question", running.label, self._how_far_it_got(running)))
        for job in jobs:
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
            self._progress = markup.notice("waiting", "", markup.line(line, "progress"))
            self._show()


def _offer_without_undo(job: Job, error: Exception) -> Offer | None:
    if isinstance(error, CannotSave) and isinstance(job, Clean):
        for_good = replace(job, label=f"{job.label}, with no undo", undo=False)
        return Offer(f"{job.label} anyway. This cannot be undone.", for_good)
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
