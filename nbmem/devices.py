"""Where each device's memory is: the meters' totals, split by what a snapshot found."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from nbmem.heap.graph import Heap
from nbmem.heap.terms import Buffer
from nbmem.meters import cuda, host, malloc, nvml
from nbmem.meters.allocator import Allocator
from nbmem.meters.workers import added_ram
from nbmem.readings import ByName
from nbmem.records import CUDA_FIELDS, Device


def read_devices(heap: Heap, allocators: dict[str, Allocator]) -> ByName[Device]:
    on: dict[str, list[Buffer]] = defaultdict(list)
    for buffer in heap.buffers.values():
        on[buffer.device].append(buffer)
    found = [_cpu(on["cpu"])]
    for index, counters in cuda.counters().items():
        found.append(_gpu(index, heap, counters, allocators.get(f"cuda:{index}")))
    for name in sorted(on.keys() - {device.name for device in found}):
        reasons = dict.fromkeys(("limit", "used"), "nbmem only counts the tensors on this device")
        found.append(Device(name, live=sum(buffer.nbytes for buffer in on[name]), unknown=ByName(reasons)))
    return ByName({device.name: device for device in found})


def _cpu(buffers: list[Buffer]) -> Device:
    used, live = host.resident(), sum(buffer.nbytes for buffer in buffers)
    # Pages that were never written are not resident, so `live` can exceed `used`.
    rest, cached, workers = max(0, used - live), malloc.cached(), added_ram()
    unknown = {}
    if cached is None:
        unknown["cached"] = "only glibc's malloc, from 2.33 on, tells what it keeps"
    else:
        cached = min(cached, rest)
    if workers is None:
        unknown["workers"] = "the system does not show the child processes' memory"
    return Device(
        "cpu",
        limit=host.limit(),
        used=used,
        live=live,
        cached=cached,
        mapped=sum(buffer.mapped for buffer in buffers),
        workers=workers,
        unattributed=rest - (cached or 0),
        unknown=ByName(unknown),
    )


def _gpu(index: int, heap: Heap, counters: cuda.Counters, allocator: Allocator | None) -> Device:
    total, uuid = cuda.properties(index)
    driver = nvml.read(uuid, counters.reserved)
    unknown = (
        dict.fromkeys(("used", "context", "other_processes"), driver.reason) if driver.own is None else {}
    )
    if allocator:
        parts = allocator.breakdown(heap.addresses(heap.buffers, f"cuda:{index}"))
    else:
        live = min(counters.allocated, heap.sizes(heap.buffers)[f"cuda:{index}"])
        parts = {"live": live, "unattributed": counters.allocated - live}
        reason = "the cudaMallocAsync backend keeps no snapshot"
        unknown.update(dict.fromkeys(("cached", "fragmented", "workspace"), reason))
    return Device(
        f"cuda:{index}",
        limit=total,
        used=driver.own,
        context=None if driver.own is None else driver.own - counters.reserved,
        other_processes=driver.others,
        unknown=ByName(unknown),
        **parts,
    )


def recorded_device(index: int, allocator: Allocator, known_addresses: Iterable[int]) -> Device:
    """A device as a snapshot file shows it."""
    parts = allocator.breakdown(known_addresses)
    unknown = {
        name: "a snapshot file holds only PyTorch's own memory" for name in CUDA_FIELDS if name not in parts
    }
    return Device(f"cuda:{index}", unknown=ByName(unknown), **parts)
