"""The command's output, which must never change its exit code."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import TextIO


def accept_any_text() -> None:
    """Redirected output on Windows has a small alphabet, such as cp1252. Other characters become `?`."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def say(text: str, stream: TextIO) -> None:
    """Print a line at once. If nothing reads it any more, as after `| head`, the line is dropped."""
    try:
        print(text, file=stream, flush=True)
    except OSError:
        # Python flushes the stream again at exit, and a failure there would change the exit code.
        with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
