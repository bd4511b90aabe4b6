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


class Growth(NamedTuple):
    line: Line
    rate: float  # bytes a second
    place: Place | None
    workers: Sequence[Worker]  # only if the growth is theirs
    projection: Projection | None
    in_forward: str = ""  # the class of the model whose forward pass is running
    unweighed: Place | None = None  # the largest variable that could only be weighed in part
    failure: str = ""  # the error that kept the variables from being weighed


def warning(growth: Growth) -> str:
    line = growth.line
    left = f"it reaches the limit in {wording.duration(line.room / growth.rate)}"
    outcome = "" if line.kills else " nbmem will not stop the cell there, unless you run `%memguard SIZE`."
    start = (
        f"RAM is at {size(line.used)} of {size(line.limit)} ({line.name}), growing by {_rate(growth.rate)}"
    )
    start += f": {left}." if line.room > 0 else "."
    return " ".join([f"nbmem: {start}", *_causes(growth)]) + outcome


def stop(growth: Growth) -> str:
    line = growth.line
    return " ".join(
        [
            f"nbmem stopped this cell at {size(line.used)} of {size(line.limit)} ({line.name}),",
            f"growing by {_rate(growth.rate)}.",
            *_causes(growth),
            "Your variables are intact. `%memguard off` turns this off.",
        ]
    )


def status(setting: str, is_hard: bool, lines: Sequence[Line]) -> str:
    line = nearest_that_kills(lines)
    level = f"RAM is at {size(line.used)} of {size(line.limit)} ({line.name})."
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
