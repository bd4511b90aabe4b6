"""Brings the history up to date after a cell, and dates the buffers that the cell made."""

from __future__ import annotations

import functools
import operator
import types
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from nbmem import lazy
from nbmem.adapters.scope import Scope
from nbmem.heap import inert
from nbmem.history import History, Value
from nbmem.meters import cuda, host, malloc
from nbmem.tracking.bindings import Bindings
from nbmem.tracking.holdings import Holdings
from nbmem.tracking.mentions import Mentions
from nbmem.tracking.surplus import SurplusMeter
from nbmem.wording import KIB, MIB

if TYPE_CHECKING:
    from nbmem.adapters import scan
    from nbmem.heap.walk import Walk
    from nbmem.tracking import touched as short_walk
    from nbmem.tracking import usage
    from nbmem.tracking.touched import Touched
else:
    short_walk, usage = lazy.Module("nbmem.tracking.touched"), lazy.Module("nbmem.tracking.usage")
    scan = lazy.Module("nbmem.adapters.scan")

_BUDGET = 30_000  # references for each walk
_BUDGET_PER_SECOND = 4_000  # more after a long cell, about 2% of its time
_WORTH_A_CENSUS = 4 * MIB
_NOISE = 128 * KIB
_MANY_BUFFERS = 150
_NO_BUFFERS = (*inert.ATOMS, types.ModuleType, types.BuiltinFunctionType)


def _memory_in_use() -> int:
    return (malloc.in_use() or host.resident()) + sum(each.allocated for each in cuda.counters().values())


