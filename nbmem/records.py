"""Results: frozen, picklable plain data that hold no user object. Sizes are bytes, or None where unknown."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nbmem import blocks
from nbmem.errors import NbmemError

Value = TypeVar("Value")
DISPLAY_ONLY = {"display_only": True}  # marks the fields that `to_dict` leaves out
NO_NAME = "<no name>"  # stands for outputs, tracebacks and whatever else holds memory unnamed
ROLES = ("weights", "gradients", "optimizer_state", "activations", "other")


class ByName(Mapping[str, Value]):
    """A read-only dict."""

    def __init__(self, items: Mapping[str, Value] | None = None) -> None:
        self._items = dict(items or {})

    def __getitem__(self, name: str) -> Value:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)


def _json_ready(value: Any) -> Any:
    if isinstance(value, Record):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _json_ready(item) for key, item in value.items()}
    return [_json_ready(item) for item in value] if isinstance(value, tuple) else value


class Record:
    def to_dict(self) -> dict[str, Any]:
        """The same data, ready for `json.dumps`."""
        assert is_dataclass(self)
        return {f.name: _json_ready(getattr(self, f.name)) for f in fields(self) if not f.metadata}


class Result(Record):
    """A record that displays itself."""

    def __repr__(self) -> str:
        return blocks.as_text(blocks.layout(self))

    def __str__(self) -> str:
        self._note_shown()
        return repr(self)

    def _note_shown(self) -> None:
        """It is being printed or displayed, so its findings' numbers are now those on the user's screen."""
        for finding in getattr(self, "findings", ()):
            finding._note_shown()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return blocks.as_html(blocks.layout(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as `.json`, or as one self-contained `.html` file."""
        file = Path(path).expanduser()
        if file.suffix.lower() == ".json":
            text = json.dumps(self.to_dict(), indent=1)
        elif file.suffix.lower() in (".html", ".htm"):
            text = blocks.as_page(blocks.layout(self))
        else:
            raise NbmemError(f"nbmem does not save a file like {path}. End its name in .html or .json.")
        try:
            file.write_text(text + "\n", encoding="utf-8", errors="replace")
        except OSError as error:
            raise NbmemError(f"Cannot write {path} ({error.strerror}). Choose another place.") from None


class ShownFindings:
    """The findings that a session showed last, so that `%memclean 2` means the 2 on the user's screen."""

    def __init__(self) -> None:
        self.by_number: dict[int, Finding] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ShownFindings, ()  # A pickled result does not take its session along.

    def get(self, number: int) -> Finding:
        if number not in self.by_number:
            raise NbmemError(f"No finding {number} has been shown. Run %memreport to list the findings.")
        return self.by_number[number]

    def add(self, finding: Finding) -> int:
        """The number to show for one more finding. The numbers on the screen keep their meaning."""
        for number, old in self.by_number.items():
            is_same = (old._identity, old.device) == (finding._identity, finding.device)
            if is_same and old._shown and finding._shown and old._shown.covers(finding._shown):
                return number
        number = max(self.by_number, default=0) + 1
        self.by_number[number] = replace(finding, number=number)
        return number


@dataclass(frozen=True)
class Worker(Record):
    """A child process. `growth` is since it was first measured, and None if that was just now."""

    pid: int
    name: str
    private: int
    growth: int | None


@dataclass(frozen=True)
class Neighbor(Record):
    """A process's part of a device. What is hidden is None, as are the last two unless it runs nbmem."""

    pid: int | None
    user: str | None
    command: str | None  # the program's name, without its arguments
    notebook: str | None
    device: str
    bytes: int | None
    cached: int | None = None  # about how much of that a cleanup there would give back at no cost
    idle: float | None = None  # seconds since its last cell


@dataclass(frozen=True, repr=False)
class Top(Result):
    """Who uses each GPU, and the most RAM. `total` and `used` are by device."""

    neighbors: tuple[Neighbor, ...]
    total: ByName[int | None]
    used: ByName[int | None]
    _own_pid: int = field(default=0, metadata=DISPLAY_ONLY)


