"""From what the user asked for to changes and a prediction. A plan always comes from a fresh look."""

from __future__ import annotations

import types
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from nbmem import holders, wording
from nbmem.actions import changes
from nbmem.actions.changes import Change
from nbmem.actions.restores import IntoSlot, Restore
from nbmem.cleaning import running
from nbmem.cleaning.rescue import rescues
from nbmem.cleaning.selection import Selection
from nbmem.errors import CannotSave, NbmemError, suggestion
from nbmem.findings.evidence import Diagnosis, Evidence, cut_of, holding, names, places_of
from nbmem.heap import inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.slots import Slot
from nbmem.heap.terms import Cut, Root
from nbmem.heap.walk import reach
from nbmem.records import Finding, Holder
from nbmem.survey import Survey

KEPT_FOR_UNDO = "<kept for undo>"
_NO_NODE = -1
_TOO_MANY = "there are too many objects to save in the time and memory that a walk may take"
Target = str | Finding | Holder


@dataclass
class Plan:
    steps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    doomed: set[int] = field(default_factory=set)
    saved: set[int] = field(default_factory=set)  # nodes that undo needs
    buffers: set[int] = field(default_factory=set)  # those that it frees
    allocates: Counter[str] = field(default_factory=Counter)
    jobs: list[running.Job] = field(default_factory=list)
    refusal: NbmemError | None = None  # why it must not be carried out
    is_irreversible: bool = False  # undo was wanted, but it changes nothing that can be put back

    def add(self, diagnosis: Diagnosis) -> None:
        if job := running.conflict(self.jobs, diagnosis.changes):
            self.notes.append(f"{diagnosis.action}: left alone, since {job} may be using it.")
            return
        if diagnosis.action not in self.steps:
            self.steps.append(diagnosis.action)
        self.changes += diagnosis.changes


def make_plan(survey: Survey, targets: Sequence[Target], stale: bool, undo: bool) -> Plan:
    evidence = survey.evidence
    plan = Plan(jobs=running.jobs(evidence))
    if evidence.snapshot.is_partial and (stale or not targets):
        _add_what_a_partial_walk_allows(plan, survey, undo)
    for diagnosis in survey.diagnoses if stale or not targets else ():
        if diagnosis.action and (diagnosis.safe or (stale and diagnosis.stale and diagnosis.changes)):
            plan.add(diagnosis)
    for finding in targets:
        if isinstance(finding, Finding):
            _add_finding(plan, survey, finding)
    removed = [target for target in dict.fromkeys(targets) if isinstance(target, str)]
    removed += [row.name for row in targets if isinstance(row, Holder) and _is_as_shown(plan, evidence, row)]
    if removed:
        _add_names(plan, evidence, removed)
    _predict(plan, evidence, undo)
    if removed:
        _warn_of_other_holders(plan, evidence, removed)
    return plan


def plan_for_undo_leftovers(evidence: Evidence) -> Plan:
    """Move to disk what only the undo stack still holds."""
    plan = Plan()
    _add_undo_leftovers(plan, evidence)
    _predict(plan, evidence, undo=True)
    return plan


def _add_undo_leftovers(plan: Plan, evidence: Evidence) -> None:
    """What is kept for an earlier undo, is large, and has no other holder once the plan is carried out."""
    heap = evidence.heap
    roots = [root for root in heap.roots if root.owner.kind is Kind.UNDO]
    if roots and not evidence.snapshot.is_partial:
        large = Selection(evidence, heap.doomed(Cut.join(_cut(plan), Cut(frozenset(roots))))).large
        # A class is never written, so moving it would only keep it again.
        movable = (root for root in roots if not inert.is_a(heap.objects[root.node], type))
        plan.changes += (changes.drop_root(root) for root in movable if root.node in large)


def _add_what_a_partial_walk_allows(plan: Plan, survey: Survey, undo: bool) -> None:
    """No finding is sure then, but the last traceback is never wanted for long."""
    evidence, heap = survey.evidence, survey.heap
    roots = [root for root in heap.roots if root.owner.kind is Kind.TRACEBACK]
    is_unfinished = _has_unfinished_traceback(evidence, roots)
    dying = (
        heap.doomed(Cut(frozenset(roots))) & heap.below(*(root.node for root in roots)) if roots else set()
    )
    if is_unfinished and undo:
        plan.notes.append("The last traceback cannot be saved now. `%memclean --no-undo` forgets it.")
    elif is_unfinished or evidence.matters(dying):
        plan.changes += map(changes.drop_root, roots)
        plan.steps.append("Forget the last traceback")
    plan.notes.append(f"The walk was partial, so leaks were not looked for. {survey.way_out()}")


