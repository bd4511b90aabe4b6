"""The errors that mean that RAM ran out."""

from __future__ import annotations

import re
import shutil

from nbmem.devices import FailedAllocation, KnownCause, amount_in
from nbmem.errors import MemoryGuardError, MemoryGuardInterrupt
from nbmem.heap import safe_access
from nbmem.wording import size

_COMMITMENT_LIMIT = 1455  # Windows's error "The paging file is too small"
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|C10 Out of Memory"
    r"|std::bad_alloc|(^|Error: )bad allocation$"  # The second is Microsoft's word for the first.
    r"|CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED|_ERROR_OUT_OF_HOST_MEMORY"
    rf"|Couldn't .* shared file.*error code: <{_COMMITMENT_LIMIT}>",
    re.MULTILINE,
)
_WORKER_SIGNAL = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: (Killed|Bus error)")
# `posix_fallocate` sets no errno, so the first of these can end in any reason, even "Success".
_SHARED_MEMORY_FULL = re.compile(
    r"unable to allocate shared memory\(shm\) for file|unable to .* </torch_\w+>.*: No space left on device"
)
_FEWER_BATCHES = "Lower `num_workers`, `prefetch_factor` or the batch size."
_WORKER_KILLED = KnownCause(
    "worker-killed",
    "The likely cause is that RAM ran out, and the system chose that process to end.",
    f"{_FEWER_BATCHES} Each worker also copies the Python objects that it reads, so keep a large dataset in "
    "arrays and not in lists.",
    headline="A DataLoader worker was killed from outside.",
)


def parse(error: BaseException, text: str) -> FailedAllocation | None:
    if safe_access.is_a(error, (MemoryGuardError, MemoryGuardInterrupt)):
        return FailedAllocation("cpu", is_guard_stop=True)
    if safe_access.is_a(error, MemoryError):
        is_numpys = safe_access.class_module(type(error)).startswith("numpy.")
        return FailedAllocation("cpu", getattr(error, "_total_size", None) if is_numpys else None)
    if safe_access.is_a(error, OSError) and getattr(error, "winerror", None) == _COMMITMENT_LIMIT:
        return FailedAllocation("cpu")
    if not safe_access.is_a(error, RuntimeError):
        return None
    if _OUT_OF_MEMORY.search(text):
        return FailedAllocation("cpu", amount_in(text, "(?:tried|Trying) to allocate {}"))
    if _SHARED_MEMORY_FULL.search(text):
        return FailedAllocation("cpu", cause=_shared_memory("Out of shared memory.", "Workers pass"))
    if signal := _WORKER_SIGNAL.search(text):
        if signal[1] == "Killed":
            return FailedAllocation("cpu", cause=_WORKER_KILLED)
        headline = "A DataLoader worker got a bus error."
        cause = _shared_memory(headline, "The likely cause is that shared memory ran out. Workers pass")
        return FailedAllocation("cpu", cause=cause)
    return None


def _shared_memory(headline: str, start: str) -> KnownCause:
    try:
        usage = shutil.disk_usage("/dev/shm")
        place = f"/dev/shm, which has {size(usage.total)}, and {size(usage.free)} free now"
    except OSError:
        place = "shared memory"
    advice = f"{_FEWER_BATCHES} In Docker, which gives it 64 MiB by default, start with `--shm-size=8g`."
    return KnownCause("shared-memory", f"{start} their batches through {place}.", advice, headline)
