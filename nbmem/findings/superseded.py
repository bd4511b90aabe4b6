"""Superseded: models and checkpoints whose job a newer thing does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbmem import wording
from nbmem.adapters import models, tensors
from nbmem.adapters.inventory import CONTAINERS
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence, holding, names
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.walk import reach

_IDLE_MODEL = 5  # cells
_FEWEST_TRIALS = 3


def _kind(evidence: Evidence, node: int) -> tuple[object, ...]:
    """Its class. torch's own containers say nothing about a model, so for those its layout counts too."""
    model = evidence.objects[node]
    if not inert.class_module(type(model)).startswith("torch."):
        return (inert.type_name(model),)
    state = models.state(model)
    shapes = [tensors.field(each, "shape") for each in state.values() if tensors.is_strided(each)]
    matrices = [shape for shape in shapes if len(shape) > 1]
    ends = (matrices[0][1], matrices[-1][0]) if matrices else ()  # the sizes of its input and its output
    return (inert.type_name(model), *state, *ends)


def _age(evidence: Evidence, node: int) -> int:
    return min(
        (evidence.snapshot.births[each].serial for each in evidence.buffers_of(evidence.weights(node))),
        default=0,
    )


def _all_weights(evidence: Evidence, nodes: set[int]) -> set[int]:
    others = (evidence.models & evidence.outside_training) - nodes
    return set().union(*map(evidence.weights, nodes)).difference(*map(evidence.weights, others))


def old_trials(evidence: Evidence) -> Iterator[Diagnosis]:
    """Several models of one class that only a container has."""
    heap = evidence.heap
    collections: dict[tuple[Owner, str], set[int]] = defaultdict(set)
    for node in sorted(evidence.models & evidence.outside_training):
        if evidence.is_named(node) and node not in evidence.user_nodes:
            collections[evidence.paths.route(node).root.owner, heap.title(node)].add(node)
    for (owner, title), nodes in collections.items():
        root = evidence.node_of(owner)
        of_class = {node for node in evidence.models if heap.title(node) == title and evidence.is_named(node)}
        siblings = of_class & heap.below(root)
        if len(siblings) < _FEWEST_TRIALS or root in evidence.modules:
            continue
        has_winner = any(_was_picked(evidence, node) for node in siblings - nodes)
        if _are_trials(evidence, owner, nodes, has_winner, has_successor=of_class != siblings):
            remedy = remedies.retire(evidence, nodes, _all_weights(evidence, nodes), in_place=True)
            yield Diagnosis(
                kind="old-trials",
                verdict="suspect",
                subject=owner.name,
                summary=f"`{owner.name}` keeps {wording.count(len(nodes), f'{title} model')} that "
                "nothing else uses.",
                advice="Keep the scores and only the best model, or save each trial to disk. "
                + remedy.advice("For now, run" if has_winner else "Give the best one a name, then run"),
                action=f"Take {wording.count(len(nodes), 'model')} out of {owner.name}",
                changes=remedy.changes,
                stale=True,
            )
            yield from remedies.awaiting_backward(evidence, remedy)


def _are_trials(
    evidence: Evidence, owner: Owner, nodes: set[int], has_winner: bool, has_successor: bool
) -> bool:
    """An ensemble is used as a whole once it is built. Trials are scored, piled up, picked from or left."""
    usage, idle = evidence.history.names.get(owner.name), evidence.idle(nodes)
    uses, runs = (usage.uses_since_growth, len(usage.grew_in)) if usage else (0, 0)
    if all(_has_score(evidence, node) for node in nodes):
        return has_winner or idle > 0 or not uses
    is_piling_up = runs >= _FEWEST_TRIALS and not uses
    return is_piling_up or (has_winner and (idle > 0 or uses <= 1)) or (has_successor and idle >= _IDLE_MODEL)


def _was_picked(evidence: Evidence, node: int) -> bool:
    """Whether a name was given to this model on purpose, and is not just left over from a loop."""
    made_in = max(evidence.cells_that_made(evidence.buffers_of(evidence.weights(node))), default=0)
    for root in evidence.heap.roots_at[node]:
        usage = evidence.history.names.get(root.path)
        is_later = usage is not None and not usage.is_loop_variable and (usage.bound_in or 0) > made_in
        if is_later or "best" in root.path:
            return True
    return False


