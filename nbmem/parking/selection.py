"""Which storages to move, and which must stay where they are. It changes nothing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from nbmem import thresholds, wording
from nbmem.analysis import Snapshot
from nbmem.cleaning import running
from nbmem.devices import registry as backends
from nbmem.heap import DISK, RAM, Extent, Kind, Reader, Unwalked, names, safe_access
from nbmem.libraries import numpy as arrays
from nbmem.libraries import stdlib
from nbmem.libraries.torch import autograd, models, moving, parked, tensors
from nbmem.wording import size

_SHARED = "an array or another tensor shares its memory"


@dataclass
class Move(Unwalked):
    """All the tensors on one storage. It does not have the storage, which must die as soon as they leave."""

    tensors: list[Any]
    extent: Extent  # as it is before the move
    place: str | None  # `RAM`, `DISK`, or None for its home

    @property
    def home(self) -> str:
        return self.extent.parked.home if self.extent.parked else self.extent.device


@dataclass
class Plan(Unwalked):
    names: list[str] = field(default_factory=list)  # what the user calls it
    moves: list[Move] = field(default_factory=list)
    modules: list[Any] = field(default_factory=list)  # those that lead to what moves
    holders: set[str] = field(default_factory=set)  # every variable that does
    stayed: Counter[str] = field(default_factory=Counter)  # bytes, by home
    notes: list[str] = field(default_factory=list)  # why
    storages: set[int] = field(default_factory=set)  # the nodes of `moves`, which only its snapshot can use

    def by_home(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for move in self.moves:
            total[move.home] += move.extent.nbytes
        return total


def is_spent(reader: Reader | None, obj: object) -> bool:
    """A `loss` that has had its backward still leads to the weights, but can no longer use them."""
    return type(reader) is autograd.NodeReader and reader.is_spent(obj)


class Selection:
    """`idle_threads` are the idents of threads that are only waiting for a wake-up."""

    def __init__(self, snapshot: Snapshot, idle_threads: Container[int | None] = ()) -> None:
        self._snapshot, self._heap, self._idle_threads = snapshot, snapshot.heap, idle_threads
        reader = tensors.StorageReader() if snapshot.storages else Reader()
        found = {node: reader.extent(snapshot.objects[node]) for node in snapshot.storages}
        self.extents = {node: extent for node, extent in found.items() if extent}
        self.parked = {node for node, extent in self.extents.items() if extent.parked}
        self._borrowers: dict[int, list[int]] = defaultdict(list)  # by the node whose memory they lie in
        for borrower, lender in snapshot.lenders.items():
            self._borrowers[lender].append(borrower)
        self._indirect = snapshot.graph_nodes | snapshot.where(lambda obj: safe_access.is_a(obj, type))

    def owned_by(self, nodes: Iterable[int]) -> set[int]:
        """The storages that parking these takes. A loss does not own its model, nor an object its class."""
        nodes = set(nodes)
        return self._with_optimizer_state(self._heap.below(nodes, avoid=self._indirect - nodes))

    def needed_by(self, nodes: Iterable[int]) -> set[int]:
        """The storages that code can get at from these."""
        heap = self._heap
        spent = {n for n in self._snapshot.graph_nodes if is_spent(heap.readers[n], heap.objects[n])}
        return self._with_optimizer_state(heap.below(nodes, avoid=spent))

    def _with_optimizer_state(self, reached: set[int]) -> set[int]:
        heap, objects = self._heap, self._snapshot.objects
        entries = (
            pair for node in self._snapshot.optimizers for pair in models.table(objects[node], "state")
        )
        state = self._snapshot.nodes(entry for key, entry in entries if heap.index.get(id(key)) in reached)
        return (reached | heap.below(state, avoid=self._indirect)) & self.extents.keys()

    def modules_above(self, storages: Iterable[int]) -> set[int]:
        return self._snapshot.modules & self._heap.above(storages, avoid=self._indirect)

    def to_park(self, storages: Iterable[int], disk: bool) -> Plan:
        places: dict[int, str | None] = {}
        files, lenders = sum(each.place == DISK for each in parked.marks.values()), self._snapshot.lenders
        for node in sorted(storages, key=lambda node: (-self.extents[node].nbytes, node)):
            extent, buffer = self.extents[node], self._heap.buffers[lenders.get(node, node)]
            if not buffer.nbytes or (extent.parked and extent.parked.place == DISK):
                continue  # It is mapped from a file already.
            if node in self._borrowers and self._is_only_lent(node):
                continue  # It dies when its borrowers have moved.
            if disk and extent.nbytes >= thresholds.LEAST_ON_DISK and files < thresholds.MOST_ON_DISK:
                places[node], files = DISK, files + 1
            elif extent.device != "cpu" or (disk and node in lenders):
                places[node] = RAM
        return self._plan(places)

    def to_wake(self, storages: Iterable[int]) -> Plan:
        """The largest go first, since they are the hardest to place."""
        ordered = sorted(self.parked.intersection(storages), key=lambda n: (-self.extents[n].nbytes, n))
        return self._plan(dict.fromkeys(ordered))

    def _plan(self, places: dict[int, str | None]) -> Plan:
        plan, objects, by_reason = Plan(), self._snapshot.objects, Counter[tuple[str, str]]()
        reasons = {node: next(self._obstacles(node), None) for node in places}
        for lender, group in self._borrowers.items():
            # Unless all of them leave, the memory that they borrow stays, and moving one only makes a copy.
            if not self._is_only_lent(lender) or any(reasons.get(node, _SHARED) for node in group):
                reasons.update((node, reasons.get(node) or _SHARED) for node in group)
        for node, place in places.items():
            move = Move([], self.extents[node], place)
            if reason := reasons[node]:
                plan.stayed[move.home] += move.extent.nbytes
                where = "parked" if place is None else _where(move.extent.device)
                by_reason[where, reason] += move.extent.nbytes
            else:
                move.tensors = [objects[parent] for parent in dict.fromkeys(self._heap.parents[node])]
                plan.moves.append(move)
                plan.storages.add(node)
        plan.notes = [f"{size(n)} stays {where}, since {why}." for (where, why), n in by_reason.most_common()]
        plan.modules = [objects[node] for node in self.modules_above(plan.storages)]
        plan.holders = set(self._snapshot.names_of(plan.storages))
        return plan

    def _obstacles(self, storage: int) -> Iterator[str]:
        """Why moving it could crash, or cut something off from it."""
        snapshot, heap, extent = self._snapshot, self._heap, self.extents[storage]
        views = snapshot.tensors.intersection(heap.parents[storage])
        yield from (
            f"{job.label} may be using it. Let that end" for job in self._jobs if storage in job.nodes
        )
        if extent.device != "cpu" and (holder := self._unseen_pointers[extent.device]):
            yield f"{holder} may have its address. Delete that first"
        if not self._saved.isdisjoint([storage, *views]):
            yield self._graph_reason
        if storage in self._shared:
            yield _SHARED
        holders = {parent for view in views for parent in heap.parents[view]} - snapshot.graph_nodes
        roots = (root for node in (storage, *views) for root in heap.roots_at.get(node, ()))
        if any(root.owner.kind is Kind.NATIVE for root in roots) or not self._native.isdisjoint(holders):
            yield "code that nbmem cannot see holds it"
        if storage in heap.roots_at or not views.issuperset(heap.parents[storage]):
            yield "its storage is held directly, and not only through tensors"
        if not all(moving.is_plain(heap.objects[view]) for view in views):
            yield "sparse, nested and quantized tensors cannot be moved in place"
        if storage not in snapshot.lenders and not heap.buffers[storage].certain:
            yield "its memory belongs to something else"
        is_in_ram = extent.device == "cpu" and not extent.parked and storage not in snapshot.lenders
        if is_in_ram and moving.is_special_ram(heap.objects[min(views)]):
            yield "it is pinned, or shared with other processes"

    @cached_property
    def _jobs(self) -> list[running.Job]:
        return running.jobs(self._snapshot, but=self._idle_threads)

    @cached_property
    def _unseen_pointers(self) -> dict[str, str | None]:
        devices = {extent.device for extent in self.extents.values()} - {"cpu"}
        return {device: backends.holds_unseen_pointers(device) for device in devices}

    @cached_property
    def _savers(self) -> list[int]:
        """The autograd nodes that have saved something. One that only adds to a `.grad` follows a move."""
        heap, graph = self._heap, self._snapshot.graph_nodes
        inner = (node for node in graph if autograd.leaf_of(heap.objects[node]) is None)
        return [node for node in inner if not graph.issuperset(heap.kids[node])]

    @cached_property
    def _saved(self) -> set[int]:
        return {kid for node in self._savers for kid in self._heap.kids[node]}

    @cached_property
    def _graph_reason(self) -> str:
        holders = wording.code(names(self._heap.owners_of(self._savers))) or "uncollected garbage"
        remedy = "Finish its backward, delete it, or compute it under `torch.no_grad()`"
        return f"an autograd graph has saved it. Graphs are held by {holders}. {remedy}"

    @cached_property
    def _native(self) -> set[int]:
        """Objects of C or C++ that refer to a tensor, and may have the address of its data."""
        return self._snapshot.where(lambda obj: stdlib.is_native(type(obj))) - self._snapshot.tensors

    @cached_property
    def _shared(self) -> set[int]:
        """The storages whose memory something else can read and write."""
        snapshot, heap = self._snapshot, self._heap
        wrappers = snapshot.where(moving.exposes_a_pointer)
        of_objects = {n for n in snapshot.arrays if arrays.field(heap.objects[n], "dtype").hasobject}
        return {*self._borrowers, *heap.below(wrappers - of_objects, avoid=self._indirect)}

    def _is_only_lent(self, lender: int) -> bool:
        """As with the tensors of one checkpoint file, each borrower has a part that nothing else reads."""
        heap, borrowers = self._heap, self._borrowers[lender]
        if lender in heap.roots_at or not set(heap.parents[lender]) <= set(borrowers) <= self.extents.keys():
            return False
        ranges = sorted(self.extents[node][1:3] for node in borrowers)
        return all(start + nbytes <= later for (start, nbytes), (later, _) in pairwise(ranges))


def _where(device: str) -> str:
    return "in RAM" if device == "cpu" else f"on {device}"
