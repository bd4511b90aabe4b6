"""What each result shows. A layout turns a record into `blocks`, which are then written as text and as HTML.

Layouts only see records, and never live objects. `panel` and `plot` have the sidebar's markup and `%memplot`.
"""

from __future__ import annotations

import sys

from nbmem import records
from nbmem.blocks import layout
from nbmem.render import neighbors, reports, runs

layout.register(records.Report, reports.report_blocks)
layout.register(records.Explanation, reports.explanation_blocks)
layout.register(records.Notice, reports.notice_blocks)
layout.register(records.Finding, reports.finding_blocks)
layout.register(records.OutOfMemory, reports.out_of_memory_blocks)
layout.register(records.Moved, reports.moved_blocks)
layout.register(records.Top, neighbors.top_blocks)
layout.register(records.Crash, reports.crash_blocks)
layout.register(records.Tracked, runs.tracked_blocks)
layout.register(records.Cell, runs.cell_blocks)
layout.register(records.Cells, runs.cells_blocks)
layout.register(records.Cleanup, runs.cleanup_blocks)
layout.register(records.Undo, runs.undo_blocks)
layout.register(records.Fit, runs.fit_blocks)


def show(result: records.Result) -> None:
    """Display it in IPython, or print it anywhere else."""
    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        from IPython.display import display

        display({"text/plain": str(result), "text/html": result._repr_html_()}, raw=True)
    else:
        print(result)