class CountedRam(NamedTuple):
    """A cell's RAM as limits count it. See `Device.counted`."""

    end: int
    peak: int
    is_peak_exact: bool


@dataclass(frozen=True, repr=False)
class Cell(Result):
    """One run. `change` and `peak` are by device, counted from the level at its `start`."""

    cell: int | None
    seconds: float
    start: ByName[int]
    change: ByName[int]
    peak: ByName[int]
    peak_at_least: tuple[str, ...] = ()  # devices whose peak was sampled, and may have been higher
    failed: bool = False
    source: str = ""  # the first line
    workers: int = 0  # the most private memory that child processes were seen to have
    # Bytes by (name, device) when it ended, for the largest names.
    _held: Mapping[tuple[str, str], int] = field(default_factory=dict, metadata=DISPLAY_ONLY, compare=False)
    _counted: CountedRam | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)


class Curve(NamedTuple):
    """How one cell's memory moved. Each point is (seconds since its start, bytes by device)."""

    cell: int | None
    points: tuple[tuple[float, Mapping[str, int]], ...]


def reserved_on(device: str) -> str:
    """The key under which a point of a `Curve` has what the allocator has reserved on a GPU."""
    return f"{device} reserved"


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
    counted: int | None = None  # RAM as limits count it: with workers and swap, without the pages of files
    swapped: int | None = None  # the part of `counted` that is in swap
    unwritten: int | None = None  # the part of `live` that has never been written, and so takes no RAM
    # In RAM, the interpreter and imports. On a GPU, the pools of other libraries together with the context.
    libraries: int | None = field(default=None, kw_only=True)
    # What the process can still take, with other processes and limits allowed for. Its cache comes on top.
    free: int | None = field(default=None, kw_only=True)
    # Where the driver hides sizes by process: the context, other libraries and other processes together.
    outside: int | None = field(default=None, kw_only=True)
    # The part of `workspace` that captured graphs and `MemPool` objects keep for themselves.
    private_pools: int | None = field(default=None, kw_only=True)
    pinned_cache: int | None = field(default=None, kw_only=True)  # page-locked RAM that is kept for reuse
    accelerators: int | None = field(default=None, kw_only=True)  # RAM that is also shown as a GPU's memory
    unknown: ByName[str] = field(default_factory=ByName)

    def to_dict(self) -> dict[str, Any]:
        """The fields that apply to a device are those with a value, or with a reason for having none."""
        values = {each.name: getattr(self, each.name) for each in fields(self)[1:-1]}
        applicable = {"limit", "used", "live", *self.unknown}
        return {name: value for name, value in values.items() if value is not None or name in applicable}


