"""Puts a report together from a snapshot, or from a file."""

from __future__ import annotations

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
from nbmem.records import ByName, Finding, Holder, Report
from nbmem.wording import count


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
        return next((each for each in self.diagnoses if (each.kind, each.subject) == finding._identity), None)

    def report(self) -> Report:
        evidence = self.evidence
        measured = devices.read_devices(self.heap.buffers.values(), self.allocators)
        findings = [finding for diagnosis in self.diagnoses for finding in findings_of(evidence, diagnosis)]
        for name, device in measured.items():
            findings += cache_findings(device, self.allocators.get(name), evidence.threshold, self._holder_of)
        return Report(
            measured,
            tuple(holders.list_holders(evidence, evidence.threshold)),
            _numbered(findings),
            self._workers.read(),
            unexplained.notes(evidence, measured["cpu"].unattributed or 0),
        )

    def _holder_of(self, block: Block) -> str | None:
        inside = range(block.address, block.address + block.size)
        nodes = (
            n
            for n, buffer in self.heap.buffers.items()
            if buffer.address in inside and buffer.device != "cpu"
        )
        return next(map(self.evidence.paths.to, nodes), None)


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
