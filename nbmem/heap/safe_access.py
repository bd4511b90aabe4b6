"""Reading objects and classes through base-class descriptors, so that none of the user's code runs.

`isinstance`, `getattr`, `repr`, `==` and hashing a class can all run it. Use these instead.
"""

from __future__ import annotations

import dis
import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any, NamedTuple

CONTAINERS = (list, dict, set, deque, tuple)
CODE_TYPES = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
ATOMS = (int, float, str, bytes, bool, types.NoneType)  # These hold no other object.
ATOM_IDS = frozenset(map(id, ATOMS))
TEXT_IDS = frozenset(map(id, (str, bytes)))
LARGE_TEXT = 2**18  # A `str` or `bytes` of this length is a buffer. A shorter one is plain data.
HEAP_TYPE, COLLECTED_TYPE = 1 << 9, 1 << 14  # CPython's Py_TPFLAGS_HEAPTYPE and Py_TPFLAGS_HAVE_GC
_C_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)

module_vars: Callable[[Any], dict[str, Any]] = vars(types.ModuleType)["__dict__"].__get__
class_name: Callable[[type], Any] = vars(type)["__name__"].__get__
class_qualname: Callable[[type], Any] = vars(type)["__qualname__"].__get__
class_flags: Callable[[type], Any] = vars(type)["__flags__"].__get__
class_mro: Callable[[type], Any] = vars(type)["__mro__"].__get__
class_vars: Callable[[type], Any] = vars(type)["__dict__"].__get__


def is_a(obj: object, classes: type | tuple[type, ...]) -> bool:
    """`isinstance` for classes with an ordinary metaclass."""
    return issubclass(type(obj), classes)


def is_exactly(obj: object, classes: tuple[type, ...]) -> bool:
    return any(type(obj) is cls for cls in classes)


def is_large_text(obj: Any) -> bool:
    return (type(obj) is str or type(obj) is bytes) and len(obj) >= LARGE_TEXT


def has_large_text(objects: list[Any]) -> bool:
    text = compress(objects, map(TEXT_IDS.__contains__, map(id, map(type, objects))))
    return max(map(len, text), default=0) >= LARGE_TEXT


def is_instance(obj: object, module: str, name: str) -> bool:
    """`isinstance` for the class `module.name`. False if that has not been imported."""
    # `type.__subclasscheck__` skips the metaclass, whose own check could run the user's code.
    cls = loaded(module, name)
    return cls is not None and type.__subclasscheck__(cls, type(obj))


def is_heap_type(cls: type) -> bool:
    """Whether the class was made at run time, like every class that is written in Python."""
    return bool(class_flags(cls) & HEAP_TYPE)


def type_name(obj: object) -> str:
    return str(class_name(type(obj)))


def class_module(cls: type) -> str:
    name = class_vars(cls).get("__module__")
    return name if type(name) is str else ""


def class_dict(cls: type) -> dict[str, Any]:
    """The real dict behind a class's read-only `__dict__`."""
    real: dict[str, Any] = gc.get_referents(class_vars(cls))[0]
    return real


def instance_vars(obj: object) -> dict[str, Any]:
    """An object's `__dict__`, or an empty dict. Reading it can allocate it, so do not do so in bulk."""
    for cls in class_mro(type(obj)):
        descriptor = class_vars(cls).get("__dict__")
        if is_a(descriptor, _C_DESCRIPTORS):
            try:
                found = descriptor.__get__(obj)
            except (AttributeError, TypeError):
                break
            return found if is_a(found, dict) else {}
    return {}


def attribute(obj: object, name: str) -> Any:
    """An instance attribute, or None."""
    return dict.get(instance_vars(obj), name)


def loaded(module: str, *path: str) -> Any:
    """`module.path...` if that is imported already, or None. It imports nothing, lazily or not."""
    found: Any = sys.modules.get(module)
    for name in path:
        if is_a(found, types.ModuleType):
            found = module_vars(found).get(name)
        else:
            found = class_vars(found).get(name) if is_a(found, type) else None
    return found


def unlistable() -> object:
    """The one object that `gc.get_referents` must never get, or None.

    Up to Python 3.12.5 `_asyncio` lists iterators that it has freed. Dropping that list frees them again,
    and the next collection never ends (CPython's gh-122695).
    """
    return sys.modules.get("_asyncio") if (3, 12) <= sys.version_info < (3, 12, 6) else None


def is_importable(cls: type) -> bool:
    """Whether a module keeps this class permanently, unlike one that was made inside a function."""
    if not is_heap_type(cls):
        return True
    return loaded(class_module(cls), *class_qualname(cls).split(".")) is cls


def subclasses(*bases: type) -> Mapping[int, type]:
    """The classes and all of their subclasses, by id."""
    found: dict[int, type] = {}
    waiting = list(bases)
    while waiting:
        cls = waiting.pop()
        if id(cls) not in found:
            found[id(cls)] = cls
            waiting += type.__subclasses__(cls)
    return found


class CodeNames(NamedTuple):
    read: frozenset[str]  # globals
    written: frozenset[str]
    words: frozenset[str]  # globals and attributes alike


@functools.lru_cache(maxsize=1024)
def code_names(code: types.CodeType) -> CodeNames:
    """The names that a function's code mentions, including the code of the functions inside it."""
    inner = [code_names(constant) for constant in code.co_consts if type(constant) is types.CodeType]
    instructions = list(dis.get_instructions(code))
    read = {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    written = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    return CodeNames(
        frozenset(read.union(*(each.read for each in inner))),
        frozenset(written.union(*(each.written for each in inner))),
        frozenset(set(code.co_names).union(*(each.words for each in inner))),
    )
