"""The backward walk: from references that the audit cannot explain, up to whatever really holds them.

Each referrer joins the graph and is walked forwards, so one pass can explain a whole model. The walk ends at
a module, a library class or a running function. If it ends in a cycle instead, that cycle is garbage.
"""

from __future__ import annotations

import bisect
import gc
import inspect
import sys
import threading
import types
from collections import Counter, OrderedDict
from collections.abc import Collection
from itertools import accumulate
from typing import Any, NamedTuple

from nbmem.heap import Extent, Kind, Owner, batches, frames, gc_queries, safe_access
from nbmem.heap.safe_access import class_dict, class_module, class_qualname
from nbmem.heap.slots import Slot, attribute_step
from nbmem.heap.walk import IGNORED, Walk, invert, reach

_MOST_PASSES = 40
_RECURRING = 3  # A class that turns up in this many passes probably forms a chain.
_FUNCTION_TYPES = (types.FunctionType, types.CellType, types.MethodType)
_TOO_COMMON = (dict, list, tuple, set, type, OrderedDict, *_FUNCTION_TYPES)
_LONGEST_VIEW_CHAIN = 5
_SUSPENDABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Namespace(NamedTuple):
    """A namespace at which walks stop. Its entries are spelled `prefix.key`."""

    kind: Kind
    prefix: str
    variables: dict[str, Any]


class BackwardWalk:
    def __init__(self, walk: Walk, namespaces: dict[int, Namespace], ignored: Collection[int]) -> None:
        self.walk = walk
        self.lenders: dict[int, int] = {}  # from a node to the node whose memory it borrows
        self._namespaces = namespaces  # by the id of the dict, and of the object that has it
        self._ignored = {id(walk.objects), id(safe_access.unlistable()), *ignored}
        self._rooted = {(id(root.slot.container), root.slot.key) for root in walk.roots if root.slot}
        self._passes_with: Counter[int] = Counter()  # by the id of a class
        self._class_names: dict[int, str] = {}  # by the id of the class's dict

    def explain(self, least_bytes: int, subject: int | None = None) -> dict[int, int]:
        """Find unknown holders while they hold `least_bytes` or the `subject`. Returns the final audit."""
        walk = self.walk
        unexplained, audited = walk.unexplained(), len(walk.objects)
        tried: set[int] = set()
        for _ in range(_MOST_PASSES):
            _link_borrowers(walk, self.lenders, unexplained)
            open_nodes = {node for node, extra in unexplained.items() if extra} - tried
            frontier = self._frontier(open_nodes, least_bytes, subject)
            if not frontier or walk.skipped:
                break
            tried.update(frontier)
            self._add_running_frames(frontier)
            self._add_chains(frontier)
            self._add_referrers(frontier)
            walk.drain()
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
        """Frames and linked lists would take one pass for each link. Add all of a recurring class."""
        objects = self.walk.objects
        links = (objects[node] for node in frontier if node not in self.walk.readers)
        classes = {id(type(obj)): type(obj) for obj in links if not safe_access.is_exactly(obj, _TOO_COMMON)}
        self._passes_with.update(classes.keys())
        if recurring := {key: cls for key, cls in classes.items() if self._passes_with[key] == _RECURRING}:
            for obj in batches.not_in_batches(self.walk, gc_queries.instances(recurring)):
                self.walk.add(obj)

    def _add_running_frames(self, frontier: set[int]) -> None:
        walk, current = self.walk, threading.get_ident()
        names = {thread.ident: safe_access.attribute(thread, "_name") for thread in threading.enumerate()}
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
        found = gc_queries.referrers([walk.objects[node] for node in frontier])
        for referrer in batches.not_in_batches(walk, found):
            if id(referrer) in self._ignored:
                continue
            if namespace := self._namespace_of(referrer):
                self._add_roots(namespace, targets)
            elif (node := walk.index.get(id(referrer))) is None:
                walk.add(referrer, always=walk.policy.reader_for(type(referrer)) is IGNORED)
            elif node < len(walk.kids):
                self._add_skipped_edges(node, targets)

    def _add_skipped_edges(self, node: int, targets: set[int]) -> None:
        walk = self.walk
        actual = Counter(
            walk.index[key] for key in map(id, gc.get_referents(walk.objects[node])) if key in targets
        )
        for kid in (actual - Counter(walk.kids[node])).elements():
            walk.add_edge(node, kid)

    def _namespace_of(self, referrer: object) -> Namespace | None:
        if namespace := self._namespaces.get(id(referrer)):
            return namespace
        if type(referrer) is not dict or id(referrer) in self.walk.index:
            return None
        name = referrer.get("__name__")
        module = sys.modules.get(name) if type(name) is str else None
        if safe_access.is_a(module, types.ModuleType) and safe_access.module_vars(module) is referrer:
            return Namespace(Kind.LIBRARY, str(name), referrer)
        if "__module__" not in referrer:
            return None
        if not self._class_names:
            self._class_names = {
                id(class_dict(cls)): f"{class_module(cls)}.{class_qualname(cls)}"
                for cls in safe_access.subclasses(object).values()
                if safe_access.is_heap_type(cls) and self.walk.is_library_class(cls)
            }
        name = self._class_names.get(id(referrer))
        return Namespace(Kind.LIBRARY, name, referrer) if name else None

    def _add_roots(self, namespace: Namespace, targets: set[int]) -> None:
        for key, value in list(namespace.variables.items()):
            if id(value) in targets and (id(namespace.variables), key) not in self._rooted:
                self._rooted.add((id(namespace.variables), key))
                path = (namespace.prefix + attribute_step(key)).lstrip(".")
                slot = Slot(namespace.variables, key) if namespace.kind is Kind.NAME else None
                self.walk.add_root(Owner(namespace.kind, path), path, value, slot)