def _has_score(evidence: Evidence, node: int) -> bool:
    """Whether the model sits in a small record, next to a number."""
    for parent in evidence.heap.parents[node]:
        record = evidence.objects[parent]
        is_sequence = inert.is_exactly(record, (list,)) or inert.is_a(record, tuple)
        fields = (
            list(record)
            if is_sequence
            else list(dict.values(record if inert.is_a(record, dict) else inert.instance_vars(record)))
        )
        if sum(map(models.is_module, fields)) == 1 and any(inert.is_a(each, float) for each in fields):
            return True
    return False


def idle_models(evidence: Evidence) -> Iterator[Diagnosis]:
    named = sorted(evidence.models & evidence.outside_training, key=lambda node: _age(evidence, node))
    named = list(filter(evidence.is_named, named))
    idle = {
        node: evidence.idle(
            [node, *(o for o in evidence.optimizers if evidence.trained_by(o) & evidence.weights(node))]
        )
        for node in named
    }
    for position, node in enumerate(named):
        if idle[node] < _IDLE_MODEL or node not in evidence.user_nodes:
            continue
        kind = _kind(evidence, node)
        newer = [
            other
            for other in named[position + 1 :]
            if idle[other] < _IDLE_MODEL and _kind(evidence, other) == kind
        ]
        if newer:
            name, remedy = (
                evidence.paths.to(node),
                remedies.retire(evidence, {node}, _all_weights(evidence, {node})),
            )
            yield Diagnosis(
                kind="stale-model",
                verdict="suspect",
                subject=name,
                summary=f"`{name}` has not been used for {wording.count(idle[node], 'cell')}, while "
                f"`{evidence.paths.to(newer[-1])}`, a newer {kind[0]}, has.",
                advice=remedy.advice("If you are done with it, run"),
                action=remedy.label(),
                changes=remedy.changes,
                stale=True,
            )
            yield from remedies.awaiting_backward(evidence, remedy)


def loaded_checkpoints(evidence: Evidence) -> Iterator[Diagnosis]:
    """A state dict that has been copied into a model. One that was never loaded is there on purpose."""
    heap, data = evidence.heap, evidence.tensors | evidence.arrays
    for name, usage in evidence.history.names.items():
        roots = heap.roots_of.get(Owner(Kind.NAME, name))
        if not usage.loaded_from or not roots or not inert.is_a(evidence.objects[roots[0].node], dict):
            continue
        inside = reach([roots[0].node], heap.kids, avoid=evidence.modules | evidence.optimizers)
        dicts = (node for node in inside if inert.is_a(evidence.objects[node], dict))
        states = [node for node in dicts if evidence.kid_in(node, data) is not None]
        for model in sorted(filter(evidence.is_named, evidence.models)):
            keys = models.state(evidence.objects[model]).keys()
            matching = [node for node in states if _mostly(evidence.objects[node], set(keys))]
            holders = evidence.users_of(heap.below(*matching) - heap.below(model))
            if holders and all(
                inert.is_a(evidence.objects[evidence.node_of(h)], CONTAINERS) for h in holders
            ):
                remedy = remedies.remove_names(evidence, holders)
                yield Diagnosis(
                    kind="checkpoint",
                    verdict="suspect",
                    subject=name,
                    summary=f"{holding(names(holders), 'still hold')} a checkpoint that has been loaded into "
                    f"`{evidence.paths.to(model)}`, which has its own copy.",
                    advice=remedy.advice(),
                    action=remedy.label(),
                    changes=remedy.changes,
                )
                break


def _mostly(state: dict[object, object], model_keys: set[str]) -> bool:
    """Whether most keys are the model's, with or without a prefix such as `module.`."""
    keys = [key for key in dict.keys(state) if type(key) is str]
    return 2 * sum(key in model_keys or key.partition(".")[2] in model_keys for key in keys) > len(keys)
