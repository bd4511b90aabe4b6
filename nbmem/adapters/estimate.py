"""Rough sizes from samples, of Python objects as well as buffers. A million items cost no more than ten."""

from __future__ import annotations

import contextlib
import sys
import types
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nbmem.adapters import bounds
from nbmem.adapters.scope import Scope
from nbmem.heap import frames, inert, slots

_SAMPLE = 16
_SEQUENCES = (list, tuple, deque, set, frozenset, dict)
_PLAIN = (str, bytes, bytearray, int, float, complex, *_SEQUENCES)
_SMALL_OBJECT = 64  # bytes; asking any other object for its size could run the user's code
_BUDGET = 60_000  # references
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


def _some_items(container: Any, count: int) -> list[Any]:
    base, step = _base(container), max(1, count // _SAMPLE)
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
        pairs = list(dict.items(inert.instance_vars(obj)))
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
    """Weighs one thing after another. What two share counts for the first. Use it inside `holding_still`."""

    def __init__(self, scope: Scope) -> None:
        self._walk = scope.new_walk()
        self._unsampled: list[Any] = []
        self._python_bytes = 0
        self._seen: set[int] = set()
        self._addresses: set[int] = set()
        self.boundaries = self._walk.boundaries
        self.python_bytes = 0.0  # of all that has been weighed, outside buffers

    def weigh(self, obj: object) -> dict[str, float]:
        """Bytes by device."""
        self._walk.budget = _BUDGET
        total: dict[str, float] = {}
        waiting = [([obj], 1.0)]
        while waiting:
            objects, factor = waiting.pop()
            for device, nbytes in self._take_in(objects).items():
                total[device] = total.get(device, 0) + factor * nbytes
            self.python_bytes += factor * self._python_bytes
            while self._unsampled:
                container = self._unsampled.pop()
                count = length(container) or 0
                first, *others = _some_items(container, count) or [None]
                # The first item goes alone, and pays for whatever they all share.
                waiting += [(others, factor * (count - 1) / max(1, len(others))), ([first], factor)]
        return total

    def weigh_one_more_item(self, container: Any) -> dict[str, float]:
        """What each item after the first adds."""
        first, *others = _some_items(container, length(container) or 0) or [None]
        self.weigh(first)
        weights = [self.weigh(item) for item in others]
        devices = {device for weight in weights for device in weight}
        return {device: sum(each.get(device, 0) for each in weights) / len(weights) for device in devices}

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
            if (extent := walk.extents.get(node)) and extent.address not in self._addresses:
                self._addresses.add(extent.address)
                found[extent.device] = found.get(extent.device, 0) + extent.nbytes
        return found

    def _set_aside_if_long(self, obj: Any, referents: Any) -> list[Any]:
        if (length(obj) or 0) > 2 * _SAMPLE and not self._is_attributes(obj):
            self._unsampled.append(obj)
            return []
        found: list[Any] = referents(obj)
        for each in found:
            self._count(each)
        return found

    @staticmethod
    def _is_attributes(obj: Any) -> bool:
        """A dict of unlike things, of which a sample says nothing."""
        return type(obj) is dict and len(obj) < 200 and all(type(key) is str for key in list(obj)[:1])

    def _count(self, obj: object) -> None:
        if id(obj) not in self._seen:
            self._seen.add(id(obj))
            self._python_bytes += sys.getsizeof(obj) if inert.is_exactly(obj, _PLAIN) else _SMALL_OBJECT
