"""A traceback or a cache cannot be put back, so what is precious in it comes back under new names."""

from __future__ import annotations

import types
from typing import Any

from nbmem.actions.changes import GRAPHS, Change
from nbmem.actions.restores import Restore
from nbmem.adapters import models, native
from nbmem.cleaning import rebuild, selection
from nbmem.findings.evidence import Evidence, cut_of
from nbmem.heap import frames, inert, origin
from nbmem.heap.walk import reach

_DEFINITIONS = (type, types.FunctionType, types.MethodType, types.ModuleType, types.BuiltinFunctionType)


def rescues(
    evidence: Evidence, changes: list[Change], doomed: set[int], saved: set[int]
) -> tuple[list[Restore], list[str]]:
    """Every model, optimizer and scheduler that would be lost, and the variables of the user's functions.

    Also returns the names of those variables that cannot come back.
    """
    heap, objects = evidence.heap, evidence.objects
    dying_frames = sorted(node for node in doomed if type(objects[node]) is types.FrameType)
    cut = cut_of(change for change in changes if change.loses not in ("", GRAPHS))
    below = heap.below(*dying_frames, *(root.node for root in cut.roots), *(kid for _, kid in cut.edges))
    lost = (below - saved) & doomed
    if not lost:
        return [], []
    training = evidence.models | evidence.optimizers | evidence.where(models.is_scheduler)
    labels = {node: heap.title(node).lower() for node in training & lost}
    hopeless = _hopeless(evidence, lost)
    values, left_out = list[Restore](), list[str]()

    def rank(frame: types.FrameType) -> tuple[bool, int]:
        return origin.is_users_frame(frame), -len(list(frames.stack(frame)))

    # The last name wins: the user's functions over a library's, and of those the outermost.
    for frame in sorted(map(objects.__getitem__, dying_frames), key=rank):
        for name, value in frames.local_variables(frame).items():
            node = heap.index.get(id(value))
            if not name.isidentifier() or (name == "self" and (node in labels or node in evidence.modules)):
                continue  # a generator expression has `.0`, and a layer comes back with its model
            if node in labels:
                labels[node] = name
            elif not origin.is_users_frame(frame) or _is_no_result(evidence, value):
                continue
            elif node is None:
                values.insert(0, Restore(name, value))
            elif node in hopeless:
                left_out.append(name)
            elif node in lost:
                labels[node] = heap.title(node).lower() if name == "self" else name
    return [*(Restore(label, objects[node]) for node, label in sorted(labels.items())), *values], left_out


def _is_no_result(evidence: Evidence, value: Any) -> bool:
    return value is None or inert.is_a(value, _DEFINITIONS) or id(value) in evidence.heap.boundaries


def _hopeless(evidence: Evidence, lost: set[int]) -> set[int]:
    """Activations are no use without their graph, and one unsaveable iterator must not block the cleanup."""
    heap, objects = evidence.heap, evidence.objects
    activations = {
        node
        for node in evidence.tensors & lost
        if evidence.kid_in(node, evidence.graph_nodes) is not None
        and heap.size(evidence.buffers_of([node])) >= evidence.threshold
    }
    large = selection.Selection(evidence, lost).large - heap.readers.keys()
    unsaveable = (node for node in large if not _can_be_saved(objects[node]))
    alive = {parent for node in lost for parent in heap.parents[node]} - lost
    return activations | reach(unsaveable, heap.parents, avoid=alive)


def _can_be_saved(obj: object) -> bool:
    if inert.is_a(obj, (types.FrameType, types.TracebackType)):
        return False
    return rebuild.has_recipe(obj) or selection.has_pickling(obj) or native.is_native(type(obj))
