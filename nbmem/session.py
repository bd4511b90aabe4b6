"""nbmem's state in this process."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nbmem.adapters.scope import Scope
from nbmem.heap import inert
from nbmem.history import History
from nbmem.meters import cuda, host
from nbmem.meters.pressure import CHOSEN, Line, Pressure, nearest_that_kills
from nbmem.meters.workers import Workers
from nbmem.settings import Nbmem
from nbmem.wording import parse_limit

if TYPE_CHECKING:
    from nbmem.cleaning.store import UndoStore
    from nbmem.operations import Operations


class Session:
    def __init__(self) -> None:
        self.history = History()
        self.settings = Nbmem()
        self.shell: Any = None  # set while the extension is loaded
        self.before_look: Callable[[], None] = lambda: None  # lets cell tracking catch up
        self.cell: int | None = None  # the execution count of the running cell
        self.looks = self.cleanups = 0
        self.removed: dict[str, tuple[int | None, int]] = {}  # by name: the cell and the cleanup's number
        self.workers = Workers()
        self.unguarded: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        # While the extension is loaded, this turns a fault of nbmem's into one warning.
        self.guarded: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self.in_flight: dict[str, Any] = {}

    @cached_property
    def ask(self) -> Operations:
        """Most of nbmem is imported only here, when it is first asked something."""
        from nbmem.operations import Operations

        return Operations(self)

    @cached_property
    def pressure(self) -> Pressure:
        return Pressure()

    @cached_property
    def store(self) -> UndoStore:
        from nbmem.cleaning.store import UndoStore

        return UndoStore()

    @property
    def has_saved_copies(self) -> bool:
        return "store" in vars(self) and bool(self.store.stack)

    def scope(self) -> Scope:
        get_ipython = inert.loaded("IPython.core.getipython", "get_ipython")
        scope = Scope.of(self.shell or (get_ipython and get_ipython()))
        scope.extra, scope.in_flight = (
            list(self.store.entries() if self.has_saved_copies else ()),
            self.in_flight,
        )
        return scope

    def lines(self, own: int | None = None) -> list[Line]:
        """The lines at which RAM runs out, nearest first. `own` is this process's use, with its workers'."""
        setting = self.settings.guard
        chosen = (
            None if setting in ("on", "off") else parse_limit(setting, host.limit() if "%" in setting else 0)
        )
        own = host.anonymous() + self.workers.estimate(patience=0) if own is None else own
        return self.pressure.lines(own, chosen)

    def ram_left(self) -> int:
        """What nbmem's own work must fit in. A `%memguard` limit that usage is far beyond cannot be real."""
        lines = (line for line in self.lines() if line.name != CHOSEN or -line.room < line.limit // 4)
        return nearest_that_kills(lines).room

    def room(self, device: str) -> int | None:
        if device == "cpu":
            return self.lines()[0].room
        index = int(device.removeprefix("cuda:")) if device.startswith("cuda:") else -1
        counters = cuda.counters().get(index)
        return counters and cuda.properties(index)[0] - counters.allocated


session = Session()
