"""Puts a report together from a snapshot, or from a file."""

from __future__ import annotations

import bisect
import dataclasses
import os
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from nbmem import devices, holders
from nbmem.findings import unexplained
from nbmem.findings.caches import cache_findings
from nbmem.findings.diagnose import diagnose, findings_of
from nbmem.findings.evidence import Diagnosis, Evidence
from nbmem.meters import cuda, snapshot_file
from nbmem.meters.allocator import Allocator, Block
from nbmem.meters.workers import Workers
from nbmem.readings import ByName
from nbmem.records import Finding, Holder, Report
from nbmem.wording import count, size


class Survey:
    """Live objects, so it must not outlast the call that made it."""

    def __init__(self, evidence: Evidence, workers: Workers) -> None:
        self.evidence, self.heap, self._workers = evidence, evidence.heap, workers

    @cached_property
    def diagnoses(self) -> list[Diagnosis]:
        return diagnose(self.evidence)

    @cached_property
    def allocators(self) -> dict[str, Allocator]:
        found = cuda.allocators(self.evidence.snapshot.live_pools)
        return {f"cuda:{index}": allocator for index, allocator in found.items()}

    def diagnosis_for(self, finding: Finding) -> Diagnosis | None:
        """The one about the same memory. A name can be deleted twice, so its subject is not enough."""
        alike = [each for each in self.diagnoses if (each.kind, each.subject) == finding._identity[:2]]
        shown, births = finding._shown, self.evidence.snapshot.births
        if shown is None or not shown.serials:
            return next(iter(alike), None)

        def overlap(buffers: Iterable[int]) -> int:
            return sum(births[node].serial in shown.serials for node in buffers)

        same = (each for each in alike if overlap(self.evidence.reached_by(each)))
        return max(same, key=lambda each: overlap(each.buffers or ()), default=None)

    def report(self) -> Report:
        evidence = self.evidence
        measured = devices.read_devices(self.heap, self.allocators)
        findings = [finding for diagnosis in self.diagnoses for finding in findings_of(evidence, diagnosis)]
        for name, device in measured.items():
            findings += cache_findings(device, self.allocators.get(name), evidence.threshold, self._holder_of)
        return Report(
            measured,
            self._holders,
            _numbered(findings),
            self._workers.read(),
            self.notes(measured["cpu"].unattributed or 0),
            evidence.snapshot.is_partial,
        )

    @cached_property
    def _holders(self) -> tuple[Holder, ...]:
        rows = holders.list_holders(self.evidence, self.evidence.threshold)
        return tuple(
            holders.with_estimates(self.evidence, rows) if self.evidence.snapshot.is_partial else rows
        )

    def way_out(self) -> str:
        """For a partial walk: what to do about it."""
        more = "raise `%config Nbmem.walk_seconds` and `Nbmem.walk_memory`"
        row = next((row for row in self._holders if row.name.isidentifier() or row._binding), None)
        if row is None:
            return f"Make room with `del`, or {more}."
        return (
            f"The largest holder is `{row.name}`, with about {size(row.reachable)} or more. "
            f"`%memclean {row.name} --no-undo` removes it. If there is room, {more}."
        )

    def notes(self, unattributed: int, only: list[int | None] | None = None) -> tuple[str, ...]:
        if self.evidence.snapshot.is_partial:
            why = "This is partial: there are too many objects to walk, and leaks were not looked for."
            return (f"{why} {self.way_out()}",)
        return unexplained.notes(self.evidence, unattributed, only)

    def _holder_of(self, block: Block) -> str | None:
        at = bisect.bisect(self._on_gpus, (block.address, -1))
        is_inside = at < len(self._on_gpus) and self._on_gpus[at][0] < block.address + block.size
        return self.evidence.paths.to(self._on_gpus[at][1]) if is_inside else None

    @cached_property
    def _on_gpus(self) -> list[tuple[int, int]]:
        heap = self.heap
        return sorted(
            (at, n) for name in self.allocators for n in heap.buffers for at in heap.addresses([n], name)
        )


def _numbered(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    ordered = sorted(findings, key=lambda finding: -finding.bytes)
    return tuple(dataclasses.replace(finding, number=number) for number, finding in enumerate(ordered, 1))


def report_from_file(path: str | os.PathLike[str], threshold: int) -> Report:
    """A file knows no variables. Where it has stacks, the line that allocated a block is its holder."""
    allocators, origins = snapshot_file.read(path)
    measured, rows, findings = {}, [], []
    for index, allocator in allocators.items():
        blocks = [block for block in allocator.blocks if block.address in origins]
        device = devices.recorded_device(index, allocator, (block.address for block in blocks))
        measured[device.name] = device
        sizes, counts = Counter[str](), Counter(origins[block.address] for block in blocks)
        for block in blocks:
            sizes[origins[block.address]] += block.size
        rows += [
            Holder(line, device.name, n, n, None, count(counts[line], "block"))
            for line, n in sizes.most_common()
        ]
        for finding in cache_findings(device, allocator, threshold, lambda block: origins.get(block.address)):
            findings.append(dataclasses.replace(finding, safe=False, action=None))
    return Report(ByName(measured), tuple(rows), _numbered(findings), _from_file=True)
