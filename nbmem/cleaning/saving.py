"""A pickler that writes only what is about to die. Everything else stays in memory, the very same object."""

from __future__ import annotations

import datetime
import decimal
import pickle
import types
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import IO, Any, NamedTuple

from nbmem.actions.restores import Restore
from nbmem.adapters import arrays, native, tensors
from nbmem.adapters.inventory import CONTAINERS
from nbmem.cleaning import rebuild, rebuild_data, selection, streams
from nbmem.errors import NbmemError, brief
from nbmem.findings import unexplained
from nbmem.findings.evidence import Evidence
from nbmem.heap import cycles, inert
from nbmem.wording import MIB

_PLAIN = frozenset(
    map(id, (*CONTAINERS, frozenset, bytearray, complex, range, decimal.Decimal, *inert.ATOMS))
)
_CHECK_EVERY, _AMPLE_ROOM = 8192, 256 * MIB
_COPIES_IN_PICKLING = 3  # FAISS fills a growing vector, copies it to an array, and that to bytes
_DATES = (datetime.date, datetime.time, datetime.timedelta)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class _Key(NamedTuple):
    """Stands for the object that the loader finds by this persistent id."""

    kind: str
    position: int


class _SeparatePickler(pickle.Pickler):
    def __init__(self, file: IO[bytes], keep: Callable[[Any], object]) -> None:
        super().__init__(file, protocol=5)
        self._keep = keep

    def persistent_id(self, obj: Any) -> object:
        return self._keep(obj)


