"""The short walk after a cell, from only the names that it touched, and what that tells about each name."""

from __future__ import annotations

import contextlib
import traceback
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Container, Iterator, Mapping, Set
from itertools import compress
from operator import attrgetter, not_
from typing import Any

from nbmem.analysis import estimate
from nbmem.analysis.scan import Scope
from nbmem.devices import host
from nbmem.devices import registry as backends
from nbmem.heap import DISK, WORKERS, Allocation, Extent, frames, safe_access
from nbmem.heap.python_data import PythonData
from nbmem.heap.walk import Walk, reach
from nbmem.history import Birth, Births, DroppedName, History, Lengths, NamedValue, NameHistory, Stamp
from nbmem.libraries import ipython
from nbmem.libraries import registry as libraries
from nbmem.libraries.numpy import is_array
from nbmem.libraries.torch import models
from nbmem.records import NO_NAME
from nbmem.tracking.copies import find_copies
from nbmem.tracking.mentions import Mentions

_CONTAINERS = frozenset(map(id, (list, deque, set, dict, defaultdict, OrderedDict)))
_LONG = 8  # The length of a shorter container is not recorded.
_OUTER_NODES = 200  # Containers are looked for among this many nodes nearest to a name.
_MOST_NAMES = 12  # Each cell's record has the sizes of this many names.
_MOST_GROWTH_CELLS = 50
_SAMPLES, _MOST_SAMPLES_EACH = 600, 200
_GONE = Stamp(0, 0, Birth(-1, None, None), None)
NameOnDevice = tuple[str, str]


class CellScan:
    """It refers to live objects, so it must not outlast the call that made it."""

    def __init__(
        self,
        scope: Scope,
        history: History,
        names: Collection[str],
        mentions: Mentions,
        changed: set[str],
        large: set[str],
        budget: float,
    ) -> None:
        """The `large` names are walked last, so that they cannot use up the budget of the others."""
        self.namespace, self.mentions, self._names = scope.namespace, mentions, names
        # With these costs, a budget buys about the same time whatever is walked.
        self.walk = walk = Walk(scope.policy(ignores_empty=True, node_cost=3, reader_cost=8), budget)
        self.used = self._walk_used(set(mentions.first_read), but=large)
        self._large = self.used & large
        outcome = (slot.read() for slot in ipython.last_outcome(scope.shell).values())
        for value in [*map(self.namespace.get, sorted(self._touched(changed) - self._large)), *outcome]:
            walk.add(value)
        walk.drain()
        self.found_first = set(walk.extents)
        self.used |= self._walk_used(self._large, but=set())
        nodes = {name: walk.add(self.namespace.get(name)) for name in sorted(self._touched(changed))}
        walk.drain()
        self._add_python_data(history)
        self.opaque_before = set[int]().union(*(each.value.opaque for each in history.names.values()))
        self.roots = {name: node for name, node in nodes.items() if node is not None}
        self._below = {name: reach([node], walk.kids) for name, node in self.roots.items()}
        keys = _left_behind(scope) if self.opaque else ()
        self.left_behind = {walk.index[key] for key in keys if key in walk.index}
        self.extents = dict(walk.extents)
        self.extents_of = {name: found.intersection(walk.extents) for name, found in self._below.items()}
        self.unfinished = {name for name, found in self._below.items() if not found.isdisjoint(walk.skipped)}
        self.only_used: set[str] = set()

    def _add_python_data(self, history: History) -> None:
        walk, first = self.walk, len(self.walk.objects)
        data = PythonData(walk, history.births.estimated, _SAMPLES, _MOST_SAMPLES_EACH)
        data.attach_whole()
        self.containers = set(data.containers)
        self.found_first.update(range(first, len(walk.objects)))
        # A long container of opaque objects stands for them, since they have no nodes.
        sampled = ((node, each) for node, estimate in data.estimates.items() for each in estimate.classes)
        self.opaque = libraries.opaque_nodes(walk) | {
            node for node, cls in sampled if libraries.is_opaque(cls)
        }
        self.has_skipped_buffers = any(
            node not in data.estimates or data.estimates[node].has_buffers for node in walk.skipped
        )

    def add_allocation(self, parents: Collection[int], allocation: Allocation) -> None:
        """Add it, or note its new size."""
        self.walk.add_allocation(parents, allocation)
        node = self.walk.index[id(allocation)]
        self.extents[node] = allocation.extent
        for name, found in self.extents_of.items():
            if not self._below[name].isdisjoint(parents):
                found.add(node)

    def ids_in(self, name: str, nodes: set[int]) -> frozenset[int]:
        return frozenset(id(self.walk.objects[node]) for node in self._below[name] & nodes)

    def _touched(self, changed: set[str]) -> set[str]:
        return set(filter(self._names.__contains__, {*self.used, *changed, *self.mentions.first_write}))

    def _walk_used(self, waiting: set[str], but: set[str]) -> set[str]:
        return walk_used(self.walk, self.namespace, self._names, self.mentions, waiting, but)

    def take_as_unchanged(self) -> None:
        """The cell's new memory is all elsewhere, so it only read the names that were too large to finish."""
        self.only_used = self._large & self.unfinished
        self.unfinished -= self.only_used
        for name in self.only_used:
            del self.extents_of[name]
        nodes = self.found_first.union(*self.extents_of.values())
        self.extents = {node: self.extents[node] for node in sorted(nodes)}

    def keys_of(self, name: str) -> set[int]:
        """The ids of the objects whose memory the name reaches."""
        return set(map(id, map(self.walk.objects.__getitem__, self.extents_of.get(name, ()))))

    def lengths_in(self, name: str) -> dict[int, int]:
        """By id, for the long containers nearest to the name."""
        nearest = map(self.walk.objects.__getitem__, sorted(self._below[name])[:_OUTER_NODES])
        return {id(obj): len(obj) for obj in nearest if id(type(obj)) in _CONTAINERS and len(obj) >= _LONG}

    def has_model_in(self, name: str) -> bool:
        by_class = {id(type(obj)): obj for obj in map(self.walk.objects.__getitem__, self._below[name])}
        return any(map(models.is_module, by_class.values()))

    def gains(self, new: Mapping[int, int]) -> Counter[NameOnDevice]:
        """`new` has the new bytes of each node."""
        gained = {node: self.walk.extents[node]._replace(nbytes=nbytes) for node, nbytes in new.items()}
        # Among names that reach equally many, one that the cell bound comes first.
        names = sorted(self.extents_of, key=lambda name: name not in self.mentions.first_write)
        return _bytes_by_name({name: self.extents_of[name] for name in names}, gained)


