"""What undo has to put back. These records are saved to disk together with their values."""

from __future__ import annotations

import itertools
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

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        """Returns what to tell the user, if anything."""
        stem = "recovered_" + "_".join("".join(c if c.isalnum() else " " for c in self.label).split())
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in namespace and name.isidentifier())
        namespace[name] = self.value
        return name

    def _put_aside(self, namespace: dict[str, Any]) -> str:
        return f"{Restore.put_back(self, namespace)} (because {self.label} has a new value)"


@dataclass
class IntoSlot(Restore):
    slot: Slot
    was_deleted: bool  # or else set to None
    quiet: bool = False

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
class IntoContainer(Restore):
    """`value` is a list of (key or position, item)."""

    container: Any

    def values(self) -> list[Any]:
        return [part for pair in self.value for part in pair]

    def put_back(self, namespace: dict[str, Any]) -> str | None:
        container, taken = self.container, {}
        present = set(map(id, container)) if inert.is_a(container, (list, deque)) else set()
        for key, item in self.value:
            if inert.is_a(container, set):
                container.add(item)
            elif not inert.is_a(container, dict):
                if id(item) not in present or item is None or inert.is_exactly(item, (int, float, str, bool)):
                    container.insert(key, item)
            elif container.setdefault(key, item) is not item:
                taken[key] = item
        self.value = taken
        return (
            f"{self.label}, with some entries in {Restore.put_back(self, namespace)}" if taken else self.label
        )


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
