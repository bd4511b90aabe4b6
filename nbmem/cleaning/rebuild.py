"""Recipes that take an ordinary object apart and put it together again, in the form that pickle asks for.

They copy an object's real fields and do not ask it for its state: `__getstate__` is written for checkpoints,
and leaves things out (LBFGS and schedulers break). Each object is made empty first, so cycles are fine.
"""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict, defaultdict, deque
from typing import Any

from nbmem.heap import inert
from nbmem.heap.slots import MISSING, Slot, stored_fields

Recipe = tuple[Any, ...]
_SUPPORTED = (OrderedDict, defaultdict, dict, list, set, deque, tuple, types.SimpleNamespace, object)
_WRITTEN_IN_C = 1 << 7 | 1 << 8  # the flags "cannot be instantiated" and "immutable"
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__", "__doc__")


def recipe(make: Any, arguments: tuple[Any, ...], fill: Any, state: Any) -> Recipe:
    return make, arguments, state, None, None, fill


def recipe_for(obj: Any) -> Recipe | None:
    """None leaves the object to its own `__reduce_ex__`."""
    cls = type(obj)
    if cls is types.FunctionType:
        state = {name: getattr(obj, name) for name in _FUNCTION_FIELDS}
        return recipe(
            types.FunctionType,
            (obj.__code__, obj.__globals__, obj.__name__, None, obj.__closure__),
            _set_all,
            state,
        )
    if cls is types.CellType:
        contents = Slot(obj, "cell_contents", is_field=True).read()
        return recipe(
            types.CellType, (), _set_all, {} if contents is MISSING else {"cell_contents": contents}
        )
    if cls is types.MethodType:
        return types.MethodType, (obj.__func__, obj.__self__)
    if cls is types.TracebackType or cls is types.FrameType:
        return _nothing, ()
    if issubclass(cls, BaseException):
        fields = {
            name: vars(BaseException)[name].__get__(obj) for name in ("args", "__cause__", "__context__")
        }
        fields.update((name, value) for name, value, _ in stored_fields(obj) if value is not None)
        return recipe(
            _new, (_built_in_base(cls), cls), _fill, (None, None, dict(inert.instance_vars(obj)), fields)
        )
    base: Any = _built_in_base(cls)
    if not any(base is each for each in _SUPPORTED):
        return None
    fields = {
        name: value for name, value, is_slot in stored_fields(obj) if is_slot or name == "default_factory"
    }
    variables = inert.instance_vars(obj)
    if base is tuple:
        return recipe(
            _new, (tuple, cls, tuple(tuple.__iter__(obj))), _fill, (None, None, dict(variables), fields)
        )
    items: Any = None
    if issubclass(base, dict):
        items = list(base.items(obj))
    elif base in (list, set, deque):
        items = (list(base.__iter__(obj)), vars(deque)["maxlen"].__get__(obj) if base is deque else None)
    return recipe(
        _new, (base, cls), _fill, (base, items, None if variables is obj else dict(variables), fields)
    )


def _built_in_base(cls: Any) -> Any:
    while True:
        flags = inert.class_flags(cls)
        has_c_constructor = type(inert.class_vars(cls).get("__new__")) is types.BuiltinFunctionType
        if has_c_constructor or not flags & inert.HEAP_TYPE or flags & _WRITTEN_IN_C:
            return cls
        cls = vars(type)["__base__"].__get__(cls)


def _nothing() -> None:
    return None


def _new(base: Any, cls: type, *arguments: Any) -> Any:
    return base.__new__(cls, *arguments)


def _set_all(obj: object, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(obj, name, value)


def _fill(obj: Any, state: tuple[Any, Any, dict[str, Any] | None, dict[str, Any]]) -> None:
    base, items, variables, fields = state
    if items is not None and issubclass(base, dict):
        for key, value in items:
            base.__setitem__(obj, key, value)
    elif items is not None:
        base.__init__(obj, *(items if base is deque else items[:1]))
    if variables is None:  # the `self.__dict__ = self` idiom
        object.__setattr__(obj, "__dict__", obj)
    else:
        inert.instance_vars(obj).update(variables)
    for name, value in fields.items():
        with contextlib.suppress(AttributeError):  # a read-only field of a built-in exception
            Slot(obj, name, is_field=True).write(value)
