"""From a snapshot to the rows of a report: who holds how much, since when."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbmem.analysis import Snapshot, estimate
from nbmem.heap import DISK, REMOVABLE, Kind, Owner, Parked, names
from nbmem.heap.paths import GARBAGE
from nbmem.history import Span
from nbmem.libraries.torch import autograd
from nbmem.records import Fingerprint, Holder
from nbmem.wording import KIB, code, listing, size, where_parked

_NOT_THE_USERS = (Kind.LIBRARY, Kind.NATIVE)
_OF_TENSORS = ("tensors", "weights", "gradients", "optimizer state")
_WORTH_A_ROW = 64 * KIB  # An estimate counts Python objects, of which every name has a few.
_MINOR_PART = 50  # A role or a co-holder with under 1/50 of a row's bytes would only clutter the row.
_MINOR_CELL = 1000  # A cell that made under 1/1000 of a row's bytes only added an odd tensor.


@dataclass
class _Tally:
    retained: int = 0
    mapped: int = 0
    at_least: bool = False
    about: bool = False
    parked: Counter[Parked] = field(default_factory=Counter)
    roles: Counter[str] = field(default_factory=Counter)
    spans: Counter[Span] = field(default_factory=Counter)
    shared: Counter[int] = field(default_factory=Counter)  # bytes, by the mask of all who share them


def list_holders(snapshot: Snapshot) -> list[Holder]:
    """One row for each owner and device, largest first."""
    heap = snapshot.heap
    sizes = {node: buffer.nbytes for node, buffer in heap.buffers.items()}

    def listed_under(mask: int) -> list[Owner]:
        # Libraries tend to hold a thing in many places at once. Only the most readable is listed.
        owners = list(heap.owners_in(mask))
        outside = [owner for owner in owners if owner.kind in _NOT_THE_USERS]
        best = sorted(outside, key=lambda owner: (owner.kind.value, len(owner.name)))[:1]
        return [owner for owner in owners if owner.kind not in _NOT_THE_USERS] + best or [GARBAGE]

    rows = _rows(snapshot, snapshot.threshold, sizes, listed_under)
    rows.sort(key=lambda row: (-row.retained, -row.reachable, row.name))
    return _with_estimates(snapshot, rows) if snapshot.is_partial else rows


def survivors(snapshot: Snapshot, threshold: int, new_bytes: Mapping[int, int]) -> list[Holder]:
    """The holders of new memory. What several share is listed once, under the one with the best path."""

    def with_best_path(mask: int) -> list[Owner]:
        largest = max(snapshot.heap.buffers_by_mask[mask], key=lambda node: new_bytes.get(node, 0))
        return [snapshot.paths.route(largest).root.owner]

    return sorted(_rows(snapshot, threshold, new_bytes, with_best_path), key=lambda row: -row.reachable)


def joint_rows(snapshot: Snapshot, owners: Sequence[Owner], freed: set[int]) -> list[Holder]:
    """The rows of several owners taken as one, under the first's name. Together they free `freed`."""
    heap = snapshot.heap
    buffers = {node for owner in owners for node in snapshot.buffers_by_owner[owner]}
    rows = _rows(snapshot, 0, {node: heap.buffers[node].nbytes for node in buffers}, lambda mask: [owners[0]])
    others = tuple(each.name for each in heap.owners_of(buffers - freed) if each not in owners)
    retained, joint = heap.sizes(buffers & freed), []
    for row in rows:
        is_shared = (row.reachable - retained[row.device]) * _MINOR_PART > row.reachable
        joint.append(
            replace(row, retained=retained[row.device], _shared_with=others[:8] if is_shared else ())
        )
    return joint


def _with_estimates(snapshot: Snapshot, rows: list[Holder]) -> list[Holder]:
    """The rows of a partial walk, largest first, with estimates for the holders that it did not finish."""
    heap, by_place = snapshot.heap, {(row.name, row.device): row for row in rows}
    unfinished, estimator = heap.above(snapshot.skipped), estimate.SizeEstimator(snapshot.scope)
    for owner, roots in heap.roots_of.items():
        if owner.kind not in REMOVABLE or roots[0].node not in unfinished:
            continue
        for device, nbytes in estimator.measure(snapshot.objects[roots[0].node]).items():
            what = snapshot.describe(roots[0].node)
            empty = Holder(owner.name, device, 0, 0, None, what, at_least=True, _type=what)
            row = by_place.get((owner.name, device), empty)
            if nbytes > max(row.reachable, _WORTH_A_ROW):
                description = f"{row.description} (sized from a sample)"
                by_place[owner.name, device] = replace(
                    row, reachable=int(nbytes), description=description, about=True
                )
    return sorted(by_place.values(), key=lambda row: -row.reachable)


