"""RAM. `process` reads what this process has, `malloc` and `pools` what allocators keep of that, and
`workers` what child processes add. `limits` knows where RAM runs out, and `systems` has all that differs by
operating system.

There are two measures of it. The resident size is what `Device.used` and a cell's change are. What limits
count has the workers too, but not the pages of files. Every level that is displayed is the second.
"""

from __future__ import annotations

import bisect
import mmap
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property

import psutil

from nbmem import thresholds
from nbmem.devices import Backend, FailedAllocation, HolderAt, Ledger, Share, Usage, cache_finding
from nbmem.devices.host import malloc, oom_errors, pools, process
from nbmem.devices.host.limits import tightest_limit
from nbmem.devices.host.systems import SYSTEM
from nbmem.devices.host.systems.base import Mapping
from nbmem.devices.host.workers import added_ram, latest_estimate
from nbmem.heap import Extent
from nbmem.records import ByName, Device, Finding
from nbmem.wording import MIB

_SMALL_OBJECT = 56  # A typical size. Python keeps small objects outside malloc, and only tells their count.
_LARGE_BUFFER = MIB  # Asking the system about each smaller buffer would take too long.


def counted_ram() -> int:
    """RAM as limits count it. It is cheap enough to sample."""
    return process.anonymous() + latest_estimate()


class Host(Backend):
    cache_kinds = ("malloc-cache", "arrow-cache", "fragmentation")

    def usage(self, precise: bool = False) -> dict[str, Usage]:
        resident, in_malloc = SYSTEM.resident(), malloc.in_use() if precise else None
        allocated = in_malloc and in_malloc + _SMALL_OBJECT * sys.getallocatedblocks()
        return {"cpu": Usage(resident, SYSTEM.highest_resident(), resident, allocated)}

    def ledger(self, name: str, buffers: Sequence[Extent]) -> Ledger:
        return HostLedger(name, buffers)

    def limit(self, name: str) -> int | None:
        return tightest_limit()

    def neighbors(self) -> Iterator[Share]:
        total = tightest_limit()
        for pid in filter(None, psutil.pids()):  # Pid 0 is the system itself.
            if nbytes := SYSTEM.anonymous(pid):
                yield Share("cpu", "cpu", total, pid, nbytes)

    def spare_cache(self) -> dict[str, int]:
        return {} if malloc.last_cached is None else {"cpu": malloc.last_cached}

    def release_cache(self) -> None:
        pools.release_arrows_pool()
        pools.release_torchs_mimalloc()
        malloc.trim()

    def parse_oom(self, error: BaseException, text: str) -> FailedAllocation | None:
        return oom_errors.parse(error, text)


