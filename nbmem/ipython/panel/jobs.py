"""What a click asks for: plain data, so a button holds no user object."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from nbmem.records import Finding, Holder


@dataclass(frozen=True)
class Clean:
    label: str
    targets: tuple[Finding | Holder, ...]
    undo: bool = True


@dataclass(frozen=True)
class TakeBack:
    top: str | None  # the cleanup that was on top of the undo stack when the button was shown
    label: str = "Undo"


@dataclass(frozen=True)
class Why:
    label: str
    holder: Holder


Job = Clean | TakeBack | Why
Request = Callable[[Job], None]
