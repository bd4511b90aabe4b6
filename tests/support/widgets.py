"""A front end for widgets in a few lines: it mirrors their state from the kernel's messages, and clicks."""

import contextlib
import datetime
import html
import queue
import re
import time
import uuid
from pathlib import Path

from support.kernel import TIMEOUT

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


class Widgets:
    def __init__(self, kernel):
        self.kernel, self.states, self.messages = kernel, {}, 0
        self._clock = datetime.datetime.now(datetime.timezone.utc)
        kernel.listener = self._hear
        self.root = kernel.run("%mempanel").bundles[0][WIDGET_TYPE]["model_id"]

    def _hear(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages += 1
        if kind in ("comm_open", "comm_msg"):
            self.states.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
        elif kind == "comm_close":
            self.states.pop(content["comm_id"], None)

    def listen(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._hear(self.kernel.client.get_iopub_msg(timeout=left))
            except queue.Empty:
                return

    def until(self, test):
        deadline = time.monotonic() + TIMEOUT / 3
        while not (found := test()):
            assert time.monotonic() < deadline, self.text()
            self.listen(0.02)
        return found

    def shown(self, widget=None):
        """Ids of the visible widgets, top to bottom."""
        widget = widget or self.root
        state = self.states.get(widget)
        if state and "nbmem-hidden" not in state["_dom_classes"]:
            yield widget
            for child in state.get("children", ()):
                yield from self.shown(child.removeprefix("IPY_MODEL_"))

    def text(self, within=None):
        states = map(self.states.get, self.shown(within))
        lines = (state.get("value") or state.get("description", "") for state in states)
        return html.unescape(re.sub(r"<[^>]*>", "", "\n".join(lines).replace("</div>", "\n")))

    def expect(self, text):
        self.until(lambda: text in self.text())

    def rows(self, kind):
        return [each for each in self.shown() if f"nbmem-{kind}" in self.states[each]["_dom_classes"]]

    def outcomes(self):
        """The text of each, oldest first."""
        return [self.text(each).strip() for each in reversed(self.rows("outcome"))]

    def find(self, label):
        """The control whose label or tooltip starts with `label`."""

        def matches(widget):
            return any(
                (self.states[widget].get(key) or "").startswith(label) for key in ("description", "tooltip")
            )

        return self.until(lambda: next(filter(matches, self.shown()), None))

    def send(self, widget, data, after=1.0, subshell=None):
        """`after` is how long since the previous message, by the front end's clock."""
        client = self.kernel.client
        message = client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        self._clock += datetime.timedelta(seconds=after)
        message["header"] |= {"date": self._clock, **({"subshell_id": subshell} if subshell else {})}
        client.shell_channel.send(message)

    def click(self, label, **options):
        widget = label if label in self.states else self.find(label)
        self.send(widget, {"method": "custom", "content": {"event": "click"}}, **options)
        return widget

    def set(self, label, **state):
        self.send(self.find(label), {"method": "update", "state": state})

    @contextlib.contextmanager
    def during_cell(self, then="", sleep="time.sleep", first=""):
        """A cell runs `first`, waits for as long as the block lasts, and then runs `then`."""
        running = Path(self.kernel.scratch.name, uuid.uuid4().hex)
        self.kernel.client.execute(
            f"import asyncio, os, time\n{first}\nopen({str(running)!r}, 'w').close()\n"
            f"while os.path.exists({str(running)!r}): {sleep}(0.02)\n{then}",
            stop_on_error=False,
        )
        self.until(running.exists)
        try:
            yield
        finally:
            running.unlink()


def clean_a_then_b(notebook, panel):
    """Two cleanups, each of which the panel has shown. Returns the Undo button of the first."""
    notebook.run("a = mib(1); b = mib(2)")
    panel.until(lambda: len(panel.rows("holder")) == 2)
    notebook.run("%memclean a")
    panel.until(lambda: len(panel.rows("holder")) == 1)
    undo = panel.find("Undo")
    notebook.run("%memclean b")
    panel.expect("No variable holds much yet")
    panel.until(lambda: panel.find("Undo") != undo)
    return undo
