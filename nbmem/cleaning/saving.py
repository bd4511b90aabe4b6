"""A pickler that writes only what is about to die. Everything else stays in memory, as the very same object.

A recipe is what `__reduce__` returns. Libraries give those for their own objects. For an ordinary object,
`recipe_for` copies its real fields, because `__getstate__` is written for checkpoints and leaves things out.
Each object is made empty first and filled later, so that cycles can be loaded.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
import pickle
import types
import weakref
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import IO, Any, NamedTuple

from nbmem.actions import Restore
from nbmem.analysis import Snapshot, untracked_ram
from nbmem.cleaning.selection import Selection, has_recipe, plain_weakrefs
from nbmem.errors import NbmemError, brief
from nbmem.heap import Unwalked, graph, safe_access
from nbmem.heap.safe_access import ATOMS, CODE_TYPES, CONTAINERS, instance_vars, is_a
from nbmem.heap.slots import MISSING, Slot, stored_fields
from nbmem.libraries import DataFile, Recipe, add_missing, recipe, stdlib
from nbmem.libraries import numpy as arrays
from nbmem.libraries import registry as libraries
from nbmem.libraries.stdlib import built_in_base
from nbmem.wording import MIB

_PLAIN = frozenset(map(id, (*CONTAINERS, *ATOMS, frozenset, bytearray, complex, range, decimal.Decimal)))
_CHECK_EVERY = MIB  # Pickling may take about this much between two checks of the RAM that is left.
_MEMO_ENTRY = 128  # bytes
_UTF8_BYTES = 3  # for a character, in nearly all text
_AMPLE_ROOM = 256 * MIB  # With this much RAM left, saving goes on however much it has taken.
_COPIES_IN_PICKLING = 3  # FAISS fills a growing vector, copies it to an array, and that to bytes.
_DATES = (datetime.date, datetime.time, datetime.timedelta)
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__", "__doc__")
_EXCEPTION_FIELDS = ("args", "__cause__", "__context__")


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
    """Writes the selected objects. Each of the others goes into `kept`, and only its id is written."""

    def __init__(self, file: IO[bytes], data: DataFile, snapshot: Snapshot, selection: Selection) -> None:
        super().__init__(file, protocol=5)
        self.kept: dict[int, Any] = {}
        self.unsaved: dict[int, str] = {}  # the native objects in `kept` that could not be written, and why
        self.measured: dict[int, int] = {}  # by the position of a separate pickle, its object's measured size
        self._data, self._snapshot, self._heap = data, snapshot, snapshot.heap
        self._libraries = libraries.imported()
        self._selection, self._written = selection, selection.written()
        self._initial_room, self._unchecked = snapshot.ram.left(), 0
        self._places: set[int] = set()  # ids of the containers that restores write into
        written = map(self._heap.objects.__getitem__, self._written)
        self._weak_targets = {id(ref): obj for obj in written for ref in plain_weakrefs(obj)}
        self._last_without_recipe = -1  # This node is blamed if pickling fails.

    def save_all(self, restores: list[Restore]) -> None:
        self._places = {id(restore.place()) for restore in restores} - {id(None)}
        try:
            self.dump(restores)
        except (TypeError, pickle.PicklingError) as error:
            node, reason = self._last_without_recipe, str(error).partition("\n")[0][:200]
            if node < 0:
                raise
            has_path = node in self._heap.masks
            what = self._snapshot.paths.to(node) if has_path else f"a {self._heap.title(node)}"
            raise NbmemError(f"{what} cannot be saved for undo ({reason})") from None

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        """pickle calls this first for each object. With None it writes the object, and otherwise this key."""
        # The pickler remembers each object, and leaves a UTF-8 copy in each string that is not ASCII.
        copy = _UTF8_BYTES * len(obj) if type(obj) is str and not obj.isascii() else 0
        self._unchecked += _MEMO_ENTRY + copy
        if self._unchecked >= _CHECK_EVERY:
            self._unchecked = 0
            if self._snapshot.ram.left() - copy < min(self._initial_room // 2, _AMPLE_ROOM):
                raise NbmemError("too little RAM is left to save so many objects")
        if obj is self._data:
            return "data", 0
        if type(obj) is _Key:
            return tuple(obj)
        node = self._heap.index.get(id(obj))
        is_written = self._is_temporary(obj) if node is None else node in self._written
        return None if is_written else self._keep(obj)

    def _keep(self, obj: Any) -> tuple[str, int]:
        self.kept[id(obj)] = obj
        return "kept", id(obj)

    def _is_temporary(self, obj: Any) -> bool:
        """For what the walk has not seen: whether it is plain data, or was made by a recipe just now."""
        if id(obj) in self._heap.boundaries or id(obj) in self._places:
            return False
        if id(type(obj)) in _PLAIN:
            return True
        if is_a(obj, (*CODE_TYPES, Unwalked)):
            return False
        values = tuple(filter(None, (*_DATES, arrays.array_type(), safe_access.loaded("numpy", "generic"))))
        return bool(safe_access.class_flags(type(obj)) & safe_access.COLLECTED_TYPE) or is_a(obj, values)

    def _lender_of(self, borrower: Any) -> Any:
        """The storage, array or `bytearray` in whose memory `borrower` lies. None if that is unknown."""
        node = self._heap.index.get(id(borrower), -1)
        lender = self._snapshot.lenders.get(node, node)
        objects = self._heap.objects
        if lender != node and (lender in self._snapshot.storages or _owns_its_data(objects[lender])):
            return objects[lender]
        buffer = self._heap.buffers.get(lender)
        if buffer is None or buffer.device != "cpu":
            return None
        first, last = buffer.address, buffer.address + buffer.nbytes + buffer.mapped - 1
        return next((obj for obj, span in self._exporters if first in span and last in span), None)

    @cached_property
    def _exporters(self) -> list[tuple[Any, range]]:
        """The objects that `frombuffer` may have been given and that will exist at undo, with addresses."""
        objects, dying = self._heap.objects, self._selection.dying
        lasting = (obj for node, obj in enumerate(objects) if node not in dying or type(obj) is bytearray)
        return [(obj, span) for obj in lasting if (span := stdlib.writable_range(obj))]

    def reducer_override(self, obj: Any) -> Any:
        """pickle calls this for the recipe of each object that it writes, built-in containers aside."""
        if id(obj) in self._weak_targets:
            return weakref.ref if type(obj) is weakref.ref else weakref.proxy, (self._weak_targets[id(obj)],)
        node = self._heap.index.get(id(obj))
        if node is not None and node in self._selection.above_natives and libraries.can_pickle(obj):
            return self._own_pickling(node)
        known = libraries.first(each.reduce(obj, self._data, self._lender_of) for each in self._libraries)
        if known is not None:
            return known
        if node is not None and self._selection.pickles_itself(node):
            return self._own_pickling(node)
        if node is not None and (own := recipe_for(obj, lambda part: self._leads_back(part, node))):
            return own
        self._last_without_recipe = -1 if node is None else node
        return NotImplemented

    def _leads_back(self, part: object, node: int) -> bool:
        return self._cycles.get(self._heap.index.get(id(part), -1)) == self._cycles[node]

    @cached_property
    def _cycles(self) -> dict[int, int]:
        """A number for each node that is written. The members of one cycle share theirs."""
        groups = graph.components(self._written, self._heap.kids, self._heap.parents)
        return {node: number for number, group in enumerate(groups) for node in group}

    def _own_pickling(self, node: int) -> Recipe:
        """Write it as a separate pickle, since a pickler holds every state that it wrote until it ends."""
        obj, file = self._heap.objects[node], self._data.file
        position = file.tell()
        try:
            if _COPIES_IN_PICKLING * (self._heap.size(self._heap.below([node])) or self._native_size) > max(
                0, self._initial_room
            ):
                raise MemoryError("too little RAM is left for the copy that saving makes")
            _SeparatePickler(file, self._keep_if_it_lives).dump(obj)
        except OSError:
            raise
        except Exception as error:
            file.truncate(file.seek(position))
            kind = safe_access.type_name(obj)
            self.unsaved[id(obj)] = f"a {kind} cannot be saved for undo ({brief(error)})"
            return _identity, (_Key(*self._keep(obj)),)
        self._data.progress(file.tell() - position)
        holders = self._snapshot.opaque & self._heap.below([node])
        parts = {kid for each in holders for kid in self._heap.kids[each]} & self._selection.dying
        if nbytes := self._heap.size(each for each in parts if self._heap.is_about([each])):
            self.measured[position] = nbytes
        index, pickled = self._heap.index, self._selection.above_natives
        others = {k: v for k, v in instance_vars(obj).items() if index.get(id(v)) not in pickled}
        return recipe(_identity, (_Key("separate", position),), add_missing, others)

    @cached_property
    def _native_size(self) -> int:
        """A guess for a native object of unknown size: an even share of the RAM that nothing explains."""
        return untracked_ram.still_here(self._snapshot).total() // max(1, len(self._selection.natives))

    def _keep_if_it_lives(self, obj: Any) -> tuple[str, int] | None:
        node = self._heap.index.get(id(obj))
        lives = is_a(obj, CODE_TYPES) if node is None else node not in self._written
        return self._keep(obj) if lives else None


def _owns_its_data(obj: object) -> bool:
    return arrays.is_array(obj) and bool(arrays.field(obj, "flags").owndata)


class Loader(pickle.Unpickler):
    """Reads back what a `Saver` of this same process wrote."""

    def __init__(self, file: IO[bytes], data: DataFile, kept: dict[int, Any]) -> None:
        super().__init__(file)
        self._data, self._kept = data, kept
        self.separate: dict[int, Any] = {}  # what came from a pickle of its own, by that one's position

    def persistent_load(self, key: Any) -> Any:
        (kind, position), file = key, self._data.file
        if kind != "separate":
            return self._data if kind == "data" else self._kept[position]
        file.seek(position)
        loaded = self.separate[position] = Loader(file, self._data, self._kept).load()
        self._data.progress(file.tell() - position)
        return loaded


def recipe_for(obj: Any, leads_back: Callable[[object], bool]) -> Recipe | None:
    """None leaves the object to its own `__reduce_ex__`. `leads_back` tells which parts are in a cycle."""
    cls = type(obj)
    if cls is types.TracebackType or cls is types.FrameType:
        return _identity, (None,)
    if not has_recipe(obj):
        return None
    if cls is types.FunctionType:
        arguments: tuple[Any, ...] = obj.__code__, obj.__globals__, obj.__name__, None, obj.__closure__
        return recipe(cls, arguments, _set_all, {name: getattr(obj, name) for name in _FUNCTION_FIELDS})
    if cls is types.CellType:
        contents = Slot(obj, "cell_contents", is_field=True).read()
        return recipe(cls, (), _set_all, {} if contents is MISSING else {"cell_contents": contents})
    if cls is types.MethodType:
        return cls, (obj.__func__, obj.__self__)
    base: Any = built_in_base(cls)
    if issubclass(cls, BaseException):
        fields = {name: vars(BaseException)[name].__get__(obj) for name in _EXCEPTION_FIELDS}
        fields.update((name, value) for name, value, _ in stored_fields(obj) if value is not None)
        return recipe(_new, (base, cls), _fill, (None, None, dict(instance_vars(obj)), fields))
    stored = stored_fields(obj)
    fields = {name: value for name, value, is_slot in stored if is_slot or name == "default_factory"}
    variables = instance_vars(obj)
    if base is tuple:
        arguments = tuple, cls, tuple(tuple.__iter__(obj))
        return recipe(_new, arguments, _fill, (None, None, dict(variables), fields))
    if base is object and type(cls.__hash__) is types.FunctionType:
        # A set in a cycle hashes the object before it is filled, so its parts outside the cycle come first.
        early = [{k: v for k, v in each.items() if not leads_back(v)} for each in (variables, fields)]
        if sum(map(len, early)) < len(variables) + len(fields):
            _check_hash(obj, early)
            return recipe(_with_fields, (cls, *early), _fill, (None, None, dict(variables), fields))
    items: Any = None
    if issubclass(base, dict):
        items = list(base.items(obj))
    elif base in (list, set, deque):
        items = (list(base.__iter__(obj)), stdlib.capacity(obj))
    state = base, items, None if variables is obj else dict(variables), fields
    return recipe(_new, (base, cls), _fill, state)


def _with_fields(cls: type, variables: dict[str, Any], fields: dict[str, Any]) -> Any:
    obj: Any = object.__new__(cls)
    _fill(obj, (None, None, variables, fields))
    return obj


def _check_hash(obj: Any, early: list[dict[str, Any]]) -> None:
    try:
        hash(obj)
    except TypeError:  # An unhashable object is in no set.
        return
    try:
        hash(_with_fields(type(obj), *early))
    except AttributeError:
        what = f"a {safe_access.type_name(obj)} could not be put together again"
        raise NbmemError(f"{what}, since its hash depends on itself") from None


def _identity(obj: Any) -> Any:
    return obj


def _new(base: Any, cls: type, *arguments: Any) -> Any:
    return base.__new__(cls, *arguments)


def _set_all(obj: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(obj, name, value)


def _fill(obj: Any, state: tuple[Any, Any, dict[str, Any] | None, dict[str, Any]]) -> None:
    base, items, variables, fields = state
    if items is not None and issubclass(base, dict):
        for key, value in items:
            base.__setitem__(obj, key, value)
    elif items is not None:
        base.__init__(obj, *(items if base is deque else items[:1]))
    if variables is None:  # The object did `self.__dict__ = self`.
        object.__setattr__(obj, "__dict__", obj)
    else:
        instance_vars(obj).clear()  # Otherwise those set early would come first.
        instance_vars(obj).update(variables)
    for name, value in fields.items():
        with contextlib.suppress(AttributeError):  # Some fields of built-in exceptions are read-only.
            Slot(obj, name, is_field=True).write(value)
