"""pandas' DataFrames and Series. Their values are NumPy or Arrow arrays, which the walk finds by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbmem.heap import safe_access
from nbmem.libraries import (
    BY_PICKLING,
    OWN_PICKLING,
    Copier,
    DataFile,
    Library,
    Recipe,
    add_missing,
    is_from,
    recipe,
)
from nbmem.libraries import numpy as arrays


class Pandas(Library):
    module = "pandas"

    def length(self, obj: Any) -> int | None:
        return len(safe_access.attribute(obj, "_mgr").axes[-1]) if is_table(obj) else None

    def can_pickle(self, obj: Any) -> bool | None:
        return True if is_pandas(obj) and safe_access.attribute(obj, "_pa_array") is not None else None

    def copier(self, obj: Any) -> Copier | None:
        return BY_PICKLING if is_table(obj) else None  # `copy` shares the columns that Arrow has.

    def reduce(self, obj: Any, file: DataFile, lender_of: Callable[[Any], Any]) -> Recipe | None:
        if not is_table(obj):
            return OWN_PICKLING if is_pandas(obj) else None
        make, arguments, state = obj.__reduce_ex__(4)[:3]
        added = {
            name: value
            for name, value in safe_access.instance_vars(obj).items()
            if name not in obj._internal_names_set and (is_table(value) or not is_pandas(value))
        }
        return recipe(make, arguments, _fill_table, (state, added))

    def shorten_path(self, root: str, objects: list[Any], steps: list[str], at: int, holder: Any) -> None:
        if steps[at] == "._mgr" and is_pandas(holder):
            end = next((n for n in range(at + 1, len(objects)) if _is_values(objects[n])), at + 1)
            steps[at:end] = [" -> values", *[""] * (end - at - 1)]


def _is_values(obj: object) -> bool:
    return arrays.is_array(obj) or is_from(type(obj), "pyarrow")


def is_pandas(obj: object) -> bool:
    return safe_access.class_module(type(obj)).partition(".")[0] == "pandas"


def is_table(obj: object) -> bool:
    """A pandas DataFrame or Series."""
    return is_pandas(obj) and safe_access.attribute(obj, "_mgr") is not None


def unshare(table: Any) -> None:
    """Give a DataFrame or Series its own copy of its values, in place."""
    table._update_inplace(table.copy(deep=True))


def _fill_table(table: Any, state: tuple[Any, dict[str, Any]]) -> None:
    table.__setstate__(state[0])
    add_missing(table, state[1])
    unshare(table)  # pandas' copy-on-write no longer knows which other tables share these values.
