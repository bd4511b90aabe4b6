"""A cleanup: plan, save for undo, apply, and measure what was freed.

`plan` turns the user's targets into changes, and predicts what they free. It leaves alone what a `running`
thread is using, and asks `release` about a name that is gone already. `selection` decides which of the dying
objects (those that the changes free) go to disk, `saving` pickles those, and `store` keeps the files as a
stack for undo. Nothing is changed until the save has succeeded.

The objects only die once the snapshot is closed, so `Session.cleanup` calls `start` inside the snapshot and
`Started.finish` after it.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nbmem.actions import cut_of
from nbmem.analysis import Snapshot
from nbmem.analysis.scan import Purpose
from nbmem.cleaning.plan import Plan, Target, make_plan, plan_for_undo_leftovers, what_is_left
from nbmem.cleaning.store import ShowProgress, UndoStore, print_progress
from nbmem.devices import Usage
from nbmem.devices import registry as backends
from nbmem.errors import brief, uninterrupted
from nbmem.heap import Allocation, Extent
from nbmem.heap.graph import Heap
from nbmem.records import ByName, Cleanup, Finding

_MOST_COLLECTIONS = 5  # Through C++, one collection can release the last reference to another cycle.


class CleanupRequest(NamedTuple):
    """With no `targets`, it asks for the safe findings."""

    targets: Sequence[Target] = ()
    stale: bool = False
    dry_run: bool = False
    undo: bool = True
    announce: Callable[[str], None] | None = None  # It gets the notes before anything is removed.

    def names_to_remove(self) -> list[str]:
        """As far as they are known before a snapshot, which does not include those of findings."""
        if not self.targets:
            return ["sys.last_traceback"]
        named = (each for each in self.targets if not isinstance(each, Finding))
        return [name for each in named for name in ([each] if isinstance(each, str) else each._names)]


def start(
    snapshot: Snapshot, store: UndoStore, request: CleanupRequest, progress: ShowProgress
) -> Started | Purpose:
    """Plan, and unless it is a dry run, save and apply the changes. Or else, ask for a fuller snapshot."""
    plan = make_plan(snapshot, request.targets, request.stale, request.undo)
    if fuller := _purpose_for_saving(snapshot, plan):
        return fuller
    if plan.refusal:
        raise plan.refusal
    while request.announce and not request.dry_run and plan.notes:
        request.announce(plan.notes.pop(0))
    if not request.targets:
        plan.notes += what_is_left(plan, snapshot)
    result = _dry_run_result(snapshot, plan)
    if request.dry_run:
        return Started(result, snapshot.heap, plan)
    store.cleanups += 1
    saved_bytes, problems = _save_and_apply(snapshot, store, plan, progress)
    result = replace(result, saved=saved_bytes, notes=(*result.notes, *problems), dry_run=False)
    if not snapshot.is_partial:  # Their ids are about to be reused.
        snapshot.history.births.forget_all_but(snapshot.heap.ids(but=plan.dying))
    return Started(result, snapshot.heap, plan)


def _purpose_for_saving(snapshot: Snapshot, plan: Plan) -> Purpose | None:
    """Undo must know of each object whether it dies, so it cannot save what is in a batch."""
    heap, purpose = snapshot.heap, snapshot.purpose
    # Nor can a batch prove that a backward has run through each of its graphs, and so that nothing is lost.
    lossless = cut_of(each for each in plan.changes if not each.loses and not each.restores)
    affected = plan.dying.union(*plan.cut().edges) if plan.restores else set[int]().union(*lossless.edges)
    batches = {n for n, each in heap.batches.items() if not each.is_graph and {n, each.parent} & affected}
    if not batches:
        return None
    above = heap.above(batches)
    paths = {*(purpose.to_remove or ()), *(root.path for root in heap.roots if root.node in above)}
    is_new = paths != set(purpose.to_remove or ()) or not purpose.saves
    # If walking these roots in full has not helped, the last try has no batches at all.
    return Purpose(batches=is_new, to_remove=paths)


def _partly_freed_batches(heap: Heap, plan: Plan) -> set[int]:
    """The memory of batches that may lose only some members, which one weak reference cannot show."""
    held_in_part = heap.below(node for _, node in heap.inexact_edges) - plan.buffers
    batches = {node for node in held_in_part if node in heap.buffers and heap.count([node]) > 1}
    return batches and batches & heap.below(plan.cut().targets)


class Started:
    """A cleanup whose changes are made. It refers to no object of the user's.

    It watches buffers through weak references, so that what was freed is observed and not computed. Text and
    an `Allocation` allow none. Those count if the plan frees them, and their holders are not seen to live on.
    """

    def __init__(self, result: Cleanup, heap: Heap, plan: Plan) -> None:
        in_part = _partly_freed_batches(heap, plan)
        self._result = replace(result, _is_partial=True) if in_part else result
        self._allocated = plan.allocates
        self._dead: list[weakref.ref[object]] = []
        self._buffers: list[tuple[Extent, list[weakref.ref[object]]]] = []
        for node, buffer in () if result.dry_run else heap.buffers.items():
            if node not in in_part and (watches := self._watch(heap.objects[node])):
                self._buffers.append((buffer, watches))
            elif node in plan.buffers:
                holders = (heap.objects[parent] for parent in heap.parents[node] if parent in plan.dying)
                # Some native classes, such as SWIG's, take weak references but never report a death.
                watches = [ref for each in filter(gc.is_tracked, holders) for ref in self._watch(each)]
                self._buffers.append((buffer, watches))

    def _watch(self, obj: object) -> list[weakref.ref[object]]:
        # A batch's buffers die together unless something holds a part of its graph.
        if type(obj) is Allocation and obj.dated_by:
            obj = obj.dated_by[0]
        with contextlib.suppress(TypeError):
            return [] if type(obj) is Allocation else [weakref.ref(obj, self._dead.append)]
        return []

    def finish(self, store: UndoStore, before: dict[str, Usage]) -> Cleanup:
        """Collect garbage, release the caches, and measure."""
        if self._result.dry_run:
            return self._result
        collect()
        problems = backends.release_caches()
        store.recount_references()
        freed, now = self._freed(), backends.usage()
        returned = {
            name: max(0, old.reserved - now[name].reserved) for name, old in before.items() if name in now
        }
        return replace(
            self._result,
            freed=ByName({device: freed[device] for device in {**self._result.predicted, **+freed}}),
            returned=ByName(returned),
            notes=(*self._result.notes, *problems),
        )

    def _freed(self) -> Counter[str]:
        total: Counter[str] = Counter()
        dead = set(map(id, self._dead))
        for buffer, watches in self._buffers:
            total[buffer.device] += buffer.nbytes * buffer.certain * dead.issuperset(map(id, watches))
        self._buffers.clear()
        total.subtract(self._allocated)
        return total


def move_undo_leftovers_to_disk(snapshot: Snapshot, store: UndoStore) -> bool:
    """Save the objects that only the undo stack still holds, and let them go. Returns whether any moved."""
    plan = plan_for_undo_leftovers(snapshot)
    if plan.refusal:
        raise plan.refusal
    _save_and_apply(snapshot, store, plan, print_progress)
    return bool(plan.changes)


def _dry_run_result(snapshot: Snapshot, plan: Plan) -> Cleanup:
    """The plan's predictions. `Started.finish` fills in what was measured."""
    predicted = Counter(dict.fromkeys(backends.usage(), 0))
    predicted.update(snapshot.heap.sizes(plan.buffers))
    predicted.subtract(plan.allocates)
    freed, returned = [snapshot.heap.buffers[node] for node in plan.buffers], {}
    for name in predicted:
        ledger = snapshot.ledgers.get(name)
        here = [buffer for buffer in freed if buffer.device == name]
        returned[name] = ledger.would_return(here, plan.allocates[name]) if ledger else None
    nothing = ByName(dict.fromkeys(predicted, 0))
    steps, notes = tuple(plan.steps), tuple(plan.notes)
    result = Cleanup(steps, ByName(predicted), nothing, nothing, ByName(returned), notes)
    return replace(
        result, dry_run=True, _is_partial=snapshot.is_partial, _about=snapshot.heap.is_about(plan.buffers)
    )


def _save_and_apply(
    snapshot: Snapshot, store: UndoStore, plan: Plan, progress: ShowProgress
) -> tuple[int | None, list[str]]:
    """Returns the bytes that were saved, and what went wrong."""
    saved = store.save(plan, snapshot, progress) if plan.restores else None
    namespace, problems = snapshot.scope.namespace, []
    old_names = set(namespace)
    with uninterrupted():
        number = store.push(saved, plan)
        for change in plan.changes:
            try:
                change.apply()
            except Exception as error:  # One change that fails does not hold up the others.
                plan.allocates.subtract(change.allocates)
                plan.leave(snapshot, change.cut.targets)
                problems.append(f"One change failed and was skipped ({brief(error)}).")
        store.removed.update(dict.fromkeys(old_names - namespace.keys(), (snapshot.history.cell, number)))
    for reason in saved.unsaved.values() if saved else ():
        problems.append(f"{reason[0].upper()}{reason[1:]}, so it stays in memory until `%memundo --forget`.")
    return saved.nbytes if saved and not saved.is_supplement else None, list(dict.fromkeys(problems))


def collect() -> None:
    for _ in range(_MOST_COLLECTIONS):
        if not gc.collect():
            break
