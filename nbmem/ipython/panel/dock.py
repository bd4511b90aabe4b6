"""Sends the panel's parts to the dock in `labextension/`, which keeps all of them and draws them itself.

They travel as custom messages of the panel's root widget, which other front ends ignore.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

from nbmem.ipython.panel.parts import Part
from nbmem.ipython.panel.widgets import Handler

DOCK_TYPE = "application/vnd.nbmem.panel+json"


class Dock:
    def __init__(self, root: Any, handle: Handler, click: Callable[[str], None]) -> None:
        self._root, self._click = root, click
        self.has_answered = False  # If so, no front end shows the widgets.
        self._sent: dict[str, Part] = {}
        self._queued: Collection[str] = ()
        root.on_msg(lambda _, message, buffers: handle(lambda: self._receive(message)))

    def show(self, sections: Mapping[str, Part], queued: Collection[str]) -> None:
        changed = {name: part for name, part in sections.items() if part != self._sent.get(name)}
        if changed or queued != self._queued:
            self._sent, self._queued = dict(sections), queued
            update = {"order": list(sections), "sections": changed, "queued": list(queued)}
            self._root.send({"update": json.dumps(update, default=vars)})

    def start_again(self) -> None:
        """Have the next `show` send every section, for a page that has only just been opened."""
        self._sent = {}

    def _receive(self, message: Mapping[str, Any]) -> None:
        if "click" in message:
            self._click(message["click"])
        else:
            self.has_answered = True
            self.start_again()
