"""Whether an action would edit the insides of a library's object, which only that library can keep whole."""

from __future__ import annotations

import types
from collections.abc import Iterable

from nbmem.actions.changes import Change
from nbmem.actions.restores import IntoContainer, IntoSlot
from nbmem.adapters import models
from nbmem.adapters.inventory import CONTAINERS, Inventory
from nbmem.heap import inert, origin
from nbmem.heap.owners import Kind


def library_object_edited(inventory: Inventory, changes: Iterable[Change]) -> int | None:
    """The node of such an object. Detaching, copying and a library's own methods take nothing out of it."""
    heap, objects = inventory.heap, inventory.objects
    removals = (
        c for c in changes if any(type(r) in (IntoSlot, IntoContainer) and r.label for r in c.restores)
    )
    waiting = sorted({edge for change in removals for edge in change.cut.edges})
    seen = set[int]()
    for parent, child in waiting:
        owner = inventory.snapshot.paths.dict_owner(parent)
        if owner is not None or not inert.is_a(objects[parent], (*CONTAINERS, types.CellType)):
            holder = parent if owner is None else owner
            steps = inventory.snapshot.paths.steps(parent, child)
            if any(_is_the_librarys(objects[holder], step.lstrip(".")) for step, _ in steps):
                return holder
        elif parent not in seen:  # a container belongs to whatever holds it, unless the user has named it
            seen.add(parent)
            if not any(root.owner.kind is Kind.NAME for root in heap.roots_at.get(parent, ())):
                waiting += ((above, parent) for above in heap.parents[parent] if heap.masks.get(above))
    return None


def _is_the_librarys(holder: object, attribute: str) -> bool:
    """`model.trainer = trainer` and a subclass's own `self.outputs` are the user's."""
    if type(holder) is types.FunctionType:
        return origin.is_installed(holder.__code__.co_filename)
    if inert.is_a(holder, type):
        return not origin.is_users_class(holder)  # type: ignore[arg-type]
    if attribute in models.HOOK_TABLES or inert.is_a(holder, types.SimpleNamespace):
        return False  # taking a hook out is just what its handle does
    classes = [cls for cls in inert.class_mro(type(holder)) if cls is not object]
    libraries = [cls for cls in classes if not origin.is_users_class(cls)]
    if any(_mentions(cls, attribute) for cls in libraries):
        return True
    # A name with an underscore, or no name at all, can be set from anywhere in its library.
    is_private = attribute.startswith("_") or not attribute.isidentifier()
    return is_private and bool(libraries) and not any(_mentions(cls, attribute) for cls in classes)


def _mentions(cls: type, attribute: str) -> bool:
    members = inert.class_vars(cls)
    functions = (each.fset if type(each) is property else each for each in list(members.values()))
    codes = (each.__code__ for each in functions if type(each) is types.FunctionType)
    return attribute in members or any(attribute in code.co_names for code in codes)
