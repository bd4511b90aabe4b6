"""`--lines`: change and peak for each line, through a trace function."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from nbmem.adapters import models
from nbmem.errors import NbmemError
from nbmem.hunt.closeup import Closeup, Stretch
from nbmem.readings import ByName
from nbmem.records import SourceLine

_TOO_QUICK = 30e-6  # seconds, in which no large buffer can be filled or freed
_ALWAYS_READ = 3  # the first times that a line runs


@dataclass
class _Tally:
    hits: int = 0
    change: Counter[str] = field(default_factory=Counter)
    peak: Counter[str] = field(default_factory=Counter)


def code_of(function: Any) -> CodeType:
    """A module stands for its `forward`."""
    inner = inspect.unwrap(function.forward if models.is_module(function) else function)
    code = getattr(inner, "__code__", None)
    if type(code) is not CodeType:
        kind = type(function).__name__
        raise NbmemError(f"A {kind} has no lines to follow. Give a function, a method or a module.")
    return code


class Lines:
    """Follows `codes`, and the functions of the same files that are `named`, which need not exist yet."""

    def __init__(self, closeup: Closeup, codes: Collection[CodeType], named: Collection[str] = ()) -> None:
        self._closeup, self._codes = closeup, set(codes)
        self._named = {(code.co_filename, name) for code in codes for name in named}
        self._running: dict[int, tuple[_Tally, Stretch]] = {}  # by the id of the frame
        self._tallies: dict[tuple[str, str], dict[int, _Tally]] = {}
        self._resumed_at = 0.0

    @contextlib.contextmanager
    def tracing(self, frame: FrameType | None) -> Iterator[None]:
        """`frame` is one that is running already."""
        previous, previous_local = sys.gettrace(), frame and frame.f_trace
        sys.settrace(self._on_call)
        if frame:
            frame.f_trace = self._on_event
        try:
            yield
        finally:
            sys.settrace(previous)
            if frame:
                frame.f_trace = previous_local
                self._end_line(frame)

    def rows(self) -> tuple[SourceLine, ...]:
        return tuple(
            SourceLine(
                "" if name.startswith("<") else name,
                number,
                linecache.getline(file, number).rstrip()[:100],
                tally.hits,
                ByName(tally.change),
                ByName({device: tally.peak[device] for device in tally.change}),
            )
            for (file, name), tallies in self._tallies.items()
            for number, tally in sorted(tallies.items())
        )

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if code not in self._codes and (code.co_filename, code.co_name) not in self._named:
            return None
        self._closeup.read()
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if event in ("line", "return"):
            self._end_line(frame)
        if event == "line" and frame.f_lineno:
            where = frame.f_code.co_filename, frame.f_code.co_name
            tally = self._tallies.setdefault(where, defaultdict(_Tally))[frame.f_lineno]
            tally.hits += 1
            self._running[id(frame)] = tally, self._closeup.begin()
        self._resumed_at = time.perf_counter()
        return self._on_event

    def _end_line(self, frame: FrameType) -> None:
        tally, stretch = self._running.pop(id(frame), (None, None))
        if tally is None or tally.hits <= _ALWAYS_READ or time.perf_counter() - self._resumed_at > _TOO_QUICK:
            self._closeup.read()
        if tally and stretch:
            self._closeup.open.remove(stretch)
            tally.change.update(stretch.above_start(self._closeup.latest))
            tally.peak |= Counter(stretch.above_start(stretch.highest))
