"""NVIDIA's GPUs, and AMD's under ROCm, as PyTorch's caching allocator and the driver see them.

PyTorch reserves segments from the driver, hands out blocks from them, and keeps freed blocks for reuse.
`allocator` works out from a snapshot of those what `empty_cache()` would return, and `nvml` gets what
nvidia-smi shows. Only calls that open no CUDA context are used.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from nbmem import thresholds, wording
from nbmem.devices import Event, HolderAt, InRam, Ledger, PeakReader, Share
from nbmem.devices.counters import NO_ANSWER, CudaLike, ask, index_of
from nbmem.devices.cuda import nvml, replay, settings
from nbmem.devices.cuda.allocator import DEFAULT_POOL, ROUNDING, Allocator, parse_segment
from nbmem.heap import Extent, gc_queries, safe_access
from nbmem.records import ByName, Device, Finding
from nbmem.wording import MIB

_MOST_EVENTS = 100_000  # about 10 MB, and a quarter of a second to read
_OTHER_LIBRARIES = {
    "jax": "JAX takes 75% of a GPU unless it starts with `XLA_PYTHON_CLIENT_PREALLOCATE=false`.",
    "tensorflow": "TensorFlow takes all of a GPU unless it starts with `TF_FORCE_GPU_ALLOW_GROWTH=true`.",
    "cupy": "CuPy keeps what it has freed, until `cupy.get_default_memory_pool().free_all_blocks()`.",
}
_SIGNS = {"alloc": 1, "free_requested": -1}


class Cuda(CudaLike):
    kind = "cuda"
    cache_kinds = ("cuda-cache", "fragmentation", "spill")
    errors = re.compile(
        r"(CUDA|HIP) out of memory|Allocation on device"  # PyTorch's allocators
        r"|(CUDA|HIP)( driver)? error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory"
        r"|Triton Error \[(CUDA|HIP)\]: .*out of memory"
        r"|(CU|HIP)\w+_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED|miopenStatusAllocFailed"
    )

    def is_in_use(self, index: int) -> bool:
        has_context: bool | None = ask(sys.modules["torch"]._C, "_cuda_hasPrimaryContext", index)
        return super().is_in_use(index) if has_context is None else has_context

    def ledger(self, name: str, buffers: Sequence[Extent]) -> Ledger:
        return CudaLedger(name, buffers)

    def unclaimed(self, name: str) -> int | None:
        """Windows tells CUDA what it could get by evicting others, so there NVML's figure is the lower."""
        from_nvml = nvml.unclaimed(self.key(name)) if settings.has_windows_driver() else None
        return min((each for each in (super().unclaimed(name), from_nvml) if each is not None), default=None)

    def in_ram(self) -> InRam:
        stats = ask(self.module(), "host_memory_stats") or {}
        active = stats.get("active_bytes.current")  # Older versions have no such figure.
        return InRam(pinned_cache=0 if active is None else max(0, stats["allocated_bytes.current"] - active))

    def holds_unseen_pointers(self, name: str) -> str | None:
        return "a captured CUDA graph" if _pools_of("CUDAGraph") else None

    def neighbors(self) -> Iterable[Share]:
        cuda, usage = self.module(), self.usage()
        names = (f"cuda:{index}" for index in range(cuda.device_count() if cuda else 0))
        by_uuid = {self.key(name): name for name in names}
        reserved = {self.key(name): each.reserved for name, each in usage.items()}
        found = nvml.shares(by_uuid if cuda else None, reserved)
        unlisted = usage.keys() - {each.device for each in found}  # NVML has no ROCm, and no MIG instance.
        return found + [each for each in (super().neighbors() if unlisted else ()) if each.device in unlisted]

    def release_cache(self) -> str | None:
        problem = super().release_cache()
        if (torch := _initialised_torch()) and not problem:
            ask(torch._C, "_host_emptyCache")  # This one is for pinned RAM.
        return problem

    def most_for_a_sum(self, name: str) -> int:
        return int(self.module().get_device_properties(name).multi_processor_count) * MIB

    def trace_peaks(self) -> PeakReader | None:
        """None if the user is recording already, or this allocator cannot record."""
        torch = _initialised_torch()
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # other backends and versions
            if torch and not torch._C._cuda_isHistoryEnabled():
                record = torch.cuda.memory._record_memory_history
                record(context=None, stacks="python", max_entries=_MOST_EVENTS)
                return partial(_finish_trace, torch)
        return None