class Diary:
    def __init__(self, history: History) -> None:
        self.history = history
        self.holdings = Holdings(history.births)
        self._surplus = SurplusMeter(0)
        self._bindings = Bindings()
        self._large: dict[
            str, inert.CodeNames
        ] = {}  # names that are slow to walk, and what their code mentions
        self._stamped = 0  # bytes in known buffers, after the last walk
        self._unfinished: dict[str, int | None] = {}  # names too large to walk, and since which cell
        self._in_use = _memory_in_use()

    def update(
        self, scope: Scope, mentions: Mentions, cell: int | None, seconds: float = 0
    ) -> Counter[tuple[str, str]]:
        """Returns the bytes of the new buffers, by (name, device)."""
        namespace, known = scope.namespace, self.history.names.keys()
        self.history.imported = (self.history.imported - mentions.first_write.keys()) | mentions.imported
        changed = self._bindings.update(scope, mentions.first_write)
        names = self._bindings.ids.keys()
        gone = (known - names) | (known & changed)
        mentioned = names & {*changed, *mentions.first_write, *mentions.first_read}
        mentioned = {name for name in mentioned if not scope.is_ipythons(name)}
        values = [*map(namespace.get, mentioned), *(entry.slot.read() for entry in scope.last_outcome())]
        if (
            not gone
            and not (mentions.words or mentions.imported)
            and all(inert.is_exactly(each, inert.ATOMS) for each in values)
        ):
            return Counter()  # it cannot even have called a library
        in_use, self._in_use = self._in_use, _memory_in_use()
        growth = self._in_use - in_use
        if not gone and growth < _WORTH_A_CENSUS and all(inert.is_exactly(v, _NO_BUFFERS) for v in values):
            return Counter()

        has_lost_a_model = any(name in self._large or self.history.names[name].value.role for name in gone)
        large = {} if has_lost_a_model else {name: self._large[name] for name in self._large.keys() - changed}
        with scan.holding_still():
            budget = _BUDGET + _BUDGET_PER_SECOND * seconds
            touched = short_walk.Touched(
                scope, names, mentions, changed, budget, large, functools.partial(self._are_unchanged, growth)
            )
            self._forget_replaced_arrays(touched, cell)
            new = self._date_touched(touched, cell)
            old = usage.record(self.history, touched, gone, cell)
            self._forget_lost_arrays(scope, touched.walk, old.values())
            self.holdings.update(touched, gone)
            self._note_large(touched, gone)
            unexplained = growth - sum(touched.walk.extents[node].nbytes for node in new)
            if unexplained >= _WORTH_A_CENSUS and not self._unfinished:
                self._date_strays(touched.walk, budget, cell)
            self._stamped = self._stamped_bytes()
            return touched.gains(new)

    def _stamped_bytes(self) -> int:
        return sum(map(operator.itemgetter(1), list(self.history.births.stamps.values())))

    def _are_unchanged(self, growth: int, walk: Walk, names: set[str]) -> bool:
        """Whether these have lost no buffer, and `walk` has found all the new memory without them."""
        stamps = self.history.births.stamps
        found = sum(
            extent.nbytes for node, extent in walk.extents.items() if id(walk.objects[node]) not in stamps
        )
        if growth + self._stamped - self._stamped_bytes() - found >= _NOISE:
            return False
        return all(map(self.holdings.has_all_it_had, names))

    def _note_large(self, touched: Touched, gone: set[str]) -> None:
        for name in {*gone, *touched.extents_of}:
            self._large.pop(name, None)
        for name, nodes in touched.extents_of.items():
            is_large = name in touched.unfinished or len(nodes) >= _MANY_BUFFERS
            if is_large and not self.history.names[name].value.unwatched:  # an array's death goes unseen
                self._large[name] = touched.called

    def note_surplus(self, cell: int | None) -> None:
        if surplus := self._surplus.after_cell(cell, self.holdings.in_ram):
            self.history.surpluses.append(surplus)

    def _date_touched(self, touched: Touched, cell: int | None) -> set[int]:
        """Stamp what the walk found, and return the nodes that are new."""
        births, walk, new = self.history.births, touched.walk, set()
        # What an earlier walk had no time for may be older than this cell.
        resumed = touched.extents_of.keys() & self._unfinished.keys()
        since = {node: self._unfinished[name] for name in resumed for node in touched.extents_of[name]}
        for node, extent in walk.extents.items():
            known = births.stamps.get(id(walk.objects[node]))
            span = since.get(node, cell), cell
            birth = births.stamp(walk.objects[node], extent.address, extent.nbytes, extent.watchable, span)
            if known is None or birth is not known.birth:
                new.add(node)
        still = (self._unfinished.keys() - resumed) & self._bindings.ids.keys() | touched.unfinished
        self._unfinished = {name: self._unfinished.get(name, cell) for name in still}
        return new

    def _date_strays(self, walk: Walk, budget: float, cell: int | None) -> None:
        """Memory grew and no name explains it, so a library or a cycle may have new tensors."""
        walk.budget = budget
        scan.add_strays(walk)
        for node, extent in walk.extents.items():
            if extent.watchable:
                self.history.births.stamp(
                    walk.objects[node], extent.address, extent.nbytes, True, (cell, cell)
                )

    def _forget_replaced_arrays(self, touched: Touched, cell: int | None) -> None:
        """After `del a; b = np.ones(n)`, the new array can have the id and the address of the old one."""
        names, births = self.history.names, self.history.births
        dropped = set(filter(touched.mentions.is_fresh, names))
        suspects = {
            key for name in dropped for key in names[name].value.unwatched
        } & touched.walk.index.keys()
        if suspects:
            suspects.difference_update(*(names[name].value.unwatched for name in names.keys() - dropped))
            stamped = suspects & births.stamps.keys()
            births.forget_unwatched(key for key in stamped if births.stamps[key].birth.last != cell)

    def _forget_lost_arrays(self, scope: Scope, walk: Walk, old: Iterable[Value]) -> None:
        """Nothing reports an array's death, so look for those that have left their names."""
        lost = {key for value in old for key in value.unwatched if key not in walk.index}
        if lost:
            search = scope.new_walk(_BUDGET)
            for entry in scope.entries():
                search.add(entry.slot.read())
            search.drain()
            self.history.births.forget_unwatched(lost - search.index.keys())
