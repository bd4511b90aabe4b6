"""A tracked run's figures by line, through a trace function, and by layer, through global forward hooks.

A hook on saved tensors would count the layers too, but it turns off autograd's check for in-place changes.
"""

from __future__ import annotations

import bisect
import contextlib
import dis
import importlib
import inspect
import linecache
import sys
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from nbmem.analysis.scan import Scope
from nbmem.errors import NbmemError
from nbmem.heap.walk import Walk
from nbmem.libraries.registry import reading_the_heap
from nbmem.libraries.torch import autograd, layers, models, tensors
from nbmem.records import ByName, Layer, SourceLine
from nbmem.tracking.sampler import LineSampler, Section

_TOO_QUICK = 30e-6  # No large buffer can be filled or freed in so few seconds.
_ALWAYS_READ = 3  # The first few times that a line runs, memory is read however quick it was.
_MOST_SHAPES = 8  # A model's calls with further shapes of input are not measured.
_BUDGET = 500_000  # references to follow from a model's output


@dataclass
class _LineTotals:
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


def _is_awaiting(frame: FrameType) -> bool:
    """Python reports a pause at `await` as a return, but the line is not over."""
    operations = {dis.opname[each] for each in frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 4 : 2]}
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE and operations & {"RESUME", "YIELD_FROM"})


class LineTracer:
    """Follows `codes`, and the functions that are `named`, which the tracked code has yet to define."""

    def __init__(self, sampler: LineSampler, codes: Collection[CodeType], named: Collection[str]) -> None:
        self._sampler, self._codes = sampler, set(codes)
        self._named, self._file = set(named), ""
        self._running: dict[int, tuple[_LineTotals, Section]] = {}  # by the id of the frame
        self._totals: dict[tuple[str, str], dict[int, _LineTotals]] = {}
        self._resumed_at = 0.0

    @contextlib.contextmanager
    def tracing(self, frame: FrameType | None, file: str) -> Iterator[None]:
        """It also follows a `frame` that is running already, and the top-level statements of a `file`."""
        self._file = file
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
            for key in list(self._running):
                self._end_line(key)

    def rows(self) -> tuple[SourceLine, ...]:
        return tuple(
            SourceLine(
                name,
                number,
                linecache.getline(file, number).rstrip()[:100],
                totals.hits,
                ByName(totals.change),
                ByName({device: totals.peak[device] for device in totals.change}),
            )
            for (file, name), by_line in self._totals.items()
            for number, totals in sorted(by_line.items())
        )

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        is_top_level = not code.co_flags & inspect.CO_OPTIMIZED and code.co_name.startswith("<")
        is_in_file = code.co_filename == self._file and (is_top_level or code.co_name in self._named)
        if not is_in_file and code not in self._codes:
            return None
        self._sampler.read()
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line" or (event == "return" and not _is_awaiting(frame)):
            self._end_line(id(frame))
        if event == "line" and frame.f_lineno:
            name = frame.f_code.co_name
            where = frame.f_code.co_filename, "" if name.startswith("<") else name
            totals = self._totals.setdefault(where, defaultdict(_LineTotals))[frame.f_lineno]
            totals.hits += 1
            self._running[id(frame)] = totals, self._sampler.begin()
        self._resumed_at = time.perf_counter()
        return self._on_event

    def _end_line(self, frame_id: int) -> None:
        totals, section = self._running.pop(frame_id, (None, None))
        is_quick = time.perf_counter() - self._resumed_at <= _TOO_QUICK
        if totals is None or totals.hits <= _ALWAYS_READ or not is_quick:
            self._sampler.read()
        if totals and section:
            self._sampler.open.remove(section)
            totals.change.update(section.above_start(self._sampler.latest))
            totals.peak |= Counter(section.above_start(section.highest))


class LayerTracker:
    def __init__(self, scope: Callable[[], Scope]) -> None:
        self._torch: Any = importlib.import_module("torch")
        self._scope, self._thread = scope, threading.get_ident()
        self._running: list[int] = []  # ids of modules, outermost first
        self._starts: list[int] = []  # autograd's sequence number at each change of the innermost module
        self._innermost: list[int] = []
        self._shapes: dict[tuple[int, int], set[object]] = {}
        self._tables: dict[str, list[Layer]] = {}
        hooks = self._torch.nn.modules.module
        self._handles = [
            hooks.register_module_forward_pre_hook(self._entered),
            hooks.register_module_forward_hook(self._left, always_call=True),
        ]

    def finish(self) -> tuple[Layer, ...]:
        """For each model that was called, the call that saved the most."""
        for handle in self._handles:
            handle.remove()
        tables = sorted(self._tables.values(), key=lambda rows: -rows[0].activations - rows[0].parameters)
        return tuple(row for rows in tables[:4] if rows[0].parameters or len(tables) == 1 for row in rows)

    def _is_a_plain_forward(self) -> bool:
        """Not one that is being compiled, or that checkpointing repeats during backward."""
        if self._torch.compiler.is_compiling():
            return False
        return threading.get_ident() == self._thread and not autograd.is_in_backward()

    def _note_innermost(self) -> None:
        self._starts.append(autograd.next_sequence_number())
        self._innermost.append(self._running[-1] if self._running else 0)

    def _entered(self, module: object, inputs: object) -> None:
        if self._is_a_plain_forward():
            self._running.append(id(module))
            self._note_innermost()

    def _left(self, module: object, inputs: tuple[Any, ...], output: object) -> None:
        if not self._is_a_plain_forward() or id(module) not in self._running:
            return
        while self._running.pop() != id(module):  # An interrupt skips the hooks of inner modules.
            pass
        self._note_innermost()
        if not self._running:
            try:
                with reading_the_heap():
                    self._measure(module, inputs, output)
            except Exception as error:
                message = f"nbmem could not measure a forward pass ({error!r})."
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            self._starts, self._innermost = [], []

    def _measure(self, model: object, inputs: tuple[Any, ...], output: object) -> None:
        dense = (each for each in inputs if models.is_tensor(each) and tensors.is_strided(each))
        # With only keyword arguments, which these hooks do not get, every call may be a new shape.
        seen = self._shapes.setdefault((id(model), self._torch.is_grad_enabled()), set())
        shape = tuple(map(tensors.shown_bytes, dense)) or len(seen)
        if shape in seen or len(seen) >= _MOST_SHAPES:
            return
        seen.add(shape)
        scope = self._scope()
        title, walk = _title(scope, model), Walk(scope.policy(), _BUDGET)
        names = layers.layer_names(title, model)
        walk.add(output)
        walk.drain()

        def layer_of(node: int) -> str | None:
            at = bisect.bisect(self._starts, autograd.sequence_number(walk.objects[node])) - 1
            return names.get(self._innermost[at], title) if at >= 0 and self._innermost[at] else None

        saved = layers.saved_activations(walk, layer_of, models.state(model).values())
        rows = layers.rows(title, model, saved, is_training=bool(saved))
        if title not in self._tables or rows[0].activations > self._tables[title][0].activations:
            self._tables[title] = rows


def _title(scope: Scope, model: object) -> str:
    named = [(name, value) for name in scope.names() if models.is_module(value := scope.namespace.get(name))]
    paths = (layers.layer_names(name, value).get(id(model)) for name, value in named)
    return min(filter(None, paths), key=len, default=type(model).__name__)
