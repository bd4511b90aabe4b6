"""What is growing in a running cell, from two rough measurements of every variable, locals included.

The main thread takes them, so that the cell does not run meanwhile.
"""

from __future__ import annotations

import heapq
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from nbmem.analysis import estimate
from nbmem.analysis.scan import Scope
from nbmem.devices.host.limits import Limit
from nbmem.guard.trend import Progress, Projection, Trend
from nbmem.heap import frames, gc_queries, safe_access
from nbmem.libraries.registry import reading_the_heap
from nbmem.libraries.torch import models
from nbmem.records import Worker
from nbmem.wording import MIB

_MOST_VARIABLES = 2_000
_MOST_GENERATORS = 200
_SEARCH_BYTES_PER_OBJECT = 10
_BLAME_SHARE = 1 / 4  # A variable that gained less of the growth does not explain it.


class Variable(NamedTuple):
    """A variable, or a container inside one."""

    label: str
    nbytes: int
    items: int | None
    capacity: int | None
    is_partial: bool  # It has too many parts to measure them all.


class Growth(NamedTuple):
    limit: Limit
    rate: float  # bytes a second
    variable: Variable | None
    workers: Sequence[Worker]  # only if the growth is theirs
    projection: Projection | None
    in_forward: str = ""  # the class of the model whose forward pass is running
    unmeasured: Variable | None = None  # the largest variable that could only be measured in part
    failure: str = ""  # the error that kept the variables from being measured
    next_step: int = 0  # what an optimizer's step needs, if the stop is because it would not fit


class _Measurement(NamedTuple):
    variables: dict[str, Variable]
    level: int
    in_workers: int
    at: float


