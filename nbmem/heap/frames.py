"""The variables of running functions, which the garbage collector does not list."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A function's variables. Before Python 3.13 reading them leaves a copy on the frame; that is undone."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    view = frame.f_locals
    variables = dict(view)
    # A debugger writes the copy back, and `locals()` hands it out: then it is not ours to empty.
    traced = frame.f_trace or threading.gettrace() or threading.getprofile()
    if type(view) is dict and not traced and sys.getrefcount(view) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return variables


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_own(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__")
    return type(name) is str and name.partition(".")[0] in (
        "nbmem",
        "contextlib",
    )  # `track()` runs through it


def caller() -> FrameType | None:
    """The innermost frame that is not nbmem's."""
    return next((frame for frame in stack(sys._getframe(1)) if not is_own(frame)), None)


def running() -> list[tuple[int, FrameType]]:
    """(thread id, frame) for everything that is running, nbmem aside. Innermost frames come first."""
    tops = sys._current_frames()
    found = [(thread, frame) for thread, top in tops.items() for frame in stack(top) if not is_own(frame)]
    tops.clear()  # it holds this very frame, which would make a cycle
    return found


@contextlib.contextmanager
def holding_nothing() -> Iterator[None]:
    """An exception's traceback would keep the snapshot, and so everything, alive."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        link = error.__context__
        # Stop at an exception that the user is handling: its frames are not nbmem's to clear.
        while link and link.__traceback__ and is_own(link.__traceback__.tb_frame):
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise
