"""The exceptions that nbmem raises on purpose, and how it keeps its own faults from failing a cell."""

from __future__ import annotations

import contextlib
import difflib
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from nbmem.heap.frames import clearing_frames


class NbmemError(ValueError):
    """A request that nbmem cannot carry out. The message is one line and names the remedy."""


class CannotSave(NbmemError):
    """A cleanup was refused because it could not have been undone."""

    def __str__(self) -> str:
        return f"Nothing was removed: {self.args[0]}. To go ahead with no way back, add --no-undo."


class MemoryGuardError(MemoryError):
    """Raised in a cell that was about to get the kernel killed. The message names what was growing."""


class MemoryGuardInterrupt(BaseException):
    """Raised in a cell that caught a `MemoryGuardError` and went on. `except Exception` does not catch it."""


class MemoryBudgetError(AssertionError):
    """Tracked code kept or peaked at more than it was allowed. The message has the report."""


def brief(error: BaseException) -> str:
    if isinstance(error, MemoryGuardError):
        return "RAM was about to run out"
    return f"{type(error).__name__}: " + str(error).partition("\n")[0][:200]


def suggestion(word: str, choices: Iterable[str], otherwise: str) -> str:
    """A 'Did you mean' sentence if one of `choices` is close to `word`."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"Did you mean {close[0]}?" if close else otherwise


class Faults:
    """Turns an error in nbmem's work around a cell into one warning. Scripts get the error itself."""

    def __init__(self, in_notebook: bool) -> None:
        self._in_notebook = in_notebook
        self._warned: set[str] = set()

    @contextlib.contextmanager
    def contained(self, step: str) -> Iterator[None]:
        """`step` completes the sentence "nbmem could not ..."."""
        try:
            with clearing_frames():
                yield
        except Exception as error:
            if not self._in_notebook:
                raise
            fault = f"{type(error).__name__}: {error}"
            is_new = self._warned.isdisjoint((step, fault))
            self._warned.update((step, fault))
            if is_new:
                print(f"nbmem could not {step} ({fault}). Your code is not affected.", file=sys.stderr)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C until the block ends, so that no change is half made. A second Ctrl-C is not delayed."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    interrupts: list[int] = []

    def delay(number: int, frame: FrameType | None) -> None:
        interrupts.append(number)
        if len(interrupts) > 1:
            previous(number, frame)

    with on_interrupt(delay):
        yield
    if interrupts:
        previous(signal.SIGINT, None)


@contextlib.contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
