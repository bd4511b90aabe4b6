"""Single changes. Each knows its cut before it is made, which is what makes predictions exact."""

from __future__ import annotations

import copy
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import compress
from typing import Any

from nbmem.actions import (
    GRAPHS,
    TRACEBACK,
    Change,
    IntoContainer,
    IntoGradient,
    IntoSlot,
    IntoUnderscore,
    Restore,
    code,
)
from nbmem.actions.code import Lines
from nbmem.analysis import Snapshot
from nbmem.heap import LEFTOVER, Allocation, Batch, Cut, Kind, Root, safe_access
from nbmem.heap.slots import MISSING, Slot, key_step
from nbmem.libraries import Copier
from nbmem.libraries import numpy as arrays
from nbmem.libraries import pandas as tables
from nbmem.libraries.ipython import UNDERSCORES
from nbmem.libraries.torch import autograd, tensors


def drop_root(root: Root) -> Change:
    """Remove a name, an output, or a reference to the last traceback."""
    change = _drop_root(root)
    change.code = partial(_code_that_drops, root)
    return change


def _code_that_drops(root: Root) -> Lines:
    if root.owner.kind is Kind.UNDO:
        return []  # It moves to disk after the cell that drops its other holders.
    if root.owner.kind in LEFTOVER:
        return code.through_nbmem(root.owner.name)
    return [f"del {code.variable(root.path) if root.owner.kind is Kind.NAME else root.path}"]


def _drop_root(root: Root) -> Change:
    slot, kind, cut = root.slot, root.owner.kind, Cut(roots=frozenset([root]))
    assert slot is not None
    if kind is Kind.TRACEBACK:
        # IPython and pdb ask whether `sys.last_traceback` exists, and expect their own attributes to.
        is_sys = slot.container is vars(sys)
        return Change(cut, _forget_last_error if is_sys else partial(_blank, slot), loses=TRACEBACK)
    quiet = kind is Kind.UNDO or (kind is Kind.OUTPUT and root.path != root.owner.name)
    if kind is Kind.OUTPUT and root.path in UNDERSCORES:
        return Change(cut, partial(_remove, slot), [IntoUnderscore(root.path, slot.read(), quiet)])
    if kind is Kind.OUTPUT and slot.key in (*UNDERSCORES, "result"):  # IPython expects these to exist.
        return Change(cut, partial(_blank, slot), [] if quiet else [Restore("output", slot.read())])
    return Change(cut, partial(_remove, slot), [IntoSlot(root.path, slot.read(), slot, True, quiet)])


def _forget_last_error() -> None:
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


def _remove(slot: Slot) -> None:
    if slot.read() is not MISSING:
        slot.delete()


def _blank(*slots: Slot) -> None:
    for slot in slots:
        slot.write(None)


def _slots_of(snapshot: Snapshot, parent: int, child: int) -> list[Slot] | None:
    """Where `parent` holds `child`, or None if one of those places cannot be changed."""
    slots = [slot for _, slot in snapshot.paths.steps(parent, child)]
    return None if None in slots else [slot for slot in slots if slot]


def blank_edge(snapshot: Snapshot, parent: int, child: int, label: str, quiet: bool = False) -> Change | None:
    """Put None where `parent` holds `child`."""
    slots = _slots_of(snapshot, parent, child)
    if slots is None:
        return None
    restores: list[Restore] = [IntoSlot(label, snapshot.objects[child], slot, False, quiet) for slot in slots]
    lines = partial(code.assign, snapshot, parent, child, lambda _: "None")
    return Change(Cut.of_edges([(parent, child)]), partial(_blank, *slots), restores, code=lines)


def replace(
    snapshot: Snapshot, node: int, make: Callable[[], Any], kept: Collection[int], label: str | None = None
) -> Change | None:
    """Put a new object, holding `kept`, wherever the user has `node`. With a `label`, undo reverts it."""
    heap, objects = snapshot.heap, snapshot.objects
    roots = [root for root in heap.roots_at.get(node, ()) if root.owner.kind is Kind.NAME and root.slot]
    slots, edges = [root.slot for root in roots if root.slot], set()
    for parent in set(heap.parents[node]):
        if found := _slots_of(snapshot, parent, node):
            slots += found
            edges.add((parent, node))
    if not slots:
        return None

    def apply() -> None:
        new = make()
        for slot in slots:
            if slot.read() is snapshot.objects[node]:
                slot.write(new)

    restores: list[Restore] = [IntoSlot(label, objects[node], slot, False) for slot in slots if label]
    return Change(Cut(frozenset(roots), frozenset(edges), frozenset(kept)), apply, restores)


