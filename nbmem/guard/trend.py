"""When to warn and when to stop, from numbers alone."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from nbmem import thresholds
from nbmem.devices.host.limits import Limit
from nbmem.heap import safe_access
from nbmem.wording import MIB

_MOST_POINTS = 64
_FEWEST_STEPS = 3  # in each of the two halves of a loop that are compared
_STEADY_FACTOR = 1.5  # Growth is steady if the rates in those halves differ by less than this factor.


def least_margin(limit: Limit) -> float:
    """The room at which even the slowest growth is stopped."""
    return max(
        min(thresholds.LEAST_MARGIN_SHARE * limit.total, thresholds.AMPLE_MARGIN),
        min(thresholds.ROOM_AFTER_A_STOP, thresholds.MOST_MARGIN_SHARE * limit.total),
    )


def least_room_to_wait(limit: Limit) -> float:
    """With less room than this, a stop no longer waits for a save or a step to finish."""
    return least_margin(limit) / 3


class Trend:
    """One cell's use of RAM, its workers' included."""

    def __init__(self, now: float, level: int) -> None:
        self.level = self.lowest = self._highest = level
        self._lowest_at = self._highest_at = self._now = now
        self._recent = deque([(now, level)])
        self._bursts: deque[tuple[float, int]] = deque()  # in falling order of size

    def add(self, now: float, level: int) -> None:
        self.level, self._now = level, now
        if level <= self.lowest + MIB and self._highest <= self.lowest + MIB:
            self._lowest_at = now
        if level < self.lowest:
            self.lowest, self._lowest_at = level, now
        if level > self._highest:
            self._highest, self._highest_at = level, now
        self._recent.append((now, level))
        while len(self._recent) > 2 and self._recent[1][0] <= now - thresholds.STOP_SECONDS:
            self._recent.popleft()
        burst = level - min(earlier for _, earlier in self._recent)
        while self._bursts and self._bursts[-1][1] <= burst:
            self._bursts.pop()
        self._bursts.append((now, burst))
        while self._bursts[0][0] < now - thresholds.BURST_SECONDS:
            self._bursts.popleft()

    def discount(self, nbytes: int) -> None:
        """Leave out growth that nbmem itself caused."""
        self.lowest += nbytes

    def forget_highest(self) -> None:
        """Let the next sample count as a new peak."""
        self._highest = self.lowest

    @property
    def grown(self) -> int:
        return self.level - self.lowest

    @property
    def rate(self) -> float:
        """Bytes a second, since it was lowest."""
        return self.grown / max(self._now - self._lowest_at, 1e-3)

    @property
    def burst(self) -> int:
        """The most that it has lately gained in the time that a stop takes."""
        return self._bursts[0][1] if self._bursts else 0

    @property
    def is_growing(self) -> bool:
        """Whether it has just reached a new peak. Returning to an earlier level is not growth."""
        is_peak_recent = self._highest_at >= self._now - thresholds.STOP_SECONDS
        return self.grown >= thresholds.LEAST_GROWTH and is_peak_recent

    def is_nearing(self, limit: Limit) -> bool:
        is_high = limit.used >= thresholds.WARNING_SHARE * limit.total
        return self.is_growing and is_high and 3 * self.grown >= limit.room

    def margin(self, limit: Limit) -> float:
        return min(max(least_margin(limit), 2 * self.burst), thresholds.MOST_MARGIN_SHARE * limit.total)

    def must_stop(self, limit: Limit) -> bool:
        has_used_half = self.grown >= limit.room  # A cell that starts near the limit gets half of the room.
        return limit.kills and self.is_growing and limit.room < self.margin(limit) and has_used_half


class AcrossCells:
    """Growth that comes in cells which are too small or too quick for a `Trend` to notice."""

    def __init__(self) -> None:
        self._warned_at = math.inf  # the room at the latest warning
        self._gained = 0  # since the latest stop

    def add(self, gained: int, limit: Limit) -> None:
        self._gained = max(0, self._gained + gained)
        if limit.used < thresholds.WARNING_SHARE * limit.total or limit.room > 2 * self._warned_at:
            self._warned_at = math.inf

    def must_stop(self, gained: int, level: int, limit: Limit) -> bool:
        """A kernel that is smaller than the room left is not what fills a shared machine."""
        has_grown = gained >= thresholds.LEAST_GAIN and self._gained >= thresholds.LEAST_GROWTH / 2
        return has_grown and limit.room < min(least_margin(limit), level)

    def must_warn(self, gained: int, level: int, limit: Limit) -> bool:
        is_high = limit.used >= thresholds.WARNING_SHARE_AFTER_A_CELL * limit.total
        has_room_halved = self._warned_at > 0 and limit.room <= self._warned_at / 2
        return gained >= thresholds.LEAST_GAIN and is_high and 3 * level >= limit.room and has_room_halved

    def note_warning(self, limit: Limit) -> None:
        self._warned_at = max(0, limit.room)

    def note_stop(self, limit: Limit) -> None:
        self._gained = 0
        self.note_warning(limit)


def usable(limit: Limit) -> int:
    """How much more a job can take with no risk of being stopped."""
    return max(0, limit.room - int(thresholds.MOST_MARGIN_SHARE * limit.total))


class Projection(NamedTuple):
    done: float
    total: float
    more: int  # bytes that the remaining steps will add


class Progress:
    """Relates the level to tqdm's progress bars, to project what a loop will need."""

    def __init__(self) -> None:
        self._points: dict[tuple[int, float], list[tuple[float, int]]] = {}  # (n, level) by (bar, total)

    def add(self, level: int) -> None:
        bars = safe_access.attribute(safe_access.loaded("tqdm.std", "tqdm", "_instances"), "data")
        known, self._points = self._points, {}
        for bar in [reference() for reference in list(bars or ())]:
            done, total = safe_access.attribute(bar, "n"), safe_access.attribute(bar, "total")
            if type(done) in (int, float) and type(total) in (int, float) and done < total < float("inf"):
                points = known.get((id(bar), total), [])
                if points and done < points[-1][0]:  # The bar was reset.
                    points = []
                if not points or done - points[-1][0] >= max(1, (done - points[0][0]) / _MOST_POINTS):
                    points.append((done, level))
                self._points[id(bar), total] = points[::2] if len(points) > 4 * _MOST_POINTS else points

    def projection(self) -> Projection | None:
        found = (_project(points, total) for (_, total), points in self._points.items())
        return max(filter(None, found), key=lambda each: each.more, default=None)


def _project(points: list[tuple[float, int]], total: float) -> Projection | None:
    """None unless the later half grew like the earlier, since every loop takes memory while it warms up."""
    if len(points) < 4:
        return None
    first, last = points[1], points[-1]  # The very first point was seen halfway through a step.
    middle = min(points[2:-1], key=lambda point: abs(2 * point[0] - first[0] - last[0]))
    if min(middle[0] - first[0], last[0] - middle[0]) < _FEWEST_STEPS:
        return None
    early, late = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in ((first, middle), (middle, last)))
    if not 0 < early / _STEADY_FACTOR < late < early * _STEADY_FACTOR:
        return None
    return Projection(last[0], total, int((last[1] - first[1]) / (last[0] - first[0]) * (total - last[0])))
