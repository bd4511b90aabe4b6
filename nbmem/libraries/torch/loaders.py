"""A DataLoader's worker processes, whose memory belongs to the iterator that started them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbmem.devices.host import workers
from nbmem.heap import WORKERS, Allocation, Extent, Reader, no_address
from nbmem.heap.safe_access import attribute
from nbmem.libraries import derives_from

_MODULE = "torch.utils.data.dataloader"


def has_workers(cls: type) -> bool:
    return derives_from(cls, _MODULE, "_MultiProcessingDataLoaderIter")


def is_loader(obj: object) -> bool:
    return derives_from(type(obj), _MODULE, "DataLoader")


def is_persistent(iterator: object) -> bool:
    return bool(attribute(iterator, "_persistent_workers"))


def worker_ids(iterator: object) -> list[int]:
    """The pids of those that have not been told to end."""
    processes = () if attribute(iterator, "_shutdown") else attribute(iterator, "_workers") or ()
    return list(filter(None, (attribute(attribute(each, "_popen"), "pid") for each in processes)))


class WorkerReader(Reader):
    has_allocations = True

    def allocations(self, obj: Any) -> Iterator[Allocation]:
        if nbytes := sum(map(workers.private_memory, worker_ids(obj))):
            extent = Extent("cpu", no_address(obj), nbytes, own=True, about=True, pool=WORKERS)
            yield Allocation.at("worker processes", extent)
