"""How many items a bounded container may come to hold."""

from __future__ import annotations

import re
from collections import deque

from nbmem.adapters import models
from nbmem.heap import inert

_CAPACITY = re.compile(r"(\w*_)?(capacity|buffer_size)")
# These as often mean tokens or pixels: enough to hold back an accusation, but not to project a size from.
_PERHAPS_CAPACITY = re.compile(rf"{_CAPACITY.pattern}|_*(max_?(len|length|size|items)|memory_size)")


def _settings(owner: object, pattern: re.Pattern[str]) -> list[object]:
    pairs = list(dict.items(inert.instance_vars(owner)))
    return [value for name, value in pairs if type(name) is str and pattern.fullmatch(name)]


def may_be_bounded(obj: object) -> bool:
    """A deque with a `maxlen`, or an object that seems to know its capacity, as a replay buffer does."""
    if inert.is_a(obj, deque):
        return capacity(obj) is not None
    return any(type(each) is int and each > 0 for each in _settings(obj, _PERHAPS_CAPACITY))


def capacity(container: object, owner: object = None) -> int | None:
    """A deque's `maxlen`, or the bound that `owner`, a queue or a shuffle or replay buffer, puts on it."""
    if inert.is_a(container, deque) and (maxlen := vars(deque)["maxlen"].__get__(container)) is not None:
        return int(maxlen)
    if owner is None or not inert.is_a(container, (list, deque)):
        return None
    if models.is_instance(owner, "queue", "Queue") or models.is_instance(owner, "asyncio", "Queue"):
        is_items = any(inert.attribute(owner, name) is container for name in ("queue", "_queue"))
        found = [inert.attribute(owner, name) for name in ("maxsize", "_maxsize") if is_items]
    else:
        found = _settings(owner, _CAPACITY)
    return next((each for each in found if type(each) is int and each > 0), None)
