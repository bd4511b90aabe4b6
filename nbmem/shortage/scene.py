"""What the failed cell left on a device: its own variables, earlier trials, and a half-done forward pass."""

from __future__ import annotations

import types
from collections import defaultdict
from typing import NamedTuple

from nbmem.adapters import layers, models
from nbmem.adapters.inventory import CONTAINERS
from nbmem.findings.evidence import Evidence
from nbmem.heap import inert
from nbmem.heap.owners import Kind
from nbmem.heap.terms import Cut
from nbmem.heap.walk import reach
from nbmem.records import Layer

_FEWEST_TRIALS = 2  # earlier ones; a single twin may be a teacher or an average


class Trials(NamedTuple):
    number: int
    title: str
    path: str  # to the first of them
    buffers: set[int]


def earlier_trials(evidence: Evidence, device: str) -> Trials | None:
    """Models of one class other than the last, wherever they are: a search's own list is in the traceback."""
    heap = evidence.heap
    by_class: dict[str, list[int]] = defaultdict(list)
    for node in sorted(evidence.models):
        if heap.masks[node] and heap.sizes(evidence.buffers_of(evidence.weights(node)))[device]:
            by_class[heap.title(node)].append(node)
    found = []
    for title, nodes in by_class.items():
        *earlier, current = sorted(nodes, key=lambda node: _currency(evidence, node))
        if len(earlier) >= _FEWEST_TRIALS:
            weights = set[int]().union(*map(evidence.weights, earlier)) - evidence.weights(current)
            trainers = [node for node in evidence.optimizers if evidence.trained_by(node) & weights]
            going = {*earlier, *trainers, *weights}
            cut = Cut(
                frozenset(root for node in going for root in heap.roots_at.get(node, ())),
                frozenset((parent, node) for node in going for parent in heap.parents[node]),
            )
            buffers = {node for node in heap.freed(cut) if heap.buffers[node].device == device}
            found.append(Trials(len(earlier), title, _short_path(evidence, earlier[0]), buffers))
    return max(found, key=lambda trials: heap.size(trials.buffers), default=None)


def _currency(evidence: Evidence, node: int) -> tuple[int, int, int]:
    """Highest for the model that was at work: the newest, then the one that most variables have."""
    objects, parents = evidence.objects, evidence.heap.parents
    births = (evidence.snapshot.births[each] for each in evidence.buffers_of(evidence.weights(node)))
    # A variable may have the object around it, as `self` has a trial. A list of them all says nothing.
    around = {node, *parents[node], *(each for parent in parents[node] for each in parents[parent])}
    around = {each for each in around if not inert.is_a(objects[each], (*CONTAINERS, types.FrameType))}
    variables = sum(type(objects[parent]) is types.FrameType for each in around for parent in parents[each])
    return (
        max((birth.last or 0 for birth in births), default=0),
        variables + len(around & evidence.user_nodes),
        node,
    )


def _short_path(evidence: Evidence, node: int) -> str:
    """`trials[0]` in search(), and not the whole way down the traceback."""
    route = evidence.paths.route(node)
    path = evidence.paths.spell(route)
    frames = [obj for obj in map(evidence.objects.__getitem__, route.nodes) if type(obj) is types.FrameType]
    before, _, after = path.rpartition(".f_locals['")
    return (
        f"`{after.replace(chr(39) + ']', '', 1)}` in {frames[-1].f_code.co_name}()"
        if before and frames
        else f"`{path}`"
    )


def activations(evidence: Evidence, least: int) -> tuple[Layer, ...]:
    """The layers of the model whose graph has saved the most, if that is `least` bytes or more."""
    if not evidence.graph_nodes:
        return ()
    heap, best = evidence.heap, list[Layer]()
    in_graphs = reach(evidence.graph_nodes, heap.kids)
    for node in sorted(evidence.models):
        if heap.masks[node] and not in_graphs.isdisjoint(evidence.weights(node)):
            model = evidence.objects[node]
            named = [root.path for root in heap.roots_at.get(node, ()) if root.owner.kind is Kind.NAME]
            title = named[0] if named else heap.title(node)
            layer_of = layers.by_weights(heap, layers.layer_names(title, model))
            saved = layers.saved_activations(heap, layer_of, models.state(model).values())
            if saved.total() >= max(least, best[0].activations if best else 1):
                best = layers.rows(title, model, saved, is_training=True)
    return tuple(best)
