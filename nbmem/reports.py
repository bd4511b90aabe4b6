"""What `%memreport` and `%memwhy` answer, from a snapshot."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from nbmem import neighbors
from nbmem.analysis import Snapshot, holders, how_it_was_dropped, untracked_ram
from nbmem.cleaning import release
from nbmem.cleaning.plan import make_plan
from nbmem.devices import HolderAt
from nbmem.devices.host.limits import nearest_that_kills
from nbmem.errors import NbmemError
from nbmem.heap import Kind, Owner, names
from nbmem.heap.paths import GARBAGE
from nbmem.history import DroppedName
from nbmem.records import ByName, Explanation, Finding, Holder, HoldingPath, Notice, Report, numbered
from nbmem.rules.registry import diagnose, diagnosis_for, findings_of
from nbmem.wording import about, holding, size

_MOST_PATHS = 200


def report(snapshot: Snapshot) -> Report:
    devices = {name: ledger.breakdown() for name, ledger in snapshot.ledgers.items()}
    findings = [finding for diagnosis in diagnose(snapshot) for finding in findings_of(snapshot, diagnosis)]
    for name, ledger in snapshot.ledgers.items():
        findings += ledger.cache_findings(devices[name], snapshot.threshold, _holder_at(snapshot, name))
    rows = holders.list_holders(snapshot)
    ram_notes = notes(snapshot, devices["cpu"].unattributed or 0, rows=rows)
    workers = snapshot.ram.workers.read()
    made = Report(ByName(devices), tuple(rows), numbered(findings), workers, ram_notes, snapshot.is_partial)
    others = neighbors.that_matter(nearest_that_kills(snapshot.ram.limits()))
    return replace(made, neighbors=others)._in(snapshot.history.shown)


def report_and_forecast(snapshot: Snapshot) -> tuple[Report, int]:
    """A report, and how many bytes of buffers its safe findings would free together."""
    made = report(snapshot)
    safe = [finding for finding in made.findings if finding.safe and finding.verdict != "cache"]
    if not safe:
        return made, 0
    plan = make_plan(snapshot, safe)
    return made, snapshot.heap.size(plan.buffers) - plan.allocates.total()


def notes(
    snapshot: Snapshot,
    unattributed: int,
    cells: list[int | None] | None = None,
    rows: list[Holder] | None = None,
) -> tuple[str, ...]:
    if snapshot.is_partial:
        why = "This is partial: there are too many objects to walk, and leaks were not looked for."
        return (f"{why} {holders.advice_if_partial(snapshot, rows)}",)
    return untracked_ram.notes(snapshot, unattributed, cells)


def _holder_at(snapshot: Snapshot, device: str) -> HolderAt:
    @functools.cache
    def by_address() -> list[tuple[int, int]]:
        here = (pair for pair in snapshot.heap.buffers.items() if pair[1].device == device)
        return sorted((address, node) for node, buffer in here for address in buffer.addresses)

    def holder_at(address: int, nbytes: int) -> str | None:
        at = bisect.bisect(by_address(), (address, -1))
        inside = [node for start, node in by_address()[at : at + 1] if start < address + nbytes]
        return snapshot.paths.to(inside[0]) if inside else None

    return holder_at


def why_subject(snapshot: Snapshot, title: str) -> Explanation:
    """Explain the object that the snapshot was taken for."""
    node = snapshot.subject
    assert node is not None
    return explain(snapshot, title or f"this {snapshot.heap.title(node)}", node, snapshot.own_buffers(node))


def why_holder(snapshot: Snapshot, name: str) -> Explanation:
    """Explain a row of a report: who else holds it, and what it holds."""
    heap = snapshot.heap
    if name == GARBAGE.name:
        return explain(snapshot, name, None, heap.garbage())
    owner = next((owner for owner in heap.owners if owner.name == name), None)
    if owner is None:
        raise NbmemError(f"`{name}` no longer holds any memory.")
    nodes = [root.node for root in heap.roots_of[owner] if root.node in heap.masks]
    return explain(snapshot, name, nodes[0], set[int]().union(*map(snapshot.own_buffers, set(nodes))))


def why_deleted(snapshot: Snapshot, name: str) -> Explanation:
    dropped = next(each for each in reversed(snapshot.history.dropped_names) if each.name == name)
    note = how_it_was_dropped(dropped).strip()
    why = explain(snapshot, name, snapshot.survivor_of(dropped), snapshot.remains_of(dropped), note)
    if actions := release.actions_for_deleted(snapshot, dropped):
        return replace(
            why, advice=f"To free it: `%memclean {name}`  {'. '.join(each.label for each in actions)}"
        )
    return why


def not_freed(snapshot: Snapshot, dropped: DroppedName) -> Notice | None:
    """One line for a `del` or a rebinding that has left most of the memory where it was."""
    # The new value may be built on the old one, at a depth that the short walk after the cell did not reach.
    in_new_value = snapshot.buffers_by_owner.get(Owner(Kind.NAME, dropped.name), ())
    heap, buffers = snapshot.heap, snapshot.remains_of(dropped).difference(in_new_value)
    owners = [each for each in heap.owners_of(buffers) if each.kind is not Kind.UNDO]
    if 2 * heap.size(buffers) <= dropped.value.nbytes or (heap.owners_of(buffers) and not owners):
        return None
    holders = holding(names(owners), "still hold") if owners else "a reference cycle still holds"
    what = f"`{dropped.name}`" if dropped.deleted else f"The old `{dropped.name}`"
    step = _next_step(snapshot, snapshot.survivor_of(dropped), buffers)
    amount = about(heap.is_about(buffers)) + size(heap.size(buffers))
    return Notice(f"{what} ({amount}) was not freed: {holders} it. {step}")


def _next_step(snapshot: Snapshot, node: int | None, buffers: set[int]) -> str:
    """The command for the findings about these buffers, if those have most of them."""
    heap, about = snapshot.heap, release.diagnoses_about(snapshot, buffers)
    if 2 * sum(heap.size(each.buffers & buffers) for each in about) <= heap.size(buffers):
        return release.by_removing_holders(snapshot, node, buffers)
    findings = [finding for each in about for finding in islice(findings_of(snapshot, each), 1)]
    if numbers := [str(snapshot.history.shown.add(each)) for each in findings if each.action]:
        return f"To free it: `%memclean {' '.join(numbers)}`"
    return findings[0].advice


def why_finding(snapshot: Snapshot, finding: Finding) -> Explanation:
    title = f"finding {finding.number}"
    if diagnosis := diagnosis_for(snapshot, finding):
        why = explain(snapshot, title, None, diagnosis.buffers, diagnosis.summary)
        return replace(
            why, advice=f"To free it: `%memclean {finding.number}`" if finding.action else finding.advice
        )
    note = finding.summary if finding.verdict == "cache" else "It no longer applies."
    return explain(snapshot, title, None, set(), note)


def explain(
    snapshot: Snapshot, title: str, node: int | None, buffers: set[int], note: str = ""
) -> Explanation:
    """A path from each owner to `node`, or else to the largest of `buffers` that it reaches."""
    heap, paths = snapshot.heap, snapshot.paths
    largest_first = sorted(buffers, key=lambda each: -heap.buffers[each].nbytes)
    targets = largest_first if node is None else [node, *largest_first]
    first_with_mask = {heap.masks[target]: target for target in reversed(targets)}
    targets = sorted(first_with_mask.values(), key=targets.index)
    owners, found, by_mask = heap.owners_of(targets), [], defaultdict(list)
    for each in heap.certain_buffers(buffers) - heap.garbage():
        by_mask[heap.masks[each]].append(each)
    for owner in owners[:_MOST_PATHS]:
        target = next(each for each in targets if heap.masks[each] & heap.bits[owner])
        alone = (nodes for mask, nodes in by_mask.items() if heap.is_only_holder(owner, mask))
        frees = ByName(heap.sizes(each for nodes in alone for each in nodes))
        shares_only = node is not None and target != node
        found += [HoldingPath(path, owner.name, frees, shares_only) for path in paths.every(target, owner)]
    if node is None and 0 in first_with_mask:
        garbage = ByName(heap.sizes(heap.garbage()))
        found.append(HoldingPath(paths.to(first_with_mask[0]), GARBAGE.name, garbage))
    if node is not None and buffers and heap.masks[node] and not (note or heap.is_about(largest_first[:1])):
        inner = paths.to(largest_first[0], heap.owners_of([node])[0])
        note = "" if inner in (path.path for path in found) else f"Its largest buffer is `{inner}`."
    if len(owners) > _MOST_PATHS:
        note = f"{note} {len(owners) - _MOST_PATHS:,} more holders are not listed.".strip()
    if snapshot.is_partial:
        note = f"{note} The walk was partial, so there may be more.".strip()
    together = heap.sizes(buffers & (heap.freed(heap.cut_of(owners)) | heap.garbage()))
    found.sort(key=lambda path: path.shares_only)
    advice = _next_step(snapshot, node, buffers) if heap.size(buffers) else ""
    is_opaque = node is not None and not snapshot.unmeasured.isdisjoint(heap.below([node]))
    if is_opaque and not heap.is_about(buffers):
        note = f"{note} It has native objects that nbmem cannot look into, and has not seen grow.".strip()
    why = Explanation(title, ByName(heap.sizes(buffers)), tuple(found), ByName(together), note, advice)
    return replace(why, _about=heap.is_about(buffers), _is_opaque=is_opaque or snapshot.is_partial)
