"""Who held how much after each cell, kept up from the short walks. It feeds `%memplot`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from nbmem import lazy
from nbmem.history import Birth, Births
from nbmem.readings import NO_NAME

if TYPE_CHECKING:
    from nbmem.heap import buffers
    from nbmem.tracking.touched import Touched
else:
    buffers = lazy.Module("nbmem.heap.buffers")

_MOST_NAMES = 12


class _Held(NamedTuple):
    birth: Birth
    device: str
    address: int
    nbytes: int


class Holdings:
    def __init__(self, births: Births) -> None:
        self._births = births
        self._by_name: dict[str, dict[int, _Held]] = {}  # then by the id of the object that has the memory
        self._nameless: dict[int, _Held] = {}
        self.sizes: dict[tuple[str, str], int] = {}  # by (name, device). Replaced, never changed
        self._thinned: set[str] = set()  # names that have lost a buffer since they were last walked
        self.in_ram = 0

    def update(self, touched: Touched, gone: Collection[str]) -> None:
        walk, stamps = touched.walk, self._births.stamps
        found = {
            node: _Held(stamps[id(walk.objects[node])].birth, buffer.device, buffer.address, buffer.nbytes)
            for node, buffer in buffers.resolve(walk, {}, malloc_is_readable=False).items()
        }
        self._nameless |= {id(walk.objects[node]): held for node, held in found.items()}
        for name in {*gone, *touched.extents_of}:
            before = self._by_name.pop(name, {})
            self._nameless |= before
            self._thinned.discard(name)
            now = {id(walk.objects[node]): found[node] for node in touched.extents_of.get(name, ())}
            if name in touched.unfinished and name not in gone:
                now = before | now  # too large to walk, so take it to hold what it did
            if now:
                self._by_name[name] = now
        self._add_up()

    def has_all_it_had(self, name: str) -> bool:
        return name not in self._thinned and self._by_name.get(name, {}).keys() <= self._births.stamps.keys()

    def _add_up(self) -> None:
        """What several names share goes to the one that reaches the fewest buffers."""
        sizes: Counter[tuple[str, str]] = Counter()
        counted: set[int] = set()
        for name, held in sorted(self._by_name.items(), key=lambda pair: len(pair[1])):
            for key in held.keys() & self._nameless.keys():
                del self._nameless[key]
            self._count(name, held, counted, sizes)
        self._count(NO_NAME, self._nameless, counted, sizes)
        self.in_ram = sum(nbytes for (_, device), nbytes in sizes.items() if device == "cpu")
        self.sizes = dict(sizes.most_common(_MOST_NAMES))

    def _count(
        self, name: str, held: dict[int, _Held], counted: set[int], sizes: Counter[tuple[str, str]]
    ) -> None:
        stamps = self._births.stamps
        for key, (birth, device, address, nbytes) in list(held.items()):
            if (stamp := stamps.get(key)) is None or stamp.birth is not birth:
                del held[key]  # it has been freed
                self._thinned.add(name)
            elif address not in counted:  # by address, since a tensor can borrow an array's memory
                counted.add(address)
                sizes[name, device] += nbytes
