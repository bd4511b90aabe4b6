"""Superseded: models and checkpoints that something newer has probably replaced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from nbmem import thresholds, wording
from nbmem.actions import Action, remedies
from nbmem.analysis import Snapshot
from nbmem.heap import Kind, Owner, names, safe_access
from nbmem.heap.safe_access import CONTAINERS
from nbmem.libraries.torch import models, tensors
from nbmem.rules import IF_DONE, Diagnosis, Priority, awaiting_backward, rule
from nbmem.wording import holding


@rule(Priority.OLD_TRIAL, "old-trials", "graph", guesses_intent=True)
def find_old_trials(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Several models of one class that only a container has."""
    heap = snapshot.heap
    unnamed = (snapshot.models & snapshot.outside_training) - snapshot.user_nodes
    for (variable, title), nodes in models_by_variable(snapshot, snapshot.named(unnamed)).items():
        owner = snapshot.paths.route(min(nodes)).root.owner
        root = snapshot.node_of(owner)
        of_class = {node for node in snapshot.models if heap.title(node) == title and snapshot.is_named(node)}
        siblings = of_class & heap.below([root])
        if len(siblings) < thresholds.TRIAL_MODELS or root in snapshot.modules:
            continue
        has_winner = any(_was_picked(snapshot, node) for node in siblings - nodes)
        if _are_trials(snapshot, owner, nodes, has_winner, has_successor=of_class != siblings):
            remedy = remedies.retire(snapshot, nodes, _unshared_weights(snapshot, nodes), in_place=True)
            trials = wording.count(len(nodes), f"{title} model")
            summary = f"{variable} keeps {trials} that nothing else uses, probably old trials."
            advice = "Keep the scores and only the best model, or save each trial to disk."
            lead = "For now, run" if has_winner else "To drop all that have no name of their own, run"
            action = Action(f"Take {wording.count(len(nodes), 'model')} out of {owner.name}", remedy.changes)
            yield Diagnosis(
                "old-trials", "suspect", owner.name, summary, advice, action, lead=lead, stale=True
            )
            yield from awaiting_backward(snapshot, remedy)


def models_by_variable(snapshot: Snapshot, nodes: Iterable[int]) -> dict[tuple[str, str], set[int]]:
    """By (the variable that has them, their class). In a traceback, that is a function's variable."""
    found: dict[tuple[str, str], set[int]] = defaultdict(set)
    for node in sorted(nodes):
        found[snapshot.paths.variable(node), snapshot.heap.title(node)].add(node)
    return found


def _unshared_weights(snapshot: Snapshot, nodes: set[int]) -> set[int]:
    others = (snapshot.models & snapshot.outside_training) - nodes
    return set().union(*map(snapshot.weights, nodes)).difference(*map(snapshot.weights, others))


def _are_trials(
    snapshot: Snapshot, owner: Owner, nodes: set[int], has_winner: bool, has_successor: bool
) -> bool:
    """Whether they are trials and not an ensemble, which keeps being used as a whole once it is built."""
    usage, idle = snapshot.history.names.get(owner.name), snapshot.idle(nodes)
    uses, runs = (usage.uses_since_growth, len(usage.grew_in)) if usage else (0, 0)
    if all(_has_score(snapshot, node) for node in nodes):
        return has_winner or idle > 0 or not uses
    is_piling_up = runs >= thresholds.TRIAL_MODELS and not uses
    is_decided = has_winner and (idle > 0 or uses <= 1)
    return is_piling_up or is_decided or (has_successor and idle >= thresholds.IDLE_CELLS)


def _was_picked(snapshot: Snapshot, node: int) -> bool:
    """Whether a later cell gave this model a name. One from its own cell may be left over from the loop."""
    made_in = max(snapshot.cells_that_made(snapshot.buffers_of(snapshot.weights(node))), default=0)
    usages = (snapshot.history.names.get(root.path) for root in snapshot.heap.roots_at[node])
    return any(each and not each.is_loop_variable and (each.bound_in or 0) > made_in for each in usages)


