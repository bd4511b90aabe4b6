"""The part of `nbmem check` that runs inside the notebook's kernel."""

from __future__ import annotations

from typing import Any

from IPython.core.getipython import get_ipython

from nbmem import blocks, ipython
from nbmem.errors import NbmemError
from nbmem.render import runs as run_layouts
from nbmem.session import session


class Answer:
    """It travels as JSON, because a notebook can change how its kernel displays text."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"application/json": self._fields}


def start() -> Answer:
    """Load nbmem for good: unloading it would forget what the cells did, which is the proof of many leaks."""
    shell: Any = get_ipython()
    shell.extension_manager.load_extension("nbmem")
    ipython.keep_loaded(shell)
    return Answer()


def summary(save_to: str) -> Answer:
    report, unsaved = session.report(), ""
    try:
        if save_to:
            report.save(save_to)
    except NbmemError as error:
        unsaved = str(error)
    cells = blocks.as_text(run_layouts.cells_blocks(session.history.cells, most=len(session.history.cells)))
    verdicts = [finding.verdict for finding in report.findings]
    return Answer(text=f"{cells}\n\n{report}", verdicts=verdicts, partial=report.partial, unsaved=unsaved)
