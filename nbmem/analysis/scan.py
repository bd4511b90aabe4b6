"""Where walks start and stop, and the walks behind a snapshot."""

from __future__ import annotations

import math
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any, NamedTuple

from nbmem import thresholds
from nbmem.heap import Allocation, Entry, Kind, Owner, Reader, batches, frames, gc_queries, safe_access
from nbmem.heap.backward import Namespace
from nbmem.heap.python_data import PythonData
from nbmem.heap.slots import Slot
from nbmem.heap.walk import LEAF, Policy, Walk, reach
from nbmem.history import Birth, Births, History, Span, Stamp
from nbmem.libraries import IN_IMPORTS, ipython, stdlib
from nbmem.libraries import registry as libraries
from nbmem.settings import Nbmem
from nbmem.wording import MIB

BYTES_PER_REFERENCE = 300  # A snapshot takes 220 to 540 at its peak, depending on the heap.
# Time is counted in references too, so that a snapshot is the same however busy the machine is.
_REFERENCES_PER_SECOND = 120_000
_SAMPLES, _MOST_SAMPLES_EACH = 20_000, 1000  # The second keeps an estimate within a few percent.
_LEAST_MEMORY = 6 * MIB  # A walk gets this much even when RAM is all but full.


@dataclass(eq=False, repr=False)
class Scope:
    """Where walks start and stop. It has live objects, so it must not outlast the call that made it."""

    shell: Any
    namespace: dict[str, Any]
    caller: types.FrameType | None  # the function that called nbmem, whose variables count as names
    kept_for_undo: list[Entry]
    in_flight: dict[str, Any]  # the "result" or "error" of tracked code, on its way to the user
    measured: dict[int, list[Allocation]]  # see `Births.measured`

    @classmethod
    def of(
        cls,
        shell: Any,
        kept_for_undo: list[Entry],
        in_flight: dict[str, Any],
        measured: dict[int, list[Allocation]],
    ) -> Scope:
        """The notebook, or in a script the module and function that called nbmem."""
        caller, rest = frames.caller(), (kept_for_undo, in_flight, measured)
        if shell is None:
            return cls(None, caller.f_globals if caller else {}, caller, *rest)
        in_notebook = caller is not None and caller.f_globals is shell.user_global_ns
        return cls(shell, shell.user_ns, caller if in_notebook else None, *rest)

    def names(self) -> list[str]:
        return [
            key for key in list(self.namespace) if type(key) is str and not ipython.is_output(self.shell, key)
        ]

    def entries(self) -> Iterator[Entry]:
        """The roots of a snapshot."""
        yield from (Entry(Owner(Kind.NAME, name), name, Slot(self.namespace, name)) for name in self.names())
        yield from self.unnamed_entries()

    def unnamed_entries(self) -> Iterator[Entry]:
        for library in libraries.imported():
            yield from library.roots(self.shell)
        yield from self.kept_for_undo
        for key in self.in_flight:
            owner = Owner(Kind.TRACEBACK if key == "error" else Kind.LOCAL, f"<the {key}>")
            yield Entry(owner, owner.name, Slot(self.in_flight, key))

    def namespaces(self) -> dict[int, Namespace]:
        """Each dict of variables, by its own id and by the id of the object that has it."""
        found = {id(self.namespace): Namespace(Kind.NAME, "", self.namespace)}
        if self.shell is None:
            main = safe_access.module_vars(sys.modules["__main__"])
            found.setdefault(id(main), Namespace(Kind.NAME, "__main__", main))
        for library in libraries.imported():
            for prefix, obj in library.namespaces(self.shell).items():
                if variables := safe_access.instance_vars(obj):
                    found[id(obj)] = found[id(variables)] = Namespace(Kind.LIBRARY, prefix, variables)
        return found

    def policy(self, is_cleanup: bool = False, **options: Any) -> Policy:
        """A cleanup takes no short cuts, since it must know of each object whether it dies."""
        loaded = list(sys.modules.values())  # There are thousands, and every cell waits for this.
        modules = compress(loaded, map(issubclass, map(type, loaded), repeat(types.ModuleType)))
        stops = {*self.namespaces(), *map(id, map(safe_access.module_vars, modules))}
        stops.update(map(id, (sys.modules, safe_access.unlistable(), self.in_flight)))
        stops.update(id(frame) for _, frame in frames.running())
        stops.update(map(id, frames.stack(sys._getframe(1))))  # A traceback can lead to nbmem's own frames.
        stops.update(id(entry.slot.container) for entry in self.kept_for_undo)
        stops.update(map(id, ipython.containers(self.shell) if self.shell is not None else ()))
        own_name, imported = self.namespace.get("__name__"), libraries.imported()

        def reader_for(cls: type) -> Reader | None:
            found = libraries.first(each.reader_for(cls) for each in imported)
            if found or safe_access.class_flags(cls) & safe_access.COLLECTED_TYPE:
                return found
            if is_cleanup:
                return Reader() if stdlib.matters_to_cleanup(cls) else None
            return LEAF if libraries.is_opaque(cls) else None

        user_modules = {"__main__", own_name if type(own_name) is str else ""} - {""}
        options = {"known": self.measured, "samples_instances": not is_cleanup, **options}
        return Policy(reader_for, stops, user_modules, [each.after_walk for each in imported], **options)


