"""NVIDIA's GPUs, as PyTorch's caching allocator and the driver see them.

PyTorch reserves segments from the driver, hands out blocks from them, and keeps freed blocks for reuse.
`allocator` works out from a snapshot of those what `empty_cache()` would return, and `nvml` gets what
nvidia-smi shows. Only calls that open no CUDA context are used.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

from nbmem import wording
from nbmem.devices import Backend, FailedAllocation, HolderAt, Ledger, PeakReader, Share, Usage, amount_in
from nbmem.devices.cuda import nvml
from nbmem.devices.cuda.allocator import DEFAULT_POOL, DEFAULT_WORKSPACE, ROUNDING, Allocator, parse_segment
from nbmem.heap import Extent, gc_queries, safe_access
from nbmem.records import ByName, Device, Finding

_OUT_OF_MEMORY = re.compile(
    r"CUDA out of memory|CUDA error: out of memory|CU\w+_STATUS_ALLOC_FAILED|Allocation on device"
)
_MOST_EVENTS = 100_000  # about 10 MB, and a quarter of a second to read
_OTHER_LIBRARIES = {
    "jax": "JAX takes 75% of a GPU unless it starts with `XLA_PYTHON_CLIENT_PREALLOCATE=false`.",
    "tensorflow": "TensorFlow takes all of a GPU unless it starts with `TF_FORCE_GPU_ALLOW_GROWTH=true`.",
    "cupy": "CuPy keeps what it has freed, until `cupy.get_default_memory_pool().free_all_blocks()`.",
}
_SIGNS = {"alloc": 1, "free_requested": -1}


class Cuda(Backend):
    cache_kinds = ("cuda-cache", "fragmentation")

    def usage(self, precise: bool = False) -> dict[str, Usage]:
        torch, found = _initialised_torch(), {}
        for index in range(torch.cuda.device_count() if torch else 0):
            if torch._C._cuda_hasPrimaryContext(index):
                try:
                    stats = torch.cuda.memory_stats_as_nested_dict(index)
                except RuntimeError:  # A plug-in allocator, such as RMM, keeps no statistics.
                    continue
                allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
                now = allocated["current"]
                found[f"cuda:{index}"] = Usage(now, allocated["peak"], reserved["current"], now)
        return found

    def ledger(self, name: str, buffers: Sequence[Extent]) -> Ledger:
        return CudaLedger(name, buffers)

    def limit(self, name: str) -> int:
        return int(_initialised_torch().cuda.get_device_properties(name).total_memory)

    def room(self, name: str) -> int | None:
        cuda, usage, index = _initialised_torch().cuda, self.usage()[name], int(name.removeprefix("cuda:"))
        share = getattr(cuda, "get_per_process_memory_fraction", lambda _: 1.0)(index)
        room = int(self.limit(name) * share) - usage.used
        with contextlib.suppress(RuntimeError):  # After a device-side assert, the driver does not answer.
            room = min(room, cuda.mem_get_info(index)[0] + usage.reserved - usage.used)
        return room

    def holds_unseen_pointers(self, name: str) -> str | None:
        return "a captured CUDA graph" if _pools_of("_CUDAGraph") else None

    def neighbors(self) -> Iterable[Share]:
        torch, usage = _initialised_torch(), self.usage()
        names = (f"cuda:{index}" for index in range(torch.cuda.device_count() if torch else 0))
        by_uuid = {_uuid(name): name for name in names}
        reserved = {_uuid(name): each.reserved for name, each in usage.items()}
        return nvml.shares(by_uuid if torch else None, reserved)

    def spare_cache(self) -> dict[str, int]:
        found = {}
        for name, usage in self.usage().items():
            stats = _initialised_torch().cuda.memory_stats_as_nested_dict(name)
            pinned = stats["inactive_split_bytes"]["all"]["current"]
            found[_uuid(name)] = max(0, usage.reserved - usage.used - pinned)
        return found

    def release_cache(self) -> str | None:
        if torch := _initialised_torch():
            try:
                torch.cuda.empty_cache()
            except RuntimeError as error:
                problem = str(error).partition("\n")[0]
                return f"The CUDA cache could not be emptied ({problem}). Only a restart clears that."
            with contextlib.suppress(AttributeError, RuntimeError):
                torch._C._host_emptyCache()  # This one is for pinned RAM.
        return None

    def parse_oom(self, error: BaseException, text: str) -> FailedAllocation | None:
        if not (safe_access.is_a(error, RuntimeError) and _OUT_OF_MEMORY.search(text)):
            return None
        if not self.usage():  # There may have been no room even for a context.
            return FailedAllocation("cuda:0")
        index = re.search(r"GPU (\d+)", text)
        free, allowed = amount_in(text, "of which {} is free"), amount_in(text, "{} allowed")
        allocated = amount_in(text, "{} is allocated by PyTorch")
        unallocated = amount_in(text, "{} is reserved by PyTorch but unallocated")
        if free is not None and allowed is not None:  # The user has called `set_per_process_memory_fraction`.
            free = max(0, min(free, allowed - (allocated or 0) - (unallocated or 0)))
        device = f"cuda:{index[1] if index else _initialised_torch().cuda.current_device()}"
        nbytes = amount_in(text, r"(?:Tried to allocate|Requested\s*:) {}")
        return FailedAllocation(device, nbytes, free, allocated, unallocated)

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
    prevent_fragmentation = (
        "To prevent it, start the kernel with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
    )

    @cached_property
    def allocator(self) -> Allocator | None:
        """Only PyTorch's native allocator keeps a snapshot."""
        torch, index = _initialised_torch(), int(self.name.removeprefix("cuda:"))
        if torch.cuda.get_allocator_backend() != "native":
            return None
        try:
            raw = torch.cuda.memory_snapshot(include_traces=False)  # Traces make it 100 times slower.
        except TypeError:
            raw = torch.cuda.memory_snapshot()
        segments = [segment for segment in map(parse_segment, raw) if segment.device == index]
        has_pools = any(segment.pool != DEFAULT_POOL for segment in segments)
        return Allocator(segments, _pools_in_use() if has_pools else (), _workspace_sizes(torch, index))

    def breakdown(self) -> Device:
        usage = Cuda().usage()[self.name]
        view = nvml.read_driver(_uuid(self.name), usage.reserved)
        from_driver = ("used", "context", "other_processes")
        unknown = dict.fromkeys(from_driver, view.reason) if view.own is None else {}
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
        if pools := wording.listing(
            sorted({*_libraries_with_pools(), *(each.pool for each in self.buffers)} - {""})
        ):
            unknown.setdefault("context", f"the driver does not tell it from the pool of {pools}")
        return Device(
            self.name,
            limit=Cuda().limit(self.name),
            used=view.own,
            context=None if pools else rest,
            libraries=rest if pools else None,
            other_processes=view.others,
            unknown=ByName(unknown),
            **parts,
        )

    def cache_findings(self, device: Device, threshold: int, holder_at: HolderAt) -> Iterable[Finding]:
        return self.allocator.findings(device, threshold, holder_at) if self.allocator else ()

    def would_return(self, freed: Sequence[Extent], allocated: int = 0) -> int | None:
        if allocated or not self.allocator:  # Where new tensors will land is the allocator's choice.
            return None
        return self.allocator.cached(buffer.address for buffer in freed if not buffer.pool)

    def limit_other_libraries(self) -> str:
        return " ".join(advice for module, advice in _OTHER_LIBRARIES.items() if module in sys.modules)

    def pinning_blocks(self) -> dict[int, int] | None:
        if not self.allocator:
            return None
        emptiest = self.allocator.emptiest()
        return {block.address: stuck for stuck, segment in emptiest for block in segment.blocks}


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
    """The torch module if CUDA is in use. Asking `is_available()` would freeze CUDA_VISIBLE_DEVICES."""
    torch = sys.modules.get("torch")
    # These attributes are absent while torch is being imported.
    is_initialized = getattr(getattr(torch, "cuda", None), "is_initialized", None)
    return torch if is_initialized and is_initialized() else None


