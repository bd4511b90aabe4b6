"""Brings the history up to date after a cell, by walking only the names that the cell touched."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections import Counter
from typing import Any

from nbmem.adapters import models, scan
from nbmem.adapters.scope import Scope
from nbmem.heap import inert
from nbmem.heap.walk import Walk, reach
from nbmem.history import Departure, History, Usage, Value
from nbmem.meters import cuda, host, malloc
from nbmem.tracking.mentions import Mentions
from nbmem.wording import MIB

_BUDGET = 40_000  # references for each walk; BERT-base with Adam takes about half
_BUDGET_PER_SECOND = 4_000  # more after a long cell, about 2% of its time
_WORTH_A_CENSUS = 4 * MIB
_JOINING = frozenset({"cat", "concat", "concatenate", "vstack", "hstack", "append"})
_NO_BUFFERS = (int, float, str, bytes, bool, types.NoneType, types.ModuleType, types.BuiltinFunctionType)


def _memory_in_use() -> int:
    return (malloc.in_use() or host.resident()) + sum(each.allocated for each in cuda.counters().values())


class Diary:
    def __init__(self, history: History) -> None:
        self.history = history
        self._identities: dict[str, int] = {}
        self._unfinished: dict[str, int | None] = {}  # names too large to walk, and since which cell
        self._in_use = _memory_in_use()

    def update(
        self, scope: Scope, mentions: Mentions, cell: int | None, seconds: float = 0
    ) -> Counter[tuple[str, str]]:
        """Date new buffers to `cell`. Returns the bytes of those by (name, device)."""
        namespace, history = scope.namespace, self.history
        before, self._identities = self._identities, {name: id(namespace.get(name)) for name in scope.names()}
        changed = {name for name, identity in self._identities.items() if before.get(name) != identity}
        gone = (history.names.keys() - self._identities.keys()) | (history.names.keys() & changed)
        touched = [
            name
            for name in (*changed, *mentions.first_write, *mentions.first_read)
            if name in self._identities
        ]
        results = [entry.slot.read() for entry in scope.last_outcome()]
        in_use, self._in_use = self._in_use, _memory_in_use()
        growth = self._in_use - in_use
        if (
            not gone
            and growth < _WORTH_A_CENSUS
            and all(inert.is_exactly(obj, _NO_BUFFERS) for obj in (*map(namespace.get, touched), *results))
        ):
            return Counter()

        with scan.holding_still():
            budget = _BUDGET + _BUDGET_PER_SECOND * seconds
            walk = scope.new_walk(budget)
            used = self._walk_used(walk, namespace, mentions)
            nodes = {
                name: walk.add(namespace.get(name))
                for name in dict.fromkeys([*sorted(used), *touched, *mentions.first_write])
                if name in self._identities
            }
            for result in results:
                walk.add(result)
            walk.drain()
            reached = {
                name: reach([node], walk.kids) & walk.extents.keys()
                for name, node in nodes.items()
                if node is not None
            }
            self._forget_replaced_arrays(walk, mentions, cell)
            new = self._date(walk, reached, cell)
            old = {
                name: usage.value for name, usage in history.names.items() if name in gone or name in nodes
            }
            self._record(walk, namespace, reached, mentions, used, cell)
            self._record_departures(old, namespace, reached, mentions, used, cell)
            gains = _gains(walk, reached, new, changed)
            self._forget_lost_arrays(scope, walk, old)
            if (
                growth - sum(walk.extents[node].nbytes for node in new) >= _WORTH_A_CENSUS
                and walk.budget >= 0
            ):
                walk.budget = budget
                scan.add_strays(walk)
                self._date(walk, {}, cell, only_watchable=True)
        return gains

    def _walk_used(self, walk: Walk, namespace: dict[str, Any], mentions: Mentions) -> set[str]:
        """The names that the cell read, and those that the notebook's functions behind them read."""
        used: set[str] = set()
        waiting = set(mentions.first_read)
        while waiting := (waiting & self._identities.keys()) - used:
            used |= waiting
            first = len(walk.objects)
            for name in sorted(waiting):
                walk.add(namespace.get(name))
            walk.drain()
            for obj in walk.objects[first:]:
                if type(obj) is types.FunctionType and obj.__globals__ is namespace:
                    code = inert.code_names(obj.__code__)
                    waiting |= code.read
                    mentions.words |= code.words
                    mentions.first_write.update(
                        (name, 10**9) for name in code.written - mentions.first_write.keys()
                    )
        return used

    def _date(
        self, walk: Walk, reached: dict[str, set[int]], cell: int | None, only_watchable: bool = False
    ) -> set[int]:
        """Stamp what the walk found, and return the nodes that are new."""
        births, new = self.history.births, set()
        # What an earlier walk had no time for may be older than this cell.
        since = {
            node: self._unfinished[name]
            for name in reached.keys() & self._unfinished.keys()
            for node in reached[name]
        }
        for node, extent in walk.extents.items():
            known = births.stamps.get(id(walk.objects[node]))
            if extent.watchable or not only_watchable:
                births.stamp(
                    walk.objects[node],
                    extent.address,
                    extent.nbytes,
                    extent.watchable,
                    (since.get(node, cell), cell),
                )
                if births.stamps.get(id(walk.objects[node])) is not known:
                    new.add(node)
        for name in reached:
            if walk.budget < 0:
                self._unfinished.setdefault(name, cell)
            else:
                self._unfinished.pop(name, None)
        return new

    def _forget_replaced_arrays(self, walk: Walk, mentions: Mentions, cell: int | None) -> None:
        """After `del a; b = np.ones(n)`, the new array can have the id and the address of the old one."""
        names = self.history.names
        dropped = [name for name in names if mentions.is_fresh(name)]
        suspects = {key for name in dropped for key in names[name].value.unwatched}
        vouched = {
            key
            for name, usage in names.items()
            if suspects and name not in dropped
            for key in usage.value.unwatched
        }
        births = self.history.births
        found = (suspects - vouched) & walk.index.keys() & births.stamps.keys()
        births.forget_unwatched(key for key in found if births.stamps[key].birth.last != cell)

    def _forget_lost_arrays(self, scope: Scope, walk: Walk, old: dict[str, Value]) -> None:
        """Nothing reports an array's death, so look for those that have left their names."""
        lost = {key for value in old.values() for key in value.unwatched if key not in walk.index}
        if lost:
            search = scope.new_walk(_BUDGET)
            for entry in scope.entries():
                search.add(entry.slot.read())
            search.drain()
            self.history.births.forget_unwatched(lost - search.index.keys())

    def _record(
        self,
        walk: Walk,
        namespace: dict[str, Any],
        reached: dict[str, set[int]],
        mentions: Mentions,
        used: set[str],
        cell: int | None,
    ) -> None:
        history = self.history
        for name in history.names.keys() - reached.keys():
            if self._identities.get(name) != history.names[name].value.identity:
                del history.names[name]
        for name, nodes in reached.items():
            value, usage = self._value(walk, namespace.get(name), nodes), history.names.get(name)
            is_same = usage is not None and _is_still(usage.value, namespace.get(name))
            if usage is None or mentions.is_fresh(name) or not (is_same or name in used):
                usage = history.names[name] = Usage(
                    value, history.tick, history.tick, cell, [cell] if value.nbytes and cell else []
                )
            elif value.nbytes > usage.value.nbytes and value.serials - usage.value.serials and cell:
                usage.grew_in = [*(each for each in usage.grew_in[-50:] if each != cell), cell]
                usage.joins += not is_same and not _JOINING.isdisjoint(mentions.words)
                usage.uses_since_growth = 0
            elif value.serials != usage.value.serials and walk.budget >= 0:
                usage.grew_in = []  # it drops things too, so it has a bound
            elif usage.used != history.tick:
                usage.uses_since_growth += 1
            if not is_same:
                usage.bound = history.tick
            usage.value, usage.used, usage.used_in = value, history.tick, cell
            usage.loaded_from |= name in used and "load_state_dict" in mentions.words

    def _value(self, walk: Walk, obj: object, nodes: set[int]) -> Value:
        watch = None
        if walk.index.get(id(obj)) not in walk.readers:  # weak references break `swap_tensors` and `resize`
            with contextlib.suppress(TypeError):
                watch = weakref.ref(obj, _ignore)
        stamps = {
            id(walk.objects[node]): self.history.births.stamps[id(walk.objects[node])] for node in nodes
        }
        return Value(
            identity=id(obj),
            type_name=inert.type_name(obj),
            watch=watch,
            serials=frozenset(stamp.birth.serial for stamp in stamps.values()),
            nbytes=sum(stamp.nbytes for stamp in stamps.values()),
            unwatched=frozenset(key for key, stamp in stamps.items() if stamp.watch is None),
            role="model" if models.is_module(obj) else "optimizer" if models.is_optimizer(obj) else "",
        )

    def _record_departures(
        self,
        old: dict[str, Value],
        namespace: dict[str, Any],
        reached: dict[str, set[int]],
        mentions: Mentions,
        used: set[str],
        cell: int | None,
    ) -> None:
        history = self.history
        for name, value in old.items():
            if not value.serials or (name in namespace and _is_still(value, namespace[name])):
                continue
            is_deleted = namespace.get(name) is None
            moment = mentions.deleted.get(name, mentions.first_write.get(name, -1)) if is_deleted else -1
            heirs = {other for other in used if mentions.last_read.get(other, 0) > moment}
            for other in reached.keys() & history.names.keys():
                shared = value.serials & history.names[other].value.serials
                if shared and (other not in old or not shared <= old[other].serials):
                    heirs.add(other)
            history.departures.append(
                Departure(name, value, is_deleted, cell, history.tick, frozenset(heirs))
            )


_ignore = id  # a callback makes the weak reference nbmem's own, and not one that is shared with the user


def _is_still(value: Value, obj: object) -> bool:
    return value.identity == id(obj) and (value.watch is None or value.watch() is obj)


def _gains(
    walk: Walk, reached: dict[str, set[int]], new: set[int], changed: set[str]
) -> Counter[tuple[str, str]]:
    """Each new buffer goes to one name, the one that reaches the fewest: a model, and not its optimizer."""
    gains: Counter[tuple[str, str]] = Counter()
    left = set(new)
    for name in sorted(reached, key=lambda name: (len(reached[name]), name not in changed, name)):
        for node in reached[name] & left:
            gains[name, walk.extents[node].device] += walk.extents[node].nbytes
        left -= reached[name]
    return gains
