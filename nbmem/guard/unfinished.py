"""Work that a stop would damage if it landed in the middle: saves, optimizers' steps and finalizers."""

from __future__ import annotations

import contextlib
import io
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple

from nbmem.guard import machinery, steps
from nbmem.heap import census, frames, inert

# These are what libraries call their functions that write a file.
SAVES = re.compile(
    r"save(z|z_compressed|txt|fig|mat|_(?!for_)\w+)?|dump|imwrite|copyfile"
    r"|(to|write)_(csv|excel|feather|hdf|ipc|json|netcdf|parquet|pickle|sql|table|zarr)"
)
_CLOCK_SLACK = 2  # seconds; file times are coarse


class Work(NamedTuple):
    damage: str  # what to tell the user if it is cut short
    frame: FrameType | None = None  # the one that runs it, if that is known


def on_stack(frame: FrameType, is_users: Callable[[FrameType], bool]) -> Work | None:
    """The outermost such work that `frame` is a part of."""
    found = None
    for each in frames.stack(frame):
        module, name = machinery.module_of(each), each.f_code.co_name
        if name == "__del__" or (module, name) == ("weakref", "__call__"):
            found = Work("A finalizer (`__del__` or `weakref.finalize`) had to be cut short.", each)
        elif steps.is_a_step(each):
            found = Work(
                "An optimizer's step had to be cut short, so only some weights may be updated.", each
            )
        elif SAVES.fullmatch(name) and not is_users(each) and not frames.is_own(each):
            call = f"{module.partition('.')[0]}'s `{name}`"
            found = Work(f"A save had to be cut short, in {call}, so its file is probably incomplete.", each)
    return found


class _OpenFile(NamedTuple):
    """The name is needed to tell files apart, since a new file often reuses a deleted one's two numbers."""

    descriptor: int
    inode: int
    name: str


class Files:
    """The files that a cell is writing. They show a save that no function on the stack does.

    `pickle.dump` is C code, for example, and the `open(path, "wb")` before it has already emptied the file.
    """

    def __init__(self) -> None:
        self._started = time.time()
        self._log_sizes = {file: status.st_size for file, status in _open_files()}

    def ignore_logs(self) -> None:
        """Take the text files that are open now for logs. Call it well before a stop. It lists the heap."""
        texts = set()
        for text in census.instances({id(io.TextIOWrapper): io.TextIOWrapper}):
            with contextlib.suppress(ValueError, OSError):  # It is closed or detached.
                is_buffered = inert.is_exactly(text.buffer, (io.BufferedWriter, io.BufferedRandom))
                if is_buffered and type(text.buffer.raw) is io.FileIO:
                    texts.add(text.fileno())
        self._log_sizes |= {
            file: status.st_size for file, status in _open_files() if file.descriptor in texts
        }

    def being_written(self) -> list[str]:
        found = []
        for file, status in _open_files():
            # A log only grows. A file that has shrunk was opened again, to be written anew.
            is_log = file in self._log_sizes and status.st_size >= self._log_sizes[file]
            if status.st_mtime > self._started - _CLOCK_SLACK and not is_log:
                with contextlib.suppress(OSError):  # Another thread has closed it.
                    found += [file.name] if _overwrites(file.descriptor) else []
        return found


def _open_files() -> Iterator[tuple[_OpenFile, os.stat_result]]:
    """The open regular files that have a name. Windows lists none."""
    with contextlib.suppress(OSError):
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # It was the listing's own, or another thread has closed it.
                status = os.fstat(number)
                if stat.S_ISREG(status.st_mode) and status.st_nlink:
                    yield _OpenFile(number, status.st_ino, _name(number)), status


def _overwrites(number: int) -> bool:
    """Appending, as logs do, cannot destroy what the file held."""
    if sys.platform == "win32":
        return False
    import fcntl

    flags = fcntl.fcntl(number, fcntl.F_GETFL)
    return bool(flags & (os.O_WRONLY | os.O_RDWR)) and not flags & os.O_APPEND


def _name(number: int) -> str:
    return f"`{os.path.basename(os.readlink(f'/dev/fd/{number}'))}`" if sys.platform == "linux" else "A file"
