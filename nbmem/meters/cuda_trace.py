"""A run's exact CUDA peak, from the allocator's event history. The user's peak counters are not reset."""

from __future__ import annotations

import contextlib
from itertools import accumulate
from typing import Any

from nbmem.meters import cuda

_MOST_EVENTS = 100_000  # about 10 MB, and a quarter of a second to read
_ROUNDING = 512
_SIGNS = {"alloc": 1, "free_requested": -1}


class Trace:
    """Records allocations from now until `finish`, unless the user is recording them already."""

    def __init__(self) -> None:
        self._torch = torch = cuda.initialised_torch()
        self._recording = False
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # other backends and versions
            if torch and not torch._C._cuda_isHistoryEnabled():
                torch.cuda.memory._record_memory_history(
                    context=None, stacks="python", max_entries=_MOST_EVENTS
                )
                self._recording = True

    def finish(self, user_took_over: bool) -> dict[str, tuple[int, bool]]:
        """For each GPU: how far above the present level the peak was, and whether that is exact."""
        if not self._recording or not self._torch._C._cuda_isHistoryEnabled():
            return {}
        traces = self._torch.cuda.memory._snapshot()["device_traces"]
        # Stacks in the events mean that the tracked code started its own recording. Leave that running.
        if user_took_over or any(event.get("frames") for trace in traces for event in trace[-10:]):
            return {}
        self._torch.cuda.memory._record_memory_history(None)
        return {
            f"cuda:{index}": (_drop_from_peak(t), len(t) < _MOST_EVENTS) for index, t in enumerate(traces)
        }


def _drop_from_peak(events: list[dict[str, Any]]) -> int:
    # Replayed backwards, because the oldest events are the ones that a full history loses.
    steps = (-_SIGNS.get(e["action"], 0) * -(-e.get("size", 0) // _ROUNDING) for e in reversed(events))
    return _ROUNDING * max(accumulate(steps, initial=0))
