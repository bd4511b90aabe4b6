"""Hidden: what no name leads to, because a library, a thread, native code or an invisible cycle holds it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator

from nbmem import wording
from nbmem.actions import changes
from nbmem.adapters import arrays, models, tensors
from nbmem.adapters.inventory import CONTAINERS
from nbmem.findings.evidence import Diagnosis, Evidence, told
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.walk import reach

_OUTSIDE = (Kind.THREAD, Kind.LIBRARY, Kind.CYCLE, Kind.NATIVE)
_LARGE_FOR_A_LIBRARY = 16  # times the threshold: libraries have tables and caches of their own


def outsiders(evidence: Evidence) -> Iterator[Diagnosis]:
    heap = evidence.heap
    held: dict[Owner, set[int]] = defaultdict(set)
    for mask, nodes in heap.buffers_by_mask.items():
        owners = [owner for owner in heap.owners_of(nodes) if owner.kind in _OUTSIDE]
        if owners and not mask & (evidence.user_mask | heap.mask_of(Kind.SCRIPT)):
            held[owners[0]] |= heap.sure(nodes) - evidence.claimed
    for owner, buffers in held.items():
        if not evidence.matters(buffers):
            continue
        above = reach(buffers, heap.parents)
        evidence_text = told(evidence.departure_behind(buffers))
        if owner.kind is Kind.CYCLE:
            yield _cycle(evidence, owner, buffers, above, evidence_text)
        elif owner.kind is Kind.THREAD:
            yield Diagnosis(
                kind="thread",
                verdict="suspect",
                subject=owner.name,
                summary="No name leads to this, "
                f"but `{owner.name}` is still running and holds it.{evidence_text}",
                advice="Let the thread end: if it feeds a queue, tell it to stop, then empty the queue.",
                buffers=buffers,
            )
        elif evidence_text or _is_surprising(evidence, owner, buffers, above):
            yield _registry(evidence, owner, buffers, above, evidence_text)


def _is_surprising(evidence: Evidence, owner: Owner, buffers: set[int], above: set[int]) -> bool:
    node = evidence.node_of(owner)
    if owner.kind is Kind.NATIVE and node in evidence.heap.readers:
        return False  # some C++ object has it, such as a TorchScript module, and that may well have a name
    module, _, attribute = owner.name.rpartition(".")
    imported = any(
        value is inert.loaded(module)
        for value in evidence.snapshot.scope.namespace.values()
        if value is not None
    )
    if imported and not attribute.startswith("_") and not inert.is_a(evidence.objects[node], CONTAINERS):
        return False  # `data.TRAIN` is as good as a name
    classes = (type(evidence.objects[each]) for each in above)
    is_the_users = any(inert.class_module(cls) == "__main__" for cls in classes) or bool(
        _figures(evidence, above)
    )
    return is_the_users or evidence.heap.size(buffers) >= _LARGE_FOR_A_LIBRARY * evidence.threshold


def _figures(evidence: Evidence, nodes: set[int]) -> set[int]:
    return nodes & evidence.where(
        lambda obj: models.is_instance(obj, "matplotlib.backend_bases", "FigureManagerBase")
    )


def _registry(
    evidence: Evidence, owner: Owner, buffers: set[int], above: set[int], evidence_text: str
) -> Diagnosis:
    heap = evidence.heap
    found = Diagnosis(
        kind="library",
        verdict="leak" if evidence_text else "suspect",
        subject=owner.name,
        summary=f"No name of yours leads to this, but `{owner.name}` still holds it.{evidence_text}",
        advice="Look for the library's own way to close, unregister or clear it.",
        buffers=buffers,
    )
    widgets = above & evidence.where(lambda obj: models.is_instance(obj, "ipywidgets", "Widget"))
    if owner.kind is Kind.NATIVE:
        found.kind = "native"
        found.summary = (
            "No name leads to this. "
            f"It hangs from a {heap.title(evidence.node_of(owner))} that C code holds, "
            f"as `atexit` and `signal` do with their callbacks.{evidence_text}"
        )
        found.advice = (
            "Unregister the callback before you drop its object, as in `atexit.unregister(obj.close)`."
        )
    elif figures := _figures(evidence, above):
        found.summary = (
            "pyplot keeps every figure until you close it, "
            f"and has {wording.count(len(figures), 'figure')} open with no name."
        )
        found.advice = "Call `plt.close(fig)` after saving each one, or `plt.close('all')` now."
        close = inert.loaded("matplotlib._pylab_helpers", "Gcf").destroy
        found.action = f"Close {wording.count(len(figures), 'figure')}"
        found.changes = [
            changes.call(
                functools.partial(close, evidence.objects[node]),
                evidence.node_of(owner),
                [node],
                "the figures",
            )
            for node in figures
        ]
    elif widgets:
        kinds = wording.listing(sorted(map(heap.title, widgets)))
        found.summary = (
            "ipywidgets keeps every widget, and its callbacks, until you close it. "
            f"This hangs from an old {kinds}.{evidence_text}"
        )
        found.advice = "Call `.close()` on a widget before you replace it."
    return found


def _cycle(
    evidence: Evidence, owner: Owner, buffers: set[int], above: set[int], evidence_text: str
) -> Diagnosis:
    heap, objects = evidence.heap, evidence.objects
    found = Diagnosis(
        kind="uncollectable",
        verdict="leak",
        subject=owner.name,
        summary=f"A {heap.title(evidence.node_of(owner))} holds itself through a reference that the "
        "garbage collector "
        f"cannot see, so not even `gc.collect()` frees it.",
        advice="Break the cycle before you drop the object. "
        "A saved-tensor hook must `detach()` what it keeps.",
        buffers=buffers,
    )
    members = {
        node for loop in heap.loops if loop[0] in above for node in loop if not evidence.is_named(node)
    }
    cause = ""
    for node in sorted(members):
        if node in evidence.tensors and evidence.nodes([tensors.grad(objects[node])]) & members:
            found.changes.append(changes.drop_gradient(evidence, node, None))
            cause = " `backward(create_graph=True)` ties each parameter to its `.grad`."
            found.advice = "Use `torch.autograd.grad`, or call `zero_grad()` before you drop the model."
        elif node in evidence.arrays and arrays.field(objects[node], "flags").owndata:
            clear = functools.partial(arrays.array_type().fill, objects[node], None)
            found.changes.append(changes.call(clear, node, heap.kids[node], "the cycle"))
            cause = " The cycle runs through a NumPy object array."
            found.advice = "Use a list instead, or point back with `weakref.ref`."
    found.summary += cause + evidence_text
    found.action = "Break the cycle" if found.changes else ""
    return found
