"""The jobs that clicks ask for. A job is plain data, so a button holds no object of the user's."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from nbmem import wording
from nbmem.records import Finding, Holder


@dataclass(frozen=True)
class Clean:
    label: str
    targets: tuple[Finding | Holder, ...]
    undo: bool = True


@dataclass(frozen=True)
class UndoJob:
    top: Hashable  # the cleanup that was on top of the undo stack when the button was shown
    label: str = "Undo"


@dataclass(frozen=True)
class Why:
    label: str
    holder: Holder


@dataclass(frozen=True)
class Park:
    label: str
    name: str
    disk: bool


@dataclass(frozen=True)
class Wake:
    label: str
    name: str


Job = Clean | UndoJob | Why | Park | Wake


def park(name: str, device: str) -> Park:
    """What is in RAM can only go to disk."""
    return Park(f"Park {name}{' on disk' if device == 'cpu' else ''}", name, disk=device == "cpu")


def free(holder: Holder) -> Clean:
    return Clean(f"Free {wording.listing(holder._names, 6)}", (holder,))


def identity(item: Finding | Holder) -> Hashable:
    """Stays the same while a finding or holder grows or shrinks."""
    return item.name if isinstance(item, Holder) else item._identity, item.device


def version(item: Finding | Holder) -> Hashable:
    """Changes whenever cleaning `item` would do something else, so that it then gets a new button."""
    if isinstance(item, Finding):
        return identity(item), item._shown, item.actions, item.safe, item.verdict
    return identity(item), item._shown, item._binding, item.parked, tuple(map(version, item._with))
