"""Long stretches of simple tensors or arrays, each held only by its container, taken as one buffer.

Checking a stretch at the speed of C is twenty times quicker than walking it. A report can do with that;
cleanup needs every object, and walks them all.
"""

from __future__ import annotations

import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from gc import get_referents
from itertools import compress, repeat
from typing import Any

from nbmem.adapters import arrays, tensors
from nbmem.heap import inert
from nbmem.heap.terms import Crowd, Extent

_WRAPPERS = frozenset(map(id, (list, tuple, dict)))
_ATOMS = frozenset(map(id, inert.ATOMS))
_DEEPEST = 3


def gather(items: list[Any]) -> list[Crowd] | None:
    """None unless all of `items` are simple. The caller's list must be their only other holder."""
    found: dict[int, list[Any]] = defaultdict(list)
    tensor_type, array_type = getattr(tensors.loaded_torch(), "Tensor", None), arrays.array_type()
    level = items
    for _ in range(_DEEPEST):
        kinds = list(map(id, map(type, level)))
        if not set(kinds) <= _WRAPPERS | _ATOMS | {id(tensor_type), id(array_type)}:
            return None
        if _most_holders(compress(level, map(operator.not_, map(_ATOMS.__contains__, kinds)))) > _ALONE:
            return None
        for kind in (id(tensor_type), id(array_type)):
            found[kind] += compress(level, map(kind.__eq__, kinds)) if kind != id(None) else ()
        level = get_referents(*compress(level, map(_WRAPPERS.__contains__, kinds)))
        if not level:
            parts = [_tensors(found[id(tensor_type)]), _arrays(found[id(array_type)])]
            return None if None in parts else [crowd for part in parts for crowd in part or ()]
    return None


def _most_holders(objects: Iterable[Any]) -> int:
    return max(map(sys.getrefcount, objects), default=0)


_ALONE = _most_holders(compress([[object()]][0], [True])) + 1  # its container, and one list of ours


def _tensors(found: list[Any]) -> list[Crowd] | None:
    """Simple ones have no graph, gradient, base or attributes, and a storage of their own."""
    if not found:
        return []
    core = sys.modules["torch"]._C
    tensor, storage = core.TensorBase, core.StorageBase

    def are_none(read: Callable[[Any], Any]) -> bool:
        return all(map(operator.is_, map(read, found), repeat(None)))

    if any(map(tensor.requires_grad.__get__, found)) or max(map(tensor._use_count, found)) > 1:
        return None
    if not (are_none(tensor._base.__get__) and are_none(tensor.grad.__get__)):
        return None
    if not all(map(operator.is_, get_referents(*found), repeat(type(found[0])))):
        return None
    try:
        storages = list(map(tensor.untyped_storage, found))
        most_users = max(map(core._storage_Use_Count, map(storage._cdata.__get__, storages)))
    except (RuntimeError, NotImplementedError, AttributeError):  # sparse tensors, or an older torch
        return None
    if most_users > 2 or _most_holders(storages) > _ALONE - 1 + tensors.calibration().storage:
        return None
    first = tensors.StorageReader().extent(storages[0])
    if first is None or not first.own or not all(map(storage.resizable, storages)):
        return None
    if first.device == "cpu":
        if not all(map(tensor.is_cpu.__get__, found)) or any(map(storage._get_filename, storages)):
            return None
    elif len(set(map(storage.device.__get__, storages))) > 1:
        return None
    addresses = () if first.device == "cpu" else tuple(map(storage.data_ptr, storages))
    extent = Extent(first.device, first.address, sum(map(storage.nbytes, storages)), own=True)
    return [
        Crowd(
            f"{len(found):,} tensors",
            extent,
            len(found),
            [*found, *storages],
            (storages[0], first),
            addresses,
        )
    ]


def _arrays(found: list[Any]) -> list[Crowd] | None:
    if not found:
        return []
    first = arrays.ArrayReader().extent(found[0])
    if first is None or not all(map(operator.attrgetter("flags.owndata"), found)):
        return None
    if any(map(operator.attrgetter("dtype.hasobject"), found)):
        return None
    extent = first._replace(nbytes=sum(map(operator.attrgetter("nbytes"), found)))
    return [Crowd(f"{len(found):,} arrays", extent, len(found), found, (found[0], first), ())]
