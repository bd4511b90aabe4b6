"""What nbmem learns from every cell: what it made, used and deleted. The rules read that from the `History`.

`mentions` reads the names in a cell's code. After the cell, `cell_scan` walks from only those names, within a
budget. `CellTracker` then dates the new buffers, and updates each name's record and its size for `%memplot`.
`opaque` charges the RAM that is left over to native objects, and `copies` notices a state dict that has been
loaded. Meanwhile `sampler` follows the change and the peak on a thread.
"""

from __future__ import annotations

import gc
import math
import re
import sys
import sysconfig
import types
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from nbmem import thresholds
from nbmem.analysis.scan import BYTES_PER_REFERENCE, Scope, find_measured
from nbmem.analysis.untracked_ram import UntrackedRamMeter
from nbmem.devices import Usage
from nbmem.devices import registry as backends
from nbmem.devices.host import malloc
from nbmem.devices.host.limits import Ram
from nbmem.heap import Unwalked, gc_queries, safe_access
from nbmem.heap.walk import Walk
from nbmem.history import History, NamedValue
from nbmem.libraries import ipython
from nbmem.libraries.ipython import UNDERSCORES
from nbmem.libraries.registry import reading_the_heap
from nbmem.libraries.torch.steps import StepHook
from nbmem.tracking import opaque
from nbmem.tracking.cell_scan import BytesByName, CellScan, NameOnDevice, record_names
from nbmem.tracking.mentions import Mentions

_LEAST_BUDGET = 5_000
_NO_BUFFERS = (*safe_access.ATOMS, types.ModuleType, types.BuiltinFunctionType)
# On free-threaded Python, each thread keeps its own count of the references to a class.
_CLASSES_COUNT_INSTANCES = not sysconfig.get_config_var("Py_GIL_DISABLED")
_INPUT = re.compile(r"_i\d+")


