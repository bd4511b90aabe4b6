"""A model shares its weights with its optimizers and their schedulers, so they only free memory together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from nbmem.actions import cut_of, remedies
from nbmem.actions.remedies import Remedy
from nbmem.analysis import Snapshot, holders
from nbmem.heap import Kind, Owner
from nbmem.records import Holder


def merge_rows(snapshot: Snapshot, rows: Sequence[Holder]) -> list[Holder]:
    """The same rows, with one for each model and all that trains it. It has the others in `_with`."""
    merged, largest = list(rows), {row.name: row for row in sorted(rows, key=lambda row: row.reachable)}

    def rows_of(owners: list[Owner]) -> list[Holder]:
        first, *others = (largest[owner.name] for owner in owners)
        used_in = max(each._used_in or 0 for each in (first, *others)) or None
        freed = snapshot.heap.freed(cut_of(remove(snapshot, owners).changes))
        joint = holders.joint_rows(snapshot, owners, freed)
        return [replace(row, _with=tuple(others), _used_in=used_in) for row in joint]

    for owners in () if snapshot.is_partial else _groups(snapshot):
        names = {owner.name for owner in owners}
        if names <= largest.keys():
            without_models = rows_of(
                [each for each in owners if snapshot.node_of(each) not in snapshot.modules]
            )
            training = {
                row.device: row for row in without_models if row.retained >= max(1, snapshot.threshold)
            }
            merged = [row for row in merged if row.name not in names]
            merged += (replace(row, _training=training.get(row.device)) for row in rows_of(owners))
    return merged


def remove(snapshot: Snapshot, owners: Collection[Owner]) -> Remedy:
    """The last loss leads to the weights too. It is detached if its backward has run."""
    remedy = remedies.remove_names(snapshot, owners)
    if models := snapshot.modules.intersection(map(snapshot.node_of, owners)):
        weights = set[int]().union(*map(snapshot.weights, models))
        remedies.add_graphs(snapshot, remedy, weights, is_safe=True)
    return remedy


def _groups(snapshot: Snapshot) -> list[list[Owner]]:
    """The variables of each group, starting with that of its largest model."""
    variables: dict[int, list[Owner]] = defaultdict(list)
    for owner in snapshot.heap.owners:
        if owner.kind is Kind.NAME:
            variables[snapshot.node_of(owner)].append(owner)
    weights = {node: snapshot.weights(node) for node in snapshot.modules & variables.keys()}
    groups: list[set[int]] = []
    for optimizer in sorted(snapshot.optimizers & variables.keys()):
        trained = snapshot.trained_by(optimizer)
        partly = {node for node, own in weights.items() if own & trained}
        # Two experiments on one backbone stay apart, since one model has all of an optimizer's weights.
        if models := {node for node in partly if trained <= weights[node]} or partly:
            group = {optimizer, *models, *(snapshot.schedulers_of([optimizer]) & variables.keys())}
            overlapping = [each for each in groups if each & group]
            groups = [*(each for each in groups if each not in overlapping), group.union(*overlapping)]
    # A layer with a name of its own goes with its model, unless several groups use it.
    for part in weights.keys() - set[int]().union(*groups):
        users = [each for each in groups if any(weights[part] <= weights.get(node, set()) for node in each)]
        if weights[part] and len(users) == 1:
            users[0].add(part)

    def rank(node: int) -> tuple[int, bool, int]:
        return -len(weights.get(node, ())), node not in snapshot.optimizers, node

    return [[owner for node in sorted(group, key=rank) for owner in variables[node]] for group in groups]
