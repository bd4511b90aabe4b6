"""Sizes for opaque objects, such as a FAISS index, which nothing can look into.

The RAM that a cell added, and that nothing else explains, is charged to the opaque objects that it made. If
it made none, it goes to those that it used. Several objects share one `Allocation`, so a cleanup only
promises that memory if all of them die.
"""

from __future__ import annotations

from collections.abc import Iterable

from nbmem import thresholds
from nbmem.heap import Allocation, Extent, no_address
from nbmem.heap.walk import invert, reach
from nbmem.history import History, RamChange
from nbmem.libraries import registry as libraries
from nbmem.tracking.cell_scan import CellScan


def account_for(history: History, scan: CellScan, change: RamChange, margin: float) -> int:
    """Put a cell's unexplained change in RAM down to opaque objects. Returns how much of it they took."""
    unexplained = change.gained - change.in_buffers
    if unexplained - margin >= thresholds.LEAST_MEASURED:
        return _charge(history, scan, int(unexplained - margin), change.cell)
    if -max(unexplained + margin, change.gained) >= thresholds.LEAST_MEASURED:
        return -_refund(history, scan, -max(unexplained, change.gained))
    return 0


def _charge(history: History, scan: CellScan, nbytes: int, cell: int | None) -> int:
    """Add `nbytes` to the graph of `scan`. Returns how much found an object."""
    if not (nodes := _candidates(history, scan)):
        return 0
    keys = {id(scan.walk.objects[node]) for node in nodes}
    noun = "measured" if cell is None else f"measured in cell {cell}"
    scan.add_allocation(nodes, add_size(history, keys, nbytes, noun))
    return nbytes


def add_size(history: History, keys: set[int], nbytes: int, noun: str) -> Allocation:
    """The objects with these ids hold that much more together."""
    measured = history.births.measured
    earlier = (each for each in measured.get(min(keys), ()) if _holders(history, each) == keys)
    if (allocation := next(earlier, None)) is None:
        allocation = Allocation(noun, Extent("cpu", 0, 0, own=True, about=True))
        for key in keys:
            measured.setdefault(key, []).append(allocation)
    total, allocation.noun = allocation.extent.nbytes + nbytes, noun
    allocation.extent = allocation.extent._replace(address=no_address(allocation), nbytes=total)
    return allocation


def _refund(history: History, scan: CellScan, nbytes: int) -> int:
    """RAM has fallen, as after `index.reset()`. Returns how much came off the objects that the cell used."""
    walk, measured, left = scan.walk, history.births.measured, nbytes
    with_names = set[int]().union(*(each.value.opaque for each in history.names.values()))
    unnamed = {each for key in measured.keys() - with_names for each in measured[key]}
    if 2 * sum(each.extent.nbytes for each in unnamed) >= nbytes:
        return 0  # The garbage collector may have freed one of those.
    for node in sorted(scan.opaque):
        for allocation in reversed(measured.get(id(walk.objects[node]), ())):
            taken = min(left, allocation.extent.nbytes)
            allocation.extent = allocation.extent._replace(nbytes=allocation.extent.nbytes - taken)
            scan.add_allocation([], allocation)
            left -= taken
    return nbytes - left


def _holders(history: History, allocation: Allocation) -> set[int]:
    return {key for key, found in history.births.measured.items() if allocation in found}


def _candidates(history: History, scan: CellScan) -> set[int]:
    if scan.has_skipped_buffers or not scan.opaque:
        return set()
    walk = scan.walk
    # The insides of an object whose memory is counted have no more of it.
    counted = {n for n, reader in walk.readers.items() if reader.items(walk.objects[n]) is None} - scan.opaque
    counted.update(node for node, obj in enumerate(walk.objects) if libraries.can_pickle(obj))
    if walk.unreadable:
        counted -= reach(walk.unreadable, invert(walk.kids))

    def inside(nodes: Iterable[int]) -> set[int]:
        return scan.opaque & reach(nodes, walk.kids, avoid=counted)

    named = inside(node for name, node in scan.roots.items() if name not in history.imported)
    if made := {node for node in named if id(walk.objects[node]) not in scan.opaque_before}:
        return inside(made)  # A new cursor may only have filled the old connection that it holds.
    # A model's operators keep caches and scratch space, which is no fault of the tokenizer beside it.
    if any(history.names[name].value.has_model for name in scan.used & history.names.keys()):
        return set()
    return named | inside(scan.left_behind)
