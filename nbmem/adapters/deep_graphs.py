"""Keeps a very deep autograd graph safe to free after nbmem has looked at it.

torch frees a graph in a loop, but recent versions recurse for each node that Python has ever seen. Some
30,000 of those in a row overflow the C stack and kill the kernel, and `total += loss` gets there in an epoch.

So a deep graph is cut into stretches, and the first nodes of each are given a reference to the first nodes
of the next, in their `metadata`. Freeing then unwinds after each stretch. A node only ever refers to nodes
that it holds anyway, so nothing lives longer.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from nbmem.heap.terms import Unwalked

STRETCH = 1000
_KEY = "nbmem: frees a deep graph in stretches"


class _Handover(list[Any], Unwalked):
    """The nodes at which the next stretch starts."""

    __slots__ = ("__weakref__",)


_handovers_with: dict[int, list[weakref.ref[_Handover]]] = {}  # by the id of a node


def references_to(node: object) -> int:
    """How many handovers have this node. The audit must not take them for holders."""
    return sum(handover() is not None for handover in _handovers_with.get(id(node), ()))


def protect(objects: list[Any], inputs: Mapping[int, list[int]], unfinished: Collection[int]) -> None:
    """`inputs` is the graph that was just walked. It goes on, unseen, below the `unfinished` nodes."""
    waiting = Counter(kid for kids in inputs.values() for kid in kids)
    order = [node for node in inputs if not waiting[node]]
    entries, depth = set(order), dict.fromkeys(inputs, 0)
    for node in order:
        for kid in inputs[node]:
            depth[kid] = max(depth[kid], depth[node] + 1)
            waiting[kid] -= 1
            if not waiting[kid]:
                order.append(kid)

    height: dict[int, int] = {}
    exits: dict[int, set[int]] = {}  # where the long ways down from a node leave its stretch
    for node in reversed(order):
        height[node] = (
            STRETCH if node in unfinished else 1 + max(map(height.__getitem__, inputs[node]), default=0)
        )
        exits[node] = set()
        for kid in inputs[node]:
            if height[kid] >= STRETCH and (
                kid in unfinished or depth[kid] // STRETCH > depth[node] // STRETCH
            ):
                exits[node].add(kid)
                entries.add(kid)
            else:
                exits[node] |= exits[kid]
    for key, handovers in list(_handovers_with.items()):
        if not any(handover() for handover in handovers):
            del _handovers_with[key]
    for node in entries:
        if exits[node]:
            handover = objects[node].metadata.setdefault(_KEY, _Handover())
            for kid in exits[node]:
                if not any(each is objects[kid] for each in handover):
                    handover.append(objects[kid])
                    _handovers_with.setdefault(id(objects[kid]), []).append(weakref.ref(handover))
