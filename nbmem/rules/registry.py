"""The rules that nbmem runs, and how their diagnoses become findings. To add a rule, list it here."""

from __future__ import annotations

import types
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator

from nbmem import records, wording
from nbmem.actions import (
    Action,
    Change,
    IntoContainer,
    IntoSlot,
    code,
    code_of,
    cut_of,
    give_up_undo_where_impossible,
    losses,
    places_of,
)
from nbmem.actions.changes import call_method
from nbmem.actions.registry import ACTIONS, drop_leftovers
from nbmem.analysis import Snapshot
from nbmem.analysis.holders import main_cell
from nbmem.heap import LEFTOVER, USER, Cut, Kind, checkpoint, frames, safe_access
from nbmem.heap.safe_access import CONTAINERS
from nbmem.history import Span
from nbmem.libraries import registry as libraries
from nbmem.libraries.torch import models
from nbmem.records import Finding
from nbmem.rules import (
    Diagnosis,
    Rule,
    dragged_along,
    external_holders,
    graphs,
    growing,
    indirect_holders,
    leftovers,
    optimizers,
    outlived,
    superseded,
)
from nbmem.wording import holding

_OF_IDLE_MODELS = ("stale-model", "old-trials")  # Their subject is a variable that can be parked instead.
RULES: list[Rule] = [
    dragged_along.find_idle_gradients,
    dragged_along.find_slices,
    dragged_along.find_table_slices,
    external_holders.find_external_holders,
    graphs.find_graphs,
    growing.find_growing,
    growing.find_what_will_not_fit,
    indirect_holders.find_indirect_holders,
    leftovers.find_garbage,
    leftovers.find_ipython_leftovers,
    leftovers.find_script_globals,
    leftovers.find_throwaway_names,
    optimizers.find_orphaned_optimizers,
    optimizers.find_replaced_optimizers,
    optimizers.find_state_left_behind,
    outlived.find_outlived,
    outlived.find_stopped_workers,
    superseded.find_idle_models,
    superseded.find_loaded_checkpoints,
    superseded.find_old_trials,
]
_MOST_PATHS = 6


def diagnose(snapshot: Snapshot) -> list[Diagnosis]:
    """The rules run only once for each snapshot."""
    if snapshot.diagnoses is not None:
        return snapshot.diagnoses
    if snapshot.is_partial:  # What seems to have no other holder may be held by what the walk skipped.
        return []
    found = []
    for each in sorted(RULES, key=lambda each: (each.priority, each.find.__name__)):
        checkpoint()
        for diagnosis in _run(each, snapshot):
            changes = diagnosis.action.changes if diagnosis.action else []
            if changes and not diagnosis.buffers:
                diagnosis.buffers = snapshot.would_free(cut_of(changes))
            diagnosis.buffers = diagnosis.buffers - snapshot.claimed
            if each.guesses_intent:  # Parking it has shown that the user means to keep it.
                diagnosis.buffers = {n for n in diagnosis.buffers if not snapshot.heap.buffers[n].parked}
            if _savings(snapshot, diagnosis, changes):
                list_actions(snapshot, diagnosis)
                snapshot.claimed |= diagnosis.buffers
                found.append(diagnosis)
    snapshot.diagnoses = found
    return found


def findings_of(snapshot: Snapshot, diagnosis: Diagnosis) -> Iterator[Finding]:
    """One finding for each device."""
    heap, births, actions = snapshot.heap, snapshot.births, diagnosis.actions
    places = places_of(change for action in actions for change in action.changes)
    shown = snapshot.fingerprint(_buffers_reached(snapshot, diagnosis), places)
    labels = [records.Action(action.label, action.lossless, type(action).__name__) for action in actions]
    fix, advice, has_code_below = _fix_and_advice(snapshot, diagnosis)
    for device, nbytes in _savings(snapshot, diagnosis, actions[0].changes if actions else []).items():
        buffers = [node for node in diagnosis.buffers if heap.buffers[node].device == device]
        buffers.sort(key=lambda node: (-heap.buffers[node].nbytes / heap.count([node]), node))
        spans: Counter[Span] = Counter()
        for node in buffers:
            spans[births[node].first, births[node].last] += heap.buffers[node].nbytes
        readable = {} if diagnosis.when_full else _paths(snapshot, buffers)
        paths = (diagnosis.subject,) if diagnosis.when_full else tuple(readable)
        yield Finding(
            kind=diagnosis.kind,
            verdict=diagnosis.verdict,
            device=device,
            bytes=nbytes,
            paths=paths,
            _readable_paths=tuple(readable.values()),
            projected=diagnosis.when_full and diagnosis.when_full[1],
            cell=main_cell(spans),
            summary=diagnosis.summary,
            advice=advice,
            fix=fix or (_through_nbmem(diagnosis.kind, paths) if actions else None),
            _has_code_below=has_code_below,
            _about=heap.is_about(buffers),
            _parkable=diagnosis.subject if _can_be_parked(snapshot, diagnosis) else "",
            _is_training_bug=diagnosis.is_training_bug,
            safe=diagnosis.safe and bool(actions),
            action=next(iter(labels), None),
            _other_actions=tuple(labels[1:]),
            _buffers=heap.count(buffers),
            _subject=diagnosis.subject,
            _shown=shown,
            _oldest=min((births[node].serial for node in buffers), default=None),
            _stale=diagnosis.stale or diagnosis.kind in ("stale-model", "stale-optimizer", "optimizer-state"),
        )