def walk_used(
    walk: Walk,
    namespace: dict[str, Any],
    known: Container[str],
    mentions: Mentions,
    waiting: set[str],
    but: Set[str] = frozenset(),
) -> set[str]:
    """Returns the `known` among these names, and those that the notebook's functions behind them read."""
    used = set[str]()
    while waiting := set(filter(known.__contains__, waiting)) - used:
        used, first = used | waiting, len(walk.objects)
        for name in sorted(waiting - but):
            walk.add(namespace.get(name))
        walk.drain()
        for obj in walk.objects[first:]:
            if type(obj) is types.FunctionType and obj.__globals__ is namespace:
                code = safe_access.code_names(obj.__code__)
                waiting |= code.read
                mentions.note_function(code.written, code.words)
    return used


def _left_behind(scope: Scope) -> Iterator[int]:
    """The ids of the cell's result, and of the variables of the user's functions that its error ended."""
    outcome = {name: slot.read() for name, slot in ipython.last_outcome(scope.shell).items()}
    yield id(outcome.get("result"))
    if safe_access.is_a(error := outcome.get("error_in_exec"), BaseException):
        for frame, _ in traceback.walk_tb(vars(BaseException)["__traceback__"].__get__(error)):
            if frame.f_globals is scope.namespace:
                yield from map(id, frames.local_variables(frame).values())


def _bytes_by_name(keys_of: dict[str, set[int]], memory: Mapping[int, Extent]) -> Counter[NameOnDevice]:
    """What several names share counts for the one that reaches the fewest buffers."""
    sizes, counted = Counter[NameOnDevice](), set[int]()
    for name, keys in sorted(keys_of.items(), key=lambda pair: len(pair[1])):
        for each in map(memory.__getitem__, keys & memory.keys()):
            if each.address not in counted and each.pool != WORKERS:  # A tensor can borrow an array's memory.
                counted.add(each.address)
                if each.parked:
                    sizes[f"{name} (parked)", DISK] += each.mapped
                sizes[f"{name} (parked)" if each.parked else name, each.device] += each.nbytes
    return +sizes


