"""Carries out moves, one storage at a time. Each is whole or not made, so a failure leaves all usable."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nbmem import thresholds
from nbmem.cleaning.store import ShowProgress, progress_bar
from nbmem.devices import registry as backends
from nbmem.errors import NbmemError, brief, uninterrupted
from nbmem.heap import DISK, RAM, Parked
from nbmem.libraries.torch import moving, parked, tensors
from nbmem.parking.selection import Move
from nbmem.session import Session
from nbmem.wording import size


class NoRoom(NbmemError):
    """A device ran out during a move."""


def room_on(session: Session, device: str) -> float:
    if device != "cpu":
        room = backends.room(device)
        return float("inf") if room is None else room
    limit = session.ram.limits()[0]  # The guard would stop the next cell any nearer to the limit.
    return max(0, limit.room - min(thresholds.AMPLE_MARGIN, int(thresholds.MOST_MARGIN_SHARE * limit.total)))


def check_room_to_park(session: Session, moves: Sequence[Move]) -> None:
    needed: Counter[str | None] = Counter()
    for move in moves:
        needed[move.place] += move.extent.nbytes
    if needed[DISK]:
        session.store.folder_with_room(needed[DISK], session.settings)
    if needed[RAM] > room_on(session, "cpu"):
        backends.release_caches()
        if needed[RAM] > (room := int(room_on(session, "cpu"))):
            remedy = "Make room in RAM" if needed[DISK] else "Park it with --disk"
            raise NbmemError(f"it needs {size(needed[RAM])} of RAM, and {size(room)} can be spared. {remedy}")


def carry_out(session: Session, moves: list[Move], done: list[Move], label: str, show: ShowProgress) -> None:
    """Takes each move out of `moves` once it is made, and adds the way back to `done`."""
    homes = {move.home for move in moves}
    try:
        for device in homes:
            moving.wait_for(device)
        total = sum(move.extent.nbytes for move in moves)
        with progress_bar(label, total, show) as advance, moving.plain_operators():
            moves.reverse()
            try:
                while moves:
                    _make(session, moves, done, advance)
            finally:
                moves.reverse()
        for device in homes:
            moving.wait_for(device)
    except (OSError, MemoryError, RuntimeError) as error:
        is_full = backends.failed_allocation(error) is not None
        raise (NoRoom if is_full else NbmemError)(f"a copy failed ({brief(error)})") from None
    finally:
        session.tracker.bytes_by_name.recount()


def _make(session: Session, moves: list[Move], done: list[Move], advance: moving.Advance) -> None:
    """Make the last of `moves`."""
    move = moves[-1]
    old = moving.storage_of(move.tensors[0])
    if move.place == DISK:
        new = moving.copy_to_file(old, session.store.folder_with_room(0, session.settings), advance)
    else:
        new = moving.copy_to_device(old, "cpu" if move.place else move.home, advance)
    with uninterrupted():
        if move.place:
            parked.mark(new, Parked(move.place, move.home))
        moving.point_to(new, move.tensors)
        extent = tensors.StorageReader().extent(new)
        assert extent is not None
        session.tracker.bytes_by_name.note_move(old, new, extent)
        before = move.extent.parked
        done.append(replace(moves.pop(), extent=extent, place=before.place if before else None))
