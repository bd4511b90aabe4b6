"""Turns what the user asked for into changes, and predicts what they free, always from a new snapshot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from nbmem.actions import (
    TRACEBACK,
    Action,
    Change,
    IntoSlot,
    Restore,
    changes,
    cut_of,
    losses,
    places_of,
    saved_nodes,
)
from nbmem.analysis import Snapshot, holders
from nbmem.cleaning import release, running, training
from nbmem.cleaning.selection import Selection, recover_variables
from nbmem.errors import CannotSave, NbmemError, suggestion
from nbmem.heap import REMOVABLE, Cut, Kind, Owner, Root, names, safe_access
from nbmem.heap.slots import Slot
from nbmem.records import Finding, Holder
from nbmem.rules.registry import diagnose, diagnosis_for, findings_of
from nbmem.wording import about, amount, holding, listing, size

KEPT_FOR_UNDO = "<kept for undo>"
_NO_NODE = -1  # A variable that holds only a number, say, has no node in the heap's graph.
_MOST_NAMES = 6  # A step or a suggested command with more names than this is hard to read.
_MOST_LEFT = 3
_TOO_MANY = "there are too many objects to save in the time and memory that a walk may take"
Target = str | Finding | Holder


@dataclass
class Plan:
    """What a cleanup would do. Making one changes nothing."""

    steps: list[str] = field(default_factory=list)  # the actions' labels, for the user
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)  # what undo would put back
    dying: set[int] = field(default_factory=set)  # the nodes that the changes free
    saved: set[int] = field(default_factory=set)  # the nodes that undo needs
    buffers: set[int] = field(default_factory=set)  # the buffers that it frees, garbage included
    allocates: Counter[str] = field(default_factory=Counter)  # bytes of new copies, by device
    jobs: list[running.Job] = field(default_factory=list)
    refusal: NbmemError | None = None  # why it must not be carried out
    is_irreversible: bool = False  # Undo was wanted, but none of the changes can be put back.

    def add(self, action: Action) -> None:
        if job := running.conflict(self.jobs, action.changes):
            self.notes.append(f"{action.label}: left alone, since {job} may be using it.")
            return
        if action.label not in self.steps:
            self.steps.append(action.label)
        self.changes += action.changes

    def leave(self, snapshot: Snapshot, nodes: Iterable[int]) -> None:
        """These have turned out to stay alive."""
        staying = snapshot.heap.below(node for node in nodes if node != _NO_NODE)
        self.dying, self.buffers = self.dying - staying, self.buffers - staying

    def cut(self, kept: Iterable[int] = ()) -> Cut:
        """The references that the changes remove from the heap's graph, with `kept` nodes staying alive."""
        cut = cut_of(self.changes)
        roots = frozenset(root for root in cut.roots if root.node != _NO_NODE)
        return Cut(roots, cut.edges, cut.kept.union(kept))


def make_plan(snapshot: Snapshot, targets: Sequence[Target], stale: bool = False, undo: bool = True) -> Plan:
    plan = Plan(jobs=running.jobs(snapshot))
    takes_safe = stale or not targets
    if snapshot.is_partial and takes_safe:
        _add_what_a_partial_walk_allows(plan, snapshot, undo)
    for diagnosis in diagnose(snapshot) if takes_safe else ():
        if diagnosis.actions and (diagnosis.safe or (stale and diagnosis.stale)):
            plan.add(diagnosis.actions[0])
    for target in targets:
        if isinstance(target, Finding):
            _add_finding(plan, snapshot, target)
    removed = [target for target in dict.fromkeys(targets) if isinstance(target, str)]
    removed = [name for name in removed if not _add_if_deleted(plan, snapshot, name)]
    rows = {row: _names_if_as_shown(plan, snapshot, row) for row in targets if isinstance(row, Holder)}
    removed += [name for found in rows.values() for name in found]
    if removed:
        _add_names(plan, snapshot, removed)
    for row, found in rows.items():
        if row._with and not snapshot.is_partial:
            remedy = training.remove(snapshot, [Owner(Kind.NAME, name) for name in found])
            if remedy.detached:
                plan.add(replace(remedy, removed=[]).action())
    _predict(plan, snapshot, undo)
    if removed:
        _warn_of_other_holders(plan, snapshot, removed)
    return plan


def plan_for_undo_leftovers(snapshot: Snapshot) -> Plan:
    """Move to disk what only the undo stack still holds."""
    plan = Plan()
    _add_undo_leftovers(plan, snapshot)
    _predict(plan, snapshot, undo=True)
    return plan


