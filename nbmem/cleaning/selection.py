"""Of the objects that a cleanup lets die, which go to disk, and which stay in memory for undo.

What is large goes to disk, with all that leads to it. Small things stay, since the very same object is the
best copy of a lock or an open file. An object whose death would do something stays too, but gives up its
large parts.
"""

from __future__ import annotations

import gc
import types
import weakref
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from nbmem.actions import changes
from nbmem.actions.changes import Change
from nbmem.adapters import native
from nbmem.adapters.inventory import Inventory
from nbmem.cleaning import rebuild
from nbmem.errors import CannotSave
from nbmem.heap import inert, origin
from nbmem.heap.walk import reach
from nbmem.wording import KIB

_LARGE = 256 * KIB  # of Python objects
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


class Selection:
    def __init__(self, inventory: Inventory, dying: set[int]) -> None:
        self._inventory, self._heap, self.dying = inventory, inventory.heap, dying
        heap, objects = self._heap, inventory.objects
        classes = {id(cls): cls for cls in map(type, map(objects.__getitem__, dying))}
        native_classes = {key for key, cls in classes.items() if native.is_native(cls)}
        self.natives = {node for node in dying if id(type(objects[node])) in native_classes}
        with_bytes = (node for node in dying if node in heap.buffers and heap.buffers[node].nbytes)
        self.above_buffers = self._above([*with_bytes, *(inventory.modules & dying)])
        self.above_natives = self._above(self.natives)
        self.large = self.above_buffers | self.above_natives
        self.large |= self._above(self._large_python_objects())

    def _above(self, nodes: Collection[int]) -> set[int]:
        """These, and the dying nodes that lead to them, strongly or through a weak reference."""
        found, waiting = set(nodes), list(nodes)
        while waiting:
            node = waiting.pop()
            watches = self._inventory.nodes(plain_watches(self._heap.objects[node]))
            above = (self.dying.intersection(self._heap.parents[node]) | watches) - found
            found |= above
            waiting += above
        return found

    def _large_python_objects(self) -> list[int]:
        """Many small objects can add up, so each counts with what it is the first to lead to."""
        heap, sizes = self._heap, dict[int, int]()
        order, first_parent = [], {}
        for top in sorted(self.dying - self.large):
            waiting = [] if top in sizes else [top]
            sizes.setdefault(top, 0)
            for node in waiting:
                order.append(node)
                for kid in heap.kids[node]:
                    if kid not in sizes and kid in self.dying and kid not in self.large:
                        sizes[kid], first_parent[kid] = 0, node
                        waiting.append(kid)
        for node in reversed(order):
            sizes[node] += self._own_size(heap.objects[node])
            if node in first_parent:
                sizes[first_parent[node]] += sizes[node]
        return [node for node in order if sizes[node] >= _LARGE]

    def _own_size(self, obj: Any, depth: int = 3) -> int:
        """With the plain data in it, which the walk has no nodes for. A long container is sampled."""
        if inert.is_a(obj, (type, types.FunctionType, types.FrameType, types.ModuleType)):
            return 0
        parts = obj if inert.is_exactly(obj, (list, tuple)) else gc.get_referents(obj) if depth else ()
        step = 1 + len(parts) // 32 | 1
        unwalked = (part for part in parts[::step] if id(part) not in self._heap.index)
        plain = (part for part in unwalked if depth and id(part) not in self._heap.boundaries)
        return native.size(obj) + step * sum(self._own_size(part, depth - 1) for part in plain)

    def written(self) -> set[int]:
        """The large, and the small that can be copied if there are many of them. The rest stays."""
        heap, small = self._heap, self.dying - self.large
        if sum(self._own_size(heap.objects[node]) for node in small) < _LARGE:
            return self.large
        # What a staying object refers to must stay as well, or undo would make two of it.
        irreplaceable = (node for node in small if not _can_be_copied(heap.objects[node]))
        return self.dying - reach(irreplaceable, heap.kids, avoid=self.large) | self.large

    def pickles_itself(self, node: int) -> bool:
        """Whether it is a native object, or a library's wrapper of one, that holds no tensor or array."""
        obj = self._heap.objects[node]
        if node in self.above_buffers or node not in self.large:
            return False
        parts = self._inventory.nodes(inert.instance_vars(obj).values()) if has_pickling(obj) else set()
        return node in self.natives or not self.natives.isdisjoint(parts)

    def emptying(self, saved: set[int], label: str) -> tuple[list[Change], set[int]]:
        """For objects that must not die: the changes that take their large parts out, and their nodes."""
        heap, made, staying = self._heap, list[Change](), set[int]()
        for node in sorted(self.large & self.dying & saved):
            reason = self._why_it_must_stay(node)
            if reason is None:
                continue
            variables = self._inventory.nodes([inert.instance_vars(heap.objects[node])]) & set(
                heap.kids[node]
            )
            holders = {node, *variables}
            edges = {
                (each, kid) for each in holders for kid in heap.kids[each] if kid in self.large - holders
            }
            blanks = [changes.blank_edge(self._inventory, *edge, label, quiet=True) for edge in sorted(edges)]
            if node in heap.readers or not all(blanks) or not blanks:
                raise CannotSave(f"freeing a {heap.title(node)} would {reason}, which undo cannot take back")
            made += filter(None, blanks)
            staying |= holders
        return made, staying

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
        if is_hook_table and any(
            self._heap.index.get(id(ref)) not in self.dying for ref in plain_watches(obj)
        ):
            return "cut off a hook's handle"
        return None


def plain_watches(obj: object) -> list[Any]:
    """The weak references to `obj` that do nothing when it dies."""
    return [
        ref
        for ref in weakref.getweakrefs(obj)
        if (type(ref) is weakref.ref and ref.__callback__ is None)
        or inert.is_exactly(ref, weakref.ProxyTypes)
    ]


def has_pickling(obj: object) -> bool:
    """Whether a library says how to pickle it. The user's own `__getstate__` may leave things out."""
    classes = (cls for cls in inert.class_mro(type(obj)) if cls is not object)
    defining = [cls for cls in classes if not inert.class_vars(cls).keys().isdisjoint(_PICKLING)]
    return bool(defining) and not origin.is_users_class(defining[0])


def _has_del(obj: object) -> bool:
    found = (inert.class_vars(cls).get("__del__") for cls in inert.class_mro(type(obj)))
    return any(type(each) is types.FunctionType for each in found)


def _is_torchs(function: object) -> bool:
    function = function.__func__ if type(function) is types.MethodType else function
    return type(function) is types.FunctionType and str(function.__module__).partition(".")[0] == "torch"


def _can_be_copied(obj: object) -> bool:
    # Tracking watches each named object, with `id` for a callback.
    is_watched = any(
        type(ref) is not weakref.ref or ref.__callback__ is not id for ref in weakref.getweakrefs(obj)
    )
    return rebuild.has_recipe(obj) and not is_watched and not _has_del(obj)
