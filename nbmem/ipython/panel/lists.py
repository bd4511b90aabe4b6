"""The findings and the holders, a page at a time.

A row's widgets belong to one finding or holder for life. So a click that arrives late, after the list has
changed, can never hit another's button.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Generic, TypeVar

import ipywidgets

from nbmem.ipython.panel.jobs import Clean, Job, Request, Why
from nbmem.ipython.panel.parts import Parts, close, mark
from nbmem.records import Finding, Holder
from nbmem.render import panel as markup

Item = TypeVar("Item", Finding, Holder)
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
    widget: Any

    def show(self, item: Item, queued: Collection[Job]) -> None:
        raise NotImplementedError


class FindingRow(Row[Finding]):
    def __init__(self, parts: Parts, request: Request, finding: Finding) -> None:
        self._request, self._finding = request, finding
        self._text, self._details = parts.html(), parts.html()  # apart, since an update folds `<details>`
        self._button = parts.button("", self._clicked, "action")
        # A button of its own, so that no number of clicks on the first can confirm an unseen question.
        confirm = parts.button("Confirm", self._confirmed, "action armed")
        cancel = parts.button("Cancel", lambda: mark(self._question, "hidden", True))
        warning = parts.html(markup.line("This cannot be undone.", "sentence"))
        self._question = parts.box("column hidden", warning, parts.box("buttons", confirm, cancel))
        inside = self._text, self._details, parts.box("buttons", self._button), self._question
        self.widget = parts.box(f"finding finding-{finding.verdict}", *inside)

    def show(self, item: Finding, queued: Collection[Job]) -> None:
        if item != self._finding:
            mark(self._question, "hidden", True)
        self._finding = item
        self._text.value, self._details.value = markup.finding(item), markup.finding_details(item)
        self._button.description = self._job().label
        mark(self._button, "hidden", item.action is None)
        mark(self._button, "queued", self._job() in queued)

    def _job(self) -> Clean:
        action = self._finding.action
        return Clean(action.label if action else "", (self._finding,))

    def _clicked(self) -> None:
        if self._finding.action and self._finding.action.lossless:
            self._request(self._job())
        else:
            mark(self._question, "hidden", False)

    def _confirmed(self) -> None:
        mark(self._question, "hidden", True)
        self._request(self._job())


class HolderRow(Row[Holder]):
    def __init__(self, parts: Parts, request: Request, holder: Holder) -> None:
        self._request, self._holder = request, holder
        self._text, self.answer = parts.html(), parts.html()
        self._why = parts.button("Why", self._ask_why, "action")
        self._free = parts.button("Free", lambda: request(self._free_job()), "action")
        self.widget = parts.box(
            "holder", self._text, parts.box("buttons", self._why, self._free), self.answer
        )

    def show(self, item: Holder, queued: Collection[Job]) -> None:
        if item != self._holder:
            self.answer.value = ""
        self._holder, self._text.value = item, markup.holder(item)
        self._why.tooltip = f"Show what holds {item.name}"
        self._free.disabled = item._binding is None
        self._free.tooltip = (
            f"Remove {item.name}, with undo" if item._binding else "This is not a variable. See the findings."
        )
        mark(self._why, "queued", self._why_job() in queued)
        mark(self._free, "queued", self._free_job() in queued)

    def _why_job(self) -> Why:
        return Why(f"Why {self._holder.name}", self._holder)

    def _free_job(self) -> Clean:
        return Clean(f"Free {self._holder.name}", (self._holder,))

    def _ask_why(self) -> None:
        if self.answer.value:
            self.answer.value = ""
        else:
            self._request(self._why_job())


class Pages(Generic[Item]):
    def __init__(
        self, parts: Parts, length: int, key: Callable[[Item], Hashable], new_row: Callable[[Item], Row[Item]]
    ) -> None:
        self._length, self._page = length, 0
        self._key: Callable[[Item], Hashable] = key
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
        visible = {self._key(item): item for item in self._items[first : first + self._length]}
        old, self.rows = self.rows, {}
        for key, item in visible.items():
            self.rows[key] = old.pop(key) if key in old else self._new_row(item)
            self.rows[key].show(item, self._queued)
        self._list.children = [row.widget for row in self.rows.values()]
        for row in old.values():
            close(row.widget)
        self._position.value = markup.line(
            f"{first + 1:,} to {first + len(visible):,} of {len(self._items):,}"
        )
        self._back.disabled, self._next.disabled = self._page == 0, self._page == last_page
        mark(self._footer, "hidden", last_page == 0)


class FindingList:
    def __init__(self, parts: Parts, request: Request) -> None:
        self._pages: Pages[Finding] = Pages(
            parts,
            6,
            lambda each: (each._identity, each.device),
            lambda each: FindingRow(parts, request, each),
        )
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
        self._pages: Pages[Holder] = Pages(
            parts, 10, lambda each: (each.name, each.device), lambda each: HolderRow(parts, request, each)
        )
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

    def answer(self, holder: Holder, html: str) -> None:
        row = self._pages.rows.get((holder.name, holder.device))
        if isinstance(row, HolderRow):
            row.answer.value = html

    def _arrange(self, page: int | None = None) -> None:
        words = self._filter.value.lower().split()
        rows = [row for row in self._holders if all(word in _searchable(row) for word in words)]
        none = "No holder matches." if self._holders else "No tensors or arrays yet."
        self._none.value = "" if rows else markup.line(none, "quiet")
        self._pages.show(sorted(rows, key=_ORDERS[self._order.value]), self._queued, page)


def _searchable(row: Holder) -> str:
    return f"{row.name} {row.description} {row.device} {'ram' if row.device == 'cpu' else 'gpu'}".lower()
