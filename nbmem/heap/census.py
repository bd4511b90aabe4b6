"""Questions about every object in the process, each answered in one pass of C code.

Holding the list from `gc.get_objects()` while Python code runs breaks other threads that are building
tuples. These pipelines create it, filter it and drop it without running any, so no other thread gets a turn.
"""

from __future__ import annotations

import gc
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, compress, filterfalse, repeat, starmap, tee
from typing import Any

from nbmem.heap import patience

_FEW = 24  # `gc.get_referrers` slows down with each target; beyond this many, one set lookup is faster
_UNTRACKED_CONTAINERS = frozenset(map(id, (dict, tuple)))


def _select(pipeline: Callable[[list[Any]], Iterable[Any]]) -> list[Any]:
    """Run a lazy `pipeline` of built-in iterators over the list of all tracked objects."""
    patience.checkpoint()
    everything: list[Any] = []
    found: list[Any] = []
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    select = map(found.extend, [pipeline(everything)])
    try:
        deque(chain(fill, select, map(list.clear, [everything])), maxlen=0)
        return [obj for obj in found if obj is not everything and obj is not found]
    finally:
        everything.clear()
        found.clear()


def _of_type(objects: Iterable[Any], type_ids: Collection[int]) -> Iterator[Any]:
    items, keys = (objects, objects) if type(objects) is list else tee(objects)
    return compress(items, map(type_ids.__contains__, map(id, map(type, keys))))


def instances(type_ids: Collection[int]) -> list[Any]:
    return _select(lambda everything: _of_type(everything, type_ids))


def referrers(targets: list[Any]) -> list[Any]:
    """The objects that the collector knows to refer to one of `targets`."""
    if len(targets) <= _FEW:
        patience.checkpoint()
        arguments = tuple(targets)
        return [obj for obj in gc.get_referrers(*arguments) if obj is not targets and obj is not arguments]
    ids = set(map(id, targets))

    def holding_one(everything: list[Any]) -> Iterator[Any]:
        misses = map(ids.isdisjoint, map(map, repeat(id), map(gc.get_referents, everything)))
        return compress(everything, map(operator.not_, misses))

    return [obj for obj in _select(holding_one) if obj is not targets]


def untracked(
    type_ids: Collection[int], choose: Callable[[list[Any]], list[Any]]
) -> tuple[list[Any], list[Any]]:
    """Instances that the collector does not list, such as arrays, and the unlisted containers around them.

    CPython stops tracking a dict or tuple that holds only such things, and `referrers` then misses it.
    `choose` picks the instances that are wanted.
    """
    wanted = {*type_ids, *_UNTRACKED_CONTAINERS}

    def held_untracked(everything: list[Any]) -> Iterator[Any]:
        return _of_type(
            filterfalse(gc.is_tracked, chain.from_iterable(map(gc.get_referents, everything))), wanted
        )

    level = _select(held_untracked)
    found: list[Any] = []
    levels: list[list[Any]] = []
    while level and len(levels) < 6:
        level = list(dict(zip(map(id, level), level, strict=True)).values())
        found += _of_type(level, type_ids)
        levels.append(list(_of_type(level, _UNTRACKED_CONTAINERS)))
        level = list(_of_type(gc.get_referents(*levels[-1]), wanted))
    found = choose(found)
    ids, containers = set(map(id, found)), []
    for level in reversed(levels):
        around = [obj for obj in level if not ids.isdisjoint(map(id, gc.get_referents(obj)))]
        containers += around
        ids.update(map(id, around))
    return found, containers
