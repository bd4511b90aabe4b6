"""From a snapshot to the rows of a report: who holds how much, since when."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from nbmem import wording
from nbmem.adapters import estimate, tensors
from nbmem.adapters.inventory import Inventory
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.paths import GARBAGE
from nbmem.heap.walk import reach
from nbmem.history import Span
from nbmem.readings import ByName
from nbmem.records import Explanation, Fingerprint, Holder, HoldingPath

_NOT_THE_USERS = (Kind.LIBRARY, Kind.NATIVE)
REMOVABLE = (Kind.NAME, Kind.HISTORY, Kind.TRACEBACK)
_MOST_PATHS = 200
_WORTH_A_ROW = 64 * wording.KIB  # an estimate counts Python objects, of which every name has a few


@dataclass
class _Tally:
    retained: int = 0
    mapped: int = 0
    at_least: bool = False
    roles: Counter[str] = field(default_factory=Counter)
    dates: Counter[Span] = field(default_factory=Counter)
    partners: Counter[int] = field(default_factory=Counter)  # bytes, by the mask of all who share them


def main_cell(dates: Counter[Span]) -> int | None:
    """The cell that made most of the bytes, if that is known."""
    first, last = dates.most_common(1)[0][0] if dates else (None, None)
    return last if first == last else None


def made_in(dates: Iterable[Span]) -> str:
    cells = {cell for span in dates for cell in span if cell is not None}
    if not cells:
        return ""
    return str(min(cells)) if len(cells) == 1 else f"{min(cells)}-{max(cells)}"


def list_holders(inventory: Inventory, threshold: int) -> list[Holder]:
    """One row for each owner and device, largest first."""
    heap = inventory.heap
    sizes = {node: buffer.nbytes for node, buffer in heap.buffers.items()}

    def listed_under(mask: int) -> list[Owner]:
        # Libraries tend to hold a thing in many places at once. The most readable stands for them all.
        owners = list(heap.owners_in(mask))
        outside = [owner for owner in owners if owner.kind in _NOT_THE_USERS]
        best = sorted(outside, key=lambda owner: (owner.kind.value, len(owner.name)))[:1]
        return [owner for owner in owners if owner.kind not in _NOT_THE_USERS] + best or [GARBAGE]

    rows = _rows(inventory, threshold, sizes, listed_under)
    return sorted(rows, key=lambda row: (-row.retained, -row.reachable, row.name))


def with_estimates(inventory: Inventory, rows: list[Holder]) -> list[Holder]:
    """After a partial walk: size from samples what the walk could not finish. Largest first."""
    heap, by_place = inventory.heap, {(row.name, row.device): row for row in rows}
    unfinished, scales = (
        reach(inventory.snapshot.skipped, heap.parents),
        estimate.Scales(inventory.snapshot.scope),
    )
    for owner, roots in heap.roots_of.items():
        if owner.kind not in REMOVABLE or roots[0].node not in unfinished:
            continue
        for device, nbytes in scales.weigh(inventory.objects[roots[0].node]).items():
            what = inventory.describe(roots[0].node)
            row = by_place.get((owner.name, device)) or Holder(
                owner.name, device, 0, 0, None, what, True, _type=what
            )
            if nbytes > max(row.reachable, _WORTH_A_ROW):
                description = f"{row.description} (sized from a sample)"
                by_place[owner.name, device] = replace(row, reachable=int(nbytes), description=description)
    return sorted(by_place.values(), key=lambda row: -row.reachable)


def survivors(inventory: Inventory, threshold: int, new_bytes: Mapping[int, int]) -> list[Holder]:
    """The holders of new memory. What several share is listed once, under the most natural of them."""
    heap, paths = inventory.heap, inventory.snapshot.paths

    def most_natural(mask: int) -> list[Owner]:
        largest = max(heap.buffers_by_mask[mask], key=lambda node: new_bytes.get(node, 0))
        return [paths.route(largest).root.owner]

    return sorted(_rows(inventory, threshold, new_bytes, most_natural), key=lambda row: -row.reachable)


def _rows(
    inventory: Inventory, threshold: int, sizes: Mapping[int, int], listed_under: Callable[[int], list[Owner]]
) -> list[Holder]:
    heap, births = inventory.heap, inventory.snapshot.births
    shares: dict[tuple[int, str], _Tally] = defaultdict(_Tally)
    for node, nbytes in sizes.items():
        buffer = heap.buffers[node]
        share = shares[heap.masks[node], buffer.device]
        share.retained += nbytes * buffer.certain
        share.mapped += buffer.mapped
        share.at_least |= bool(nbytes and not buffer.certain) or inventory.points_to_objects(node)
        share.roles[inventory.roles[node]] += nbytes
        share.dates[births[node].first, births[node].last] += nbytes + buffer.mapped

    native = heap.mask_of(Kind.NATIVE)
    hidden_graphs = set() if tensors.can_read_saved_tensors() else set(heap.owners_of(inventory.graph_nodes))
    tallies: dict[tuple[Owner, str], _Tally] = defaultdict(_Tally)
    for (mask, device), share in shares.items():
        is_shared = mask.bit_count() > 1
        for owner in listed_under(mask):
            tally = tallies[owner, device]
            tally.retained += 0 if is_shared else share.retained
            tally.mapped += share.mapped
            tally.at_least |= share.at_least or bool(is_shared and mask & native) or owner in hidden_graphs
            tally.roles += share.roles
            tally.dates += share.dates
            tally.partners[mask] += share.roles.total() if is_shared else 0
    return [
        _row(inventory, owner, device, tally)
        for (owner, device), tally in tallies.items()
        if owner.kind not in _NOT_THE_USERS or tally.roles.total() >= threshold
    ]


def _row(inventory: Inventory, owner: Owner, device: str, tally: _Tally) -> Holder:
    heap, reachable = inventory.heap, tally.roles.total()
    what = "unreachable objects" if owner is GARBAGE else inventory.describe(heap.roots_of[owner][0].node)
    what = "what a saved cleanup refers to" if owner.kind is Kind.UNDO else what
    type_name, usage = what, inventory.snapshot.history.names.get(owner.name)
    roles = [(role, nbytes) for role, nbytes in tally.roles.most_common() if nbytes * 50 >= reachable]
    if len(roles) > 1:
        what += ": " + ", ".join(f"{wording.size(nbytes)} {role}" for role, nbytes in roles)
    elif roles and roles[0][0] not in ("tensors", "arrays"):
        what += f": {roles[0][0]}"
    mask, shared = tally.partners.most_common(1)[0]
    partners = (
        [other.name for other in heap.owners_in(mask) if other != owner] if shared * 50 > reachable else []
    )
    dates = [span for span, nbytes in tally.dates.items() if nbytes * 1000 >= reachable] or list(tally.dates)
    return Holder(
        name=owner.name,
        device=device,
        retained=tally.retained,
        reachable=reachable,
        cell=main_cell(tally.dates),
        description=what
        + (f" ({wording.size(tally.mapped)} more is mapped from files)" if tally.mapped else ""),
        at_least=tally.at_least or inventory.snapshot.is_partial,
        _made_in=made_in(dates),
        _shared_with=tuple(partners[:8]),
        _mapped=tally.mapped,
        _type=type_name,
        _used_in=usage.used_in if usage else None,
        _binding=binding(inventory, owner),
        _shown=fingerprint(inventory, owner) if owner.kind in REMOVABLE else None,
    )


def fingerprint(inventory: Inventory, owner: Owner) -> Fingerprint:
    """The description is part of it, since that has a container's length."""
    description = inventory.describe(inventory.heap.roots_of[owner][0].node)
    return inventory.fingerprint(inventory.buffers_by_owner[owner], [description])


