"""Dragged along: something small keeps something large alive, as a loss does its autograd graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbmem import thresholds, wording
from nbmem.actions import Action, Change, changes, cut_of, remedies
from nbmem.analysis import Snapshot, how_it_was_dropped
from nbmem.heap import BufferBatch, Cut, safe_access
from nbmem.libraries import pandas as tables
from nbmem.libraries.torch import models, tensors
from nbmem.rules import Diagnosis, Priority, rule
from nbmem.wording import holding


@rule(Priority.GRAPH, "graph")
def find_graphs(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Results that keep their autograd graphs, though no backward is coming.

    In [1]: model = nn.Sequential(nn.Linear(8, 1024), nn.ReLU())
    In [2]: losses = [model(torch.ones(1024, 8)).mean() for _ in range(3)]
    """
    heap = snapshot.heap
    offered = {node: remedies.detach(snapshot, node) for node in sorted(snapshot.results)}
    detach = {node: change for node, change in offered.items() if change}
    by_holders: dict[int, list[int]] = defaultdict(list)
    for node in detach:
        by_holders[heap.masks[node] & snapshot.user_mask].append(node)
    cuts = {mask: cut_of(detach[node] for node in nodes) for mask, nodes in by_holders.items()}
    for masks, buffers in snapshot.group(cuts):
        if not snapshot.matters(buffers):
            continue
        results = sorted(node for mask in masks for node in by_holders[mask])
        count = _count_graphs(snapshot, {node: detach[node].cut for node in results})
        verdict, reason = _why_not_awaiting_backward(snapshot, results, buffers, count)
        if not verdict:
            continue
        holders = snapshot.names_of(results)
        values = sum(tensors.shown_bytes(snapshot.objects[node]) for node in results)
        behind = f"{count:,} autograd graphs" if count > 1 else "the autograd graph behind them"
        summary = f"{holding(holders)} {wording.size(values)} of values, but also {behind}. {reason}"
        action = Action(f"Detach {wording.listing(holders, 3)}", [detach[node] for node in results])
        yield Diagnosis("graph", verdict, holders[0], summary, _graph_advice(snapshot, results), action)


def _count_graphs(snapshot: Snapshot, cuts: dict[int, Cut]) -> int:
    """How many separate forward passes these results come from. Sharing weights does not join two."""
    heap, count, seen = snapshot.heap, 0, set[int]()
    for cut in cuts.values():
        waiting = [kid for _, kid in cut.edges if kid in snapshot.graph_nodes]
        is_new, this_graph = bool(waiting), set[int]()
        while waiting:
            node = waiting.pop()
            inputs = [kid for kid in heap.kids[node] if kid in snapshot.graph_nodes]
            if node not in this_graph and inputs:
                is_new &= node not in seen
                this_graph.add(node)
                waiting += [] if node in seen else inputs
        seen |= this_graph
        count += is_new
    return count


