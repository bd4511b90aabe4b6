"""The narrowest changes that let go of an object, with the same thing as code that the user could type."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from nbmem import wording
from nbmem.actions import changes
from nbmem.actions.changes import Change
from nbmem.adapters import models, tensors
from nbmem.adapters.inventory import CONTAINERS
from nbmem.findings.backward import Graphs
from nbmem.findings.evidence import Diagnosis, Evidence, cut_of, holding, names
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.walk import reach

_MOST_EXAMINED = 8
_MOST_LINES = 3


def _as_code(lines: list[str], is_all: bool = True) -> str:
    more = "" if is_all and len(lines) <= _MOST_LINES else ", and so on"
    return f"`{'; '.join(lines[:_MOST_LINES])}`{more}"


@dataclass
class Remedy:
    changes: list[Change] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)  # names
    blanked: list[str] = field(default_factory=list)  # paths
    detached: list[str] = field(default_factory=list)  # paths
    awaiting: list[int] = field(default_factory=list)  # results that keep their graphs, because of `observer`
    observer: str = ""

    def code(self) -> str:
        lines = [f"del {', '.join(self.removed)}"] if self.removed else []
        lines += [f"{path} = None" for path in self.blanked if " -> " not in path]
        lines += [f"{path} = {path}.detach()" for path in self.detached if " -> " not in path]
        return _as_code(lines) if lines else ""

    def advice(self, lead: str = "Run") -> str:
        return f"{lead} {self.code()}." if self.code() else "Drop the references along the paths shown."

    def label(self) -> str:
        parts = (("remove", self.removed), ("clear", self.blanked), ("detach", self.detached))
        text = ", ".join(f"{word} {wording.listing(paths, 3)}" for word, paths in parts if paths)
        return text[:1].upper() + text[1:]


def remove_names(evidence: Evidence, owners: Collection[Owner]) -> Remedy:
    roots = [root for owner in owners for root in evidence.heap.roots_of[owner] if root.slot]
    return Remedy([changes.drop_root(root) for root in roots], [root.path for root in roots])


def let_go(evidence: Evidence, nodes: set[int], in_place: bool = False) -> Remedy:
    """Names for `nodes` go, and so do names of wrappers such as a trainer, unless `in_place`.

    Containers, models and classes have other uses, so they stay and only lose the one entry.
    """
    heap, objects = evidence.heap, evidence.objects

    def goes(owner: Owner) -> bool:
        node = evidence.node_of(owner)
        stays = in_place or node in evidence.modules or inert.is_a(objects[node], (*CONTAINERS, type))
        return node in nodes or not stays

    owners = evidence.users_of(nodes)
    remedy = remove_names(evidence, [owner for owner in owners if goes(owner)])
    staying = [owner for owner in owners if not goes(owner)]
    holders = reach(map(evidence.node_of, staying), heap.kids, avoid=nodes)
    held: dict[int, list[int]] = defaultdict(list)
    for node in sorted(nodes):
        for parent in holders.intersection(heap.parents[node]):
            held[parent].append(node)
    for parent, children in sorted(held.items()):
        route = evidence.paths.route(parent)
        labels = [evidence.paths.spell(route._replace(nodes=[*route.nodes, child])) for child in children]
        if inert.is_a(objects[parent], tuple):
            made = [changes.thin_tuple(evidence, parent, children, evidence.paths.spell(route))]
            labels = [evidence.paths.spell(route) + " -> " + heap.title(children[0])]
        else:
            made = [
                changes.blank_edge(evidence, parent, *pair) for pair in zip(children, labels, strict=True)
            ]
        if all(made):
            remedy.changes += filter(None, made)
            remedy.blanked += labels
    return remedy


def retire(
    evidence: Evidence, nodes: set[int], weights: set[int], in_place: bool = False, is_safe: bool = False
) -> Remedy:
    """Let go of `nodes`, and of the optimizers, schedulers and graphs that would keep `weights` alive.

    The graphs all stay if a backward through one of them could reach something else of the user's.
    With `is_safe` they stay if any backward can still run, because undo could not bring that back.
    """
    heap = evidence.heap
    optimizers = {
        node for node in evidence.optimizers if (own := evidence.trained_by(node)) and own <= weights
    }
    schedulers = evidence.where(models.is_scheduler) & reach(optimizers, heap.parents)
    remedy = let_go(evidence, nodes | optimizers | schedulers, in_place)
    going = heap.doomed(cut_of(remedy.changes))
    not_graphs = evidence.heap.masks.keys() - evidence.graph_nodes - evidence.results - weights
    results = (evidence.results & reach(weights, heap.parents, avoid=not_graphs)) - going - weights
    if not results:
        return remedy
    graphs = Graphs(evidence, results)
    made = {
        n: change for n in sorted(results) if (change := changes.free_graph(evidence, n, n in graphs.spent))
    }
    remedy.observer = graphs.observer(evidence.doomed(cut_of([*remedy.changes, *made.values()]))) or ""
    if is_safe and graphs.spent != results:
        remedy.observer = remedy.observer or "those weights"
    if remedy.observer:
        remedy.awaiting = sorted(results)
    else:
        remedy.changes += made.values()
        remedy.detached += map(evidence.paths.to, made)
    return remedy


def awaiting_backward(evidence: Evidence, remedy: Remedy) -> Iterator[Diagnosis]:
    """What `retire` left for the user to decide. Yield it after the diagnosis that has `remedy`."""
    if not remedy.awaiting:
        return
    holders = names(evidence.users_of(remedy.awaiting))
    with_graphs = replace(
        remedy,
        changes=[*remedy.changes, *filter(None, (detach(evidence, node) for node in remedy.awaiting))],
        detached=list(map(evidence.paths.to, remedy.awaiting)),
    )
    yield Diagnosis(
        kind="graph",
        verdict="suspect",
        subject=holders[0],
        summary=f"{holding(holders, 'keep')} the weights of an old model in an autograd graph. "
        f"A backward can still reach {remedy.observer} through it, so only this action detaches it.",
        advice=with_graphs.advice("If no backward is coming, run"),
        action=with_graphs.label(),
        changes=with_graphs.changes,
    )


def detach(evidence: Evidence, node: int) -> Change | None:
    """Cut a tensor from its graph. If it shows a small part of its storage, copy that part."""
    tensor = evidence.objects[node]
    storage_bytes = evidence.heap.size(evidence.buffers_of([node]))
    is_slice = tensors.is_strided(tensor) and 2 * tensors.shown_bytes(tensor) <= storage_bytes
    return changes.stand_alone(evidence, node, copy_values=is_slice)


def with_disposables(evidence: Evidence, buffers: set[int], kinds: Collection[Kind]) -> list[Change]:
    """Changes that make output history and the like let go of `buffers`."""
    heap = evidence.heap
    owners = [owner for owner in heap.owners_of(buffers) if owner.kind in kinds]
    above = reach(buffers, heap.parents) if owners else set()
    roots = [root for owner in owners for root in heap.roots_of[owner]]
    return [
        changes.drop_root(root) for root in roots if root.node in above or root.owner.kind is Kind.TRACEBACK
    ]


def code_for_each(evidence: Evidence, nodes: list[int], method: str) -> str:
    """Code that calls `method` on each of `nodes` and keeps the result in its place."""
    lines: dict[str, None] = {}
    for node in nodes[:_MOST_EXAMINED]:
        route = evidence.paths.route(node)
        path = evidence.paths.spell(route)
        parent = route._replace(nodes=route.nodes[:-1])
        holder = evidence.objects[parent.nodes[-1]] if parent.nodes else None
        if (
            type(holder) is list
            and len(holder) > 1
            and len(evidence.nodes(holder) & set(nodes)) == len(holder)
        ):
            name = evidence.paths.spell(parent)
            lines[f"{name} = [each.{method}() for each in {name}]"] = None
        elif " -> " in path or inert.is_a(holder, tuple):
            lines[f"{path.partition(' -> ')[0]}.{method}()"] = None
        else:
            lines[f"{path} = {path}.{method}()"] = None
    return _as_code(list(lines), is_all=len(nodes) <= _MOST_EXAMINED or len(lines) == 1)
