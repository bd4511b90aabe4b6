"""What `%memreport` and `%memwhy` answer, from a snapshot."""

from __future__ import annotations

import bisect
import functools
import sys
import types
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

from nbmem import neighbors
from nbmem.analysis import Snapshot, holders, how_it_was_dropped, untracked_ram
from nbmem.cleaning import release
from nbmem.cleaning.plan import make_plan
from nbmem.cleaning.release import NextStep
from nbmem.devices import HolderAt
from nbmem.devices import registry as backends
from nbmem.devices.host.limits import Limit, nearest_that_kills
from nbmem.errors import NbmemError
from nbmem.heap import DISK, Cut, Kind, Owner, Parked, names, safe_access
from nbmem.heap.paths import GARBAGE, Route
from nbmem.heap.python_data import LEAST
from nbmem.history import DroppedName
from nbmem.records import (
    ByName,
    Device,
    Explanation,
    Finding,
    Holder,
    HoldingPath,
    Link,
    Notice,
    Report,
    numbered,
)
from nbmem.rules.registry import diagnose, diagnosis_for, findings_of
from nbmem.wording import about, amount, holding, listing, size

_MOST_PATHS = 200
_LONG_STEP = 60  # characters
_PLAIN_CONTAINERS = (dict, list, tuple, types.CellType)


def report(snapshot: Snapshot) -> Report:
    devices = {name: ledger.breakdown() for name, ledger in snapshot.ledgers.items()}
    limits = snapshot.ram.limits()
    devices["cpu"] = _completed_ram(devices["cpu"], limits)
    findings = [finding for diagnosis in diagnose(snapshot) for finding in findings_of(snapshot, diagnosis)]
    for name, ledger in snapshot.ledgers.items():
        findings += ledger.cache_findings(devices[name], snapshot.threshold, _holder_at(snapshot, name))
    rows = holders.list_holders(snapshot)
    ram_notes = notes(snapshot, devices["cpu"].unattributed or 0, rows=rows)
    workers = snapshot.ram.workers.read()
    made = Report(ByName(devices), tuple(rows), numbered(findings), workers, ram_notes, snapshot.is_partial)
    others = neighbors.that_matter(nearest_that_kills(limits))
    return replace(made, neighbors=others)._in(snapshot.history.shown)


def _completed_ram(ram: Device, limits: list[Limit]) -> Device:
    """Adds what its ledger cannot know: the user's limit, and what the other devices take of it."""
    rest, parts = ram.unattributed or 0, dict[str, Any]()
    for name, nbytes in backends.in_ram()._asdict().items():
        if nbytes:
            parts[name], rest = nbytes, max(0, rest - nbytes)
    free = max(0, min(limit.without_swap().room for limit in limits))
    return replace(ram, free=free, unattributed=rest, **parts)


def report_and_forecast(snapshot: Snapshot) -> tuple[Report, Counter[str]]:
    """A report, and the bytes of buffers by device that its safe findings would free together."""
    made = report(snapshot)
    safe = [finding for finding in made.findings if finding.safe and finding.verdict != "cache"]
    if not safe:
        return made, Counter()
    plan = make_plan(snapshot, safe)
    return made, snapshot.heap.sizes(plan.buffers) - plan.allocates


def notes(
    snapshot: Snapshot,
    unattributed: int,
    cells: list[int | None] | None = None,
    rows: list[Holder] | None = None,
) -> tuple[str, ...]:
    if snapshot.is_partial:
        why = "This is partial: there are too many objects to walk, and leaks were not looked for."
        return (f"{why} {holders.advice_if_partial(snapshot, rows)}",)
    return *untracked_ram.notes(snapshot, unattributed, cells), *holders.notes_on_graphs(snapshot)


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
    note, step = how_it_was_dropped(dropped).strip(), None
    if actions := release.actions_for_deleted(snapshot, dropped):
        labels = ". ".join(each.label for each in actions)
        step = NextStep(f"To free it: `%memclean {name}`  {labels}", release.cut_by(actions))
    return explain(snapshot, name, snapshot.survivor_of(dropped), snapshot.remains_of(dropped), note, step)


