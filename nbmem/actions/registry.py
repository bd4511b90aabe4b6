"""The actions that are offered for any finding, after its rule's own. To add one, list its class here."""

from __future__ import annotations

from nbmem import wording
from nbmem.actions import Action, Change, changes
from nbmem.analysis import Snapshot
from nbmem.heap import LEFTOVER, Kind, names


class CollectGarbage(Action):
    """It needs no change of its own, since every cleanup collects garbage."""

    @classmethod
    def offer(cls, snapshot: Snapshot, buffers: set[int]) -> Action | None:
        is_garbage = buffers and not snapshot.heap.owners_of(buffers)
        return cls("Collect garbage", [], "import gc; gc.collect()") if is_garbage else None


class DropLeftovers(Action):
    """For memory that only old outputs, the last traceback or the undo stack hold."""

    @classmethod
    def offer(cls, snapshot: Snapshot, buffers: set[int]) -> Action | None:
        owners = snapshot.heap.owners_of(buffers)
        if not owners or any(owner.kind not in LEFTOVER for owner in owners):
            return None
        outputs = "these outputs" if "(" in owners[-1].name else wording.listing(names(owners), 3)
        labels = {
            Kind.OUTPUT: f"Drop {outputs}",
            Kind.TRACEBACK: "Forget the last traceback",
            Kind.UNDO: "Move what undo needs to disk",
        }
        return cls(labels[owners[0].kind], drop_leftovers(snapshot, buffers))


ACTIONS: list[type[Action]] = [CollectGarbage, DropLeftovers]


def drop_leftovers(snapshot: Snapshot, buffers: set[int]) -> list[Change]:
    """The changes that make old outputs, the last traceback and the undo stack let go of `buffers`."""
    heap = snapshot.heap
    owners = [owner for owner in heap.owners_of(buffers) if owner.kind in LEFTOVER]
    above = heap.above(buffers) if owners else set()
    roots = [root for owner in owners for root in heap.roots_of[owner]]
    return [
        changes.drop_root(root) for root in roots if root.node in above or root.owner.kind is Kind.TRACEBACK
    ]