def blank_in_tuple(snapshot: Snapshot, node: int, children: Collection[int], label: str) -> Change | None:
    """Replace a tuple by one that has None in place of `children`."""
    old, dropped = snapshot.objects[node], {id(snapshot.objects[child]) for child in children}
    items = [None if id(item) in dropped else item for item in tuple.__iter__(old)]
    kept = set(snapshot.heap.kids[node]).difference(children)
    if change := replace(snapshot, node, lambda: tuple.__new__(type(old), items), kept, label):
        change.code = lambda: code.together(
            code.assign(snapshot, node, n, lambda _: "None") for n in children
        )
    return change


def remove_items(snapshot: Snapshot, node: int, only: Collection[int] | None = None) -> Change:
    """Take everything, or `only` some children, out of a list, deque, set or dict."""
    container = snapshot.objects[node]
    is_dict = safe_access.is_a(container, dict)
    base: Any = next(cls for cls in (dict, list, deque, set) if safe_access.is_a(container, cls))
    # A container can have millions of items, so they are not paired with their places.
    keys = list(dict.keys(container)) if is_dict else []
    items = list(dict.values(container) if is_dict else base.__iter__(container))
    places: Sequence[Any] = keys if is_dict else range(len(items))
    length = len(items)
    if only is None:
        children = snapshot.nodes(items) | snapshot.nodes(keys)
        children.update(kid for kid in snapshot.heap.kids[node] if snapshot.is_a(kid, (Allocation, Batch)))
    else:
        wanted = {id(snapshot.objects[child]) for child in only}
        is_wanted = [id(item) in wanted for item in items]
        places, items = list(compress(places, is_wanted)), list(compress(items, is_wanted))
        children = snapshot.nodes(items)

    def apply() -> None:
        if len(items) == length == base.__len__(container):
            container.clear()
            return
        # Items that have been added since were not saved, so they stay.
        for key, item in zip(reversed(places), reversed(items), strict=True):
            if base is set:
                container.discard(item)
            elif (slot := Slot(container, key)).read() is item:
                slot.delete()

    def lines() -> Lines:
        if only is None:
            return code.on(snapshot, node, "{0}.clear()")
        route = snapshot.paths.route(node)
        found = [code.expression(snapshot, route._replace(nodes=[*route.nodes, n])) for n in sorted(children)]
        # Deleting from a list would move its other items.
        return [f"del {place}" for place in found] if is_dict and all(found) else None

    restore = IntoContainer(snapshot.paths.to(node), items, places, container, keys)
    return Change(Cut.of_edges((node, child) for child in children), apply, [restore], code=lines)


def drop_gradient(snapshot: Snapshot, parameter: int, label: str | None) -> Change:
    """Set a parameter's `.grad` to None. With a `label`, undo brings it back."""
    tensor = snapshot.objects[parameter]
    gradient = tensors.grad(tensor)
    cut = Cut.of_edges((parameter, node) for node in snapshot.nodes([gradient]))
    restores: list[Restore] = [IntoGradient(label, gradient, tensor)] if label else []
    drop = partial(setattr, tensor, "grad", None)
    lines = partial(code.on, snapshot, parameter, "{0}.grad = None")
    return Change(cut, drop, restores, loses="" if label else "the gradients", code=lines)


def make_independent(
    snapshot: Snapshot,
    node: int,
    copy_values: bool,
    device: Any = None,
    then: Callable[[Any], object] = id,
) -> Change | None:
    """Give a tensor the same values with no graph and no base, and call `then` with the result.

    With `copy_values` it gets a new storage too, on `device` if that is given.
    """
    heap, tensor = snapshot.heap, snapshot.objects[node]
    if node in heap.batches:
        return _detach_batch(snapshot, node, copy_values, then)
    base = tensors.base_of(tensor)
    links = snapshot.nodes([base, tensors.grad_fn(tensor)])
    storages = {kid for kid in heap.kids[node] if kid in snapshot.storages}
    loses = "" if tensors.grad_fn(tensor) is None else GRAPHS
    calls = (".detach()" if loses else "") + (f".to('{device}')" if device else ".clone()" * copy_values)
    lines = partial(code.replace, snapshot, node, lambda old: old + (calls or ".detach()"))
    change: Change | None
    if base is None and not copy_values:
        cut = Cut.of_edges((node, link) for link in links)
        change = Change(cut, lambda: then(tensors.field(tensor, "detach_")()), loses=loses)
        change.code = lambda: lines() or code.on(snapshot, node, "{0}.detach_()")
        return change

    def make() -> Any:
        detached = tensors.field(tensor, "detach")()
        detached = detached.to(device or detached.device, copy=True) if copy_values else detached
        then(detached)
        return detached

    if tensors.can_swap(tensor):  # It keeps its identity, so this works inside tuples and closures too.
        cut = Cut.of_edges((node, kid) for kid in links | (storages if copy_values else set()))
        change = Change(cut, lambda: tensors.swap(tensor, make()))
    else:
        change = replace(snapshot, node, make, () if copy_values else storages)
    if change:
        target = tensors.device_name(device or tensors.field(tensor, "device"))
        change.allocates = {target: tensors.shown_bytes(tensor)} if copy_values else {}
        change.loses, change.code = loses, lines
    return change


