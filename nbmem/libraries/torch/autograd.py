"""Autograd graphs: what their nodes hold, and how to free them safely."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterable
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

from nbmem.heap import Batch, Reader, Unwalked, safe_access
from nbmem.heap.walk import Walk
from nbmem.libraries.torch.tensors import calibration, is_node_class, with_autograd

_SAVED = "_raw_saved_"
_LOSS = re.compile(r"Loss|CrossEntropy|^(Mean|Sum)Backward0")
_SEGMENT = 1000  # The C stack has room to free this many nodes recursively. See `protect_deep_graphs`.
_SPENT_SAMPLE = 16  # Asking a node whether its backward has run raises an exception, which is slow.
_NO_NODES = frozenset[Any]()
_METADATA_KEY = "nbmem: frees a deep graph in stretches"
_FREED_MESSAGE = "An nbmem cleanup freed the autograd graph of a tensor in this backward"


def sequence_number(node: Any) -> int:
    """The order in which a thread made its autograd nodes."""
    base = sys.modules["torch"]._C._FunctionBase
    return int((base if safe_access.is_a(node, base) else type(node))._sequence_nr(node))


def leaf_of(node: Any) -> Any:
    """The tensor whose `.grad` an autograd node adds to, or None."""
    return node.variable if safe_access.type_name(node) == "AccumulateGrad" else None


def is_loss(node: Any) -> bool:
    """Whether an autograd node is of a loss function, or of a mean or sum over a whole tensor."""
    return bool(_LOSS.search(safe_access.type_name(node)))


def is_users_function(node: Any) -> bool:
    """Whether an autograd node runs Python code, which may do anything. nbmem's own does nothing."""
    is_custom = safe_access.is_a(node, sys.modules["torch"]._C._FunctionBase)
    return is_custom and safe_access.type_name(node) != "GraphFreedBackward"


def can_read_saved_tensors() -> bool:
    """Older versions hide what was saved through hooks, as checkpointing does. See `_read_old_saved`."""
    return shows_saved_tensors() and hasattr(safe_access.loaded("torch._C._autograd", "SavedTensor"), "data")


def shows_saved_tensors() -> bool:
    """Whether nodes have the private attributes through which their saved tensors are read."""
    nodes = safe_access.loaded("torch._C", "_functions")
    return hasattr(getattr(nodes, "ExpBackward0", None), f"{_SAVED}result")


class NodeReader(Reader):
    """An autograd node. Saved tensors are read raw: unpacking them would rerun checkpointed code."""

    overhead, is_graph = 650, True

    def __init__(self, cls: type, is_custom: bool) -> None:
        self._name = safe_access.class_name(cls)
        self._is_custom = is_custom
        fields = safe_access.class_vars(sys.modules["torch"]._C._FunctionBase if is_custom else cls)
        self._inputs = fields["next_functions"].__get__
        self._saved = [
            (
                f" -> {name.removeprefix(_SAVED)} saved by {self._name}",
                descriptor.__get__,
                fields.get(name.removeprefix("_raw")) or fields.get("saved_tensors"),
            )
            for name, descriptor in fields.items()
            if name.startswith(_SAVED)
        ]
        self._is_old = not can_read_saved_tensors()
        self.can_batch = _can_batch(cls)

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        edges = [(" -> parameter", obj.variable)] if self._name == "AccumulateGrad" else []
        for step, read, unpacker in self._saved:
            try:
                saved = read(obj)
                saved = saved if type(saved) is tuple else (saved,)
                if self._is_old:
                    edges += [(step, each) for each in _read_old_saved(saved, unpacker, obj)]
                else:
                    for each in saved:
                        edges.append((step, getattr(each, "data", None)))
                        edges.append((step, getattr(each, "unpack_hook", None)))
            except RuntimeError:  # `backward()` has freed it.
                continue
        try:  # noqa: SIM105 - `suppress` would take longer than the rest
            edges += [("", node) for node, _ in self._inputs(obj)]
        except RuntimeError:
            pass
        return [edge for edge in edges if edge[1] is not None]

    def connected(
        self, starts: list[Any], numbered: Container[int], batched: Container[Any], most: int
    ) -> tuple[list[Any], list[Any]]:
        """A leak can have millions of nodes, so this loop makes few calls."""
        found: dict[Any, Any] = {}  # each with the start that it was found from
        ends, maybe_deep, waiting = list[Any](), list[Any](), list[Any]()
        can_batch: Callable[[Any], bool] = functools.cache(_can_batch)
        try:
            for start in starts:
                waiting, is_closed = [start], True
                for node in waiting:
                    if node is None:
                        continue
                    if id(node) in numbered:
                        ends.append(node)
                    elif node in found:
                        is_closed &= found[node] is start
                    elif node in batched or len(found) >= most or not can_batch(type(node)):
                        ends.append(node)
                        is_closed &= leaf_of(node) is not None
                    else:
                        found[node] = start
                        for kid, _ in node.next_functions:
                            waiting.append(kid)
                # A small graph that leads to no other batched or unread node needs no protection.
                if not is_closed or len(waiting) >= _SEGMENT:
                    maybe_deep += waiting
                waiting = []
        finally:
            nodes = list(dict.fromkeys(filter(found.__contains__, maybe_deep + waiting)))
            _cut_into_segments(nodes, lambda kid: id(kid) not in numbered and leaf_of(kid) is None)
        return list(found), ends

    def children(self, objects: list[Any]) -> list[Any]:
        saved: list[Any] = []
        try:
            for _, read, _ in self._saved:
                found = list(map(read, objects))
                saved += chain.from_iterable(found) if type(found[0]) is tuple else found
            return [*map(attrgetter("data"), saved), *map(attrgetter("unpack_hook"), saved)]
        except RuntimeError:  # `backward()` has freed some.
            return [child for each in objects for step, child in self.hidden_edges(each) if step]

    def native_holders_of_each(self, objects: list[Any]) -> Iterable[int]:
        """Only those in Python can be counted, so this takes off the references of torch and of segments."""
        own, segments = calibration().node, _segments_with
        return [-own - _segment_references_to(each) if id(each) in segments else -own for each in objects]

    def is_spent(self, obj: Any) -> bool:
        """Whether a backward has freed what the node saved, so that another would raise."""
        for _, read, unpacker in self._saved:
            try:
                saved = read(obj)
                saved = saved if type(saved) is tuple else (saved,)
                # Only unpacking tells "freed" from "never saved", and it is harmless when nothing is there.
                if self._is_old:
                    _read_old_saved(saved, unpacker, obj)
                elif all(each.data is None and each.unpack_hook is None for each in saved):
                    unpacker.__get__(obj)
            except RuntimeError:
                return True
        return False

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        # No count of a node's C++ holders is exposed, so take those that were seen.
        shared = self._is_custom or calibration().node
        return hidden_edges_in - int(bool(shared and hidden_edges_in)) - _segment_references_to(obj)


