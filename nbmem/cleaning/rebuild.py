"""Recipes that take an ordinary object apart and put it together again, in the form that pickle asks for.

They copy an object's real fields and do not ask it for its state: `__getstate__` is written for checkpoints,
and leaves things out (LBFGS and schedulers break). Each object is made empty first, so cycles are fine.
"""

from __future__ import annotations

import contextlib
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

from nbmem.adapters.native import built_in_base
from nbmem.errors import NbmemError
from nbmem.heap import inert
from nbmem.heap.slots import MISSING, Slot, stored_fields

Recipe = tuple[Any, ...]
_SUPPORTED = (OrderedDict, defaultdict, dict, list, set, deque, tuple, types.SimpleNamespace, object)
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__dict__", "__qualname__", "__module__", "__doc__")


def recipe(make: Any, arguments: tuple[Any, ...], fill: Any, state: Any) -> Recipe:
    return make, arguments, state, None, None, fill


def has_recipe(obj: object) -> bool:
    base = built_in_base(type(obj))
    is_code = inert.is_exactly(obj, (types.FunctionType, types.CellType, types.MethodType))
    return is_code or inert.is_a(obj, BaseException) or any(base is each for each in _SUPPORTED)


def recipe_for(obj: Any, leads_back: Callable[[object], bool]) -> Recipe | None:
    """None leaves the object to its own `__reduce_ex__`. `leads_back` tells which parts are in a cycle."""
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
            _new, (built_in_base(cls), cls), _fill, (None, None, dict(inert.instance_vars(obj)), fields)
        )
    base: Any = built_in_base(cls)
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
    if base is object and type(cls.__hash__) is types.FunctionType:
        # A set in a cycle asks for the hash before the object is filled, so what it can have comes first.
        early = [{k: v for k, v in each.items() if not leads_back(v)} for each in (variables, fields)]
        if sum(map(len, early)) < len(variables) + len(fields):
            _check_hash(obj, early)
            return recipe(_with_fields, (cls, *early), _fill, (None, None, dict(variables), fields))
    items: Any = None
    if issubclass(base, dict):
        items = list(base.items(obj))
    elif base in (list, set, deque):
        items = (list(base.__iter__(obj)), vars(deque)["maxlen"].__get__(obj) if base is deque else None)
    return recipe(
        _new, (base, cls), _fill, (base, items, None if variables is obj else dict(variables), fields)
    )


def _with_fields(cls: type, variables: dict[str, Any], fields: dict[str, Any]) -> Any:
    obj: Any = object.__new__(cls)
    _fill(obj, (None, None, variables, fields))
    return obj


def _check_hash(obj: Any, early: list[dict[str, Any]]) -> None:
    try:
        hash(obj)
    except TypeError:  # then it is in no set
        return
    try:
        hash(_with_fields(type(obj), *early))
    except AttributeError:
        raise NbmemError(
            f"a {inert.type_name(obj)} could not be put together again, since its hash depends on itself"
        ) from None


def same(obj: Any) -> Any:
    return obj


def add_missing(obj: Any, variables: dict[str, Any]) -> None:
    """Give back the attributes that an object's own pickling leaves out, such as a table's `name`."""
    present = inert.instance_vars(obj)
    present.update({name: value for name, value in variables.items() if name not in present})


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
        inert.instance_vars(obj).clear()  # so that they come in their old order
        inert.instance_vars(obj).update(variables)
    for name, value in fields.items():
        with contextlib.suppress(AttributeError):  # a read-only field of a built-in exception
            Slot(obj, name, is_field=True).write(value)
