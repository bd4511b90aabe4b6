"""Of the objects that a cleanup lets die, which go to disk, and which stay in memory for undo.

What is large goes to disk, with all that leads to it. Small things stay in memory, since a lock or an open
file cannot be copied. An object whose death has side effects stays too, but its large parts are taken out.

A native object is one whose memory nbmem cannot look into, such as a FAISS index.
"""

from __future__ import annotations

import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection
from typing import Any

from nbmem.actions import GRAPHS, Change, Restore, changes, cut_of
from nbmem.analysis import Snapshot
from nbmem.errors import CannotSave
from nbmem.heap import frames, python_data, safe_access
from nbmem.heap.safe_access import CODE_TYPES, instance_vars, is_a, is_exactly
from nbmem.libraries import registry as libraries
from nbmem.libraries import stdlib
from nbmem.libraries.stdlib import has_pickling
from nbmem.libraries.torch import models

_COPYABLE_BASES = (OrderedDict, defaultdict, dict, list, set, deque, tuple, types.SimpleNamespace, object)


class Selection:
    """`large` are the `dying` nodes that lead to a buffer, a module or a native object."""

    def __init__(self, snapshot: Snapshot, dying: set[int]) -> None:
        self._snapshot, self._heap, self.dying = snapshot, snapshot.heap, dying
        heap, objects = self._heap, snapshot.objects
        classes = {id(cls): cls for cls in map(type, map(objects.__getitem__, dying))}
        native_classes = {key for key, cls in classes.items() if stdlib.is_native(cls)}
        self.natives = {node for node in dying if id(type(objects[node])) in native_classes}
        with_bytes = {node for node in dying if node in heap.buffers and heap.buffers[node].nbytes}
        self.natives |= {
            node for node in dying if node in heap.readers and heap.readers[node].has_allocations
        }
        self._has_python_data = any(snapshot.roles[node] == python_data.NOUN for node in with_bytes)
        in_tensors = with_bytes & (snapshot.storages | snapshot.tensors | snapshot.arrays)
        self.above_tensors = self._above([*in_tensors, *(snapshot.modules & dying)])
        self.above_natives = self._above(self.natives)
        self.large = self.above_tensors | self.above_natives | self._above(with_bytes)

    def _above(self, nodes: Collection[int]) -> set[int]:
        """These, and the dying nodes that lead to them, strongly or through a weak reference."""
        found, waiting = set(nodes), list(nodes)
        while waiting:
            node = waiting.pop()
            refs = self._snapshot.nodes(plain_weakrefs(self._heap.objects[node]))
            above = (self.dying.intersection(self._heap.parents[node]) | refs) - found
            found |= above
            waiting += above
        return found

    def written(self) -> set[int]:
        """The nodes that go to disk: the large ones, and copyable small ones if those add up to much."""
        heap, small = self._heap, self.dying - self.large
        if not self._has_python_data:
            return self.large
        # What a staying object refers to must stay as well, or undo would make two of it.
        irreplaceable = (node for node in small if not _can_be_copied(heap.objects[node]))
        return (self.dying - heap.below(irreplaceable, avoid=self.large)) | self.large

    def pickles_itself(self, node: int) -> bool:
        """Whether its library says so, or it is a native object or its wrapper with no tensor or array."""
        obj = self._heap.objects[node]
        if node in self.large and libraries.can_pickle(obj):
            return True
        if node in self.above_tensors or node not in self.large:
            return False
        parts = self._snapshot.nodes(instance_vars(obj).values()) if has_pickling(obj) else set()
        return node in self.natives or not self.natives.isdisjoint(parts)

    def take_out_large_parts(self, saved: set[int], label: str) -> tuple[list[Change], set[int]]:
        """For objects that must not die: the changes that take their large parts out, and their nodes."""
        heap, removals, staying = self._heap, list[Change](), set[int]()
        whole = {node for node in self.above_natives & saved if libraries.can_pickle(heap.objects[node])}
        # A library's own pickling knows what to do about the finalizers inside its object.
        for node in sorted((self.large & self.dying & saved) - heap.below(whole)):
            reason = self._why_it_must_stay(node)
            if reason is None:
                continue
            its_dict = self._snapshot.nodes([instance_vars(heap.objects[node])]).intersection(heap.kids[node])
            holders = {node, *its_dict}
            parts = self.large - holders
            edges = {(holder, kid) for holder in holders for kid in heap.kids[holder] if kid in parts}
            blanks = [changes.blank_edge(self._snapshot, *edge, label, quiet=True) for edge in sorted(edges)]
            if node in heap.readers or not all(blanks) or not blanks:
                raise CannotSave(f"freeing a {heap.title(node)} would {reason}, which undo cannot take back")
            removals += filter(None, blanks)
            staying |= holders
        return removals, staying

    def _why_it_must_stay(self, node: int) -> str | None:
        obj = self._heap.objects[node]
        callbacks = (ref.__callback__ for ref in weakref.getweakrefs(obj) if type(ref) is weakref.ref)
        finalizers = (each.peek() for each in callbacks if type(each) is weakref.finalize)
        # torch has finalizers of its own, which only drop entries from its caches.
        if any(found and not _is_torchs(found[1]) for found in finalizers):
            return "run its weakref.finalize"
        if _has_del(obj) and not self.pickles_itself(node):
            return "run its __del__"
        is_hook_table = type(obj) is OrderedDict and all(type(key) is int for key in obj)
        handles = (self._heap.index.get(id(ref)) for ref in plain_weakrefs(obj)) if is_hook_table else ()
        if not self.dying.issuperset(handles):
            return "cut off a hook's handle"
        return None


