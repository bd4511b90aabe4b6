"""What the clicks led to, newest first. Each has its own notice, so that one never hides another."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmem.ipython.panel.jobs import Job, Request
from nbmem.ipython.panel.parts import Parts, mark

_TIME_TO_READ = 3.0  # seconds


class Offer(NamedTuple):
    """A button under a notice, for a job that needs the user's word."""

    label: str
    job: Job


@dataclass(eq=False)
class _Outcome:
    html: str
    offer: Offer | None
    widget: Any = None
    added: float = field(default_factory=time.monotonic)


class Outcomes:
    def __init__(self, parts: Parts, request: Request) -> None:
        self._parts, self._request = parts, request
        self._outcomes: list[_Outcome] = []
        self._list, self._dismiss = parts.box("column"), parts.button("Dismiss", lambda: None)
        self.widget = parts.box("outcomes column hidden", self._list, self._dismiss)

    def add(self, html: str, offer: Offer | None = None) -> None:
        """A notice that says exactly the same as an earlier one takes its place."""
        parts, outcome = self._parts, _Outcome(html, offer)
        inside = [parts.html(html)]
        if offer:
            accept = parts.button(offer.label, lambda: self._accept(outcome, offer.job), "action armed")
            inside.append(
                parts.box("buttons", accept, parts.button("Cancel", lambda: self._remove([outcome])))
            )
        outcome.widget = parts.box("outcome column", *inside)
        same = [each for each in self._outcomes if each.html == html]
        self._outcomes.insert(0, outcome)
        self._remove(same)

    def clear_old(self) -> None:
        """Remove those that there has been time to read, unless they still wait for an answer."""
        read = time.monotonic() - _TIME_TO_READ
        if old := [each for each in self._outcomes if each.added < read and not each.offer]:
            self._remove(old)

    def _accept(self, outcome: _Outcome, job: Job) -> None:
        self._remove([outcome])
        self._request(job)

    def _remove(self, outcomes: Collection[_Outcome]) -> None:
        gone = [self._dismiss, *(each.widget for each in self._outcomes if each in outcomes)]
        self._outcomes = [each for each in self._outcomes if each not in outcomes]
        shown = tuple(self._outcomes)
        self._list.children = [each.widget for each in shown]
        # The button is new each time, so that a late click on it spares the outcomes that came after.
        self._dismiss = self._parts.button("Dismiss", lambda: self._remove(shown), "dismiss")
        self.widget.children = [self._list, self._dismiss]
        mark(self.widget, "hidden", not shown)
        self._parts.retire(*gone)
