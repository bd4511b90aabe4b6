"""The undo stack, which can be undone in any order. Each entry is two files, and the objects that lived on.

The files are in a private folder on a real disk, which goes when the kernel ends.
"""

from __future__ import annotations

import atexit
import contextlib
import glob
import itertools
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import psutil

from nbmem.actions import Restore
from nbmem.analysis import Snapshot
from nbmem.cleaning.plan import KEPT_FOR_UNDO, Plan, is_for_earlier_undo
from nbmem.cleaning.saving import Loader, Saver
from nbmem.cleaning.selection import Selection
from nbmem.devices.host import process
from nbmem.devices.host.systems import SYSTEM
from nbmem.errors import CannotSave, NbmemError, brief, suggestion, uninterrupted
from nbmem.heap import Entry, Kind, Owner
from nbmem.heap.slots import Slot
from nbmem.libraries import DataFile
from nbmem.libraries.torch import tensors
from nbmem.records import Undo
from nbmem.settings import Nbmem
from nbmem.wording import MIB, count, listing, size

ShowProgress = Callable[[str | None], None]  # It gets a line of text, or None when the bar ends.
_LONG_ENOUGH_FOR_A_BAR = 256 * MIB
_IN_RAM = ("tmpfs", "ramfs", "devtmpfs")
_FOLDER_NAME = r"undo-(?P<host>.*)-(?P<pid>\d+)-[^-]+"
_MARKER = ".nbmem"  # This file shows that a folder is nbmem's, and says when its process started.
_VARIABLE = re.compile(r"Out\[\d+\]|[^\W\d]\w*")  # at the start of a path
_ABANDONED_AFTER = 14 * 24 * 3600  # Another host's processes cannot be seen, so its folders go by age.


@dataclass(eq=False)
class Saved:
    """One cleanup. With no files, it removed nothing that can come back."""

    number: int = 0
    steps: tuple[str, ...] = ()
    files: list[IO[bytes]] = field(default_factory=list)  # They stay open, so deleting them loses nothing.
    kept: dict[int, Any] = field(default_factory=dict)  # the objects that stayed in memory, by id
    serials: frozenset[int] = frozenset()  # of the buffers that `kept` leads to
    references: dict[int, int] = field(default_factory=dict)  # refcounts of other large objects in `kept`
    unsaved: dict[int, str] = field(default_factory=dict)  # what in `kept` could not be written, and why
    measured: dict[int, int] = field(default_factory=dict)  # see `Saver.measured`
    nbytes: int = 0
    is_supplement: bool = False  # It is no cleanup of its own, but has more of what earlier ones need.
    has_failed: bool = False
    cell: int | None = None
    names: tuple[str, ...] = ()  # the variables and outputs that it removed, or took something out of
    serves: list[Saved] = field(default_factory=list)  # earlier ones whose `kept` objects are in its files

    def has_lost_a_holder(self) -> bool:
        """Since the last call. Only a tensor's death is reported, so this is how other things are noticed."""
        before = self.references
        self.references = {key: sys.getrefcount(self.kept[key]) for key in before.keys() & self.kept.keys()}
        return any(now < before[key] for key, now in self.references.items())

    def discard(self) -> None:
        self.kept.clear()
        self.serves.clear()
        for file in self.files:
            with contextlib.suppress(OSError):
                file.close()
            with contextlib.suppress(OSError):
                os.unlink(file.name)


def print_progress(line: str | None) -> None:
    print("\n" if line is None else f"\r{line}", end="", flush=True)


