"""Hidden: what names reach only through machinery that people do not think of as storage."""

from __future__ import annotations

import functools
import threading
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from nbmem.adapters import models
from nbmem.findings import gates
from nbmem.findings.evidence import Diagnosis, Evidence, names, told
from nbmem.findings.gates import Gate
from nbmem.heap import inert
from nbmem.heap.terms import Cut
from nbmem.heap.walk import reach

Rule = Callable[[Evidence, Gate], Diagnosis | None]
_LRU_CACHE = type(functools.lru_cache(len))
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


def machinery(evidence: Evidence) -> Iterator[Diagnosis]:
    heap, kinds = evidence.heap, _gate_kinds(evidence)
    plain = reach(evidence.user_nodes, heap.kids, avoid=kinds)
    ways_in: dict[tuple[Rule, tuple[str, ...]], list[int]] = defaultdict(list)
    for node in sorted(kinds):
        if node in evidence.user_nodes or plain.intersection(heap.parents[node]):
            ways_in[kinds[node], tuple(names(evidence.users_of([node])))].append(node)
    cuts = {key: _cut_off(evidence, nodes, plain) for key, nodes in ways_in.items()}
    for keys, buffers in evidence.group(cuts):
        if not evidence.matters(buffers):
            continue
        above = reach(buffers, heap.parents, avoid=plain)
        rule = keys[0][0]
        nodes = [node for key in keys if key[0] is rule for node in ways_in[key] if node in above]
        behind = reach(nodes, heap.kids, avoid=plain)
        departures = (d for d in reversed(evidence.history.departures) if evidence.survivor_of(d) in behind)
        gate = Gate(
            nodes=nodes,
            buffers=buffers,
            path=evidence.paths.to(nodes[0]),
            idle=evidence.idle(nodes),
            departure=next(departures, None),
            cells=len(evidence.cells_that_made(buffers) | evidence.cells_that_added_to(behind & above)),
        )
        if found := rule(evidence, gate):
            found.summary += told(gate.departure)
            found.verdict = "leak" if gate.departure and gate.departure.deleted else found.verdict
            yield found


def _cut_off(evidence: Evidence, nodes: list[int], plain: set[int]) -> Cut:
    """As if the gates held nothing. What is plainly reachable stays alive by its own way."""
    return Cut(
        edges=frozenset((node, kid) for node in nodes for kid in evidence.heap.kids[node] if kid not in plain)
    )


def _gate_kinds(evidence: Evidence) -> dict[int, Rule]:
    heap, objects = evidence.heap, evidence.objects
    kinds: dict[int, Rule] = {}
    for node in evidence.where(lambda obj: inert.is_a(obj, type)):
        kinds.update(
            dict.fromkeys(evidence.nodes(inert.class_vars(objects[node]).values()), gates.class_attribute)
        )
    tests: dict[Rule, Callable[[Any], bool]] = {
        gates.closure: lambda obj: inert.is_a(obj, _CALLABLES),
        gates.cache: lambda obj: type(obj) is _LRU_CACHE,
        gates.generator: lambda obj: type(obj) is types.GeneratorType,
        gates.future: lambda obj: any(
            models.is_instance(obj, module, "Future") for module in ("concurrent.futures", "asyncio")
        ),
        gates.thread_local: lambda obj: inert.is_a(obj, threading.local),
        gates.exception: lambda obj: type(obj) is types.TracebackType,
    }
    for rule, test in tests.items():
        kinds.update(dict.fromkeys(evidence.where(test), rule))
    for node in evidence.modules:
        hooks = (hook for name in models.HOOK_TABLES for _, hook in models.table(objects[node], name))
        kinds.update(dict.fromkeys(evidence.nodes(hooks), gates.hook))
    for node in evidence.models | evidence.optimizers:
        kinds.update(
            {
                parent: gates.private_list
                for parent in heap.parents[node]
                if _is_private_list(evidence, parent)
            }
        )
    return {node: rule for node, rule in kinds.items() if evidence.is_named(node)}


def _is_private_list(evidence: Evidence, node: int) -> bool:
    """A list or dict in an underscored attribute of a library's object."""
    if not inert.is_exactly(evidence.objects[node], (list, dict)):
        return False
    for parent in evidence.heap.parents[node]:
        owner = evidence.paths.dict_owner(parent)
        holder = evidence.objects[parent if owner is None else owner]
        step = evidence.paths.steps(parent, node)[0][0]
        is_library = inert.class_module(type(holder)) not in ("", "__main__") and not models.is_module(holder)
        if is_library and step.startswith("._") and not step.startswith(".__"):
            return True
    return False
