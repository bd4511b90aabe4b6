"""The figures of one failed allocation, and what a cleanup would do for the cell that failed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from nbmem import thresholds, wording
from nbmem.analysis import SAVED_FOR_BACKWARD, Snapshot
from nbmem.cleaning.plan import Plan, make_plan
from nbmem.devices import FailedAllocation
from nbmem.devices.host.limits import Limit
from nbmem.heap import Cut, Kind, Owner, names
from nbmem.libraries.torch import layers, models
from nbmem.parking.selection import Selection
from nbmem.records import Finding, Layer, Report, numbered
from nbmem.wording import size

_MINOR_ACTIVATIONS = 10  # Activations under 1/10 of the memory in use do not explain the error.
_SLACK = 20 * wording.MIB  # Allocators round a request up by this much, and their errors round the figures.


class EarlierError(NamedTuple):
    nbytes: int  # that its traceback held
    is_same_code: bool


class Failure:
    def __init__(
        self,
        snapshot: Snapshot,
        report: Report,
        request: FailedAllocation,
        limit: Limit,
        earlier: EarlierError | None,
    ) -> None:
        self.snapshot, self.request, self.limit, self.earlier = snapshot, request, limit, earlier
        heap, history, device = snapshot.heap, snapshot.history, report.devices[request.device]
        self.ledger, self.is_ram = snapshot.ledgers[device.name], device.name == "cpu"
        self.device = device = replace(device, limit=limit.total) if self.is_ram else device
        self.total = request.cap or device.limit or 0
        if self.is_ram:
            self.used, free = device.counted or 0, limit.room
        else:
            self.used, free = request.allocated or device.live or 0, request.free or 0
        self.findings = numbered(
            f for f in report.findings if f.device == device.name and f.verdict != "cache"
        )
        self.neighbors = tuple(each for each in report.neighbors if each.device == device.name)
        self.in_traceback = sum(each.bytes for each in self.findings if each.kind == "traceback")
        self.buffers = {node for node, buffer in heap.buffers.items() if buffer.device == device.name}
        # The cell makes these again when it is run again, so freeing them gains it nothing.
        self.own = {node for node in self.buffers if snapshot.births[node].last == (history.cell or -1)}
        # Much of what it had taken may have been freed as the error unwound its calls.
        run = history.cells[-1] if history.cells else None
        start, peak = (run.start.get(device.name, 0), run.peak.get(device.name, 0)) if run else (0, 0)
        self.taken = max(self.size(self.own), request.allocated - start if request.allocated else peak)
        self.reads = history.touched - history.overwritten
        # If the request should have fitted, the figures omit a limit or a rounding, so all of it counts.
        self.short_by = request.nbytes or 0
        if self.short_by and self.short_by > free:
            self.short_by -= free
        factor = 1 if self.short_by else thresholds.UNKNOWN_REQUEST_FACTOR
        significant = thresholds.SIGNIFICANT_SHARE * self.used * factor
        # Less than this explains little, and the next request would fail too.
        self.needed = max(self.short_by + _SLACK, significant, thresholds.CAUSE_SHARE * self.taken)

    def size(self, nodes: Iterable[int]) -> int:
        return self.snapshot.heap.size(self.buffers.intersection(nodes))

    @cached_property
    def graph_nodes(self) -> set[int]:
        """Those of the autograd graphs that the cell made or reads. Other graphs say nothing about it."""
        snapshot, heap = self.snapshot, self.snapshot.heap
        made = heap.above({node for node in self.own if snapshot.roles[node] == SAVED_FOR_BACKWARD})
        read = sum(heap.bits.get(Owner(Kind.NAME, name), 0) for name in self.reads)
        return {node for node in snapshot.graph_nodes if node in made or heap.masks.get(node, 0) & read}

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """Those of the model whose graph has saved the most, unless that is a minor part."""
        snapshot, heap, best = self.snapshot, self.snapshot.heap, list[Layer]()
        in_graphs = heap.below(self.graph_nodes)
        for node in sorted(snapshot.models):
            if heap.masks[node] and not in_graphs.isdisjoint(snapshot.weights(node)):
                model = snapshot.objects[node]
                named = [root.path for root in heap.roots_at.get(node, ()) if root.owner.kind is Kind.NAME]
                title = named[0] if named else heap.title(node)
                layer_of = layers.by_weights(heap, layers.layer_names(title, model))
                saved = layers.saved_activations(heap, layer_of, models.state(model).values())
                if saved.total() >= max(self.used // _MINOR_ACTIVATIONS, best[0].activations if best else 1):
                    best = layers.rows(title, model, saved, is_training=True)
        return tuple(best)

    def cleanup(self, targets: Sequence[str | Finding]) -> str:
        """The command that frees `targets`, and whether the same cell then gets further."""
        command, plan, freed = self._plan([*targets, *self._in_the_way()])
        copies = plan.allocates[self.device.name]
        text = f"`{command}` frees {size(self.size(freed) - copies)}."
        if removed := sorted(self.reads.intersection(root.path for root in plan.cut().roots)):
            return f"{text} This cell uses {wording.code(removed)}, so make a new one first."
        return f"{text} {self.enough(self.size(freed - self.own) - copies, self._sure_gain(freed) - copies)}"

    def park(self, targets: Sequence[str]) -> str | None:
        """The same for parking. None unless that moves nearly all that removing `targets` would free."""
        snapshot, heap, selection = self.snapshot, self.snapshot.heap, Selection(self.snapshot)
        storages, chosen = set[int](), list[str]()
        roots = {root.path: root for root in heap.roots if root.path in targets}
        # A model takes its optimizer's state along, and an output is often the same model.
        for name in sorted(roots, key=lambda name: roots[name].node not in snapshot.models):
            if self.size((owned := selection.owned_by([roots[name].node])) - storages):
                storages, chosen = storages | owned, [*chosen, name]
        read = snapshot.nodes(map(snapshot.scope.namespace.get, self.reads))
        to_disk = self.is_ram or self.size(storages) > snapshot.ram.limits()[0].room // 2
        moved = selection.to_park(storages, to_disk).storages & self.buffers
        if not moved.isdisjoint(selection.needed_by(read)):  # The cell would wake that again at once.
            return None
        if self.size(moved) < thresholds.PARKED_SHARE * self.size(self._plan(targets)[2] - self.own):
            return None
        place = "to disk" if to_disk else "to RAM"
        text = f"`{wording.park_command(' '.join(chosen), to_disk)}` moves it {place} until you next use it"
        command, _, freed = self._plan(self._in_the_way())
        if self.size(freed) >= max(1, snapshot.threshold):
            text += f", and `{command}` frees the {size(self.size(freed))} that this attempt has left"
        gained = moved | freed
        return f"{text}. {self.enough(self.size(gained - self.own), self._sure_gain(gained))}"

    def before_another_try(self, targets: Sequence[str | Finding] = ()) -> str:
        """The command that frees what the cell has left behind, if that is anything."""
        command, plan, freed = self._plan(targets or self._in_the_way())
        nbytes = self.size(freed) - plan.allocates[self.device.name]
        return f"Before another try, `{command}` frees {size(nbytes)}." if nbytes > 0 else ""

    def _in_the_way(self) -> list[str]:
        """The large variables that the cell made. Each would keep its value until another run replaces it."""
        snapshot = self.snapshot
        owners = (Owner(Kind.NAME, name) for name in sorted(snapshot.history.overwritten))
        sizes = {owner.name: self.size(self.own & set(snapshot.buffers_by_owner[owner])) for owner in owners}
        return [name for name, nbytes in sizes.items() if nbytes > thresholds.SIGNIFICANT_SHARE * self.used]

    def _plan(self, targets: Sequence[str | Finding]) -> tuple[str, Plan, set[int]]:
        """A command, its plan, and the buffers that it frees. It drops this error's traceback too."""
        snapshot, heap, targets = self.snapshot, self.snapshot.heap, list(dict.fromkeys(targets))
        if all(isinstance(each, Finding) and each.safe for each in targets):
            plan = make_plan(snapshot, [], undo=False)
            return "%memclean", plan, plan.buffers
        plan = make_plan(snapshot, targets, undo=False)
        words = [each if isinstance(each, str) else str(each.number) for each in targets]
        traceback = [owner for owner in heap.owners if owner.kind is Kind.TRACEBACK]
        more = heap.freed(Cut.join(plan.cut(), heap.cut_of(traceback))) - plan.buffers
        if self.size(more) < max(1, snapshot.threshold):
            more, traceback = set(), []
        return " ".join(["%memclean", *words, *names(traceback)]), plan, plan.buffers | more

    def _sure_gain(self, freed: set[int]) -> int:
        """The least room that the cell has gained when it comes to the same request again."""
        buffers, roles = self.snapshot.heap.buffers, self.snapshot.roles
        # What it leaves behind may be there twice. Weights that it has moved to the device will not.
        left = (node for node in self.own - freed if roles[node] != "weights")
        gain = self.size(freed - self.own) - self.size(left)
        if self.is_ram:
            return gain
        # A block is no use to a larger request unless its whole segment is free.
        own, both = ([buffers[n] for n in nodes & self.buffers] for nodes in (self.own, self.own | freed))
        before, after = self.ledger.would_return(own), self.ledger.would_return(both)
        return gain if before is None or after is None else min(gain, after - before)

    def enough(self, nbytes: int, sure: int | None = None) -> str:
        """Whether `nbytes` more would do. The cell is only `sure` to gain a part of them."""
        if not self.short_by:
            return "That gives the job more room; how much more it needs is not known."
        if nbytes < self.short_by:
            return f"That would not be enough: the request was {size(self.short_by)} short."
        if (nbytes if sure is None else sure) < self.needed:
            return f"The request was {size(self.short_by)} short, so that may not get the cell much further."
        return f"That would be enough for this request, which was {size(self.short_by)} short."
