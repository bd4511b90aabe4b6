"""`--repeat`: tells warm-up from growth that goes on."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from nbmem.readings import ByName
from nbmem.records import Repeats

Weights = Counter[tuple[str, str]]  # bytes by (holder, device)
OUTSIDE_BUFFERS = "<not tensors or arrays>"


def by_device(weights: Weights) -> Counter[str]:
    total: Counter[str] = Counter()
    for (_, device), nbytes in weights.items():
        total[device] += nbytes
    return total


def verdict(weighings: Sequence[Weights]) -> Repeats:
    """`weighings` are from before the first run, and after each. It leaks if the later half all gained."""
    totals = list(map(by_device, weighings))
    devices = list(dict.fromkeys(device for total in totals for device in total)) or ["cpu"]
    kept = [
        {device: after[device] - before[device] for device in devices} for before, after in pairwise(totals)
    ]
    later = len(kept) // 2
    growth = {
        device: int(statistics.median_low(run[device] for run in kept[later:]))
        for device in devices
        if all(run[device] > 0 for run in kept[later:])
    }
    gains = Counter(
        {key: nbytes for key, nbytes in (weighings[-1] - weighings[later]).items() if key[1] in growth}
    )
    into = [name for (name, _), nbytes in gains.most_common() if 10 * nbytes >= gains.total()]
    # Memory that goes up and down is steady for as long as it sets no record.
    records = [
        n for n in range(1, len(totals)) if any(totals[n][d] > max(t[d] for t in totals[:n]) for d in devices)
    ]
    steady_after = None if growth else max(records, default=0)
    return Repeats(tuple(map(ByName, kept)), ByName(growth), tuple(dict.fromkeys(into)), steady_after)
