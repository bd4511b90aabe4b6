"""When to warn and when to stop, from numbers alone."""

from __future__ import annotations

from collections import deque

from nbmem.meters.pressure import Line
from nbmem.wording import MIB

_REACTION = 0.25  # seconds that it may take to stop a cell, which must first return from its C code
_MEMORY = 10  # seconds for which a burst counts
_LEAST_GROWTH = 4 * MIB
_NEAR = 0.65
_LEAST_MARGIN, _MOST_MARGIN = 0.03, 0.08  # of the limit; so a job that levels off at 90% is never stopped
_AMPLE_MARGIN = 256 * MIB
_RESERVE = 32 * MIB  # for the traceback and the explanation that follow a stop


def least_margin(line: Line) -> float:
    """The room at which even the slowest growth is stopped."""
    return max(min(_LEAST_MARGIN * line.limit, _AMPLE_MARGIN), min(_RESERVE, _MOST_MARGIN * line.limit))


class Trend:
    """One cell's use of RAM, its workers' included."""

    def __init__(self, now: float, level: int) -> None:
        self.level = self._lowest = self._highest = level
        self._lowest_at = self._highest_at = self._now = now
        self._recent = deque([(now, level)])
        self._bursts: deque[tuple[float, int]] = deque()  # in falling order of size

    def add(self, now: float, level: int) -> None:
        self.level, self._now = level, now
        if level <= self._lowest + MIB and self._highest <= self._lowest + MIB:
            self._lowest_at = now
        if level < self._lowest:
            self._lowest, self._lowest_at = level, now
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
        self._lowest += nbytes

    def forget_highest(self) -> None:
        """The next sample sets the record."""
        self._highest = self._lowest

    @property
    def grown(self) -> int:
        return self.level - self._lowest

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
        return self.grown >= _LEAST_GROWTH and self._highest_at >= self._now - _REACTION

    def is_nearing(self, line: Line) -> bool:
        return self.is_growing and line.used >= _NEAR * line.limit and 3 * self.grown >= line.room

    def must_stop(self, line: Line) -> bool:
        margin = min(max(least_margin(line), 2 * self.burst), _MOST_MARGIN * line.limit)
        # A cell that starts near the line gets half of what is left.
        return line.kills and self.is_growing and line.room < margin and self.grown >= line.room


def usable(line: Line) -> int:
    """How much more a job can take with no risk of being stopped."""
    return max(0, line.room - int(_MOST_MARGIN * line.limit))
