"""Explains an out-of-memory error: which of four causes it had, what helps, and whether that is enough."""

from __future__ import annotations

import types
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from nbmem import reports, thresholds
from nbmem.analysis import Snapshot
from nbmem.analysis.holders import advice_if_partial
from nbmem.cleaning.plan import make_plan
from nbmem.devices import FailedAllocation
from nbmem.devices.host import process
from nbmem.devices.host.limits import Limit
from nbmem.heap import REMOVABLE, Cut, Kind
from nbmem.heap.safe_access import CONTAINERS
from nbmem.libraries.torch import layers, models
from nbmem.records import Device, Layer, OutOfMemory, Report
from nbmem.wording import size

_Cause = tuple[str, str, str]  # cause, summary, advice
_MINOR_HOLDER = 50  # A holder with under 1/50 of the memory in use is not worth listing.
_MINOR_ACTIVATIONS = 10  # Activations under 1/10 of the memory in use do not explain the error.


def explain(
    snapshot: Snapshot, request: FailedAllocation, limit: Limit, earlier_error: int
) -> OutOfMemory | None:
    """`limit` is the nearest RAM limit. `earlier_error` is the bytes that the previous traceback held."""
    report = reports.report(snapshot)
    if request.device not in report.devices:
        return None
    causes = _Causes(snapshot, report, request, limit)
    cause, summary, advice = (
        causes.earlier_error(earlier_error)
        or causes.stale()
        or causes.other_process()
        or causes.fragmentation()
        or causes.too_large()
    )
    on_device = (row for row in report.holders if row.device == request.device)
    holders = [row for row in on_device if _MINOR_HOLDER * row.reachable >= causes.used]
    return OutOfMemory(
        device=causes.device,
        requested=request.nbytes,
        cause=cause,
        summary=summary,
        advice=advice,
        findings=tuple(causes.findings),
        holders=tuple(sorted(holders, key=lambda row: -row.retained - row.reachable / 8)[:5]),
        modules=causes.layers if cause == "too-large" else (),
        workers=report.workers if request.device == "cpu" else (),
        _in_traceback=causes.in_traceback,
    )


def _as_counted_by(limit: Limit, ram: Device) -> Device:
    """RAM as the limit that was hit counts it: without the pages of files."""
    in_files = max(0, (ram.used or 0) - process.anonymous())
    rest = max(0, (ram.unattributed or 0) - in_files)
    return replace(ram, limit=limit.total, used=(ram.used or 0) - in_files, unattributed=rest)


