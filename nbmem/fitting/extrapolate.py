"""From a few tiny trials to any size. Each allocation gets its own formula, since the peak moves about."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from nbmem.records import ROLES, Formula

Terms = tuple[float, float, float]  # bytes = a + b n + c n²
_TOLERANCE = 0.02
_GRID = [round(1.5**power) for power in range(42)]


class Allocation(NamedTuple):
    """It is there from operator number `born` until `died`, or to the end of the trial if that is None."""

    device: str
    nbytes: int
    role: str
    step: int  # how many optimizer steps came before it; -1 if it was there before the trial
    origin: Hashable  # the operator, and its place in the code
    born: int
    died: int | None
    is_scratch: bool = False  # it lives and dies inside its operator
    most: int | None = None  # a size that it never passes


Sized = tuple[Allocation, Terms]


def at(terms: Sequence[float], size: int) -> float:
    return terms[0] + terms[1] * size + terms[2] * size * size


def sized(trials: Mapping[int, Sequence[Allocation]]) -> tuple[list[Sized], bool]:
    """The largest trial's allocations with their formulas, and whether those match every trial."""
    sizes, found, is_regular = sorted(trials), list[Sized](), True
    groups: dict[Hashable, list[list[Allocation]]] = defaultdict(lambda: [[] for _ in sizes])
    for position, size in enumerate(sizes):
        for each in trials[size]:
            groups[each.device, each.step, each.origin, each.is_scratch][position].append(each)
    for runs in groups.values():
        last = runs[-1]
        if all(len(run) == len(last) for run in runs):
            for same in zip(*runs, strict=True):
                terms, matches = _terms(sizes, [each.nbytes for each in same])
                # Libraries choose their scratch space by whim, and a whim must not be multiplied by 1,000.
                found.append(
                    (same[-1], terms if matches or not same[-1].is_scratch else (same[-1].nbytes, 0, 0))
                )
                is_regular &= matches or same[-1].is_scratch
        else:
            # The operator runs once for each sample. Only what is still there after the last one piles up.
            is_per_sample = len(last) > len(runs[-2]) > 0
            for each in last:
                piles_up = (
                    is_per_sample and not each.is_scratch and (each.died is None or each.died > last[-1].born)
                )
                found.append((each, (0, each.nbytes / sizes[-1], 0) if piles_up else (each.nbytes, 0, 0)))
    return found, is_regular


def _terms(sizes: list[int], values: Sequence[int]) -> tuple[Terms, bool]:
    """A line through the last two points; or a parabola, if one through the first three hits a fourth."""
    slopes = [(values[i + 1] - values[i]) / (sizes[i + 1] - sizes[i]) for i in range(len(sizes) - 1)]
    bends = [(slopes[i + 1] - slopes[i]) / (sizes[i + 2] - sizes[i]) for i in range(len(slopes) - 1)]
    if len(bends) > 1 and bends[-1] > 0 and abs(bends[-1] - bends[-2]) <= _TOLERANCE * bends[-1]:
        slope = slopes[-1] - bends[-1] * (sizes[-1] + sizes[-2])
        return (values[-1] - slope * sizes[-1] - bends[-1] * sizes[-1] ** 2, slope, bends[-1]), True
    slope = max(0.0, slopes[-1])
    leeway = _TOLERANCE * slope if len(bends) > 1 else 0  # with three points, any bend calls for a fourth
    if max(slopes) - min(slopes) > leeway:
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
