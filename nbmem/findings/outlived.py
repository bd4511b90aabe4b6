"""Outlived: the user deleted or replaced a name, and its memory is still here."""

from __future__ import annotations

from collections.abc import Iterator

from nbmem import wording
from nbmem.adapters import models
from nbmem.adapters.inventory import CONTAINERS
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence, cut_of, holding, names, told
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.names import Departure


def outlived(evidence: Evidence) -> Iterator[Diagnosis]:
    seen: set[int | None] = set()
    for departure in reversed(evidence.history.departures):
        node = evidence.survivor_of(departure)
        if node is None:
            found = _loop_variables(evidence, departure) or _loose_weights(evidence, departure)
        elif node in seen or not evidence.is_named(node) or not evidence.matters(evidence.heap.below(node)):
            continue
        else:
            found = _back_reference(evidence, departure, node)
            yield from () if found else _still_held(evidence, departure, node)
        seen.add(node)
        if found:
            yield found


def _back_reference(evidence: Evidence, departure: Departure, node: int) -> Diagnosis | None:
    """The user kept a part, such as a trainer's model, and the part points back at the whole."""
    holders, parts = evidence.users_of([node]), evidence.heap.below(node) - {node}
    if (
        node in evidence.modules
        or node in evidence.heap.readers
        or any(evidence.node_of(h) not in parts for h in holders)
    ):
        return None
    remedy = remedies.let_go(evidence, {node}, in_place=True)
    return Diagnosis(
        kind="back-reference",
        verdict="leak",
        subject=holders[0].name,
        summary=f"`{evidence.paths.to(node)}` points back at the {evidence.heap.title(node)}, "
        "and keeps all of it alive." + told(departure),
        advice=remedy.advice(),
        action=remedy.label(),
        changes=remedy.changes,
    )


def _still_held(evidence: Evidence, departure: Departure, node: int) -> Iterator[Diagnosis]:
    heap, holders = evidence.heap, evidence.users_of([node])
    is_model = departure.value.role == "model"
    if Owner(Kind.NAME, departure.name) in holders or evidence.used_after(names(holders), departure):
        return  # wrapped under the same name, handed over, or wanted
    if not evidence.is_held_directly(node, evidence.outside_training) or _is_part_of_a_model(evidence, node):
        return
    if not departure.deleted:
        # Reusing a name says little. An alias or a container was given the old value on purpose.
        on_purpose = (
            evidence.node_of(h) == node or inert.is_a(evidence.objects[evidence.node_of(h)], CONTAINERS)
            for h in holders
        )
        if not is_model or any(on_purpose):
            return
    remedy = remedies.retire(evidence, {node}, evidence.weights(node) if is_model else set())
    joint = names(evidence.users_of(evidence.freed(cut_of(remedy.changes))))
    yield Diagnosis(
        kind="stale-model" if is_model else "outlived",
        verdict="leak" if departure.deleted and is_model else "suspect",
        subject=departure.name,
        summary=f"{holding(joint, 'still hold')} the {'' if departure.deleted else 'old '}{heap.title(node)}."
        + told(departure),
        advice=remedy.advice(),
        action=remedy.label(),
        changes=remedy.changes,
        stale=is_model,
    )
    yield from remedies.awaiting_backward(evidence, remedy)


def _is_part_of_a_model(evidence: Evidence, node: int) -> bool:
    """A backbone under a new head, or a tensor that became a model's buffer."""
    for module in evidence.modules & evidence.outside_training:
        members = (
            each
            for table in models.MEMBER_TABLES
            for _, each in models.table(evidence.objects[module], table)
        )
        if node in evidence.nodes(members):
            return True
    return False


def _loop_variables(evidence: Evidence, departure: Departure) -> Diagnosis | None:
    """`for member in ensemble` leaves the last member behind when `ensemble` is deleted."""
    if not departure.deleted:
        return None
    usages, holders = evidence.history.names, evidence.users_of(evidence.remains_of(departure))
    loops = [owner for owner in holders if owner.name in usages and usages[owner.name].is_loop_variable]
    if not loops or evidence.used_after(names(loops), departure._replace(heirs=frozenset())):
        return None
    remedy = remedies.remove_names(evidence, loops)
    return Diagnosis(
        kind="outlived",
        verdict="leak",
        subject=departure.name,
        summary=f"A loop's variable keeps its last value: {holding(names(loops), 'still hold')} part of "
        f"the {departure.value.type_name}.{told(departure)}",
        advice=remedy.advice(),
        action=remedy.label(),
        changes=remedy.changes,
    )


def _loose_weights(evidence: Evidence, departure: Departure) -> Diagnosis | None:
    """The model is gone, but a `state_dict()` or a list of its parameters keeps most of its weights."""
    if not departure.deleted or departure.value.role != "model":
        return None
    heap = evidence.heap
    buffers = (evidence.remains_of(departure) & evidence.outside_training) - evidence.claimed
    if not evidence.matters(buffers) or 3 * heap.size(buffers) < departure.value.nbytes:
        return None
    holders = evidence.users_of(buffers)
    has_a_model = any(evidence.modules & heap.below(evidence.node_of(owner)) for owner in holders)
    if not holders or has_a_model or evidence.used_after(names(holders), departure):
        return None
    remedy = remedies.remove_names(evidence, holders)
    return Diagnosis(
        kind="outlived",
        verdict="suspect",
        subject=departure.name,
        summary=f"{holding(names(holders), 'still hold')} the weights of the "
        f"{departure.value.type_name}.{told(departure)}",
        advice=remedy.advice(f"If you do not need {wording.code(names(holders))}, run"),
        action=remedy.label(),
        changes=remedy.changes,
    )
