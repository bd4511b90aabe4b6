"""RAM that grew outside tensors and arrays. It is a note and not a finding: a list of texts is no leak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from nbmem import wording
from nbmem.adapters import estimate
from nbmem.findings.evidence import Evidence
from nbmem.wording import MIB, size

_NOTICEABLE = 48 * MIB
_MOST_NAMES = 20


def notes(
    evidence: Evidence, unattributed: int, only: Collection[int | None] | None = None
) -> tuple[str, ...]:
    """`only` narrows it to those cells."""
    by_cell = {cell: n for cell, n in still_here(evidence).items() if only is None or cell in only}
    total = min(sum(by_cell.values()), unattributed)
    if total < max(_NOTICEABLE, evidence.threshold):
        return ()
    cells = [cell for cell, nbytes in by_cell.items() if 20 * nbytes >= total] or list(by_cell)
    where = f"cell{'s' if len(cells) > 1 else ''} {wording.listing(map(str, cells))}"
    name, nbytes = _heaviest_name(evidence, min(cells))
    lead = f" `{name}` holds about {size(nbytes)} of Python objects." if 3 * nbytes >= total else ""
    return (
        f"RAM grew by {size(total)} in {where}, and no tensor or array explains it.{lead} "
        "To trace such memory to its lines, use memray: `%load_ext memray`, then `%%memray_flamegraph`.",
    )


def still_here(evidence: Evidence) -> Counter[int]:
    """By cell. What a later cell gave back comes off the latest gains."""
    surpluses, found = evidence.history.surpluses, Counter[int]()
    if sum(max(0, each.gained - each.in_buffers) for each in surpluses) < _NOTICEABLE:
        return found
    born: Counter[tuple[int, int]] = Counter()  # the short walks may have missed some
    for node, buffer in evidence.heap.buffers.items():
        birth = evidence.snapshot.births[node]
        born[birth.first or 0, birth.last or 0] += buffer.nbytes * (buffer.device == "cpu")
    for cell, gained, in_buffers in surpluses:
        made = sum(nbytes for (first, last), nbytes in born.items() if cell and first <= cell <= last)
        if cell and gained > 0:
            found[cell] += max(0, gained - max(in_buffers, made))
        released = min(0, in_buffers) - gained
        for earlier in reversed(list(found)) if released > 0 else ():
            taken = min(released, found[earlier])
            found[earlier], released = found[earlier] - taken, released - taken
    return +found


def _heaviest_name(evidence: Evidence, since: int) -> tuple[str, int]:
    scope, weights = evidence.snapshot.scope, {"": 0}
    scales = estimate.Scales(scope)
    for name in [name for name, usage in evidence.history.names.items() if (usage.used_in or 0) >= since][
        :_MOST_NAMES
    ]:
        before = scales.python_bytes
        scales.weigh(scope.namespace.get(name))
        weights[name] = int(scales.python_bytes - before)
    return max(weights.items(), key=lambda pair: pair[1])
