"""What is remembered between cells: plain data and weak references. `tracking` writes it, rules read it."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from nbmem.readings import Cell, Curve

if TYPE_CHECKING:
    from nbmem.names import Departure, Usage

MOST_CELLS = 10_000
_MOST_CURVES = 12
_serials = itertools.count()  # A finding can outlast a reload, so a new history must not reuse a serial.
Span = tuple[int | None, int | None]  # the first and the last of some cells


class Birth(NamedTuple):
    """The cell that made a buffer. Where tracking had to skip, it is one of `first` to `last`."""

    serial: int
    first: int | None  # None: before nbmem was loaded
    last: int | None

    @property
    def cell(self) -> int | None:
        return self.last if self.first == self.last else None


class Stamp(NamedTuple):
    address: int
    nbytes: int
    birth: Birth
    watch: weakref.ref[Any] | None


class Births:
    """Buffers' dates, by the id of the object that has the memory.

    A storage is watched through a weak reference. An array cannot be, since that would make its `resize`
    fail; it is recognised by id, address and size, and `tracking` forgets it when it goes missing.
    """

    def __init__(self) -> None:
        self.stamps: dict[int, Stamp] = {}
        self.span: Span = (None, None)  # the date for whatever is first seen now
        self.all_dated_in: int | None = None  # the cell of the last look that saw every buffer

    def stamp(
        self, obj: object, address: int, nbytes: int, watchable: bool, span: Span | None = None
    ) -> Birth:
        stamp = self.stamps.get(id(obj))
        if stamp is None or stamp[:2] != (address, nbytes):
            birth = Birth(next(_serials), *(span or self.span))
            # The callback is all C, so it cannot swallow a KeyboardInterrupt in the user's code.
            watch = weakref.ref(obj, functools.partial(self.stamps.pop, id(obj))) if watchable else None
            stamp = self.stamps[id(obj)] = Stamp(address, nbytes, birth, watch)
        return stamp.birth

    def forget_unwatched(self, ids: Iterable[int]) -> None:
        for key in list(ids):
            if (stamp := self.stamps.get(key)) and stamp.watch is None:
                del self.stamps[key]


class Surplus(NamedTuple):
    """A cell's change in RAM, imports aside, and its change in the buffers that tracking knows of."""

    cell: int | None
    gained: int
    in_buffers: int


@dataclass(eq=False, repr=False)
class History:
    """Its queues are bounded, and the rest goes with the names and buffers that it describes."""

    births: Births = field(default_factory=Births)
    cells: deque[Cell] = field(default_factory=lambda: deque(maxlen=MOST_CELLS))
    curves: deque[Curve] = field(default_factory=lambda: deque(maxlen=_MOST_CURVES))
    names: dict[str, Usage] = field(default_factory=dict)
    departures: deque[Departure] = field(default_factory=lambda: deque(maxlen=200))
    surpluses: deque[Surplus] = field(default_factory=lambda: deque(maxlen=200))
    unfinished: dict[str, Span] = field(default_factory=dict)  # when short walks had to skip part of a name
    imported: set[str] = field(default_factory=set)  # names that an `import` has bound
    tick: int = 0  # finished cells, not counting those that only asked nbmem something
    array_free_level: int | None = None  # unexplained RAM at which a search for arrays last found none

    def idle(self, name: str) -> int:
        """For how many finished cells the name has not been used."""
        usage = self.names.get(name)
        return max(0, self.tick - 1 - usage.used) if usage else 0
