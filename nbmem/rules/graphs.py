"""Dragged along: a result keeps its autograd graph, with all that the forward pass saved for backward.

One graph is part of normal training, since its backward may be in the next cell. What matters is how many
forward passes are in it, which `count_passes` works out from its shape.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbmem import thresholds, wording
from nbmem.actions import Action, cut_of, remedies
from nbmem.analysis import Snapshot, how_it_was_dropped
from nbmem.libraries.torch import autograd, models, tensors
from nbmem.rules import Diagnosis, Priority, rule
from nbmem.wording import holding

_SCALAR = 16  # bytes; a node that saves no more than this only adds up or scales


class Passes(NamedTuple):
    separate: int  # forward passes through the same weights, of which none feeds another
    repeats: int  # how often the most used weight takes part; a recurrent network has many in one pass
    are_losses: bool  # Each of the separate passes ends in a loss.
    bound: str = ""  # "about " or "at least ", if some of them are in batches

    @property
    def counted(self) -> str:
        return f"{self.bound}{self.separate:,}"

    @property
    def remedies(self) -> str:
        """Both of them, since only the user knows whether a backward is coming."""
        values = "If only the values matter, keep `.item()` or `.detach()`, or use `torch.no_grad()`."
        if self.separate > 1:
            return f"{values} For training, run the backward of each pass as it comes: gradients add up."
        if self.repeats >= thresholds.PASSES:
            return f"{values} For one long sequence, run backward on pieces, and detach the state in between."
        return values


@rule(Priority.GRAPH, "graph")
def find_graphs(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Results that keep the autograd graphs of several forward passes, or one that is probably not needed."""
    heap = snapshot.heap
    offered = {node: remedies.detach(snapshot, node) for node in sorted(snapshot.results)}
    detach = {node: change for node, change in offered.items() if change}
    by_holders: dict[int, list[int]] = defaultdict(list)
    for node in detach:
        by_holders[heap.masks.get(node, 0) & snapshot.user_mask].append(node)
    cuts = {mask: cut_of(detach[node] for node in nodes) for mask, nodes in by_holders.items()}
    for masks, buffers in snapshot.group(cuts):
        if not snapshot.matters(buffers):
            continue
        results = sorted(node for mask in masks for node in by_holders[mask])
        passes = count_passes(snapshot, results)
        verdict, reason = _judge(snapshot, results, buffers, passes)
        if not verdict:
            continue
        holders = snapshot.names_of(results)
        values: Counter[str] = Counter()
        for node in results:
            values.update(tensors.shown_by_device(snapshot.objects[node]))
        behind = "the autograd graph behind them"
        if passes.separate > 1:
            behind = f"the autograd graphs of {passes.counted} separate forward passes"
        yield Diagnosis(
            kind="graph",
            verdict=verdict,
            subject=holders[0],
            summary=f"{holding(holders)} {wording.amount(values)} of values, but also {behind}. {reason}",
            advice=passes.remedies,
            action=Action(f"Detach {wording.listing(holders, 3)}", [detach[node] for node in results]),
            lead="Run" if verdict == "leak" else "If no backward is coming, run",
        )


