"""Explains a NameError on a name that a cleanup removed."""

from __future__ import annotations

import sys
from typing import Any

from nbmem.ipython.watcher import Watcher
from nbmem.session import Session


class RemovedNames(Watcher):
    job = "explain the NameError"

    def __init__(self, session: Session, shell: Any) -> None:
        self._session, self._shell = session, shell

    def cell_ended(self, result: Any) -> None:
        removed = self._session.removed
        for name in removed.keys() & self._shell.user_ns.keys():
            del removed[name]
        error = result.error_in_exec if result else None
        if type(error) is NameError and error.name in removed:
            cell, number = removed[error.name]
            where = f" in cell {cell}" if cell else ""
            remedy = self._session.store.how_to_undo(number)
            print(f"nbmem: a cleanup{where} removed `{error.name}`. {remedy}", file=sys.stderr)
