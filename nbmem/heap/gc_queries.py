"""Questions about every object in the process, each answered in one pass of C code.

Holding the list from `gc.get_objects()` while Python code runs breaks other threads that are building
tuples. These pipelines create it, filter it and drop it without running any, so no other thread can run.
"""

from __future__ import annotations

import contextlib
import gc
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, compress, filterfalse, islice, repeat, tee
from typing import Any

from nbmem.heap import checkpoint, safe_access

# `gc.get_referrers` slows down with each target. Beyond these counts, a set lookup for each object is faster.
_FEW_TARGETS = 24
_FEW_CLASSES = 60
_HUGE = 500_000  # Copying a list that is longer than this would take too much memory.
_DEEPEST_UNTRACKED = 6
_UNTRACKED_CONTAINERS = frozenset(map(id, (dict, tuple)))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _select(
    pipeline: Callable[[Iterable[Any], Iterable[Any]], Iterable[Any]],
    of: Callable[[list[list[Any]]], Iterable[Any]] = chain.from_iterable,
    generations: tuple[int | None, ...] = (None,),
) -> list[Any]:
    """Run a lazy `pipeline` of built-in iterators over two copies of the stream `of(lists of objects)`."""
    everything: list[list[Any]] = []
    copies: list[Iterator[Any]] = []
    found: list[Any] = []
    # `tee` keeps its last few items. If those were these very iterators, the cycle would keep objects alive.
    padding = repeat(None, 256)
    steps = chain(
        map(everything.append, map(gc.get_objects, generations)),
        # `tee` is made after the listing. Otherwise its buffer would be listed, and keep every item alive.
        map(copies.extend, map(tee, [chain(of(everything), padding)])),
        map(found.extend, [pipeline(*(chain.from_iterable(islice(copies, n, n + 1)) for n in (0, 1)))]),
        # The lists must be emptied, since they and the pipeline's unfinished iterators hold each other.
        map(operator.methodcaller("clear"), chain(everything, [copies, everything])),
    )
    try:
        deque(steps, maxlen=0)
        return [obj for obj in found if obj is not everything and obj is not found and obj is not copies]
    finally:
        for each in (*everything, everything, copies, found):
            each.clear()


def _of_type(objects: Iterable[Any], again: Iterable[Any], type_ids: Collection[int]) -> Iterator[Any]:
    return compress(objects, map(type_ids.__contains__, map(id, map(type, again))))


def _listable(lists: list[list[Any]]) -> Iterator[Any]:
    objects, broken = chain.from_iterable(lists), safe_access.unlistable()
    return objects if broken is None else filter(partial(operator.is_not, broken), objects)


def instances(classes: Mapping[int, Any]) -> list[Any]:
    """The objects whose exact class is one of `classes`, which are given by id."""
    checkpoint()
    if len(classes) > _FEW_CLASSES or not all(map(safe_access.is_heap_type, classes.values())):
        return _select(lambda objects, again: _of_type(objects, again, classes))
    # An instance refers to its class. This way is quicker, and writes to no page that a worker shares.
    found = gc.get_referrers(*classes.values())
    return list(_of_type(found, found, classes))


def with_ids(ids: Collection[int]) -> list[Any]:
    return _select(lambda objects, again: compress(objects, map(ids.__contains__, map(id, again))))


def young_instances(classes: Mapping[int, Any]) -> list[Any]:
    """Like `instances`, but only among the few thousand objects in the collector's young generations."""
    return _select(lambda objects, again: _of_type(objects, again, classes), generations=(0, 1))


def referrers(targets: list[Any]) -> list[Any]:
    """The objects that the collector knows to refer to one of `targets`."""
    checkpoint()
    if len(targets) <= _FEW_TARGETS:
        arguments = tuple(targets)
        return [obj for obj in gc.get_referrers(*arguments) if obj is not targets and obj is not arguments]
    ids = set(map(id, targets))

    def holding_one(objects: Iterable[Any], again: Iterable[Any]) -> Iterator[Any]:
        misses = map(ids.isdisjoint, map(map, repeat(id), map(gc.get_referents, again)))
        return compress(objects, map(operator.not_, misses))

    return [obj for obj in _select(holding_one, of=_listable) if obj is not targets]


def untracked(
    type_ids: Collection[int], choose: Callable[[list[Any]], list[Any]], known: list[Any]
) -> tuple[list[Any], list[Any]]:
    """Instances that the collector does not list, such as arrays, and the unlisted containers around them.

    CPython stops tracking a dict or tuple that holds only such things, and `referrers` then misses it.
    `choose` picks the instances that are wanted. Huge lists among the `known` objects are not copied.
    """
    wanted = {*type_ids, *_UNTRACKED_CONTAINERS}
    huge = [obj for obj in known if (type(obj) is list or type(obj) is tuple) and len(obj) > _HUGE]
    left_out = dict.fromkeys(map(id, huge))

    def unlisted(lists: list[list[Any]]) -> Iterator[Any]:
        holders = _listable(lists)
        if huge:
            holders = map(left_out.get, map(id, _listable(lists)), holders)
        return filterfalse(gc.is_tracked, chain.from_iterable(chain(map(gc.get_referents, holders), huge)))

    checkpoint()
    level = _select(lambda objects, again: _of_type(objects, again, wanted), of=unlisted)
    found: list[Any] = []
    levels: list[list[Any]] = []
    while level and len(levels) < _DEEPEST_UNTRACKED:
        level = list(dict(zip(map(id, level), level, strict=True)).values())
        found += _of_type(level, level, type_ids)
        levels.append(list(_of_type(level, level, _UNTRACKED_CONTAINERS)))
        level = gc.get_referents(*levels[-1])
        level = list(_of_type(level, level, wanted))
    found = choose(found)
    ids, containers = set(map(id, found)), []
    for level in reversed(levels):
        around = [obj for obj in level if not ids.isdisjoint(map(id, gc.get_referents(obj)))]
        containers += around
        ids.update(map(id, around))
    return found, containers
