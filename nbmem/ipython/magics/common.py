"""What the magics share: their flags, and errors of one line."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
)

from nbmem.errors import NbmemError, suggestion
from nbmem.ipython.hooks import CellHooks

FLAGS = {
    "memclean": ("--stale", "--dry-run", "--no-undo"),
    "memundo": ("--forget",),
    "memplot": ("-o",),
    "mempanel": (),
    "memreport": (),
    "memmark": ("--since", "--rollback", "--keep"),
    "memguard": ("--hard",),
    "memfit": (),
}


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except NbmemError as error:
        raise UsageError(str(error)) from None


def parse(magic: str, line: str, takes_targets: bool = False) -> tuple[set[str], list[str]]:
    """The flags and the other words. Commas between words and a closing comment are fine."""
    words = re.sub(r"#(?!\d).*", "", line).replace(",", " ").split()  # `#2` is a finding, as displayed
    allowed = FLAGS[magic]
    for word in words:
        if word not in allowed and (word.startswith("-") or not takes_targets):
            otherwise = (
                f"It takes {', '.join(allowed)}." if allowed else f"It takes no options; see %{magic}?"
            )
            raise UsageError(f"%{magic} does not know {word}. {suggestion(word, allowed, otherwise)}")
    return set(words) & set(allowed), [word.strip("'\"") for word in words if word not in allowed]


def finding_number(word: str) -> int | None:
    digits = word.removeprefix("#")
    return int(digits) if digits.isdecimal() else None


class Family(Magics):
    shell: Any

    def __init__(self, shell: Any, hooks: CellHooks) -> None:
        super().__init__(shell)
        self.hooks = hooks
