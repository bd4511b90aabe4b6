"""A traceback or a cache cannot be put back, so what is precious in it comes back under new names."""

from __future__ import annotations

import types

from nbmem.actions.changes import Change
from nbmem.actions.restores import Restore
from nbmem.adapters import models
from nbmem.findings.evidence import Evidence, cut_of
from nbmem.heap import frames, inert
from nbmem.heap.walk import reach

_UNSAVEABLE = (types.FrameType, types.TracebackType, types.GeneratorType, types.CoroutineType)


def rescues(evidence: Evidence, changes: list[Change], doomed: set[int], saved: set[int]) -> list[Restore]:
    """Every model, optimizer and scheduler that would be lost, and the data of the notebook's functions."""
    heap, objects, namespace = evidence.heap, evidence.objects, evidence.snapshot.scope.namespace
    dying_frames = evidence.where(lambda obj: type(obj) is types.FrameType) & doomed
    cut = cut_of(change for change in changes if change.rescues_models)
    below = heap.below(*dying_frames, *(root.node for root in cut.roots), *(kid for _, kid in cut.edges))
    lost = (below - saved) & doomed & reach(heap.sure(doomed), heap.parents, avoid=evidence.graph_nodes)
    training = evidence.models | evidence.optimizers | evidence.where(models.is_scheduler)
    labels = {node: heap.title(node).lower() for node in training & lost}
    # Activations are no use without their graph, and one unsaveable iterator must not block the cleanup.
    activations = {
        node for node in evidence.tensors if evidence.kid_in(node, evidence.graph_nodes) is not None
    }
    unsaveable = reach(evidence.where(lambda obj: inert.is_a(obj, _UNSAVEABLE)) & doomed, heap.parents)
    data = lost - activations - unsaveable

    def rank(frame: types.FrameType) -> tuple[bool, int]:
        return frame.f_globals is namespace, -len(list(frames.stack(frame)))

    # The last name wins: the notebook's functions over a library's, and of those the outermost.
    for frame in sorted((objects[node] for node in sorted(dying_frames)), key=rank):
        for name, value in frames.local_variables(frame).items():
            node = heap.index.get(id(value), -1)
            is_variable = name != "self" and name.isidentifier()  # a generator expression has `.0`
            if is_variable and (node in labels or (node in data and frame.f_globals is namespace)):
                labels[node] = name
    return [Restore(label, objects[node]) for node, label in sorted(labels.items())]
