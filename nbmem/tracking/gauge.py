"""The change, peak and time of one run, with none of the user's peak counters reset."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbmem import lazy
from nbmem.meters import cuda, host
from nbmem.readings import ByName, Cell, Curve

if TYPE_CHECKING:
    from nbmem.meters import cuda_trace
else:
    cuda_trace = lazy.Module("nbmem.meters.cuda_trace")

INTERVAL = 0.02  # seconds
_MOST_POINTS = 120


def _read() -> dict[str, tuple[int, int]]:
    """(level, record level so far) by device: resident RAM, and what PyTorch has allocated on each GPU."""
    gpus = {f"cuda:{index}": (c.allocated, c.highest_allocated) for index, c in cuda.counters().items()}
    return {"cpu": (host.resident(), host.highest_resident()), **gpus}


def _highest(first: dict[str, int], second: dict[str, int]) -> dict[str, int]:
    return first | {device: max(level, first.get(device, 0)) for device, level in second.items()}


def levels() -> dict[str, int]:
    return {device: level for device, (level, _) in _read().items()}


class Gauge:
    """A peak is exact if it sets a new record, or on CUDA with `exact`. Otherwise it is sampled."""

    def __init__(self, exact: bool = False) -> None:
        self._start = _read()
        self._sampled: dict[str, int] = {}
        self._points = [(0.0, {device: level for device, (level, _) in self._start.items()})]
        self._spacing = self.interval = INTERVAL
        self._in_workers = 0
        self.guarded: Callable[[], Any] = lambda: contextlib.suppress(Exception)
        self.on_sample: Callable[[Gauge], None] | None = None  # runs on the sampler's thread
        self._trace = cuda_trace.Trace() if exact else None
        self._stopped, self._sampling = threading.Event(), threading.Lock()
        self._sampler = threading.Thread(target=self._sample, name="nbmem sampler", daemon=True)
        self._started = time.perf_counter()
        with contextlib.suppress(RuntimeError):  # no thread to be had: the peak reads "at least"
            self._sampler.start()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def note_workers(self, nbytes: int) -> None:
        self._in_workers = max(self._in_workers, nbytes)

    def curve(self, cell: int | None) -> Curve:
        return Curve(cell, tuple(self._points))

    def _sample(self) -> None:
        while not self._stopped.wait(self.interval):
            with self._sampling:
                if self._stopped.is_set():
                    return
                # torch may be halfway through starting CUDA.
                with self.guarded(), contextlib.suppress(RuntimeError, LookupError, AttributeError):
                    self._note(levels())
                if self.on_sample:
                    self.on_sample(self)

    def _note(self, now: dict[str, int]) -> None:
        """A long run gets fewer points a second. Each is the highest of the samples that it stands for."""
        self._sampled = _highest(self._sampled, now)
        points = self._points
        if len(points) > 1 and self.seconds - points[-1][0] < self._spacing:
            points[-1] = points[-1][0], _highest(points[-1][1], now)
        else:
            points.append((self.seconds, now))
        if len(points) > _MOST_POINTS:
            pairs = zip(points[1::2], points[2::2], strict=True)
            self._points = [
                points[0],
                *((first[0], _highest(first[1], second[1])) for first, second in pairs),
            ]
            self._spacing *= 2

    def halt(self) -> None:
        with self._sampling:  # quicker than waiting for the thread to end
            self._stopped.set()

    def stop(
        self, cell: int | None = None, failed: bool = False, source: str = "", user_records: bool = False
    ) -> Cell:
        """`user_records`: the code turned on PyTorch's allocation history itself."""
        seconds = self.seconds
        self.halt()
        end = _read()
        self._points.append((self.seconds, {device: level for device, (level, _) in end.items()}))
        traced = self._trace.finish(user_records) if self._trace else {}
        start, change, peak, at_least = {}, {}, {}, []
        for device, (level, record) in end.items():
            start[device], old_record = self._start.get(device, (0, 0))
            drop, is_complete = traced.get(device, (0, False))
            highest = max(start[device], level + drop, self._sampled.get(device, 0))
            if record != old_record:  # lower means that the user reset it during this run
                highest = max(highest, record)
            change[device], peak[device] = level - start[device], highest - start[device]
            if not (is_complete or record > old_record or highest >= record == old_record):
                at_least.append(device)
        return Cell(
            cell,
            seconds,
            ByName(start),
            ByName(change),
            ByName(peak),
            tuple(at_least),
            failed,
            source,
            self._in_workers,
        )