class CellTracker(Unwalked):
    def __init__(self, history: History, ram: Ram) -> None:
        self.history, self._ram = history, ram
        self.bytes_by_name = BytesByName(history.births)
        self.mentions: Mentions | None = None  # Those of the running cell.
        self.gains: Counter[NameOnDevice] = Counter()  # The cell's new bytes.
        self.unmeasured: set[str] = set()  # The names whose gain may be too low or too high.
        self.estimated: set[str] = set()  # The names whose gain is an estimate.
        self._last_cell: int | None = None
        self._bindings, self._tensor_count = Bindings(), _TensorCount.take()
        self._usage: dict[str, Usage] = {}
        self._untracked: UntrackedRamMeter | None = None
        # The next reading of unexplained RAM may be this far off, so that much is charged to no object.
        self._margin = 0.0
        self._step_hook = StepHook("post", history.note_step)

    def close(self) -> None:
        self._step_hook.remove()

    def begin(self, scope: Scope) -> None:
        """Record the buffers that exist already, as made in no known cell."""
        self._growth(0)
        self._update(scope, Mentions(), None)
        self._untracked, self._margin = UntrackedRamMeter(self.bytes_by_name.in_ram, math.inf), 0
        self.history.in_imports = self._untracked.imported

    def sample(self) -> None:
        """Call it often while a cell runs."""
        if self._untracked:
            self._untracked.sample()

    def start_cell(self, cell: int | None) -> None:
        self.history.cell, self._last_cell = cell, cell or self._last_cell
        self.mentions, self.gains, self.estimated = Mentions(), Counter(), set()
        self.history.touched = self.history.overwritten = self.history.rebound = frozenset()
        self._step_hook.install()

    def catch_up(self, scope: Scope) -> None:
        """Call it before a snapshot. A buffer that has no date then was made since the previous snapshot."""
        self.history.births.span = self.history.births.all_dated_in, self._last_cell
        if self.mentions:
            self._update(scope, self.mentions, self.history.cell)

    def end_cell(self, scope: Scope, seconds: float) -> None:
        mentions, self.mentions = self.mentions or Mentions(), None
        self._update(scope, mentions, self.history.cell, seconds)

    def note_click(self, scope: Scope) -> None:
        """Record what a button has just removed or brought back, so that the next cell is not blamed."""
        dropped_names, earlier = self.history.dropped_names, list(self.history.dropped_names)
        self._update(scope, Mentions(), self._last_cell)
        for at, dropped in enumerate(list(dropped_names)):
            if not any(dropped is each for each in earlier):
                dropped_names[at] = dropped._replace(in_panel=True)

    def note_undo(self, measured: list[tuple[object, int]]) -> None:
        """What comes back may have no name, so this cell's growth says nothing about any one object."""
        self._margin = math.inf
        for obj, nbytes in measured if self._untracked else ():
            opaque.add_size(self.history, {id(obj)}, nbytes, "measured before undo")

    def _read_untracked_ram(
        self, scan: CellScan | None, growth: int, cell: int | None, seconds: float
    ) -> None:
        """Charge the change that the scan does not explain to opaque objects, and record what is left."""
        meter, history = self._untracked, self.history
        if meter is None:
            return
        imported = meter.imported
        change = meter.after_cell(cell, seconds, self.bytes_by_name.in_ram, growth)
        history.in_imports = meter.imported
        margin, self._margin = self._margin + thresholds.IMPORT_ERROR * (meter.imported - imported), 0
        if change is None:
            return
        if change.gained - change.in_buffers <= -thresholds.WORTH_A_HEAP_SEARCH:
            # The search for unnamed arrays waits for RAM to pass its last level, which is now too high.
            history.library_notes.clear()
        charged = opaque.account_for(history, scan, change, margin) if scan else 0
        if scan and charged:
            meter.explain(charged)
            self._record_measured(scan, cell)
        if abs(change.gained - change.in_buffers - charged) >= thresholds.LEAST_MEASURED:
            history.ram_changes.append(change._replace(in_buffers=change.in_buffers + charged))

    def _record_measured(self, scan: CellScan, cell: int | None) -> None:
        """A measured size is what is left once all else is recorded, so it takes a second pass."""
        self._note_gains(scan, self._date_new_buffers(scan, set(), cell))
        self.bytes_by_name.update(scan, ())
        record_names(self.history, self.bytes_by_name, scan, (), cell)
        self.bytes_by_name.recount()

    def _growth(self, cell_seconds: float) -> int:
        """How much more is in use than at the last call, on all devices together."""
        before, self._usage = self._usage, backends.usage(precise=malloc.is_quick_after(cell_seconds))
        pairs = ((now, before.get(name, Usage(0, 0, 0))) for name, now in self._usage.items())
        return sum(
            now.allocated - old.allocated if now.allocated and old.allocated else now.used - old.used
            for now, old in pairs
        )

    def _update(self, scope: Scope, mentions: Mentions, cell: int | None, seconds: float = 0) -> None:
        namespace, known = scope.namespace, self.history.names.keys()
        self.history.imported = (self.history.imported - mentions.first_write.keys()) | mentions.imported
        changed = self._bindings.update(scope, mentions.first_write)
        self.history.rebound |= changed
        names = self._bindings.ids.keys()
        gone = (known - names) | (known & changed)
        mentioned = names & {*changed, *mentions.first_write, *mentions.first_read}
        values = [namespace.get(name) for name in mentioned if not ipython.is_initial_name(scope.shell, name)]
        values += (slot.read() for slot in ipython.last_outcome(scope.shell).values())
        are_atoms = all(safe_access.is_exactly(each, safe_access.ATOMS) for each in values)
        has_text = safe_access.has_large_text(values)
        if are_atoms and not (has_text or gone or mentions.words or mentions.imported):
            return  # The cell cannot even have called a library.
        growth, are_empty = self._growth(seconds), all(safe_access.is_exactly(v, _NO_BUFFERS) for v in values)
        if are_empty and not (has_text or gone) and growth < thresholds.WORTH_A_HEAP_SEARCH:
            self._read_untracked_ram(None, growth, cell, seconds)
            return
        budget = min(thresholds.CELL_BUDGET_PER_SECOND * seconds, thresholds.MOST_CELL_BUDGET)
        with reading_the_heap():  # The walk is gone before this ends, so the collector never goes through it.
            scan = self._scan(scope, mentions, changed, budget)
            self._record(scope, scan, gone, growth, cell)
            self._read_untracked_ram(scan, growth, cell, seconds)
            del scan

    def _scan(self, scope: Scope, mentions: Mentions, changed: set[str], budget: float) -> CellScan:
        """Scan within the budget, and again with a larger one if that leaves a new model unfinished."""
        names, known = self._bindings.ids.keys(), self.history.names.keys()
        large = set(filter(self._is_large, known - changed))
        scan = CellScan(scope, self.history, names, mentions, changed, large, self._affordable(budget))
        if budget < thresholds.NEW_MODEL_BUDGET and any(map(scan.has_model_in, scan.unfinished & changed)):
            budget = thresholds.NEW_MODEL_BUDGET
            return CellScan(scope, self.history, names, mentions, changed, large, self._affordable(budget))
        return scan

    def _is_large(self, name: str) -> bool:
        value = self.history.names[name].value
        has_many = name in self.history.unfinished or len(value.serials) >= thresholds.MANY_BUFFERS
        # Nothing reports an array's death, so a name with arrays must always be recorded anew.
        return has_many and not value.unwatched

    def _affordable(self, budget: float) -> float:
        """A scan that is longer than usual may take a quarter of the RAM that is left."""
        if budget <= thresholds.CELL_BUDGET:
            return thresholds.CELL_BUDGET
        return max(thresholds.CELL_BUDGET, min(budget, self._ram.left() / 4 / BYTES_PER_REFERENCE))

    def _record(self, scope: Scope, scan: CellScan, gone: set[str], growth: int, cell: int | None) -> None:
        history, walk, freed = self.history, scan.walk, self.bytes_by_name.drop_freed()
        # Nothing reported the death of these, so their memory may have gone in an earlier cell.
        self._margin += sum(each.nbytes for each in freed if each.watch is None)
        undated = (node for node in scan.found_first if id(walk.objects[node]) not in history.births.stamps)
        found = sum(walk.extents[node].nbytes for node in undated)
        is_explained = growth + sum(each.nbytes for each in freed) - found < thresholds.CELL_NOISE
        if is_explained and not any(self._is_large(name) or history.names[name].value.role for name in gone):
            scan.take_as_unchanged()
        self._forget_replaced_arrays(scan, cell)
        new = self._date_new_buffers(scan, gone, cell)
        history.touched = frozenset({*scan.used, *scan.mentions.first_write})
        history.overwritten = frozenset(filter(scan.mentions.is_fresh, history.touched))
        self.bytes_by_name.update(scan, gone)
        old = record_names(history, self.bytes_by_name, scan, gone, cell)
        self._forget_lost_arrays(scope, walk, old.values())
        self.bytes_by_name.recount()
        unexplained = growth - sum(new.values())
        estimated = sum(nbytes for node, nbytes in new.items() if walk.extents[node].about)
        self._margin += thresholds.ESTIMATE_ERROR * estimated
        new_storages = sum(walk.extents[node].watchable for node in new)
        freed_storages = sum(each.watch is not None for each in freed)
        self._date_unnamed_tensors(walk, unexplained, new_storages - freed_storages, cell)
        self._note_gains(scan, new)

    def _note_gains(self, scan: CellScan, new: dict[int, int]) -> None:
        self.gains += scan.gains(new)
        about = {node for node in new if scan.walk.extents[node].about}
        self.estimated.update(name for name, nodes in scan.extents_of.items() if nodes & about)
        if not scan.has_skipped_buffers:  # Samples have sized what the walk skipped.
            self.unmeasured -= self.estimated

    def _date_new_buffers(self, scan: CellScan, gone: set[str], cell: int | None) -> dict[int, int]:
        """Stamp what the walk found, and return the new bytes by node."""
        births, walk, new = self.history.births, scan.walk, {}
        # What an earlier walk had no time for may be older than this cell.
        unfinished = self.history.unfinished
        inherited = [unfinished[name][0] for name in scan.used & unfinished.keys()]
        oldest = min(inherited, key=lambda first: first or 0, default=cell)
        resumed = scan.extents_of.keys() & unfinished.keys() - (gone - scan.used)
        self.unmeasured = resumed | scan.unfinished
        since = {node: unfinished[name][0] for name in resumed for node in scan.extents_of[name]}
        for node, extent in scan.extents.items():
            known = births.stamps.get(id(walk.objects[node]))
            birth = births.stamp(walk.objects[node], extent, span=(since.get(node, cell), cell))
            if known is None or birth is not known.birth:
                new[node] = extent.nbytes
            elif extent.nbytes > known.nbytes + thresholds.CELL_NOISE:
                new[node] = extent.nbytes - known.nbytes
        spans = {name: (unfinished[name][0] if name in resumed else oldest, cell) for name in scan.unfinished}
        unchanged = unfinished.keys() - resumed - gone
        self.history.unfinished = {name: unfinished[name] for name in unchanged} | spans
        return new

    def _date_unnamed_tensors(self, walk: Walk, unexplained: int, storages: int, cell: int | None) -> None:
        """If there is more memory and there are more tensors than the names explain, search the heap."""
        before, self._tensor_count = self._tensor_count, _TensorCount.take()
        if unexplained < thresholds.WORTH_A_HEAP_SEARCH or self.history.unfinished:
            return
        if _CLASSES_COUNT_INSTANCES and self._tensor_count.tensors - before.tensors <= storages:
            return
        walk.budget = max(walk.budget, thresholds.CELL_BUDGET)
        births, has_promoted = self.history.births, self._tensor_count.promotions != before.promotions
        _add_unnamed_tensors(walk, unexplained, births.stamps, has_promoted)
        for node, extent in walk.extents.items():
            if extent.watchable and id(walk.objects[node]) not in births.stamps:
                self._margin += extent.nbytes
                births.stamp(walk.objects[node], extent, span=(cell, cell))

    def _forget_replaced_arrays(self, scan: CellScan, cell: int | None) -> None:
        """After `del a; b = np.ones(n)`, the new array can have the id and the address of the old one."""
        names, births = self.history.names, self.history.births
        fresh = set(filter(scan.mentions.is_fresh, names))
        reused = {key for name in fresh for key in names[name].value.unwatched} & scan.walk.index.keys()
        if reused:
            reused.difference_update(*(names[name].value.unwatched for name in names.keys() - fresh))
            stamped = reused & births.stamps.keys()
            births.forget_unwatched(key for key in stamped if births.stamps[key].birth.last != cell)

    def _forget_lost_arrays(self, scope: Scope, walk: Walk, old: Collection[NamedValue]) -> None:
        """Nothing reports an array's death, so look for those that have left their names."""
        lost = set[int]().union(*(value.unwatched for value in old)).difference(walk.index)
        if lost:
            lost.difference_update(*(each.value.unwatched for each in self.history.names.values()))
        if lost:
            births, namespace = self.history.births, scope.namespace
            known = {key: [each] for key, each in births.estimated.items()} | births.measured
            search = Walk(replace(walk.policy, known=known), max(walk.budget, _LEAST_BUDGET))
            search.add_all(value.watch() for value in old if value.watch and value.unwatched & lost)
            large = {id(namespace.get(name)) for name in self.history.names if self._is_large(name)}
            for value in [*namespace.values(), *(entry.slot.read() for entry in scope.unnamed_entries())]:
                if id(value) not in walk.index and id(value) not in large:
                    search.add(value)
            search.drain()
            search.add_all(find_measured(lost.difference(search.index), births))
            search.drain()
            births.forget_unwatched(lost.difference(search.index))


