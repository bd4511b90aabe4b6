"""What `%%memtrack` and `nbmem.cells()` show. A healthy cell gets one quiet line."""

from __future__ import annotations

from collections.abc import Sequence

from nbmem import wording
from nbmem.readings import Cell
from nbmem.records import Tracked
from nbmem.render import cleanups, hunts
from nbmem.render.blocks import Block, Fold, Line, Share, Table
from nbmem.render.common import (
    finding_blocks,
    first_few,
    gpus_first,
    layer_blocks,
    rest,
    total,
)
from nbmem.wording import device_name, size

_MOST_CELLS = 40
_NOTABLE_WORKERS = 16 * wording.MIB


def _run_line(run: Cell) -> str:
    parts = []
    for name in gpus_first(run.change):
        change, peak = run.change[name], run.peak[name]
        text = f"{device_name(name)} {wording.change(change)}" + (" kept" if change >= wording.MIB else "")
        if peak - max(change, 0) >= max(wording.MIB, peak // 50):
            text += f", peak {'at least ' if name in run.peak_at_least else ''}{wording.change(peak)}"
        parts.append(text)
    if run.workers >= _NOTABLE_WORKERS:
        parts.append(f"workers up to {size(run.workers)}")
    return "  |  ".join([*parts, wording.duration(run.seconds)])


def cell_blocks(run: Cell) -> list[Block]:
    return [Line(_run_line(run), "quiet")]


def tracked_blocks(tracked: Tracked) -> list[Block]:
    removed = cleanups.cleanup_blocks(tracked.removed) if tracked.removed else []
    return [
        *hunts.repeat_blocks(tracked.repeats),
        *_outcome(tracked),
        *hunts.line_blocks(tracked.lines),
        *layer_blocks(tracked.modules),
        *(block for block in removed if isinstance(block, Line)),
        *map(Line, tracked.notes),
    ]


def _outcome(tracked: Tracked) -> list[Block]:
    rows = first_few(tracked.survivors)
    survivors: list[Block] = []
    if rows:
        cells = [(row.name, device_name(row.device), size(row.reachable), row.description) for row in rows]
        largest = max(1, rows[0].reachable)
        shares = [Share(row.retained / largest, row.reachable / largest) for row in rows]
        survivors = [
            Table(("`Survived", "Device", ">Size", "What"), cells, shares),
            *rest(len(rows), len(tracked.survivors)),
        ]
    findings = [
        block
        for f in sorted(tracked.findings, key=lambda each: each.verdict == "cache")
        for block in finding_blocks(f)
    ]
    if any(finding.verdict != "cache" for finding in tracked.findings):
        return [Line(_run_line(tracked.run), "heading"), *survivors, *findings]
    parts = [_run_line(tracked.run)]
    if large := [row for row in rows if row.reachable >= wording.KIB * 64]:
        named = [
            f"`{row.name}` {size(row.reachable)}" if row._is_weighed else f"`{row.name}`" for row in large
        ]
        parts.append(f"new in {wording.listing(named)}")
    if mapped := sum(row._mapped for row in tracked.survivors):
        parts.append(f"{size(mapped)} mapped from files")
    if cached := total(tracked.findings, "cache"):
        parts.append(f"{size(cached)} is only cache")
    line = Line("  |  ".join(parts), "quiet")
    return [Fold(line, [*survivors, *findings]) if findings or any(row.description for row in rows) else line]


def cells_blocks(cells: Sequence[Cell], most: int = _MOST_CELLS) -> list[Block]:
    if not cells:
        return [Line("No cells have been recorded. Recording starts with `%load_ext nbmem`.", "quiet")]
    shown = list(cells)[-most:]
    devices = gpus_first({name: None for run in shown for name in run.change})
    rows = []
    for run in shown:
        row = [str(run.cell or ""), wording.duration(run.seconds)]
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
