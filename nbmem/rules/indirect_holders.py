"""Hidden: what names only reach through things that nobody thinks of as storage, such as closures and hooks.

The rule finds those indirect holders. One check for each kind of them then says whether it is a leak.
"""

from __future__ import annotations

import functools
import inspect
import threading
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from nbmem import thresholds, wording
from nbmem.actions import Action, changes, code, remedies
from nbmem.analysis import Snapshot, how_it_was_dropped
from nbmem.heap import Cut, names, safe_access
from nbmem.history import DroppedName
from nbmem.libraries.torch import models
from nbmem.rules import IF_DONE, Diagnosis, Priority, leak_if_deleted, rule
from nbmem.wording import holding

_KINDS = (
    "closure",
    "function-cache",
    "class-attribute",
    "hook",
    "generator",
    "future",
    "thread-local",
    "saved-exception",
    "stale-model",
)
_LRU_CACHE = type(functools.lru_cache(len))
_CALLABLES = (types.FunctionType, types.MethodType, functools.partial)
_MUTABLE = (list, dict, set, deque)


@dataclass
class IndirectHolder:
    """Indirect holders of one kind under the same names, and the buffers that only they lead to."""

    nodes: list[int]
    buffers: set[int]
    path: str  # to the first of `nodes`
    idle: int  # for how many cells the names have not been used
    dropped: DroppedName | None  # a name whose old value these holders keep alive
    cells: int  # how many cells made the buffers

    def suspect(self, kind: str, summary: str, advice: str, action: Action) -> Diagnosis:
        lead = "For now, run" if advice else IF_DONE
        return Diagnosis(kind, "suspect", self.path, summary, advice, action, lead=lead)


_Check = Callable[[Snapshot, IndirectHolder], Diagnosis | None]


