"""Changes as Python that the user can paste.

Each change gives its own lines, or None if Python has no way to say it. `join` puts the lines of an action in
an order that works, and turns those that differ only in an index into a loop. For that, the indices in a line
are marked with control characters, which cannot be in a `repr`.
"""

from __future__ import annotations

import gc
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbmem.analysis import Snapshot
from nbmem.heap import USER, safe_access
from nbmem.heap.paths import Route
from nbmem.heap.slots import is_name, literal

Lines = list[str] | None
NBMEM = "import nbmem; nbmem.cleanup"  # It starts the code for what no plain Python can reach.
_MARKED = re.compile("\0(\\d+):(.*?)\1")  # an index, with its position in the path
_RANGE = re.compile(r"(\d+)\.\.(\d+)")  # the index of a line for many items
_LEAST_IN_A_LOOP = 3
_SHORT_RUN = 5
LONGEST_LINE = 100


def variable(name: str) -> str:
    return name if is_name(name) else f"globals()[{literal(name)}]"


def through_nbmem(holder: str) -> list[str]:
    """IPython keeps an output or a traceback in many places, and moves it between them."""
    return [NBMEM + literal(holder)]


def expression(snapshot: Snapshot, route: Route, last_step: str | None = None) -> str | None:
    """What evaluates to the end of `route`."""
    if route.root.owner.kind not in USER or not snapshot.graph_nodes.isdisjoint(route.nodes):
        return None
    text = variable(route.root.path)
    for at, step in enumerate(snapshot.paths.spell_steps(route, last_step)):
        holder, child = (snapshot.objects[node] for node in route.nodes[at : at + 2])
        if step.startswith(" -> value under"):
            position = next(n for n, value in enumerate(list(dict.values(holder))) if value is child)
            step = f"[list({text})[\0{at}:{position}\1]]"
        elif step.startswith(" "):
            return None
        elif re.fullmatch(r"\[[^\[]*\]", step) and not safe_access.is_a(holder, tuple):
            step = f"[\0{at}:{step[1:-1]}\1]"
        text += step
    return text


def items(snapshot: Snapshot, node: int, places: range) -> str | None:
    """What evaluates to each item of a list at these places. A line with it becomes a loop."""
    route = snapshot.paths.route(node)
    found = expression(snapshot, route)
    return found and f"{found}[\0{len(route.nodes) - 1}:{places.start}..{places.stop}\1]"


def on(snapshot: Snapshot, node: int, template: str) -> Lines:
    """One line, with the node in place of each `{0}`."""
    found = expression(snapshot, snapshot.paths.route(node))
    return None if found is None else [template.format(found)]


def replace(snapshot: Snapshot, node: int, value: Callable[[str], str]) -> Lines:
    """Assign to every place that has `node`. `value` gets the expression for the old value."""
    heap = snapshot.heap
    roots = heap.roots_at.get(node, ())
    if any(root.owner.kind not in USER for root in roots):
        return None
    names = [variable(root.path) for root in roots]
    parents = (p for p in sorted(set(heap.parents[node]) - snapshot.graph_nodes) if heap.masks[p])
    inside = (assign(snapshot, p, node, value) for p in parents if not snapshot.is_view_edge(p, node))
    return together([[f"{name} = {value(name)}" for name in names], *inside]) or None


def assign(snapshot: Snapshot, parent: int, child: int, value: Callable[[str], str]) -> Lines:
    """Assign to the places where `parent` has `child`. A tuple is replaced as a whole."""
    holder, steps = snapshot.objects[parent], snapshot.paths.steps(parent, child)
    if safe_access.is_a(holder, tuple):
        items = enumerate(tuple.__iter__(holder))
        positions = [at for at, item in items if item is snapshot.objects[child]]
        return together(replace(snapshot, parent, _in_tuple(holder, at, value)) for at in positions) or None
    if parent not in snapshot.heap.readers and any(slot is None for _, slot in steps):
        return None
    route = snapshot.paths.route(parent)
    route = route._replace(nodes=[*route.nodes, child])
    owner = snapshot.paths.dict_owner(parent)
    is_frozen, lines = _is_frozen(snapshot.objects[parent if owner is None else owner]), []
    for step, _slot in steps:
        if (place := expression(snapshot, route, step)) is None:
            return None
        whole, _, name = place.rpartition(".")
        new = value(place)
        lines.append(f"object.__setattr__({whole}, {name!r}, {new})" if is_frozen else f"{place} = {new}")
    return lines


