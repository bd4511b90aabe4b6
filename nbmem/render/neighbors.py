"""The layouts of other processes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nbmem import wording
from nbmem.blocks import OPEN_ROWS, Block, Line, Table, mini_bars
from nbmem.records import Neighbor, Top
from nbmem.wording import device_name, size

_COLUMNS = ("`Process", "Device", ">Size", ">Cache", ">Idle", ">Pid", "User")


def top_blocks(top: Top) -> list[Block]:
    blocks: list[Block] = []
    for device in wording.gpus_first(sorted(top.total)):
        total, used = top.total[device], top.used[device]
        if device == "cpu":
            title = f"RAM, {size(total)} in all: the largest processes"
        else:
            hidden = ", which is hidden from this process" if device.startswith("gpu:") else ""
            title = f"{device}{hidden}: {size(used)} used of {size(total)}"
        rows = [row for row in top.neighbors if row.device == device]
        blocks += [Line(title, "heading"), *table(rows, top._own_pid, with_device=False)]
    if len(top.total) == 1:
        blocks.append(Line("NVML shows no GPU here.", "quiet"))
    others = (
        row for row in top.neighbors if row.notebook and row.pid != top._own_pid and row.device != "cpu"
    )
    return [*blocks, *(Line(sentence(row)) for row in list(others)[:1])]


def table(rows: Sequence[Neighbor], own_pid: int = 0, with_device: bool = True) -> list[Block]:
    if not rows:
        return []
    columns = [each for each in _COLUMNS if with_device or each != "Device"]
    cells = [
        (
            _title(row) + (" (this one)" if row.pid == own_pid else ""),
            *([device_name(row.device)] if with_device else []),
            size(row.bytes),
            "" if row.cached is None else size(row.cached),
            "" if row.idle is None else _idle(row.idle) if row.idle else "busy",
            str(row.pid or "unknown"),
            row.user or "unknown",
        )
        for row in rows
    ]
    bars = mini_bars([(max(0, (row.bytes or 0) - (row.cached or 0)), row.bytes or 0) for row in rows])
    return [Table(columns, cells, bars, range(OPEN_ROWS, len(cells)), "smaller one").without_empty_columns()]


def sentence(row: Neighbor) -> str:
    """For example: 'yesterday.ipynb: 3.2 GiB, 2.5 GiB of it cache, idle for 14 h. Run ...'."""
    who = f"pid {row.pid or 'unknown'}" + (f" of {row.user}" if row.user and not row.notebook else "")
    name = f"`{_title(row)}` ({who})" if row.notebook or row.command else who.capitalize()
    facts = ["size unknown" if row.bytes is None else size(row.bytes)]
    facts += [f"{size(row.cached)} of it cache"] if (row.cached or 0) >= wording.MIB else []
    if row.idle is not None:
        facts.append(f"idle for {_idle(row.idle)}" if row.idle else "running a cell")
    advice = " Run `%memclean` or `%mempark` there, or shut it down." if row.idle else ""
    if row.notebook and row.idle is None:
        advice = " Shut it down if you are done with it."
    return f"{name}: {', '.join(facts)}.{advice}".replace("\n", " ")


def _title(row: Neighbor) -> str:
    return (re.split(r"[/\\]", row.notebook or "")[-1] or row.command or "unknown").replace("`", "'")


def _idle(seconds: float) -> str:
    return wording.duration(max(1, seconds)).replace(".0 ", " ")
