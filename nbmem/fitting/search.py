"""Chooses the trials, and finds the largest batch that the device has room for. It imports torch."""

from __future__ import annotations

import bisect
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from nbmem.errors import NbmemError
from nbmem.fitting import extrapolate, replay, trial
from nbmem.fitting.extrapolate import Sized
from nbmem.fitting.trial import Outcome, Subject
from nbmem.meters import cuda, malloc
from nbmem.readings import ByName
from nbmem.records import Fit
from nbmem.shortage import request

_SIZES = (2, 4, 8, 16)  # batch norm refuses 1
_LARGEST = 2**40
# Of the room for a batch, the part that its tensors may take. The rest is for what no trial shows.
_SHARES = {"cpu": 0.85, "cuda": 0.95}
_STRIDE = 0.98
_STURDY = 3  # neighbouring sizes that must all fit, since a little change can reshuffle the allocator


def fit(subject: Subject, name: str, room_in_ram: Callable[[], int]) -> Fit:
    malloc.trim()
    outcomes, ceiling = _try_sizes(subject, name)
    device, allocations, is_regular = _busiest(outcomes)
    if not any(terms[1] or terms[2] for _, terms in allocations):
        raise NbmemError(
            f"Memory did not depend on {name}. The code must use it to make its batches, so build the "
            "DataLoader there too."
        )
    tried, last = max(outcomes), outcomes[max(outcomes)]
    free, held = _free_and_held(device, last.used[device], room_in_ram)
    formulas = extrapolate.peaks(allocations, other=max(0, held - last.used[device]))
    notes = tuple(_notes(last, is_regular))
    result = Fit(name, device, 0, free + held, tuple(sorted(outcomes)), ByName(), notes, formulas)
    allowed = held + _SHARES[device.partition(":")[0]] * free
    # The largest trial is known to run, whatever the formulas say.
    size = tried + bisect.bisect(range(tried + 1, ceiling or _LARGEST), allowed, key=result.peak_for)
    if device != "cpu":
        size = _allowing_for_gaps(device, allocations, size, tried, free)
    return replace(result, batch_size=size, split=result.split_for(size))


def _allowing_for_gaps(device: str, allocations: list[Sized], size: int, smallest: int, free: int) -> int:
    allocator = cuda.allocators(()).get(int(device.removeprefix("cuda:")))
    if allocator is None or any(segment.page for segment in allocator.segments):
        return max(smallest, int(0.95 * size))  # these allocators lose little, and in other ways
    events, streak = replay.script(allocations), list[int]()
    while size > smallest and len(streak) < _STURDY:
        streak = [*streak, size] if replay.fits(events, size, allocator.segments, free) else []
        size = min(size - 1, int(size * _STRIDE))
    return streak[-1 if streak[0] > 50 else 0] if streak else smallest


def _try_sizes(subject: Subject, name: str) -> tuple[dict[int, Outcome], int | None]:
    """Also returns the smallest size that ran out of memory."""
    outcomes: dict[int, Outcome] = {}
    waiting, ceiling = list(_SIZES), None
    while waiting:
        size = waiting.pop(0)
        if size == _SIZES[-1] and _busiest(outcomes)[2]:
            break
        try:
            outcomes[size] = trial.run(subject, size)
        except Exception as error:
            if request.behind(error) is None:
                raise
            traceback.clear_frames(error.__traceback__)
            ceiling, waiting = size, [] if len(outcomes) > 1 or size < 3 else [3] if size > 3 else [1]
    if len(outcomes) < 2:
        raise NbmemError(
            f"Even {name} = {ceiling} runs out of memory. Free some with %memclean; "
            "%%memtrack --modules shows where the rest goes."
        )
    return outcomes, ceiling


def _busiest(outcomes: dict[int, Outcome]) -> tuple[str, list[Sized], bool]:
    """The GPU whose memory depends most on the size, or else RAM."""
    slopes: Counter[str] = Counter()
    everything, _ = extrapolate.sized({size: each.allocations for size, each in outcomes.items()})
    for allocation, terms in everything:
        slopes[allocation.device] += int(terms[1] + terms[2])
    device = max(["cpu", *+slopes], key=lambda each: (each != "cpu", slopes[each]))
    trials = {size: [a for a in each.allocations if a.device == device] for size, each in outcomes.items()}
    return device, *extrapolate.sized(trials)


def _free_and_held(device: str, used: int, room_in_ram: Callable[[], int]) -> tuple[int, int]:
    """What there is still to be had, and what is taken that counts towards the peak."""
    if device == "cpu":
        malloc.trim()
        return room_in_ram(), used
    if not device.startswith("cuda:"):
        raise NbmemError(f"nbmem cannot tell how much room {device} has. It knows RAM and CUDA devices.")
    index = int(device.removeprefix("cuda:"))
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(index)
    counters = cuda.counters()[index]
    allowed = total * getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(index)
    return int(min(free, allowed - counters.reserved)), counters.allocated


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
