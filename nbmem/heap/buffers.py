"""From what objects claim to what is allocated: each byte once, and file-backed bytes apart."""

from __future__ import annotations

import bisect
import mmap

from nbmem.heap.terms import Buffer, Extent
from nbmem.heap.walk import Walk
from nbmem.meters import malloc, mappings


def link_borrowers(walk: Walk, lenders: dict[int, int], unexplained: dict[int, int]) -> None:
    """Find extents that lie inside another, record them in `lenders`, and add the edge that no API shows.

    `torch.from_numpy`, dlpack and storage slices hold their source in C++, where only the address and one
    unexplained reference give it away.
    """
    if all(extent.own for extent in walk.extents.values()):
        return
    held = sorted(
        (start, node)
        for node in unexplained
        if node in walk.readers and (start := walk.readers[node].start(walk.objects[node])) is not None
    )

    def widest_first(node: int) -> tuple[object, ...]:
        extent = walk.extents[node]
        return (
            extent.device,
            extent.address,
            -extent.nbytes,
            not extent.own,
            node in lenders,
            node not in unexplained,
        )

    lender = None
    for node in sorted(walk.extents, key=widest_first):
        extent = walk.extents[node]
        if lender is None or extent.own or not _contains(walk.extents[lender], extent):
            lender = node
        elif node not in lenders:
            lenders[node] = lender
            outer = walk.extents[lender]
            exact, within = _between(held, extent.address, 1), _between(held, outer.address, outer.nbytes)
            # The latest nodes first: a view before its base.
            candidates = (n for n in [*exact[::-1], *within] if unexplained[n] > 0)
            source = next((n for n in candidates if _is_view_of(walk, n, lender, node)), None)
            walk.add_edge(node, lender if source is None else source, hidden=True, counted=source is not None)
            if source is not None:
                unexplained[source] -= 1


def _contains(outer: Extent, inner: Extent) -> bool:
    return outer.device == inner.device and inner.address + inner.nbytes <= outer.address + outer.nbytes


def _is_view_of(walk: Walk, view: int, lender: int, borrower: int) -> bool:
    """Whether `view` gets its memory from `lender` in a few steps, and not by way of `borrower`."""
    level = {view} - {borrower}
    for _ in range(5):
        if lender in level:
            return True
        level = {kid for node in level for kid in walk.kids[node] if kid in walk.readers} - {borrower}
    return False


def _between(held: list[tuple[int, int]], address: int, nbytes: int) -> list[int]:
    first, end = bisect.bisect(held, (address, -1)), bisect.bisect(held, (address + nbytes, -1))
    return [node for _, node in held[first:end]]


def resolve(extents: dict[int, Extent], malloc_is_readable: bool) -> dict[int, Buffer]:
    """By node. None of `extents` may lie inside another."""
    borrowed = any(not extent.own and extent.device == "cpu" for extent in extents.values())
    address_space = mappings.read() if borrowed else []
    return {node: _buffer(extent, address_space, malloc_is_readable) for node, extent in extents.items()}


def _buffer(extent: Extent, address_space: list[mappings.Mapping], malloc_is_readable: bool) -> Buffer:
    device, address, nbytes = extent[:3]
    if extent.own or device != "cpu":
        return Buffer(device, address, nbytes, 0, extent.own)
    # Borrowed from something that the walk cannot see. If that is larger, others may be borrowing it too.
    mapping = mappings.containing(address_space, address)
    if mapping and mapping.path.startswith("/"):
        whole = nbytes >= mapping.end - mapping.start - 2 * mmap.PAGESIZE
        in_ram = nbytes
        if mapping.is_file:
            in_ram = 0 if mapping.is_shared else mappings.written_bytes(address, nbytes)
        return Buffer(device, address, in_ram, nbytes - in_ram, extent.certain and whole)
    whole = not extent.watchable or not malloc_is_readable or malloc.is_whole_allocation(address, nbytes)
    return Buffer(device, address, nbytes, 0, extent.certain and whole)
