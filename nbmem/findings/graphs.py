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
        results = [node for mask in masks for node in by_holders[mask]]
        count = _count_graphs(evidence, {node: detach[node].cut for node in results})
        verdict, reason = _why_not_awaiting_backward(evidence, results, buffers, count)
        if verdict:
            holders = names(evidence.users_of(results))
            values = sum(tensors.shown_bytes(evidence.objects[node]) for node in results)
            yield Diagnosis(
                "graph", verdict, holders[0],
                f"{holding(holders)} {wording.size(values)} of values, but "
                f"{wording.count(max(1, count), 'autograd graph')} with them. {reason}",
                _advice(evidence, results), f"Detach {wording.listing(holders, 3)}",
                [detach[node] for node in results],
            )  # fmt: skip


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
    lost = {
        leaf
        for leaf in leaves - evidence.outside_training
        if not any(leaf in evidence.trained_by(o) for o in evidence.optimizers if evidence.is_named(o))
    }
    if 2 * len(lost) > len(leaves) or evidence.matters(evidence.buffers_of(lost) & buffers):
        departure = evidence.departure_behind(buffers, role="model")
        return "leak", f"That keeps the weights of a model that is gone.{told(departure)}"
    owners = [m for m in evidence.models if evidence.is_named(m) and evidence.weights(m) & leaves]
    in_containers = [node for node in results if node not in evidence.user_nodes]
    if count > 1 and len(in_containers) > 1:
        return "leak", "Each keeps what its forward pass saved for backward."
    if owners and not any(inert.attribute(evidence.objects[model], "training") for model in owners):
        is_trained = any(
            evidence.trained_by(o) & leaves for o in filter(evidence.is_named, evidence.optimizers)
        )
        is_loss = all(tensors.field(evidence.objects[node], "numel")() == 1 for node in results)
        # `from_pretrained` hands out models in eval mode, and people do train them like that.
        if not (is_trained and is_loss) or evidence.idle(results):
            return "leak", f"`{evidence.paths.to(owners[0])}` is in eval mode, so no backward is coming."
    cells = [
        evidence.cells_that_made(buffers.intersection(nodes) - evidence.buffers_of(leaves))
        for nodes in heap.buffers_by_mask.values()
    ]
    grew = any(
        len(evidence.history.names[name].grew_in) > 1
        for name in names(evidence.users_of(results))
        if name in evidence.history.names
    )
    if grew and (longest := max(cells, key=len)) and len(longest) > 1:
        return "leak", f"The graph has been growing since cell {min(longest)}."
    bound = [
        evidence.history.names[n].bound
        for n in names(evidence.users_of(results))
        if n in evidence.history.names
    ]
    waited = evidence.history.tick - 1 - max(bound, default=evidence.history.tick)
    if idle := evidence.idle(results):
        return "suspect", f"Nothing has used it for {wording.count(idle, 'cell')}."
    if waited >= _LONGEST_WAIT and not in_containers:
        return "suspect", f"No backward has come in {wording.count(waited, 'cell')}."
    return "", ""


def _advice(evidence: Evidence, results: list[int]) -> str:
    named = [
        root.path
        for node in results
        for root in evidence.heap.roots_at.get(node, ())
        if root.path.isidentifier() and root.owner in evidence.users_of([node])
    ]
    if len(named) >= len(results):
        return f"Run `{'; '.join(f'{name} = {name}.detach()' for name in named[:3])}`, or compute it under `torch.no_grad()`."
    are_scalars = all(tensors.field(evidence.objects[node], "numel")() == 1 for node in results)
    path = evidence.paths.to(next(node for node in results if node not in evidence.user_nodes))
    return f"Store `{path}.{'item' if are_scalars else 'detach'}()` instead of the tensor, or compute it under `torch.no_grad()`."
