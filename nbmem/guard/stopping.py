"""Where in a cell a stop is raised, and what follows if the cell catches it. It runs on the main thread.

A stop that is due is raised at once, unless the cell is in a save, an optimizer's step or a finalizer. Then
it waits, and is tried again at every signal and before every statement, until almost no room is left.

The first stop is a `MemoryGuardError`. If the cell goes on, the next is a `MemoryGuardInterrupt`, which is
raised again after each `except` block that catches it, until the cell has ended.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FrameType

from nbmem import thresholds
from nbmem.devices.host import malloc
from nbmem.devices.host.limits import Limit
from nbmem.errors import MemoryGuardError, MemoryGuardInterrupt
from nbmem.guard import messages, tracebacks, trend, unfinished
from nbmem.guard.growth import Growth, GrowthWatch
from nbmem.guard.tracing import Tracer, is_tracing
from nbmem.heap import frames, safe_access
from nbmem.libraries.torch.steps import Steps

ERRORS = MemoryGuardError, MemoryGuardInterrupt
_EVENTS_AFTER_A_STOP = 20_000  # A cell that has caught the first stop is traced for this many events.
_RELIEF_SHARE = 0.02  # A stop is called off if trimming malloc's heap frees this share of the limit.
_LONGEST_CHAIN = 20  # of exceptions, through `__context__`


class Stopper:
    """The stops of one cell. `read` gives the present level, and the nearest limit that kills."""

    def __init__(
        self,
        watch: GrowthWatch,
        files: unfinished.Files,
        steps: Steps,
        read: Callable[[], tuple[int, Limit]],
        is_users: Callable[[FrameType], bool],
        contained: Callable[[str], AbstractContextManager[object]],
    ) -> None:
        self._watch, self._files, self._steps = watch, files, steps
        self._read, self._is_users, self._contained = read, is_users, contained
        self._tracer = Tracer(self._before_statement, is_users)
        self._growth: Growth | None = None
        self.is_due = self._has_waited = False
        self.raised = 0
        self._latest_error_id = 0
        self._stopped_lines: set[tuple[CodeType, int]] = set()
        self._margin = 0.0  # as it was when the latest stop became due
        self._lowest = math.inf  # the level from which the cell has grown
        self._damage: list[str] = []
        self._cancelled = self._cancelled_and_reported = 0

    @property
    def unreported_cancellations(self) -> int:
        return self._cancelled - self._cancelled_and_reported

    def close(self) -> list[str]:
        """Returns the messages that no error has shown."""
        self._tracer.stop()
        unreported = self.unreported_cancellations
        return [messages.cancelled_jobs(unreported)] if unreported else []

    def cancel_jobs_if_due(self) -> bool:
        """Returns whether a stop is due. The rest of that stop can follow later."""
        malloc.trim()
        if is_due := self._watch.trend.must_stop(self._read()[1]):
            self._cancel_jobs()
        return is_due

    def on_signal(self, limit: Limit, frame: FrameType, explain: Callable[[], Growth]) -> None:
        if is_tracing(frame):
            return
        if not self.is_due:
            if not self.unreported_cancellations and self._is_relieved_by_trimming(limit, frame):
                return
            self._make_due(limit, explain)
        self._raise_or_wait(frame)

    def before_step(self, need: int, frame: FrameType, explain: Callable[[], Growth]) -> None:
        """Stop now if an optimizer's step that needs so much would have to be cut short."""
        if _fits(need, self._read()[1]):
            return
        malloc.trim()
        if not _fits(need, limit := self._read()[1]):
            self._make_due(limit, lambda: explain()._replace(next_step=need))
            self._raise(frame, limit)

    def _is_relieved_by_trimming(self, limit: Limit, frame: FrameType) -> bool:
        """Much of a training loop's growth can be freed memory that malloc has not given back."""
        # The peak of a save or a step may be over already, but the next one will have it too.
        room = max(limit.room, self._read()[1].room) if self._unfinished(frame) else limit.room
        malloc.trim()
        self._watch.trend.forget_highest()
        now = self._read()[1]
        return now.room > max(0, room) + _RELIEF_SHARE * now.total

    def _make_due(self, limit: Limit, explain: Callable[[], Growth]) -> None:
        """Measure now: after a wait there is less room, and reading a traced frame pins its locals."""
        self._tracer.stop()
        self._cancel_jobs()
        self._margin = self._watch.trend.margin(limit)
        self._growth = explain()
        self._lowest = min(self._lowest, self._watch.trend.lowest)
        self.is_due, self._has_waited = True, False

    def _cancel_jobs(self) -> None:
        with self._contained("cancel queued jobs"):
            self._cancelled += unfinished.cancel_queued_jobs()

    def _unfinished(self, frame: FrameType) -> unfinished.Work | None:
        if work := unfinished.on_stack(frame, self._is_users):
            return work
        if names := self._files.being_written():
            return unfinished.Work(f"{names[0]} was still open for writing, and may be incomplete.")
        return None

    def _raise_or_wait(self, frame: FrameType) -> None:
        if not any(map(self._is_users, frames.stack(frame))):
            # Outside the user's code, such as in the event loop during `await`, an error ends the kernel.
            self._tracer.start(None)
            return
        work, limit = self._unfinished(frame), self._read()[1]
        if work and limit.room > trend.least_room_to_wait(limit):
            self._has_waited = True
            self._tracer.start(work.frame.f_back if work.frame else frame)
        elif work:
            if work.damage not in self._damage:
                self._damage.append(work.damage)
            self._raise(frame, limit)
        elif self._has_waited and not (self.raised > 1 or self._cancelled) and self._has_kept_nothing():
            self.is_due = False  # The next save or step will fit as this one did.
            self._watch.start_over()
            self._tracer.stop()
        else:
            self._raise(frame, limit)

    def _has_kept_nothing(self) -> bool:
        malloc.trim()
        return self._read()[0] - self._lowest < thresholds.LEAST_GROWTH

    def _raise(self, frame: FrameType, limit: Limit) -> None:
        assert self._growth is not None
        self._cancel_jobs()
        with self._contained("leave the optimizer ready for another step"):
            self._steps.repair(frame)
        # A stop that is still being handled has not been swallowed.
        was_swallowed = self.raised > 1 or (self.raised == 1 and not self._is_being_handled())
        text = messages.stop(self._growth._replace(limit=limit), self._damage, self._cancelled, was_swallowed)
        self.is_due, self._cancelled_and_reported = False, self._cancelled
        self._watch.start_over()
        if any(frames.frame_module(each) == "nbmem.fitting" for each in frames.stack(frame)):
            self._tracer.stop()  # `%%memfit` takes a stop to mean that its trial was too large.
            was_swallowed = False
        else:
            self.raised += 1
            self._stopped_lines = {(each.f_code, each.f_lineno) for each in frames.stack(frame)}
            self._tracer.start(frame, _EVENTS_AFTER_A_STOP if self.raised == 1 else math.inf)
        raise self._error(MemoryGuardInterrupt if was_swallowed else MemoryGuardError, text, frame, limit)

    def _error(self, cls: type[BaseException], text: str, frame: FrameType, limit: Limit) -> BaseException:
        """Makes the error. As a variable of the frame that raises it, it would be in a reference cycle."""
        error = cls(text.replace("`", ""))
        self._latest_error_id = id(error)
        tracebacks.prepare(error, frame, limit.room)
        return error

    def _is_being_handled(self) -> bool:
        """Whether an `except` or `finally` block is running because of the latest stop."""
        error = sys.exc_info()[1]
        for _ in range(_LONGEST_CHAIN):
            if error is None:
                break
            if id(error) == self._latest_error_id and safe_access.is_a(error, ERRORS):
                return True
            error = error.__context__
        return False

    def _before_statement(self, frame: FrameType) -> None:
        if not self.is_due and not self._is_being_handled():
            self.is_due, self._has_waited = self.raised > 1 or self._is_retrying(frame), False
        if self.is_due:
            self._raise_or_wait(frame)

    def _is_retrying(self, frame: FrameType) -> bool:
        """Whether the cell is about to run the stopped line again, with no more room than it had."""
        if (frame.f_code, frame.f_lineno) not in self._stopped_lines:
            return False
        malloc.trim()
        if self._read()[1].room < self._margin:
            return True
        self._tracer.stop()
        return False


def _fits(need: int, limit: Limit) -> bool:
    return need <= limit.room - trend.least_room_to_wait(limit)
