"""Which of four causes it was, the one command that helps, and whether that would be enough."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from nbmem.cleaning.plan import make_plan
from nbmem.heap.owners import Kind
from nbmem.holders import REMOVABLE
from nbmem.meters import host
from nbmem.meters.pressure import Line
from nbmem.records import Device, Finding, OutOfMemory, Report
from nbmem.shortage import scene
from nbmem.shortage.request import Request
from nbmem.survey import Survey
from nbmem.wording import GIB, size

_SIGNIFICANT = 0.05  # of what was in use. Less may cover one request, but the next will fail
_LARGEST_CONTEXT = GIB
Verdict = tuple[str, str, str]  # cause, summary, advice


def explain(survey: Survey, request: Request, line: Line, earlier_error: int) -> OutOfMemory | None:
    """`line` is RAM's nearest. `earlier_error` is what the previous traceback held until this one came."""
    report = survey.report()
    if request.device not in report.devices:
        return None
    case = _Case(survey, report, request, line)
    cause, summary, advice = (
        case.earlier_error(earlier_error)
        or case.stale()
        or case.other_process()
        or case.fragmentation()
        or case.too_large()
    )
    holders = [
        row for row in report.holders if row.device == request.device and 50 * row.reachable >= case.used
    ]
    return OutOfMemory(
        device=case.device,
        requested=request.nbytes,
        cause=cause,
        summary=summary,
        advice=advice,
        findings=tuple(case.findings),
        holders=tuple(sorted(holders, key=lambda row: -row.retained - row.reachable / 8)[:5]),
        modules=case.layers if cause == "too-large" else (),
        workers=report.workers if request.device == "cpu" else (),
        _in_traceback=case.in_traceback,
    )


def _against(line: Line, ram: Device) -> Device:
    """RAM as the limit that was hit counts it: without the pages of files."""
    in_files = max(0, (ram.used or 0) - host.anonymous())
    rest = max(0, (ram.unattributed or 0) - in_files)
    return replace(ram, limit=line.limit, used=(ram.used or 0) - in_files, unattributed=rest)


