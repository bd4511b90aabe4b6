"""The short walk after a cell: from only the names that it touched, and within a budget."""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Iterable

from nbmem.adapters.scope import Scope
from nbmem.heap import inert
from nbmem.heap.walk import reach
from nbmem.tracking.mentions import Mentions


class Touched:
    """Live objects, so it must not outlast the call that made it."""

    def __init__(self, scope: Scope, mentions: Mentions, changed: Iterable[str], budget: float) -> None:
        self.namespace, self.mentions = scope.namespace, mentions
        self.walk = walk = scope.new_walk(budget)
        names = set(scope.names())
        self.used = self._walk_used(names)
        touched = sorted(names & {*self.used, *changed, *mentions.first_write})
        nodes = {name: walk.add(self.namespace.get(name)) for name in touched}
        for entry in scope.last_outcome():
            walk.add(entry.slot.read())
        walk.drain()
        below = {name: reach([node], walk.kids) for name, node in nodes.items() if node is not None}
        self.extents_of = {name: found & walk.extents.keys() for name, found in below.items()}
        self.unfinished = {name for name, found in below.items() if not found.isdisjoint(walk.skipped)}

    def _walk_used(self, names: set[str]) -> set[str]:
        """The names that the cell read, and those that the notebook's functions behind them read."""
        walk, used, waiting = self.walk, set[str](), set(self.mentions.first_read)
        while waiting := (waiting & names) - used:
            used |= waiting
            first = len(walk.objects)
            for name in sorted(waiting):
                walk.add(self.namespace.get(name))
            walk.drain()
            for obj in walk.objects[first:]:
                if type(obj) is types.FunctionType and obj.__globals__ is self.namespace:
                    code = inert.code_names(obj.__code__)
                    waiting |= code.read
                    self.mentions.note_function(code.written, code.words)
        return used

    def gains(self, new: set[int]) -> Counter[tuple[str, str]]:
        """Bytes by (name, device). Of names that share, the one that reaches the least gets them."""
        gains: Counter[tuple[str, str]] = Counter()
        left = set(new)
        for name, nodes in sorted(self.extents_of.items(), key=lambda pair: len(pair[1])):
            for extent in map(self.walk.extents.__getitem__, nodes & left):
                gains[name, extent.device] += extent.nbytes
            left -= nodes
        return gains