def _rows(
    snapshot: Snapshot, threshold: int, sizes: Mapping[int, int], listed_under: Callable[[int], list[Owner]]
) -> list[Holder]:
    heap, births = snapshot.heap, snapshot.births
    by_mask: dict[tuple[int, str], _Tally] = defaultdict(_Tally)
    for node, nbytes in sizes.items():
        buffer = heap.buffers[node]
        part = by_mask[heap.masks[node], buffer.device]
        part.retained += nbytes * buffer.certain
        if buffer.parked:
            part.parked[buffer.parked] += nbytes + buffer.mapped
        part.mapped += buffer.mapped
        part.at_least |= bool(nbytes and not buffer.certain)
        part.about |= buffer.about and bool(nbytes)
        # Where several objects were charged together, any one of them may have it all.
        part.at_least |= (
            buffer.about and heap.masks[node].bit_count() > 1 and heap.parents[node][0] in snapshot.opaque
        )
        part.roles[snapshot.roles[node]] += nbytes
        part.spans[births[node].first, births[node].last] += nbytes + buffer.mapped

    native = heap.mask_of(Kind.NATIVE)
    hidden_graphs = set() if autograd.can_read_saved_tensors() else set(heap.owners_of(snapshot.graph_nodes))
    # What shares one node of a batched graph is taken to share it all, so these may free more.
    hidden_graphs.update(heap.owners_of(n for _, n in heap.inexact_edges if n in snapshot.graph_nodes))
    tallies: dict[tuple[Owner, str], _Tally] = defaultdict(_Tally)
    for (mask, device), part in by_mask.items():
        for owner in listed_under(mask):
            is_shared = not heap.is_only_holder(owner, mask)
            tally = tallies[owner, device]
            tally.retained += 0 if is_shared else part.retained
            tally.mapped += part.mapped
            tally.at_least |= part.at_least or bool(is_shared and mask & native) or owner in hidden_graphs
            tally.about |= part.about
            tally.parked += part.parked
            tally.roles += part.roles
            tally.spans += part.spans
            tally.shared[mask] += part.roles.total() if is_shared else 0
    return [
        _row(snapshot, owner, device, tally)
        for (owner, device), tally in tallies.items()
        if owner.kind not in _NOT_THE_USERS or tally.roles.total() >= threshold
    ]


def _row(snapshot: Snapshot, owner: Owner, device: str, tally: _Tally) -> Holder:
    heap, reachable = snapshot.heap, tally.roles.total()
    if owner is GARBAGE:
        what = "unreachable objects"
    elif owner.kind is Kind.UNDO:
        what = "what a saved cleanup refers to"
    else:
        what = snapshot.describe(snapshot.node_of(owner))
    description, usage = what, snapshot.history.names.get(owner.name)
    on_disk = sum(nbytes for each, nbytes in tally.parked.items() if each.place == DISK)
    roles = [
        (role, n) for role, n in tally.roles.most_common() if n and n * _MINOR_PART >= reachable + on_disk
    ]
    if len(roles) > 1:
        description += ": " + ", ".join(f"{size(nbytes)} {role}" for role, nbytes in roles)
    elif roles and roles[0][0] not in ("tensors", "arrays", what):
        description += f": {roles[0][0]}"
    parked = tally.parked.most_common(1)[0][0] if tally.parked else None
    if parked:
        description += f" ({describe_parked(tally.parked)})"
    if tally.mapped > on_disk:
        description += f" ({size(tally.mapped - on_disk)} more is mapped from files)"
    mask, shared = tally.shared.most_common(1)[0]
    co_holders = heap.owners_in(mask) if shared * _MINOR_PART > reachable else ()
    shared_with = [other.name for other in co_holders if other != owner]
    spans = [span for span, nbytes in tally.spans.items() if nbytes * _MINOR_CELL >= reachable]
    in_tensors = sum(tally.roles[role] for role in _OF_TENSORS)
    return Holder(
        name=owner.name,
        device=device,
        retained=tally.retained,
        reachable=reachable,
        cell=main_cell(tally.spans),
        description=description,
        at_least=tally.at_least or snapshot.is_partial,
        about=tally.about,
        parked=parked.place if parked else None,
        _parked_sizes=tuple(_by_place(tally.parked).items()),
        _is_parkable=owner.kind in (Kind.NAME, Kind.OUTPUT) and in_tensors >= max(1, snapshot.threshold),
        _made_in=made_in(spans or tally.spans),
        _shared_with=tuple(shared_with[:8]),
        _mapped=tally.mapped,
        _type=what,
        _used_in=usage.used_in if usage else None,
        _binding=binding(snapshot, owner),
        _shown=fingerprint(snapshot, owner) if owner.kind in REMOVABLE else None,
    )


