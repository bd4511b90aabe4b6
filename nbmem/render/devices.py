"""The bar that shows how full a device is, and with what."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbmem import wording
from nbmem.blocks import Block, DeviceBar, Line, Part
from nbmem.records import Device, Finding
from nbmem.wording import device_name, size


def device_bar(device: Device, findings: Sequence[Finding]) -> DeviceBar:
    written = (device.live or 0) - (device.unwritten or 0)
    leaked = total(findings, "leak", device.name)
    suspect = total(findings, "suspect", device.name)
    cached, unattributed = device.cached, device.unattributed
    if device.counted is not None:  # The parts must add up to it, so they leave out what it leaves out.
        leaked = min(leaked, written)
        suspect = min(suspect, written - leaked)
        rest = device.counted - (device.workers or 0) - written
        cached = min(cached or 0, rest)
        unattributed = rest - cached
    amounts = {
        "in use": max(0, written - leaked - suspect),
        "leaked": leaked,
        "suspect": suspect,
        "cached": cached,
        "fragmented": device.fragmented,
        "workspace": device.workspace,
        "unattributed": unattributed,
        "context": device.context,
        "workers": device.workers,
        "other processes": device.other_processes,
    }
    labels = {"workspace": "cuBLAS workspace", "context": f"{device.name.partition(':')[0].upper()} context"}
    parts = [Part(labels.get(kind, kind), nbytes, kind) for kind, nbytes in amounts.items() if nbytes]
    whole = sum(part.nbytes for part in parts)
    return DeviceBar(
        f"{device_name(device.name)}  {_level(device, whole)}", parts, max(whole, device.limit or 0)
    )


def _level(device: Device, in_parts: int) -> str:
    of_limit = f" of {size(device.limit)}" if device.limit else ""
    if device.counted is not None:
        swapped = device.swapped or 0
        if device.limit and device.counted > device.limit and swapped:
            return f"{size(device.counted - swapped)} used{of_limit}, and {size(swapped)} in swap"
        return f"{size(device.counted)} used{of_limit}"
    if device.used is not None:
        # A result that an earlier version saved has only the resident size of RAM.
        return f"{size(device.used)} {'resident' if device.name == 'cpu' else 'used'}{of_limit}"
    return (
        f"{size(in_parts)} {'reserved by PyTorch' if device.cached is not None else 'in tensors'}{of_limit}"
    )


def device_blocks(device: Device, findings: Sequence[Finding]) -> list[Block]:
    bar = device_bar(device, findings)
    sizes, notes = {part.kind: part.nbytes for part in bar.parts}, []
    if device.name == "cpu" and 2 * sizes.get("unattributed", 0) > sum(sizes.values()):
        notes.append("Unattributed is Python itself, libraries, and data other than tensors and arrays.")
    return [bar, *(Line(text, "quiet") for text in [*notes, *not_counted(device), *unknowns(device)])]


def not_counted(device: Device) -> Iterator[str]:
    """Why the holders can add up to more than the bar."""
    if (device.unwritten or 0) >= wording.MIB:
        yield f"Another {size(device.unwritten)} is allocated but never written, so it takes no RAM yet."
    if device.mapped:
        yield f"Another {size(device.mapped)} is mapped from files, which the system can drop at any time."


def unknowns(device: Device) -> Iterator[str]:
    for reason in dict.fromkeys(device.unknown.values()):
        fields = [name.replace("_", " ") for name, why in device.unknown.items() if why == reason]
        yield f"Unknown: {wording.listing(fields)}, because {reason}."


def total(findings: Sequence[Finding], verdict: str, device: str | None = None) -> int:
    return sum(f.bytes for f in findings if f.verdict == verdict and device in (None, f.device))
