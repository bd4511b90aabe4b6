"""What nbmem knows about each library: where its objects keep memory, how to name them, and how to save them.

Each file here has one `Library`, which is listed in `registry`. nbmem never imports a library itself: it
finds the library in `sys.modules` once the user has imported it. Read objects through `safe_access`, since
`isinstance` and `getattr` can run user code.
"""

from __future__ import annotations

import contextlib
import ctypes
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from nbmem.heap import Entry, Reader, frames, safe_access
from nbmem.heap.walk import Walk
from nbmem.wording import MIB

Recipe = tuple[Any, ...]  # How to rebuild an object, in the form that `__reduce__` returns.
OWN_PICKLING: Recipe = NotImplemented  # Tells the pickler to ask the object itself.
IN_IMPORTS = "the RAM that imports have taken"  # a key of the notes for `Library.unnamed_objects`
CHUNK = 16 * MIB  # Saved data is copied this much at a time.


class Library:
    """Override only what the library needs. `reader_for` alone gives sizes and holders."""

    module = ""  # Nothing below is called until the user has imported this.

    def is_imported(self) -> bool:
        return self.module in sys.modules

    def reader_for(self, cls: type) -> Reader | None:
        """What tells a walk about the buffers and hidden references of this class's instances."""
        return None

    def describe(self, obj: Any) -> str | None:
        """A few words for the table of holders, such as 'float32 tensor 64x10'."""
        return None

    def length(self, obj: Any) -> int | None:
        """How many values or rows it has, which tells concatenating from, say, a wider dtype."""
        return None

    def emptying_method(self, obj: Any) -> str | None:
        """The name of the method that drops what `obj` has collected. nbmem does not edit its insides."""
        return None

    def is_opaque(self, cls: type) -> bool | None:
        """Whether growth that nothing explains may be in its instances. With None, any native class's may."""
        return None

    def can_pickle(self, obj: Any) -> bool | None:
        """True if undo is to save all of it by its own pickling, and False if it cannot be saved."""
        return None

    def copier(self, obj: Any) -> Copier | None:
        """How to copy a table or the like, so that the copy shares no memory with what it was cut from."""
        return None

    def planned_buffers(self, obj: Any) -> Iterable[PlannedBuffer]:
        """What using `obj` will fill in native code, where the guard cannot stop it."""
        return ()

    def reduce(self, obj: Any, file: DataFile, lender_of: Callable[[Any], Any]) -> Recipe | None:
        """How to save an object for undo. Write large data to `file`, which may go into the recipe.

        `lender_of` gives the object whose memory another one borrows, or None.
        """
        return None

    def unnamed_objects(self, walk: Walk, notes: dict[str, Any]) -> Iterable[object]:
        """Objects with buffers that `walk` may have missed.

        `notes` is kept from one snapshot to the next, unless a cell frees RAM that was in no buffer.
        """
        return ()

    def roots(self, shell: Any) -> Iterable[Entry]:
        """Places where the library keeps the user's objects, and from which a cleanup may take them."""
        return ()

    def namespaces(self, shell: Any) -> dict[str, object]:
        """Objects from which nearly everything can be reached, by their paths. Walks stop at them."""
        return {}

    def registry_advice(self, objects: list[Any], dropped_note: str) -> RegistryAdvice | None:
        """What to tell the user if a registry of this library's is among the `objects` that hold memory."""
        return None

    def path_cost(self, obj: Any) -> float | None:
        """How much harder a path gets to read by going through `obj`. An ordinary object costs 1."""
        return None

    def shorten_path(self, root: str, objects: list[Any], steps: list[str], at: int, holder: Any) -> None:
        """Rewrite `steps` in place from `at`, an attribute of `holder`. `steps[n]` starts at `objects[n]`."""

    def while_reading(self) -> AbstractContextManager[object]:
        """Turns off whatever would run user code when the library's objects are read."""
        return contextlib.nullcontext()

    def after_walk(self, walk: Walk, first: int) -> None:
        """Repairs any harm done by reading the nodes from `first` on. It runs even after an interrupt."""


class Copier(NamedTuple):
    make: Callable[[Any], Any]
    code: str  # the same as Python, with the object in place of each `{0}`


BY_PICKLING = Copier(
    lambda obj: pickle.loads(pickle.dumps(obj)), "__import__('pickle').loads(__import__('pickle').dumps({0}))"
)


class PlannedBuffer(NamedTuple):
    """A buffer in RAM that will be filled before anything comes out of it."""

    what: str  # such as "shuffle buffer"
    items: int
    item_bytes: int
    item: str  # such as "batches of 32"
    advice: str  # It is followed by "or use a buffer of ...".


class RegistryAdvice(NamedTuple):
    """With `release`, the finding gets an action that calls it for each of `items`, and cannot be undone."""

    summary: str
    advice: str
    label: str = ""
    items: Sequence[Any] = ()
    release: Callable[[Any], object] | None = None
    loses: str = ""
    code: str | None = None  # the same as Python


class DataFile:
    """Moves raw memory to a file and back a little at a time, because memory is short."""

    def __init__(self, file: Any, progress: Callable[[int], object] = id) -> None:
        self.file, self.progress = file, progress

    def write(self, address: int, nbytes: int) -> int:
        """Returns the position to give to `read`."""
        position: int = self.file.tell()
        for start in range(0, nbytes, CHUNK):
            self.progress(self.file.write(_memory(address + start, min(CHUNK, nbytes - start))))
        return position

    def read(self, position: int, address: int, nbytes: int) -> None:
        self.file.seek(position)
        for start in range(0, nbytes, CHUNK):
            length = min(CHUNK, nbytes - start)
            if self.file.readinto(_memory(address + start, length)) != length:
                raise EOFError("the saved copy is cut short")
            self.progress(length)


def _memory(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


def recipe(make: Any, arguments: tuple[Any, ...], fill: Any, state: Any) -> Recipe:
    """Rebuild an object with `obj = make(*arguments)`, and then `fill(obj, state)`."""
    return make, arguments, state, None, None, fill


def is_from(cls: type, package: str) -> bool:
    return frames.module_of(cls).partition(".")[0] == package


def derives_from(cls: type, module: str, *names: str) -> bool:
    """`issubclass` for any of the module's classes with these names, if they have been imported."""
    bases = (safe_access.loaded(module, name) for name in names)
    return any(base is not None and type.__subclasscheck__(base, cls) for base in bases)


def add_missing(obj: Any, variables: dict[str, Any]) -> None:
    """Give back the attributes that an object's own pickling leaves out, such as a table's `name`."""
    present = safe_access.instance_vars(obj)
    present.update({name: value for name, value in variables.items() if name not in present})
