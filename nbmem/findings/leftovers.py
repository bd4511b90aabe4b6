"""Hidden: what IPython and the garbage collector keep after the user has moved on."""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Iterator

from nbmem import wording
from nbmem.actions import changes
from nbmem.findings import remedies
from nbmem.findings.evidence import DISPOSABLE, Diagnosis, Evidence, holding, names, told
from nbmem.heap import inert
from nbmem.heap.owners import Kind
from nbmem.heap.walk import reach


def garbage(evidence: Evidence) -> Iterator[Diagnosis]:
    buffers = evidence.heap.garbage()
    yield Diagnosis(
        kind="garbage",
        verdict="leak",
        subject="garbage",
        summary="Unreachable objects refer to each other in a cycle, "
        "so they stay until the next full garbage "
        f"collection, which can be a long way off.{told(evidence.departure_behind(buffers))}",
        advice="Run `import gc; gc.collect()` after you drop them.",
        action="Collect garbage",
        buffers=buffers,
        safe=True,
    )


def history_and_traceback(evidence: Evidence) -> Iterator[Diagnosis]:
    heap, disposable = evidence.heap, evidence.heap.mask_of(*DISPOSABLE)
    held: dict[Kind, set[int]] = defaultdict(set)
    for mask, nodes in heap.buffers_by_mask.items():
        if mask and not mask & ~disposable:
            held[heap.owners_of(nodes)[0].kind] |= heap.sure(nodes)
    for kind, buffers in held.items():
        buffers = _without_small_outputs(evidence, buffers) if kind is Kind.HISTORY else buffers
        holders = names(heap.owners_of(buffers))
        evidence_text = told(evidence.departure_behind(buffers))
        if kind is Kind.HISTORY:
            found = Diagnosis(
                kind="output-history",
                verdict="leak",
                subject="history",
                summary="IPython keeps every result that a cell displays. "
                f"Only {holding(holders, 'still hold')} this." + evidence_text,
                advice="End such cells with `;`, or use `print()`. `%memclean` drops these outputs.",
                action="Drop "
                f"{wording.listing(holders, 3) if holders and '(' not in holders[-1] else 'these outputs'}",
            )
        elif kind is Kind.TRACEBACK:
            found = Diagnosis(
                kind="traceback",
                verdict="leak",
                subject="traceback",
                summary="The last error's traceback keeps the variables of "
                f"{_functions(evidence, buffers)} alive." + evidence_text,
                advice="When you are done with `%debug`, run `%memclean`.",
                action="Forget the last traceback",
            )
        else:
            found = Diagnosis(
                kind="undo",
                verdict="leak",
                subject="undo",
                summary="Only something that `%memundo` can bring back still needs this.",
                advice="`%memclean` moves it to disk.",
                action="Move what undo needs to disk",
            )
        found.buffers, found.safe = buffers, True
        yield found
    evidence.claimed.update(*held.values())


def _without_small_outputs(evidence: Evidence, buffers: set[int]) -> set[int]:
    """Small outputs stay in `Out`, as long as all of them together are under the threshold."""
    heap, spared, total = evidence.heap, set[int](), 0
    groups = (buffers.intersection(nodes) for nodes in heap.buffers_by_mask.values())
    for nodes in sorted(groups, key=heap.size):
        total += heap.size(nodes)
        if total >= evidence.threshold or heap.size(nodes) * 8 >= evidence.threshold:
            break
        spared |= nodes
    return buffers - spared


def _functions(evidence: Evidence, buffers: set[int]) -> str:
    """The functions whose variables hold `buffers`, the user's own if there are any."""
    heap = evidence.heap
    frames = evidence.where(lambda obj: type(obj) is types.FrameType)
    holding_frames = [
        evidence.objects[p]
        for node in reach(buffers, heap.parents, avoid=frames)
        for p in heap.parents[node]
        if p in frames
    ]
    own = [frame for frame in holding_frames if frame.f_globals is evidence.snapshot.scope.namespace]
    return (
        wording.code(sorted({f"{frame.f_code.co_name}()" for frame in own or holding_frames}))
        or "the failed code"
    )


def script_globals(evidence: Evidence) -> Iterator[Diagnosis]:
    heap = evidence.heap
    for owner in heap.owners:
        if owner.kind is not Kind.SCRIPT:
            continue
        buffers = evidence.freed(heap.cut_of([owner]))
        above, roots = reach(buffers, heap.parents), heap.roots_of[owner]
        needed = _globals_in_use(evidence, roots[0].slot.container) if roots[0].slot else set()
        stale = [root for root in roots if root.node in above and root.slot and root.slot.key not in needed]
        variables = [str(root.slot.key) for root in stale if root.slot]
        yield Diagnosis(
            kind="script",
            verdict="leak",
            subject=owner.name,
            summary="`%run` keeps its own copy of a script's variables, "
            f"and that still has {wording.code(variables)}." + told(evidence.departure_behind(buffers)),
            advice="Run `get_ipython().clear_main_mod_cache()`, or use `%run -i`.",
            action=f"Remove {wording.listing(variables, 3)} from the script's copy",
            changes=[changes.drop_root(root) for root in stale],
        )


def _globals_in_use(evidence: Evidence, variables: dict[str, object]) -> set[str]:
    """The script's globals that those of its functions that the user still has can read."""
    heap, needed = evidence.heap, set[str]()
    starts = set(evidence.user_nodes)
    while True:
        found = (evidence.objects[node] for node in reach(starts, heap.kids))
        functions = [obj for obj in found if type(obj) is types.FunctionType and obj.__globals__ is variables]
        more = {name for function in functions for name in inert.code_names(function.__code__).read} - needed
        if not more:
            return needed
        needed |= more
        starts |= evidence.nodes(variables.get(name) for name in more)


def throwaway_names(evidence: Evidence) -> Iterator[Diagnosis]:
    """`pooled, _ = layer(x)`: the user means to discard it, but `_` is a name like any other."""
    owners = [
        owner for owner in evidence.heap.owners if owner.kind is Kind.NAME and not owner.name.strip("_")
    ]
    remedy = remedies.remove_names(evidence, owners)
    if owners:
        yield Diagnosis(
            kind="underscore",
            verdict="leak",
            subject="_",
            summary=f"{holding(names(owners))} a value that you meant to throw away: "
            "it is a variable like any other.",
            advice=remedy.advice(),
            action=remedy.label(),
            changes=remedy.changes,
        )
