"""How to free one given object, whoever holds it: for `%memclean` after `del`, and for what to do next."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from nbmem import thresholds, wording
from nbmem.actions import Action, code_of, cut_of, remedies
from nbmem.actions.registry import DropLeftovers
from nbmem.analysis import Snapshot
from nbmem.heap import REMOVABLE, Cut, Kind, names
from nbmem.heap.safe_access import CONTAINERS
from nbmem.history import DroppedName
from nbmem.libraries.torch.models import HOOK_TABLES
from nbmem.rules import Diagnosis
from nbmem.rules.registry import diagnose, list_actions

_MOST_NAMES = 6
_MINOR_PART = 100
_OF_A_WHOLE_CONTAINER = ("growing", "will-not-fit", "old-trials")  # Their actions take other items too.


class NextStep(NamedTuple):
    sentence: str
    cut: Cut = Cut()  # the references that following it removes


def cut_by(actions: Iterable[Action]) -> Cut:
    return cut_of(change for action in actions for change in action.changes)


def diagnoses_about(snapshot: Snapshot, buffers: set[int]) -> list[Diagnosis]:
    size = snapshot.heap.size
    return [
        each
        for each in diagnose(snapshot)
        if each.kind not in _OF_A_WHOLE_CONTAINER
        and size(each.buffers & buffers) > thresholds.DROPPED_NAME_SHARE * size(each.buffers)
    ]


def narrow_action(snapshot: Snapshot, node: int | None, buffers: set[int]) -> Action | None:
    """Let go of `node`, and leave the containers that have it. None if that would break or free nothing."""
    if node is None or snapshot.is_partial or snapshot.is_part_of_a_model(node):
        return None
    if snapshot.module_tables(HOOK_TABLES) & snapshot.heap.above([node]):
        return None
    weights = snapshot.weights(node) if node in snapshot.modules else set()
    action = remedies.retire(snapshot, {node}, weights).action()
    freed = snapshot.dead_with_leftovers(cut_of(action.changes)) & buffers
    diagnosis = Diagnosis("", "suspect", "", "", "", action, freed)
    list_actions(snapshot, diagnosis)
    is_most = 2 * snapshot.heap.size(freed) > snapshot.heap.size(buffers)
    return action if is_most and action in diagnosis.actions else None


def actions_for_deleted(snapshot: Snapshot, dropped: DroppedName) -> list[Action]:
    buffers = snapshot.remains_of(dropped)
    found = [each.actions[0] for each in diagnoses_about(snapshot, buffers) if each.actions]
    if not found and (action := DropLeftovers.offer(snapshot, buffers)):
        return [action]
    return found or list(filter(None, [narrow_action(snapshot, snapshot.survivor_of(dropped), buffers)]))


def by_removing_holders(snapshot: Snapshot, node: int | None, buffers: set[int]) -> NextStep:
    """How to free these buffers, where no finding does."""
    heap = snapshot.heap
    # A plot shares a few tiny constants with its library, which do not stand in the way of freeing it.
    outside = heap.mask_of(Kind.LIBRARY, Kind.NATIVE)
    shared = {each for each in buffers if heap.masks[each] & outside}
    if 0 < heap.size(shared) < min(thresholds.WORTH_EXPLAINING, heap.size(buffers) / _MINOR_PART):
        buffers = buffers - shared
    owners = [
        each
        for each in heap.owners_of(buffers if node is None else {*buffers, node})
        if each.kind is not Kind.UNDO
    ]
    if not owners:
        return NextStep("`%memclean` frees it." if buffers else "")
    held_by = [snapshot.node_of(owner) for owner in owners]
    has_container = any(each != node and snapshot.is_a(each, CONTAINERS) for each in held_by)
    action = narrow_action(snapshot, node, buffers) if has_container else None
    if action and (code := code_of(snapshot, action.changes)) and "for " not in code:
        return NextStep(f"To free it, run `{'; '.join(code.splitlines())}`.", cut_of(action.changes))
    if others := [owner for owner in owners if owner.kind not in REMOVABLE]:
        text = f"To free it, {wording.code(names(others))} must let go of it, which `%memclean` cannot do."
    elif len(owners) > _MOST_NAMES:
        text = f"To free it, remove all {len(owners):,} holders, as with `%memclean {owners[0].name}`."
    else:
        text = f"To free it: `%memclean {' '.join(names(owners))}`"
    # A library's own name is not the place to cut, and nbmem does not know which place is.
    return NextStep(text, heap.cut_of(owner for owner in owners if owner not in others))
