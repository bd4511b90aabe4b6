"""The command that a stop offers for making room. It has to work as it is pasted, with RAM nearly full."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbmem.analysis import estimate
from nbmem.analysis.scan import Scope
from nbmem.guard.growth import Variable, list_variables
from nbmem.heap import Kind, safe_access
from nbmem.libraries.registry import reading_the_heap

_CAN_BE_CLEARED = (list, dict, set, deque)
_UNDO_FACTOR = 100  # Saving for undo needs up to this many times the room that the Python objects take.


class _Holder(NamedTuple):
    """A variable that is the object, or that has it near its surface."""

    name: str
    path: str
    where: str
    can_be_cleared: bool


def command(variable: Variable, others: Iterable[Variable], scope: Scope, room: int) -> str:
    """What frees `variable` once the cell has ended, or nothing if no command would."""
    with reading_the_heap():
        holders = list(_holders(variable.identity, scope))
    in_globals = [each for each in holders if not each.where]
    inside = [each for each in in_globals if each.path != each.name]
    # Removing a whole object, such as a trainer, would take far more than the container in it.
    if inside and inside[0].can_be_cleared and " -> " not in inside[0].path:
        return f"{inside[0].path}.clear()"
    if any(" on thread " in each.where for each in holders):
        return ""  # A stop ends no other thread, so that one goes on holding it.
    targets, saved = [each.name for each in in_globals], [variable]
    if targets:
        outputs = (each for each in scope.unnamed_entries() if each.owner.kind is Kind.OUTPUT)
        targets += {each.owner.name for each in outputs if id(each.slot.read()) == variable.identity}
    if variable.where or len(holders) > len(in_globals):
        # The traceback keeps the variables of functions. With no target, a cleanup forgets it anyway.
        targets += ["sys.last_traceback"] if targets else []
        saved += (each for each in others if each.where and each is not variable)
    is_whole = not any(each.is_partial for each in saved)
    can_undo = is_whole and _UNDO_FACTOR * sum(each.python_bytes for each in saved) < room
    return " ".join(["%memclean", *targets, *([] if can_undo else ["--no-undo"])])


def _holders(identity: int, scope: Scope) -> Iterator[_Holder]:
    boundaries = estimate.SizeEstimator(scope).boundaries
    for name, where, value in list_variables(scope):
        for path, part, _ in estimate.parts(name, value, boundaries, set()):
            if id(part) == identity:
                yield _Holder(name, path, where, safe_access.is_a(part, _CAN_BE_CLEARED))