class _Causes:
    """Each cause has a method, which returns None if that cause does not explain the error."""

    def __init__(self, snapshot: Snapshot, report: Report, request: FailedAllocation, limit: Limit) -> None:
        self.ledger = snapshot.ledgers[request.device]
        self.snapshot, self.request, self.limit = snapshot, request, limit
        device = report.devices[request.device]
        self.is_ram = device.name == "cpu"
        self.device = device = _as_counted_by(limit, device) if self.is_ram else device
        self.total = device.limit or 0
        if self.is_ram:
            self.used, free = (device.used or 0) + (device.workers or 0), limit.room
        else:
            self.used, free = request.allocated or device.live or 0, request.free or 0
        self.findings = [f for f in report.findings if f.device == device.name and f.verdict != "cache"]
        # The traceback has the job's own working memory, which the next attempt needs again.
        self.in_traceback = sum(each.bytes for each in self.findings if each.kind == "traceback")
        self.leaks = [each for each in self.findings if each.kind not in ("traceback", "will-not-fit")]
        self.leaked = sum(each.bytes for each in self.leaks)
        self.layers = activations(snapshot, least=self.used // _MINOR_ACTIVATIONS)
        # If the request should have fitted, the figures omit a limit or a rounding, so all of it counts.
        self.short_by = request.nbytes or 0
        if self.short_by and self.short_by > free:
            self.short_by -= free
        factor = 1 if self.short_by else thresholds.UNKNOWN_REQUEST_FACTOR
        self.needed = max(self.short_by, int(thresholds.SIGNIFICANT_SHARE * self.used * factor))

    def enough(self, nbytes: int) -> str:
        if not self.short_by:
            return "That gives the job more room; how much more it needs is not known."
        if nbytes < self.short_by:
            return f"That would not be enough: the request was {size(self.short_by)} short."
        if nbytes < self.needed:
            return "That would be enough for this one request, but hardly for the next."
        return f"That would be enough for this request, which was {size(self.short_by)} short."

    def earlier_error(self, nbytes: int) -> _Cause | None:
        if nbytes < self.needed:
            return None
        held = f"the previous error's traceback still held {size(nbytes)} while this cell ran."
        advice = f"Run `%memclean` before each new attempt. {self.enough(nbytes)}"
        return "stale", f"Stale memory: {held}", advice

    def stale(self) -> _Cause | None:
        heap, leaked = self.snapshot.heap, self.leaked
        trials = earlier_trials(self.snapshot, self.device.name)
        in_trials = heap.size(trials.buffers) if trials else 0
        if max(leaked, in_trials) < self.needed:
            return None
        command = self._command()
        if trials and 2 * in_trials > leaked:
            summary = (
                f"Stale models: old trials hold {size(in_trials)}, in {trials.number} earlier {trials.title} "
                f"models such as {trials.path}."
            )
            if leaked < self.needed:
                owners = heap.owners_of(trials.buffers)
                removable = [owner.name for owner in owners if owner.kind in REMOVABLE]
                is_named = any(owner.kind is Kind.NAME for owner in owners)
                command = f"`%memclean {' '.join(removable[:8])}`" if is_named else "`%memclean`"
            enough = self.enough(max(leaked, in_trials))
            return "stale", summary, f"{command} frees them. {enough} Let go of each trial when it ends."
        summary = f"Stale memory: {size(leaked)} is held by things that you are probably done with."
        if any(each.action is None for each in self.leaks):
            command = "Following the advice below"
        return "stale", summary, f"{command} frees it. {self.enough(leaked)}"

    def _command(self) -> str:
        """The command that frees the leaks."""
        unsafe_kinds = {each.kind for each in self.leaks if not each.safe}
        if not unsafe_kinds:
            return "`%memclean`"
        if unsafe_kinds <= {"stale-model", "stale-optimizer", "old-trials"}:
            return "`%memclean --stale`"
        return f"`%memclean {' '.join(str(each.number) for each in self.findings if each.action)}`"

    def other_process(self) -> _Cause | None:
        device, request = self.device, self.request
        others = self.limit.used - self.used if self.is_ram else device.other_processes
        if others is None and request.allocated is not None:  # The driver does not say, but the error does.
            accounted = (request.free or 0) + request.allocated + (request.unallocated or 0)
            others = self.total - accounted - thresholds.LARGEST_CONTEXT
        others = others or 0
        share = thresholds.OTHERS_SHARE_OF_RAM if self.is_ram else thresholds.OTHERS_SHARE_OF_A_GPU
        if others < max(self.needed, share * self.total):
            return None
        held = f"{size(others)} is held by other processes, often other notebooks' kernels."
        advice = f"{self.ledger.list_processes} lists them. End the ones that you do not need."
        return "other-process", f"Another process: {held}", f"{advice} {self.enough(others)}"

    def fragmentation(self) -> _Cause | None:
        heap, pinning = self.snapshot.heap, self.ledger.pinning_blocks()
        in_pieces = self.request.unallocated or 0
        # A forward pass that is too large always leaves some gaps as well.
        least = self.used // (2 if self.layers else 8)
        if pinning is None or not self.short_by or in_pieces < max(self.needed, least):
            return None

        pinned_by: Counter[str] = Counter()
        for node, buffer in heap.buffers.items():
            if buffer.device == self.device.name and buffer.address in pinning:
                for owner in heap.owners_of([node]):
                    if owner.kind is Kind.NAME:
                        pinned_by[owner.name] += pinning[buffer.address]
        summary = f"Fragmentation: {size(in_pieces)} was free, but in no single piece that large."
        prevent = self.ledger.prevent_fragmentation
        names = [name for name, _ in pinned_by.most_common(6)]
        if not names or self.snapshot.is_partial:
            return "fragmentation", summary, f"{prevent} {self.enough(in_pieces)}"
        moved = make_plan(self.snapshot, names).buffers
        here = [heap.buffers[node] for node in moved if heap.buffers[node].device == self.device.name]
        after, before = self.ledger.would_return(here) or 0, self.ledger.would_return(()) or 0
        gain = after - before - sum(each.nbytes for each in here)
        advice = f"`%memclean {' '.join(names)}`, then `%memundo`, packs what pins them together, and gains"
        return "fragmentation", summary, f"{advice} about {size(max(0, gain))}. {self.enough(gain)} {prevent}"

    def too_large(self) -> _Cause:
        request = self.request
        summary = "The job is too large"
        advice = "To find the largest batch that fits, start the cell with `%%memfit batch_size`."
        if request.nbytes and request.nbytes > self.total > 0:
            summary += f": this one request is more than all {size(self.total)}."
            advice = "No cleanup would be enough. Check the shapes in the failing line, or work in pieces."
        elif self.is_ram and 3 * (self.device.workers or 0) > self.used:
            summary += f": its worker processes hold {size(self.device.workers)}."
            advice = "Lower `num_workers` or `prefetch_factor`."
        elif self.layers:
            summary += f": it had saved {size(self.layers[0].activations)} of activations for backward."
            advice += " If you are not training, use `torch.no_grad()`."
        else:
            summary += "."
            lead = "Keep less at once: write results to disk as they come, or work in smaller pieces."
            advice = lead if request.is_guard_stop else f"{lead} {advice}"
        if self.leaked:
            advice += f" {self._command()} frees {size(self.leaked)} of leaks. {self.enough(self.leaked)}"
        elif self.snapshot.is_partial:
            advice += " The walk was partial, so leaks were not looked for. "
            advice += advice_if_partial(self.snapshot)
        elif "No cleanup" not in advice:
            advice = f"Nothing stale is in the way, so cleaning up would not be enough. {advice}"
        return "too-large", summary, advice


class Trials(NamedTuple):
    number: int
    title: str
    path: str  # to the first of them
    buffers: set[int]


def earlier_trials(snapshot: Snapshot, device: str) -> Trials | None:
    """All models of one class but the latest. Unnamed ones count, since the traceback may have them."""
    heap = snapshot.heap
    by_class: dict[str, list[int]] = defaultdict(list)
    for node in sorted(snapshot.models):
        if heap.masks[node] and heap.sizes(snapshot.buffers_of(snapshot.weights(node)))[device]:
            by_class[heap.title(node)].append(node)
    found = []
    for title, nodes in by_class.items():
        *earlier, current = sorted(nodes, key=lambda node: _recency(snapshot, node))
        if len(earlier) >= thresholds.EARLIER_TRIALS:
            weights = set[int]().union(*map(snapshot.weights, earlier)) - snapshot.weights(current)
            trainers = [node for node in snapshot.optimizers if snapshot.trained_by(node) & weights]
            removed = {*earlier, *trainers, *weights}
            cut = Cut(
                frozenset(root for node in removed for root in heap.roots_at.get(node, ())),
                frozenset((parent, node) for node in removed for parent in heap.parents[node]),
            )
            buffers = {node for node in heap.freed(cut) if heap.buffers[node].device == device}
            found.append(Trials(len(earlier), title, _short_path(snapshot, earlier[0]), buffers))
    return max(found, key=lambda trials: heap.size(trials.buffers), default=None)


def _recency(snapshot: Snapshot, node: int) -> tuple[int, int, int]:
    """A sort key that is highest for the model in use: the newest, then the one in most variables."""
    objects, parents = snapshot.objects, snapshot.heap.parents
    births = (snapshot.births[each] for each in snapshot.buffers_of(snapshot.weights(node)))
    # A variable may hold a wrapper of the model, such as `self`. Containers hold every trial, so skip them.
    around = {node, *parents[node], *snapshot.parents_of(parents[node])}
    around = {each for each in around if not snapshot.is_a(each, (*CONTAINERS, types.FrameType))}
    variables = sum(type(objects[parent]) is types.FrameType for parent in snapshot.parents_of(around))
    made_in = max((birth.last or 0 for birth in births), default=0)
    return made_in, variables + len(around & snapshot.user_nodes), node


def _short_path(snapshot: Snapshot, node: int) -> str:
    """A path such as "`trials[0]` in search()", which leaves out the way down the traceback."""
    route = snapshot.paths.route(node)
    path = snapshot.paths.spell(route)
    frames = [obj for obj in map(snapshot.objects.__getitem__, route.nodes) if type(obj) is types.FrameType]
    before, _, after = path.rpartition(".f_locals['")
    variable = after.replace("']", "", 1)
    return f"`{variable}` in {frames[-1].f_code.co_name}()" if before and frames else f"`{path}`"


def activations(snapshot: Snapshot, least: int) -> tuple[Layer, ...]:
    """The layers of the model whose graph has saved the most, if that is `least` bytes or more."""
    if not snapshot.graph_nodes:
        return ()
    heap, best = snapshot.heap, list[Layer]()
    in_graphs = heap.below(snapshot.graph_nodes)
    for node in sorted(snapshot.models):
        if heap.masks[node] and not in_graphs.isdisjoint(snapshot.weights(node)):
            model = snapshot.objects[node]
            named = [root.path for root in heap.roots_at.get(node, ()) if root.owner.kind is Kind.NAME]
            title = named[0] if named else heap.title(node)
            layer_of = layers.by_weights(heap, layers.layer_names(title, model))
            saved = layers.saved_activations(heap, layer_of, models.state(model).values())
            if saved.total() >= max(least, best[0].activations if best else 1):
                best = layers.rows(title, model, saved, is_training=True)
    return tuple(best)
