"""Results: frozen, picklable plain data that hold no user object. Sizes are bytes, or None where unknown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbmem.readings import DISPLAY_ONLY, ByName, Cell, Record, Result, Worker, plain

CPU_FIELDS = ("limit", "used", "live", "cached", "mapped", "workers", "unattributed")
CUDA_FIELDS = (
    *("limit", "used", "live", "cached", "fragmented", "workspace", "unattributed"),
    *("context", "other_processes"),
)


@dataclass(frozen=True)
class Device(Record):
    """Where one device's memory is. `unknown` gives the reason for each field that is None."""

    name: str
    limit: int | None = None
    used: int | None = None
    live: int | None = None
    cached: int | None = None
    mapped: int | None = None
    workers: int | None = None
    fragmented: int | None = None
    workspace: int | None = None
    unattributed: int | None = None
    context: int | None = None
    other_processes: int | None = None
    unknown: ByName[str] = field(default_factory=ByName)

    def to_dict(self) -> dict[str, Any]:
        by_type = {"cpu": CPU_FIELDS, "cuda": CUDA_FIELDS}
        names = by_type.get(self.name.partition(":")[0], ("limit", "used", "live"))
        return {name: getattr(self, name) for name in names}


class Fingerprint(NamedTuple):
    """The memory and the places that a finding or a holder was about when it was shown."""

    serials: frozenset[int]  # of its buffers; see `Births`
    buffers: int  # how many there were: a report gives one serial to a whole crowd
    places: frozenset[str]

    def covers(self, later: Fingerprint) -> bool:
        """Whether `later` is about nothing that this did not show."""
        unseen = later.buffers - len(later.serials & self.serials)
        return unseen <= self.buffers - len(self.serials) and later.places <= self.places


@dataclass(frozen=True)
class Holder(Record):
    """A name or hidden place, on one device. `at_least` marks a `retained` that may be too low."""

    name: str
    device: str
    retained: int
    reachable: int
    cell: int | None
    description: str = ""
    at_least: bool = False
    _made_in: str = field(default="", metadata=DISPLAY_ONLY)
    _mapped: int = field(default=0, metadata=DISPLAY_ONLY)
    _shared_with: tuple[str, ...] = field(default=(), metadata=DISPLAY_ONLY)
    _type: str = field(default="", metadata=DISPLAY_ONLY)
    _used_in: int | None = field(default=None, metadata=DISPLAY_ONLY)
    _is_weighed: bool = field(default=True, metadata=DISPLAY_ONLY, kw_only=True)
    # Changes when the name gets a new value. None for a holder that cleanup cannot remove.
    _binding: tuple[int, int] | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)
    _shown: Fingerprint | None = field(default=None, metadata=DISPLAY_ONLY, compare=False, repr=False)


@dataclass(frozen=True)
class Layer(Record):
    """A module with all that is inside it. `activations` are those that it saved for backward."""

    name: str
    type: str
    parameters: int
    gradients: int
    activations: int


@dataclass(frozen=True)
class Action(Record):
    label: str
    lossless: bool


@dataclass(frozen=True, repr=False)
class Finding(Result):
    """One cause of held memory on one device. `bytes` is what following the advice would free."""

    kind: str
    verdict: str
    device: str
    bytes: int
    paths: tuple[str, ...]
    cell: int | None
    summary: str
    advice: str
    safe: bool = False
    action: Action | None = None
    projected: int | None = None
    number: int = 0
    _buffers: int = field(default=0, metadata=DISPLAY_ONLY)
    _subject: str = field(default="", metadata=DISPLAY_ONLY)
    _stale: bool = field(default=False, metadata=DISPLAY_ONLY)  # about a stale model or optimizer
    _shown: Fingerprint | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)
    _oldest: int | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)  # a buffer's serial

    @property
    def _identity(self) -> tuple[str, str, int | None]:
        """Stays the same from one report to the next, for as long as it is about the same memory."""
        return self.kind, self._subject, self._oldest


@dataclass(frozen=True, repr=False)
class Report(Result):
    """Where all memory is."""

    devices: ByName[Device]
    holders: tuple[Holder, ...]
    findings: tuple[Finding, ...]
    workers: tuple[Worker, ...] = ()
    notes: tuple[str, ...] = ()
    partial: bool = False  # the walk ran past its budget
    _from_file: bool = field(default=False, metadata=DISPLAY_ONLY)

    def to_dict(self) -> dict[str, Any]:
        unknown = {name: dict(device.unknown) for name, device in self.devices.items() if device.unknown}
        return {"schema": 1, **super().to_dict(), "unknown": unknown}


@dataclass(frozen=True)
class HoldingPath(Record):
    """One way to an object's memory. `frees` is what dropping `holder` alone would free, by device."""

    path: str
    holder: str
    frees: ByName[int]
    shares_only: bool = False  # it leads to some of the object's buffers, not to the object


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """Who holds an object. `together` is how much of its `size` dropping every holder would free."""

    subject: str
    size: ByName[int]
    paths: tuple[HoldingPath, ...]
    together: ByName[int]
    note: str = ""


