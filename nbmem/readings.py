"""The base of all records, and those that tracking makes for every cell. The rest are in `records`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")
DISPLAY_ONLY = {"display_only": True}
NO_NAME = "<no name>"  # stands for outputs, tracebacks and whatever else holds memory unnamed


class ByName(Mapping[str, Value]):
    """A read-only dict."""

    def __init__(self, items: Mapping[str, Value] | None = None) -> None:
        self._items = dict(items or {})

    def __getitem__(self, name: str) -> Value:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def plain(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


class Record:
    def to_dict(self) -> dict[str, Any]:
        """The same data, ready for `json.dumps`."""
        assert is_dataclass(self)
        return {f.name: plain(getattr(self, f.name)) for f in fields(self) if not f.metadata}


class Result(Record):
    """A record that displays itself. `render` builds on this module, so it is looked up late."""

    def __repr__(self) -> str:
        return str(importlib.import_module("nbmem.render").as_text(self))

    def __str__(self) -> str:
        importlib.import_module("nbmem.render.shown").remember(self)
        return repr(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as `.json`, or as one self-contained `.html` file."""
        importlib.import_module("nbmem.render.files").save(self, path)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return str(importlib.import_module("nbmem.render").as_html(self))


@dataclass(frozen=True)
class Worker(Record):
    """A child process. `growth` is since it was first weighed, and None if that was just now."""

    pid: int
    name: str
    private: int
    growth: int | None


@dataclass(frozen=True, repr=False)
class Cell(Result):
    """One run. `change` and `peak` are by device, counted from the level at its `start`."""

    cell: int | None
    seconds: float
    start: ByName[int]
    change: ByName[int]
    peak: ByName[int]
    peak_at_least: tuple[str, ...] = ()  # devices whose peak was sampled, and may have been higher
    failed: bool = False
    source: str = ""  # the first line
    workers: int = 0  # the most private memory that child processes were seen to have
    # Bytes by (name, device) when it ended, for the largest names.
    _held: Mapping[tuple[str, str], int] = field(default_factory=dict, metadata=DISPLAY_ONLY, compare=False)


class Curve(NamedTuple):
    """How one cell's memory moved. Each point is (seconds since its start, bytes by device)."""

    cell: int | None
    points: tuple[tuple[float, Mapping[str, int]], ...]
