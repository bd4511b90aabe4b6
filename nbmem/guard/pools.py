"""Cancels the jobs that wait in thread and process pools, which would otherwise run on after a stop."""

from __future__ import annotations

import contextlib
import functools
import gc
import queue
import threading
import types
from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import compress
from typing import Any

from nbmem.guard import machinery
from nbmem.guard.unfinished import SAVES
from nbmem.heap import inert

_FEW = 4  # More jobs than this that save something are a batch of work, and not a checkpoint.


def cancel_queued_jobs() -> int:
    """Returns how many it cancelled. Jobs that have started run on, and the pools stay usable."""
    cancelled = 0
    for jobs in _jobs_of_executors():
        jobs = [job for job in jobs if not (job.future.done() or job.future.running())]
        # Python 3.14 has `task` instead of `fn`.
        may_go = _may_be_cancelled([job.task[0] if hasattr(job, "task") else job.fn for job in jobs])
        cancelled += sum(job.future.cancel() for job in compress(jobs, may_go))
    return cancelled + sum(map(_cancel_in_thread_pool, _thread_pools()))


def _jobs_of_executors() -> Iterator[list[Any]]:
    """The unfinished jobs of each `concurrent.futures` executor, found through its threads."""
    job_type = inert.loaded("concurrent.futures.thread", "_WorkItem")
    threads = inert.loaded("concurrent.futures.thread", "_threads_queues")
    for jobs in set(threads.data.values()) if threads else ():
        # A `SimpleQueue` cannot be listed. Before Python 3.13 it keeps its items in a list.
        held = gc.get_referents(jobs)
        held += (job for each in held[:] if type(each) is list for job in each[:])
        yield [each for each in held if type(each) is job_type]
    for manager in list(inert.loaded("concurrent.futures.process", "_threads_wakeups") or ()):
        yield list(manager.pending_work_items.values())


def _thread_pools() -> set[tuple[Any, Any]]:
    """The queues of tasks and of results of each `multiprocessing.pool.ThreadPool`."""
    worker = inert.loaded("multiprocessing.pool", "worker")
    threads = (
        each for each in threading.enumerate() if worker and inert.attribute(each, "_target") is worker
    )
    return {arguments[:2] for each in threads if (arguments := inert.attribute(each, "_args"))}


def _cancel_in_thread_pool(queues: tuple[Any, Any]) -> int:
    """This pool cannot cancel, so each task is answered with an error."""
    (waiting, results), tasks = queues, []
    with contextlib.suppress(queue.Empty):
        while True:
            tasks.append(waiting.get_nowait())
    # A task is (job, index, function, args, kwargs). None tells a worker to end.
    may_go = _may_be_cancelled([task and task[2] for task in tasks])
    for task, goes in zip(tasks, may_go, strict=True):
        if goes:
            results.put((*task[:2], (False, CancelledError("nbmem cancelled this job."))))
        else:
            waiting.put(task)
    return sum(may_go)


def _may_be_cancelled(callables: list[object]) -> list[bool]:
    functions = list(map(_unwrapped, callables))
    keeps_saves = sum(map(_calls_a_save, functions)) <= _FEW
    return [
        not (each is None or _must_run(each) or (keeps_saves and _calls_a_save(each))) for each in functions
    ]


def _unwrapped(function: object) -> object:
    if type(function) is functools.partial:
        # `asyncio.to_thread` queues `partial(context.run, function)`.
        is_in_context = type(function.func) is types.BuiltinMethodType and function.func.__name__ == "run"
        function = function.args[0] if is_in_context and function.args else function.func
    return function.__func__ if type(function) is types.MethodType else function


def _must_run(function: Any) -> bool:
    """Whether it is the kernel's own, or a library's function for saving."""
    is_numpys = inert.type_name(function) == "_ArrayFunctionDispatcher"
    if not (is_numpys or inert.is_a(function, (types.FunctionType, types.BuiltinFunctionType))):
        return False
    module = function.__module__ or ""
    is_a_save = module != "__main__" and SAVES.fullmatch(function.__name__) is not None
    return is_a_save or machinery.includes(module)


def _calls_a_save(function: object) -> bool:
    return type(function) is types.FunctionType and _mentions_a_save(function.__code__)


@functools.lru_cache(maxsize=64)
def _mentions_a_save(code: types.CodeType) -> bool:
    return any(map(SAVES.fullmatch, inert.code_names(code).words))
