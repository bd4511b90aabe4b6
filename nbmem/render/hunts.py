"""What `--repeat` and `--lines` add to a tracked run."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from nbmem import wording
from nbmem.records import Repeats, SourceLine
from nbmem.render.blocks import Block, Line, Share, Table
from nbmem.render.common import by_device, gpus_first
from nbmem.wording import device_name, size

_NOISE = 64 * wording.KIB


def repeat_blocks(repeats: Repeats | None) -> list[Block]:
    if repeats is None:
        return []
    if repeats.growth:
        is_ram = list(repeats.growth) == ["cpu"]
        amount = size(repeats.growth["cpu"]) if is_ram else by_device(repeats.growth)
        answer = f"It leaks {amount} a run" + (
            f", into {wording.code(repeats.into)}." if repeats.into else "."
        )
    else:
        after = {0: "from the start", 1: "after the first run"}.get(repeats.steady_after or 0)
        answer = f"It is steady {after or f'after run {repeats.steady_after}'}."
    kept = ", ".join(wording.change(sum(run.values())) for run in repeats.kept[:20])
    return [Line(answer, "heading"), Line(f"Kept by each of {len(repeats.kept)} runs: {kept}", "quiet")]


def line_blocks(lines: Sequence[SourceLine]) -> list[Block]:
    devices = gpus_first({device: None for line in lines for device in line.change})
    largest = max([_NOISE, *(sum(line.peak.values()) for line in lines)])
    titles = [f">{device_name(device)} {what}" for device in devices for what in ("change", "peak")]
    found: list[Block] = []
    for function, group in groupby(lines, key=lambda line: line.function):
        rows, shares = [], []
        for line in group:
            figures = (each.get(device, 0) for device in devices for each in (line.change, line.peak))
            cells = (wording.change(nbytes) if abs(nbytes) >= _NOISE else "" for nbytes in figures)
            rows.append((str(line.number), f"{line.hits:,}", *cells, line.source))
            peak = sum(line.peak.values()) / largest
            shares.append(Share(min(peak, max(0, sum(line.change.values())) / largest), peak))
        found.append(
            Table((">Line", ">Hits", *titles, f"`{function}()" if function else "`Code"), rows, shares)
        )
    return found