def next_sequence_number() -> int:
    return int(sys.modules["torch"]._C._autograd._get_sequence_nr())


def is_in_backward() -> bool:
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def _can_batch(cls: type) -> bool:
    """A custom function's node can hold anything, and the rules look at those that add to gradients."""
    is_builtin = not safe_access.is_heap_type(cls)
    return is_builtin and safe_access.class_name(cls) != "AccumulateGrad" and can_read_saved_tensors()


def has_spent_nodes(batch: Batch) -> bool:
    """Whether a batched graph has nothing saved, and a backward has run through its first nodes."""
    readers = ((reader_for(type(each)), each) for each in batch.graph_nodes[:_SPENT_SAMPLE])
    return not batch.members and any(
        type(reader) is NodeReader and reader.is_spent(each) for reader, each in readers
    )


def count_losses(batch: Batch) -> int:
    classes = Counter(map(type, batch.graph_nodes))
    return sum(count for cls, count in classes.items() if _LOSS.search(safe_access.class_name(cls)))


def reader_for(cls: type) -> Reader | None:
    is_custom = issubclass(cls, sys.modules["torch"]._C._FunctionBase)
    return NodeReader(cls, is_custom) if is_node_class(cls) else None


def _read_old_saved(saved: tuple[Any, ...], unpacker: Any, node: Any) -> list[Any]:
    """The tensors or storages that `saved` hold. Empty if any has hooks, or has been freed.

    This is for a torch with no `SavedTensor.data`, such as 2.6. There a saved tensor can only be unpacked,
    which runs the user's code if it was saved through hooks. No API tells which were, but the first field of
    torch's C++ object is the tensor, and hooks leave that undefined.
    """
    fields = list(map(_first_field, saved))
    if _undefined_tensor() is None or _undefined_tensor() in fields:
        return []
    base, unpacked = sys.modules["torch"]._C.TensorBase, unpacker.__get__(node)
    # A saved output unpacks as a new tensor, which nothing holds. Its storage is what the graph keeps.
    return [
        tensor if base._cdata.__get__(tensor) == field else base.untyped_storage(tensor)
        for tensor, field in zip(unpacked if type(unpacked) is tuple else (unpacked,), fields, strict=True)
    ]


def _first_field(saved: object) -> int | None:
    # pybind11 puts the address of the C++ object right after Python's header.
    address = ctypes.c_void_p.from_address(id(saved) + object.__basicsize__).value
    return ctypes.c_void_p.from_address(address).value if address else None


@functools.cache
def _undefined_tensor() -> int | None:
    """`_first_field` of a tensor that was saved through hooks, or None if torch's layout is unexpected."""
    torch = sys.modules["torch"]
    try:
        # These hooks replace any that the user has on.
        with with_autograd(), torch.autograd.graph.saved_tensors_hooks(id, id):
            leaf = torch.empty(1, device="cpu", dtype=torch.float32, requires_grad=True)
            results = leaf.sin(), leaf.cos()
    except RuntimeError:  # Hooks are disabled inside `torch.func`.
        return None
    first, second = (_first_field(each.grad_fn._raw_saved_self) for each in results)
    return first if first == second else None


