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


def headline(result: Cleanup) -> str:
    amounts = {name: n for name, n in (result.predicted if result.dry_run else result.freed).items() if n > 0}
    least = "at least " if result._is_partial else ""
    if result.dry_run:
        return f"This would free {least}{by_device(amounts)}. Nothing has been changed."
    returned = {name: nbytes for name, nbytes in result.returned.items() if nbytes >= wording.MIB}
    if result.steps and returned and (result._is_partial or not amounts):
        return f"Gave back {by_device(returned)}."  # what has no size still shows in the system's figure
    return f"Freed {least}{by_device(amounts)}." if amounts else "No tensors or arrays were freed."


def cleanup_blocks(result: Cleanup) -> list[Block]:
    least = "at least " if result._is_partial else ""
    found: list[Block] = [
        Line(headline(result), "heading"),
        *(Line(f"- {step}") for step in result.steps),
        *map(Line, result.notes),
    ]
    rows = []
    for name in gpus_first(result.predicted):
        expected = result.predicted_returned.get(name)
        row = [device_name(name), least + size(result.predicted[name]), least + size(result.freed[name])]
        row += [
            (least or ("about " if name == "cpu" and expected else "")) + size(expected),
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
