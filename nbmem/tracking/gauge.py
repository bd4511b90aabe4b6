"""The change, peak and time of one run, with none of the user's peak counters reset."""

from __future__ import annotations

import contextlib
import threading
import time

from nbmem.meters import cuda, host
from nbmem.meters.cuda_trace import Trace
from nbmem.records import ByName, Cell

_INTERVAL = 0.02  # seconds


def _read() -> dict[str, tuple[int, int]]:
    """(level, record level so far) by device: resident RAM, and what PyTorch has allocated on each GPU."""
    gpus = {f"cuda:{index}": (c.allocated, c.highest_allocated) for index, c in cuda.counters().items()}
    return {"cpu": (host.resident(), host.highest_resident()), **gpus}


class Gauge:
    """A peak is exact if it sets a new record, or on CUDA with `exact`. Otherwise it is sampled."""

    def __init__(self, exact: bool = False) -> None:
        self._start = _read()
        self._sampled: dict[str, int] = {}
        self._trace = Trace() if exact else None
        self._stopped = threading.Event()
        self._sampler = threading.Thread(target=self._sample, name="nbmem sampler", daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread to be had: the peak reads "at least"
            self._sampler.start()
        self._started = time.perf_counter()

    def _sample(self) -> None:
        while not self._stopped.wait(_INTERVAL):
            with contextlib.suppress(Exception):  # torch may be halfway through starting CUDA
                for device, (level, _) in _read().items():
                    self._sampled[device] = max(level, self._sampled.get(device, 0))

    def stop(
        self, cell: int | None = None, failed: bool = False, source: str = "", user_records: bool = False
    ) -> Cell:
        """`user_records`: the code turned on PyTorch's allocation history itself."""
        seconds = time.perf_counter() - self._started
        self._stopped.set()
        if self._sampler.is_alive():
            self._sampler.join()
        end = _read()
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
            cell, seconds, ByName(start), ByName(change), ByName(peak), tuple(at_least), failed, source
        )
