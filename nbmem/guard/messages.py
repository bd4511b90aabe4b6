"""The text of the guard's warnings, errors and status."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbmem import wording
from nbmem.devices.host.limits import CHOSEN, Limit, nearest_that_kills
from nbmem.guard.growth import Growth, Variable
from nbmem.wording import size

_TURN_OFF = "`%memguard off` turns this off."
_SWALLOWED = "An earlier stop was swallowed, by an `except` block or a finalizer, and the cell went on."


def warning(growth: Growth) -> str:
    limit = growth.limit
    left = f"it reaches the limit in {wording.duration(limit.room / growth.rate)}"
    outcome = "" if limit.kills else " nbmem will not stop the cell there, unless you run `%memguard SIZE`."
    start = f"RAM is at {_level(limit)}, growing by {_rate(growth.rate)}"
    start += f": {left}." if limit.room > 0 else "."
    return " ".join([f"nbmem: {start}", *_causes(growth)]) + outcome


def stop(growth: Growth, damage: Sequence[str], cancelled: int, was_swallowed: bool) -> str:
    """`damage` has a sentence for each piece of work that was cut short."""
    parts = [f"nbmem stopped this cell at {_level(growth.limit)},"]
    if growth.next_step:
        parts.append(f"before an optimizer's step that needs at least {size(growth.next_step)} more.")
    else:
        parts.append(f"growing by {_rate(growth.rate)}.")
    parts += _causes(growth) if growth.variable or not growth.next_step else ()
    if was_swallowed:
        parts.append(_SWALLOWED)
    if cancelled:
        parts.append(cancelled_jobs(cancelled))
    return " ".join([*parts, *(damage or ["Your variables are intact."]), _TURN_OFF])


def cancelled_jobs(number: int) -> str:
    return f"nbmem cancelled {wording.count(number, 'queued job')}."


def warning_after_a_cell(limit: Limit, gained: int, largest: Variable | None) -> str:
    start = f"nbmem: RAM is at {_level(limit)} after this cell, which added {size(gained)}."
    return " ".join([start, *_largest(largest)])


def stop_after_a_cell(limit: Limit, gained: int, largest: Variable | None) -> str:
    start = f"nbmem stopped here, at {_level(limit)}."
    cause = f"This cell ran to its end and added {size(gained)}, and only {size(max(0, limit.room))} is left."
    advice = "Your variables are intact. Free some before you go on."
    return " ".join([start, cause, *_largest(largest), advice, _TURN_OFF])


def status(setting: str, is_hard: bool, limits: Sequence[Limit]) -> str:
    limit = nearest_that_kills(limits)
    level = f"RAM is at {_level(limit)}."
    if setting == "off":
        return f"The guard is off. {level} `%memguard on` turns it on."
    parts = [f"The guard is on. {level} A growing cell is stopped shortly before that."]
    if limit.room <= 0:
        parts.append("That is less than is in use already, so any cell that grows will be stopped.")
    if is_hard:
        parts.append("Any one allocation that would pass it is refused.")
    for other in limits:
        if not other.kills:
            parts.append(f"{other.name} ({size(other.total)}) only gets a warning.")
        elif other.name == CHOSEN and other is not limit:
            parts.append(f"Your own limit, {size(other.total)}, is further off.")
    return "\n".join(parts)


def _level(limit: Limit) -> str:
    return f"{size(limit.used)} of {size(limit.total)} ({limit.name})"


def _largest(variable: Variable | None) -> Iterator[str]:
    if variable and variable.nbytes >= wording.MIB:
        yield f"The largest holder is {variable.label}, with {_amount(variable)}."


def _rate(rate: float) -> str:
    return f"{size(int(rate))}/s" if rate >= wording.MIB else f"{size(int(60 * rate))}/min"


def _amount(variable: Variable) -> str:
    return f"{'at least' if variable.is_partial else 'about'} {size(variable.nbytes)}"


def _causes(growth: Growth) -> Iterator[str]:
    variable = growth.variable
    if growth.workers:
        workers = wording.count(len(growth.workers), "worker")
        private = size(sum(each.private for each in growth.workers))
        yield f"The growth is in {workers}, with {private} of private memory. Use fewer (`num_workers`)."
    elif variable:
        items = f" in {wording.count(variable.items, 'item')}" if variable.items else ""
        yield f"{variable.label} is growing, and holds {_amount(variable)}{items}."
        if variable.items and variable.capacity and variable.capacity > variable.items:
            full = size(variable.nbytes * variable.capacity // variable.items)
            yield f"Full, at {variable.capacity:,} items, it will hold {full}."
    elif growth.failure:
        yield f"nbmem could not tell what is growing ({growth.failure})."
    elif growth.in_forward:
        yield f"The growth is in the activations of a forward pass through {growth.in_forward}."
    elif growth.unmeasured:
        yield f"It may be in {growth.unmeasured.label}, which has too many parts to measure now."
    else:
        yield "No variable explains it, so it is in a value still being built, or inside a library."
    if projection := growth.projection:
        progress = f"{projection.done:,.0f} of {projection.total:,.0f}"
        need = size(growth.limit.used + projection.more)
        yield f"The progress bar is at {progress}, so finishing needs about {need} in all."
