"""The layouts that say where memory is: reports, findings, explanations, out-of-memory errors and crashes."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nbmem import wording
from nbmem.blocks import Block, FindingBox, Fold, Line, MiniBar, Table, mini_bars
from nbmem.heap.python_data import LEAST
from nbmem.records import (
    Crash,
    Device,
    Explanation,
    Finding,
    Holder,
    Layer,
    Moved,
    Neighbor,
    Notice,
    OutOfMemory,
    Report,
    Worker,
)
from nbmem.render import neighbors
from nbmem.render.devices import device_blocks, total, unexplained
from nbmem.wording import about, device_name, gpus_first, size

_MOST_ROWS = 15
_MOST_WORKERS = 32
_LONGEST_PATH = 140
_MOST_FINDINGS = 4
_MOST_CRASH_ROWS = 6
_MOST_CODE_LINES = 8


def report_blocks(report: Report) -> list[Block]:
    blocks: list[Block] = [Line(_headline(report), "heading")]
    for name in gpus_first(report.devices):
        blocks += device_blocks(report.devices[name], report.findings)
    blocks += caches_last(report.findings)
    rows = first_few(sorted(report.holders, key=lambda row: -(row.retained + row.reachable / 8)))
    blocks += _holder_table(rows, report._from_file)
    blocks += and_more(len(report.holders) - len(rows), "smaller holder")
    blocks += [*_worker_table(report.workers), *_neighbor_table(report.neighbors)]
    return [*blocks, *map(Line, report.notes)]


def _neighbor_table(rows: Sequence[Neighbor]) -> list[Block]:
    return [Line("Other processes, as in `%memtop`:", "quiet"), *neighbors.table(rows)] if rows else []


def moved_blocks(result: Moved) -> list[Block]:
    return [Line(result.summary), *map(Line, result.notes), *_holder_table(result.parked)]


def _holder_table(rows: Sequence[Holder], from_file: bool = False) -> list[Block]:
    if not rows:
        return []
    columns = ("`Allocated at" if from_file else "`Holder", "Device", ">Frees", ">Reaches", ">Cell", "What")
    cells = []
    for row in rows:
        frees = ("at least " if row.at_least else about(row.about and row.retained > 0)) + size(row.retained)
        shared = f"; shared with {wording.listing(row._shared_with, 3)}" if row._shared_with else ""
        what = row.description + shared
        cells.append(
            (
                row.name,
                device_name(row.device),
                frees,
                about(row.about) + size(row.reachable),
                row._made_in,
                what,
            )
        )
    return [Table(columns, cells, mini_bars([(row.retained, row.reachable) for row in rows]))]


def _headline(report: Report) -> str:
    if report._from_file:
        if not report.devices:
            return "This snapshot has no GPU memory in it."
        cached = sum(device.cached or 0 for device in report.devices.values())
        return f"`empty_cache()` would have returned {size(cached)}."
    if report.partial:
        return "This report is partial, so it cannot tell whether anything leaks."
    text = verdict_sentence(report.findings, report.devices.get("cpu"))
    safe = sum(finding.bytes for finding in report.findings if finding.safe and finding.verdict != "cache")
    return f"{text} `%memclean` safely frees {size(safe)}." if safe else text


def verdict_sentence(findings: Sequence[Finding], device: Device | None) -> str:
    leaked, suspect, cached = (total(findings, verdict) for verdict in ("leak", "suspect", "cache"))
    amounts = (leaked, "is leaked"), (suspect, "is probably unwanted")
    problems = "; ".join(f"{size(nbytes)} {text}" for nbytes, text in amounts if nbytes) or "No leaks found"
    if nbytes := unexplained(device):
        problems += (
            f"{', and' if leaked or suspect else ' in what nbmem can see, but'} {size(nbytes)} is unexplained"
        )
    return f"{problems}; {size(cached)} is only cache." if cached else f"{problems}."


def explanation_blocks(why: Explanation) -> list[Block]:
    is_phrase = " " in why.subject and why.subject.split()[0] in ("this", "finding")
    subject = why.subject if is_phrase else f"`{why.subject}`"
    holders = list(dict.fromkeys(path.holder for path in why.paths))
    note = [Line(why.note)] if why.note else []
    if not holders:
        answer = "Nothing else holds" if why.size or not why.note else "Nothing is left of"
        return [Line(f"{answer} {subject}.", "heading"), *note]
    amount = amount_in(why, why.size)
    direct = [path.holder for path in why.paths if not path.shares_only] or holders
    answer = f"{subject[0].upper()}{subject[1:]} ({amount}) is held by {wording.code(direct)}"
    if sharing := [holder for holder in holders if holder not in direct]:
        answer += f", and shares memory with {wording.code(sharing)}"
    blocks: list[Block] = [Line(f"{answer}.", "heading"), *note]
    rows = [
        (shortened(path.path), amount_in(why, path.frees), "shares its memory" if path.shares_only else "")
        for path in why.paths[: 2 * _MOST_ROWS]
    ]
    blocks.append(Table(("`Path", ">Of that, dropping its holder alone frees", ""), rows))
    blocks += and_more(len(why.paths) - len(rows), "more path")
    if len(holders) > 1 and why.together:
        part = "all of it" if why.together == why.size else f"only {by_device(why.together)}"
        blocks.append(Line(f"Dropping {'both' if len(holders) == 2 else 'them all'} frees {part}."))
    return [*blocks, Line(why.advice)] if why.advice else blocks


def amount_in(why: Explanation, sizes: Mapping[str, int]) -> str:
    """Some or all of the subject's size. What cannot be seen is never called nothing."""
    if not why.size:
        return "size unknown" if why._is_opaque else f"under {size(LEAST)}"
    return about(why._about and bool(sizes)) + by_device(sizes)


