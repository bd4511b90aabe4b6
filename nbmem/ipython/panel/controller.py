"""When the panel looks and acts: between cells, on the main thread.

Clicks can arrive on another thread, or in the middle of an `await`. They only join a queue.
"""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

from nbmem import render, wording
from nbmem.errors import CannotSave, NbmemError
from nbmem.heap import patience
from nbmem.ipython import idle
from nbmem.ipython.hooks import CellHooks
from nbmem.ipython.panel.jobs import Clean, Job, TakeBack, Why, free, identity
from nbmem.ipython.panel.outcomes import Offer
from nbmem.ipython.panel.parts import DOUBLE_CLICK, Parts, time_of_click
from nbmem.ipython.panel.view import View
from nbmem.ipython.watcher import Watcher
from nbmem.readings import ByName
from nbmem.records import Holder, Report
from nbmem.render import chart
from nbmem.render import panel as markup
from nbmem.session import Session
from nbmem.tracking import gauge
from nbmem.tracking.gauge import Gauge

DOCK_TYPE = "application/vnd.nbmem.panel+json"
_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
_QUIET = 0.2  # seconds without a cell before a refresh, so that "Run All" gets only one
_FRAME = 1.0  # seconds between redraws of the chart while a cell runs
_MOST_YIELDS = 5  # a library that keeps the event loop busy must not starve the panel
_LATE_CLICK = 10.0  # seconds for which an idle kernel still expects clicks on retired buttons