def _detach_batch(snapshot: Snapshot, node: int, copy_values: bool, then: Callable[[Any], object]) -> Change:
    """`make_independent` for each result in a batch, in place. None of them is a view."""
    heap, batch = snapshot.heap, snapshot.heap.batches[node]

    def apply() -> None:
        for tensor in tensors.results_in(batch):
            tensor.detach_()
            if copy_values:
                tensor.data = tensor.clone()
            then(tensor)

    def lines() -> Lines:
        container, places = snapshot.objects[batch.parent], batch.places or range(0)
        items = container[places.start : places.stop] if type(container) is list else []
        steps, place = _steps_to_results(items, batch), code.items(snapshot, batch.parent, places)
        calls = ".detach()" + ".clone()" * copy_values
        return [f"{place}{step} = {place}{step}{calls}" for step in steps] if steps and place else None

    kids = (
        kid for kid in heap.kids[node] if kid in snapshot.graph_nodes or (copy_values and kid in heap.buffers)
    )
    allocates = dict(tensors.shown_by_device(batch)) if copy_values else {}
    return Change(Cut.of_edges((node, kid) for kid in kids), apply, [], allocates, GRAPHS, lines)


def _steps_to_results(items: list[Any], batch: Batch) -> list[str]:
    """The steps from each item to its results, if the items are all tensors, or dicts that are alike."""
    tensor = sys.modules["torch"].Tensor
    if items and all(type(each) is tensor for each in items):
        return [""]
    if not items or not all(type(each) is dict for each in items):
        return []
    results = set(map(id, tensors.results_in(batch)))
    keys = [key for key, value in items[0].items() if type(key) is str and id(value) in results]
    values = [each.get(key) for each in items for key in keys]
    is_alike = all(type(each) is tensor for each in values) and results.issubset(map(id, values))
    return [key_step(key) for key in keys] if is_alike else []


def free_graph(snapshot: Snapshot, node: int, is_spent: bool) -> Change | None:
    """Like a detach, but a later backward through the tensor says that its graph is gone."""
    state = {"raises": True} if is_spent else {}
    change = make_independent(snapshot, node, False, then=lambda new: autograd.mark_graph_freed(new, state))
    if change and is_spent:
        change.loses = ""  # A backward would have raised anyway.
    elif change:
        # Undo brings back the weights, which would then miss their gradients.
        change.restores.append(IntoSlot("", True, Slot(state, "raises"), was_deleted=True, quiet=True))
    return change


def copy_array(snapshot: Snapshot, node: int, table: int | None) -> Change | None:
    """Replace a view by a copy. `table` is the pandas object that it belongs to, if any."""
    view = snapshot.objects[node]
    items = snapshot.nodes(item for _, item in arrays.elements(view))
    if table is None:
        change = replace(snapshot, node, lambda: copy.copy(view), items)
    else:
        cut = Cut(edges=frozenset((p, node) for p in snapshot.heap.parents[node]), kept=frozenset(items))
        change = Change(cut, lambda: tables.unshare(snapshot.objects[table]))
    if change:
        heap, nbytes = snapshot.heap, arrays.field(view, "nbytes")
        below = heap.below([node])
        # The copy of an object array keeps its own part of the items.
        in_items = heap.size(n for n in below if heap.is_about([n]))
        change.allocates = {"cpu": nbytes + in_items * nbytes // max(1, heap.size(below) - in_items)}
        change.code = partial(code.replace, snapshot, node if table is None else table, "{}.copy()".format)
    return change


def copy_table(snapshot: Snapshot, node: int, copier: Copier, nbytes: int) -> Change | None:
    """Replace a slice of a table or the like by a copy, which takes `nbytes`."""
    if change := replace(snapshot, node, lambda: copier.make(snapshot.objects[node]), ()):
        change.allocates = {"cpu": nbytes}
        change.code = partial(code.replace, snapshot, node, copier.code.format)
    return change


def call(function: Callable[[], object], parent: int, children: Collection[int], loses: str) -> Change:
    """Have an object let go of `children` in its own way, which undo cannot reverse."""
    return Change(Cut.of_edges((parent, child) for child in children), function, loses=loses)


def call_method(snapshot: Snapshot, node: int, name: str, cut: Cut, loses: str) -> Change:
    """Like `call`, for a method that takes no argument."""
    lines = partial(code.on, snapshot, node, f"{{0}}.{name}()")
    return Change(cut, partial(operator.methodcaller(name), snapshot.objects[node]), loses=loses, code=lines)
