"""Carries a plan out, and weighs what it freed."""

from __future__ import annotations

import contextlib
import gc
import signal
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from types import FrameType

from nbmem.cleaning.plan import Plan
from nbmem.heap.graph import Heap
from nbmem.meters import cuda, host, malloc
from nbmem.readings import ByName
from nbmem.records import Cleanup
from nbmem.survey import Survey

_MOST_COLLECTIONS = 5  # one collection can release, through C++, the only hold on another cycle


class Scales:
    """Watches every buffer through a weak reference, so that `freed` is observed and not computed."""

    def __init__(self, heap: Heap, allocated: Counter[str]) -> None:
        self._allocated = allocated
        self._dead: list[weakref.ref[object]] = []
        watches = {node: weakref.ref(heap.objects[node], self._dead.append) for node in heap.buffers}
        self._buffers = {id(watch): (watch, heap.buffers[node]) for node, watch in watches.items()}

    def freed(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for watch in self._dead:
            buffer = self._buffers[id(watch)][1]
            total[buffer.device] += buffer.nbytes * buffer.certain
        self._buffers.clear()
        total.subtract(self._allocated)
        return total


def held_from_system() -> dict[str, int]:
    return {"cpu": host.resident(), **{f"cuda:{index}": c.reserved for index, c in cuda.counters().items()}}


def forecast(plan: Plan, survey: Survey) -> Cleanup:
    """The result of a dry run."""
    heap = survey.heap
    predicted = Counter(dict.fromkeys(held_from_system(), 0))
    predicted.update(heap.sizes(plan.buffers))
    predicted.subtract(plan.allocates)
    returned: dict[str, int | None] = dict.fromkeys(predicted)
    if (cached := malloc.cached()) is not None:
        in_ram = (heap.buffers[node] for node in plan.buffers if heap.buffers[node].device == "cpu")
        absent = sum(malloc.absent_bytes(buffer.address, buffer.nbytes) for buffer in in_ram)
        returned["cpu"] = max(0, predicted["cpu"] - absent + cached)
    for device, allocator in survey.allocators.items():
        if not plan.allocates[device]:  # where the copies will land is the allocator's choice
            returned[device] = allocator.cached(
                heap.buffers[n].address for n in plan.buffers if heap.buffers[n].device == device
            )
    nothing = ByName(dict.fromkeys(predicted, 0))
    return Cleanup(
        tuple(plan.steps),
        ByName(predicted),
        nothing,
        nothing,
        ByName(returned),
        tuple(plan.notes),
        dry_run=True,
        _is_partial=survey.evidence.snapshot.is_partial,
    )


def apply_changes(plan: Plan) -> list[str]:
    """Returns what went wrong. One change that fails does not hold up the others."""
    problems = []
    for change in plan.changes:
        try:
            change.apply()
        except Exception as error:
            plan.allocates.subtract(change.allocates)
            first_line = str(error).partition("\n")[0]
            problems.append(f"One change failed and was skipped ({type(error).__name__}: {first_line}).")
    return list(dict.fromkeys(problems))


def collect() -> None:
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break


def collect_and_release() -> list[str]:
    collect()
    problem = cuda.empty_caches()
    malloc.trim()
    return (
        [f"The CUDA cache could not be emptied ({problem}). Only a restart clears that."] if problem else []
    )


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the block ends, so that it leaves no change half made. A second gets through."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    interrupts: list[int] = []

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        interrupts.append(number)
        if len(interrupts) > 1:
            previous(number, frame)

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupts:
        previous(signal.SIGINT, None)
