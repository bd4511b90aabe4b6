"""Dragged along: gradients that nothing will use."""

from __future__ import annotations

from collections.abc import Iterator

from nbmem import wording
from nbmem.actions import changes
from nbmem.adapters import tensors
from nbmem.findings.evidence import Diagnosis, Evidence, told
from nbmem.heap import inert


def idle_gradients(evidence: Evidence) -> Iterator[Diagnosis]:
    objects = evidence.objects
    for model in sorted(filter(evidence.is_named, evidence.models)):
        with_gradient = {node for node in evidence.weights(model) if tensors.grad(objects[node]) is not None}
        frozen = {node for node in with_gradient if not tensors.field(objects[node], "requires_grad")}
        gradients = evidence.buffers_of(evidence.nodes(tensors.grad(objects[node]) for node in with_gradient))
        departure = evidence.departure_behind(gradients, role="optimizer")
        is_finished = (departure and departure.deleted) or _has_moved_on(evidence, model, gradients)
        idle = frozen | (with_gradient - evidence.trained if is_finished else set())
        if idle and evidence.matters(gradients):
            name = evidence.paths.to(model)
            yield Diagnosis(
                kind="gradients",
                verdict="leak" if idle == frozen else "suspect",
                subject=name,
                summary=f"`{name}` still has the `.grad` of {wording.count(len(idle), 'parameter')} that "
                f"{'are frozen' if idle == frozen else 'no optimizer trains'}.{told(departure)}",
                advice=f"Run `{name}.zero_grad(set_to_none=True)`.",
                action=f"Drop the gradients of {name}",
                changes=[
                    changes.drop_gradient(evidence, node, f"the gradients of {name}") for node in sorted(idle)
                ],
            )


def _has_moved_on(evidence: Evidence, model: int, gradients: set[int]) -> bool:
    """Whether the model is in eval mode, and has been used since the cell of its last backward."""
    last_backward = max(evidence.cells_that_made(gradients), default=None)
    if last_backward is None or inert.attribute(evidence.objects[model], "training"):
        return False
    return any((usage.used_in or 0) > last_backward for usage in evidence.usages([model]))
