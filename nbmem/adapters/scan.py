"""One look at the whole process: forward walk, census of strays, audit, backward walk."""

from __future__ import annotations

import contextlib
import operator
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any, NamedTuple

from nbmem.adapters import arrays, crowds, native, spelling, tensors
from nbmem.adapters.scope import Scope
from nbmem.heap import buffers, census, collector, frames, inert
from nbmem.heap.graph import Heap
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.paths import Paths
from nbmem.heap.referrers import Climb
from nbmem.heap.terms import Crowd
from nbmem.heap.walk import Walk, reach
from nbmem.history import Birth, History, Span
from nbmem.meters import host, malloc
from nbmem.wording import KIB, MIB

_WORTH_EXPLAINING = 256 * KIB  # each step of the backward walk is a pass over the whole heap
_WORTH_A_SEARCH = 4 * MIB
BYTES_PER_REFERENCE = 300  # what a whole look takes at its peak: 220 to 540, by the kind of heap
_WALKING_SHARE = 0.4  # of a look's time; the rest goes on what the walk has found


@dataclass
class Snapshot:
    """Live objects, so it must not outlast the call that took it."""

    scope: Scope
    heap: Heap
    paths: Paths
    births: dict[int, Birth]  # by buffer node
    lenders: dict[int, int]  # node -> the node whose memory it borrows
    live_pools: set[tuple[int, ...]]
    subject: int | None
    history: History
    skipped: set[int]  # the nodes that its budget did not cover

    @property
    def is_partial(self) -> bool:
        return bool(self.skipped)


class Budget(NamedTuple):
    seconds: float
    nbytes: int
    with_crowds: bool = False
    to_remove: Collection[str] | None = None  # for a cleanup: these roots are walked first


@contextlib.contextmanager
def holding_still() -> Iterator[None]:
    """Take and read snapshots inside this. A collection halfway would free what is being explained."""
    with collector.paused(), tensors.quietly():
        yield


def scan(
    scope: Scope,
    history: History,
    budget: Budget,
    subject: list[object] | None = None,
    own_references: int = 0,
) -> Snapshot:
    """`subject` hands over one more object to explain, which nbmem's callers hold `own_references` times."""
    leaves = None if budget.to_remove is None else native.matters_to_cleanup
    walk = scope.new_walk(budget.nbytes / BYTES_PER_REFERENCE, leaves)
    walk.gather = crowds.gather if budget.with_crowds else None
    for entry in scope.entries() if budget.to_remove else ():
        if entry.path in (budget.to_remove or ()):
            walk.add(entry.slot.read())
    walk.drain()  # with no deadline, since saving them takes as long as it takes
    walk.deadline = time.monotonic() + budget.seconds * _WALKING_SHARE
    _add_roots(walk, scope)
    subject_node = walk.add(subject.pop(), always=True) if subject else None
    walk.drain()
    if subject_node is not None:
        walk.discount(subject_node, own_references)
    live_pools = _add_strays(walk)
    if not walk.skipped:
        _add_stray_arrays(walk, history)

    climb = Climb(walk, scope.places(), [id(scope.caller)])
    pinned = climb.explain(_WORTH_EXPLAINING, subject_node)
    readable = tensors.loaded_torch() is not None and tensors.calibration().malloc_is_readable
    extents = {node: extent for node, extent in walk.extents.items() if node not in climb.lenders}
    heap = Heap(walk, buffers.resolve(extents, readable), pinned, subject_node)
    births = _date(walk, scope, climb.lenders, history)
    paths = Paths(heap, spelling.cost, spelling.shorten)
    return Snapshot(
        scope, heap, paths, births, climb.lenders, live_pools, subject_node, history, walk.skipped
    )


def _add_roots(walk: Walk, scope: Scope) -> None:
    for owner, path, slot in scope.entries():
        walk.add_root(owner, path, slot.read(), slot)
    for name, value in frames.local_variables(scope.caller).items() if scope.caller else ():
        walk.add_root(Owner(Kind.LOCAL, name), name, value)
    # The interpreter holds a result or an error that is on its way out, but only for the moment.
    passing = list(scope.in_flight.values())
    if "error" in scope.in_flight:
        passing.append(scope.in_flight["error"].__traceback__)
        while passing[-1] is not None:
            passing.append(passing[-1].tb_next)
    for node in map(walk.add, passing):
        if node is not None:
            walk.discount(node, sys.maxsize)


