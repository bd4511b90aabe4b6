"""Work that a stop must take care of.

A stop would damage a save, an optimizer's step or a finalizer if it came in the middle. The jobs that wait
in thread and process pools would run on after it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import queue
import re
import stat
import threading
import time
import types
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from itertools import compress
from types import FrameType
from typing import Any, NamedTuple

from nbmem.devices.host.systems import SYSTEM
from nbmem.heap import frames, gc_queries, safe_access
from nbmem.libraries.torch import steps

# These are what libraries call their functions that write a file.
_SAVE_NAMES = re.compile(
    r"save(z|z_compressed|txt|fig|mat|_(?!for_)\w+)?|dump|imwrite|copyfile"
    r"|(to|write)_(csv|excel|feather|hdf|ipc|json|netcdf|parquet|pickle|sql|table|zarr)"
)
# IPython opens its history anew in the first cell after a fork, and a journal for it in every cell.
_HISTORY_FILES = ("`history.sqlite`", "`history.sqlite-journal`")
_CLOCK_SLACK = 2  # seconds; file times are coarse
_MOST_CHECKPOINT_JOBS = 4  # More queued jobs that save something are ordinary work, and may be cancelled.
_FINALIZER_DAMAGE = "A finalizer (`__del__` or `weakref.finalize`) had to be cut short."
_STEP_DAMAGE = "An optimizer's step had to be cut short, so only some weights may be updated."


class Work(NamedTuple):
    damage: str  # what to tell the user if it is cut short
    frame: FrameType | None = None  # the one that runs it, if that is known


def on_stack(frame: FrameType, is_users: Callable[[FrameType], bool]) -> Work | None:
    """The outermost such work that `frame` is a part of."""
    found = None
    for each in frames.stack(frame):
        module, name = frames.frame_module(each), each.f_code.co_name
        if name == "__del__" or (module, name) == ("weakref", "__call__"):
            found = Work(_FINALIZER_DAMAGE, each)
        elif steps.is_a_step(each):
            found = Work(_STEP_DAMAGE, each)
        elif _SAVE_NAMES.fullmatch(name) and not is_users(each) and not frames.is_own(each):
            call = f"{module.partition('.')[0]}'s `{name}`"
            found = Work(f"A save had to be cut short, in {call}, so its file is probably incomplete.", each)
    return found


class _OpenFile(NamedTuple):
    """The name is needed to tell files apart, since a new file often reuses a deleted one's other fields."""

    descriptor: int
    inode: int
    name: str


class Files:
    """The files that a cell is writing. They reveal a save that the stack does not show.

    `pickle.dump` is C code, for example, and the `open(path, "wb")` before it has already emptied the file.
    """

    def __init__(self) -> None:
        self._started = time.time()
        self._log_sizes = {file: status.st_size for file, status in _open_files()}

    def ignore_logs(self) -> None:
        """Treat the text files that are open now as logs. Call it well before a stop. It lists the heap."""
        texts = set()
        for text in gc_queries.instances({id(io.TextIOWrapper): io.TextIOWrapper}):
            with contextlib.suppress(ValueError, OSError):  # It is closed or detached.
                is_buffered = safe_access.is_exactly(text.buffer, (io.BufferedWriter, io.BufferedRandom))
                if is_buffered and type(text.buffer.raw) is io.FileIO:
                    texts.add(text.fileno())
        self._log_sizes |= {file: now.st_size for file, now in _open_files() if file.descriptor in texts}

    def being_written(self) -> list[str]:
        found = []
        for file, status in _open_files():
            # A log only grows. A file that has shrunk was opened again, to be written anew.
            is_log = file in self._log_sizes and status.st_size >= self._log_sizes[file]
            is_recent = status.st_mtime > self._started - _CLOCK_SLACK
            if is_recent and not is_log and file.name not in _HISTORY_FILES:
                with contextlib.suppress(OSError):  # Another thread has closed it.
                    # Appending, as logs do, cannot destroy what the file held.
                    found += [file.name] if SYSTEM.overwrites(file.descriptor) else []
        return found


def _open_files() -> Iterator[tuple[_OpenFile, os.stat_result]]:
    """The open regular files that have a name. Windows lists none."""
    for number in SYSTEM.descriptors():
        with contextlib.suppress(OSError):  # It was the listing's own, or another thread has closed it.
            status = os.fstat(number)
            if stat.S_ISREG(status.st_mode) and status.st_nlink:
                path = SYSTEM.path(number)
                name = f"`{os.path.basename(path)}`" if path else "A file"
                yield _OpenFile(number, status.st_ino, name), status