def _add_finding(plan: Plan, snapshot: Snapshot, finding: Finding) -> None:
    """Add the finding's action, unless it would now remove more than the user was shown."""
    if finding.action is None:
        raise NbmemError(f"Finding {finding.number} has no automatic fix. {finding.advice}".replace("`", ""))
    if finding.verdict == "cache":
        return  # Every cleanup empties the caches.
    if snapshot.is_partial:
        advice = holders.advice_if_partial(snapshot).replace("`", "")
        raise NbmemError(f"Nothing was removed, since the walk was partial. {advice}")
    # The finding is from an earlier snapshot, so its action is looked up again in this one.
    diagnosis, shown = diagnosis_for(snapshot, finding), finding.action
    offered = diagnosis.actions if diagnosis else []
    action = next((each for each in offered if shown._kind in ("", type(each).__name__)), None)
    what = f"Finding {finding.number} ({shown.label})" if finding.number else shown.label
    if diagnosis is None or action is None:
        plan.notes.append(f"{what} no longer applies, so it was left alone.")
        return
    now = snapshot.fingerprint(diagnosis.buffers, places_of(action.changes))
    takes_more = action.changes and finding._shown and not finding._shown.covers(now)
    is_riskier = (shown.lossless and not action.lossless) or (finding.safe and not diagnosis.safe)
    if takes_more or is_riskier:
        plan.notes.append(
            f"{what} would now remove more than was shown, so it was left alone. "
            "Look at the new finding, and ask again."
        )
    else:
        plan.add(action)


def _add_if_deleted(plan: Plan, snapshot: Snapshot, name: str) -> bool:
    """For a name that the user has deleted, act on what still holds its memory."""
    dropped = next((each for each in reversed(snapshot.history.dropped_names) if each.name == name), None)
    if dropped is None or not dropped.deleted or snapshot.scope.namespace.get(name) is not None:
        return False
    actions, remains = release.actions_for_deleted(snapshot, dropped), snapshot.remains_of(dropped)
    for action in actions:
        plan.add(action)
    if not remains:
        plan.notes.append(f"`{name}` is already gone, and so is its memory.")
    elif not actions:
        others = holding(names(snapshot.heap.owners_of(remains)), "still hold")
        how = release.by_removing_holders(snapshot, None, remains).sentence
        plan.notes.append(
            f"`{name}` is gone, but {others} {amount(snapshot.heap.sizes(remains))} of it. {how}"
        )
    return bool(actions) or name not in snapshot.scope.namespace


def what_is_left(plan: Plan, snapshot: Snapshot) -> list[str]:
    """A note on each of the largest findings that `plan` does not free, with the command that does."""
    count = snapshot.heap.count
    left = (
        each for each in diagnose(snapshot) if 2 * count(each.buffers - plan.buffers) > count(each.buffers)
    )
    findings = sorted((f for each in left for f in findings_of(snapshot, each)), key=lambda f: -f.bytes)
    # They keep the numbers that are on the screen, and come in that order.
    shown = [
        replace(f, number=snapshot.history.shown.add(f)) if f.action else f for f in findings[:_MOST_LEFT]
    ]
    notes = []
    for finding in sorted(shown, key=lambda each: (not each.action, each.number)):
        state = "leaked" if finding.verdict == "leak" else "probably unwanted"
        where = "" if finding.device == "cpu" else f" on {finding.device}"
        start = f"{'About ' if finding._about else ''}{size(finding.bytes)}{where} is still {state}."
        if finding.action:
            loses = "" if finding.action.lossless else " (cannot be undone)"
            notes.append(f"{start} `%memclean {finding.number}`  {finding.action.label}{loses}")
        else:
            notes.append(f"{start} {finding.summary} {finding.advice}")
    return [*notes, "`%memreport` lists the others."] if len(findings) > _MOST_LEFT else notes


def _names_if_as_shown(plan: Plan, snapshot: Snapshot, row: Holder) -> list[str]:
    """A model and its optimizers go together or not at all. An earlier click may have taken some of them."""
    left = [each for each in (row, *row._with) if each.name in snapshot.scope.namespace] or [row]
    return [each.name for each in left] if all(_is_as_shown(plan, snapshot, each) for each in left) else []


