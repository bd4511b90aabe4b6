"""The words that the heap is described in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from nbmem.heap.owners import Owner
from nbmem.heap.slots import Slot


@dataclass(eq=False)
class Root:
    """One reference into the graph from outside it."""

    owner: Owner
    path: str
    node: int
    slot: Slot | None = None


class Extent(NamedTuple):
    """The memory that one object says it has."""

    device: str
    address: int
    nbytes: int
    own: bool  # False: it may be borrowed from another object
    certain: bool = True  # False: the memory may outlive the object
    watchable: bool = False  # a lasting weak reference to the object does no harm


class Buffer(NamedTuple):
    """One allocation. File-backed bytes are in `mapped`, and not in `nbytes`."""

    device: str
    address: int
    nbytes: int
    mapped: int
    certain: bool


@dataclass(frozen=True)
class Cut:
    """References that an action removes. `kept` nodes gain a new one."""

    roots: frozenset[Root] = frozenset()
    edges: frozenset[tuple[int, int]] = frozenset()
    kept: frozenset[int] = frozenset()

    @staticmethod
    def join(*cuts: Cut) -> Cut:
        return Cut(
            frozenset(root for cut in cuts for root in cut.roots),
            frozenset(edge for cut in cuts for edge in cut.edges),
            frozenset(node for cut in cuts for node in cut.kept),
        )


class Unwalked:
    """A base for nbmem's own objects that hold the user's, and that walks must not enter."""

    __slots__ = ()


@dataclass(eq=False)
class Crowd:
    """Stands in the graph for many buffers that can only die together."""

    title: str
    extent: Extent
    count: int
    members: list[Any]
    eldest: tuple[Any, Extent]  # the one whose date they all get
    addresses: tuple[int, ...]  # of each buffer, on a GPU


class Reader:
    """Tells the walk what a library's objects hide from the garbage collector. It runs no user code."""

    effort = 1  # how long reading an object takes, compared with a tensor

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        """(step in a path, child) for each reference that is held in C or C++."""
        return []

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        """What to add to the Python reference count to get the number of holders."""
        return 0

    def extent(self, obj: Any) -> Extent | None:
        return None

    def start(self, obj: Any) -> int | None:
        """The address of the first element that `obj` shows."""
        return None


class CrowdReader(Reader):
    def extent(self, obj: Crowd) -> Extent:
        return obj.extent