def by_device(sizes: Mapping[str, int]) -> str:
    parts = [
        f"{size(sizes[name])} {'of' if name == 'cpu' else 'on'} {device_name(name)}"
        for name in gpus_first(sizes)
        if sizes[name] * 1000 > sum(sizes.values())
    ]
    return wording.listing(parts) or "nothing"


def first_few(rows: Sequence[Holder]) -> list[Holder]:
    """Rows under a thousandth of the largest are noise."""
    largest = max((row.reachable for row in rows), default=0)
    return [row for row in rows if (row.reachable + row._mapped) * 1000 >= largest][:_MOST_ROWS]


def and_more(left_out: int, noun: str) -> list[Block]:
    return [Line(f"and {wording.count(left_out, noun)}", "quiet")] if left_out > 0 else []


def layer_table(layers: Sequence[Layer]) -> list[Block]:
    if not layers:
        return []
    columns = ("`Module", "Type", ">Parameters", ">Gradients", ">Saved activations")
    rows, bars = [], []
    for layer in layers:
        sizes = layer.parameters, layer.gradients, layer.activations
        rows.append((layer.name, layer.type, *map(size, sizes)))
        bars.append((layer.activations, sum(sizes)))
    return [Table(columns, rows, mini_bars(bars))]


def _worker_table(workers: Sequence[Worker]) -> list[Block]:
    rows = []
    for worker in workers:
        if worker.private >= wording.MIB:
            growth = "" if worker.growth is None else wording.change(worker.growth)
            rows.append((str(worker.pid), worker.name, size(worker.private), growth))
    table = Table((">Worker's pid", "Name", ">Private memory", ">Since first seen"), rows[:_MOST_WORKERS])
    return [table, *and_more(len(rows) - _MOST_WORKERS, "smaller worker")] if rows else []


def shortened(path: str) -> str:
    """The start and the end of a path are what matter. The record has all of it."""
    half = _LONGEST_PATH // 2
    return path if len(path) <= _LONGEST_PATH else f"{path[:half]} ... {path[-half:]}"


def caches_last(findings: Iterable[Finding]) -> list[Block]:
    ordered = sorted(findings, key=lambda finding: finding.verdict == "cache")
    return [block for finding in ordered for block in finding_blocks(finding)]


