"""Cycles, and which of them the garbage collector can never free."""

from __future__ import annotations

from collections.abc import Collection, Iterable


def components(
    nodes: Collection[int],
    kids: list[list[int]],
    parents: list[list[int]],
    without: Collection[tuple[int, int]] = (),
) -> list[list[int]]:
    """Strongly connected components (Kosaraju), each before those that it holds. No recursion."""
    finished: list[int] = []
    seen: set[int] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node < 0:
            finished.append(~node)
        elif node not in seen:
            seen.add(node)
            waiting.append(~node)
            waiting += [kid for kid in kids[node] if kid in nodes and (node, kid) not in without]
    found = []
    for first in reversed(finished):
        if first in seen:
            seen.remove(first)
            component = [first]
            for node in component:
                for parent in parents[node]:
                    if parent in seen and (parent, node) not in without:
                        seen.remove(parent)
                        component.append(parent)
            found.append(component)
    return found


def uncollectable(
    groups: Iterable[list[int]],
    kids: list[list[int]],
    hidden_edges: Collection[tuple[int, int]],
    without: Collection[tuple[int, int]] = (),
) -> list[list[int]]:
    """The components that close through an edge that the collector cannot see, and so never die."""
    found = []
    for group in groups:
        if len(group) > 1 or group[0] in kids[group[0]]:
            members = set(group)
            inner = ((node, kid) for node in group for kid in kids[node] if kid in members)
            if any(edge in hidden_edges and edge not in without for edge in inner):
                found.append(group)
    return found
