"""Many small objects become one node and a count, so that the analysis does not grow with their number.

The walk sets aside the items of a long container, the parts of an object such as a plot's axes, and the far
end of a large autograd graph. When all else has its node, `add_batch` follows what was set aside a whole
level at a time, with built-in iterators. The objects that nothing else holds are the batch's members. Each
other object gets a node as usual, with an edge from the batch, so the audit and buffers' sizes stay exact.
"""

from __future__ import annotations

import operator
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from gc import get_referents
from itertools import chain, compress, filterfalse, repeat
from typing import Any

from nbmem.heap import LARGE_BUFFER, Batch, Reader, checkpoint, safe_access
from nbmem.heap.sampling import size_function
from nbmem.heap.walk import C_SPEEDUP, CHUNK, CONTAINER, IGNORED, MOST_ITEMS, PLAIN, Waiting, Walk

_MOST_GRAPH_NODES = 32 * CHUNK  # The rest of the graph goes into further batches.
_MEMBER_COST = 1 / 3  # in references
_SIZE_SAMPLE = 64
_OWN_REFERENCES = max(map(sys.getrefcount, [object()]))  # from a list, and from `map`
# These mark further sorts of class, beside the walk's own.
_TEXT, _CODE, _UNBATCHABLE = Reader(), Reader(), Reader()
_CODE_TYPES = (types.FunctionType, types.MethodType, types.CellType, types.FrameType)


def add_batch(walk: Walk, waiting: Waiting) -> None:
    """Call it when the walk is drained. What cannot be batched gets ordinary nodes."""
    checkpoint()
    candidate = _Candidate(walk, waiting)
    if candidate.explore():
        candidate.drop_shared()
        if candidate.hides_nothing():
            candidate.attach()
            return
    walk.add_kids(waiting.parent, waiting.objects)


def not_in_batches(walk: Walk, objects: list[Any]) -> list[Any]:
    """Leave out the members of batches.

    A set of a million tensors' ids would be large. So the lists of members are copied for a moment, and an
    object whose reference count rises then is a member.
    """
    if not walk.batches:
        return objects

    def counts() -> bytes:
        return bytes(map(0xFF.__and__, map(sys.getrefcount, objects)))  # The lowest byte shows a change.

    before = counts()
    copies = [each.members.copy() for each in walk.batches.values()]
    after = counts()
    del copies
    found = compress(objects, map(operator.eq, before, after))
    return [each for each in found if id(each) not in walk.plain_members]


def graphs_hide_something(walk: Walk) -> bool:
    """Whether a batched autograd node has hooks, or a holder in Python. Call it when the walk is finished."""
    for batch in walk.batches.values():
        if nodes := batch.graph_nodes:
            in_native = walk.kind_of(type(nodes[0])).native_holders_of_each(nodes)
            holders = map(operator.add, list(map(sys.getrefcount, nodes)), in_native)
            # `Walk.batch_of` is one more holder of nbmem's own.
            if batch.has_hooks or get_referents(*nodes) or max(holders) > _OWN_REFERENCES + 1:
                return True
    return False


class _Part:
    """What becomes one `Batch`."""

    def __init__(self) -> None:
        self.members: dict[Reader, list[Any]] = defaultdict(list)
        self.references: Counter[int] = Counter()  # by the id of what is held
        self.has_code = False
        self.overhead = 0

    def all_members(self) -> Iterator[Any]:
        return chain.from_iterable(self.members.values())


