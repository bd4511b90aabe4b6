"""The causes of an out-of-memory error. Each function returns None if its cause does not apply."""

from __future__ import annotations

import types
from bisect import bisect_left
from collections import Counter, defaultdict
from itertools import accumulate
from typing import NamedTuple

from nbmem import thresholds, wording
from nbmem.analysis import SAVED_FOR_BACKWARD
from nbmem.analysis.holders import advice_if_partial
from nbmem.cleaning.plan import make_plan
from nbmem.heap import REMOVABLE, Kind, Owner, names
from nbmem.heap.safe_access import is_a
from nbmem.libraries.torch import autograd, models, tensors
from nbmem.oom.failure import Failure
from nbmem.records import Finding
from nbmem.render.neighbors import sentence
from nbmem.rules.graphs import count_passes
from nbmem.rules.registry import diagnosis_for
from nbmem.rules.superseded import models_by_variable
from nbmem.wording import holding, size

_MOST_NAMES = 6  # A command with more is hard to read.
_MOST_NEIGHBORS = 2
_OF_MODELS = ("weights", "gradients", "optimizer state")
_SAMPLE = 9  # The paths of this many buffers are enough to tell which variable has most of them.


class Cause(NamedTuple):
    name: str
    nbytes: int  # how much memory it explains
    summary: str
    advice: str
    alternative: str = ""  # another way to make room


def main_cause(failure: Failure) -> Cause:
    """A cause from outside the cell only counts if it is as large as what the cell needed."""
    if known := failure.request.cause:
        return Cause(known.name, 0, known.summary, known.advice)
    if (failure.request.nbytes or 0) > failure.total > 0:
        return too_large(failure, None)
    earlier, leaks, idle = earlier_error(failure), stale(failure), unused(failure)
    spare = [each for each in (earlier, leaks, idle) if each]
    # What others have does not count against a cap on this process.
    outsiders = () if failure.request.cap else (other_process, other_library, outside_pytorch)
    others = filter(None, (*(each(failure) for each in outsiders), fragmentation(failure)))
    found = [each for each in spare if each.nbytes >= failure.needed][:1]  # The first costs the user least.
    found += [each for each in others if each.nbytes >= failure.needed]
    own = (
        graphs(failure) or trials(failure) or own_leak(failure) or collection(failure) or long_graphs(failure)
    )
    found += [own] if own else []
    largest_spare = max(spare, key=lambda each: each.nbytes, default=None)
    cause = max(found, key=lambda each: each.nbytes, default=None) or too_large(failure, largest_spare)
    # The user may have no say over another process, so unused variables that would do are named too.
    if (
        cause.name in ("other-process", "other-library", "outside-pytorch")
        and idle
        and idle.nbytes >= failure.needed
    ):
        return cause._replace(alternative=f"Or make room here: {idle.summary} {idle.advice}")
    return cause


# What was in the way before the cell started


def earlier_error(failure: Failure) -> Cause | None:
    if not failure.earlier:
        return None
    nbytes, is_same_code = failure.earlier
    summary = f"Stale memory: the previous error's traceback still held {size(nbytes)} while this cell ran."
    outlook = failure.enough(nbytes)
    if is_same_code:
        outlook = "This code had run out of memory before that, though, so change it too."
    return Cause("stale", nbytes, summary, f"Run `%memclean` before each new attempt. {outlook}")


def _leaks(failure: Failure, are_own: bool) -> list[Finding]:
    """The findings that are mostly about what this cell made, or those that are not. Largest first."""
    found = []
    for finding in failure.findings:
        diagnosis = diagnosis_for(failure.snapshot, finding)
        if diagnosis and finding.kind not in ("traceback", "will-not-fit"):
            is_own = 2 * failure.size(diagnosis.buffers & failure.own) > finding.bytes
            found += [finding] if is_own == are_own else []
    return found


def stale(failure: Failure) -> Cause | None:
    if not (leaks := _leaks(failure, are_own=False)):
        return None
    nbytes, chosen = sum(each.bytes for each in leaks), [each for each in leaks if each.action]
    advice = failure.cleanup(chosen[:_MOST_NAMES]) if leaks[0].action else leaks[0].advice
    more = f" It is the largest of {len(leaks)} findings." if len(leaks) > 1 else ""
    return Cause("stale", nbytes, f"Stale memory: {size(nbytes)}. {leaks[0].summary}{more}", advice)


