"""The command that a stop offers for making room. It has to work as it is pasted, with RAM nearly full."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from nbmem.analysis import estimate
from nbmem.analysis.scan import BYTES_PER_REFERENCE, Scope
from nbmem.guard.growth import Variable, list_variables
from nbmem.heap import Kind, safe_access
from nbmem.heap.walk import Walk
from nbmem.libraries.registry import reading_the_heap

_CAN_BE_CLEARED = (list, dict, set, deque)
_USABLE_SHARE = 1 / 10  # A cleanup may walk with a quarter of the room, but less may be left by then.


class _Holder(NamedTuple):
    """A variable that is the object, or that has it near its surface."""

    name: str
    path: str
    where: str
    can_be_cleared: bool


def command(variable: Variable, scope: Scope, room: int) -> str:
    """What frees `variable` once the cell has ended, or nothing if no command would."""
    with reading_the_heap():
        holders = list(_holders(variable.identity, scope))
    in_globals = [each for each in holders if not each.where]
    inside = [each for each in in_globals if each.path != each.name]
    # Removing a whole object, such as a trainer, would take far more than the container in it.
    if inside and inside[0].can_be_cleared and " -> " not in inside[0].path:
        return f"{inside[0].path}.clear()\n%memclean"  # The second line gives the memory back to the system.
    if any(" on thread " in each.where for each in holders):
        return ""  # A stop ends no other thread, so that one goes on holding it.
    targets = [each.name for each in in_globals]
    saved = list(map(scope.namespace.get, targets))
    if targets:
        outputs = (each for each in scope.unnamed_entries() if each.owner.kind is Kind.OUTPUT)
        targets += {each.owner.name for each in outputs if id(each.slot.read()) == variable.identity}
    if variable.where or len(holders) > len(in_globals):
        # The traceback keeps the variables of functions. With no target, a cleanup forgets it anyway.
        targets += ["sys.last_traceback"] if targets else []
        saved += (value for _, where, value in list_variables(scope) if where)
    return " ".join(["%memclean", *targets, *([] if _can_be_saved(saved, scope, room) else ["--no-undo"])])


def _can_be_saved(values: list[object], scope: Scope, room: int) -> bool:
    """A cleanup with undo needs the room to walk all that it saves, and pickle may copy any text in it."""
    with reading_the_heap():
        walk = Walk(scope.policy(), _USABLE_SHARE * room / BYTES_PER_REFERENCE)
        walk.add_all(values)
        walk.drain()
        estimator = estimate.SizeEstimator(scope)
        estimator.measure(values)
        return not walk.skipped and estimator.python_bytes < _USABLE_SHARE * room


def _holders(identity: int, scope: Scope) -> Iterator[_Holder]:
    boundaries = estimate.SizeEstimator(scope).boundaries
    for name, where, value in list_variables(scope):
        for path, part, _ in estimate.parts(name, value, boundaries, set()):
            if id(part) == identity:
                yield _Holder(name, path, where, safe_access.is_a(part, _CAN_BE_CLEARED))
