"""The backward walk: from references that the audit cannot explain, up to whatever really holds them.

Each referrer joins the graph and is walked forwards, so one pass can explain a whole model. The climb ends at
a module, a library class or a running function. If it ends in a closed loop instead, that loop is garbage.
"""

from __future__ import annotations

import gc
import inspect
import sys
import threading
import time
import types
from collections import Counter, OrderedDict
from collections.abc import Collection
from itertools import accumulate
from typing import Any, NamedTuple

from nbmem.heap import census, frames, inert
from nbmem.heap.buffers import link_borrowers
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.slots import Slot, attribute_step
from nbmem.heap.walk import Walk, invert, is_parsed_source, reach

_MOST_PASSES = 40
_RECURRING = 3
_TOO_COMMON = (
    dict,
    list,
    tuple,
    set,
    type,
    OrderedDict,
    types.FunctionType,
    types.CellType,
    types.MethodType,
)
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Place(NamedTuple):
    """A namespace at which walks stop. Its entries are spelled `prefix.key`."""

    kind: Kind
    prefix: str
    variables: dict[str, Any]


class Climb:
    def __init__(self, walk: Walk, places: dict[int, Place], ignored: Collection[int]) -> None:
        self.walk = walk
        self.lenders: dict[int, int] = {}
        self._places = places  # by the id of the dict, and of the object that has it
        self._ignored = {id(walk.objects), id(inert.unlistable()), *ignored}
        self._rooted = {(id(root.slot.container), root.slot.key) for root in walk.roots if root.slot}
        self._passes_with: Counter[int] = Counter()  # by the id of a class
        self._class_names: dict[int, str] = {}  # by the id of the class's dict

    def explain(self, least_bytes: int, subject: int | None = None) -> dict[int, int]:
        """Climb while `least_bytes` or the `subject` depend on it. Returns what stays unexplained."""
        walk = self.walk
        unexplained, audited = walk.unexplained(), len(walk.objects)
        tried: set[int] = set()
        for _ in range(_MOST_PASSES):
            link_borrowers(walk, self.lenders, unexplained)
            frontier = self._frontier(
                {n for n, extra in unexplained.items() if extra} - tried, least_bytes, subject
            )
            if not frontier or walk.skipped or time.monotonic() > walk.deadline:
                break
            tried.update(frontier)
            self._add_running_frames(frontier)
            self._add_chains(frontier)
            self._add_referrers(frontier)
            unexplained = walk.unexplained([*unexplained, *range(audited, len(walk.objects))])
            audited = len(walk.objects)
        return {node: extra for node, extra in unexplained.items() if extra}

    def _frontier(self, open_nodes: set[int], least_bytes: int, subject: int | None) -> set[int]:
        walk = self.walk
        below = reach(open_nodes, walk.kids)
        # Leave out the smallest, up to `least_bytes` in all: libraries keep many tiny constants.
        sized = sorted((extent.nbytes, node) for node, extent in walk.extents.items() if node in below)
        totals = accumulate(nbytes for nbytes, _ in sized)
        targets = [node for (_, node), total in zip(sized, totals, strict=True) if total >= least_bytes]
        if subject in below:
            targets.append(subject)
        return open_nodes & reach(targets, invert(walk.kids)) if targets else set()

    def _add_chains(self, frontier: set[int]) -> None:
        """Frames and linked lists would take one pass for each link. When a class recurs, take all of it."""
        objects = self.walk.objects
        links = (objects[node] for node in frontier if node not in self.walk.readers)
        classes = {id(type(obj)): type(obj) for obj in links if not inert.is_exactly(obj, _TOO_COMMON)}
        self._passes_with.update(classes.keys())
        if recurring := {key: cls for key, cls in classes.items() if self._passes_with[key] == _RECURRING}:
            for obj in census.instances(recurring):
                self.walk.add(obj)

    def _add_running_frames(self, frontier: set[int]) -> None:
        walk, current = self.walk, threading.get_ident()
        names = {thread.ident: inert.attribute(thread, "_name") for thread in threading.enumerate()}
        for thread, frame in frames.running():
            # The collector may show a running generator's variables too, and they must not count twice.
            if id(frame) in self._ignored or frame.f_code.co_flags & _SUSPENDABLE:
                continue
            function = frame.f_code.co_name
            for name, value in frames.local_variables(frame).items():
                if walk.index.get(id(value)) not in frontier:
                    continue
                if thread == current:
                    owner = Owner(Kind.LOCAL, f"<{name} in {function}()>")
                    walk.add_root(owner, owner.name, value)
                else:
                    owner = Owner(Kind.THREAD, f"<thread {names.get(thread, thread)!r}>")
                    walk.add_root(owner, f"{owner.name} -> {name} in {function}()", value)

    def _add_referrers(self, frontier: set[int]) -> None:
        walk = self.walk
        targets = {id(walk.objects[node]) for node in frontier}
        for referrer in census.referrers([walk.objects[node] for node in frontier]):
            if id(referrer) in self._ignored:
                continue
            if place := self._place_of(referrer):
                self._add_roots(place, targets)
            elif (node := walk.index.get(id(referrer))) is None:
                walk.add(referrer, always=is_parsed_source(type(referrer)))
            elif node < len(walk.kids):
                self._add_skipped_edges(node, targets)
        walk.drain()

    def _add_skipped_edges(self, node: int, targets: set[int]) -> None:
        walk = self.walk
        actual = Counter(
            walk.index[key] for key in map(id, gc.get_referents(walk.objects[node])) if key in targets
        )
        for kid in (actual - Counter(walk.kids[node])).elements():
            walk.add_edge(node, kid)

    def _place_of(self, referrer: object) -> Place | None:
        if place := self._places.get(id(referrer)):
            return place
        if type(referrer) is not dict or id(referrer) in self.walk.index:
            return None
        name = referrer.get("__name__")
        module = sys.modules.get(name) if type(name) is str else None
        if inert.is_a(module, types.ModuleType) and inert.module_vars(module) is referrer:
            return Place(Kind.LIBRARY, str(name), referrer)
        if "__module__" not in referrer:
            return None
        if not self._class_names:
            self._class_names = {
                id(inert.class_dict(cls)): f"{inert.class_module(cls)}.{inert.class_qualname(cls)}"
                for cls in inert.subclasses(object).values()
                if inert.class_flags(cls) & inert.HEAP_TYPE and self.walk.is_library_class(cls)
            }
        name = self._class_names.get(id(referrer))
        return Place(Kind.LIBRARY, name, referrer) if name else None

    def _add_roots(self, place: Place, targets: set[int]) -> None:
        for key, value in list(place.variables.items()):
            if id(value) in targets and (id(place.variables), key) not in self._rooted:
                self._rooted.add((id(place.variables), key))
                path = (place.prefix + attribute_step(key)).lstrip(".")
                slot = Slot(place.variables, key) if place.kind is Kind.NAME else None
                self.walk.add_root(Owner(place.kind, path), path, value, slot)
