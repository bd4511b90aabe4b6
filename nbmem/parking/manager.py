"""Parks and wakes on request, and wakes what code is about to use."""

from __future__ import annotations

import ast
import contextlib
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nbmem import cleaning, render, thresholds, wording
from nbmem.analysis import Snapshot, holders
from nbmem.analysis.scan import Purpose
from nbmem.cleaning.store import ShowProgress, print_progress
from nbmem.devices import registry as backends
from nbmem.devices.host import malloc
from nbmem.errors import NbmemError, suggestion
from nbmem.heap import DISK, RAM, Unwalked, frames, names
from nbmem.heap.walk import Walk, reach
from nbmem.libraries.registry import reading_the_heap
from nbmem.libraries.torch import models, moving, parked
from nbmem.parking import transfer
from nbmem.parking.selection import Move, Plan, Selection, is_spent
from nbmem.records import ByName, Holder, Moved
from nbmem.session import Session, session
from nbmem.tracking.cell_scan import walk_used
from nbmem.tracking.mentions import Mentions
from nbmem.wording import size, where_parked

_QUIET_SECONDS = 1  # A wake-up that nobody asked for shows its progress only if it takes longer.
_OUTPUTS = ("Out", "_oh")
FindNodes = Callable[[Snapshot], set[int]]


class _Consent(NamedTuple):
    """The user has parked a name. Until that has another value, it may be parked again to make room."""

    binding: tuple[int, int] | None
    disk: bool


