"""Adds the Python objects under a walk's nodes to its graph, as a few `Allocation` nodes of estimated size.

Sizes are summed up the walk's tree. A node at which the sum reaches `LEAST` is a *container* here, whatever
its class. It gets an allocation, so cutting the container off, or emptying it, frees that much.

A snapshot calls `attach_by_holders`, which splits the data by the containers that share it. The scan after a
cell sees only some of those, and calls `attach_whole`. That keeps one allocation for each container from cell
to cell, which is what dates the data.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress, count, filterfalse, islice
from operator import not_

from nbmem.heap import Allocation, Extent, checkpoint, no_address
from nbmem.heap.graph import components
from nbmem.heap.sampling import SHORT, Estimate, Sampler
from nbmem.heap.walk import CONTAINER_TYPES, Walk, invert, reach

NOUN = "Python objects"
LEAST = 256 * 2**10  # Every name has a few objects, and less than this is not worth a node.
_MINOR = 50  # A container's objects are left out if its buffers are this many times as large...
_NEVER_MINOR = 8 * 2**20  # ...unless they are this large themselves.
_FEWEST_SAMPLES = 8
_SHARED_ENOUGH = 1 / 20  # Where less than this is shared, the search is not worth its time.
_QUICK_SEARCH = 100  # chunks, in the scan after a cell
_UNSEEN_HOLDER = 1  # the first bit of a mask; the others are nodes


class PythonData:
    """`known` has each container's lasting allocation, by its id. `samples` is for all long nodes."""

    def __init__(self, walk: Walk, known: dict[int, Allocation], samples: int, most_each: int) -> None:
        self._walk, self._known, self._sampler = walk, known, Sampler(walk, most_each)
        nodes = range(len(walk.kids))
        self._lengths = self._sampler.lengths()
        long = sum(length > SHORT for length in self._lengths)
        self._sampler.sample_size = max(_FEWEST_SAMPLES, min(most_each, samples // max(1, long)))
        self.estimates: dict[int, Estimate] = {}
        self.containers: dict[int, float] = {}  # with the bytes that were summed up to each
        self._first_parent = [-1] * len(nodes)
        for node in reversed(nodes):
            for kid in walk.kids[node]:
                if kid > node:
                    self._first_parent[kid] = node
        self._sum_up()

    def _sum_up(self) -> None:
        walk, lengths = self._walk, self._lengths
        objects, readers, estimates = walk.objects, walk.readers, self.estimates
        summed, in_buffers = [0.0] * len(lengths), [0] * len(lengths)
        with_buffers = set(readers)
        empty = {n for n in compress(count(), map(not_, lengths)) if id(type(objects[n])) in CONTAINER_TYPES}
        for node, extent in walk.extents.items():
            in_buffers[node] = extent.nbytes
        # Every cell waits for this loop, so it makes few calls.
        for node in filterfalse(empty.__contains__, reversed(range(len(lengths)))):
            if not node % 1024:
                checkpoint()
            nbytes, length, kids = summed[node], lengths[node], walk.kids[node]
            if node in walk.sizes_of_parts:
                estimates[node] = Estimate(walk.sizes_of_parts[node])
                nbytes += estimates[node].nbytes
            elif 0 < length <= SHORT and len(with_buffers.intersection(kids)) == length:
                with_buffers.add(node)  # Like a module's table of parameters, it has nothing else.
            # Sampling every short node that the walk had no time for would take as long as walking it.
            elif length > SHORT or (node not in walk.skipped and (length or node not in readers)):
                tracked = len(with_buffers.intersection(kids))
                estimates[node] = estimate = self._sampler.measure(node, length, tracked)
                if tracked:
                    with_buffers.add(node)
                else:  # A module's dozen empty tables are not counted.
                    estimate.nbytes += sum(sys.getsizeof(objects[n]) for n in empty.intersection(kids))
                nbytes += estimate.total
            if nbytes >= _NEVER_MINOR or (nbytes >= LEAST and _MINOR * nbytes >= in_buffers[node]):
                self.containers[node], nbytes = nbytes, 0
            if (parent := self._first_parent[node]) >= 0:
                summed[parent] += nbytes
                in_buffers[parent] += in_buffers[node]

    def _new_allocation(self, node: int, nbytes: float) -> Allocation:
        return Allocation(
            NOUN, Extent("cpu", no_address(self._walk.objects[node]), int(nbytes), True, about=True)
        )

    def _is_mostly_shared(self, node: int) -> bool:
        estimate = self.estimates.get(node, Estimate())
        return estimate.in_shared > estimate.nbytes

    def attach_whole(self) -> None:
        """A container whose items are mostly another's, such as a slice, shares that one's allocation."""
        walk, known = self._walk, self._known
        for key in known.keys() & walk.index.keys():
            node = walk.index[key]
            if node not in self.containers and walk.skipped.isdisjoint(reach([node], walk.kids)):
                del known[key]  # It has been emptied.
        groups: dict[Allocation, list[int]] = defaultdict(list)
        for node in sorted(self.containers, key=lambda node: (id(walk.objects[node]) not in known, node)):
            key = id(walk.objects[node])
            if key not in known:
                known[key] = self._source_of(node, groups) or self._new_allocation(node, 0)
            groups[known[key]].append(node)
        for allocation, nodes in groups.items():
            nbytes = int(sum(map(self.containers.__getitem__, nodes)))
            if any(map(self._is_mostly_shared, nodes)):  # The other holders may not have been walked.
                nbytes = max(nbytes, allocation.extent.nbytes)
            allocation.extent = allocation.extent._replace(nbytes=nbytes)
            walk.add_allocation(nodes, allocation)

    def _source_of(self, node: int, groups: dict[Allocation, list[int]]) -> Allocation | None:
        if not self._is_mostly_shared(node):
            return None
        wanted = {each.key for each in self.estimates[node].shared}
        searches = ((each, self._sampler.search(nodes[0], wanted)) for each, nodes in groups.items())
        found = (each if hits else None for each, chunks in searches for hits in chunks)
        return next(filter(None, islice(found, _QUICK_SEARCH)), None)

    def attach_by_holders(self, age: Callable[[Allocation], float]) -> None:
        """Each part is dated by the oldest container that has it, which has the lowest `age`."""
        if not self.containers:
            return
        walk = self._walk
        inside = reach(self.containers, walk.kids) & self.estimates.keys()
        holders_of = self._find_sharers(inside)
        sharers = {node for found in (holders_of or {}).values() for node in found}
        masks, holders = self._masks(inside | sharers)
        sizes: dict[int, float] = defaultdict(float)
        for node in inside:
            sizes[masks[node]] += self.estimates[node].nbytes
            for key, references, nbytes in self.estimates[node].shared:
                mask = masks[node]
                if holders_of is not None:
                    if (seen := max(1, holders_of[key].total())) < references:
                        mask, nbytes = mask | _UNSEEN_HOLDER, nbytes * references / seen
                    for other in holders_of[key]:
                        mask |= masks[other]
                sizes[mask] += nbytes
        of_containers = sum(2 << at for at, node in enumerate(holders) if node in self.containers)
        for mask, nbytes in _merge_small(sizes, of_containers).items():
            nodes = [holders[at] for at in _bits(mask >> 1)]
            oldest = min((self._lasting(node) for node in nodes if node in self.containers), key=age)
            extent = oldest.extent._replace(nbytes=int(nbytes), certain=not mask & _UNSEEN_HOLDER)
            items = max(1, self._lengths[nodes[0]]) if len(nodes) == 1 else 1
            walk.add_allocation(nodes, Allocation(NOUN, extent, items, dated_by=(oldest, oldest.extent)))

    def _lasting(self, node: int) -> Allocation:
        """The scan after a cell may have stopped further up, and given the allocation to that node."""
        objects, above = self._walk.objects, node
        while above >= 0 and id(objects[above]) not in self._known:
            above = self._first_parent[above]
        found = (
            self._known[id(objects[above])]
            if above >= 0
            else self._new_allocation(node, self.containers[node])
        )
        return self._known.setdefault(id(objects[node]), found)

    def _find_sharers(self, inside: set[int]) -> dict[int, Counter[int]] | None:
        """For each shared object in the samples, each node's references to it. None if too few are shared."""
        in_shared, totals = defaultdict[int, float](float), self.containers
        for node in inside:
            container = node
            while container >= 0 and container not in totals and self.estimates[node].shared:
                container = self._first_parent[container]
            in_shared[container] += self.estimates[node].in_shared
        if all(in_shared[node] < max(LEAST, _SHARED_ENOUGH * total) for node, total in totals.items()):
            return None
        shared = [each for node in inside for each in self.estimates[node].shared]
        found: dict[int, Counter[int]] = {each.key: Counter() for each in shared}
        # A search visits every object, so the nodes whose samples shared nothing are a last resort.
        for has_shared in (True, False):
            for node in (node for node, each in self.estimates.items() if bool(each.shared) == has_shared):
                for key in self._references(node, found):
                    found[key][node] += 1
            if sum(each.nbytes for each in shared if found[each.key].total() < each.references) < LEAST / 2:
                break
        return found

    def _references(self, node: int, wanted: Collection[int]) -> Iterable[int]:
        if self._lengths[node] > SHORT:
            return chain.from_iterable(self._sampler.search(node, wanted))
        # Its sample is all of it.
        return (each.key for each in self.estimates[node].shared if each.key in wanted)

    def _masks(self, nodes: set[int]) -> tuple[dict[int, int], list[int]]:
        """The nearest containers and roots that keep each node alive, as bits over the second result."""
        walk, parents = self._walk, invert(self._walk.kids)
        region, roots = reach(nodes, parents), {root.node for root in walk.roots}
        pinned, masks, holders = walk.unexplained(region), dict[int, int](), list[int]()
        for group in components(region, walk.kids, parents):
            mask = 0
            for node in group:
                mask |= _UNSEEN_HOLDER * (node in pinned)
                for parent in parents[node]:
                    mask |= masks.get(parent, 0)
            own = [node for node in group if node in self.containers][:1]
            if own or mask <= _UNSEEN_HOLDER or not roots.isdisjoint(group):
                holders += own or group[:1]
                mask = 1 << len(holders)
            masks.update(dict.fromkeys(group, mask))
        return masks, holders


def _merge_small(sizes: dict[int, float], of_containers: int) -> dict[int, float]:
    """Small parts become one, which all their containers share. A part with no container is left out."""
    parts = {mask: nbytes for mask, nbytes in sizes.items() if mask & of_containers}
    union, total = 0, 0.0
    for mask in [mask for mask, nbytes in parts.items() if nbytes < LEAST / 4]:
        union, total = union | (mask & of_containers), total + parts.pop(mask)
    if total >= LEAST:
        parts[union] = parts.get(union, 0) + total
    return parts


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1
