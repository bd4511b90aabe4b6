"""What is remembered between cells: plain data and weak references. `tracking` writes it, rules read it."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmem.heap import Allocation, Extent, Unwalked
from nbmem.records import Cell, Curve, ShownFindings
from nbmem.thresholds import IDLE_CELLS, RAM_PER_EARLIER_IMPORT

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
    unwatched: frozenset[int]  # ids of those whose death nothing reports, and of what holds an estimate
    role: str  # "model", "optimizer" or ""
    has_model: bool  # it is one, or it reaches one as a trainer does
    estimate: tuple[Allocation, Birth] | None = None  # that of its own Python data, if it is a container
    opaque: frozenset[int] = frozenset()  # ids of the objects in it that nbmem cannot look into


@dataclass(eq=False, repr=False)
class NameHistory:
    """How a name has been bound and used. `bound` and `used` are ticks; see `History.tick`."""

    value: NamedValue
    bound: int
    used: int
    used_in: int | None  # `used`, as an execution count
    grew_in: list[int] = field(default_factory=list)  # the execution counts of the cells in which it grew
    bound_in: int | None = None  # `bound`, as an execution count
    # By the path of a part near its surface: that part's length, and in how many of `grew_in` it got longer.
    parts: dict[str, tuple[int, int]] = field(default_factory=dict)
    uses_since_growth: int = 0
    is_loop_variable: bool = False
    copy_of: tuple[str, int | None] | None = (
        None  # a model's name, and the cell after which the two were equal
    )
    bound_beside_a_drop: bool = False  # The cell that bound it may have made a model and dropped it again.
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
    allocation: Allocation | None = None  # Keeping it keeps its id.


class Births:
    """The `Birth` of each buffer, by the id of the object that has the memory.

    A storage is watched through a weak reference. An array cannot be, since that would make its `resize`
    fail; it is recognised by id, address and size, and `tracking` forgets it when it goes missing.
    The same goes for an `Allocation`.
    """

    def __init__(self) -> None:
        self.stamps: dict[int, Stamp] = {}
        self.span: Span = (None, None)  # the span given to whatever is first seen now
        self.all_dated_in: int | None = None  # the cell of the last snapshot that saw every buffer
        self.estimated: dict[int, Allocation] = {}  # by the id of a container; see `heap.python_data`
        # By the id of an opaque object; see `tracking.opaque`.
        self.measured: dict[int, list[Allocation]] = {}

    def stamp(self, obj: object, extent: Extent, span: Span | None) -> Birth:
        address, nbytes, watchable = extent.address, extent.nbytes, extent.watchable
        stamp = self.stamps.get(id(obj))
        if stamp is not None and extent.about and stamp.address == address:
            stamp = self.stamps[id(obj)] = stamp._replace(nbytes=nbytes)
        elif stamp is None or stamp[:2] != (address, nbytes):
            birth = Birth(next(_serials), *(span or self.span))
            # The callback is all C, so it cannot swallow a KeyboardInterrupt in the user's code.
            watch = weakref.ref(obj, functools.partial(self.stamps.pop, id(obj))) if watchable else None
            stamp = self.stamps[id(obj)] = Stamp(
                address, nbytes, birth, watch, obj if type(obj) is Allocation else None
            )
        return stamp.birth

    def pass_on(self, old: object, new: object, extent: Extent) -> None:
        """`new` has the bytes of `old` in another place, so it is no newer."""
        if earlier := self.stamps.get(id(old)):
            self.stamp(new, extent, None)
            self.stamps[id(new)] = self.stamps[id(new)]._replace(birth=earlier.birth)

    def forget_unwatched(self, ids: Iterable[int]) -> None:
        for key in list(ids):
            if (stamp := self.stamps.get(key)) and stamp.watch is None:
                del self.stamps[key]
            self.estimated.pop(key, None)
            self.measured.pop(key, None)

    def forget_all_but(self, ids: Iterable[int]) -> None:
        """`ids` are those of all that is still alive."""
        gone = {*self.estimated, *self.measured, *self.stamps}
        gone.difference_update(ids)
        self.forget_unwatched((self.estimated.keys() | self.measured.keys()) & gone)
        self.forget_unwatched(gone - set(map(id, self.estimated.values())))

    def age(self, obj: object) -> float:
        """Older buffers get lower numbers."""
        return stamp.birth.serial if (stamp := self.stamps.get(id(obj))) else math.inf


class RamChange(NamedTuple):
    """A cell's change in RAM, imports aside, and its change in the buffers that tracking knows of."""

    cell: int | None
    gained: int
    in_buffers: int


