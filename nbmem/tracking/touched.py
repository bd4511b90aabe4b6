"""The short walk after a cell: from only the names that it touched, and within a budget."""

from __future__ import annotations

import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

from nbmem.adapters import models
from nbmem.adapters.scope import Scope
from nbmem.heap import inert
from nbmem.heap.walk import Walk, reach
from nbmem.tracking.mentions import Mentions

TOLLS = 3, 8  # with these, a budget buys about the same time whatever is walked
_CONTAINERS = frozenset(map(id, (list, deque, set, dict, defaultdict, OrderedDict)))
_LONG = 8
_OUTER_NODES = 200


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
        walk.ignores_empty, walk.tolls = True, TOLLS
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
        self._below = below = {
            name: reach([node], walk.kids) for name, node in nodes.items() if node is not None
        }
        self.extents_of = {name: found.intersection(walk.extents) for name, found in below.items()}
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

    def keys_of(self, name: str) -> set[int]:
        """The ids of the objects whose memory the name reaches."""
        return set(map(id, map(self.walk.objects.__getitem__, self.extents_of.get(name, ()))))

    def lengths_in(self, name: str) -> dict[int, int]:
        """By id, for the long containers nearest to the name."""
        nearest = map(self.walk.objects.__getitem__, sorted(self._below[name])[:_OUTER_NODES])
        return {id(obj): len(obj) for obj in nearest if id(type(obj)) in _CONTAINERS and len(obj) >= _LONG}

    def has_model_in(self, name: str) -> bool:
        by_class = {id(type(obj)): obj for obj in map(self.walk.objects.__getitem__, self._below[name])}
        return any(map(models.is_module, by_class.values()))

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
            sizes: dict[str, int] = defaultdict(int)
            for extent in map(self.walk.extents.__getitem__, nodes & left):
                sizes[extent.device] += extent.nbytes
            gains.update({(name, device): nbytes for device, nbytes in sizes.items()})
            left -= nodes
        return gains
