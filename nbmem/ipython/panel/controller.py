"""When the panel looks and acts: between cells, on the main thread.

Clicks can arrive on another thread, or in the middle of an `await`. They only join a queue.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from nbmem import render, wording
from nbmem.errors import CannotSave, NbmemError
from nbmem.heap import patience
from nbmem.ipython import idle
from nbmem.ipython.hooks import CellHooks
from nbmem.ipython.panel.jobs import Clean, Job, TakeBack, Why
from nbmem.ipython.panel.parts import Parts
from nbmem.ipython.panel.view import View
from nbmem.ipython.watcher import Watcher
from nbmem.readings import ByName
from nbmem.records import Report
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


class Panel(Watcher):
    job = "update the panel"

    def __init__(self, session: Session, hooks: CellHooks, loop: Any) -> None:
        self._session, self._hooks, self._loop = session, hooks, loop
        self._lock = threading.RLock()  # for the widgets and the queue
        self._queue: list[Job] = []
        self._report, self._frees = Report(ByName(), (), ()), 0
        self._turn = 0  # moves on with each cell and click, which outdates any refresh planned before
        self._next_frame = 0.0
        self._view = View(Parts(self._handle), self._request)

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
        self._drain()

    def cell_started(self, cell: int | None, source: str) -> None:
        self._turn += 1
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

    @contextlib.contextmanager
    def _showing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._lock:
                self._view.show_outcome(_error_notice(error))

    def _request(self, job: Job) -> None:
        if job not in self._queue:
            self._queue.append(job)
        self._show()
        self._loop.add_callback(self._settle)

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

    def _refresh(self) -> None:
        report, self._frees = self._session.ask.report_and_forecast()
        # The panel shows no numbers, so those on the user's screen keep their meaning.
        self._report = replace(report, findings=tuple(replace(each, number=0) for each in report.findings))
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
            self._view.waiting.value = markup.notice("waiting", markup.line(text)) if labels else ""

    def _draw_chart(self, running: Gauge | None = None) -> None:
        curves = list(self._session.history.curves)
        curves = [*curves[-11:], running.curve(self._session.cell)] if running else curves
        self._view.chart.value = chart.render(curves, gauge.levels(), bool(running))

    def _drain(self) -> bool:
        """Run the queued jobs. Returns whether there were any."""
        outcomes, had_jobs = "", bool(self._queue)
        while self._queue:
            self._show()
            job, without_undo = self._queue[0], None
            try:
                outcome = self._run(job)
            except Exception as error:
                outcome = _error_notice(error)
                if isinstance(error, CannotSave) and isinstance(job, Clean):
                    without_undo = replace(job, undo=False)
            finally:
                with self._lock:
                    del self._queue[:1]
                    self._show()
            if outcome:
                outcomes += outcome
                self._view.show_outcome(outcomes, without_undo)
        return had_jobs

    def _run(self, job: Job) -> str:
        """Returns what to say. Each job looks afresh, and leaves alone what has changed since the click."""
        session = self._session
        if isinstance(job, Why):
            self._view.holders.answer(job.holder, markup.explanation(session.ask.why_holder(job.holder.name)))
            return ""
        if isinstance(job, TakeBack) and job.top != session.store.top:
            raise NbmemError(
                "Nothing was undone, since the last cleanup is no longer the one that was shown."
            )
        printing, session.store.show_progress = session.store.show_progress, self._show_progress
        try:
            if isinstance(job, TakeBack):
                return markup.undo(session.ask.undo())
            if not job.targets:  # which `cleanup` would read as "whatever is safe", seen or not
                return ""
            return markup.cleanup(session.ask.cleanup(job.targets, stale=False, dry_run=False, undo=job.undo))
        finally:
            session.store.show_progress = printing
            self._hooks.note_changes_between_cells()

    def _show_progress(self, line: str | None) -> None:
        if line:
            self._view.waiting.value = markup.notice("waiting", markup.line(line, "progress"))


def _error_notice(error: Exception) -> str:
    if isinstance(error, CannotSave):
        text = f"Nothing was removed: {error.args[0]}."
    elif isinstance(error, NbmemError):
        text = str(error)
    else:
        text = f"The panel failed ({type(error).__name__}: {error}). `%memreport` shows the same in a cell."
    return markup.notice("error", markup.line(text))