class BytesByName:
    """The size of each name. Buffers are known by the id of the object that has the memory."""

    def __init__(self, births: Births) -> None:
        self._births = births
        self._stamps: dict[int, Stamp] = {}  # as they were when last walked
        self._memory: dict[int, Extent] = {}
        self.keys_of: dict[str, set[int]] = {}
        self.sizes: dict[NameOnDevice, int] = {}  # It is replaced, never edited.
        self.in_ram = 0

    def drop_freed(self) -> list[Stamp]:
        """Forget the buffers that have gone, and return them."""
        now = self._births.stamps.get
        freed = {key for key, stamp in self._stamps.items() if now(key, _GONE).birth is not stamp.birth}
        for keys in self.keys_of.values():
            keys -= freed
        for key in freed:
            del self._memory[key]
        return list(map(self._stamps.pop, freed))

    def update(self, scan: CellScan, gone: Collection[str]) -> None:
        self.drop_freed()
        backends.note_in_use(extent.device for extent in scan.extents.values())
        borrowed = {node: extent for node, extent in scan.extents.items() if not extent.own}
        resolved = host.resolve(borrowed, malloc_is_readable=False)
        for node, extent in scan.extents.items():
            key = id(scan.walk.objects[node])
            self._stamps[key], self._memory[key] = self._births.stamps[key], resolved.get(node, extent)
        for name in {*gone, *scan.extents_of}:
            before, keys = self.keys_of.pop(name, set()), scan.keys_of(name)
            if name in scan.unfinished and name not in gone:
                keys |= before  # It is too large to walk, so it is assumed to keep what it had.
            if keys:
                self.keys_of[name] = keys

    def note_move(self, old: object, new: object, extent: Extent) -> None:
        """Parking or waking has put `new` in the place of `old`. Call `recount` after the last."""
        self._births.pass_on(old, new, extent)
        if id(old) in self._memory and id(new) in self._births.stamps:
            del self._memory[id(old)], self._stamps[id(old)]
            if extent.parked and extent.parked.place == DISK:
                extent = extent._replace(nbytes=0, mapped=extent.nbytes)
            self._memory[id(new)], self._stamps[id(new)] = extent, self._births.stamps[id(new)]
            for keys in self.keys_of.values():
                keys.discard(id(new))  # A buffer that has died may have had this id.
                if id(old) in keys:
                    keys ^= {id(old), id(new)}

    def recount(self) -> None:
        self.drop_freed()
        # All buffers together are never fewer than one name's, so NO_NAME gets only what no name has.
        sizes = _bytes_by_name({**self.keys_of, NO_NAME: set(self._memory)}, self._memory)
        self.in_ram = sum(nbytes for (_, device), nbytes in sizes.items() if device == "cpu")
        self.sizes = dict(sizes.most_common(_MOST_NAMES))


def record_names(
    history: History, bytes_by_name: BytesByName, scan: CellScan, gone: Collection[str], cell: int | None
) -> dict[str, NamedValue]:
    """`gone` are the names that have lost their old value. Returns what the affected names had before."""
    old = {name: history.names[name].value for name in history.names.keys() & {*gone, *scan.extents_of}}
    for name in old.keys() - scan.extents_of.keys():
        del history.names[name]
    for name in scan.extents_of:
        keys = list(bytes_by_name.keys_of.get(name, ()))
        _record_use(history, scan, name, _value(history, scan, name, keys), cell)
    for record in map(history.names.__getitem__, scan.only_used & history.names.keys()):
        record.uses_since_growth += record.used_in != cell
        record.used, record.used_in = history.tick, cell
    _record_copies(history, scan, cell)
    for name, value in sorted(old.items()):
        if value.serials and not _is_still(value, scan.namespace.get(name)):
            is_deleted = scan.namespace.get(name) is None
            new_holders = _new_holders(history, scan, old, name, is_deleted)
            history.dropped_names.append(DroppedName(name, value, is_deleted, cell, new_holders))
    return old


def _record_use(history: History, scan: CellScan, name: str, value: NamedValue, cell: int | None) -> None:
    record = history.names.get(name)
    is_same = record is not None and _is_still(record.value, scan.namespace.get(name))
    is_new = scan.mentions.is_fresh(name) or not (is_same or name in scan.used)
    lengths = _lengths(scan, name, {} if record is None or is_new else record.lengths, cell)
    if record is None or is_new:
        grew_in = [cell] if (value.nbytes or name in scan.unfinished) and cell else []
        record = history.names[name] = NameHistory(value, history.tick, history.tick, cell, grew_in)
    elif cell and _has_grown(record, value, lengths, cell):
        record.grew_in = [*(each for each in record.grew_in[-_MOST_GROWTH_CELLS:] if each != cell), cell]
        record.parts = _measure_parts(scan, name, record.parts)
        record.uses_since_growth = 0
    elif record.value.serials - value.serials and name not in scan.unfinished:
        record.grew_in = []  # It drops buffers too, so its size is bounded.
    elif record.used_in != cell:
        record.uses_since_growth += 1
    record.lengths = lengths
    if name in scan.mentions.first_write:
        record.is_loop_variable = name in scan.mentions.loop_variables
    if not is_same:
        record.bound, record.bound_in = history.tick, cell
    record.bound_beside_a_drop |= is_new and scan.mentions.drops_a_value
    record.value, record.used, record.used_in = value, history.tick, cell


