"""The kinds of device that nbmem knows. To add one, write its file and list it here."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable

from nbmem.devices import Backend, FailedAllocation, Ledger, Usage
from nbmem.devices.cuda import Cuda, snapshot_file
from nbmem.devices.host import Host
from nbmem.heap import Extent
from nbmem.records import Report

BACKENDS: list[Backend] = [Host(), Cuda()]
_LONGEST_CHAIN = 8  # of exceptions that caused one another


def usage(precise: bool = False) -> dict[str, Usage]:
    return {name: each for backend in BACKENDS for name, each in backend.usage(precise).items()}


def levels() -> dict[str, int]:
    return {name: each.used for name, each in usage().items()}


def limits() -> dict[str, int | None]:
    return {name: backend.limit(name) for backend in BACKENDS for name in backend.usage()}


def room(name: str) -> int | None:
    return next((backend.room(name) for backend in BACKENDS if name in backend.usage()), None)


def holds_unseen_pointers(name: str) -> str | None:
    return next((each.holds_unseen_pointers(name) for each in BACKENDS if name in each.usage()), None)


def spare_caches() -> dict[str, int]:
    return {key: nbytes for backend in BACKENDS for key, nbytes in backend.spare_cache().items()}


def ledgers(buffers: Iterable[Extent]) -> dict[str, Ledger]:
    """A ledger for each device that is in use or has one of `buffers`."""
    on: dict[str, list[Extent]] = defaultdict(list)
    for buffer in buffers:
        on[buffer.device].append(buffer)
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
        error = error.__cause__ or error.__context__
    return None


def read_snapshot(path: str | os.PathLike[str], threshold: int) -> Report:
    """Only CUDA's allocator writes such files."""
    return snapshot_file.report(path, threshold)
