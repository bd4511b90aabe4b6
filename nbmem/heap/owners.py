"""Who holds memory, as the user thinks of it."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    """What sort of place holds memory. Paths are ranked in this order."""

    NAME = auto()
    LOCAL = auto()  # a variable of a function that is calling nbmem
    HISTORY = auto()
    TRACEBACK = auto()
    SCRIPT = auto()  # the copy of its globals that %run keeps
    THREAD = auto()
    LIBRARY = auto()
    UNDO = auto()
    CYCLE = auto()  # one that the garbage collector cannot see
    NATIVE = auto()  # references that nothing in Python accounts for


class Owner(NamedTuple):
    """A holder as the user thinks of it. One output has many roots (`Out[3]`, `_3`, `_`), but one owner."""

    kind: Kind
    name: str
