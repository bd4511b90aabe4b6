"""The forward walk: from roots to everything that they hold, stopping at modules and library classes."""

from __future__ import annotations

import math
import operator
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from gc import get_referents
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

from nbmem.heap import Allocation, Batch, Extent, Owner, Reader, Root, Unwalked, checkpoint, safe_access
from nbmem.heap.safe_access import LARGE_TEXT, TEXT_IDS, has_large_text
from nbmem.heap.slots import Slot

# These bare readers only mark a sort of class. Unlike those of libraries, they never go into `Walk.readers`.
IGNORED = Reader()  # Instances of these classes are not worth a node.
LEAF = Reader()  # These hold no object, but get a node unless they are in a long container.
COMPOSITE = Reader()  # These have a great many small parts, which are batched.
PLAIN, CONTAINER, _CLASS = Reader(), Reader(), Reader()
CONTAINER_TYPES = frozenset(map(id, (list, tuple, dict, set, frozenset, deque, OrderedDict)))

_LONG = 128  # A longer container is checked for plain data, such as numbers and text, before it is walked.
CHUNK = 1024  # It is checked, and batched, this many items at a time.
_HUGE = 20_000  # A longer container is only checked by samples.
_MOST_SAMPLED_RANGES, _SAMPLE = 128, 32
MOST_ITEMS = 512 * CHUNK
_DEEPEST_PLAIN_DATA = 6
_LEAST_ITEM_COST = 3  # Items that wait to be walked take memory too, so each counts as this many references.
C_SPEEDUP = 8  # how much cheaper a reference is when plain data is skipped in bulk


class Waiting(NamedTuple):
    """Objects that `parent` holds, and that have been set aside for a batch."""

    parent: int
    objects: list[Any]
    places: range | None = None  # where they are, if they are the items of a container


@dataclass(frozen=True)
class Policy:
    """How a walk treats what it meets. `Scope.policy` makes the usual one."""

    reader_for: Callable[[type], Reader | None]
    boundaries: Collection[int]  # the ids of objects that it does not enter
    user_modules: Collection[str] = ()  # It enters their classes, but not those of libraries.
    after_walk: Sequence[Callable[[Walk, int], None]] = ()  # see `Library.after_walk`
    add_batch: Callable[[Walk, Waiting], None] | None = None  # see `batches`; without it there are none
    batches_items: bool = False  # those of long containers
    batches_graphs: bool = False
    most_graph_nodes: float = math.inf  # Once it has numbered this many, it batches the rest of each graph.
    is_opaque: Callable[[type], bool] = lambda cls: False  # These are never batched...
    singled_out: Collection[int] = ()  # ...and nor are the objects with these ids.
    subject: int | None = None  # the id of an object whose whole path is wanted
    samples_instances: bool = False  # whether a huge container of simple instances counts as plain data
    known: Mapping[int, Sequence[Allocation]] = field(default_factory=dict)  # by the id of what holds them
    ignores_empty: bool = False  # whether it skips empty containers, of which each torch module has a dozen
    node_cost: int = 0  # what each node takes from the budget, on top of its references
    reader_cost: int = 0  # the same for a node with a reader, multiplied by `Reader.effort`


