"""Puts an explanation under an out-of-memory error."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from nbmem import lazy
from nbmem.ipython.watcher import Watcher
from nbmem.session import Session

if TYPE_CHECKING:
    from nbmem import render
    from nbmem.shortage import request
else:
    render = lazy.Module("nbmem.render")
    request = lazy.Module("nbmem.shortage.request")


class Aftermath(Watcher):
    job = "explain the out-of-memory error"

    def __init__(self, session: Session) -> None:
        self._session = session
        self._last: tuple[int, str, int] | None = (
            None  # the last such error's id and device, and what it holds
        )
        self._cleanups = 0  # as the cell started

    def cell_started(self, cell: int | None, source: str) -> None:
        if self._last and self._last[0] != id(getattr(sys, "last_value", None)):
            self._last = None  # it has been cleaned up or replaced
        self._cleanups = self._session.cleanups

    def cell_ended(self, result: Any) -> None:
        wanted = request.behind(result.error_in_exec) if result and result.error_in_exec is not None else None
        if wanted is None:
            return
        _, device, held = self._last or (0, "", 0)
        was_held = device == wanted.device and self._cleanups == self._session.cleanups
        explanation = self._session.ask.explain_shortage(wanted, held if was_held else 0)
        if explanation:
            self._last = id(result.error_in_exec), wanted.device, explanation._in_traceback
            render.show(explanation)