def _record_copies(history: History, scan: CellScan, cell: int | None) -> None:
    records = {name: each for name, each in history.names.items() if each.used_in == cell}

    def order(name: str) -> tuple[int, int]:
        return records[name].bound, scan.mentions.first_write.get(name, -1)

    read = {name: scan.namespace.get(name) for name in records if name in scan.used}
    # If several models have the same values, the one that was bound last is the one that got them.
    with_models = sorted((name for name in records if records[name].value.has_model), key=order)
    for name, model in find_copies(read, {name: scan.namespace.get(name) for name in with_models}):
        records[name].copy_of = model, cell


def _has_grown(record: NameHistory, value: NamedValue, lengths: Lengths, cell: int) -> bool:
    if any(cell in cells for _, cells in lengths.values()):
        return True
    return value.nbytes > record.value.nbytes and not value.serials <= record.value.serials


def _measure_parts(
    scan: CellScan, name: str, before: dict[str, tuple[int, int]]
) -> dict[str, tuple[int, int]]:
    """What is rebuilt each time, as by `cat`, has only new buffers. Its length shows that it grows."""
    found, value = {}, scan.namespace.get(name)
    for path, part, _ in estimate.parts(name, value, scan.walk.boundaries, set(), with_data=True):
        length = estimate.any_length(part)
        old_length, times = before.get(path, (0, 0))
        found[path] = length, times + (length > old_length) if length >= old_length else 0
    return found


def _lengths(scan: CellScan, name: str, before: Lengths, cell: int | None) -> Lengths:
    """Where the walk could not see all the items, a container that got longer is the sign of growth."""
    found = {}
    for key, length in scan.lengths_in(name).items():
        old_length, cells = before.get(key, (0, ()))
        is_unwalked = name in scan.unfinished or scan.walk.index[key] in scan.containers
        if length > old_length and is_unwalked and cell and cell not in cells:
            cells = (*cells[-_MOST_GROWTH_CELLS:], cell)
        found[key] = length, () if length < old_length else cells
    return found


def _value(history: History, scan: CellScan, name: str, keys: list[int]) -> NamedValue:
    obj, watch = scan.namespace.get(name), None
    if not (models.is_tensor(obj) or is_array(obj)):  # Weak references break `swap_tensors` and `resize`.
        with contextlib.suppress(TypeError):
            watch = weakref.ref(obj, id)  # With a callback, Python does not share it with the user's code.
    stamps = list(map(history.births.stamps.__getitem__, keys))
    opaque, own = scan.ids_in(name, scan.opaque), history.births.estimated.get(id(obj))
    holders = scan.ids_in(name, scan.containers) | (opaque & history.births.measured.keys())
    return NamedValue(
        identity=id(obj),
        type_name=safe_access.type_name(obj),
        watch=watch,
        serials=frozenset(map(attrgetter("birth.serial"), stamps)),
        nbytes=sum(map(attrgetter("nbytes"), stamps)),
        unwatched=frozenset(compress(keys, map(not_, map(attrgetter("watch"), stamps)))) | holders,
        role="model" if models.is_module(obj) else "optimizer" if models.is_optimizer(obj) else "",
        has_model=models.is_module(obj) or (bool(stamps) and scan.has_model_in(name)),
        estimate=(own, history.births.stamps[id(own)].birth) if own and id(own) in keys else None,
        opaque=opaque,
    )


def _is_still(value: NamedValue, obj: object) -> bool:
    return value.identity == id(obj) and (value.watch is None or value.watch() is obj)


def _new_holders(
    history: History, scan: CellScan, old: dict[str, NamedValue], name: str, is_deleted: bool
) -> frozenset[str]:
    """The names that took over some of `name`'s buffers in this cell, or were used after it was deleted."""
    mentions = scan.mentions
    moment = mentions.deleted.get(name, mentions.first_write.get(name, -1)) if is_deleted else -1
    new_holders = {other for other in scan.used if mentions.last_read.get(other, 0) > moment}
    for other in scan.extents_of:
        shared = old[name].serials & history.names[other].value.serials
        if shared and (other not in old or not shared <= old[other].serials):
            new_holders.add(other)
    return frozenset(new_holders)
