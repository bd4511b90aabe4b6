"""Where in a cell a stop lands, and what follows if the cell swallows it. All of it runs on the main thread.

A stop that is due is raised at once, unless the cell is in a save, an optimizer's step or a finalizer. Then
it waits, and is tried again at every signal and before every statement, until the room is down to the floor.

The first stop is a `MemoryGuardError`. If the cell goes on, the next is a `MemoryGuardInterrupt`, which is
raised again after each `except` block that catches it, until the cell has ended.
"""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FrameType

from nbmem.errors import MemoryGuardError, MemoryGuardInterrupt
from nbmem.guard import machinery, messages, pools, trend, unfinished
from nbmem.guard.steps import Steps
from nbmem.guard.tracing import Tracer, is_tracing
from nbmem.guard.watch import Watch
from nbmem.heap import frames, inert
from nbmem.meters import malloc
from nbmem.meters.pressure import Line
from nbmem.wording import MIB

_EVENTS_AFTER_A_STOP = 20_000  # for which a cell that has caught the first stop is followed
_RELIEF = 0.02  # of the limit
_LONGEST_CHAIN = 20
_FULL_TRACEBACK = 24 * MIB  # IPython parses each file in a traceback, which can take 10 MiB.
_MOST_FRAMES = 50


class Stopper:
    """The stops of one cell. `read` gives the present level, and the nearest line that kills."""

    def __init__(
        self,
        watch: Watch,
        files: unfinished.Files,
        steps: Steps,
        read: Callable[[], tuple[int, Line]],
        is_users: Callable[[FrameType], bool],
        guarded: Callable[[str], AbstractContextManager[object]],
    ) -> None:
        self._watch, self._files, self._steps = watch, files, steps
        self._read, self._is_users, self._guarded = read, is_users, guarded
        self._tracer = Tracer(self._before_statement, is_users)
        self._growth: messages.Growth | None = None
        self.is_due = self._has_waited = False
        self.raised = 0
        self._latest = 0  # the id of the latest error
        self._stopped_lines: set[tuple[CodeType, int]] = set()
        self._margin = 0.0  # as it was when the latest stop became due
        self._lowest = math.inf  # the level from which the cell has grown
        self._damage: list[str] = []
        self._cancelled = self._cancelled_and_told = 0

    @property
    def untold_cancellations(self) -> int:
        return self._cancelled - self._cancelled_and_told

    def close(self) -> list[str]:
        """Returns what no error has told the user."""
        self._tracer.stop()
        return [messages.cancelled_jobs(self.untold_cancellations)] if self.untold_cancellations else []

    def cancel_jobs_if_due(self) -> bool:
        """Returns whether a stop is due. The rest of that stop can follow later."""
        malloc.trim()
        if is_due := self._watch.trend.must_stop(self._read()[1]):
            self._cancel_jobs()
        return is_due

    def on_signal(self, line: Line, frame: FrameType, explain: Callable[[], messages.Growth]) -> None:
        __tracebackhide__ = True
        if is_tracing(frame):
            return
        if not self.is_due:
            if not self.untold_cancellations and self._has_passed(line, frame):
                return
            self._make_due(line, explain)
        self._try(frame)

    def before_step(self, need: int, frame: FrameType, explain: Callable[[], messages.Growth]) -> None:
        """Stop now if an optimizer's step that needs so much would have to be cut short."""
        __tracebackhide__ = True
        if _fits(need, self._read()[1]):
            return
        malloc.trim()
        if not _fits(need, line := self._read()[1]):
            self._make_due(line, lambda: explain()._replace(next_step=need))
            self._raise(frame, line)

    def _has_passed(self, line: Line, frame: FrameType) -> bool:
        """Much of a training loop's growth can be freed memory that malloc is sitting on."""
        # The peak of a save or a step may be over already, but the next one will have it too.
        room = max(line.room, self._read()[1].room) if self._unfinished(frame) else line.room
        malloc.trim()
        self._watch.trend.forget_highest()
        now = self._read()[1]
        return now.room > max(0, room) + _RELIEF * now.limit

    def _make_due(self, line: Line, explain: Callable[[], messages.Growth]) -> None:
        """Weigh now: after a wait there is less room, and reading a traced frame pins its locals."""
        self._tracer.stop()
        self._cancel_jobs()
        self._margin = self._watch.trend.margin(line)
        self._growth = explain()
        self._lowest = min(self._lowest, self._watch.trend.lowest)
        self.is_due, self._has_waited = True, False

    def _cancel_jobs(self) -> None:
        with self._guarded("cancel queued jobs"):
            self._cancelled += pools.cancel_queued_jobs()

    def _unfinished(self, frame: FrameType) -> unfinished.Work | None:
        if work := unfinished.on_stack(frame, self._is_users):
            return work
        names = self._files.being_written()
        return (
            unfinished.Work(f"{names[0]} was still open for writing, and may be incomplete.")
            if names
            else None
        )

    def _try(self, frame: FrameType) -> None:
        __tracebackhide__ = True
        if not any(map(self._is_users, frames.stack(frame))):
            # Anywhere else, such as in the event loop of a cell that awaits, an error would end the kernel.
            self._tracer.start(None)
            return
        work, line = self._unfinished(frame), self._read()[1]
        if work and line.room > trend.floor(line):
            self._has_waited = True
            self._tracer.start(work.frame.f_back if work.frame else frame)
        elif work:
            self._damage += [] if work.damage in self._damage else [work.damage]
            self._raise(frame, line)
        elif self._has_waited and not (self.raised > 1 or self._cancelled) and self._has_kept_nothing():
            self.is_due = False  # The next save or step will fit as this one did.
            self._watch.start_over()
            self._tracer.stop()
        else:
            self._raise(frame, line)

    def _has_kept_nothing(self) -> bool:
        malloc.trim()
        return self._read()[0] - self._lowest < trend.LEAST_GROWTH

    def _raise(self, frame: FrameType, line: Line) -> None:
        __tracebackhide__ = True
        assert self._growth is not None
        self._cancel_jobs()
        with self._guarded("leave the optimizer ready for another step"):
            self._steps.repair(frame)
        # A stop that is still being handled has not been swallowed.
        was_swallowed = self.raised > 1 or (self.raised == 1 and not self._is_being_handled())
        text = messages.stop(self._growth._replace(line=line), self._damage, self._cancelled, was_swallowed)
        self.is_due, self._cancelled_and_told = False, self._cancelled
        self._watch.start_over()
        if any(machinery.module_of(each) == "nbmem.fitting.search" for each in frames.stack(frame)):
            self._tracer.stop()  # `%%memfit` takes a stop to mean that its trial was too large.
            was_swallowed = False
        else:
            self.raised += 1
            self._stopped_lines = {(each.f_code, each.f_lineno) for each in frames.stack(frame)}
            self._tracer.start(frame, _EVENTS_AFTER_A_STOP if self.raised == 1 else math.inf)
        raise self._error(MemoryGuardInterrupt if was_swallowed else MemoryGuardError, text, frame, line)

    def _error(self, cls: type[BaseException], text: str, frame: FrameType, line: Line) -> BaseException:
        """A variable for the error in the frame that raises it would make a cycle with its traceback."""
        error = cls(text.replace("`", ""))
        self._latest = id(error)
        if line.room < _FULL_TRACEBACK:
            stack = [
                each for each in frames.stack(frame) if not (machinery.runs(each) or frames.is_own(each))
            ]
            lines = traceback.StackSummary.extract(
                (each, each.f_lineno) for each in stack[:_MOST_FRAMES][::-1]
            )
            shown = ["Traceback (most recent call last):", *map(str.rstrip, lines.format())]
            # IPython shows what this returns in place of its own traceback.
            vars(error)["_render_traceback_"] = [*shown, f"{cls.__name__}: {error}"].copy
        return error

    def _is_being_handled(self) -> bool:
        """Whether an `except` or `finally` block is running because of the latest stop."""
        error = sys.exc_info()[1]
        for _ in range(_LONGEST_CHAIN):
            if error is None:
                break
            if id(error) == self._latest and inert.is_a(error, (MemoryGuardError, MemoryGuardInterrupt)):
                return True
            error = error.__context__
        return False

    def _before_statement(self, frame: FrameType) -> None:
        __tracebackhide__ = True
        if not self.is_due and not self._is_being_handled():
            self.is_due, self._has_waited = self.raised > 1 or self._is_retrying(frame), False
        if self.is_due:
            self._try(frame)

    def _is_retrying(self, frame: FrameType) -> bool:
        """Whether the cell is about to run the stopped line again, with no more room than it had."""
        if (frame.f_code, frame.f_lineno) not in self._stopped_lines:
            return False
        malloc.trim()
        if self._read()[1].room < self._margin:
            return True
        self._tracer.stop()
        return False


def _fits(need: int, line: Line) -> bool:
    return need <= line.room - trend.floor(line)