class Panel(Watcher):
    job = "update the panel"

    def __init__(self, session: Session, hooks: CellHooks, loop: Any) -> None:
        self._session, self._hooks, self._loop = session, hooks, loop
        self._lock = threading.RLock()  # for the widgets and the queue
        self._queue: list[Job] = []
        self._report, self._frees = Report(ByName(), (), ()), 0
        self._turn = 0  # moves on with each cell and click, which outdates any refresh planned before
        self._next_frame = 0.0
        self._is_current = False  # whether the panel has looked since the last cell and the last cleanup
        self._moved_at = float("-inf")  # when a click last moved the rows at once, by the browser's clock
        self._last_undone: Hashable = None
        self._closing_timer: Any = None
        self._parts = Parts(self._handle)
        self._view = View(self._parts, self._request)

    @property
    def is_open(self) -> bool:
        return self._view.root.comm is not None

    def bundle(self) -> dict[str, Any]:
        """One output for every front end, which shows the richest kind that it knows."""
        self._refresh()
        view = {"version_major": 2, "version_minor": 0, "model_id": self._view.root.model_id}
        static = {"text/html": render.as_html(self._report), "text/plain": render.as_text(self._report)}
        return {DOCK_TYPE: view, _WIDGET_TYPE: view, **static}

    def close(self) -> None:
        with self._lock:
            self._queue.clear()
            self._view.close()

    def before_cell(self) -> None:
        if threading.current_thread() is threading.main_thread():  # A subshell can run cells too.
            self._drain()

    def cell_started(self, cell: int | None, source: str) -> None:
        self._turn += 1
        self._is_current = False
        self._next_frame = time.monotonic() + _FRAME / 2

    def sampled(self, gauge: Gauge) -> None:
        if time.monotonic() >= self._next_frame and self.is_open:
            self._next_frame = time.monotonic() + _FRAME
            self._draw_chart(gauge)

    def cell_ended(self, result: Any) -> None:
        # Not at once: the kernel has yet to read `result`, which a cleanup may empty.
        self._loop.add_callback(self._settle)

    def _handle(self, callback: Callable[[], None]) -> None:
        with self._lock, self._showing_errors():
            callback()
        self._loop.add_callback(self._plan_closing)

    @contextlib.contextmanager
    def _showing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._lock:
                self._view.outcomes.add(_error_notice("", error))

    def _request(self, job: Job) -> None:
        if self._is_current:  # Otherwise the click may have waited, and be older than the outcomes.
            self._view.outcomes.clear_old()
        if not isinstance(job, Why) and self._is_second_click():
            text = "This was taken for the second half of a double click. Click again if you meant it."
            self._say(markup.message("question", job.label, text))
        elif job not in self._queue:
            self._queue.append(job)
        self._show()
        self._loop.add_callback(self._settle)

    def _is_second_click(self) -> bool:
        """An outcome moves the rows, so the second half of a double click can land on another button.

        Clicks that waited for a cell or a cleanup moved nothing, however quickly they were made.
        """
        now = time_of_click()
        if abs(now - self._moved_at) <= DOUBLE_CLICK:
            return True
        if self._is_current:
            self._moved_at = now
        return False

    def _say(self, html: str, offer: Offer | None = None) -> None:
        with self._lock:
            self._view.outcomes.add(html, offer)

    def _settle(self) -> None:
        if self._hooks.is_running or not self.is_open:
            return
        has_acted = self._drain()
        self._turn += 1
        self._loop.call_later(0 if has_acted else _QUIET, self._refresh_when_idle, self._turn, 0)

    def _refresh_when_idle(self, turn: int, yields: int) -> None:
        if turn != self._turn or self._hooks.is_running or not self.is_open:
            return
        try:
            with (
                self._showing_errors(),
                patience.unless(lambda: yields < _MOST_YIELDS and idle.has_work_waiting(self._loop)),
            ):
                self._refresh()
        except patience.CalledOff:
            self._loop.call_later(_QUIET, self._refresh_when_idle, turn, yields + 1)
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
                self._parts.close_retired()

    def _refresh(self) -> None:
        report, frees = self._session.ask.report_and_forecast()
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
            text = (
                f"Queued: {labels}. It runs when this cell ends."
                if self._hooks.is_running
                else f"{labels}..."
            )
            self._view.waiting.value = markup.message("waiting", "", text) if labels else ""

    def _draw_chart(self, running: Gauge | None = None) -> None:
        curves = list(self._session.history.curves)
        curves = [*curves[-11:], running.curve(self._session.cell)] if running else curves
        self._view.chart.value = chart.render(curves, gauge.levels(), bool(running))

    def _drain(self) -> bool:
        """Run the queued jobs. Returns whether there were any."""
        if not self._queue:
            return False
        with _on_interrupt(signal.SIG_IGN):  # Only the job itself may be interrupted, never its outcome.
            while self._queue:
                self._show()
                job = self._queue[0]
                try:
                    with _on_interrupt(signal.default_int_handler):
                        self._run(job)
                except KeyboardInterrupt:
                    self._cancel_all()
                except Exception as error:
                    self._say(_error_notice(job.label, error), _way_on(job, error))
                finally:
                    with self._lock:
                        self._queue = [each for each in self._queue if each is not job]
                        self._show()
        return True

    def _run(self, job: Job) -> None:
        """Each job looks afresh, and leaves alone what has changed since it was shown."""
        if isinstance(job, Why):
            self._explain(job)
            return
        store, self._is_current = self._session.store, False
        printing, store.show_progress = store.show_progress, self._show_progress
        try:
            if isinstance(job, TakeBack):
                self._undo(job)
            else:
                self._clean(job)
        finally:
            store.show_progress = printing
            self._hooks.note_changes_between_cells()

    def _explain(self, job: Why) -> None:
        answer = markup.explanation(self._session.ask.why_holder(job.holder.name))
        with self._lock:
            # A refresh that is still to come could replace the row, and the answer with it.
            if not (self._is_current and self._view.holders.answer(job.holder, answer)):
                self._say(markup.notice("done", job.label, answer))

    def _undo(self, job: TakeBack) -> None:
        if job.top == self._session.store.top:
            self._say(markup.undo(job.label, self._session.ask.undo()))
            self._last_undone = job.top
        elif job.top == self._last_undone:
            self._say(markup.message("question", job.label, "That cleanup has already been undone."))
        else:
            raise NbmemError(
                "Nothing was undone, since the last cleanup is no longer the one that was shown."
            )

    def _clean(self, job: Clean) -> None:
        if not job.targets:  # which `cleanup` would read as "whatever is safe", seen or not
            raise NbmemError(markup.NOTHING_IS_SAFE)
        result = self._session.ask.cleanup(job.targets, stale=False, dry_run=False, undo=job.undo)
        target, offer = job.targets[0], None
        if isinstance(target, Holder) and not result.steps:
            offer = self._offer_as_it_is_now(target)
        self._say(markup.cleanup(job.label, result), offer)

    def _offer_as_it_is_now(self, old: Holder) -> Offer | None:
        self._refresh()
        for holder in self._report.holders:
            if identity(holder) == identity(old) and holder._binding:
                job = free(holder)
                return Offer(f"{job.label} ({wording.size(holder.retained)})", job)
        return None

    def _cancel_all(self) -> None:
        """An interrupt stops the running job, and those behind it."""
        with self._lock:
            jobs, self._queue = self._queue, []
        with self._showing_errors():
            self._say(markup.message("question", jobs[0].label, self._how_far_it_got(jobs[0])))
        for job in jobs[1:]:
            self._say(markup.message("question", job.label, "Interrupted before it began."))

    def _how_far_it_got(self, job: Job) -> str:
        """A change is never left half made, but the interrupt may have come after it."""
        if isinstance(job, Why):
            return "Interrupted."
        if isinstance(job, TakeBack):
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


@contextlib.contextmanager
def _on_interrupt(handler: Any) -> Iterator[None]:
    """Between cells the kernel ignores Ctrl-C, and saving for undo can take minutes."""
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _way_on(job: Job, error: Exception) -> Offer | None:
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