class CudaLedger(Ledger):
    def __init__(self, name: str, buffers: Sequence[Extent]) -> None:
        super().__init__(name, buffers)
        self._settings = settings.of_allocator(_initialised_torch())
        self.prevent_fragmentation = settings.advice_on_fragmentation(self._settings)

    @cached_property
    def allocator(self) -> Allocator | None:
        """Only PyTorch's native allocator keeps a snapshot."""
        torch, index = _initialised_torch(), index_of(self.name)
        if torch.cuda.get_allocator_backend() != "native":
            return None
        try:
            raw = torch.cuda.memory_snapshot(include_traces=False)  # Traces make it 100 times slower.
        except TypeError:
            raw = torch.cuda.memory_snapshot()
        parsed = (parse_segment(each, self._settings) for each in raw)
        segments = [segment for segment in parsed if segment.device == index]
        private = {segment.pool for segment in segments} - {DEFAULT_POOL}
        held = _pools_of("CUDAGraph", "MemPool") if private else set()
        return Allocator(segments, private & held, settings.workspace_sizes(torch, index))

    def breakdown(self) -> Device:
        cuda = Cuda()
        usage, free = cuda.usage()[self.name], cuda.free(self.name)
        view = nvml.read_driver(cuda.key(self.name), usage.reserved)
        from_driver = ("used", "context", "other_processes")
        unknown = dict.fromkeys(from_driver, view.reason) if view.own is None else {}
        if free is None:
            unknown["free"] = NO_ANSWER
        in_pools = sum(each.nbytes for each in self.buffers if each.pool)
        if self.allocator:
            parts = self.allocator.breakdown(
                at for each in self.buffers if not each.pool for at in each.addresses
            )
        else:
            found = self.live - in_pools
            parts = {"live": min(usage.used, found), "unattributed": max(0, usage.used - found)}
            reason = "the cudaMallocAsync backend keeps no snapshot"
            unknown.update(dict.fromkeys(("cached", "fragmented", "workspace"), reason))
        parts["live"] += in_pools
        rest = None if view.own is None else max(0, view.own - usage.reserved - in_pools)
        outside = cuda.outside(self.name) if view.own is None else None
        if pools := wording.listing(
            sorted({*_libraries_with_pools(), *(each.pool for each in self.buffers)} - {""})
        ):
            unknown.setdefault("context", f"the driver does not tell it from the pool of {pools}")
        return Device(
            self.name,
            limit=cuda.limit(self.name),
            used=view.own,
            free=free,
            context=None if pools else rest,
            libraries=rest if pools else None,
            other_processes=view.others,
            outside=outside and max(0, outside - in_pools),
            unknown=ByName(unknown),
            **parts,
        )

    def cache_findings(self, device: Device, threshold: int, holder_at: HolderAt) -> Iterable[Finding]:
        yield from self._spill(device)
        if self.allocator:
            yield from self.allocator.findings(device, threshold, holder_at, self.prevent_fragmentation)

    def _spill(self, device: Device) -> Iterator[Finding]:
        """The Windows driver moves what does not fit into RAM, and tells nobody."""
        cuda, limit = Cuda(), device.limit
        reserved = cuda.usage()[self.name].reserved
        if not limit or not (reserved > limit or settings.has_windows_driver()):
            return
        unclaimed, headroom = cuda.unclaimed(self.name), int(thresholds.SPILL_HEADROOM * limit)
        if unclaimed is None or unclaimed >= headroom or reserved < headroom:
            return
        summary = (
            f"PyTorch has reserved {wording.size(reserved)} on a GPU of {wording.size(limit)}, now full. "
            "The driver has likely moved some of it to RAM. That gives no error, and makes a run far slower."
        )
        advice = (
            "Free at least this much, or use a smaller batch. To get an error instead, choose "
            '"Prefer No Sysmem Fallback" in the NVIDIA Control Panel, or call '
            "`torch.cuda.set_per_process_memory_fraction(0.9)`."
        )
        short_by = max(0, reserved - limit) + headroom - unclaimed
        yield Finding("spill", "suspect", self.name, short_by, (), None, summary, advice, _about=True)

    def would_return(self, freed: Sequence[Extent], allocated: int = 0) -> int | None:
        if allocated or not self.allocator:  # Where new tensors will land is the allocator's choice.
            return None
        return self.allocator.cached(at for each in freed if not each.pool for at in each.addresses)

    def limit_other_libraries(self) -> str:
        return " ".join(advice for module, advice in _OTHER_LIBRARIES.items() if module in sys.modules)

    def pinning_blocks(self) -> dict[int, int] | None:
        if not self.allocator:
            return None
        emptiest = self.allocator.emptiest()
        return {block.address: stuck for stuck, segment in emptiest for block in segment.blocks}

    def replay(self) -> Callable[[Iterable[Event], int], bool] | None:
        if not self.allocator or any(segment.page for segment in self.allocator.segments):
            return None
        return partial(replay.fits, self.allocator.releasing, settings.large_segment_size(self._settings))


