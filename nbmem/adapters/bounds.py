"""How many items a bounded container may come to hold."""

from __future__ import annotations

import re
from collections import deque

from nbmem.adapters import models
from nbmem.heap import inert

# Not `max_length` or `max_size`, which as often mean tokens or pixels.
_CAPACITY = re.compile(r"(\w*_)?(capacity|buffer_size)")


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
        settings = list(dict.items(inert.instance_vars(owner)))
        found = [value for name, value in settings if type(name) is str and _CAPACITY.fullmatch(name)]
    return next((each for each in found if type(each) is int and each > 0), None)