class _OwnReader(Reader):
    def native_holders(self, obj: Allocation | Batch, hidden_edges_in: int) -> int:
        return -sys.maxsize  # Only nbmem refers to it.

    def extent(self, obj: Allocation | Batch) -> Extent | None:
        return obj.extent if type(obj) is Allocation else None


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
        self.skipped: set[int] = set()  # nodes that the budget did not cover
        self.unreadable: set[int] = set()  # nodes whose reader failed, and which then count as opaque

        self.waiting: deque[Waiting] = deque()
        self.batches: dict[int, Batch] = {}  # by node
        # Whatever holds a batched autograd node is taken to hold its whole batch.
        self.batch_of: dict[Any, int] = {}
        # These are only ids, since a further reference would make `sampling` take the objects to be shared.
        self.plain_members: set[int] = set()
        self.sizes_of_parts: dict[int, float] = {}  # the Python objects in each `COMPOSITE` node
        self.batch_kinds: dict[int, Reader] = {}  # by the id of a class
        self.unbatchable = (
            {*self.boundaries, *policy.singled_out, *policy.known} if policy.add_batch else set()
        )

        self._graph_nodes = 0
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
        if reader.is_graph and reader.can_batch and obj in self.batch_of:
            return self.batch_of[obj]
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

    def add_kids(self, parent: int, objects: list[Any]) -> None:
        """For objects that were set aside, and are not batched after all."""
        if len(objects) * _LEAST_ITEM_COST > max(0, self.budget):
            self.skipped.add(parent)
            return
        self.budget -= len(objects)
        for kid in map(self.add, objects):
            if kid is not None:
                self.add_edge(parent, kid, hidden=parent in self.readers)
                self._hidden_in[kid] += parent in self.readers

    def add_finished(self, parents: Iterable[int], obj: Allocation | Batch) -> int:
        """A node that is not walked. Call it when the walk is drained."""
        node = self.add(obj)
        assert node is not None
        if node == len(self.kids):
            self.kids.append([])
        for parent in parents:
            self.kids[parent].append(node)
        return node

    def add_allocation(self, parents: Iterable[int], allocation: Allocation) -> None:
        self.extents[self.add_finished(parents, allocation)] = allocation.extent

    def count_references(self, node: int, references: int) -> None:
        """For the audit: a batch's members have this many."""
        self._edges_in[node] += references
        self._hidden_in[node] += references

    def kind_of(self, cls: type) -> Reader:
        return self._by_class.get(id(cls)) or self._classify(cls)

    def reader_of(self, cls: type) -> Reader | None:
        """The reader that a library has for this class."""
        reader = self.kind_of(cls)
        return None if type(reader) in (Reader, _TextReader) else reader

    def discount(self, node: int, references: int) -> None:
        """Leave out of the audit some references that nbmem itself causes."""
        self._edges_in[node] += references

    def is_library_class(self, cls: Any) -> bool:
        is_users = safe_access.class_module(cls) in self.policy.user_modules
        return not is_users and safe_access.is_importable(cls)

    def drain(self, follow: Callable[[Any], list[Any] | None] | None = None, finish: bool = True) -> None:
        """Walk on from all that has been added. Unless it is to `finish`, what is set aside keeps waiting.

        `follow` chooses an object's children in place of the garbage collector, or skips it with None.
        """
        first = len(self.kids)
        try:
            self._number(follow)
            while finish and self.waiting and self.policy.add_batch:
                self.policy.add_batch(self, self.waiting.popleft())
                self._number(follow)
        finally:
            for repair in self.policy.after_walk:
                repair(self, first)

    def number_what_waits(self) -> None:
        """Give a node to every object that has been set aside, and to all below it but autograd graphs."""
        graphs = []
        while self.waiting:
            if (each := self.waiting.popleft()).parent in self.readers and self.readers[each.parent].is_graph:
                graphs.append(each)
            else:
                self.add_kids(each.parent, each.objects)
                self.drain(finish=False)
        self.waiting += graphs

    def _number(self, follow: Callable[[Any], list[Any] | None] | None) -> None:
        """Every cell waits for this loop, so it makes few calls."""
        objects, kids, readers, add, first = self.objects, self.kids, self.readers, self.add, len(self.kids)
        reader_of, node_of, boundaries = self._by_class.get, self.index.get, self.boundaries
        ignores_empty, known = self.policy.ignores_empty, self.policy.known
        while (node := len(kids)) < len(objects):
            if not node % 64:
                checkpoint()
            found: list[int] = []
            referents = self._referents(objects[node], follow)
            for obj in referents or ():  # The common cases of `add` are inlined for speed.
                if (kid := node_of(key := id(obj))) is None:
                    if key in boundaries or (reader := reader_of(id(type(obj)))) is IGNORED:
                        continue
                    if reader is _STR and len(obj) < LARGE_TEXT:
                        continue
                    if (ignores_empty and reader is CONTAINER and not obj) or (kid := add(obj)) is None:
                        continue
                found.append(kid)
            kids.append(found)
            if referents is None:
                self.skipped.add(node)  # Skipping all of it leaves the budget for everything else.
            elif node in readers:
                self._read(node, readers[node], objects[node], found)
            if known and id(objects[node]) in known:
                self._add_allocations(known[id(objects[node])], found)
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
        elif id(cls) in CONTAINER_TYPES and len(obj) > C_SPEEDUP * budget:
            return None
        elif self.policy.add_batch and self._by_class[id(cls)] is COMPOSITE:
            self.waiting.append(Waiting(len(self.kids), get_referents(obj)))
            return []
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
        if reader.is_graph and self.policy.batches_graphs:
            edges = self._set_inputs_aside(node, reader, edges)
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

    def _set_inputs_aside(
        self, node: int, reader: Reader, edges: list[tuple[str, Any]]
    ) -> list[tuple[str, Any]]:
        """Returns the edges to follow now. The nodes that are numbered show the rules the graph's shape."""
        # Each node that cannot be batched ends a batch, and tiny batches take longer than none.
        self._graph_nodes += 1 if reader.can_batch else -_LONG
        most = _LONG if self._graph_nodes <= self.policy.most_graph_nodes else 0
        now, later = edges[:most], []
        for edge in edges[most:]:
            kind = self.kind_of(type(edge[1]))
            if kind.is_graph and kind.can_batch and id(edge[1]) not in self.index:
                later.append(edge[1])
            else:
                now.append(edge)
        self.waiting += (Waiting(node, later[at : at + CHUNK]) for at in range(0, len(later), CHUNK))
        return now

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
            reader = CONTAINER
        elif cls is Allocation or cls is Batch:
            reader = _OwnReader()
        elif cls is str or cls is bytes:
            reader = _STR if cls is str else _BYTES
        elif issubclass(cls, (types.ModuleType, Unwalked)):
            reader = IGNORED
        else:
            reader = self.policy.reader_for(cls) or (
                PLAIN if safe_access.class_flags(cls) & safe_access.COLLECTED_TYPE else IGNORED
            )
        self._by_class[id(cls)] = reader
        return reader

    def _condense(self, items: Any, is_copy: bool = False) -> list[Any] | None:
        """Leave out plain data, such as a million token lists, and set most other items aside."""
        kept: list[Any] = []
        stride = max(CHUNK, len(items) // _MOST_SAMPLED_RANGES)
        item_cost = max(_LEAST_ITEM_COST, 1 + self.policy.node_cost + self.policy.reader_cost)
        for start in range(0, len(items), stride):
            checkpoint()
            # Whatever the samples miss is found later, by the search of the heap or by the audit.
            step = stride // _SAMPLE if len(items) > _HUGE else 1
            if not self._is_plain_data(items[start : start + stride : step], sampled=step > 1):
                for at in range(start, min(start + stride, len(items)), CHUNK):
                    chunk = list(items[at : min(at + CHUNK, start + stride)])
                    if is_copy:  # The copy's references would make the items look shared.
                        items[at : at + len(chunk)] = repeat(None, len(chunk))
                    if self.policy.batches_items and len(items) > CHUNK:
                        # The first gets a node, so that a path can show one and the rules can judge it.
                        places = range(at + 1, at + len(chunk))
                        self.waiting.append(Waiting(len(self.kids), chunk[1:], places))
                        self.budget -= len(places) / C_SPEEDUP
                        del chunk[1:]
                    kept += chunk
                    if len(kept) * item_cost > self.budget:
                        return None
        return kept

    def _is_plain_data(self, level: Any, sampled: bool) -> bool:
        leaves, branches = [IGNORED, LEAF, _STR, _BYTES], [CONTAINER]
        if sampled and self.policy.samples_instances:
            leaves, branches = [*leaves, _CLASS], [*branches, PLAIN]
        for _ in range(_DEEPEST_PLAIN_DATA):
            self.budget -= len(level) / C_SPEEDUP
            kinds = {k: self._by_class.get(k) or self._classify(cls) for k, cls in classes_of(level).items()}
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
            if sum(map(len, containers)) > MOST_ITEMS:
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


def classes_of(objects: list[Any]) -> dict[int, type]:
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
