"""What other threads, and tasks that are waiting, are working with. A cleanup leaves that alone."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import threading
import types
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from nbmem.actions import Change, cut_of
from nbmem.analysis import Snapshot
from nbmem.heap import Kind, frames, safe_access
from nbmem.heap.walk import Walk

# These packages' threads lead to every widget's callbacks, but run none of the user's code.
_KERNEL_THREADS = ("IPython", "ipykernel", "jupyter_client", "nbmem", "debugpy", "pydevd", "_pydevd_bundle")
_BUDGET = 50_000  # references to follow, from a thread's variables to what the snapshot has


class Job(NamedTuple):
    """A running thread, or a task that is waiting."""

    label: str
    names: set[str]  # the variables that its code mentions
    nodes: set[int]  # all that it leads to


def jobs(snapshot: Snapshot, but: Container[int | None] = ()) -> list[Job]:
    """`but` has the idents of threads to leave out."""
    return [_job(snapshot, label, stack) for label, stack in _stacks(but)]


def conflict(running: Iterable[Job], changes: Iterable[Change]) -> str | None:
    """The job that these changes would disturb, if any."""
    cut = cut_of(changes)
    roots = [root for root in cut.roots if root.owner.kind is Kind.NAME]
    edited = {node for edge in cut.edges for node in edge}
    for job in running:
        if edited & job.nodes or any(root.path in job.names or root.node in job.nodes for root in roots):
            return job.label
    return None


def _stacks(but: Container[int | None]) -> Iterator[tuple[str, list[types.FrameType]]]:
    by_thread = defaultdict(list)
    for ident, frame in frames.running():
        by_thread[ident].append(frame)
    for thread in threading.enumerate():
        stack = by_thread[thread.ident or 0]
        if thread is threading.main_thread() or _is_the_kernels(thread):
            stack = list(filter(frames.is_users_frame, stack))
        if stack and thread is not threading.current_thread() and thread.ident not in but:
            yield f"the running thread {safe_access.attribute(thread, '_name')!r}", stack
    with contextlib.suppress(RuntimeError):  # There is no event loop.
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            coroutine = task.get_coro()
            paused = coroutine.cr_frame if type(coroutine) is types.CoroutineType else None
            if paused and frames.is_users_frame(paused):
                yield f"the unfinished task {paused.f_code.co_name}()", [paused]


def _is_the_kernels(thread: threading.Thread) -> bool:
    target = safe_access.attribute(thread, "_target")
    target = target.__func__ if type(target) is types.MethodType else target
    is_function = type(target) is types.FunctionType
    module = target.__module__ if is_function else safe_access.class_module(type(thread))
    return str(module).partition(".")[0] in _KERNEL_THREADS


def _job(snapshot: Snapshot, label: str, stack: list[types.FrameType]) -> Job:
    """Follow the stack's variables, then the globals of the notebook's functions that those lead to."""
    heap, namespace = snapshot.heap, snapshot.scope.namespace
    walk = Walk(snapshot.scope.policy(), _BUDGET)
    values = [value for frame in stack for value in frames.local_variables(frame).values()]
    codes = [frame.f_code for frame in stack if frame.f_globals is namespace]
    names: set[str] = set()
    while True:
        mentioned = map(safe_access.code_names, codes)
        found = {name for code in mentioned for name in code.read | code.written} - names
        if not (found or values):
            break
        names |= found
        for value in (*values, *map(namespace.get, found)):
            walk.add(value)
        walk.drain(lambda obj: [] if id(obj) in heap.index else gc.get_referents(obj))
        nodes = heap.below(snapshot.nodes(walk.objects))
        reached = (*walk.objects, *map(heap.objects.__getitem__, nodes))
        functions = (obj for obj in reached if type(obj) is types.FunctionType)
        values, codes = [], [each.__code__ for each in functions if each.__globals__ is namespace]
    return Job(label, names, heap.below(snapshot.nodes(walk.objects)))