class Saver(pickle.Pickler):
    def __init__(
        self,
        file: IO[bytes],
        data: IO[bytes],
        evidence: Evidence,
        chosen: selection.Selection,
        progress: streams.Progress,
        room: Callable[[], int],
    ) -> None:
        """`room` gives the RAM that is left."""
        super().__init__(file, protocol=5)
        self.kept: dict[int, Any] = {}
        self.unsaved: dict[int, str] = {}  # the native objects in `kept` that could not be written, and why
        self._data, self._evidence, self._heap, self._progress = data, evidence, evidence.heap, progress
        self._chosen, self._written = chosen, chosen.written()
        self._room, self._room_at_first, self._count = room, room(), 0
        self._streamed: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._places: set[int] = set()  # ids of the containers that restores write into
        self._weak_targets = {
            id(ref): obj
            for obj in map(self._heap.objects.__getitem__, self._written)
            for ref in selection.plain_watches(obj)
        }
        self._left_to_pickle = -1  # the last node that had no recipe: the culprit if pickling fails

    def save_all(self, restores: list[Restore]) -> None:
        self._places = {id(restore.place()) for restore in restores} - {id(None)}
        try:
            self.dump(restores)
        except (TypeError, pickle.PicklingError) as error:
            node, reason = self._left_to_pickle, str(error).partition("\n")[0][:200]
            if node < 0:
                raise
            has_path = node in self._heap.masks
            what = self._evidence.snapshot.paths.to(node) if has_path else f"a {self._heap.title(node)}"
            raise NbmemError(f"{what} cannot be saved for undo ({reason})") from None

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        self._count += 1
        if not self._count % _CHECK_EVERY and self._room() < min(self._room_at_first // 2, _AMPLE_ROOM):
            # The pickler remembers each object, which for many small ones takes more than they do.
            raise NbmemError("too little RAM is left to save so many objects")
        if type(obj) is rebuild_data.Streamed:
            return "array", self._data.tell(), *streams.write_array(self._data, obj.array, self._progress)
        if type(obj) is _Key:
            return tuple(obj)
        node = self._heap.index.get(id(obj))
        if not (self._is_temporary(obj) if node is None else node in self._written):
            return self._keep(obj)
        if _is_storage(obj) and self._source_of(obj) is None:
            if id(obj) not in self._streamed:
                key = ("storage", self._data.tell(), *streams.write_storage(self._data, obj, self._progress))
                self._streamed[id(obj)] = obj, key
            return self._streamed[id(obj)][1]
        return None

    def _keep(self, obj: Any) -> tuple[str, int]:
        self.kept[id(obj)] = obj
        return "kept", id(obj)

    def _is_temporary(self, obj: Any) -> bool:
        """For what the walk has not seen: whether it is plain data, or was made by a recipe just now."""
        if id(type(obj)) in _PLAIN:
            return id(obj) not in self._heap.boundaries and id(obj) not in self._places
        if id(obj) in self._heap.boundaries or id(obj) in self._places or inert.is_a(obj, _CODE):
            return False
        values = filter(None, (*_DATES, arrays.array_type(), inert.loaded("numpy", "generic")))
        return bool(inert.class_flags(type(obj)) & inert.COLLECTED_TYPE) or inert.is_a(obj, tuple(values))

    def _lender_of(self, borrower: Any) -> Any:
        """The storage, array or `bytearray` in whose memory `borrower` lies. None if that is unknown."""
        node = self._heap.index.get(id(borrower), -1)
        lender = self._evidence.snapshot.lenders.get(node, node)
        if lender != node and (
            lender in self._evidence.storages or _owns_its_data(self._heap.objects[lender])
        ):
            return self._heap.objects[lender]
        buffer = self._heap.buffers.get(lender)
        if buffer is None or buffer.device != "cpu":
            return None
        ends = buffer.address, buffer.address + buffer.nbytes + buffer.mapped - 1
        return next((obj for obj, span in self._exporters if ends[0] in span and ends[1] in span), None)

    @cached_property
    def _exporters(self) -> list[tuple[Any, range]]:
        """What `frombuffer` may have been given, and undo can give it again."""
        found = (
            (obj, native.writable_range(obj))
            for node, obj in enumerate(self._heap.objects)
            if node not in self._chosen.dying or type(obj) is bytearray
        )
        return [(obj, span) for obj, span in found if span]

    def _source_of(self, storage: Any) -> Any:
        lender = self._lender_of(storage)
        return None if _is_storage(lender) else lender

    def reducer_override(self, obj: Any) -> Any:
        reader = tensors.reader_for(type(obj)) or arrays.reader_for(type(obj))
        if id(obj) in self._weak_targets:
            return weakref.ref if type(obj) is weakref.ref else weakref.proxy, (self._weak_targets[id(obj)],)
        if type(reader) is tensors.TensorReader:
            return rebuild_data.tensor_recipe(obj)
        if type(reader) is tensors.StorageReader:
            return rebuild_data.borrowed_storage_recipe(obj, self._source_of(obj))
        if type(reader) is arrays.ArrayReader:
            return rebuild_data.array_recipe(obj, self._lender_of) or NotImplemented
        if arrays.is_pandas(obj):
            return rebuild_data.table_recipe(obj) if arrays.is_table(obj) else NotImplemented
        node = self._heap.index.get(id(obj))
        if node is not None and self._chosen.pickles_itself(node):
            return self._own_pickling(obj)
        if node is not None and (
            recipe := rebuild.recipe_for(obj, lambda part: self._leads_back(part, node))
        ):
            return recipe
        self._left_to_pickle = -1 if node is None else node
        return NotImplemented

    def _leads_back(self, part: object, node: int) -> bool:
        return self._cycles.get(self._heap.index.get(id(part), -1)) == self._cycles[node]

    @cached_property
    def _cycles(self) -> dict[int, int]:
        """A number for each node that is written. The members of one cycle share theirs."""
        groups = cycles.components(self._written, self._heap.kids, self._heap.parents)
        return {node: number for number, group in enumerate(groups) for node in group}

    def _own_pickling(self, obj: Any) -> rebuild.Recipe:
        """In a pickle of its own, since a pickler keeps all the states that it has written until it ends."""
        position = self._data.tell()
        try:
            if _COPIES_IN_PICKLING * self._native_size > max(0, self._room_at_first):
                raise MemoryError("too little RAM is left for the copy that saving makes")
            _SeparatePickler(self._data, self._keep_if_it_lives).dump(obj)
        except OSError:
            raise
        except Exception as error:
            self._data.truncate(self._data.seek(position))
            self.unsaved[id(obj)] = f"a {inert.type_name(obj)} cannot be saved for undo ({brief(error)})"
            return rebuild.same, (_Key(*self._keep(obj)),)
        self._progress(self._data.tell() - position)
        variables = inert.instance_vars(obj).items()
        others = {k: v for k, v in variables if self._heap.index.get(id(v)) not in self._chosen.above_natives}
        return rebuild.recipe(rebuild.same, (_Key("separate", position),), rebuild.add_missing, others)

    @cached_property
    def _native_size(self) -> int:
        """It is unknown, so each native object is taken for a share of the RAM that nothing explains."""
        return unexplained.still_here(self._evidence).total() // len(self._chosen.natives)

    def _keep_if_it_lives(self, obj: Any) -> tuple[str, int] | None:
        node = self._heap.index.get(id(obj))
        lives = inert.is_a(obj, _CODE) if node is None else node not in self._written
        return self._keep(obj) if lives else None


def _is_storage(obj: object) -> bool:
    return inert.is_a(obj, inert.loaded("torch._C", "StorageBase") or ())


def _owns_its_data(obj: object) -> bool:
    return inert.is_a(obj, arrays.array_type() or ()) and bool(arrays.field(obj, "flags").owndata)


class Loader(pickle.Unpickler):
    """Reads back what a `Saver` of this same process wrote."""

    def __init__(
        self, file: IO[bytes], data: IO[bytes], kept: dict[int, Any], progress: streams.Progress
    ) -> None:
        super().__init__(file)
        self._data, self._kept, self._progress = data, kept, progress
        self._storages: dict[int, Any] = {}

    def persistent_load(self, key: Any) -> Any:
        kind, position, *arguments = key
        if kind == "kept":
            return self._kept[position]
        self._data.seek(position)
        if kind == "separate":
            loaded = Loader(self._data, self._data, self._kept, self._progress).load()
            self._progress(self._data.tell() - position)
            return loaded
        if kind == "array":
            return streams.read_array(self._data, self._progress, *arguments)
        if position not in self._storages or not arguments[0]:
            self._storages[position] = streams.read_storage(self._data, self._progress, *arguments)
        return self._storages[position]
