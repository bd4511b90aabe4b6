"""RAM that no buffer explains. It gets a note and not a finding, since nothing is known about it."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from nbmem import thresholds, wording
from nbmem.analysis import Snapshot
from nbmem.devices import registry as backends
from nbmem.devices.host import malloc, pools, process
from nbmem.devices.host.systems import SYSTEM
from nbmem.heap import Kind, names, safe_access
from nbmem.history import RamChange
from nbmem.wording import size

_MINOR_CELL = 20  # A cell with under 1/20 of the growth is not worth listing.
_WITH_MEMRAY = (
    "To trace such memory to its lines, use memray: `%load_ext memray`, then `%%memray_flamegraph`."
)
_WITHOUT_MEMRAY = "To trace such memory to its lines, run that code under `%%memtrack --lines`."


class _Levels(NamedTuple):
    anonymous: int
    # Without what allocators keep: the written bytes, and all bytes. None if reading would take too long.
    in_use: tuple[int, int] | None
    in_buffers: int
    modules: int
    devices: int
    knows_caches: bool


class UntrackedRamMeter:
    """`seconds` is how long the code ran, and limits how slow a reading may be. Tracked runs give inf."""

    def __init__(self, in_buffers: int, seconds: float = 0) -> None:
        self._levels = _read_levels(in_buffers, seconds)
        self._sample, self._while_importing = (self._levels.anonymous, len(sys.modules), False), 0
        # What the interpreter and imports have taken. Earlier imports were not seen, so they are estimated.
        in_use = self._levels.in_use[0] if self._levels.in_use else self._levels.anonymous
        self.imported = min(thresholds.RAM_PER_EARLIER_IMPORT * len(sys.modules), max(0, in_use - in_buffers))

    def sample(self) -> None:
        """Call it often while code runs. Growth between two calls is an import's if one was under way."""
        anonymous, modules, was_importing = self._sample
        is_importing = bool(safe_access.loaded("importlib._bootstrap", "_module_locks"))
        now = self._sample = process.anonymous(), len(sys.modules), is_importing
        if was_importing or is_importing or now[1] > modules:
            self._while_importing += now[0] - anonymous

    def explain(self, nbytes: int) -> None:
        """Some of the last change has been made a buffer."""
        self._levels = self._levels._replace(in_buffers=self._levels.in_buffers + nbytes)

    def after_cell(
        self, cell: int | None, seconds: float, in_buffers: int, grown: int = 0
    ) -> RamChange | None:
        """`grown` is the change in malloc's count, which shows growth into memory that it had kept."""
        self.sample()
        before = self._levels
        changes = self._sample[0] - before.anonymous, in_buffers - before.in_buffers, grown
        if max(map(abs, changes)) < thresholds.WORTH_A_HEAP_SEARCH:
            return None
        now = self._levels = _read_levels(in_buffers, seconds)
        most = thresholds.LEAST_MEASURED + thresholds.RAM_PER_IMPORT * max(0, now.modules - before.modules)
        imports, self._while_importing = max(0, min(self._while_importing, most)), 0
        if now.in_use is None or before.in_use is None:
            self.imported += imports
            return None
        # Both must have grown: a new `np.empty` raises only the second, and filling it only the first.
        gained = min(now.in_use[0] - before.in_use[0], now.in_use[1] - before.in_use[1])
        # Where an allocator can keep freed buffers unseen, RAM that stays level is no sign of other growth.
        into_buffers = changes[1] if now.knows_caches else max(changes[1], min(0, gained))
        unexplained = max(0, gained - into_buffers)
        # Starting a device loads libraries too.
        imports = min(imports, unexplained) if now.devices == before.devices else unexplained
        self.imported += imports
        return RamChange(cell, gained - imports, into_buffers)


def _read_levels(in_buffers: int, cell_seconds: float) -> _Levels:
    anonymous, in_use, cached = process.anonymous(), None, None
    if malloc.is_quick_after(cell_seconds):
        in_arenas, cached = pools.free_in_pythons_arenas() or 0, malloc.cached()
        # Windows counts memory before it is written, and also counts what is reserved to back a GPU's.
        written = min(anonymous, SYSTEM.resident() + (SYSTEM.swapped() or 0))
        for_devices = backends.reserved_in_ram()
        written -= for_devices + (cached or 0) + in_arenas + pools.free_in_arrows_pool()
        # Arrow reserves its address space a GiB at a time, so that shows nothing of what it uses.
        reserved = SYSTEM.writable_address_space() or anonymous - for_devices
        in_use = written, reserved - malloc.kept() - in_arenas + pools.used_in_arrows_pool()
    knows_caches = cached is not None and not malloc.misses_tensors()
    return _Levels(anonymous, in_use, in_buffers, len(sys.modules), len(backends.usage()), knows_caches)


def notes(snapshot: Snapshot, unattributed: int, only: Collection[int | None] | None) -> tuple[str, ...]:
    """The note about untracked RAM, if there is enough of it. `only` narrows it to those cells."""
    least = max(thresholds.NOTICEABLE_UNTRACKED_RAM, snapshot.threshold)
    by_cell = {cell: n for cell, n in still_here(snapshot).items() if only is None or cell in only}
    overhead = min(unattributed, sum(each.overhead for each in snapshot.heap.batches.values()))
    total = min(sum(by_cell.values()), unattributed) - int(thresholds.MOST_OVERHEAD * overhead)
    found = [_about_overhead(snapshot, overhead)] if overhead >= least else []
    if total >= least:
        cells = [cell for cell, nbytes in by_cell.items() if _MINOR_CELL * nbytes >= total] or list(by_cell)
        where = f"cell{'s' if len(cells) > 1 else ''} {wording.listing(map(str, cells))}"
        advice = _WITH_MEMRAY if SYSTEM.has_memray else _WITHOUT_MEMRAY
        found.append(
            f"RAM grew by {size(total)} in {where}, and nothing that nbmem can see explains it. {advice}"
        )
    if only is None and unattributed >= least:
        above = snapshot.heap.above(snapshot.unmeasured)
        paths = [
            root.path for root in snapshot.heap.roots if root.node in above and root.owner.kind is Kind.NAME
        ]
        if paths:
            found.append(f"Size unknown: nbmem cannot look into the native objects in {wording.code(paths)}.")
    return tuple(found)


def _about_overhead(snapshot: Snapshot, nbytes: int) -> str:
    heap = snapshot.heap
    least = max(each.overhead for each in heap.batches.values()) / _MINOR_CELL
    owners = heap.owners_of(node for node, each in heap.batches.items() if each.overhead >= least)
    return (
        f"About {size(nbytes)} of the unattributed RAM is for the very many tensors or autograd nodes in "
        f"{wording.code(names(owners)) or 'garbage'}. Each takes a few hundred bytes beside its values."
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
