"""A snapshot of the whole process, which every report, rule and cleanup works from.

A `Snapshot` is the heap's graph, plus which nodes are models, optimizers or tensors, and what the history
says about them. `scan` runs the walks, from the roots that its `Scope` lists. `holders` turns a snapshot
into the rows of a report. `estimate` gives rough sizes where there is no time or room for a snapshot, and
`untracked_ram` follows the RAM that nothing explains.

A snapshot refers to live objects, so it only exists inside `with session.snapshot()`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from nbmem import thresholds
from nbmem.analysis.scan import Purpose, Scope, record_births, walk_forward
from nbmem.devices import Ledger, host
from nbmem.devices import registry as backends
from nbmem.devices.host.limits import Ram
from nbmem.heap import LEFTOVER, USER, Allocation, Cut, Kind, Owner, batches, names, safe_access
from nbmem.heap.backward import BackwardWalk
from nbmem.heap.graph import Heap
from nbmem.heap.paths import Paths
from nbmem.heap.walk import Walk
from nbmem.history import DroppedName, History, NameHistory
from nbmem.libraries import numpy as arrays
from nbmem.libraries import registry as libraries
from nbmem.libraries import stdlib
from nbmem.libraries.torch import autograd, loaders, models, tensors
from nbmem.records import Fingerprint
from nbmem.settings import Nbmem

SAVED_FOR_BACKWARD = "saved for backward"
Key = TypeVar("Key", bound=Hashable)


class Snapshot:
    def __init__(self, scope: Scope, history: History, settings: Nbmem, ram: Ram, purpose: Purpose) -> None:
        self.scope, self.history, self.settings, self.ram = scope, history, settings, ram
        self.purpose = purpose
        self.threshold: int = settings.threshold
        walk = self._walk(purpose)
        # Batches keep too little of a graph to tell about these, which are rare.
        if purpose.batches_graphs and (self.heap.has_doubtful_loop() or batches.graphs_hide_something(walk)):
            subject = None if self.subject is None else [walk.objects[self.subject]]
            del walk, self.heap
            walk = self._walk(purpose._replace(batches_graphs=False, subject=subject))
        self.objects, imported = self.heap.objects, libraries.imported()
        self.paths = Paths(
            self.heap, [each.path_cost for each in imported], [each.shorten_path for each in imported]
        )
        if not walk.skipped:
            history.births.forget_all_but(self.heap.ids())
        self.births = record_births(walk, scope, self.lenders, history)  # by the node of a buffer
        self.skipped = walk.skipped  # the nodes that the budget did not cover
        self.is_partial = bool(self.skipped)
        self._weights: dict[int, set[int]] = {}
        self.opaque = libraries.opaque_nodes(walk)
        self.claimed: set[int] = set()  # the buffers that are in a finding already
        self.diagnoses: list[Any] | None = None  # `diagnose` keeps its result here.
        self.tensors = self._read_by(tensors.TensorReader)
        self.storages = self._read_by(tensors.StorageReader)
        self.graph_nodes = self._read_by(autograd.NodeReader)
        self.graph_nodes.update(node for node, batch in walk.batches.items() if batch.is_graph)
        self.arrays = self._read_by(arrays.ArrayReader)
        self.workers = self._read_by(loaders.WorkerReader)  # DataLoaders' iterators
        self.modules = self.where(models.is_module)
        self.optimizers = self.where(models.is_optimizer)
        self.user_mask = self.heap.mask_of(*USER)
        self.user_nodes = {root.node for root in self.heap.roots if root.owner.kind in USER}
        self._leftovers = self.heap.cut_of(owner for owner in self.heap.owners if owner.kind in LEFTOVER)

    def _walk(self, purpose: Purpose) -> Walk:
        """Forwards and backwards. It sets `heap`, `subject` and `lenders`."""
        scope = self.scope
        walk, self.subject = walk_forward(scope, self.history, self.settings, self.ram.left(), purpose)
        backward = BackwardWalk(walk, scope.namespaces(), [id(scope.caller)])
        pinned = backward.explain(thresholds.WORTH_EXPLAINING, self.subject)
        self.lenders = backward.lenders  # from a node to the node whose memory it borrows
        extents = {node: extent for node, extent in walk.extents.items() if node not in self.lenders}
        readable = tensors.loaded_torch() is not None and tensors.calibration().malloc_is_readable
        self.heap = Heap(walk, host.resolve(extents, readable), pinned, self.subject)
        return walk

    def close(self) -> None:
        """Let go of every object, even though a variable or a traceback may still have the snapshot."""
        vars(self).clear()

    @cached_property
    def ledgers(self) -> dict[str, Ledger]:
        found = backends.ledgers(self.heap.buffers.values())
        found["cpu"].imported = self.history.imported_bytes()
        return found

    @cached_property
    def unmeasured(self) -> set[int]:
        """The opaque objects whose size is unknown."""
        measured = (node for node in self.opaque if id(self.objects[node]) in self.history.births.measured)
        return self.opaque - self.heap.below(measured)

    @cached_property
    def unsaveable(self) -> set[int]:
        """The native objects with memory that undo is known to be unable to save."""
        heap, objects = self.heap, self.objects
        with_readers = (node for node, reader in heap.readers.items() if reader.has_allocations)
        sized = (
            n for n in self.opaque if n in heap.readers or id(objects[n]) in self.history.births.measured
        )
        natives = {*sized, *with_readers} & heap.masks.keys()

        def can_be_saved(node: int) -> bool:
            if node in self.workers:  # A loader with persistent workers starts new ones when it needs them.
                return node not in heap.roots_at and loaders.is_persistent(objects[node])
            if (known := libraries.can_pickle(objects[node])) is not None:
                return known
            owners = (self.paths.dict_owner(parent) for parent in heap.parents[node])
            holders = (objects[each] for each in (*heap.parents[node], *owners) if each is not None)
            wrappers = (each for each in holders if not stdlib.is_pythons(type(each)))
            return any(map(stdlib.has_pickling, (objects[node], *wrappers)))

        found = {node for node in natives if not can_be_saved(node)}
        return found - heap.below(node for node in heap.above(found) if libraries.can_pickle(objects[node]))

    def room(self, device: str) -> int | None:
        return self.ram.limits()[0].room if device == "cpu" else backends.room(device)

    def is_a(self, node: int, classes: type | tuple[type, ...]) -> bool:
        return safe_access.is_a(self.objects[node], classes)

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

    def kid_in(self, node: int, among: set[int]) -> int | None:
        return next((kid for kid in self.heap.kids[node] if kid in among), None)

    def parents_of(self, nodes: Iterable[int]) -> list[int]:
        return [parent for node in nodes for parent in self.heap.parents[node]]

    def buffers_of(self, nodes: Iterable[int]) -> set[int]:
        """The buffers that hold these tensors' own values."""
        storages = (kid for node in nodes for kid in self.heap.kids[node] if kid in self.storages)
        return {self.lenders.get(node, node) for node in storages} & self.heap.buffers.keys()

    def own_buffers(self, node: int) -> set[int]:
        """The buffers that a node leads to, other than by way of its class."""
        classes = self.where(lambda obj: safe_access.is_a(obj, type)) - {node}
        return self.heap.below([node], avoid=classes) & self.heap.buffers.keys()

    @cached_property
    def buffers_by_owner(self) -> dict[Owner, list[int]]:
        """The buffers that each owner reaches."""
        found: dict[Owner, list[int]] = defaultdict(list)
        for mask, nodes in self.heap.buffers_by_mask.items():
            for owner in self.heap.owners_in(mask):
                found[owner] += nodes
        return found

    def fingerprint(self, buffers: Collection[int], places: Iterable[str]) -> Fingerprint:
        serials = frozenset(self.births[node].serial for node in buffers)
        return Fingerprint(serials, self.heap.count(buffers), frozenset(places))

    def sizes_by_serial(self, nodes: Iterable[int]) -> Counter[int]:
        """The parts of a container's Python data share one serial."""
        sizes: Counter[int] = Counter()
        for node in nodes:
            sizes[self.births[node].serial] += self.heap.buffers[node].nbytes
        return sizes

    def weights(self, module: int) -> set[int]:
        if module not in self._weights:
            self._weights[module] = self.nodes(models.state(self.objects[module]).values())
        return set(self._weights[module])

    def trained_by(self, optimizer: int) -> set[int]:
        return self.nodes(models.trained_by(self.objects[optimizer]))

    def schedulers_of(self, optimizers: Iterable[int]) -> set[int]:
        return self.where(models.is_scheduler) & self.heap.above(optimizers)

    def module_tables(self, attributes: Collection[str]) -> set[int]:
        """The dicts that any module has under one of these names, such as `_forward_hooks`."""
        modules = (self.objects[node] for node in self.modules)
        return self.nodes(safe_access.attribute(module, name) for module in modules for name in attributes)

    @cached_property
    def models(self) -> set[int]:
        """The modules that are not part of another."""
        parts = (child for node in self.modules for child in models.children(self.objects[node]))
        return self.modules - self.nodes(parts)

    @cached_property
    def roles(self) -> dict[int, str]:
        """What each buffer is for. A buffer with several roles gets the one that is assigned last."""
        heap, objects = self.heap, self.objects
        starts = [r.node for r in heap.roots if r.owner.kind is not Kind.NATIVE or r.node not in self.tensors]
        outside_graphs = heap.below([*starts, *heap.garbage_tops], avoid=self.graph_nodes)
        roles = {
            n: (objects[n] if type(objects[n]) is Allocation else heap.readers[n]).noun for n in heap.buffers
        }
        saved = (heap.below(self.graph_nodes) - outside_graphs) & roles.keys()
        roles.update(dict.fromkeys(saved, SAVED_FOR_BACKWARD))
        state = (tensor for node in self.optimizers for _, tensor in models.optimizer_state(objects[node]))
        weights = self.nodes(t for node in self.modules for _, t in models.own_state(objects[node]))
        weights |= self.where(models.is_parameter)
        gradients = self.nodes(tensors.grad(objects[node]) for node in weights)
        roles.update(dict.fromkeys(self.buffers_of(self.nodes(state)), "optimizer state"))
        roles.update(dict.fromkeys(self.buffers_of(gradients), "gradients"))
        roles.update(dict.fromkeys(self.buffers_of(weights), "weights"))
        return roles

    def describe(self, node: int) -> str:
        """'float32 tensor 64x10', 'list of 12', or the name of the class."""
        described = (library.describe(self.objects[node]) for library in libraries.imported())
        return libraries.first(described) or self.heap.title(node)

    def is_named(self, node: int) -> bool:
        """Whether one of the user's names leads to it."""
        return bool(self.heap.masks.get(node, 0) & self.user_mask)

    def users_of(self, nodes: Iterable[int]) -> list[Owner]:
        return [owner for owner in self.heap.owners_of(nodes) if owner.kind in USER]

    def names_of(self, nodes: Iterable[int]) -> list[str]:
        """The user's variables that lead to one of `nodes`."""
        return names(self.users_of(nodes))

    def named(self, nodes: Iterable[int]) -> list[int]:
        """Those that one of the user's variables leads to, in the order in which they were found."""
        return sorted(filter(self.is_named, nodes))

    def node_of(self, owner: Owner) -> int:
        return self.heap.roots_of[owner][0].node

    def idle(self, nodes: Iterable[int]) -> int:
        """For how many cells none of the names that lead to `nodes` has been used."""
        return min((self.history.idle(owner.name) for owner in self.users_of(nodes)), default=0)

    def used_after(self, holders: list[str], dropped: DroppedName) -> bool:
        """Whether one of these names took the memory over, or has been used since the name was dropped."""
        usages = self.history.names
        last_uses = (usages[name].used_in or 0 for name in holders if name in usages)
        return not dropped.new_holders.isdisjoint(holders) or max(last_uses, default=0) > (dropped.cell or 0)

    def dead_with_leftovers(self, cut: Cut) -> set[int]:
        """What dies with `cut`, if output history and tracebacks let go as well."""
        return self.heap.dead_after(Cut.join(cut, self._leftovers))

    def would_free(self, cut: Cut) -> set[int]:
        """The buffers that then die for certain, and that are in no finding yet."""
        return self.heap.certain_buffers(self.dead_with_leftovers(cut)) - self.claimed

    def matters(self, nodes: Iterable[int]) -> bool:
        """Whether the unclaimed buffers among `nodes` reach the threshold."""
        return self.heap.size(set(nodes) - self.claimed) >= max(1, self.threshold)

    def group(self, cuts: Mapping[Key, Cut]) -> list[tuple[list[Key], set[int]]]:
        """Sort `cuts` into groups that must go together, each with the buffers that it would free."""
        heap, everything = self.heap, Cut.join(*cuts.values())
        dying = self.dead_with_leftovers(everything) if cuts else set()
        outside = set(self.parents_of(dying)) - dying
        # Two cuts belong together if they are connected through nodes that die and lead to a freed buffer.
        pending = heap.above(heap.certain_buffers(dying) - self.claimed, avoid=outside)
        keys_at: dict[int, list[Key]] = defaultdict(list)
        starts = {}
        for key, cut in cuts.items():
            starts[key] = pending.intersection(cut.targets)
            for node in starts[key]:
                keys_at[node].append(key)
        groups, done = [], set()
        for first in cuts:
            keys, members, waiting = [], set(), list(starts[first] & pending)
            while waiting:
                node = waiting.pop()
                if node in pending:
                    pending.remove(node)
                    members.add(node)
                    waiting += heap.kids[node] + heap.parents[node]
                    for key in keys_at.get(node, ()):
                        if key not in done:
                            done.add(key)
                            keys.append(key)
                            waiting += starts[key]
            if keys:
                groups.append((keys, heap.certain_buffers(members) - self.claimed))
        return groups

    @cached_property
    def outside_training(self) -> set[int]:
        """The nodes in use that can be reached without passing an optimizer or an autograd graph."""
        roots = self.heap.roots
        starts = [root.node for root in roots if root.owner.kind not in (*LEFTOVER, Kind.CYCLE, Kind.NATIVE)]
        # A TorchScript module holds its parameters in C++.
        starts += (r.node for r in roots if r.owner.kind is Kind.NATIVE and r.node in self.tensors)
        return self.heap.below(starts, avoid=self.optimizers | self.graph_nodes)

    def is_part_of_a_model(self, node: int) -> bool:
        """Whether a model that the user has kept has it, as with a backbone under a new head."""
        dropped = set(map(self.survivor_of, self.history.dropped_names)) - self.user_nodes
        for model in (self.models & self.outside_training) - dropped:
            for _, module in models.submodules(self.objects[model]):
                tables = (models.table(module, table) for table in models.MEMBER_TABLES)
                if any(each is self.objects[node] for pairs in tables for _, each in pairs):
                    return True
        return False

    @cached_property
    def results(self) -> set[int]:
        """The user's tensors that have an autograd graph, and the batches of items that have such tensors."""
        visible = self.heap.below(self.user_nodes, avoid=self.graph_nodes)
        items = {node for node, batch in self.heap.batches.items() if batch.places}
        return {
            node
            for node in (self.tensors | items) & visible
            if self.kid_in(node, self.graph_nodes) is not None and self.is_held_directly(node, visible)
        }

    @cached_property
    def trained(self) -> set[int]:
        """The tensors that one of the user's optimizers updates."""
        return set[int]().union(*map(self.trained_by, filter(self.is_named, self.optimizers)))

    def is_view_edge(self, parent: int, child: int) -> bool:
        """Whether `parent` holds `child` because its own values lie in the child's memory."""
        is_data = parent in self.heap.readers and parent not in self.graph_nodes
        return is_data and self.paths.steps(parent, child)[0][0] in ("", tensors.BASE_STEP, ".base")

    def is_held_directly(self, node: int, within: Collection[int]) -> bool:
        """Whether a name, or a node among `within`, holds it other than as the base of a view."""
        parents = (parent for parent in self.heap.parents[node] if parent in within)
        return node in self.user_nodes or not all(self.is_view_edge(parent, node) for parent in parents)

    def usages(self, nodes: Iterable[int]) -> list[NameHistory]:
        known = self.history.names
        return [known[name] for name in self.names_of(nodes) if name in known]

    def cells_that_made(self, nodes: Iterable[int]) -> set[int]:
        """The cells known to have made more than a negligible part of these buffers."""
        made: dict[int | None, int] = defaultdict(int)
        for node in nodes:
            if node in self.heap.buffers:
                made[self.births[node].cell] += self.heap.buffers[node].nbytes
        total = sum(made.values())
        least = thresholds.CELL_SHARE * total / max(1, len(made))
        return {cell for cell, nbytes in made.items() if cell is not None and nbytes >= least}

    def cells_that_added_to(self, nodes: Iterable[int]) -> set[int]:
        """The cells that grew these containers, where they were too long to record each item's cell."""
        return set[int]().union(*(self._additions.get(node, ()) for node in nodes))

    @cached_property
    def _additions(self) -> dict[int, tuple[int, ...]]:
        known = (each for usage in self.history.names.values() for each in usage.lengths.items())
        return {self.heap.index[key]: cells for key, (_, cells) in known if key in self.heap.index}

    def survivor_of(self, dropped: DroppedName) -> int | None:
        """The node of the object that a name used to have, if that is still alive."""
        value = dropped.value
        node = self.heap.index.get(value.identity)
        if node is None or node not in self.heap.masks:
            return None
        if value.watch is not None:
            return node if value.watch() is self.objects[node] else None
        same_type = safe_access.type_name(self.objects[node]) == value.type_name
        return node if same_type and self.remains_of(dropped) & self.heap.below([node]) else None

    def remains_of(self, dropped: DroppedName) -> set[int]:
        """The buffers that a name used to reach, and that are still here."""
        return {node for serial in dropped.value.serials for node in self._by_serial.get(serial, ())}

    @cached_property
    def _by_serial(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = defaultdict(list)
        for node, birth in self.births.items():
            found[birth.serial].append(self.lenders.get(node, node))
        return found

    def dropped_name_behind(self, buffers: set[int], role: str | None = None) -> DroppedName | None:
        """The deletion that best explains why the user expects these buffers to be gone."""
        overlaps = [
            (self.heap.size(self.remains_of(dropped) & buffers), dropped)
            for dropped in reversed(self.history.dropped_names)
            if role in (None, dropped.value.role) or (role == "model" and dropped.value.has_model)
        ]
        least = thresholds.DROPPED_NAME_SHARE * max(1, self.heap.size(buffers))
        enough = [pair for pair in overlaps if pair[0] >= least]
        best = max(
            enough, key=lambda pair: (pair[1].value.role == "model", pair[1].deleted, pair[0]), default=None
        )
        return best[1] if best else None

    def dropped_note(self, buffers: set[int]) -> str:
        """A sentence about the deletion that should have freed these buffers. See `how_it_was_dropped`."""
        return how_it_was_dropped(self.dropped_name_behind(buffers))


def how_it_was_dropped(dropped: DroppedName | None) -> str:
    """A sentence to append to a summary, with a space in front, or an empty string."""
    if dropped is None:
        return ""
    where = "" if dropped.cell is None else f" in cell {dropped.cell}"
    if dropped.in_panel:
        return f" You freed `{dropped.name}` in the panel."
    return f" You {'deleted' if dropped.deleted else 'replaced'} `{dropped.name}`{where}."
