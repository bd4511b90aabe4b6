"""The layouts that say what some code or command did: tracked runs, cleanups, undos and fits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from nbmem import thresholds, wording
from nbmem.blocks import OPEN_ROWS, Block, DeviceBar, Fold, Line, MiniBar, Part, Table, mini_bars
from nbmem.records import Cell, Cleanup, Fit, Holder, Repeats, SourceLine, Tracked, Undo
from nbmem.render.reports import (
    MOST_ROWS,
    amount_of,
    and_more,
    findings_blocks,
    layer_table,
    worth_a_row,
)
from nbmem.wording import about, by_device, device_name, gpus_first, size

_OPEN_CELLS = 15  # Earlier cells are folded.
_OPEN_LINES = 20  # In longer code, the lines that moved no memory are folded.
_MOST_CELLS = 40
_NOTABLE_WORKERS = 16 * wording.MIB  # Smaller child processes are not worth a mention.
_NOISE = 64 * wording.KIB  # Smaller sizes are left out of the summary and of the tables.


def _has_notable_peak(run: Cell, device: str) -> bool:
    """Whether the peak says more than the change does."""
    peak = run.peak.get(device, 0)
    return peak - max(run.change.get(device, 0), 0) >= max(wording.MIB, peak // 50)


def _run_line(run: Cell) -> str:
    parts = []
    for name in gpus_first(run.change):
        change, peak = run.change[name], run.peak[name]
        text = f"{device_name(name)} {wording.change(change)}" + (" kept" if change >= wording.MIB else "")
        if _has_notable_peak(run, name):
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
        *removed,
        *map(Line, tracked.notes),
    ]


def _outcome(tracked: Tracked) -> list[Block]:
    rows = worth_a_row(tracked.survivors)
    details = [*findings_blocks(tracked.findings), *_survivor_table(rows)]
    if any(finding.verdict != "cache" for finding in tracked.findings):
        return [Line(_run_line(tracked.run), "heading"), *details]
    parts, by_name = [_run_line(tracked.run)], defaultdict(list)
    for row in rows:
        if row.reachable >= _NOISE:
            by_name[row.name].append(row)
    if by_name:
        parts.append(f"new in {wording.listing(map(_name_and_size, by_name.values()))}")
    if mapped := sum(row._mapped for row in tracked.survivors):
        parts.append(f"{size(mapped)} mapped from files")
    if cached := amount_of(tracked.findings, names_devices=len(tracked.run.change) > 1):
        parts.append(f"{cached} is only cache")
    line = Line("  |  ".join(parts), "quiet")
    return [Fold(line, details) if tracked.findings or any(row.description for row in rows) else line]


def _name_and_size(rows: Sequence[Holder]) -> str:
    """`rows` are those of one name, on each of its devices."""
    if not all(row._is_weighed for row in rows):
        return f"`{rows[0].name}`"
    sizes = {row.device: row.reachable for row in rows}
    amount = f"({by_device(sizes)})" if len(rows) > 1 else size(rows[0].reachable)
    return f"`{rows[0].name}` {about(any(row.about for row in rows))}{amount}"


def _survivor_table(survivors: Sequence[Holder]) -> list[Block]:
    if not (rows := survivors[:MOST_ROWS]):
        return []
    has_gpu = any(row.device != "cpu" for row in rows)
    cells = [
        (row.name, device_name(row.device) * has_gpu, about(row.about) + size(row.reachable), row.description)
        for row in rows
    ]
    bars = mini_bars([(row.retained, row.reachable) for row in rows])
    columns = "`Survived", "Device", ">Size", "What"
    table = Table(columns, cells, bars, range(OPEN_ROWS, len(rows)), "more holder")
    return [table.without_empty_columns(), *and_more(len(survivors) - len(rows), "unlisted holder")]


def cells_blocks(cells: Sequence[Cell], most: int = _MOST_CELLS) -> list[Block]:
    if not cells:
        return [Line("No cells have been recorded. Recording starts with `%load_ext nbmem`.", "quiet")]
    shown = list(cells)[-most:]
    devices = gpus_first(name for run in shown for name in run.change)
    rows = []
    for run in shown:
        row = [str(run.cell or ""), wording.duration(run.seconds)]
        for name in devices:
            least = "at least " if name in run.peak_at_least else ""
            peak = least + wording.change(run.peak[name]) if _has_notable_peak(run, name) else ""
            row += [_notable_change(run.change.get(name, 0)), peak]
        rows.append([*row, ("(failed) " if run.failed else "") + run.source])
    titles = [f">{device_name(name)} {what}" for name in devices for what in ("change", "peak")]
    bars = _change_bars([(run.change, run.peak) for run in shown])
    table = Table(
        (">Cell", ">Time", *titles, "`Code"), rows, bars, range(len(rows) - _OPEN_CELLS), "earlier cell"
    )
    intro = (
        [Line(f"The last {len(shown)} of {len(cells):,} cells.", "quiet")] if len(shown) < len(cells) else []
    )
    return [*intro, table.without_empty_columns()]


def _notable_change(nbytes: int) -> str:
    return wording.change(nbytes) if abs(nbytes) >= _NOISE else ""


def _change_bars(runs: Sequence[tuple[Mapping[str, int], Mapping[str, int]]]) -> list[MiniBar]:
    """A bar for each change and peak. Devices do not add up, so all are of the one that peaked highest."""
    peaks = [(nbytes, device) for _, peak in runs for device, nbytes in peak.items()]
    highest, device = max(peaks, default=(0, ""))
    longest, bars = max(_NOISE, highest), []
    for change, peak in runs:
        top = peak.get(device, 0) / longest
        bars.append(MiniBar(min(top, max(0, change.get(device, 0)) / longest), top))
    return bars


def _repeat_blocks(repeats: Repeats | None) -> list[Block]:
    if repeats is None:
        return []
    if repeats.growth:
        into = f", into {wording.code(repeats.into)}" if repeats.into else ""
        amount = size(repeats.growth["cpu"]) if list(repeats.growth) == ["cpu"] else by_device(repeats.growth)
        answer = f"It leaks {amount} a run{into}."
    else:
        after = {0: "from the start", 1: "after the first run"}.get(repeats.steady_after or 0)
        answer = f"It is steady {after or f'after run {repeats.steady_after}'}."
    blocks: list[Block] = [Line(answer, "heading")]
    changed = (device for run in repeats.kept for device, nbytes in run.items() if nbytes)
    devices = gpus_first(changed) or ["cpu"]
    for device in devices:
        kept = ", ".join(wording.change(run.get(device, 0)) for run in repeats.kept[:20])
        where = wording.where_on(device, devices)
        blocks.append(Line(f"Kept{where} by each of {len(repeats.kept)} runs: {kept}", "quiet"))
    return blocks


def _line_tables(lines: Sequence[SourceLine]) -> list[Block]:
    devices = gpus_first(device for line in lines for device in line.change)
    titles = [f">{device_name(device)} {what}" for device in devices for what in ("change", "peak")]
    all_bars = iter(_change_bars([(line.change, line.peak) for line in lines]))
    blocks: list[Block] = []
    for function, group in groupby(lines, key=lambda line: line.function):
        rows, quiet = [], []
        for at, line in enumerate(group):
            cells = [
                _notable_change(each.get(device, 0))
                for device in devices
                for each in (line.change, line.peak)
            ]
            rows.append((str(line.number), f"{line.hits:,}", *cells, line.source))
            quiet += [] if any(cells) else [at]
        columns = ">Line", ">Hits", *titles, f"`{function}()" if function else "`Code"
        folded = quiet if len(rows) > _OPEN_LINES else []
        blocks.append(Table(columns, rows, [next(all_bars) for _ in rows], folded, "other line"))
    return blocks


def headline(result: Cleanup) -> str:
    """What was freed. What the system got back is said too, if the caches made that much more."""
    freed = {name: n for name, n in (result.predicted if result.dry_run else result.freed).items() if n > 0}
    given = result.predicted_returned if result.dry_run else result.returned
    returned = {name: nbytes for name, nbytes in given.items() if nbytes and nbytes >= wording.MIB}
    has_cache = any(n - freed.get(name, 0) >= thresholds.NOTICEABLE_CACHE for name, n in returned.items())
    is_only_cache = bool(returned) and sum(freed.values()) < _NOISE
    amount, in_all = _least(result) + _in_words(result, freed), _in_words(result, returned)
    if result.dry_run:
        in_all = about("cpu" in returned) + in_all  # What malloc would return is an estimate.
        if is_only_cache:
            return f"This would give back {in_all}. Nothing has been changed."
        more = f" With the cache, it would give back {in_all}." if has_cache else ""
        return f"This would free {amount if freed else 'nothing'}.{more} Nothing has been changed."
    if is_only_cache or (returned and result._is_partial):
        return f"Gave back {in_all}."  # The system's figure includes objects of unknown size.
    if not freed:
        return "Nothing that nbmem can measure was freed."
    return f"Freed {amount}." + (f" With the cache, that gave back {in_all}." if has_cache else "")


def _least(result: Cleanup) -> str:
    return "at least " if result._is_partial else about(result._about)


def _in_words(result: Cleanup, sizes: Mapping[str, int]) -> str:
    """The only GPU needs no name. A device whose allocator nbmem does not know may be no GPU."""
    others = [name for name in result.predicted if name != "cpu"]
    is_only_gpu = len(others) == 1 and result.predicted_returned.get(others[0]) is not None
    return by_device(sizes, gpu=others[0] if is_only_gpu else "")


def cleanup_blocks(result: Cleanup) -> list[Block]:
    """One line, with the steps and the figures in a fold. What needs attention stays outside it."""
    steps, notes = [Line(f"- {step}") for step in result.steps], [*_surprises(result), *result.notes]
    if result.dry_run:
        return [Line(headline(result), "heading"), *steps, *map(Line, notes)]
    aside = "" if result.saved is None else "Undo with `%memundo`."
    line, details = Line(headline(result), "heading", aside), [*steps, *_cleanup_table(result)]
    if result.saved is not None:
        details.append(Line(f"{size(result.saved)} is saved on disk.", "quiet"))
    return [Fold(line, details, steps) if details else line, *map(Line, notes)]


def _surprises(result: Cleanup) -> list[str]:
    """Where less happened than the user would think."""
    found = []
    freed = result.predicted if result.dry_run else result.freed
    if any(nbytes - freed.get(name, 0) >= wording.MIB for name, nbytes in result.predicted.items()):
        found.append(f"More was predicted: {_least(result)}{_in_words(result, result.predicted)}.")
    returned = result.predicted_returned if result.dry_run else result.returned
    kept = {name: freed.get(name, 0) - nbytes for name, nbytes in returned.items() if nbytes is not None}
    kept = {
        name: n for name, n in kept.items() if n >= max(thresholds.NOTICEABLE_CACHE, freed.get(name, 0) / 2)
    }
    if kept:
        amount = about("cpu" in kept) + _in_words(result, kept)
        if result.dry_run:
            found.append(f"Of what it would free, {amount} would not go back to the system.")
        else:
            found.append(f"Of what was freed, {amount} has not gone back to the system.")
    return found


def _cleanup_table(result: Cleanup) -> list[Block]:
    rows, least = [], _least(result)
    for name in gpus_first(result.predicted):
        predicted, freed, returned = result.predicted[name], result.freed[name], result.returned.get(name)
        if max(predicted, freed) >= wording.KIB or (returned or 0) >= wording.MIB:
            rows.append((device_name(name), least + size(predicted), least + size(freed), size(returned)))
    return [Table(("Device", ">Predicted", ">Freed", ">Given back to the system"), rows)] if rows else []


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
