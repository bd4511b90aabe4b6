"""Plays a few steps at a large size through a model of PyTorch's CUDA allocator.

Tensors that add up to 85% of a device can fail to fit it: what is free lies in segments that are in use.
How much is lost depends on the order of the allocations, so no fixed margin suits every model.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from nbmem.fitting.extrapolate import Sized, at
from nbmem.meters.allocator import Segment
from nbmem.wording import MIB

_ROUNDING, _LARGEST_SMALL = 512, MIB
_MORE_STEPS = 3
Event = tuple[Hashable, Sized | None]  # an allocation, or with None its release


def script(allocations: Sequence[Sized]) -> list[Event]:
    """The trial's events in order, and then those of its last step a few times more."""
    made = sorted((pair for pair in allocations if pair[0].step >= 0), key=lambda pair: pair[0].born)
    last_step = max((each.step for each, _ in made), default=0)
    start = min((each.born for each, _ in made if each.step == last_step), default=0)
    period = 1 + max((each.died or each.born for each, _ in made), default=0) - start
    timed: list[tuple[int, bool, int, Event]] = []
    deaths: dict[Hashable, int | None] = {}
    repeats: Counter[Hashable] = Counter()
    for number, (each, terms) in enumerate(made):
        repeats[each.step, each.origin] += 1
        twin, died = (each.origin, repeats[each.step, each.origin]), each.died
        if each.step < last_step:
            deaths[twin] = died
        elif died is None and (earlier := deaths.get(twin)) is not None:
            died = max(earlier, start) + period  # like a gradient, it goes in the next step
        for again in range(1 + _MORE_STEPS if each.step == last_step > 0 else 1):
            timed.append((each.born + again * period, True, number, ((number, again), (each, terms))))
            if died is not None:
                timed.append((died + again * period, False, number, ((number, again), None)))
    return [event for *_, event in sorted(timed)]


def fits(events: Sequence[Event], size: int, segments: Sequence[Segment], free: int) -> bool:
    """`segments` are those that are there already, and `free` is what the driver has left."""
    allocator = _Allocator(segments, free)
    blocks: dict[Hashable, tuple[bool, int, int]] = {}
    for key, made in events:
        if made is None:
            allocator.release(*blocks.pop(key))
        elif block := allocator.take(max(1, int(min(at(made[1], size), made[0].most or float("inf"))))):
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

    def __init__(self, segments: Sequence[Segment], free: int) -> None:
        self._free = free
        self._pools: dict[bool, list[tuple[int, int]]] = {True: [], False: []}  # (size, address), by "small"
        self._starting_at: dict[int, int] = {}
        self._ending_at: dict[int, int] = {}
        self._segments: dict[int, int] = {}
        self._addresses = itertools.count(0, 2**50)
        for segment in segments:
            base = next(self._addresses)
            for address, nbytes in _gaps(segment):
                self.release(segment.size == 2 * MIB, base + address - segment.address, nbytes)

    def take(self, nbytes: int) -> tuple[bool, int, int] | None:
        nbytes = _rounded(nbytes, _ROUNDING)
        is_small = nbytes <= _LARGEST_SMALL
        pool = self._pools[is_small]
        position = bisect.bisect(pool, (nbytes, -1))
        if position < len(pool):
            found, address = pool[position]
            self._remove(is_small, address, found)
        else:
            found = 2 * MIB if is_small else 20 * MIB if nbytes < 10 * MIB else _rounded(nbytes, 2 * MIB)
            if found > self._free:
                self._empty_cache()
            if found > self._free:
                return None
            self._free, address = self._free - found, next(self._addresses)
            self._segments[address] = found
        if found - nbytes < (_ROUNDING if is_small else _LARGEST_SMALL + 1):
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
