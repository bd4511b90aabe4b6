"""The ways to free memory. An `Action` is a label and a list of changes, and a `Change` is one edit.

Each change says which references it removes (its `Cut`) before it is made. The size of a finding and the
prediction of a cleanup both follow from that cut. A change that drops a value must have the `Restore` records
that undo it, or say what it `loses`. From those, `losses` works out whether an action is lossless. A change
can also write itself as `code`, which becomes the `fix` of a finding.

A rule gives its own action, built from `changes` and `remedies`. The actions in `registry` are offered for
the findings of every rule.
"""

from __future__ import annotations

import itertools
import types
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbmem.actions.code import Lines, join, together
from nbmem.analysis import Snapshot
from nbmem.heap import LEFTOVER, Cut, Kind, safe_access
from nbmem.heap.safe_access import ATOMS, is_a, is_exactly
from nbmem.heap.slots import MISSING, Slot
from nbmem.libraries.torch import tensors

GRAPHS, TRACEBACK = "the autograd graphs", "the traceback"


@dataclass
class Restore:
    """A value that undo binds to a new name. Subclasses put it in its old place, if that is still free."""

    label: str
    value: Any

    def values(self) -> Iterable[Any]:
        return [self.value]

    def place(self) -> Any:
        """The container that it goes back into."""
        return None

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        """Returns what to tell the user, if anything."""
        label = unicodedata.normalize("NFKC", self.label)  # Python does this to the names that are typed.
        words = "".join(c if c != "_" and f"_{c}".isidentifier() else " " for c in label).split()
        stem = "recovered_" + "_".join(words)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in namespace)
        namespace[name] = self.value
        return name

    def _put_under_new_name(self, namespace: dict[str, Any]) -> str:
        return f"{Restore.put_back(self, namespace)} (because {self.label} has a new value)"


@dataclass(eq=False)
class Change:
    cut: Cut
    apply: Callable[[], object]
    restores: list[Restore] = field(default_factory=list)
    allocates: dict[str, int] = field(default_factory=dict)  # for copies, by device
    loses: str = ""  # what it drops that undo cannot put back
    code: Callable[[], Lines] = lambda: None  # See `code`. Few changes are shown, so it is written on demand.


@dataclass(eq=False)
class Action:
    label: str
    changes: list[Change]
    code: str | None = None  # The same as Python. Unless a rule gives it, `code_of` writes it.
    lossless: bool = field(default=True, init=False)  # `diagnose` works it out with `losses`.

    @classmethod
    def offer(cls, snapshot: Snapshot, buffers: set[int]) -> Action | None:
        """For a subclass in the registry: the action that frees a finding's buffers, if it applies."""
        return None


def cut_of(changes: Iterable[Change]) -> Cut:
    return Cut.join(*(change.cut for change in changes))


def code_of(snapshot: Snapshot, changes: list[Change]) -> str | None:
    """Python that makes the same cut as the changes, or None if one of them cannot be written."""
    lines = together(change.code() for change in changes)
    if not lines:
        return None
    return join(lines, snapshot.scope.namespace, snapshot.heap.needs_collection(cut_of(changes)))


def places_of(changes: Iterable[Change]) -> set[str]:
    """The paths that the changes edit. Outputs move from `_` to `__`, so leftovers count by their kind."""
    places = set()
    for change in changes:
        for root in change.cut.roots:
            if root.owner.kind is not Kind.UNDO:
                places.add(root.owner.kind.name if root.owner.kind in LEFTOVER else root.path)
        if not change.cut.roots:
            places.update(restore.label for restore in change.restores if restore.label)
    return places


def saved_nodes(snapshot: Snapshot, restores: Iterable[Restore]) -> set[int]:
    """What the restores lead to. Frames, autograd graphs and worker processes are left out."""
    values = snapshot.nodes(value for restore in restores for value in restore.values())
    frames = snapshot.where(lambda obj: type(obj) is types.FrameType)
    left_out = frames | snapshot.graph_nodes | (snapshot.workers - snapshot.unsaveable)
    return snapshot.heap.below(values, avoid=left_out)


def give_up_undo_where_impossible(snapshot: Snapshot, changes: list[Change], dying: set[int]) -> bool:
    """A change whose value cannot be saved says that it loses it. Returns whether there is one."""
    lost, found = snapshot.unsaveable & dying, False
    for change in changes if lost else ():
        if not lost.isdisjoint(saved_nodes(snapshot, change.restores)):
            first = min(lost & snapshot.heap.below(change.cut.targets), default=min(lost))
            change.restores, change.loses, found = [], snapshot.paths.variable(first), True
    return found


