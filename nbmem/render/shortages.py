"""What is shown under an out-of-memory error, and after a kernel was killed."""

from __future__ import annotations

import datetime

from nbmem import wording
from nbmem.records import Crash, OutOfMemory
from nbmem.render import reports
from nbmem.render.blocks import Block, Line, Share, Table
from nbmem.render.common import finding_blocks, layer_blocks, worker_blocks
from nbmem.wording import size

_MOST_FINDINGS = 4
_MOST_STEPS = 6


def out_of_memory_blocks(result: OutOfMemory) -> list[Block]:
    asked = f" A request for {size(result.requested)} failed." if result.requested else ""
    what = "RAM" if result.device.name == "cpu" else f"memory on {result.device.name}"
    found: list[Block] = [
        Line(f"Out of {what}.{asked}"),
        Line(result.summary, "heading"),
        Line(result.advice),
    ]
    if result._in_traceback:
        held = f"This error's traceback holds {size(result._in_traceback)}, so `%debug` works."
        found.append(Line(f"{held} Run `%memclean` before you try again."))
    found += [reports.device_bar(result.device, result.findings), *reports.holder_table(result.holders)]
    found += [*layer_blocks(result.modules), *worker_blocks(result.workers)]
    shown = [each for each in result.findings if each.kind != "traceback"][:_MOST_FINDINGS]
    return found + [block for finding in shown for block in finding_blocks(finding)]


def crash_blocks(crash: Crash) -> list[Block]:
    when = datetime.datetime.fromtimestamp(crash.time).strftime("%d %b %H:%M")
    cell = f"cell {crash.cell}" if crash.cell else "a cell"
    moment = (
        f"{wording.duration(crash.climb[-1][0])} into {cell}"
        if crash.was_running
        else f"while idle after {cell}"
    )
    level = f"RAM was at {size(crash.climb[-1][1])} of {size(crash.limit)} ({crash.limit_name})"
    if not crash.ran_out and not crash.was_running:
        return [Line(f"The previous kernel was killed on {when}, {moment}. {level}.", "quiet")]
    verdict = "probably ran out of memory" if crash.ran_out else "died"
    found: list[Block] = [
        Line(f"The previous kernel {verdict} on {when}, {moment}.", "heading"),
        Line(f"`{crash.source.replace('`', chr(39))}`"),
        Line(
            f"{level}."
            if crash.ran_out
            else f"{level} when last seen, so the figures do not point to memory."
        ),
    ]
    if crash.was_running and len(crash.climb) > 1:
        last = len(crash.climb) - 1
        steps = [
            crash.climb[at] for at in sorted({last * n // (_MOST_STEPS - 1) for n in range(_MOST_STEPS)})
        ]
        rows = [(wording.duration(at), size(used), f"{used / max(1, crash.limit):.0%}") for at, used in steps]
        shares = [Share(share := min(1, used / max(1, crash.limit)), share) for _, used in steps]
        found.append(Table((">After", ">RAM", ">Of the limit"), rows, shares))
    if crash.holders:
        found.append(
            Line(f"Largest when last weighed: {', '.join(f'{name} {size(n)}' for name, n in crash.holders)}.")
        )
    if crash.ran_out:
        found.append(
            Line(
                "`%memguard 90% --hard` stops such a cell in time, even for one huge allocation.",
                "quiet",
            )
        )
    return found
