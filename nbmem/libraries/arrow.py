"""Arrow's arrays and tables, which also hold pandas' text and Hugging Face's datasets.

A slice has the same buffers as the whole, so buffers are told apart by their addresses.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbmem import wording
from nbmem.heap import Allocation, Extent, Reader, safe_access
from nbmem.libraries import Copier, Library, derives_from, is_from

_MODULE = "pyarrow.lib"
_TABLES = ("Table", "RecordBatch")
_WITH_ROWS = (*_TABLES, "Array", "ChunkedArray")
_TEXT_TYPES = ("string", "large_string", "string_view")
# The indices are typed, since Arrow cannot tell the type of an empty list.
_TAKE_ALL = "{0}.take(__import__('pyarrow').array(range(len({0})), 'int64'))"


class Arrow(Library):
    module = _MODULE

    def reader_for(self, cls: type) -> Reader | None:
        return ArrowReader() if derives_from(cls, _MODULE, *_WITH_ROWS, "Buffer") else None

    def describe(self, obj: Any) -> str | None:
        rows = self.length(obj)
        return None if rows is None else f"Arrow {safe_access.type_name(obj)} of {wording.count(rows, 'row')}"

    def length(self, obj: Any) -> int | None:
        return len(obj) if _is_a(obj, *_WITH_ROWS) else None

    def is_opaque(self, cls: type) -> bool | None:
        return False if is_from(cls, "pyarrow") else None  # The others are types, schemas and open files.

    def can_pickle(self, obj: Any) -> bool | None:
        # A dataset's tables have a pickling that maps their files again, and does not copy them.
        is_datasets = derives_from(type(obj), "datasets.table", "Table")
        return True if is_datasets or _is_a(obj, *_WITH_ROWS, "Buffer") else None

    def copier(self, obj: Any) -> Copier | None:
        return Copier(_take_all, _TAKE_ALL) if _is_a(obj, *_WITH_ROWS) else None


def _is_a(obj: object, *names: str) -> bool:
    """A subclass of the user's could run their code."""
    return derives_from(type(obj), _MODULE, *names) and is_from(type(obj), "pyarrow")


def _take_all(obj: Any) -> Any:
    return obj.take(safe_access.loaded(_MODULE, "array")(range(len(obj)), "int64"))


class ArrowReader(Reader):
    has_allocations, effort = True, 2

    def allocations(self, obj: Any) -> Iterator[Allocation]:
        if _is_a(obj, "Buffer"):
            yield from _allocation("bytes", obj)
        for array in _arrays(obj):
            noun = "text" if str(array.type) in _TEXT_TYPES else "arrays"
            for buffer in filter(lambda each: each is not None, array.buffers()):
                yield from _allocation(noun, buffer)

    def shown_bytes(self, obj: Any) -> int:
        return int(obj.nbytes if _is_a(obj, *_WITH_ROWS) else obj.size)


def _arrays(obj: Any) -> Iterator[Any]:
    if _is_a(obj, *_TABLES):
        for column in obj.itercolumns():
            yield from _arrays(column)
    elif _is_a(obj, "ChunkedArray"):
        for chunk in obj.iterchunks():
            yield from _arrays(chunk)
    elif derives_from(type(obj), _MODULE, "Array"):
        yield obj
        if _is_a(obj, "DictionaryArray"):  # `buffers` has only its indices.
            yield from _arrays(obj.dictionary)


def _allocation(noun: str, buffer: Any) -> Iterator[Allocation]:
    while buffer.parent is not None:
        buffer = buffer.parent
    if buffer.size and buffer.is_cpu:
        # It may wrap a NumPy array, a `bytes` object or a mapped file.
        yield Allocation.at(noun, Extent("cpu", buffer.address, buffer.size, own=False))
