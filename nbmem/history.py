"""What is remembered between cells: plain data and weak references. `tracking` writes it, rules read it."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmem.heap import Extent
from nbmem.records import Cell, Curve, ShownFindings

# By the id of a long container: its length, and the cells that added more than tracking could walk.
Lengths = dict[int, tuple[int, tuple[int, ...]]]
Span = tuple[int | None, int | None]  # the first and the last of some cells
MOST_CELLS = 10_000
_MOST_CURVES = 12
_serials = itertools.count()  # A finding can outlast a reload, so a new history must not reuse a serial.


@dataclass(eq=False, repr=False)
class NamedValue:
    """What a name was bound to when it was last walked."""

    identity: int
    type_name: str
    watch: weakref.ref[Any] | None
    serials: frozenset[int]  # of the buffers that it reached
    nbytes: int
    unwatched: frozenset[int]  # ids of the arrays among them
    role: str  # "model", "optimizer" or ""
    has_model: bool  # it is one, or it reaches one as a trainer does


@dataclass(eq=False, repr=False)
class NameHistory:
    """How a name has been bound and used. `bound` and `used` are ticks; see `History.tick`."""

    value: NamedValue
    bound: int
    used: int
    used_in: int | None  # `used`, as an execution count
    grew_in: list[int] = field(default_factory=list)  # the execution counts of the cells in which it grew
    bound_in: int | None = None  # `bound`, as an execution count
    joins: int = 0  # how many of the cells in `grew_in` rebuilt it with `cat` or the like
    uses_since_growth: int = 0
    is_loop_variable: bool = False
    loaded_from: bool = False  # a cell has used it together with `load_state_dict`
    from_parameters: bool = False  # the cell that bound it asked some model for its parameters
    lengths: Lengths = field(default_factory=dict)


class DroppedName(NamedTuple):
    """The user deleted or rebound a name that reached buffers."""

    name: str
    value: NamedValue
    deleted: bool  # or else rebound
    cell: int | None
    new_holders: frozenset[str]  # names that took the buffers over in that cell, or were used later in it
    in_panel: bool = False  # a button removed it, after `cell`


class Birth(NamedTuple):
    """The cell that made a buffer. Where tracking had to skip, it is one of `first` to `last`."""

    serial: int
    first: int | None  # None: before nbmem was loaded
    last: int | None

    @property
    def cell(self) -> int | None:
        return self.last if self.first == self.last else None


class Stamp(NamedTuple):
    """A `Birth`, with what is needed to tell that an object still has the same buffer."""

    address: int
    nbytes: int
    birth: Birth
    watch: weakref.ref[Any] | None


class Births:
    """The `Birth` of each buffer, by the id of the object that has the memory.

    A storage is watched through a weak reference. An array cannot be, since that would make its `resize`
    fail; it is recognised by id, address and size, and `tracking` forgets it when it goes missing.
    """

    def __init__(self) -> None:
        self.stamps: dict[int, Stamp] = {}
        self.span: Span = (None, None)  # the span given to whatever is first seen now
        self.all_dated_in: int | None = None  # the cell of the last snapshot that saw every buffer

    def stamp(self, obj: object, extent: Extent, span: Span | None) -> Birth:
        address, nbytes, watchable = extent.address, extent.nbytes, extent.watchable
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


class RamChange(NamedTuple):
    """A cell's change in RAM, imports aside, and its change in the buffers that tracking knows of."""

    cell: int | None
    gained: int
    in_buffers: int


@dataclass(eq=False, repr=False)
class History:
    """It cannot grow without limit: its queues are bounded, and other entries go with their names."""

    births: Births = field(default_factory=Births)
    cells: deque[Cell] = field(default_factory=lambda: deque(maxlen=MOST_CELLS))
    curves: deque[Curve] = field(default_factory=lambda: deque(maxlen=_MOST_CURVES))
    names: dict[str, NameHistory] = field(default_factory=dict)
    dropped_names: deque[DroppedName] = field(default_factory=lambda: deque(maxlen=200))
    ram_changes: deque[RamChange] = field(default_factory=lambda: deque(maxlen=200))
    unfinished: dict[str, Span] = field(default_factory=dict)  # by name, the cells whose scan was partial
    imported: set[str] = field(default_factory=set)  # names that an `import` has bound
    tick: int = 0  # finished cells, not counting those that only asked nbmem something
    cell: int | None = None  # the execution count of the running cell
    shown: ShownFindings = field(default_factory=ShownFindings)
    library_notes: dict[str, Any] = field(default_factory=dict)  # see `Library.unnamed_objects`

    def idle(self, name: str) -> int:
        """For how many finished cells the name has not been used."""
        usage = self.names.get(name)
        return max(0, self.tick - 1 - usage.used) if usage else 0
