"""PyTorch's view of the GPUs. Only calls that open no context are used; torch is never imported here."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, NamedTuple

from nbmem import lazy

if TYPE_CHECKING:
    from nbmem.meters import allocator
else:
    allocator = lazy.Module("nbmem.meters.allocator")


DEFAULT_WORKSPACE = 2 * 4096 * 1024 + 8 * 16 * 1024  # PyTorch's default, CUBLAS_WORKSPACE_CONFIG=:4096:2:16:8


class Counters(NamedTuple):
    allocated: int
    highest_allocated: int
    reserved: int


def initialised_torch() -> Any:
    """The torch module if CUDA is in use. Asking `is_available()` would freeze CUDA_VISIBLE_DEVICES."""
    torch = sys.modules.get("torch")
    is_initialized = getattr(getattr(torch, "cuda", None), "is_initialized", None)  # absent during import
    return torch if is_initialized and is_initialized() else None


def counters() -> dict[int, Counters]:
    """The allocator's counters for each GPU that this process uses."""
    torch = initialised_torch()
    found = {}
    for index in range(torch.cuda.device_count() if torch else 0):
        if torch._C._cuda_hasPrimaryContext(index):
            try:
                stats = torch.cuda.memory_stats_as_nested_dict(index)
            except RuntimeError:  # a plug-in allocator, such as RMM, keeps no statistics
                continue
            allocated = stats["allocated_bytes"]["all"]
            found[index] = Counters(
                allocated["current"], allocated["peak"], stats["reserved_bytes"]["all"]["current"]
            )
    return found


def properties(index: int) -> tuple[int, str | None]:
    """A GPU's total memory and UUID."""
    found = initialised_torch().cuda.get_device_properties(index)
    return found.total_memory, str(found.uuid) if hasattr(found, "uuid") else None


def allocators(live_pools: Collection[tuple[int, ...]]) -> dict[int, allocator.Allocator]:
    """A snapshot for each GPU in use. Backends other than the native one keep none."""
    torch = initialised_torch()
    if not torch or torch.cuda.get_allocator_backend() != "native":
        return {}
    try:
        raw = torch.cuda.memory_snapshot(include_traces=False)  # traces make it 100 times slower
    except TypeError:
        raw = torch.cuda.memory_snapshot()
    segments = [allocator.parse_segment(segment) for segment in raw]
    held = set(live_pools) - {allocator.DEFAULT_POOL}
    return {
        index: allocator.Allocator(
            (s for s in segments if s.device == index), held, _workspace_sizes(torch, index)
        )
        for index in counters()
    }


def _workspace_sizes(torch: Any, index: int) -> set[int]:
    getters = ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")
    sizes = {getattr(torch._C, name)() for name in getters if hasattr(torch._C, name)}
    hopper = torch.cuda.get_device_properties(index).major == 9
    return sizes or {32 * 2**20 if hopper else DEFAULT_WORKSPACE}


def empty_caches() -> str | None:
    """Give cached device and pinned memory back to the driver. Returns what went wrong, if anything."""
    torch = initialised_torch()
    if not torch:
        return None
    try:
        torch.cuda.empty_cache()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    with contextlib.suppress(AttributeError, RuntimeError):
        torch._C._host_emptyCache()
    return None
