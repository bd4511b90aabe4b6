"""Objects that keep their memory where no walk can see it, such as a FAISS index or a PIL image."""

from __future__ import annotations

import array
import builtins
import ctypes
import io
import mmap
import sys
from typing import Any

from nbmem.heap import inert, origin

_WRITTEN_IN_C = 1 << 7 | 1 << 8  # the flags "cannot be instantiated" and "immutable"
_basic_size = vars(type)["__basicsize__"].__get__
_EXPORTERS = (bytearray, array.array, mmap.mmap, memoryview, ctypes.Array)
_SIZED = (str, bytes, bytearray, array.array, io.BytesIO, io.StringIO)


def built_in_base(cls: Any) -> Any:
    """The nearest of its bases that is written in C."""
    while True:
        flags = inert.class_flags(cls)
        has_c_constructor = type(inert.class_vars(cls).get("__new__")) is type(len)
        # A class that is written in Python and has any field is known to the collector. SWIG's are not.
        has_c_fields = not flags & inert.COLLECTED_TYPE and _basic_size(cls) > _basic_size(object)
        if has_c_constructor or has_c_fields or not flags & inert.HEAP_TYPE or flags & _WRITTEN_IN_C:
            return cls
        cls = vars(type)["__base__"].__get__(cls)


def is_native(cls: type) -> bool:
    base = built_in_base(cls)
    package, name = origin.module_of(base).partition(".")[0], inert.class_name(base)
    if package in (
        "builtins",
        "",
    ):  # also claimed by extensions that name no module; Python's own are lower case
        is_pythons = not name[0].isupper() or name in (*vars(builtins), "NoneType", "NotImplementedType")
        return not is_pythons
    if package == "torch":  # TorchScript, but not dtypes, tensors and the like
        return bool(inert.class_flags(base) & inert.HEAP_TYPE) and not issubclass(base, tuple)
    return package == "sqlite3" or package not in (*sys.stdlib_module_names, "numpy", "pandas")


def matters_to_cleanup(cls: type) -> bool:
    """Whether a cleanup must know if its instances die, though they hold no other object."""
    return issubclass(cls, _EXPORTERS) or is_native(cls)


def size(obj: object) -> int:
    """What Python knows of an object's own size, without running its code."""
    if inert.is_exactly(obj, (*_SIZED, list, tuple, dict, set)):
        return sys.getsizeof(obj)
    return object.__sizeof__(obj)


def writable_range(obj: Any) -> range | None:
    """The addresses of a `bytearray` or the like, into which `frombuffer` makes views."""
    if not inert.is_a(obj, _EXPORTERS):
        return None
    try:
        with memoryview(obj) as view:
            start = ctypes.addressof(ctypes.c_char.from_buffer(view))
            return range(start, start + view.nbytes)
    except (TypeError, ValueError, BufferError):  # it is read-only, empty or closed
        return None
