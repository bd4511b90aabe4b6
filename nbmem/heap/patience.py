"""Lets a long look be called off, at points where stopping leaves nothing half done."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_should_stop: ContextVar[Callable[[], bool] | None] = ContextVar("should_stop", default=None)


class CalledOff(BaseException):
    """Not an `Exception`, so that it passes the handlers that keep one fault from spoiling a report."""


@contextlib.contextmanager
def unless(should_stop: Callable[[], bool]) -> Iterator[None]:
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)


def checkpoint() -> None:
    should_stop = _should_stop.get()
    if should_stop and should_stop():
        raise CalledOff
