"""The layouts that say what some code or command did: tracked runs, cleanups, undos and fits."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from nbmem import wording
from nbmem.blocks import Block, DeviceBar, Fold, Line, MiniBar, Part, Table, mini_bars
from nbmem.records import Cell, Cleanup, Fit, Repeats, SourceLine, Tracked, Undo
from nbmem.render.devices import total
from nbmem.render.reports import and_more, by_device, caches_last, first_few, layer_table
from nbmem.wording import about, device_name, gpus_first, size

_MOST_CELLS = 40
_NOTABLE_WORKERS = 16 * wording.MIB  # Smaller child processes are not worth a mention.
_NOISE = 64 * wording.KIB  # Smaller sizes are left out of the summary and of `--lines`.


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
    removed = cleanup_blocks(tracked.removed) if tracked.removed else []
    return [
        *_repeat_blocks(tracked.repeats),
        *_outcome(tracked),
        *_line_tables(tracked.lines),
        *layer_table(tracked.modules),
        *(block for block in removed if isinstance(block, Line)),
        *map(Line, tracked.notes),
    ]


def _outcome(tracked: Tracked) -> list[Block]:
    rows = first_few(tracked.survivors)
    details: list[Block] = []
    if rows:
        cells = [
            (row.name, device_name(row.device), about(row.about) + size(row.reachable), row.description)
            for row in rows
        ]
        bars = mini_bars([(row.retained, row.reachable) for row in rows])
        details.append(Table(("`Survived", "Device", ">Size", "What"), cells, bars))
        details += and_more(len(tracked.survivors) - len(rows), "smaller holder")
    details += caches_last(tracked.findings)
    if any(finding.verdict != "cache" for finding in tracked.findings):
        return [Line(_run_line(tracked.run), "heading"), *details]
    parts = [_run_line(tracked.run)]
    if large := [row for row in rows if row.reachable >= _NOISE]:
        named = (
            f"`{row.name}`" + (f" {about(row.about)}{size(row.reachable)}" if row._is_weighed else "")
            for row in large
        )
        parts.append(f"new in {wording.listing(named)}")
    if mapped := sum(row._mapped for row in tracked.survivors):
        parts.append(f"{size(mapped)} mapped from files")
    if cached := total(tracked.findings, "cache"):
        parts.append(f"{size(cached)} is only cache")
    line = Line("  |  ".join(parts), "quiet")
    return [Fold(line, details) if tracked.findings or any(row.description for row in rows) else line]


def cells_blocks(cells: Sequence[Cell], most: int = _MOST_CELLS) -> list[Block]:
    if not cells:
        return [Line("No cells have been recorded. Recording starts with `%load_ext nbmem`.", "quiet")]
    shown = list(cells)[-most:]
    devices = gpus_first(name for run in shown for name in run.change)
    rows = []
    for run in shown:
        row = [str(run.cell or ""), wording.duration(run.seconds)]
        for name in devices:
            peak = ("at least " if name in run.peak_at_least else "") + wording.change(run.peak.get(name, 0))
            row += [wording.change(run.change[name]), peak] if name in run.change else ["", ""]
        rows.append([*row, ("(failed) " if run.failed else "") + run.source])
    titles = [f">{device_name(name)} {what}" for name in devices for what in ("change", "peak")]
    bars = mini_bars([(max(0, sum(run.change.values())), sum(run.peak.values())) for run in shown])
    table = Table((">Cell", ">Time", *titles, "`Code"), rows, bars)
    if len(shown) < len(cells):
        return [Line(f"The last {len(shown)} of {len(cells):,} cells.", "quiet"), table]
    return [table]


def _repeat_blocks(repeats: Repeats | None) -> list[Block]:
    if repeats is None:
        return []
    if repeats.growth:
        is_ram = list(repeats.growth) == ["cpu"]
        amount = size(repeats.growth["cpu"]) if is_ram else by_device(repeats.growth)
        into = f", into {wording.code(repeats.into)}" if repeats.into else ""
        answer = f"It leaks {amount} a run{into}."
    else:
        after = {0: "from the start", 1: "after the first run"}.get(repeats.steady_after or 0)
        answer = f"It is steady {after or f'after run {repeats.steady_after}'}."
    kept = ", ".join(wording.change(sum(run.values())) for run in repeats.kept[:20])
    return [Line(answer, "heading"), Line(f"Kept by each of {len(repeats.kept)} runs: {kept}", "quiet")]


def _line_tables(lines: Sequence[SourceLine]) -> list[Block]:
    devices = gpus_first(device for line in lines for device in line.change)
    largest = max([_NOISE, *(sum(line.peak.values()) for line in lines)])
    titles = [f">{device_name(device)} {what}" for device in devices for what in ("change", "peak")]
    blocks: list[Block] = []
    for function, group in groupby(lines, key=lambda line: line.function):
        rows, bars = [], []
        for line in group:
            figures = (each.get(device, 0) for device in devices for each in (line.change, line.peak))
            cells = (wording.change(nbytes) if abs(nbytes) >= _NOISE else "" for nbytes in figures)
            rows.append((str(line.number), f"{line.hits:,}", *cells, line.source))
            peak = sum(line.peak.values()) / largest
            bars.append(MiniBar(min(peak, max(0, sum(line.change.values())) / largest), peak))
        code_title = f"`{function}()" if function else "`Code"
        blocks.append(Table((">Line", ">Hits", *titles, code_title), rows, bars))
    return blocks


def headline(result: Cleanup) -> str:
    amounts = {name: n for name, n in (result.predicted if result.dry_run else result.freed).items() if n > 0}
    least = "at least " if result._is_partial else about(result._about)
    if result.dry_run:
        return f"This would free {least}{by_device(amounts)}. Nothing has been changed."
    returned = {name: nbytes for name, nbytes in result.returned.items() if nbytes >= wording.MIB}
    if result.steps and returned and (result._is_partial or not amounts):
        return f"Gave back {by_device(returned)}."  # The system's figure includes objects of unknown size.
    return f"Freed {least}{by_device(amounts)}." if amounts else "Nothing that nbmem can measure was freed."


def cleanup_blocks(result: Cleanup) -> list[Block]:
    least = "at least " if result._is_partial else about(result._about)
    blocks: list[Block] = [Line(headline(result), "heading")]
    blocks += [*(Line(f"- {step}") for step in result.steps), *map(Line, result.notes)]
    rows = []
    for name in gpus_first(result.predicted):
        to_return = result.predicted_returned.get(name)
        expected = (least or ("about " if name == "cpu" and to_return else "")) + size(to_return)
        freed, returned = least + size(result.freed[name]), size(result.returned.get(name))
        row = [device_name(name), least + size(result.predicted[name])]
        rows.append([*row, expected] if result.dry_run else [*row, freed, expected, returned])
    measured = ("Device", ">Predicted", ">Freed", ">Predicted return", ">Returned to the system")
    columns = ("Device", ">Would free", ">Would return to the system") if result.dry_run else measured
    blocks += [Table(columns, rows)] if rows else []
    if result.saved is not None:
        saved = size(result.saved)
        blocks.append(Line(f"`%memundo` brings back what was removed ({saved} is saved on disk).", "quiet"))
    return blocks


def undo_blocks(result: Undo) -> list[Block]:
    blocks: list[Block] = list(map(Line, result.notes))
    if result.restored:
        blocks.insert(0, Line(f"Brought back {wording.listing(result.restored, 12)}.", "heading"))
    blocks = blocks or [Line("There is nothing to undo.", "heading")]
    if result.remaining:
        others = wording.count(result.remaining, "other cleanup")
        blocks.append(Line(f"{others} can still be undone.", "quiet"))
    return blocks


def fit_blocks(fit: Fit) -> list[Block]:
    peak = fit.peak_for(fit.batch_size)
    sizes = {role.replace("_", " "): nbytes for role, nbytes in fit.split.items()}
    parts = [Part(role, nbytes, role) for role, nbytes in sizes.items() if nbytes]
    rows, bars = [], []
    for batch_size, nbytes in fit.curve:
        verdict = "fits" if batch_size < fit.batch_size else "tight" if nbytes <= fit.room else "too large"
        verdict = "the largest safe one" if batch_size == fit.batch_size else verdict
        rows.append((f"{batch_size:,}", size(nbytes), verdict))
        share = min(1, nbytes / max(1, fit.room))
        bars.append(MiniBar(share, share))
    answer = f"`{fit.name} = {fit.batch_size}` is the largest that safely fits {device_name(fit.device)}."
    trials = wording.listing(map(str, fit.trials))
    return [
        Line(answer, "heading"),
        DeviceBar(f"Peak  {size(peak)}, with room for {size(fit.room)}", parts, max(peak, fit.room)),
        Table((f">{fit.name}", ">Peak", ""), rows, bars),
        *map(Line, fit.notes),
        Line(f"Extrapolated from trials at {trials}. Nothing was trained.", "quiet"),
    ]
