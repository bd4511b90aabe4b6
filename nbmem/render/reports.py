"""What `%memreport` and `%memwhy` show, the answer first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbmem import wording
from nbmem.records import Device, Explanation, Finding, Holder, Report
from nbmem.render.blocks import Block, DeviceBar, Line, Part, Share, Table
from nbmem.render.common import (
    MOST_ROWS,
    by_device,
    finding_blocks,
    first_few,
    gpus_first,
    rest,
    short,
    total,
    worker_blocks,
)
from nbmem.wording import device_name, size


def report_blocks(report: Report) -> list[Block]:
    found: list[Block] = [Line(_headline(report), "heading")]
    for name in gpus_first(report.devices):
        found += _device(report.devices[name], report.findings)
    for finding in sorted(report.findings, key=lambda each: each.verdict == "cache"):
        found += finding_blocks(finding)
    rows = first_few(sorted(report.holders, key=lambda row: -(row.retained + row.reachable / 8)))
    found += [*holder_table(rows, report._from_file), *rest(len(rows), len(report.holders))]
    return [*found, *worker_blocks(report.workers), *map(Line, report.notes)]


def holder_table(rows: Sequence[Holder], from_file: bool = False) -> list[Block]:
    if not rows:
        return []
    largest = max(1, *(row.reachable for row in rows))
    columns = ("`Allocated at" if from_file else "`Holder", "Device", ">Frees", ">Reaches", ">Cell", "What")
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
    return [Table(columns, cells, [Share(row.retained / largest, row.reachable / largest) for row in rows])]


def _headline(report: Report) -> str:
    if report._from_file:
        cached = sum(device.cached or 0 for device in report.devices.values())
        return (
            f"`empty_cache()` would have returned {size(cached)}."
            if report.devices
            else "This snapshot has no GPU memory in it."
        )
    if report.partial:
        return "This report is partial, so it cannot tell whether anything leaks."
    text = verdict_sentence(report.findings)
    safe = sum(finding.bytes for finding in report.findings if finding.safe and finding.verdict != "cache")
    return f"{text} `%memclean` safely frees {size(safe)}." if safe else text


def verdict_sentence(findings: Sequence[Finding]) -> str:
    leaked, suspect, cached = (total(findings, verdict) for verdict in ("leak", "suspect", "cache"))
    parts = [
        f"{size(n)} {text}" for n, text in ((leaked, "is leaked"), (suspect, "is probably unwanted")) if n
    ] or ["No leaks found"]
    return "; ".join([*parts, *([f"{size(cached)} is only cache"] if cached else [])]) + "."


def _what(row: Holder) -> str:
    return row.description + (
        f"; shared with {wording.listing(row._shared_with, 3)}" if row._shared_with else ""
    )


def device_bar(device: Device, findings: Sequence[Finding]) -> DeviceBar:
    leaked, suspect = (total(findings, verdict, device.name) for verdict in ("leak", "suspect"))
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
    return DeviceBar(title, parts, max(whole, device.limit or 0))


def _device(device: Device, findings: Sequence[Finding]) -> list[Block]:
    bar = device_bar(device, findings)
    found: list[Block] = [bar]
    if device.name == "cpu" and 2 * (device.unattributed or 0) > sum(part.nbytes for part in bar.parts):
        found.append(
            Line("Unattributed is Python itself, libraries, and data other than tensors and arrays.", "quiet")
        )
    if device.mapped:
        found.append(
            Line(
                f"Another {size(device.mapped)} is mapped from files, which the system can drop at any time.",
                "quiet",
            )
        )
    return [*found, *(Line(text, "quiet") for text in unknowns(device))]


def unknowns(device: Device) -> Iterator[str]:
    for reason in dict.fromkeys(device.unknown.values()):
        fields = [name.replace("_", " ") for name, why in device.unknown.items() if why == reason]
        yield f"Unknown: {wording.listing(fields)}, because {reason}."


def explanation_blocks(why: Explanation) -> list[Block]:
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
    amount = f"{by_device(why.size)}" if why.size else "no tensors or arrays"
    direct = [path.holder for path in why.paths if not path.shares_only] or holders
    answer = f"{subject[0].upper()}{subject[1:]} ({amount}) is held by {wording.code(direct)}"
    if sharing := [holder for holder in holders if holder not in direct]:
        answer += f", and shares memory with {wording.code(sharing)}"
    found: list[Block] = [Line(f"{answer}.", "heading")]
    found += [Line(why.note)] if why.note else []
    rows = [
        (short(path.path), by_device(path.frees), "shares its memory" if path.shares_only else "")
        for path in why.paths[: 2 * MOST_ROWS]
    ]
    found.append(Table(("`Path", ">Dropping its holder alone frees", ""), rows))
    if len(why.paths) > len(rows):
        found.append(Line(f"and {wording.count(len(why.paths) - len(rows), 'more path')}", "quiet"))
    if len(holders) > 1 and why.together:
        part = "all of it" if why.together == why.size else f"only {by_device(why.together)}"
        found.append(Line(f"Dropping {'both' if len(holders) == 2 else 'them all'} frees {part}."))
    return found
