"""A finished walk: who reaches each buffer, and what dies if references are removed."""

from __future__ import annotations

import types
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Iterator
from itertools import chain

from nbmem.heap import Allocation, Batch, Cut, Extent, Kind, Owner, Root, checkpoint, safe_access
from nbmem.heap.walk import Walk, invert, reach


class Heap:
    """The object graph. It holds live objects, so it must not outlast the call that made it.

    Sets of owners are bit masks over `owners`. A node whose mask is zero is garbage.
    """

    def __init__(
        self, walk: Walk, buffers: dict[int, Extent], pinned: Collection[int], subject: int | None = None
    ) -> None:
        self.objects, self.index, self.kids, self.readers = walk.objects, walk.index, walk.kids, walk.readers
        self.hidden_edges, self.boundaries, self.buffers = walk.hidden_edges, walk.boundaries, buffers
        self.parents = invert(self.kids)
        self._pinned = pinned
        relevant = reach([*buffers, *([] if subject is None else [subject])], self.parents)
        checkpoint()
        groups = components(relevant, self.kids, self.parents)
        checkpoint()
        self.batches = walk.batches
        # These lead to only some member of the batch.
        self.inexact_edges = {
            (parent, node)
            for node, each in self.batches.items()
            for parent in self.parents[node]
            if parent != each.parent
        }
        self.loops = uncollectable(groups, self.kids, self.hidden_edges)

        self.roots = list(walk.roots)
        for node in sorted(relevant.intersection(pinned)):
            self._add_nameless_root(Kind.NATIVE, node, "held by native code")
        for loop in self.loops:
            self._add_nameless_root(Kind.CYCLE, self._representative(loop), "in an uncollectable cycle")
        self.roots_at: dict[int, list[Root]] = defaultdict(list)
        self.roots_of: dict[Owner, list[Root]] = defaultdict(list)
        for root in self.roots:
            self.roots_at[root.node].append(root)
            self.roots_of[root.owner].append(root)

        self.owners = list(dict.fromkeys(root.owner for root in self.roots if root.node in relevant))
        self.bits = {owner: 1 << position for position, owner in enumerate(self.owners)}
        self.masks: dict[int, int] = {}  # only for nodes that lead to a buffer
        self.garbage_tops: set[int] = set()  # one member of each garbage cycle that nothing refers to
        for group in groups:
            mask = 0
            for node in group:
                for root in self.roots_at.get(node, ()):
                    mask |= self.bits[root.owner]
                for parent in self.parents[node]:
                    mask |= self.masks.get(parent, 0)
            if not mask and all(parent not in self.masks for node in group for parent in self.parents[node]):
                self.garbage_tops.add(self._representative(group))
            self.masks.update(dict.fromkeys(group, mask))
        self.buffers_by_mask: dict[int, list[int]] = defaultdict(list)
        for node in buffers:
            self.buffers_by_mask[self.masks[node]].append(node)

    def has_doubtful_loop(self) -> bool:
        """Whether an uncollectable cycle may be one that only batching has made."""
        in_loops = {node for loop in self.loops for node in loop}
        return any(map(in_loops.issuperset, self.inexact_edges))

    def _add_nameless_root(self, kind: Kind, node: int, where: str) -> None:
        owner = Owner(kind, f"<{self.title(node)} {where}>")
        self.roots.append(Root(owner, owner.name, node))

    def _representative(self, loop: list[int]) -> int:
        """The member of a cycle that a person would recognise: a plain instance, or else a tensor or array.

        Fixes quote its title, so that must not depend on the order in which the members were found.
        """

        def rank(node: int) -> tuple[bool, bool, bool, str, int]:
            module, reader = safe_access.class_module(type(self.objects[node])), self.readers.get(node)
            is_plain = module not in ("", "collections") and not reader
            is_data = reader is not None and not reader.is_graph and node not in self.batches
            return not is_plain, module != "__main__", not is_data, self.title(node), node

        return min(loop, key=rank)

    def ids(self, but: Container[int] = ()) -> Iterator[int]:
        """The id of every object that was found, apart from the nodes in `but` and their batches' members."""
        members = (map(id, batch.members) for node, batch in self.batches.items() if node not in but)
        return chain((key for key, node in self.index.items() if node not in but), *members)

    def title(self, node: int) -> str:
        """What a node is, in a word."""
        obj = self.objects[node]
        if type(obj) is types.MethodType and type(obj.__func__) is types.FunctionType:
            return f"method {obj.__func__.__qualname__}"
        if type(obj) is Allocation or type(obj) is Batch:
            return obj.noun
        if type(obj) is types.FunctionType:
            return f"function {obj.__name__}"
        if safe_access.is_a(obj, type):
            return f"class {safe_access.class_name(obj)}"
        return safe_access.type_name(obj)

    def mask_of(self, *kinds: Kind) -> int:
        return sum(bit for owner, bit in self.bits.items() if owner.kind in kinds)

    def is_only_holder(self, owner: Owner, mask: int) -> bool:
        """Undo does not count beside another holder: what it needs moves to disk when that one lets go."""
        return all(each == owner or each.kind is Kind.UNDO for each in self.owners_in(mask))

    def owners_in(self, mask: int) -> Iterator[Owner]:
        while mask:
            lowest = mask & -mask
            yield self.owners[lowest.bit_length() - 1]
            mask ^= lowest

    def owners_of(self, nodes: Iterable[int]) -> list[Owner]:
        """Every owner that reaches one of `nodes`, the user's own names first."""
        union = 0
        for mask in {self.masks.get(node, 0) for node in nodes}:
            union |= mask
        return sorted(self.owners_in(union), key=lambda owner: owner.kind.value)

    def cut_of(self, owners: Iterable[Owner]) -> Cut:
        return Cut(roots=frozenset(root for owner in owners for root in self.roots_of[owner]))

    def below(self, nodes: Iterable[int], avoid: Collection[int] = ()) -> set[int]:
        """These nodes and all that they lead to, never entering `avoid`."""
        return reach(nodes, self.kids, avoid)

    def above(self, nodes: Iterable[int], avoid: Collection[int] = ()) -> set[int]:
        """These nodes and all that lead to them, never entering `avoid`."""
        return reach(nodes, self.parents, avoid)

    def dead_after(self, cut: Cut) -> set[int]:
        """The nodes that are alive now, and dead after `cut` and a garbage collection."""
        region = self.below(cut.targets)
        alive = {node for node in region if self._held_from_outside(node, region, cut)}
        for loop in self.loops:
            if loop[0] in region:
                groups = components(set(loop), self.kids, self.parents, cut.edges)
                still_closed = uncollectable(groups, self.kids, self.hidden_edges, cut.edges)
                alive.update(group[0] for group in still_closed)
        waiting = list(alive)
        while waiting:
            node = waiting.pop()
            for kid in self.kids[node]:
                if kid not in alive and (node, kid) not in cut.edges:
                    alive.add(kid)
                    waiting.append(kid)
        return {node for node in region - alive if self.masks.get(node) != 0}

    def _held_from_outside(self, node: int, region: set[int], cut: Cut) -> bool:
        return (
            node in self._pinned
            or node in cut.kept
            or any(r not in cut.roots and r.owner.kind is not Kind.CYCLE for r in self.roots_at.get(node, ()))
            or any(
                parent not in region and self.masks.get(parent) != 0 and (parent, node) not in cut.edges
                for parent in self.parents[node]
            )
        )

    def needs_collection(self, cut: Cut) -> bool:
        """Whether a cycle keeps some of what `cut` frees until the garbage collector runs."""
        dying = self.dead_after(cut) & self.masks.keys()
        if any(self.masks[parent] == 0 for node in dying for parent in self.parents[node]):
            return True
        groups = components(dying, self.kids, self.parents, cut.edges)
        return any(len(group) > 1 or group[0] in self.kids[group[0]] for group in groups)

    def freed(self, cut: Cut) -> set[int]:
        """The buffers that `cut` is sure to free."""
        return self.certain_buffers(self.dead_after(cut))

    def certain_buffers(self, nodes: Iterable[int]) -> set[int]:
        """The buffers among `nodes` whose memory is sure to be freed when they die."""
        return {n for n in nodes if n in self.buffers and self.buffers[n].certain and self.buffers[n].nbytes}

    def garbage(self) -> set[int]:
        return self.certain_buffers(self.buffers_by_mask.get(0, ()))

    def sizes(self, nodes: Iterable[int]) -> Counter[str]:
        """Bytes by device of the buffers among `nodes`."""
        total: Counter[str] = Counter()
        for node in nodes:
            if (buffer := self.buffers.get(node)) and buffer.nbytes:
                total[buffer.device] += buffer.nbytes
        return total

    def is_about(self, nodes: Iterable[int]) -> bool:
        """Whether some of the size of these buffers is estimated or measured."""
        return any(node in self.buffers and self.buffers[node].about for node in nodes)

    def count(self, nodes: Iterable[int]) -> int:
        """How many buffers or items these nodes stand for."""
        objects = map(self.objects.__getitem__, nodes)
        return sum(obj.count if type(obj) is Allocation or type(obj) is Batch else 1 for obj in objects)

    def size(self, nodes: Iterable[int]) -> int:
        return self.sizes(nodes).total()


