"""The short walk after a cell: from only the names that it touched, and within a budget."""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from nbmem.adapters.scope import Scope
from nbmem.heap import inert
from nbmem.heap.walk import Walk, reach
from nbmem.tracking.mentions import Mentions


class Touched:
    """Live objects, so it must not outlast the call that made it."""

    def __init__(
        self,
        scope: Scope,
        names: Collection[str],
        mentions: Mentions,
        changed: Iterable[str],
        budget: float,
        large: Mapping[str, inert.CodeNames],
        are_unchanged: Callable[[Walk, set[str]], bool],
    ) -> None:
        """The `large` names come with what their functions mention, and are only walked if need be."""
        self.namespace, self.mentions = scope.namespace, mentions
        self.walk = walk = scope.new_walk(budget)
        walk.ignores_empty = True
        self._code: list[inert.CodeNames] = []
        self.used = self._walk_used(names, set(mentions.first_read), large)
        touched = set(filter(names.__contains__, {*self.used, *changed, *mentions.first_write}))
        self.only_used = self.used & large.keys()
        for value in [
            *map(self.namespace.get, sorted(touched - self.only_used)),
            *(e.slot.read() for e in scope.last_outcome()),
        ]:
            walk.add(value)
        walk.drain()
        if self.only_used and not are_unchanged(walk, self.only_used):
            self.used |= self._walk_used(names, self.only_used, {})
            touched, self.only_used = touched | self.used, set()
        nodes = {name: walk.add(self.namespace.get(name)) for name in sorted(touched - self.only_used)}
        walk.drain()
        below = {name: reach([node], walk.kids) for name, node in nodes.items() if node is not None}
        self.extents_of = {name: found & walk.extents.keys() for name, found in below.items()}
        self.unfinished = {name for name, found in below.items() if not found.isdisjoint(walk.skipped)}

    def _walk_used(
        self, names: Collection[str], waiting: set[str], settled: Mapping[str, inert.CodeNames]
    ) -> set[str]:
        """The names that the cell read, and those that the notebook's functions behind them read."""
        walk, used = self.walk, set[str]()
        while waiting := set(filter(names.__contains__, waiting)) - used:
            used |= waiting
            first, behind = len(walk.objects), [settled[name] for name in waiting & settled.keys()]
            for name in sorted(waiting - settled.keys()):
                walk.add(self.namespace.get(name))
            walk.drain()
            for obj in walk.objects[first:]:
                if type(obj) is types.FunctionType and obj.__globals__ is self.namespace:
                    behind.append(inert.code_names(obj.__code__))
            for code in behind:
                waiting |= code.read
                self.mentions.note_function(code.written, code.words)
            self._code += behind
        return used

    @cached_property
    def called(self) -> inert.CodeNames:
        """All that the notebook's functions in this walk mention."""
        return inert.CodeNames(
            *(frozenset[str]().union(*(code[at] for code in self._code)) for at in range(3))
        )

    def gains(self, new: set[int]) -> Counter[tuple[str, str]]:
        """Bytes by (name, device). Of names that share, the one that reaches the least gets them."""
        gains: Counter[tuple[str, str]] = Counter()
        left = set(new)
        for name, nodes in sorted(self.extents_of.items(), key=lambda pair: len(pair[1])):
            for extent in map(self.walk.extents.__getitem__, nodes & left):
                gains[name, extent.device] += extent.nbytes
            left -= nodes
        return gains
