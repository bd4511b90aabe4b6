"""The findings and the holders, a page at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Generic, TypeVar

import ipywidgets

from nbmem.ipython.panel.jobs import Clean, Job, Request, Why, content, free
from nbmem.ipython.panel.outcomes import Offer, Outcomes
from nbmem.ipython.panel.parts import Parts, mark
from nbmem.records import Finding, Holder
from nbmem.render import panel as markup

Item = TypeVar("Item", Finding, Holder)
_NO_UNDO = "This cannot be undone."
_ORDERS: dict[str, Callable[[Holder], Any]] = {
    "Largest": lambda row: -row.reachable,
    "Frees most": lambda row: (-row.retained, -row.reachable),
    "Newest": lambda row: -(row.cell or 0),
    "Longest unused": lambda row: row._used_in or 0,
    "Name": lambda row: row.name.lower(),
    "Type": lambda row: row._type.lower(),
    "Device": lambda row: row.device,
}


class Row(Generic[Item]):
    """It belongs to one `content` for life. `show` only renews its text."""

    widget: Any

    def show(self, item: Item, queued: Collection[Job]) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        """The row is being taken off the screen."""


class FindingRow(Row[Finding]):
    def __init__(self, parts: Parts, request: Request, outcomes: Outcomes, finding: Finding) -> None:
        self._request, self._outcomes, action = request, outcomes, finding.action
        self._job = Clean(action.label if action else "", (finding,))
        self._is_asking = self._has_left = False
        self._text, self._details = parts.html(), parts.html()  # apart, since an update folds `<details>`
        clicked = self._confirmed if action and action.lossless else self._ask
        self._button = parts.button(self._job.label, clicked, "action" if action else "hidden")
        # A button of its own, so that no number of clicks on the first can confirm an unseen question.
        confirm = parts.button("Confirm", self._confirmed, "action armed")
        cancel = parts.button("Cancel", lambda: self._show_question(False))
        warning = parts.html(markup.line(_NO_UNDO, "sentence"))
        self._question = parts.box("column hidden", warning, parts.box("buttons", confirm, cancel))
        inside = self._text, self._details, parts.box("buttons", self._button), self._question
        self.widget = parts.box(f"finding finding-{finding.verdict}", *inside)

    def show(self, item: Finding, queued: Collection[Job]) -> None:
        self._text.value, self._details.value = markup.finding(item), markup.finding_details(item)
        mark(self._button, "queued", self._job in queued)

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
        mark(self._question, "hidden", not is_on)

    def _confirmed(self) -> None:
        self._show_question(False)
        self._request(self._job)


class HolderRow(Row[Holder]):
    def __init__(self, parts: Parts, request: Request, holder: Holder) -> None:
        self._request, self._holder = request, holder
        self._why_job, self._free_job = Why(f"Why {holder.name}", holder), free(holder)
        self._text, self.answer = parts.html(), parts.html()
        self._why = parts.button("Why", self._ask_why, "action")
        self._why.tooltip = f"Show what holds {holder.name}"
        self._free = parts.button("Free", lambda: request(self._free_job), "action")
        self._free.disabled = holder._binding is None
        self._free.tooltip = (
            f"Remove {holder.name}, with undo"
            if holder._binding
            else "This is not a variable. See the findings."
        )
        self.widget = parts.box(
            "holder", self._text, parts.box("buttons", self._why, self._free), self.answer
        )

    def show(self, item: Holder, queued: Collection[Job]) -> None:
        if item != self._holder:
            self.answer.value = ""
        self._holder, self._text.value = item, markup.holder(item)
        mark(self._why, "queued", self._why_job in queued)
        mark(self._free, "queued", self._free_job in queued)

    def _ask_why(self) -> None:
        if self.answer.value:
            self.answer.value = ""
        else:
            self._request(self._why_job)


class Pages(Generic[Item]):
    def __init__(self, parts: Parts, length: int, new_row: Callable[[Item], Row[Item]]) -> None:
        self._parts, self._length, self._page = parts, length, 0
        self._new_row: Callable[[Item], Row[Item]] = new_row
        self._items: Sequence[Item] = ()
        self._queued: Collection[Job] = ()
        self.rows: dict[Hashable, Row[Item]] = {}
        self._list, self._position = parts.box("column"), parts.html(classes="position")
        self._back = parts.button("Previous", lambda: self.turn_to(self._page - 1), once=False)
        self._next = parts.button("Next", lambda: self.turn_to(self._page + 1), once=False)
        self._footer = parts.box("buttons pager hidden", self._back, self._position, self._next)
        self.widget = parts.box("column", self._list, self._footer)

    def show(self, items: Sequence[Item], queued: Collection[Job], page: int | None = None) -> None:
        self._items, self._queued = items, queued
        self.turn_to(self._page if page is None else page)

    def turn_to(self, page: int) -> None:
        last_page = max(0, len(self._items) - 1) // self._length
        self._page = max(0, min(page, last_page))
        first = self._page * self._length
        visible = {content(item): item for item in self._items[first : first + self._length]}
        old, self.rows = self.rows, {}
        for key, item in visible.items():
            self.rows[key] = old.pop(key) if key in old else self._new_row(item)
            self.rows[key].show(item, self._queued)
        self._list.children = [row.widget for row in self.rows.values()]
        for row in old.values():
            row.leave()
            self._parts.retire(row.widget)
        self._position.value = markup.line(
            f"{first + 1:,} to {first + len(visible):,} of {len(self._items):,}"
        )
        self._back.disabled, self._next.disabled = self._page == 0, self._page == last_page
        mark(self._footer, "hidden", last_page == 0)


class FindingList:
    def __init__(self, parts: Parts, request: Request, outcomes: Outcomes) -> None:
        self._pages: Pages[Finding] = Pages(parts, 6, lambda each: FindingRow(parts, request, outcomes, each))
        self._title = parts.html()
        self.widget = parts.box("column findings", self._title, self._pages.widget)

    def show(self, findings: Sequence[Finding], queued: Collection[Job]) -> None:
        none = "" if findings else markup.line("Nothing is held that should not be.", "quiet")
        self._title.value = markup.heading("Findings") + none
        self._pages.show(
            sorted(findings, key=lambda each: (not each._stale, each.verdict == "cache")), queued
        )


class HolderList:
    def __init__(self, parts: Parts, request: Request) -> None:
        self._holders: Sequence[Holder] = ()
        self._queued: Collection[Job] = ()
        self._pages: Pages[Holder] = Pages(parts, 10, lambda each: HolderRow(parts, request, each))
        self._filter = parts.make(ipywidgets.Text, description="Filter", placeholder="Filter")
        self._order = parts.make(ipywidgets.Dropdown, description="Sort by", options=list(_ORDERS))
        for control in (self._filter, self._order):
            control.observe(lambda _: parts.run(lambda: self._arrange(page=0)), "value")
        self._none = parts.html()
        controls = parts.box("controls", self._filter, self._order)
        title = parts.html(markup.heading("Holders"))
        self.widget = parts.box("column holders", title, controls, self._none, self._pages.widget)

    def show(self, holders: Sequence[Holder], queued: Collection[Job]) -> None:
        # An optimizer on a GPU keeps its step counts in RAM, which deserves no second row.
        sizes: Counter[str] = Counter()
        for row in holders:
            sizes[row.name] += row.reachable
        self._holders = [row for row in holders if row.reachable * 1000 >= sizes[row.name]]
        self._queued = queued
        self._arrange()

    def answer(self, holder: Holder, html: str) -> bool:
        """Returns whether the holder's row is on the screen to show it."""
        row = self._pages.rows.get(content(holder))
        if isinstance(row, HolderRow):
            row.answer.value = html
        return row is not None

    def _arrange(self, page: int | None = None) -> None:
        words = self._filter.value.lower().split()
        rows = [row for row in self._holders if all(word in _searchable(row) for word in words)]
        none = "No holder matches." if self._holders else "No tensors or arrays yet."
        self._none.value = "" if rows else markup.line(none, "quiet")
        self._pages.show(sorted(rows, key=_ORDERS[self._order.value]), self._queued, page)


def _searchable(row: Holder) -> str:
    return f"{row.name} {row.description} {row.device} {'ram' if row.device == 'cpu' else 'gpu'}".lower()
