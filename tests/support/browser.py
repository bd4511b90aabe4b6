"""A real Jupyter server on the loopback interface, and a page of it in Chromium."""

import contextlib
import json
import secrets
import signal
import subprocess
import sys
import textwrap
import time
import urllib.request
import uuid
from pathlib import Path

import nbformat

import nbmem
from support.kernel import TIMEOUT, CellError, environment_in

_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}
_IS_READY = """() => {
    const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
    return kernel?.connectionStatus === "connected" && kernel.status === "idle";
}"""
_FINISHED_IN = """(seconds) => Promise.race([
    window.finished,
    new Promise((_, fail) => setTimeout(fail, 1000 * seconds, new Error("the cell timed out"))),
])"""
_START_CELL = """async (code) => {
    const app = window.jupyterapp, notebook = app.shell.currentWidget.content;
    notebook.model.sharedModel.addCell({cell_type: "code", source: code, metadata: {trusted: true}});
    notebook.activeCellIndex = notebook.widgets.length - 1;
    notebook.deselectAll();
    const cell = notebook.activeCell.model;
    window.finished = app.commands.execute("notebook:run-cell").then(() => cell.outputs.toJSON());
}"""


class Server:
    """Serves both JupyterLab and Notebook 7, with its configuration apart from the user's."""

    def __init__(self, folder, **variables):
        self.folder, self._token = Path(folder), secrets.token_hex()
        (self.folder / "notebooks").mkdir()
        for plugin, values in _SETTINGS.items():
            file = self.folder / "settings" / f"{plugin}.jupyterlab-settings"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(values))
        # An editable install copies the dock once. Serve the checkout's, so that edits are what is tested.
        (self.folder / "data" / "labextensions").mkdir(parents=True)
        (self.folder / "data/labextensions/nbmem").symlink_to(Path(nbmem.__file__).with_name("labextension"))
        places = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_PATH": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        }
        options = [
            *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
            "--JupyterNotebookApp.expose_app_in_browser=True",
            "--LabApp.extension_manager=readonly",
            f"--ServerApp.root_dir={self.folder / 'notebooks'}",
        ]
        with open(self.folder / "server.log", "w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "jupyterlab", *options],
                env=environment_in(str(folder))
                | {name: str(self.folder / place) for name, place in places.items()}
                | {"JUPYTER_TOKEN": self._token, **variables},
                stdout=log,
                stderr=log,
            )
        self._address = self._wait_for_address()

    def _wait_for_address(self):
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(OSError, ValueError):
                found = json.loads((self.folder / f"runtime/jpserver-{self._process.pid}.json").read_text())
                return f"http://127.0.0.1:{found['port']}"
            time.sleep(0.1)
        self._process.kill()
        raise RuntimeError((self.folder / "server.log").read_text())

    def url(self, path):
        return f"{self._address}/{path}?token={self._token}"

    def api(self, path, method="GET"):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.url(f"api/{path}"), method=method)) as reply:
            return json.loads(reply.read() or "null")

    def new_notebook(self, name=""):
        name = name or f"{uuid.uuid4().hex[:8]}.ipynb"
        notebook = nbformat.v4.new_notebook(metadata={"kernelspec": {"name": "python3", "display_name": ""}})
        nbformat.write(notebook, self.folder / "notebooks" / name)
        return name

    def end_kernels(self):
        for session in self.api("sessions"):
            self.api(f"sessions/{session['id']}", "DELETE")

    def close(self):
        self._process.send_signal(signal.SIGTERM)
        self._process.wait(TIMEOUT)


class Tab:
    """A notebook in `front_end`, which is "lab" or "notebook"."""

    def __init__(self, page, server, front_end, name=""):
        self.page, self.server, self.name = page, server, name or server.new_notebook()
        self.dock = page.locator("#nbmem-dock")
        self.panel = self.dock.locator(".nbmem-panel:visible")
        self.errors = []  # what the page's console has shown
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda each: each.type == "error" and self.errors.append(each.text))
        page.set_default_timeout(TIMEOUT * 1000)
        route = "notebooks" if front_end == "notebook" else f"lab/workspaces/{uuid.uuid4().hex}/tree"
        page.goto(server.url(f"{route}/{self.name}"))
        self.wait_until_ready()

    def wait_until_ready(self):
        self.page.wait_for_function(_IS_READY)

    def reload(self):
        self.command("docmanager:save")
        self.page.reload()

    def command(self, name, **arguments):
        self.page.evaluate(
            "async (call) => { await window.jupyterapp.commands.execute(...call) }", [name, arguments]
        )

    def start(self, code):
        """Add a cell and run it, without waiting for it to end."""
        self.page.evaluate(_START_CELL, textwrap.dedent(code).strip())

    def finish(self, raises=False):
        """What the last cell printed."""
        outputs = self.page.evaluate(_FINISHED_IN, TIMEOUT)
        errors = [f"{each['ename']}: {each['evalue']}" for each in outputs if each["output_type"] == "error"]
        printed = "".join("".join(each.get("text", "")) for each in outputs)
        if bool(errors) != raises or "nbmem could not" in printed:
            raise CellError(errors or printed)
        return printed

    def run(self, code, raises=False):
        self.start(code)
        return self.finish(raises)

    def value(self, expression):
        return json.loads(self.run(f"print(__import__('json').dumps(({expression})))"))

    def button(self, name, within=None):
        return (within or self.panel).get_by_role("button", name=name)

    def holder(self, name):
        return self.panel.locator(".nbmem-holder", has=self.page.get_by_title(name, exact=True))
