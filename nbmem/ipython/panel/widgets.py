"""Small widgets, in the part of ipywidgets that versions 7 and 8 share, and the jobs that clicks ask for.

A job is plain data, so a button holds no object of the user's.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython

from nbmem.records import Finding, Holder

DOUBLE_CLICK = 0.5  # seconds
_MOST_RETIRED = 200  # buttons, which is ten pages of holders


def time_of_click() -> float:
    """By the browser's clock, since the two halves of a double click can reach the kernel far apart."""
    with contextlib.suppress(AttributeError, KeyError):
        shell: Any = get_ipython()
        return float(shell.kernel.get_parent()["header"]["date"].timestamp())
    return time.time()


def set_class(widget: Any, name: str, is_on: bool) -> None:
    (widget.add_class if is_on else widget.remove_class)(f"nbmem-{name}")


def close(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        close(child)
    widget.close()


class Widgets:
    """Makes widgets. They share one layout and style, each of which is a widget of its own."""

    def __init__(self, run: Callable[[Callable[[], None]], None], request: Callable[[Job], None]) -> None:
        self.run = run  # Every callback goes through it.
        self.request = request  # A button calls it to ask for its job.
        self._layout = ipywidgets.Layout()
        self._styles: dict[type, Any] = {}
        self._retired: list[Any] = []

    def make(self, cls: type, classes: str = "", **traits: Any) -> Any:
        style = {"style": self._styles[cls]} if cls in self._styles else {}
        names = [f"nbmem-{name}" for name in classes.split()]
        widget = cls(layout=self._layout, _dom_classes=names, **style, **traits)
        if widget.has_trait("style"):
            self._styles[cls] = widget.style
        return widget

    def html(self, value: str = "", classes: str = "") -> Any:
        return self.make(ipywidgets.HTML, classes, value=value)

    def box(self, classes: str, *children: Any, **traits: Any) -> Any:
        return self.make(ipywidgets.Box, classes, children=children, **traits)

    def button(self, label: str, action: Callable[[], None], classes: str = "", once: bool = True) -> Any:
        """With `once`, a double click counts as one click."""
        last = float("-inf")

        def clicked(_: Any) -> None:
            nonlocal last
            previous, last = last, time_of_click()
            if not once or abs(last - previous) > DOUBLE_CLICK:
                self.run(action)

        button = self.make(ipywidgets.Button, classes, description=label)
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
        self.close_retired()
        for widget in (self._layout, *self._styles.values()):
            widget.close()


@dataclass(frozen=True)
class Clean:
    label: str
    targets: tuple[Finding | Holder, ...]
    undo: bool = True


@dataclass(frozen=True)
class UndoJob:
    top: Hashable  # the cleanup that was on top of the undo stack when the button was shown
    label: str = "Undo"


@dataclass(frozen=True)
class Why:
    label: str
    holder: Holder


@dataclass(frozen=True)
class Park:
    label: str
    name: str
    disk: bool


@dataclass(frozen=True)
class Wake:
    label: str
    name: str


Job = Clean | UndoJob | Why | Park | Wake


def park(name: str, device: str) -> Park:
    """What is in RAM can only go to disk."""
    return Park(f"Park {name}{' on disk' if device == 'cpu' else ''}", name, disk=device == "cpu")


def free(holder: Holder) -> Clean:
    return Clean(f"Free {holder.name}", (holder,))


def identity(item: Finding | Holder) -> Hashable:
    """Stays the same while a finding or holder grows or shrinks."""
    return item.name if isinstance(item, Holder) else item._identity, item.device


def button_key(item: Finding | Holder) -> Hashable:
    """Changes whenever cleaning `item` would do something else, so that it then gets a new button."""
    details = (
        (item._binding, item.parked) if isinstance(item, Holder) else (item.actions, item.safe, item.verdict)
    )
    return identity(item), item._shown, details
