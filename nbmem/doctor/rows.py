"""What the experiment tells the process that started it: one line of JSON for each fact or comparison."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

OK, MISMATCH, FAILED = "ok", "MISMATCH", "FAILED"
UNKNOWN = "unknown"  # nbmem says that it does not know.
UNCHECKED = "unchecked"  # There is no independent figure, or no room for the experiment.


class Row(NamedTuple):
    """A comparison on a device. With no `device` it is a fact about the machine, and only has a `note`."""

    device: str
    figure: str
    verdict: str = ""
    ours: int | None = None
    theirs: int | None = None
    source: str = ""  # of `theirs`
    note: str = ""


def append(file: Path, row: Row) -> None:
    """Each row is written at once, so that a crash loses none of those before it."""
    with file.open("a", encoding="ascii") as lines:
        print(json.dumps(row), file=lines)


def read(file: Path) -> list[Row]:
    *whole_lines, _ = file.read_text(encoding="ascii").split("\n")
    return [Row(*json.loads(line)) for line in whole_lines]
