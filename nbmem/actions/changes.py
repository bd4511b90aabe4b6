"""Single changes. Each knows its cut before it is made, which is what makes predictions exact."""

from __future__ import annotations

import copy
import functools
import sys
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from nbmem.actions.restores import IntoContainer, IntoGradient, IntoSlot, IntoUnderscore, Restore
from nbmem.adapters import arrays, freed_graphs, swapping, tensors
from nbmem.adapters.inventory import Inventory
from nbmem.adapters.scope import UNDERSCORES
from nbmem.heap import inert
from nbmem.heap.owners import Kind
from nbmem.heap.slots import MISSING, Slot
from nbmem.heap.terms import Crowd, Cut, Root

GRAPHS, TRACEBACK = "the autograd graphs", "the traceback"


@dataclass(eq=False)
class Change:
    cut: Cut
    apply: Callable[[], object]
    restores: list[Restore] = field(default_factory=list)
    allocates: dict[str, int] = field(default_factory=dict)  # for copies, by device
    loses: str = ""  # what it drops that undo cannot put back


def drop_root(root: Root) -> Change:
    """Remove a name, an output, or a reference to the last traceback."""
    slot, kind, cut = root.slot, root.owner.kind, Cut(roots=frozenset([root]))
    assert slot is not None
    if kind is Kind.TRACEBACK:
        # IPython and pdb ask whether `sys.last_traceback` exists, and expect their own attributes to.
        is_sys = slot.container is vars(sys)
        return Change(cut, _forget_last_error if is_sys else functools.partial(_blank, slot), loses=TRACEBACK)
    quiet = kind is Kind.UNDO or (kind is Kind.HISTORY and root.path != root.owner.name)
    if kind is Kind.HISTORY and root.path in UNDERSCORES:
        return Change(cut, functools.partial(_remove, slot), [IntoUnderscore(root.path, slot.read(), quiet)])
    if kind is Kind.HISTORY and slot.key in (*UNDERSCORES, "result"):  # IPython expects these to exist
        return Change(cut, functools.partial(_blank, slot), [] if quiet else [Restore("output", slot.read())])
    return Change(
        cut, functools.partial(_remove, slot), [IntoSlot(root.path, slot.read(), slot, True, quiet)]
    )


def _forget_last_error() -> None:
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


def _remove(slot: Slot) -> None:
    if slot.read() is not MISSING:
        slot.delete()


def _blank(*slots: Slot) -> None:
    for slot in slots:
        slot.write(None)


def slots_of(inventory: Inventory, parent: int, child: int) -> list[Slot] | None:
    """Where `parent` holds `child`, or None if one of those places cannot be changed."""
    slots = [slot for _, slot in inventory.snapshot.paths.steps(parent, child)]
    return None if None in slots else [slot for slot in slots if slot]


def blank_edge(
    inventory: Inventory, parent: int, child: int, label: str, quiet: bool = False
) -> Change | None:
    """Put None where `parent` holds `child`."""
    slots = slots_of(inventory, parent, child)
    if slots is None:
        return None
    restores: list[Restore] = [
        IntoSlot(label, inventory.objects[child], slot, False, quiet) for slot in slots
    ]
    return Change(Cut(edges=frozenset([(parent, child)])), functools.partial(_blank, *slots), restores)


def replace(
    inventory: Inventory, node: int, make: Callable[[], Any], kept: Collection[int], label: str | None = None
) -> Change | None:
    """Put a new object, holding `kept`, wherever the user has `node`. With a `label`, undo reverts it."""
    heap = inventory.heap
    roots = [root for root in heap.roots_at.get(node, ()) if root.owner.kind is Kind.NAME and root.slot]
    slots, edges = [root.slot for root in roots if root.slot], set()
    for parent in set(heap.parents[node]):
        if found := slots_of(inventory, parent, node):
            slots += found
            edges.add((parent, node))
    if not slots:
        return None

    def apply() -> None:
        new = make()
        for slot in slots:
            if slot.read() is inventory.objects[node]:
                slot.write(new)

    restores: list[Restore] = [
        IntoSlot(label, inventory.objects[node], slot, False) for slot in slots if label
    ]
    return Change(Cut(frozenset(roots), frozenset(edges), frozenset(kept)), apply, restores)


def thin_tuple(inventory: Inventory, node: int, children: Collection[int], label: str) -> Change | None:
    """Replace a tuple by one that has None in place of `children`."""
    old, dropped = inventory.objects[node], {id(inventory.objects[child]) for child in children}
    items = [None if id(item) in dropped else item for item in tuple.__iter__(old)]
    kept = set(inventory.heap.kids[node]).difference(children)
    return replace(inventory, node, lambda: tuple.__new__(type(old), items), kept, label)