def plain_weakrefs(obj: object) -> list[Any]:
    """The weak references to `obj` that do nothing when it dies."""
    return [
        ref
        for ref in weakref.getweakrefs(obj)
        if (type(ref) is weakref.ref and ref.__callback__ is None) or is_exactly(ref, weakref.ProxyTypes)
    ]


def has_recipe(obj: object) -> bool:
    """Whether `saving.recipe_for` can copy it."""
    base = stdlib.built_in_base(type(obj))
    is_code = is_exactly(obj, (types.FunctionType, types.CellType, types.MethodType))
    return is_code or is_a(obj, BaseException) or any(base is each for each in _COPYABLE_BASES)


def _has_del(obj: object) -> bool:
    found = (safe_access.class_vars(cls).get("__del__") for cls in safe_access.class_mro(type(obj)))
    return any(type(each) is types.FunctionType for each in found)


def _is_torchs(function: object) -> bool:
    function = function.__func__ if type(function) is types.MethodType else function
    return type(function) is types.FunctionType and str(function.__module__).partition(".")[0] == "torch"


def _can_be_copied(obj: object) -> bool:
    # Tracking has a weak reference to each named object, with `id` for a callback. Any other would break.
    refs = weakref.getweakrefs(obj)
    has_other_refs = any(type(ref) is not weakref.ref or ref.__callback__ is not id for ref in refs)
    return has_recipe(obj) and not has_other_refs and not _has_del(obj)


def recover_variables(
    snapshot: Snapshot, changes: list[Change], dying: set[int], saved: set[int]
) -> tuple[list[Restore], list[str]]:
    """Restores for the models, optimizers, schedulers and variables of user functions that would be lost.

    Also returns the names of those variables that cannot come back.
    """
    heap, objects = snapshot.heap, snapshot.objects
    dying_frames = sorted(node for node in dying if type(objects[node]) is types.FrameType)
    cut = cut_of(change for change in changes if change.loses not in ("", GRAPHS))
    lost = (heap.below(dying_frames + cut.targets) - saved) & dying
    if not lost:
        return [], []
    training = snapshot.models | snapshot.optimizers | snapshot.where(models.is_scheduler)
    labels = {node: heap.title(node).lower() for node in training & lost}
    unrecoverable = _unrecoverable(snapshot, lost)
    values, left_out = list[Restore](), list[str]()

    def rank(frame: types.FrameType) -> tuple[bool, int]:
        return frames.is_users_frame(frame), -len(list(frames.stack(frame)))

    # The last name wins: the user's functions over a library's, and of those the outermost.
    for frame in sorted(map(objects.__getitem__, dying_frames), key=rank):
        for name, value in frames.local_variables(frame).items():
            node = heap.index.get(id(value))
            if not name.isidentifier() or (name == "self" and (node in labels or node in snapshot.modules)):
                continue  # A generator expression has `.0`, and a layer comes back with its model.
            if node in labels:
                labels[node] = name
            elif not frames.is_users_frame(frame) or _is_not_worth_recovering(snapshot, value):
                continue
            elif node is None:
                values.insert(0, Restore(name, value))
            elif node in unrecoverable:
                left_out.append(name)
            elif node in lost:
                labels[node] = heap.title(node).lower() if name == "self" else name
    return [*(Restore(label, objects[node]) for node, label in sorted(labels.items())), *values], left_out


def _is_not_worth_recovering(snapshot: Snapshot, value: Any) -> bool:
    is_code = is_a(value, (*CODE_TYPES, types.MethodType))
    return value is None or is_code or id(value) in snapshot.heap.boundaries


def _unrecoverable(snapshot: Snapshot, lost: set[int]) -> set[int]:
    """Activations are no use without their graph, and one unsaveable iterator must not block the cleanup."""
    heap, objects = snapshot.heap, snapshot.objects
    with_graphs = (n for n in snapshot.tensors & lost if snapshot.kid_in(n, snapshot.graph_nodes) is not None)
    activations = {n for n in with_graphs if heap.size(snapshot.buffers_of([n])) >= snapshot.threshold}
    large = Selection(snapshot, lost).large - heap.readers.keys()
    unsaveable = {node for node in large if not _can_be_saved(objects[node])} | (snapshot.unsaveable & lost)
    alive = {parent for node in lost for parent in heap.parents[node]} - lost
    return activations | heap.above(unsaveable, avoid=alive)


def _can_be_saved(obj: object) -> bool:
    if is_a(obj, (types.FrameType, types.TracebackType)):
        return False
    return has_recipe(obj) or has_pickling(obj) or stdlib.is_native(type(obj))