@dataclass(eq=False, repr=False)
class History(Unwalked):
    """It cannot grow without limit: its queues are bounded, and other entries go with their names."""

    births: Births = field(default_factory=Births)
    cells: deque[Cell] = field(default_factory=lambda: deque(maxlen=MOST_CELLS))
    curves: deque[Curve] = field(default_factory=lambda: deque(maxlen=_MOST_CURVES))
    names: dict[str, NameHistory] = field(default_factory=dict)
    dropped_names: deque[DroppedName] = field(default_factory=lambda: deque(maxlen=200))
    ram_changes: deque[RamChange] = field(default_factory=lambda: deque(maxlen=200))
    in_imports: int | None = None  # the RAM that the interpreter and imports have taken
    unfinished: dict[str, Span] = field(default_factory=dict)  # by name, the cells whose scan was partial
    imported: set[str] = field(default_factory=set)  # names that an `import` has bound
    tick: int = 0  # finished cells, not counting those that only asked nbmem something
    cell: int | None = None  # the execution count of the running cell
    latest_work: deque[int] = field(default_factory=lambda: deque(maxlen=IDLE_CELLS))  # the last ticks' cells
    touched: frozenset[str] = frozenset()  # the names that the latest cell's code mentions
    overwritten: frozenset[str] = frozenset()  # those of them that it assigns without reading them first
    rebound: frozenset[str] = frozenset()  # the names to which that cell has given a new value
    # By the id of an optimizer: the cell of its last step, and a reference that removes the entry with it.
    _steps: dict[int, tuple[int, weakref.ref[Any]]] = field(default_factory=dict)
    shown: ShownFindings = field(default_factory=ShownFindings)
    library_notes: dict[str, Any] = field(default_factory=dict)  # see `Library.unnamed_objects`

    def imported_bytes(self) -> int:
        """`in_imports`, or an estimate where nothing has measured it, as in a script."""
        return RAM_PER_EARLIER_IMPORT * len(sys.modules) if self.in_imports is None else self.in_imports

    def end_work(self) -> None:
        """A cell that did more than ask nbmem something has ended."""
        self.tick += 1
        self.latest_work.append(self.cell or 0)

    def note_step(self, optimizer: object) -> None:
        """It runs inside the user's training loop, on any thread."""
        if (cell := self.cell) and cell != self.stepped_in(optimizer):
            forget = functools.partial(self._steps.pop, id(optimizer))
            self._steps[id(optimizer)] = cell, weakref.ref(optimizer, forget)

    def stepped_in(self, optimizer: object) -> int:
        """The cell of its last step, or zero."""
        return self._steps.get(id(optimizer), (0,))[0]

    def dropped_in_vain(self, least: int) -> list[DroppedName]:
        """The names that the running cell has dropped, though most of their buffers are still here."""
        recent = [
            each for each in self.dropped_names if each.cell == self.cell and each.value.nbytes >= least
        ]
        stamps = list(self.births.stamps.values()) if recent else []
        found = {}
        for dropped in recent:
            left, now = dropped.value.serials, self.names.get(dropped.name)
            if now and not dropped.deleted:
                new = (each for each in stamps if each.birth.serial in now.value.serials)
                # A name that only moves on to other old data, as in a loop, was not meant to free anything.
                if now.is_loop_variable or all(each.birth.last != self.cell for each in new):
                    continue
                left -= now.value.serials
            if 2 * sum(each.nbytes for each in stamps if each.birth.serial in left) > dropped.value.nbytes:
                found[dropped.value.serials] = dropped
        return sorted(found.values(), key=lambda each: -each.value.nbytes)

    def ids_of_dropped(self) -> set[int]:
        """The ids of the dropped names' values and of their buffers. Other objects may have some by now."""
        serials = set[int]().union(*(each.value.serials for each in self.dropped_names))
        stamps = list(self.births.stamps.items()) if serials else []
        buffers = (key for key, stamp in stamps if stamp.birth.serial in serials)
        return {*(each.value.identity for each in self.dropped_names), *buffers}

    def is_long_ago(self, cell: int | None) -> bool:
        """Whether `IDLE_CELLS` cells have done some work since then."""
        return len(self.latest_work) == IDLE_CELLS and self.latest_work[0] > (cell or 0)

    def idle(self, name: str) -> int:
        """For how many finished cells the name has not been used."""
        usage = self.names.get(name)
        return max(0, self.tick - 1 - usage.used) if usage else 0
