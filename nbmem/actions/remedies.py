"""The narrowest changes that let go of an object."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from nbmem import thresholds, wording
from nbmem.actions import Action, Change, changes, cut_of
from nbmem.analysis import Snapshot
from nbmem.heap import Owner
from nbmem.heap.safe_access import CONTAINERS
from nbmem.libraries.torch import autograd, tensors


@dataclass
class Remedy:
    """Some changes, and the paths that they edit, from which the label is written."""

    changes: list[Change] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)  # names
    blanked: list[str] = field(default_factory=list)  # paths
    detached: list[str] = field(default_factory=list)  # paths
    awaiting: list[int] = field(default_factory=list)  # results that keep their graphs for a later backward
    backward_reaches: str = ""  # what such a backward would affect, in words

    def action(self) -> Action:
        parts = (("remove", self.removed), ("clear", self.blanked), ("detach", self.detached))
        text = ", ".join(f"{word} {wording.listing(paths, 3)}" for word, paths in parts if paths)
        return Action(text[:1].upper() + text[1:], self.changes)


def remove_names(snapshot: Snapshot, owners: Collection[Owner]) -> Remedy:
    roots = [root for owner in owners for root in snapshot.heap.roots_of[owner] if root.slot]
    return Remedy([changes.drop_root(root) for root in roots], [root.path for root in roots])


def empty_containers(snapshot: Snapshot, nodes: list[int]) -> Action:
    made = [changes.remove_items(snapshot, node) for node in nodes]
    return Action(f"Empty {wording.listing(map(snapshot.paths.to, nodes), 3)}", made)


def let_go(snapshot: Snapshot, nodes: set[int], in_place: bool = False) -> Remedy:
    """Remove the names of `nodes`, and unless `in_place`, those of wrappers such as a trainer.

    Containers, models and classes have other uses, so they stay and only lose the one entry.
    """
    heap, paths = snapshot.heap, snapshot.paths

    def is_removed(owner: Owner) -> bool:
        node = snapshot.node_of(owner)
        stays = in_place or node in snapshot.modules or snapshot.is_a(node, (*CONTAINERS, type))
        return node in nodes or not stays

    owners = snapshot.users_of(nodes)
    remedy = remove_names(snapshot, [owner for owner in owners if is_removed(owner)])
    staying = [owner for owner in owners if not is_removed(owner)]
    holders = heap.below(map(snapshot.node_of, staying), avoid=nodes)
    held: dict[int, list[int]] = defaultdict(list)
    for node in sorted(nodes):
        for parent in holders.intersection(heap.parents[node]):
            held[parent].append(node)
    for parent, children in sorted(held.items()):
        route = paths.route(parent)
        if snapshot.is_a(parent, tuple):
            made = [changes.blank_in_tuple(snapshot, parent, children, paths.spell(route))]
            labels = [f"{paths.spell(route)} -> {heap.title(children[0])}"]
        else:
            made, labels = [], []
            for child in children:
                onward = route._replace(nodes=[*route.nodes, child])
                made.append(changes.blank_edge(snapshot, parent, child, paths.spell(onward)))
                labels += (paths.spell(onward, step) for step, _ in paths.steps(parent, child))
        if all(made):
            remedy.changes += filter(None, made)
            remedy.blanked += labels
    return remedy


def retire(
    snapshot: Snapshot, nodes: set[int], weights: set[int], in_place: bool = False, is_safe: bool = False
) -> Remedy:
    """Let go of `nodes`, and of the optimizers, schedulers and graphs that would keep `weights` alive.

    See `add_graphs` for `is_safe`.
    """
    optimizers = {n for n in snapshot.optimizers if (own := snapshot.trained_by(n)) and own <= weights}
    remedy = let_go(snapshot, nodes | optimizers | snapshot.schedulers_of(optimizers), in_place)
    add_graphs(snapshot, remedy, weights, is_safe)
    return remedy


def add_graphs(snapshot: Snapshot, remedy: Remedy, weights: set[int], is_safe: bool) -> None:
    """Have `remedy` detach the results whose graphs would keep `weights` alive.

    The graphs all stay if a backward through one of them could reach something else of the user's.
    With `is_safe` they stay if any backward can still run, because undo could not bring that back.
    """
    heap = snapshot.heap
    already_dead = heap.dead_after(cut_of(remedy.changes))
    not_graphs = heap.masks.keys() - snapshot.graph_nodes - snapshot.results - weights
    results = (snapshot.results & heap.above(weights, avoid=not_graphs)) - already_dead - weights
    if not results:
        return
    graphs = _Graphs(snapshot, results)
    offered = {node: changes.free_graph(snapshot, node, node in graphs.spent) for node in sorted(results)}
    made = {node: change for node, change in offered.items() if change}
    dying = snapshot.dead_with_leftovers(cut_of([*remedy.changes, *made.values()]))
    remedy.backward_reaches = graphs.backward_reaches(dying)
    if is_safe and graphs.spent != results:
        remedy.backward_reaches = remedy.backward_reaches or "those weights"
    if remedy.backward_reaches:
        remedy.awaiting = sorted(results)
    else:
        remedy.changes += made.values()
        remedy.detached += map(snapshot.paths.to, made)


def detach(snapshot: Snapshot, node: int) -> Change | None:
    """Cut a tensor from its graph. If it is a view of a small part of its storage, copy that part."""
    tensor, heap = snapshot.objects[node], snapshot.heap
    if node in heap.batches:
        own = heap.buffers.keys() & heap.kids[node]
        # Its memory goes only if its members are just the results and a storage for each.
        can_copy = heap.count(own) == len(tensors.results_in(tensor)) == len(tensor.members) / 2
    else:
        own, can_copy = snapshot.buffers_of([node]), tensors.is_strided(tensor)
    is_slice = can_copy and tensors.shown_by_device(tensor).total() <= thresholds.SLICE_SHARE * heap.size(own)
    return changes.make_independent(snapshot, node, copy_values=is_slice)


class _Graphs:
    """The autograd graphs behind `results`. A graph is spent if a backward has freed some part of it."""

    def __init__(self, snapshot: Snapshot, results: set[int]) -> None:
        self._snapshot, heap = snapshot, snapshot.heap
        self._grad_fns = {node: snapshot.kid_in(node, snapshot.graph_nodes) for node in results}
        # Nodes that lead to no buffer have no mask, but a backward runs through them too.
        others = set(range(len(heap.objects))) - snapshot.graph_nodes if results else set()
        self._nodes = heap.below((n for n in self._grad_fns.values() if n is not None), avoid=others)
        readers = ((node, heap.readers[node]) for node in self._nodes)
        freed = {
            n for n, each in readers if type(each) is autograd.NodeReader and each.is_spent(heap.objects[n])
        }
        freed.update(
            n for n in self._nodes & heap.batches.keys() if autograd.has_spent_nodes(heap.batches[n])
        )
        spent = heap.above(freed, avoid=others)
        self.spent = {node for node in results if self._grad_fns[node] in spent}  # Their backward raises.
        tops = (self._grad_fns[node] for node in results - self.spent)
        self._pending = heap.below((top for top in tops if top is not None), avoid=others)
        # Saved tensors on top of a spent graph are new, and `autograd.grad` can still go that far.
        saving = (n for n in self._nodes - freed if not snapshot.tensors.isdisjoint(heap.kids[n]))
        self._usable = heap.below(spent.intersection(saving), avoid=others | freed)

    def backward_reaches(self, dying: set[int]) -> str:
        """Words for something of the user's that a backward can reach once `dying` is gone, if any."""
        snapshot = self._snapshot
        heap, objects = snapshot.heap, snapshot.objects
        for node in sorted(self._nodes):
            is_pending = node in self._pending
            if is_pending and autograd.is_users_function(objects[node]):
                return f"the autograd function {heap.title(node)}"
            for leaf in snapshot.nodes([autograd.leaf_of(objects[node])]):
                if leaf not in dying and heap.masks.get(leaf):
                    return f"`{snapshot.paths.to(leaf)}`"
                if is_pending and tensors.has_hooks(objects[leaf]):
                    return "a parameter's hook"
        inner = {kid for node in self._pending | self._usable for kid in heap.kids[node]}
        for node, grad_fn in sorted(self._grad_fns.items()):
            has_hooks = node not in heap.batches and tensors.has_hooks(objects[node])  # No member has any.
            if grad_fn in inner or (grad_fn in self._pending and has_hooks):
                return f"`{snapshot.paths.to(node)}`"
        return ""
