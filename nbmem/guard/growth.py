"""What is growing in a running cell, from rough measurements of every variable, locals included.

The main thread takes them, so that the cell does not run meanwhile. A variable is only called growing if
those measurements show it.
"""

from __future__ import annotations

import heapq
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from types import FrameType
from typing import Any, NamedTuple

from nbmem import thresholds
from nbmem.analysis import estimate
from nbmem.analysis.scan import Scope
from nbmem.devices.host.limits import Limit, nearest_that_kills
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
_NOTABLE_SHARE = 1 / 10  # Removing a variable that holds less of the level would not help for long.
_MEASUREMENTS_TO_TELL = 3  # It takes this many to tell steady growth from a single rise.


class Variable(NamedTuple):
    """A variable, or a container inside one."""

    label: str
    name: str  # of the variable
    where: str  # the function that has it, or empty for a global
    identity: int
    nbytes: int
    items: int | None
    capacity: int | None
    is_partial: bool  # It has too many parts to measure them all.
    is_bounded: bool  # It is an optimizer's state, which is full after the first step.


class Growth(NamedTuple):
    limit: Limit
    rate: float  # bytes a second
    variable: Variable | None = None  # the one that was seen to grow
    largest: Variable | None = None
    workers: Sequence[Worker] = ()  # only if the growth is theirs
    projection: Projection | None = None
    in_forward: str = ""  # the class of the model whose forward pass is running
    unmeasured: Variable | None = None  # a variable of the running code that could only be measured in part
    failure: str = ""  # the error that kept the variables from being measured
    next_step: int = 0  # what an optimizer's step needs, if the stop is because it would not fit
    command: str = ""  # It frees `variable`, or else `largest`.


class _Measurement(NamedTuple):
    variables: dict[str, Variable]
    level: int
    in_workers: int
    at: float  # by a clock that stands still while variables are measured