@contextlib.contextmanager
def progress_bar(label: str, total: int, show: ShowProgress) -> Iterator[Callable[[int], None]]:
    done, shown = 0, -1

    def advance(nbytes: int) -> None:
        nonlocal done, shown
        done += nbytes
        filled = min(20, 20 * done // max(1, total))
        if total >= _LONG_ENOUGH_FOR_A_BAR and filled > shown:
            shown = filled
            show(f"{label} {size(total)} [{'#' * filled:<20}]")

    try:
        yield advance
        advance(total)
    finally:
        if shown >= 0:
            show(None)


class UndoStore:
    def __init__(self) -> None:
        self.stack: list[Saved] = []
        self.cleanups = 0  # how many there have been, undoable or not
        self.removed: dict[str, tuple[int | None, int]] = {}  # by name, the cell and the cleanup's number
        self._numbers = itertools.count(1)
        self._folders: dict[str, Path] = {}

    @property
    def depth(self) -> int:
        return sum(bool(saved.files) and not saved.is_supplement for saved in self.stack)

    @property
    def top(self) -> str | None:
        """Identifies the cleanup that `undo` would take back."""
        return str(self._cleanups()[0].number) if self.depth else None

    def can_undo(self, cleanup: object) -> bool:
        """`cleanup` is an earlier `top`."""
        return any(str(saved.number) == cleanup for saved in self._cleanups())

    def _cleanups(self) -> list[Saved]:
        """Newest first."""
        return [saved for saved in reversed(self.stack) if not saved.is_supplement]

    def how_to_undo(self, name: str, number: int) -> str:
        numbers = [saved.number for saved in self._cleanups()]
        if number not in numbers:
            return "No copy was kept for undo, so run the cell that made it again."
        return f"`%memundo{'' if number == numbers[0] else ' ' + name}` brings it back."

    def entries(self) -> Iterator[Entry]:
        """The stack's own references, so that reports show them like any other holder's."""
        for saved in self.stack:
            for key in (key for key in saved.kept if key not in saved.unsaved):
                yield Entry(Owner(Kind.UNDO, KEPT_FOR_UNDO), KEPT_FOR_UNDO, Slot(saved.kept, key))

    def push(self, saved: Saved | None, plan: Plan) -> int:
        """Returns the cleanup's number. One that cannot be undone gets an entry too, so that undo says so."""
        number = next(self._numbers)
        if saved:
            self.stack.append(saved)
        if plan.is_irreversible and self.depth:
            # The number is negated so that `how_to_undo` does not offer this entry.
            self.stack.append(Saved(steps=tuple(plan.steps), number=-number))
        elif saved:
            saved.number, saved.steps = number, tuple(plan.steps)
        return number

    def recount_references(self) -> bool:
        """Whether something large that is kept for undo has lost a holder since the last call."""
        return any([saved.has_lost_a_holder() for saved in self.stack])  # noqa: C419 - each must recount

    def save(self, plan: Plan, snapshot: Snapshot, progress: ShowProgress) -> Saved:
        """Write what `plan` would destroy. Raises, leaving nothing behind, if any of it cannot be written."""
        saved = Saved(is_supplement=all(map(is_for_earlier_undo, plan.restores)))
        places = {id(restore.place()) for restore in plan.restores}
        saved.serves = [earlier for earlier in self.stack if id(earlier.kept) in places]
        labels = (
            _VARIABLE.match(restore.label) for restore in plan.restores if not is_for_earlier_undo(restore)
        )
        saved.cell, saved.names = (
            snapshot.history.cell,
            tuple(dict.fromkeys(each[0] for each in labels if each)),
        )
        try:
            self._write(saved, plan, snapshot, progress)
        except BaseException as error:
            saved.discard()
            if isinstance(error, KeyboardInterrupt):
                print("Interrupted while saving for undo. Nothing was removed.", file=sys.stderr)
            if not isinstance(error, Exception):
                raise
            if isinstance(error, NbmemError):
                raise CannotSave(str(error)) from None
            raise CannotSave(f"saving for undo failed ({brief(error)})") from None
        return saved

    def _write(self, saved: Saved, plan: Plan, snapshot: Snapshot, progress: ShowProgress) -> None:
        heap = snapshot.heap
        expected = heap.size(plan.saved & plan.dying)
        self._check_limit(expected, snapshot.settings)
        folder = self.folder_with_room(expected, snapshot.settings)
        for suffix in (".objects", ".data"):
            file: IO[bytes] = tempfile.NamedTemporaryFile(  # noqa: SIM115
                dir=folder, suffix=suffix, delete=SYSTEM.deletes_on_close
            )
            saved.files.append(file)
        selection = Selection(snapshot, plan.dying)
        with progress_bar("Saving for undo", expected, progress) as advance:
            saver = Saver(saved.files[0], DataFile(saved.files[1], advance), snapshot, selection)
            saver.save_all(plan.restores)
        plan.leave(snapshot, (heap.index[key] for key in saver.unsaved))
        if saver.unsaved and not plan.buffers and saved.files[1].tell() == 0:
            raise NbmemError(f"{next(iter(saver.unsaved.values()))}, so removing it would free nothing")
        for file in saved.files:
            file.flush()
            os.fsync(file.fileno())  # A full disk may only raise an error now.
        saved.kept, saved.unsaved, saved.measured = saver.kept, saver.unsaved, saver.measured
        saved.nbytes = sum(file.tell() for file in saved.files)
        reached = heap.below(snapshot.nodes(saved.kept.values()))
        saved.serials = frozenset(snapshot.births[node].serial for node in reached & heap.buffers.keys())
        others = Selection(snapshot, reached)
        large = (id(heap.objects[node]) for node in others.large - others.above_tensors)
        saved.references = dict.fromkeys((saved.kept.keys() & large) - saved.unsaved.keys(), 0)

    def _check_limit(self, nbytes: int, settings: Nbmem) -> None:
        if sum(each.nbytes for each in self.stack) + nbytes > settings.undo_limit:
            raise NbmemError(
                f"saving {size(nbytes)} would take undo past its limit of {size(settings.undo_limit)}. "
                "Raise %config Nbmem.undo_limit, or give up the older copies with %memundo --forget"
            )

    def folder_with_room(self, nbytes: int, settings: Nbmem) -> Path:
        """Parking uses it too."""
        folder = self._folders.get(settings.undo_folder)
        if folder is None or not folder.is_dir():
            folder = self._folders[settings.undo_folder] = create_folder(settings.undo_folder)
        if nbytes > (free := shutil.disk_usage(folder).free):
            raise NbmemError(
                f"saving needs {size(nbytes)}, and {folder.parent} has {size(free)} free. "
                "Choose another disk with %config Nbmem.undo_folder = PATH"
            )
        return folder

    def _needed_for(self, names: Sequence[str]) -> list[Saved]:
        """The latest cleanup of each name, and the later ones that have some of what those need."""
        chosen = set()
        for name in names:
            if (found := next((each for each in self._cleanups() if name in each.names), None)) is None:
                known = [name for each in self.stack for name in each.names]
                hint = suggestion(name, known, "%memundo --list shows what can come back.")
                raise NbmemError(f"No saved cleanup has removed {name}. {hint}")
            chosen.add(found)
        for saved in self.stack:
            if not chosen.isdisjoint(saved.serves):
                chosen.add(saved)
        return [saved for saved in reversed(self.stack) if saved in chosen]

    def describe(self) -> Undo:
        lines = []
        for saved in (each for each in self._cleanups() if each.files):
            where = f"cell {saved.cell}, " if saved.cell else ""
            names = ", ".join(f"`{name}`" for name in saved.names if not name.startswith("_"))
            lines.append(
                f"{names}{': ' if names else ''}{listing(saved.steps)} ({where}{size(saved.nbytes)} on disk)"
            )
        advice = ["`%memundo NAME` brings back any one of these, and `%memundo` the first."] if lines else []
        return Undo(notes=(*lines, *advice))

    def undo(
        self,
        names: Sequence[str],
        namespace: dict[str, Any],
        room: int,
        unguarded: Callable[[], Any],
        progress: ShowProgress,
        on_load: Callable[[list[tuple[object, int]]], None],
    ) -> Undo:
        """With no `names`, undo the last cleanup.

        The guard stays on while more than `room` bytes are loaded. If it stops that, nothing is lost.

        `on_load` gets the new native objects, each with the size that had been measured for the old one.
        """
        restored: list[str] = []
        failures: list[str] = []
        chosen = self._needed_for(names) if names else self.stack[::-1]
        along = (
            each for each in chosen if names and not each.is_supplement and set(names).isdisjoint(each.names)
        )
        notes = [f"{listing(each.steps)} was undone too, since it had a part of that." for each in along]
        for saved in chosen:
            if not saved.files:
                self.stack.remove(saved)
                note = f"The last cleanup ({listing(saved.steps)}) removed nothing that can come back."
                return Undo(notes=(*failures, note), remaining=self.depth)
            room -= saved.nbytes
            try:
                with unguarded() if room > 0 else contextlib.nullcontext():
                    restores, measured = self._load(saved, progress)
            except NbmemError as error:
                # Only a second failure goes on to the cleanup before, which the user may not want back.
                is_last = bool(names) or saved is self.stack[0]
                if not saved.has_failed or is_last:
                    saved.has_failed = True
                    onward = "" if is_last else " If it fails again, it goes on to the cleanup before."
                    raise NbmemError(f"{error}{onward}") from None
                failures.append(f"{listing(saved.steps) or 'An earlier cleanup'}: {error}")
                room += saved.nbytes
                continue
            with uninterrupted(), unguarded():
                restored += filter(None, (_put_back(restore, namespace) for restore in restores))
                on_load(measured)
                self.stack.remove(saved)
                saved.discard()
            if not (saved.is_supplement or names):
                break
        for name in self.removed.keys() & namespace.keys():
            del self.removed[name]
        return Undo(tuple(dict.fromkeys(restored)), (*failures, *notes), self.depth)

    def _load(self, saved: Saved, progress: ShowProgress) -> tuple[Any, list[tuple[object, int]]]:
        saved.files[0].seek(0)
        try:
            with (
                progress_bar("Restoring", saved.nbytes, progress) as advance,
                tensors.no_overrides(),
                tensors.no_inference_mode(),
            ):
                loader = Loader(saved.files[0], DataFile(saved.files[1], advance), saved.kept)
                restores = loader.load()
                return restores, [
                    (obj, saved.measured[at]) for at, obj in loader.separate.items() if at in saved.measured
                ]
        except Exception as error:
            remedy = "Once that is fixed,"
            if isinstance(error, MemoryError) or "memory" in str(error).lower():
                remedy = f"Free {size(saved.nbytes)} with del or %memclean --no-undo, then"
            message = f"Undo failed ({brief(error)}). The saved copy is kept. {remedy} run %memundo again."
            raise NbmemError(message) from None

    def forget(self) -> Undo:
        nbytes = sum(saved.nbytes for saved in self.stack)
        note = f"Gave up {count(self.depth, 'saved cleanup')}, {size(nbytes)} on disk."
        while self.stack:
            self.stack.pop().discard()
        return Undo(notes=(note,))


def _put_back(restore: Restore, namespace: dict[str, Any]) -> str | None:
    """If a container of the user's raises, the value gets a new name, and the other restores go on."""
    try:
        return restore.put_back(namespace)
    except Exception as error:
        return f"{Restore.put_back(restore, namespace)} (because {restore.label} refused it: {brief(error)})"


def _places(chosen: str) -> list[Path]:
    usual = [str(process.cache_folder()), tempfile.gettempdir(), *SYSTEM.spare_folders]
    return [Path(os.path.expanduser(place)) for place in ([chosen] if chosen else usual)]


def create_folder(chosen: str) -> Path:
    """A new folder that only the user can read, inside `chosen` or else the first usual place that works."""
    problems, prefix = [], f"undo-{socket.gethostname()}-{os.getpid()}-"
    for place in _places(chosen):
        if is_in_ram(place):
            problems.append(f"{place} is in RAM")
            continue
        try:
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=prefix, dir=place.resolve()))
            (folder / _MARKER).touch(0o600)
            (folder / _MARKER).write_text(str(process.started() or ""), encoding="ascii")
        except OSError as error:
            problems.append(f"{place}: {error.strerror}")
            continue
        atexit.register(_remove_own, folder, os.getpid())
        remove_abandoned_folders(chosen)
        return folder
    remedy = "Set one with %config Nbmem.undo_folder = PATH"
    raise NbmemError(f"there is no folder to save to ({'; '.join(problems)}). {remedy}")


