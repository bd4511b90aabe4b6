"""Who held how much after each cell, kept up from the short walks. It feeds `%memplot`."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import compress
from typing import TYPE_CHECKING, NamedTuple

from nbmem import lazy
from nbmem.history import Births, Stamp
from nbmem.readings import NO_NAME

if TYPE_CHECKING:
    from nbmem.heap import buffers
    from nbmem.tracking.touched import Touched
else:
    buffers = lazy.Module("nbmem.heap.buffers")

_MOST_NAMES = 12


class _Share(NamedTuple):
    keys: set[int]  # ids of the objects that have the memory
    sizes: dict[str, dict[int, int]]  # by device, then by address: a tensor can borrow an array's memory


class Holdings:
    """Each cell goes over all known buffers, so it does that in set operations and not in loops."""

    def __init__(self, births: Births) -> None:
        self._births = births
        self._stamps: dict[int, Stamp] = {}  # as they were when last walked
        self._places: dict[int, tuple[str, int, int]] = {}  # device, address and bytes
        self._by_name: dict[str, _Share] = {}
        self._thinned: set[str] = set()  # names that have lost a buffer since they were last walked
        self.sizes: dict[tuple[str, str], int] = {}  # by (name, device). Replaced, never changed
        self.in_ram = 0

    def drop_freed(self) -> list[Stamp]:
        """Forget the buffers that have gone, and return them."""
        known = self._stamps
        now = map(self._births.stamps.get, known)
        freed = set(compress(known, map(operator.is_not, now, known.values())))
        for name, share in self._by_name.items() if freed else ():
            if not freed.isdisjoint(share.keys):
                self._by_name[name] = self._share(share.keys - freed)
                self._thinned.add(name)
        for key in freed:
            del self._places[key]
        return list(map(known.pop, freed))

    def has_all_it_had(self, name: str) -> bool:
        return name not in self._thinned

    def keys_of(self, name: str) -> Collection[int]:
        return self._by_name[name].keys if name in self._by_name else ()

    def update(self, touched: Touched, gone: Collection[str]) -> None:
        self.drop_freed()
        walk, stamps = touched.walk, self._births.stamps
        borrowed = {node: extent for node, extent in walk.extents.items() if not extent.own}
        resolved = buffers.resolve(borrowed, malloc_is_readable=False)
        for node, extent in walk.extents.items():
            key = id(walk.objects[node])
            self._stamps[key], self._places[key] = stamps[key], resolved.get(node, extent)[:3]
        for name in {*gone, *touched.extents_of}:
            before = self._by_name.pop(name, None)
            self._thinned.discard(name)
            keys = touched.keys_of(name)
            if before and name in touched.unfinished and name not in gone:
                keys = keys | before.keys  # too large to walk, so take it to hold what it did
            if keys:
                self._by_name[name] = self._share(keys)
        self._add_up()

    def recount(self) -> None:
        self.drop_freed()
        self._add_up()

    def _share(self, keys: set[int]) -> _Share:
        sizes: dict[str, dict[int, int]] = defaultdict(dict)
        for device, address, nbytes in map(self._places.__getitem__, keys):
            sizes[device][address] = nbytes
        return _Share(keys, sizes)

    def _add_up(self) -> None:
        """What several names share goes to the one that reaches the fewest buffers."""
        shares = sorted(self._by_name.items(), key=lambda pair: len(pair[1].keys))
        nameless = set(self._places).difference(*(share.keys for _, share in shares))
        sizes: Counter[tuple[str, str]] = Counter()
        counted: set[int] = set()
        for name, share in (*shares, (NO_NAME, self._share(nameless))):
            for device, by_address in share.sizes.items():
                if own := set(by_address).difference(counted):
                    counted |= own
                    sizes[name, device] = sum(map(by_address.__getitem__, own))
        self.in_ram = sum(nbytes for (_, device), nbytes in sizes.items() if device == "cpu")
        self.sizes = dict(sizes.most_common(_MOST_NAMES))
