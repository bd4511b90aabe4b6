"""Growing: a container grows with each run and has no bound, or it has a bound that will not fit."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from nbmem import thresholds, wording
from nbmem.actions import remedies
from nbmem.analysis import Snapshot, estimate
from nbmem.devices.host.limits import Ram
from nbmem.heap import Cut, Kind, Owner, safe_access
from nbmem.libraries import pandas as tables
from nbmem.libraries import registry as libraries
from nbmem.libraries import stdlib
from nbmem.libraries.torch import models
from nbmem.rules import Diagnosis, Priority, rule
from nbmem.wording import size


@rule(Priority.GROWING, "growing", guesses_intent=True)
def find_growing(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A container or a tensor that grows each time that a cell is run."""
    for name, usage in snapshot.history.names.items():
        owner = Owner(Kind.NAME, name)
        is_dataset = usage.uses_since_growth >= thresholds.DATASET_USES
        if len(usage.grew_in) < thresholds.GROWING_CELLS or is_dataset or owner not in snapshot.heap.bits:
            continue
        root, heap = snapshot.node_of(owner), snapshot.heap
        parts = estimate.parts(name, snapshot.objects[root], heap.boundaries, set(), with_data=True)
        times = thresholds.GROWING_CELLS
        longer = snapshot.nodes(part for path, part, _ in parts if usage.parts.get(path, (0, 0))[1] >= times)
        if not (nodes := list(_growing_parts(snapshot, root, longer))):
            continue
        containers = [node for node in nodes if _can_grow(snapshot, node)]
        paths = list(map(snapshot.paths.to, containers or nodes))
        runs = f"{len(usage.grew_in)} runs (cells {wording.listing(map(str, usage.grew_in), 5)})"
        if containers:
            action = remedies.empty_containers(snapshot, containers)
        else:
            action = remedies.let_go(snapshot, set(nodes), in_place=True).action()
        yield Diagnosis(
            kind="growing",
            verdict="suspect",
            subject=paths[0],
            summary=f"{wording.code(paths)} grew in {runs}, with no bound in sight."
            + _key_value_cache_note(snapshot, nodes),
            advice="Keep only what you need of each run, or only the latest runs.",
            action=action,
            lead="To start over, run",
        )


def _key_value_cache_note(snapshot: Snapshot, nodes: list[int]) -> str:
    """The outputs of a language model are mostly its key/value cache, which few users mean to keep."""
    heap = snapshot.heap
    inside = heap.below(nodes)
    caches = snapshot.where(lambda obj: safe_access.is_instance(obj, "transformers.cache_utils", "Cache"))
    if 2 * heap.size(heap.below(caches & inside)) <= heap.size(inside):
        return ""
    return " Most of it is key/value caches (`past_key_values`), which `use_cache=False` leaves out."


def _growing_parts(snapshot: Snapshot, root: int, longer: set[int]) -> Iterator[int]:
    """The outermost parts whose items were made in three or more cells, or that got `longer` so often."""
    heap, objects = snapshot.heap, snapshot.objects
    skipped = snapshot.optimizers | snapshot.module_tables(models.MEMBER_TABLES[1:])
    waiting, seen = [root], {root}
    for node in waiting:
        obj = objects[node]
        if node in heap.readers or tables.is_table(obj):
            yield from longer & {node}
            continue
        if node in skipped or stdlib.may_be_bounded(obj):
            continue
        items = [kid for kid in dict.fromkeys(heap.kids[node]) if kid in heap.masks]
        if _can_grow(snapshot, node) and heap.count(items) >= thresholds.GROWING_CELLS:
            contents = (heap.below([item], avoid=snapshot.graph_nodes) for item in items)
            made = list(map(snapshot.cells_that_made, contents))
            cells = {max(each) for each in made if each}
            is_named_by_hand = (
                safe_access.is_a(obj, dict)
                and len(items) == len(cells)
                and all(type(key) is str for key in dict.keys(obj))
                # A dict of lists that are filled over more cells than it has keys is one collection.
                and not (all(_can_grow(snapshot, n) for n in items) and len(set().union(*made)) > len(items))
            )
            cells |= snapshot.cells_that_added_to([node])
            if (len(cells) >= thresholds.GROWING_CELLS or node in longer) and not is_named_by_hand:
                yield node
                continue
        waiting += [item for item in items if item not in seen]
        seen.update(items)


def _can_grow(snapshot: Snapshot, node: int) -> bool:
    holds_layers = snapshot.kid_in(node, snapshot.modules) is not None
    is_container = snapshot.is_a(node, (list, deque, set, dict))
    return is_container and not holds_layers and snapshot.paths.dict_owner(node) is None


def planned_too_large(name: str, value: object, ram: Ram) -> Iterator[tuple[int, str, str]]:
    """(size, summary, advice) for each buffer that using a variable will fill, and that will not fit."""
    for planned in (each for library in libraries.imported() for each in library.planned_buffers(value)):
        nbytes, room = planned.items * planned.item_bytes, max(0, ram.limits()[0].room)
        if nbytes > room:
            summary = (
                f"The {planned.what} of `{name}` will hold {planned.items:,} {planned.item}, at "
                f"{size(planned.item_bytes)} each. That is {size(nbytes)}, and RAM has {size(room)} left. "
                "It fills in one call, which the guard cannot stop."
            )
            fitting = int(thresholds.SUGGESTED_FILL * room / planned.item_bytes)
            yield nbytes, summary, f"{planned.advice}, or use a smaller buffer of {fitting:,} or fewer."


@rule(Priority.WILL_NOT_FIT, "will-not-fit", guesses_intent=True)
def find_what_will_not_fit(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A container with a bound, which would need more than is left when it is full."""
    heap, seen = snapshot.heap, set[int]()
    for root in [root for root in heap.roots if root.owner.kind in (Kind.NAME, Kind.LOCAL)]:
        value = heap.objects[root.node]
        for full, summary, advice in planned_too_large(root.path, value, snapshot.ram):
            yield Diagnosis("will-not-fit", "suspect", root.path, summary, advice, when_full=("cpu", full))
        for path, container, capacity in estimate.parts(root.path, value, heap.boundaries, seen):
            count = estimate.length(container) or 0
            if capacity is None or not 2 <= count < capacity:
                continue
            per_item = estimate.SizeEstimator(snapshot.scope).measure_one_more_item(container)
            for device, nbytes in per_item.items():
                room = snapshot.room(device)
                if room is None or nbytes * (capacity - count) <= max(room, snapshot.threshold):
                    continue
                node = heap.index.get(id(container))
                edges = frozenset((node, kid) for kid in heap.kids[node]) if node is not None else frozenset()
                fitting = count + int(thresholds.SUGGESTED_FILL * max(0, room) / nbytes)
                yield Diagnosis(
                    kind="will-not-fit",
                    verdict="suspect",
                    subject=path,
                    summary=f"`{path}` has {count:,} items at about {size(int(nbytes))} each, "
                    f"and its bound {'is' if stdlib.capacity(container) else 'seems to be'} {capacity:,}. "
                    f"Full, it will hold {size(int(nbytes * capacity))}, and "
                    f"{wording.device_name(device)} has {size(max(0, room))} left.",
                    advice=f"Lower its bound to {fitting:,} or fewer. "
                    "If the bound was meant in rows, check that each item is not a whole batch.",
                    buffers=snapshot.would_free(Cut(edges=edges)),
                    when_full=(device, int(nbytes * capacity)),
                )
                break