def _link_borrowers(walk: Walk, lenders: dict[int, int], unexplained: dict[int, int]) -> None:
    """Find extents that lie inside another, record them in `lenders`, and add the edge that no API shows.

    `torch.from_numpy`, dlpack and storage slices hold their source in C++, where only the address and one
    unexplained reference reveal it.
    """
    if all(extent.own for extent in walk.extents.values()):
        return
    held = sorted(
        (start, node)
        for node in unexplained
        if node in walk.readers and (start := walk.readers[node].start(walk.objects[node])) is not None
    )

    def widest_first(node: int) -> tuple[object, ...]:
        extent = walk.extents[node]
        likeliest_lender_first = not extent.own, node in lenders, node not in unexplained
        return extent.device, extent.address, -extent.nbytes, likeliest_lender_first

    lender = None
    for node in sorted(walk.extents, key=widest_first):
        extent = walk.extents[node]
        if lender is None or extent.own or not _contains(walk.extents[lender], extent):
            lender = node
        elif node not in lenders:
            lenders[node] = lender
            outer = walk.extents[lender]
            exact, within = _between(held, extent.address, 1), _between(held, outer.address, outer.nbytes)
            # The latest nodes are tried first, so that a view comes before its base.
            candidates = (n for n in [*exact[::-1], *within] if unexplained[n] > 0)
            source = next((n for n in candidates if _is_view_of(walk, n, lender, node)), None)
            walk.add_edge(node, lender if source is None else source, hidden=True, counted=source is not None)
            if source is not None:
                unexplained[source] -= 1


def _contains(outer: Extent, inner: Extent) -> bool:
    return outer.device == inner.device and inner.address + inner.nbytes <= outer.address + outer.nbytes


def _is_view_of(walk: Walk, view: int, lender: int, borrower: int) -> bool:
    """Whether `view` gets its memory from `lender` in a few steps, and not by way of `borrower`."""
    level = {view} - {borrower}
    for _ in range(_LONGEST_VIEW_CHAIN):
        if lender in level:
            return True
        level = {kid for node in level for kid in walk.kids[node] if kid in walk.readers} - {borrower}
    return False


def _between(held: list[tuple[int, int]], address: int, nbytes: int) -> list[int]:
    first, end = bisect.bisect(held, (address, -1)), bisect.bisect(held, (address + nbytes, -1))
    return [node for _, node in held[first:end]]
