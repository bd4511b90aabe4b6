"""Superseded: models and checkpoints whose job a newer thing does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbmem import wording
from nbmem.adapters import models
from nbmem.adapters.inventory import CONTAINERS
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence, holding, names
from nbmem.heap import inert
from nbmem.heap.terms import Kind, Owner
from nbmem.heap.walk import reach

_IDLE_MODEL = 5  # cells
_FEWEST_TRIALS = 3


def _kind(evidence: Evidence, node: int) -> tuple[str, ...]:
    """Its class. torch's own containers say nothing about a model, so for those its layout counts too."""
    model = evidence.objects[node]
    is_generic = inert.class_module(type(model)).startswith("torch.")
    return (inert.type_name(model), *(models.state(model) if is_generic else ()))


def _age(evidence: Evidence, node: int) -> int:
    return min(
        (evidence.snapshot.births[each].serial for each in evidence.buffers_of(evidence.weights(node))),
        default=0,
    )


def _all_weights(evidence: Evidence, nodes: set[int]) -> set[int]:
    others = (evidence.models & evidence.outside_training) - nodes
    return set().union(*map(evidence.weights, nodes)).difference(*map(evidence.weights, others))


def old_trials(evidence: Evidence) -> Iterator[Diagnosis]:
    """Several models of one kind that only a container has. Unlike an ensemble's, they come with scores."""
    heap = evidence.heap
    collections: dict[tuple[Owner, tuple[str, ...]], set[int]] = defaultdict(set)
    for node in sorted(evidence.models & evidence.outside_training):
        holders = evidence.users_of([node])
        if holders and node not in evidence.user_nodes:
            collections[evidence.paths.route(node).root.owner, _kind(evidence, node)[:1]].add(node)
    for (owner, kind), nodes in collections.items():
        root = evidence.node_of(owner)
        siblings = {node for node in evidence.models & heap.below(root) if heap.title(node) == kind[0]}
        usage, idle = evidence.history.names.get(owner.name), evidence.idle(nodes)
        if all(_has_score(evidence, node) for node in nodes):
            is_old = len(siblings) >= _FEWEST_TRIALS and (
                bool(idle or siblings - nodes) or not usage or not usage.uses_since_growth
            )
        else:
            is_piling_up = (
                usage is not None and len(usage.grew_in) >= _FEWEST_TRIALS and not usage.uses_since_growth
            )
            has_a_winner = bool(siblings - nodes) and (
                idle > 0 or usage is None or usage.uses_since_growth <= 1
            )
            is_old = len(siblings) >= _FEWEST_TRIALS and (is_piling_up or has_a_winner or idle >= _IDLE_MODEL)
        if is_old and root not in evidence.modules:
            weights = _all_weights(evidence, nodes)
            remedy = remedies.retire(evidence, nodes, weights, in_place=True)
            yield Diagnosis(
                kind="old-trials",
                verdict="suspect",
                subject=owner.name,
                summary=f"`{owner.name}` keeps {wording.count(len(nodes), f'{kind[0]} model')} that "
                "nothing else uses.",
                advice="Keep the scores and only the best model, or save each trial to disk. "
                + remedy.advice("For now, run"),
                action=f"Take {wording.count(len(nodes), 'model')} out of {owner.name}",
                changes=remedy.changes,
                stale=True,
            )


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


def loaded_checkpoints(evidence: Evidence) -> Iterator[Diagnosis]:
    """A state dict that has been copied into a model. One that was never loaded is there on purpose."""
    heap = evidence.heap
    for name, usage in evidence.history.names.items():
        roots = heap.roots_of.get(Owner(Kind.NAME, name))
        if not usage.loaded_from or not roots or not inert.is_a(evidence.objects[roots[0].node], dict):
            continue
        inside = reach([roots[0].node], heap.kids, avoid=evidence.modules | evidence.optimizers)
        states = [
            node
            for node in inside
            if inert.is_a(evidence.objects[node], dict)
            and evidence.kid_in(node, evidence.tensors) is not None
        ]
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
