"""RAM that grew outside tensors and arrays. It gets a note and not a finding: a list of texts is no leak."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from nbmem import thresholds, wording
from nbmem.analysis import Snapshot, estimate
from nbmem.devices import registry as backends
from nbmem.devices.host import malloc, process
from nbmem.history import RamChange
from nbmem.wording import size

_MOST_NAMES = 20
_MINOR_CELL = 20  # A cell with under 1/20 of the growth is not worth listing.
_MAIN_NAME = 3  # A name with under 1/3 of the growth does not explain it.


class _Levels(NamedTuple):
    anonymous: int
    allocated: int | None  # touched or not; None if it would have taken too long to read
    in_buffers: int
    modules: int
    devices: int


class UntrackedRamMeter:
    """`seconds` is how long the code ran, and limits how slow a reading may be. Tracked runs give inf."""

    def __init__(self, in_buffers: int, seconds: float = 0) -> None:
        self._levels = _read_levels(in_buffers, seconds)

    def after_cell(self, cell: int | None, seconds: float, in_buffers: int) -> RamChange | None:
        before = self._levels
        changes = process.anonymous() - before.anonymous, in_buffers - before.in_buffers
        if max(map(abs, changes)) < thresholds.UNTRACKED_RAM_STEP:
            return None
        now = self._levels = _read_levels(in_buffers, seconds)
        if now.allocated is None or before.allocated is None:
            return None
        # Both must have grown: a new `np.empty` raises only `allocated`, and filling it only `anonymous`.
        gained = min(now.anonymous - before.anonymous, now.allocated - before.allocated)
        if gained > 0:
            imports = thresholds.RAM_PER_IMPORT * max(0, now.modules - before.modules)
            # Starting a device takes an unknown amount of RAM.
            gained = max(0, gained - imports) if now.devices == before.devices else 0
        return RamChange(cell, gained, now.in_buffers - before.in_buffers)


def _read_levels(in_buffers: int, cell_seconds: float) -> _Levels:
    allocated = process.writable_address_space() or process.anonymous()
    net = allocated - malloc.kept() if malloc.is_quick_after(cell_seconds) else None
    return _Levels(process.anonymous(), net, in_buffers, len(sys.modules), len(backends.usage()))


def notes(snapshot: Snapshot, unattributed: int, only: Collection[int | None] | None) -> tuple[str, ...]:
    """The note about untracked RAM, if there is enough of it. `only` narrows it to those cells."""
    by_cell = {cell: n for cell, n in still_here(snapshot).items() if only is None or cell in only}
    total = min(sum(by_cell.values()), unattributed)
    if total < max(thresholds.NOTICEABLE_UNTRACKED_RAM, snapshot.threshold):
        return ()
    cells = [cell for cell, nbytes in by_cell.items() if _MINOR_CELL * nbytes >= total] or list(by_cell)
    where = f"cell{'s' if len(cells) > 1 else ''} {wording.listing(map(str, cells))}"
    name, nbytes = _largest_name(snapshot, min(cells))
    hint = f" `{name}` holds about {size(nbytes)} of Python objects." if _MAIN_NAME * nbytes >= total else ""
    return (
        f"RAM grew by {size(total)} in {where}, and no tensor or array explains it.{hint} "
        "To trace such memory to its lines, use memray: `%load_ext memray`, then `%%memray_flamegraph`.",
    )


def still_here(snapshot: Snapshot) -> Counter[int]:
    """Untracked bytes by the cell that added them. What a cell released comes off the latest gains."""
    ram_changes, found = snapshot.history.ram_changes, Counter[int]()
    at_most = sum(max(0, each.gained - each.in_buffers) for each in ram_changes)
    if at_most < thresholds.NOTICEABLE_UNTRACKED_RAM:
        return found
    by_span: Counter[tuple[int, int]] = Counter()  # The scans after cells may have missed some.
    for node, buffer in snapshot.heap.buffers.items():
        birth = snapshot.births[node]
        by_span[birth.first or 0, birth.last or 0] += buffer.nbytes * (buffer.device == "cpu")
    for cell, gained, in_buffers in ram_changes:
        made = sum(nbytes for (first, last), nbytes in by_span.items() if cell and first <= cell <= last)
        if cell and gained > 0:
            found[cell] += max(0, gained - max(in_buffers, made))
        released = min(0, in_buffers) - gained
        for earlier in reversed(list(found)) if released > 0 else ():
            taken = min(released, found[earlier])
            found[earlier], released = found[earlier] - taken, released - taken
    return +found


def _largest_name(snapshot: Snapshot, since: int) -> tuple[str, int]:
    scope, sizes = snapshot.scope, {"": 0}
    estimator = estimate.SizeEstimator(scope)
    recent = [name for name, usage in snapshot.history.names.items() if (usage.used_in or 0) >= since]
    for name in recent[:_MOST_NAMES]:
        before = estimator.python_bytes
        estimator.measure(scope.namespace.get(name))
        sizes[name] = int(estimator.python_bytes - before)
    return max(sizes.items(), key=lambda pair: pair[1])
