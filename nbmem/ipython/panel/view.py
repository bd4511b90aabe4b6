"""The panel's widgets, from top to bottom. It shows records and passes clicks on; it measures nothing."""

from __future__ import annotations

import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import ipywidgets

from nbmem.ipython.panel.widgets import (
    Clean,
    Job,
    UndoJob,
    Wake,
    Why,
    Widgets,
    button_key,
    close,
    free,
    park,
    set_class,
)
from nbmem.records import Finding, Holder, Report
from nbmem.render import panel as markup
from nbmem.wording import size

_ID_PREFIX = "nbmem-panel-"  # how the dock finds the panel among the kernel's widgets
_TIME_TO_READ = 3.0  # seconds
_NO_UNDO = "This cannot be undone."
_NOT_A_VARIABLE = "This is not a variable. See the findings."
_ORDERS: dict[str, Callable[[Holder], Any]] = {
    "Largest": lambda row: -row.reachable - row._mapped * bool(row.parked),
    "Frees most": lambda row: (-row.retained, -row.reachable),
    "Newest": lambda row: -(row.cell or 0),
    "Longest unused": lambda row: row._used_in or 0,
    "Name": lambda row: row.name.lower(),
    "Type": lambda row: row._type.lower(),
    "Device": lambda row: row.device,
}
Item = TypeVar("Item", Finding, Holder)


class View:
    def __init__(self, widgets: Widgets) -> None:
        self._widgets = widgets
        self._devices = widgets.html()
        self._clean, self._undo = _JobButton(widgets, "clean"), _JobButton(widgets, "undo")
        self.waiting, self.chart = widgets.html(classes="waiting"), widgets.html()
        self.outcomes = outcomes = Outcomes(widgets)
        self._findings: Pages[Finding] = Pages(widgets, 6, lambda each: FindingRow(widgets, outcomes, each))
        self._findings_title = widgets.html()
        self.holders = HolderList(widgets)
        main = widgets.box("buttons main", self._clean.widget, self._undo.widget)
        self.root = widgets.box(
            "panel column",
            widgets.html(f"<style>{Path(__file__).with_name('style.css').read_text()}</style>", "hidden"),
            self._devices,
            widgets.box("top column", main, self.waiting, self.outcomes.widget),
            widgets.box("column findings", self._findings_title, self._findings.widget),
            widgets.html(markup.heading("Memory by cell")),
            self.chart,
            self.holders.widget,
            model_id=_ID_PREFIX + uuid.uuid4().hex,
        )

    def show(self, report: Report, frees: int, undo_top: Hashable, queued: Collection[Job]) -> None:
        """`frees` is what the safe findings would free, caches aside."""
        self._devices.value = markup.devices(report)
        safe = tuple(finding for finding in report.findings if finding.safe)
        cached = sum(finding.bytes for finding in safe if finding.verdict == "cache")
        amounts = [*([size(frees)] if frees else []), *([f"{size(cached)} cache"] if cached else [])]
        clean = self._clean.show(tuple(map(button_key, safe)), Clean("Clean up", safe), queued)
        clean.description, clean.disabled = f"Clean up {' + '.join(amounts)}".strip(), not safe
        steps = dict.fromkeys(finding.action.label for finding in safe if finding.action)
        clean.tooltip = "; ".join(steps) or markup.NOTHING_IS_SAFE
        undo = self._undo.show(undo_top, UndoJob(undo_top), queued)
        undo.tooltip = "Bring back what the last cleanup removed"
        set_class(self._undo.widget, "hidden", undo_top is None)
        none = "" if report.findings else markup.line("Nothing is held that should not be.", "quiet")
        self._findings_title.value = markup.heading("Findings") + none
        ordered = sorted(report.findings, key=lambda each: (not each._stale, each.verdict == "cache"))
        self._findings.show(ordered, queued)
        self.holders.show(report.holders, queued)

    def close(self) -> None:
        children = self.root.children
        self.root.close()  # The root goes first, so that the front end does not redraw it part by part.
        for child in children:
            close(child)
        self._widgets.close()


class _JobButton:
    """The place of Clean up or Undo. Whenever the job changes, it holds a new button."""

    def __init__(self, widgets: Widgets, classes: str) -> None:
        self._widgets = widgets
        self._key: Hashable = None
        self._job: Job | None = None
        self.widget = widgets.box(classes)

    def show(self, key: Hashable, job: Job, queued: Collection[Job]) -> Any:
        """Returns the button. `key` tells jobs apart by what they would do."""
        if self._job is None or key != self._key:
            self._key, self._job = key, job
            widgets, old = self._widgets, self.widget.children
            self.widget.children = [widgets.button(job.label, lambda: widgets.request(job), "action")]
            widgets.retire(*old)
        (button,) = self.widget.children
        set_class(button, "queued", self._job in queued)
        return button


class Offer(NamedTuple):
    """A button under a notice, for a job that needs the user's consent."""

    label: str
    job: Job


@dataclass(eq=False)
class _Outcome:
    html: str
    offer: Offer | None
    widget: Any = None
    added: float = field(default_factory=time.monotonic)


