"""The undo stack. Each entry is two files on disk, and references to the objects that lived on."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from nbmem import wording
from nbmem.adapters import tensors
from nbmem.adapters.inventory import Inventory
from nbmem.adapters.scope import Entry
from nbmem.cleaning import folder
from nbmem.cleaning.apply import uninterrupted
from nbmem.cleaning.plan import KEPT_FOR_UNDO, Plan, is_for_earlier_undo
from nbmem.cleaning.saving import Loader, Saver
from nbmem.cleaning.streams import Progress
from nbmem.errors import CannotSave, MemoryGuardError, NbmemError
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.slots import Slot
from nbmem.records import Undo
from nbmem.settings import Nbmem

_LONG_ENOUGH_FOR_A_BAR = 256 * wording.MIB


@dataclass
class Saved:
    files: list[IO[bytes]] = field(default_factory=list)  # kept open, so a sweep by mistake loses nothing
    kept: dict[int, Any] = field(default_factory=dict)
    serials: frozenset[int] = frozenset()  # of the buffers that `kept` leads to
    nbytes: int = 0
    continues: bool = False  # it only holds more of what the entries below it need

    def discard(self) -> None:
        self.kept.clear()
        for file in self.files:
            with contextlib.suppress(OSError):
                file.close()
            with contextlib.suppress(OSError):
                os.unlink(file.name)


def _print_progress(line: str | None) -> None:
    """None ends the bar."""
    print("\n" if line is None else f"\r{line}", end="", flush=True)


@contextlib.contextmanager
def _progress_bar(label: str, total: int, show: Callable[[str | None], None]) -> Iterator[Progress]:
    done, shown = 0, -1

    def advance(nbytes: int) -> None:
        nonlocal done, shown
        done += nbytes
        filled = min(20, 20 * done // max(1, total))
        if total >= _LONG_ENOUGH_FOR_A_BAR and filled > shown:
            shown = filled
            show(f"{label} {wording.size(total)} [{'#' * filled:<20}]")

    try:
        yield advance
        advance(total)
    finally:
        if shown >= 0:
            show(None)


class UndoStore:
    def __init__(self) -> None:
        self.stack: list[Saved] = []
        self.show_progress: Callable[[str | None], None] = _print_progress
        self._folders: dict[str, Path] = {}

    @property
    def depth(self) -> int:
        return sum(not saved.continues for saved in self.stack)

    @property
    def top(self) -> str | None:
        """Identifies the cleanup that `undo` would take back."""
        return next((saved.files[0].name for saved in reversed(self.stack) if not saved.continues), None)

    def entries(self) -> Iterator[Entry]:
        """The stack's own references, so that reports show them like anybody else's."""
        for saved in self.stack:
            for key in saved.kept:
                yield Entry(Owner(Kind.UNDO, KEPT_FOR_UNDO), KEPT_FOR_UNDO, Slot(saved.kept, key))

    def save(self, plan: Plan, inventory: Inventory, settings: Nbmem) -> Saved:
        """Write what `plan` would destroy. Raises, leaving nothing behind, if any of it cannot be written."""
        saved = Saved(continues=all(map(is_for_earlier_undo, plan.restores)))
        try:
            self._write(saved, plan, inventory, settings)
        except BaseException as error:
            saved.discard()
            if isinstance(error, KeyboardInterrupt):
                print("Interrupted while saving for undo. Nothing was removed.", file=sys.stderr)
            if not isinstance(error, Exception):
                raise
            reason = (
                str(error) if isinstance(error, NbmemError) else f"saving for undo failed ({_brief(error)})"
            )
            raise CannotSave(reason) from None
        return saved

    def _write(self, saved: Saved, plan: Plan, inventory: Inventory, settings: Nbmem) -> None:
        heap, expected = inventory.heap, inventory.heap.size(plan.saved & plan.doomed)
        taken = sum(each.nbytes for each in self.stack)
        if taken + expected > settings.undo_limit:
            raise NbmemError(
                f"saving {wording.size(expected)} would take undo past its limit of "
                f"{wording.size(settings.undo_limit)}. "
                "Raise %config Nbmem.undo_limit, or give up the older copies with %memundo --forget"
            )
        place = self._folders.get(settings.undo_folder)
        if place is None or not place.is_dir():
            place = self._folders[settings.undo_folder] = folder.create(settings.undo_folder)
        if expected > (free := shutil.disk_usage(place).free):
            raise NbmemError(
                f"saving needs {wording.size(expected)}, and {place.parent} has {wording.size(free)} free. "
                "Choose another disk with %config Nbmem.undo_folder = PATH"
            )
        for suffix in (".objects", ".data"):
            saved.files.append(tempfile.NamedTemporaryFile(dir=place, suffix=suffix, delete=False))  # noqa: SIM115
        with _progress_bar("Saving for undo", expected, self.show_progress) as advance:
            saver = Saver(saved.files[0], saved.files[1], inventory, plan.doomed, advance)
            saver.save_all(plan.restores)
        for file in saved.files:
            file.flush()
            os.fsync(file.fileno())  # a full disk may say so only now
        saved.kept, saved.nbytes = saver.kept, sum(file.tell() for file in saved.files)
        reached = heap.below(*inventory.nodes(saved.kept.values())) & heap.buffers.keys()
        saved.serials = frozenset(inventory.snapshot.births[node].serial for node in reached)

    def undo(self, namespace: dict[str, Any], room: int, unguarded: Callable[[], Any]) -> Undo:
        """The guard may stop the loading of more than there is `room` for, which loses nothing."""
        restored: list[str] = []
        while self.stack:
            saved = self.stack[-1]
            room -= saved.nbytes
            with unguarded() if room > 0 else contextlib.nullcontext():
                restores = self._load(saved)
            with uninterrupted(), unguarded():
                restored += filter(None, (restore.put_back(namespace) for restore in restores))
                self.stack.pop().discard()
            if not saved.continues:
                break
        return Undo(tuple(dict.fromkeys(restored)), remaining=self.depth)

    def _load(self, saved: Saved) -> Any:
        saved.files[0].seek(0)
        try:
            with (
                _progress_bar("Restoring", saved.nbytes, self.show_progress) as advance,
                tensors.quietly(),
                tensors.plainly(),
            ):
                return Loader(saved.files[0], saved.files[1], saved.kept, advance).load()
        except Exception as error:
            is_memory = isinstance(error, MemoryError) or "memory" in str(error).lower()
            remedy = (
                f"Free {wording.size(saved.nbytes)} with del or %memclean --no-undo, then"
                if is_memory
                else "Once that is fixed,"
            )
            raise NbmemError(
                f"Undo failed ({_brief(error)}). The saved copy is kept. {remedy} run %memundo again."
            ) from None

    def forget(self) -> Undo:
        note = (
            f"Gave up {wording.count(self.depth, 'saved cleanup')}, "
            f"{wording.size(sum(s.nbytes for s in self.stack))} on disk."
        )
        while self.stack:
            self.stack.pop().discard()
        return Undo(notes=(note,))


def _brief(error: BaseException) -> str:
    if isinstance(error, MemoryGuardError):
        return "RAM was about to run out"
    return f"{type(error).__name__}: " + str(error).partition("\n")[0][:200]
