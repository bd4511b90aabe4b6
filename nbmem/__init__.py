"""See which tensors survive between notebook cells, who holds them, and get the memory back.

In a notebook, run `%load_ext nbmem`. The names in `__all__` are the public API; every submodule is private.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbmem.api import cells, cleanup, fit, mark, read_snapshot, report, track, undo, why
    from nbmem.errors import MemoryBudgetError, MemoryGuardError, NbmemError
    from nbmem.records import Finding, Report

__version__ = "0.1.0"
__all__ = [
    "Finding",
    "MemoryBudgetError",
    "MemoryGuardError",
    "NbmemError",
    "Report",
    "cells",
    "cleanup",
    "fit",
    "mark",
    "read_snapshot",
    "report",
    "track",
    "undo",
    "why",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'nbmem' has no attribute {name!r}")
    from nbmem import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: InteractiveShell) -> None:
    from nbmem.heap import collector

    with collector.paused():  # importing makes no garbage, and each collection would go over the same objects
        from nbmem.ipython import extension

        extension.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from nbmem.ipython import extension

    extension.unload(shell)