class Fingerprint(NamedTuple):
    """The memory and the places that a finding or a holder was about when it was shown."""

    serials: frozenset[int]  # of its buffers; see `Births`
    buffers: int  # how many there were: a report gives one serial to a whole batch
    places: frozenset[str]

    def covers(self, later: Fingerprint) -> bool:
        """Whether all the buffers and places of `later` were already in this one."""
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
    about: bool = field(default=False, kw_only=True)  # Its sizes are estimates.
    parked: str | None = field(default=None, kw_only=True)  # "ram" or "disk", if some of it is parked
    # The bytes that are parked in each place, such as "on disk".
    _parked_sizes: tuple[tuple[str, int], ...] = field(default=(), metadata=DISPLAY_ONLY, kw_only=True)
    _is_parkable: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)
    _made_in: str = field(default="", metadata=DISPLAY_ONLY)
    _mapped: int = field(default=0, metadata=DISPLAY_ONLY)
    _shared_with: tuple[str, ...] = field(default=(), metadata=DISPLAY_ONLY)
    _type: str = field(default="", metadata=DISPLAY_ONLY)
    _used_in: int | None = field(default=None, metadata=DISPLAY_ONLY)
    _is_weighed: bool = field(default=True, metadata=DISPLAY_ONLY, kw_only=True)
    # This changes when the name gets a new value. It is None for a holder that cleanup cannot remove.
    _binding: tuple[int, int] | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)
    _shown: Fingerprint | None = field(default=None, metadata=DISPLAY_ONLY, compare=False, repr=False)
    # In the panel, a model's row also stands for the optimizers and schedulers that train it.
    _with: tuple[Holder, ...] = field(default=(), metadata=DISPLAY_ONLY, kw_only=True, repr=False)
    # The row for those alone, if they have state to free.
    _training: Holder | None = field(default=None, metadata=DISPLAY_ONLY, kw_only=True, repr=False)

    @property
    def _names(self) -> list[str]:
        return [each.name for each in (self, *self._with)]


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
    """What a result remembers of an `actions.Action`. Pickles depend on this class's name."""

    label: str
    lossless: bool
    _kind: str = field(default="", metadata=DISPLAY_ONLY, compare=False, repr=False)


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
    fix: str | None = field(default=None, kw_only=True)  # Python that frees it when run as a cell
    _about: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)  # `bytes` is an estimate.
    _parkable: str = field(default="", metadata=DISPLAY_ONLY, kw_only=True)  # a name to park instead
    # Its `advice` leads up to `fix`, which is too long to be part of the sentence.
    _has_code_below: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)
    _is_training_bug: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)
    # `paths` as they are displayed, such as "last error > train() > batch".
    _readable_paths: tuple[str, ...] = field(default=(), metadata=DISPLAY_ONLY, kw_only=True)
    _buffers: int = field(default=0, metadata=DISPLAY_ONLY)
    _subject: str = field(default="", metadata=DISPLAY_ONLY)
    _stale: bool = field(default=False, metadata=DISPLAY_ONLY)  # about a stale model or optimizer
    _shown: Fingerprint | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)
    _oldest: int | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)  # a buffer's serial
    _other_actions: tuple[Action, ...] = field(default=(), metadata=DISPLAY_ONLY)
    _shown_in: ShownFindings | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)

    @property
    def actions(self) -> tuple[Action, ...]:
        """All the ways to free it, of which `action` is the first."""
        return (self.action, *self._other_actions) if self.action else ()

    @property
    def _is_unwanted(self) -> bool:
        """Whether `bytes` is memory that the user could do without, and not what a device is short of."""
        return self.kind != "spill"

    def _choose(self, position: int) -> Finding:
        """The same finding, for a cleanup that takes this one of its actions. Only the first can be safe."""
        return replace(self, action=self.actions[position], safe=False) if position else self

    def _note_shown(self) -> None:
        if self._shown_in and self.number:
            self._shown_in.by_number[self.number] = self

    @property
    def _identity(self) -> tuple[str, str, int | None]:
        """Stays the same from one report to the next, for as long as it is about the same memory."""
        return self.kind, self._subject, self._oldest