def _has_unfinished_traceback(evidence: Evidence, roots: Iterable[Root]) -> bool:
    """Until all of a traceback has been walked, it is unknown which of its variables would die with it."""
    below = evidence.heap.below(*(root.node for root in roots if root.owner.kind is Kind.TRACEBACK))
    return not below.isdisjoint(evidence.snapshot.skipped)


def _add_finding(plan: Plan, survey: Survey, finding: Finding) -> None:
    if finding.action is None:
        raise NbmemError(f"Finding {finding.number} has no automatic fix. {finding.advice}".replace("`", ""))
    if finding.verdict == "cache":
        return  # every cleanup empties the caches
    if survey.evidence.snapshot.is_partial:
        raise NbmemError(
            f"Nothing was removed, since the walk was partial. {survey.way_out()}".replace("`", "")
        )
    diagnosis = survey.diagnosis_for(finding)
    what = f"Finding {finding.number} ({finding.action.label})" if finding.number else finding.action.label
    if diagnosis is None:
        plan.notes.append(f"{what} no longer applies, so it was left alone.")
    elif _takes_more(survey.evidence, diagnosis, finding):
        plan.notes.append(
            f"{what} would now remove more than was shown, so it was left alone. "
            "Look at the new finding, and ask again."
        )
    else:
        plan.add(diagnosis)


def _takes_more(evidence: Evidence, diagnosis: Diagnosis, finding: Finding) -> bool:
    was_lossless = finding.action is not None and finding.action.lossless
    if was_lossless > diagnosis.lossless or finding.safe > diagnosis.safe:
        return True
    now = evidence.fingerprint(diagnosis.buffers or (), places_of(diagnosis.changes))
    return bool(diagnosis.changes and finding._shown and not finding._shown.covers(now))


def _is_as_shown(plan: Plan, evidence: Evidence, row: Holder) -> bool:
    """A click may have waited for a cell that gave the name a new value, or added to the old one."""
    owner = next((owner for owner in evidence.heap.owners if owner.name == row.name), None)
    if owner is None and row.name not in evidence.snapshot.scope.namespace:
        plan.notes.append(f"`{row.name}` is already gone.")
        return False
    is_same = owner is not None and holders.binding(evidence, owner) == row._binding
    if owner and is_same and (row._shown is None or row._shown.covers(holders.fingerprint(evidence, owner))):
        return True
    holds = (
        wording.size(evidence.heap.size(evidence.buffers_by_owner[owner]))
        if owner
        else "no tensors or arrays"
    )
    plan.notes.append(
        f"`{row.name}` has changed since it was shown, and now holds {holds}, so it was left alone."
    )
    return False


def _add_names(plan: Plan, evidence: Evidence, removed: list[str]) -> None:
    for name in removed:
        made = list(map(changes.drop_root, _roots_named(evidence, name)))
        if job := running.conflict(plan.jobs, made):
            plan.refusal = NbmemError(
                f"Nothing was removed, since {job} may be using {name}. Let that end, or use del {name}."
            )
        plan.changes += made
    plan.steps.append(f"Remove {wording.listing(removed, 6)}")
    _add_undo_leftovers(plan, evidence)


def _roots_named(evidence: Evidence, name: str) -> list[Root]:
    heap, scope = evidence.heap, evidence.snapshot.scope
    owners = [root.owner for root in heap.roots if root.path == name and root.slot]
    if owners:
        return [root for root in heap.roots_of[owners[0]] if root.slot]
    if name in scope.namespace:
        if scope.shell is not None and name in scope.shell.user_ns_hidden:
            raise NbmemError(f"{name} belongs to IPython. To drop old outputs, run %memclean with no target.")
        return [Root(Owner(Kind.NAME, name), name, _NO_NODE, Slot(scope.namespace, name))]  # a number, say
    if Owner(Kind.LOCAL, name) in heap.roots_of:
        raise NbmemError(
            f"{name} is a local variable, which only its own function can remove: use del {name}."
        )
    if not name.isidentifier():
        raise NbmemError(
            f"{name} is not a variable's name. Give names or finding numbers; %memreport lists them."
        )
    raise NbmemError(
        f"There is no variable {name}. "
        f"{suggestion(name, scope.names(), '%memreport lists what holds memory.')}"
    )


def _cut(plan: Plan) -> Cut:
    cut = cut_of(plan.changes)
    return Cut(frozenset(root for root in cut.roots if root.node != _NO_NODE), cut.edges, cut.kept)


