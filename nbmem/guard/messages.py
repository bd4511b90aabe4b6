"""The text of the guard's warnings, errors and status."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nbmem import thresholds, wording
from nbmem.devices.host.limits import CHOSEN, Limit, nearest_that_kills
from nbmem.devices.host.systems import SYSTEM
from nbmem.guard.growth import Growth, Variable
from nbmem.wording import size

_TURN_OFF = "`%memguard off` turns this off."
_END_WORKERS = "To go on, end the workers or use fewer (`num_workers`). `%memreport` lists them."
_SWALLOWED = "An earlier stop was swallowed, by an `except` block or a finalizer, and the cell went on."


def warning(growth: Growth) -> str:
    limit = growth.limit
    left = f"it reaches the limit in {wording.duration(limit.room / growth.rate)} if that goes on"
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
    if growth.workers:
        parts.append("A stop does not end them.")
    elif not growth.variable:
        if growth.unmeasured and not (growth.next_step or growth.in_forward):
            parts.append(f"It may be in {growth.unmeasured.label}, which has too many parts to measure now.")
        parts += _largest(growth.largest)
    if was_swallowed:
        parts.append(_SWALLOWED)
    if cancelled:
        parts.append(cancelled_jobs(cancelled))
    advice = _END_WORKERS if growth.workers else _way_out(growth.variable or growth.largest, growth.command)
    return " ".join([*parts, *(damage or ["Your variables are intact."]), _TURN_OFF]) + f"\n{advice}"


def cancelled_jobs(number: int) -> str:
    return f"nbmem cancelled {wording.count(number, 'queued job')}."


def warning_after_a_cell(limit: Limit, gained: int, by_workers: int, largest: Variable | None) -> str:
    added = f", which added {size(gained)}" if gained >= thresholds.LEAST_GAIN else ""
    parts = [f"nbmem: RAM is at {_level(limit)} after this cell{added}."]
    if by_workers >= thresholds.LEAST_GAIN:
        parts.append(f"Workers grew by about {size(by_workers)} meanwhile.")
    return " ".join([*parts, *_largest(largest)])


def stop_after_a_cell(limit: Limit, gained: int, largest: Variable | None, command: str) -> str:
    start = f"nbmem stopped here, at {_level(limit)}."
    cause = f"This cell ran to its end and added {size(gained)}, and only {size(max(0, limit.room))} is left."
    parts = [start, cause, *_largest(largest), "Your variables are intact.", _TURN_OFF]
    return " ".join(parts) + f"\n{_way_out(largest, command)}"


def status(setting: str, is_hard: bool, limits: Sequence[Limit]) -> str:
    limit = nearest_that_kills(limits)
    level = f"RAM is at {_level(limit)}."
    if setting == "off":
        return f"The guard is off. {level} `%memguard on` turns it on."
    parts = [f"The guard is on. {level} A growing cell is stopped shortly before that."]
    if limit.room <= 0:
        parts.append("That is less than is in use already, so any cell that grows will be stopped.")
    if is_hard and SYSTEM.has_hard_limit:
        parts.append("Any one allocation that would pass it is refused.")
    for other in limits:
        if not other.kills:
            parts.append(f"{other.name} ({size(other.total)}) only gets a warning.")
        elif other.name == CHOSEN and other is not limit:
            parts.append(f"Your own limit, {size(other.total)}, is further off.")
    return "\n".join(parts)


def _level(limit: Limit) -> str:
    """A limit that is shared counts more than the level that reports and plots show, so give both."""
    text = f"{size(limit.used)} of {size(limit.total)} ({limit.name})"
    return f"{size(limit.used - limit.others)} in this kernel and {text} in all" if limit.others else text


def _way_out(variable: Variable | None, command: str) -> str:
    """The command comes last, on a line of its own, so that it is easy to copy."""
    if not (variable and command):
        return "To go on, work in smaller pieces, or make room: `%memreport` shows what holds memory."
    can_undo = command.startswith("%") and not command.endswith("--no-undo")
    how = "and keeps a copy on disk for `%memundo`" if can_undo else "for good"
    return f"To go on, make room. This frees {variable.label} {how}:\n{command}"


def _largest(variable: Variable | None) -> Iterator[str]:
    if variable:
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
        yield f"The growth is in {workers}, with {private} of private memory."
    elif variable:
        items = f" in {wording.count(variable.items, 'item')}" if variable.items else ""
        yield f"{variable.label} is growing, and holds {_amount(variable)}{items}."
        if variable.items and variable.capacity and variable.capacity > variable.items:
            full = size(variable.nbytes * variable.capacity // variable.items)
            yield f"Full, at {variable.capacity:,} items, it will hold {full}."
    elif growth.failure:
        yield f"nbmem could not tell what is growing ({growth.failure})."
    elif growth.in_forward:
        yield f"The growth is likely in the activations of a forward pass through {growth.in_forward}."
    else:
        yield "No variable was seen to keep growing."
    if projection := growth.projection:
        progress = f"{projection.done:,.0f} of {projection.total:,.0f}"
        need = size(growth.limit.used + projection.more)
        yield f"The progress bar is at {progress}, so finishing needs about {need} in all."
