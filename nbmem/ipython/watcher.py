"""The interface for whatever follows cells as they run."""

from __future__ import annotations

from typing import Any

from nbmem.tracking.gauge import Gauge


class Watcher:
    """`CellHooks` calls these for outermost cells only, and contains their failures."""

    job = ""  # completes "nbmem could not ..."

    def before_cell(self) -> None:
        """No cell is running yet, and what happens here is not charged to the one that is about to."""

    def cell_started(self, cell: int | None, source: str) -> None:
        pass

    def sampled(self, gauge: Gauge) -> None:
        """Called on the sampler's thread, many times a second, only while a cell runs."""

    def code_ended(self) -> None:
        """The user's code is done, and nbmem is about to record the cell."""

    def cell_ended(self, result: Any) -> None:
        """`result` is IPython's `ExecutionResult`, or None if the cell was interrupted in an `await`."""

    def close(self) -> None:
        pass