def _in_tuple(holder: Any, at: int, value: Callable[[str], str]) -> Callable[[str], str]:
    def rebuilt(old: str) -> str:
        before = f"*{old}[:{at}], " if at else ""
        after = f", *{old}[{at + 1}:]" if at + 1 < tuple.__len__(holder) else "" if at else ","
        items = f"({before}{value(f'{old}[{at}]')}{after})"
        if type(holder) is tuple:
            return items
        is_named = any("_make" in safe_access.class_vars(cls) for cls in safe_access.class_mro(type(holder)))
        return f"{old}._make({items})" if is_named else f"type({old})({items})"

    return rebuilt


def _is_frozen(obj: object) -> bool:
    options = safe_access.class_vars(type(obj)).get("__dataclass_params__")
    return bool(options and options.frozen)


def one_line(lines: Lines) -> str | None:
    """The finished code for what `on` has returned."""
    return _MARKED.sub(r"\2", lines[0]) if lines else None


def together(parts: Iterable[Lines]) -> Lines:
    lines = []
    for part in parts:
        if part is None:
            return None
        lines += part
    return lines


def join(lines: list[str], taken: Mapping[str, Any], collect: bool) -> str:
    """`taken` are the user's variables. With `collect`, it ends by collecting garbage."""
    names, leftovers, edits = list[str](), list[str](), list[str]()
    for line in dict.fromkeys(lines):
        if line.startswith(NBMEM):
            leftovers.append(line.removeprefix(NBMEM))
        elif line.startswith("del ") and "\0" not in line:  # The edits may need these names, so they go last.
            names.append(line.removeprefix("del "))
        else:
            edits.append(line)
    candidates = itertools.chain("ijk", (f"i{number}" for number in itertools.count(2)))
    statements = _with_loops(edits, next(name for name in candidates if name not in taken))
    if names:
        statements.append(f"del {', '.join(names)}")
    if leftovers:  # A cleanup collects garbage too.
        statements.append(f"{NBMEM}({', '.join(leftovers)}, undo=False)")
    elif collect:
        is_free = taken.get("gc", gc) is gc
        statements.append("import gc; gc.collect()" if is_free else "__import__('gc').collect()")
    is_simple = not any(each.startswith("for ") for each in statements)
    return ("; " if is_simple and sum(map(len, statements)) < LONGEST_LINE else "\n").join(statements)


def _with_loops(lines: list[str], index: str) -> list[str]:
    """Loop over whichever position in the paths leaves the fewest lines."""
    positions = sorted({int(at) for line in lines for at, _ in _MARKED.findall(line)})
    grouped = min((_group(lines, at) for at in positions or [0]), key=len)
    statements: list[str] = []
    # A place can only be reached before the shorter paths that lead to it have been set to None.
    for template in sorted(grouped, key=lambda line: (line.endswith("None"), -len(line))):
        keys = list(dict.fromkeys(itertools.chain.from_iterable(map(_each_key, grouped[template]))))
        if len(keys) < _LEAST_IN_A_LOOP:
            statements += (template.replace("\0", key) for key in keys)
            continue
        values = f"[{', '.join(keys)}]"
        if all(map(str.isdecimal, keys)):
            values = _as_ranges(sorted(map(int, keys)))
        statements.append(f"for {index} in {values}: " + template.replace("\0", index))
    return statements


def _as_ranges(numbers: list[int]) -> str:
    """Such as `range(5)` or `[0, *range(7, 90)]`."""
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    ranges = [f"range({f'{run[0]}, ' if run[0] else ''}{run[-1] + 1})" for run in runs]
    if len(runs) == 1:
        return ranges[0]
    pairs = zip(runs, ranges, strict=True)
    return f"[{', '.join(f'*{text}' if len(run) > _SHORT_RUN else str(run)[1:-1] for run, text in pairs)}]"


def _each_key(key: str) -> Iterable[str]:
    return map(str, range(int(found[1]), int(found[2]))) if (found := _RANGE.fullmatch(key)) else [key]


def _group(lines: list[str], position: int) -> dict[str, list[str]]:
    """The indices at `position`, or a line's range of indices, by the line that has a NUL in their place."""
    grouped: dict[str, list[str]] = {}
    for line in lines:
        keys = dict(_MARKED.findall(line))
        at = next((at for at, key in keys.items() if _RANGE.fullmatch(key)), str(position))
        key = keys.get(at, "")
        template = _MARKED.sub(r"\2", line.replace(f"\0{at}:{key}\1", "\2")).replace("\2", "\0")
        grouped.setdefault(template, []).append(key)
    return grouped