class Outcomes:
    """The notices that say what clicks did, newest first."""

    def __init__(self, widgets: Widgets) -> None:
        self._widgets = widgets
        self._outcomes: list[_Outcome] = []
        self._list, self._dismiss = widgets.box("column"), widgets.button("Dismiss", lambda: None)
        self.widget = widgets.box("outcomes column hidden", self._list, self._dismiss)

    def add(self, html: str, offer: Offer | None = None) -> None:
        """A notice that says exactly the same as an earlier one takes its place."""
        widgets, outcome = self._widgets, _Outcome(html, offer)
        inside = [widgets.html(html)]
        if offer:
            accept = widgets.button(offer.label, lambda: self._accept(outcome, offer.job), "action armed")
            cancel = widgets.button("Cancel", lambda: self._remove([outcome]))
            inside.append(widgets.box("buttons", accept, cancel))
        outcome.widget = widgets.box("outcome column", *inside)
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
        self._widgets.request(job)

    def _remove(self, outcomes: Collection[_Outcome]) -> None:
        gone = [self._dismiss, *(each.widget for each in self._outcomes if each in outcomes)]
        self._outcomes = [each for each in self._outcomes if each not in outcomes]
        shown = tuple(self._outcomes)
        self._list.children = [each.widget for each in shown]
        # The button is new each time, so that a late click on it spares the outcomes that came after.
        self._dismiss = self._widgets.button("Dismiss", lambda: self._remove(shown), "dismiss")
        self.widget.children = [self._list, self._dismiss]
        set_class(self.widget, "hidden", not shown)
        self._widgets.retire(*gone)


class Row(Generic[Item]):
    """A row is replaced when its item's `button_key` changes. `show` only updates its text."""

    widget: Any

    def show(self, item: Item, queued: Collection[Job]) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        """The row is being taken off the screen."""


class FindingRow(Row[Finding]):
    def __init__(self, widgets: Widgets, outcomes: Outcomes, finding: Finding) -> None:
        # These are two widgets, since an update closes `<details>`.
        self._text, self._details = widgets.html(), widgets.html()
        choices = map(finding._choose, range(len(finding.actions)))
        self._buttons = [_ActionButton(widgets, outcomes, each) for each in choices]
        inside = [widget for button in self._buttons for widget in button.widgets]
        self._park_job, self._park = park(finding._parkable, finding.device), None
        if finding._parkable:
            self._park = widgets.button(
                self._park_job.label, lambda: widgets.request(self._park_job), "action"
            )
            inside.append(widgets.box("buttons", self._park))
        self.widget = widgets.box(f"finding finding-{finding.verdict}", self._text, self._details, *inside)

    def show(self, item: Finding, queued: Collection[Job]) -> None:
        self._text.value, self._details.value = markup.finding(item), markup.finding_details(item)
        for button in self._buttons:
            button.show(queued)
        if self._park:
            set_class(self._park, "queued", self._park_job in queued)

    def leave(self) -> None:
        for button in self._buttons:
            button.leave()


class _ActionButton:
    """The button for a finding's `action`. It asks first if that cannot be undone."""

    def __init__(self, widgets: Widgets, outcomes: Outcomes, finding: Finding) -> None:
        self._request, self._outcomes = widgets.request, outcomes
        action = finding.actions[0]
        self._job = Clean(action.label, (finding,))
        self._is_asking = self._has_left = False
        on_click = self._confirmed if action.lossless else self._ask
        self._button = widgets.button(action.label, on_click, "action")
        # Confirm is a separate button, so that repeated clicks cannot answer a question that was not seen.
        confirm = widgets.button("Confirm", self._confirmed, "action armed")
        cancel = widgets.button("Cancel", lambda: self._show_question(False))
        warning = widgets.html(markup.line(_NO_UNDO, "sentence"))
        self._question = widgets.box("column hidden", warning, widgets.box("buttons", confirm, cancel))
        self.widgets = widgets.box("buttons", self._button), self._question

    def show(self, queued: Collection[Job]) -> None:
        set_class(self._button, "queued", self._job in queued)

    def leave(self) -> None:
        self._has_left = True
        if self._is_asking:
            self._ask()

    def _ask(self) -> None:
        if self._has_left:
            question = markup.message("question", self._job.label, _NO_UNDO)
            self._outcomes.add(question, Offer("Confirm", self._job))
        else:
            self._show_question(True)

    def _show_question(self, is_on: bool) -> None:
        self._is_asking = is_on
        set_class(self._question, "hidden", not is_on)

    def _confirmed(self) -> None:
        self._show_question(False)
        self._request(self._job)