class GrowthWatch:
    """Follows one cell's growth: its trend, its progress bars and its variables."""

    def __init__(self, level: int, in_workers: int) -> None:
        self.trend, self._progress = Trend(time.monotonic(), level), Progress()
        self.variables: dict[str, Variable] = {}  # from the latest measurement
        self._generators: Iterable[object] = ()  # weakly held, from the last search that there was room for
        self._in_workers = in_workers
        self._start = _Measurement({}, level, in_workers, time.monotonic())
        self._first: _Measurement | None = None
        self._seconds_measuring = 0.0  # since the first measurement
        self._warn_at: int | None = None  # the level at which to measure a second time, and warn
        self.has_warned = False

    def add(self, level: int, in_workers: int, limits: list[Limit]) -> tuple[str, Limit] | None:
        """Returns what the main thread should do about which limit: "measure", "warn" or "stop"."""
        trend, self._in_workers = self.trend, in_workers
        trend.add(time.monotonic(), level)
        self._progress.add(level)
        if limit := next(filter(trend.must_stop, limits), None):
            return "stop", limit
        if self.has_warned or not trend.is_growing:
            return None
        if self._warn_at is not None:
            return ("warn", limits[0]) if level >= self._warn_at else None
        projection = self._progress.projection() if 10 * trend.grown >= limits[0].room else None
        will_not_fit = projection is not None and projection.more > limits[0].room
        return ("measure", limits[0]) if will_not_fit or any(map(trend.is_nearing, limits)) else None

    def measure(self, limit: Limit, scope: Scope) -> None:
        """Call it on the main thread. A later measurement tells what has grown since this one."""
        level = self.trend.level
        self._measure_variables(limit, scope)
        self._first = _Measurement(self.variables, level, self._in_workers, time.monotonic())
        self._warn_at = level + max(MIB, min(limit.room // 8, self.trend.grown // 4))

    def find_growth(
        self, limit: Limit, scope: Scope, frame: FrameType, workers: Callable[[], tuple[Worker, ...]]
    ) -> Growth:
        """Call it on the main thread, for a warning or a stop."""
        level, reached_at = self.trend.level, time.monotonic()
        self._measure_variables(limit, scope)
        earlier = self._first or self._start
        gained = level - earlier.level
        has_two_measurements = earlier is not self._start and gained > 0
        is_in_workers = 2 * (self._in_workers - earlier.in_workers) > gained > 0
        seconds = max(reached_at - earlier.at - self._seconds_measuring, 1e-3)
        self._seconds_measuring += time.monotonic() - reached_at
        self.has_warned = True
        return Growth(
            limit,
            gained / seconds if has_two_measurements else max(1, self.trend.rate),
            growing(earlier.variables, self.variables, max(1, gained)),
            workers() if is_in_workers else (),
            self._progress.projection(),
            _model_in_forward(frame),
            largest(variable for variable in self.variables.values() if variable.is_partial),
        )

    def unexplained_growth(self, limit: Limit, error: Exception) -> Growth:
        """The growth without its cause, for when measuring has failed."""
        self.has_warned = True
        failure = f"{type(error).__name__}: {error}"
        return Growth(limit, max(1, self.trend.rate), None, (), None, failure=failure)

    def start_over(self) -> None:
        """The cell may catch a stop, and go on growing."""
        self.trend = Trend(time.monotonic(), self.trend.level)

    def _measure_variables(self, limit: Limit, scope: Scope) -> None:
        if can_search_the_heap(limit.room):
            self._generators = find_generators()
        try:
            self.variables = measure_variables(scope, self._generators)
        except RuntimeError:  # Another thread changed a container meanwhile.
            self.variables = measure_variables(scope, self._generators)


def _model_in_forward(frame: FrameType) -> str:
    calls = models.forward_calls(frame)
    return safe_access.type_name(frames.local_variables(calls[-1]).get("self")) if calls else ""


def can_search_the_heap(room: int) -> bool:
    """A search lists every object first, which on a large heap takes tens of MiB."""
    return _SEARCH_BYTES_PER_OBJECT * sys.getallocatedblocks() < room / 4


def find_generators() -> weakref.WeakSet[Any]:
    """A generator that a loop draws from, or an awaited coroutine, is in no variable. This lists the heap."""
    found = gc_queries.instances({id(cls): cls for cls in (types.GeneratorType, types.CoroutineType)})
    return weakref.WeakSet(islice(reversed(found), _MOST_GENERATORS))


def measure_variables(scope: Scope, generators: Iterable[Any] = ()) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    with reading_the_heap():
        estimator, seen = estimate.SizeEstimator(scope), set[int]()
        for name, where, value in _variables(scope, generators):
            # Inner containers come first, so that the variable itself gets only what is left.
            for path, part, capacity in reversed(estimate.parts(name, value, estimator.boundaries, seen)):
                label, nbytes = f"`{path}`{where}", int(estimator.measure(part).get("cpu", 0))
                nbytes += found[label].nbytes if label in found else 0
                found[label] = Variable(label, nbytes, estimate.length(part), capacity, estimator.is_partial)
            if len(found) > _MOST_VARIABLES:
                kept = heapq.nlargest(_MOST_VARIABLES // 2, found.values(), key=lambda each: each.nbytes)
                found, seen = {variable.label: variable for variable in kept}, set()
    return found


def growing(before: dict[str, Variable], after: dict[str, Variable], growth: int) -> Variable | None:
    """The variable that explains most of `growth`. New ones come second, as they tend to be temporaries."""
    gains = {label: now.nbytes - before[label].nbytes for label, now in after.items() if label in before}
    new = {label: after[label].nbytes for label in after.keys() - before.keys()}
    for candidates in (gains, new):
        best = max(candidates, key=candidates.__getitem__, default=None)
        if best is not None and candidates[best] >= _BLAME_SHARE * growth:
            return after[best]
    return None


def largest(variables: Iterable[Variable]) -> Variable | None:
    return max(variables, key=lambda variable: variable.nbytes, default=None)


def _variables(scope: Scope, generators: Iterable[Any]) -> Iterator[tuple[str, str, Any]]:
    """(name, where it is, value), outermost first."""
    yield from ((name, "", scope.namespace.get(name)) for name in scope.names())
    threads = {
        each.ident: f" on thread {safe_access.attribute(each, '_name')}" for each in threading.enumerate()
    }
    threads[threading.main_thread().ident] = ""
    running = [(threads.get(thread, ""), frame) for thread, frame in reversed(frames.running())]
    paused = map(_paused_frame, generators)
    for thread, frame in [*running, *(("", frame) for frame in paused if frame)]:
        is_relevant = frames.frame_module(frame) and not frames.is_kernel_frame(frame)
        # In a forward pass, whichever variable has the newest activation would be blamed for them all.
        if is_relevant and not models.forward_calls(frame):
            where = f" in {frame.f_code.co_name}(){thread}"
            yield from ((name, where, value) for name, value in frames.local_variables(frame).items())


def _paused_frame(generator: Any) -> FrameType | None:
    if type(generator) is types.CoroutineType:
        return None if generator.cr_running else generator.cr_frame
    return None if generator.gi_running else generator.gi_frame
