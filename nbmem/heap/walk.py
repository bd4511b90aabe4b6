"""The forward walk: from roots to everything that they hold, stopping at modules and library classes."""

from __future__ import annotations

import math
import operator
import sys
import time
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from gc import get_referents
from itertools import chain, compress, repeat
from typing import Any

from nbmem.heap import Allocation, Extent, Owner, Reader, Root, Unwalked, checkpoint, safe_access
from nbmem.heap.safe_access import ATOM_IDS, LARGE_TEXT, TEXT_IDS, has_large_text
from nbmem.heap.slots import Slot

# These bare readers only mark a sort of class. Unlike those of libraries, they never go into `Walk.readers`.
IGNORED = Reader()  # Instances of these classes are not worth a node.
LEAF = Reader()  # These hold no object, but get a node unless they are in a long container.
_PLAIN, _CONTAINER, _CLASS = Reader(), Reader(), Reader()
CONTAINER_TYPES = frozenset(map(id, (list, tuple, dict, set, frozenset, deque, OrderedDict)))
_NESTING_TYPES = frozenset(map(id, (list, tuple, dict)))  # A batch's items may be nested in these.

_LONG = 128  # A longer container is checked for plain data, such as numbers and text, before it is walked.
_CHUNK = 1024  # It is checked, and batched, this many items at a time.
_HUGE = 20_000  # A longer container is only checked by samples.
_MOST_SAMPLED_RANGES, _SAMPLE = 128, 32
_MOST_ITEMS = 512 * _CHUNK
_DEEPEST_PLAIN_DATA = 6
_DEEPEST_BATCH = 3
_LEAST_ITEM_COST = 3  # Items that wait to be walked take memory too, so each counts as this many references.
_C_SPEEDUP = 8  # how much cheaper a reference is when plain data is skipped in bulk


@dataclass(frozen=True)
class Policy:
    """How a walk treats what it meets. `Scope.policy` makes the usual one."""

    reader_for: Callable[[type], Reader | None]
    boundaries: Collection[int]  # the ids of objects that it does not enter
    user_modules: Collection[str] = ()  # It enters their classes, but not those of libraries.
    after_walk: Sequence[Callable[[Walk, int], None]] = ()  # see `Library.after_walk`
    batches: bool = False  # whether it takes long runs of simple tensors or arrays as one buffer
    samples_instances: bool = False  # whether a huge container of simple instances counts as plain data
    known: Mapping[int, Sequence[Allocation]] = field(default_factory=dict)  # by the id of what holds them
    ignores_empty: bool = False  # whether it skips empty containers, of which each torch module has a dozen
    node_cost: int = 0  # what each node takes from the budget, on top of its references
    reader_cost: int = 0  # the same for a node with a reader, multiplied by `Reader.effort`


class _AllocationReader(Reader):
    def native_holders(self, obj: Allocation, hidden_edges_in: int) -> int:
        return -sys.maxsize  # Only nbmem refers to it.

    def extent(self, obj: Allocation) -> Extent:
        return obj.extent


class _TextReader(Reader):
    def __init__(self, noun: str) -> None:
        self.noun = noun

    def extent(self, obj: str | bytes) -> Extent:
        header = sys.getsizeof(obj[:0]) - 1
        return Extent("cpu", id(obj) + header, sys.getsizeof(obj) - header - 1, own=True)

    def start(self, obj: str | bytes) -> int:
        return self.extent(obj).address


_STR, _BYTES = _TextReader("text"), _TextReader("bytes")


