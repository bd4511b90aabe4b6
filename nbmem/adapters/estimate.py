"""Rough sizes from samples, of Python objects as well as buffers. A million items cost no more than ten."""

from __future__ import annotations

import contextlib
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nbmem.adapters import arrays, bounds, tensors
from nbmem.adapters.scope import Scope
from nbmem.heap import frames, inert, slots

_SAMPLE = 16
_SEQUENCES = (list, tuple, deque, set, frozenset, dict)
_PLAIN = (str, bytes, bytearray, int, float, complex, *_SEQUENCES)
_SMALL_OBJECT = 64  # bytes; asking any other object for its size could run the user's code
# What torch allocates for each of these, apart from the data. With tiny tensors it is nearly all there is.
_OVERHEAD: dict[type, int] = {tensors.TensorReader: 300, tensors.StorageReader: 100, tensors.NodeReader: 650}
_DATA_READERS = (tensors.TensorReader, tensors.StorageReader)
# These count references. Once the total is spent, each further object gets only the least.
_BUDGET, _LEAST_BUDGET, _TOTAL_BUDGET = 60_000, 500, 600_000
_MOST_OBJECTS = 8_000  # in a walk at one time, where each takes up to 900 bytes
_MOST_ADDRESSES = 10_000
_MOST_ATTRIBUTES = 200
_SMALL_DICT = 30
_DEPTH = 3
_MOST_PARTS = 100  # opened at each level
_NOT_DATA = frozenset({"._modules", "._parameters"})


def _base(obj: object) -> Any:
    return next((base for base in _SEQUENCES if inert.is_a(obj, base)), None)


def length(obj: object) -> int | None:
    """How many items a built-in container has."""
    base = _base(obj)
    return base and int(base.__len__(obj))


def _item_count(obj: object) -> int:
    """How many objects a built-in container or an object array holds."""
    if inert.is_a(obj, arrays.array_type() or ()):
        holds_objects = arrays.field(obj, "dtype").kind == "O" and arrays.field(obj, "flags").owndata
        return int(arrays.field(obj, "size")) if holds_objects else 0
    return length(obj) or 0