def components(
    nodes: Collection[int],
    kids: list[list[int]],
    parents: list[list[int]],
    without: Collection[tuple[int, int]] = (),
) -> list[list[int]]:
    """Strongly connected components (Kosaraju), each before those that it holds. No recursion."""
    finished: list[int] = []
    seen: set[int] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node < 0:
            finished.append(~node)
        elif node not in seen:
            seen.add(node)
            waiting.append(~node)
            waiting += [kid for kid in kids[node] if kid in nodes and (node, kid) not in without]
    found = []
    for first in reversed(finished):
        if first in seen:
            seen.remove(first)
            component = [first]
            for node in component:
                for parent in parents[node]:
                    if parent in seen and (parent, node) not in without:
                        seen.remove(parent)
                        component.append(parent)
            found.append(component)
    return found


def uncollectable(
    groups: Iterable[list[int]],
    kids: list[list[int]],
    hidden_edges: Collection[tuple[int, int]],
    without: Collection[tuple[int, int]] = (),
) -> list[list[int]]:
    """The cycles among `groups` that have an edge which the collector cannot see, and so never die."""
    found = []
    for group in groups:
        if len(group) > 1 or group[0] in kids[group[0]]:
            members = set(group)
            inner = ((node, kid) for node in group for kid in kids[node] if kid in members)
            if any(edge in hidden_edges and edge not in without for edge in inner):
                found.append(group)
    return found
