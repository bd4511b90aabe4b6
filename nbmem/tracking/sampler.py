"""Follows the memory of running code from a thread, without resetting any of the user's peak counters."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbmem.devices import Usage, host
from nbmem.devices import registry as backends
from nbmem.errors import Faults
from nbmem.libraries.torch import tensors
from nbmem.records import ByName, Cell, CountedRam, Curve, reserved_on
from nbmem.wording import MIB

INTERVAL = 0.02  # seconds
_LINE_INTERVAL = 0.002
_MOST_POINTS = 120
_RESETS = {"reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"}
_STEADY = 2 * MIB  # The first call of a function reads a few pages of its library from the file.


class Sampler:
    """Calls `sample` on a thread, every `interval` seconds from `start` to `stop`."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self._stopped, self._sampling = threading.Event(), threading.Lock()

    def sample(self) -> None:
        raise NotImplementedError

    def start(self, faults: Faults, after_each: Callable[[], None] = lambda: None) -> None:
        def run(stopped: threading.Event) -> None:
            while not stopped.wait(self.interval):
                with self._sampling:
                    if stopped.is_set():
                        return
                    # The main thread may be halfway through starting a device.
                    ignoring = contextlib.suppress(RuntimeError, LookupError, AttributeError)
                    with faults.contained("sample memory"), ignoring:
                        self.sample()
                    after_each()

        self._stopped = threading.Event()
        with contextlib.suppress(RuntimeError):  # If no thread can be started, peaks read "at least".
            threading.Thread(target=run, args=[self._stopped], name="nbmem sampler", daemon=True).start()

    def stop(self) -> None:
        with self._sampling:  # This is quicker than waiting for the thread to end.
            self._stopped.set()