def _some_items(container: Any, count: int) -> list[Any]:
    base, step = _base(container), max(1, count // _SAMPLE)
    if base is None:
        return list(arrays.plain(container).flat[::step])
    if base in (list, tuple):
        return list(base.__getitem__(container, slice(None, None, step)))
    for _ in range(5):
        with contextlib.suppress(RuntimeError):  # another thread changed it before the first item was taken
            items = iter(dict.values(container)) if base is dict else base.__iter__(container)
            return list(islice(items, 0, None, step))
    return []


def _members(obj: object) -> Iterator[tuple[str, Any]]:
    """(step in a path, value) for an object's attributes, or for the entries of a small dict."""
    if type(obj) is dict and len(obj) <= _SMALL_DICT:
        yield from ((slots.key_step(key), value) for key, value in list(obj.items()) if type(key) is str)
    elif type(obj) is types.GeneratorType and obj.gi_frame and not obj.gi_running:
        variables = frames.local_variables(obj.gi_frame).items()
        yield from ((f".gi_frame.f_locals[{name!r}]", value) for name, value in variables)
    elif _base(obj) is None and not inert.is_a(obj, (type, types.ModuleType)):
        pairs = list(islice(dict.items(inert.instance_vars(obj)), _MOST_ATTRIBUTES))
        yield from ((slots.attribute_step(name), value) for name, value in pairs)


def parts(name: str, value: Any, boundaries: set[int], seen: set[int]) -> list[tuple[str, Any, int | None]]:
    """(path, object, capacity) for a variable, and for the containers near its surface that have items."""
    found, level = [], [(name, value, None)]
    for depth in range(_DEPTH + 1):
        level = [each for each in level if id(each[1]) not in seen and id(each[1]) not in boundaries]
        seen.update(id(each[1]) for each in level)
        found += [
            (path, obj, bounds.capacity(obj, owner)) for path, obj, owner in level if not depth or length(obj)
        ]
        level = [
            (path + step, member, obj)
            for path, obj, _ in (level[:_MOST_PARTS] if depth < _DEPTH else ())
            for step, member in _members(obj)
            if step not in _NOT_DATA and not inert.is_exactly(member, (str, int, float, bool, types.NoneType))
        ]
    return found


class Scales:
    """Weighs one thing after another. What two share counts for the first. Use it inside `holding_still`.

    It takes a few MiB whatever it weighs, because the guard uses it when little RAM is left.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope, self._walk = scope, scope.new_walk()
        self.is_partial = False  # whether the latest weighing had to leave something out
        self._budget: float = _TOTAL_BUDGET
        self._weighed: set[int] = set()
        self._unsampled: list[Any] = []
        self._python_bytes = 0
        self._seen: set[int] = set()
        self._addresses: set[int] = set()
        self.boundaries = self._walk.boundaries
        self.python_bytes = 0.0  # of all that has been weighed, outside buffers

    def weigh(self, obj: object) -> dict[str, float]:
        """Bytes by device."""
        self._forget_if_full()
        self._weighed.add(id(obj))
        allowed = self._walk.budget = max(_LEAST_BUDGET, min(_BUDGET, self._budget))
        self._walk.ignores_empty, self.is_partial = True, False
        total: dict[str, float] = {}
        waiting = [([obj], 1.0)]
        while waiting:
            objects, factor = waiting.pop()
            for device, nbytes in self._take_in(objects).items():
                total[device] = total.get(device, 0) + factor * nbytes
            self.python_bytes += factor * self._python_bytes
            while self._unsampled:
                container = self._unsampled.pop()
                count = _item_count(container)
                first, *others = _some_items(container, count) or [None]
                # The first item goes alone, and pays for whatever they all share.
                waiting += [(others, factor * (count - 1) / max(1, len(others))), ([first], factor)]
        self._budget -= allowed - self._walk.budget
        self.is_partial |= self._walk.budget <= 0
        return total

    def weigh_one_more_item(self, container: Any) -> dict[str, float]:
        """What each item after the first adds."""
        first, *others = _some_items(container, length(container) or 0) or [None]
        self.weigh(first)
        weights = [self.weigh(item) for item in others]
        devices = {device for weight in weights for device in weight}
        return {device: sum(each.get(device, 0) for each in weights) / len(weights) for device in devices}

    def _forget_if_full(self) -> None:
        """After this, a part of something that was weighed earlier may be counted a second time."""
        if max(len(self._walk.objects), len(self._seen) / 2) > _MOST_OBJECTS / 4:
            self._walk, self._seen = self._scope.new_walk(), set()
            self._walk.boundaries |= self._weighed
        if len(self._addresses) > _MOST_ADDRESSES:
            self._addresses.clear()

    def _take_in(self, objects: list[Any]) -> dict[str, int]:
        walk, first, self._python_bytes = self._walk, len(self._walk.objects), 0
        for obj in objects:
            self._count(obj)
            walk.add(obj)
        walk.thin_out = self._set_aside_if_long
        try:
            walk.drain()
        finally:
            walk.thin_out = None  # a cycle would keep all that was weighed alive
        found = {"cpu": self._python_bytes}
        for node in range(first, len(walk.objects)):
            found["cpu"] += _OVERHEAD.get(type(walk.readers.get(node)), 0)
            if (extent := walk.extents.get(node)) and extent.address not in self._addresses:
                self._addresses.add(extent.address)
                found[extent.device] = found.get(extent.device, 0) + extent.nbytes
        return found

    def _set_aside_if_long(self, obj: Any, referents: Any) -> Any:
        if len(self._walk.objects) > _MOST_OBJECTS or len(self._seen) > 2 * _MOST_OBJECTS:
            # The tensors that are waiting still get to their storages, which is where the bytes are.
            self.is_partial = True
            return [] if type(self._walk.readers.get(self._walk.index[id(obj)])) in _DATA_READERS else None
        if _item_count(obj) > 2 * _SAMPLE and not self._is_attributes(obj):
            self._unsampled.append(obj)
            self._weighed.add(id(obj))
            self._walk.budget -= 2 * _SAMPLE
            if _base(obj) is None:
                self._python_bytes += arrays.field(obj, "nbytes")
                return None  # The walk then skips the array, whose reader would list every item.
            return []
        found: list[Any] = referents(obj)
        for each in found:
            if type(each) is not OrderedDict or each:  # Every torch module has a dozen empty ones.
                self._count(each)
        return found

    @staticmethod
    def _is_attributes(obj: Any) -> bool:
        """A dict of unlike things, of which a sample says nothing."""
        return (
            type(obj) is dict
            and len(obj) < _MOST_ATTRIBUTES
            and all(type(key) is str for key in list(obj)[:1])
        )

    def _count(self, obj: object) -> None:
        if id(obj) not in self._seen:
            self._seen.add(id(obj))
            self._python_bytes += sys.getsizeof(obj) if inert.is_exactly(obj, _PLAIN) else _SMALL_OBJECT
