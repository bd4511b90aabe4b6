"""Projects a loop's final need from a running tqdm bar."""

from __future__ import annotations

from typing import NamedTuple

from nbmem.heap import inert

_MOST_POINTS = 64
_FEWEST_STEPS = 3  # in each of the two stretches that are compared


class Projection(NamedTuple):
    done: float
    total: float
    more: int  # bytes that the remaining steps will add


class Progress:
    def __init__(self) -> None:
        self._points: dict[tuple[int, float], list[tuple[float, int]]] = {}  # (n, level) by (bar, total)

    def add(self, level: int) -> None:
        bars = inert.attribute(inert.loaded("tqdm.std", "tqdm", "_instances"), "data")
        known, self._points = self._points, {}
        for bar in [reference() for reference in list(bars or ())]:
            done, total = inert.attribute(bar, "n"), inert.attribute(bar, "total")
            if type(done) in (int, float) and type(total) in (int, float) and done < total < float("inf"):
                points = known.get((id(bar), total), [])
                if points and done < points[-1][0]:  # it was reset
                    points = []
                if not points or done - points[-1][0] >= max(1, (done - points[0][0]) / _MOST_POINTS):
                    points.append((done, level))
                self._points[id(bar), total] = points[::2] if len(points) > 4 * _MOST_POINTS else points

    def projection(self) -> Projection | None:
        found = (_project(points, total) for (_, total), points in self._points.items())
        return max(filter(None, found), key=lambda each: each.more, default=None)


def _project(points: list[tuple[float, int]], total: float) -> Projection | None:
    """Only if the later stretch grew like the earlier: every loop takes memory while it warms up."""
    if len(points) < 4:
        return None
    first, last = points[1], points[-1]  # the very first was seen halfway through a step
    middle = min(points[2:-1], key=lambda point: abs(2 * point[0] - first[0] - last[0]))
    if min(middle[0] - first[0], last[0] - middle[0]) < _FEWEST_STEPS:
        return None
    early, late = ((b[1] - a[1]) / (b[0] - a[0]) for a, b in ((first, middle), (middle, last)))
    if not 0 < early / 1.5 < late < early * 1.5:
        return None
    return Projection(last[0], total, int((last[1] - first[1]) / (last[0] - first[0]) * (total - last[0])))