def count_passes(snapshot: Snapshot, starts: Iterable[int]) -> Passes:
    """For the graphs of these tensors or graph nodes.

    The body of a graph lies between the nodes that saved something. Above it results are only added up or
    collected, and below it weights are only transposed or cast. Each connected part of the body is a pass.
    """
    heap, objects = snapshot.heap, snapshot.objects
    others = set(range(len(objects))) - snapshot.graph_nodes
    nodes = heap.below((kid for node in starts for kid in (node, *heap.kids[node])), avoid=others) - others
    leaves = {node for node in nodes if autograd.leaf_of(objects[node]) is not None}
    saving = {node for node in nodes - leaves if _has_saved_something(snapshot, node)}
    outside = others | (snapshot.graph_nodes - nodes)
    body = heap.below(saving, avoid=outside) & heap.above(saving, avoid=outside)
    separate, repeats, waiting = Counter[int](), Counter[int](), set(body)
    whole, in_whole = Counter[int](), Counter[int]()  # the same for the parts that have no batch
    while waiting:
        part, used = [waiting.pop()], Counter[int]()
        for node in part:
            neighbours = {kid for kid in heap.kids[node] if (node, kid) not in heap.inexact_edges}
            neighbours.update(each for each in heap.parents[node] if (each, node) not in heap.inexact_edges)
            neighbours &= waiting
            waiting -= neighbours
            part += neighbours
            kids = heap.batches[node].references if node in heap.batches else Counter(heap.kids[node])
            for kid, times in kids.items():
                if kid in nodes and kid not in body:
                    used.update(dict.fromkeys(leaves & heap.below([kid], avoid=outside), times))
        separate.update(used.keys())
        repeats.update(used)
        if heap.batches.keys().isdisjoint(part):
            whole.update(used.keys())
            in_whole.update(used)
    # A batch may have many passes. Each uses a weight as often as those that were seen whole do.
    scaled = [round(repeats[leaf] * count / in_whole[leaf]) for leaf, count in whole.items() if count > 1]
    most = max([*separate.values(), *scaled], default=0)
    batches = [heap.batches[node] for node in nodes & heap.batches.keys()]
    losses = sum(autograd.is_loss(objects[node]) for node in nodes) + sum(map(autograd.count_losses, batches))
    bound = "" if not batches else "about " if scaled else "at least "
    return Passes(most, max(repeats.values(), default=0), losses >= most, bound)


def _has_saved_something(snapshot: Snapshot, node: int) -> bool:
    heap = snapshot.heap
    saved = (kid for kid in heap.kids[node] if kid not in snapshot.graph_nodes and kid in heap.masks)
    return any(heap.size(heap.below([kid], avoid=snapshot.graph_nodes)) > _SCALAR for kid in saved)


def _judge(snapshot: Snapshot, results: list[int], buffers: set[int], passes: Passes) -> tuple[str, str]:
    """A verdict and its reason, or two empty strings for a graph that may be part of normal training."""
    inside = snapshot.heap.below(results, avoid=snapshot.modules)
    weights = inside & snapshot.where(models.is_parameter)
    lost = weights - snapshot.outside_training - snapshot.trained
    # Saliency maps and adversarial examples take the gradient of an input.
    inputs = (snapshot.objects[node] for node in (inside & snapshot.tensors) - weights)
    has_input = any(tensors.is_leaf(each) and tensors.field(each, "requires_grad") for each in inputs)
    if snapshot.matters(snapshot.buffers_of(lost) & buffers) or (
        2 * len(lost) > len(weights) and not has_input
    ):
        dropped = snapshot.dropped_name_behind(snapshot.buffers_of(lost), role="model")
        verdict = "leak" if dropped and dropped.deleted and not has_input else "suspect"
        return verdict, f"That keeps weights that no model has.{how_it_was_dropped(dropped)}"
    # A few passes are often added up for one backward, as in a GAN. A list has no such reason.
    if passes.separate >= thresholds.MANY_PASSES or min(passes.separate, len(results)) >= thresholds.PASSES:
        # A loss can have its backward at once. Other results, such as a policy's actions, may have to wait.
        return "leak" if passes.are_losses else "suspect", "Each has all that it saved for backward."
    cells = snapshot.cells_that_made(buffers - snapshot.buffers_of(weights))
    enough = thresholds.FILLING_CELLS if passes.separate > 1 else thresholds.GROWING_CELLS
    if passes.repeats >= len(cells) >= enough:
        since = f"It has been growing since cell {min(cells)}"
        return "suspect", f"{since}, and goes through the same weights {passes.repeats:,} times."
    newest = max(snapshot.births[node].last or 0 for node in buffers)
    if snapshot.history.is_long_ago(newest):
        return "suspect", f"It has been waiting since {f'cell {newest}' if newest else 'nbmem was loaded'}."
    sources = [n for n in snapshot.named(snapshot.models) if snapshot.weights(n) & weights]
    is_eval = sources and not any(models.is_training(snapshot.objects[model]) for model in sources)
    if is_eval and not (has_input or passes.are_losses) and snapshot.trained.isdisjoint(weights):
        name = snapshot.paths.to(sources[0])
        return "suspect", f"`{name}` is in eval mode and has no optimizer, so a backward is unlikely."
    return "", ""
