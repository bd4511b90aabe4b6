"""Blocks as plain text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from nbmem import wording
from nbmem.render.blocks import VERDICT_LABELS, Block, DeviceBar, Fold, Line, Table, Verdict

_WIDTH = 110
_BAR = 40


def render(blocks: Sequence[Block]) -> str:
    # A dict key must not be able to send escape codes to the terminal.
    lines = (
        "".join(c if c.isprintable() else "?" for c in line).rstrip()
        for block in blocks
        for line in _lines(block)
    )
    return "\n".join(lines)


def _lines(block: Block) -> Iterator[str]:
    if isinstance(block, Line):
        yield block.text
    elif isinstance(block, Fold):
        yield block.line.text
    elif isinstance(block, DeviceBar):
        filled = -(-_BAR * sum(part.nbytes for part in block.parts) // max(1, block.total))
        yield f"{block.title}  [{'#' * filled:<{_BAR}}]"
        yield from _wrapped(", ".join(f"{wording.size(part.nbytes)} {part.label}" for part in block.parts))
    elif isinstance(block, Table):
        yield from _table(block)
    else:
        yield from _verdict(block)


def _wrapped(text: str) -> list[str]:
    # Code stays on one line, so that it can be copied.
    glued = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, _WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return ["    " + line.replace("\0", " ") for line in lines]


def _verdict(block: Verdict) -> Iterator[str]:
    yield f"{VERDICT_LABELS[block.verdict]}  {block.title}"
    yield from _wrapped(block.summary)
    yield from (f"      {path[1:].replace('`', '', 1)}" for path in block.paths)
    yield from _wrapped(block.advice)
    if block.command:
        yield f"    {block.command.replace('`', '', 2)}"


def _table(table: Table) -> Iterator[str]:
    rows = [[title.lstrip(">`") for title in table.columns], *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, table.columns, strict=True)
        yield "  ".join(
            text.rjust(width) if title.startswith(">") else text.ljust(width) for text, width, title in cells
        )
