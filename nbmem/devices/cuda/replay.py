"""A model of PyTorch's CUDA allocator, which tells whether a series of allocations would fit."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

from nbmem.devices import Event
from nbmem.devices.cuda.allocator import ROUNDING, SMALL_SEGMENT, Segment
from nbmem.wording import MIB

_LARGEST_SMALL = MIB


def fits(segments: Sequence[Segment], large_segment: int, events: Iterable[Event], free: int) -> bool:
    """`segments` are those that are there already, and `free` is what the driver has left."""
    allocator = _Allocator(segments, large_segment, free)
    blocks: dict[Hashable, tuple[bool, int, int]] = {}
    for key, nbytes in events:
        if nbytes is None:
            allocator.release(*blocks.pop(key))
        elif block := allocator.take(nbytes):
            blocks[key] = block
        else:
            return False
    return True


def _rounded(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def _gaps(segment: Segment) -> Iterator[tuple[int, int]]:
    edges = [segment.address, *(edge for b in segment.blocks for edge in (b.address, b.address + b.size))]
    edges.append(segment.address + segment.size)
    return ((start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True) if end > start)


class _Allocator:
    """Best fit with splitting, in two pools. Segments lie apart, so only blocks within one can merge."""

    def __init__(self, segments: Sequence[Segment], large_segment: int, free: int) -> None:
        self._large_segment, self._free = large_segment, free
        self._pools: dict[bool, list[tuple[int, int]]] = {True: [], False: []}  # (size, address), by "small"
        self._starting_at: dict[int, int] = {}
        self._ending_at: dict[int, int] = {}
        self._segments: dict[int, int] = {}
        self._addresses = itertools.count(0, 2**50)
        for segment in segments:
            base = next(self._addresses)
            for address, nbytes in _gaps(segment):
                self.release(segment.size == SMALL_SEGMENT, base + address - segment.address, nbytes)

    def take(self, nbytes: int) -> tuple[bool, int, int] | None:
        nbytes = _rounded(nbytes, ROUNDING)
        is_small = nbytes <= _LARGEST_SMALL
        pool = self._pools[is_small]
        position = bisect.bisect(pool, (nbytes, -1))
        if position < len(pool):
            found, address = pool[position]
            self._remove(is_small, address, found)
        else:
            found = SMALL_SEGMENT if is_small else self._large_segment
            found = found if nbytes < 10 * MIB else _rounded(nbytes, 2 * MIB)
            if found > self._free:
                self._empty_cache()
            if found > self._free:
                return None
            self._free, address = self._free - found, next(self._addresses)
            self._segments[address] = found
        if found - nbytes < (ROUNDING if is_small else _LARGEST_SMALL + 1):
            return is_small, address, found
        self.release(is_small, address + nbytes, found - nbytes)
        return is_small, address, nbytes

    def release(self, is_small: bool, address: int, nbytes: int) -> None:
        if after := self._starting_at.get(address + nbytes):
            self._remove(is_small, address + nbytes, after)
            nbytes += after
        if before := self._ending_at.get(address):
            self._remove(is_small, address - before, before)
            address, nbytes = address - before, nbytes + before
        bisect.insort(self._pools[is_small], (nbytes, address))
        self._starting_at[address] = self._ending_at[address + nbytes] = nbytes

    def _remove(self, is_small: bool, address: int, nbytes: int) -> None:
        del self._pools[is_small][bisect.bisect_left(self._pools[is_small], (nbytes, address))]
        del self._starting_at[address], self._ending_at[address + nbytes]

    def _empty_cache(self) -> None:
        for is_small, pool in self._pools.items():
            for nbytes, address in [block for block in pool if self._segments.get(block[1]) == block[0]]:
                self._remove(is_small, address, nbytes)
                self._free += self._segments.pop(address)
