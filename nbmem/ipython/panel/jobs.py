"""What a click asks for: plain data, so a button holds no user object."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from nbmem.records import Finding, Holder


@dataclass(frozen=True)
class Clean:
    label: str
    targets: tuple[Finding | Holder, ...]
    undo: bool = True


@dataclass(frozen=True)
class TakeBack:
    top: Hashable  # the cleanup that was on top of the undo stack when the button was shown
    label: str = "Undo"


@dataclass(frozen=True)
class Why:
    label: str
    holder: Holder


Job = Clean | TakeBack | Why
Request = Callable[[Job], None]


def free(holder: Holder) -> Clean:
    return Clean(f"Free {holder.name}", (holder,))


def identity(item: Finding | Holder) -> Hashable:
    """Stays the same while a finding or holder grows or shrinks."""
    return item.name if isinstance(item, Holder) else item._identity, item.device


def content(item: Finding | Holder) -> Hashable:
    """Changes whenever cleaning `item` would do something else, so that it then gets a new button."""
    details = item._binding if isinstance(item, Holder) else (item.action, item.safe, item.verdict)
    return identity(item), item._shown, details