def _why_not_awaiting_backward(
    snapshot: Snapshot, results: list[int], buffers: set[int], count: int
) -> tuple[str, str]:
    """A verdict and its reason, or two empty strings for a graph that is part of normal training."""
    heap = snapshot.heap
    inside = heap.below(results, avoid=snapshot.modules)
    leaves = inside & snapshot.where(models.is_parameter)
    lost = leaves - snapshot.outside_training - snapshot.trained
    if 2 * len(lost) > len(leaves) or snapshot.matters(snapshot.buffers_of(lost) & buffers):
        dropped = snapshot.dropped_name_behind(buffers, role="model")
        return "leak", f"That keeps the weights of a model that is gone.{how_it_was_dropped(dropped)}"
    in_containers = [node for node in results if node not in snapshot.user_nodes]
    if count > 1 and len(in_containers) > 1:
        return "leak", "Each has all that its forward pass saved for backward."
    sources = [n for n in snapshot.models if snapshot.is_named(n) and snapshot.weights(n) & leaves]
    is_eval = sources and not any(_is_training(snapshot, model) for model in sources)
    # Saliency maps and adversarial examples take the gradient of an input, in eval mode.
    inputs = (snapshot.objects[node] for node in (inside & snapshot.tensors) - leaves)
    if is_eval and not any(tensors.is_leaf(each) and tensors.field(each, "requires_grad") for each in inputs):
        return "leak", f"`{snapshot.paths.to(sources[0])}` is in eval mode, so no backward is coming."
    usages, saved = snapshot.usages(results), buffers - snapshot.buffers_of(leaves)
    # Count cells for each holder: a forward pass that is spread over several cells has a name for each step.
    by_holder = (saved.intersection(nodes) for nodes in heap.buffers_by_mask.values())
    cells = max(map(snapshot.cells_that_made, by_holder), key=len)
    if len(cells) > 1 and any(len(usage.grew_in) > 1 for usage in usages):
        return "leak", f"It has been growing since cell {min(cells)}."
    if idle := snapshot.idle(results):
        return "suspect", f"Nothing has used it for {wording.count(idle, 'cell')}."
    waited = min((snapshot.history.tick - 1 - usage.bound for usage in usages), default=0)
    if waited >= thresholds.BACKWARD_WAIT_CELLS and not in_containers:
        return "suspect", f"No backward has come in {wording.count(waited, 'cell')}."
    return "", ""


def _graph_advice(snapshot: Snapshot, results: list[int]) -> str:
    are_scalars = all(tensors.field(snapshot.objects[node], "numel")() == 1 for node in results)
    method = "item" if are_scalars and snapshot.user_nodes.isdisjoint(results) else "detach"
    fix = remedies.code_for_each(snapshot, results, method)
    return f"Keep only the values: {fix}. Or compute them under `torch.no_grad()`."


