"""Which storages are parked. A mark goes when its storage dies, so that deleting a name leaves nothing."""

from __future__ import annotations

import functools
import weakref
from typing import Any

from nbmem.heap import Parked

marks: dict[int, Parked] = {}  # by the id of a storage
_watches: dict[int, weakref.ref[Any]] = {}


def mark(storage: Any, parked: Parked) -> None:
    key = id(storage)
    marks[key] = parked
    # The callback is all C, so it cannot swallow a KeyboardInterrupt in the user's code.
    _watches[key] = weakref.ref(storage, functools.partial(marks.pop, key))
    if len(_watches) > 2 * len(marks):
        for dead in _watches.keys() - marks.keys():
            del _watches[dead]