def binding(inventory: Inventory, owner: Owner) -> tuple[int, int] | None:
    """What a removable holder is bound to. Ids get reused, so the time of binding is part of it."""
    roots = inventory.heap.roots_of.get(owner)
    if owner.kind not in REMOVABLE or not roots or not roots[0].slot:
        return None
    usage = inventory.snapshot.history.names.get(owner.name)
    return id(inventory.objects[roots[0].node]), usage.bound if usage else 0


def explain(
    inventory: Inventory, title: str, node: int | None, buffers: set[int], note: str = ""
) -> Explanation:
    """A path from each owner to `node`, or else to the largest of `buffers` that it reaches."""
    heap, paths = inventory.heap, inventory.snapshot.paths
    targets = [
        *([] if node is None else [node]),
        *sorted(buffers, key=lambda each: -heap.buffers[each].nbytes),
    ]
    first_with_mask = {heap.masks[target]: target for target in reversed(targets)}
    targets = sorted(first_with_mask.values(), key=targets.index)
    owners, found = heap.owners_of(targets), []
    for owner in owners[:_MOST_PATHS]:
        target = next(each for each in targets if heap.masks[each] & heap.bits[owner])
        frees = ByName(heap.sizes(heap.sure(heap.buffers_by_mask.get(heap.bits[owner], ()))))
        shares_only = node is not None and target != node
        found += [HoldingPath(path, owner.name, frees, shares_only) for path in paths.every(target, owner)]
    if node is None and 0 in first_with_mask:
        garbage = ByName(heap.sizes(heap.garbage()))
        found.append(HoldingPath(paths.to(first_with_mask[0]), GARBAGE.name, garbage))
    if node is not None and buffers and heap.masks[node] and not note:
        inner = paths.to(max(buffers, key=lambda each: heap.buffers[each].nbytes), heap.owners_of([node])[0])
        note = "" if inner in (path.path for path in found) else f"Its largest buffer is `{inner}`."
    if len(owners) > _MOST_PATHS:
        note = f"{note} {len(owners) - _MOST_PATHS:,} more holders are not listed.".strip()
    if inventory.snapshot.is_partial:
        note = f"{note} The walk was partial, so there may be more.".strip()
    together = heap.sizes(buffers & (heap.freed(heap.cut_of(owners)) | heap.garbage()))
    found.sort(key=lambda path: path.shares_only)
    return Explanation(title, ByName(heap.sizes(buffers)), tuple(found), ByName(together), note)
