"""Rough sizes from samples, of Python objects as well as buffers. The cost does not grow with length."""

from __future__ import annotations

import contextlib
import gc
import types
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nbmem.analysis.scan import Scope
from nbmem.heap import frames, safe_access, slots
from nbmem.heap.sampling import container_base, size_function
from nbmem.heap.walk import Walk
from nbmem.libraries import numpy as arrays
from nbmem.libraries import registry as libraries
from nbmem.libraries import stdlib
from nbmem.libraries.torch import models, tensors

_SAMPLE_SIZE = 16
_DATA_READERS = (tensors.TensorReader, tensors.StorageReader)
# These count references. Once the total is spent, each further object gets only `_LEAST_BUDGET`.
_BUDGET, _LEAST_BUDGET, _TOTAL_BUDGET = 60_000, 500, 600_000
_MOST_OBJECTS = 8_000  # in a walk at one time, where each takes up to 900 bytes
_MOST_ADDRESSES = 10_000
_MOST_ATTRIBUTES = 200
_SMALL_DICT = 30
_DEPTH = 3
_MOST_PARTS = 100  # opened at each level
_MODULE_STEPS = frozenset(f".{name}" for name in models.MEMBER_TABLES[:2])


class SizeEstimator:
    """Measures one object after another. Memory that two of them share counts for the first.

    Use it inside `reading_the_heap`. It needs only a few MiB, because the guard uses it when RAM is short.
    """

    def __init__(self, scope: Scope) -> None:
        self._walk = Walk(scope.policy(ignores_empty=True))
        self.is_partial = False  # whether the latest measurement had to leave something out
        self._budget: float = _TOTAL_BUDGET
        self._measured: set[int] = set()
        self._to_sample: list[Any] = []
        self._new_python_bytes = 0
        self._seen: set[int] = set()
        self._addresses: set[int] = set()
        self.boundaries = self._walk.boundaries
        self.python_bytes = 0.0  # of all that has been measured, outside buffers

    def measure(self, obj: object) -> dict[str, float]:
        """Bytes by device."""
        self._forget_if_full()
        self._measured.add(id(obj))
        allowed = self._walk.budget = max(_LEAST_BUDGET, min(_BUDGET, self._budget))
        self.is_partial = False
        total: dict[str, float] = {}
        waiting = [([obj], 1.0)]
        while waiting:
            objects, factor = waiting.pop()
            for device, nbytes in self._measure_unseen(objects).items():
                total[device] = total.get(device, 0) + factor * nbytes
            self.python_bytes += factor * self._new_python_bytes
            while self._to_sample:
                container = self._to_sample.pop()
                count = _item_count(container)
                first, *others = _sample(container, count) or [None]
                # The first item is measured alone, so that what all items share is not scaled up.
                waiting += [(others, factor * (count - 1) / max(1, len(others))), ([first], factor)]
        self._budget -= allowed - self._walk.budget
        self.is_partial |= self._walk.budget <= 0
        return total

    def measure_one_more_item(self, container: Any) -> dict[str, float]:
        """What each item after the first adds."""
        first, *others = _sample(container, length(container) or 0) or [None]
        self.measure(first)
        sizes = [self.measure(item) for item in others]
        devices = {device for each in sizes for device in each}
        return {device: sum(each.get(device, 0) for each in sizes) / len(sizes) for device in devices}

    def _forget_if_full(self) -> None:
        """After this, a part of something that was measured earlier may be counted a second time."""
        if max(len(self._walk.objects), len(self._seen) / 2) > _MOST_OBJECTS / 4:
            self._walk, self._seen = Walk(self._walk.policy), set()
            self._walk.boundaries |= self._measured
        if len(self._addresses) > _MOST_ADDRESSES:
            self._addresses.clear()

    def _measure_unseen(self, objects: list[Any]) -> dict[str, int]:
        walk, first, self._new_python_bytes = self._walk, len(self._walk.objects), 0
        for obj in objects:
            self._add_own_size(obj)
            walk.add(obj)
        walk.drain(self._referents_unless_long)
        found = {"cpu": self._new_python_bytes}
        for node in range(first, len(walk.objects)):
            found["cpu"] += walk.readers[node].overhead if node in walk.readers else 0
            if (extent := walk.extents.get(node)) and extent.address not in self._addresses:
                self._addresses.add(extent.address)
                found[extent.device] = found.get(extent.device, 0) + extent.nbytes
        return found

    def _referents_unless_long(self, obj: Any) -> list[Any] | None:
        """What the walk should follow from `obj`. A long container is set aside, to be sampled later."""
        if len(self._walk.objects) > _MOST_OBJECTS or len(self._seen) > 2 * _MOST_OBJECTS:
            # The tensors that are waiting still get to their storages, which is where the bytes are.
            self.is_partial = True
            return [] if type(self._walk.readers.get(self._walk.index[id(obj)])) in _DATA_READERS else None
        if _item_count(obj) > 2 * _SAMPLE_SIZE and not self._is_attribute_dict(obj):
            self._to_sample.append(obj)
            self._measured.add(id(obj))
            self._walk.budget -= 2 * _SAMPLE_SIZE
            if container_base(type(obj)) is None:
                self._new_python_bytes += arrays.field(obj, "nbytes")
                return None  # The walk then skips the array, whose reader would list every item.
            return []
        found = gc.get_referents(obj)
        for each in found:
            if type(each) is not OrderedDict or each:  # Every torch module has a dozen empty ones.
                self._add_own_size(each)
        return found

    @staticmethod
    def _is_attribute_dict(obj: Any) -> bool:
        """Whether it is like a `__dict__`, whose values differ too much for a sample to represent them."""
        return type(obj) is dict and len(obj) < _MOST_ATTRIBUTES and type(next(iter(obj), "")) is str

    def _add_own_size(self, obj: object) -> None:
        if id(obj) not in self._seen:
            self._seen.add(id(obj))
            if safe_access.is_large_text(obj):  # The walk counts it, but pickle would copy it too.
                self.python_bytes += len(obj) * (type(obj) is str)  # type: ignore[arg-type]
            else:
                self._new_python_bytes += size_function(type(obj))(obj)