class HolderRow(Row[Holder]):
    def __init__(self, widgets: Widgets, holder: Holder) -> None:
        self._request, self._holder = widgets.request, holder
        self._why_job, self._free_job = Why(f"Why {holder.name}", holder), free(holder)
        self._text, self.answer = widgets.html(), widgets.html()
        self._why = widgets.button("Why", self._ask_why, "action")
        self._why.tooltip = f"Show what holds {holder.name}"
        self._free = widgets.button("Free", lambda: self._request(self._free_job), "action")
        self._free.disabled = holder._binding is None
        self._free.tooltip = f"Remove {holder.name}, with undo" if holder._binding else _NOT_A_VARIABLE
        name = holder.name
        self._move_job: Job = Wake(f"Wake {name}", name) if holder.parked else park(name, holder.device)
        word = "Wake" if holder.parked else "Park"
        self._move = widgets.button(word, lambda: self._request(self._move_job), "action")
        self._move.tooltip = f"{self._move_job.label} {'now' if holder.parked else 'until a cell uses it'}"
        set_class(self._move, "hidden", not (holder.parked or holder._is_parkable) or holder._binding is None)
        buttons = widgets.box("buttons", self._why, self._move, self._free)
        self.widget = widgets.box("holder", self._text, buttons, self.answer)

    def show(self, item: Holder, queued: Collection[Job]) -> None:
        if item != self._holder:
            self.answer.value = ""
        self._holder, self._text.value = item, markup.holder(item)
        set_class(self._why, "queued", self._why_job in queued)
        set_class(self._move, "queued", self._move_job in queued)
        set_class(self._free, "queued", self._free_job in queued)

    def _ask_why(self) -> None:
        if self.answer.value:
            self.answer.value = ""
        else:
            self._request(self._why_job)


class Pages(Generic[Item]):
    def __init__(self, widgets: Widgets, length: int, new_row: Callable[[Item], Row[Item]]) -> None:
        self._widgets, self._length, self._page = widgets, length, 0
        self._new_row: Callable[[Item], Row[Item]] = new_row
        self._items: Sequence[Item] = ()
        self._queued: Collection[Job] = ()
        self.rows: dict[Hashable, Row[Item]] = {}
        self._list, self._position = widgets.box("column"), widgets.html(classes="position")
        self._back = widgets.button("Previous", lambda: self.turn_to(self._page - 1), once=False)
        self._next = widgets.button("Next", lambda: self.turn_to(self._page + 1), once=False)
        self._footer = widgets.box("buttons pager hidden", self._back, self._position, self._next)
        self.widget = widgets.box("column", self._list, self._footer)

    def show(self, items: Sequence[Item], queued: Collection[Job], page: int | None = None) -> None:
        self._items, self._queued = items, queued
        self.turn_to(self._page if page is None else page)

    def turn_to(self, page: int) -> None:
        last_page = max(0, len(self._items) - 1) // self._length
        self._page = max(0, min(page, last_page))
        first = self._page * self._length
        visible = {button_key(item): item for item in self._items[first : first + self._length]}
        old, self.rows = self.rows, {}
        for key, item in visible.items():
            self.rows[key] = old.pop(key) if key in old else self._new_row(item)
            self.rows[key].show(item, self._queued)
        self._list.children = [row.widget for row in self.rows.values()]
        for row in old.values():
            row.leave()
            self._widgets.retire(row.widget)
        position = f"{first + 1:,} to {first + len(visible):,} of {len(self._items):,}"
        self._position.value = markup.line(position)
        self._back.disabled, self._next.disabled = self._page == 0, self._page == last_page
        set_class(self._footer, "hidden", last_page == 0)


class HolderList:
    def __init__(self, widgets: Widgets) -> None:
        self._holders: Sequence[Holder] = ()
        self._queued: Collection[Job] = ()
        self._pages: Pages[Holder] = Pages(widgets, 10, lambda each: HolderRow(widgets, each))
        self._filter = widgets.make(ipywidgets.Text, description="Filter", placeholder="Filter")
        self._order = widgets.make(ipywidgets.Dropdown, description="Sort by", options=list(_ORDERS))
        for control in (self._filter, self._order):
            control.observe(lambda _: widgets.run(lambda: self._arrange(page=0)), "value")
        self._none = widgets.html()
        controls = widgets.box("controls", self._filter, self._order)
        title = widgets.html(markup.heading("Holders"))
        self.widget = widgets.box("column holders", title, controls, self._none, self._pages.widget)

    def show(self, holders: Sequence[Holder], queued: Collection[Job]) -> None:
        # An optimizer on a GPU keeps its step counts in RAM, which deserves no second row.
        sizes: Counter[str] = Counter()
        for row in holders:
            sizes[row.name] += row.reachable
        self._holders = [row for row in holders if row.parked or row.reachable * 1000 >= sizes[row.name]]
        self._queued = queued
        self._arrange()

    def answer(self, holder: Holder, html: str) -> bool:
        """Returns whether the holder's row is on the screen to show it."""
        row = self._pages.rows.get(button_key(holder))
        if isinstance(row, HolderRow):
            row.answer.value = html
        return row is not None

    def _arrange(self, page: int | None = None) -> None:
        words = self._filter.value.lower().split()
        rows = [row for row in self._holders if all(word in _searchable(row) for word in words)]
        none = "No holder matches." if self._holders else "No variable holds much yet."
        self._none.value = "" if rows else markup.line(none, "quiet")
        self._pages.show(sorted(rows, key=_ORDERS[self._order.value]), self._queued, page)


def _searchable(row: Holder) -> str:
    return f"{row.name} {row.description} {row.device} {'ram' if row.device == 'cpu' else 'gpu'}".lower()