def _can_be_parked(snapshot: Snapshot, diagnosis: Diagnosis) -> bool:
    """The subject may be a name that has been deleted since, or that has a new model."""
    return diagnosis.kind in _OF_IDLE_MODELS and diagnosis.subject in snapshot.names_of(diagnosis.buffers)


def _fix_and_advice(snapshot: Snapshot, diagnosis: Diagnosis) -> tuple[str | None, str, bool]:
    """One line of code is part of the advice. Also returns whether longer code is to be shown below it."""
    fix = diagnosis.fix
    for action in diagnosis.actions[:1]:
        fix = fix or action.code or code_of(snapshot, action.changes)
    if not fix or not diagnosis.lead:
        return fix, diagnosis.advice, False
    if "\n" in fix or len(fix) > code.LONGEST_LINE:
        return fix, f"{diagnosis.advice} {diagnosis.lead} this:".strip(), True
    return fix, f"{diagnosis.lead} `{fix}`. {diagnosis.advice}".strip(), False


def _through_nbmem(kind: str, paths: tuple[str, ...]) -> str:
    """The fix for what no Python expression leads to, such as a cycle with no name."""
    is_it = f"f.kind == {kind!r}" + "".join(f" and {path!r} in f.paths" for path in paths[:1])
    # Run again, it must do nothing. A cleanup with no target would take the safe findings for good.
    cleanups = f"nbmem.cleanup(f, undo=False) for f in nbmem.report().findings if {is_it}"
    return f"import nbmem; next(({cleanups}), None)"


def diagnosis_for(snapshot: Snapshot, finding: Finding) -> Diagnosis | None:
    """The diagnosis about the same memory as `finding`. The subject is not enough: names get reused."""
    alike = [each for each in diagnose(snapshot) if (each.kind, each.subject) == finding._identity[:2]]
    if (shown := finding._shown) is None or not shown.serials:
        return next(iter(alike), None)

    def overlap(buffers: Iterable[int]) -> int:
        return sum(snapshot.births[node].serial in shown.serials for node in buffers)

    same = (each for each in alike if overlap(_buffers_reached(snapshot, each)))
    return max(same, key=lambda each: overlap(each.buffers), default=None)


def _run(rule: Rule, snapshot: Snapshot) -> Iterator[Diagnosis]:
    """People ask when memory is short, so a fault in one rule must not cost them the whole report."""
    try:
        for diagnosis in rule.find(snapshot):
            assert diagnosis.kind in rule.kinds, f"its @rule does not list the kind {diagnosis.kind}"
            assert diagnosis.verdict == "suspect" or not rule.guesses_intent, "a guess is never a leak"
            assert diagnosis.verdict == "leak" or not diagnosis.safe, "a suspect is never safe"
            yield diagnosis
    except Exception as error:
        message = f"nbmem could not run {rule.find.__name__} ({type(error).__name__}: {error})."
        warnings.warn(f"{message} The other findings stand.", RuntimeWarning, stacklevel=1)


def list_actions(snapshot: Snapshot, diagnosis: Diagnosis) -> None:
    """Check the rule's own action, add what IPython must drop as well, and add the actions on offer."""
    own, heap, buffers = diagnosis.action, snapshot.heap, diagnosis.buffers
    if own and (node := _library_object_edited(snapshot, own.changes)) is not None:
        own = _through_its_library(snapshot, diagnosis, node, cut_of(own.changes))
    if own and own.changes:
        still_held = buffers - heap.dead_after(cut_of(own.changes))
        drops = drop_leftovers(snapshot, still_held)
        own.changes += drops
        others = [o.name for o in heap.owners_of(still_held) if o.kind in (Kind.OUTPUT, Kind.TRACEBACK)]
        if others:
            diagnosis.summary += f" {holding(others)} it too."
            own.label += f", and drop {wording.listing(others, 3)}"
            rest = code_of(snapshot, drops)
            own.code, diagnosis.fix = (each and f"{each}\n{rest}" for each in (own.code, diagnosis.fix))
        diagnosis.actions.append(own)
    # If the rule's own action was dropped, no other is safe in its place. A bug that is shown at any size
    # may have nothing to free.
    if (own and not diagnosis.actions) or not snapshot.matters(buffers):
        diagnosis.safe = diagnosis.stale = False
    diagnosis.actions += filter(None, (cls.offer(snapshot, buffers) for cls in ACTIONS))
    for action in diagnosis.actions:
        dying = heap.dead_after(cut_of(action.changes))
        if give_up_undo_where_impossible(snapshot, action.changes, dying) and action is diagnosis.actions[0]:
            diagnosis.safe = diagnosis.stale = False
        action.lossless = not losses(snapshot, action.changes, dying)


