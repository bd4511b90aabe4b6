"""The bar that shows how full a device is, and with what."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbmem import thresholds, wording
from nbmem.blocks import Block, DeviceBar, Line, Part
from nbmem.records import Device, Finding
from nbmem.wording import device_name, size

_MEANINGS = {
    "in use": "Data that your variables, or libraries on their behalf, still hold.",
    "leaked": "Data that you can no longer use, or have deleted, and that something still holds.",
    "suspect": "Data that you probably no longer want. Only you can tell.",
    "cached": "Freed, and kept for reuse. The system counts it as used until a cleanup gives it back.",
    "fragmented": "Freed, but in pieces between live data, so it can be reused and not given back.",
    "workspace": "Scratch space for matrix products, which PyTorch takes once.",
    "libraries": "Python itself, and what the imports have taken.",
    "unattributed": "Taken by this process for something that nbmem cannot see.",
    "context": "What the driver takes for each process that uses the GPU, until the kernel ends.",
    "workers": "Child processes, such as those of a DataLoader.",
    "other processes": "Other notebooks and programs on this GPU. %memtop lists them.",
}
_POOLS = "What JAX or TensorFlow has reserved, with the driver's own share."
_OUTSIDE = "The driver's share, other libraries and other processes, which the driver does not tell apart."
_PRIVATE_POOLS = "Kept for captured graphs and MemPool objects, until they are deleted."
_PINNED = "Page-locked RAM that PyTorch has freed and keeps for reuse, until a cleanup gives it back."
_ACCELERATORS = "This GPU has no memory of its own, so its bar is a part of this one."


def device_bar(device: Device, findings: Sequence[Finding]) -> DeviceBar:
    written = (device.live or 0) - (device.unwritten or 0)
    leaked = total(findings, "leak", device.name)
    suspect = total(findings, "suspect", device.name)
    cached, fragmented = device.cached, device.fragmented
    libraries, unattributed = device.libraries, device.unattributed
    in_gpu, pinned = device.accelerators or 0, device.pinned_cache or 0
    if device.counted is not None:  # The parts must add up to it, so they leave out what it leaves out.
        leaked = min(leaked, written)
        suspect = min(suspect, written - leaked)
        rest = device.counted - (device.workers or 0) - written
        in_gpu = min(in_gpu, rest)
        pinned = min(pinned, rest - in_gpu)
        rest -= in_gpu + pinned
        cached = min(cached or 0, rest)
        fragmented = min(fragmented or 0, rest - cached)
        libraries = max(0, min((libraries or 0) - _in_code(device), rest - cached - fragmented))
        unattributed = rest - cached - fragmented - libraries
    amounts = {
        "in use": max(0, written - leaked - suspect),
        "leaked": leaked,
        "suspect": suspect,
        "cached": cached,
        "fragmented": fragmented,
        "workspace": (device.workspace or 0) - (device.private_pools or 0),
        "libraries": libraries,
        "unattributed": unattributed,
        "context": device.context,
        "workers": device.workers,
        "other processes": device.other_processes,
    }
    labels = {"workspace": "cuBLAS workspace", "context": f"{device.name.partition(':')[0].upper()} context"}
    meanings = _MEANINGS | {"libraries": _POOLS}
    if device.name == "cpu":
        labels["libraries"], meanings = "libraries (estimated)", _MEANINGS
    parts = [Part(labels.get(kind, kind), n, kind, meanings[kind]) for kind, n in amounts.items() if n]
    rarer = (
        Part("graph pools", device.private_pools or 0, "workspace", _PRIVATE_POOLS),
        Part("pinned cache", pinned, "cached", _PINNED),
        Part("on the GPU", in_gpu, "context", _ACCELERATORS),
        Part("outside PyTorch", device.outside or 0, "other processes", _OUTSIDE),
    )
    parts += (part for part in rarer if part.nbytes)
    whole = sum(part.nbytes for part in parts)
    title = (
        f"{device_name(device.name)}  {_level(device, whole - (device.outside or 0))}{_free(device, whole)}"
    )
    return DeviceBar(title, parts, max(whole, device.limit or 0))


def _in_code(device: Device) -> int:
    """The pages of the libraries' own files, which limits do not count."""
    anonymous = (device.counted or 0) - (device.workers or 0) - (device.swapped or 0)
    return max(0, (device.used or 0) - anonymous - (device.mapped or 0))


def unexplained(device: Device | None) -> int:
    """The unattributed RAM, if it is too much to say that nothing leaks. Otherwise zero."""
    if device is None or device.name != "cpu" or device.libraries is None:
        return 0
    nbytes = sum(part.nbytes for part in device_bar(device, ()).parts if part.kind == "unattributed")
    least = max(thresholds.NOTICEABLE_UNTRACKED_RAM, thresholds.UNEXPLAINED_SHARE * (device.live or 0))
    return nbytes if nbytes >= least else 0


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
        f"{size(in_parts)} {'reserved by PyTorch' if device.cached is not None else 'in buffers'}{of_limit}"
    )


def _free(device: Device, in_parts: int) -> str:
    """RAM's figure moves with every other process, so it is shown only if the bar would mislead."""
    if device.free is None:
        return ""
    is_telling = device.name != "cpu" or 2 * device.free < (device.limit or 0) - in_parts
    return f", {size(device.free)} free" if is_telling else ""


def device_blocks(device: Device, findings: Sequence[Finding]) -> list[Block]:
    notes = [*not_counted(device), *unknowns(device)]
    return [device_bar(device, findings), *(Line(text, "quiet") for text in notes)]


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
    return sum(
        f.bytes for f in findings if f.verdict == verdict and f._is_unwanted and device in (None, f.device)
    )
