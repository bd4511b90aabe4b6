"""Each name's story: when it was bound, used, grown and deleted."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection
from itertools import compress
from operator import attrgetter, not_

from nbmem.adapters import models
from nbmem.heap import inert
from nbmem.history import History
from nbmem.names import Departure, Lengths, Usage, Value
from nbmem.tracking.holdings import Holdings
from nbmem.tracking.touched import Touched

_JOINING = frozenset({"cat", "concat", "concatenate", "vstack", "hstack", "append"})
_MOST_GROWTH_CELLS = 50


def record(
    history: History, holdings: Holdings, touched: Touched, gone: Collection[str], cell: int | None
) -> dict[str, Value]:
    """`gone` are the names that have lost their old value. Returns what the affected names had before."""
    old = {name: history.names[name].value for name in history.names.keys() & {*gone, *touched.extents_of}}
    for name in old.keys() - touched.extents_of.keys():
        del history.names[name]
    for name in touched.extents_of:
        _record_use(
            history, touched, name, _value(history, touched, name, list(holdings.keys_of(name))), cell
        )
    for usage in map(history.names.__getitem__, touched.only_used & history.names.keys()):
        usage.uses_since_growth += usage.used_in != cell
        usage.used, usage.used_in = history.tick, cell
        usage.loaded_from |= "load_state_dict" in touched.mentions.words
    for name, value in sorted(old.items()):
        if value.serials and not _is_still(value, touched.namespace.get(name)):
            is_deleted = touched.namespace.get(name) is None
            heirs = _heirs(history, touched, old, name, is_deleted)
            history.departures.append(Departure(name, value, is_deleted, cell, heirs))
    return old


def _record_use(history: History, touched: Touched, name: str, value: Value, cell: int | None) -> None:
    usage, words = history.names.get(name), touched.mentions.words
    is_same = usage is not None and _is_still(usage.value, touched.namespace.get(name))
    is_new = touched.mentions.is_fresh(name) or not (is_same or name in touched.used)
    lengths = _lengths(touched, name, {} if usage is None or is_new else usage.lengths, cell)
    if usage is None or is_new:
        grew_in = [cell] if (value.nbytes or name in touched.unfinished) and cell else []
        usage = history.names[name] = Usage(value, history.tick, history.tick, cell, grew_in)
    elif cell and _has_grown(usage, value, lengths, cell):
        usage.grew_in = [*(each for each in usage.grew_in[-_MOST_GROWTH_CELLS:] if each != cell), cell]
        usage.joins += not is_same and not _JOINING.isdisjoint(words)
        usage.uses_since_growth = 0
    elif usage.value.serials - value.serials and name not in touched.unfinished:
        usage.grew_in = []  # it drops things too, so it has a bound
    elif usage.used_in != cell:
        usage.uses_since_growth += 1
    usage.lengths = lengths
    if name in touched.mentions.first_write:
        usage.is_loop_variable = name in touched.mentions.loop_variables
    if not is_same:
        usage.bound, usage.bound_in = history.tick, cell
    usage.from_parameters |= is_new and not words.isdisjoint(("parameters", "named_parameters"))
    usage.value, usage.used, usage.used_in = value, history.tick, cell
    usage.loaded_from |= name in touched.used and "load_state_dict" in words


def _has_grown(usage: Usage, value: Value, lengths: Lengths, cell: int) -> bool:
    if any(cell in cells for _, cells in lengths.values()):
        return True
    return value.nbytes > usage.value.nbytes and not value.serials <= usage.value.serials


def _lengths(touched: Touched, name: str, before: Lengths, cell: int | None) -> Lengths:
    """Where the walk could not see all the items, a container that got longer is the sign of growth."""
    found = {}
    for key, length in touched.lengths_in(name).items():
        old_length, cells = before.get(key, (0, ()))
        if length > old_length and name in touched.unfinished and cell and cell not in cells:
            cells = (*cells[-_MOST_GROWTH_CELLS:], cell)
        found[key] = length, () if length < old_length else cells
    return found


def _value(history: History, touched: Touched, name: str, keys: list[int]) -> Value:
    walk, obj, watch = touched.walk, touched.namespace.get(name), None
    if walk.index.get(id(obj)) not in walk.readers:  # weak references break `swap_tensors` and `resize`
        with contextlib.suppress(TypeError):
            watch = weakref.ref(obj, id)  # with a callback, it is not one that the user's code shares
    stamps = list(map(history.births.stamps.__getitem__, keys))
    return Value(
        identity=id(obj),
        type_name=inert.type_name(obj),
        watch=watch,
        serials=frozenset(map(attrgetter("birth.serial"), stamps)),
        nbytes=sum(map(attrgetter("nbytes"), stamps)),
        unwatched=frozenset(compress(keys, map(not_, map(attrgetter("watch"), stamps)))),
        role="model" if models.is_module(obj) else "optimizer" if models.is_optimizer(obj) else "",
        has_model=models.is_module(obj) or (bool(stamps) and touched.has_model_in(name)),
    )


def _is_still(value: Value, obj: object) -> bool:
    return value.identity == id(obj) and (value.watch is None or value.watch() is obj)


def _heirs(
    history: History, touched: Touched, old: dict[str, Value], name: str, is_deleted: bool
) -> frozenset[str]:
    """The names that took over some of `name`'s buffers in this cell, or were used after it was deleted."""
    mentions = touched.mentions
    moment = mentions.deleted.get(name, mentions.first_write.get(name, -1)) if is_deleted else -1
    heirs = {other for other in touched.used if mentions.last_read.get(other, 0) > moment}
    for other in touched.extents_of:
        shared = old[name].serials & history.names[other].value.serials
        if shared and (other not in old or not shared <= old[other].serials):
            heirs.add(other)
    return frozenset(heirs)
