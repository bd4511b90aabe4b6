"""A tracked run, which is what `%%memtrack`, `%memtrack` and `nbmem.track()` all do.

A `Run` takes a snapshot before the code and one after it, and reports the difference. Its options add
repetitions, budgets, a scope, and figures by line or by layer (`breakdowns`). `Baseline` works out that
difference, for a run and for a `Mark` that spans several cells.
"""

from __future__ import annotations

import contextlib
import math
import statistics
import sys
import time
import types
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import CodeType, FrameType

from nbmem import render, reports, thresholds
from nbmem.analysis import Snapshot, holders
from nbmem.analysis.scan import Purpose, Scope
from nbmem.analysis.untracked_ram import UntrackedRamMeter
from nbmem.cleaning import CleanupRequest
from nbmem.devices import registry as backends
from nbmem.errors import CannotSave, MemoryBudgetError, NbmemError, suggestion
from nbmem.heap import safe_access
from nbmem.libraries import ipython
from nbmem.records import ByName, Cell, Cleanup, Finding, Repeats, Tracked, numbered
from nbmem.runs.breakdowns import LayerTracker, LineTracer
from nbmem.session import Session
from nbmem.tracking.sampler import CellSampler, LineSampler, Section
from nbmem.wording import device_name, size

_Sizes = Counter[tuple[str, str]]  # bytes by (holder, device)
_PURPOSE = Purpose(batches_items=False, batches_graphs=False)
_OUTSIDE_BUFFERS = "<unattributed>"
_ESTIMATE_NOISE = 1 / 50
_NOTABLE_SHARE = 1 / 10  # A holder that gained less of what the repetitions kept is not named.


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
    """Call `start`, then put each repetition between `begin` and `end`, and then call `finish`."""

    def __init__(self, session: Session, options: Options) -> None:
        self.result: Tracked | None = None
        self.options, self._session = options, session
        self._baseline: Baseline | None = None
        self._layers: LayerTracker | None = None
        self._sampler: CellSampler | None = None
        self._repetition = contextlib.ExitStack()
        self._sizes: list[_Sizes] = []  # From before the first repetition, and from after each.
        self._untracked: UntrackedRamMeter | None = None
        self._outside_buffers, self._peak = 0, Counter[str]()
        self._line_sampler = LineSampler() if options.lines or options.max_peak is not None else None
        self._tracer: LineTracer | None = None
        if self._line_sampler and options.lines:
            self._tracer = LineTracer(self._line_sampler, options.codes, options.named)

    def _contained(self) -> contextlib.AbstractContextManager[None]:
        return self._session.faults.contained("track this cell")

    def start(self) -> CellSampler:
        """Returns the sampler for the code, which the caller starts and stops."""
        self._measure_holders()
        self._baseline = Baseline(self._session)
        self._layers = LayerTracker(self._session.scope) if self.options.modules else None
        self._sampler = CellSampler(exact=True)
        return self._sampler

    def begin(self, frame: FrameType | None = None, file: str = "") -> None:
        """The lines to follow are those of a running `frame`, or the top-level statements of a `file`."""
        self._session.in_flight.clear()
        with self._contained():
            if sampler := self._line_sampler:
                self._repetition.enter_context(sampler.watching(self._session.faults))
                self._repetition.callback(self._note_peak, sampler, sampler.begin())
            if self._tracer:
                self._repetition.enter_context(self._tracer.tracing(frame, file))

    def end(self) -> None:
        with self._contained():
            self._repetition.close()
            if self.options.repeat > 1:
                self._measure_holders()

    def finish(self, failed: bool = False, measured: Cell | None = None) -> None:
        """Make and show the result, once. `measured` is the cell's record, if that has been made already."""
        with contextlib.closing(self):
            self._repetition.close()
            if self._baseline and self._sampler:
                run = measured or self._sampler.measure(self._session.history.cell, failed)
                self.result = self._compare(self._baseline, run)
                if self.options.show:
                    render.show(self.result)

    def close(self) -> None:
        self._repetition.close()
        self._session.in_flight.clear()
        if self._layers:
            self._layers.finish()
        self._baseline = self._layers = None

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        """`start` and `finish` for code that is not a cell of its own. The report comes even if it raises."""
        with self._contained():
            sampler = self.start()
            sampler.start(self._session.faults)
        try:
            yield
        except BaseException as error:
            self._session.in_flight["error"] = error
            raise
        finally:
            with self._contained(), contextlib.closing(self):
                if self._sampler:
                    self._sampler.stop()
                self.finish(failed="error" in self._session.in_flight)
        self.check_budgets()

    def _note_peak(self, sampler: LineSampler, section: Section) -> None:
        sampler.read()
        self._peak |= Counter(section.above_start(section.highest))
        sampler.open.clear()

    def _measure_holders(self) -> None:
        if self.options.repeat == 1 and self.options.max_kept is None:
            return
        with self._session.snapshot(_PURPOSE) as snapshot:
            sizes, in_ram = _sizes_by_holder(snapshot)
        if self._untracked is None:
            self._untracked = UntrackedRamMeter(in_ram, math.inf)
        elif change := self._untracked.after_cell(None, math.inf, in_ram):
            beyond = change.gained - change.in_buffers
            is_clear = abs(beyond) >= thresholds.UNTRACKED_RAM_STEP and (beyond < 0 or change.gained > 0)
            self._outside_buffers = max(0, self._outside_buffers + beyond * is_clear)
        sizes[_OUTSIDE_BUFFERS, "cpu"] = self._outside_buffers
        self._sizes.append(sizes)

    def _compare(self, baseline: Baseline, run: Cell) -> Tracked:
        options, removed, notes = self.options, None, []
        layers = self._layers.finish() if self._layers else ()
        if self._layers and not layers:
            notes.append("No module was called, so there are no layers to show. Call the model in this cell.")
        if self._line_sampler:
            run = replace(run, peak=ByName({name: max(n, self._peak[name]) for name, n in run.peak.items()}))
        repeats = _judge_repeats(self._sizes) if options.repeat > 1 and len(self._sizes) > 2 else None
        if options.scope and run.failed:
            notes.append("The code raised, so its variables were left for you to look at.")
        elif options.scope:
            try:
                removed = baseline.remove_new_variables(options.keep)
            except CannotSave as error:
                notes.append(f"Nothing was removed: {error.args[0]}. Add it to --keep.")
            except NbmemError as error:
                notes.append(str(error))
        if options.max_kept is not None and (options.repeat == 1 or options.scope):
            self._measure_holders()
        found, lines = baseline.compare(run), self._tracer.rows() if self._tracer else ()
        all_notes = (*found.notes, *notes)
        return replace(found, modules=layers, lines=lines, repeats=repeats, removed=removed, notes=all_notes)

    def check_budgets(self) -> None:
        """The budget applies to each device separately."""
        options, kept = self.options, Counter[str]()
        if options.max_kept is None and options.max_peak is None:
            return
        if self.result is None or (options.max_kept is not None and self.result._is_partial):
            raise MemoryBudgetError("nbmem could not measure this run, so it cannot pass its budget.")
        if self._sizes:
            kept = _by_device(self._sizes[-1]) - _by_device(self._sizes[0])
        breaches = [
            *_breaches("kept", kept, "--max-kept", options.max_kept),
            *_breaches("peaked at", self._peak, "--max-peak", options.max_peak),
        ]
        if breaches:
            raise MemoryBudgetError(f"This code {' and '.join(breaches)}.\n{self.result!r}")