class HostLedger(Ledger):
    @cached_property
    def _caches(self) -> tuple[int | None, int]:
        """malloc's and Arrow's."""
        return malloc.cached(), pools.cached_by_arrow()

    @cached_property
    def _in_arenas(self) -> int | None:
        return pools.free_in_pythons_arenas()

    def breakdown(self) -> Device:
        used, counted, swapped = SYSTEM.resident(), SYSTEM.anonymous(), SYSTEM.swapped() or 0
        anonymous = counted or used
        # Pages that were never written are not resident, so `live` can exceed `used`.
        rest, in_workers, mapped = max(0, used - self.live), added_ram(), sum(b.mapped for b in self.buffers)
        (in_malloc, in_arrow), in_arenas = self._caches, self._in_arenas
        cached = min(rest, (in_malloc or 0) + in_arrow)
        fragmented = min(rest - cached, (in_arenas or 0) + pools.free_in_arrows_pool() - in_arrow)
        code = max(0, used - (anonymous - swapped) - mapped)
        libraries = min(rest - cached - fragmented, code + self.imported)
        unknown = {}
        if in_malloc is None:
            unknown["cached"] = malloc.why_cache_is_unknown()
        if in_arenas is None:
            unknown["fragmented"] = "only Python's usual allocator is read, and only on Linux"
        if counted is None:
            unknown["counted"] = f"{SYSTEM.name} did not give the {SYSTEM.measure} of this process"
        if in_workers is None:
            unknown["workers"] = "the system does not show the child processes' memory"
        return Device(
            "cpu",
            limit=tightest_limit(),
            used=used,
            live=self.live,
            cached=None if in_malloc is None else cached,
            mapped=mapped,
            workers=in_workers,
            fragmented=None if in_arenas is None else fragmented,
            libraries=libraries,
            unattributed=rest - cached - fragmented - libraries,
            counted=counted and counted + (in_workers or 0),
            swapped=swapped,
            # Pages in swap are absent too. Whatever the buffers have beyond the process's own must be absent.
            unwritten=max(0, self._absent() - swapped, self.live - anonymous),
            unknown=ByName(unknown),
        )

    def _absent(self) -> int:
        """How much of the large buffers is not in RAM. A batch is left out, since it is not one range."""
        large = (each for each in self.buffers if each.nbytes >= _LARGE_BUFFER and not each.mapped)
        ranges = ((each.address, each.nbytes) for each in large)
        return sum(SYSTEM.absent_bytes(*each) or 0 for each in ranges if malloc.is_whole_allocation(*each))

    def cache_findings(self, device: Device, threshold: int, holder_at: HolderAt) -> Iterator[Finding]:
        least, advice = (
            max(threshold, thresholds.NOTICEABLE_CACHE),
            "`%memclean` gives it back to the system.",
        )
        in_malloc, in_arrow = (min(each or 0, device.cached or 0) for each in self._caches)
        if in_malloc >= least:
            summary = "About this much has been freed, and is kept by malloc, which will reuse it."
            function, arguments = malloc.trim_call()
            fix = f"import ctypes\nctypes.CDLL(None).{function}({', '.join(map(str, arguments))});"
            yield cache_finding("malloc-cache", "cpu", in_malloc, summary, advice, "Trim malloc", fix)
        if in_arrow >= least:
            summary = "About this much has been freed, and is kept by Arrow's pool, which will reuse it."
            fix = "import pyarrow\npyarrow.default_memory_pool().release_unused()"
            yield cache_finding("arrow-cache", "cpu", in_arrow, summary, advice, "Release Arrow's pool", fix)
        if (in_arenas := min(device.fragmented or 0, self._in_arenas or 0)) >= least:
            summary = (
                "This is free, but Python cannot return it: a few small objects remain in each arena. "
                "Python will reuse it for new small objects."
            )
            advice = "To prevent it, filter the data while you read it, and not afterwards."
            yield Finding("fragmentation", "cache", "cpu", in_arenas, (), None, summary, advice)

    def would_return(self, freed: Sequence[Extent], allocated: int = 0) -> int | None:
        in_malloc, in_arrow = self._caches
        if in_malloc is None or malloc.misses_tensors():
            return None
        own = (each for each in freed if not each.pool)
        resident = sum(each.nbytes - (SYSTEM.absent_bytes(each.address, each.nbytes) or 0) for each in own)
        return max(0, resident - allocated + in_malloc + in_arrow)


def resolve(extents: dict[int, Extent], malloc_is_readable: bool) -> dict[int, Extent]:
    """The buffer for each extent, by node. None of `extents` may lie inside another."""
    borrowed = [extent.address for extent in extents.values() if not extent.own and extent.device == "cpu"]
    mappings = SYSTEM.mappings(borrowed) if borrowed else []
    return {node: _buffer(extent, mappings, malloc_is_readable) for node, extent in extents.items()}


def _buffer(extent: Extent, mappings: list[Mapping], malloc_is_readable: bool) -> Extent:
    device, address, nbytes = extent[:3]
    if extent.own or device != "cpu":
        return extent if extent.own else extent._replace(certain=False)
    # The memory is borrowed from something that the walk cannot see. If that is larger, it may be shared.
    at = bisect.bisect(mappings, address, key=lambda each: each.start) - 1
    if at >= 0 and address < (mapping := mappings[at]).end:
        whole = nbytes >= mapping.end - mapping.start - 2 * mmap.PAGESIZE
        in_ram = nbytes
        if mapping.is_file:
            in_ram = (SYSTEM.written_bytes(address, nbytes) or 0) if mapping.is_private else 0
        return extent._replace(nbytes=in_ram, mapped=nbytes - in_ram, certain=extent.certain and whole)
    whole = not extent.watchable or not malloc_is_readable or malloc.is_whole_allocation(address, nbytes)
    return extent._replace(certain=extent.certain and whole)
