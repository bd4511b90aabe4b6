"""The nodes of a snapshot, sorted by what they are to a person who trains models."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

from nbmem import wording
from nbmem.adapters import arrays, models, tensors
from nbmem.adapters.scan import Snapshot
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.walk import reach
from nbmem.records import Fingerprint

CONTAINERS = (list, dict, set, deque, tuple)
SAVED_FOR_BACKWARD = "saved for backward"


class Inventory:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.heap, self.objects = snapshot, snapshot.heap, snapshot.heap.objects
        self.tensors = self._read_by(tensors.TensorReader)
        self.storages = self._read_by(tensors.StorageReader)
        self.graph_nodes = self._read_by(tensors.NodeReader)
        self.arrays = self._read_by(arrays.ArrayReader)
        self.modules = self.where(models.is_module)
        self.optimizers = self.where(models.is_optimizer)

    def _read_by(self, reader: type) -> set[int]:
        return {node for node, each in self.heap.readers.items() if type(each) is reader}

    def where(self, test: Callable[[Any], bool]) -> set[int]:
        """The nodes that lead to a buffer and whose class passes `test`."""
        return {node for nodes in self._by_class if test(self.objects[nodes[0]]) for node in nodes}

    @cached_property
    def _by_class(self) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        for node in self.heap.masks:
            found.setdefault(id(type(self.objects[node])), []).append(node)
        return list(found.values())

    def nodes(self, objects: Iterable[object]) -> set[int]:
        return {self.heap.index[key] for key in map(id, objects) if key in self.heap.index}

    def kid_in(self, node: int, kinds: set[int]) -> int | None:
        return next((kid for kid in self.heap.kids[node] if kid in kinds), None)

    def buffers_of(self, nodes: Iterable[int]) -> set[int]:
        """The buffers that hold these tensors' own values."""
        storages = (kid for node in nodes for kid in self.heap.kids[node] if kid in self.storages)
        return {self.snapshot.lenders.get(node, node) for node in storages} & self.heap.buffers.keys()

    def own_buffers(self, node: int) -> set[int]:
        """The buffers that a node leads to, other than by way of its class."""
        classes = self.where(lambda obj: inert.is_a(obj, type)) - {node}
        return reach([node], self.heap.kids, avoid=classes) & self.heap.buffers.keys()

    @cached_property
    def buffers_by_owner(self) -> dict[Owner, list[int]]:
        """The buffers that each owner reaches."""
        found: dict[Owner, list[int]] = defaultdict(list)
        for mask, nodes in self.heap.buffers_by_mask.items():
            for owner in self.heap.owners_in(mask):
                found[owner] += nodes
        return found

    def fingerprint(self, buffers: Collection[int], places: Iterable[str]) -> Fingerprint:
        serials = frozenset(self.snapshot.births[node].serial for node in buffers)
        return Fingerprint(serials, self.heap.count(buffers), frozenset(places))

    def points_to_objects(self, node: int) -> bool:
        """An object array, such as a column of text: what it points to is not in its size."""
        return node in self.arrays and arrays.field(self.objects[node], "dtype").kind == "O"

    def weights(self, module: int) -> set[int]:
        return self.nodes(models.state(self.objects[module]).values())

    def trained_by(self, optimizer: int) -> set[int]:
        return self.nodes(models.trained_by(self.objects[optimizer]))

    @cached_property
    def models(self) -> set[int]:
        """The modules that are not part of another."""
        parts = (child for node in self.modules for _, child in models.table(self.objects[node], "_modules"))
        return self.modules - self.nodes(parts)

    @cached_property
    def roles(self) -> dict[int, str]:
        """What each buffer is for. Later entries win."""
        heap, objects = self.heap, self.objects
        starts = [
            root.node
            for root in heap.roots
            if root.owner.kind is not Kind.NATIVE or root.node not in self.tensors
        ]
        outside_graphs = reach([*starts, *heap.garbage_tops], heap.kids, avoid=self.graph_nodes)
        roles = {node: "arrays" if node in self.arrays else "tensors" for node in heap.buffers}
        roles.update(
            dict.fromkeys(
                (reach(self.graph_nodes, heap.kids) - outside_graphs) & roles.keys(), SAVED_FOR_BACKWARD
            )
        )
        state = (tensor for node in self.optimizers for _, tensor in models.optimizer_state(objects[node]))
        weights = self.nodes(t for node in self.modules for _, t in models.own_state(objects[node]))
        weights |= self.where(models.is_parameter)
        gradients = self.nodes(tensors.grad(objects[node]) for node in weights)
        for role, nodes in (
            ("optimizer state", self.nodes(state)),
            ("gradients", gradients),
            ("weights", weights),
        ):
            roles.update(dict.fromkeys(self.buffers_of(nodes), role))
        return roles

    def describe(self, node: int) -> str:
        """'float32 tensor 64x10', 'list of 12', or the name of the class."""
        obj = self.objects[node]
        if node in self.tensors and tensors.is_strided(obj):
            dtype = str(tensors.field(obj, "dtype")).removeprefix("torch.")
            shape = "x".join(str(n) for n in tensors.field(obj, "shape"))
            return f"{dtype} tensor {shape}" if shape else f"{dtype} scalar"
        if node in self.arrays:
            return f"{arrays.field(obj, 'dtype').name} array {'x'.join(map(str, arrays.field(obj, 'shape')))}"
        if inert.is_exactly(obj, CONTAINERS):
            return f"{inert.type_name(obj)} of {wording.count(len(obj), 'item')}"
        return self.heap.title(node)