def numbered(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Numbered from 1 in the order in which they are displayed: the largest first, and caches last."""
    ordered = sorted(findings, key=lambda finding: (finding.verdict == "cache", -finding.bytes))
    return tuple(replace(finding, number=number) for number, finding in enumerate(ordered, 1))


@dataclass(frozen=True, repr=False)
class Report(Result):
    """Where all memory is."""

    devices: ByName[Device]
    holders: tuple[Holder, ...]
    findings: tuple[Finding, ...]
    workers: tuple[Worker, ...] = ()
    notes: tuple[str, ...] = ()
    partial: bool = False  # The walk ran past its budget.
    neighbors: tuple[Neighbor, ...] = field(default=(), kw_only=True)
    _from_file: bool = field(default=False, metadata=DISPLAY_ONLY)
    _shown_in: ShownFindings | None = field(default=None, metadata=DISPLAY_ONLY, compare=False)

    def _in(self, shown: ShownFindings) -> Report:
        """The same report, which tells `shown` when it or one of its findings is displayed."""
        findings = tuple(replace(finding, _shown_in=shown) for finding in self.findings)
        return replace(self, findings=findings, _shown_in=shown)

    def _note_shown(self) -> None:
        if self._shown_in:
            self._shown_in.by_number = {finding.number: finding for finding in self.findings}

    def to_dict(self) -> dict[str, Any]:
        unknown = {name: dict(device.unknown) for name, device in self.devices.items() if device.unknown}
        return {"schema": 1, **super().to_dict(), "unknown": unknown}


class Link(NamedTuple):
    """One reference on a path, for display."""

    step: str  # a name, an attribute or a key
    target: str  # what it refers to
    is_cut: bool = False  # Following the advice removes it.
    node: int = -1  # Links with the same number refer to the same object.


@dataclass(frozen=True)
class HoldingPath(Record):
    """One way to an object's memory. `frees` is how much of it dropping `holder` alone would free."""

    path: str
    holder: str
    frees: ByName[int]
    shares_only: bool = False  # It leads to some of the object's buffers, and not to the object.
    _links: tuple[Link, ...] = field(default=(), metadata=DISPLAY_ONLY, kw_only=True)


@dataclass(frozen=True, repr=False)
class Explanation(Result):
    """Who holds an object. `together` is how much of its `size` dropping every holder would free."""

    subject: str
    size: ByName[int]
    paths: tuple[HoldingPath, ...]
    together: ByName[int]
    note: str = ""
    advice: str = ""  # the next step
    _about: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)
    # Some of its size is unknown.
    _is_opaque: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)
    _type: str = field(default="", metadata=DISPLAY_ONLY, kw_only=True)  # empty if it is not one object
    _is_small_value: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)  # such as a number
    # What it has that `size` leaves out, such as "2.0 GiB parked on disk".
    _in_files: str = field(default="", metadata=DISPLAY_ONLY, kw_only=True)
    # The way on from the object, if the link to cut is inside it.
    _inside: tuple[Link, ...] = field(default=(), metadata=DISPLAY_ONLY, kw_only=True)


@dataclass(frozen=True, repr=False)
class Notice(Result):
    text: str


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
    removed: Cleanup | None = None  # what `--scope` removed afterwards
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
    _is_partial: bool = field(default=False, metadata=DISPLAY_ONLY)  # If so, `freed` may be too low.
    _about: bool = field(default=False, metadata=DISPLAY_ONLY, kw_only=True)


@dataclass(frozen=True, repr=False)
class Undo(Result):
    """What came back. `remaining` counts the other cleanups that can still be undone."""

    restored: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    remaining: int = 0


@dataclass(frozen=True, repr=False)
class Moved(Result):
    """What parking or waking did. `moved` and `stayed` are by the device that the memory left or went to."""

    summary: str
    moved: ByName[int] = field(default_factory=ByName)
    stayed: ByName[int] = field(default_factory=ByName)
    notes: tuple[str, ...] = ()  # why something stayed
    parked: tuple[Holder, ...] = ()  # With no name given, this lists what is parked.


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
    has_hard_limit: bool = True  # whether this system has `%memguard --hard`


@dataclass(frozen=True, repr=False)
class OutOfMemory(Result):
    """Why an allocation failed. `findings` are those that `advice` refers to."""

    device: Device
    requested: int | None
    cause: str  # See oom/causes.py.
    summary: str
    advice: str
    findings: tuple[Finding, ...]
    holders: tuple[Holder, ...]
    modules: tuple[Layer, ...]
    workers: tuple[Worker, ...]
    neighbors: tuple[Neighbor, ...] = field(default=(), kw_only=True)
    _in_traceback: int = field(default=0, metadata=DISPLAY_ONLY)
    _headline: str = field(default="", metadata=DISPLAY_ONLY, kw_only=True)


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
        return {**super().to_dict(), "peak": self.peak_for(self.batch_size), "curve": _json_ready(self.curve)}
