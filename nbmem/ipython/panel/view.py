"""The panel's widgets, from top to bottom. It shows records and passes clicks on; it measures nothing."""

from __future__ import annotations

import uuid
from collections.abc import Collection
from pathlib import Path

from nbmem.ipython.panel.jobs import Clean, Job, Request, TakeBack
from nbmem.ipython.panel.lists import FindingList, HolderList
from nbmem.ipython.panel.parts import Parts, close, mark
from nbmem.records import Report
from nbmem.render import panel as markup
from nbmem.wording import size

_ID_PREFIX = "nbmem-panel-"  # how the dock finds the panel among the kernel's widgets


class View:
    def __init__(self, parts: Parts, request: Request) -> None:
        self._parts = parts
        self._clean_job, self._undo_job = Clean("Clean up", ()), TakeBack(None)
        self._without_undo_job: Clean | None = None
        self._devices = parts.html()
        self._clean = parts.button("Clean up", lambda: request(self._clean_job), "action clean")
        self._undo = parts.button("Undo", lambda: request(self._undo_job), "action hidden")
        self._without_undo = parts.button("", lambda: self._go_ahead(request), "action armed hidden")
        self.waiting, self._outcome, self.chart = parts.html(classes="waiting"), parts.html(), parts.html()
        self._dismiss = parts.button("Dismiss", lambda: self.show_outcome(""), "dismiss hidden")
        outcome = parts.box("outcome column", self._outcome, self._dismiss, self._without_undo)
        self._findings, self.holders = FindingList(parts, request), HolderList(parts, request)
        self.root = parts.box(
            "panel column",
            parts.html(f"<style>{Path(__file__).with_name('style.css').read_text()}</style>", "hidden"),
            self._devices,
            parts.box(
                "top column", parts.box("buttons main", self._clean, self._undo), self.waiting, outcome
            ),
            self._findings.widget,
            parts.html(markup.heading("Memory by cell")),
            self.chart,
            self.holders.widget,
            model_id=_ID_PREFIX + uuid.uuid4().hex,
        )

    def show(self, report: Report, frees: int, undo_top: str | None, queued: Collection[Job]) -> None:
        """`frees` is what the safe findings would free, caches aside."""
        self._devices.value = markup.devices(report)
        safe = tuple(finding for finding in report.findings if finding.safe)
        cached = sum(finding.bytes for finding in safe if finding.verdict == "cache")
        amounts = [*([size(frees)] if frees else []), *([f"{size(cached)} cache"] if cached else [])]
        self._clean_job, self._undo_job = Clean("Clean up", safe), TakeBack(undo_top)
        self._clean.description, self._clean.disabled = f"Clean up {' + '.join(amounts)}".strip(), not safe
        steps = dict.fromkeys(finding.action.label for finding in safe if finding.action)
        self._clean.tooltip = "; ".join(steps) or "Nothing can be freed without your choosing it."
        self._undo.tooltip = "Bring back what the last cleanup removed"
        mark(self._undo, "hidden", undo_top is None)
        mark(self._clean, "queued", self._clean_job in queued)
        mark(self._undo, "queued", self._undo_job in queued)
        self._findings.show(report.findings, queued)
        self.holders.show(report.holders, queued)

    def show_outcome(self, html: str, without_undo: Clean | None = None) -> None:
        """`without_undo` is a cleanup that could not be saved, and is offered with no way back."""
        self._outcome.value, self._without_undo_job = html, without_undo
        if without_undo:
            self._without_undo.description = f"{without_undo.label} anyway. This cannot be undone."
        mark(self._dismiss, "hidden", not html)
        mark(self._without_undo, "hidden", without_undo is None)

    def _go_ahead(self, request: Request) -> None:
        if job := self._without_undo_job:
            self.show_outcome("")
            request(job)

    def close(self) -> None:
        children = self.root.children
        self.root.close()  # first, so that the front end does not redraw it part by part
        for child in children:
            close(child)
        self._parts.close()
