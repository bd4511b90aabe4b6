"""The layouts that say where memory is: reports, findings, explanations, out-of-memory errors and crashes."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nbmem import wording
from nbmem.blocks import OPEN_ROWS, Block, Branch, FindingBox, Fold, Line, MiniBar, Table, Tree, mini_bars
from nbmem.heap.paths import GARBAGE, LAST_ERROR
from nbmem.heap.python_data import LEAST
from nbmem.records import (
    Crash,
    Device,
    Explanation,
    Finding,
    Holder,
    Layer,
    Link,
    Moved,
    Neighbor,
    Notice,
    OutOfMemory,
    Report,
    Worker,
)
from nbmem.render import neighbors
from nbmem.render.devices import device_blocks, unexplained
from nbmem.wording import about, by_device, gpus_first, size

_OPEN_FINDINGS = 4
MOST_ROWS = 24
_MOST_LINKS = 6
_MOST_WORKERS = 32
_LONGEST_PATH = 140
_MOST_CRASH_ROWS = 6
_MOST_CODE_LINES = 8


def report_blocks(report: Report) -> list[Block]:
    """The verdict and its findings, then each device with its holders, and last what needs no action."""
    blocks: list[Block] = [_headline(report)]
    blocks += findings_blocks(each for each in report.findings if each.verdict != "cache")
    rows = sorted(worth_a_row(report.holders), key=lambda row: -(row.retained + row.reachable / 8))
    for name in gpus_first(report.devices):
        blocks += device_blocks(report.devices[name], report.findings)
        blocks += _holder_table([row for row in rows if row.device == name], report._from_file)
    blocks += map(Line, report.notes)
    # The reason for a cache is the same in every report, but a snapshot file has no other finding.
    caches = (each for each in report.findings if each.verdict == "cache")
    blocks += findings_blocks(caches, are_folded=not report._from_file)
    return [*blocks, *_worker_table(report.workers), *_neighbor_table(report.neighbors)]


def _neighbor_table(rows: Sequence[Neighbor]) -> list[Block]:
    return [Line("Other processes, as in `%memtop`:", "quiet"), *neighbors.table(rows)] if rows else []


def moved_blocks(result: Moved) -> list[Block]:
    blocks: list[Block] = [Line(result.summary), *map(Line, result.notes)]
    rows = [(row, place, nbytes) for row in result.parked for place, nbytes in row._parked_sizes]
    if rows:
        rows.sort(key=lambda each: -each[2])
        cells = [(row.name, size(nbytes), place, row._type + _shared(row)) for row, place, nbytes in rows]
        bars = mini_bars([(nbytes, nbytes) for _, _, nbytes in rows])
        columns = "`Holder", ">Parked", "Where", "What"
        blocks.append(Table(columns, cells, bars, range(OPEN_ROWS, len(rows)), "more holder"))
    return blocks


def _shared(row: Holder) -> str:
    return f"; shared with {wording.listing(row._shared_with, 3)}" if row._shared_with else ""


def _holder_table(holders: Sequence[Holder], from_file: bool = False) -> list[Block]:
    """The holders of one device. "Reaches" is left out where it would only repeat "Frees"."""
    if not (rows := holders[:MOST_ROWS]):
        return []
    has_shared = any(size(row.reachable) != size(row.retained) and not _is_on_disk(row) for row in rows)
    cells = []
    for row in rows:
        frees = ("at least " if row.at_least else about(row.about and row.retained > 0)) + size(row.retained)
        reaches = about(row.about) + size(row.reachable) if has_shared else ""
        figures = ("on disk", "") if _is_on_disk(row) else (frees, reaches)
        cells.append((row.name, *figures, row._made_in, row.description + _shared(row)))
    columns = ("`Allocated at" if from_file else "`Holder", ">Frees", ">Reaches", ">Cell", "What")
    bars = mini_bars([(row.retained, row.reachable) for row in rows])
    table = Table(columns, cells, bars, range(OPEN_ROWS, len(rows)), "more holder")
    return [table.without_empty_columns(), *and_more(len(holders) - len(rows), "unlisted holder")]


def _is_on_disk(row: Holder) -> bool:
    return row.parked == "disk" and row.reachable < min(wording.MIB, row._mapped)


def _headline(report: Report) -> Line:
    if report._from_file:
        if not report.devices:
            return Line("This snapshot has no GPU memory in it.", "heading")
        cached = {name: device.cached or 0 for name, device in report.devices.items()}
        return Line(f"`empty_cache()` would have returned {wording.amount(cached)}.", "heading")
    if report.partial:
        return Line("This report is partial, so it cannot tell whether anything leaks.", "heading")
    text = verdict_sentence(report.findings, report.devices.get("cpu"), len(report.devices) > 1)
    safe = [finding for finding in report.findings if finding.safe and finding.verdict != "cache"]
    frees = amount_of(safe, len(report.devices) > 1)
    return Line(text, "heading", f"`%memclean` safely frees {frees}." if frees else "")


def amount_of(findings: Sequence[Finding], names_devices: bool = False) -> str:
    """Their size, with a figure for each device. Empty if they have none."""
    sizes: Counter[str] = Counter()
    for finding in findings:
        sizes[finding.device] += finding.bytes
    if not (sizes := +sizes):
        return ""
    figures = by_device(sizes) if names_devices else wording.amount(sizes)
    return about(any(finding._about for finding in findings)) + figures


def verdict_sentence(findings: Sequence[Finding], device: Device | None, names_devices: bool = False) -> str:
    leaked, suspect, cached = (
        amount_of(
            [finding for finding in findings if finding.verdict == verdict and finding._is_unwanted],
            names_devices,
        )
        for verdict in ("leak", "suspect", "cache")
    )
    amounts = (leaked, "is leaked"), (suspect, "is probably unwanted")
    problems = "; ".join(f"{amount} {text}" for amount, text in amounts if amount) or "No leaks found"
    if nbytes := unexplained(device):
        joint = ", and" if leaked or suspect else " in what nbmem can see, but"
        problems += f"{joint} {size(nbytes)}{' of RAM' if names_devices else ''} is unexplained"
    for full in (finding.device for finding in findings if not finding._is_unwanted):
        problems += f"; {full} has likely spilled into RAM"
    return _capitalised(f"{problems}; {cached} is only cache." if cached else f"{problems}.")


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def explanation_blocks(why: Explanation) -> list[Block]:
    is_phrase = " " in why.subject and why.subject.split()[0] in ("this", "finding")
    subject = why.subject if is_phrase else f"`{why.subject}`"
    holders = list(dict.fromkeys(path.holder for path in why.paths))
    note = [Line(why.note)] if why.note else []
    if why._is_small_value:
        answer = f"{subject} takes only {size(why.size['cpu'])}, and holds nothing else."
        return [Line(_capitalised(answer), "heading"), *note]
    if not holders:
        answer = "Nothing else holds" if why.size or why._in_files or not why.note else "Nothing is left of"
        return [Line(f"{answer} {subject}.", "heading"), *note]
    direct = list(dict.fromkeys(path.holder for path in why.paths if not path.shares_only)) or holders
    names = wording.listing(_holder_in_words(why, holder) for holder in direct)
    answer = (
        f"{subject} ({_whole_amount(why)}) is held by {'its name alone' if names == 'its name' else names}"
    )
    if sharing := [_holder_in_words(why, holder) for holder in holders if holder not in direct]:
        answer = f"{answer.removesuffix(' alone')}, and shares memory with {wording.listing(sharing)}"
    blocks: list[Block] = [Line(_capitalised(f"{answer}."), "heading"), explanation_tree(why)]
    blocks += [*and_more(len(why.paths) - MOST_ROWS, "more path"), *note]
    if len(holders) > 1 and why.together and not why._in_files:
        part = "all of it" if why.together == why.size else f"only {amount_in(why, why.together)}"
        blocks.append(Line(f"Dropping {'both' if len(holders) == 2 else 'them all'} frees {part}."))
    return [*blocks, Line(why.advice)] if why.advice else blocks


def _holder_in_words(why: Explanation, holder: str) -> str:
    if holder == GARBAGE.name:
        return "a reference cycle"
    if holder == why.subject:
        return "its name"
    if any(path.holder == holder and path._links and path._links[0].step == LAST_ERROR for path in why.paths):
        return f"the {LAST_ERROR}"
    return f"`{holder}`"


def explanation_tree(why: Explanation) -> Tree:
    """Paths that start alike share their branches."""
    holders: list[Branch] = []
    first_names: dict[int, str] = {}
    has_several = len({path.holder for path in why.paths}) > 1
    for path in why.paths[:MOST_ROWS]:
        links = list(path._links or [Link(path.path, "")])  # A result of an earlier version has no links.
        first_name = first_names.setdefault(links[0].node, links[0].step)
        is_alias = len(links) > 1 and first_name != links[0].step
        if is_alias:  # Drawing its links again would make one link look like several.
            links = [links[0]._replace(target=f"the same object as {first_name}")]
        elif why._type and not path.shares_only:
            links[-1] = links[-1]._replace(target=f"this {why._type}")
        top, *rest = _add_links(holders, links)
        if path.shares_only and not is_alias:
            (rest or [top])[-1].note = "shares its memory"
        if has_several and path.frees and not top.note:
            top.note = f"dropping it alone frees {amount_in(why, path.frees)}"
    inside: list[Branch] = []
    _add_links(inside, why._inside)
    return Tree(holders, f"{why._type or why.subject}: {_whole_amount(why)}", inside)


def _add_links(level: list[Branch], links: Sequence[Link]) -> list[Branch]:
    """Returns the branch of each link. The middle of a long chain becomes one."""
    if len(links) > _MOST_LINKS:
        middle = links[2:-2]
        gap = Link(f"... {len(middle):,} more steps", middle[-1].target, any(link.is_cut for link in middle))
        links = [*links[:2], gap, *links[-2:]]
    found = []
    for link in links:
        step = shortened(link.step.removeprefix(" > ").removeprefix(" -> "))
        new = Branch(step, link.target, link.is_cut)
        same = (old for old in level if (old.step, old.target, old.is_cut) == (step, new.target, new.is_cut))
        found.append(next(same, new))
        if found[-1] is new:
            level.append(new)
        level = found[-1].below
    return found


def _whole_amount(why: Explanation) -> str:
    if why._in_files and sum(why.size.values()) < wording.MIB:
        return why._in_files
    return amount_in(why, why.size) + (f", and {why._in_files}" if why._in_files else "")


def amount_in(why: Explanation, sizes: Mapping[str, int]) -> str:
    """Some or all of the subject's size. What cannot be seen is never called nothing."""
    if not why.size:
        return "size unknown" if why._is_opaque else f"under {size(LEAST)}"
    return about(why._about and bool(sizes)) + by_device(sizes)


