"""What the panel shows, from top to bottom, and what each button does. It measures and draws nothing.

A click can reach the kernel long after it was made, when the panel already shows something else. So a
button's key stands for one job for life, and a button that would now do something else gets a new key.
"""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nbmem import wording
from nbmem.ipython.panel.jobs import Clean, Job, UndoJob, Wake, Why, free, identity, park, version
from nbmem.ipython.panel.parts import Box, Button, Pages, Part, Text, keys_in
from nbmem.records import Finding, Holder, Report
from nbmem.render import panel as markup

_SECTIONS = "style devices legend top findings-title findings chart holders-title holders holders-note"
_TIME_TO_READ = 3.0  # seconds
_MOST_OUTCOMES = 50
_MOST_HOLDERS = 2000  # The dock is sent every row, after every cell.
_NO_UNDO = "This cannot be undone."
_NOT_A_VARIABLE = "This is not a variable. See the findings."
_TOO_LATE = "Nothing was done, since what that button showed has changed. Click the new one."
_ORDERS: dict[str, Callable[[Holder], Any]] = {
    "Largest": lambda row: -row.reachable - row._mapped * bool(row.parked),
    "Frees most": lambda row: (-row.retained, -row.reachable),
    "Newest": lambda row: -(row.cell or 0),
    "Longest unused": lambda row: row._used_in or 0,
    "Name": lambda row: row.name.lower(),
    "Type": lambda row: row._type.lower(),
    "Device": lambda row: row.device,
}


class Offer(NamedTuple):
    """A button under a notice, for a job that needs the user's consent."""

    label: str
    job: Job


@dataclass(eq=False)
class Outcome:
    """A notice that says what a click did."""

    html: str
    offer: Offer | None = None
    cleanup: Hashable = None  # the cleanup that it reports, if undo can take that back
    before: int | None = None  # the first cell that has run since
    added: float = field(default_factory=time.monotonic)


