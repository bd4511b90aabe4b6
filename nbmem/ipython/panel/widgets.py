"""Draws the panel's parts with the widgets that ipywidgets 7 and 8 share, for front ends with no dock."""

from __future__ import annotations

import contextlib
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython

from nbmem.ipython.panel.parts import Box, Button, Pages, Part, Text
from nbmem.render import panel as markup

DOUBLE_CLICK = 0.5  # seconds
_ID_PREFIX = "nbmem-panel-"  # how the dock finds the panel among the kernel's widgets
_MOST_RETIRED = 200  # buttons, which is ten pages of holders
Handler = Callable[[Callable[[], None]], None]


def time_of_click() -> float:
    """By the browser's clock, since the two halves of a double click can reach the kernel far apart."""
    with contextlib.suppress(AttributeError, KeyError):
        shell: Any = get_ipython()
        return float(shell.kernel.get_parent()["header"]["date"].timestamp())
    return time.time()


def _class_names(classes: str) -> list[str]:
    return [f"nbmem-{name}" for name in classes.split()]


class Widgets:
    """They share one layout and style, each of which is a widget of its own."""

    def __init__(self, handle: Handler, click: Callable[[str], None]) -> None:
        self.handle, self.click = handle, click  # Every callback goes through `handle`.
        self.queued: Collection[str] = ()  # the keys of the buttons whose jobs are queued
        self._layout = ipywidgets.Layout()
        self._styles: dict[type, Any] = {}
        self._retired: list[Any] = []
        self._root = _BoxView(self, model_id=_ID_PREFIX + uuid.uuid4().hex)
        self.root = self._root.widget

    def show(self, sections: Mapping[str, Part], queued: Collection[str]) -> None:
        self.queued = queued
        self._root.show(Box("panel column", list(sections.values())))

    def hide(self) -> None:
        """It opens and closes no widget, since a page that has just been reloaded logs an error for each."""
        self.root._dom_classes = _class_names("docked")

    def make(self, cls: type, classes: str = "", **traits: Any) -> Any:
        style = {"style": self._styles[cls]} if cls in self._styles else {}
        widget = cls(layout=self._layout, _dom_classes=_class_names(classes), **style, **traits)
        if widget.has_trait("style"):
            self._styles[cls] = widget.style
        return widget

    def button(self, label: str, action: Callable[[], None], once: bool = True, **traits: Any) -> Any:
        """With `once`, a double click counts as one click."""
        last = float("-inf")

        def clicked(_: Any) -> None:
            nonlocal last
            previous, last = last, time_of_click()
            if not once or abs(last - previous) > DOUBLE_CLICK:
                self.handle(action)

        button = self.make(ipywidgets.Button, description=label, **traits)
        button.on_click(clicked)
        return button

    def retire(self, *widgets: Any) -> None:
        """Close widgets that have left the screen, except for their buttons: a click may be on its way."""
        for widget in widgets:
            self.retire(*getattr(widget, "children", ()))
            if isinstance(widget, ipywidgets.Button):
                self._retired.append(widget)
            else:
                widget.close()
        # Keep both ends: the user saw the first when the kernel got busy, and the last a moment ago.
        while len(self._retired) > _MOST_RETIRED:
            self._retired.pop(_MOST_RETIRED // 2).close()

    def close_retired(self) -> None:
        while self._retired:
            self._retired.pop().close()

    def close(self) -> None:
        children = self.root.children
        self.root.close()  # The root goes first, so that the front end does not redraw it part by part.
        self.retire(*children)
        self.close_retired()
        for widget in (self._layout, *self._styles.values()):
            widget.close()


class _TextView:
    def __init__(self, widgets: Widgets, part: Text) -> None:
        self.widget = widgets.make(ipywidgets.HTML, part.classes, value=part.html)

    def show(self, part: Text) -> None:
        self.widget.value, self.widget._dom_classes = part.html, _class_names(part.classes)


class _ButtonView:
    def __init__(self, widgets: Widgets, part: Button) -> None:
        self._widgets, self._part = widgets, part
        self.widget = widgets.button(part.label, lambda: widgets.click(part.key), classes=self._classes())

    def _classes(self) -> str:
        part = self._part
        return f"{part.classes} {'action' * bool(part.job)} {'queued' * (part.key in self._widgets.queued)}"

    def show(self, part: Button) -> None:
        self._part = part
        with self.widget.hold_sync():
            self.widget._dom_classes = _class_names(self._classes())
            self.widget.description, self.widget.tooltip = part.label, part.tooltip
            self.widget.disabled = part.disabled


class _BoxView:
    def __init__(self, widgets: Widgets, part: Box | None = None, **traits: Any) -> None:
        self._widgets = widgets
        self._views: dict[object, Any] = {}
        self.widget = widgets.make(ipywidgets.Box, part.classes if part else "", **traits)

    def show(self, part: Box) -> None:
        old, self._views = self._views, {}
        for position, child in enumerate(part.children):
            key = type(child), getattr(child, "key", "") or position
            self._views[key] = old.pop(key, None) or _VIEWS[type(child)](self._widgets, child)
            self._views[key].show(child)
        self.widget._dom_classes = _class_names(part.classes)
        self.widget.children = [view.widget for view in self._views.values()]
        self._widgets.retire(*(view.widget for view in old.values()))


class _PagesView:
    """Only the rows of one page have widgets."""

    def __init__(self, widgets: Widgets, part: Pages) -> None:
        self._part, self._page = part, 0
        self._list, self._position = _BoxView(widgets), widgets.make(ipywidgets.HTML, "position")
        self._back = widgets.button("Previous", lambda: self._turn_to(self._page - 1), once=False)
        self._next = widgets.button("Next", lambda: self._turn_to(self._page + 1), once=False)
        self._pager = widgets.make(ipywidgets.Box, children=[self._back, self._position, self._next])
        inside = [self._list.widget, self._pager]
        if part.orders:
            self._filter = widgets.make(ipywidgets.Text, description="Filter", placeholder="Filter")
            self._order = widgets.make(ipywidgets.Dropdown, description="Sort by", options=list(part.orders))
            for control in (self._filter, self._order):
                control.observe(lambda _: widgets.handle(lambda: self._turn_to(0)), "value")
            inside.insert(0, widgets.make(ipywidgets.Box, "controls", children=[self._filter, self._order]))
        self.widget = widgets.make(ipywidgets.Box, "column", children=inside)

    def show(self, part: Pages) -> None:
        self._part = part
        self._turn_to(self._page)

    def _chosen_rows(self) -> Sequence[Box]:
        part = self._part
        if not part.orders:
            return part.rows
        words, order = self._filter.value.lower().split(), part.orders[self._order.value]
        return [part.rows[at] for at in order if all(word in part.words[at] for word in words)]

    def _turn_to(self, page: int) -> None:
        rows, length = self._chosen_rows(), self._part.length
        last_page = max(0, len(rows) - 1) // length
        self._page = max(0, min(page, last_page))
        first = self._page * length
        visible = rows[first : first + length]
        none = [Text(markup.line("Nothing matches.", "quiet"))] if self._part.rows else []
        self._list.show(Box("column", visible or none))
        self._position.value = markup.line(f"{first + 1:,} to {first + len(visible):,} of {len(rows):,}")
        self._back.disabled, self._next.disabled = self._page == 0, self._page == last_page
        self._pager._dom_classes = _class_names("buttons pager" if last_page else "hidden")


_VIEWS: dict[type, Any] = {Text: _TextView, Button: _ButtonView, Box: _BoxView, Pages: _PagesView}