class Parking(Unwalked):
    """It outlasts a reload, as what is parked does."""

    def __init__(self, session: Session) -> None:
        self._session, self._hook = session, moving.CallHook(self._before_call)
        self._consents: dict[str, _Consent] = {}  # least recently woken first
        self._holders: set[str] = set()  # the variables that led to something when it was parked
        self._in_use: set[str] = set()  # the names that the running cell reads
        self._given_up: set[int] = set()  # ids of the modules that could not be woken in this cell
        self._told: set[str] = set()  # the failures that this cell has shown
        self._lock, self._waiting = threading.RLock(), set[int | None]()

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        """Several threads can call a parked module at once."""
        self._waiting.add(threading.get_ident())
        try:
            with self._lock, self._session.unguarded(), frames.clearing_frames():
                yield
        finally:
            self._waiting.discard(threading.get_ident())

    def holders(self) -> tuple[Holder, ...]:
        if not parked.marks:
            return ()
        with self._session.snapshot() as snapshot:
            return tuple(row for row in holders.list_holders(snapshot) if row.parked)

    def away_from_gpus(self) -> list[str]:
        """The names to wake, of what torch may find on the wrong device."""
        if all(each.home == "cpu" for each in list(parked.marks.values())):
            return []
        with self._session.snapshot() as snapshot:
            away = (
                n for n, each in snapshot.heap.buffers.items() if each.parked and each.parked.home != "cpu"
            )
            found = snapshot.names_of(away)
        return [name for name in found if name in self._consents] or found

    def park(self, chosen: Sequence[str], disk: bool, progress: ShowProgress = print_progress) -> Moved:
        if not chosen:
            rows = self.holders()
            return Moved("These are parked:" if rows else "Nothing is parked.", parked=rows)
        with self._working():
            return self._park(list(dict.fromkeys(chosen)), disk, progress)

    def _park(self, chosen: list[str], disk: bool, progress: ShowProgress) -> Moved:
        for _ in range(2):
            with self._session.snapshot(Purpose(batches=False, to_remove=chosen)) as snapshot:
                plan, why_not = self._plan_parking(snapshot, chosen, disk)
                if not (plan.notes and snapshot.heap.garbage_tops):
                    break
            cleaning.collect()  # What is in the way may be garbage.
        moved, what = plan.by_home(), wording.code(chosen)
        self._given_up.clear()
        self._in_use.difference_update(plan.holders)
        if not moved:
            return Moved(why_not, stayed=ByName(plan.stayed), notes=tuple(plan.notes))
        try:
            transfer.check_room_to_park(self._session, plan.moves)
        except NbmemError as error:
            raise NbmemError(f"Nothing was parked: {error}.") from None
        try:
            self._move_out(plan, progress)
        except NbmemError as error:
            remedy = "Nothing is lost, and it wakes when it is used. Make room, and park it again."
            raise NbmemError(f"Only part of {what} was parked: {error}. {remedy}") from None
        except KeyboardInterrupt:
            print(f"Interrupted. What has been parked of {what} wakes when it is used.", file=sys.stderr)
            raise
        left = wording.listing(f"{size(n)} from {wording.device_name(name)}" for name, n in moved.items())
        summary = f"Parked {what} {where_parked(DISK if disk else RAM)}: {left}. It wakes when you use it."
        return Moved(summary, ByName(moved), ByName(plan.stayed), tuple(plan.notes))

    def _plan_parking(self, snapshot: Snapshot, chosen: list[str], disk: bool) -> tuple[Plan, str]:
        """Also returns what to say if nothing moves."""
        selection, what = Selection(snapshot, self._waiting), wording.code(chosen)
        storages = selection.owned_by(_nodes_named(snapshot, chosen))
        plan = selection.to_park(storages, disk)
        if snapshot.is_partial:
            plan.notes.append("The walk was partial, and what it did not finish stays where it is.")
        if plan.moves or storages & selection.parked:
            for root in (root for root in snapshot.heap.roots if root.path in chosen):
                self._consents[root.path] = _Consent(holders.binding(snapshot, root.owner), disk)
        if plan.notes:
            return plan, f"Nothing of {what} could be parked."
        if storages & selection.parked:
            return plan, f"The tensors of {what} are already parked."
        if not storages:
            return plan, f"There are no torch tensors in {what}, so there is nothing to park."
        if disk:
            return plan, f"The tensors of {what} are small, or mapped from files already, so none was parked."
        command = wording.park_command(" ".join(chosen), to_disk=True)
        return plan, f"Nothing of {what} is on a GPU. `{command}` moves it from RAM to disk."

    def _move_out(self, plan: Plan, progress: ShowProgress) -> None:
        self._holders |= plan.holders
        for module in plan.modules:  # These come first, so that a module that is half moved wakes too.
            self._hook.add_to(module)
        try:
            transfer.carry_out(self._session, plan.moves, [], "Parking", progress)
        finally:
            backends.release_caches()

    def wake(self, chosen: Sequence[str], progress: ShowProgress = print_progress) -> Moved:
        if not chosen:
            raise NbmemError("Give the names to wake. %mempark lists what is parked.")
        with self._working():
            self._given_up.clear()
            found = self._wake(lambda snapshot: _nodes_named(snapshot, chosen), progress, list(chosen))
        return found or Moved(f"Nothing of {wording.code(chosen)} is parked.")

    def _wake(self, find: FindNodes, progress: ShowProgress, chosen: list[str]) -> Moved | None:
        """None if nothing that `find` leads to is parked."""
        with self._session.snapshot(Purpose(batches=False, to_remove=chosen or None)) as snapshot:
            plan, spare, unhooked = self._plan_waking(snapshot, find)
        what, moved, evicted = wording.code(chosen or plan.names), plan.by_home(), list[Plan]()
        try:
            self._move_in(plan.moves, spare, evicted, progress)
        except NbmemError as error:
            self._given_up.update(map(id, plan.modules))
            why = [note for each in spare for note in each.notes[:1] if each.stayed.keys() & moved.keys()]
            again = f" {_parked_again(evicted)} was parked in the attempt." if evicted else ""
            text = " ".join([f"Could not wake {what}: {error}.{again}", *why[:1]])
            raise NbmemError(text) from None
        still_away = {id(module) for each in evicted for module in each.modules}
        for module in (each for each in unhooked if id(each) not in still_away):
            self._hook.remove_from(module)
        for name in self._consents.keys() & plan.names:
            self._consents[name] = self._consents.pop(name)
        if not moved:
            stuck = Moved(f"{what} could not be woken.", stayed=ByName(plan.stayed), notes=tuple(plan.notes))
            return stuck if plan.notes else None
        back = wording.listing(f"{size(n)} to {wording.device_name(name)}" for name, n in moved.items())
        again = f", and parked {_parked_again(evicted)} again to make room" if evicted else ""
        return Moved(f"Woke {what} ({back}){again}.", ByName(moved), ByName(plan.stayed), tuple(plan.notes))

    def _plan_waking(self, snapshot: Snapshot, find: FindNodes) -> tuple[Plan, list[Plan], list[Any]]:
        """The plan, what may be parked to make room for it, and the modules that will be wholly awake."""
        selection = Selection(snapshot, self._waiting)
        needed = selection.needed_by(find(snapshot))
        plan = selection.to_wake(needed)
        owners = names(snapshot.heap.owners_of(needed & selection.parked))
        plan.names = [name for name in owners if name in self._consents] or owners
        stuck = selection.modules_above((needed & selection.parked) - plan.storages)
        self._given_up.update(id(snapshot.objects[node]) for node in stuck)
        awake = snapshot.modules - selection.modules_above(selection.parked - plan.storages)
        spare = self._spare(snapshot, selection, needed) if plan.moves else []
        return plan, spare, [snapshot.objects[node] for node in awake]

    def _spare(self, snapshot: Snapshot, selection: Selection, needed: set[int]) -> list[Plan]:
        """What the user has parked before and the running code does not use, least recently used first."""
        calls = models.forward_calls(sys._getframe())
        running = [*self._values(self._in_use), *(frames.local_variables(each).get("self") for each in calls)]
        taken, owned = needed | selection.needed_by(snapshot.nodes(running)), {}
        del calls, running
        roots = {root.path: root for root in snapshot.heap.roots}
        for name, consent in list(self._consents.items()):
            if name in roots and holders.binding(snapshot, roots[name].owner) == consent.binding:
                owned[name] = selection.owned_by([roots[name].node]) - selection.parked
            else:
                del self._consents[name]
        found = []
        for name in sorted(owned, key=lambda name: -snapshot.idle(owned[name] - taken)):
            found.append(selection.to_park(owned[name] - taken, self._consents[name].disk))
            found[-1].names, taken = [name], taken | owned[name]
            found[-1].notes = [f"Of `{name}`, {note}" for note in found[-1].notes]
        return found

    def _move_in(
        self, moves: list[Move], spare: list[Plan], evicted: list[Plan], progress: ShowProgress
    ) -> None:
        """Make room and move, or else leave all of it parked."""
        done, waiting, whole = list[Move](), list(spare), Plan(moves=moves).by_home()
        while moves:
            needed = Plan(moves=moves).by_home()
            room = {device: transfer.room_on(self._session, device) for device in needed}
            short = {device for device in needed if needed[device] > room[device]}
            if not short:
                # The allocator's rounding can still take the last of the room.
                with contextlib.suppress(transfer.NoRoom):
                    transfer.carry_out(self._session, moves, done, "Waking", progress)
                    break
            gains = sum((each.by_home() for each in waiting), Counter[str]())
            useful = [each for each in waiting if each.by_home().keys() & (short or needed.keys())]
            if not useful or any(needed[device] > room[device] + gains[device] for device in short):
                transfer.carry_out(self._session, done, [], "Parking", progress)
                backends.release_caches()
                raise NbmemError(_no_room(self._session, min(short or needed), whole))
            transfer.check_room_to_park(self._session, useful[0].moves)
            waiting = [each for each in waiting if each is not useful[0]]
            evicted.append(useful[0])
            self._move_out(useful[0], progress)
        malloc.trim()

    def start_cell(self) -> None:
        self._in_use.clear()
        self._told.clear()
        self._given_up.clear()

    def before_code(self, tree: ast.AST) -> None:
        """Wake what this code reads, by name or through the notebook's functions."""
        if not parked.marks:
            return
        mentions = Mentions()
        mentions.note(tree)
        with self._working():
            with reading_the_heap():
                used, is_needed = self._look_ahead(mentions)
            self._in_use |= used
            if is_needed:
                self._wake_unasked(lambda snapshot: snapshot.nodes(self._values(used)))
                self._given_up.clear()  # The code may make room before it calls a module.

    def _look_ahead(self, mentions: Mentions) -> tuple[set[str], bool]:
        """A short walk, so that most cells need no snapshot. Returns the names used, and whether one does."""
        scope = self._session.scope()
        walk = Walk(scope.policy(ignores_empty=True), thresholds.CELL_BUDGET)
        read = {name for name in mentions.first_read if not mentions.is_fresh(name)}
        used = walk_used(walk, scope.namespace, scope.namespace, mentions, read)
        starts = [node for node in map(walk.add, self._values(used)) if node is not None]
        walk.drain()
        away = {node for node, extent in walk.extents.items() if extent.parked}
        spent = {n for n, reader in walk.readers.items() if away and is_spent(reader, walk.objects[n])}
        is_reached = bool(away) and not away.isdisjoint(reach(starts, walk.kids, avoid=spent))
        return used, is_reached or bool(walk.skipped and used & self._holders)

    def _values(self, used: Collection[str]) -> Iterator[object]:
        namespace = self._session.scope().namespace
        for name in used:
            value = namespace.get(name)
            yield from list(value.values()) if name in _OUTPUTS and type(value) is dict else [value]

    def _before_call(self, module: Any) -> None:
        """Something has got at a parked module unseen. The modules that are calling it wake too."""
        key = id(module)

        def whole_model(snapshot: Snapshot) -> set[int]:
            # Where the model's own `forward` was called directly, its first layer is the first to be seen.
            callers = (frames.local_variables(each).get("self") for each in frames.stack(sys._getframe()))
            return snapshot.nodes([module, *filter(models.is_module, callers)])

        with self._working(), self._session.faults.contained("wake a parked module"):
            if key not in self._given_up and self._hook.is_on(module):
                self._wake_unasked(whole_model)
                if key not in self._given_up:
                    self._hook.remove_from(module)

    def _wake_unasked(self, find: FindNodes) -> None:
        """A failure is only told. The code may not need it on the device, or may make room itself."""
        taken = self._session.snapshots_taken
        try:
            result = self._wake(find, _after_a_while(print_progress), [])
        except NbmemError as error:
            result = Moved(str(error))
        finally:
            self._session.snapshots_taken = taken  # This cell did not ask nbmem anything.
        if result and (result.moved or result.summary not in self._told):
            self._told.add(result.summary)
            render.show(result)


