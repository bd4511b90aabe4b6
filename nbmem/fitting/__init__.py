"""`%%memfit`: the largest batch that fits. This package imports torch, so it is imported on first use.

A `trial` runs the user's code with a tiny batch, and notes each allocation's size and lifetime. `backup` puts
back all that the trial changed. `prediction` fits a formula to each allocation from a few trials, and on a
GPU plays the result through a model of the allocator, to allow for its gaps.
"""

from __future__ import annotations

import bisect
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbmem.devices import registry as backends
from nbmem.devices.host import malloc
from nbmem.devices.host.limits import Ram
from nbmem.errors import NbmemError
from nbmem.fitting import prediction, trial
from nbmem.fitting.backup import StorageBackup
from nbmem.fitting.prediction import Sized
from nbmem.fitting.trial import Outcome, TrainingCode
from nbmem.guard.trend import usable
from nbmem.records import ByName, Fit

_SIZES = (2, 4, 8, 16)  # Batch norm refuses a batch of 1.
_LARGEST = 2**40
# Of the room for a batch, the part that its tensors may take. The rest is for what no trial shows.
_SHARE_OF_RAM, _SHARE_OF_A_GPU = 0.85, 0.95
_SHARE_WITHOUT_REPLAY = 0.95  # This allows for the gaps of an allocator that is not modelled.
_SHRINK_FACTOR = 0.98  # Each replay tries a size that is this much of the one before.
_NEIGHBOURS = 3  # This many sizes in a row must fit, since a small change can rearrange the allocator.
_LARGE_BATCH = 50  # Above this, the smallest of those sizes is the answer, since the margin costs little.


def fit(
    step: Callable[[int], object],
    name: str,
    namespace: dict[str, Any],
    roots: list[object],
    ram: Ram,
    folder: str,
    unguarded: Callable[[], Any],
) -> Fit:
    """`name` is the variable for the size. What the code may change is in `namespace`, or behind `roots`."""

    def room_in_ram() -> int:
        return min(usable(limit.without_swap()) for limit in ram.limits())

    malloc.trim()
    storages = StorageBackup(room_in_ram() // 10, folder)
    outcomes, too_large = _try_sizes(TrainingCode(step, namespace, roots, storages, unguarded), name)
    device, allocations, is_regular = _limiting_device(outcomes)
    if not any(terms[1] or terms[2] for _, terms in allocations):
        raise NbmemError(
            f"Memory did not depend on {name}. The code must use it to make its batches, so build the "
            "DataLoader there too."
        )
    tried, last = max(outcomes), outcomes[max(outcomes)]
    free, held = _free_and_held(device, last.used[device], room_in_ram)
    formulas = prediction.peaks(allocations, other=max(0, held - last.used[device]))
    notes = tuple(_notes(last, is_regular))
    result = Fit(name, device, 0, free + held, tuple(sorted(outcomes)), ByName(), notes, formulas)
    allowed = held + (_SHARE_OF_RAM if device == "cpu" else _SHARE_OF_A_GPU) * free
    # The largest trial is known to run, whatever the formulas say.
    size = tried + bisect.bisect(range(tried + 1, too_large or _LARGEST), allowed, key=result.peak_for)
    if device != "cpu":
        size = _allowing_for_gaps(device, allocations, size, tried, free)
    return replace(result, batch_size=size, split=result.split_for(size))


def _allowing_for_gaps(device: str, allocations: list[Sized], size: int, smallest: int, free: int) -> int:
    if (fits := backends.ledgers(())[device].replay()) is None:
        return max(smallest, int(_SHARE_WITHOUT_REPLAY * size))
    events, streak = prediction.replay_events(allocations), list[int]()
    while size > smallest and len(streak) < _NEIGHBOURS:
        streak = [*streak, size] if fits(prediction.at_size(events, size), free) else []
        size = min(size - 1, int(size * _SHRINK_FACTOR))
    return streak[-1 if streak[0] > _LARGE_BATCH else 0] if streak else smallest


def _try_sizes(code: TrainingCode, name: str) -> tuple[dict[int, Outcome], int | None]:
    """Also returns the smallest size that ran out of memory."""
    outcomes: dict[int, Outcome] = {}
    waiting, too_large = list(_SIZES), None
    while waiting:
        size = waiting.pop(0)
        if size == _SIZES[-1] and _limiting_device(outcomes)[2]:
            break  # Memory grew evenly, so a fourth trial would add nothing.
        try:
            outcomes[size] = trial.run_trial(code, size)
        except Exception as error:
            if backends.failed_allocation(error) is None:
                raise
            traceback.clear_frames(error.__traceback__)
            too_large, waiting = size, []
            if len(outcomes) < 2 and size >= 3:  # A formula needs two trials, so a smaller size is tried.
                waiting = [3 if size > 3 else 1]
    if len(outcomes) < 2:
        raise NbmemError(
            f"Even {name} = {too_large} runs out of memory. Free some with %memclean; "
            "%%memtrack --modules shows where the rest goes."
        )
    return outcomes, too_large


def _limiting_device(outcomes: dict[int, Outcome]) -> tuple[str, list[Sized], bool]:
    """The GPU whose memory depends most on the size, or else RAM, with `prediction.sized` for it."""
    slopes: Counter[str] = Counter()
    everything, _ = prediction.sized({size: each.allocations for size, each in outcomes.items()})
    for allocation, terms in everything:
        slopes[allocation.device] += int(terms[1] + terms[2])
    device = max(["cpu", *+slopes], key=lambda each: (each != "cpu", slopes[each]))
    trials = {size: [a for a in each.allocations if a.device == device] for size, each in outcomes.items()}
    return device, *prediction.sized(trials)


def _free_and_held(device: str, used: int, room_in_ram: Callable[[], int]) -> tuple[int, int]:
    """The bytes that are still free, and those in use that count towards the peak."""
    if device == "cpu":
        malloc.trim()
        return room_in_ram(), used
    backend = trial.backend_of(device)
    backend.release_cache()
    # A replay knows the gaps in what is reserved. Without one they count as free: MPS's can be 1 GiB.
    free = backend.free(device) if backends.ledgers(())[device].replay() else backend.room(device)
    return free or 0, backend.usage()[device].used


def _notes(last: Outcome, is_regular: bool) -> list[str]:
    notes = []
    if last.is_cut_short:
        notes.append("The trials were ended after very many operators with no optimizer step.")
    elif not last.steps:
        notes.append("No optimizer took a step, so no optimizer state is included.")
    if not is_regular:
        notes.append(
            "Memory did not grow evenly with the size, as when samples differ in length. "
            "Pad them to the longest for a safe figure."
        )
    return notes
