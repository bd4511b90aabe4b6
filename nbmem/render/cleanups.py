"""What `%memclean` and `%memundo` show."""

from __future__ import annotations

from nbmem import wording
from nbmem.records import Cleanup, Undo
from nbmem.render.blocks import Block, Line, Table
from nbmem.render.common import (
    by_device,
    gpus_first,
)
from nbmem.wording import device_name, size


def cleanup_blocks(result: Cleanup) -> list[Block]:
    amounts = {name: n for name, n in (result.predicted if result.dry_run else result.freed).items() if n > 0}
    if result.dry_run:
        answer = f"This would free {by_device(amounts)}. Nothing has been changed."
    elif amounts and not result._is_partial:
        answer = f"Freed {by_device(amounts)}."
    elif result.steps and (returned := {name: n for name, n in result.returned.items() if n >= wording.MIB}):
        answer = f"Gave back {by_device(returned)}."
    else:
        answer = f"Freed at least {by_device(amounts)}." if amounts else "No tensors or arrays were freed."
    found: list[Block] = [
        Line(answer, "heading"),
        *(Line(f"- {step}") for step in result.steps),
        *map(Line, result.notes),
    ]
    rows = []
    for name in gpus_first(result.predicted):
        expected = result.predicted_returned.get(name)
        row = [device_name(name), size(result.predicted[name]), size(result.freed[name])]
        row += [
            ("about " if name == "cpu" and expected else "") + size(expected),
            size(result.returned.get(name)),
        ]
        rows.append([row[0], row[1], row[3]] if result.dry_run else row)
    measured = ("Device", ">Predicted", ">Freed", ">Predicted return", ">Returned to the system")
    columns = ("Device", ">Would free", ">Would return to the system") if result.dry_run else measured
    found += [Table(columns, rows)] if rows else []
    if result.saved is not None:
        found.append(
            Line(f"`%memundo` brings back what was removed ({size(result.saved)} is saved on disk).", "quiet")
        )
    return found


def undo_blocks(result: Undo) -> list[Block]:
    found: list[Block] = list(map(Line, result.notes))
    if result.restored:
        found.insert(0, Line(f"Brought back {wording.listing(result.restored, 12)}.", "heading"))
    found = found or [Line("There is nothing to undo.", "heading")]
    if result.remaining:
        found.append(
            Line(f"{wording.count(result.remaining, 'earlier cleanup')} can still be undone.", "quiet")
        )
    return found
