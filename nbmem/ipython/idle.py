"""The kernel's event loop, on which things can run between cells."""

from __future__ import annotations

from typing import Any


def loop_of(shell: Any) -> Any:
    """The main thread's tornado loop, or None where nobody could click: a terminal, nbconvert, papermill."""
    kernel = getattr(shell, "kernel", None)
    # nbclient, which runs notebooks for those tools, takes no input and keeps no history.
    is_batch = (
        not getattr(kernel, "_allow_stdin", True) and str(shell.history_manager.hist_file) == ":memory:"
    )
    return None if is_batch else getattr(kernel, "io_loop", None)


def has_work_waiting(loop: Any) -> bool:
    """Whether something, such as the next cell, is waiting for the loop. Asking consumes nothing."""
    try:
        return bool(loop.asyncio_loop._ready or loop.asyncio_loop._selector.select(0))
    except AttributeError:  # not asyncio's own selector loop
        return False