class _Candidate:
    """It has two parts, since detaching the tensors in `values` frees their `graph`."""

    def __init__(self, walk: Walk, waiting: Waiting) -> None:
        self._walk, self._waiting = walk, waiting
        self.values, self.graph = _Part(), _Part()
        self._graph_nodes: list[Any] = []
        self._met: set[int] = set()
        self._others: dict[int, Any] = {}  # what it has met that is no member, by id

    def explore(self) -> bool:
        """Find all that could be a member. Returns False if there can be no batch."""
        walk, starts = self._walk, self._follow(self.values, self._waiting.objects)
        if not starts or not walk.policy.batches_graphs:
            return starts == []
        reader = walk.kind_of(type(starts[0]))
        self._graph_nodes, ends = reader.connected(starts, walk.index, walk.batch_of, _MOST_GRAPH_NODES)
        self.graph.overhead = reader.overhead * len(self._graph_nodes)
        behind_saved = self._follow(self.graph, self._children(self._graph_nodes))
        if behind_saved is None:
            return False
        ends += filterfalse(set(self._graph_nodes).__contains__, behind_saved) if behind_saved else ()
        self.graph.references.update(map(id, ends))
        self._others.update(_by_id(ends))
        return True

    def _follow(self, part: _Part, level: list[Any]) -> list[Any] | None:
        """Returns the graph nodes at which it stopped, or None if there was too much."""
        graph_nodes: list[Any] = []
        while level:
            self._walk.budget -= len(level) / C_SPEEDUP
            groups, level = self._by_kind(level), []
            for kind, objects in groups.items():
                if kind.is_graph:
                    graph_nodes += objects
                    continue
                if kind is _TEXT and max(map(len, objects)) < safe_access.LARGE_TEXT:
                    continue
                members = self._take_new(part, kind, objects)
                if self._walk.budget <= 0 or (kind is CONTAINER and sum(map(len, members)) > MOST_ITEMS):
                    return None
                level += _children_of(kind, members)
        return graph_nodes

    def _by_kind(self, objects: list[Any]) -> dict[Reader, list[Any]]:
        kinds, groups = self._walk.batch_kinds, defaultdict[Any, list[Any]](list)
        in_group = map(groups.__getitem__, map(kinds.get, map(id, map(type, objects))))
        deque(map(list.append, in_group, objects), maxlen=0)
        for obj in groups.pop(None, ()):
            if id(type(obj)) not in kinds:
                kinds[id(type(obj))] = _kind_of(self._walk, type(obj))
            groups[kinds[id(type(obj))]].append(obj)
        groups.pop(IGNORED, None)
        return groups

    def _children(self, objects: list[Any]) -> list[Any]:
        return list(chain.from_iterable(_children_of(*group) for group in self._by_kind(objects).items()))

    def _take_new(self, part: _Part, kind: Reader, objects: list[Any]) -> list[Any]:
        """Count these references. Returns the objects that are met for the first time and can be members."""
        walk, keys = self._walk, list(map(id, objects))
        part.references.update(keys)
        part.has_code |= kind is _CODE
        new = dict(zip(keys, objects, strict=True))
        for key in self._met.intersection(new):
            del new[key]
        self._met.update(new)
        for key in (walk.index.keys() & new.keys()) | walk.unbatchable.intersection(new):
            self._others[key] = new.pop(key)
        members = list(new.values())
        if kind is _UNBATCHABLE or kind is _TEXT or not members:
            members = []
        elif kind is CONTAINER and max(map(len, members)) > CHUNK:
            members = [each for each in members if len(each) <= CHUNK]  # A longer one has batches of its own.
        else:
            # The rules must see each slice in a container, unless the whole is in use anyway.
            is_item = part is self.values and self._waiting.places is not None
            members = kind.batchable(members, walk.index if is_item else None)
        if len(members) < len(new):
            self._others.update((key, new[key]) for key in new.keys() - set(map(id, members)))
        if members:
            part.members[kind] += members
        return members

    def drop_shared(self) -> None:
        """A member with a holder that was not met cannot be one, and neither can all that it leads to."""
        shared, parts = self._with_other_holders(), (self.values, self.graph)
        members = {part: _by_id(part.all_members()) for part in parts if shared}
        while shared:
            level, shared = shared, set()
            for part, by_id in members.items():
                dropped = {key: by_id.pop(key) for key in by_id.keys() & level}
                self._others.update(dropped)
                held = Counter(map(id, self._children(list(dropped.values()))))
                part.references.subtract(held)
                shared.update(held)
        for part, by_id in members.items():
            part.members = self._by_kind(list(by_id.values()))
        self.values.references.subtract(map(id, self._parents_others()))

    def _with_other_holders(self) -> set[int]:
        parts, set_aside = (self.values, self.graph), self._waiting.objects  # That list is a holder too.
        groups = [group for part in parts for group in part.members.items()]
        holders = [
            list(map(operator.add, map(sys.getrefcount, objects), kind.native_holders_of_each(objects)))
            for kind, objects in groups
        ]
        # Usually none has. Then their holders add up to the references that were met, less those to others.
        to_others = sum(part.references[key] for part in parts for key in self._others)
        met = sum(part.references.total() for part in parts) - to_others
        met += sum(map(self._met.__contains__, map(id, set_aside))) - len(self._parents_others())
        if sum(map(sum, holders)) == met + _OWN_REFERENCES * sum(map(len, holders)):
            return set()
        seen = self.values.references.copy()
        seen.update(chain(self.graph.references.elements(), map(id, set_aside)))
        keys = [id(obj) for _, objects in groups for obj in objects]
        unseen = map(operator.sub, chain.from_iterable(holders), map(seen.__getitem__, keys))
        return set(compress(keys, map(operator.gt, unseen, repeat(_OWN_REFERENCES))))

    def _parents_others(self) -> list[Any]:
        """What was set aside and is no member. It gets its edge from the parent after all."""
        objects = self._waiting.objects
        found = compress(objects, map(self._others.__contains__, map(id, objects))) if self._others else ()
        return [each for each in found if not self._walk.kind_of(type(each)).is_graph]

    def hides_nothing(self) -> bool:
        """Whether findings can do without the paths through these items, which a batch does not keep."""
        if self._waiting.places is None:
            return True
        if self.values.has_code and any(kind.can_batch for kind in self.values.members):
            return False  # Hooks or closures may be what holds these buffers.
        walk, keys = self._walk, {key for key in self._others if self.values.references[key] > 0}
        data = {key for key in keys if walk.kind_of(type(self._others[key])).can_batch}
        if walk.policy.subject in keys or not all(map(self._is_small_or_named, data)):
            return False
        new = (self._others[key] for key in keys - data - walk.boundaries if key not in walk.index)
        is_known = all(safe_access.is_a(obj, type) for obj in new)
        return is_known and _hold_little(walk, [walk.index[key] for key in keys - data if key in walk.index])

    def _is_small_or_named(self, key: int) -> bool:
        """For a tensor, an array or their memory. One that has a name of its own needs no other path."""
        walk, obj = self._walk, self._others[key]
        kind, node = walk.kind_of(type(obj)), walk.index.get(key)
        if (nbytes := kind.shown_bytes(obj)) < LARGE_BUFFER:
            return node is not None or bool(kind.batchable([obj], walk.index))
        named = (root.node for root in walk.roots if root.node in walk.readers)
        # A view's name only counts if it shows most of its base.
        views = (each for each in named if node == each or node in walk.kids[each])
        return any(2 * walk.readers[each].shown_bytes(walk.objects[each]) > nbytes for each in views)

    def attach(self) -> None:
        walk, (parent, _, places) = self._walk, self._waiting
        nodes: dict[_Part, int] = {}
        if self.values.members:
            batch = Batch(parent, places=places)
            nodes[self.values] = self._add_node(self.values, batch)
            if places is None:
                walk.sizes_of_parts[parent] = _size(list(self.values.all_members()))
        if self._graph_nodes or self.graph.references:
            batch = Batch(nodes.get(self.values, parent), is_graph=True)
            batch.graph_nodes, batch.has_hooks = self._graph_nodes, self.graph.has_code
            nodes[self.graph] = self._add_node(self.graph, batch)
            walk.batch_of.update(zip(self._graph_nodes, repeat(nodes[self.graph])))
        if len(nodes) == 2 and not self.graph.references.keys().isdisjoint(
            map(id, self.values.all_members())
        ):
            for kid in {nodes[self.values], *walk.kids[nodes[self.values]]} - {nodes[self.graph]}:
                walk.add_edge(nodes[self.graph], kid)  # The graph has saved some of the values.
        for part, node in nodes.items():
            self._add_edges(part, node)
        walk.add_kids(parent, self._parents_others())

    def _add_node(self, part: _Part, batch: Batch) -> int:
        walk = self._walk
        node = walk.add_finished([batch.parent], batch)
        walk.batches[node] = batch
        walk.budget -= (len(batch.graph_nodes) + sum(map(len, part.members.values()))) * _MEMBER_COST
        batch.overhead = part.overhead + sum(kind.overhead * len(each) for kind, each in part.members.items())
        for kind, objects in part.members.items():
            if kind.can_batch:
                batch.members += objects
            else:
                walk.plain_members.update(map(id, objects))
            for allocation in kind.memory_of(objects):
                walk.add_allocation([node], allocation)
        return node

    def _add_edges(self, part: _Part, node: int) -> None:
        walk, references, rest_of_graph = self._walk, self._walk.batches[node].references, []
        for key, obj in self._others.items():
            if part.references[key] <= 0:
                continue
            kind = walk.kind_of(type(obj))
            if kind.is_graph and kind.can_batch and key not in walk.index and obj not in walk.batch_of:
                rest_of_graph.append(obj)
            elif (kid := walk.add(obj)) is not None:
                references[kid] += part.references[key]
        for kid, count in references.items():
            walk.add_edge(node, kid, counted=False)
            walk.count_references(kid, count)
        if rest_of_graph:
            walk.waiting.append(Waiting(node, rest_of_graph))


