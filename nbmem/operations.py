"""What the API, the magics and the panel ask for. Each answer comes from a fresh look."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from nbmem import holders
from nbmem.adapters import scan
from nbmem.cleaning import apply
from nbmem.cleaning.plan import Plan, Target, make_plan, plan_for_undo_leftovers
from nbmem.errors import NbmemError
from nbmem.findings.evidence import Evidence, told
from nbmem.guard import trend
from nbmem.heap.frames import holding_nothing
from nbmem.heap.paths import GARBAGE
from nbmem.meters.pressure import nearest_that_kills
from nbmem.readings import ByName, Cell
from nbmem.records import Cleanup, Explanation, Finding, Fit, OutOfMemory, Report, Tracked, Undo
from nbmem.session import Session
from nbmem.shortage.explain import explain as explain_shortage
from nbmem.shortage.request import Request
from nbmem.survey import Survey
from nbmem.tracking.forwards import Forwards
from nbmem.tracking.gauge import Gauge
from nbmem.wording import MIB, size

Answer = TypeVar("Answer")
_LEAST_WALK_MEMORY = 6 * MIB


@dataclasses.dataclass
class Baseline:
    """How things stood before a tracked run."""

    sizes: dict[int, int]  # by the buffer's serial
    findings: dict[tuple[object, str], int]
    gauge: Gauge
    forwards: Forwards | None = None


class Operations:
    def __init__(self, session: Session) -> None:
        self._session = session

    def look(
        self,
        question: Callable[[Survey], Answer],
        subject: list[object] | None = None,
        own_references: int = 0,
        with_crowds: bool = False,
        to_remove: Collection[str] | None = None,
    ) -> Answer:
        """Answer a question from a fresh snapshot, which is gone when this returns or raises."""
        with self._session.unguarded():
            self._session.before_look()
            self._session.looks += 1
            with holding_nothing(), scan.holding_still():
                return question(self._survey(subject, own_references, with_crowds, to_remove))

    def _survey(
        self,
        subject: list[object] | None,
        own_references: int,
        with_crowds: bool,
        to_remove: Collection[str] | None,
    ) -> Survey:
        # Saving for undo takes as much again as the walk does.
        share = self._session.ram_left() // (2 if to_remove is None else 4)
        nbytes = min(self._session.settings.walk_memory, max(share, _LEAST_WALK_MEMORY))
        budget = scan.Budget(self._session.settings.walk_seconds, nbytes, with_crowds, to_remove)
        snapshot = scan.scan(self._session.scope(), self._session.history, budget, subject, own_references)
        return Survey(
            Evidence(snapshot, self._session.history, self._session.settings.threshold, self._session.room),
            self._session.workers,
        )

    def report(self) -> Report:
        return self.look(Survey.report, with_crowds=True)

    def report_and_forecast(self) -> tuple[Report, int]:
        """A report, and how many bytes of buffers its safe findings would free together."""

        def both(survey: Survey) -> tuple[Report, int]:
            report = survey.report()
            safe = [finding for finding in report.findings if finding.safe and finding.verdict != "cache"]
            if not safe:
                return report, 0
            plan = make_plan(survey, safe, stale=False, undo=True)
            return report, survey.heap.size(plan.buffers) - plan.allocates.total()

        return self.look(both, with_crowds=True)

    def why_holder(self, name: str) -> Explanation:
        """For a row of a report: who else holds it, and what it holds."""

        def explain(survey: Survey) -> Explanation:
            evidence, heap = survey.evidence, survey.heap
            if name == GARBAGE.name:
                return holders.explain(evidence, name, None, heap.garbage())
            owner = next((owner for owner in heap.owners if owner.name == name), None)
            if owner is None:
                raise NbmemError(f"`{name}` no longer holds any memory.")
            nodes = [root.node for root in heap.roots_of[owner] if root.node in heap.masks]
            buffers = set[int]().union(*map(evidence.own_buffers, set(nodes)))
            return holders.explain(evidence, name, nodes[0], buffers)

        return self.look(explain)

    def why(self, subject: list[object], title: str = "", own_references: int = 0) -> Explanation:
        def explain(survey: Survey) -> Explanation:
            evidence, node = survey.evidence, survey.evidence.snapshot.subject
            assert node is not None
            own = evidence.own_buffers(node)
            return holders.explain(evidence, title or f"this {survey.heap.title(node)}", node, own)

        return self.look(explain, subject, own_references)

    def why_gone(self, name: str) -> Explanation:
        """For a name that has been deleted."""
        departure = next(each for each in reversed(self._session.history.departures) if each.name == name)

        def explain(survey: Survey) -> Explanation:
            evidence = survey.evidence
            return holders.explain(
                evidence,
                name,
                evidence.survivor_of(departure),
                evidence.remains_of(departure),
                told(departure).strip(),
            )

        return self.look(explain)

    def why_finding(self, finding: Finding) -> Explanation:
        def explain(survey: Survey) -> Explanation:
            diagnosis = survey.diagnosis_for(finding)
            if diagnosis:
                buffers, note = diagnosis.buffers or set(), diagnosis.summary
            else:
                buffers, note = (
                    set(),
                    finding.summary if finding.verdict == "cache" else "It no longer applies.",
                )
            return holders.explain(survey.evidence, f"finding {finding.number}", None, buffers, note)

        return self.look(explain)

    def explain_shortage(self, wanted: Request, earlier_error: int) -> OutOfMemory | None:
        line = nearest_that_kills(self._session.lines())
        return self.look(
            lambda survey: explain_shortage(survey, wanted, line, earlier_error), with_crowds=True
        )

    def fit(
        self, step: Callable[[int], object], name: str, namespace: dict[str, Any], roots: list[object]
    ) -> Fit:
        from nbmem.fitting import keepsake, search, trial  # these import torch

        def room_in_ram() -> int:
            return min(map(trend.usable, self._session.lines()))

        apply.collect()
        contents = keepsake.Contents(room_in_ram() // 10, self._session.settings.undo_folder)
        found = search.fit(
            trial.Subject(step, namespace, roots, contents, self._session.unguarded), name, room_in_ram
        )
        safe = (each for each in self.report().findings if each.safe and each.verdict != "cache")
        if (leaked := sum(each.bytes for each in safe if each.device == found.device)) * 20 > found.room:
            note = (
                f"`%memclean` would free another {size(leaked)}. Run it, and ask again for a larger answer."
            )
            return dataclasses.replace(found, notes=(note, *found.notes))
        return found

    def start_tracking(self, modules: bool = False) -> Baseline:
        def note(survey: Survey) -> tuple[dict[int, int], dict[tuple[object, str], int]]:
            births = survey.evidence.snapshot.births
            sizes = {births[node].serial: buffer.nbytes for node, buffer in survey.heap.buffers.items()}
            return sizes, {
                (finding._identity, finding.device): finding.bytes for finding in survey.report().findings
            }

        sizes, findings = self.look(note)
        forwards = Forwards(self._session.scope) if modules else None
        return Baseline(sizes, findings, Gauge(exact=True), forwards)

    def finish_tracking(self, baseline: Baseline, run: Cell) -> Tracked:
        layers = baseline.forwards.finish() if baseline.forwards else ()

        def compare(survey: Survey) -> Tracked:
            births, threshold = survey.evidence.snapshot.births, self._session.settings.threshold
            growth = {
                node: buffer.nbytes - baseline.sizes.get(births[node].serial, 0)
                for node, buffer in survey.heap.buffers.items()
            }
            new_bytes = {
                node: n for node, n in growth.items() if n > 0 or births[node].serial not in baseline.sizes
            }
            survivors = holders.survivors(survey.evidence, threshold, new_bytes)
            new = [
                finding
                for finding in survey.report().findings
                if finding.bytes - baseline.findings.get((finding._identity, finding.device), -threshold)
                >= max(1, threshold)
            ]
            notes = survey.notes(max(0, run.change["cpu"]), only=[run.cell])
            if baseline.forwards and not layers:
                notes += (
                    "No module was called, so there are no layers to show. Call the model in this cell.",
                )
            return Tracked(
                run,
                tuple(survivors),
                tuple(new),
                layers,
                notes,
                _is_partial=survey.evidence.snapshot.is_partial,
            )

        return self.look(compare)

    def cleanup(
        self,
        targets: Sequence[Target],
        stale: bool,
        dry_run: bool,
        undo: bool,
        announce: Callable[[str], None] | None = None,
    ) -> Cleanup:
        """With `announce`, notes go there before anything is removed, and not into the result."""
        held = apply.held_from_system()

        def act(survey: Survey) -> tuple[Cleanup, apply.Scales | None]:
            plan = make_plan(survey, targets, stale, undo)
            if plan.refusal:
                raise plan.refusal
            if announce and not dry_run:
                while plan.notes:
                    announce(plan.notes.pop(0))
            result = apply.forecast(plan, survey)
            if dry_run:
                return result, None
            self._session.cleanups += 1
            saved, problems = self._carry_out(plan, survey)
            result = dataclasses.replace(result, saved=saved, notes=(*result.notes, *problems))
            return result, apply.Scales(survey.heap, plan.allocates)

        names = [
            each if isinstance(each, str) else each.name for each in targets if not isinstance(each, Finding)
        ]
        result, scales = self.look(act, to_remove=names if targets else ["sys.last_traceback"])
        if scales is None:
            return result
        problems = apply.collect_and_release()
        self._session.store.count_holders()
        freed, now = scales.freed(), apply.held_from_system()
        return dataclasses.replace(
            result,
            freed=ByName({device: freed[device] for device in {**result.predicted, **+freed}}),
            returned=ByName({device: max(0, nbytes - now[device]) for device, nbytes in held.items()}),
            notes=(*result.notes, *problems),
            dry_run=False,
        )

    def _carry_out(self, plan: Plan, survey: Survey) -> tuple[int | None, list[str]]:
        session, namespace = self._session, survey.evidence.snapshot.scope.namespace
        saved = (
            session.store.save(plan, survey.evidence, session.settings, session.ram_left)
            if plan.restores
            else None
        )
        names = set(namespace)
        with apply.uninterrupted():
            number = session.store.push(saved, plan)
            problems = apply.apply_changes(plan)
            session.removed.update(dict.fromkeys(names - namespace.keys(), (session.cell, number)))
        for reason in dict.fromkeys(saved.unsaved.values()) if saved else ():
            problems.append(
                f"{reason[0].upper()}{reason[1:]}, so it stays in memory until `%memundo --forget`."
            )
        return saved.nbytes if saved and not saved.continues else None, problems

    def release_undo_leftovers(self) -> None:
        """Undo refers to objects that lived on. When the user drops those, they move to disk as well."""

        def release(survey: Survey) -> bool:
            plan = plan_for_undo_leftovers(survey.evidence)
            if plan.refusal:
                raise plan.refusal
            self._carry_out(plan, survey)
            return bool(plan.changes)

        if self.look(release, to_remove=()):
            apply.collect()
        self._session.store.count_holders()

    def undo(self) -> Undo:
        session = self._session
        with holding_nothing():
            namespace = session.scope().namespace
            result = session.store.undo(namespace, session.lines()[0].room * 49 // 50, session.unguarded)
        for name in session.removed.keys() & namespace.keys():
            del session.removed[name]
        return result
