"""Pieces that several displays share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbmem import wording
from nbmem.readings import Worker
from nbmem.records import Finding, Holder, Layer
from nbmem.render.blocks import Block, Line, Share, Table, Verdict
from nbmem.wording import device_name, size

MOST_ROWS = 15
_MOST_WORKERS = 32
_LONGEST_PATH = 140


def gpus_first(devices: Mapping[str, object]) -> list[str]:
    return sorted(devices, key=lambda name: name == "cpu")


def by_device(sizes: Mapping[str, int]) -> str:
    parts = [
        f"{size(sizes[name])} {'of' if name == 'cpu' else 'on'} {device_name(name)}"
        for name in gpus_first(sizes)
        if sizes[name] * 1000 > sum(sizes.values())
    ]
    return wording.listing(parts) or "nothing"


def total(findings: Sequence[Finding], verdict: str, device: str | None = None) -> int:
    return sum(f.bytes for f in findings if f.verdict == verdict and device in (None, f.device))


def first_few(rows: Sequence[Holder]) -> list[Holder]:
    """Rows under a thousandth of the largest are noise."""
    largest = max((row.reachable for row in rows), default=0)
    return [row for row in rows if (row.reachable + row._mapped) * 1000 >= largest][:MOST_ROWS]


def rest(shown: int, listed: int) -> list[Block]:
    return [Line(f"and {wording.count(listed - shown, 'smaller holder')}", "quiet")] if listed > shown else []


def layer_blocks(layers: Sequence[Layer]) -> list[Block]:
    if not layers:
        return []
    largest = max(1, *(row.parameters + row.gradients + row.activations for row in layers))
    columns = ("`Module", "Type", ">Parameters", ">Gradients", ">Saved activations")
    rows = [
        (row.name, row.type, *map(size, (row.parameters, row.gradients, row.activations))) for row in layers
    ]
    shares = [
        Share(row.activations / largest, (row.parameters + row.gradients + row.activations) / largest)
        for row in layers
    ]
    return [Table(columns, rows, shares)]


def worker_blocks(workers: Sequence[Worker]) -> list[Block]:
    rows = [
        (
            str(each.pid),
            each.name,
            size(each.private),
            "" if each.growth is None else wording.change(each.growth),
        )
        for each in workers
        if each.private >= wording.MIB
    ]
    if not rows:
        return []
    more = [Line(f"and {wording.count(len(rows) - _MOST_WORKERS, 'smaller worker')}", "quiet")]
    table = Table((">Worker's pid", "Name", ">Private memory", ">Since first seen"), rows[:_MOST_WORKERS])
    return [table, *(more if len(rows) > _MOST_WORKERS else [])]


def short(path: str) -> str:
    """The start and the end of a path are what matter. The record has all of it."""
    return (
        path
        if len(path) <= _LONGEST_PATH
        else f"{path[: _LONGEST_PATH // 2]} ... {path[-_LONGEST_PATH // 2 :]}"
    )


def finding_blocks(finding: Finding) -> list[Block]:
    more = finding._buffers - 1 if finding.verdict != "cache" else 0
    paths = [f"`{short(path)}`" for path in finding.paths]
    if paths and more > 0:
        paths[0] += f"   (and {wording.count(more, 'more buffer')})"
    command = ""
    if finding.action and finding.number:
        command = f"`%memclean {finding.number}`  {finding.action.label}"
        command += "" if finding.action.lossless else " (cannot be undone)"
    title = f"{by_device({finding.device: finding.bytes})}" if finding.bytes else "a bug, whatever its size"
    title = f"heading for {by_device({finding.device: finding.projected})}" if finding.projected else title
    title = f"#{finding.number}  {title}" if finding.number else title
    return [Verdict(finding.verdict, title, finding.summary, paths, finding.advice, command)]