def protect_deep_graphs(walk: Walk, first: int) -> None:
    """Keep a very deep graph safe to free after a walk has read it.

    torch frees a graph in a loop, but recent versions recurse for each node that Python has ever seen. Some
    30,000 of those in a row overflow the C stack, and `total += loss` gets there in an epoch. So a deep graph
    is cut into segments, and the first nodes of each get a reference to the first nodes of the next, in their
    `metadata`. Freeing then unwinds after each segment. A node only refers to nodes that it holds anyway.
    """
    nodes = {node for node, reader in walk.readers.items() if node >= first and reader.is_graph}
    finished = {node for node in nodes if node not in walk.skipped and node < len(walk.kids)}
    unfinished = nodes - finished

    def may_be_deep(kid: Any) -> bool:
        return id(kid) not in walk.index or walk.index[id(kid)] in unfinished

    # An unfinished walk counts as deep, since many walks of a graph's newest part add up to a long chain.
    if unfinished or len(nodes) >= _SEGMENT or (nodes and (walk.batch_of or walk.waiting)):
        _cut_into_segments([walk.objects[node] for node in finished], may_be_deep)
        for key, refs in list(_segments_with.items()):
            if not any(ref() for ref in refs):
                del _segments_with[key]


class _NextSegment(list[Any], Unwalked):
    """The nodes at which the next segment starts."""

    __slots__ = ("__weakref__",)


_segments_with: dict[int, list[weakref.ref[_NextSegment]]] = {}  # by the id of a node


def _segment_references_to(node: object) -> int:
    """How many `_NextSegment` lists have this node. The audit must not count them as holders."""
    return sum(ref() is not None for ref in _segments_with.get(id(node), ()))


def _cut_into_segments(nodes: list[Any], may_be_deep: Callable[[Any], bool]) -> None:
    """`nodes` have just been read. `may_be_deep` is asked about their other inputs."""
    if not nodes or not calibration().node:
        return
    nodes.sort(key=methodcaller("_sequence_nr"))  # This puts most nodes after their inputs.
    # Each thread has its own sequence, so an input can come late. It counts as deep until then.
    height: dict[Any, int] = {None: 0} | dict.fromkeys(nodes, _SEGMENT)
    # By deep node, the nodes at which long paths from it leave its segment.
    exits: dict[Any, frozenset[Any]] = {}
    inner, entries = set(), set()
    for start in range(0, len(nodes), _SEGMENT):
        here: dict[Any, frozenset[Any]] = {}
        for node in nodes[start : start + _SEGMENT]:
            highest, found, outside = 0, _NO_NODES, []
            for kid, _ in node.next_functions:
                if kid in here:
                    inner.add(kid)
                    found = found | here[kid] if found else here[kid]
                    continue
                if (below := height.get(kid)) is None:
                    below = height[kid] = _SEGMENT if may_be_deep(kid) else 0
                if below >= _SEGMENT:
                    outside.append(kid)
                elif below > highest:
                    highest = below
            if outside:
                entries.update(outside)
                found = found.union(outside)
            if found:
                here[node], height[node] = found, _SEGMENT
            else:
                height[node] = highest + 1
        exits |= here
    for node in exits.keys() - (inner - entries):
        segment = node.metadata.setdefault(_METADATA_KEY, _NextSegment())
        present = set(map(id, segment))
        for kid in exits[node]:
            if id(kid) not in present:
                segment.append(kid)
                _segments_with.setdefault(id(kid), []).append(weakref.ref(segment))


def mark_graph_freed(tensor: Any, state: dict[str, bool]) -> None:
    """Give a detached tensor a `grad_fn` that holds nothing, and tells the user when a backward reaches it.

    A plain `detach()` would let `(loss + other).backward()` run on with a part of its gradients missing.
    The backward raises if `state` has "raises" by then, and otherwise prints.
    """
    torch = sys.modules["torch"]
    # The values do not change, so a graph that has saved this tensor must not think that they did.
    with with_autograd(), torch.autograd._unsafe_preserve_version_counter(tensor):
        anchor = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
        _freed_graph_function().apply(tensor, anchor, state)


@functools.cache
def _freed_graph_function() -> Any:
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    return type("GraphFreed", (sys.modules["torch"].autograd.Function,), methods)


def _forward(ctx: Any, tensor: Any, anchor: Any, state: dict[str, bool]) -> Any:
    ctx.state = state
    ctx.mark_dirty(tensor)
    return tensor


def _backward(ctx: Any, gradient: Any) -> tuple[None, None, None]:
    if ctx.state.get("raises"):
        raise RuntimeError(f"{_FREED_MESSAGE}, and undo cannot restore that. Run its forward pass again.")
    # Many notebooks turn warnings off, so this is printed.
    print(f"{_FREED_MESSAGE}. It only led to a model that is gone.", file=sys.stderr)
    return None, None, None
