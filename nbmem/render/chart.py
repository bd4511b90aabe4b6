"""The panel's chart: memory over the last cells, one strip for each device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from itertools import accumulate

from nbmem import wording
from nbmem.readings import Curve
from nbmem.render.common import gpus_first
from nbmem.render.panel import tag

_NARROWEST = 0.06  # of the width: room for a cell's number, however quick it was
_NOW = 0.03


def render(curves: Sequence[Curve], now: Mapping[str, int], is_running: bool) -> str:
    """`now` ends the line, so that a cleanup shows at once."""
    durations = [curve.points[-1][0] or 1e-9 for curve in curves]
    spare = 1 - _NOW - _NARROWEST * len(curves)
    widths = [100 * (_NARROWEST + spare * seconds / sum(durations)) for seconds in durations]
    starts = list(accumulate(widths, initial=0.0))[:-1]
    points = [
        (start + width * at / seconds, levels)
        for curve, start, width, seconds in zip(curves, starts, widths, durations, strict=True)
        for at, levels in curve.points
    ]
    points += [(100 * (1 - _NOW), now), (100.0, now)]
    numbers = (
        tag("span", "", str(curve.cell or ""), style=f"width:{width:.2f}%", title=wording.duration(seconds))
        for curve, width, seconds in zip(curves, widths, durations, strict=True)
    )
    strips = (
        _strip(device, [(x, at.get(device, 0)) for x, at in points], starts) for device in gpus_first(now)
    )
    caption = "A cell is running. Clicks wait for it." if is_running else "Time between cells is left out."
    return "".join([*strips, tag("div", "cells quiet", *numbers), tag("div", "quiet small", caption)])


def _strip(device: str, points: list[tuple[float, int]], starts: list[float]) -> str:
    highest = max(level for _, level in points)
    line = " ".join(f"{x:.1f},{100 - 92 * level / max(1, highest):.1f}" for x, level in points)
    name, amounts = (
        wording.device_name(device),
        f"now {wording.size(points[-1][1])}, top {wording.size(highest)}",
    )
    return tag("div", "spread small", escape(name), tag("span", "quiet", amounts)) + tag(
        "svg",
        "chart",
        tag("polygon", "", points=f"0,100 {line} 100,100"),
        tag("path", "", d="".join(f"M{x:.1f} 0V100" for x in starts[1:])),
        tag("polyline", "", points=line),
        viewBox="0 0 100 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{name} over time: {amounts}",
    )