class Purpose(NamedTuple):
    """What a snapshot is for, which decides how it walks."""

    batches: bool = True  # Parking needs a node for each tensor.
    batches_items: bool = True  # `%%memtrack` needs the cell of each, but not of each part of a plot.
    batches_graphs: bool = True  # It is also turned off when batches have hidden too much; see `Snapshot`.
    by_layer: bool = False  # A table of layers needs every node of a graph, however deep.
    to_remove: Collection[str] | None = None  # A cleanup walks these roots first...
    saves: bool = True  # ...and gives each of their objects a node if it is to save them.
    subject: list[object] | None = None  # `%memwhy` hands its object over in a list, which the scan empties.
    own_references: int = 0  # nbmem's callers have this many more references to that object.


def walk_forward(
    scope: Scope, history: History, settings: Nbmem, ram_left: int, purpose: Purpose
) -> tuple[Walk, int | None]:
    """From the roots, and then from what no name reaches. Also returns the node of the purpose's subject."""
    is_cleanup = purpose.to_remove is not None
    # Saving for undo takes as much memory again as the walk does.
    nbytes = min(settings.walk_memory, max(ram_left // (4 if is_cleanup else 2), _LEAST_MEMORY))
    policy = scope.policy(
        is_cleanup,
        add_batch=batches.add_batch if purpose.batches else None,
        batches_items=purpose.batches and purpose.batches_items,
        batches_graphs=purpose.batches and purpose.batches_graphs,
        most_graph_nodes=math.inf if purpose.by_layer else thresholds.NUMBERED_GRAPH_NODES,
        is_opaque=libraries.is_opaque,
        singled_out=history.ids_of_dropped() if purpose.batches else (),
        subject=id(purpose.subject[0]) if purpose.subject else None,
    )
    walk = Walk(policy, nbytes / BYTES_PER_REFERENCE)
    for entry in scope.entries() if purpose.to_remove else ():
        if entry.path in (purpose.to_remove or ()):
            walk.add(entry.slot.read())
    walk.drain(finish=False)  # These get no limit on their time, since saving them will take longer anyway.
    if purpose.saves:
        walk.number_what_waits()
    walk.budget = min(walk.budget, settings.walk_seconds * _REFERENCES_PER_SECOND)
    _add_roots(walk, scope)
    subject = walk.add(purpose.subject.pop(), always=True) if purpose.subject else None
    walk.drain()
    if subject is not None:
        walk.discount(subject, purpose.own_references)
    _add_dropped_values(walk, history)
    if not walk.skipped:  # Otherwise there is no time or room left, and the holders get rougher estimates.
        data = PythonData(walk, history.births.estimated, _SAMPLES, _MOST_SAMPLES_EACH)
        data.attach_by_holders(history.births.age)
        del data
    history.library_notes[IN_IMPORTS] = history.imported_bytes()
    for library in libraries.imported():
        walk.add_all(library.unnamed_objects(walk, history.library_notes))
        walk.drain()

    return walk, subject


def _add_dropped_values(walk: Walk, history: History) -> None:
    """Add what names used to have, if something else keeps it. Few classes can be searched for."""
    missing = {each.value.identity: each for each in history.dropped_names if each.value.unwatched}
    missing = {key: each for key, each in missing.items() if key not in walk.index}
    walk.add_all(each.value.watch() for each in missing.values() if each.value.watch)
    # A list or a dict allows no weak reference. It is worth a pass over the heap if RAM did not fall with it.
    stayed = {each.cell: each.gained - each.in_buffers for each in history.ram_changes}
    wanted = {
        key: each.value
        for key, each in missing.items()
        if each.value.estimate and not each.value.watch and 2 * stayed.get(each.cell, 0) > each.value.nbytes
    }
    for obj in gc_queries.with_ids(wanted) if wanted else ():
        value = wanted.pop(id(obj))
        if value.estimate and safe_access.type_name(obj) == value.type_name:
            allocation, birth = value.estimate
            history.births.estimated[id(obj)] = allocation
            history.births.stamps[id(allocation)] = Stamp(*allocation.extent[1:3], birth, None, allocation)
            walk.add(obj)
    for value in wanted.values():
        value.estimate = None
    walk.drain()
    walk.add_all(find_measured(history.births.measured.keys() - walk.index.keys(), history.births))
    walk.drain()


def find_measured(ids: Iterable[int], births: Births) -> list[object]:
    """The measured objects among `ids` that still exist, as those in a cycle do for a while."""
    wanted = births.measured.keys() & ids
    return [obj for obj in gc_queries.with_ids(wanted) if libraries.is_opaque(type(obj))] if wanted else []


def _add_roots(walk: Walk, scope: Scope) -> None:
    for owner, path, slot in scope.entries():
        walk.add_root(owner, path, slot.read(), slot)
    for name, value in frames.local_variables(scope.caller).items() if scope.caller else ():
        walk.add_root(Owner(Kind.LOCAL, name), name, value)
    # The interpreter holds a result or an error that is on its way out, but only for the moment.
    in_flight = list(scope.in_flight.values())
    if "error" in scope.in_flight:
        in_flight.append(scope.in_flight["error"].__traceback__)
        while in_flight[-1] is not None:
            in_flight.append(in_flight[-1].tb_next)
    for node in map(walk.add, in_flight):
        if node is not None:
            walk.discount(node, sys.maxsize)


def record_births(walk: Walk, scope: Scope, lenders: dict[int, int], history: History) -> dict[int, Birth]:
    births, spans = {}, dict[int, Span]()
    # If the scans after some cells had to skip part of a name, its undated buffers are from those cells.
    # A buffer that several such names reach gets the earliest span.
    for name, span in sorted(history.unfinished.items(), key=lambda pair: -(pair[1][1] or 0)):
        if (root := walk.index.get(id(scope.namespace.get(name)))) is not None:
            spans.update(dict.fromkeys(reach([root], walk.kids).intersection(walk.extents), span))
    for node, extent in walk.extents.items():
        obj = walk.objects[node]
        obj, extent = obj.dated_by if type(obj) is Allocation and obj.dated_by else (obj, extent)
        births[node] = history.births.stamp(obj, extent, spans.get(node))
    if not walk.skipped and all(each.parent in walk.sizes_of_parts for each in walk.batches.values()):
        history.births.all_dated_in = history.births.span[1]
    for borrower, lender in lenders.items():  # Tracking may have seen only the borrower.
        births[lender] = min(births[lender], births[borrower], key=lambda birth: birth.serial)
    return births
