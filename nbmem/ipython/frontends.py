"""Which of the code that a front end sends is a cell of the notebook."""

from __future__ import annotations

import threading
from typing import Any

from nbmem.heap import safe_access


def is_hidden(shell: Any, info: Any) -> bool:
    """Whether a front end runs this for itself, as VS Code does at startup and to list variables.

    Such code stays out of the history. A shell with no kernel has no front end that would send any.
    """
    if info.store_history or not hasattr(shell, "kernel"):
        return False
    return not info.raw_cell.lstrip().startswith("%%memtrack")  # That can only be the user's.


def is_in_subshell() -> bool:
    """JupyterLab's subshell consoles run code on threads of their own, even while a cell runs."""
    return safe_access.is_instance(threading.current_thread(), "ipykernel.subshell", "SubshellThread")
