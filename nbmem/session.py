"""nbmem's state in this process, and what the API, the magics and the panel can ask of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from nbmem import cleaning, reports
from nbmem.analysis import Snapshot
from nbmem.analysis.scan import Purpose, Scope
from nbmem.cleaning import CleanupRequest
from nbmem.cleaning.store import ShowProgress, UndoStore, print_progress
from nbmem.devices import registry as backends
from nbmem.devices.host.limits import Ram
from nbmem.errors import Faults, NbmemError
from nbmem.guard import Guard
from nbmem.heap import safe_access
from nbmem.heap.frames import clearing_frames
from nbmem.history import History
from nbmem.libraries.registry import reading_the_heap
from nbmem.records import Cleanup, Explanation, Fit, Report, Undo
from nbmem.settings import Nbmem
from nbmem.tracking import CellTracker
from nbmem.wording import size

_UNDO_ROOM_PERCENT = 98  # An undo that needs more of the free RAM is risky, so the guard stays on for it.
_NOTABLE_LEAK_SHARE = 1 / 20  # Leaks under this share of the room barely change the batch size that fits.


class Session:
    def __init__(self) -> None:
        self.store = UndoStore()  # It outlasts a reload, so that `%reload_ext` never costs the user an undo.
        self.in_flight: dict[str, Any] = {}  # See `Scope`.
        self.snapshots_taken = 0
        self.guard: Guard | None = None
        self.reset(None, Nbmem())

    def reset(self, shell: Any, settings: Nbmem) -> None:
        """Start a new history, in a notebook or with no `shell` in a script."""
        if self.guard:
            with self.faults.contained(self.guard.job):
                self.guard.close()
        self.shell, self.settings = shell, settings
        self.history, self.ram = History(), Ram(settings)
        self.faults: Faults = Faults(in_notebook=shell is not None)
        self.tracker, self.guard = CellTracker(self.history, self.ram), None
        if shell is not None:
            with self.faults.contained("load"):
                self.guard = Guard(shell, settings, self.ram, self.history, self.faults, self.scope)

    def scope(self) -> Scope:
        get_ipython = safe_access.loaded("IPython.core.getipython", "get_ipython")
        shell = self.shell or (get_ipython and get_ipython())
        return Scope.of(shell, list(self.store.entries()), self.in_flight, self.history.births.measured)

    def unguarded(self) -> AbstractContextManager[None]:
        """Pause the guard: near the RAM limit, the user needs nbmem's own work in order to free memory."""
        return self.guard.paused_for_nbmem() if self.guard else contextlib.nullcontext()

    def catch_up(self) -> None:
        """Record what the running cell has done so far."""
        if self.shell is not None:
            with self.faults.contained("date new buffers"):
                self.tracker.catch_up(self.scope())

    @contextlib.contextmanager
    def snapshot(self, purpose: Purpose = Purpose()) -> Iterator[Snapshot]:  # noqa: B008 - it is immutable
        """Inside the block, bind nothing that refers to live objects: hand the snapshot to a function."""
        with self.unguarded():
            self.catch_up()
            self.snapshots_taken += 1
            with clearing_frames(), reading_the_heap():
                snapshot = Snapshot(self.scope(), self.history, self.settings, self.ram, purpose)
                with contextlib.closing(snapshot):
                    yield snapshot

    def report(self) -> Report:
        with self.snapshot() as snapshot:
            return reports.report(snapshot)

    def why(self, subject: list[object], title: str = "", own_references: int = 0) -> Explanation:
        if small := reports.why_small_value(subject[0], title):
            return small
        with self.snapshot(Purpose(subject=subject, own_references=own_references)) as snapshot:
            return reports.why_subject(snapshot, title)

    def cleanup(self, request: CleanupRequest, progress: ShowProgress = print_progress) -> Cleanup:
        """`%memclean`. The snapshot holds every object, so what was freed is measured after it is closed."""
        before = backends.usage()
        outcome: cleaning.Started | Purpose = Purpose(to_remove=request.names_to_remove(), saves=request.undo)
        while isinstance(outcome, Purpose):
            with self.snapshot(outcome) as snapshot:
                outcome = cleaning.start(snapshot, self.store, request, progress)
        return outcome.finish(self.store, before)

    def release_undo_leftovers(self) -> None:
        """After a cell: if it dropped something that undo refers to, move that to disk as well."""
        if not self.store.stack:
            return
        dropped = (each for each in self.history.dropped_names if each.cell == self.history.cell)
        serials = {n for each in dropped if each.deleted or each.value.role for n in each.value.serials}
        if self.store.recount_references() or any(serials & saved.serials for saved in self.store.stack):
            with contextlib.suppress(NbmemError):  # Then it stays in memory, and `%memreport` says so.
                with self.snapshot(Purpose(batches=False, to_remove=())) as snapshot:
                    has_moved = cleaning.move_undo_leftovers_to_disk(snapshot, self.store)
                if has_moved:
                    cleaning.collect()
                self.store.recount_references()

    def undo(self, names: Sequence[str] = (), progress: ShowProgress = print_progress) -> Undo:
        with clearing_frames():
            room = self.ram.limits()[0].room * _UNDO_ROOM_PERCENT // 100
            return self.store.undo(
                names, self.scope().namespace, room, self.unguarded, progress, self.tracker.note_undo
            )

    def fit(
        self, step: Callable[[int], object], name: str, namespace: dict[str, Any], roots: list[object]
    ) -> Fit:
        from nbmem import fitting  # It imports torch.

        cleaning.collect()
        found = fitting.fit(step, name, namespace, roots, self.ram, self.settings.undo_folder, self.unguarded)
        safe = (each for each in self.report().findings if each.safe and each.verdict != "cache")
        leaked = sum(each.bytes for each in safe if each.device == found.device)
        if leaked <= _NOTABLE_LEAK_SHARE * found.room:
            return found
        note = f"`%memclean` would free another {size(leaked)}. Run it, and ask again for a larger answer."
        return replace(found, notes=(note, *found.notes))


session = Session()
