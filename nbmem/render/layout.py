"""What each result shows, the answer first."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from nbmem import wording
from nbmem.records import (
    Cell,
    Cells,
    Cleanup,
    Device,
    Explanation,
    Finding,
    Holder,
    Report,
    Result,
    Tracked,
    Undo,
)
from nbmem.render.blocks import Block, DeviceBar, Fold, Line, Part, Share, Table, Verdict
from nbmem.wording import device_name, size

_MOST_ROWS = 15
_MOST_CELLS = 40


@functools.singledispatch
def blocks(result: Result) -> list[Block]:
    raise TypeError(f"no layout for {type(result).__name__}")


def _gpus_first(devices: Mapping[str, object]) -> list[str]:
    return sorted(devices, key=lambda name: name == "cpu")


def _by_device(sizes: Mapping[str, int]) -> str:
    parts = [
        f"{size(sizes[name])} {'of' if name == 'cpu' else 'on'} {device_name(name)}"
        for name in _gpus_first(sizes)
        if sizes[name]
    ]
    return wording.listing(parts) or "nothing"


def _total(findings: Sequence[Finding], verdict: str, device: str | None = None) -> int:
    return sum(f.bytes for f in findings if f.verdict == verdict and device in (None, f.device))


def _first_few(rows: Sequence[Holder]) -> list[Holder]:
    """Rows under a thousandth of the largest are noise."""
    largest = max((row.reachable for row in rows), default=0)
    return [row for row in rows if row.reachable * 1000 >= largest][:_MOST_ROWS]


def _rest(shown: int, total: int) -> list[Block]:
    return [Line(f"and {wording.count(total - shown, 'smaller holder')}", "quiet")] if total > shown else []


@blocks.register
def _finding(finding: Finding) -> list[Block]:
    more = finding._buffers - 1 if finding.verdict != "cache" else 0
    paths = [f"`{path}`" for path in finding.paths]
    if paths and more > 0:
        paths[0] += f"   (and {wording.count(more, 'more buffer')})"
    command = f"`%memclean {finding.number}`  {finding.action.label}" if finding.action else ""
    if finding.action and not finding.action.lossless:
        command += " (cannot be undone)"
    title = f"{_by_device({finding.device: finding.bytes})}" if finding.bytes else "a bug, whatever its size"
    return [
        Verdict(
            finding.verdict, f"#{finding.number}  {title}", finding.summary, paths, finding.advice, command
        )
    ]


@blocks.register
def _report(report: Report) -> list[Block]:
    found: list[Block] = [Line(_headline(report), "heading")]
    for name in _gpus_first(report.devices):
        found += _device(report.devices[name], report.findings)
    for finding in sorted(report.findings, key=lambda each: each.verdict == "cache"):
        found += blocks(finding)
    rows = _first_few(sorted(report.holders, key=lambda row: -(row.retained + row.reachable / 8)))
    if rows:
        largest = max(row.reachable for row in rows)
        columns = (
            "`Allocated at" if report._from_file else "`Holder",
            "Device",
            ">Frees",
            ">Reaches",
            ">Cell",
            "What",
        )
        cells = [
            (
                row.name,
                device_name(row.device),
                ("at least " if row.at_least else "") + size(row.retained),
                size(row.reachable),
                row._made_in,
                _what(row),
            )
            for row in rows
        ]
        found.append(
            Table(columns, cells, [Share(row.retained / largest, row.reachable / largest) for row in rows])
        )
    return found + _rest(len(rows), len(report.holders))


def _headline(report: Report) -> str:
    if report._from_file:
        cached = sum(device.cached or 0 for device in report.devices.values())
        return (
            f"`empty_cache()` would have returned {size(cached)}."
            if report.devices
            else "This snapshot has no GPU memory in it."
        )
    leaked, suspect, cached = (_total(report.findings, verdict) for verdict in ("leak", "suspect", "cache"))
    parts = [
        f"{size(n)} {text}" for n, text in ((leaked, "is leaked"), (suspect, "is probably unwanted")) if n
    ] or ["No leaks found"]
    text = "; ".join([*parts, *([f"{size(cached)} is only cache"] if cached else [])]) + "."
    safe = sum(finding.bytes for finding in report.findings if finding.safe and finding.verdict != "cache")
    return f"{text} `%memclean` safely frees {size(safe)}." if safe else text


def _what(row: Holder) -> str:
    return row.description + (
        f"; shared with {wording.listing(row._shared_with, 3)}" if row._shared_with else ""
    )


def _device(device: Device, findings: Sequence[Finding]) -> list[Block]:
    leaked, suspect = (_total(findings, verdict, device.name) for verdict in ("leak", "suspect"))
    amounts = {
        "in use": max(0, (device.live or 0) - leaked - suspect),
        "leaked": leaked,
        "suspect": suspect,
        "cached": device.cached,
        "fragmented": device.fragmented,
        "cuBLAS workspace": device.workspace,
        "unattributed": device.unattributed,
        "CUDA context": device.context,
        "workers": device.workers,
        "other processes": device.other_processes,
    }
    parts = [Part(label, nbytes) for label, nbytes in amounts.items() if nbytes]
    whole = sum(part.nbytes for part in parts)
    title = (
        f"{size(device.used)} used"
        if device.used is not None
        else f"{size(whole)} {'reserved by PyTorch' if device.cached is not None else 'in tensors'}"
    )
    title = f"{device_name(device.name)}  {title}" + (f" of {size(device.limit)}" if device.limit else "")
    found: list[Block] = [DeviceBar(title, parts, max(whole, device.limit or 0))]
    if device.mapped:
        found.append(
            Line(
                f"Another {size(device.mapped)} is mapped from files, which the system can drop at any time.",
                "quiet",
            )
        )
    for reason in dict.fromkeys(device.unknown.values()):
        fields = [name.replace("_", " ") for name, why in device.unknown.items() if why == reason]
        found.append(Line(f"Unknown: {wording.listing(fields)}, because {reason}.", "quiet"))
    return found


def _run_line(run: Cell) -> str:
    parts = []
    for name in _gpus_first(run.change):
        change, peak = run.change[name], run.peak[name]
        text = f"{device_name(name)} {wording.change(change)}" + (" kept" if change >= wording.MIB else "")
        if peak - max(change, 0) >= max(wording.MIB, peak // 50):
            text += f", peak {'at least ' if name in run.peak_at_least else ''}{wording.change(peak)}"
        parts.append(text)
    return "  |  ".join([*parts, _duration(run.seconds)])


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:.1f} min"


@blocks.register
def _cell(run: Cell) -> list[Block]:
    return [Line(_run_line(run), "quiet")]


@blocks.register
def _tracked(tracked: Tracked) -> list[Block]:
    rows = _first_few(tracked.survivors)
    survivors: list[Block] = []
    if rows:
        cells = [(row.name, device_name(row.device), size(row.reachable), row.description) for row in rows]
        shares = [Share(row.retained / rows[0].reachable, row.reachable / rows[0].reachable) for row in rows]
        survivors = [
            Table(("`Survived", "Device", ">Size", "What"), cells, shares),
            *_rest(len(rows), len(tracked.survivors)),
        ]
    findings = [
        block
        for f in sorted(tracked.findings, key=lambda each: each.verdict == "cache")
        for block in blocks(f)
    ]
    if any(finding.verdict != "cache" for finding in tracked.findings):
        return [Line(_run_line(tracked.run), "heading"), *survivors, *findings]
    parts = [_run_line(tracked.run)]
    if large := [f"`{row.name}` {size(row.reachable)}" for row in rows if row.reachable >= wording.KIB * 64]:
        parts.append(f"new in {wording.listing(large)}")
    if cached := _total(tracked.findings, "cache"):
        parts.append(f"{size(cached)} is only cache")
    line = Line("  |  ".join(parts), "quiet")
    return [Fold(line, [*survivors, *findings]) if findings or any(row.description for row in rows) else line]


@blocks.register
def _cells(cells: Cells) -> list[Block]:
    if not cells:
        return [Line("No cells have been recorded. Recording starts with `%load_ext nbmem`.", "quiet")]
    shown = cells[-_MOST_CELLS:]
    devices = _gpus_first({name: None for run in shown for name in run.change})
    rows = []
    for run in shown:
        row = [str(run.cell or ""), _duration(run.seconds)]
        for name in devices:
            peak = ("at least " if name in run.peak_at_least else "") + wording.change(run.peak.get(name, 0))
            row += [wording.change(run.change[name]), peak] if name in run.change else ["", ""]
        rows.append([*row, ("(failed) " if run.failed else "") + run.source])
    titles = [f">{device_name(name)} {what}" for name in devices for what in ("change", "peak")]
    largest = max(1, *(sum(run.peak.values()) for run in shown))
    shares = [
        Share(max(0, sum(run.change.values())) / largest, sum(run.peak.values()) / largest) for run in shown
    ]
    earlier = (
        [Line(f"The last {len(shown)} of {len(cells):,} cells.", "quiet")] if len(shown) < len(cells) else []
    )
    return [*earlier, Table((">Cell", ">Time", *titles, "`Code"), rows, shares)]


@blocks.register
def _explanation(why: Explanation) -> list[Block]:
    subject = (
        why.subject
        if " " in why.subject and why.subject.split()[0] in ("this", "finding")
        else f"`{why.subject}`"
    )
    holders = list(dict.fromkeys(path.holder for path in why.paths))
    if not holders:
        answer = (
            f"Nothing else holds {subject}." if why.size or not why.note else f"Nothing is left of {subject}."
        )
        return [Line(answer, "heading"), *([Line(why.note)] if why.note else [])]
    amount = f"{_by_device(why.size)}" if why.size else "no tensors or arrays"
    found: list[Block] = [
        Line(f"{subject[0].upper()}{subject[1:]} ({amount}) is held by {wording.code(holders)}.", "heading")
    ]
    found += [Line(why.note)] if why.note else []
    rows = [
        (path.path, _by_device(path.frees), "shares its memory" if path.shares_only else "")
        for path in why.paths[: 2 * _MOST_ROWS]
    ]
    found.append(Table(("`Path", ">Dropping its holder alone frees", ""), rows))
    if len(why.paths) > len(rows):
        found.append(Line(f"and {wording.count(len(why.paths) - len(rows), 'more path')}", "quiet"))
    if len(holders) > 1 and why.together:
        found.append(
            Line(
                f"Dropping {'both' if len(holders) == 2 else 'all of them'} frees "
                f"{_by_device(why.together)} of it."
            )
        )
    return found


@blocks.register
def _cleanup(result: Cleanup) -> list[Block]:
    amounts = {name: n for name, n in (result.predicted if result.dry_run else result.freed).items() if n > 0}
    if result.dry_run:
        answer = f"This would free {_by_device(amounts)}. Nothing has been changed."
    else:
        answer = f"Freed {_by_device(amounts)}." if amounts else "No tensors or arrays were freed."
    found: list[Block] = [
        Line(answer, "heading"),
        *(Line(f"- {step}") for step in result.steps),
        *map(Line, result.notes),
    ]
    rows = []
    for name in _gpus_first(result.predicted):
        expected = result.predicted_returned.get(name)
        row = [device_name(name), size(result.predicted[name]), size(result.freed[name])]
        row += [
            ("about " if name == "cpu" and expected else "") + size(expected),
            size(result.returned.get(name)),
        ]
        rows.append([row[0], row[1], row[3]] if result.dry_run else row)
    measured = ("Device", ">Predicted", ">Freed", ">Predicted return", ">Returned to the system")
    found.append(
        Table(("Device", ">Would free", ">Would return to the system") if result.dry_run else measured, rows)
    )
    if result.saved is not None:
        found.append(
            Line(f"`%memundo` brings back what was removed ({size(result.saved)} is saved on disk).", "quiet")
        )
    return found


@blocks.register
def _undo(result: Undo) -> list[Block]:
    if result.notes:
        return [Line(note) for note in result.notes]
    found: list[Block] = [
        Line(
            f"Brought back {wording.listing(result.restored, 12)}."
            if result.restored
            else "There is nothing to undo.",
            "heading",
        )
    ]
    if result.remaining:
        found.append(
            Line(f"{wording.count(result.remaining, 'earlier cleanup')} can still be undone.", "quiet")
        )
    return found
