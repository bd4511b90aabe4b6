"""Text and HTML, from records alone. Layouts say what to show; `text` and `html` say how."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nbmem.readings import Cell, Result
from nbmem.records import Cells, Cleanup, Crash, Explanation, Finding, Fit, OutOfMemory, Report, Tracked, Undo
from nbmem.render import cleanups, common, fits, html, reports, runs, shortages, text
from nbmem.render.blocks import Block

_LAYOUTS: dict[type, Callable[[Any], list[Block]]] = {
    Report: reports.report_blocks,
    Explanation: reports.explanation_blocks,
    Finding: common.finding_blocks,
    Tracked: runs.tracked_blocks,
    Cell: runs.cell_blocks,
    Cells: runs.cells_blocks,
    Cleanup: cleanups.cleanup_blocks,
    Undo: cleanups.undo_blocks,
    OutOfMemory: shortages.out_of_memory_blocks,
    Fit: fits.fit_blocks,
    Crash: shortages.crash_blocks,
}


def as_text(result: Result) -> str:
    return text.render(_LAYOUTS[type(result)](result))


def as_html(result: Result) -> str:
    return html.render(_LAYOUTS[type(result)](result))


def show(result: Result) -> None:
    """Display it in IPython, or print it anywhere else."""
    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        from IPython.display import display

        display({"text/plain": str(result), "text/html": as_html(result)}, raw=True)
    else:
        print(result)