def cancel_queued_jobs() -> int:
    """Returns how many it cancelled. Jobs that have started run on, and the pools stay usable."""
    cancelled = 0
    for jobs in _jobs_of_executors():
        jobs = [job for job in jobs if not (job.future.done() or job.future.running())]
        # Python 3.14 has `task` instead of `fn`.
        may_cancel = _may_be_cancelled([job.task[0] if hasattr(job, "task") else job.fn for job in jobs])
        cancelled += sum(job.future.cancel() for job in compress(jobs, may_cancel))
    return cancelled + sum(_cancel_in_thread_pool(*queues) for queues in _thread_pools())


def _jobs_of_executors() -> Iterator[list[Any]]:
    """The unfinished jobs of each `concurrent.futures` executor, found through its threads."""
    job_type = safe_access.loaded("concurrent.futures.thread", "_WorkItem")
    threads = safe_access.loaded("concurrent.futures.thread", "_threads_queues")
    for jobs in set(threads.data.values()) if threads else ():
        # A `SimpleQueue` cannot be listed. Before Python 3.13 it keeps its items in a list.
        held = gc.get_referents(jobs)
        held += (job for each in held[:] if type(each) is list for job in each[:])
        yield [each for each in held if type(each) is job_type]
    for manager in list(safe_access.loaded("concurrent.futures.process", "_threads_wakeups") or ()):
        yield list(manager.pending_work_items.values())


def _thread_pools() -> set[tuple[Any, Any]]:
    """The queues of tasks and of results of each `multiprocessing.pool.ThreadPool`."""
    worker = safe_access.loaded("multiprocessing.pool", "worker")
    if not worker:
        return set()
    threads = (each for each in threading.enumerate() if safe_access.attribute(each, "_target") is worker)
    return {arguments[:2] for each in threads if (arguments := safe_access.attribute(each, "_args"))}


def _cancel_in_thread_pool(waiting: Any, results: Any) -> int:
    """This pool cannot cancel, so each task is answered with an error."""
    tasks = []
    with contextlib.suppress(queue.Empty):
        while True:
            tasks.append(waiting.get_nowait())
    # A task is (job, index, function, args, kwargs). None tells a worker to end.
    may_cancel = _may_be_cancelled([task and task[2] for task in tasks])
    for task, is_cancelled in zip(tasks, may_cancel, strict=True):
        if is_cancelled:
            results.put((*task[:2], (False, CancelledError("nbmem cancelled this job."))))
        else:
            waiting.put(task)
    return sum(may_cancel)


def _may_be_cancelled(callables: list[object]) -> list[bool]:
    functions = list(map(_unwrapped, callables))
    keeps_saves = sum(map(_calls_a_save, functions)) <= _MOST_CHECKPOINT_JOBS
    return [not (f is None or _must_run(f) or (keeps_saves and _calls_a_save(f))) for f in functions]


def _unwrapped(function: object) -> object:
    if type(function) is functools.partial:
        # `asyncio.to_thread` queues `partial(context.run, function)`.
        is_in_context = type(function.func) is types.BuiltinMethodType and function.func.__name__ == "run"
        function = function.args[0] if is_in_context and function.args else function.func
    return function.__func__ if type(function) is types.MethodType else function


def _must_run(function: Any) -> bool:
    """Whether it is the kernel's own, or a library's function for saving."""
    is_numpys = safe_access.type_name(function) == "_ArrayFunctionDispatcher"
    if not (is_numpys or safe_access.is_a(function, (types.FunctionType, types.BuiltinFunctionType))):
        return False
    module = function.__module__ or ""
    is_a_save = module != "__main__" and _SAVE_NAMES.fullmatch(function.__name__) is not None
    return is_a_save or frames.is_kernel_module(module)


def _calls_a_save(function: object) -> bool:
    return type(function) is types.FunctionType and _mentions_a_save(function.__code__)


@functools.lru_cache(maxsize=64)
def _mentions_a_save(code: types.CodeType) -> bool:
    return any(map(_SAVE_NAMES.fullmatch, safe_access.code_names(code).words))
