"""Brings the history up to date after a cell, and dates the buffers that the cell made."""

from __future__ import annotations

import functools
import types
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from nbmem import lazy
from nbmem.adapters.scope import Scope
from nbmem.heap import inert
from nbmem.history import History
from nbmem.tracking import strays
from nbmem.tracking.bindings import Bindings
from nbmem.tracking.growth import GrowthMeter
from nbmem.tracking.holdings import Holdings
from nbmem.tracking.mentions import Mentions
from nbmem.tracking.surplus import SurplusMeter
from nbmem.wording import KIB

if TYPE_CHECKING:
    from nbmem.adapters import scan
    from nbmem.heap.walk import Walk
    from nbmem.names import Value
    from nbmem.tracking import touched as short_walk
    from nbmem.tracking import usage
    from nbmem.tracking.touched import Touched
else:
    short_walk, usage = lazy.Module("nbmem.tracking.touched"), lazy.Module("nbmem.tracking.usage")
    scan = lazy.Module("nbmem.adapters.scan")

_BUDGET = 24_000  # references and tolls for each walk: about 15 ms
_BUDGET_PER_SECOND = 20_000  # after a long cell, 2% of its time
_MOST_BUDGET = 1_000_000
_BUDGET_FOR_A_MODEL = 250_000  # once, since explaining `del model` takes knowing all of it
_LEAST_BUDGET = 5_000
_NOISE = 128 * KIB
_MANY_BUFFERS = 150
_NO_BUFFERS = (*inert.ATOMS, types.ModuleType, types.BuiltinFunctionType)


