"""The markup inside the panel's widgets. The classes are styled in `ipython/panel/style.css`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import accumulate

from nbmem import wording
from nbmem.blocks import VERDICT_LABELS, Block, Line, inline, tag
from nbmem.records import Cleanup, Curve, Device, Explanation, Finding, Holder, Moved, Report, Undo
from nbmem.render import reports as report_layouts
from nbmem.render import runs as run_layouts
from nbmem.render.devices import device_bar, not_counted, unknowns
from nbmem.render.reports import by_device, shortened
from nbmem.wording import about, device_name, gpus_first, size

_MOST_PATHS = 8
NOTHING_IS_SAFE = "Nothing can be freed without your choosing it."
_LEAST_CELL_WIDTH = 0.06  # Even the quickest cell gets this share of the chart, to fit its number.
_NOW_WIDTH = 0.03  # the share of the chart that shows the present level


def line(text: str, classes: str = "") -> str:
    return tag("div", classes, inline(text, lambda code: tag("code", "", escape(code))))


def heading(text: str) -> str:
    return tag("div", "heading", escape(text), role="heading", aria_level="2")


def devices(report: Report) -> str:
    bars = "".join(_device(report.devices[name], report) for name in gpus_first(report.devices))
    return bars + "".join(line(note, "quiet small") for note in report.notes)


def _device(device: Device, report: Report) -> str:
    findings = [finding for finding in report.findings if finding.device == device.name]
    bar = device_bar(device, findings)
    name, _, amount = bar.title.partition("  ")
    parts = [(kind.replace(" ", "-"), f"{size(n)} {label}", n) for label, n, kind in bar.parts]
    segments = (
        tag("div", f"part-{key}", style=f"width:{100 * nbytes / bar.total:.2f}%", title=text)
        for key, text, nbytes in parts
    )
    legend = (tag("span", "", tag("i", f"part-{key}"), escape(text)) for key, text, _ in parts)
    return tag(
        "div",
        "device",
        tag("div", "spread", f"<b>{escape(name)}</b>", tag("span", "quiet", escape(amount))),
        tag("div", "bar", *segments, role="img", aria_label=f"{name}: {amount}"),
        line(
            "The walk was partial." if report.partial else report_layouts.verdict_sentence(findings, device)
        ),
        tag("div", "legend", *legend),
        *(line(text, "quiet small") for text in [*not_counted(device), *unknowns(device)]),
    )


def finding(found: Finding) -> str:
    amount = about(found._about) + by_device({found.device: found.bytes}) if found.bytes else "a bug"
    amount = f"heading for {size(found.projected)}" if found.projected else amount
    badge = tag("span", f"badge badge-{found.verdict}", VERDICT_LABELS[found.verdict])
    return tag("div", "", badge, f"<b>{escape(amount)}</b>") + line(found.summary)


def finding_details(found: Finding) -> str:
    paths = (tag("code", "path", escape(shortened(path))) for path in found.paths)
    title = "Path and advice" if found.paths else "Advice"
    code = report_layouts.code_below(found)
    below = tag("code", "path fix", escape(code)) if code else ""
    return tag("details", "", f"<summary>{title}</summary>", *paths, line(found.advice), below)


def holder(row: Holder) -> str:
    name = tag("code", "name", escape(row.name), title=row.name)
    frees = tag("span", "quiet small", "frees at least " if row.at_least else f"frees {about(row.about)}")
    amount = tag("span", "", frees, f"<b>{size(row.retained)}</b>", title="What dropping it alone would free")
    notes = [f"{row._type} · {device_name(row.device)}"]
    if row.parked:
        amount = tag("b", "", f"{size(row.reachable + row._mapped)} parked")
        notes = [f"{row._type} · parked {wording.where_parked(row.parked)}"]
    if row._shared_with and not row.parked:
        shared = size(row.reachable - row.retained)
        notes.append(f"Shares {shared} with {wording.listing(row._shared_with, 3)}")
    made = f"From cell {row.cell or row._made_in}" if row.cell or row._made_in else "Undated"
    notes.append(made + (f", last used in {row._used_in}" if row._used_in else ""))
    return tag("div", "spread", name, amount) + "".join(tag("div", "quiet small", escape(n)) for n in notes)


def _lines(blocks: Iterable[Block]) -> str:
    return "".join(line(block.text) for block in blocks if isinstance(block, Line))


def explanation(why: Explanation) -> str:
    answer, *rest = report_layouts.explanation_blocks(why)
    paths = (
        tag("code", "path", escape(shortened(path.path)))
        + line(f"alone frees {report_layouts.amount_in(why, path.frees)}", "quiet")
        for path in why.paths[:_MOST_PATHS]
    )
    more = len(why.paths) - _MOST_PATHS
    return tag(
        "div",
        "answer small",
        _lines([answer]),
        *paths,
        line(f"and {wording.count(more, 'more path')}", "quiet") if more > 0 else "",
        _lines(block for block in rest if not (isinstance(block, Line) and block.style == "quiet")),
    )


def notice(kind: str, label: str, *content: str) -> str:
    """`kind` is "done", "question", "waiting" or "error". `label` names the click that it answers, if any."""
    title = tag("div", "quiet small", escape(label)) if label else ""
    role = "alert" if kind == "error" else "status"
    return tag("div", f"notice notice-{kind}", title, *content, role=role)


def message(kind: str, label: str, text: str) -> str:
    return notice(kind, label, line(text))


def cleanup(label: str, result: Cleanup) -> str:
    freed = {name: nbytes for name, nbytes in result.freed.items() if nbytes > 0}
    predicted = {name: nbytes for name, nbytes in result.predicted.items() if nbytes > 0}
    returned = {name: nbytes for name, nbytes in result.returned.items() if nbytes >= wording.MIB}
    figures = [f"Predicted: {about(result._about)}{by_device(predicted)}."] if predicted else []
    figures += [f"Returned to the system: {by_device(returned)}."] if returned else []
    if freed or result.steps:
        answer = run_layouts.headline(result)
    elif result.notes:
        answer = ""  # The notes say why nothing was done, which may be that an earlier click did it.
    else:
        answer = "Emptied the cache." if returned else "There was no cache left to give back."
    return notice(
        "done" if answer else "question",
        label,
        line(answer, "sentence") if answer else "",
        *(tag("div", "small", "✓ ", escape(step)) for step in result.steps),
        *map(line, result.notes),
        line(" ".join(figures), "quiet small"),
    )


def moved(label: str, result: Moved) -> str:
    kind = "done" if result.moved else "question"
    return notice(kind, label, line(result.summary, "sentence"), *map(line, result.notes))


def undo(label: str, result: Undo) -> str:
    return notice("done", label, _lines(run_layouts.undo_blocks(result)))


def chart(curves: Sequence[Curve], now: Mapping[str, int], is_running: bool) -> str:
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
        tag("span", "", str(curve.cell or ""), style=f"width:{width:.2f}%", title=wording.duration(seconds))
        for curve, width, seconds in zip(curves, widths, durations, strict=True)
    )
    charts = (_device_chart(device, points, starts) for device in gpus_first(now))
    caption = "A cell is running. Clicks wait for it." if is_running else "Time between cells is left out."
    return "".join([*charts, tag("div", "cells quiet", *numbers), tag("div", "quiet small", caption)])


def _device_chart(device: str, points: Sequence[tuple[float, Mapping[str, int]]], starts: list[float]) -> str:
    levels = [(x, at.get(device, 0)) for x, at in points]
    highest = max(level for _, level in levels)
    outline = " ".join(f"{x:.1f},{100 - 92 * level / max(1, highest):.1f}" for x, level in levels)
    name, amounts = device_name(device), f"now {size(levels[-1][1])}, top {size(highest)}"
    return tag("div", "spread small", escape(name), tag("span", "quiet", amounts)) + tag(
        "svg",
        "chart",
        tag("polygon", "", points=f"0,100 {outline} 100,100"),
        tag("path", "", d="".join(f"M{x:.1f} 0V100" for x in starts[1:])),
        tag("polyline", "", points=outline),
        viewBox="0 0 100 100",
        preserveAspectRatio="none",
        role="img",
        aria_label=f"{name} over time: {amounts}",
    )
