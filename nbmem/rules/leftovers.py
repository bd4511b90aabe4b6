"""Hidden: what IPython and the garbage collector keep after the user has moved on."""

from __future__ import annotations

import functools
import operator
import types
from collections import defaultdict
from collections.abc import Iterator

from nbmem import thresholds, wording
from nbmem.actions import Action, changes, remedies
from nbmem.analysis import Snapshot
from nbmem.heap import LEFTOVER, Kind, frames, names, safe_access
from nbmem.rules import Diagnosis, Priority, rule
from nbmem.wording import holding


@rule(Priority.UNNAMED, "garbage")
def find_garbage(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A reference cycle that waits for the collector."""
    buffers = snapshot.heap.garbage()
    # Libraries leave some arrays in cycles all the time, as each displayed figure does.
    is_large = snapshot.heap.size(buffers) >= thresholds.NOTICEABLE_UNTRACKED_RAM
    if not (is_large or snapshot.dropped_name_behind(buffers) or _has_users_part(snapshot, buffers)):
        return
    yield Diagnosis(
        kind="garbage",
        verdict="leak",
        subject="garbage",
        summary="Unreachable objects refer to each other in a cycle, so they stay until the next full "
        f"garbage collection, which can be a long way off.{snapshot.dropped_note(buffers)}",
        advice="",
        buffers=buffers,
        safe=True,
    )


def _has_users_part(snapshot: Snapshot, buffers: set[int]) -> bool:
    """Whether enough of these buffers are in tensors, or in the user's own objects or calls."""

    def is_the_users(node: int) -> bool:
        obj = snapshot.objects[node]
        if type(obj) is types.FrameType:
            return obj.f_globals is snapshot.scope.namespace
        if node in snapshot.heap.readers:
            return node in snapshot.tensors or snapshot.roles.get(node) == "tensors"
        return frames.is_users_class(type(obj))

    holders = filter(is_the_users, snapshot.heap.above(buffers))
    return snapshot.matters(buffers & snapshot.heap.below(holders))


@rule(Priority.UNNAMED, "output-history", "traceback", "undo")
def find_ipython_leftovers(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """What only old outputs, the last traceback or the undo stack hold. `DropLeftovers` frees it."""
    heap, leftovers = snapshot.heap, snapshot.heap.mask_of(*LEFTOVER)
    # What has a part that cannot be saved gets a finding of its own, which is not safe.
    unsaveable = (heap.masks[node] for node in snapshot.unsaveable - snapshot.workers)
    irreplaceable = functools.reduce(operator.or_, (mask for mask in unsaveable if not mask & ~leftovers), 0)
    held: dict[tuple[Kind, bool], set[int]] = defaultdict(set)
    for mask, nodes in heap.buffers_by_mask.items():
        if mask and not mask & ~leftovers:
            held[heap.owners_of(nodes)[0].kind, not mask & irreplaceable] |= heap.certain_buffers(nodes)
    for (kind, is_safe), buffers in held.items():
        buffers = _without_small_outputs(snapshot, buffers) if kind is Kind.OUTPUT else buffers
        dropped_note = snapshot.dropped_note(buffers)
        if kind is Kind.OUTPUT:
            name, subject = "output-history", "history"
            holders = holding(names(heap.owners_of(buffers)), "still hold")
            summary = f"IPython keeps every result that a cell displays. Only {holders} this.{dropped_note}"
            advice = "End such cells with `;`, or use `print()`. `%memclean` drops these outputs."
        elif kind is Kind.TRACEBACK:
            name = subject = "traceback"
            functions = _functions(snapshot, buffers)
            summary = f"The last error's traceback keeps the variables of {functions} alive.{dropped_note}"
            advice = "When you are done with `%debug`, run `%memclean`."
        else:
            name = subject = "undo"
            summary = "Only something that `%memundo` can bring back still needs this."
            advice = "`%memclean` moves it to disk."
        if not is_safe:
            advice = "It cannot be saved for undo, so the safe cleanup leaves it."
        yield Diagnosis(name, "leak", subject, summary, advice, buffers=buffers, lead="", safe=is_safe)
    snapshot.claimed.update(*held.values())


def _without_small_outputs(snapshot: Snapshot, buffers: set[int]) -> set[int]:
    """Small outputs stay in `Out`, as long as all of them together are under the threshold."""
    heap, spared, total = snapshot.heap, set[int](), 0
    groups = (buffers.intersection(nodes) for nodes in heap.buffers_by_mask.values())
    for nodes in sorted(groups, key=heap.size):
        nbytes = heap.size(nodes)
        total += nbytes
        if total >= snapshot.threshold or nbytes >= thresholds.SMALL_OUTPUT_SHARE * snapshot.threshold:
            break
        spared |= nodes
    return buffers - spared


def _functions(snapshot: Snapshot, buffers: set[int]) -> str:
    """The functions whose variables hold `buffers`, the user's own if there are any."""
    calls = snapshot.where(lambda obj: type(obj) is types.FrameType)
    inside_calls = snapshot.heap.above(buffers, avoid=calls)
    holders = [snapshot.objects[node] for node in snapshot.parents_of(inside_calls) if node in calls]
    own = [frame for frame in holders if frame.f_globals is snapshot.scope.namespace]
    functions = sorted({f"{frame.f_code.co_name}()" for frame in own or holders})
    return wording.code(functions) or "the failed code"


@rule(Priority.THROWAWAY, "script")
def find_script_globals(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """`%run` keeps its own copy of a script's variables."""
    heap = snapshot.heap
    for owner in heap.owners:
        if owner.kind is not Kind.SCRIPT:
            continue
        buffers = snapshot.would_free(heap.cut_of([owner]))
        above, roots = heap.above(buffers), heap.roots_of[owner]
        needed = _globals_in_use(snapshot, roots[0].slot.container) if roots[0].slot else set()
        stale = [root for root in roots if root.node in above and root.slot and root.slot.key not in needed]
        variables = [str(root.slot.key) for root in stale if root.slot]
        label = f"Remove {wording.listing(variables, 3)} from the script's copy"
        yield Diagnosis(
            kind="script",
            verdict="leak",
            subject=owner.name,
            summary=f"`{owner.name}` keeps its own copy of the script's variables, "
            f"and that still has {wording.code(variables)}.{snapshot.dropped_note(buffers)}",
            advice="`%run -i` keeps no copy.",
            action=Action(label, list(map(changes.drop_root, stale))),
        )


def _globals_in_use(snapshot: Snapshot, variables: dict[str, object]) -> set[str]:
    """The script's globals that are read by a function of the script that the user can still reach."""
    heap, needed = snapshot.heap, set[str]()
    starts = set(snapshot.user_nodes)
    while True:
        found = (snapshot.objects[node] for node in heap.below(starts))
        functions = [obj for obj in found if type(obj) is types.FunctionType and obj.__globals__ is variables]
        more = {name for each in functions for name in safe_access.code_names(each.__code__).read} - needed
        if not more:
            return needed
        needed |= more
        starts |= snapshot.nodes(variables.get(name) for name in more)


@rule(Priority.THROWAWAY, "underscore", guesses_intent=True)
def find_throwaway_names(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """By convention `_` discards a value, but it is an ordinary name. No other spelling means anything."""
    owners = [each for each in snapshot.heap.owners if each.kind is Kind.NAME and not each.name.strip("_")]
    if owners:
        holders = holding(names(owners))
        summary = f"{holders} this. It does not throw a value away, but is a variable like any other."
        remedy = remedies.remove_names(snapshot, owners)
        yield Diagnosis.with_remedy("underscore", "suspect", "_", summary, remedy)