def why_small_value(value: object, title: str) -> Explanation | None:
    """Python shares numbers and short strings between all that use them, so their holders say nothing."""
    if not safe_access.is_exactly(value, safe_access.ATOMS) or sys.getsizeof(value) >= LEAST:
        return None
    kind, note = type(value).__name__, ""
    if not title and type(value) is str and value.isidentifier():
        note = f"For the variable, leave out the quotes: `nbmem.why({value})`."
    sizes = ByName({"cpu": sys.getsizeof(value)})
    return Explanation(title or f"this {kind}", sizes, (), ByName(), note, _type=kind, _is_small_value=True)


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
    held = about(heap.is_about(buffers)) + amount(heap.sizes(buffers))
    return Notice(f"{what} ({held}) was not freed: {holders} it. {step.sentence}")


def _next_step(snapshot: Snapshot, node: int | None, buffers: set[int]) -> NextStep:
    """The command for the findings about these buffers, if those have most of them."""
    heap, about = snapshot.heap, release.diagnoses_about(snapshot, buffers)
    if 2 * sum(heap.size(each.buffers & buffers) for each in about) <= heap.size(buffers):
        return release.by_removing_holders(snapshot, node, buffers)
    findings = [finding for each in about for finding in islice(findings_of(snapshot, each), 1)]
    if numbers := sorted(snapshot.history.shown.add(each) for each in findings if each.action):
        cut = release.cut_by(action for each in about for action in each.actions[:1])
        return NextStep(f"To free it: `%memclean {' '.join(map(str, numbers))}`", cut)
    return NextStep(findings[0].advice)


def why_finding(snapshot: Snapshot, finding: Finding) -> Explanation | Finding:
    """Nothing holds a cache or a spill, so such a finding is its own explanation."""
    if finding.verdict == "cache" or not finding._is_unwanted:
        return finding
    title = f"finding {finding.number}"
    if diagnosis := diagnosis_for(snapshot, finding):
        advice = f"To free it: `%memclean {finding.number}`" if finding.action else finding.advice
        step = NextStep(advice, release.cut_by(diagnosis.actions[:1]))
        return explain(snapshot, title, None, diagnosis.buffers, diagnosis.summary, step)
    return explain(snapshot, title, None, set(), "It no longer applies.")


