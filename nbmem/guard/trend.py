"""When to warn and when to stop, from numbers alone."""

from __future__ import annotations

import math
from collections import deque

from nbmem.meters.pressure import Line
from nbmem.wording import MIB

_REACTION = 0.25  # seconds that it may take to stop a cell, which must first return from its C code
_MEMORY = 10  # seconds for which a burst counts
LEAST_GROWTH = 4 * MIB
_LEAST_GAIN = MIB // 4  # A cell that keeps less than this has added nothing.
_NEAR, _NEAR_AFTER_A_CELL = 0.65, 0.7
_LEAST_MARGIN, _MOST_MARGIN = 0.03, 0.08  # of the limit; so a job that levels off at 90% is never stopped
_AMPLE_MARGIN = 256 * MIB
_RESERVE = 32 * MIB  # for the traceback and the explanation that follow a stop


def least_margin(line: Line) -> float:
    """The room at which even the slowest growth is stopped."""
    return max(min(_LEAST_MARGIN * line.limit, _AMPLE_MARGIN), min(_RESERVE, _MOST_MARGIN * line.limit))


def floor(line: Line) -> float:
    """The room at which a stop waits for nothing any longer."""
    return least_margin(line) / 3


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
        while len(self._recent) > 2 and self._recent[1][0] <= now - _REACTION:
            self._recent.popleft()
        burst = level - min(earlier for _, earlier in self._recent)
        while self._bursts and self._bursts[-1][1] <= burst:
            self._bursts.pop()
        self._bursts.append((now, burst))
        while self._bursts[0][0] < now - _MEMORY:
            self._bursts.popleft()

    def excuse(self, nbytes: int) -> None:
        """That much of the growth was not the cell's doing."""
        self.lowest += nbytes

    def forget_highest(self) -> None:
        """The next sample sets the record."""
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
        """Whether it has just set a record. Returning to a level that it has survived is not growth."""
        return self.grown >= LEAST_GROWTH and self._highest_at >= self._now - _REACTION

    def is_nearing(self, line: Line) -> bool:
        return self.is_growing and line.used >= _NEAR * line.limit and 3 * self.grown >= line.room

    def margin(self, line: Line) -> float:
        return min(max(least_margin(line), 2 * self.burst), _MOST_MARGIN * line.limit)

    def must_stop(self, line: Line) -> bool:
        # A cell that starts near the line gets half of what is left.
        return line.kills and self.is_growing and line.room < self.margin(line) and self.grown >= line.room


class AcrossCells:
    """Growth that comes in cells which are too small or too quick for a `Trend` to notice."""

    def __init__(self) -> None:
        self._warned_at = math.inf  # the room at the latest warning
        self._gained = 0  # since the latest stop

    def add(self, gained: int, line: Line) -> None:
        self._gained = max(0, self._gained + gained)
        if line.used < _NEAR * line.limit or line.room > 2 * self._warned_at:
            self._warned_at = math.inf

    def must_stop(self, gained: int, level: int, line: Line) -> bool:
        """A kernel that is smaller than the room left is not what fills a shared machine."""
        has_grown = gained >= _LEAST_GAIN and self._gained >= LEAST_GROWTH / 2
        return has_grown and line.room < min(least_margin(line), level)

    def must_warn(self, gained: int, level: int, line: Line) -> bool:
        is_near = line.used >= _NEAR_AFTER_A_CELL * line.limit and 3 * level >= line.room
        return gained >= _LEAST_GAIN and is_near and self._warned_at > 0 and line.room <= self._warned_at / 2

    def note_warning(self, line: Line) -> None:
        self._warned_at = max(0, line.room)

    def note_stop(self, line: Line) -> None:
        self._gained = 0
        self.note_warning(line)


def usable(line: Line) -> int:
    """How much more a job can take with no risk of being stopped."""
    return max(0, line.room - int(_MOST_MARGIN * line.limit))
