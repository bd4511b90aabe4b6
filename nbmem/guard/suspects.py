"""What is growing in a running cell: two rough weighings of every variable, locals included."""

from __future__ import annotations

import heapq
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from nbmem.adapters import estimate, scan
from nbmem.adapters.scope import Scope
from nbmem.guard import machinery
from nbmem.heap import census, frames, inert

_MOST_PLACES = 2_000
_MOST_GENERATORS = 200
_SEARCH_BYTES_PER_OBJECT = 10


class Place(NamedTuple):
    """A variable, or a container inside one."""

    label: str
    nbytes: int
    items: int | None
    capacity: int | None
    is_partial: bool  # it has too many parts to weigh them all


def can_search_the_heap(room: int) -> bool:
    """A search lists every object first, which on a large heap takes tens of MiB."""
    return _SEARCH_BYTES_PER_OBJECT * sys.getallocatedblocks() < room / 4


def find_generators() -> weakref.WeakSet[Any]:
    """A generator that a loop draws from, or an awaited coroutine, is in no variable. This lists the heap."""
    found = census.instances({id(cls): cls for cls in (types.GeneratorType, types.CoroutineType)})
    return weakref.WeakSet(islice(reversed(found), _MOST_GENERATORS))


def weigh_everything(scope: Scope, generators: Iterable[Any] = ()) -> dict[str, Place]:
    found: dict[str, Place] = {}
    with scan.holding_still():
        scales, seen = estimate.Scales(scope), set[int]()
        for name, where, value in _variables(scope, generators):
            # Inner containers first, so that the variable itself gets only what is left.
            for path, part, capacity in reversed(estimate.parts(name, value, scales.boundaries, seen)):
                label, nbytes = f"`{path}`{where}", int(scales.weigh(part).get("cpu", 0))
                nbytes += found[label].nbytes if label in found else 0
                found[label] = Place(label, nbytes, estimate.length(part), capacity, scales.is_partial)
            if len(found) > _MOST_PLACES:
                kept = heapq.nlargest(_MOST_PLACES // 2, found.values(), key=lambda place: place.nbytes)
                found, seen = {place.label: place for place in kept}, set()
    return found


def growing(before: dict[str, Place], after: dict[str, Place], growth: int) -> Place | None:
    """The place that explains most of `growth`. New ones come second, as they tend to be temporaries."""
    gains = {label: place.nbytes - before[label].nbytes for label, place in after.items() if label in before}
    new = {label: after[label].nbytes for label in after.keys() - before.keys()}
    for candidates in (gains, new):
        best = max(candidates, key=candidates.__getitem__, default=None)
        if best is not None and 4 * candidates[best] >= growth:
            return after[best]
    return None


def largest(places: Iterable[Place]) -> Place | None:
    return max(places, key=lambda place: place.nbytes, default=None)


def _variables(scope: Scope, generators: Iterable[Any]) -> Iterator[tuple[str, str, Any]]:
    """(name, where it is, value), outermost first."""
    yield from ((name, "", scope.namespace.get(name)) for name in scope.names())
    threads = {each.ident: f" on thread {inert.attribute(each, '_name')}" for each in threading.enumerate()}
    threads[threading.main_thread().ident] = ""
    running = [(threads.get(thread, ""), frame) for thread, frame in reversed(frames.running())]
    paused = map(_paused_frame, generators)
    for thread, frame in [*running, *(("", frame) for frame in paused if frame)]:
        if machinery.module_of(frame) and not machinery.runs(frame) and not _is_in_forward(frame):
            where = f" in {frame.f_code.co_name}(){thread}"
            yield from ((name, where, value) for name, value in frames.local_variables(frame).items())


def _paused_frame(generator: Any) -> types.FrameType | None:
    if type(generator) is types.CoroutineType:
        return None if generator.cr_running else generator.cr_frame
    return None if generator.gi_running else generator.gi_frame


def _is_in_forward(frame: types.FrameType) -> bool:
    """There, whichever variable has the newest activation would be blamed for them all."""
    return any(each.f_code.co_name == "_wrapped_call_impl" for each in frames.stack(frame))
