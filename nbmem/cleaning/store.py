"""The undo stack. Each entry is two files on disk, and references to the objects that lived on."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from nbmem import wording
from nbmem.actions.restores import Restore
from nbmem.adapters import tensors
from nbmem.adapters.scope import Entry
from nbmem.cleaning import folder
from nbmem.cleaning.apply import uninterrupted
from nbmem.cleaning.plan import KEPT_FOR_UNDO, Plan, is_for_earlier_undo
from nbmem.cleaning.saving import Loader, Saver
from nbmem.cleaning.selection import Selection
from nbmem.cleaning.streams import Progress
from nbmem.errors import CannotSave, NbmemError, brief
from nbmem.findings.evidence import Evidence
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.slots import Slot
from nbmem.records import Undo
from nbmem.settings import Nbmem

_LONG_ENOUGH_FOR_A_BAR = 256 * wording.MIB


@dataclass(eq=False)
class Saved:
    """One cleanup. With no files, it removed nothing that can come back."""

    number: int = 0
    steps: tuple[str, ...] = ()
    files: list[IO[bytes]] = field(default_factory=list)  # kept open, so a sweep by mistake loses nothing
    kept: dict[int, Any] = field(default_factory=dict)
    serials: frozenset[int] = frozenset()  # of the buffers that `kept` leads to
    references: dict[int, int] = field(default_factory=dict)  # counts, for other large things in `kept`
    unsaved: dict[int, str] = field(
        default_factory=dict
    )  # what is in `kept` as it cannot be written, and why
    nbytes: int = 0
    continues: bool = False  # it only holds more of what the entries below it need
    has_failed: bool = False

    def has_lost_a_holder(self) -> bool:
        """Since the last call. Tracking only follows buffers, so this is how other things are noticed."""
        before = self.references
        self.references = {key: sys.getrefcount(self.kept[key]) for key in before.keys() & self.kept.keys()}
        return any(count < before[key] for key, count in self.references.items())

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
        self._numbers = itertools.count(1)
        self._folders: dict[str, Path] = {}

    @property
    def depth(self) -> int:
        return sum(bool(saved.files) and not saved.continues for saved in self.stack)

    @property
    def top(self) -> str | None:
        """Identifies the cleanup that `undo` would take back."""
        return str(self._cleanups()[0].number) if self.depth else None

    def _cleanups(self) -> list[Saved]:
        """Newest first."""
        return [saved for saved in reversed(self.stack) if not saved.continues]

    def how_to_undo(self, number: int) -> str:
        numbers = [saved.number for saved in self._cleanups()]
        if number not in numbers:
            return "No copy was kept for undo, so run the cell that made it again."
        times = numbers.index(number) + 1
        return (
            "`%memundo` brings it back." if times == 1 else f"Run `%memundo` {times} times to bring it back."
        )

    def entries(self) -> Iterator[Entry]:
        """The stack's own references, so that reports show them like anybody else's."""
        for saved in self.stack:
            for key in (key for key in saved.kept if key not in saved.unsaved):
                yield Entry(Owner(Kind.UNDO, KEPT_FOR_UNDO), KEPT_FOR_UNDO, Slot(saved.kept, key))

    def push(self, saved: Saved | None, plan: Plan) -> int:
        """Returns the cleanup's number. One that cannot be undone gets an entry too, so that undo says so."""
        number = next(self._numbers)
        self.stack += filter(None, [saved])
        if plan.is_irreversible and self.depth:
            self.stack.append(Saved(steps=tuple(plan.steps), number=-number))
        elif saved:
            saved.number, saved.steps = number, tuple(plan.steps)
        return number

    def count_holders(self) -> bool:
        """Whether something large that is kept for undo has lost a holder since the last call."""
        return any([saved.has_lost_a_holder() for saved in self.stack])  # noqa: C419 - each must count anew

    def save(self, plan: Plan, evidence: Evidence, settings: Nbmem, room: Callable[[], int]) -> Saved:
        """Write what `plan` would destroy. Raises, leaving nothing behind, if any of it cannot be written."""
        saved = Saved(continues=all(map(is_for_earlier_undo, plan.restores)))
        try:
            self._write(saved, plan, evidence, settings, room)
        except BaseException as error:
            saved.discard()
            if isinstance(error, KeyboardInterrupt):
                print("Interrupted while saving for undo. Nothing was removed.", file=sys.stderr)
            if not isinstance(error, Exception):
                raise
            reason = (
                str(error) if isinstance(error, NbmemError) else f"saving for undo failed ({brief(error)})"
            )
            raise CannotSave(reason) from None
        return saved

    def _write(
        self, saved: Saved, plan: Plan, evidence: Evidence, settings: Nbmem, room: Callable[[], int]
    ) -> None:
        heap, expected = evidence.heap, evidence.heap.size(plan.saved & plan.doomed)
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
        chosen = Selection(evidence, plan.doomed)
        with _progress_bar("Saving for undo", expected, self.show_progress) as advance:
            saver = Saver(
                saved.files[0],
                saved.files[1],
                evidence,
                chosen,
                advance,
                room,
            )
            saver.save_all(plan.restores)
        if saver.unsaved and not plan.buffers and saved.files[1].tell() == 0:
            raise NbmemError(f"{next(iter(saver.unsaved.values()))}, so removing it would free nothing")
        for file in saved.files:
            file.flush()
            os.fsync(file.fileno())  # a full disk may say so only now
        saved.kept, saved.nbytes = saver.kept, sum(file.tell() for file in saved.files)
        saved.unsaved = saver.unsaved
        reached = heap.below(*evidence.nodes(saved.kept.values()))
        saved.serials = frozenset(
            evidence.snapshot.births[node].serial for node in reached & heap.buffers.keys()
        )
        others = Selection(evidence, reached)
        large = (id(heap.objects[node]) for node in others.large - others.above_buffers)
        saved.references = dict.fromkeys((saved.kept.keys() & large) - saved.unsaved.keys(), 0)

    def undo(self, namespace: dict[str, Any], room: int, unguarded: Callable[[], Any]) -> Undo:
        """The guard may stop the loading of more than there is `room` for, which loses nothing."""
        restored: list[str] = []
        failures: list[str] = []
        for saved in self.stack[::-1]:
            if not saved.files:
                self.stack.remove(saved)
                note = (
                    f"The last cleanup ({wording.listing(saved.steps)}) removed nothing that can come back."
                )
                return Undo(notes=(*failures, note), remaining=self.depth)
            room -= saved.nbytes
            try:
                with unguarded() if room > 0 else contextlib.nullcontext():
                    restores = self._load(saved)
            except NbmemError as error:
                # Only a second failure goes on to the cleanup before, which the user may not want back.
                if not saved.has_failed or saved is self.stack[0]:
                    saved.has_failed = True
                    onward = (
                        ""
                        if saved is self.stack[0]
                        else " If it fails again, it goes on to the cleanup before."
                    )
                    raise NbmemError(f"{error}{onward}") from None
                failures.append(f"{wording.listing(saved.steps) or 'An earlier cleanup'}: {error}")
                room += saved.nbytes
                continue
            with uninterrupted(), unguarded():
                restored += filter(None, (_put_back(restore, namespace) for restore in restores))
                self.stack.remove(saved)
                saved.discard()
            if not saved.continues:
                break
        return Undo(tuple(dict.fromkeys(restored)), tuple(failures), self.depth)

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
                f"Undo failed ({brief(error)}). The saved copy is kept. {remedy} run %memundo again."
            ) from None

    def forget(self) -> Undo:
        note = (
            f"Gave up {wording.count(self.depth, 'saved cleanup')}, "
            f"{wording.size(sum(s.nbytes for s in self.stack))} on disk."
        )
        while self.stack:
            self.stack.pop().discard()
        return Undo(notes=(note,))


def _put_back(restore: Restore, namespace: dict[str, Any]) -> str | None:
    """A container of the user's can refuse, and that must not cost the rest."""
    try:
        return restore.put_back(namespace)
    except Exception as error:
        return f"{Restore.put_back(restore, namespace)} (because {restore.label} refused it: {brief(error)})"