class Walk(Unwalked):
    """A growing graph. Nodes are numbered in the order found, and `objects` holds each exactly once."""

    def __init__(self, policy: Policy, budget: float = math.inf) -> None:
        self.policy = policy
        self.objects: list[Any] = []
        self.index: dict[int, int] = {}
        self.kids: list[list[int]] = []
        self.readers: dict[int, Reader] = {}
        self.extents: dict[int, Extent] = {}
        self.roots: list[Root] = []
        self.hidden_edges: set[tuple[int, int]] = set()  # those that the collector cannot see
        self.boundaries = set(policy.boundaries)
        self.budget = budget  # how many more references may be followed
        self.deadline = math.inf  # by `time.monotonic`
        self.in_batches: set[int] = set()  # the ids of the members of batches
        self.skipped: set[int] = set()  # nodes that the budget did not cover
        self.unreadable: set[int] = set()  # nodes whose reader failed, and which then count as opaque

        self._by_class: dict[int, Reader] = {}  # by id, because hashing a class can run its metaclass's code
        self._edges_in: Counter[int] = Counter()
        self._hidden_in: dict[int, int] = defaultdict(int)

    def add(self, obj: object, always: bool = False) -> int | None:
        """The node of `obj`, or None if it is not worth one. Call `drain` to walk on from it."""
        node = self.index.get(id(obj))
        if node is not None:
            return node
        reader = self._by_class.get(id(type(obj))) or self._classify(type(obj))
        if reader is _STR or reader is _BYTES:
            reader = reader if safe_access.is_large_text(obj) else IGNORED
        if not always and (reader is IGNORED or id(obj) in self.boundaries):
            return None
        if reader is _CLASS and self.is_library_class(obj) and not always:
            self.boundaries.add(id(obj))
            return None
        node = self.index[id(obj)] = len(self.objects)
        self.objects.append(obj)
        if type(reader) is not Reader:
            self.readers[node] = reader
        return node

    def add_all(self, objects: Iterable[object]) -> None:
        """Add a few more than the budget covers, so that `drain` notes that some were skipped."""
        for obj in objects:
            if len(self.objects) - len(self.kids) > max(0, self.budget) / _LEAST_ITEM_COST + _LONG:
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

    def add_allocation(self, parents: Iterable[int], allocation: Allocation) -> None:
        """Call it when the walk is drained."""
        node = self.add(allocation)
        assert node is not None
        if node == len(self.kids):
            self.kids.append([])
        self.extents[node] = allocation.extent
        for parent in parents:
            self.kids[parent].append(node)

    def reader_of(self, cls: type) -> Reader | None:
        """The reader that a library has for this class."""
        reader = self._by_class.get(id(cls)) or self._classify(cls)
        return None if type(reader) in (Reader, _TextReader) else reader

    def discount(self, node: int, references: int) -> None:
        """Leave out of the audit some references that nbmem itself causes."""
        self._edges_in[node] += references

    def is_library_class(self, cls: Any) -> bool:
        is_users = safe_access.class_module(cls) in self.policy.user_modules
        return not is_users and safe_access.is_importable(cls)

    def drain(self, follow: Callable[[Any], list[Any] | None] | None = None) -> None:
        """Walk on from all that has been added. Every cell waits for this loop, so it makes few calls.

        `follow` chooses an object's children in place of the garbage collector, or skips it with None.
        """
        objects, kids, readers, add, first = self.objects, self.kids, self.readers, self.add, len(self.kids)
        reader_of, node_of, boundaries = self._by_class.get, self.index.get, self.boundaries
        ignores_empty, known = self.policy.ignores_empty, self.policy.known
        try:
            while (node := len(kids)) < len(objects):
                if not node % 64:
                    checkpoint()
                    self.budget = self.budget if time.monotonic() < self.deadline else 0
                found: list[int] = []
                referents = self._referents(objects[node], follow)
                for obj in referents or ():  # The common cases of `add` are inlined for speed.
                    if (kid := node_of(key := id(obj))) is None:
                        if key in boundaries or (reader := reader_of(id(type(obj)))) is IGNORED:
                            continue
                        if reader is _STR and len(obj) < LARGE_TEXT:
                            continue
                        if (ignores_empty and reader is _CONTAINER and not obj) or (kid := add(obj)) is None:
                            continue
                    found.append(kid)
                kids.append(found)
                if referents is None:
                    self.skipped.add(node)  # Skipping all of it leaves the budget for everything else.
                elif node in readers:
                    self._read(node, readers[node], objects[node], found)
                if known and id(objects[node]) in known:
                    self._add_allocations(known[id(objects[node])], found)
        finally:
            for repair in self.policy.after_walk:
                repair(self, first)
        self._edges_in.update(chain.from_iterable(kids[first:]))

    def _referents(self, obj: Any, follow: Callable[[Any], list[Any] | None] | None) -> list[Any] | None:
        """The objects that `obj` holds, or None if the budget does not cover them."""
        cls, budget = type(obj), self.budget
        referents: list[Any] | None
        if id(obj) in self.boundaries or cls is Allocation:
            return []
        if budget <= 0:
            return None
        if follow:
            referents = follow(obj)
        elif cls is list or cls is tuple:
            referents = list(obj) if len(obj) <= _LONG else self._condense(obj)
        elif id(cls) in CONTAINER_TYPES and len(obj) > _C_SPEEDUP * budget:
            return None
        elif len(referents := get_referents(obj)) > _LONG:
            referents = self._condense(referents, is_copy=True)
        if referents is None or len(referents) > self.budget:
            return None
        self.budget -= len(referents) + self.policy.node_cost
        return referents

    def _read(self, node: int, reader: Reader, obj: Any, kids: list[int]) -> None:
        if extent := reader.extent(obj):
            self.extents[node] = extent
        try:
            edges = [] if self._has_only_plain_data(reader.items(obj)) else reader.hidden_edges(obj)
        except RuntimeError:  # The object is half made. The audit will report what it holds as unexplained.
            edges = []
        self.budget -= 4 + len(edges) + self.policy.reader_cost * reader.effort
        visible = set(kids) if kids else None
        for _, child in edges:
            if (kid := self.add(child)) is not None:
                self._hidden_in[kid] += 1
                if visible and kid in visible:  # torch sometimes shows an edge to the collector too.
                    visible.remove(kid)
                else:
                    kids.append(kid)
                    self.hidden_edges.add((node, kid))
        if reader.has_allocations:
            self._add_allocations(self._within_budget(node, reader.allocations(obj)), kids)

    def _has_only_plain_data(self, items: Sequence[Any] | None) -> bool:
        """Whether an object array is long and holds only such things as token lists."""
        if items is None or len(items) <= _LONG:
            return False
        step = 1 + len(items) // _HUGE
        return self._is_plain_data(list(items[::step]), sampled=step > 1)

    def _within_budget(self, node: int, allocations: Iterable[Allocation]) -> Iterable[Allocation]:
        """A table can have a great many chunks."""
        try:
            for allocation in allocations:
                self.budget -= 1 + self.policy.reader_cost
                if self.budget < 0:
                    self.skipped.add(node)
                    return
                yield allocation
        except Exception:  # Another version of its library must not cost the user the whole report.
            self.unreadable.add(node)

    def _add_allocations(self, allocations: Iterable[Allocation], kids: list[int]) -> None:
        kids += (kid for kid in dict.fromkeys(map(self.add, allocations)) if kid is not None)

    def _classify(self, cls: type) -> Reader:
        if issubclass(cls, type):
            reader = _CLASS
        elif id(cls) in CONTAINER_TYPES:
            reader = _CONTAINER
        elif cls is Allocation:
            reader = _AllocationReader()
        elif cls is str or cls is bytes:
            reader = _STR if cls is str else _BYTES
        elif issubclass(cls, (types.ModuleType, Unwalked)):
            reader = IGNORED
        else:
            reader = self.policy.reader_for(cls) or (
                _PLAIN if safe_access.class_flags(cls) & safe_access.COLLECTED_TYPE else IGNORED
            )
        self._by_class[id(cls)] = reader
        return reader

    def _condense(self, items: Any, is_copy: bool = False) -> list[Any] | None:
        """Leave out plain data, such as a million token lists, and turn runs of buffers into batches."""
        kept: list[Any] = []
        stride = max(_CHUNK, len(items) // _MOST_SAMPLED_RANGES)
        item_cost = max(_LEAST_ITEM_COST, 1 + self.policy.node_cost + self.policy.reader_cost)
        for start in range(0, len(items), stride):
            checkpoint()
            # Whatever the samples miss is found later, by the search of the heap or by the audit.
            step = stride // _SAMPLE if len(items) > _HUGE else 1
            if not self._is_plain_data(items[start : start + stride : step], sampled=step > 1):
                for at in range(start, min(start + stride, len(items)), _CHUNK):
                    chunk = list(items[at : min(at + _CHUNK, start + stride)])
                    if is_copy:  # The copy's references would make the items look shared.
                        items[at : at + len(chunk)] = repeat(None, len(chunk))
                    kept += self._as_batches(chunk) if len(items) > _CHUNK else chunk
                    if len(kept) * item_cost > self.budget or time.monotonic() > self.deadline:
                        return None
        return kept

    def _as_batches(self, chunk: list[Any]) -> list[Any]:
        """Batch the items if possible. The first stays a node of its own, so that a path can show one."""
        first = chunk.pop(0)
        batches = self._gather(chunk) if self.policy.batches and chunk else None
        if not batches:
            return [first, *chunk]
        for batch in batches:
            self.in_batches.update(map(id, batch.members))
            batch.members = []
        self.budget -= len(chunk)
        return [first, *batches]

    def _gather(self, level: list[Any]) -> list[Allocation] | None:
        """Batches, if the items are simple buffers, or small containers of them, that nothing else holds.

        Checking that with built-in iterators is twenty times quicker than walking them.
        """
        found: dict[int, list[Any]] = defaultdict(list)
        for _ in range(_DEEPEST_BATCH):
            class_ids = list(map(id, map(type, level)))
            batched = [k for k in dict.fromkeys(class_ids) if k not in _NESTING_TYPES and k not in ATOM_IDS]
            for key in batched:
                reader = self._by_class.get(key) or self._classify(type(level[class_ids.index(key)]))
                if not reader.can_batch:
                    return None
            if not TEXT_IDS.isdisjoint(class_ids) and has_large_text(level):
                return None
            is_not_atom = map(operator.not_, map(ATOM_IDS.__contains__, class_ids))
            if _most_holders(compress(level, is_not_atom)) > _UNSHARED:
                return None
            for key in batched:
                found[key] += compress(level, map(key.__eq__, class_ids))
            level = get_referents(*compress(level, map(_NESTING_TYPES.__contains__, class_ids)))
            if not level:
                batches = [self._by_class[key].batch(objects) for key, objects in found.items()]
                return list(filter(None, batches)) if all(batches) else None
        return None

    def _is_plain_data(self, level: Any, sampled: bool) -> bool:
        leaves, branches = [IGNORED, LEAF, _STR, _BYTES], [_CONTAINER]
        if sampled and self.policy.samples_instances:
            leaves, branches = [*leaves, _CLASS], [*branches, _PLAIN]
        for _ in range(_DEEPEST_PLAIN_DATA):
            self.budget -= len(level) / _C_SPEEDUP
            kinds = {k: self._by_class.get(k) or self._classify(cls) for k, cls in _classes_of(level).items()}
            if not TEXT_IDS.isdisjoint(kinds) and has_large_text(level):
                return False
            holding = {key for key, kind in kinds.items() if kind not in leaves}
            if not holding:
                return True
            if any(kinds[key] not in branches for key in holding) or self.budget <= 0:
                return False
            # Without this, containers that share their children would multiply at each level.
            level = list(dict(zip(map(id, level), level, strict=True)).values())
            level = list(compress(level, map(holding.__contains__, map(id, map(type, level)))))
            containers = compress(level, map(CONTAINER_TYPES.__contains__, map(id, map(type, level))))
            if sum(map(len, containers)) > _MOST_ITEMS:
                return False  # These containers are long enough to be checked one by one.
            level = get_referents(*level)
            level = level[:: 1 + len(level) // (4 * _SAMPLE) | 1] if sampled else level
        return False

    def unexplained(self, nodes: Iterable[int] | None = None) -> dict[int, int]:
        """The audit: how many holders each node has beyond the references that the walk has seen.

        The caller must hold no walked object in a variable of its own.
        """
        objects, probe = self.objects, [object()]
        own = sys.getrefcount(probe[0])
        extra = {}
        checkpoint()
        for node in range(len(objects)) if nodes is None else nodes:
            holders = sys.getrefcount(objects[node]) - own
            if node in self.readers:
                holders += self.readers[node].native_holders(objects[node], self._hidden_in.get(node, 0))
            if holders > self._edges_in[node]:
                extra[node] = holders - self._edges_in[node]
        return extra


def _classes_of(objects: list[Any]) -> dict[int, type]:
    """The classes by id. A set would be quicker, but hashing a class can run its metaclass's code."""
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


def _most_holders(objects: Iterable[Any]) -> int:
    return max(map(sys.getrefcount, objects), default=0)


# The count for an item that only its container and one list of nbmem's hold.
_UNSHARED = _most_holders(compress([[object()]][0], [True])) + 1
