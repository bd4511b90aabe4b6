"""One tracked run, with whichever of the hunt's options it was given."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType

from nbmem import holders, render, wording
from nbmem.errors import CannotSave, MemoryBudgetError, NbmemError
from nbmem.hunt import repeats, scopes
from nbmem.hunt.closeup import Closeup
from nbmem.hunt.lines import Lines
from nbmem.operations import Baseline
from nbmem.readings import ByName
from nbmem.records import Tracked
from nbmem.session import Session
from nbmem.survey import Survey
from nbmem.tracking.surplus import SurplusMeter


@dataclass
class Options:
    show: bool = True
    modules: bool = False
    lines: bool = False
    codes: list[CodeType] = field(default_factory=list)  # to follow line by line
    named: list[str] = field(default_factory=list)  # functions that those will define
    scope: bool = False
    keep: tuple[str, ...] = ()
    max_kept: int | None = None
    max_peak: int | None = None
    repeat: int = 1


class Run:
    def __init__(self, session: Session, options: Options) -> None:
        self.result: Tracked | None = None
        self._session, self._options = session, options
        self._weighings: list[repeats.Weights] = []
        self._surplus: SurplusMeter | None = None
        self._outside_buffers = 0
        self._peak: Counter[str] = Counter()
        self._closeup = Closeup() if options.lines or options.max_peak is not None else None
        self._lines = (
            Lines(self._closeup, options.codes, options.named) if self._closeup and options.lines else None
        )

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """Around all repetitions. The report comes even if the code raises."""
        session, options, baseline = self._session, self._options, None
        variables = scopes.variables(session.scope()) if options.scope else {}
        with session.guarded("track this cell"):
            self._weigh()
            baseline = session.ask.start_tracking(options.modules)
        try:
            yield
        except BaseException as error:
            session.in_flight["error"] = error
            raise
        finally:
            try:
                with session.guarded("track this cell"):
                    self.result = self._finish(baseline, variables) if baseline else None
            finally:
                session.in_flight.clear()
            if options.show and self.result:
                render.show(self.result)
        self._check_budgets()

    @contextlib.contextmanager
    def once(self, frame: FrameType | None = None) -> Iterator[None]:
        """Around one repetition. `frame` is that of a `with` block whose lines are wanted."""
        with contextlib.ExitStack() as stack:
            if closeup := self._closeup:
                stack.enter_context(closeup.watching())
                stretch = closeup.begin()
                stack.callback(lambda: self._note_peak(stretch.above_start(stretch.highest)))
                stack.callback(closeup.read)
            if self._lines:
                stack.enter_context(self._lines.tracing(frame))
            yield
        if self._options.repeat > 1:
            self._weigh()

    def _note_peak(self, peak: dict[str, int]) -> None:
        self._peak |= Counter(peak)
        if self._closeup:
            self._closeup.open.clear()

    def _weigh(self) -> None:
        """Each buffer under its most natural holder. Garbage is left out: when it goes is luck."""

        def weigh(survey: Survey) -> tuple[repeats.Weights, int]:
            heap = survey.heap
            sizes = {node: buffer.nbytes for node, buffer in heap.buffers.items() if heap.masks[node]}
            rows = holders.survivors(survey.evidence, 0, sizes)
            return Counter({(row.name, row.device): row.reachable for row in rows}), heap.sizes(heap.buffers)[
                "cpu"
            ]

        if self._options.repeat > 1 or self._options.max_kept is not None:
            weights, in_ram = self._session.ask.look(weigh)
            if self._surplus is None:
                self._surplus = SurplusMeter(in_ram, math.inf)
            elif surplus := self._surplus.after_cell(None, math.inf, in_ram):
                beyond = surplus.gained - surplus.in_buffers
                is_clear = abs(beyond) >= 16 * wording.MIB and (beyond < 0 or surplus.gained > 0)
                self._outside_buffers = max(0, self._outside_buffers + beyond * is_clear)
            weights[repeats.OUTSIDE_BUFFERS, "cpu"] = self._outside_buffers
            self._weighings.append(weights)

    def _finish(self, baseline: Baseline, variables: dict[str, int]) -> Tracked:
        session, options = self._session, self._options
        run = baseline.gauge.stop(session.cell, failed="error" in session.in_flight)
        if self._closeup:
            run = replace(run, peak=ByName({name: max(n, self._peak[name]) for name, n in run.peak.items()}))
        repeated = (
            repeats.verdict(self._weighings) if options.repeat > 1 and len(self._weighings) > 2 else None
        )
        removed, notes = None, []
        if options.scope and run.failed:
            notes.append("The code raised, so its variables were left for you to look at.")
        elif options.scope:
            session.before_look()
            try:
                if names := scopes.created(
                    session.scope(), variables, session.history.imported, options.keep
                ):
                    removed = session.ask.cleanup(names, stale=False, dry_run=False, undo=True)
            except NbmemError as error:
                notes.append(
                    f"Nothing was removed: {error.args[0]}. Add it to --keep."
                    if isinstance(error, CannotSave)
                    else str(error)
                )
        if options.max_kept is not None and (options.repeat == 1 or options.scope):
            self._weigh()
        found = session.ask.finish_tracking(baseline, run)
        lines = self._lines.rows() if self._lines else ()
        return replace(found, lines=lines, repeats=repeated, removed=removed, notes=(*found.notes, *notes))

    def _check_budgets(self) -> None:
        """Each device is held to the budget by itself."""
        options, kept = self._options, Counter[str]()
        if options.max_kept is None and options.max_peak is None:
            return
        if self.result is None or (options.max_kept is not None and self.result._is_partial):
            raise MemoryBudgetError("nbmem could not measure this run, so it cannot pass its budget.")
        if self._weighings:
            kept = repeats.by_device(self._weighings[-1]) - repeats.by_device(self._weighings[0])
        breaches = [
            f"{what} {wording.size(nbytes)} on {wording.device_name(device)}, "
            f"over its {flag} of {wording.size(most)}"
            for what, flag, most, figures in (
                ("kept", "--max-kept", options.max_kept, kept),
                ("peaked at", "--max-peak", options.max_peak, self._peak),
            )
            for device, nbytes in figures.items()
            if most is not None and nbytes > most
        ]
        if breaches:
            raise MemoryBudgetError(f"This code {' and '.join(breaches)}.\n{self.result!r}")
