"""The guard of one running cell.

The sampler's thread decides. It then signals the main thread, which holds still while its variables are
weighed, and in which the error is raised.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from nbmem import lazy
from nbmem.adapters import models
from nbmem.adapters.scope import Scope
from nbmem.guard.progress import Progress
from nbmem.guard.trend import Trend
from nbmem.heap import frames, inert
from nbmem.meters.pressure import Line
from nbmem.readings import Worker

if TYPE_CHECKING:
    from nbmem.guard import messages, suspects
    from nbmem.guard.messages import Growth
    from nbmem.guard.suspects import Place
else:
    messages = lazy.Module("nbmem.guard.messages")
    suspects = lazy.Module("nbmem.guard.suspects")


class _Weighing(NamedTuple):
    places: dict[str, Place]
    level: int
    in_workers: int
    at: float


class Watch:
    def __init__(self, level: int, in_workers: int) -> None:
        self.trend, self._progress = Trend(time.monotonic(), level), Progress()
        self.places: dict[str, Place] = {}  # from the latest weighing
        self._generators: Iterable[object] = ()  # weakly held, from the last search that there was room for
        self._in_workers = in_workers
        self._start = _Weighing({}, level, in_workers, time.monotonic())
        self._first: _Weighing | None = None
        self._paused = 0.0  # seconds spent on weighings since the first
        self._warn_at: int | None = None  # the level at which to weigh a second time, and warn
        self.has_warned = False

    def add(self, level: int, in_workers: int, lines: list[Line]) -> tuple[str, Line] | None:
        """Returns what the main thread should do about which line: "weigh", "warn" or "stop"."""
        trend, self._in_workers = self.trend, in_workers
        trend.add(time.monotonic(), level)
        self._progress.add(level)
        if line := next(filter(trend.must_stop, lines), None):
            return "stop", line
        if self.has_warned or not trend.is_growing:
            return None
        if self._warn_at is not None:
            return ("warn", lines[0]) if level >= self._warn_at else None
        projection = self._progress.projection() if 10 * trend.grown >= lines[0].room else None
        is_doomed = projection is not None and projection.more > lines[0].room
        return ("weigh", lines[0]) if is_doomed or any(map(trend.is_nearing, lines)) else None

    def weigh(self, line: Line, scope: Scope) -> None:
        """On the main thread. A later weighing tells what has grown since this one."""
        level = self.trend.level
        self._weigh_places(line, scope)
        self._first = _Weighing(self.places, level, self._in_workers, time.monotonic())
        self._warn_at = level + max(2**20, min(line.room // 8, self.trend.grown // 4))

    def find_growth(
        self, line: Line, scope: Scope, frame: FrameType, workers: Callable[[], tuple[Worker, ...]]
    ) -> Growth:
        """On the main thread, for a warning or a stop."""
        level, reached_at = self.trend.level, time.monotonic()
        self._weigh_places(line, scope)
        earlier = self._first or self._start
        gained = level - earlier.level
        is_measured = earlier is not self._start and gained > 0
        are_workers = 2 * (self._in_workers - earlier.in_workers) > gained > 0
        seconds = max(reached_at - earlier.at - self._paused, 1e-3)
        self._paused += time.monotonic() - reached_at
        self.has_warned = True
        return messages.Growth(
            line,
            gained / seconds if is_measured else max(1, self.trend.rate),
            suspects.growing(earlier.places, self.places, max(1, gained)),
            workers() if are_workers else (),
            self._progress.projection(),
            _model_in_forward(frame),
            suspects.largest(place for place in self.places.values() if place.is_partial),
        )

    def give_up(self, line: Line, error: Exception) -> Growth:
        """The growth without its cause, for when weighing has failed."""
        self.has_warned = True
        failure = f"{type(error).__name__}: {error}"
        return messages.Growth(line, max(1, self.trend.rate), None, (), None, failure=failure)

    def start_over(self) -> None:
        """The cell may catch a stop, and go on growing."""
        self.trend = Trend(time.monotonic(), self.trend.level)

    def _weigh_places(self, line: Line, scope: Scope) -> None:
        if suspects.can_search_the_heap(line.room):
            self._generators = suspects.find_generators()
        try:
            self.places = suspects.weigh_everything(scope, self._generators)
        except RuntimeError:  # another thread changed something under it
            self.places = suspects.weigh_everything(scope, self._generators)


def _model_in_forward(frame: FrameType) -> str:
    calls = (each for each in frames.stack(frame) if each.f_code.co_name == "_call_impl")
    found = [module for each in calls if models.is_module(module := frames.local_variables(each).get("self"))]
    return inert.type_name(found[-1]) if found else ""
