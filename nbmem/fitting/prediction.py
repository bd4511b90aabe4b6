"""Predicts the memory at any batch size from a few tiny trials.

Each allocation gets its own formula, since the peak moves about as the size changes. On a GPU, tensors that
add up to 85% of the device can still fail to fit, because what is free lies in segments that are in use. How
much is lost depends on the order of the allocations, so a few steps are replayed through a model of the
allocator.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nbmem.devices import Event
from nbmem.records import ROLES, Formula

Terms = tuple[float, float, float]  # bytes = a + b n + c n²
_TOLERANCE = 0.02
_GRID = [round(1.5**power) for power in range(42)]
_MORE_STEPS = 3


class Allocation(NamedTuple):
    """It is there from operator number `born` until `died`, or to the end of the trial if that is None."""

    device: str
    nbytes: int
    role: str
    step: int  # how many optimizer steps came before it; -1 if it was there before the trial
    origin: Hashable  # the operator, and its place in the code
    born: int
    died: int | None
    is_scratch: bool = False  # It is made and freed inside its operator.
    most: int | None = None  # a size that it never passes


Sized = tuple[Allocation, Terms]
SizedEvent = tuple[Hashable, Sized | None]  # an `Event` with a formula in place of its bytes


def at(terms: Sequence[float], size: int) -> float:
    return terms[0] + terms[1] * size + terms[2] * size * size


def sized(trials: Mapping[int, Sequence[Allocation]]) -> tuple[list[Sized], bool]:
    """The largest trial's allocations with their formulas, and whether those match every trial."""
    sizes, found, is_regular = sorted(trials), list[Sized](), True
    groups: dict[Hashable, list[list[Allocation]]] = defaultdict(lambda: [[] for _ in sizes])
    for position, size in enumerate(sizes):
        for each in trials[size]:
            groups[each.device, each.step, each.origin, each.is_scratch][position].append(each)
    for by_trial in groups.values():
        last = by_trial[-1]
        if all(len(trial) == len(last) for trial in by_trial):
            for same in zip(*by_trial, strict=True):
                largest = same[-1]
                terms, matches = _terms(sizes, [each.nbytes for each in same])
                if largest.is_scratch and not matches:
                    # Libraries choose scratch space erratically, so an irregular size is not extrapolated.
                    terms, matches = (largest.nbytes, 0, 0), True
                found.append((largest, terms))
                is_regular &= matches
        else:
            # The operator runs once for each sample. Only what is still there after the last one piles up.
            is_per_sample = len(last) > len(by_trial[-2]) > 0
            for each in last:
                outlasts_samples = each.died is None or each.died > last[-1].born
                piles_up = is_per_sample and outlasts_samples and not each.is_scratch
                found.append((each, (0, each.nbytes / sizes[-1], 0) if piles_up else (each.nbytes, 0, 0)))
    return found, is_regular


def _terms(sizes: list[int], values: Sequence[int]) -> tuple[Terms, bool]:
    """A line through the last two points; or a parabola, if one through the first three hits a fourth."""
    slopes = [(values[i + 1] - values[i]) / (sizes[i + 1] - sizes[i]) for i in range(len(sizes) - 1)]
    bends = [(slopes[i + 1] - slopes[i]) / (sizes[i + 2] - sizes[i]) for i in range(len(slopes) - 1)]
    has_four_points = len(sizes) > 3
    if has_four_points and bends[-1] > 0 and abs(bends[-1] - bends[-2]) <= _TOLERANCE * bends[-1]:
        slope = slopes[-1] - bends[-1] * (sizes[-1] + sizes[-2])
        return (values[-1] - slope * sizes[-1] - bends[-1] * sizes[-1] ** 2, slope, bends[-1]), True
    slope = max(0.0, slopes[-1])
    tolerance = _TOLERANCE * slope if has_four_points else 0  # With three, any curve asks for a fourth trial.
    if max(slopes) - min(slopes) > tolerance:
        return (0, max(value / size for size, value in zip(sizes[1:], values[1:], strict=True)), 0), False
    return (values[-1] - slope * sizes[-1], slope, 0), True


def peaks(allocations: Sequence[Sized], other: int) -> tuple[Formula, ...]:
    """The moments that are the peak at some size. `other` is what is on the device besides."""
    events = sorted(
        (time, sign, ROLES.index(each.role), terms, each.most or 0)
        for each, terms in allocations
        for time, sign in ((each.born, 1), (each.died, -1))
        if time is not None
    )
    level: list[Terms] = [*[(0.0, 0.0, 0.0)] * (len(ROLES) - 1), (other, 0.0, 0.0)]
    moments, scratch = set(), (0.0, 0)
    for position, (_, sign, role, (a, b, c), most) in enumerate(events):
        if most:
            scratch = (b, most) if sign > 0 else (0.0, 0)
        else:
            level[role] = level[role][0] + sign * a, level[role][1] + sign * b, level[role][2] + sign * c
        if sign > 0 and (position + 1 == len(events) or events[position + 1][1] < 0):
            moments.add(Formula(tuple(level), scratch))
    return tuple(sorted({max(moments, key=lambda each: sum(each.at(size))) for size in _GRID}))


def replay_events(allocations: Sequence[Sized]) -> list[SizedEvent]:
    """The trial's events in order, and then those of its last step a few times more."""
    made = sorted((pair for pair in allocations if pair[0].step >= 0), key=lambda pair: pair[0].born)
    last_step = max((each.step for each, _ in made), default=0)
    start = min((each.born for each, _ in made if each.step == last_step), default=0)
    period = 1 + max((each.died or each.born for each, _ in made), default=0) - start
    timed: list[tuple[int, bool, int, SizedEvent]] = []
    deaths: dict[Hashable, int | None] = {}
    repeats: Counter[Hashable] = Counter()
    for number, (each, terms) in enumerate(made):
        repeats[each.step, each.origin] += 1
        key, died = (each.origin, repeats[each.step, each.origin]), each.died
        if each.step < last_step:
            deaths[key] = died
        elif died is None and (earlier := deaths.get(key)) is not None:
            died = max(earlier, start) + period  # Like a gradient, it is freed in the next step.
        for again in range(1 + _MORE_STEPS if each.step == last_step > 0 else 1):
            timed.append((each.born + again * period, True, number, ((number, again), (each, terms))))
            if died is not None:
                timed.append((died + again * period, False, number, ((number, again), None)))
    return [event for *_, event in sorted(timed)]


def at_size(events: Sequence[SizedEvent], size: int) -> Iterator[Event]:
    for key, made in events:
        yield key, None if made is None else max(1, int(min(at(made[1], size), made[0].most or float("inf"))))
