"""The markup inside the panel's widgets. The classes are styled in `ipython/panel/style.css`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from html import escape

from nbmem import wording
from nbmem.records import Cleanup, Device, Explanation, Finding, Holder, Report, Undo
from nbmem.render import cleanups, reports
from nbmem.render.blocks import VERDICT_LABELS, Block, Line
from nbmem.render.common import by_device, gpus_first, short
from nbmem.wording import device_name, size

_MOST_PATHS = 8
NOTHING_IS_SAFE = "Nothing can be freed without your choosing it."


def tag(name: str, classes: str, *content: str, **attributes: str) -> str:
    """`content` is HTML, so the caller escapes it. An attribute `aria_label` becomes `aria-label`."""
    pairs = {"class": " ".join(f"nbmem-{each}" for each in classes.split()), **attributes}
    spelled = "".join(f' {key.replace("_", "-")}="{escape(value)}"' for key, value in pairs.items() if value)
    return f"<{name}{spelled}>{''.join(content)}</{name}>"


def _prose(text: str) -> str:
    pieces = enumerate(re.split("`([^`]*)`", text))
    return "".join(f"<code>{escape(piece)}</code>" if at % 2 else escape(piece) for at, piece in pieces)


def line(text: str, classes: str = "") -> str:
    return tag("div", classes, _prose(text))


def heading(text: str) -> str:
    return tag("div", "heading", escape(text), role="heading", aria_level="2")


def devices(report: Report) -> str:
    return "".join(_device(report.devices[name], report) for name in gpus_first(report.devices)) + "".join(
        line(note, "quiet small") for note in report.notes
    )


def _device(device: Device, report: Report) -> str:
    findings = [finding for finding in report.findings if finding.device == device.name]
    bar = reports.device_bar(device, findings)
    name, _, amount = bar.title.partition("  ")
    parts = [(label.lower().replace(" ", "-"), f"{size(n)} {label}", n) for label, n in bar.parts]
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
        line("The walk was partial." if report.partial else reports.verdict_sentence(findings)),
        tag("div", "legend", *legend),
        *(line(text, "quiet small") for text in reports.unknowns(device)),
    )


def finding(found: Finding) -> str:
    amount = by_device({found.device: found.bytes}) if found.bytes else "a bug"
    amount = f"heading for {size(found.projected)}" if found.projected else amount
    badge = tag("span", f"badge badge-{found.verdict}", VERDICT_LABELS[found.verdict])
    return tag("div", "", badge, f"<b>{escape(amount)}</b>") + line(found.summary)


def finding_details(found: Finding) -> str:
    paths = (tag("code", "path", escape(short(path))) for path in found.paths)
    title = "Path and advice" if found.paths else "Advice"
    return tag("details", "", f"<summary>{title}</summary>", *paths, line(found.advice))


def holder(row: Holder) -> str:
    name = tag("code", "name", escape(row.name), title=row.name)
    frees = tag("span", "quiet small", "frees at least " if row.at_least else "frees ")
    amount = tag("span", "", frees, f"<b>{size(row.retained)}</b>", title="What dropping it alone would free")
    notes = [f"{row._type} · {device_name(row.device)}"]
    if row._shared_with:
        notes.append(
            f"Shares {size(row.reachable - row.retained)} with {wording.listing(row._shared_with, 3)}"
        )
    made = f"From cell {row.cell or row._made_in}" if row.cell or row._made_in else "Undated"
    notes.append(made + (f", last used in {row._used_in}" if row._used_in else ""))
    return tag("div", "spread", name, amount) + "".join(tag("div", "quiet small", escape(n)) for n in notes)


def _lines(blocks: Iterable[Block]) -> str:
    return "".join(line(block.text) for block in blocks if isinstance(block, Line))


def explanation(why: Explanation) -> str:
    answer, *rest = reports.explanation_blocks(why)
    paths = (
        tag("code", "path", escape(short(path.path))) + line(f"alone frees {by_device(path.frees)}", "quiet")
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
    figures = [f"Predicted: {by_device(predicted)}."] if predicted else []
    figures += [f"Returned to the system: {by_device(returned)}."] if returned else []
    if freed or result.steps:
        answer = cleanups.headline(result)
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


def undo(label: str, result: Undo) -> str:
    return notice("done", label, _lines(cleanups.undo_blocks(result)))
