"""`nbmem check`: run a notebook in a fresh kernel, and fail if it leaks."""

from __future__ import annotations

import argparse
import ast
import json
import os
import subprocess
import sys
from enum import IntEnum
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

from nbmem import blocks, console
from nbmem.ipython.user_code import first_line
from nbmem.render import runs as run_layouts
from nbmem.session import session


class Exit(IntEnum):
    CLEAN = 0
    LEAK = 1
    USAGE = 2
    BROKEN_FILE = 3
    NO_KERNEL = 4
    FAILED_CELL = 5


class _Stop(Exception):
    def __init__(self, code: Exit, message: str) -> None:
        self.code, self.message = code, message


def run(options: argparse.Namespace) -> Exit:
    try:
        return _check(options)
    except _Stop as stop:
        console.say(f"nbmem: {stop.message}", sys.stderr)
        return stop.code


def summary(save_to: str) -> str:
    """The cells and the report, as JSON. `_check` calls this inside the notebook's kernel."""
    report = session.report()
    if save_to:
        report.save(save_to)
    cells = blocks.as_text(run_layouts.cells_blocks(session.history.cells, most=len(session.history.cells)))
    verdicts = [finding.verdict for finding in report.findings]
    return json.dumps({"text": f"{cells}\n\n{report}", "verdicts": verdicts, "partial": report.partial})


def _check(options: argparse.Namespace) -> Exit:
    save_to = options.save and options.save.resolve()
    if save_to and (save_to.suffix.lower() not in (".html", ".json") or not save_to.parent.is_dir()):
        raise _Stop(Exit.USAGE, "--save takes a .html or .json file in a folder that exists.")
    notebook, path = _read(options.notebook), options.notebook.resolve()
    name = _kernel_name(options.kernel or notebook.metadata.get("kernelspec", {}).get("name") or "python3")
    client: Any = NotebookClient(notebook, kernel_name=name, timeout=options.timeout)
    client.reset_execution_trackers()
    try:
        environment = os.environ | {"JPY_SESSION_NAME": str(path)}
        with client.setup_kernel(cwd=str(path.parent), env=environment, stderr=subprocess.DEVNULL):
            _evaluate(client, "get_ipython().extension_manager.load_extension('nbmem')", Exit.NO_KERNEL)
            failure = _run_cells(client, notebook)
            call = f"__import__('nbmem.check').check.summary({str(save_to or '')!r})"
            found = json.loads(_evaluate(client, call, Exit.FAILED_CELL))
    except (OSError, RuntimeError) as error:
        raise _Stop(Exit.NO_KERNEL, f"The kernel {name} did not start ({error}). Try --kernel.") from None
    console.say(found["text"], sys.stdout)
    if failure:
        raise _Stop(Exit.FAILED_CELL, failure)
    failing = {"leak", "suspect"} if options.strict else {"leak"}
    return Exit.LEAK if found["partial"] or failing.intersection(found["verdicts"]) else Exit.CLEAN


def _read(path: Path) -> Any:
    try:
        notebook = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4)  # type: ignore[no-untyped-call]
        if not all(isinstance(cell.source, str) and cell.cell_type for cell in notebook.cells):
            raise ValueError("a cell has no source")
    except OSError as error:
        message = f"Cannot read {path}: {error.strerror}. Give a notebook's path."
        raise _Stop(Exit.BROKEN_FILE, message) from None
    except Exception as error:
        reason = str(error).partition("\n")[0][:120]
        message = f"{path} is not a notebook ({reason}). Open and save it in Jupyter."
        raise _Stop(Exit.BROKEN_FILE, message) from None
    return notebook


def _kernel_name(name: str) -> str:
    manager = KernelSpecManager()
    try:
        language = manager.get_kernel_spec(name).language
    except NoSuchKernel:
        known = ", ".join(manager.find_kernel_specs())
        message = f"There is no kernel {name}. Choose one with --kernel: {known}."
        raise _Stop(Exit.NO_KERNEL, message) from None
    if language.lower() != "python":
        raise _Stop(Exit.NO_KERNEL, f"The kernel {name} runs {language}. nbmem needs Python; use --kernel.")
    return name


def _run_cells(client: Any, notebook: Any) -> str:
    """Returns what went wrong with a cell, if the kernel is still there to report on."""
    code_cells = ((at, cell) for at, cell in enumerate(notebook.cells) if cell.cell_type == "code")
    cells = [(at, cell) for at, cell in code_cells if cell.source.strip()]
    for number, (position, cell) in enumerate(cells, 1):
        console.say(f"[{number}/{len(cells)}] {first_line(cell.source)}", sys.stderr)
        try:
            client.execute_cell(cell, position)
        except CellExecutionError as error:
            remedy = "If it should, tag it raises-exception."
            return f"Cell {number} raised {error.ename}: {error.evalue}\n{remedy}"
        except CellTimeoutError:
            raise _Stop(Exit.FAILED_CELL, f"Cell {number} took too long. Raise --timeout.") from None
        except DeadKernelError:
            message = f"The kernel died in cell {number}. `%load_ext nbmem` in this notebook tells how."
            raise _Stop(Exit.FAILED_CELL, message) from None
        cell.outputs = []
    return ""


def _evaluate(client: Any, expression: str, on_failure: Exit) -> Any:
    """It runs no cell, so the numbers of cells and the last traceback stay as they are."""
    reply: dict[str, Any] = {"status": "aborted"}
    while reply["status"] == "aborted":  # A kernel aborts requests for a moment after a cell has failed.
        request = client.kc.execute("", silent=True, user_expressions={"value": expression})
        reply = client.wait_for_reply(request)["content"]
    value = reply["user_expressions"]["value"]
    if value["status"] != "ok":
        remedy = "Install nbmem in that kernel's environment." if on_failure is Exit.NO_KERNEL else ""
        raise _Stop(on_failure, f"nbmem failed in the kernel ({value['ename']}: {value['evalue']}). {remedy}")
    return ast.literal_eval(value["data"]["text/plain"])