def parts(
    name: str, value: Any, boundaries: set[int], seen: set[int], with_data: bool = False
) -> list[tuple[str, Any, int | None]]:
    """(path, object, capacity) for a variable, and for the containers near its surface that have items.

    `with_data` adds the tensors, arrays and tables there.
    """
    found, level = [], [(name, value, None)]
    measure = any_length if with_data else length
    for depth in range(_DEPTH + 1):
        level = [each for each in level if id(each[1]) not in seen and id(each[1]) not in boundaries]
        seen.update(id(each[1]) for each in level)
        found += [
            (path, obj, stdlib.capacity(obj, owner))
            for path, obj, owner in level
            if not depth or measure(obj)
        ]
        level = [
            (path + step, member, obj)
            for path, obj, _ in (level[:_MOST_PARTS] if depth < _DEPTH else ())
            for step, member in _members(obj)
            if step not in _MODULE_STEPS
            and not safe_access.is_exactly(member, (str, int, float, bool, types.NoneType))
        ]
    return found


def length(obj: object) -> int | None:
    """How many items a built-in container has."""
    base = container_base(type(obj))
    return base and int(base.__len__(obj))


def any_length(obj: object) -> int:
    """Like `length`, but for the libraries' data too."""
    return length(obj) or libraries.first(each.length(obj) for each in libraries.imported()) or 0


def _item_count(obj: object) -> int:
    """How many objects a built-in container or an object array holds."""
    if arrays.is_array(obj):
        holds_objects = arrays.field(obj, "dtype").kind == "O" and arrays.field(obj, "flags").owndata
        return int(arrays.field(obj, "size")) if holds_objects else 0
    return length(obj) or 0


def _sample(container: Any, count: int) -> list[Any]:
    base, step = container_base(type(container)), max(1, count // _SAMPLE_SIZE)
    if base is None:
        return list(arrays.plain(container).flat[::step])
    if base in (list, tuple):
        return list(base.__getitem__(container, slice(None, None, step)))
    for _ in range(5):
        with contextlib.suppress(RuntimeError):  # Another thread may change it before the first item.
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
    elif container_base(type(obj)) is None and not safe_access.is_a(obj, (type, types.ModuleType)):
        pairs = list(islice(dict.items(safe_access.instance_vars(obj)), _MOST_ATTRIBUTES))
        yield from ((slots.attribute_step(name), value) for name, value in pairs)
