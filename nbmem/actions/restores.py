"""What undo has to put back. These records are saved to disk together with their values."""

from __future__ import annotations

import itertools
import unicodedata
from collections import deque
from dataclasses import dataclass
from typing import Any

from nbmem.adapters import tensors
from nbmem.heap import inert
from nbmem.heap.slots import MISSING, Slot


@dataclass
class Restore:
    """Comes back under a new name. Subclasses go back to their old place unless it has been taken since."""

    label: str
    value: Any

    def values(self) -> list[Any]:
        return [self.value]

    def place(self) -> Any:
        """The container that it goes back into."""
        return None

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        """Returns what to tell the user, if anything."""
        label = unicodedata.normalize("NFKC", self.label)  # as Python does with the names that are typed
        words = "".join(c if c != "_" and f"_{c}".isidentifier() else " " for c in label).split()
        stem = "recovered_" + "_".join(words)
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in namespace)
        namespace[name] = self.value
        return name

    def _put_aside(self, namespace: dict[str, Any]) -> str:
        return f"{Restore.put_back(self, namespace)} (because {self.label} has a new value)"


@dataclass
class IntoSlot(Restore):
    slot: Slot
    was_deleted: bool  # or else set to None
    quiet: bool = False

    def place(self) -> Any:
        return self.slot.container

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        current = self.slot.read()
        if (
            current is self.value
            or current is (MISSING if self.was_deleted else None)
            or self._is_thinned(current)
        ):
            self.slot.write(self.value)
            return None if self.quiet else self.label
        return None if self.quiet else self._put_aside(namespace)

    def _is_thinned(self, current: Any) -> bool:
        """Whether `current` is the copy of a tuple that cleanup left, with None for some of its items."""
        if not inert.is_a(self.value, tuple) or type(current) is not type(self.value):
            return False
        pairs = itertools.zip_longest(current, self.value, fillvalue=MISSING)
        plain = (int, float, str, bytes, tuple)  # saved by value, so equal but no longer the same object
        return all(
            new is None or new is old or (inert.is_exactly(new, plain) and new == old) for new, old in pairs
        )


@dataclass
class IntoUnderscore(Restore):
    """`_`, `__` or `___`, unless a newer output has moved in."""

    quiet: bool

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        shell = inert.loaded("IPython.core.getipython", "get_ipython")()
        if self.label in namespace:
            return None if self.quiet else self._put_aside(namespace)
        # IPython stops updating them unless its three copies stay the same object.
        shell.push({self.label: self.value}, interactive=False)
        setattr(shell.displayhook, self.label, self.value)
        return None if self.quiet else self.label


@dataclass
class IntoContainer(Restore):
    """`value` is a list of (key or position, item)."""

    container: Any
    keys: list[Any]  # of a dict, in their order

    def place(self) -> Any:
        return self.container

    def values(self) -> list[Any]:
        return [*(part for pair in self.value for part in pair), *self.keys]

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        if inert.is_a(self.container, set):
            self.container.update(item for _, item in self.value)
            return self.label
        left = self._into_dict() if inert.is_a(self.container, dict) else self._into_sequence()
        if not left:
            return self.label
        return f"{self.label}, with some entries in {Restore(self.label, left).put_back(namespace)}"

    def _into_dict(self) -> dict[Any, Any]:
        """Returns the entries whose keys have new values."""
        container, old = self.container, set(self.keys)
        taken = {key: item for key, item in self.value if container.setdefault(key, item) is not item}
        for key in [*self.keys, *(key for key in container if key not in old)]:  # hooks run in this order
            slot = Slot(container, key)
            if (item := slot.read()) is not MISSING:
                slot.delete()
                slot.write(item)
        return taken

    def _into_sequence(self) -> list[Any]:
        """Returns the oldest items, which a bounded deque would have dropped by now."""
        container, present = self.container, set(map(id, self.container))
        absent = [
            pair
            for pair in self.value
            if id(pair[1]) not in present or inert.is_exactly(pair[1], inert.ATOMS)
        ]
        most = container.maxlen if inert.is_a(container, deque) else None
        excess = 0 if most is None else max(0, len(container) + len(absent) - most)
        for position, item in absent[excess:]:
            container.insert(max(0, position - excess), item)
        return [item for _, item in absent[:excess]]


@dataclass
class IntoGradient(Restore):
    parameter: Any

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        # A newer gradient, or a parameter that has moved since, makes the old one meaningless.
        fits = all(getattr(self.parameter, n) == getattr(self.value, n) for n in ("device", "dtype", "shape"))
        if tensors.grad(self.parameter) is not None or not fits:
            return None
        self.parameter.grad = self.value
        return self.label