def describe_parked(parked: Counter[Parked]) -> str:
    return listing(f"{size(nbytes)} parked {place}" for place, nbytes in _by_place(parked).items())


def _by_place(parked: Counter[Parked]) -> dict[str, int]:
    """By words such as "on disk". The small tensors that stay in RAM beside a file are left out."""
    return {
        where_parked(each.place) + ("" if each.home == "cpu" else f" from {each.home}"): nbytes
        for each, nbytes in parked.most_common()
        if nbytes * _MINOR_PART >= parked.total()
    }


def main_cell(spans: Counter[Span]) -> int | None:
    """The cell that made most of the bytes, if that is known."""
    first, last = spans.most_common(1)[0][0] if spans else (None, None)
    return last if first == last else None


def made_in(spans: Iterable[Span]) -> str:
    spans = list(spans)
    cells = {cell for span in spans for cell in span if cell is not None}
    if not cells:
        return ""
    if all(first is None for first, _ in spans):  # It may be from before nbmem was loaded.
        return f"up to {max(cells)}"
    return str(min(cells)) if len(cells) == 1 else f"{min(cells)}-{max(cells)}"


def fingerprint(snapshot: Snapshot, owner: Owner) -> Fingerprint:
    """What a row shows. It includes the description, since that has a container's length."""
    description = snapshot.describe(snapshot.node_of(owner))
    return snapshot.fingerprint(snapshot.buffers_by_owner[owner], [description])


def binding(snapshot: Snapshot, owner: Owner) -> tuple[int, int] | None:
    """What a removable holder is bound to. Ids get reused, so the time of binding is part of it."""
    roots = snapshot.heap.roots_of.get(owner)
    if owner.kind not in REMOVABLE or not roots or not roots[0].slot:
        return None
    usage = snapshot.history.names.get(owner.name)
    return id(snapshot.objects[roots[0].node]), usage.bound if usage else 0


def advice_if_partial(snapshot: Snapshot, rows: Sequence[Holder] | None = None) -> str:
    """What to do about a snapshot that ran past its budget."""
    more = "raise `%config Nbmem.walk_seconds` and `Nbmem.walk_memory`"
    rows = rows or list_holders(snapshot)
    row = next((row for row in rows if row.name.isidentifier() or row._binding), None)
    if row is None:
        return f"Make room with `del`, or {more}."
    heap = snapshot.heap
    same = (each for root in heap.roots if root.owner.name == row.name for each in heap.roots_at[root.node])
    targets = dict.fromkeys([row.name, *(each.owner.name for each in same if each.owner.kind in REMOVABLE)])
    return (
        f"The largest holder is `{row.name}`, with about {size(row.reachable)} or more. "
        f"`%memclean {' '.join(targets)} --no-undo` removes it. If there is room, {more}."
    )


def notes_on_graphs(snapshot: Snapshot) -> tuple[str, ...]:
    """If torch hides what graphs have saved, a report with no finding about them proves nothing."""
    if not snapshot.graph_nodes or autograd.shows_saved_tensors():
        return ()
    held_by = code(names(snapshot.heap.owners_of(snapshot.graph_nodes))) or "garbage"
    return (f"Size unknown: this version of torch hides what the autograd graphs in {held_by} have saved.",)
