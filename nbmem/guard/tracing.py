"""Calls back before each statement of a running cell, which is where an error does the least harm.

A signal can arrive anywhere. Tracing lets a stop be raised right after a save, or right after the `except`
block that swallowed the previous one. It is only on around a stop, because it slows Python down.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import inspect
import math
import os
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from nbmem.heap import frames, safe_access

_ENTERS_WITH = ("SETUP_WITH", "BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL")  # by Python version


class Tracer:
    """It displaces any other trace function while it is on. Use it on the main thread only."""

    def __init__(self, on_statement: Callable[[FrameType], None], is_users: Callable[[FrameType], bool]):
        self._on_statement, self._is_users, self._pid = on_statement, is_users, os.getpid()
        self._previous: Any = None
        self._events_left = 0.0

    def start(self, frame: FrameType | None, most_events: float = math.inf) -> None:
        """Follow `frame`, its callers within the cell, and the cell's later statements."""
        if sys.gettrace() != self._on_call:
            self._previous = sys.gettrace()
        self._events_left = most_events
        self._attach(frame)

    def stop(self) -> None:
        self._events_left = 0
        if sys.gettrace() == self._on_call:
            sys.settrace(self._previous)
            for each in frames.stack(sys._getframe()):
                if each.f_trace == self._on_event:
                    each.f_trace = None

    def _attach(self, frame: FrameType | None) -> None:
        stack = list(frames.stack(frame))
        while stack and not self._is_users(stack[-1]):
            stack.pop()
        for each in stack:
            if each.f_trace != self._on_event and not is_internal(each):
                _prevent_a_copy_of_locals(each)
                each.f_trace = self._on_event
        sys.settrace(self._on_call)

    def _is_still_on(self) -> bool:
        self._events_left -= 1
        if self._events_left > 0 and os.getpid() == self._pid:
            return True
        self.stop()
        return False

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        """IPython runs each top-level statement in a new frame, and a coroutine is called as it resumes."""
        flags = frame.f_code.co_flags
        is_followed = flags & inspect.CO_COROUTINE or not flags & inspect.CO_OPTIMIZED
        return self._on_event if self._is_still_on() and is_followed and self._is_users(frame) else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return" or not self._is_still_on():
            frame.f_trace = None
            return
        is_statement = event == "line" and frame.f_lasti not in _lines_without_a_statement(frame.f_code)
        # A cell that awaits jobs which were cancelled ends without running another statement.
        is_cancelled = event == "exception" and safe_access.class_name(argument[0]) == "CancelledError"
        if is_statement or is_cancelled:
            try:
                self._on_statement(frame)
            except BaseException as error:
                if self._events_left > 0:
                    frame.f_trace = _OnRelease(functools.partial(self._attach, frame))
                error.__traceback__ = None  # See `tracebacks`.
                raise


class _OnRelease:
    """When a trace function raises, Python turns tracing off and then releases the frame's `f_trace`.

    That release is the only chance to turn it on again before an `except` block runs.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        self._action()


def _prevent_a_copy_of_locals(frame: FrameType) -> None:
    """Python 3.11 and 3.12 copy the locals of a traced frame if they have been read before.

    The copy would keep alive what the cell then deletes to make room. Writing them back clears that mark.
    """
    if (3, 11) <= sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frames.local_variables(frame)  # This leaves nothing stale to be written back.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def is_internal(frame: FrameType) -> bool:
    """Whether `frame` runs the kernel's own code, or nbmem's."""
    return frames.is_kernel_frame(frame) or frames.is_own(frame)


def is_tracing(frame: FrameType) -> bool:
    """Whether `frame` runs inside one of the callbacks here."""
    return any(each.f_globals is globals() for each in frames.stack(frame))


@functools.lru_cache(maxsize=64)
def _lines_without_a_statement(code: CodeType) -> frozenset[int]:
    """The offsets at which Python may report a line although no statement starts.

    It returns to the line of a `with` to leave the block, and an error there would skip `__exit__`. From
    Python 3.12, it returns to the line of an `await` while an error passes through.
    """
    entered, found = set[int | None](), set[int]()
    for start, end, line in code.co_lines():
        operations = [dis.opname[operation] for operation in code.co_code[start:end:2]]
        found.update(start + 2 * at for at, name in enumerate(operations) if name == "CLEANUP_THROW")
        if line in entered:
            found.update(range(start, end, 2))
        elif any(operation in _ENTERS_WITH for operation in operations):
            entered.add(line)
    return frozenset(found)
