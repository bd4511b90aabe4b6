"""`nbmem check`: run a notebook in a fresh kernel, and fail if it leaks.

`ipython.checking` is the part that runs in that kernel.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

from nbmem import console
from nbmem.errors import brief
from nbmem.ipython.user_code import first_line


class Exit(IntEnum):
    CLEAN = 0
    LEAK = 1
    USAGE = 2
    BROKEN_FILE = 3
    NO_KERNEL = 4
    FAILED_CELL = 5
    OWN_FAULT = 6


class _Stop(Exception):
    def __init__(self, code: Exit, message: str) -> None:
        self.code, self.message = code, message


def run(options: argparse.Namespace) -> Exit:
    try:
        return _check(options)
    except _Stop as stop:
        console.say(f"nbmem: {stop.message}", sys.stderr)
        return stop.code
    except Exception as error:  # Python would exit with 1, which means a leak.
        console.say(f"nbmem: The check itself failed ({brief(error)}). Please report this.", sys.stderr)
        return Exit.OWN_FAULT


def _check(options: argparse.Namespace) -> Exit:
    cells, own_kernel = _read(options.notebook)
    save_to = _writable(options.save, options.notebook) if options.save else ""
    name = _kernel_name(options.kernel or own_kernel or "python3")
    with _started(name, options.notebook.resolve(), cells) as client:
        failure = client.run_cells(options.timeout)
        found = client.call(f"summary({save_to!r})", Exit.OWN_FAULT, "Please report this.")
    console.say(found["text"], sys.stdout)
    if failure:
        raise _Stop(Exit.FAILED_CELL, f"{failure}\n{found['unsaved']}".strip())
    if found["unsaved"]:
        raise _Stop(Exit.USAGE, found["unsaved"])
    failing = {"leak", "suspect"} if options.strict else {"leak"}
    return Exit.LEAK if found["partial"] or failing.intersection(found["verdicts"]) else Exit.CLEAN


def _writable(path: Path, notebook: Path) -> str:
    """The absolute path for `--save`. It is tried now, since the notebook may run for hours."""
    if path.suffix.lower() not in (".html", ".json"):
        raise _Stop(Exit.USAGE, f"--save takes a .html or .json file, not {path}.")
    path = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        existed = path.exists()
        if existed and path.samefile(notebook):
            raise _Stop(Exit.USAGE, "--save would overwrite the notebook. Choose another file.")
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        message = f"--save cannot write {path} ({error.strerror}). Choose another place."
        raise _Stop(Exit.USAGE, message) from None
    return str(path)


def _read(path: Path) -> tuple[list[Any], str]:
    """The code cells, with only their source and tags, and the name of the kernel if there is one."""
    try:
        notebook = nbformat.reader.reads(path.read_text(encoding="utf-8-sig"))  # type: ignore[no-untyped-call]
        notebook = nbformat.convert(notebook, 4)  # type: ignore[no-untyped-call]
        for cell in notebook.cells:
            if cell.cell_type not in ("code", "markdown", "raw"):  # To skip it could hide a leak.
                raise ValueError(f"a cell has the type {cell.cell_type!r}")
            if not isinstance(cell.source, str):
                raise ValueError("a cell has no source")
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. Give a notebook's path."
        raise _Stop(Exit.BROKEN_FILE, message) from None
    except Exception as error:
        reason = str(error).partition("\n")[0][:120]
        message = f"{path} is not a notebook ({reason}). Open and save it in Jupyter."
        raise _Stop(Exit.BROKEN_FILE, message) from None
    cells = [
        {"cell_type": "code", "source": cell.source, "metadata": {"tags": _metadata(cell, list, "tags")}}
        for cell in notebook.cells
        if cell.cell_type == "code" and cell.source.strip()
    ]
    return cells, _metadata(notebook, str, "kernelspec", "name")


def _metadata(node: Any, kind: type, *keys: str) -> Any:
    """Some tools write null in it. What is not of this `kind` counts as empty."""
    for key in ("metadata", *keys):
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, kind) else kind()


def _kernel_name(name: str) -> str:
    manager = KernelSpecManager()
    try:
        language = manager.get_kernel_spec(name).language
    except NoSuchKernel:
        known = ", ".join(manager.find_kernel_specs())
        message = f"There is no kernel {name}. Choose one with --kernel: {known}."
        raise _Stop(Exit.NO_KERNEL, message) from None
    except Exception as error:
        message = f"The kernel.json of {name} is broken ({brief(error)}). Try --kernel."
        raise _Stop(Exit.NO_KERNEL, message) from None
    if language.lower() != "python":
        raise _Stop(Exit.NO_KERNEL, f"The kernel {name} runs {language}. nbmem needs Python; use --kernel.")
    return name


@contextlib.contextmanager
def _started(name: str, path: Path, cells: list[Any]) -> Iterator[_Client]:
    """A kernel in the notebook's folder, with nbmem loaded."""
    notebook = nbformat.from_dict({"cells": cells, "metadata": {}})  # type: ignore[no-untyped-call]
    environment = os.environ | {"JPY_SESSION_NAME": str(path)}
    with contextlib.ExitStack() as stack:
        # Another process, such as a second check, can take a port that was chosen for the kernel.
        for is_last_try in (False, True):
            client = _Client(notebook, kernel_name=name, store_widget_state=False)
            try:
                stack.enter_context(
                    client.setup_kernel(cwd=str(path.parent), env=environment, stderr=subprocess.DEVNULL)
                )
                break
            except Exception as error:
                if is_last_try:
                    message = f"The kernel {name} did not start ({error}). Try --kernel."
                    raise _Stop(Exit.NO_KERNEL, message) from None
        client.call("start()", Exit.NO_KERNEL, "Install this version of nbmem in that kernel's environment.")
        yield client


