"""A scope across cells."""

from __future__ import annotations

import time
from collections.abc import Iterable

from nbmem.errors import NbmemError
from nbmem.hunt import scopes
from nbmem.readings import ByName, Cell
from nbmem.records import Cleanup, Tracked
from nbmem.session import Session
from nbmem.tracking import gauge


def as_names(keep: str | Iterable[str]) -> tuple[str, ...]:
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if not all(type(name) is str for name in names):
        del keep, names  # or the traceback would hold them
        raise NbmemError("keep takes the names of variables. Quote them: keep=['model'].")
    return names


class Mark:
    """A moment to compare with, or to roll back to. It holds none of your objects."""

    def __init__(self, session: Session) -> None:
        self._session, self._history = session, session.history
        self._baseline = session.ask.start_tracking()
        self._baseline.gauge.stop()
        self._variables = scopes.variables(session.scope())
        self._levels, self._started = gauge.levels(), time.perf_counter()
        self._cell = session.cell

    def __repr__(self) -> str:
        return f"<nbmem mark{f' from cell {self._cell}' if self._cell else ''}>"

    def since(self) -> Tracked:
        """What was made since the mark and still lives, with any new findings."""
        if self._history is not self._session.history:
            raise NbmemError(
                "nbmem was reloaded since this mark, and no longer knows what is new. Set another."
            )
        now = gauge.levels()
        start = {device: self._levels.get(device, 0) for device in now}
        change = ByName({device: now[device] - start[device] for device in now})
        later = [each for each in self._history.cells if (each.cell or 0) > (self._cell or 0)]
        peak = {
            device: max(
                0,
                change[device],
                *(c.start[device] + c.peak[device] - start[device] for c in later if device in c.peak),
            )
            for device in now
        }
        run = Cell(None, time.perf_counter() - self._started, ByName(start), change, ByName(peak), tuple(now))
        return self._session.ask.finish_tracking(self._baseline, run)

    def rollback(self, keep: str | Iterable[str] = ()) -> Cleanup:
        """Remove the variables that were created since, with undo. Earlier ones keep their present values."""
        self._session.before_look()
        names = scopes.created(
            self._session.scope(), self._variables, self._session.history.imported, as_names(keep)
        )
        if not names:
            return Cleanup(
                (), ByName(), ByName(), ByName(), ByName(), ("No variable is newer than the mark.",)
            )
        return self._session.ask.cleanup(names, stale=False, dry_run=False, undo=True)
