"""Optimizers' steps: when they happen, what RAM one needs, and how to leave things usable after a stop."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbmem.errors import MemoryGuardError, MemoryGuardInterrupt
from nbmem.heap import frames, gc_queries, safe_access
from nbmem.libraries.torch import models, tensors

# For each of torch's optimizers, two counts of tensors of a parameter's size: the state that its first step
# makes for every parameter, and the least that any step needs temporarily, for one parameter at a time.
_COPIES = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "Adadelta"), (2, 2)),
    "Adamax": (2, 0),
    "Rprop": (2, 1),
    "RMSprop": (1, 1),
    "Adagrad": (0, 1),
    "ASGD": (1, 0),
    "SGD": (0, 0),
}
_ONE_MORE_COPY = ("amsgrad", "centered", "momentum")  # options that add to the state


class StepHook:
    """A function that torch calls with any optimizer, before ("pre") or after ("post") its step."""

    def __init__(self, when: str, callback: Callable[[Any], None]) -> None:
        self._when, self._callback = when, callback
        self._handle: Any = None
        self._compiler: Any = None
        self._uncompiled: Any = None

    def install(self) -> None:
        """It does nothing if it is installed already, or if torch has not been imported."""
        if self._handle is not None:
            return
        table = safe_access.loaded("torch.optim.optimizer", f"_global_optimizer_{self._when}_hooks")
        register = safe_access.loaded("torch.optim.optimizer", f"register_optimizer_step_{self._when}_hook")
        # The main thread may be looping over other hooks, and would fail if another thread added one.
        is_safe = not table or threading.current_thread() is threading.main_thread()
        self._compiler = safe_access.loaded("torch", "compiler")
        if register and self._compiler and is_safe:
            self._handle = register(self._hook)

    def remove(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def _hook(self, optimizer: Any, args: object, kwargs: object) -> None:
        if not self._compiler.is_compiling():
            # Under `torch.compile`, torch would otherwise try to compile each function that this calls.
            self._uncompiled = self._uncompiled or self._compiler.disable(self._callback)
            try:
                self._uncompiled(optimizer)
            except (MemoryGuardError, MemoryGuardInterrupt) as stop:
                stop.__traceback__ = None  # Its traceback then ends at the call of `step`.
                raise


class Steps(StepHook):
    """What the guard knows about each optimizer's latest step. It keeps none of them alive."""

    def __init__(self, before_step: Callable[[Any], None]) -> None:
        super().__init__("pre", before_step)
        # By the id of an optimizer, the ids of its parameters that had no state before its latest step.
        self._stateless: dict[int, set[int]] = {}
        # By the id of an optimizer, the length of its state before its latest step, and that step's need.
        self._latest: dict[int, tuple[int, int]] = {}

    def begin(self, optimizer: Any) -> int:
        """Note that a step starts. Returns at least how much RAM it needs, or 0 if that is unknown."""
        length = len(safe_access.attribute(optimizer, "state") or ())
        earlier_length, need = self._latest.get(id(optimizer), (0, 0))
        if length and length == earlier_length:
            return need  # Going through the parameters at every step would slow training down.
        known = {id(parameter) for parameter, entry in models.table(optimizer, "state") if entry}
        stateless = {id(each) for group in models.parameter_groups(optimizer) for each in group} - known
        self._stateless.pop(id(optimizer), None)
        if stateless:
            self._stateless[id(optimizer)] = stateless
        with tensors.no_overrides():
            need = _ram_needed(optimizer, stateless)
        self._latest[id(optimizer)] = length, need
        return need

    def forget(self) -> None:
        self._stateless.clear()
        self._latest.clear()

    def repair(self, frame: FrameType) -> None:
        """Leave optimizers and scalers usable. Call it before raising an error in `frame`."""
        for each in filter(is_a_step, frames.stack(frame)):
            # A step that is cut short can leave half of a new state, on which every later step would fail.
            optimizer = frames.local_variables(each).get("self")
            for parameter, _ in models.table(optimizer, "state"):
                if id(parameter) in self._stateless.get(id(optimizer), ()):
                    del safe_access.attribute(optimizer, "state")[parameter]
        # A `GradScaler` that is stopped before its `update()` would refuse its next step, or not unscale it.
        if cls := safe_access.loaded("torch.amp.grad_scaler", "GradScaler"):
            for scaler in gc_queries.instances(safe_access.subclasses(cls)):
                if states := safe_access.attribute(scaler, "_per_optimizer_states"):
                    states.clear()


def is_a_step(frame: FrameType) -> bool:
    """torch puts this function around the `step` of every optimizer, the user's own included."""
    return frame.f_code.co_name == "wrapper" and frames.frame_module(frame) == "torch.optim.optimizer"


def _ram_needed(optimizer: Any, stateless: set[int]) -> int:
    mro = safe_access.class_mro(type(optimizer))
    classes = (cls for cls in mro if safe_access.class_module(cls).startswith("torch.optim."))
    name = next((name for name in map(safe_access.class_name, classes) if name in _COPIES), None)
    if name is None:
        return 0
    kept, transient = _COPIES[name]
    state = temporary = 0
    for group in safe_access.attribute(optimizer, "param_groups"):
        sizes = {id(each): each.nbytes for each in group["params"] if _is_updated_in_ram(each)}
        copies = kept + sum(bool(group.get(option)) for option in _ONE_MORE_COPY)
        state += copies * sum(nbytes for key, nbytes in sizes.items() if key in stateless)
        if transient and not group.get("fused"):
            largest = max(sizes.values(), default=0)
            at_once = sum(sizes.values()) if group.get("foreach") else transient * largest
            temporary = max(temporary, at_once)
    return state + temporary


def _is_updated_in_ram(parameter: Any) -> bool:
    """A subclass, such as a sharded tensor, may not take the `nbytes` that it reports."""
    is_plain = safe_access.class_module(type(parameter)) in ("torch", "torch.nn.parameter")
    if not is_plain or not parameter.is_cpu:
        return False
    gradient = tensors.grad(parameter)
    return gradient is not None and not gradient.is_sparse and not parameter.is_sparse
