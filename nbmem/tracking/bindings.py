"""Which of the user's names a cell has bound anew."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import takewhile

from nbmem.adapters.scope import UNDERSCORES, Scope

_INPUT = re.compile(r"_i\d+")


class Bindings:
    """IPython adds names for every cell, so going through them all would get slower and slower."""

    def __init__(self) -> None:
        self.ids: dict[str, int] = {}
        self._marker: str | None = None  # the newest `_i7`. A dict keeps its order, so new names follow it

    def update(self, scope: Scope, written: Iterable[str]) -> set[str]:
        """Returns the names that are new, or have another value."""
        namespace, marker = scope.namespace, self._marker
        keys = list(namespace) if marker not in namespace else None
        try:
            newest = (
                keys[::-1] if keys else list(takewhile(lambda key: key is not marker, reversed(namespace)))
            )
        except RuntimeError:  # a thread has bound a name meanwhile
            newest = list(namespace)[::-1]
        names = [key for key in newest if type(key) is str]
        self._marker = next(filter(_INPUT.fullmatch, names), None if keys else marker)
        before, self.ids = self.ids, {}
        for name in (*before, *reversed(names), *UNDERSCORES, *written):
            is_known = name in before and name[0] != "_"
            if name in namespace and (is_known or not (_INPUT.fullmatch(name) or scope.is_output(name))):
                self.ids[name] = id(namespace.get(name))
        return {name for name, identity in self.ids.items() if before.get(name) != identity}
