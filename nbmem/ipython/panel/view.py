"""The panel's widgets, from top to bottom. It shows records and passes clicks on; it measures nothing."""

from __future__ import annotations

import uuid
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any

from nbmem.ipython.panel.jobs import Clean, Job, Request, TakeBack, content
from nbmem.ipython.panel.lists import FindingList, HolderList
from nbmem.ipython.panel.outcomes import Outcomes
from nbmem.ipython.panel.parts import Parts, close, mark
from nbmem.records import Report
from nbmem.render import panel as markup
from nbmem.wording import size

_ID_PREFIX = "nbmem-panel-"  # how the dock finds the panel among the kernel's widgets


class _JobButton:
    """The place of Clean up or Undo. Whenever the job changes, it holds a new button."""

    def __init__(self, parts: Parts, request: Request, classes: str) -> None:
        self._parts, self._request = parts, request
        self._key: Hashable = None
        self._job: Job | None = None
        self.widget = parts.box(classes)

    def show(self, key: Hashable, job: Job, queued: Collection[Job]) -> Any:
        """Returns the button. `key` tells jobs apart by what they would do."""
        if self._job is None or key != self._key:
            self._key, self._job, old = key, job, self.widget.children
            self.widget.children = [self._parts.button(job.label, lambda: self._request(job), "action")]
            self._parts.retire(*old)
        (button,) = self.widget.children
        mark(button, "queued", self._job in queued)
        return button


class View:
    def __init__(self, parts: Parts, request: Request) -> None:
        self._parts = parts
        self._devices = parts.html()
        self._clean, self._undo = _JobButton(parts, request, "clean"), _JobButton(parts, request, "undo")
        self.waiting, self.chart = parts.html(classes="waiting"), parts.html()
        self.outcomes = Outcomes(parts, request)
        self._findings, self.holders = FindingList(parts, request, self.outcomes), HolderList(parts, request)
        main = parts.box("buttons main", self._clean.widget, self._undo.widget)
        self.root = parts.box(
            "panel column",
            parts.html(f"<style>{Path(__file__).with_name('style.css').read_text()}</style>", "hidden"),
            self._devices,
            parts.box("top column", main, self.waiting, self.outcomes.widget),
            self._findings.widget,
            parts.html(markup.heading("Memory by cell")),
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
        clean = self._clean.show(tuple(map(content, safe)), Clean("Clean up", safe), queued)
        clean.description, clean.disabled = f"Clean up {' + '.join(amounts)}".strip(), not safe
        steps = dict.fromkeys(finding.action.label for finding in safe if finding.action)
        clean.tooltip = "; ".join(steps) or markup.NOTHING_IS_SAFE
        undo = self._undo.show(undo_top, TakeBack(undo_top), queued)
        undo.tooltip = "Bring back what the last cleanup removed"
        mark(self._undo.widget, "hidden", undo_top is None)
        self._findings.show(report.findings, queued)
        self.holders.show(report.holders, queued)

    def close(self) -> None:
        children = self.root.children
        self.root.close()  # first, so that the front end does not redraw it part by part
        for child in children:
            close(child)
        self._parts.close()