def finding_blocks(finding: Finding) -> list[Block]:
    more = finding._buffers - 1 if finding.verdict != "cache" else 0
    paths = [f"`{shortened(path)}`" for path in finding.paths]
    if paths and more > 0:
        paths[0] += f"   (and {wording.count(more, 'more buffer')})"
    commands = [
        f"`%memclean {finding.number}{f'.{at + 1}' if at else ''}`  {action.label}"
        + ("" if action.lossless else " (cannot be undone)")
        for at, action in enumerate(finding.actions if finding.number else ())
    ]
    if finding._parkable and finding.number:
        command = wording.park_command(finding._parkable, to_disk=finding.device == "cpu")
        commands.append(f"`{command}`  Park it until you next use it")
    title = (
        about(finding._about) + by_device({finding.device: finding.bytes})
        if finding.bytes
        else "a bug, whatever its size"
    )
    title = f"heading for {by_device({finding.device: finding.projected})}" if finding.projected else title
    title = f"#{finding.number}  {title}" if finding.number else title
    box = FindingBox(finding.verdict, title, finding.summary, paths, finding.advice, commands)
    return [replace(box, code=code_below(finding))]


def code_below(finding: Finding) -> str:
    """The lines that a finding's advice leads up to, if it does not have them itself."""
    lines = (finding.fix or "").splitlines() if finding._has_code_below else []
    if len(lines) > _MOST_CODE_LINES:
        rest = wording.count(len(lines) - _MOST_CODE_LINES + 1, "more line")
        lines[_MOST_CODE_LINES - 1 :] = [f"# {rest}: see the `fix` of this finding in nbmem.report()"]
    return "\n".join(lines)


def out_of_memory_blocks(result: OutOfMemory) -> list[Block]:
    asked = f" A request for {size(result.requested)} failed." if result.requested else ""
    what = "RAM" if result.device.name == "cpu" else f"memory on {result.device.name}"
    blocks: list[Block] = [Line(f"Out of {what}.{asked}")]
    blocks += [Line(result.summary, "heading"), *map(Line, result.advice.splitlines())]
    details: list[Block] = device_blocks(result.device, result.findings)
    details += _holder_table(result.holders)
    details += [
        *layer_table(result.modules),
        *_worker_table(result.workers),
        *_neighbor_table(result.neighbors),
    ]
    details += (block for finding in result.findings[:_MOST_FINDINGS] for block in finding_blocks(finding))
    return [*blocks, Fold(Line("Details, as in `%memreport`", "quiet"), details)]


def notice_blocks(notice: Notice) -> list[Block]:
    return [Line(notice.text)]


def crash_blocks(crash: Crash) -> list[Block]:
    when = datetime.datetime.fromtimestamp(crash.time).strftime("%d %b %H:%M")
    cell = f"cell {crash.cell}" if crash.cell else "a cell"
    seconds, last_used = crash.climb[-1]
    moment = f"{wording.duration(seconds)} into {cell}" if crash.was_running else f"while idle after {cell}"
    level = f"RAM was at {size(last_used)} of {size(crash.limit)} ({crash.limit_name})"
    if not crash.ran_out and not crash.was_running:
        return [Line(f"The previous kernel was killed on {when}, {moment}. {level}.", "quiet")]
    verdict = "probably ran out of memory" if crash.ran_out else "died"
    doubt = "" if crash.ran_out else " when last seen, so the figures do not point to memory"
    blocks: list[Block] = [
        Line(f"The previous kernel {verdict} on {when}, {moment}.", "heading"),
        Line(f"`{crash.source.replace('`', chr(39))}`"),
        Line(f"{level}{doubt}."),
    ]
    if crash.was_running and len(crash.climb) > 1:
        last = len(crash.climb) - 1
        rows, bars = [], []
        for at in sorted({last * n // (_MOST_CRASH_ROWS - 1) for n in range(_MOST_CRASH_ROWS)}):
            seconds, used = crash.climb[at]
            share = used / max(1, crash.limit)
            rows.append((wording.duration(seconds), size(used), f"{share:.0%}"))
            bars.append(MiniBar(min(1, share), min(1, share)))
        blocks.append(Table((">After", ">RAM", ">Of the limit"), rows, bars))
    if crash.holders:
        holders = ", ".join(f"{name} {size(nbytes)}" for name, nbytes in crash.holders)
        blocks.append(Line(f"Largest when last measured: {holders}."))
    if crash.ran_out:
        advice = "`%memguard 90% --hard` stops such a cell in time, even for one huge allocation."
        blocks.append(Line(advice, "quiet"))
    return blocks
