"""Writes the route from an owner to a node as a Python expression, as far as Python can express it.

Records have that spelling, so that it can be evaluated. Sentences and displays have a readable one, which
differs where a route goes through a function's variables: `last error > objective() > m`.
"""

from __future__ import annotations

import heapq
import re
import types
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from nbmem.heap import Allocation, Batch, Kind, Owner, Root, safe_access, slots
from nbmem.heap.graph import Heap
from nbmem.heap.slots import Slot

_HARD_TO_READ = (types.FunctionType, types.MethodType, types.CellType, types.FrameType, types.GeneratorType)
_LOCAL = re.compile(r"(?:\.\w+_frame)?\.f_locals\['(\w+)'\]")
_CALLS = (types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
LAST_ERROR = "last error"
GARBAGE = Owner(Kind.CYCLE, "<garbage>")


class Route(NamedTuple):
    root: Root
    nodes: list[int]  # from the root's node to the target


class Paths:
    """`costs` and `shorten` come from the libraries: see `Library.path_cost` and `Library.shorten_path`."""

    def __init__(
        self, heap: Heap, costs: Sequence[Callable[..., Any]], shorten: Sequence[Callable[..., None]]
    ) -> None:
        self._heap, self._costs, self._shorten = heap, costs, shorten
        self._steps: dict[int, dict[int, list[tuple[str, Slot | None]]]] = {}

    def route(self, target: int, owner: Owner | None = None) -> Route:
        """The most readable route to `target`: from `owner`, or else from the best kind of owner it has."""
        heap = self._heap
        owners = [owner] if owner else heap.owners_of([target])
        wanted = sum(heap.bits[each] for each in owners if each.kind is owners[0].kind)
        queue, onward = [(self._cost(target), target)], {target: target}
        while True:
            cost, node = heapq.heappop(queue)
            roots = [root for root in heap.roots_at.get(node, ()) if heap.bits[root.owner] & wanted]
            if not wanted and node in heap.garbage_tops:
                roots = [Root(GARBAGE, f"<unreachable {heap.title(node)}>", node)]
            if roots:
                nodes = [node]
                while nodes[-1] != target:
                    nodes.append(onward[nodes[-1]])
                return Route(roots[0], nodes)
            for parent in heap.parents[node]:
                if parent not in onward and (heap.masks[parent] & wanted or not wanted):
                    onward[parent] = node
                    heapq.heappush(queue, (cost + self._cost(parent), parent))

    def _cost(self, node: int) -> float:
        """How much harder a path gets to read by going through `node`."""
        obj = self._heap.objects[node]
        for cost_of in self._costs:
            if (cost := cost_of(obj)) is not None:
                return float(cost)
        if safe_access.is_a(obj, (type, Batch)):
            return 20
        if safe_access.is_a(obj, dict):
            return 0.25
        return 3 if safe_access.is_a(obj, _HARD_TO_READ) else 1

    def to(self, target: int, owner: Owner | None = None) -> str:
        """The path for a sentence."""
        return self.readable(self.route(target, owner))

    def variable(self, target: int) -> str:
        """The variable on the way to `target`, such as "`model`" or "`trials` in search()"."""
        route = self.route(target)
        objects = [self._heap.objects[node] for node in route.nodes]
        for frame, step in reversed(list(zip(objects, self.spell_steps(route), strict=False))):
            if type(frame) is types.FrameType and (name := _LOCAL.fullmatch(step)):
                return f"`{name[1]}` in {frame.f_code.co_name}()"
        return f"`{route.root.owner.name}`"

    def every(self, target: int, owner: Owner, most: int = 5) -> list[tuple[Route, str | None]]:
        """The best route from `owner`, then one for each other place in it that holds `target`.

        Each comes with its last step, since a dict can have the same object under several keys.
        """
        heap, best = self._heap, self.route(target, owner)
        found: dict[str, tuple[Route, str | None]] = {self.spell(best): (best, None)}
        for parent in dict.fromkeys(heap.parents[target] if len(best.nodes) > 1 else ()):
            if heap.masks[parent] & heap.bits[owner] and parent not in heap.readers and len(found) < most:
                route = self.route(parent, owner)
                if target not in route.nodes:
                    onward = route._replace(nodes=[*route.nodes, target])
                    for step, _ in self.steps(parent, target)[:most]:
                        found.setdefault(self.spell(onward, step), (onward, step))
        return list(found.values())[:most]

    def spell(self, route: Route, last_step: str | None = None) -> str:
        return route.root.path + "".join(self.spell_steps(route, last_step))

    def readable(self, route: Route) -> str:
        return "".join(self.readable_steps(route))

    def readable_steps(self, route: Route, last_step: str | None = None) -> list[str]:
        """The root, then `spell_steps` with a function's name for each chain of tracebacks and frames."""
        found = [LAST_ERROR if route.root.owner.kind is Kind.TRACEBACK else route.root.path]
        objects: list[Any] = [self._heap.objects[node] for node in route.nodes]
        for step, (holder, child) in zip(self.spell_steps(route, last_step), pairwise(objects), strict=True):
            local = _LOCAL.fullmatch(step)
            leads_on = child is not objects[-1] and not local
            if leads_on and safe_access.is_exactly(child, (types.TracebackType, types.FrameType)):
                step = ""
            elif type(holder) is types.FrameType:
                step = f" > {holder.f_code.co_name}()" + (f" > {local[1]}" if local else step)
            elif local and safe_access.is_exactly(holder, _CALLS):
                step = f" > {holder.__name__}() > {local[1]}"
            found.append(step)
        return found

    def spell_steps(self, route: Route, last_step: str | None = None) -> list[str]:
        """The step from each node to the next. One that starts with a space is not Python."""
        nodes = route.nodes
        steps = [self.steps(parent, child)[0][0] for parent, child in pairwise(nodes)]
        if last_step is not None:
            steps[-1] = last_step
        for position, step in enumerate(steps[:-1]):
            if step == ".__dict__" and steps[position + 1].startswith((".", " ")):
                steps[position] = ""
        objects, holder = [self._heap.objects[node] for node in nodes], None
        for at in range(len(steps) - 1):
            holder = holder if type(objects[at]) is dict else objects[at]
            for shorten in self._shorten:
                shorten(route.root.path, objects, steps, at, holder)
        return steps

    def steps(self, parent: int, child: int) -> list[tuple[str, Slot | None]]:
        """Each way in which `parent` holds `child`: its spelling, and its slot if that can be changed."""
        if safe_access.is_exactly(self._heap.objects[child], (Allocation, Batch)):
            return [("", None)]
        if parent in self._heap.batches:
            return [(f" -> {self._heap.title(child)}", None)]
        if parent not in self._steps:
            self._steps[parent] = self._describe(parent)
        found = self._steps[parent].get(id(self._heap.objects[child]))
        shares_memory = parent in self._heap.readers and child in self._heap.readers
        return found or [("" if shares_memory else f" -> {self._heap.title(child)}", None)]

    def dict_owner(self, node: int) -> int | None:
        """The object or class whose `__dict__` this node is."""
        objects = self._heap.objects
        if type(objects[node]) is dict:
            for parent in self._heap.parents[node]:
                is_class = safe_access.is_a(objects[parent], type)
                read = safe_access.class_dict if is_class else safe_access.instance_vars
                if read(objects[parent]) is objects[node]:
                    return parent
        return None

    def _describe(self, node: int) -> dict[int, list[tuple[str, Slot | None]]]:
        heap = self._heap
        found: dict[int, list[tuple[str, Slot | None]]] = defaultdict(list)
        obj, owner = heap.objects[node], self.dict_owner(node)
        if node in heap.readers:
            for step, child in heap.readers[node].hidden_edges(obj):
                found[id(child)].append((step, None))
        wanted = {id(heap.objects[kid]) for kid in heap.kids[node]}
        for step, child_id, slot in slots.children(obj, wanted, as_attributes=owner is not None):
            if slot and owner is not None and safe_access.is_a(heap.objects[owner], type):
                slot = Slot(heap.objects[owner], slot.key)  # A class's dict must never be changed directly.
            found[child_id].append((step, slot))
        return found