class Content:
    def __init__(self, request: Callable[[Job], None], cancel: Callable[[Job], None]) -> None:
        self.sections: dict[str, Part] = dict.fromkeys(_SECTIONS.split(), Text(""))
        style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
        self.sections["style"] = Text(f"<style>{style}</style>", "hidden")
        self._request, self._cancel = request, cancel
        self._keys: dict[Hashable, str] = {}
        self._numbers = itertools.count(1)
        self._on_click: dict[str, Callable[[], None]] = {}
        self._jobs: dict[str, Job] = {}
        self._outcomes: list[Outcome] = []  # The newest is first.
        self._answers: dict[Holder, str] = {}
        self._holders: Sequence[Holder] = ()
        self._clean: Part = Text("")
        self._has_findings = False

    def click(self, key: str) -> None:
        if key in self._on_click:
            self._on_click[key]()
        else:
            self.add(Outcome(markup.message("question", "", _TOO_LATE)))

    def keys_of(self, jobs: Collection[Job]) -> set[str]:
        return {key for key, job in self._jobs.items() if job in jobs} if jobs else set()

    def forget_old_buttons(self) -> None:
        shown = set(keys_in(*self.sections.values()))
        self._keys = {what: key for what, key in self._keys.items() if key in shown}
        self._on_click = {key: action for key, action in self._on_click.items() if key in shown}
        self._jobs = {key: job for key, job in self._jobs.items() if key in shown}

    def _key(self, *what: Hashable) -> str:
        return self._keys.setdefault(what, f"key{next(self._numbers)}")

    def _button(self, what: Hashable, label: str, action: Callable[[], None], **looks: Any) -> Button:
        key = self._key(label, what)
        self._on_click.setdefault(key, action)
        return Button(key, label, **looks)

    def _job_button(self, what: Hashable, label: str, job: Job, **looks: Any) -> Button:
        """`what` tells jobs apart by what they would do."""
        button = self._button(what, label, partial(self._request, job), job=job.label, **looks)
        self._jobs.setdefault(button.key, job)
        return button

    def _dismiss_button(self, what: Hashable, action: Callable[[], None]) -> Button:
        return self._button(what, "Dismiss", action, classes="dismiss", closes=True)

    def show_text(self, section: str, html: str) -> None:
        self.sections[section] = Text(html)

    def show_report(self, report: Report, frees: Mapping[str, int]) -> None:
        """`frees` is what the safe findings would free by device, caches aside."""
        safe = tuple(finding for finding in report.findings if finding.safe)
        steps = dict.fromkeys(finding.action.label for finding in safe if finding.action)
        tooltip = "; ".join(steps) or markup.NOTHING_IS_SAFE
        what, job = tuple(map(version, safe)), Clean("Clean up", safe)
        button = self._job_button(what, job.label, job, tooltip=tooltip, disabled=not safe)
        self._clean = replace(button, label=markup.clean_up_label(frees, safe))
        ordered = sorted(report.findings, key=lambda each: (not each._stale, each.verdict == "cache"))
        self.sections["findings"] = Pages([self._finding(each) for each in ordered], 6)
        self._has_findings = bool(ordered)

        # An optimizer on a GPU keeps its step counts in RAM, which deserves no second row.
        sizes: Counter[str] = Counter()
        for row in report.holders:
            sizes[row.name] += row.reachable
        rows = [row for row in report.holders if row.parked or row.reachable * 1000 >= sizes[row.name]]
        self._holders = sorted(rows, key=_ORDERS["Largest"])[:_MOST_HOLDERS]
        self._answers = {row: html for row, html in self._answers.items() if row in self._holders}
        self._show_holders()
        left_out = len(rows) - len(self._holders)
        note = f"And {wording.count(left_out, 'smaller holder')}." if left_out else ""
        self.show_text("holders-note", markup.line(note if rows else "No variable holds much yet.", "quiet"))
        self.show_age("")

    def show_age(self, age: str) -> None:
        """Mark the report as old, in words such as "from before cell 4"."""
        none = "" if self._has_findings else markup.line("There are none.", "quiet")
        self.show_text("findings-title", markup.heading("Findings", age) + none)
        self.show_text("holders-title", markup.heading("Holders", age))

    def show_top(self, undo_top: Hashable, queued: Sequence[Job], progress: str) -> None:
        """`queued` are the jobs that have yet to begin, and `progress` is the notice of the one that has."""
        tooltip = "Bring back what the last cleanup removed"
        undo = [self._job_button(undo_top, "Undo", UndoJob(undo_top), tooltip=tooltip)] if undo_top else []
        waiting = (
            Box(
                "queued-click buttons",
                [
                    Text(markup.message("waiting", "", f"Queued: {job.label}")),
                    self._button(job, "Cancel", partial(self._cancel, job), closes=True),
                ],
                self._key(job),
            )
            for job in queued
        )
        self.sections["top"] = Box(
            "top column",
            [
                Box("buttons main", [Box("clean", [self._clean]), Box("undo", undo)]),
                Box("waiting column", [Text(progress), *waiting]),
                Box("outcomes column", [self._outcome(each) for each in self._outcomes]),
            ],
        )

    def add(self, outcome: Outcome) -> None:
        """A notice that says exactly the same as an earlier one takes its place."""
        others = (each for each in self._outcomes if each.html != outcome.html)
        self._outcomes = [outcome, *others][:_MOST_OUTCOMES]

    def remove_outcomes(self, test: Callable[[Outcome], object]) -> None:
        self._outcomes = [each for each in self._outcomes if not test(each)]

    def remove_read_outcomes(self) -> None:
        """Remove those that there has been time to read, unless they still wait for an answer."""
        self.remove_outcomes(lambda each: each.added < time.monotonic() - _TIME_TO_READ and not each.offer)

    def date_outcomes(self, cell: int | None) -> None:
        """What they say may no longer hold once this cell has run."""
        for outcome in self._outcomes:
            outcome.before = outcome.before or cell

    def _outcome(self, outcome: Outcome) -> Box:
        remove = partial(self.remove_outcomes, lambda each: each.html == outcome.html)
        age = markup.line(f"Before cell {outcome.before}:", "quiet small age") if outcome.before else ""
        text = Text(age + outcome.html)
        if outcome.offer is None:
            return Box("outcome column", [text, self._dismiss_button(outcome, remove)], self._key(outcome))
        label, job = outcome.offer

        def accept() -> None:
            remove()
            self._request(job)

        buttons = [
            self._button(outcome, label, accept, classes="armed", job=job.label),
            self._button(outcome, "Cancel", remove, closes=True),
        ]
        return Box("outcome column", [text, Box("buttons", buttons)], self._key(outcome))

    def _finding(self, finding: Finding) -> Box:
        buttons = [self._action_button(finding._choose(at)) for at in range(len(finding.actions))]
        if finding._parkable:
            job = park(finding._parkable, finding.device)
            buttons.append(self._job_button(job, job.label, job))
        # These are two parts, since an update closes `<details>`.
        texts = Text(markup.finding(finding)), Text(markup.finding_details(finding))
        inside: list[Part] = [*texts, *(Box("buttons", [button]) for button in buttons)]
        return Box(f"finding column finding-{finding.verdict}", inside, self._key(identity(finding)))

    def _action_button(self, finding: Finding) -> Button:
        """It asks first if the action cannot be undone. Repeated clicks cannot answer that question."""
        action = finding.actions[0]
        job = Clean(action.label, (finding,))
        if action.lossless:
            return self._job_button(version(finding), job.label, job)
        question = markup.message("question", job.label, _NO_UNDO)
        return self._button(
            version(finding),
            job.label,
            lambda: self.add(Outcome(question, Offer("Confirm", job))),
            job=job.label,
        )

    def answer(self, holder: Holder, html: str | None) -> bool:
        """Open or close the answer to Why in the holder's row. Returns whether there is such a row."""
        row = next((row for row in self._holders if identity(row) == identity(holder)), None)
        if row is None:
            return False
        self._answers.pop(row, None)
        self._answers |= {row: html} if html else {}
        self._show_holders()
        return True

    def _show_holders(self) -> None:
        rows = self._holders
        orders = {
            label: sorted(range(len(rows)), key=list(map(order, rows)).__getitem__)
            for label, order in _ORDERS.items()
        }
        words = [_searchable(row) for row in rows]
        self.sections["holders"] = Pages([self._holder(row) for row in rows], 10, words, orders)

    def _holder(self, row: Holder) -> Box:
        name = row.name
        why = Why(f"Why {name}", row)
        buttons = [self._job_button(identity(row), "Why", why, tooltip=f"Show what holds {name}")]
        if row._binding and (row.parked or row._is_parkable):
            move = Wake(f"Wake {name}", name) if row.parked else park(name, row.device)
            tooltip = f"{move.label} {'now' if row.parked else 'until a cell uses it'}"
            buttons.append(self._job_button(move, "Wake" if row.parked else "Park", move, tooltip=tooltip))
        buttons.append(self._free_button(row, "Free"))
        inside: list[Part] = [Box("holder-main", [Text(markup.holder(row)), Box("buttons", buttons)])]
        if row._training:  # A model is often kept for inference once its training is over.
            label = f"Drop only the optimizer ({wording.size(row._training.retained)})"
            inside.append(Box("buttons alone", [self._free_button(row._training, label)]))
        if row in self._answers:
            close = self._dismiss_button((version(row), row), lambda: self._close_answer(row))
            inside.append(Box("answer", [Text(self._answers[row]), close], self._key(self._answers[row])))
        return Box("holder column", inside, self._key(identity(row)))

    def _close_answer(self, row: Holder) -> None:
        self.answer(row, None)

    def _free_button(self, row: Holder, label: str) -> Button:
        tooltip = f"Remove {wording.listing(row._names, 6)}, with undo" if row._binding else _NOT_A_VARIABLE
        return self._job_button(version(row), label, free(row), tooltip=tooltip, disabled=not row._binding)


def _searchable(row: Holder) -> str:
    kinds = (f"{each.name} {each.description}" for each in (row, *row._with))
    return f"{' '.join(kinds)} {row.device} {'ram' if row.device == 'cpu' else 'gpu'}".lower()
