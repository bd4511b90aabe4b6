"""How a stop's traceback is shown: ending in the user's line, and plainly if there is no room for more.

A stop is raised by nbmem, on top of whatever was running. Each way into the guard (the signal's handler, the
trace function and the optimizers' hook) empties the error's traceback and uses a bare `raise`, which from
Python 3.11 on adds no frame. The rest is trimmed when IPython shows the error.
"""

from __future__ import annotations

import sys
import traceback
from types import FrameType

from nbmem.heap import frames, safe_access
from nbmem.wording import MIB

_ROOM_FOR_A_TRACEBACK = 24 * MIB  # IPython parses each file in a traceback, which can take 10 MiB.
_MOST_FRAMES = 50


def prepare(error: BaseException, frame: FrameType, room: int) -> None:
    """IPython shows what an error's `_render_traceback_` returns in place of its own traceback."""
    vars(error)["_render_traceback_"] = _usual if room >= _ROOM_FOR_A_TRACEBACK else _plain(error, frame).copy


def trim(error: BaseException) -> None:
    """Take nbmem's frames out of the traceback, and end it at the user's innermost line."""
    last = entry = error.__traceback__
    while entry and entry.tb_next:
        if frames.is_own(entry.tb_next.tb_frame):
            entry.tb_next = entry.tb_next.tb_next
        else:
            entry = entry.tb_next
            last = entry if frames.is_users_frame(entry.tb_frame) else last
    if last and last.tb_next and frames.is_users_frame(last.tb_frame):
        # A library's frames stay alive, since the explanation and `%memclean` look at what they hold.
        vars(error)["library_traceback"], last.tb_next = last.tb_next, None


def _usual() -> list[str]:
    """It reads the error from `sys`, where IPython has just put it, so that the two form no cycle."""
    error, start = sys.last_value, sys.last_traceback
    assert error is not None
    trim(error)
    formatter = safe_access.loaded("IPython.core.getipython", "get_ipython")().InteractiveTB
    skipped = 1 if start and frames.is_kernel_frame(start.tb_frame) else 0
    return list(formatter.structured_traceback(type(error), error, start, tb_offset=skipped))


def _plain(error: BaseException, frame: FrameType) -> list[str]:
    stack = list(filter(frames.is_users_frame, frames.stack(frame)))[:_MOST_FRAMES]
    summary = traceback.StackSummary.extract((each, each.f_lineno) for each in reversed(stack))
    lines = map(str.rstrip, summary.format())
    return ["Traceback (most recent call last):", *lines, f"{type(error).__name__}: {error}"]
