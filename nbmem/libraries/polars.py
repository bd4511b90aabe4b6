"""Polars' frames and series, read through Arrow's C data interface. It needs no pyarrow and copies nothing.

That interface gives each buffer's address, but only a slice's own length. Rust keeps the whole size next to
the address, a few pointers further on. `_ways_to_size` finds that place in a buffer whose size is known.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

from nbmem import wording
from nbmem.heap import Allocation, Extent, Reader, safe_access
from nbmem.libraries import BY_PICKLING, Copier, Library, derives_from, is_from

_WORD = 8
_SEARCHED_WORDS, _SEARCHED_DEPTH = 24, 3
_PROBE_LENGTH = 1237
_VIEW_FORMATS = (b"vu", b"vz")  # text and binary
# Bytes for each value, by the start of the format. Other types have their values in children.
_WIDTHS = {
    **dict.fromkeys((b"c", b"C"), 1),
    **dict.fromkeys((b"s", b"S", b"e"), 2),
    **dict.fromkeys((b"i", b"I", b"f", b"tdD"), 4),
    **dict.fromkeys((b"l", b"L", b"g", b"ts", b"tD", b"tt", b"+L"), 8),
    **dict.fromkeys((b"d:", b"_pl", *_VIEW_FORMATS), 16),
    b"b": 1 / 8,
}
_Release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class _Schema(ctypes.Structure):
    pass


class _Array(ctypes.Structure):
    pass


def _shared_fields(cls: Any) -> list[tuple[str, Any]]:
    links = [("children", ctypes.POINTER(ctypes.POINTER(cls))), ("dictionary", ctypes.POINTER(cls))]
    return [*links, ("release", _Release), ("private_data", ctypes.c_size_t)]


_Schema._fields_ = [
    *((name, ctypes.c_char_p) for name in ("format", "name", "metadata")),
    *((name, ctypes.c_int64) for name in ("flags", "n_children")),
    *_shared_fields(_Schema),
]
_Array._fields_ = [
    *((name, ctypes.c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_size_t)),
    *_shared_fields(_Array),
]
_Getter = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Polars(Library):
    module = "polars"

    def reader_for(self, cls: type) -> Reader | None:
        return PolarsReader() if derives_from(cls, _core(), "PyDataFrame", "PySeries") else None

    def describe(self, obj: Any) -> str | None:
        rows = self.length(obj)
        return (
            None if rows is None else f"Polars {safe_access.type_name(obj)} of {wording.count(rows, 'row')}"
        )

    def length(self, obj: Any) -> int | None:
        if not _is_table(obj):
            return None
        frame, series = (safe_access.attribute(obj, name) for name in ("_df", "_s"))
        return int(frame.height() if series is None else series.len())

    def is_opaque(self, cls: type) -> bool | None:
        # Polars' allocator keeps freed pages for some seconds, and a query would be charged for those.
        return False if safe_access.loaded(_core(), safe_access.class_name(cls)) is cls else None

    def can_pickle(self, obj: Any) -> bool | None:
        return True if _is_table(obj) else None

    def copier(self, obj: Any) -> Copier | None:
        return BY_PICKLING if _is_table(obj) else None  # `clone` shares the buffers.

    def shorten_path(self, root: str, objects: list[Any], steps: list[str], at: int, holder: Any) -> None:
        if steps[at] in ("._df", "._s") and _is_table(holder):
            steps[at] = ""


def _core() -> str:
    return "polars._plr" if "polars._plr" in sys.modules else "polars.polars"


def _is_table(obj: object) -> bool:
    return is_from(type(obj), "polars") and derives_from(type(obj), "polars", "DataFrame", "Series")


class PolarsReader(Reader):
    has_allocations, effort = True, 4

    def allocations(self, obj: Any) -> Iterator[Allocation]:
        with _own_memory() as memory:
            for series in obj.get_columns() if hasattr(obj, "get_columns") else [obj]:
                if str(series.dtype()) != "Object":  # Exporting those is not implemented.
                    for schema, chunk in _chunks(series):
                        yield from _allocations(schema, chunk, memory)

    def shown_bytes(self, obj: Any) -> int:
        return int(obj.estimated_size())


def _chunks(series: Any) -> Iterator[tuple[_Schema, _Array]]:
    capsule, schema = series.__arrow_c_stream__(), _Schema()
    stream = _open_capsule(capsule, b"arrow_array_stream")
    get_schema, get_next = (_Getter * 2).from_address(stream)
    if get_schema(stream, ctypes.addressof(schema)):
        return
    try:
        while not get_next(stream, ctypes.addressof(chunk := _Array())) and chunk.release:
            try:
                yield schema, chunk
            finally:
                chunk.release(ctypes.addressof(chunk))
    finally:
        schema.release(ctypes.addressof(schema))


def _allocations(schema: _Schema, array: _Array, memory: int | None) -> Iterator[Allocation]:
    width = next((width for start, width in _WIDTHS.items() if schema.format.startswith(start)), 0)
    sizes = {}
    if width and array.length and array.n_buffers > 1:
        visible = int(width * (array.offset + array.length))
        found = (_follow(memory, array, way) for way in _ways_to_size())
        sizes[array.buffers[1]] = next((size for size in found if size and size >= visible), visible)
    if schema.format in _VIEW_FORMATS and array.n_buffers > 3:  # The last buffer has the others' sizes.
        lengths = (ctypes.c_int64 * (array.n_buffers - 3)).from_address(array.buffers[array.n_buffers - 1])
        sizes.update(zip(array.buffers[2 : array.n_buffers - 1], lengths, strict=True))
    noun = "text" if schema.format in _VIEW_FORMATS else "arrays"
    yield from (Allocation.at(noun, Extent("cpu", at, size, own=False)) for at, size in sizes.items() if size)
    for number in range(array.n_children):
        yield from _allocations(schema.children[number].contents, array.children[number].contents, memory)


@contextlib.contextmanager
def _own_memory() -> Iterator[int | None]:
    """Reading through this file cannot crash on a bad address. Only Linux has it."""
    try:
        descriptor = os.open("/proc/self/mem", os.O_RDONLY)
    except OSError:
        yield None
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _words(memory: int | None, address: int, count: int) -> list[int]:
    with contextlib.suppress(OSError, OverflowError, TypeError):
        return memoryview(os.pread(memory, count * _WORD, address)).cast("Q").tolist() if memory else []
    return []


def _follow(memory: int | None, array: _Array, way: tuple[int, ...]) -> int | None:
    """The word after the buffer's address, if that is where `way` leads. Each step is an offset in words."""
    words = [array.private_data]
    for offset in way:
        if len(words := _words(memory, words[0] + _WORD * offset, 2)) < 2:
            return None
    return words[1] if words[0] == array.buffers[1] else None


@functools.cache
def _ways_to_size() -> set[tuple[int, ...]]:
    """Numbers and text have different layouts. Other types count only what a slice shows."""
    new, found = safe_access.loaded("polars", "Series"), set()
    for value, width in ((1, 8), ("a", 16)):
        with _own_memory() as memory:
            for _, array in _chunks(new([value] * _PROBE_LENGTH)[:2]._s):
                level: list[tuple[tuple[int, ...], int]] = [((), array.private_data)]
                for _ in range(_SEARCHED_DEPTH):
                    level = [
                        ((*way, offset), word)
                        for way, address in level
                        for offset, word in enumerate(_words(memory, address, _SEARCHED_WORDS))
                    ]
                ways = (way for way, word in level if word == array.buffers[1])
                found.add(
                    next((way for way in ways if _follow(memory, array, way) == width * _PROBE_LENGTH), ())
                )
    return found - {()}
