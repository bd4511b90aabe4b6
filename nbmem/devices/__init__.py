"""Where memory is, in numbers: RAM and each kind of accelerator. Nothing here looks at a user's object.

Each kind of device has one `Backend`, which is listed in `registry`. `Backend.usage` is the one reading of
how much is in use now, and is cheap enough to sample. A `Ledger` is the slower, full account of one device
for a report: it splits the device's total by the buffers that a snapshot found there.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from nbmem import records
from nbmem.heap import WORKERS, Extent
from nbmem.records import ByName, Device, Finding
from nbmem.wording import parse_size

HolderAt = Callable[[int, int], str | None]  # From an address and a size to the path of a buffer in there.
# It takes the attribute names that the tracked code mentions. For each device, it returns how far above the
# present level the peak was, and whether that is exact.
PeakReader = Callable[[Collection[str]], dict[str, tuple[int, bool]]]
Event = tuple[Hashable, int | None]  # an allocation of so many bytes, or with None its release


class Usage(NamedTuple):
    used: int  # A cell's change and peak are measured by this.
    # The highest that `used` has been, if the device counts that. It is only read: the user may rely on it.
    peak: int | None
    reserved: int  # What the process has taken from the system or the driver, caches included.
    allocated: int | None = None  # A finer `used`, which falls whenever something is freed.
    ever: int | None = None  # All allocations so far, added up. Only where the user can reset `peak`.


class InRam(NamedTuple):
    """What an accelerator takes of this process's RAM, beside tensors on the CPU. See `Device`."""

    accelerators: int = 0
    pinned_cache: int = 0


class KnownCause(NamedTuple):
    """A cause that the error itself points to, so that no other is looked for."""

    name: str
    summary: str
    advice: str
    headline: str = ""  # It replaces "Out of RAM" where that would be a guess, or wrong.


class FailedAllocation(NamedTuple):
    """What an out-of-memory error says. The figures after `nbytes` are from the moment of failure."""

    device: str
    nbytes: int | None = None
    free: int | None = None
    allocated: int | None = None
    unallocated: int | None = None  # This much was reserved and free, but fragmented.
    is_guard_stop: bool = False
    cap: int | None = None  # a limit on this process alone, if that is what the request ran into
    cause: KnownCause | None = None


class Share(NamedTuple):
    """One process's part of a device. What the system hides is None."""

    device: str
    key: str  # It is the same in every process, which the device's name may not be.
    total: int | None  # the device's size
    pid: int | None
    nbytes: int | None
    is_local: bool = True  # If False, `pid` is from outside this container, and may be reused inside it.


class Ledger:
    """One device at the moment of a snapshot. By default, only the buffers on it are known."""

    prevent_fragmentation = ""
    imported = 0  # what the interpreter and imports have allocated here, which only the history knows

    def __init__(self, name: str, buffers: Sequence[Extent]) -> None:
        self.name, self.buffers = name, buffers
        self.live = sum(buffer.nbytes for buffer in buffers if buffer.pool != WORKERS)

    def breakdown(self) -> Device:
        reasons = dict.fromkeys(("limit", "used", "free"), "nbmem only counts the buffers on this device")
        return Device(self.name, live=self.live, unknown=ByName(reasons))

    def cache_findings(self, device: Device, threshold: int, holder_at: HolderAt) -> Iterable[Finding]:
        """Those that are about no holder, such as what the allocator keeps. `device` is the `breakdown`."""
        return ()

    def would_return(self, freed: Sequence[Extent], allocated: int = 0) -> int | None:
        """What the system gets back if a cleanup frees buffers, allocates bytes and releases the cache."""
        return None

    def limit_other_libraries(self) -> str:
        """Advice on the imported libraries that take memory on this device beside PyTorch, if any."""
        return ""

    def pinning_blocks(self) -> dict[int, int] | None:
        """By the address of a small buffer, the free bytes that it keeps from being returned."""
        return None

    def replay(self) -> Callable[[Iterable[Event], int], bool] | None:
        """A model of the allocator as it is now. It tells whether the events fit in so many more bytes."""
        return None


class Backend:
    """Only `usage` is required. No method may import a library, or start a device that is not in use."""

    cache_kinds: tuple[str, ...] = ()  # The kinds of its ledgers' findings.

    def usage(self, precise: bool = False) -> dict[str, Usage]:
        """By name, for each device that this process uses. Only `precise` may be slow to get `allocated`."""
        raise NotImplementedError

    def ledger(self, name: str, buffers: Sequence[Extent]) -> Ledger:
        return Ledger(name, buffers)

    def limit(self, name: str) -> int | None:
        """The device's size. It may be called from any thread."""
        return None

    def free(self, name: str) -> int | None:
        """What the process can still take, with other processes and limits allowed for. Not its own cache."""
        return None

    def room(self, name: str) -> int | None:
        """How much more fits on the device, the cache included."""
        free, usage = self.free(name), self.usage()[name]
        return None if free is None else free + usage.reserved - usage.used

    def note_in_use(self, name: str) -> None:
        """A buffer was seen on this device, which may be another backend's."""

    def in_ram(self) -> InRam:
        return InRam()

    def holds_unseen_pointers(self, name: str) -> str | None:
        """Something that has the addresses of unknown buffers on the device, so that none may move."""
        return None

    def neighbors(self) -> Iterable[Share]:
        """Each process's part of each device, in use by this process or not."""
        return ()

    def spare_cache(self) -> dict[str, int]:
        """By `Share.key`, about what `release_cache` would give back. It must be quick."""
        return {}

    def release_cache(self) -> str | None:
        """Give cached memory back. Returns a sentence if that failed."""
        return None

    def parse_oom(self, error: BaseException, text: str) -> FailedAllocation | None:
        """None unless this error, whose message is `text`, says that one of its devices ran out."""
        return None

    def trace_peaks(self) -> PeakReader | None:
        """Start recording allocations, if that is possible. The function that it returns ends that."""
        return None

    # The rest is for the trials of `%%memfit`.

    def freed_so_far(self, name: str) -> int:
        """A running total, whose growth during an operator is its scratch space. Zero if not counted."""
        return 0

    def most_for_a_sum(self, name: str) -> int | None:
        """The largest buffer that a sum over a large batch takes, if it takes one."""
        return None

    def save_random_state(self) -> list[Callable[[], object]]:
        """Functions that put back the present state of the devices' generators."""
        return []


def cache_finding(
    kind: str, device: str, nbytes: int, summary: str, advice: str, label: str, fix: str | None = None
) -> Finding:
    """A finding about a cache that `Backend.release_cache` gives back, which every cleanup calls."""
    action = records.Action(label, True)
    return Finding(kind, "cache", device, nbytes, (), None, summary, advice, True, action, fix=fix)


def amount_in(text: str, pattern: str) -> int | None:
    """The size that an error's message has in place of `{}` in `pattern`. PyTorch's GB is a GiB."""
    match = re.search(pattern.format(r"(\d+(?:\.\d*)?) ?([KMGTPE]i?B|bytes)"), text)
    if match is None:
        return None
    larger = {"P": 2**50, "E": 2**60}.get(match[2][0])
    return int(float(match[1]) * larger) if larger else parse_size(match[1] + match[2])