class _Client(NotebookClient):
    def output(self, *_: Any, **__: Any) -> None:
        """Outputs are dropped. They take memory, and a malformed one would raise."""

    def run_cells(self, timeout: int | None) -> str:
        """Returns what went wrong with a cell, if the kernel is still there to report on."""
        self.timeout, self.on_cell_executed = timeout, _stop_at_exit
        try:
            for number, cell in enumerate(self.nb.cells, 1):
                console.say(f"[{number}/{len(self.nb.cells)}] {first_line(cell.source)}", sys.stderr)
                self.execute_cell(cell, number - 1)
        except CellExecutionError as error:
            remedy = "If it should, tag it raises-exception."
            return f"Cell {number} raised {error.ename}: {error.evalue}\n{remedy}"
        except CellTimeoutError:
            raise _Stop(Exit.FAILED_CELL, f"Cell {number} took too long. Raise --timeout.") from None
        except DeadKernelError:
            message = f"The kernel died in cell {number}. `%load_ext nbmem` in this notebook tells how."
            raise _Stop(Exit.FAILED_CELL, message) from None
        finally:
            self.timeout = None  # It limits the cells, and not the report.
        return ""

    def call(self, call: str, on_failure: Exit, remedy: str) -> Any:
        """Call a function of `ipython.checking`. It runs no cell, so the last traceback stays as it is."""
        expression = f"__import__('nbmem.ipython.checking').ipython.checking.{call}"
        client: Any = self
        reply: dict[str, Any] = {"status": "aborted"}
        try:
            while reply["status"] == "aborted":  # A kernel aborts requests for a moment after a failed cell.
                request = client.kc.execute("", silent=True, user_expressions={"value": expression})
                reply = client.wait_for_reply(request)["content"]
        except DeadKernelError:
            if self.code_cells_executed:
                raise _Stop(Exit.FAILED_CELL, "The kernel died after the last cell that ran.") from None
            raise _Stop(Exit.NO_KERNEL, "The kernel died before the first cell. Try --kernel.") from None
        value = reply.get("user_expressions", {}).get("value", reply)
        if value["status"] != "ok":
            reason = f"{value['ename']}: {value['evalue']}"
            raise _Stop(on_failure, f"nbmem failed in the kernel ({reason}). {remedy}")
        return value["data"]["application/json"]


def _stop_at_exit(cell: Any, cell_index: int, execute_reply: dict[str, Any]) -> None:
    """`exit()` and `quit()` let their cell succeed, and end the kernel a moment later."""
    for payload in execute_reply["content"].get("payload", ()):
        if payload.get("source") == "ask_exit" and not payload.get("keepkernel"):
            ended = f"Cell {cell_index + 1} ended the kernel with exit(), so there is no report."
            raise _Stop(Exit.FAILED_CELL, f"{ended} Remove that, or tag the cell skip-execution.")