def unused(failure: Failure) -> Cause | None:
    """The largest variables that the cell does not read, each with those that share its memory."""
    heap = failure.snapshot.heap
    in_use = (owner for owner in heap.owners if owner.kind not in REMOVABLE or owner.name in failure.reads)
    busy = sum(heap.bits[owner] for owner in in_use if owner.kind is not Kind.UNDO)
    sizes = Counter({m: failure.size(set(nodes) - failure.own) for m, nodes in heap.buffers_by_mask.items()})
    free = Counter({mask: nbytes for mask, nbytes in sizes.items() if mask and not mask & busy})
    chosen, nbytes = 0, 0
    for mask, more in free.most_common():
        is_minor = nbytes >= failure.needed and more < thresholds.CAUSE_SHARE * nbytes
        if is_minor or more < max(1, failure.snapshot.threshold) or (chosen | mask).bit_count() > _MOST_NAMES:
            break
        chosen |= mask
        nbytes = sum(each for other, each in free.items() if not other & ~chosen)
    owners = [owner for owner in heap.owners_in(chosen) if owner.kind in (Kind.NAME, Kind.OUTPUT)]
    if not owners or failure.snapshot.is_partial:
        return None
    found, them = names(owners), "them" if len(owners) > 1 else "it"
    why = f"this cell does not use {them}"
    if old := sorted(failure.snapshot.history.overwritten.intersection(found)):
        why = f"the old {wording.code(old)} stays until the new one is complete"
    has_model = any(heap.masks[node] & chosen for node in failure.snapshot.models)
    advice = failure.park(found) if has_model and not old else None
    advice = advice or f"{failure.cleanup(found)} `%memundo` brings {them} back."
    return Cause("unused", nbytes, f"{holding(found)} {size(nbytes)}, and {why}.", advice)


def other_process(failure: Failure) -> Cause | None:
    others = failure.limit.others if failure.is_ram else failure.device.other_processes
    share = thresholds.OTHERS_SHARE_OF_RAM if failure.is_ram else thresholds.OTHERS_SHARE_OF_A_GPU
    if not others or others < share * failure.total:
        return None
    summary = f"Another process: {size(others)} is held by other processes, often other notebooks' kernels."
    advice = f"`%memtop` lists the processes. End those that you do not need. {failure.enough(others)}"
    return Cause("other-process", others, summary, advice)


def outside_pytorch(failure: Failure) -> Cause | None:
    """The driver hides sizes by process, so another library cannot be told from another process."""
    outside = failure.device.outside or 0
    beyond_context = outside - _largest_context(failure)
    if beyond_context < max(1, thresholds.OTHERS_SHARE_OF_A_GPU * failure.total):
        return None
    summary = (
        f"Not PyTorch: {size(outside)} is held by another library in this kernel, or by other processes. "
        "The driver does not tell which."
    )
    advice = f"{failure.ledger.limit_other_libraries()} `%memtop` lists the processes that it can see."
    return Cause("outside-pytorch", beyond_context, summary, advice.strip())


def about_cap(failure: Failure) -> str:
    cap, limit = failure.request.cap, failure.device.limit
    if not cap or not limit or cap >= limit:
        return ""
    return f"This process's memory fraction caps it at {size(cap)} of the device's {size(limit)}."


def about_neighbors(failure: Failure, cause: Cause) -> list[str]:
    """The largest of them if they are the cause, and otherwise a notebook that has much of the device."""
    if cause.name in ("other-process", "outside-pytorch"):
        return [sentence(each) for each in failure.neighbors[:_MOST_NEIGHBORS]]
    notebooks = (each for each in failure.neighbors if each.notebook)
    large = (each for each in notebooks if (each.bytes or each.cached or 0) >= failure.needed)
    return [f"Also on {wording.device_name(each.device)}: {sentence(each)}" for each in large][:1]


def other_library(failure: Failure) -> Cause | None:
    context = failure.device.context or (0 if failure.is_ram else failure.device.libraries or 0)
    if context <= _largest_context(failure):
        return None
    summary = (
        f"Another library in this kernel: {size(context)} was taken outside PyTorch's allocator, "
        "as JAX, TensorFlow and CuPy do."
    )
    advice = failure.ledger.limit_other_libraries() or "Free it through the library that took it."
    return Cause("other-library", context - _largest_context(failure), summary, advice)


