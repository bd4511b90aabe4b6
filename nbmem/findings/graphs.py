"""Dragged along: autograd graphs that results keep alive."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbmem import wording
from nbmem.adapters import models, tensors
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence, cut_of, holding, names, told
from nbmem.heap import inert
from nbmem.heap.terms import Cut
from nbmem.heap.walk import reach

_LONGEST_WAIT = 4  # cells after which a graph is no longer awaiting its backward, even if it is looked at


def graphs(evidence: Evidence) -> Iterator[Diagnosis]:
    heap = evidence.heap
    detach = {
        node: change for node in sorted(evidence.results) if (change := remedies.detach(evidence, node))
    }
    by_holders: dict[int, list[int]] = defaultdict(list)
    for node in detach:
        by_holders[heap.masks[node] & evidence.user_mask].append(node)
    cuts = {mask: cut_of(detach[node] for node in nodes) for mask, nodes in by_holders.items()}
    for masks, buffers in evidence.group(cuts):
        if not evidence.matters(buffers):
            continue
        results = sorted(node for mask in masks for node in by_holders[mask])
        count = _count_graphs(evidence, {node: detach[node].cut for node in results})
        verdict, reason = _why_not_awaiting_backward(evidence, results, buffers, count)
        if verdict:
            holders = names(evidence.users_of(results))
            values = sum(tensors.shown_bytes(evidence.objects[node]) for node in results)
            behind = f"{count:,} autograd graphs" if count > 1 else "the autograd graph behind them"
            yield Diagnosis(
                kind="graph",
                verdict=verdict,
                subject=holders[0],
                summary=f"{holding(holders)} {wording.size(values)} of values, but also {behind}. {reason}",
                advice=_advice(evidence, results),
                action=f"Detach {wording.listing(holders, 3)}",
                changes=[detach[node] for node in results],
            )


def _count_graphs(evidence: Evidence, cuts: dict[int, Cut]) -> int:
    """How many separate forward passes these results come from. Sharing weights does not join two."""
    heap, count, seen = evidence.heap, 0, set[int]()
    for cut in cuts.values():
        waiting = [kid for _, kid in cut.edges if kid in evidence.graph_nodes]
        is_new, mine = bool(waiting), set[int]()
        while waiting:
            node = waiting.pop()
            inputs = [kid for kid in heap.kids[node] if kid in evidence.graph_nodes]
            if node not in mine and inputs:
                is_new &= node not in seen
                mine.add(node)
                waiting += [] if node in seen else inputs
        seen |= mine
        count += is_new
    return count


def _why_not_awaiting_backward(
    evidence: Evidence, results: list[int], buffers: set[int], count: int
) -> tuple[str, str]:
    """A verdict and its reason, or two empty strings for a graph that is part of normal training."""
    heap = evidence.heap
    inside = reach(results, heap.kids, avoid=evidence.modules)
    leaves = inside & evidence.where(models.is_parameter)
    lost = leaves - evidence.outside_training - evidence.trained
    if 2 * len(lost) > len(leaves) or evidence.matters(evidence.buffers_of(lost) & buffers):
        departure = evidence.departure_behind(buffers, role="model")
        return "leak", f"That keeps the weights of a model that is gone.{told(departure)}"
    in_containers = [node for node in results if node not in evidence.user_nodes]
    if count > 1 and len(in_containers) > 1:
        return "leak", "Each has all that its forward pass saved for backward."
    owners = [node for node in evidence.models if evidence.is_named(node) and evidence.weights(node) & leaves]
    is_eval = owners and not any(inert.attribute(evidence.objects[model], "training") for model in owners)
    # Saliency maps and adversarial examples take the gradient of an input, in eval mode.
    inputs = (evidence.objects[node] for node in (inside & evidence.tensors) - leaves)
    if is_eval and not any(tensors.is_leaf(each) and tensors.field(each, "requires_grad") for each in inputs):
        return "leak", f"`{evidence.paths.to(owners[0])}` is in eval mode, so no backward is coming."
    usages, saved = evidence.usages(results), buffers - evidence.buffers_of(leaves)
    # By holder: a forward pass that is stepped through over several cells has a name for each step.
    cells = max(
        (evidence.cells_that_made(saved.intersection(nodes)) for nodes in heap.buffers_by_mask.values()),
        key=len,
    )
    if len(cells) > 1 and any(len(usage.grew_in) > 1 for usage in usages):
        return "leak", f"It has been growing since cell {min(cells)}."
    if idle := evidence.idle(results):
        return "suspect", f"Nothing has used it for {wording.count(idle, 'cell')}."
    waited = min((evidence.history.tick - 1 - usage.bound for usage in usages), default=0)
    if waited >= _LONGEST_WAIT and not in_containers:
        return "suspect", f"No backward has come in {wording.count(waited, 'cell')}."
    return "", ""


def _advice(evidence: Evidence, results: list[int]) -> str:
    are_scalars = all(tensors.field(evidence.objects[node], "numel")() == 1 for node in results)
    method = "item" if are_scalars and evidence.user_nodes.isdisjoint(results) else "detach"
    fix = remedies.code_for_each(evidence, results, method)
    return f"Keep only the values: {fix}. Or compute them under `torch.no_grad()`."