@rule(Priority.INDIRECT, *_KINDS)
def find_indirect_holders(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A name leads to it, but only through a function, a class or the like."""
    heap, checks = snapshot.heap, _checks_by_node(snapshot)
    direct = heap.below(snapshot.user_nodes, avoid=checks)
    outermost: dict[tuple[_Check, tuple[str, ...]], list[int]] = defaultdict(list)
    for node in sorted(checks):
        if node in snapshot.user_nodes or direct.intersection(heap.parents[node]):
            outermost[checks[node], tuple(snapshot.names_of([node]))].append(node)
    cuts = {key: _cut_off(snapshot, nodes, direct) for key, nodes in outermost.items()}
    for keys, buffers in snapshot.group(cuts):
        if not snapshot.matters(buffers):
            continue
        above = heap.above(buffers, avoid=direct)
        check = keys[0][0]
        nodes = [node for key in keys if key[0] is check for node in outermost[key] if node in above]
        behind = heap.below(nodes, avoid=direct)
        dropped = (d for d in reversed(snapshot.history.dropped_names) if snapshot.survivor_of(d) in behind)
        holder = IndirectHolder(
            nodes=nodes,
            buffers=buffers,
            path=snapshot.paths.to(nodes[0]),
            idle=snapshot.idle(nodes),
            dropped=next(dropped, None),
            cells=len(snapshot.cells_that_made(buffers) | snapshot.cells_that_added_to(behind & above)),
        )
        if found := check(snapshot, holder):
            found.summary += how_it_was_dropped(holder.dropped)
            found.verdict = leak_if_deleted(holder.dropped)
            yield found


def _cut_off(snapshot: Snapshot, nodes: list[int], direct: set[int]) -> Cut:
    """The cut that empties these holders. It spares what names reach directly, which stays alive anyway."""
    kids = snapshot.heap.kids
    return Cut.of_edges((node, kid) for node in nodes for kid in kids[node] if kid not in direct)


def _checks_by_node(snapshot: Snapshot) -> dict[int, _Check]:
    heap, objects = snapshot.heap, snapshot.objects
    checks: dict[int, _Check] = {}
    for node in snapshot.where(lambda obj: safe_access.is_a(obj, type)):
        attributes = snapshot.nodes(safe_access.class_vars(objects[node]).values())
        checks.update(dict.fromkeys(attributes, class_attribute))
    tests: dict[_Check, Callable[[Any], bool]] = {
        closure: lambda obj: safe_access.is_a(obj, _CALLABLES),
        cache: lambda obj: type(obj) is _LRU_CACHE,
        generator: lambda obj: type(obj) is types.GeneratorType,
        future: lambda obj: any(
            safe_access.is_instance(obj, module, "Future") for module in ("concurrent.futures", "asyncio")
        ),
        thread_local: lambda obj: safe_access.is_a(obj, threading.local),
        exception: lambda obj: type(obj) is types.TracebackType,
    }
    for check, test in tests.items():
        checks.update(dict.fromkeys(snapshot.where(test), check))
    for node in snapshot.modules:
        hooks = (each for name in models.HOOK_TABLES for _, each in models.table(objects[node], name))
        checks.update(dict.fromkeys(snapshot.nodes(hooks), hook))
    for node in snapshot.models | snapshot.optimizers:
        lists = (parent for parent in heap.parents[node] if _is_private_list(snapshot, parent))
        checks.update(dict.fromkeys(lists, private_list))
    return {node: check for node, check in checks.items() if snapshot.is_named(node)}


def _is_private_list(snapshot: Snapshot, node: int) -> bool:
    """Whether it is a list or dict in an underscored attribute of a library's object."""
    if not safe_access.is_exactly(snapshot.objects[node], (list, dict)):
        return False
    for parent in snapshot.heap.parents[node]:
        owner = snapshot.paths.dict_owner(parent)
        holder = snapshot.objects[parent if owner is None else owner]
        step = snapshot.paths.steps(parent, node)[0][0]
        is_library = safe_access.class_module(type(holder)) not in ("", "__main__")
        is_private = step.startswith("._") and not step.startswith(".__")
        if is_library and is_private and not models.is_module(holder):
            return True
    return False


def _unused_for(holder: IndirectHolder) -> str:
    return f" It has not been used for {wording.count(holder.idle, 'cell')}." if holder.idle else ""


def _keeps_what_was_deleted(snapshot: Snapshot, holder: IndirectHolder) -> bool:
    dropped, users = holder.dropped, snapshot.names_of(holder.nodes)
    return dropped is not None and dropped.deleted and not snapshot.used_after(users, dropped)


def closure(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    is_idle = holder.idle >= (1 if holder.dropped else thresholds.IDLE_FUNCTION_CELLS)
    if not _keeps_what_was_deleted(snapshot, holder) and not is_idle:
        return _mutable_default(snapshot, holder) if holder.cells >= thresholds.FILLING_CELLS else None
    if not holder.dropped and (found := _mutable_default(snapshot, holder)):
        return found
    remedy = remedies.let_go(snapshot, set(holder.nodes))
    summary = f"The function `{holder.path}` captured this, and nothing else leads to it."
    return holder.suspect("closure", summary + _unused_for(holder), "", remedy.action())


def _mutable_default(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    """`def smooth(x, seen=[])` makes one list, for all calls."""
    functions = (snapshot.objects[node] for node in holder.nodes if snapshot.is_a(node, types.FunctionType))
    defaults = (d for f in functions for d in (*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()))
    mutable = snapshot.nodes(each for each in defaults if safe_access.is_a(each, _MUTABLE))
    nodes = sorted(mutable & snapshot.heap.masks.keys())
    if not nodes:
        return None
    summary = f"A default argument of `{holder.path}` is made once, so every call adds to the same one."
    advice = "Default to `None`, and create it in the function."
    return holder.suspect("closure", summary, advice, remedies.empty_containers(snapshot, nodes))


def cache(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    caches = [snapshot.objects[node] for node in holder.nodes]
    is_unbounded = any(each.cache_info().maxsize is None for each in caches)
    qualified_names = (str(safe_access.attribute(each, "__qualname__")) for each in caches)
    is_method = any("." in name.rpartition("<locals>.")[2] for name in qualified_names)
    keeps_instances = is_method and (
        holder.dropped or snapshot.modules & snapshot.heap.above(holder.buffers, avoid=holder.nodes)
    )
    # A cache with a single result is how people load something lazily, so it may stay idle for longer.
    is_lazy_load = all(each.cache_info().currsize < 2 for each in caches)
    is_idle = holder.idle >= (thresholds.IDLE_FUNCTION_CELLS if is_lazy_load else 1)
    if not (is_idle or keeps_instances or (is_unbounded and holder.cells >= thresholds.GROWING_CELLS)):
        return None
    made = []
    for node, wrapper in zip(holder.nodes, caches, strict=True):
        kept = [safe_access.instance_vars(wrapper), safe_access.attribute(wrapper, "__wrapped__")]
        entries = set(snapshot.heap.kids[node]) - snapshot.nodes(kept)
        cut = Cut.of_edges((node, entry) for entry in entries)
        made.append(changes.call_method(snapshot, node, "cache_clear", cut, "the cache's entries"))
    summary = f"The `lru_cache` on `{holder.path}` keeps the arguments and result of each call"
    summary += f"{', `self` included' if is_method else ''}.{_unused_for(holder)}"
    action = Action(f"Clear the cache of {holder.path}", made)
    return holder.suspect("function-cache", summary, "", action)


def class_attribute(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    containers = [node for node in holder.nodes if snapshot.is_a(node, _MUTABLE)]
    above = snapshot.heap.above(holder.nodes)
    classes = tuple(snapshot.objects[node] for node in above if snapshot.is_a(node, type))
    has_instance = any(map(snapshot.is_named, snapshot.where(lambda o: safe_access.is_exactly(o, classes))))
    enough = thresholds.GROWING_CELLS if has_instance else thresholds.FILLING_CELLS
    filled = bool(containers) and (holder.cells >= enough or (holder.idle > 0 and not has_instance))
    if not (filled or holder.dropped):
        return None
    if len(containers) == len(holder.nodes):
        advice = "Create it in `__init__` instead."
        action = remedies.empty_containers(snapshot, containers)
    else:
        remedy = remedies.let_go(snapshot, set(holder.nodes), in_place=True)
        advice, action = "", remedy.action()
    summary = f"`{holder.path}` belongs to the class, so all its instances share it and it outlives them."
    return holder.suspect("class-attribute", summary, advice, action)


def hook(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    has_many = snapshot.heap.count(holder.buffers) >= thresholds.RECORDS_PER_HOOK * len(holder.nodes)
    if not (holder.dropped or has_many or holder.cells >= thresholds.FILLING_CELLS):
        return None
    tables = snapshot.module_tables(models.HOOK_TABLES).intersection(snapshot.parents_of(holder.nodes))
    made = [changes.remove_items(snapshot, n, only=holder.nodes) for n in tables]
    summary = f"The hook `{holder.path}` is still registered, and only it leads to what it has kept."
    advice = "Keep the handle that registering returns, and call its `remove()`."
    action = Action(f"Remove {wording.count(len(holder.nodes), 'hook')}", made)
    return holder.suspect("hook", summary, advice, action)


def generator(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    objects, kids = snapshot.objects, snapshot.heap.kids
    paused = [n for n in holder.nodes if inspect.getgeneratorstate(objects[n]) == inspect.GEN_SUSPENDED]
    if not _keeps_what_was_deleted(snapshot, holder) and not (paused and holder.idle):
        return None
    cuts = {node: Cut.of_edges((node, kid) for kid in kids[node]) for node in paused}
    made = [changes.call_method(snapshot, node, "close", cuts[node], "the generator") for node in paused]
    summary = f"The generator `{holder.path}` is paused, and keeps its variables while it waits."
    action = Action(f"Close {holder.path}", made)
    found = holder.suspect("generator", summary + _unused_for(holder), "", action)
    found.buffers = set() if paused else holder.buffers
    return found


def future(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    # asyncio's futures are written in C, and cannot be saved.
    can_save = all(safe_access.instance_vars(snapshot.objects[node]) for node in holder.nodes)
    cause = "A future keeps its result, or its error and that error's variables, after you have read it."
    return _idle_holder(snapshot, holder, kind="future", cause=cause, can_save=can_save)


def thread_local(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    cause = "A `threading.local` keeps a value for each living thread, and shows you only your own."
    return _idle_holder(snapshot, holder, kind="thread-local", cause=cause, can_save=False)


def _idle_holder(
    snapshot: Snapshot, holder: IndirectHolder, kind: str, cause: str, can_save: bool
) -> Diagnosis | None:
    if not holder.idle:
        return None
    owners = snapshot.users_of(holder.nodes)
    remedy = remedies.remove_names(snapshot, owners)
    if not can_save:
        for change in remedy.changes:
            change.restores, change.loses = [], wording.code(names(owners))
    summary = f"{cause} Only {holding(names(owners))} this.{_unused_for(holder)}"
    return Diagnosis.with_remedy(kind, "suspect", owners[0].name, summary, remedy, IF_DONE)


def exception(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    heap, variables = snapshot.heap, snapshot.names_of(holder.nodes)
    errors = {node for node in snapshot.parents_of(holder.nodes) if snapshot.is_a(node, BaseException)}
    made = []
    for node in sorted(errors):
        drop = functools.partial(BaseException.with_traceback, snapshot.objects[node], None)
        tracebacks = set(holder.nodes).intersection(heap.kids[node])
        made.append(changes.call(drop, node, tracebacks, "the tracebacks"))
        made[-1].code = functools.partial(code.on, snapshot, node, "{0}.__traceback__ = None")
    # `sys.exc_info()` tuples hold the traceback directly.
    held_elsewhere = {n for n in holder.nodes if set(heap.parents[n]) - errors or n in snapshot.user_nodes}
    made += remedies.let_go(snapshot, held_elsewhere).changes
    return Diagnosis(
        kind="saved-exception",
        verdict="suspect",
        subject=variables[0],
        summary="An exception keeps the variables of every function that it passed through, "
        f"and {wording.code(variables)} has {wording.count(len(holder.nodes), 'traceback')}.",
        advice="Store `str(error)` or `error.with_traceback(None)` instead.",
        action=Action("Drop the tracebacks, keep the messages", made),
        lead="For now, run",
    )


def private_list(snapshot: Snapshot, holder: IndirectHolder) -> Diagnosis | None:
    edges = [(node, kid) for node in holder.nodes for kid in snapshot.heap.kids[node]]
    items = {kid for _, kid in edges} & (snapshot.modules | snapshot.optimizers)
    stale = items & snapshot.dead_with_leftovers(Cut.of_edges(edges))
    if not stale or not (holder.dropped or holder.cells >= thresholds.FILLING_CELLS or stale != items):
        return None
    made = [changes.remove_items(snapshot, n, only=stale) for n in holder.nodes]
    return Diagnosis(
        kind="stale-model",
        verdict="suspect",
        subject=holder.path,
        summary=f"`{holder.path}` is a library's own list, and nothing else leads to "
        f"{wording.count(len(stale & snapshot.modules), 'model')} in it.",
        advice="Use the library's own way to release them, "
        f"or make a new {wording.code(snapshot.names_of(holder.nodes))} for each model.",
        action=Action(f"Take them out of {holder.path}", made),
        stale=True,
    )