class Diary:
    def __init__(self, history: History, ram_left: Callable[[], int]) -> None:
        self.history, self._ram_left = history, ram_left
        self.holdings = Holdings(history.births)
        self.unweighed: set[str] = set()  # names whose gain in the last walk may be too low or too high
        self._surplus = SurplusMeter(0)
        self._bindings = Bindings()
        self._large: dict[
            str, inert.CodeNames
        ] = {}  # names that are slow to walk, and what their code mentions
        self._tally = strays.Tally.take()
        self._growth = GrowthMeter()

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
        growth = self._growth.since_last(seconds)
        if (
            not gone
            and growth < strays.WORTH_A_CENSUS
            and all(inert.is_exactly(v, _NO_BUFFERS) for v in values)
        ):
            return Counter()

        budget = self._affordable(min(_BUDGET_PER_SECOND * seconds, _MOST_BUDGET))
        with (
            scan.holding_still()
        ):  # the walk is gone before this ends, so the collector never goes through it
            return self._walk(scope, mentions, cell, changed, gone, growth, budget)

    def _affordable(self, budget: float) -> float:
        """A walk that is longer than usual may take a quarter of the RAM that is left."""
        if budget <= _BUDGET:
            return _BUDGET
        return max(_BUDGET, min(budget, self._ram_left() / 4 / scan.BYTES_PER_REFERENCE))

    def _walk(
        self,
        scope: Scope,
        mentions: Mentions,
        cell: int | None,
        changed: set[str],
        gone: set[str],
        growth: int,
        budget: float,
    ) -> Counter[tuple[str, str]]:
        names = self._bindings.ids.keys()
        has_lost_a_model = any(name in self._large or self.history.names[name].value.role for name in gone)
        large = {} if has_lost_a_model else {name: self._large[name] for name in self._large.keys() - changed}
        freed = self.holdings.drop_freed()
        are_unchanged = functools.partial(self._are_unchanged, growth + sum(each.nbytes for each in freed))
        touched = short_walk.Touched(scope, names, mentions, changed, budget, large, are_unchanged)
        if budget < _BUDGET_FOR_A_MODEL and any(map(touched.has_model_in, touched.unfinished & changed)):
            budget = self._affordable(_BUDGET_FOR_A_MODEL)
            touched = short_walk.Touched(scope, names, mentions, changed, budget, large, are_unchanged)
        self._forget_replaced_arrays(touched, cell)
        new = self._date_touched(touched, gone, cell)
        self.holdings.update(touched, gone)
        old = usage.record(self.history, self.holdings, touched, gone, cell)
        if self._forget_lost_arrays(scope, touched.walk, old.values()):
            self.holdings.recount()
        self._note_large(touched, gone)
        unexplained = growth - sum(touched.walk.extents[node].nbytes for node in new)
        storages = sum(touched.walk.extents[node].watchable for node in new)
        storages -= sum(each.watch is not None for each in freed)
        self._date_strays(touched.walk, unexplained, storages, cell)
        return touched.gains(new)

    def _are_unchanged(self, allocated: int, walk: Walk, names: set[str]) -> bool:
        """Whether these have lost no buffer, and `walk` has found all the new memory without them."""
        stamps = self.history.births.stamps
        found = sum(
            extent.nbytes for node, extent in walk.extents.items() if id(walk.objects[node]) not in stamps
        )
        if allocated - found >= _NOISE:
            return False
        return all(map(self.holdings.has_all_it_had, names))

    def _note_large(self, touched: Touched, gone: set[str]) -> None:
        for name in {*gone, *touched.extents_of}:
            self._large.pop(name, None)
        for name, nodes in touched.extents_of.items():
            is_large = name in touched.unfinished or len(nodes) >= _MANY_BUFFERS
            if is_large and not self.history.names[name].value.unwatched:  # an array's death goes unseen
                self._large[name] = touched.called

    def note_surplus(self, cell: int | None, seconds: float = 0) -> None:
        if surplus := self._surplus.after_cell(cell, seconds, self.holdings.in_ram):
            self.history.surpluses.append(surplus)

    def _date_touched(self, touched: Touched, gone: set[str], cell: int | None) -> set[int]:
        """Stamp what the walk found, and return the nodes that are new."""
        births, walk, new = self.history.births, touched.walk, set()
        # What an earlier walk had no time for may be older than this cell.
        unfinished = self.history.unfinished
        inherited = [unfinished[name][0] for name in touched.used & unfinished.keys()]
        oldest = min(inherited, key=lambda first: first or 0, default=cell)
        resumed = touched.extents_of.keys() & unfinished.keys() - (gone - touched.used)
        self.unweighed = resumed | touched.unfinished
        since = {node: unfinished[name][0] for name in resumed for node in touched.extents_of[name]}
        for node, extent in walk.extents.items():
            known = births.stamps.get(id(walk.objects[node]))
            span = since.get(node, cell), cell
            birth = births.stamp(walk.objects[node], extent.address, extent.nbytes, extent.watchable, span)
            if known is None or birth is not known.birth:
                new.add(node)
        spans = {
            name: (unfinished[name][0] if name in resumed else oldest, cell) for name in touched.unfinished
        }
        self.history.unfinished = {
            name: unfinished[name] for name in unfinished.keys() - resumed - gone
        } | spans
        return new

    def _date_strays(self, walk: Walk, unexplained: int, more_storages: int, cell: int | None) -> None:
        """More memory and more tensors than the names explain: a library or a cycle has them."""
        before, self._tally = self._tally, strays.Tally.take()
        if unexplained < strays.WORTH_A_CENSUS or self.history.unfinished:
            return
        if self._tally.tensors - before.tensors <= more_storages:
            return
        walk.budget = max(walk.budget, _BUDGET)
        strays.add_new(
            walk, unexplained, self.history.births.stamps, self._tally.promotions != before.promotions
        )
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

    def _forget_lost_arrays(self, scope: Scope, walk: Walk, old: Iterable[Value]) -> bool:
        """Nothing reports an array's death, so look for those that have left their names."""
        lost = set[int]().union(*(value.unwatched for value in old)).difference(walk.index)
        if lost:
            lost.difference_update(*(each.value.unwatched for each in self.history.names.values()))
        if lost:
            search = scope.new_walk(max(walk.budget, _LEAST_BUDGET))
            search.ignores_empty, search.tolls = walk.ignores_empty, walk.tolls
            for value in scope.values(but=self._large):
                if id(value) not in walk.index:
                    search.add(value)
            search.drain()
            self.history.births.forget_unwatched(lost.difference(search.index))
        return bool(lost)
