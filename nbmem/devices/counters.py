"""What PyTorch's own counters tell of an accelerator, with no snapshot and no tool of the vendor's."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from nbmem import thresholds
from nbmem.devices import (
    Backend,
    FailedAllocation,
    HolderAt,
    Ledger,
    Share,
    Usage,
    amount_in,
    cache_finding,
)
from nbmem.heap import Extent, safe_access
from nbmem.records import ByName, Device, Finding

NO_ANSWER = "the driver did not answer"


def ask(module: Any, function: str, *arguments: object) -> Any:
    """None if this PyTorch lacks the function, or if the call fails, as after a device-side assert."""
    try:
        return getattr(module, function)(*arguments)
    except (AttributeError, RuntimeError):
        return None


class Accelerator(Backend):
    """One that has a module in PyTorch, such as `torch.mps`."""

    kind = ""  # the name of that module, and the start of each device's name
    cache_kinds: tuple[str, ...] = ("device-cache",)

    def __init__(self) -> None:
        self._unreleased: dict[str, int] = {}  # by device, the cache that the last release left

    def module(self) -> Any:
        """None unless the user has started the device."""
        raise NotImplementedError

    def ledger(self, name: str, buffers: Sequence[Extent]) -> Ledger:
        return CountersLedger(name, buffers, self)

    def outside(self, name: str) -> int | None:
        """All that is taken of the device, other than what PyTorch has reserved for this process."""
        return None

    def release_cache(self) -> str | None:
        try:
            if module := self.module():
                module.empty_cache()
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
            return (
                f"The {self.kind.upper()} cache could not be emptied ({problem}). Only a restart clears that."
            )
        self._unreleased = {name: each.reserved - each.used for name, each in self.usage().items()}
        return None

    def releasable(self, name: str, cached: int) -> int:
        """At most how much of it `release_cache` gives back. On MPS, one tensor can keep a heap of 1 GiB."""
        self._unreleased[name] = min(cached, self._unreleased.get(name, 0))
        return cached - self._unreleased[name]


class CudaLike(Accelerator):
    """One whose module has the functions of `torch.cuda`, and whose allocator words its errors alike."""

    errors: re.Pattern[str]  # It matches the messages that say that such a device ran out.

    def module(self) -> Any:
        """Asking `is_available()` would freeze the choice of visible devices."""
        module = getattr(sys.modules.get("torch"), self.kind, None)  # It is absent while torch is imported.
        return module if ask(module, "is_initialized") else None

    def is_in_use(self, index: int) -> bool:
        """Reading the statistics starts nothing, and they tell whether anything was ever asked for."""
        stats = self._statistics(index)
        return bool(stats and (any(stats["reserved_bytes"]["all"].values()) or stats.get("num_ooms")))

    def _statistics(self, device: int | str) -> Any:
        """None for a plug-in allocator, such as RMM."""
        return ask(self.module(), "memory_stats_as_nested_dict", device)

    def usage(self, precise: bool = False) -> dict[str, Usage]:
        module, found = self.module(), {}
        for index in range(module.device_count() if module else 0):
            if self.is_in_use(index) and (stats := self._statistics(index)):
                allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
                now, ever = allocated["current"], allocated["allocated"]
                found[f"{self.kind}:{index}"] = Usage(now, allocated["peak"], reserved["current"], now, ever)
        return found

    def limit(self, name: str) -> int | None:
        properties = ask(self.module(), "get_device_properties", name)
        return properties and int(properties.total_memory)

    def unclaimed(self, name: str) -> int | None:
        """What no process has."""
        figures = ask(self.module(), "mem_get_info", index_of(name))
        return figures and int(figures[0])

    def free(self, name: str) -> int | None:
        unclaimed, limit = self.unclaimed(name), self.limit(name)
        if unclaimed is None or limit is None:
            return None
        share = ask(self.module(), "get_per_process_memory_fraction", index_of(name))
        allowed = limit if share is None else int(limit * share)
        return max(0, min(unclaimed, allowed - self.usage()[name].reserved))

    def outside(self, name: str) -> int | None:
        unclaimed, limit = self.unclaimed(name), self.limit(name)
        if unclaimed is None or limit is None:
            return None
        return max(0, limit - unclaimed - self.usage()[name].reserved)

    def key(self, name: str) -> str:
        """See `Share.key`. It is empty if this PyTorch does not tell."""
        return str(getattr(ask(self.module(), "get_device_properties", name), "uuid", ""))

    def neighbors(self) -> Iterable[Share]:
        """PyTorch only tells how much all processes have together."""
        for name in self.usage():
            unclaimed, limit = self.unclaimed(name), self.limit(name)
            if unclaimed is not None and limit is not None:
                yield Share(name, self.key(name), limit, None, limit - unclaimed)

    def spare_cache(self) -> dict[str, int]:
        found = {}
        for name, usage in self.usage().items():
            split = self._statistics(name).get("inactive_split_bytes", {}).get("all", {}).get("current", 0)
            found[self.key(name)] = max(0, usage.reserved - usage.used - split)
        return found

    def freed_so_far(self, name: str) -> int:
        return int((self._statistics(name) or {}).get("requested_bytes", {}).get("all", {}).get("freed", 0))

    def save_random_state(self) -> list[Callable[[], object]]:
        generators = module.default_generators if (module := self.module()) else ()
        return [partial(each.set_state, each.get_state()) for each in generators]

    def parse_oom(self, error: BaseException, text: str) -> FailedAllocation | None:
        if not (safe_access.is_a(error, RuntimeError) and self.errors.search(text)):
            return None
        index = re.search(r"GPU (\d+)", text)
        free, allowed = amount_in(text, "of which {} is free"), amount_in(text, "{} allowed")
        allocated = amount_in(text, "{} is allocated by PyTorch")
        unallocated = amount_in(text, "{} is reserved by PyTorch but unallocated")
        cap = None
        if free is not None and allowed is not None:  # The user has called `set_per_process_memory_fraction`.
            under_cap = max(0, allowed - (allocated or 0) - (unallocated or 0))
            free, cap = min(free, under_cap), allowed if under_cap < free else None
        # There may have been no room even to start the device.
        device = f"{self.kind}:{index[1] if index else ask(self.module(), 'current_device') or 0}"
        nbytes = amount_in(text, r"(?:Tried to allocate|Requested(?: size)?\s*:) {}")
        return FailedAllocation(device, nbytes, free, allocated, unallocated, cap=cap)


class CountersLedger(Ledger):
    """With no snapshot, the cache cannot be told from the gaps between tensors, so it is an upper bound."""

    def __init__(self, name: str, buffers: Sequence[Extent], backend: Accelerator) -> None:
        super().__init__(name, buffers)
        self.backend = backend

    def breakdown(self) -> Device:
        backend, name = self.backend, self.name
        if (usage := backend.usage().get(name)) is None:
            return super().breakdown()
        limit, free, live = backend.limit(name), backend.free(name), min(self.live, usage.used)
        unknown = {field: NO_ANSWER for field, value in (("limit", limit), ("free", free)) if value is None}
        unknown["fragmented"] = "PyTorch does not tell it from the cache on this device"
        return Device(
            name,
            limit=limit,
            used=usage.reserved,
            free=free,
            live=live,
            unattributed=usage.used - live,
            cached=max(0, usage.reserved - usage.used),
            outside=backend.outside(name),
            unknown=ByName(unknown),
        )

    def cache_findings(self, device: Device, threshold: int, holder_at: HolderAt) -> Iterable[Finding]:
        nbytes = self.backend.releasable(self.name, device.cached or 0)
        if nbytes >= max(threshold, thresholds.NOTICEABLE_CACHE):
            call = f"torch.{self.backend.kind}.empty_cache()"
            summary = "No tensor uses this. PyTorch keeps it for reuse, and can give back up to this much."
            advice = f"Only if something else needs it, run `{call}`."
            label, fix = f"Empty the {self.backend.kind.upper()} cache", f"import torch; {call}"
            yield cache_finding("device-cache", self.name, nbytes, summary, advice, label, fix)


def index_of(name: str) -> int:
    return int(name.partition(":")[2])
