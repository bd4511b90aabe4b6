"""The panel's bars and its chart, which move while a cell runs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import accumulate
from typing import NamedTuple

from nbmem import wording
from nbmem.blocks import DeviceBar, Part, legend_of, tag
from nbmem.devices import Usage
from nbmem.records import Cell, Curve, Report, reserved_on
from nbmem.render.devices import device_bar, not_counted, unknowns
from nbmem.render.panel import cell_link, heading, line
from nbmem.render.reports import verdict_sentence
from nbmem.wording import device_name, gpus_first, size

_LEAST_CELL_WIDTH = 0.06  # Even the quickest cell gets this share of the chart, to fit its number.
_NOW_WIDTH = 0.03  # the share of the chart that shows the present level
_OUTSIDE_PYTORCH = ("libraries", "context", "other processes")
Points = Sequence[tuple[float, Mapping[str, int]]]


class Bar(NamedTuple):
    bar: DeviceBar
    verdict: str
    notes: Sequence[str]


def bars(report: Report, usage: Mapping[str, Usage], cells: Iterable[Cell]) -> list[Bar]:
    made = []
    for name in gpus_first(report.devices):
        device = report.devices[name]
        notes = [_allocated_and_reserved(name, usage[name], cells)] if name in usage.keys() - {"cpu"} else []
        notes += [*not_counted(device), *unknowns(device), *(report.notes if name == "cpu" else ())]
        made.append(Bar(device_bar(device, report.findings), _verdict(report, name), notes))
    return made


def _verdict(report: Report, name: str) -> str:
    findings = [each for each in report.findings if each.device == name]
    return "The walk was partial." if report.partial else verdict_sentence(findings, report.devices[name])


def _allocated_and_reserved(name: str, usage: Usage, cells: Iterable[Cell]) -> str:
    text = f"PyTorch has {size(usage.used)} allocated and {size(usage.reserved)} reserved."
    if usage.peak is None or usage.peak - usage.used < wording.MIB:
        return text
    raised = (run for run in cells if run.peak.get(name) and run.start[name] + run.peak[name] == usage.peak)
    where = next((f", in cell {run.cell}" for run in raised if run.cell), "")
    reason = ", and what it has freed since is still reserved" if usage.reserved >= usage.peak else ""
    return f"{text} Its peak was {size(usage.peak)}{where}{reason}."


def running_bars(
    report: Report,
    usage: Mapping[str, Usage],
    limits: Mapping[str, int | None],
    curve: Curve,
    ram: int,
    age: str,
) -> list[Bar]:
    """Nothing is walked while a cell runs, so its bars only tell what it has added from what was there."""
    made = []
    for name in gpus_first(usage):
        now, old = ram if name == "cpu" else usage[name].used, report.devices.get(name)
        earlier = min(now, curve.points[0][1].get(name, 0))
        parts = [
            Part("from before this cell", earlier, "earlier", "The level at which the running cell began."),
            Part(
                "added by this cell",
                now - earlier,
                "added",
                "It is traced to its holders when the cell ends.",
            ),
        ]
        word, notes = "used", []
        if name != "cpu":
            spare = usage[name].reserved - now
            parts.append(Part("only reserved", spare, "cached", "Freed, and kept by PyTorch for reuse."))
            parts += (
                part for part in (device_bar(old, ()).parts if old else ()) if part.kind in _OUTSIDE_PYTORCH
            )
            word = "used" if old and old.used is not None else "reserved by PyTorch"
            notes = [_allocated_and_reserved(name, usage[name], ())]
        own, limit = sum(part.nbytes for part in parts if part.kind != "other processes"), limits.get(name)
        title = f"{device_name(name)}  {size(own)} {word}{f' of {size(limit)}' if limit else ''}"
        whole = max(sum(part.nbytes for part in parts), limit or 0)
        bar = DeviceBar(title, [part for part in parts if part.nbytes], whole)
        made.append(Bar(bar, f"{age.capitalize()}: {_verdict(report, name)}" if old else "", notes))
    return made


def _swatch(part: Part) -> str:
    return f"part-{part.kind.replace(' ', '-')}"


def bar_html(shown: Bar) -> str:
    bar, verdict, notes = shown
    name, _, amount = bar.title.partition("  ")
    segments, legend, named = [], [], legend_of(bar)
    for part in bar.parts:
        text, width = f"{size(part.nbytes)} {part.label}", f"width:{100 * part.nbytes / bar.total:.2f}%"
        segments.append(tag("div", _swatch(part), style=width, title=f"{text}. {part.meaning}".strip()))
        if part in named:
            legend.append(tag("span", "", tag("i", _swatch(part)), escape(text), title=part.meaning))
    return tag(
        "div",
        "device",
        tag("div", "spread", f"<b>{escape(name)}</b>", tag("span", "quiet", escape(amount))),
        tag("div", "bar", *segments, role="img", aria_label=f"{name}: {amount}"),
        line(verdict),
        tag("div", "legend", *legend),
        *(line(text, "quiet small") for text in notes),
    )


def meanings(shown: Iterable[Bar]) -> str:
    """It has no figures, since a change would close it."""
    parts = {part.meaning: part for each in shown for part in each.bar.parts}
    rows = (
        tag("div", "", tag("i", _swatch(part)), f"<b>{escape(part.label)}.</b> {escape(meaning)}")
        for meaning, part in parts.items()
    )
    return tag("details", "meanings small", "<summary>What the parts mean</summary>", *rows)


def chart(curves: Sequence[Curve], now: Mapping[str, int], devices: Iterable[str], is_running: bool) -> str:
    """`now` ends the line, so that a cleanup shows at once."""
    durations = [curve.points[-1][0] or 1e-9 for curve in curves]
    spare = 1 - _NOW_WIDTH - _LEAST_CELL_WIDTH * len(curves)
    widths = [100 * (_LEAST_CELL_WIDTH + spare * seconds / sum(durations)) for seconds in durations]
    starts = list(accumulate(widths, initial=0.0))[:-1]
    points = [
        (start + width * at / seconds, levels)
        for curve, start, width, seconds in zip(curves, starts, widths, durations, strict=True)
        for at, levels in curve.points
    ]
    points += [(100 * (1 - _NOW_WIDTH), now), (100.0, now)]
    numbers = (
        tag("span", "", cell_link(curve.cell), style=f"width:{width:.2f}%", title=wording.duration(seconds))
        for curve, width, seconds in zip(curves, widths, durations, strict=True)
    )
    charts = (_device_chart(name, points, starts) for name in gpus_first(devices))
    caption = "A cell is running. Clicks wait for it." if is_running else "Time between cells is left out."
    return "".join(
        [
            heading("Memory by cell"),
            *charts,
            tag("div", "cells quiet", *numbers),
            line(caption, "quiet small"),
        ]
    )


def _device_chart(device: str, points: Points, starts: list[float]) -> str:
    name, reserved = device_name(device), reserved_on(device)
    titles = {device: name}
    if reserved in points[-1][1]:
        titles = {device: f"{name} allocated", reserved: "reserved, dashed"}
    highest = {key: max(levels.get(key, 0) for _, levels in points) for key in titles}
    amounts = {key: f"now {size(points[-1][1][key])}, top {size(highest[key])}" for key in titles}
    scale = 92 / max(1, *highest.values())
    outlines = {
        key: " ".join(f"{x:.1f},{100 - scale * levels.get(key, 0):.1f}" for x, levels in points)
        for key in titles
    }
    captions = (
        tag("div", "spread small", escape(titles[key]), tag("span", "quiet", amounts[key])) for key in titles
    )
    return "".join(captions) + tag(
        "svg",
        "chart",
        tag("polygon", "", points=f"0,100 {outlines[device]} 100,100"),
        tag("path", "", d="".join(f"M{x:.1f} 0V100" for x in starts[1:])),
        *(tag("polyline", "reserved" * (key == reserved), points=each) for key, each in outlines.items()),
        viewBox="0 0 100 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{name} over time: {amounts[device]}",
    )