def _is_as_shown(plan: Plan, snapshot: Snapshot, row: Holder) -> bool:
    """A click in the panel may have waited for a cell that gave the name a new value, or added to it."""
    owner = next((owner for owner in snapshot.heap.owners if owner.name == row.name), None)
    if owner is None and row.name not in snapshot.scope.namespace:
        plan.notes.append(f"`{row.name}` is already gone.")
        return False
    is_same = owner is not None and holders.binding(snapshot, owner) == row._binding
    if owner and is_same and (row._shown is None or row._shown.covers(holders.fingerprint(snapshot, owner))):
        return True
    held = amount(snapshot.heap.sizes(snapshot.buffers_by_owner[owner])) if owner else "little"
    note = f"`{row.name}` has changed since it was shown, and now holds {held}, so it was left alone."
    plan.notes.append(note)
    return False


def _add_names(plan: Plan, snapshot: Snapshot, removed: list[str]) -> None:
    for name in removed:
        drops = list(map(changes.drop_root, _roots_named(snapshot, name)))
        if job := running.conflict(plan.jobs, drops):
            remedy = f"Let that end, or use del {name}."
            plan.refusal = NbmemError(f"Nothing was removed, since {job} may be using {name}. {remedy}")
        plan.changes += drops
    plan.steps.append(f"Remove {listing(removed, _MOST_NAMES)}")
    _add_undo_leftovers(plan, snapshot)


def _roots_named(snapshot: Snapshot, name: str) -> list[Root]:
    heap, scope = snapshot.heap, snapshot.scope
    owners = [root.owner for root in heap.roots if root.path == name and root.slot]
    if owners:
        return [root for root in heap.roots_of[owners[0]] if root.slot]
    if name in scope.namespace:
        if scope.shell is not None and name in scope.shell.user_ns_hidden:
            raise NbmemError(f"{name} belongs to IPython. To drop old outputs, run %memclean with no target.")
        return [Root(Owner(Kind.NAME, name), name, _NO_NODE, Slot(scope.namespace, name))]
    if Owner(Kind.LOCAL, name) in heap.roots_of:
        problem = f"{name} is a local variable, which only its own function can remove: use del {name}."
    elif not name.isidentifier():
        problem = f"{name} is not a variable's name. Give names or finding numbers; %memreport lists them."
    else:
        hint = suggestion(name, scope.names(), "%memreport lists what holds memory.")
        problem = f"There is no variable {name}. {hint}"
    raise NbmemError(problem)


def _add_undo_leftovers(plan: Plan, snapshot: Snapshot) -> None:
    """Add what is kept for an earlier undo, is large, and has no other holder after this plan."""
    heap = snapshot.heap
    roots = [root for root in heap.roots if root.owner.kind is Kind.UNDO]
    if roots and not snapshot.is_partial:
        large = Selection(snapshot, heap.dead_after(Cut.join(plan.cut(), Cut(frozenset(roots))))).large
        # A class is never written, so moving it would only keep it again.
        movable = (root for root in roots if not safe_access.is_a(heap.objects[root.node], type))
        plan.changes += (changes.drop_root(root) for root in movable if root.node in large)


def _add_what_a_partial_walk_allows(plan: Plan, snapshot: Snapshot, undo: bool) -> None:
    """No finding is certain after a partial walk, but the last traceback is still safe to forget."""
    heap = snapshot.heap
    roots = [root for root in heap.roots if root.owner.kind is Kind.TRACEBACK]
    is_unfinished = _has_unfinished_traceback(snapshot, roots)
    dying = heap.dead_after(Cut(frozenset(roots)))
    if is_unfinished and undo:
        plan.notes.append("The last traceback cannot be saved now. `%memclean --no-undo` forgets it.")
    elif is_unfinished or snapshot.matters(dying):
        plan.changes += map(changes.drop_root, roots)
        plan.steps.append("Forget the last traceback")
    advice = holders.advice_if_partial(snapshot)
    plan.notes.append(f"The walk was partial, so leaks were not looked for. {advice}")


def _has_unfinished_traceback(snapshot: Snapshot, roots: Iterable[Root]) -> bool:
    """Until all of a traceback has been walked, it is unknown which of its variables would die with it."""
    below = snapshot.heap.below(root.node for root in roots if root.owner.kind is Kind.TRACEBACK)
    return not below.isdisjoint(snapshot.skipped)


