"""Hidden: when each kind of machinery is a leak, and what to do about it. `machinery` finds the gates."""

from __future__ import annotations

import functools
import inspect
import types
from collections import deque
from dataclasses import dataclass

from nbmem import wording
from nbmem.actions import changes
from nbmem.adapters import models
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence, holding, names
from nbmem.heap import inert
from nbmem.heap.terms import Cut
from nbmem.heap.walk import reach
from nbmem.names import Departure

_MUTABLE = (list, dict, set, deque)
_IDLE_CLOSURE = 3  # cells; a function may well wait a while for its first call


@dataclass
class Gate:
    """Machinery of one kind under the same names, and the buffers that are only to be had through it."""

    nodes: list[int]
    buffers: set[int]
    path: str
    idle: int
    departure: Departure | None  # of a name whose value is still behind the gate
    cells: int  # how many cells made the buffers


def _unused_for(gate: Gate) -> str:
    return f" It has not been used for {wording.count(gate.idle, 'cell')}." if gate.idle else ""


def closure(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    holders = names(evidence.users_of(gate.nodes))
    deleted = (
        gate.departure is not None
        and gate.departure.deleted
        and not evidence.used_after(holders, gate.departure)
    )
    if not deleted and gate.idle < (1 if gate.departure else _IDLE_CLOSURE):
        return _mutable_default(evidence, gate) if gate.cells >= 2 else None
    if not gate.departure and (found := _mutable_default(evidence, gate)):
        return found
    remedy = remedies.let_go(evidence, set(gate.nodes))
    return Diagnosis(
        kind="closure",
        verdict="suspect",
        subject=gate.path,
        summary=f"The function `{gate.path}` captured this, and nothing else leads to it.{_unused_for(gate)}",
        advice=remedy.advice("If you are done with the function, run"),
        action=remedy.label(),
        changes=remedy.changes,
    )


def _mutable_default(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    """`def smooth(x, seen=[])` makes one list, for all calls."""
    functions = [
        obj for obj in map(evidence.objects.__getitem__, gate.nodes) if type(obj) is types.FunctionType
    ]
    defaults = [
        each for f in functions for each in (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values())
    ]
    nodes = sorted(
        evidence.nodes(each for each in defaults if inert.is_a(each, _MUTABLE)) & evidence.heap.masks.keys()
    )
    if not nodes:
        return None
    path = evidence.paths.to(nodes[0])
    return Diagnosis(
        kind="closure",
        verdict="suspect",
        subject=gate.path,
        summary=f"A default argument of `{gate.path}` is made once, so every call adds to the same one.",
        advice=f"Default to `None`, and create it in the function. For now, run `{path}.clear()`.",
        action=f"Empty {path}",
        changes=[changes.remove_items(evidence, node, evidence.paths.to(node)) for node in nodes],
    )


def cache(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    caches = [evidence.objects[node] for node in gate.nodes]
    is_unbounded = any(each.cache_info().maxsize is None for each in caches)
    is_method = any(
        "." in str(inert.attribute(each, "__qualname__")).rpartition("<locals>.")[2] for each in caches
    )
    keeps_instances = is_method and (
        gate.departure or evidence.modules & reach(gate.buffers, evidence.heap.parents, avoid=gate.nodes)
    )
    # One remembered result is how people load something lazily.
    is_idle = gate.idle >= (_IDLE_CLOSURE if all(each.cache_info().currsize < 2 for each in caches) else 1)
    if not (is_idle or keeps_instances or (is_unbounded and gate.cells >= 3)):
        return None
    made = []
    for node, wrapper in zip(gate.nodes, caches, strict=True):
        stay = evidence.nodes([inert.instance_vars(wrapper), inert.attribute(wrapper, "__wrapped__")])
        entries = set(evidence.heap.kids[node]) - stay
        made.append(changes.call(wrapper.cache_clear, node, entries, "the cache's entries"))
    return Diagnosis(
        kind="function-cache",
        verdict="suspect",
        subject=gate.path,
        summary=f"The `lru_cache` on `{gate.path}` keeps the arguments and result of each call"
        f"{', `self` included' if is_method else ''}.{_unused_for(gate)}",
        advice=f"Run `{gate.path}.cache_clear()`.",
        action=f"Clear the cache of {gate.path}",
        changes=made,
    )


def class_attribute(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    containers = [node for node in gate.nodes if inert.is_a(evidence.objects[node], _MUTABLE)]
    above = reach(gate.nodes, evidence.heap.parents)
    classes = [evidence.objects[node] for node in above if inert.is_a(evidence.objects[node], type)]
    has_instance = any(
        evidence.is_named(node) for node in evidence.where(lambda obj: inert.is_exactly(obj, tuple(classes)))
    )
    filled = bool(containers) and (
        gate.cells >= (3 if has_instance else 2) or (gate.idle > 0 and not has_instance)
    )
    if not (filled or gate.departure):
        return None
    if len(containers) == len(gate.nodes):
        made = [changes.remove_items(evidence, node, evidence.paths.to(node)) for node in containers]
        advice, label = (
            f"Create it in `__init__` instead. For now, run `{gate.path}.clear()`.",
            f"Empty {gate.path}",
        )
    else:
        remedy = remedies.let_go(evidence, set(gate.nodes), in_place=True)
        made, advice, label = remedy.changes, remedy.advice(), remedy.label()
    return Diagnosis(
        kind="class-attribute",
        verdict="suspect",
        subject=gate.path,
        summary=f"`{gate.path}` belongs to the class, so all its instances share it and it outlives them.",
        advice=advice,
        action=label,
        changes=made,
    )


def hook(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    is_collecting = gate.cells >= 2 or len(gate.buffers) >= 4 * len(gate.nodes)
    if not (gate.departure or is_collecting):
        return None
    tables = evidence.nodes(
        inert.attribute(evidence.objects[n], name) for n in evidence.modules for name in models.HOOK_TABLES
    )
    made = [
        changes.remove_items(evidence, table, evidence.paths.to(table), only=gate.nodes)
        for table in tables.intersection(
            parent for node in gate.nodes for parent in evidence.heap.parents[node]
        )
    ]
    return Diagnosis(
        kind="hook",
        verdict="suspect",
        subject=gate.path,
        summary=f"The hook `{gate.path}` is still registered, and only it leads to what it has kept.",
        advice="Keep the handle that registering returns, and call its `remove()`. For now, "
        f"run `del {gate.path}`.",
        action=f"Remove {wording.count(len(gate.nodes), 'hook')}",
        changes=made,
    )


def generator(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    paused = [
        node
        for node in gate.nodes
        if inspect.getgeneratorstate(evidence.objects[node]) == inspect.GEN_SUSPENDED
    ]
    holders = names(evidence.users_of(gate.nodes))
    deleted = (
        gate.departure is not None
        and gate.departure.deleted
        and not evidence.used_after(holders, gate.departure)
    )
    if not deleted and not (paused and gate.idle):
        return None
    return Diagnosis(
        kind="generator",
        verdict="suspect",
        subject=gate.path,
        summary=f"The generator `{gate.path}` is paused, "
        f"and keeps its variables while it waits.{_unused_for(gate)}",
        advice=f"If you are done with it, run `{gate.path}.close()`.",
        action=f"Close {gate.path}",
        changes=[
            changes.call(evidence.objects[node].close, node, evidence.heap.kids[node], "the generator")
            for node in paused
        ],
        buffers=None if paused else gate.buffers,
    )


def future(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    # asyncio's futures are written in C, and cannot be saved.
    can_save = all(inert.instance_vars(evidence.objects[node]) for node in gate.nodes)
    cause = "A future keeps its result, or its error and that error's variables, after you have read it."
    return _idle_holder(evidence, gate, kind="future", cause=cause, can_save=can_save)


def thread_local(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    cause = "A `threading.local` keeps a value for each living thread, and shows you only your own."
    return _idle_holder(evidence, gate, kind="thread-local", cause=cause, can_save=False)


def _idle_holder(evidence: Evidence, gate: Gate, kind: str, cause: str, can_save: bool) -> Diagnosis | None:
    holders = evidence.users_of(gate.nodes)
    remedy = remedies.remove_names(evidence, holders)
    if not gate.idle:
        return None
    for change in () if can_save else remedy.changes:
        change.restores, change.loses = [], wording.code(names(holders))
    return Diagnosis(
        kind=kind,
        verdict="suspect",
        subject=holders[0].name,
        summary=f"{cause} Only {holding(names(holders))} this.{_unused_for(gate)}",
        advice=remedy.advice("If you are done with it, run"),
        action=remedy.label(),
        changes=remedy.changes,
    )


def exception(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    heap, holders = evidence.heap, names(evidence.users_of(gate.nodes))
    errors = {
        parent
        for node in gate.nodes
        for parent in heap.parents[node]
        if inert.is_a(evidence.objects[parent], BaseException)
    }
    made = [
        changes.call(
            functools.partial(BaseException.with_traceback, evidence.objects[node], None),
            node,
            set(gate.nodes).intersection(heap.kids[node]),
            "the tracebacks",
        )
        for node in errors
    ]
    # `sys.exc_info()` tuples hold the traceback directly.
    made += remedies.let_go(
        evidence, {n for n in gate.nodes if set(heap.parents[n]) - errors or n in evidence.user_nodes}
    ).changes
    return Diagnosis(
        kind="saved-exception",
        verdict="leak",
        subject=holders[0],
        summary="An exception keeps the variables of every function that it passed through, "
        f"and {wording.code(holders)} "
        f"has {wording.count(len(gate.nodes), 'traceback')}.",
        advice="Store `str(error)` or `error.with_traceback(None)` instead.",
        action="Drop the tracebacks, keep the messages",
        changes=made,
    )


def private_list(evidence: Evidence, gate: Gate) -> Diagnosis | None:
    heap = evidence.heap
    items = {kid for node in gate.nodes for kid in heap.kids[node]} & (evidence.modules | evidence.optimizers)
    stale = items & evidence.doomed(
        Cut(edges=frozenset((node, kid) for node in gate.nodes for kid in heap.kids[node]))
    )
    if not stale or not (gate.departure or gate.cells >= 2 or stale != items):
        return None
    return Diagnosis(
        kind="stale-model",
        verdict="suspect",
        subject=gate.path,
        summary=f"`{gate.path}` is a library's own list, and nothing else leads to "
        f"{wording.count(len(stale & evidence.modules), 'model')} in it.",
        advice="Use the library's own way to release them, "
        f"or make a new {wording.code(names(evidence.users_of(gate.nodes)))} for each model.",
        action=f"Take them out of {gate.path}",
        changes=[
            changes.remove_items(evidence, node, evidence.paths.to(node), only=stale) for node in gate.nodes
        ],
        stale=True,
    )