def remove_items(inventory: Inventory, node: int, label: str, only: Collection[int] | None = None) -> Change:
    """Take everything, or `only` some children, out of a list, deque, set or dict."""
    container = inventory.objects[node]
    is_dict = inert.is_a(container, dict)
    base: Any = next(cls for cls in (dict, list, deque, set) if inert.is_a(container, cls))
    pairs = list(dict.items(container) if is_dict else enumerate(base.__iter__(container)))
    wanted = None if only is None else {id(inventory.objects[child]) for child in only}
    gone = [(key, item) for key, item in pairs if wanted is None or id(item) in wanted]
    children = inventory.nodes(
        obj for pair in gone for obj in (pair if is_dict and only is None else pair[1:])
    )
    if only is None:
        children.update(kid for kid in inventory.heap.kids[node] if type(inventory.objects[kid]) is Crowd)

    def apply() -> None:
        if len(gone) == len(pairs) == base.__len__(container):
            container.clear()
            return
        for key, item in reversed(gone):  # only what was saved, since something may have added more by now
            if base is set:
                container.discard(item)
            elif (slot := Slot(container, key)).read() is item:
                slot.delete()

    edges = frozenset((node, child) for child in children)
    return Change(
        Cut(edges=edges), apply, [IntoContainer(label, gone, container, [key for key, _ in pairs if is_dict])]
    )


def drop_gradient(inventory: Inventory, parameter: int, label: str | None) -> Change:
    """With a `label`, undo brings it back."""
    tensor = inventory.objects[parameter]
    gradient = tensors.grad(tensor)
    edges = frozenset((parameter, node) for node in inventory.nodes([gradient]))
    restores: list[Restore] = [IntoGradient(label, gradient, tensor)] if label else []
    drop = functools.partial(setattr, tensor, "grad", None)
    return Change(Cut(edges=edges), drop, restores, loses="" if label else "the gradients")


def stand_alone(
    inventory: Inventory,
    node: int,
    copy_values: bool,
    device: Any = None,
    then: Callable[[Any], object] = id,
) -> Change | None:
    """Give a tensor the same values with no graph and no base, and `then` pass it on.

    `copy_values` lets go of its storage too.
    """
    heap, tensor = inventory.heap, inventory.objects[node]
    base = tensors.field(tensor, "_base")
    links = inventory.nodes([base, tensors.grad_fn(tensor)])
    storages = {kid for kid in heap.kids[node] if kid in inventory.storages}
    loses = "" if tensors.grad_fn(tensor) is None else GRAPHS
    if base is None and not copy_values:
        edges = frozenset((node, link) for link in links)
        return Change(Cut(edges=edges), lambda: then(tensors.field(tensor, "detach_")()), loses=loses)

    def make() -> Any:
        detached = tensors.field(tensor, "detach")()
        detached = detached.to(device or detached.device, copy=True) if copy_values else detached
        then(detached)
        return detached

    if swapping.can_swap(tensor):  # it keeps its identity, so this works inside tuples and closures too
        edges = frozenset((node, kid) for kid in links | (storages if copy_values else set()))
        change: Change | None = Change(Cut(edges=edges), lambda: swapping.swap(tensor, make()))
    else:
        change = replace(inventory, node, make, () if copy_values else storages)
    if change:
        target = tensors.device_name(device or tensors.field(tensor, "device"))
        change.allocates, change.loses = {target: tensors.shown_bytes(tensor)} if copy_values else {}, loses
    return change


def free_graph(inventory: Inventory, node: int, is_spent: bool) -> Change | None:
    """Like a detach, but a later backward through the tensor says that its graph is gone."""
    state = {"raises": True} if is_spent else {}
    change = stand_alone(inventory, node, False, then=lambda tensor: freed_graphs.mark(tensor, state))
    if change and is_spent:
        change.loses = ""  # a backward raises with the graph as it does without
    elif change:
        # Undo brings back the weights, which would then miss their gradients.
        change.restores.append(IntoSlot("", True, Slot(state, "raises"), was_deleted=True, quiet=True))
    return change


def copy_array(inventory: Inventory, node: int, frame: int | None) -> Change | None:
    """Replace a view by a copy. `frame` is the pandas object that it belongs to, if any."""
    view = inventory.objects[node]
    shown = inventory.nodes(item for _, item in arrays.elements(view))
    if frame is None:
        change = replace(inventory, node, lambda: copy.copy(view), shown)
    else:
        edges = frozenset((parent, node) for parent in inventory.heap.parents[node])
        change = Change(
            Cut(edges=edges, kept=frozenset(shown)), lambda: arrays.unshare(inventory.objects[frame])
        )
    if change:
        change.allocates = {"cpu": arrays.field(view, "nbytes")}
    return change


def call(function: Callable[[], object], parent: int, children: Collection[int], loses: str) -> Change:
    """Have an object let go of `children` in its own way, which undo cannot reverse."""
    return Change(Cut(edges=frozenset((parent, child) for child in children)), function, loses=loses)
