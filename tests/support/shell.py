"""An IPython shell in pytest's own process, driven like a kernel. It imports torch only once."""

import contextlib
import gc
import io
import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from support.kernel import Kernel, Outcome


class Shell(Kernel):
    """It has no event loop, widgets or interrupts, and an outcome has only `text`, `stdout` and `error`."""

    def __init__(self) -> None:
        self.scratch, self._patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
        self._patch.chdir(self.scratch.name)
        self._patch.setenv("IPYTHONDIR", self.scratch.name)
        self._patch.setenv("XDG_CACHE_HOME", self.scratch.name)
        self._patch.syspath_prepend(Path(__file__).parent)
        self._patch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython puts its own there.
        self._thresholds = gc.get_threshold()
        self._shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        self._shell._showtraceback = lambda *_: None  # A kernel keeps tracebacks out of the text too.

    def __exit__(self, *_: object) -> None:
        self.start_over()
        self.run("%unload_ext nbmem")
        InteractiveShell.clear_instance()  # Otherwise nbmem would take later scripts for this notebook.
        gc.set_threshold(*self._thresholds)
        self._patch.undo()
        self.scratch.cleanup()

    def _execute(self, code: str, interrupt_at: str) -> Outcome:
        assert not interrupt_at, "only a kernel can be interrupted"
        out, err = io.StringIO(), io.StringIO()
        with (
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
            mock.patch.object(logging.root, "handlers", []),  # pytest's would keep logged exceptions alive.
        ):
            result = self._shell.run_cell(code, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, KeyboardInterrupt) and "KeyboardInterrupt" not in code:
            raise KeyboardInterrupt  # It was meant for pytest.
        return Outcome(
            error=f"{type(error).__name__}: {error}" if error else "",
            stdout=out.getvalue(),
            text=out.getvalue() + err.getvalue(),
        )
