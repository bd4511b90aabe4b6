"""Dragged along: something small keeps something large alive, as a slice does what it was cut from."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from nbmem import thresholds, wording
from nbmem.actions import Action, Change, changes, code, cut_of
from nbmem.analysis import Snapshot, how_it_was_dropped
from nbmem.heap import safe_access
from nbmem.libraries import pandas as tables
from nbmem.libraries import registry as libraries
from nbmem.libraries.torch import models, tensors
from nbmem.rules import Diagnosis, Priority, rule
from nbmem.wording import holding


@rule(Priority.DRAGGED_ALONG, "slice", guesses_intent=True)
def find_slices(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Small views of a large buffer that nothing else needs."""
    heap = snapshot.heap
    visible = heap.below(snapshot.user_nodes)
    by_holders: dict[int, dict[int, Change]] = defaultdict(dict)
    for node, buffer in heap.buffers.items():
        if node in snapshot.claimed or node not in visible or not buffer.nbytes:
            continue
        if node not in snapshot.storages and node not in snapshot.arrays and node not in snapshot.tensors:
            continue
        if _has_one_large_view(snapshot, node):
            continue
        views = [view for view in _views_of(snapshot, node) if snapshot.is_held_directly(view, visible)]
        if views and _shown_bytes(snapshot, views) <= thresholds.SLICE_SHARE * buffer.nbytes:
            copies = {view: change for view in views if (change := _copy(snapshot, view))}
            if len(copies) == len(views):
                by_holders[heap.masks[node] & snapshot.user_mask].update(copies)
    return _diagnose_slices(snapshot, by_holders.values())


@rule(Priority.TABLE_SLICE, "slice", guesses_intent=True)
def find_table_slices(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """The same for tables whose buffers have no Python object, as in Arrow and Polars."""
    heap, shown = snapshot.heap, dict[int, int]()
    for node in snapshot.named(n for n, reader in heap.readers.items() if reader.has_allocations):
        if snapshot.matters(heap.kids[node]):
            shown[node] = heap.readers[node].shown_bytes(snapshot.objects[node])
    slices = {n for n, nbytes in shown.items() if nbytes <= thresholds.SLICE_SHARE * heap.size(heap.kids[n])}

    def is_only_in_slices(buffer: int) -> bool:
        views = snapshot.named(heap.parents[buffer])
        whole = max(heap.size(heap.kids[view]) for view in views)
        return (
            slices.issuperset(views) and sum(map(shown.__getitem__, views)) <= thresholds.SLICE_SHARE * whole
        )

    by_holders: dict[int, dict[int, Change]] = defaultdict(dict)
    for node in sorted(slices):
        pinning = [kid for kid in heap.kids[node] if kid in heap.buffers and is_only_in_slices(kid)]
        if pinning and (found := _copy_of_table(snapshot, node, shown)):
            by_holders[heap.masks[pinning[0]] & snapshot.user_mask].setdefault(*found)
    return _diagnose_slices(snapshot, by_holders.values())


def _copy_of_table(snapshot: Snapshot, view: int, shown: dict[int, int]) -> tuple[int, Change] | None:
    """The outermost object around `view` that a library can copy, such as a DataFrame around a column."""
    for node in snapshot.paths.route(view).nodes:
        if copier := libraries.first(each.copier(snapshot.objects[node]) for each in libraries.imported()):
            nbytes = sum(shown.get(each, 0) for each in snapshot.heap.below([node]))
            change = changes.copy_table(snapshot, node, copier, nbytes)
            return (node, change) if change else None
    return None


def _diagnose_slices(snapshot: Snapshot, groups: Iterable[dict[int, Change]]) -> Iterator[Diagnosis]:
    for copies in groups:
        views = sorted(copies)
        if not snapshot.matters(snapshot.heap.below(views)):
            continue
        holders = snapshot.names_of(views)
        buffers = snapshot.would_free(cut_of(copies.values()))
        shown = sum((Counter(change.allocates) for change in copies.values()), Counter[str]())
        summary = (
            f"{holding(holders)} {wording.amount(shown)} in "
            f"{wording.count(len(views), 'slice')}, but a slice keeps all that it was cut from."
        )
        summary += snapshot.dropped_note(buffers)
        label = f"Copy the {'slice' if len(views) == 1 else 'slices'} in {wording.listing(holders, 3)}"
        action = Action(label, list(copies.values()))
        yield Diagnosis("slice", "suspect", holders[0], summary, "", action, lead="To keep copies, run")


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


@rule(Priority.DRAGGED_ALONG, "gradients", guesses_intent=True)
def find_idle_gradients(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Gradients that no optimizer will use."""
    objects = snapshot.objects
    for model in snapshot.named(snapshot.models):
        with_gradient = {node for node in snapshot.weights(model) if tensors.grad(objects[node]) is not None}
        frozen = {node for node in with_gradient if not tensors.field(objects[node], "requires_grad")}
        gradients = snapshot.buffers_of(snapshot.nodes(tensors.grad(objects[node]) for node in with_gradient))
        dropped = snapshot.dropped_name_behind(gradients, role="optimizer")
        is_finished = (dropped and dropped.deleted) or _is_used_for_inference(snapshot, model, gradients)
        idle = (with_gradient if is_finished else frozen) - snapshot.trained
        if idle and snapshot.matters(gradients):
            name = snapshot.paths.to(model)
            made = [changes.drop_gradient(snapshot, n, f"the gradients of {name}") for n in sorted(idle)]
            all_at_once = code.on(snapshot, model, "{0}.zero_grad()") if idle == with_gradient else None
            yield Diagnosis(
                kind="gradients",
                verdict="suspect",
                subject=name,
                summary=f"`{name}` still has the `.grad` of {wording.count(len(idle), 'parameter')} that "
                f"no optimizer trains.{how_it_was_dropped(dropped)}",
                advice="",
                action=Action(f"Drop the gradients of {name}", made, code.one_line(all_at_once)),
            )


def _is_used_for_inference(snapshot: Snapshot, model: int, gradients: set[int]) -> bool:
    """Whether the model is in eval mode, and has been used since the cell of its last backward."""
    last_backward = max(snapshot.cells_that_made(gradients), default=None)
    if last_backward is None or models.is_training(snapshot.objects[model]):
        return False
    return any((usage.used_in or 0) > last_backward for usage in snapshot.usages([model]))
