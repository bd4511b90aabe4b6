"""Python's own library: containers that have a bound, and objects that keep their memory in C."""

from __future__ import annotations

import array
import ast
import builtins
import ctypes
import functools
import io
import mmap
import re
import sys
from collections import deque
from typing import Any

from nbmem import wording
from nbmem.heap import Extent, Reader, frames, safe_access
from nbmem.heap.safe_access import CONTAINERS
from nbmem.heap.walk import IGNORED
from nbmem.libraries import Library

_CAPACITY = re.compile(r"(\w*_)?(capacity|buffer_size)")
# These names just as often count tokens or pixels. They can rule out a finding, but cannot predict a size.
_PERHAPS_CAPACITY = re.compile(rf"{_CAPACITY.pattern}|_*(max_?(len|length|size|items)|memory_size)")
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")
_WRITTEN_IN_C = 1 << 7 | 1 << 8  # the flags "cannot be instantiated" and "immutable"
_basic_size = vars(type)["__basicsize__"].__get__
_maxlen = vars(deque)["maxlen"].__get__
_RAW_BUFFERS = (bytearray, array.array, mmap.mmap, memoryview, ctypes.Array)  # Arrays can be views of these.


class StandardLibrary(Library):
    module = "builtins"

    def reader_for(self, cls: type) -> Reader | None:
        if issubclass(cls, (bytearray, array.array)):
            return _RawBufferReader()
        if issubclass(cls, io.BytesIO):
            return _BytesIoReader()
        # Each traceback that IPython prints leads to the parse trees of whole files, often 40,000 objects.
        return IGNORED if issubclass(cls, ast.AST) else None

    def describe(self, obj: Any) -> str | None:
        if not safe_access.is_exactly(obj, CONTAINERS):
            return None
        return f"{safe_access.type_name(obj)} of {wording.count(len(obj), 'item')}"

    def length(self, obj: Any) -> int | None:
        return len(obj) if safe_access.is_large_text(obj) or type(obj) is bytearray else None

    def is_opaque(self, cls: type) -> bool | None:
        if safe_access.class_name(cls) == "StgDict":
            return False  # It is part of every ctypes class, but names no module.
        return True if issubclass(cls, io.StringIO) else None

    def namespaces(self, shell: Any) -> dict[str, object]:
        found = {f"sys.{name}": getattr(sys, name) for name in ("stdin", "stdout", "stderr")}
        return found | {"logging.Logger.manager": safe_access.loaded("logging", "Logger", "manager")}


class _RawBufferReader(Reader):
    noun = "bytes"

    def extent(self, obj: Any) -> Extent | None:
        span = writable_range(obj)
        return Extent("cpu", span.start, len(span), own=True) if span else None

    def start(self, obj: Any) -> int | None:
        return span.start if (span := writable_range(obj)) else None


class _BytesIoReader(Reader):
    """A `BytesIO` keeps a `bytes` object in its first field. `getvalue` would resize or copy that."""

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        field = id(obj) + _basic_size(object)
        is_open = _has_bytes_in_first_field() and ctypes.c_void_p.from_address(field).value
        return [(".getvalue()", ctypes.py_object.from_address(field).value)] if is_open else []


@functools.cache
def _has_bytes_in_first_field() -> bool:
    probe = io.BytesIO(data := b"probe")
    return ctypes.c_void_p.from_address(id(probe) + _basic_size(object)).value == id(data)


def _attributes_like(owner: object, pattern: re.Pattern[str]) -> list[object]:
    pairs = list(dict.items(safe_access.instance_vars(owner)))
    return [value for name, value in pairs if type(name) is str and pattern.fullmatch(name)]


def may_be_bounded(obj: object) -> bool:
    """A deque with a `maxlen`, or an object that seems to know its capacity, as a replay buffer does."""
    if safe_access.is_a(obj, deque):
        return capacity(obj) is not None
    return any(type(each) is int and each > 0 for each in _attributes_like(obj, _PERHAPS_CAPACITY))


def capacity(container: object, owner: object = None) -> int | None:
    """A deque's `maxlen`, or the bound that `owner`, a queue or a shuffle or replay buffer, puts on it."""
    if safe_access.is_a(container, deque) and (maxlen := _maxlen(container)) is not None:
        return int(maxlen)
    if owner is None or not safe_access.is_a(container, (list, deque)):
        return None
    if safe_access.is_instance(owner, "queue", "Queue") or safe_access.is_instance(owner, "asyncio", "Queue"):
        is_items = any(safe_access.attribute(owner, name) is container for name in ("queue", "_queue"))
        found = [safe_access.attribute(owner, name) for name in ("maxsize", "_maxsize") if is_items]
    else:
        found = _attributes_like(owner, _CAPACITY)
    return next((each for each in found if type(each) is int and each > 0), None)


def built_in_base(cls: Any) -> Any:
    """The nearest of its bases that is written in C."""
    while True:
        flags = safe_access.class_flags(cls)
        has_c_constructor = type(safe_access.class_vars(cls).get("__new__")) is type(len)
        # A class that is written in Python and has any field is known to the collector. SWIG's are not.
        has_c_fields = not flags & safe_access.COLLECTED_TYPE and _basic_size(cls) > _basic_size(object)
        if has_c_constructor or has_c_fields or not flags & safe_access.HEAP_TYPE or flags & _WRITTEN_IN_C:
            return cls
        cls = vars(type)["__base__"].__get__(cls)


def is_pythons(cls: type) -> bool:
    return frames.module_of(cls).partition(".")[0] in sys.stdlib_module_names


def is_native(cls: type) -> bool:
    """Whether its instances may keep memory in C or C++ that nbmem cannot see."""
    base = built_in_base(cls)
    package, name = frames.module_of(base).partition(".")[0], safe_access.class_name(base)
    if package in ("builtins", ""):
        # Extensions that name no module end up here too. Most of Python's own classes are in lower case.
        is_built_in = not name[0].isupper() or name in (*vars(builtins), "NoneType", "NotImplementedType")
        return not is_built_in
    if package == "torch":  # TorchScript's objects count, but dtypes, tensors and the like do not.
        return safe_access.is_heap_type(base) and not issubclass(base, tuple)
    return package == "sqlite3" or package not in (*sys.stdlib_module_names, "numpy", "pandas")


def matters_to_cleanup(cls: type) -> bool:
    """Whether a cleanup must know if its instances die, though they hold no other object."""
    return issubclass(cls, _RAW_BUFFERS) or is_native(cls)


def has_pickling(obj: object) -> bool:
    """Whether a library says how to pickle it. The user's own `__getstate__` may leave things out."""
    classes = (cls for cls in safe_access.class_mro(type(obj)) if cls is not object)
    defining = [cls for cls in classes if not safe_access.class_vars(cls).keys().isdisjoint(_PICKLING)]
    return bool(defining) and not frames.is_users_class(defining[0])


def writable_range(obj: Any) -> range | None:
    """The addresses of a `bytearray` or the like, into which `frombuffer` makes views."""
    if not safe_access.is_a(obj, _RAW_BUFFERS):
        return None
    try:
        with memoryview(obj) as view:
            start = ctypes.addressof(ctypes.c_char.from_buffer(view))
            return range(start, start + view.nbytes)
    except (TypeError, ValueError, BufferError):  # It is read-only, empty or closed.
        return None
