"""Whether a later backward could tell that some tensors have lost their autograd graphs."""

from __future__ import annotations

from nbmem.adapters import tensors
from nbmem.findings.evidence import Evidence
from nbmem.heap.walk import reach


class Graphs:
    """The autograd graphs behind `results`."""

    def __init__(self, evidence: Evidence, results: set[int]) -> None:
        self._evidence, heap = evidence, evidence.heap
        self._grad_fns = {node: evidence.kid_in(node, evidence.graph_nodes) for node in results}
        # Nodes that lead to no buffer have no mask, but a backward runs through them too.
        others = set(range(len(heap.objects))) - evidence.graph_nodes if results else set()
        self._nodes = reach((n for n in self._grad_fns.values() if n is not None), heap.kids, avoid=others)
        readers = ((node, heap.readers[node]) for node in self._nodes)
        freed = {
            n for n, each in readers if type(each) is tensors.NodeReader and each.is_spent(heap.objects[n])
        }
        spent = reach(freed, heap.parents, avoid=others)
        self.spent = {node for node in results if self._grad_fns[node] in spent}  # their backward raises
        tops = (self._grad_fns[node] for node in results - self.spent)
        self._pending = reach((top for top in tops if top is not None), heap.kids, avoid=others)
        # Saved tensors on top of a spent graph are new, and `autograd.grad` can still go that far.
        saving = (n for n in self._nodes - freed if not evidence.tensors.isdisjoint(heap.kids[n]))
        self._usable = reach(spent.intersection(saving), heap.kids, avoid=others | freed)

    def observer(self, dying: set[int]) -> str | None:
        """Something of the user's that a backward can reach, if all but `dying` lives on."""
        evidence = self._evidence
        heap, objects = evidence.heap, evidence.objects
        for node in sorted(self._nodes):
            is_pending = node in self._pending
            if is_pending and tensors.is_users_function(objects[node]):
                return f"the autograd function {heap.title(node)}"
            for leaf in evidence.nodes([tensors.leaf_of(objects[node])]):
                if leaf not in dying and heap.masks.get(leaf):
                    return f"`{evidence.paths.to(leaf)}`"
                if is_pending and tensors.has_hooks(objects[leaf]):
                    return "a parameter's hook"
        inner = {kid for node in self._pending | self._usable for kid in heap.kids[node]}
        for node, grad_fn in sorted(self._grad_fns.items()):
            if grad_fn in inner or (grad_fn in self._pending and tensors.has_hooks(objects[node])):
                return f"`{evidence.paths.to(node)}`"
        return None