class Bindings:
    """The id of each variable's value. IPython adds names for every cell, so old ones are not reread."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}
        self._marker: str | None = None  # The newest input name, such as `_i7`. Newer names follow it.

    def update(self, scope: Scope, written: Iterable[str]) -> set[str]:
        """Returns the names that are new, or have another value."""
        namespace, marker = scope.namespace, self._marker
        if marker is None or marker not in namespace:
            marker, newest = None, list(namespace)[::-1]
        else:
            try:
                newest = list(takewhile(lambda key: key is not marker, reversed(namespace)))
            except RuntimeError:  # A thread has bound a name meanwhile.
                newest = list(namespace)[::-1]
        names = [key for key in newest if type(key) is str]
        self._marker = next(filter(_INPUT.fullmatch, names), marker)
        before, self.ids = self.ids, {}
        for name in (*before, *reversed(names), *UNDERSCORES, *written):
            is_known = name in before and name[0] != "_"
            if not is_known and (_INPUT.fullmatch(name) or ipython.is_output(scope.shell, name)):
                continue
            if name in namespace:
                self.ids[name] = id(namespace.get(name))
        return {name for name, identity in self.ids.items() if before.get(name) != identity}


class _TensorCount(NamedTuple):
    """Two counters that cost nothing to read."""

    tensors: int  # References to the tensor classes. Each tensor has one, so only changes mean anything.
    promotions: int  # collections that may have moved young objects among the old

    @classmethod
    def take(cls) -> _TensorCount:
        tensors = sum(map(sys.getrefcount, _tensor_classes().values()))
        return cls(tensors, sum(each["collections"] for each in gc.get_stats()[1:]))


def _tensor_classes() -> Mapping[int, type]:
    return safe_access.subclasses(*filter(None, [safe_access.loaded("torch", "Tensor")]))


def _add_unnamed_tensors(walk: Walk, unexplained: int, known: Container[int], has_promoted: bool) -> None:
    """Walk on from unnamed tensors until they explain that many bytes. `known` has ids of older buffers."""
    searches = [gc_queries.young_instances]
    if has_promoted:  # Only then can new tensors be among the old objects, which are slow to search.
        searches.append(gc_queries.instances)
    for search in searches:
        before = set(walk.extents)
        walk.add_all(search(_tensor_classes()))
        walk.drain()
        found = (node for node in walk.extents.keys() - before if id(walk.objects[node]) not in known)
        unexplained -= sum(walk.extents[node].nbytes for node in found)
        if unexplained < thresholds.WORTH_A_HEAP_SEARCH:
            return
