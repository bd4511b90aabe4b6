"""Dragged along: large bases behind small slices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbmem import wording
from nbmem.actions import changes
from nbmem.actions.changes import Change
from nbmem.adapters import arrays, tensors
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence, cut_of, holding, names, told
from nbmem.heap import inert
from nbmem.heap.terms import Crowd
from nbmem.heap.walk import reach


def slices(evidence: Evidence) -> Iterator[Diagnosis]:
    heap = evidence.heap
    visible = reach(evidence.user_nodes, heap.kids)
    by_holders: dict[int, dict[int, Change]] = defaultdict(dict)
    for node, buffer in heap.buffers.items():
        if (
            node in evidence.claimed
            or node not in visible
            or type(heap.objects[node]) is Crowd
            or not buffer.nbytes
            or _shown_whole(evidence, node)
        ):
            continue
        views = [view for view in _views_of(evidence, node) if evidence.is_held_directly(view, visible)]
        if views and 2 * sum(_shown(evidence, view) for view in views) <= buffer.nbytes:
            copies = {view: _copy(evidence, view) for view in views}
            if all(copies.values()):
                by_holders[heap.masks[node] & evidence.user_mask].update(
                    {v: c for v, c in copies.items() if c}
                )
    for copies_made in by_holders.values():
        views = sorted(copies_made)
        if not evidence.matters(heap.below(*views)):
            continue
        holders = names(evidence.users_of(views))
        buffers = evidence.freed(cut_of(copies_made.values()))
        method = "clone" if views[0] in evidence.tensors else "copy"
        table = _table_of(evidence, views[0])
        fix = remedies.code_for_each(evidence, views if table is None else [table], method)
        yield Diagnosis(
            kind="slice",
            verdict="suspect",
            subject=holders[0],
            summary=f"{holding(holders)} {wording.size(sum(_shown(evidence, view) for view in views))} in "
            f"{wording.count(len(views), 'slice')}, but a slice keeps all that it was cut from."
            + told(evidence.departure_behind(buffers)),
            advice=f"Copy what you keep: {fix}.",
            action=f"Copy the {'slice' if len(views) == 1 else 'slices'} in {wording.listing(holders, 3)}",
            changes=list(copies_made.values()),
        )


def _shown_whole(evidence: Evidence, node: int) -> bool:
    """A quick way out for the usual buffer, which has one tensor and no views."""
    parents = evidence.heap.parents[node]
    return (
        node in evidence.storages
        and len(parents) == 1
        and parents[0] in evidence.tensors
        and 2 * _shown(evidence, parents[0]) > evidence.heap.buffers[node].nbytes
    )


def _views_of(evidence: Evidence, buffer: int) -> list[int]:
    """The tensors and arrays whose values lie in `buffer`."""
    found = [buffer]
    seen = {buffer}
    for node in found:
        for parent in evidence.heap.parents[node]:
            if parent not in seen and evidence.is_view_edge(parent, node):
                seen.add(parent)
                found.append(parent)
    return [node for node in found if node not in evidence.storages]


def _shown(evidence: Evidence, node: int) -> int:
    obj = evidence.objects[node]
    return int(arrays.field(obj, "nbytes")) if node in evidence.arrays else tensors.shown_bytes(obj)


def _copy(evidence: Evidence, node: int) -> Change | None:
    obj = evidence.objects[node]
    if node in evidence.arrays:
        return changes.copy_array(evidence, node, _table_of(evidence, node))
    is_plain = tensors.is_strided(obj) and not tensors.field(obj, "requires_grad")
    return changes.stand_alone(evidence, node, copy_values=True) if is_plain else None


def _table_of(evidence: Evidence, array: int) -> int | None:
    """The DataFrame or Series whose values this array is."""
    route = evidence.paths.route(array)
    tables = [node for node in route.nodes if arrays.is_table(evidence.objects[node])]
    is_in_block = len(route.nodes) > 1 and inert.type_name(evidence.objects[route.nodes[-2]]).endswith(
        "Block"
    )
    return tables[-1] if tables and is_in_block else None
