"""The bar that shows how full a device is, and with what."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbmem import wording
from nbmem.blocks import Block, DeviceBar, Line, Part
from nbmem.records import Device, Finding
from nbmem.wording import device_name, size


def device_bar(device: Device, findings: Sequence[Finding]) -> DeviceBar:
    leaked, suspect = (total(findings, verdict, device.name) for verdict in ("leak", "suspect"))
    amounts = {
        "in use": max(0, (device.live or 0) - leaked - suspect),
        "leaked": leaked,
        "suspect": suspect,
        "cached": device.cached,
        "fragmented": device.fragmented,
        "workspace": device.workspace,
        "unattributed": device.unattributed,
        "context": device.context,
        "workers": device.workers,
        "other processes": device.other_processes,
    }
    labels = {"workspace": "cuBLAS workspace", "context": f"{device.name.partition(':')[0].upper()} context"}
    parts = [Part(labels.get(kind, kind), nbytes, kind) for kind, nbytes in amounts.items() if nbytes]
    whole = sum(part.nbytes for part in parts)
    if device.used is not None:
        amount = f"{size(device.used)} used"
    else:
        amount = f"{size(whole)} {'reserved by PyTorch' if device.cached is not None else 'in tensors'}"
    title = f"{device_name(device.name)}  {amount}" + (f" of {size(device.limit)}" if device.limit else "")
    return DeviceBar(title, parts, max(whole, device.limit or 0))


def device_blocks(device: Device, findings: Sequence[Finding]) -> list[Block]:
    bar = device_bar(device, findings)
    notes = []
    if device.name == "cpu" and 2 * (device.unattributed or 0) > sum(part.nbytes for part in bar.parts):
        notes.append("Unattributed is Python itself, libraries, and data other than tensors and arrays.")
    if mapped := device.mapped:
        notes.append(f"Another {size(mapped)} is mapped from files, which the system can drop at any time.")
    return [bar, *(Line(text, "quiet") for text in [*notes, *unknowns(device)])]


def unknowns(device: Device) -> Iterator[str]:
    for reason in dict.fromkeys(device.unknown.values()):
        fields = [name.replace("_", " ") for name, why in device.unknown.items() if why == reason]
        yield f"Unknown: {wording.listing(fields)}, because {reason}."


def total(findings: Sequence[Finding], verdict: str, device: str | None = None) -> int:
    return sum(f.bytes for f in findings if f.verdict == verdict and device in (None, f.device))