def _predict(plan: Plan, evidence: Evidence, undo: bool) -> None:
    heap = evidence.heap
    plan.changes = list({change.cut: change for change in plan.changes}.values())
    plan.doomed = heap.doomed(_cut(plan))
    plan.restores = [restore for change in plan.changes for restore in change.restores]
    if undo:
        if _has_unfinished_traceback(evidence, _cut(plan).roots):
            plan.refusal = plan.refusal or CannotSave(_TOO_MANY)
        rescued, left_out = rescues(evidence, plan.changes, plan.doomed, _saved_nodes(plan, evidence))
        plan.restores += rescued
        losses = [*evidence.losses(plan.changes, plan.doomed), *(f"`{name}`" for name in left_out)]
        if losses not in ([], [changes.TRACEBACK]):  # the step already says that it forgets the traceback
            plan.notes.append(f"Undo will not bring back {wording.listing(losses, 12)}.")
        has_way_back = any(restore.label not in ("", KEPT_FOR_UNDO) for restore in plan.restores)
        plan.is_irreversible = not has_way_back and bool(
            places_of(plan.changes) or cut_of(plan.changes).edges
        )
    else:  # an earlier cleanup must still be undoable
        plan.restores = [restore for restore in plan.restores if is_for_earlier_undo(restore)]
    plan.saved = _saved_nodes(plan, evidence)
    try:
        _keep_what_cannot_be_saved(plan, evidence)
    except CannotSave as error:
        plan.refusal = plan.refusal or CannotSave(*error.args)  # a new one, whose traceback holds nothing
    plan.buffers = heap.sure(plan.doomed) | heap.garbage()
    for change in plan.changes:
        plan.allocates.update(change.allocates)


def _keep_what_cannot_be_saved(plan: Plan, evidence: Evidence) -> None:
    """Classes stay in memory for undo, with all that they hold. See `selection` for what else does."""
    heap = evidence.heap
    if not evidence.snapshot.skipped.isdisjoint(plan.saved & plan.doomed):
        raise CannotSave(_TOO_MANY)
    classes = frozenset(node for node in plan.saved & plan.doomed if inert.is_a(heap.objects[node], type))
    if classes:
        plan.doomed = heap.doomed(Cut.join(_cut(plan), Cut(kept=classes)))
    if not plan.saved:
        return
    made, staying = Selection(evidence, plan.doomed).emptying(plan.saved, KEPT_FOR_UNDO)
    if staying:
        plan.changes += made
        plan.restores += (restore for change in made for restore in change.restores)
        plan.doomed = heap.doomed(Cut.join(_cut(plan), Cut(kept=classes | staying)))


def _saved_nodes(plan: Plan, evidence: Evidence) -> set[int]:
    """What the restores lead to. Frames and autograd graphs cannot be saved."""
    values = evidence.nodes(value for restore in plan.restores for value in restore.values())
    unsaved = evidence.where(lambda obj: type(obj) is types.FrameType) | evidence.graph_nodes
    return reach(values, evidence.heap.kids, avoid=unsaved)


def is_for_earlier_undo(restore: Restore) -> bool:
    return isinstance(restore, IntoSlot) and restore.label == KEPT_FOR_UNDO


def _warn_of_other_holders(plan: Plan, evidence: Evidence, removed: list[str]) -> None:
    heap = evidence.heap
    dropped = {root.owner for root in cut_of(plan.changes).roots}
    reached = heap.below(*(root.node for root in heap.roots if root.path in removed))
    staying = (reached - plan.doomed) & heap.buffers.keys()
    others = [owner for owner in heap.owners_of(staying) if owner not in dropped]
    amount = f"{wording.size(heap.size(staying))} of it"
    if not others or heap.size(staying) < max(1, min(evidence.threshold, heap.size(reached) // 10)):
        # What has no tensor or array has no size either, so only a holder of the whole is worth a word.
        whole = (root.node for root in heap.roots if root.path in removed and root.node not in plan.doomed)
        above = reach(
            Selection(evidence, reached - heap.masks.keys()).large.intersection(whole), heap.parents
        )
        others = list(
            dict.fromkeys(r.owner for r in heap.roots if r.node in above and r.owner not in dropped)
        )
        amount = "it"
    if others:
        removable = [owner.name for owner in others if owner.kind in holders.REMOVABLE]
        is_enough = len(removable) == len(others) <= 6
        remedy = (
            f"To free it too, remove {'that' if len(others) == 1 else 'those'} as well: "
            f"`%memclean {' '.join(removable)}`."
            if is_enough
            else f"`%memwhy {removed[0]}` shows how."
        )
        plan.notes.append(f"{holding(names(others), 'still hold')} {amount}. {remedy}")