def worth_a_row(rows: Sequence[Holder]) -> list[Holder]:
    """A few bytes are noise, and so is less than a MiB beside something a thousand times larger."""
    largest = max((row.reachable for row in rows), default=0)
    least = max(wording.KIB, min(wording.MIB, largest // 1000))
    return [row for row in rows if row.reachable + row._mapped >= least]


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
    # The whole model comes first, and is never among the smallest.
    by_size = sorted(range(len(rows)), key=lambda at: -bars[at][1])
    return [Table(columns, rows, mini_bars(bars), by_size[2 * OPEN_ROWS :], "smaller module")]


def _worker_table(workers: Sequence[Worker]) -> list[Block]:
    rows = []
    for worker in workers:
        if worker.private >= wording.MIB:
            growth = "" if worker.growth is None else wording.change(worker.growth)
            rows.append((str(worker.pid), worker.name, size(worker.private), growth))
    columns, shown = (">Worker's pid", "Name", ">Private memory", ">Since first seen"), rows[:_MOST_WORKERS]
    table = Table(columns, shown, (), range(OPEN_ROWS, len(shown)), "more worker").without_empty_columns()
    return [table, *and_more(len(rows) - _MOST_WORKERS, "smaller worker")] if rows else []


def shortened(path: str) -> str:
    """The start and the end of a path are what matter. The record has all of it."""
    half = _LONGEST_PATH // 2
    return path if len(path) <= _LONGEST_PATH else f"{path[:half]} ... {path[-half:]}"


def findings_blocks(findings: Iterable[Finding], are_folded: bool = False) -> list[Block]:
    """In the order of their numbers. One cause gives a finding on each device, but is explained once."""
    boxes: list[Block] = []
    explained: dict[tuple[str, str, str], Finding] = {}
    for finding in sorted(findings, key=lambda each: each.number):
        box = replace(_finding_box(finding), is_folded=are_folded)
        first = explained.setdefault((finding.kind, finding._subject, finding.summary), finding)
        if first.device != finding.device and first.number and finding.verdict != "cache":
            box = replace(box, summary=f"The same cause as #{first.number}.", advice="", code="")
        boxes.append(box)
    if len(rest := boxes[_OPEN_FINDINGS:]) <= 1:
        return boxes
    return [
        *boxes[:_OPEN_FINDINGS],
        Fold(Line(wording.count(len(rest), "smaller finding"), "quiet"), rest, rest),
    ]


def finding_blocks(finding: Finding) -> list[Block]:
    return [_finding_box(finding)]


def finding_paths(finding: Finding) -> list[str]:
    """As they are displayed."""
    return [shortened(path) for path in dict.fromkeys(finding._readable_paths or finding.paths)]


def _finding_box(finding: Finding) -> FindingBox:
    more = finding._buffers - 1 if finding.verdict != "cache" else 0
    paths = [f"`{path}`" for path in finding_paths(finding)]
    if all(path in finding.summary for path in paths):  # They would only repeat the names.
        paths = []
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
    code = code_below(finding)
    return FindingBox(finding.verdict, title, finding.summary, paths, finding.advice, commands, code)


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
    blocks: list[Block] = [Line(result._headline or f"Out of {what}.{asked}")]
    blocks += [Line(result.summary, "heading"), *map(Line, result.advice.splitlines())]
    details: list[Block] = device_blocks(result.device, result.findings)
    details += _holder_table(result.holders)
    details += [
        *layer_table(result.modules),
        *_worker_table(result.workers),
        *_neighbor_table(result.neighbors),
    ]
    details += findings_blocks(result.findings)
    return [*blocks, Fold(Line("Details, as in `%memreport`", "quiet"), details)]


def notice_blocks(notice: Notice) -> list[Block]:
    return [Line(notice.text)]


def crash_blocks(crash: Crash) -> list[Block]:
    when = datetime.datetime.fromtimestamp(crash.time).strftime("%d %b %H:%M")
    cell = f"cell {crash.cell}" if crash.cell else "a cell"
    seconds, last_used = crash.climb[-1]
    moment = f"{wording.duration(seconds)} into {cell}" if crash.was_running else f"while idle after {cell}"
    level = f"RAM was at {size(last_used)} of {size(crash.limit)} ({crash.limit_name})"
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
        advice = "`%memguard 80%` stops a growing cell sooner. It cannot stop one huge allocation."
        if crash.has_hard_limit:
            advice = "`%memguard 90% --hard` stops such a cell in time, even for one huge allocation."
        blocks.append(Line(advice, "quiet"))
    return blocks
