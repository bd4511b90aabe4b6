"""Finds the tensors that a cell made and no name reaches, mostly without a pass over the whole heap."""

from __future__ import annotations

import gc
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from nbmem import lazy
from nbmem.heap import inert
from nbmem.wording import MIB

if TYPE_CHECKING:
    from nbmem.heap import census
    from nbmem.heap.walk import Walk
else:
    census = lazy.Module("nbmem.heap.census")

WORTH_A_CENSUS = 4 * MIB


class Tally(NamedTuple):
    """Two counters that cost nothing to read."""

    tensors: int  # only its changes mean anything: each tensor refers to its class, but so do other things
    promotions: int  # collections that may have moved young objects among the old

    @classmethod
    def take(cls) -> Tally:
        tensors = sum(map(sys.getrefcount, _tensor_classes().values()))
        return cls(tensors, sum(each["collections"] for each in gc.get_stats()[1:]))


def _tensor_classes() -> Mapping[int, type]:
    return inert.subclasses(*filter(None, [inert.loaded("torch", "Tensor")]))


def add_new(walk: Walk, unexplained: int, known: Mapping[int, object], has_promoted: bool) -> None:
    """Walk on from strays until they explain that many bytes. `known` has the ids of older buffers."""
    for search in (census.young_instances, census.instances)[: 1 + has_promoted]:
        before = set(walk.extents)
        walk.add_all(search(_tensor_classes()))
        walk.drain()
        found = (node for node in walk.extents.keys() - before if id(walk.objects[node]) not in known)
        unexplained -= sum(walk.extents[node].nbytes for node in found)
        if unexplained < WORTH_A_CENSUS:
            return
