"""What the guard says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nbmem import wording
from nbmem.guard.progress import Projection
from nbmem.guard.suspects import Place
from nbmem.meters.pressure import CHOSEN, Line, nearest_that_kills
from nbmem.readings import Worker
from nbmem.wording import size

_TURN_OFF = "`%memguard off` turns this off."


class Growth(NamedTuple):
    line: Line
    rate: float  # bytes a second
    place: Place | None
    workers: Sequence[Worker]  # only if the growth is theirs
    projection: Projection | None
    in_forward: str = ""  # the class of the model whose forward pass is running
    unweighed: Place | None = None  # the largest variable that could only be weighed in part
    failure: str = ""  # the error that kept the variables from being weighed
    next_step: int = 0  # what an optimizer's step needs, if the stop is because it would not fit


def warning(growth: Growth) -> str:
    line = growth.line
    left = f"it reaches the limit in {wording.duration(line.room / growth.rate)}"
    outcome = "" if line.kills else " nbmem will not stop the cell there, unless you run `%memguard SIZE`."
    start = f"RAM is at {_level(line)}, growing by {_rate(growth.rate)}"
    start += f": {left}." if line.room > 0 else "."
    return " ".join([f"nbmem: {start}", *_causes(growth)]) + outcome


def stop(growth: Growth, damage: Sequence[str], cancelled: int, was_swallowed: bool) -> str:
    """`damage` has a sentence for each piece of work that was cut short."""
    said = [f"nbmem stopped this cell at {_level(growth.line)},"]
    if growth.next_step:
        said.append(f"before an optimizer's step that needs at least {size(growth.next_step)} more.")
    else:
        said.append(f"growing by {_rate(growth.rate)}.")
    said += _causes(growth) if growth.place or not growth.next_step else ()
    if was_swallowed:
        said.append(
            "An earlier stop was swallowed, by an `except` block or a finalizer, and the cell went on."
        )
    if cancelled:
        said.append(cancelled_jobs(cancelled))
    return " ".join([*said, *(damage or ["Your variables are intact."]), _TURN_OFF])


def cancelled_jobs(number: int) -> str:
    return f"nbmem cancelled {wording.count(number, 'queued job')}."


def warning_after_a_cell(line: Line, gained: int, largest: Place | None) -> str:
    said = f"nbmem: RAM is at {_level(line)} after this cell, which added {size(gained)}."
    return " ".join([said, *_largest(largest)])


def stop_after_a_cell(line: Line, gained: int, largest: Place | None) -> str:
    return " ".join(
        [
            f"nbmem stopped here, at {_level(line)}. This cell ran to its end and added {size(gained)},",
            f"and only {size(max(0, line.room))} is left.",
            *_largest(largest),
            "Your variables are intact. Free some before you go on.",
            _TURN_OFF,
        ]
    )


def status(setting: str, is_hard: bool, lines: Sequence[Line]) -> str:
    line = nearest_that_kills(lines)
    level = f"RAM is at {_level(line)}."
    if setting == "off":
        return f"The guard is off. {level} `%memguard on` turns it on."
    said = [f"The guard is on. {level} A growing cell is stopped shortly before that."]
    if line.room <= 0:
        said.append("That is less than is in use already, so any cell that grows will be stopped.")
    if is_hard:
        said.append("Any one allocation that would pass it is refused.")
    for other in lines:
        if not other.kills:
            said.append(f"{other.name} ({size(other.limit)}) only gets a warning.")
        elif other.name == CHOSEN and other is not line:
            said.append(f"Your own limit, {size(other.limit)}, is further off.")
    return "\n".join(said)


def _level(line: Line) -> str:
    return f"{size(line.used)} of {size(line.limit)} ({line.name})"


def _largest(place: Place | None) -> Iterator[str]:
    if place and place.nbytes >= wording.MIB:
        yield f"The largest holder is {place.label}, with {_amount(place)}."


def _rate(rate: float) -> str:
    return f"{size(int(rate))}/s" if rate >= wording.MIB else f"{size(int(60 * rate))}/min"


def _amount(place: Place) -> str:
    return f"{'at least' if place.is_partial else 'about'} {size(place.nbytes)}"


def _causes(growth: Growth) -> Iterator[str]:
    place = growth.place
    if growth.workers:
        yield (
            f"The growth is in {wording.count(len(growth.workers), 'worker')}, with "
            f"{size(sum(each.private for each in growth.workers))} of private memory. "
            "Use fewer (`num_workers`)."
        )
    elif place:
        items = f" in {wording.count(place.items, 'item')}" if place.items else ""
        yield f"{place.label} is growing, and holds {_amount(place)}{items}."
        if place.items and place.capacity and place.capacity > place.items:
            full = size(place.nbytes * place.capacity // place.items)
            yield f"Full, at {place.capacity:,} items, it will hold {full}."
    elif growth.failure:
        yield f"nbmem could not tell what is growing ({growth.failure})."
    elif growth.in_forward:
        yield f"The growth is in the activations of a forward pass through {growth.in_forward}."
    elif growth.unweighed:
        yield f"It may be in {growth.unweighed.label}, which has too many parts to weigh now."
    else:
        yield "No variable explains it, so it is in a value still being built, or inside a library."
    if projection := growth.projection:
        yield (
            f"The progress bar is at {projection.done:,.0f} of {projection.total:,.0f}, "
            f"so finishing needs about {size(growth.line.used + projection.more)} in all."
        )