class _Case:
    def __init__(self, survey: Survey, report: Report, request: Request, line: Line) -> None:
        self.survey, self.request, self.line = survey, request, line
        device = report.devices[request.device]
        self.is_ram = device.name == "cpu"
        self.device = device = _against(line, device) if self.is_ram else device
        self.used = (
            (device.used or 0) + (device.workers or 0)
            if self.is_ram
            else request.allocated or device.live or 0
        )
        self.findings = [
            each for each in report.findings if each.device == device.name and each.verdict != "cache"
        ]
        # The traceback has the job's own working memory, which the next attempt needs again.
        self.in_traceback = sum(each.bytes for each in self.findings if each.kind == "traceback")
        self.leaks = [each for each in self.findings if each.kind not in ("traceback", "will-not-fit")]
        self.layers = scene.activations(survey.evidence, least=self.used // 10)
        free = line.room if self.is_ram else request.free
        # Where the figures say that it should have fitted, there is a limit or a rounding that they omit.
        self.short_by = request.nbytes and (
            request.nbytes - (free or 0) if request.nbytes > (free or 0) else request.nbytes
        )
        self.needed = max(self.short_by or 0, int(_SIGNIFICANT * self.used * (1 if self.short_by else 3)))

    def enough(self, nbytes: int) -> str:
        if not self.short_by:
            return "That gives the job more room; how much more it needs is not known."
        if nbytes < self.short_by:
            return f"That would not be enough: the request was {size(self.short_by)} short."
        if nbytes < self.needed:
            return "That would be enough for this one request, but hardly for the next."
        return f"That would be enough for this request, which was {size(self.short_by)} short."

    def earlier_error(self, nbytes: int) -> Verdict | None:
        if nbytes < self.needed:
            return None
        summary = (
            f"Stale memory: the previous error's traceback still held {size(nbytes)} while this cell ran."
        )
        return "stale", summary, f"Run `%memclean` before each new attempt. {self.enough(nbytes)}"

    def stale(self) -> Verdict | None:
        heap, leaked = self.survey.heap, sum(each.bytes for each in self.leaks)
        trials = scene.earlier_trials(self.survey.evidence, self.device.name)
        in_trials = heap.size(trials.buffers) if trials else 0
        if max(leaked, in_trials) < self.needed:
            return None
        command = self._command(self.leaks)
        if trials and 2 * in_trials > leaked:
            summary = (
                f"Stale models: old trials hold {size(in_trials)}, in {trials.number} earlier {trials.title} "
                f"models such as {trials.path}."
            )
            if leaked < self.needed:
                owners = [owner.name for owner in heap.owners_of(trials.buffers) if owner.kind in REMOVABLE]
                is_named = any(owner.kind is Kind.NAME for owner in heap.owners_of(trials.buffers))
                command = f"`%memclean {' '.join(owners[:8])}`" if is_named else "`%memclean`"
            enough = self.enough(max(leaked, in_trials))
            return "stale", summary, f"{command} frees them. {enough} Let go of each trial when it ends."
        summary = f"Stale memory: {size(leaked)} is held by things that you are probably done with."
        if any(each.action is None for each in self.leaks):
            command = "Following the advice below"
        return "stale", summary, f"{command} frees it. {self.enough(leaked)}"

    def _command(self, leaks: list[Finding]) -> str:
        if all(each.safe for each in leaks):
            return "`%memclean`"
        if all(each.safe or each.kind in ("stale-model", "stale-optimizer", "old-trials") for each in leaks):
            return "`%memclean --stale`"
        return f"`%memclean {' '.join(self._numbers(self.findings))}`"

    @staticmethod
    def _numbers(findings: list[Finding]) -> list[str]:
        return [str(each.number) for each in findings if each.action]

    def other_process(self) -> Verdict | None:
        device, request = self.device, self.request
        others = self.line.used - self.used if self.is_ram else device.other_processes
        if others is None:  # the driver does not say, but the error does
            accounted = (request.free or 0) + (request.allocated or 0) + (request.unallocated or 0)
            others = (
                (device.limit or 0) - accounted - _LARGEST_CONTEXT if request.allocated is not None else 0
            )
        whole = self.line.limit if self.is_ram else device.limit or 0
        if others < max(self.needed, whole // (3 if self.is_ram else 10)):
            return None
        tool = "`!ps -eo pid,rss,args --sort=-rss | head`" if self.is_ram else "`!nvidia-smi`"
        return (
            "other-process",
            f"Another process: {size(others)} is held by other processes, often other notebooks' kernels.",
            f"{tool} lists them. End the ones that you do not need. {self.enough(others)}",
        )

    def fragmentation(self) -> Verdict | None:
        allocator, heap = self.survey.allocators.get(self.device.name), self.survey.heap
        in_pieces = self.request.unallocated or 0
        # A forward pass that is too large always leaves some gaps as well.
        least = self.used // (2 if self.layers else 8)
        if allocator is None or not self.short_by or in_pieces < max(self.needed, least):
            return None
        pinning = {
            block.address: stuck for stuck, segment in allocator.emptiest() for block in segment.blocks
        }
        owners: Counter[str] = Counter()
        for node, buffer in heap.buffers.items():
            if buffer.device == self.device.name and buffer.address in pinning:
                owners.update(
                    {o.name: pinning[buffer.address] for o in heap.owners_of([node]) if o.kind is Kind.NAME}
                )
        summary = f"Fragmentation: {size(in_pieces)} was free, but in no single piece that large."
        prevent = "To prevent it, start the kernel with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
        names = [name for name, _ in owners.most_common(6)]
        if not names or self.survey.evidence.snapshot.is_partial:
            return "fragmentation", summary, f"{prevent} {self.enough(in_pieces)}"
        moved = [heap.buffers[node] for node in make_plan(self.survey, names, stale=False, undo=True).buffers]
        here = [buffer for buffer in moved if buffer.device == self.device.name]
        gain = (
            allocator.cached(each.address for each in here)
            - allocator.cached()
            - sum(each.nbytes for each in here)
        )
        advice = f"`%memclean {' '.join(names)}`, then `%memundo`, packs what pins them together, and gains"
        return "fragmentation", summary, f"{advice} about {size(max(0, gain))}. {self.enough(gain)} {prevent}"

    def too_large(self) -> Verdict:
        limit, request = self.line.limit if self.is_ram else self.device.limit or 0, self.request
        summary = "The job is too large"
        advice = "To find the largest batch that fits, start the cell with `%%memfit batch_size`."
        if request.nbytes and request.nbytes > limit > 0:
            summary += f": this one request is more than all {size(limit)}."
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
        if leaked := sum(each.bytes for each in self.leaks):
            advice += f" {self._command(self.leaks)} frees {size(leaked)} of leaks. {self.enough(leaked)}"
        elif self.survey.evidence.snapshot.is_partial:
            advice += f" The walk was partial, so leaks were not looked for. {self.survey.way_out()}"
        elif "No cleanup" not in advice:
            advice = f"Nothing stale is in the way, so cleaning up would not be enough. {advice}"
        return "too-large", summary, advice
