"""What runs before and after every cell. A failure in here never fails the user's cell."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nbmem import lazy
from nbmem.errors import NbmemError
from nbmem.heap.frames import holding_nothing
from nbmem.ipython.memtrack import comment_out_memtrack, first_line, options_of
from nbmem.ipython.watcher import Watcher
from nbmem.readings import Cell
from nbmem.session import Session
from nbmem.tracking.diary import Diary
from nbmem.tracking.gauge import Gauge
from nbmem.tracking.mentions import Mentions

if TYPE_CHECKING:
    from nbmem import records, render
    from nbmem.operations import Baseline
else:
    render = lazy.Module("nbmem.render")
    records = lazy.Module("nbmem.records")

_RAM_NOISE = 4  # times the threshold


def _running_count(shell: Any) -> int:
    """IPython 9 has moved its counter on before a cell starts, which shows in its stored inputs."""
    count: int = shell.execution_count
    return count if len(shell.history_manager.input_hist_raw) >= count else count - 1


@dataclass(eq=False, repr=False)
class _Run:
    """The running cell."""

    info: Any
    looks: int
    gauge: Gauge
    baseline: Baseline | None = None
    mentions: Mentions = field(default_factory=Mentions)
    gains: Counter[tuple[str, str]] = field(default_factory=Counter)

    def abandon(self) -> None:
        self.gauge.stop()
        if self.baseline and self.baseline.forwards:
            self.baseline.forwards.finish()


class CellHooks:
    def __init__(self, shell: Any, session: Session) -> None:
        self.summarise_every_cell = False
        self.watchers: list[Watcher] = []
        self.is_running = False  # whether a cell is, `await` included
        self._shell, self._session, self._diary = shell, session, Diary(session.history, session.ram_left)
        self._run: _Run | None = None
        self._info: Any = None  # IPython's description of the outermost running cell
        self._last_cell: int | None = None
        self._warned: set[str] = set()

    def install(self) -> None:
        shell = self._shell
        with self.guarded("load"):
            self._diary.update(self._session.scope(), Mentions(), None)  # what exists already has no date
            self._diary.note_surplus(None)
            loading = shell.displayhook.exec_result  # the rest of the cell that loads nbmem counts too
            if loading is not None:
                self._open(loading.info, loading.execution_count)
        shell.events.register("pre_run_cell", self.before_cell)
        shell.events.register("post_run_cell", self.after_cell)
        shell.ast_transformers.append(self)
        shell.input_transformers_cleanup.append(self.transform)
        self._session.before_look, self._session.guarded = self._catch_up, self.guarded

    def uninstall(self) -> None:
        shell = self._shell
        with contextlib.suppress(ValueError):  # installing may have been interrupted
            shell.events.unregister("pre_run_cell", self.before_cell)
            shell.events.unregister("post_run_cell", self.after_cell)
            shell.input_transformers_cleanup.remove(self.transform)
            shell.ast_transformers.remove(self)
        if self._run:
            self._run.abandon()
        self._run, self._session.cell, self._session.before_look = None, None, lambda: None
        self._session.guarded = contextlib.nullcontext
        self._tell(lambda watcher: watcher.close())
        self.watchers.clear()

    def add_watcher(self, make: Callable[[], Watcher]) -> None:
        with self.guarded("load"):
            self.watchers.append(make())

    def _tell(self, news: Callable[[Watcher], None]) -> None:
        for watcher in list(self.watchers):
            with self.guarded(watcher.job):
                news(watcher)

    @contextlib.contextmanager
    def guarded(self, step: str) -> Iterator[None]:
        try:
            with holding_nothing():
                yield
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
            is_news = self._warned.isdisjoint((step, fault))
            self._warned.update((step, fault))
            if is_news:
                print(f"nbmem could not {step} ({fault}). Your code is not affected.", file=sys.stderr)

    def transform(self, lines: list[str]) -> list[str]:
        with self.guarded("read this cell"):
            return comment_out_memtrack(lines)
        return lines

    # Keeps it out of IPython's completeness check, so that a terminal still waits for the rest of the cell.
    transform.has_side_effects = True  # type: ignore[attr-defined]

    def visit(self, tree: ast.AST) -> ast.AST:
        """IPython hands this every piece of code that it is about to run, that of `%%time` included."""
        with self.guarded("read this cell"):
            if self._run:
                self._run.mentions.note(tree)
        return tree

    def before_cell(self, info: Any) -> None:
        if self.is_running and not info.store_history:
            return  # a magic such as %%capture is running its body
        if not self.is_running:
            self._tell(lambda watcher: watcher.before_cell())
        with self.guarded("start tracking"):
            self.is_running, self._info = True, info
            if self._run:
                self._run.abandon()
            self._open(info, _running_count(self._shell))

    def _open(self, info: Any, number: int | None) -> None:
        session, baseline = self._session, None
        self.is_running, self._info = True, info
        self._run, session.cell = None, number if info.store_history else None
        self._last_cell = session.cell or self._last_cell
        if options := options_of(info.raw_cell):
            with self.guarded("track this cell"):
                baseline = session.ask.start_tracking(**options)
        self._run = _Run(info, session.looks, baseline.gauge if baseline else Gauge(), baseline)
        self._tell(lambda watcher: watcher.cell_started(session.cell, first_line(info.raw_cell)))
        self._run.gauge.guarded = lambda: self.guarded("sample memory")
        self._run.gauge.on_sample = lambda gauge: self._tell(lambda watcher: watcher.sampled(gauge))

    def note_changes_between_cells(self) -> None:
        """Take in what a button has just removed or brought back, so that the next cell is not blamed."""
        with self.guarded("date new buffers"):
            departures = self._session.history.departures
            earlier = list(departures)
            self._diary.update(self._session.scope(), Mentions(), self._last_cell)
            for at, departure in enumerate(list(departures)):
                if not any(departure is each for each in earlier):
                    departures[at] = departure._replace(in_panel=True)

    def _catch_up(self) -> None:
        """Before a look in the middle of a cell, take in what the cell has done so far."""
        with self.guarded("date new buffers"):
            if self._run:
                self._run.gains += self._diary.update(
                    self._session.scope(), self._run.mentions, self._session.cell
                )
        # What the look finds undated was made some time since the previous look.
        births = self._session.history.births
        births.span = births.all_dated_in, self._last_cell

    def after_cell(self, result: Any) -> None:
        if not self.is_running or (result is not None and result.info is not self._info):
            return
        run, self._run = self._run, None
        self._tell(lambda watcher: watcher.code_ended())
        try:
            with self.guarded("record this cell"):
                if run:
                    self._close(run, result)
        finally:
            if run:
                run.gauge.halt()
            self._tell(lambda watcher: watcher.cell_ended(result))
            self._session.cell, self.is_running, self._info = None, False, None

    def _close(self, run: _Run, result: Any) -> None:
        session, history = self._session, self._session.history
        failed = result is None or not result.success
        record = run.gauge.stop(
            session.cell,
            failed,
            first_line(run.info.raw_cell),
            "_record_memory_history" in run.mentions.words,
        )
        history.cells.append(record)
        history.curves.append(run.gauge.curve(session.cell))
        is_work = session.looks == run.looks or bool(run.gains)
        try:
            run.gains += self._diary.update(session.scope(), run.mentions, session.cell, record.seconds)
            history.cells[-1] = replace(record, _held=self._diary.holdings.sizes)
            self._diary.note_surplus(session.cell, record.seconds)
            self._release_undo_leftovers()
            if run.baseline:
                render.show(session.ask.finish_tracking(run.baseline, record))
            elif self.summarise_every_cell and is_work:
                self._summarise(record, run.gains)
        finally:
            history.tick += is_work
            if run.baseline and run.baseline.forwards:
                run.baseline.forwards.finish()

    def _release_undo_leftovers(self) -> None:
        history = self._session.history
        dropped = (
            d.value.serials
            for d in history.departures
            if d.cell == self._session.cell and (d.deleted or d.value.role)
        )
        if not self._session.has_saved_copies:
            return
        if self._session.store.count_holders() or any(
            not serials.isdisjoint(saved.serials)
            for serials in dropped
            for saved in self._session.store.stack
        ):
            with contextlib.suppress(NbmemError):  # then it stays in memory, and %memreport says so
                self._session.ask.release_undo_leftovers()

    def _summarise(self, record: Cell, gains: Counter[tuple[str, str]]) -> None:
        threshold = max(1, self._session.settings.threshold)
        moved = (
            max(abs(change), record.peak[name]) / (_RAM_NOISE if name == "cpu" else 1)
            for name, change in record.change.items()
        )
        if max(*moved, gains.total()) >= threshold:
            unweighed = self._diary.unweighed
            survivors = (
                records.Holder(name, device, 0, nbytes, record.cell, _is_weighed=name not in unweighed)
                for (name, device), nbytes in gains.most_common()
            )
            render.show(records.Tracked(record, tuple(survivors), ()))
