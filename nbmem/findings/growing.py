"""Growing: it has gained in three or more runs, and has no bound."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from nbmem import wording
from nbmem.actions import changes
from nbmem.adapters import arrays, bounds, models
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.walk import reach

_FEWEST_RUNS = 3
_IN_REAL_USE = 2  # cells that used it and added nothing: a dataset, however it was built


def growing(evidence: Evidence) -> Iterator[Diagnosis]:
    for name, usage in evidence.history.names.items():
        owner = Owner(Kind.NAME, name)
        if (
            len(usage.grew_in) < _FEWEST_RUNS
            or usage.uses_since_growth >= _IN_REAL_USE
            or owner not in evidence.heap.bits
        ):
            continue
        root = evidence.node_of(owner)
        runs = f"has grown in {len(usage.grew_in)} runs (cells {wording.listing(map(str, usage.grew_in), 5)})"
        if root in evidence.heap.readers or arrays.is_table(evidence.objects[root]):
            if usage.joins < _FEWEST_RUNS:  # a new column or a wider dtype is not piling up
                continue
            remedy = remedies.remove_names(evidence, [owner])
            yield Diagnosis(
                kind="growing",
                verdict="suspect",
                subject=name,
                summary=f"`{name}` {runs}, and has no bound.",
                advice=remedy.advice("Keep only what you need of each run. To start over, run"),
                action=remedy.label(),
                changes=remedy.changes,
            )
            continue
        for node in _growing_containers(evidence, root):
            path = evidence.paths.to(node)
            yield Diagnosis(
                kind="growing",
                verdict="suspect",
                subject=path,
                summary=f"`{path}` {runs}, and has no bound.{_hint(evidence, node)}",
                advice="Keep only the part of each item that you need, or use a `deque(maxlen=...)`. "
                f"To start over, run `{path}.clear()`.",
                action=f"Empty {path}",
                changes=[changes.remove_items(evidence, node, path)],
            )


def _hint(evidence: Evidence, container: int) -> str:
    """Whole outputs of a language model are mostly something that the user never asked for."""
    heap = evidence.heap
    inside = heap.below(container)
    caches = inside & evidence.where(lambda obj: models.is_instance(obj, "transformers.cache_utils", "Cache"))
    if 2 * heap.size(heap.below(*caches)) <= heap.size(inside):
        return ""
    return " Most of it is key/value caches (`past_key_values`), which `use_cache=False` leaves out."


def _growing_containers(evidence: Evidence, root: int) -> Iterator[int]:
    """The outermost containers whose items were made in three or more cells."""
    heap, objects = evidence.heap, evidence.objects
    tables = evidence.nodes(
        inert.attribute(objects[n], name) for n in evidence.modules for name in models.MEMBER_TABLES[1:]
    )
    waiting, seen = [root], {root}
    for node in waiting:
        obj = objects[node]
        if (
            node in heap.readers
            or node in evidence.optimizers
            or node in tables
            or bounds.may_be_bounded(obj)
        ):
            continue
        items = [kid for kid in dict.fromkeys(heap.kids[node]) if kid in heap.masks]
        if _can_grow(evidence, node) and heap.count(items) >= _FEWEST_RUNS:
            made = [
                evidence.cells_that_made(reach([item], heap.kids, avoid=evidence.graph_nodes))
                for item in items
            ]
            cells = {max(each) for each in made if each}
            is_named_by_hand = (
                inert.is_a(obj, dict)
                and len(items) == len(cells)
                and all(type(key) is str for key in dict.keys(obj))
            )
            cells |= evidence.cells_that_added_to([node])
            if len(cells) >= _FEWEST_RUNS and not is_named_by_hand:
                yield node
                continue
        waiting += [item for item in items if item not in seen]
        seen.update(items)


def _can_grow(evidence: Evidence, node: int) -> bool:
    holds_layers = evidence.kid_in(node, evidence.modules) is not None
    is_container = inert.is_a(evidence.objects[node], (list, deque, set, dict))
    return is_container and not holds_layers and evidence.paths.dict_owner(node) is None
