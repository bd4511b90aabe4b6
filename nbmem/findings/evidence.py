"""What every rule works from, and what it hands back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from nbmem import wording
from nbmem.actions.changes import GRAPHS, Change
from nbmem.adapters.inventory import Inventory
from nbmem.adapters.scan import Snapshot
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.terms import Cut
from nbmem.heap.walk import reach
from nbmem.history import History
from nbmem.names import Departure, Usage

USER = (Kind.NAME, Kind.LOCAL)
DISPOSABLE = (Kind.HISTORY, Kind.TRACEBACK, Kind.UNDO)  # what the safe cleanup may take
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Diagnosis:
    """A finding while it still has live objects. Without `buffers`, it is about what its changes free."""

    kind: str
    verdict: str
    subject: str  # with `kind` and its memory, its identity from one report to the next
    summary: str
    advice: str
    action: str = ""
    changes: list[Change] = field(default_factory=list)
    buffers: set[int] | None = None
    safe: bool = False
    stale: bool = False  # `%memclean --stale` takes it
    always_show: bool = False  # a bug as well as a leak, so its size does not matter
    heading_for: tuple[str, str, int] | None = None  # device, path and full size; shown at any size
    lossless: bool = field(default=True, init=False)  # `diagnose` derives it from the changes


def cut_of(changes: Iterable[Change]) -> Cut:
    return Cut.join(*(change.cut for change in changes))


def places_of(changes: Iterable[Change]) -> set[str]:
    """What the changes edit. Outputs move from `_` to `__`, so they and tracebacks count by their kind."""
    places = set()
    for change in changes:
        for root in change.cut.roots:
            if root.owner.kind is not Kind.UNDO:
                places.add(root.owner.kind.name if root.owner.kind in DISPOSABLE else root.path)
        if not change.cut.roots:
            places.update(restore.label for restore in change.restores if restore.label)
    return places


def names(owners: Iterable[Owner]) -> list[str]:
    return [owner.name for owner in owners]


class Evidence(Inventory):
    def __init__(
        self, snapshot: Snapshot, history: History, threshold: int, room: Callable[[str], int | None]
    ) -> None:
        """`room` gives the bytes that are left on a device."""
        super().__init__(snapshot)
        self.room = room
        self.history, self.threshold, self.paths = history, threshold, snapshot.paths
        self.claimed: set[int] = set()  # buffers that are in a finding already
        self.user_mask = self.heap.mask_of(*USER)
        self.user_nodes = {root.node for root in self.heap.roots if root.owner.kind in USER}
        self._disposable = self.heap.cut_of(owner for owner in self.heap.owners if owner.kind in DISPOSABLE)

    def is_named(self, node: int) -> bool:
        """Whether one of the user's names leads to it."""
        return bool(self.heap.masks.get(node, 0) & self.user_mask)

    def users_of(self, nodes: Iterable[int]) -> list[Owner]:
        return [owner for owner in self.heap.owners_of(nodes) if owner.kind in USER]

    def node_of(self, owner: Owner) -> int:
        return self.heap.roots_of[owner][0].node

    def idle(self, nodes: Iterable[int]) -> int:
        """For how many cells none of the names that lead to `nodes` has been used."""
        return min((self.history.idle(owner.name) for owner in self.users_of(nodes)), default=0)

    def used_after(self, holders: list[str], departure: Departure) -> bool:
        """Whether one of these names took the memory over, or has been used since: then it is wanted."""
        usages = self.history.names
        last_uses = (usages[name].used_in or 0 for name in holders if name in usages)
        return not departure.heirs.isdisjoint(holders) or max(last_uses, default=0) > (departure.cell or 0)

    def doomed(self, cut: Cut) -> set[int]:
        """What dies with `cut`, if output history and tracebacks let go as well."""
        return self.heap.doomed(Cut.join(cut, self._disposable))

    def freed(self, cut: Cut) -> set[int]:
        return self.heap.sure(self.doomed(cut)) - self.claimed

    def matters(self, nodes: Iterable[int]) -> bool:
        """Whether the unclaimed buffers among `nodes` reach the threshold."""
        return self.heap.size(set(nodes) - self.claimed) >= max(1, self.threshold)

    def reached_by(self, diagnosis: Diagnosis) -> set[int]:
        """The buffers that a diagnosis is about, and all that its changes lead to."""
        cut = cut_of(diagnosis.changes)
        below = self.heap.below(*(root.node for root in cut.roots), *(child for _, child in cut.edges))
        return (below & self.heap.buffers.keys()) | (diagnosis.buffers or set())

    def losses(self, changes: list[Change], doomed: set[int]) -> list[str]:
        """What undo could not bring back after these changes. A graph that dies is never saved."""
        values = self.nodes(
            value for change in changes for each in change.restores for value in each.values()
        )
        saved = reach(values, self.heap.kids, avoid=self.graph_nodes) & self.tensors & doomed
        has_graphs = any(self.kid_in(node, self.graph_nodes) is not None for node in saved)
        found = [*(change.loses for change in changes), GRAPHS if has_graphs else ""]
        return list(dict.fromkeys(filter(None, found)))

    def group(self, cuts: Mapping[Key, Cut]) -> list[tuple[list[Key], set[int]]]:
        """Sort `cuts` into groups that must go together, each with the buffers that it would free."""
        heap, everything = self.heap, Cut.join(*cuts.values())
        doomed = self.doomed(everything) if cuts else set()
        outside = {parent for node in doomed for parent in heap.parents[node]} - doomed
        useful = reach(heap.sure(doomed) - self.claimed, heap.parents, avoid=outside)
        keys_at: dict[int, list[Key]] = defaultdict(list)
        starts = {}
        for key, cut in cuts.items():
            starts[key] = useful.intersection([*(r.node for r in cut.roots), *(kid for _, kid in cut.edges)])
            for node in starts[key]:
                keys_at[node].append(key)
        groups, done = [], set()
        for first in cuts:
            keys, members, waiting = [], set(), list(starts[first] & useful)
            while waiting:
                node = waiting.pop()
                if node in useful:
                    useful.remove(node)
                    members.add(node)
                    waiting += heap.kids[node] + heap.parents[node]
                    for key in keys_at.get(node, ()):
                        if key not in done:
                            done.add(key)
                            keys.append(key)
                            waiting += starts[key]
            if keys:
                groups.append((keys, heap.sure(members) - self.claimed))
        return groups

    @cached_property
    def outside_training(self) -> set[int]:
        """What is in use by any way other than an optimizer or an autograd graph."""
        starts = [
            root.node
            for root in self.heap.roots
            if root.owner.kind not in (*DISPOSABLE, Kind.CYCLE, Kind.NATIVE)
        ]
        # A TorchScript module holds its parameters in C++.
        starts += (r.node for r in self.heap.roots if r.owner.kind is Kind.NATIVE and r.node in self.tensors)
        return reach(starts, self.heap.kids, avoid=self.optimizers | self.graph_nodes)

    @cached_property
    def results(self) -> set[int]:
        """The user's tensors that have an autograd graph."""
        visible = reach(self.user_nodes, self.heap.kids, avoid=self.graph_nodes)
        return {
            node
            for node in self.tensors & visible
            if self.kid_in(node, self.graph_nodes) is not None and self.is_held_directly(node, visible)
        }

    @cached_property
    def trained(self) -> set[int]:
        """The tensors that one of the user's optimizers updates."""
        return set[int]().union(*map(self.trained_by, filter(self.is_named, self.optimizers)))

    def is_view_edge(self, parent: int, child: int) -> bool:
        """Whether `parent` holds `child` because its own values lie in the child's memory."""
        is_data = parent in self.heap.readers and parent not in self.graph_nodes
        return is_data and self.paths.steps(parent, child)[0][0] in ("", "._base", ".base")

    def is_held_directly(self, node: int, within: Collection[int]) -> bool:
        """Whether it is more than just the base of a view."""
        parents = (parent for parent in self.heap.parents[node] if parent in within)
        return node in self.user_nodes or not all(self.is_view_edge(parent, node) for parent in parents)

    def usages(self, nodes: Iterable[int]) -> list[Usage]:
        known = self.history.names
        return [known[name] for name in names(self.users_of(nodes)) if name in known]

    def cells_that_made(self, nodes: Iterable[int]) -> set[int]:
        """The cells known to have made a fair part of these buffers."""
        made: dict[int | None, int] = defaultdict(int)
        for node in nodes:
            if node in self.heap.buffers:
                made[self.snapshot.births[node].cell] += self.heap.buffers[node].nbytes
        total = sum(made.values())
        return {
            cell for cell, nbytes in made.items() if cell is not None and nbytes * 50 * len(made) >= total
        }

    def cells_that_added_to(self, nodes: Iterable[int]) -> set[int]:
        """For containers that were too long for tracking to date their items."""
        return set[int]().union(*(self._additions.get(node, ()) for node in nodes))

    @cached_property
    def _additions(self) -> dict[int, tuple[int, ...]]:
        known = (each for usage in self.history.names.values() for each in usage.lengths.items())
        return {self.heap.index[key]: cells for key, (_, cells) in known if key in self.heap.index}

    def survivor_of(self, departure: Departure) -> int | None:
        """The node of the object that a name used to have, if that is still alive."""
        value = departure.value
        node = self.heap.index.get(value.identity)
        if node is None or node not in self.heap.masks:
            return None
        if value.watch is not None:
            return node if value.watch() is self.objects[node] else None
        same_type = inert.type_name(self.objects[node]) == value.type_name
        return node if same_type and self.remains_of(departure) & self.heap.below(node) else None

    def remains_of(self, departure: Departure) -> set[int]:
        """The buffers that a name used to reach, and that are still here."""
        return {self._by_serial[serial] for serial in departure.value.serials if serial in self._by_serial}

    @cached_property
    def _by_serial(self) -> dict[int, int]:
        lenders = self.snapshot.lenders
        return {birth.serial: lenders.get(node, node) for node, birth in self.snapshot.births.items()}

    def departure_behind(self, buffers: set[int], role: str | None = None) -> Departure | None:
        """The deletion that best explains why the user expects these buffers to be gone."""
        overlaps = [
            (self.heap.size(self.remains_of(departure) & buffers), departure)
            for departure in reversed(self.history.departures)
            if role in (None, departure.value.role) or (role == "model" and departure.value.has_model)
        ]
        enough = [pair for pair in overlaps if pair[0] * 10 >= max(1, self.heap.size(buffers))]
        return (
            max(enough, key=lambda pair: (pair[1].value.role == "model", pair[1].deleted, pair[0]))[1]
            if enough
            else None
        )


def told(departure: Departure | None) -> str:
    """A sentence of evidence with a space in front, or nothing."""
    if departure is None:
        return ""
    where = "" if departure.cell is None else f" in cell {departure.cell}"
    if departure.in_panel:
        return f" You freed `{departure.name}` in the panel."
    return f" You {'deleted' if departure.deleted else 'replaced'} `{departure.name}`{where}."


def verb(subjects: Collection[object], word: str) -> str:
    return word if len(subjects) > 1 else f"{word}s"


def holding(holders: list[str], word: str = "hold") -> str:
    """'`a` holds', or '`a` and `b` hold'."""
    return f"{wording.code(holders)} {verb(set(holders), word)}"