def device_name(platform: str, index: int) -> str:
    """PyTorch's name for a device of another library's."""
    return f"{'cuda' if platform == 'gpu' else platform}:{index}"


def _libraries_with_pools() -> Iterator[str]:
    """Those that have started on the GPUs, each of which reserves most of them at once."""
    if "cuda" in (safe_access.loaded("jax._src.xla_bridge", "_backends") or ()):
        yield "JAX"
    context = safe_access.loaded("tensorflow.python.eager.context", "_context")
    if any("device:GPU" in name for name in safe_access.attribute(context, "_context_devices") or ()):
        yield "TensorFlow"


def _initialised_torch() -> Any:
    """The torch module if CUDA is in use."""
    return sys.modules["torch"] if Cuda().module() else None


def _pools_of(*class_names: str) -> set[tuple[int, ...]]:
    """The pools of the live objects of `CUDAGraph`, `MemPool` or both. It takes a pass over the heap."""
    cuda = sys.modules["torch"].cuda
    graph, found = cuda.CUDAGraph, set[tuple[int, ...]]()
    for obj in gc_queries.instances(safe_access.subclasses(*(getattr(cuda, name) for name in class_names))):
        with contextlib.suppress(RuntimeError):  # A graph that has captured nothing has no pool.
            if not safe_access.is_a(obj, graph):
                found.add(tuple(cuda.MemPool.id.__get__(obj)))
            else:  # In newer versions, a graph can hold several.
                found.update(map(tuple, graph.pools(obj) if hasattr(graph, "pools") else [graph.pool(obj)]))
    return found


def _finish_trace(torch: Any, words: Collection[str]) -> dict[str, tuple[int, bool]]:
    if not torch._C._cuda_isHistoryEnabled():
        return {}
    traces = torch.cuda.memory._snapshot()["device_traces"]
    # Stacks in the events mean that the tracked code started its own recording. Leave that running.
    has_stacks = any(event.get("frames") for trace in traces for event in trace[-10:])
    if has_stacks or "_record_memory_history" in words:
        return {}
    torch.cuda.memory._record_memory_history(None)
    return {f"cuda:{index}": (_drop_from_peak(t), len(t) < _MOST_EVENTS) for index, t in enumerate(traces)}


def _drop_from_peak(events: list[dict[str, Any]]) -> int:
    # The events are replayed backwards, because a full history loses the oldest ones.
    steps = (-_SIGNS.get(e["action"], 0) * -(-e.get("size", 0) // ROUNDING) for e in reversed(events))
    return ROUNDING * max(accumulate(steps, initial=0))