def _largest_context(failure: Failure) -> int:
    return min(thresholds.LARGEST_CONTEXT, failure.total // 3)


def fragmentation(failure: Failure) -> Cause | None:
    snapshot, ledger, in_pieces = failure.snapshot, failure.ledger, failure.request.unallocated or 0
    heap, pinning = snapshot.heap, ledger.pinning_blocks()
    # A forward pass that is too large always leaves some gaps as well.
    if pinning is None or not failure.short_by or in_pieces < failure.used // (2 if failure.layers else 8):
        return None
    pinned_by: Counter[str] = Counter()
    for node in failure.buffers - failure.own:
        stuck = sum(pinning.get(at, 0) for at in heap.buffers[node].addresses)
        for owner in heap.owners_of([node]) if stuck else ():
            pinned_by[owner.name] += stuck * (owner.kind is Kind.NAME)
    summary = f"Fragmentation: {size(in_pieces)} was free, but in no single piece that large."
    found, advice = [name for name, _ in (+pinned_by).most_common(_MOST_NAMES)], ledger.prevent_fragmentation
    if found and not snapshot.is_partial:
        moved = make_plan(snapshot, found).buffers & failure.buffers
        after = ledger.would_return([heap.buffers[node] for node in moved]) or 0
        gain = after - (ledger.would_return(()) or 0) - heap.size(moved)
        packs = f"`%memclean {' '.join(found)}`, then `%memundo`, packs what pins them together, and gains"
        outlook = failure.enough(gain, gain - failure.size(failure.own))
        advice = f"{packs} about {size(max(0, gain))}. {outlook} {advice}"
    return Cause("fragmentation", in_pieces, summary, advice)


# What the cell piled up itself. Running it again unchanged would do the same.


def _piled_up(failure: Failure, name: str, buffers: set[int], summary: str, advice: str) -> Cause | None:
    """Its command takes the findings about `buffers`, or else the variable that has most of them."""
    snapshot, nbytes = failure.snapshot, failure.size(buffers)
    in_buffers = failure.size(failure.buffers)
    if (
        nbytes < thresholds.CAUSE_SHARE * max(1, in_buffers)
        or nbytes < thresholds.SIGNIFICANT_SHARE * failure.used
    ):
        return None
    diagnoses = ((each, diagnosis_for(snapshot, each)) for each in failure.findings if each.action)
    targets: list[str | Finding] = [each for each, found in diagnoses if found and found.buffers & buffers]
    by_mask = snapshot.heap.buffers_by_mask
    mask = max(by_mask, key=lambda each: failure.size(buffers.intersection(by_mask[each])))
    if name == "collection" or not targets:
        targets = [owner.name for owner in snapshot.heap.owners_in(mask) if owner.kind is Kind.NAME]
    return Cause(name, nbytes, summary, f"{advice}\n{failure.before_another_try(targets)}".strip())


def _main_variable(failure: Failure, buffers: set[int]) -> tuple[str, float]:
    """The variable that has most of these buffers, and about what share of their bytes."""
    heap, ordered = failure.snapshot.heap, sorted(buffers)
    ends = list(accumulate(heap.size([node]) for node in ordered))
    # The samples are spread evenly over the bytes, so each has one vote.
    sampled = Counter(ordered[bisect_left(ends, ends[-1] * (n + 0.5) / _SAMPLE)] for n in range(_SAMPLE))
    found: Counter[str] = Counter()
    for node, votes in sampled.items():
        found[failure.snapshot.paths.variable(node)] += votes
    return found.most_common(1)[0][0], max(found.values()) / _SAMPLE


def _with_role(failure: Failure, nodes: set[int], *roles: str) -> set[int]:
    return {node for node in nodes if failure.snapshot.roles[node] in roles}


def graphs(failure: Failure) -> Cause | None:
    snapshot, saved = failure.snapshot, _with_role(failure, failure.own, SAVED_FOR_BACKWARD)
    if not saved:
        return None
    passes = count_passes(snapshot, snapshot.graph_nodes & snapshot.heap.above(saved))
    if passes.separate < thresholds.PASSES:
        return None
    variable, _ = _main_variable(failure, saved)
    summary = (
        f"Autograd graphs are piling up: {variable} keeps {size(failure.size(saved))} "
        f"that {passes.counted} separate forward passes saved for backward."
    )
    return _piled_up(failure, "graphs", saved, summary, passes.remedies)


def long_graphs(failure: Failure) -> Cause | None:
    """Graphs whose nodes themselves take the RAM, as they do even after each backward."""
    snapshot, heap = failure.snapshot, failure.snapshot.heap
    unseen = failure.taken - failure.size(failure.own)
    least = max(thresholds.CAUSE_SHARE * failure.taken, thresholds.SIGNIFICANT_SHARE * failure.used)
    if not failure.is_ram or unseen <= least:
        return None
    nodes = sorted(snapshot.graph_nodes & heap.masks.keys())
    if snapshot.is_partial:  # Sizes are unknown, so only graphs that were skipped or batched count as long.
        long = heap.below(heap.above([*snapshot.skipped, *heap.batches]) & snapshot.graph_nodes)
        nodes = [node for node in nodes if node in long]
    by_mask = Counter[int]()
    for node in nodes:
        by_mask[heap.masks[node]] += (heap.batches.get(node) or heap.readers[node]).overhead
    if (
        not snapshot.is_partial
        and thresholds.MOST_OVERHEAD * by_mask.total() < thresholds.CAUSE_SHARE * unseen
    ):
        return None
    leaves = (node for node in nodes if autograd.leaf_of(heap.objects[node]) is not None)
    in_batches = sum((each.references for each in heap.batches.values()), Counter[int]())
    repeats = max(
        (len(set(heap.parents[n]) - heap.batches.keys()) + in_batches[n] for n in leaves), default=0
    )
    if repeats < thresholds.MANY_PASSES:
        return None
    typical = max(nodes, key=lambda node: by_mask[heap.masks[node]])
    variable = snapshot.paths.variable(typical)
    summary = (
        f"Autograd graphs are probably piling up: {variable} keeps a great many graph nodes, "
        f"which go through the same weights at least {repeats:,} times."
    )
    remedies = count_passes(snapshot, nodes)._replace(repeats=repeats).remedies
    return Cause("graphs", unseen, summary, f"{remedies}\n{_without_graph(failure, typical)}".strip())


def _without_graph(failure: Failure, node: int) -> str:
    """How to free the graph that has `node`. A plan counts only buffers, so it may see nothing to free."""
    snapshot, heap = failure.snapshot, failure.snapshot.heap
    owners = heap.owners_of([node])
    named = heap.cut_of(owner for owner in owners if owner.kind is Kind.NAME).targets
    has_model = heap.below(named, avoid=snapshot.graph_nodes) & (snapshot.modules | snapshot.optimizers)
    if owners and not has_model and all(owner.kind in REMOVABLE for owner in owners):
        command = " ".join(["%memclean", *names(owners), "--no-undo"])
        return f"Before another try, `{command}` removes {wording.code(names(owners))} for good."
    return advice_if_partial(snapshot) if snapshot.is_partial else failure.before_another_try()


def trials(failure: Failure) -> Cause | None:
    """Models that have been trained. The layers of a model that is still being built have not."""
    snapshot, heap = failure.snapshot, failure.snapshot.heap
    with_state = (each for each in snapshot.optimizers if models.table(snapshot.objects[each], "state"))
    stepped = set[int]().union(*map(snapshot.trained_by, with_state))

    def is_trained(weights: set[int]) -> bool:
        return bool(weights & stepped) or any(tensors.grad(snapshot.objects[n]) is not None for n in weights)

    made = (node for node in snapshot.models if snapshot.buffers_of(snapshot.weights(node)) & failure.own)
    groups = models_by_variable(snapshot, (node for node in made if is_trained(snapshot.weights(node))))
    (variable, title), nodes = max(
        groups.items(), key=lambda pair: len(pair[1]), default=(("", ""), set[int]())
    )
    if len(nodes) < thresholds.EARLIER_TRIALS:
        return None
    weights = set[int]().union(*map(snapshot.weights, nodes))
    optimizers = {each for each in snapshot.optimizers if snapshot.trained_by(each) & weights}
    buffers = heap.below(nodes | optimizers, avoid=snapshot.where(lambda o: is_a(o, type))) & failure.own
    summary = (
        f"Models are piling up: {variable} keeps {len(nodes)} trained {title} models, "
        f"probably old trials, with {size(failure.size(buffers))}."
    )
    return _piled_up(failure, "trials", buffers, summary, "Let go of each trial when it ends.")


def own_leak(failure: Failure) -> Cause | None:
    for finding in _leaks(failure, are_own=True)[:1]:
        if finding.kind != "graph" and (diagnosis := diagnosis_for(failure.snapshot, finding)):
            summary = f"This cell keeps {size(finding.bytes)} that it may not need. {finding.summary}"
            return _piled_up(failure, "own-leak", diagnosis.buffers, summary, "Change it to keep less.")
    return None


def collection(failure: Failure) -> Cause | None:
    data = failure.own - _with_role(failure, failure.own, SAVED_FOR_BACKWARD, *_OF_MODELS)
    if failure.snapshot.heap.count(data) < thresholds.MANY_RESULTS:
        return None
    variable, share = _main_variable(failure, data)
    summary = f"Results are piling up: {variable} has most of this cell's {size(failure.size(data))}."
    advice = "Keep less of each, or write them to disk as they come."
    advice = advice if failure.is_ram else "Move each to RAM with `.cpu()`, or keep less of it."
    return _piled_up(failure, "collection", data, summary, advice) if share > 1 / 2 else None


# With no other cause


def too_large(failure: Failure, spare: Cause | None) -> Cause:
    """`spare` is the largest thing that could go, though it is not the main cause."""
    snapshot, own = failure.snapshot, failure.taken
    in_weights = failure.size(_with_role(failure, failure.own, *_OF_MODELS))
    frames = map(snapshot.objects.__getitem__, snapshot.where(lambda obj: type(obj) is types.FrameType))
    what = f": it had taken {size(failure.taken)} itself" if 3 * failure.taken > failure.used else ""
    advice = "Keep less at once: use a narrower dtype, or work in smaller pieces."
    if failure.is_ram and 3 * (failure.device.workers or 0) > failure.used:
        what = f": its worker processes hold {size(failure.device.workers)}"
        advice = "Lower `num_workers` or `prefetch_factor`."
    elif failure.layers and failure.layers[0].activations >= in_weights:
        whole, *parts = failure.layers
        what = f": it had saved {size(whole.activations)} of activations for backward"
        if parts:
            what += f", the most in `{max(parts, key=lambda each: each.activations).name}`"
        passes = count_passes(snapshot, failure.graph_nodes)
        advice = f"{_smaller_batch(failure)} If you are not training, use `torch.no_grad()`."
        if passes.repeats >= thresholds.MANY_PASSES:
            what += f", in one graph that goes through the same weights {passes.repeats:,} times"
            advice = passes.remedies
    elif 2 * in_weights > own:
        what = f": it had made {size(in_weights)} of weights, gradients or optimizer state"
        advice = "Use a smaller model, or a narrower dtype such as `torch.bfloat16`."
    elif any(map(models.is_forward_call, frames)):
        what, advice = " for one forward pass", _smaller_batch(failure)
    what += _beside_what_it_uses(failure)
    verb = "may be" if snapshot.is_partial else "is"
    if (failure.request.nbytes or 0) > failure.total > 0:
        verb, what = "is", f": this one request is more than all {size(failure.total)}"
        advice = f"No cleanup would be enough. Check the shapes in the failing line. {advice}"
    if snapshot.is_partial:
        more = f"The walk was partial, so leaks were not looked for. {advice_if_partial(snapshot)}"
    elif spare and spare.nbytes >= thresholds.SIGNIFICANT_SHARE * failure.used:
        more = f"Also: {spare.summary} {spare.advice}"
    else:
        more = failure.before_another_try()
    return Cause("too-large", own, f"The job {verb} too large{what}.", f"{advice}\n{more}".strip())


def _beside_what_it_uses(failure: Failure) -> str:
    """A clause about the largest variable that the cell reads, if that is a major part of the memory."""
    buffers_of = failure.snapshot.buffers_by_owner
    sizes = {
        name: failure.size(set(buffers_of[Owner(Kind.NAME, name)]) - failure.own) for name in failure.reads
    }
    for name, nbytes in Counter(dict(sorted(sizes.items()))).most_common(1):
        if nbytes > thresholds.CAUSE_SHARE * failure.used:
            return f". It also uses `{name}`, which holds {size(nbytes)}"
    return ""


def _smaller_batch(failure: Failure) -> str:
    """The batch size is a variable of the cell's whose value is the first dimension of its tensors."""
    snapshot, by_length = failure.snapshot, defaultdict[int, int](int)
    for node in snapshot.tensors:
        if tensors.is_strided(tensor := snapshot.objects[node]) and not models.is_parameter(tensor):
            for length in tensors.field(tensor, "shape")[:1]:
                by_length[length] += failure.size(snapshot.buffers_of([node]) & failure.own)
    values = {name: snapshot.scope.namespace.get(name) for name in snapshot.history.touched}
    found = [name for name, value in values.items() if type(value) is int and value > 1 and by_length[value]]
    if len(found) == 1:
        return f"To find the largest batch that fits, start the cell with `%%memfit {found[0]}`."
    return "Use a smaller batch. `%%memfit NAME` finds the largest, if the variable NAME has its size."
