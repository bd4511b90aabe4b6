"""The places inside an object that hold others: how to write them in a path, and how to change them."""

from __future__ import annotations

import contextlib
import keyword
import math
import types
import unicodedata
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbmem.heap import safe_access
from nbmem.heap.frames import local_variables

MISSING: Any = type("Missing", (), {})
_LONGEST_KEY = 80
_FRAME_OF = {
    types.GeneratorType: "gi_frame",
    types.CoroutineType: "cr_frame",
    types.AsyncGeneratorType: "ag_frame",
}
# These computed attributes of built-in types only return a stored object, so they are safe to read.
_PLAIN_GETTERS: tuple[tuple[type, tuple[str, ...]], ...] = (
    (BaseException, ("__traceback__", "__context__", "__cause__", "args")),
    (types.TracebackType, ("tb_next",)),
    (types.FrameType, ("f_back",)),
    (types.FunctionType, ("__defaults__", "__kwdefaults__")),
    (types.CellType, ("cell_contents",)),
    (types.BuiltinFunctionType, ("__self__",)),
    (types.GeneratorType, ("gi_yieldfrom",)),
)


@dataclass(eq=False, repr=False)
class Slot:
    """A dict's item, a list's or deque's position, a class's attribute, or the field that `key` names."""

    container: Any
    key: Any
    is_field: bool = False

    def _base(self) -> Any:
        bases = () if self.is_field else (OrderedDict, dict, list, deque)
        return next((base for base in bases if safe_access.is_a(self.container, base)), None)

    def _descriptor(self) -> Any:
        classes = map(safe_access.class_vars, safe_access.class_mro(type(self.container)))
        return next(names[self.key] for names in classes if self.key in names)

    def read(self) -> Any:
        """The value, or MISSING."""
        base = self._base()
        try:
            if base in (dict, OrderedDict):
                return dict.get(self.container, self.key, MISSING)
            if base:
                return base.__getitem__(self.container, self.key)
            if safe_access.is_a(self.container, type):
                return safe_access.class_vars(self.container)[self.key]
            return self._descriptor().__get__(self.container)
        except (LookupError, AttributeError, ValueError):
            return MISSING

    def write(self, value: Any) -> None:
        if base := self._base():
            base.__setitem__(self.container, self.key, value)
        elif safe_access.is_a(self.container, type):
            type.__setattr__(self.container, self.key, value)
        else:
            self._descriptor().__set__(self.container, value)

    def delete(self) -> None:
        self._base().__delitem__(self.container, self.key)


def is_name(name: object) -> bool:
    """Whether it can be typed as it is. Python normalises the names in code."""
    is_identifier = type(name) is str and name.isidentifier() and not keyword.iskeyword(name)
    return is_identifier and unicodedata.is_normalized("NFKC", str(name))


def literal(value: object) -> str:
    """Its `repr`, with no backtick, since that marks code in nbmem's displays."""
    return repr(value).replace("`", r"\x60")


def attribute_step(name: object) -> str:
    return f".{name}" if is_name(name) else ".__dict__" + key_step(name)


def key_step(key: object) -> str:
    if is_literal(key) and len(text := literal(key)) <= _LONGEST_KEY:
        return f"[{text}]"
    return f" -> value under a {safe_access.type_name(key)} key"


def is_literal(key: Any, depth: int = 0) -> bool:
    if type(key) is tuple:
        return depth < 3 and all(is_literal(part, depth + 1) for part in key)
    if type(key) is int:
        return key.bit_length() < 256
    if type(key) is float:
        return math.isfinite(key)
    return safe_access.is_exactly(key, (str, bool, bytes, types.NoneType))


def children(obj: Any, wanted: set[int], as_attributes: bool) -> Iterator[tuple[str, int, Slot | None]]:
    """(step in a path, id of the child, its slot if that can be changed) for the children in `wanted`."""
    if safe_access.is_a(obj, dict):
        for key, value in list(dict.items(obj)):
            if id(value) in wanted:
                yield (attribute_step if as_attributes else key_step)(key), id(value), Slot(obj, key)
            if id(key) in wanted:
                yield f" -> {safe_access.type_name(key)} used as a key", id(key), None
    base: Any
    for base in (list, tuple, deque):
        if safe_access.is_a(obj, base):
            for position, item in enumerate(list(base.__iter__(obj))):
                if id(item) in wanted:
                    yield f"[{position}]", id(item), None if base is tuple else Slot(obj, position)
    for step, child, slot in _fields(obj):
        if id(child) in wanted:
            yield step, id(child), slot


def _fields(obj: Any) -> Iterator[tuple[str, Any, Slot | None]]:
    if safe_access.is_a(obj, type):
        yield ".__dict__", safe_access.class_dict(obj), None
        yield ".__mro__", safe_access.class_mro(obj), None
        return
    variables = safe_access.instance_vars(obj)
    yield ".__dict__", variables, None
    for name, value in list(dict.items(variables)):
        yield attribute_step(name), value, Slot(variables, name)
    for name, value, settable in stored_fields(obj):
        yield f".{name}", value, Slot(obj, name, is_field=True) if settable else None
    for cls, names in _PLAIN_GETTERS:
        for name in names if safe_access.is_a(obj, cls) else ():
            slot = Slot(obj, name, is_field=True) if cls is types.CellType else None
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield f".{name}", vars(cls)[name].__get__(obj), slot
    prefix, frame = "", obj
    for cls, name in _FRAME_OF.items():
        if type(obj) is cls:
            prefix, frame = f".{name}", getattr(obj, name)
            yield prefix, frame, None
    if type(frame) is types.FrameType:
        for name, value in local_variables(frame).items():
            yield f"{prefix}.f_locals{key_step(name)}", value, None
    yield ".__class__", type(obj), None


def stored_fields(obj: object) -> Iterator[tuple[str, Any, bool]]:
    """(name, value, whether it comes from `__slots__`) for the fields stored in the object itself."""
    for cls in safe_access.class_mro(type(obj)):
        names = safe_access.class_vars(cls)
        for name, descriptor in list(names.items()):
            if type(descriptor) is types.MemberDescriptorType:
                try:
                    yield name, descriptor.__get__(obj), "__slots__" in names
                except (AttributeError, TypeError):
                    continue