def _breaches(verb: str, figures: Counter[str], flag: str, budget: int | None) -> Iterator[str]:
    for device, nbytes in figures.items():
        if budget is not None and nbytes > budget:
            yield f"{verb} {size(nbytes)} on {device_name(device)}, over its {flag} of {size(budget)}"


def _sizes_by_holder(snapshot: Snapshot) -> tuple[_Sizes, int]:
    """Garbage is left out, since it may be collected at any time. Also returns all buffers' bytes in RAM."""
    heap = snapshot.heap
    held = {node: buffer.nbytes for node, buffer in heap.buffers.items() if heap.masks[node]}
    rows = holders.survivors(snapshot, 0, held)
    return Counter({(row.name, row.device): row.reachable for row in rows}), heap.sizes(heap.buffers)["cpu"]


def _by_device(sizes: _Sizes) -> Counter[str]:
    total: Counter[str] = Counter()
    for (_, device), nbytes in sizes.items():
        total[device] += nbytes
    return total


def _judge_repeats(series: Sequence[_Sizes]) -> Repeats:
    """`series` are from before the first run, and after each. It leaks if the later half all gained."""
    totals = list(map(_by_device, series))
    devices = list(dict.fromkeys(device for total in totals for device in total)) or ["cpu"]
    kept = [{device: new[device] - old[device] for device in devices} for old, new in pairwise(totals)]
    later = len(kept) // 2
    growth = {
        device: int(statistics.median_low(run[device] for run in kept[later:]))
        for device in devices
        if all(run[device] > 0 for run in kept[later:])
    }
    gains = Counter({key: nbytes for key, nbytes in (series[-1] - series[later]).items() if key[1] in growth})
    into = [name for (name, _), nbytes in gains.most_common() if nbytes / gains.total() >= _NOTABLE_SHARE]

    def is_new_high(n: int) -> bool:
        return any(totals[n][device] > max(total[device] for total in totals[:n]) for device in devices)

    # Memory that goes up and down is steady for as long as it reaches no new high.
    steady_after = None if growth else max(filter(is_new_high, range(1, len(totals))), default=0)
    return Repeats(tuple(map(ByName, kept)), ByName(growth), tuple(dict.fromkeys(into)), steady_after)