def losses(snapshot: Snapshot, changes: list[Change], dying: set[int]) -> list[str]:
    """What undo could not bring back after these changes. A graph that dies is never saved."""
    restores = (each for change in changes for each in change.restores)
    values = snapshot.nodes(value for each in restores for value in each.values())
    batches = snapshot.heap.batches.keys() - snapshot.graph_nodes
    values |= batches.intersection(cut_of(change for change in changes if change.restores).targets)
    saved = snapshot.heap.below(values, avoid=snapshot.graph_nodes) & (snapshot.tensors | batches) & dying
    has_graphs = any(snapshot.kid_in(node, snapshot.graph_nodes) is not None for node in saved)
    found = [*(change.loses for change in changes), GRAPHS if has_graphs else ""]
    return list(dict.fromkeys(filter(None, found)))


@dataclass
class IntoSlot(Restore):
    slot: Slot
    was_deleted: bool  # or else set to None
    quiet: bool = False

    def place(self) -> Any:
        return self.slot.container

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        current = self.slot.read()
        left_by_cleanup = MISSING if self.was_deleted else None
        if current is self.value or current is left_by_cleanup or self._is_blanked_copy(current):
            self.slot.write(self.value)
            return None if self.quiet else self.label
        return None if self.quiet else self._put_under_new_name(namespace)

    def _is_blanked_copy(self, current: Any) -> bool:
        """Whether `current` is the copy of a tuple that cleanup left, with None for some of its items."""
        if not is_a(self.value, tuple) or type(current) is not type(self.value):
            return False
        pairs = itertools.zip_longest(current, self.value, fillvalue=MISSING)
        plain = (int, float, str, bytes, tuple)  # These are saved by value, so they lose their identity.
        return all(new is None or new is old or (is_exactly(new, plain) and new == old) for new, old in pairs)


@dataclass
class IntoUnderscore(Restore):
    """Goes back into `_`, `__` or `___`, unless that has a newer output."""

    quiet: bool

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        shell = safe_access.loaded("IPython.core.getipython", "get_ipython")()
        if self.label in namespace:
            return None if self.quiet else self._put_under_new_name(namespace)
        # IPython stops updating them unless its three copies stay the same object.
        shell.push({self.label: self.value}, interactive=False)
        setattr(shell.displayhook, self.label, self.value)
        return None if self.quiet else self.label


@dataclass
class IntoContainer(Restore):
    """`value` is a list of items."""

    places: Sequence[Any]  # the key or the position of each
    container: Any
    keys: list[Any]  # of a dict, in their order

    def place(self) -> Any:
        return self.container

    def values(self) -> Iterable[Any]:
        return itertools.chain(self.value, self.keys)

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        if is_a(self.container, set):
            self.container.update(self.value)
            return self.label
        left = self._into_dict() if is_a(self.container, dict) else self._into_sequence()
        if not left:
            return self.label
        return f"{self.label}, with some entries in {Restore(self.label, left).put_back(namespace)}"

    def _into_dict(self) -> dict[Any, Any]:
        """Returns the entries whose keys have new values."""
        container, old = self.container, set(self.keys)
        pairs = zip(self.places, self.value, strict=True)
        taken = {key: item for key, item in pairs if container.setdefault(key, item) is not item}
        for key in [*self.keys, *(key for key in container if key not in old)]:  # Hooks run in this order.
            slot = Slot(container, key)
            if (item := slot.read()) is not MISSING:
                slot.delete()
                slot.write(item)
        return taken

    def _into_sequence(self) -> list[Any]:
        """Returns the oldest items, which a bounded deque would have dropped by now."""
        container, present = self.container, set(map(id, self.container))
        pairs = zip(self.places, self.value, strict=True)
        absent = [(at, item) for at, item in pairs if id(item) not in present or is_exactly(item, ATOMS)]
        most = container.maxlen if is_a(container, deque) else None
        excess = 0 if most is None else max(0, len(container) + len(absent) - most)
        for position, item in absent[excess:]:
            container.insert(max(0, position - excess), item)
        return [item for _, item in absent[:excess]]


@dataclass
class IntoGradient(Restore):
    parameter: Any

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        # A newer gradient, or a parameter that has moved since, makes the old one meaningless.
        fits = all(getattr(self.parameter, n) == getattr(self.value, n) for n in ("device", "dtype", "shape"))
        if tensors.grad(self.parameter) is not None or not fits:
            return None
        self.parameter.grad = self.value
        return self.label