def _through_its_library(snapshot: Snapshot, diagnosis: Diagnosis, node: int, cut: Cut) -> Action:
    """In place of an edit inside a library's object. The action is empty unless the library has a method."""
    methods = (each.emptying_method(snapshot.objects[node]) for each in libraries.imported())
    if method := libraries.first(methods):
        diagnosis.advice = "Do that after each round, too."
        made = call_method(snapshot, node, method, cut, "what it has collected")
        return Action(f"Call {snapshot.paths.to(node)}.{method}()", [made])
    whole = wording.code(snapshot.names_of([node])) or "the whole"
    diagnosis.fix, diagnosis.advice = (
        None,
        (
            f"It is inside a library's {snapshot.heap.title(node)}, which taking it out could break. "
            f"Use the library's own way to release it, or delete {whole}."
        ),
    )
    return Action("", [])


def _savings(snapshot: Snapshot, diagnosis: Diagnosis, changes: list[Change]) -> dict[str, int]:
    """What `changes` free, less the copies that they make, on each device where that is worth showing."""
    sizes = snapshot.heap.sizes(diagnosis.buffers)
    for change in changes:
        sizes.subtract(change.allocates)
    if diagnosis.when_full:
        device, _ = diagnosis.when_full
        return {device: sizes[device]}
    shown = {device: nbytes for device, nbytes in sizes.items() if nbytes >= max(1, snapshot.threshold)}
    if not shown and diagnosis.is_training_bug:
        return dict((+sizes).most_common(1)) or {"cpu": 0}
    return shown


def _buffers_reached(snapshot: Snapshot, diagnosis: Diagnosis) -> set[int]:
    """The buffers that a diagnosis is about, and all that its actions lead to."""
    cut = cut_of(change for action in diagnosis.actions for change in action.changes)
    return (snapshot.heap.below(cut.targets) & snapshot.heap.buffers.keys()) | diagnosis.buffers


def _paths(snapshot: Snapshot, buffers: list[int]) -> dict[str, str]:
    """A path from each holder to the largest of the buffers that it reaches, with its readable form."""
    heap = snapshot.heap
    routes = [snapshot.paths.route(buffers[0])] if buffers else []
    # A library tends to hold a thing in several registries at once. One path to it is enough.
    for owner in [each for each in heap.owners_of(buffers) if each.kind in (*USER, *LEFTOVER)][:_MOST_PATHS]:
        largest = next(node for node in buffers if heap.masks[node] & heap.bits[owner])
        routes.append(snapshot.paths.route(largest, owner))
    found = {snapshot.paths.spell(route): snapshot.paths.readable(route) for route in routes}
    return dict(list(found.items())[:_MOST_PATHS])


def _library_object_edited(snapshot: Snapshot, changes: Iterable[Change]) -> int | None:
    """A library's object that `changes` remove something from. Detaches, copies and calls do not count."""
    heap, objects = snapshot.heap, snapshot.objects
    removing = (IntoSlot, IntoContainer)
    removals = (c for c in changes if any(type(r) in removing and r.label for r in c.restores))
    waiting = sorted({edge for change in removals for edge in change.cut.edges})
    seen = set[int]()
    for parent, child in waiting:
        owner = snapshot.paths.dict_owner(parent)
        if owner is not None or not snapshot.is_a(parent, (*CONTAINERS, types.CellType)):
            holder = parent if owner is None else owner
            steps = snapshot.paths.steps(parent, child)
            if any(_belongs_to_library(objects[holder], step.lstrip(".")) for step, _ in steps):
                return holder
        elif parent not in seen:  # A container belongs to whatever holds it, unless the user has named it.
            seen.add(parent)
            if not any(root.owner.kind is Kind.NAME for root in heap.roots_at.get(parent, ())):
                waiting += ((above, parent) for above in heap.parents[parent] if heap.masks.get(above))
    return None


def _belongs_to_library(holder: object, attribute: str) -> bool:
    """Whether library code set this attribute, unlike `model.trainer` or a subclass's `self.outputs`."""
    if type(holder) is types.FunctionType:
        return frames.is_installed(holder.__code__.co_filename)
    if safe_access.is_a(holder, type):
        return not frames.is_users_class(holder)  # type: ignore[arg-type]
    if attribute in models.HOOK_TABLES or safe_access.is_a(holder, types.SimpleNamespace):
        return False  # Removing a hook is just what its handle does.
    classes = [cls for cls in safe_access.class_mro(type(holder)) if cls is not object]
    libraries = [cls for cls in classes if not frames.is_users_class(cls)]
    if any(_mentions(cls, attribute) for cls in libraries):
        return True
    # A name with an underscore, or no name at all, can be set from anywhere in its library.
    is_private = attribute.startswith("_") or not attribute.isidentifier()
    return is_private and bool(libraries) and not any(_mentions(cls, attribute) for cls in classes)


def _mentions(cls: type, attribute: str) -> bool:
    members = safe_access.class_vars(cls)
    functions = (each.fset if type(each) is property else each for each in list(members.values()))
    codes = (each.__code__ for each in functions if type(each) is types.FunctionType)
    return attribute in members or any(attribute in code.co_names for code in codes)
