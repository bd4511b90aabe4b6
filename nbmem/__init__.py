"""See which tensors survive between notebook cells, who holds them, and get the memory back.

In a notebook, run `%load_ext nbmem`. The names in `__all__` are the public API; every submodule is private.
docs/architecture.md is the map of the code.
"""

from __future__ import annotations

import sys
from typing import Any

from nbmem import records
from nbmem.api import cells, cleanup, fit, mark, park, read_snapshot, report, track, undo, wake, why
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
    "park",
    "read_snapshot",
    "report",
    "track",
    "undo",
    "wake",
    "why",
]
# Results that were pickled with version 0.1.0 look for some of their classes under this name.
sys.modules["nbmem.readings"] = records


def load_ipython_extension(shell: Any) -> None:
    from nbmem import ipython  # Scripts do not need IPython, which is slow to import.

    ipython.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from nbmem import ipython

    ipython.unload(shell)