class Cells(Result, tuple[Cell, ...]):
    """One record for each cell run, oldest first."""

    def to_dict(self) -> dict[str, Any]:
        return {"cells": [cell.to_dict() for cell in self]}


@dataclass(frozen=True)
class SourceLine(Record):
    """`change` is summed over its `hits`, and `peak` is the highest of them. Both are by device."""

    function: str  # empty for the tracked code itself
    number: int
    source: str
    hits: int
    change: ByName[int]
    peak: ByName[int]


@dataclass(frozen=True)
class Repeats(Record):
    """What each run `kept`. If it leaks, `growth` is by device and run, and `steady_after` is None."""

    kept: tuple[ByName[int], ...]
    growth: ByName[int]
    into: tuple[str, ...]
    steady_after: int | None


@dataclass(frozen=True, repr=False)
class Tracked(Result):
    """A tracked run. The sizes of `survivors` count only the buffers that the run made."""

    run: Cell
    survivors: tuple[Holder, ...]
    findings: tuple[Finding, ...]
    modules: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()
    lines: tuple[SourceLine, ...] = ()
    repeats: Repeats | None = None
    removed: Cleanup | None = None  # by a scope
    _is_partial: bool = field(default=False, metadata=DISPLAY_ONLY)


@dataclass(frozen=True, repr=False)
class Cleanup(Result):
    """`predicted` and `freed` are buffer bytes; `returned` went back to the driver or the system."""

    steps: tuple[str, ...]
    predicted: ByName[int]
    freed: ByName[int]
    returned: ByName[int]
    predicted_returned: ByName[int | None]
    notes: tuple[str, ...] = ()
    saved: int | None = None  # bytes written for undo; None if there is nothing to undo
    dry_run: bool = False
    _is_partial: bool = field(default=False, metadata=DISPLAY_ONLY)  # then `freed` may be too low


@dataclass(frozen=True, repr=False)
class Undo(Result):
    """What came back. `remaining` counts the earlier cleanups that can still be undone."""

    restored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    remaining: int = 0


@dataclass(frozen=True, repr=False)
class Crash(Result):
    """How an earlier kernel ended. `climb` is (seconds into its last cell, bytes counted against `limit`)."""

    time: float
    cell: int | None
    source: str
    was_running: bool
    limit: int
    limit_name: str
    climb: tuple[tuple[float, int], ...]
    holders: tuple[tuple[str, int], ...]
    ran_out: bool


@dataclass(frozen=True, repr=False)
class OutOfMemory(Result):
    """Why an allocation failed. `findings` are those that `advice` refers to."""

    device: Device
    requested: int | None
    cause: str  # "stale", "fragmentation", "other-process" or "too-large"
    summary: str
    advice: str
    findings: tuple[Finding, ...]
    holders: tuple[Holder, ...]
    modules: tuple[Layer, ...]
    workers: tuple[Worker, ...]
    _in_traceback: int = field(default=0, metadata=DISPLAY_ONLY)


ROLES = ("weights", "gradients", "optimizer_state", "activations", "other")


class Formula(NamedTuple):
    """Memory at one moment of a training step."""

    terms: tuple[tuple[float, float, float], ...]  # for each of ROLES: bytes = a + b n + c n²
    scratch: tuple[float, int] = (0, 0)  # more activations: so much a sample, up to a cap

    def at(self, n: int) -> list[int]:
        sizes = [max(0, round(a + b * n + c * n * n)) for a, b, c in self.terms]
        sizes[ROLES.index("activations")] += round(min(self.scratch[0] * n, self.scratch[1]))
        return sizes


@dataclass(frozen=True, repr=False)
class Fit(Result):
    """The largest `batch_size` that fits in `room` with a margin, and its peak `split` by role."""

    name: str
    device: str
    batch_size: int
    room: int
    trials: tuple[int, ...]
    split: ByName[int]
    notes: tuple[str, ...]
    _formulas: tuple[Formula, ...] = field(default=(), metadata=DISPLAY_ONLY)

    def split_for(self, batch_size: int) -> ByName[int]:
        """Bytes by role, at the moment of the peak."""
        moments = (each.at(batch_size) for each in self._formulas)
        return ByName(dict(zip(ROLES, max(moments, key=sum), strict=True)))

    def peak_for(self, batch_size: int) -> int:
        return sum(self.split_for(batch_size).values())

    @property
    def curve(self) -> tuple[tuple[int, int], ...]:
        """(size, peak) for the powers of two around the answer, and the answer."""
        bits = self.batch_size.bit_length()
        sizes = {self.batch_size, *(2**power for power in range(max(0, bits - 5), bits + 2))}
        return tuple((each, self.peak_for(each)) for each in sorted(sizes))

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "peak": self.peak_for(self.batch_size), "curve": plain(self.curve)}