def _key(finding: Finding) -> tuple[object, ...]:
    """A finding is new again when it turns out to be a training bug."""
    return finding._identity, finding.device, finding._is_training_bug


class Baseline:
    """The buffers, findings and variables at one moment. It holds none of the user's objects."""

    def __init__(self, session: Session) -> None:
        self._session = session
        with session.snapshot(_PURPOSE) as snapshot:
            self._record(snapshot)

    def _record(self, snapshot: Snapshot) -> None:
        scope, self._sizes = snapshot.scope, snapshot.sizes_by_serial(snapshot.heap.buffers)
        findings = reports.report(snapshot).findings
        self._findings = {_key(each): each.bytes for each in findings}
        self._variables = {name: id(scope.namespace.get(name)) for name in scope.names()}

    def compare(self, run: Cell) -> Tracked:
        with self._session.snapshot(_PURPOSE) as snapshot:
            return self._compare(snapshot, run)

    def _compare(self, snapshot: Snapshot, run: Cell) -> Tracked:
        threshold, new_bytes = snapshot.threshold, {}
        now = snapshot.sizes_by_serial(snapshot.heap.buffers)
        for node, buffer in snapshot.heap.buffers.items():
            serial = snapshot.births[node].serial
            gained = now[serial] - self._sizes[serial]
            # An estimate changes a little whenever its container is split differently.
            if serial not in self._sizes or gained > buffer.about * _ESTIMATE_NOISE * now[serial]:
                new_bytes[node] = buffer.nbytes * gained // max(1, now[serial])
        survivors = holders.survivors(snapshot, threshold, new_bytes)
        findings = numbered(
            each
            for each in reports.report(snapshot).findings
            if each.bytes - self._findings.get(_key(each), -threshold) >= max(1, threshold)
        )
        if all(each.verdict == "cache" for each in findings):
            # These are only shown in a fold, so they must not take over the numbers of the last report.
            findings = tuple(replace(each, number=0) for each in findings)
        notes = reports.notes(snapshot, max(0, run.change["cpu"]), cells=[run.cell])
        return Tracked(run, tuple(survivors), findings, notes=notes, _is_partial=snapshot.is_partial)

    def remove_new_variables(self, keep: Collection[str]) -> Cleanup | None:
        session = self._session
        session.catch_up()
        names = _created(session.scope(), self._variables, session.history.imported, keep)
        return session.cleanup(CleanupRequest(names)) if names else None