def explain(
    snapshot: Snapshot,
    title: str,
    node: int | None,
    buffers: set[int],
    note: str = "",
    step: NextStep | None = None,
) -> Explanation:
    """A path from each owner to `node`, or else to the largest of `buffers` that it reaches."""
    heap, paths = snapshot.heap, snapshot.paths
    largest_first = sorted(buffers, key=lambda each: -heap.buffers[each].nbytes - heap.buffers[each].mapped)
    in_files, about_parking = _where_else(snapshot, title, buffers)
    if step is None:
        step = _next_step(snapshot, node, buffers) if heap.size(buffers) or in_files else NextStep("")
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
        for route, last_step in paths.every(target, owner):
            links = _links(snapshot, route, step.cut, last_step)
            found.append(
                HoldingPath(paths.spell(route, last_step), owner.name, frees, shares_only, _links=links)
            )
    if node is None and 0 in first_with_mask:
        garbage, route = ByName(heap.sizes(heap.garbage())), paths.route(first_with_mask[0])
        found.append(
            HoldingPath(paths.spell(route), GARBAGE.name, garbage, _links=_links(snapshot, route, Cut()))
        )
    inside: tuple[Link, ...] = ()
    if node is not None and buffers and heap.masks[node]:
        inner = paths.route(largest_first[0], heap.owners_of([node])[0])
        if node in inner.nodes and not any(link.is_cut for path in found for link in path._links):
            inside = _cut_inside(snapshot, inner, node, step.cut)
        is_known = note or inside or paths.spell(inner) in (path.path for path in found)
        if not (is_known or heap.is_about(largest_first[:1])):
            note = f"Its largest buffer is `{paths.readable(inner)}`."
    note = f"{about_parking} {note}".strip()
    if len(owners) > _MOST_PATHS:
        note = f"{note} {len(owners) - _MOST_PATHS:,} more holders are not listed.".strip()
    if snapshot.is_partial:
        note = f"{note} The walk was partial, so there may be more.".strip()
    together = heap.sizes(buffers & (heap.freed(heap.cut_of(owners)) | heap.garbage()))
    found.sort(key=lambda path: path.shares_only)
    is_opaque = node is not None and not snapshot.unmeasured.isdisjoint(heap.below([node]))
    if is_opaque and not heap.is_about(buffers):
        note = f"{note} It has native objects that nbmem cannot look into, and has not seen grow.".strip()
    return Explanation(
        title,
        ByName(heap.sizes(buffers)),
        tuple(found),
        ByName(together),
        note,
        step.sentence,
        _about=heap.is_about(buffers),
        _is_opaque=is_opaque or snapshot.is_partial,
        _type="" if node is None else snapshot.describe(node),
        _in_files=in_files,
        _inside=inside,
    )


def _where_else(snapshot: Snapshot, title: str, buffers: set[int]) -> tuple[str, str]:
    """Words for what these buffers have in files, and a sentence about what is parked of them."""
    parked, mapped = Counter[Parked](), 0
    for buffer in map(snapshot.heap.buffers.__getitem__, buffers):
        if buffer.parked:
            parked[buffer.parked] += buffer.nbytes + buffer.mapped
        else:
            mapped += buffer.mapped
    on_disk = sum(nbytes for each, nbytes in parked.items() if each.place == DISK)
    parts = (on_disk, "parked on disk"), (mapped, "mapped from files")
    in_files = listing(f"{size(nbytes)} {where}" for nbytes, where in parts if nbytes)
    if not parked:
        return in_files, ""
    command = f", or with `%memwake {title}`" if title in snapshot.names_of(buffers) else ""
    return in_files, f"It has {holders.describe_parked(parked)}. That wakes when you use it{command}."


def _links(snapshot: Snapshot, route: Route, cut: Cut, last_step: str | None = None) -> tuple[Link, ...]:
    """The references on a route. Steps through plain containers are joined, as in `.runs[0]['model']`."""
    root, *steps = snapshot.paths.readable_steps(route, last_step)
    found = [Link(root, snapshot.describe(route.nodes[0]), route.root in cut.roots, route.nodes[0])]
    joins_next = is_cut = False
    for step, (parent, child) in zip(steps, pairwise(route.nodes), strict=True):
        is_cut |= (parent, child) in cut.edges
        if not step:  # It has no spelling of its own, and is a part of the next.
            continue
        target = "" if step.startswith(" ->") else snapshot.describe(child)  # Such a step says what it is.
        if joins_next and not found[-1].is_cut and len(found[-1].step) < _LONG_STEP:
            step = found.pop().step + step
        found.append(Link(step, target, is_cut, child))
        joins_next, is_cut = safe_access.is_exactly(snapshot.objects[child], _PLAIN_CONTAINERS), False
    # What is left is the step from a slice to its memory.
    return (*found, Link(" -> the whole buffer behind it", "", True)) if is_cut else tuple(found)


def _cut_inside(snapshot: Snapshot, route: Route, node: int, cut: Cut) -> tuple[Link, ...]:
    """The links from `node` on, if one of them is cut."""
    links = _links(snapshot, route._replace(nodes=route.nodes[route.nodes.index(node) :]), cut)[1:]
    return links if any(link.is_cut for link in links) else ()
