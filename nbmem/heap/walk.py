"""The forward walk: from roots to everything that they hold, stopping at modules and library classes."""

from __future__ import annotations

import ast
import operator
import sys
import time
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from gc import get_referents
from itertools import chain, compress, repeat
from typing import Any

from nbmem.heap import inert, patience
from nbmem.heap.owners import Owner
from nbmem.heap.slots import Slot
from nbmem.heap.terms import Crowd, CrowdReader, Extent, Reader, Root, Unwalked

_LEAF, _PLAIN, _CONTAINER, _CLASS = Reader(), Reader(), Reader(), Reader()
_CONTAINER_TYPES = frozenset(map(id, (list, tuple, dict, set, frozenset, deque, OrderedDict)))
_CHUNK = 1024
_LONG = 128
_HUGE = 20_000
_MOST_STRETCHES, _SAMPLE = 128, 32
_MOST_ITEMS = 512 * _CHUNK
_DEEPEST_BARREN = 6
_LEAST_PER_ITEM = 3  # references; items that wait to be walked take memory too
_C_SPEEDUP = 8  # how much cheaper a reference is when plain data is skipped in bulk


class Walk(Unwalked):
    """A growing graph. Nodes are numbered in the order found, and `objects` holds each exactly once."""

    def __init__(
        self,
        reader_for: Callable[[type], Reader | None],
        boundaries: set[int],
        user_modules: Collection[str],
        budget: float,
        after_drain: Callable[[Walk, int], None],
    ) -> None:
        self.objects: list[Any] = []
        self.index: dict[int, int] = {}
        self.kids: list[list[int]] = []
        self.readers: dict[int, Reader] = {}
        self.extents: dict[int, Extent] = {}
        self.roots: list[Root] = []
        self.hidden_edges: set[tuple[int, int]] = set()  # those that the collector cannot see
        self.boundaries = boundaries
        self.user_modules = user_modules
        self.budget = budget  # how many more references may be looked at
        self.tolls = 0, 0  # charged on top for each node, and for each that has a reader
        self.ignores_empty = False  # every torch module has a dozen empty containers
        self.deadline = float("inf")  # by `time.monotonic`
        self.gather: Callable[[list[Any]], list[Crowd] | None] | None = None
        self.in_crowds: set[int] = set()  # ids
        self.skipped: set[int] = set()  # nodes that the budget did not cover
        # Gets an object and the function that lists its referents, and chooses which to follow.
        self.thin_out: Callable[[Any, Callable[[Any], list[Any]]], list[Any]] | None = None
        self._reader_for = reader_for
        self._after_drain = after_drain  # gets the first new node, and runs even after an interrupt
        self._kinds: dict[int, Reader] = {}  # by id, because hashing a class can run its metaclass's code
        self._edges_in: Counter[int] = Counter()
        self._hidden_in: dict[int, int] = defaultdict(int)

    def add(self, obj: object, always: bool = False) -> int | None:
        """The node of `obj`, or None if it is not worth one. Call `drain` to walk on from it."""
        node = self.index.get(id(obj))
        if node is not None:
            return node
        kind = self._kinds.get(id(type(obj))) or self._classify(type(obj))
        if not always and (kind is _LEAF or id(obj) in self.boundaries):
            return None
        if kind is _CLASS and self.is_library_class(obj) and not always:
            self.boundaries.add(id(obj))
            return None
        node = self.index[id(obj)] = len(self.objects)
        self.objects.append(obj)
        if type(kind) is not Reader:
            self.readers[node] = kind
        return node

    def add_all(self, objects: Iterable[object]) -> None:
        """Add a few more than the budget covers, so that `drain` notes that some were skipped."""
        for obj in objects:
            if len(self.objects) - len(self.kids) > max(0, self.budget) / _LEAST_PER_ITEM + _LONG:
                break
            self.add(obj)

    def add_root(self, owner: Owner, path: str, obj: object, slot: Slot | None = None) -> None:
        node = self.add(obj)
        if node is not None:
            self.roots.append(Root(owner, path, node, slot))
            self._edges_in[node] += 1

    def add_edge(self, parent: int, child: int, hidden: bool = False, counted: bool = True) -> None:
        self.kids[parent].append(child)
        self._edges_in[child] += counted
        if hidden:
            self.hidden_edges.add((parent, child))

    def discount(self, node: int, references: int) -> None:
        """Leave out of the audit some references that nbmem itself causes."""
        self._edges_in[node] += references

    def is_library_class(self, cls: Any) -> bool:
        return inert.class_module(cls) not in self.user_modules and inert.is_importable(cls)

    def drain(self) -> None:
        """Every cell waits for this loop, so it keeps to local variables and few calls."""
        objects, kids, readers, add, first = self.objects, self.kids, self.readers, self.add, len(self.kids)
        kind_of, node_of, boundaries = self._kinds.get, self.index.get, self.boundaries
        ignores_empty = self.ignores_empty
        try:
            while (node := len(kids)) < len(objects):
                if not node % 64:
                    patience.checkpoint()
                    self.budget = self.budget if time.monotonic() < self.deadline else 0
                found: list[int] = []
                referents = self._referents(objects[node])
                for obj in referents or ():  # the common cases of `add` come first
                    if (kid := node_of(key := id(obj))) is None:
                        if key in boundaries or (kind := kind_of(id(type(obj)))) is _LEAF:
                            continue
                        if (ignores_empty and kind is _CONTAINER and not obj) or (kid := add(obj)) is None:
                            continue
                    found.append(kid)
                kids.append(found)
                if referents is None:
                    self.skipped.add(node)  # whole, which leaves the budget for everything else
                elif node in readers:
                    self._read(node, readers[node], objects[node], found)
        finally:
            self._after_drain(self, first)
        self._edges_in.update(chain.from_iterable(kids[first:]))

    def _referents(self, obj: Any) -> list[Any] | None:
        """None if the budget does not cover them."""
        cls, budget = type(obj), self.budget
        referents: list[Any] | None
        if id(obj) in self.boundaries:
            return []
        if budget <= 0:
            return None
        if self.thin_out:
            referents = self.thin_out(obj, get_referents)
        elif cls is list or cls is tuple:
            referents = list(obj) if len(obj) <= _LONG else self._without_bulk(obj)
        elif cls is Crowd:
            return []
        elif id(cls) in _CONTAINER_TYPES and len(obj) > _C_SPEEDUP * budget:
            return None
        elif len(referents := get_referents(obj)) > _LONG:
            referents = self._without_bulk(referents, is_copy=True)
        if referents is None or len(referents) > self.budget:
            return None
        self.budget -= len(referents) + self.tolls[0]
        return referents

    def _read(self, node: int, reader: Reader, obj: Any, kids: list[int]) -> None:
        if extent := reader.extent(obj):
            self.extents[node] = extent
        try:
            edges = reader.hidden_edges(obj)
        except RuntimeError:  # a half-made object; the audit will find whatever it holds pinned
            edges = []
        self.budget -= 4 + len(edges) + self.tolls[1] * reader.effort
        visible = set(kids) if kids else None
        for _, child in edges:
            if (kid := self.add(child)) is not None:
                self._hidden_in[kid] += 1
                if visible and kid in visible:  # torch shows the collector some edges, some of the time
                    visible.remove(kid)
                else:
                    kids.append(kid)
                    self.hidden_edges.add((node, kid))

    def _classify(self, cls: type) -> Reader:
        if issubclass(cls, type):
            kind = _CLASS
        elif id(cls) in _CONTAINER_TYPES:
            kind = _CONTAINER
        elif cls is Crowd:
            kind = CrowdReader()
        elif issubclass(cls, (types.ModuleType, Unwalked)) or is_parsed_source(cls):
            kind = _LEAF
        else:
            kind = self._reader_for(cls) or (
                _PLAIN if inert.class_flags(cls) & inert.COLLECTED_TYPE else _LEAF
            )
        self._kinds[id(cls)] = kind
        return kind

    def _without_bulk(self, items: Any, is_copy: bool = False) -> list[Any] | None:
        """Skip stretches of plain data, such as a million token lists, and take crowds as one."""
        kept: list[Any] = []
        stride = max(_CHUNK, len(items) // _MOST_STRETCHES)
        for start in range(0, len(items), stride):
            patience.checkpoint()
            # A huge container is judged by samples. What they miss turns up in the census or the audit.
            step = stride // _SAMPLE if len(items) > _HUGE else 1
            if not self._is_barren(items[start : start + stride : step], thinly=step > 1):
                for at in range(start, min(start + stride, len(items)), _CHUNK):
                    chunk = list(items[at : min(at + _CHUNK, start + stride)])
                    if is_copy:
                        items[at : at + len(chunk)] = repeat(None, len(chunk))
                    kept += self._as_crowds(chunk) if len(items) > _CHUNK else chunk
                    if (
                        len(kept) * max(_LEAST_PER_ITEM, 1 + sum(self.tolls)) > self.budget
                        or time.monotonic() > self.deadline
                    ):
                        return None
        return kept

    def _as_crowds(self, chunk: list[Any]) -> list[Any]:
        """The first item stays itself, so that a path has something to show."""
        first = chunk.pop(0)
        crowds = self.gather(chunk) if self.gather and chunk else None
        if not crowds:
            return [first, *chunk]
        for crowd in crowds:
            self.in_crowds.update(map(id, crowd.members))
            crowd.members = []
        self.budget -= len(chunk)
        return [first, *crowds]

    def _is_barren(self, level: Any, thinly: bool) -> bool:
        for _ in range(_DEEPEST_BARREN):
            self.budget -= len(level) / _C_SPEEDUP
            holding = {
                key
                for key, cls in _classes_of(level).items()
                if (self._kinds.get(key) or self._classify(cls)) is not _LEAF
            }
            if not holding:
                return True
            if not holding <= _CONTAINER_TYPES or self.budget <= 0:
                return False
            # Without this, containers that share their children would multiply at each level.
            level = list(dict(zip(map(id, level), level, strict=True)).values())
            containers = compress(level, map(holding.__contains__, map(id, map(type, level))))
            if sum(map(len, containers)) > _MOST_ITEMS:
                return False  # each is long enough to be judged by itself
            level = get_referents(*level)
            level = level[:: 1 + len(level) // (4 * _SAMPLE) | 1] if thinly else level
        return False

    def unexplained(self, nodes: Iterable[int] | None = None) -> dict[int, int]:
        """The audit: how many holders each node has beyond the references that the walk has seen.

        The caller must hold no walked object in a variable of its own.
        """
        objects, probe = self.objects, [object()]
        own = sys.getrefcount(probe[0])
        extra = {}
        patience.checkpoint()
        for node in range(len(objects)) if nodes is None else nodes:
            holders = sys.getrefcount(objects[node]) - own
            if node in self.readers:
                holders += self.readers[node].native_holders(objects[node], self._hidden_in.get(node, 0))
            if holders > self._edges_in[node]:
                extra[node] = holders - self._edges_in[node]
        return extra


def is_parsed_source(cls: type) -> bool:
    """Each traceback that IPython prints leads to the parse trees of whole files, often 40,000 objects."""
    return issubclass(cls, (ast.AST, inert.loaded("executing", "Source") or ()))


def _classes_of(objects: list[Any]) -> dict[int, type]:
    """By id. A set would be quicker, but hashing a class with a metaclass can run the user's code."""
    classes = list(map(type, objects))
    if classes and all(map(operator.is_, classes, repeat(classes[0]))):
        return {id(classes[0]): classes[0]}
    return dict(zip(map(id, classes), classes, strict=True))


def reach(starts: Iterable[int], edges: list[list[int]], avoid: Collection[int] = ()) -> set[int]:
    """The nodes that `edges` lead to from `starts`, never entering `avoid`."""
    found = {node for node in starts if node not in avoid}
    waiting = list(found)
    while waiting:
        for node in edges[waiting.pop()]:
            if node not in found and node not in avoid:
                found.add(node)
                waiting.append(node)
    return found


def invert(kids: list[list[int]]) -> list[list[int]]:
    parents: list[list[int]] = [[] for _ in kids]
    for node, children in enumerate(kids):
        for child in children:
            parents[child].append(node)
    return parents
