"""The reader for NumPy arrays, and so for pandas."""

from __future__ import annotations

import functools
import mmap
import sys
from typing import Any

from nbmem.adapters import models
from nbmem.heap import inert
from nbmem.heap.terms import Extent, Reader

_ATOMS = frozenset(map(id, inert.ATOMS))
_SAMPLE = 10_000


def array_type() -> Any:
    return inert.loaded("numpy", "ndarray")


def field(array: Any, name: str) -> Any:
    """An array's attribute, bypassing whatever its subclass defines."""
    return _getter(name)(array)


@functools.cache
def _getter(name: str) -> Any:
    return getattr(array_type(), name).__get__


def is_pandas(obj: object) -> bool:
    return inert.class_module(type(obj)).partition(".")[0] == "pandas"


def is_table(obj: object) -> bool:
    """A pandas DataFrame or Series."""
    return is_pandas(obj) and inert.attribute(obj, "_mgr") is not None


def unshare(table: Any) -> None:
    """Give a DataFrame or Series its own copy of its values, in place."""
    table._update_inplace(table.copy(deep=True))


def is_self_contained(array: Any) -> bool:
    """Whether it holds nothing but its own numbers."""
    return bool(field(array, "flags").owndata and not field(array, "dtype").hasobject)


def plain(array: Any) -> Any:
    """A view that is a bare ndarray. It keeps `array` alive, so do not store it."""
    return array_type().view(array, array_type())


def elements(array: Any) -> list[tuple[str, Any]]:
    """(step in a path, object) for what an object array shows, numbers and text aside."""
    if field(array, "dtype").kind != "O":
        return []
    # A column of text is judged by a sample. An object that is missed is later found as a stray.
    sample = plain(array).flat[:: 1 + field(array, "size") // _SAMPLE].tolist()
    if _ATOMS.issuperset(map(id, map(type, sample))):
        return []
    items = plain(array).ravel().tolist()
    step = "[{}]" if field(array, "ndim") == 1 else ".flat[{}]"
    return [(step.format(at), item) for at, item in enumerate(items) if id(type(item)) not in _ATOMS]


class ArrayReader(Reader):
    effort = 4

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        base = field(obj, "base")
        edges = elements(obj) if field(obj, "flags").owndata else []
        return edges if base is None else [(".base", base), *edges]

    def extent(self, obj: Any) -> Extent | None:
        nbytes, base = field(obj, "nbytes"), field(obj, "base")
        if not nbytes or (base is not None and (inert.is_a(base, array_type()) or models.is_tensor(base))):
            return None
        if field(obj, "flags").owndata:
            return Extent("cpu", self.start(obj), nbytes, True)
        # Bytes and maps go with the array if nothing else holds them. Of other lenders nothing is known.
        control = object()
        own_references = 2 if inert.attribute(obj, "_mmap") is base else 1
        alone = sys.getrefcount(base) - sys.getrefcount(control) <= own_references
        certain = alone and inert.is_exactly(base, (bytes, bytearray, mmap.mmap))
        # A broadcast or strided array spans other bytes than its `nbytes` says.
        reaches = [
            stride * (n - 1) for n, stride in zip(field(obj, "shape"), field(obj, "strides"), strict=True)
        ]
        first = self.start(obj) + sum(step for step in reaches if step < 0)
        span = sum(map(abs, reaches)) + field(obj, "itemsize")
        return Extent("cpu", first, span, own=False, certain=certain)

    def start(self, obj: Any) -> int:
        return int(field(obj, "__array_interface__")["data"][0])


def reader_for(cls: type) -> Reader | None:
    return ArrayReader() if issubclass(cls, array_type() or ()) else None
