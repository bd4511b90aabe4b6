"""A pickler that writes only what is about to die. Everything else stays in memory, the very same object."""

from __future__ import annotations

import pickle
import types
import weakref
from typing import IO, Any

from nbmem.actions.restores import Restore
from nbmem.adapters import arrays, tensors
from nbmem.adapters.inventory import CONTAINERS, Inventory
from nbmem.cleaning import rebuild, rebuild_data, streams
from nbmem.errors import NbmemError
from nbmem.heap import inert

_LONG = 1000  # a container this long is worth writing out even if it holds no buffer
_PLAIN = frozenset(map(id, (*CONTAINERS, frozenset, str, bytes, bytearray, int, float, bool, types.NoneType)))
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Saver(pickle.Pickler):
    def __init__(
        self,
        file: IO[bytes],
        data: IO[bytes],
        inventory: Inventory,
        doomed: set[int],
        progress: streams.Progress,
    ) -> None:
        super().__init__(file, protocol=4)
        self.kept: dict[int, Any] = {}
        self._data, self._inventory, self._heap, self._progress = data, inventory, inventory.heap, progress
        self._streamed: dict[int, tuple[Any, tuple[Any, ...]]] = {}
        self._weak_targets: dict[int, Any] = {}
        self._left_to_pickle = -1  # the last node that had no recipe: the culprit if pickling fails
        self._written = self._choose(doomed)

    def _choose(self, doomed: set[int]) -> set[int]:
        """The dying nodes that lead to a dying buffer or model, strongly or through a weak reference."""
        heap = self._heap
        waiting = [
            node
            for node in doomed
            if (node in heap.buffers and heap.buffers[node].nbytes)
            or node in self._inventory.modules
            or (inert.is_exactly(heap.objects[node], CONTAINERS) and len(heap.objects[node]) >= _LONG)
        ]
        chosen = set(waiting)
        while waiting:
            node = waiting.pop()
            plain_watches = [ref for ref in weakref.getweakrefs(heap.objects[node]) if _is_plain_watch(ref)]
            self._weak_targets.update((id(ref), heap.objects[node]) for ref in plain_watches)
            above = (doomed.intersection(heap.parents[node]) | self._inventory.nodes(plain_watches)) - chosen
            chosen |= above
            waiting += above
        return chosen

    def save_all(self, restores: list[Restore]) -> None:
        try:
            self.dump(restores)
        except (TypeError, pickle.PicklingError) as error:
            if self._left_to_pickle not in self._heap.masks:
                raise
            path = self._inventory.snapshot.paths.to(self._left_to_pickle)
            reason = str(error).partition("\n")[0][:200]
            raise NbmemError(f"{path} cannot be saved for undo ({reason})") from None

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is rebuild_data.Streamed:
            return "array", self._data.tell(), *streams.write_array(self._data, obj.array, self._progress)
        node = self._heap.index.get(id(obj))
        if not (self._is_temporary(obj) if node is None else node in self._written):
            self.kept[id(obj)] = obj
            return "kept", id(obj)
        if _is_storage(obj) and self._array_behind(obj) is None:
            if id(obj) not in self._streamed:
                key = ("storage", self._data.tell(), *streams.write_storage(self._data, obj, self._progress))
                self._streamed[id(obj)] = obj, key
            return self._streamed[id(obj)][1]
        return None

    def _is_temporary(self, obj: Any) -> bool:
        """For what the walk has not seen: whether it is plain data, or was made by a recipe just now."""
        if id(obj) in self._heap.boundaries or inert.is_a(obj, _CODE):
            return False
        has_contents = inert.class_flags(type(obj)) & inert.COLLECTED_TYPE or inert.is_a(
            obj, arrays.array_type() or ()
        )
        return id(type(obj)) in _PLAIN or bool(has_contents)

    def _lender_of(self, borrower: Any) -> Any:
        """The storage, or the array with memory of its own, that `borrower` lies in. None if unknown."""
        node = self._inventory.snapshot.lenders.get(self._heap.index.get(id(borrower), -1))
        lender = None if node is None else self._heap.objects[node]
        is_own_array = node in self._inventory.arrays and arrays.field(lender, "flags").owndata
        return lender if is_own_array or node in self._inventory.storages else None

    def _array_behind(self, storage: Any) -> Any:
        lender = self._lender_of(storage)
        return None if _is_storage(lender) else lender

    def reducer_override(self, obj: Any) -> Any:
        reader = tensors.reader_for(type(obj)) or arrays.reader_for(type(obj))
        if id(obj) in self._weak_targets:
            return weakref.ref if type(obj) is weakref.ref else weakref.proxy, (self._weak_targets[id(obj)],)
        if type(reader) is tensors.TensorReader:
            return rebuild_data.tensor_recipe(obj)
        if type(reader) is tensors.StorageReader:
            return rebuild_data.borrowed_storage_recipe(obj, self._array_behind(obj))
        if type(reader) is arrays.ArrayReader:
            return rebuild_data.array_recipe(obj, self._lender_of) or NotImplemented
        if arrays.is_pandas(obj):
            return rebuild_data.table_recipe(obj) if arrays.is_table(obj) else NotImplemented
        node = self._heap.index.get(id(obj))
        if node is not None and (recipe := rebuild.recipe_for(obj)):
            return recipe
        self._left_to_pickle = -1 if node is None else node
        return NotImplemented


def _is_storage(obj: object) -> bool:
    return inert.is_a(obj, inert.loaded("torch._C", "StorageBase") or ())


def _is_plain_watch(ref: Any) -> bool:
    return (type(ref) is weakref.ref and ref.__callback__ is None) or inert.is_exactly(
        ref, weakref.ProxyTypes
    )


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
        if kind == "array":
            return streams.read_array(self._data, self._progress, *arguments)
        if position not in self._storages or not arguments[0]:
            self._storages[position] = streams.read_storage(self._data, self._progress, *arguments)
        return self._storages[position]
