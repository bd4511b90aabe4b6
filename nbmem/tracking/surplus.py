"""How much RAM each cell gained beyond its tensors and arrays."""

from __future__ import annotations

import sys
from typing import NamedTuple

from nbmem.history import Surplus
from nbmem.meters import cuda, host, malloc
from nbmem.wording import KIB, MIB

_WORTH_MEASURING = 16 * MIB
_PER_MODULE = 512 * KIB  # importing is not growth that anybody can do much about


class _Levels(NamedTuple):
    anonymous: int
    asked_for: int | None  # None: it would have taken too long to read
    in_buffers: int
    modules: int
    gpus: int


def _read(in_buffers: int, cell_seconds: float) -> _Levels:
    asked_for = host.writable_address_space() or host.anonymous()
    net = asked_for - malloc.kept() if malloc.is_quick_after(cell_seconds) else None
    return _Levels(host.anonymous(), net, in_buffers, len(sys.modules), len(cuda.counters()))


class SurplusMeter:
    """`seconds` is how long the code ran. A hunt, which can always wait for a reading, gives infinity."""

    def __init__(self, in_buffers: int, seconds: float = 0) -> None:
        self._levels = _read(in_buffers, seconds)

    def after_cell(self, cell: int | None, seconds: float, in_buffers: int) -> Surplus | None:
        before = self._levels
        moves = host.anonymous() - before.anonymous, in_buffers - before.in_buffers
        if max(map(abs, moves)) < _WORTH_MEASURING:
            return None
        now = self._levels = _read(in_buffers, seconds)
        if now.asked_for is None or before.asked_for is None:
            return None
        # Both must have grown: filling an old `np.empty` raises only the one, and a new one only the other.
        gained = min(now.anonymous - before.anonymous, now.asked_for - before.asked_for)
        if gained > 0:
            gained = max(0, gained - _PER_MODULE * max(0, now.modules - before.modules)) * (
                now.gpus == before.gpus
            )
        return Surplus(cell, gained, now.in_buffers - before.in_buffers)