def _highest(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return first | {device: max(level, first.get(device, 0)) for device, level in second.items()}


def curve_levels(usage: dict[str, Usage], ram: int) -> dict[str, int]:
    """A point of a `Curve`. `ram` is as limits count it."""
    reserved = {reserved_on(device): each.reserved for device, each in usage.items() if device != "cpu"}
    return {device: each.used for device, each in usage.items()} | reserved | {"cpu": ram}


class CellSampler(Sampler):
    """A peak is exact if it sets a new record, or with `exact` on a device that can trace its allocations.

    A cell's change and peak of RAM are in the resident size. Its curve, and its level in a plot, are in what
    limits count.
    """

    def __init__(self, exact: bool = False) -> None:
        super().__init__(INTERVAL)
        self.in_workers = 0  # The guard notes the most that it has seen.
        self._start = backends.usage()
        self._highest = {device: usage.used for device, usage in self._start.items()}
        self._peaks = {device: usage.peak for device, usage in self._start.items()}  # as last read
        self._was_reset = set[str]()
        self._gaps: tuple[int, ...] = ()  # the least and the most that the two measures of RAM differed by
        self._points = [(0.0, self._as_counted(self._start))]
        self._spacing, self._traced = INTERVAL, set[str]()
        self._traces = [backend.trace_peaks() for backend in backends.BACKENDS] if exact else []
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def curve(self, cell: int | None, ended: Cell | None = None) -> Curve:
        """A peak that no sample caught is drawn just before the highest one that was taken."""
        points = list(self._points)
        if ended:
            peaks = {name: ended.start[name] + peak for name, peak in ended.peak.items()}
        else:
            before = {name: each.peak or 0 for name, each in self._start.items()}
            now = {name: each.peak or 0 for name, each in backends.usage().items()}
            peaks = {name: peak for name, peak in now.items() if peak > before.get(name, 0)}
        peaks["cpu"] = ended._counted.peak if ended and ended._counted else 0
        for device, peak in peaks.items() if len(points) > 1 else ():
            highest, at = max((points[at][1].get(device, 0), at) for at in range(1, len(points)))
            if peak > max(highest, points[0][1].get(device, 0)):
                points.insert(at, ((points[at - 1][0] + points[at][0]) / 2, points[at][1] | {device: peak}))
        return Curve(cell, tuple(points))

    def _as_counted(self, usage: dict[str, Usage]) -> dict[str, int]:
        counted = host.counted_ram()
        gaps = *self._gaps, usage["cpu"].used - counted
        self._gaps = min(gaps), max(gaps)
        return curve_levels(usage, counted)

    def _note_levels(self, usage: dict[str, Usage]) -> None:
        """A peak counter that has moved shows a level of this run. One that has fallen was reset."""
        levels = {}
        for device, now in usage.items():
            last, peak = self._peaks.get(device) or 0, now.peak or 0
            levels[device], self._peaks[device] = max(now.used, peak if peak != last else 0), now.peak
            if peak < last:
                self._was_reset.add(device)
        self._highest = _highest(self._highest, levels)

    def _is_exact(self, device: str, old: Usage, now: Usage, words: Collection[str]) -> bool:
        if device in self._traced or now.peak is None:
            return device in self._traced
        if now.ever is not None and (device in self._was_reset or not _RESETS.isdisjoint(words)):
            # The counter may have lost a higher level, unless this one has all that the run allocated.
            return self._highest[device] - old.used == now.ever - (old.ever or 0)
        return now.peak > (old.peak or 0) or self._highest[device] >= now.peak == old.peak

    def sample(self) -> None:
        """A long run gets fewer points a second. Each is the highest of the samples that it stands for."""
        usage, points = backends.usage(), self._points
        self._note_levels(usage)
        now = self._as_counted(usage)
        if len(points) > 1 and self.seconds - points[-1][0] < self._spacing:
            points[-1] = points[-1][0], _highest(points[-1][1], now)
        else:
            points.append((self.seconds, now))
        if len(points) > _MOST_POINTS:
            pairs = zip(points[1::2], points[2::2], strict=False)
            merged = [(first[0], _highest(first[1], second[1])) for first, second in pairs]
            self._points = [points[0], *merged]
            self._spacing *= 2

    def measure(self, cell: int | None = None, failed: bool = False, words: Collection[str] = ()) -> Cell:
        """The run so far. `words` are the attributes that its code mentions."""
        with self._sampling:
            seconds, end = self.seconds, backends.usage()
            self._points.append((seconds, self._as_counted(end)))
            traced = {name: each for read in self._traces if read for name, each in read(words).items()}
            self._traces = []
            self._traced |= {device for device, (_, is_complete) in traced.items() if is_complete}
            tops = {device: usage.used + traced.get(device, (0, False))[0] for device, usage in end.items()}
            self._highest = _highest(self._highest, tops)
            self._note_levels(end)
        start, change, peak, at_least = {}, {}, {}, []
        for device, now in end.items():
            old, highest = self._start.get(device, Usage(0, 0, 0)), self._highest[device]
            start[device], change[device], peak[device] = old.used, now.used - old.used, highest - old.used
            if not self._is_exact(device, old, now, words):
                at_least.append(device)
        figures = ByName(start), ByName(change), ByName(peak)
        counted = self._counted_ram(start["cpu"] + peak["cpu"], is_exact="cpu" not in at_least)
        return Cell(
            cell, seconds, *figures, tuple(at_least), failed, workers=self.in_workers, _counted=counted
        )

    def with_late_devices(self, run: Cell) -> Cell:
        """Adds a device that was only found to be in use by the scan after the run, which started it."""
        late = {device: level for device, level in backends.levels().items() if device not in run.start}
        if not late:
            return run
        return replace(
            run,
            start=ByName({**run.start, **dict.fromkeys(late, 0)}),
            change=ByName({**run.change, **late}),
            peak=ByName({**run.peak, **late}),
            peak_at_least=(*run.peak_at_least, *late),
        )

    def _counted_ram(self, resident_peak: int, is_exact: bool) -> CountedRam:
        """The system only records the resident peak. That tells this one if files and workers stood still."""
        levels = [each["cpu"] for _, each in self._points]
        least_gap, most_gap = self._gaps
        if most_gap - least_gap > _STEADY:
            return CountedRam(levels[-1], max(levels), is_peak_exact=False)
        return CountedRam(levels[-1], max(*levels, resident_peak - most_gap), is_exact)


@dataclass(eq=False)
class Section:
    """A line or a block of code that is being measured."""

    start: dict[str, int]
    highest: dict[str, int]

    def above_start(self, figures: dict[str, int]) -> dict[str, int]:
        return {device: level - self.start.get(device, 0) for device, level in figures.items()}


class LineSampler(Sampler):
    """Change and peak over short, nested sections of code. It is far finer than a cell's, and far slower."""

    def __init__(self) -> None:
        super().__init__(_LINE_INTERVAL)
        if tensors.loaded_torch():
            tensors.prepare_after_each_operator()
        self.open: list[Section] = []
        self.read()

    def begin(self) -> Section:
        self.open.append(Section(self.latest, self.latest))
        return self.open[-1]

    def read(self) -> None:
        """Call it on the thread that is being measured."""
        self.latest = self._levels()

    def sample(self) -> None:
        self._levels()

    def _levels(self) -> dict[str, int]:
        sections = list(self.open)
        now = {name: each.allocated or each.used for name, each in backends.usage(precise=True).items()}
        for section in sections:
            section.highest = _highest(section.highest, now)
        return now

    @contextlib.contextmanager
    def watching(self, faults: Faults) -> Iterator[None]:
        """Samples after each of torch's operators, and on the thread for NumPy and the like."""
        self.start(faults)
        try:
            has_torch = tensors.loaded_torch() is not None
            with tensors.after_each_operator(self.sample) if has_torch else contextlib.nullcontext():
                self.read()
                yield
        finally:
            self.stop()


class Watcher:
    """`CellHooks` calls these for outermost cells only, and contains their failures."""

    job = ""  # It completes "nbmem could not ..."

    def before_cell(self) -> None:
        """No cell is running yet, and what happens here is not charged to the one that is about to."""

    def cell_started(self, cell: int | None, source: str) -> None:
        pass

    def sampled(self, sampler: CellSampler) -> None:
        """Called on the sampler's thread, many times a second, only while a cell runs."""

    def code_ended(self) -> None:
        """The user's code is done, and nbmem is about to record the cell."""

    def cell_ended(self, result: Any) -> None:
        """`result` is IPython's `ExecutionResult`, or None if the cell was interrupted in an `await`."""

    def close(self) -> None:
        pass