def _predict(plan: Plan, snapshot: Snapshot, undo: bool) -> None:
    """From the plan's changes, work out what dies, what undo needs, and which buffers are freed."""
    heap = snapshot.heap
    plan.changes = list({change.cut: change for change in plan.changes}.values())  # Actions can overlap.
    plan.dying = heap.dead_after(plan.cut())
    plan.restores = [restore for change in plan.changes for restore in change.restores]
    if undo:
        _prepare_undo(plan, snapshot)
    else:  # An earlier cleanup must still be undoable.
        plan.restores = list(filter(is_for_earlier_undo, plan.restores))
    plan.saved = saved_nodes(snapshot, plan.restores)
    try:
        _keep_what_cannot_be_saved(plan, snapshot)
    except CannotSave as error:
        # The error is copied, since its traceback would keep the snapshot's objects alive.
        plan.refusal = plan.refusal or CannotSave(*error.args)
    plan.buffers = heap.certain_buffers(plan.dying) | heap.garbage()
    for change in plan.changes:
        plan.allocates.update(change.allocates)


def _prepare_undo(plan: Plan, snapshot: Snapshot) -> None:
    """Add restores for the variables that would be lost, and a note on what cannot come back."""
    if _has_unfinished_traceback(snapshot, plan.cut().roots):
        plan.refusal = plan.refusal or CannotSave(_TOO_MANY)
    recovered, left_out = recover_variables(
        snapshot, plan.changes, plan.dying, saved_nodes(snapshot, plan.restores)
    )
    plan.restores += recovered
    lost = [*losses(snapshot, plan.changes, plan.dying), *(f"`{name}`" for name in left_out)]
    if lost not in ([], [TRACEBACK]):  # The step already says that it forgets the traceback.
        plan.notes.append(f"Undo will not bring back {listing(lost, 12)}.")
    if all(restore.label in ("", KEPT_FOR_UNDO) for restore in plan.restores):
        plan.is_irreversible = bool(places_of(plan.changes) or plan.cut().edges)


def _keep_what_cannot_be_saved(plan: Plan, snapshot: Snapshot) -> None:
    """Classes stay in memory for undo, with all that they hold. See `selection` for what else does."""
    heap, to_write = snapshot.heap, plan.saved & plan.dying
    if not snapshot.skipped.isdisjoint(to_write):
        raise CannotSave(_TOO_MANY)
    if unsaveable := snapshot.unsaveable & to_write:
        raise CannotSave(f"{snapshot.paths.to(min(unsaveable))} cannot be saved for undo")
    classes = {node for node in to_write if safe_access.is_a(heap.objects[node], type)}
    if classes:
        plan.dying = heap.dead_after(plan.cut(kept=classes))
    if not plan.saved:
        return
    removals, staying = Selection(snapshot, plan.dying).take_out_large_parts(plan.saved, KEPT_FOR_UNDO)
    if staying:
        plan.changes += removals
        plan.restores += (restore for change in removals for restore in change.restores)
        plan.dying = heap.dead_after(plan.cut(kept=classes | staying))


def is_for_earlier_undo(restore: Restore) -> bool:
    return isinstance(restore, IntoSlot) and restore.label == KEPT_FOR_UNDO


def _warn_of_other_holders(plan: Plan, snapshot: Snapshot, removed: list[str]) -> None:
    """Add a note if something else keeps the memory of the `removed` names alive."""
    heap = snapshot.heap
    dropped = {root.owner for root in cut_of(plan.changes).roots}
    # A traceback leads to all that the failed code was using, which nobody means to remove with it.
    roots = (root for root in heap.roots if root.owner.kind is not Kind.TRACEBACK)
    values = {root.node for root in roots if root.path in removed}
    reached = heap.below(values)
    staying = (reached - plan.dying) & heap.buffers.keys()
    others = [owner for owner in heap.owners_of(staying) if owner not in dropped]
    part = f"{about(heap.is_about(staying))}{amount(heap.sizes(staying))} of it"
    if not others or heap.size(staying) < max(1, min(snapshot.threshold, heap.size(reached) // 10)):
        # A native object may have no known size, so only a holder of all of it is mentioned.
        large = Selection(snapshot, reached - heap.masks.keys()).large
        above = heap.above(large & (values - plan.dying))
        owners = dict.fromkeys(root.owner for root in heap.roots if root.node in above)
        others, part = [owner for owner in owners if owner not in dropped], "it"
    if not others:
        return
    if len(others) <= _MOST_NAMES and all(owner.kind in REMOVABLE for owner in others):
        command = " ".join(["%memclean", *(owner.name for owner in others)])
        remedy = f"To free it too, remove {'that' if len(others) == 1 else 'those'} as well: `{command}`."
    else:
        remedy = f"`%memwhy {removed[0]}` shows how."
    plan.notes.append(f"{holding(names(others), 'still hold')} {part}. {remedy}")