class GrowthWatch:
    """Follows one cell's growth: its trend, its progress bars and its variables."""

    def __init__(self, level: int, in_workers: int) -> None:
        self.trend, self._progress = Trend(time.monotonic(), level), Progress()
        self.variables: dict[str, Variable] = {}  # from the latest measurement
        self._generators: Iterable[object] = ()  # weakly held, from the last search that there was room for
        self._in_workers = in_workers
        self._start = _Measurement({}, level, in_workers, time.monotonic())
        self._measurements: list[_Measurement] = []  # by rising level
        self._seconds_measuring = 0.0
        self.has_warned = False

    def add(self, level: int, in_workers: int, limits: list[Limit]) -> tuple[str, Limit] | None:
        """Returns what the main thread should do about which limit: "measure" or "stop"."""
        trend, self._in_workers = self.trend, in_workers
        trend.add(now := time.monotonic(), level)
        self._progress.add(level)
        if now - self._start.at < thresholds.BRIEF_CELL_SECONDS and self._is_in_workers(self._start):
            return None  # Workers grow by themselves, and this may be the very cell that ends them.
        if limit := next(filter(trend.must_stop, limits), None):
            return "stop", limit
        return ("measure", limits[0]) if trend.is_growing and self._is_time_to_measure(limits) else None

    def _is_time_to_measure(self, limits: list[Limit]) -> bool:
        trend = self.trend
        if self._measurements:
            gained = trend.level - self._measurements[-1].level
            if self.has_warned:  # Something else may grow later, so measure whenever the room has halved.
                return gained >= max(thresholds.LEAST_GROWTH, nearest_that_kills(limits).room)
            return gained >= max(MIB, min(limits[0].room // 8, trend.grown // 4))
        projection = self._progress.projection() if 10 * trend.grown >= limits[0].room else None
        will_not_fit = projection is not None and projection.more > limits[0].room
        return not self.has_warned and (will_not_fit or any(map(trend.is_nearing, limits)))

    def is_time_to_warn(self, growth: Growth) -> bool:
        has_a_cause = bool(growth.variable or growth.workers or growth.failure)
        return not self.has_warned and (has_a_cause or len(self._measurements) >= _MEASUREMENTS_TO_TELL)

    def find_growth(
        self, limit: Limit, scope: Scope, frame: FrameType, workers: Callable[[], tuple[Worker, ...]]
    ) -> Growth:
        """Measure, and compare with the earlier measurements. Call it on the main thread."""
        level, in_workers, started = self.trend.level, self._in_workers, time.monotonic()
        self._measure_variables(limit, scope)
        now = _Measurement(self.variables, level, in_workers, started - self._seconds_measuring)
        self._seconds_measuring += time.monotonic() - started
        earlier = [each for each in self._measurements if each.level <= level - MIB][-_MEASUREMENTS_TO_TELL:]
        self._measurements = [*earlier, now]
        first = earlier[0] if earlier else self._start
        rate = (level - first.level) / max(now.at - first.at, 1e-3) if earlier else max(1, self.trend.rate)
        return Growth(
            limit,
            rate,
            variable=_growing(self._measurements),
            largest=largest_holder(self.variables.values(), level),
            workers=workers() if self._is_in_workers(first) else (),
            projection=self._progress.projection(),
            in_forward=_model_in_forward(frame),
            unmeasured=_unmeasured(self.variables.values(), scope, frame),
        )

    def _is_in_workers(self, since: _Measurement) -> bool:
        return 2 * (self._in_workers - since.in_workers) > self.trend.level - since.level > 0

    def unexplained_growth(self, limit: Limit, error: Exception) -> Growth:
        """The growth without its cause, for when measuring has failed."""
        self._measurements.clear()  # After its warning, this cell is only measured again for a stop.
        return Growth(limit, max(1, self.trend.rate), failure=f"{type(error).__name__}: {error}")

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
        for name, where, value in list_variables(scope, generators):
            # Inner containers come first, so that the variable itself gets only what is left.
            for path, part, capacity in reversed(estimate.parts(name, value, estimator.boundaries, seen)):
                label, nbytes = f"`{path}`{where}", int(estimator.measure(part).get("cpu", 0))
                found[label] = Variable(
                    label,
                    name,
                    where,
                    identity=id(part),
                    nbytes=nbytes + (found[label].nbytes if label in found else 0),
                    items=estimate.length(part),
                    capacity=capacity,
                    is_partial=estimator.is_partial,
                    is_bounded=models.is_optimizer_state(part),
                )
            if len(found) > _MOST_VARIABLES:
                kept = heapq.nlargest(_MOST_VARIABLES // 2, found.values(), key=lambda each: each.nbytes)
                found, seen = {variable.label: variable for variable in kept}, set()
    return found


def _growing(measurements: Sequence[_Measurement]) -> Variable | None:
    """Of the variables that keep growing, the one that explains the most of the level's rise."""
    now, shares = measurements[-1], dict[Variable, float]()
    for label, variable in now.variables.items():
        seen = [each for each in measurements if label in each.variables]
        history = [each.variables[label] for each in seen]
        if not variable.is_bounded and _keeps_growing(history):
            shares[variable] = (variable.nbytes - history[0].nbytes) / (now.level - seen[0].level)
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] >= _BLAME_SHARE else None


def _keeps_growing(history: Sequence[Variable]) -> bool:
    """It got more items, or rose in size twice. A model rises once, when it gets its gradients."""
    changes = [new.nbytes - old.nbytes for old, new in pairwise(history)]
    rises = sum(change >= thresholds.LEAST_GAIN for change in changes)
    has_fallen = any(change <= -thresholds.LEAST_GAIN for change in changes)
    return (history[-1].items or 0) > (history[0].items or 0) or (rises >= 2 and not has_fallen)


def largest_holder(variables: Iterable[Variable], level: int) -> Variable | None:
    return _largest(each for each in variables if each.nbytes >= _NOTABLE_SHARE * level)


def _unmeasured(variables: Iterable[Variable], scope: Scope, frame: FrameType) -> Variable | None:
    """The largest variable that the running code names, and that could have grown unseen."""
    codes = (each.f_code for each in frames.stack(frame) if each.f_globals is scope.namespace)
    named = set[str]().union(*(safe_access.code_names(code).read for code in codes))
    return _largest(each for each in variables if each.is_partial and (each.where or each.name in named))


def _largest(variables: Iterable[Variable]) -> Variable | None:
    return max(variables, key=lambda variable: variable.nbytes, default=None)


def list_variables(scope: Scope, generators: Iterable[Any] = ()) -> Iterator[tuple[str, str, Any]]:
    """(name, where it is, value), outermost first."""
    yield from ((name, "", scope.namespace.get(name)) for name in scope.names())
    threads = {
        each.ident: f" on thread {safe_access.attribute(each, '_name')}" for each in threading.enumerate()
    }
    threads[threading.main_thread().ident] = ""
    running = [(threads.get(thread, ""), frame) for thread, frame in reversed(frames.running())]
    paused = map(_paused_frame, generators)
    for thread, frame in [*running, *(("", frame) for frame in paused if frame)]:
        is_internal = frames.is_kernel_frame(frame) or frames.is_own(frame)
        is_relevant = frames.frame_module(frame) and not is_internal
        # In a forward pass, whichever variable has the newest activation would be blamed for them all.
        # An optimizer's own lists fill up anew in every step.
        if is_relevant and not models.forward_calls(frame) and not models.is_optimizers_frame(frame):
            where = f" in {frame.f_code.co_name}(){thread}"
            yield from ((name, where, value) for name, value in frames.local_variables(frame).items())


def _paused_frame(generator: Any) -> FrameType | None:
    if type(generator) is types.CoroutineType:
        return None if generator.cr_running else generator.cr_frame
    return None if generator.gi_running else generator.gi_frame