def _has_score(snapshot: Snapshot, node: int) -> bool:
    """Whether the model sits in a small record, next to a number."""
    for parent in snapshot.heap.parents[node]:
        record = snapshot.objects[parent]
        if type(record) is list or safe_access.is_a(record, tuple):
            fields = list((list if type(record) is list else tuple).__iter__(record))
        else:
            by_name = record if safe_access.is_a(record, dict) else safe_access.instance_vars(record)
            fields = list(dict.values(by_name))
        if sum(map(models.is_module, fields)) == 1 and any(safe_access.is_a(each, float) for each in fields):
            return True
    return False


@rule(Priority.SUPERSEDED, "stale-model", "graph", guesses_intent=True)
def find_idle_models(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A model that sits idle while a newer one of its kind is in use."""
    named = filter(snapshot.is_named, snapshot.models & snapshot.outside_training)
    oldest_first = sorted(named, key=lambda node: _oldest_serial(snapshot, node))
    idle = {}
    for node in oldest_first:
        optimizers = (o for o in snapshot.optimizers if snapshot.trained_by(o) & snapshot.weights(node))
        idle[node] = snapshot.idle([node, *optimizers])
    for position, node in enumerate(oldest_first):
        if idle[node] < thresholds.IDLE_CELLS or node not in snapshot.user_nodes:
            continue
        architecture = _architecture(snapshot, node)
        in_use = (other for other in oldest_first[position + 1 :] if idle[other] < thresholds.IDLE_CELLS)
        newer = [other for other in in_use if _architecture(snapshot, other) == architecture]
        if newer:
            name = snapshot.paths.to(node)
            remedy = remedies.retire(snapshot, {node}, _unshared_weights(snapshot, {node}))
            summary = (
                f"`{name}` has not been used for {wording.count(idle[node], 'cell')}, while "
                f"`{snapshot.paths.to(newer[-1])}`, a newer {architecture[0]}, has."
            )
            yield Diagnosis.with_remedy("stale-model", "suspect", name, summary, remedy, IF_DONE, stale=True)
            yield from awaiting_backward(snapshot, remedy)


def _architecture(snapshot: Snapshot, node: int) -> tuple[object, ...]:
    """A model's class. For torch's own classes, such as `Sequential`, its layout is included too."""
    model = snapshot.objects[node]
    if not safe_access.class_module(type(model)).startswith("torch."):
        return (safe_access.type_name(model),)
    state = models.state(model)
    shapes = [tensors.field(each, "shape") for each in state.values() if tensors.is_strided(each)]
    matrices = [shape for shape in shapes if len(shape) > 1]
    ends = (matrices[0][1], matrices[-1][0]) if matrices else ()  # the sizes of its input and its output
    return (safe_access.type_name(model), *state, *ends)


def _oldest_serial(snapshot: Snapshot, model: int) -> int:
    buffers = snapshot.buffers_of(snapshot.weights(model))
    return min((snapshot.births[each].serial for each in buffers), default=0)


@rule(Priority.SUPERSEDED, "checkpoint", guesses_intent=True)
def find_loaded_checkpoints(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A state dict that had a model's values after a cell that read it. `tracking.copies` compares them."""
    heap = snapshot.heap
    for name, usage in snapshot.history.names.items():
        if usage.copy_of is None:
            continue
        model, cell = usage.copy_of
        own, models_own = (Owner(Kind.NAME, each) for each in (name, model))
        if own not in heap.bits or models_own not in heap.bits:
            continue
        buffers = [n for n in snapshot.buffers_by_owner[own] if snapshot.roles[n] in ("tensors", "arrays")]
        holders = snapshot.users_of(buffers)
        if holders and all(snapshot.is_a(snapshot.node_of(each), CONTAINERS) for each in holders):
            summary = (
                f"{holding(names(holders))} what looks like a second copy of the weights of `{model}`: "
                f"samples of their values were the same after cell {cell}."
            )
            remedy = remedies.remove_names(snapshot, holders)
            yield Diagnosis.with_remedy("checkpoint", "suspect", name, summary, remedy, IF_DONE)
