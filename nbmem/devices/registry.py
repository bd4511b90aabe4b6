"""The kinds of device that nbmem knows. To add one, write its file and list it here."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable

from nbmem.devices import Backend, FailedAllocation, InRam, Ledger, Usage
from nbmem.devices.cuda import Cuda, snapshot_file
from nbmem.devices.host import Host
from nbmem.devices.mps import Mps
from nbmem.devices.xpu import Xpu
from nbmem.heap import Extent, safe_access
from nbmem.records import Report

BACKENDS: list[Backend] = [Host(), Cuda(), Mps(), Xpu()]
_LONGEST_CHAIN = 8  # of exceptions that caused one another


def usage(precise: bool = False) -> dict[str, Usage]:
    return {name: each for backend in BACKENDS for name, each in backend.usage(precise).items()}


def levels() -> dict[str, int]:
    return {name: each.used for name, each in usage().items()}


def limits() -> dict[str, int | None]:
    return {name: backend.limit(name) for backend in BACKENDS for name in backend.usage()}


def backend_of(name: str) -> Backend | None:
    """None unless this process uses the device, and its counters answer."""
    return next((backend for backend in BACKENDS if name in backend.usage()), None)


def note_in_use(names: Iterable[str]) -> None:
    """Buffers were seen on these devices. For some, nothing else tells that the user has started them."""
    for name in set(names):
        for backend in BACKENDS:
            backend.note_in_use(name)


def room(name: str) -> int | None:
    return backend.room(name) if (backend := backend_of(name)) else None


def holds_unseen_pointers(name: str) -> str | None:
    return backend.holds_unseen_pointers(name) if (backend := backend_of(name)) else None


def in_ram() -> InRam:
    return InRam(*map(sum, zip(*(backend.in_ram() for backend in BACKENDS), strict=True)))


def reserved_in_ram() -> int:
    """The part of this process's RAM that accelerators have taken."""
    return sum(in_ram())


def spare_caches() -> dict[str, int]:
    return {key: nbytes for backend in BACKENDS for key, nbytes in backend.spare_cache().items()}


def ledgers(buffers: Iterable[Extent]) -> dict[str, Ledger]:
    """A ledger for each device that is in use or has one of `buffers`."""
    on: dict[str, list[Extent]] = defaultdict(list)
    for buffer in buffers:
        on[buffer.device].append(buffer)
    note_in_use(on)
    known = {name: backend.ledger(name, on[name]) for backend in BACKENDS for name in backend.usage()}
    return known | {name: Ledger(name, on[name]) for name in sorted(on.keys() - known.keys())}


def release_caches() -> list[str]:
    """Returns what went wrong. RAM comes last, since releasing a GPU's cache frees some of it too."""
    return list(filter(None, [backend.release_cache() for backend in reversed(BACKENDS)]))


def failed_allocation(error: BaseException | None) -> FailedAllocation | None:
    """None unless the error, or one that led to it, is about memory."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        text = next((each for each in error.args if type(each) is str), "")
        for backend in BACKENDS:
            if found := backend.parse_oom(error, text):
                return found
        is_torchs = safe_access.is_a(error, safe_access.loaded("torch", "OutOfMemoryError") or ())
        # With unknown words, the device is known only if a single accelerator is in use.
        if is_torchs and len(accelerators := usage().keys() - {"cpu"}) == 1:
            return FailedAllocation(accelerators.pop())
        error = error.__cause__ or error.__context__
    return None


def read_snapshot(path: str | os.PathLike[str], threshold: int) -> Report:
    """Only CUDA's allocator writes such files."""
    return snapshot_file.report(path, threshold)
