"""`%%memtrack --modules`: what each layer saves for backward, seen through global forward hooks.

A pack hook would count the same, but it turns off autograd's check for in-place changes.
"""

from __future__ import annotations

import bisect
import importlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

from nbmem.adapters import layers, models, scan, tensors
from nbmem.adapters.scope import Scope
from nbmem.records import Layer

_MOST_SHAPES = 8  # for each model; later calls with other shapes are not measured
_BUDGET = 500_000


class Forwards:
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
        return (
            not self._torch.compiler.is_compiling()
            and threading.get_ident() == self._thread
            and self._torch._C._current_graph_task_id() == -1
        )

    def _mark(self) -> None:
        self._starts.append(self._torch._C._autograd._get_sequence_nr())
        self._innermost.append(self._running[-1] if self._running else 0)

    def _entered(self, module: object, inputs: object) -> None:
        if self._is_a_plain_forward():
            self._running.append(id(module))
            self._mark()

    def _left(self, module: object, inputs: tuple[Any, ...], output: object) -> None:
        if not self._is_a_plain_forward() or id(module) not in self._running:
            return
        while self._running.pop() != id(module):  # an interrupt skips the hooks
            pass
        self._mark()
        if not self._running:
            try:
                with scan.holding_still():
                    self._measure(module, inputs, output)
            except Exception as error:
                warnings.warn(
                    f"nbmem could not measure a forward pass ({error!r}).", RuntimeWarning, stacklevel=1
                )
            self._starts, self._innermost = [], []

    def _measure(self, model: object, inputs: tuple[Any, ...], output: object) -> None:
        shapes = (
            tensors.shown_bytes(each)
            for each in inputs
            if models.is_tensor(each) and tensors.is_strided(each)
        )
        # With only keyword arguments, which these hooks do not get, every call may be a new shape.
        seen = self._shapes.setdefault((id(model), self._torch.is_grad_enabled()), set())
        shape = (*shapes,) or len(seen)
        if shape in seen or len(seen) >= _MOST_SHAPES:
            return
        seen.add(shape)
        scope = self._scope()
        title, walk = _title(scope, model), scope.new_walk(_BUDGET)
        names = layers.layer_names(title, model)
        walk.add(output)
        walk.drain()

        def layer_of(node: int) -> str | None:
            at = bisect.bisect(self._starts, tensors.sequence_number(walk.objects[node])) - 1
            return names.get(self._innermost[at], title) if at >= 0 and self._innermost[at] else None

        saved = layers.saved_activations(walk, layer_of, models.state(model).values())
        rows = layers.rows(title, model, saved, is_training=bool(saved))
        if title not in self._tables or rows[0].activations > self._tables[title][0].activations:
            self._tables[title] = rows


def _title(scope: Scope, model: object) -> str:
    named = [(name, value) for name in scope.names() if models.is_module(value := scope.namespace.get(name))]
    paths = (layers.layer_names(name, value).get(id(model)) for name, value in named)
    return min(filter(None, paths), key=len, default=type(model).__name__)
