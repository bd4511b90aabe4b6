"""Which variables were created since some moment, and so go with `--scope` or a rollback."""

from __future__ import annotations

import sys
import types
from collections.abc import Collection

from nbmem.adapters.scope import Scope
from nbmem.errors import NbmemError, suggestion
from nbmem.heap import inert

_DEFINITIONS = (types.ModuleType, types.FunctionType, types.BuiltinFunctionType, type)


def variables(scope: Scope) -> dict[str, int]:
    return {name: id(scope.namespace.get(name)) for name in scope.names()}


def created(
    scope: Scope, before: dict[str, int], imported: Collection[str], keep: Collection[str]
) -> list[str]:
    """All new names but imports, functions, classes, aliases of earlier variables, and `keep`."""
    for name in keep:
        if name not in scope.namespace:
            hint = suggestion(name, scope.names(), "Give names of variables.")
            raise NbmemError(f"Nothing was removed, since there is no variable {name} to keep. {hint}")
    earlier, found = set(before.values()), []
    for name in scope.names():
        value = scope.namespace.get(name)
        if (
            name in before
            or name in keep
            or name in imported
            or name.startswith("__")
            or scope.is_ipythons(name)
        ):
            continue
        is_alias = id(value) in earlier and not inert.is_exactly(value, inert.ATOMS)
        if not is_alias and not _is_definition(value) and not _is_from_a_module(scope, name, value):
            found.append(name)
    return found


def _is_definition(value: object) -> bool:
    """A decorated function counts, and so do nbmem's own handles, which hold the result."""
    is_decorated = type(inert.attribute(value, "__wrapped__")) is types.FunctionType
    return (
        inert.is_a(value, _DEFINITIONS)
        or is_decorated
        or inert.class_module(type(value)).startswith("nbmem.")
    )


def _is_from_a_module(scope: Scope, name: str, value: object) -> bool:
    """As after `from module import *`."""
    if inert.is_exactly(value, (int, bool, types.NoneType)):  # every module's `i = 0` is the same object
        return False
    modules = (
        inert.module_vars(each) for each in list(sys.modules.values()) if inert.is_a(each, types.ModuleType)
    )
    return any(each is not scope.namespace and each.get(name, scope) is value for each in modules)
