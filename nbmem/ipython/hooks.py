"""What runs before and after every cell. A failure in here never fails the user's cell."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbmem import neighbors, oom, render, reports, thresholds, wording
from nbmem.analysis.scan import Purpose
from nbmem.devices import registry as backends
from nbmem.devices.host.limits import nearest_that_kills
from nbmem.ipython.frontends import is_hidden, is_in_subshell
from nbmem.ipython.user_code import Refused, TrackedCode, comment_out_memtrack, first_line
from nbmem.libraries.torch import moving
from nbmem.oom.failure import EarlierError
from nbmem.parking.manager import parking
from nbmem.records import Cell, Holder, Tracked
from nbmem.session import Session
from nbmem.tracking.sampler import CellSampler, Watcher

_MOST_NOTICES = 3


class CellHooks:
    def __init__(self, shell: Any, session: Session) -> None:
        self.summarise_every_cell = False
        self.watchers: list[Watcher] = [session.guard] if session.guard else []
        self.watchers += [OomExplainer(session), RemovedNames(session), ParkedNames()]
        self.is_running = False  # It stays true while a cell waits in an `await`.
        self._shell, self._session, self._contained = shell, session, session.faults.contained
        self._info: Any = None  # IPython's description of the outermost running cell
        self._sampler: CellSampler | None = None
        self._tracked: TrackedCode | Refused | None = None
        self._is_rewritten = False
        self._snapshots_before = 0

    def install(self) -> None:
        shell = self._shell
        with self._contained("load"):
            self._session.tracker.begin(self._session.scope())
            loading = shell.displayhook.exec_result  # The rest of this cell counts too.
            if loading is not None and not is_hidden(shell, loading.info) and not is_in_subshell():
                self._start_cell(loading.info, loading.execution_count, is_new=False)
        shell.events.register("pre_run_cell", self.before_cell)
        shell.events.register("post_run_cell", self.after_cell)
        shell.ast_transformers.append(self)
        shell.input_transformers_cleanup.append(self.transform)

    def uninstall(self) -> None:
        shell = self._shell
        with contextlib.suppress(ValueError):  # Installing may have been interrupted.
            shell.events.unregister("pre_run_cell", self.before_cell)
            shell.events.unregister("post_run_cell", self.after_cell)
            shell.input_transformers_cleanup.remove(self.transform)
            shell.ast_transformers.remove(self)
        self._abandon()
        self._session.tracker.close()
        self.watchers = [each for each in self.watchers if each is not self._session.guard]
        self._notify(lambda watcher: watcher.close())
        self.watchers.clear()

    def _notify(self, event: Callable[[Watcher], None]) -> None:
        for watcher in list(self.watchers):
            with self._contained(watcher.job):
                event(watcher)

    def transform(self, lines: list[str]) -> list[str]:
        """Code from a running cell or a subshell keeps its `%%memtrack`, and so calls the magic."""
        with self._contained("read this cell"):
            return lines if self.is_running or is_in_subshell() else comment_out_memtrack(lines)
        return lines

    # This keeps it out of IPython's completeness check, so that a terminal waits for the rest of the cell.
    transform.has_side_effects = True  # type: ignore[attr-defined]

    def visit(self, tree: ast.Module) -> ast.Module:
        """IPython hands this every piece of code that it is about to run, that of `%%time` included."""
        in_subshell = self._is_in_subshell()
        if not (self.is_running or in_subshell):  # A front end that lists variables must not wake them.
            return tree
        try:
            with self._contained("wake what this cell uses"):
                parking.before_code(tree)
        except KeyboardInterrupt:  # IPython does not expect one here, so the cell raises it instead.
            tree.body = ast.parse("raise KeyboardInterrupt").body
        if in_subshell:
            return tree
        with self._contained("read this cell"):
            if mentions := self._session.tracker.mentions:
                mentions.note(tree)
        with self._contained("track this cell"):
            if self._tracked and not self._is_rewritten:
                self._is_rewritten, self._shell.meta.nbmem_cell = True, self._tracked
                self._tracked.rewrite(tree)
        return tree

    def before_cell(self, info: Any) -> None:
        is_new = not self.is_running
        with self._contained("tell whether this is a cell"):
            if is_new and is_hidden(self._shell, info):
                return
        if self._is_in_subshell():
            return
        if is_new:
            self._notify(lambda watcher: watcher.before_cell())
        if is_new or info.store_history:  # Otherwise a magic such as `%%capture` is running its body.
            with self._contained("start tracking"):
                self.is_running, self._info = True, info
                self._abandon()
                self._start_cell(info, _running_count(self._shell), is_new)

    def _is_in_subshell(self) -> bool:
        with self._contained("tell whether this is a cell"):
            return is_in_subshell()
        return False

    def _start_cell(self, info: Any, number: int | None, is_new: bool) -> None:
        session, sampler = self._session, None
        self.is_running, self._info = True, info
        session.tracker.start_cell(number if info.store_history else None)
        with self._contained("track this cell"):
            self._tracked = TrackedCode.of_cell(self._shell, info.raw_cell) if is_new else None
            sampler = self._tracked.run.start() if isinstance(self._tracked, TrackedCode) else None
        self._is_rewritten, self._snapshots_before = False, session.snapshots_taken
        self._sampler = running = sampler or CellSampler()
        self._notify(lambda watcher: watcher.cell_started(session.history.cell, first_line(info.raw_cell)))
        running.start(session.faults, lambda: self._sampled(running))

    def _sampled(self, sampler: CellSampler) -> None:
        self._notify(lambda watcher: watcher.sampled(sampler))
        with self._contained("sample memory"):
            self._session.tracker.sample()

    def _abandon(self) -> None:
        sampler, tracked, self._sampler, self._tracked = self._sampler, self._tracked, None, None
        if isinstance(tracked, TrackedCode):
            tracked.is_finished = True
            tracked.run.close()
        if sampler:
            sampler.stop()
            sampler.measure()  # This ends any trace of allocations.

    def after_cell(self, result: Any) -> None:
        is_another = result is not None and result.info is not self._info
        if not self.is_running or is_another or self._is_in_subshell():
            return
        self._notify(lambda watcher: watcher.code_ended())
        sampler, self._sampler = self._sampler, None
        try:
            with self._contained("record this cell"):
                if sampler:
                    sampler.stop()
                    self._record(sampler, failed=result is None or not result.success)
        finally:
            with self._contained("record this cell"):
                self._abandon()
                self._shell.meta.pop("nbmem_cell", None)
            self._session.tracker.mentions = None
            self._notify(lambda watcher: watcher.cell_ended(result))
            self._session.history.cell, self.is_running, self._info = None, False, None

    def _record(self, sampler: CellSampler, failed: bool) -> None:
        session, tracked = self._session, self._tracked
        history, tracker = session.history, session.tracker
        record = sampler.measure(history.cell, failed, tracker.mentions.words if tracker.mentions else ())
        record = replace(record, source=first_line(self._info.raw_cell))
        history.cells.append(record)
        history.curves.append(sampler.curve(history.cell, record))
        # A cell that only asks nbmem something does not count towards how long a variable has been idle.
        is_work = session.snapshots_taken == self._snapshots_before or bool(tracker.gains)
        try:
            tracker.end_cell(session.scope(), record.seconds)
            record = sampler.with_late_devices(record)
            history.cells[-1] = replace(record, _held=tracker.bytes_by_name.sizes)
            session.release_undo_leftovers()
            if isinstance(tracked, TrackedCode):
                tracked.run.finish(measured=record)
            elif self.summarise_every_cell and is_work:
                self._summarise(record)
                self._say_what_was_not_freed()
        finally:
            if is_work:
                history.end_work()

    def _summarise(self, record: Cell) -> None:
        """The one line of `%memtrack on`."""
        tracker = self._session.tracker
        moved = (
            max(abs(change), record.peak[name]) / (thresholds.RAM_NOISE_FACTOR if name == "cpu" else 1)
            for name, change in record.change.items()
        )
        if max(*moved, tracker.gains.total()) >= max(1, self._session.settings.threshold):
            survivors = (
                Holder(
                    name,
                    device,
                    0,
                    nbytes,
                    record.cell,
                    about=name in tracker.estimated,
                    _is_weighed=name not in tracker.unmeasured,
                )
                for (name, device), nbytes in tracker.gains.most_common()
            )
            render.show(Tracked(record, tuple(survivors), ()))

    def _say_what_was_not_freed(self) -> None:
        session = self._session
        if dropped := session.history.dropped_in_vain(max(1, session.settings.threshold)):
            with session.snapshot() as snapshot:
                notices = [reports.not_freed(snapshot, each) for each in dropped[:_MOST_NOTICES]]
            for notice in filter(None, notices):
                render.show(notice)


def _running_count(shell: Any) -> int:
    """IPython 9 advances its counter before a cell starts, which shows in its stored inputs."""
    count: int = shell.execution_count
    return count if len(shell.history_manager.input_hist_raw) >= count else count - 1


class OomExplainer(Watcher):
    """Puts an explanation under an out-of-memory error."""

    job = "explain the out-of-memory error"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last: tuple[int, str, int, str] | None = None  # the last one's id, device, bytes held and code
        self._cleanups = 0  # how many there had been when the cell started

    def cell_started(self, cell: int | None, source: str) -> None:
        if self._last and self._last[0] != id(getattr(sys, "last_value", None)):
            self._last = None  # That error has been cleaned up or replaced.
        self._cleanups = self._session.store.cleanups

    def cell_ended(self, result: Any) -> None:
        if (failed := backends.failed_allocation(result and result.error_in_exec)) is None:
            return
        if failed.device not in backends.usage():  # There was no room even to start the device.
            top = neighbors.top(own_notebook=False)
            if any(each.device != "cpu" for each in top.neighbors):
                render.show(top)
            return
        _, device, held, code = self._last or (0, "", 0, "")
        was_held = device == failed.device and self._cleanups == self._session.store.cleanups
        earlier = EarlierError(held, is_same_code=code == result.info.raw_cell)
        limit = nearest_that_kills(self._session.ram.limits())
        with self._session.snapshot(Purpose(by_layer=True)) as snapshot:
            explanation = oom.explain(snapshot, failed, limit, earlier if was_held and held else None)
        if explanation:
            self._last = (
                id(result.error_in_exec),
                failed.device,
                explanation._in_traceback,
                result.info.raw_cell,
            )
            render.show(explanation)


class ParkedNames(Watcher):
    """Explains an error about devices, in a cell that got at something parked without naming it."""

    job = "explain the error about devices"

    def cell_started(self, cell: int | None, source: str) -> None:
        parking.start_cell()

    def cell_ended(self, result: Any) -> None:
        error = result and result.error_in_exec
        if not error or not moving.is_about_devices(error) or backends.failed_allocation(error):
            return
        if away := parking.away_from_gpus():
            state = f"{wording.code(away)} {'is' if len(away) == 1 else 'are'} parked, and so on the CPU"
            print(
                f"nbmem: {state}. If this cell uses that, run `%memwake {' '.join(away)}`.", file=sys.stderr
            )


class RemovedNames(Watcher):
    """Explains a NameError on a name that a cleanup removed."""

    job = "explain the NameError"

    def __init__(self, session: Session) -> None:
        self._session = session

    def cell_ended(self, result: Any) -> None:
        removed = self._session.store.removed
        for name in removed.keys() & self._session.shell.user_ns.keys():
            del removed[name]
        error = result.error_in_exec if result else None
        if type(error) is NameError and error.name in removed:
            cell, number = removed[error.name]
            where = f" in cell {cell}" if cell else ""
            remedy = self._session.store.how_to_undo(error.name, number)
            print(f"nbmem: a cleanup{where} removed `{error.name}`. {remedy}", file=sys.stderr)
