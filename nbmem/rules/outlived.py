"""Outlived: the user deleted or replaced a name, or a cell was stopped, and the memory is still here."""

from __future__ import annotations

from collections.abc import Iterator

from nbmem import thresholds, wording
from nbmem.actions import cut_of, remedies
from nbmem.analysis import Snapshot, how_it_was_dropped
from nbmem.heap import Kind, Owner, names
from nbmem.heap.safe_access import CONTAINERS
from nbmem.history import DroppedName
from nbmem.libraries.torch.loaders import is_loader
from nbmem.rules import Diagnosis, Priority, awaiting_backward, leak_if_deleted, rule
from nbmem.wording import holding


@rule(Priority.OUTLIVED, "outlived", "back-reference", "stale-model", "graph")
def find_outlived(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """An alias, a container or another object still has what the user deleted."""
    seen: set[int | None] = set()
    for dropped in reversed(snapshot.history.dropped_names):
        node = snapshot.survivor_of(dropped)
        if node is None:
            found = _loop_variables(snapshot, dropped) or _loose_weights(snapshot, dropped)
        elif node in seen or not snapshot.is_named(node) or not snapshot.matters(snapshot.heap.below([node])):
            continue
        else:
            found = _back_reference(snapshot, dropped, node)
            if not found:
                yield from _still_held(snapshot, dropped, node)
        seen.add(node)
        if found:
            yield found


@rule(Priority.WORKERS, "workers", guesses_intent=True)
def find_stopped_workers(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A loader's workers outlive a cell that was stopped or failed, and keep all that they have gathered."""
    failed = {each.cell for each in snapshot.history.cells if each.failed} if snapshot.workers else set()
    for node in snapshot.named(snapshot.workers):
        last_use = max((usage.used_in or 0 for usage in snapshot.usages([node])), default=0)
        if (
            last_use in failed
            and snapshot.heap.size(snapshot.heap.kids[node]) >= thresholds.NOTICEABLE_WORKERS
        ):
            loaders = (snapshot.heap.above([node]) & snapshot.where(is_loader)) or {node}
            named = {node} & snapshot.user_nodes
            remedy, path = (
                remedies.let_go(snapshot, loaders | named, in_place=True),
                snapshot.paths.to(min(loaders)),
            )
            summary = f"The workers of `{path}` still run, though cell {last_use} ended in an error."
            yield Diagnosis.with_remedy("workers", "suspect", path, summary, remedy, "To end them, run")


def _back_reference(snapshot: Snapshot, dropped: DroppedName, node: int) -> Diagnosis | None:
    """The user kept a part, such as a trainer's model, and the part points back at the whole."""
    holders, parts = snapshot.users_of([node]), snapshot.heap.below([node]) - {node}
    are_parts = all(snapshot.node_of(holder) in parts for holder in holders)
    if node in snapshot.modules or node in snapshot.heap.readers or not are_parts:
        return None
    remedy = remedies.let_go(snapshot, {node}, in_place=True)
    path, title = snapshot.paths.to(node), snapshot.heap.title(node)
    summary = f"`{path}` points back at the {title}, and keeps all of it alive.{how_it_was_dropped(dropped)}"
    return Diagnosis.with_remedy("back-reference", leak_if_deleted(dropped), holders[0].name, summary, remedy)


def _still_held(snapshot: Snapshot, dropped: DroppedName, node: int) -> Iterator[Diagnosis]:
    heap, holders = snapshot.heap, snapshot.users_of([node])
    is_model = dropped.value.role == "model"
    if Owner(Kind.NAME, dropped.name) in holders or snapshot.used_after(names(holders), dropped):
        return  # It was wrapped under the same name, or handed over, or it is still in use.
    if not snapshot.is_held_directly(node, snapshot.outside_training) or snapshot.is_part_of_a_model(node):
        return
    if not dropped.deleted:
        # Reusing a name is weak evidence. An alias or a container was given the old value on purpose.
        on_purpose = (n == node or snapshot.is_a(n, CONTAINERS) for n in map(snapshot.node_of, holders))
        if not is_model or any(on_purpose):
            return
    remedy = remedies.retire(snapshot, {node}, snapshot.weights(node) if is_model else set())
    keepers = snapshot.names_of(snapshot.would_free(cut_of(remedy.changes)))
    title = heap.title(node) if dropped.deleted else f"old {heap.title(node)}"
    summary = f"{holding(keepers, 'still hold')} the {title}.{how_it_was_dropped(dropped)}"
    kind = "stale-model" if is_model else "outlived"
    verdict = leak_if_deleted(dropped) if is_model else "suspect"
    yield Diagnosis.with_remedy(kind, verdict, dropped.name, summary, remedy, stale=is_model)
    yield from awaiting_backward(snapshot, remedy)


def _loop_variables(snapshot: Snapshot, dropped: DroppedName) -> Diagnosis | None:
    """`for member in ensemble` leaves the last member behind when `ensemble` is deleted."""
    if not dropped.deleted:
        return None
    usages, holders = snapshot.history.names, snapshot.users_of(snapshot.remains_of(dropped))
    loops = [owner for owner in holders if owner.name in usages and usages[owner.name].is_loop_variable]
    if not loops or snapshot.used_after(names(loops), dropped._replace(new_holders=frozenset())):
        return None
    remedy = remedies.remove_names(snapshot, loops)
    summary = (
        f"A loop's variable keeps its last value: {holding(names(loops), 'still hold')} part of "
        f"the {dropped.value.type_name}.{how_it_was_dropped(dropped)}"
    )
    return Diagnosis.with_remedy("outlived", "leak", dropped.name, summary, remedy)


def _loose_weights(snapshot: Snapshot, dropped: DroppedName) -> Diagnosis | None:
    """The model is gone, but a `state_dict()` or a list of its parameters keeps most of its weights."""
    if not dropped.deleted or dropped.value.role != "model":
        return None
    heap = snapshot.heap
    buffers = (snapshot.remains_of(dropped) & snapshot.outside_training) - snapshot.claimed
    least = thresholds.LOOSE_WEIGHTS_SHARE * dropped.value.nbytes
    if not snapshot.matters(buffers) or heap.size(buffers) < least:
        return None
    holders = snapshot.users_of(buffers)
    has_a_model = any(snapshot.modules & heap.below([snapshot.node_of(owner)]) for owner in holders)
    if not holders or has_a_model or snapshot.used_after(names(holders), dropped):
        return None
    remedy = remedies.remove_names(snapshot, holders)
    summary = f"{holding(names(holders), 'still hold')} the weights of the {dropped.value.type_name}."
    summary += how_it_was_dropped(dropped)
    lead = f"If you do not need {wording.code(names(holders))}, run"
    return Diagnosis.with_remedy("outlived", "suspect", dropped.name, summary, remedy, lead)