class Mark:
    """A moment to compare with, or to roll back to. It holds none of your objects."""

    def __init__(self, session: Session) -> None:
        self._session, self._history = session, session.history
        self._baseline = Baseline(session)
        self._levels, self._started = backends.levels(), time.perf_counter()
        self._cell = session.history.cell

    def __repr__(self) -> str:
        return f"<nbmem mark{f' from cell {self._cell}' if self._cell else ''}>"

    def since(self) -> Tracked:
        """What was made since the mark and still lives, with any new findings."""
        if self._history is not self._session.history:
            raise NbmemError(
                "nbmem was reloaded since this mark, and no longer knows what is new. Set another."
            )
        now = backends.levels()
        start = {device: self._levels.get(device, 0) for device in now}
        change = ByName({device: now[device] - start[device] for device in now})
        later = [each for each in self._history.cells if (each.cell or 0) > (self._cell or 0)]
        peak = {device: max(0, change[device]) for device in now}
        for each in later:
            for device in each.peak.keys() & now.keys():
                peak[device] = max(peak[device], each.start[device] + each.peak[device] - start[device])
        run = Cell(None, time.perf_counter() - self._started, ByName(start), change, ByName(peak), tuple(now))
        return self._baseline.compare(run)

    def rollback(self, keep: str | Iterable[str] = ()) -> Cleanup:
        """Remove the variables that were created since, with undo. Earlier ones keep their present values."""
        note = "No variable is newer than the mark."
        nothing = Cleanup((), ByName(), ByName(), ByName(), ByName(), (note,))
        return self._baseline.remove_new_variables(as_names(keep)) or nothing


def as_names(keep: str | Iterable[str]) -> tuple[str, ...]:
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(type(name) is str for name in names):
        del keep, names  # Otherwise this error's traceback would hold them.
        raise NbmemError("keep takes the names of variables. Quote them: keep=['model'].")
    return names


def _created(scope: Scope, before: dict[str, int], imported: set[str], keep: Collection[str]) -> list[str]:
    """All new names but imports, functions, classes, aliases of earlier variables, and `keep`."""
    for name in keep:
        if name not in scope.namespace:
            hint = suggestion(name, scope.names(), "Give names of variables.")
            raise NbmemError(f"Nothing was removed, since there is no variable {name} to keep. {hint}")
    earlier, found = set(before.values()), []
    for name in scope.names():
        value = scope.namespace.get(name)
        is_exempt = name in before or name in keep or name in imported or name.startswith("__")
        if is_exempt or ipython.is_initial_name(scope.shell, name):
            continue
        is_alias = id(value) in earlier and not safe_access.is_exactly(value, safe_access.ATOMS)
        if not is_alias and not _is_definition(value) and not _is_from_a_module(scope, name, value):
            found.append(name)
    return found


def _is_definition(value: object) -> bool:
    """A decorated function counts, and so do nbmem's own handles, which hold the result."""
    is_decorated = type(safe_access.attribute(value, "__wrapped__")) is types.FunctionType
    is_nbmems = safe_access.class_module(type(value)).startswith("nbmem.")
    return safe_access.is_a(value, safe_access.CODE_TYPES) or is_decorated or is_nbmems


def _is_from_a_module(scope: Scope, name: str, value: object) -> bool:
    """As after `from module import *`."""
    if safe_access.is_exactly(value, (int, bool, types.NoneType)):
        return False  # Every module's `i = 0` is the same object.
    modules = (each for each in list(sys.modules.values()) if safe_access.is_a(each, types.ModuleType))
    namespaces = map(safe_access.module_vars, modules)
    return any(each is not scope.namespace and each.get(name, scope) is value for each in namespaces)