@rule(Priority.DRAGGED_ALONG, "slice")
def find_slices(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Small views of a large buffer that nothing else needs.

    In [1]: first_row = torch.ones(1024, 1024)[0]
    """
    heap = snapshot.heap
    visible = heap.below(snapshot.user_nodes)
    by_holders: dict[int, dict[int, Change]] = defaultdict(dict)
    for node, buffer in heap.buffers.items():
        if node in snapshot.claimed or node not in visible or not buffer.nbytes:
            continue
        if type(heap.objects[node]) is BufferBatch or _has_one_large_view(snapshot, node):
            continue
        views = [view for view in _views_of(snapshot, node) if snapshot.is_held_directly(view, visible)]
        if views and _shown_bytes(snapshot, views) <= thresholds.SLICE_SHARE * buffer.nbytes:
            copies = {view: change for view in views if (change := _copy(snapshot, view))}
            if len(copies) == len(views):
                by_holders[heap.masks[node] & snapshot.user_mask].update(copies)
    for copies in by_holders.values():
        views = sorted(copies)
        if not snapshot.matters(heap.below(views)):
            continue
        holders = snapshot.names_of(views)
        buffers = snapshot.would_free(cut_of(copies.values()))
        method = "clone" if views[0] in snapshot.tensors else "copy"
        table = _table_of(snapshot, views[0])
        fix = remedies.code_for_each(snapshot, views if table is None else [table], method)
        summary = (
            f"{holding(holders)} {wording.size(_shown_bytes(snapshot, views))} in "
            f"{wording.count(len(views), 'slice')}, but a slice keeps all that it was cut from."
        )
        summary += snapshot.dropped_note(buffers)
        label = f"Copy the {'slice' if len(views) == 1 else 'slices'} in {wording.listing(holders, 3)}"
        action = Action(label, list(copies.values()))
        yield Diagnosis("slice", "suspect", holders[0], summary, f"Copy what you keep: {fix}.", action)


def _has_one_large_view(snapshot: Snapshot, node: int) -> bool:
    """A fast check for the usual buffer, whose only tensor covers most of it."""
    parents = snapshot.heap.parents[node]
    return (
        node in snapshot.storages
        and len(parents) == 1
        and parents[0] in snapshot.tensors
        and _shown_bytes(snapshot, parents) > thresholds.SLICE_SHARE * snapshot.heap.buffers[node].nbytes
    )


def _views_of(snapshot: Snapshot, buffer: int) -> list[int]:
    """The tensors and arrays whose values lie in `buffer`."""
    found = [buffer]
    seen = {buffer}
    for node in found:
        for parent in snapshot.heap.parents[node]:
            if parent not in seen and snapshot.is_view_edge(parent, node):
                seen.add(parent)
                found.append(parent)
    return [node for node in found if node not in snapshot.storages]


def _shown_bytes(snapshot: Snapshot, views: list[int]) -> int:
    """The size that copies of these views would have."""
    return sum(snapshot.heap.readers[node].shown_bytes(snapshot.objects[node]) for node in views)


def _copy(snapshot: Snapshot, node: int) -> Change | None:
    obj = snapshot.objects[node]
    if node in snapshot.arrays:
        return changes.copy_array(snapshot, node, _table_of(snapshot, node))
    if node in snapshot.tensors and tensors.is_strided(obj) and not tensors.field(obj, "requires_grad"):
        return changes.make_independent(snapshot, node, copy_values=True)
    return None


def _table_of(snapshot: Snapshot, array: int) -> int | None:
    """The DataFrame or Series whose values this array is."""
    route = snapshot.paths.route(array)
    around = [node for node in route.nodes if tables.is_table(snapshot.objects[node])]
    parent = snapshot.objects[route.nodes[-2]] if len(route.nodes) > 1 else None
    return around[-1] if around and safe_access.type_name(parent).endswith("Block") else None


@rule(Priority.DRAGGED_ALONG, "gradients")
def find_idle_gradients(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Gradients that no optimizer will use.

    In [1]: model = nn.Linear(1024, 1024); model(torch.ones(1024)).sum().backward()
    In [2]: model = model.requires_grad_(False)
    """
    objects = snapshot.objects
    for model in snapshot.named(snapshot.models):
        with_gradient = {node for node in snapshot.weights(model) if tensors.grad(objects[node]) is not None}
        frozen = {node for node in with_gradient if not tensors.field(objects[node], "requires_grad")}
        gradients = snapshot.buffers_of(snapshot.nodes(tensors.grad(objects[node]) for node in with_gradient))
        dropped = snapshot.dropped_name_behind(gradients, role="optimizer")
        is_finished = (dropped and dropped.deleted) or _is_used_for_inference(snapshot, model, gradients)
        idle = frozen | (with_gradient - snapshot.trained if is_finished else set())
        if idle and snapshot.matters(gradients):
            name = snapshot.paths.to(model)
            made = [changes.drop_gradient(snapshot, n, f"the gradients of {name}") for n in sorted(idle)]
            yield Diagnosis(
                kind="gradients",
                verdict="leak" if idle == frozen else "suspect",
                subject=name,
                summary=f"`{name}` still has the `.grad` of {wording.count(len(idle), 'parameter')} that "
                f"{'are frozen' if idle == frozen else 'no optimizer trains'}.{how_it_was_dropped(dropped)}",
                advice=f"Run `{name}.zero_grad(set_to_none=True)`.",
                action=Action(f"Drop the gradients of {name}", made),
            )


def _is_used_for_inference(snapshot: Snapshot, model: int, gradients: set[int]) -> bool:
    """Whether the model is in eval mode, and has been used since the cell of its last backward."""
    last_backward = max(snapshot.cells_that_made(gradients), default=None)
    if last_backward is None or _is_training(snapshot, model):
        return False
    return any((usage.used_in or 0) > last_backward for usage in snapshot.usages([model]))


def _is_training(snapshot: Snapshot, model: int) -> bool:
    return bool(safe_access.attribute(snapshot.objects[model], "training"))
