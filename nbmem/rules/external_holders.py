"""Hidden: what no name leads to, because a library, a thread, native code or an invisible cycle holds it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from nbmem import thresholds
from nbmem.actions import Action, changes
from nbmem.analysis import Snapshot
from nbmem.heap import Kind, Owner, safe_access
from nbmem.heap.safe_access import CONTAINERS
from nbmem.libraries import RegistryAdvice
from nbmem.libraries import numpy as arrays
from nbmem.libraries import registry as libraries
from nbmem.libraries.torch import tensors
from nbmem.rules import Diagnosis, Priority, leak_if_deleted, rule

_EXTERNAL = (Kind.THREAD, Kind.LIBRARY, Kind.CYCLE, Kind.NATIVE)


@rule(Priority.EXTERNAL, "library", "thread", "native", "uncollectable")
def find_external_holders(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """No name leads to it, and yet it is not garbage."""
    heap = snapshot.heap
    held: dict[Owner, set[int]] = defaultdict(set)
    for mask, nodes in heap.buffers_by_mask.items():
        owners = [owner for owner in heap.owners_of(nodes) if owner.kind in _EXTERNAL]
        if owners and not mask & (snapshot.user_mask | heap.mask_of(Kind.SCRIPT)):
            held[owners[0]] |= heap.certain_buffers(nodes) - snapshot.claimed
    for owner, buffers in held.items():
        if not snapshot.matters(buffers):
            continue
        above = heap.above(buffers)
        dropped_note = snapshot.dropped_note(buffers)
        if owner.kind is Kind.CYCLE:
            yield _held_by_cycle(snapshot, owner, buffers, above, dropped_note)
        elif owner.kind is Kind.THREAD:
            summary = f"No name leads to this, but `{owner.name}` is still running and holds it."
            advice = "Let the thread end: if it feeds a queue, tell it to stop, then empty the queue."
            yield Diagnosis("thread", "suspect", owner.name, summary + dropped_note, advice, buffers=buffers)
        elif _was_the_users(snapshot, buffers) or _is_surprising(snapshot, owner, buffers, above):
            yield _held_by_library(snapshot, owner, buffers, above, dropped_note)


def _was_the_users(snapshot: Snapshot, buffers: set[int]) -> bool:
    """Whether a dropped name had it. A name may also have referred to one of a library's small tables."""
    is_large = snapshot.heap.size(buffers) >= thresholds.WORTH_EXPLAINING
    return is_large and snapshot.dropped_name_behind(buffers) is not None


def _is_surprising(snapshot: Snapshot, owner: Owner, buffers: set[int], above: set[int]) -> bool:
    """Whether to report memory that a library holds, although the user has not dropped a name for it."""
    node = snapshot.node_of(owner)
    if owner.kind is Kind.NATIVE and node in snapshot.heap.readers:
        return False  # A C++ object has it, such as a TorchScript module, which may well have a name.
    module, _, attribute = owner.name.rpartition(".")
    values = snapshot.scope.namespace.values()
    is_imported = any(value is safe_access.loaded(module) for value in values if value is not None)
    if is_imported and not attribute.startswith("_") and not snapshot.is_a(node, CONTAINERS):
        return False  # The user can reach it as, say, `data.TRAIN`.
    classes = (type(snapshot.objects[each]) for each in above)
    is_the_users = any(safe_access.class_module(cls) == "__main__" for cls in classes)
    # What a library's own call can release, such as a figure, was made by the user as well.
    is_the_users |= bool((known := _registry_advice(snapshot, above, "")) and known.release)
    return is_the_users or snapshot.heap.size(buffers) >= thresholds.LIBRARY_TABLES


def _registry_advice(snapshot: Snapshot, above: set[int], dropped_note: str) -> RegistryAdvice | None:
    objects = [snapshot.objects[node] for node in sorted(above) if node not in snapshot.heap.readers]
    return libraries.first(each.registry_advice(objects, dropped_note) for each in libraries.imported())


def _held_by_library(
    snapshot: Snapshot, owner: Owner, buffers: set[int], above: set[int], dropped_note: str
) -> Diagnosis:
    node, verdict = snapshot.node_of(owner), leak_if_deleted(snapshot.dropped_name_behind(buffers))
    if owner.kind is Kind.NATIVE:
        summary = (
            f"No name leads to this. It hangs from a {snapshot.heap.title(node)} that C code holds, "
            f"as `atexit` and `signal` do with their callbacks.{dropped_note}"
        )
        advice = "Unregister the callback before you drop its object, as in `atexit.unregister(obj.close)`."
        return Diagnosis("native", verdict, owner.name, summary, advice, buffers=buffers)
    summary = f"No name of yours leads to this, but `{owner.name}` still holds it.{dropped_note}"
    advice, action = "Look for the library's own way to close, unregister or clear it.", None
    if known := _registry_advice(snapshot, above, dropped_note):
        summary, advice = known.summary, known.advice
        if release := known.release:
            made = [
                changes.call(functools.partial(release, each), node, snapshot.nodes([each]), known.loses)
                for each in known.items
            ]
            action = Action(known.label, made, known.code)
    return Diagnosis("library", verdict, owner.name, summary, advice, action, buffers, "For now, run")


def _held_by_cycle(
    snapshot: Snapshot, owner: Owner, buffers: set[int], above: set[int], dropped_note: str
) -> Diagnosis:
    heap, objects = snapshot.heap, snapshot.objects
    advice = "Break the cycle before you drop the object. A saved-tensor hook must `detach()` what it keeps."
    members = {n for loop in heap.loops if loop[0] in above for n in loop if not snapshot.is_named(n)}
    cause, made = "", []
    for node in sorted(members):
        if node in snapshot.tensors and snapshot.nodes([tensors.grad(objects[node])]) & members:
            made.append(changes.drop_gradient(snapshot, node, None))
            cause = " `backward(create_graph=True)` ties each parameter to its `.grad`."
            advice = "Use `torch.autograd.grad`, or call `zero_grad()` before you drop the model."
        elif node in snapshot.arrays and arrays.field(objects[node], "flags").owndata:
            clear = functools.partial(arrays.array_type().fill, objects[node], None)
            made.append(changes.call(clear, node, heap.kids[node], "the cycle"))
            cause = " The cycle runs through a NumPy object array."
            advice = "Use a list instead, or point back with `weakref.ref`."
    summary = (
        f"A {heap.title(snapshot.node_of(owner))} holds itself through a reference that the "
        f"garbage collector cannot see, so not even `gc.collect()` frees it.{cause}{dropped_note}"
    )
    action = Action("Break the cycle", made)
    return Diagnosis("uncollectable", "leak", owner.name, summary, advice, action, buffers)
