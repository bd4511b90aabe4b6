"""Runs the rules in order. A buffer goes to the first rule that explains it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterator

from nbmem import wording
from nbmem.findings import (
    bounded,
    gradients,
    graphs,
    growing,
    insides,
    leftovers,
    machinery,
    optimizers,
    outlived,
    outsiders,
    slices,
    superseded,
)
from nbmem.findings.evidence import DISPOSABLE, USER, Diagnosis, Evidence, cut_of, holding, names, places_of
from nbmem.findings.remedies import with_disposables
from nbmem.heap import patience
from nbmem.heap.owners import Kind
from nbmem.holders import main_cell
from nbmem.records import Action, Finding

# The more specific the cause and the narrower the remedy, the earlier the rule.
RULES = (
    leftovers.garbage,
    leftovers.history_and_traceback,
    leftovers.script_globals,
    leftovers.throwaway_names,
    outsiders.outsiders,
    optimizers.stale_optimizers,
    optimizers.replaced_optimizers,
    optimizers.state_left_behind,
    machinery.machinery,
    outlived.outlived,
    superseded.old_trials,
    superseded.idle_models,
    superseded.loaded_checkpoints,
    graphs.graphs,
    slices.slices,
    gradients.idle_gradients,
    bounded.will_not_fit,
    growing.growing,
)
_MOST_PATHS = 6


def diagnose(evidence: Evidence) -> list[Diagnosis]:
    found = []
    # In a partial walk, what seems to be held by nothing else may be held by what was skipped.
    for rule in () if evidence.snapshot.is_partial else RULES:
        patience.checkpoint()
        for diagnosis in _guarded(rule, evidence):
            if diagnosis.buffers is None:
                diagnosis.buffers = evidence.freed(cut_of(diagnosis.changes))
            diagnosis.buffers -= evidence.claimed
            if not _sizes(evidence, diagnosis):
                continue
            _spare_libraries(evidence, diagnosis)
            if diagnosis.changes or diagnosis.safe:
                diagnosis.changes += with_disposables(evidence, diagnosis.buffers, DISPOSABLE)
                _mention_disposables(evidence, diagnosis, diagnosis.buffers)
            _limit_action(evidence, diagnosis)
            evidence.claimed |= diagnosis.buffers
            found.append(diagnosis)
    return found


def _spare_libraries(evidence: Evidence, diagnosis: Diagnosis) -> None:
    node = insides.library_object_edited(evidence, diagnosis.changes)
    if node is not None:
        holders = wording.code(names(evidence.users_of([node])))
        diagnosis.changes, diagnosis.action, diagnosis.safe = [], "", False
        diagnosis.advice = (
            f"It is inside a library's {evidence.heap.title(node)}, which taking it out could break. "
            f"Use the library's own way to release it, or delete {holders or 'the whole'}."
        )


def _limit_action(evidence: Evidence, diagnosis: Diagnosis) -> None:
    if not diagnosis.changes:
        return
    doomed = evidence.heap.doomed(cut_of(diagnosis.changes))
    diagnosis.lossless = not evidence.losses(diagnosis.changes, doomed)
    if not evidence.matters(diagnosis.buffers or ()):  # it is shown as a bug, and there is nothing to gain
        diagnosis.safe = diagnosis.stale = False


def _guarded(rule: Callable[[Evidence], Iterator[Diagnosis]], evidence: Evidence) -> Iterator[Diagnosis]:
    """People ask when memory is short, so a fault in one rule must not cost them the whole report."""
    try:
        yield from rule(evidence)
    except Exception as error:
        message = f"nbmem could not check for {rule.__name__} ({type(error).__name__}: {error})."
        warnings.warn(f"{message} The other findings stand.", RuntimeWarning, stacklevel=1)


def _mention_disposables(evidence: Evidence, diagnosis: Diagnosis, buffers: set[int]) -> None:
    """Say so when output history or a traceback holds the memory jointly with a name."""
    others = [o.name for o in evidence.heap.owners_of(buffers) if o.kind in (Kind.HISTORY, Kind.TRACEBACK)]
    if others and (evidence.users_of(buffers) or not diagnosis.safe):
        diagnosis.summary += f" {holding(others)} it too."
        diagnosis.advice += f" Then `%memclean` drops {wording.code(others)}."
        diagnosis.action += f", and drop {wording.listing(others, 3)}"


def _sizes(evidence: Evidence, diagnosis: Diagnosis) -> dict[str, int]:
    """What the remedy frees, net of the copies that it makes, on each device where that is worth showing."""
    sizes = evidence.heap.sizes(diagnosis.buffers or ())
    for change in diagnosis.changes:
        sizes.subtract(change.allocates)
    if diagnosis.heading_for:
        return {diagnosis.heading_for[0]: sizes[diagnosis.heading_for[0]]}
    shown = {device: nbytes for device, nbytes in sizes.items() if nbytes >= max(1, evidence.threshold)}
    if not shown and diagnosis.always_show:
        return dict((+sizes).most_common(1)) or {"cpu": 0}
    return shown


def findings_of(evidence: Evidence, diagnosis: Diagnosis) -> Iterator[Finding]:
    """One for each device."""
    heap, births = evidence.heap, evidence.snapshot.births
    has_action = bool(diagnosis.action and (diagnosis.changes or diagnosis.kind == "garbage"))
    shown = evidence.fingerprint(evidence.reached_by(diagnosis), places_of(diagnosis.changes))
    for device, nbytes in _sizes(evidence, diagnosis).items():
        buffers = [node for node in diagnosis.buffers or () if heap.buffers[node].device == device]
        buffers.sort(key=lambda node: (-heap.buffers[node].nbytes / heap.count([node]), node))
        dates: Counter[tuple[int | None, int | None]] = Counter()
        for node in buffers:
            dates[births[node].first, births[node].last] += heap.buffers[node].nbytes
        yield Finding(
            kind=diagnosis.kind,
            verdict=diagnosis.verdict,
            device=device,
            bytes=nbytes,
            paths=diagnosis.heading_for[1:2] if diagnosis.heading_for else _paths(evidence, buffers),
            projected=diagnosis.heading_for and diagnosis.heading_for[2],
            cell=main_cell(dates),
            summary=diagnosis.summary,
            advice=diagnosis.advice,
            safe=diagnosis.safe and has_action,
            action=Action(diagnosis.action, diagnosis.lossless) if has_action else None,
            _buffers=heap.count(buffers),
            _subject=diagnosis.subject,
            _shown=shown,
            _oldest=min((births[node].serial for node in buffers), default=None),
            _stale=diagnosis.stale or diagnosis.kind in ("stale-model", "stale-optimizer", "optimizer-state"),
        )


def _paths(evidence: Evidence, buffers: list[int]) -> tuple[str, ...]:
    """From each holder, to the largest of the buffers that it reaches."""
    heap = evidence.heap
    routes = [evidence.paths.route(buffers[0])] if buffers else []
    # A library tends to hold a thing in several registries at once. One path says it all.
    for owner in [each for each in heap.owners_of(buffers) if each.kind in (*USER, *DISPOSABLE)][
        :_MOST_PATHS
    ]:
        routes.append(
            evidence.paths.route(next(n for n in buffers if heap.masks[n] & heap.bits[owner]), owner)
        )
    return tuple(dict.fromkeys(map(evidence.paths.spell, routes)))[:_MOST_PATHS]