def _nodes_named(snapshot: Snapshot, chosen: Iterable[str]) -> set[int]:
    by_path = {root.path: root.node for root in snapshot.heap.roots}
    for name in chosen:
        if name not in by_path and name not in snapshot.scope.namespace:
            if name.isidentifier():
                hint = suggestion(name, snapshot.scope.names(), "%memreport lists what holds memory.")
                raise NbmemError(f"There is no variable {name}. {hint}")
            raise NbmemError(f"{name} is not a variable's name. Give it one first, as in part = {name}.")
    return {by_path[name] for name in chosen if name in by_path}


def _no_room(session: Session, device: str, needed: Counter[str]) -> str:
    room, name = int(transfer.room_on(session, device)), wording.device_name(device)
    remedy = "Make room with %mempark or %memclean, then run %memwake"
    return f"that needs {size(needed[device])}, and {name} has room for {size(room)}. {remedy}"


def _parked_again(evicted: Iterable[Plan]) -> str:
    return wording.code(name for plan in evicted for name in plan.names)


def _after_a_while(show: ShowProgress) -> ShowProgress:
    start, has_shown = time.monotonic(), False

    def later(line: str | None) -> None:
        nonlocal has_shown
        if has_shown or (line and time.monotonic() - start > _QUIET_SECONDS):
            has_shown = line is not None
            show(line)

    return later


parking = Parking(session)