def _hold_little(walk: Walk, nodes: list[int]) -> bool:
    """Whether they lead to few nodes and few bytes. It gives up early, since every batch asks."""
    seen, nbytes = set(nodes), 0
    for node in nodes:
        nbytes += walk.extents[node].nbytes if node in walk.extents else 0
        if nbytes >= LARGE_BUFFER or len(seen) > 8 * CHUNK:
            return False
        new = set(walk.kids[node]) - seen
        seen |= new
        nodes += new
    return True


def _kind_of(walk: Walk, cls: type) -> Reader:
    kind = walk.kind_of(cls)
    if id(cls) in safe_access.TEXT_IDS:
        return _TEXT
    if kind is PLAIN and not walk.policy.is_opaque(cls):
        return _CODE if issubclass(cls, _CODE_TYPES) else PLAIN
    return kind if kind in (IGNORED, CONTAINER) or kind.can_batch or kind.is_graph else _UNBATCHABLE


def _children_of(kind: Reader, objects: list[Any]) -> list[Any]:
    return kind.children(objects) if kind.can_batch and objects else get_referents(*objects)


def _by_id(objects: Iterable[Any]) -> dict[int, Any]:
    listed = list(objects)
    return dict(zip(map(id, listed), listed, strict=True))


def _size(objects: list[Any]) -> float:
    """About how many bytes these Python objects have."""
    sample, functions = objects[:: 1 + len(objects) // _SIZE_SAMPLE], dict[int, Callable[[Any], int]]()
    for cls in map(type, sample):
        functions[id(cls)] = functions.get(id(cls)) or size_function(cls)
    return len(objects) / len(sample) * sum(functions[id(type(obj))](obj) for obj in sample)
