"""The graph of the objects that hold memory. It knows CPython, and asks a `Reader` about the rest.

`walk` goes forward from the user's names and numbers each object that it meets. Its audit compares each
object's reference count with the references that it has seen. `backward` follows the missing ones up to a
module or a thread. `graph` turns the finished walk into answers: who reaches each buffer, and what dies if
some references are removed. `paths` writes a route through the graph as a Python expression.

Memory that has no Python object of its own is a node too, an `Allocation`. `sampling` estimates the plain
data that the walk leaves out, and `python_data` adds that to the graph. `batches` makes one node of many
small objects.

No user code may run meanwhile, so objects are read through `safe_access`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import repeat
from typing import Any, NamedTuple

from nbmem.heap.slots import Slot

# A buffer of this many bytes is worth a node, a path and a date of its own, so it is never batched.
LARGE_BUFFER = 2**20
_should_stop: ContextVar[Callable[[], bool] | None] = ContextVar("should_stop", default=None)


class Kind(Enum):
    """What sort of place holds memory. Paths are ranked in this order."""

    NAME = auto()
    LOCAL = auto()  # a variable of a function that is calling nbmem
    OUTPUT = auto()  # a result that IPython keeps, such as `Out[3]`
    TRACEBACK = auto()
    SCRIPT = auto()  # the copy of its globals that %run keeps
    THREAD = auto()
    LIBRARY = auto()
    UNDO = auto()
    CYCLE = auto()  # one that the garbage collector cannot see
    NATIVE = auto()  # references that nothing in Python accounts for


class Owner(NamedTuple):
    """A holder as the user thinks of it. One output has many roots (`Out[3]`, `_3`, `_`), but one owner."""

    kind: Kind
    name: str


USER = (Kind.NAME, Kind.LOCAL)
LEFTOVER = (Kind.OUTPUT, Kind.TRACEBACK, Kind.UNDO)  # what the safe cleanup may take
REMOVABLE = (Kind.NAME, Kind.OUTPUT, Kind.TRACEBACK)


class Entry(NamedTuple):
    """A place where a walk may start, such as a variable."""

    owner: Owner
    path: str
    slot: Slot


@dataclass(eq=False)
class Root:
    """One reference into the graph from outside it. It is made from an `Entry`."""

    owner: Owner
    path: str
    node: int
    slot: Slot | None = None


RAM, DISK = "ram", "disk"


class Parked(NamedTuple):
    """Memory that `%mempark` has moved."""

    place: str  # `RAM` or `DISK`
    home: str  # the device that it goes back to


class Extent(NamedTuple):
    """A range of memory. Those that readers report may overlap, and `host.resolve` makes buffers of them."""

    device: str
    address: int  # Where there is none, or it is unknown, `no_address` gives a number to tell buffers apart.
    nbytes: int
    own: bool  # If False, the memory may be borrowed from another object.
    certain: bool = True  # If False, the memory may outlive the object.
    # If True, a lasting weak reference to the object does no harm, and tells nbmem when it dies. Otherwise it
    # is known by its id, address and size, which a later object can share.
    watchable: bool = False
    parts: tuple[int, ...] = ()  # for a batch outside RAM, the address of each member
    mapped: int = 0  # `host.resolve` moves file-backed bytes here from `nbytes`.
    about: bool = False  # The size is an estimate or a measurement, and can change while the buffer lives.
    pool: str = ""  # who allocated it, if not the device's own allocator: `WORKERS`, or a library
    parked: Parked | None = None

    @property
    def addresses(self) -> tuple[int, ...]:
        return self.parts or (self.address,)


WORKERS = "workers"  # the `Extent.pool` of a child process's memory


def no_address(owner: object) -> int:
    """It is negative, so that no real range lies inside it."""
    return -id(owner)


@dataclass(frozen=True)
class Cut:
    """References that an action removes. `kept` nodes gain a new one."""

    roots: frozenset[Root] = frozenset()
    edges: frozenset[tuple[int, int]] = frozenset()
    kept: frozenset[int] = frozenset()

    @property
    def targets(self) -> list[int]:
        """The nodes that lose a reference."""
        return [*(root.node for root in self.roots), *(child for _, child in self.edges)]

    @staticmethod
    def of_edges(edges: Iterable[tuple[int, int]]) -> Cut:
        return Cut(edges=frozenset(edges))

    @staticmethod
    def join(*cuts: Cut) -> Cut:
        return Cut(
            frozenset(root for cut in cuts for root in cut.roots),
            frozenset(edge for cut in cuts for edge in cut.edges),
            frozenset(node for cut in cuts for node in cut.kept),
        )


class Unwalked:
    """A base for nbmem's own objects that hold the user's or allocations, and that walks must not enter."""

    __slots__ = ()


@dataclass(eq=False)
class Allocation:
    """A node for memory that is not one Python object: an Arrow buffer, a list's text, a batch's tensors."""

    noun: str  # what the table of holders calls it
    extent: Extent
    count: int = 1  # how many buffers or items it stands for
    dated_by: tuple[Any, Extent] | None = None  # It is taken to come from the same cell as this buffer.

    @staticmethod
    def at(noun: str, extent: Extent) -> Allocation:
        """The same object for the same memory, for as long as a walk or the history has it."""
        key = extent._replace(nbytes=0) if extent.about else extent
        found = _allocations.setdefault(key, Allocation(noun, extent))
        found.extent = extent
        return found


_allocations: weakref.WeakValueDictionary[Extent, Allocation] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Batch:
    """A node for many small objects. Its kids are their memory, and the nodes that they hold."""

    parent: int  # the node that it is a part of
    is_graph: bool = False  # It has autograd nodes, and what they have saved.
    places: range | None = None  # where its items are in the parent, if that is a container
    members: list[Any] = field(default_factory=list)  # those that have readers; see `Walk.plain_members`
    graph_nodes: list[Any] = field(default_factory=list)
    has_hooks: bool = False  # Its graph has saved something through hooks, which can close a cycle.
    overhead: int = 0  # the sum of its objects' `Reader.overhead`
    references: Counter[int] = field(default_factory=Counter)  # from the members, by node

    @property
    def noun(self) -> str:
        """What a path calls it."""
        return "autograd graph" if self.is_graph else "parts" if self.places is None else "items"

    @property
    def count(self) -> int:
        return len(self.places or ()) or 1


class Reader:
    """Tells the walk what a library's objects hide from the garbage collector. It runs no user code."""

    noun = "tensors"  # what the table of holders calls the buffers that `extent` gives
    effort = 1  # how long reading an object takes, compared with a tensor
    overhead = 0  # bytes that the library allocates for an object, apart from its data
    has_allocations = False
    is_graph = False  # An autograd node does not tell how many hold it.
    can_batch = False  # If True, the methods that take many objects must be written.

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        """(step in a path, child) for each reference that is held in C or C++."""
        return []

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        """What to add to the Python reference count to get the number of holders."""
        return 0

    def extent(self, obj: Any) -> Extent | None:
        """The memory that `obj` has. None if it has none, or if a child has it, as a view's base does."""
        return None

    def allocations(self, obj: Any) -> Iterable[Allocation]:
        """If `has_allocations`, the buffers that have no object of their own. See `Allocation.at`."""
        return ()

    def is_opaque(self, obj: Any) -> bool:
        """Whether it may have memory that this reader cannot see."""
        return False

    def items(self, obj: Any) -> Sequence[Any] | None:
        """The Python objects in it, if the collector is not shown them, as with an object array."""
        return None

    def shown_bytes(self, obj: Any) -> int:
        """The size that a copy would have, which for a slice is less than what it keeps alive."""
        extent = self.extent(obj)
        return extent.nbytes if extent else 0

    def start(self, obj: Any) -> int | None:
        """The address of the first element of `obj`, which for a view is inside its base."""
        return None

    def batchable(self, objects: list[Any], bases: Container[int] | None) -> list[Any]:
        """Those that the methods below can read. With `bases`, a view's base must have one of those ids."""
        return objects

    def children(self, objects: list[Any]) -> list[Any]:
        """The children in all their `hidden_edges`, and any number of None."""
        return []

    def native_holders_of_each(self, objects: list[Any]) -> Iterable[int]:
        return repeat(0)

    def memory_of(self, objects: list[Any]) -> Iterable[Allocation]:
        """All their extents, as one allocation for each device.

        That is no range, so it has `no_address`. If one cell made most of them, it made the middle one, which
        therefore dates it.
        """
        return ()

    def connected(
        self, starts: list[Any], numbered: Container[int], batched: Container[Any], most: int
    ) -> tuple[list[Any], list[Any]]:
        """If `is_graph`, up to `most` new nodes that `starts` lead to, and the other nodes where those end.

        The second list has an entry for each reference. `children` leaves out the edges between nodes.
        """
        return [], starts


def names(owners: Iterable[Owner]) -> list[str]:
    return [owner.name for owner in owners]


class Cancelled(BaseException):
    """Not an `Exception`, so that it gets past the handlers that keep one error from failing a report."""


@contextlib.contextmanager
def cancelled_if(should_stop: Callable[[], bool]) -> Iterator[None]:
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)


def checkpoint() -> None:
    should_stop = _should_stop.get()
    if should_stop and should_stop():
        raise Cancelled