def _add_strays(walk: Walk) -> set[tuple[int, ...]]:
    """Add what no name reaches. Models and the user's own objects give the backward walk a head start."""
    torch = tensors.loaded_torch()
    if torch is None:
        return set()
    pools = tuple(filter(None, (inert.loaded("torch._C", name) for name in ("_CUDAGraph", "_MemPool"))))
    live_pools, known = set(), len(walk.extents)
    # Only classes that are written in Python have instances.
    bases = [each for pool in pools for each in type.__subclasses__(pool)]
    if not walk.skipped:  # or else there is no room left for a list of every tensor
        bases += torch.Tensor, torch.UntypedStorage
    found = census.instances(inert.subclasses(*bases))
    found = list(compress(found, map(operator.not_, map(walk.in_crowds.__contains__, map(id, found)))))
    for obj in (each for each in found if inert.is_a(each, pools)):
        with contextlib.suppress(RuntimeError):  # a graph that has captured nothing has no pool
            live_pools.add(
                tuple(pools[0].pool(obj) if inert.is_a(obj, pools[0]) else pools[1].id.__get__(obj))
            )
    walk.add_all(each for each in found if not inert.is_a(each, pools))
    walk.drain()
    if sum(extent.nbytes for extent in islice(walk.extents.values(), known, None)) >= _WORTH_EXPLAINING:
        for obj in census.instances(inert.subclasses(torch.nn.Module, torch.optim.Optimizer)):
            walk.add(obj)
        walk.drain()
    return live_pools


def _add_stray_arrays(walk: Walk, history: History) -> None:
    """The collector does not list arrays, so search for them, but only when RAM in use is unexplained."""
    if arrays.array_type() is None:
        return
    found_bytes = sum(e.nbytes for e in walk.extents.values() if e.device == "cpu" and e.own)
    level = (malloc.in_use() or host.resident()) - found_bytes
    known = history.array_free_level
    if known is not None and level < known + _WORTH_A_SEARCH:
        history.array_free_level = min(known, level)
        return

    def choose(found: list[Any]) -> list[Any]:
        found = [array for array in found if id(array) not in walk.in_crowds]
        strays = [array for array in found if id(array) not in walk.index]
        if sum(arrays.field(array, "nbytes") for array in strays if arrays.is_self_contained(array)) >= MIB:
            return found
        # Only libraries' little constants. Counting them in one report and not the next would be noise.
        return [array for array in found if id(array) in walk.index or not arrays.is_self_contained(array)]

    classes = inert.subclasses(arrays.array_type())
    found, containers = census.untracked(classes, choose, known=walk.objects)
    before = set(walk.extents)
    listed = {key: cls for key, cls in classes.items() if inert.class_flags(cls) & inert.HEAP_TYPE}
    for obj in (*found, *containers, *census.instances(listed)):
        walk.add(obj)
    walk.drain()
    stray_bytes = sum(walk.extents[node].nbytes for node in walk.extents.keys() - before)
    history.array_free_level = level if stray_bytes < MIB else None


def _date(walk: Walk, scope: Scope, lenders: dict[int, int], history: History) -> dict[int, Birth]:
    if not walk.skipped:
        history.births.forget_unwatched(history.births.stamps.keys() - walk.index.keys() - walk.in_crowds)
    births, spans = {}, dict[int, Span]()
    # What a short walk had to skip is from the cells in which it did. The earliest name to reach it wins.
    for name, span in sorted(history.unfinished.items(), key=lambda pair: -(pair[1][1] or 0)):
        if (root := walk.index.get(id(scope.namespace.get(name)))) is not None:
            spans.update(dict.fromkeys(reach([root], walk.kids).intersection(walk.extents), span))
    for node, extent in walk.extents.items():
        obj = walk.objects[node]
        obj, extent = obj.eldest if type(obj) is Crowd else (obj, extent)
        births[node] = history.births.stamp(
            obj, extent.address, extent.nbytes, extent.watchable, spans.get(node)
        )
    if not walk.skipped and not walk.in_crowds:
        history.births.all_dated_in = history.births.span[1]
    for borrower, lender in lenders.items():  # tracking may have seen only the borrower
        births[lender] = min(births[lender], births[borrower], key=lambda birth: birth.serial)
    return births