def _uuid(name: str) -> str:
    """Empty if this PyTorch does not tell."""
    return str(getattr(_initialised_torch().cuda.get_device_properties(name), "uuid", ""))


def _workspace_sizes(torch: Any, index: int) -> set[int]:
    getters = ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")
    sizes = {getattr(torch._C, name)() for name in getters if hasattr(torch._C, name)}
    hopper = torch.cuda.get_device_properties(index).major == 9
    return sizes or {32 * 2**20 if hopper else DEFAULT_WORKSPACE}


def _pools_of(*class_names: str) -> set[tuple[int, ...]]:
    """The pools of the live objects of `_CUDAGraph`, `_MemPool` or both. It takes a pass over the heap."""
    bases = {name: safe_access.loaded("torch._C", name) for name in ("_CUDAGraph", "_MemPool")}
    graph, pool = bases.values()
    classes = [each for name in class_names if bases[name] for each in type.__subclasses__(bases[name])]
    found = set()
    for obj in gc_queries.instances(safe_access.subclasses(*classes)):
        with contextlib.suppress(RuntimeError):  # A graph that has captured nothing has no pool.
            found.add(tuple(graph.pool(obj) if safe_access.is_a(obj, graph) else pool.id.__get__(obj)))
    return found


def _pools_in_use() -> set[tuple[int, ...]]:
    """The private pools of the CUDA graphs and `MemPool` objects that are alive."""
    return _pools_of("_CUDAGraph", "_MemPool") - {DEFAULT_POOL}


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
