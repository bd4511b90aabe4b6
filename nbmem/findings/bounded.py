"""Growing: it has a bound, but would not fit when full."""

from __future__ import annotations

from collections.abc import Iterator

from nbmem import wording
from nbmem.adapters import estimate
from nbmem.findings.evidence import Diagnosis, Evidence
from nbmem.heap.owners import Kind
from nbmem.heap.terms import Cut
from nbmem.wording import size


def will_not_fit(evidence: Evidence) -> Iterator[Diagnosis]:
    heap, seen = evidence.heap, set[int]()
    for root in [root for root in heap.roots if root.owner.kind in (Kind.NAME, Kind.LOCAL)]:
        for path, container, capacity in estimate.parts(
            root.path, heap.objects[root.node], heap.boundaries, seen
        ):
            count = estimate.length(container) or 0
            if capacity is None or not 2 <= count < capacity:
                continue
            each = estimate.Scales(evidence.snapshot.scope).weigh_one_more_item(container)
            for device, nbytes in each.items():
                room = evidence.room(device)
                if room is None or nbytes * (capacity - count) <= max(room, evidence.threshold):
                    continue
                node = heap.index.get(id(container))
                edges = frozenset((node, kid) for kid in heap.kids[node]) if node is not None else frozenset()
                fitting = count + int(0.8 * max(0, room) / nbytes)
                yield Diagnosis(
                    kind="will-not-fit",
                    verdict="suspect",
                    subject=path,
                    summary=f"`{path}` has {count:,} of its {capacity:,} items, "
                    f"at about {size(int(nbytes))} each. "
                    f"Full, it will hold {size(int(nbytes * capacity))}, and "
                    f"{wording.device_name(device)} has {size(max(0, room))} left.",
                    advice=f"Lower its bound to {fitting:,} or fewer. "
                    "If the bound was meant in rows, check that each item is not a whole batch.",
                    buffers=evidence.freed(Cut(edges=edges)),
                    heading_for=(device, path, int(nbytes * capacity)),
                )
                break
