"""`%%memtrack`'s first line."""

from __future__ import annotations

import itertools
import re

_LINE = re.compile(r"\s*%%memtrack(?P<modules>\s+--modules)?\s*(#.*)?\s*")


def comment_out_memtrack(lines: list[str]) -> list[str]:
    """Let IPython run a `%%memtrack` cell as an ordinary one; the hooks do the tracking.

    So the last expression, line numbers, `await` and everything else behave exactly as they do untracked.
    """
    if not lines or not _LINE.fullmatch(lines[0]):
        return lines
    body = list(itertools.dropwhile(str.isspace, lines[1:]))
    if body and body[0].lstrip().startswith("%%"):  # a cell magic has to be on the first line
        return comment_out_memtrack(body)
    indent = body[0][: -len(body[0].lstrip())] if body else ""
    return ["# %%memtrack\n", *(line.removeprefix(indent) for line in lines[1:])]


def options_of(source: str) -> dict[str, bool] | None:
    """None if the cell does not ask for tracking."""
    lines = (line for line in source.splitlines() if line.strip())
    magics = itertools.takewhile(lambda line: line.lstrip().startswith("%%"), lines)
    match = next(filter(None, map(_LINE.fullmatch, magics)), None)
    return match and {"modules": bool(match["modules"])}


def first_line(source: str) -> str:
    lines = (line.strip() for line in source.splitlines() if line.strip() and not _LINE.fullmatch(line))
    return next(lines, "")[:60]