def is_in_ram(path: Path) -> bool:
    real = path.resolve()
    try:
        mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    except (OSError, RuntimeError):  # The list is unknown, and most folders are on a disk.
        return False
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in _IN_RAM


def _remove_own(folder: Path, pid: int) -> None:
    if os.getpid() == pid:  # A forked worker runs the same exit handlers.
        with contextlib.suppress(OSError):
            _remove(folder)


def _remove(folder: Path) -> None:
    """Windows cannot delete a file that is in use. The marker then stays, so a later sweep tries again."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if path.name != _MARKER:
                path.unlink()
    if os.listdir(folder) == [_MARKER]:
        shutil.rmtree(folder)


def remove_abandoned_folders(chosen: str) -> None:
    """Remove the folders of kernels that were killed."""
    for folder in (place / each for place in _places(chosen) for each in glob.glob("undo-*", root_dir=place)):
        name = re.fullmatch(_FOLDER_NAME, folder.name)
        with contextlib.suppress(OSError, ValueError):
            if name and not folder.is_symlink() and (folder / _MARKER).exists():
                if name["host"] == socket.gethostname():
                    started = (folder / _MARKER).read_text(encoding="ascii")  # Version 0.1.0 left it empty.
                    is_abandoned = not process.is_running(int(name["pid"]), float(started or 0) or None)
                else:
                    is_abandoned = time.time() - folder.stat().st_mtime > _ABANDONED_AFTER
                if is_abandoned:
                    _remove(folder)
