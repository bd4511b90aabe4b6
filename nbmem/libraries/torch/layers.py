"""Which layers of a model own the weights, the gradients and the activations saved for backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nbmem.heap.graph import Heap
from nbmem.heap.walk import Walk
from nbmem.libraries.torch import autograd, models, tensors
from nbmem.records import Layer

_MOST_ROWS = 24
_DEEPEST_WEIGHT = 4  # A weight may be transposed and cast on its way into an operation.
# Of a saved output, an older torch shows only the storage.
_SAVED_READERS = (tensors.TensorReader, tensors.StorageReader)


def layer_names(title: str, model: object) -> dict[int, str]:
    """The path of each layer, by the id of its module and by the ids of its own parameters."""
    found: dict[int, str] = {}
    for prefix, module in models.submodules(model):
        steps = prefix.split(".")[:-1]
        path = title + "".join(f"[{step}]" if step.isdecimal() else f".{step}" for step in steps)
        for key in (id(module), *(id(tensor) for _, tensor in models.own_state(module))):
            found.setdefault(key, path)
    return found


def saved_activations(
    walk: Walk | Heap, layer_of: Callable[[int], str | None], weights: Iterable[Any]
) -> Counter[str]:
    """Bytes by layer, for the graph nodes in `walk`. A buffer counts once, for the first layer to save it."""
    counted = {_memory(tensor)[0] for tensor in weights}
    saved: Counter[str] = Counter()
    nodes = [node for node, reader in walk.readers.items() if type(reader) is autograd.NodeReader]
    for node in sorted(nodes, key=lambda node: autograd.sequence_number(walk.objects[node])):
        layer = layer_of(node)
        for kid in walk.kids[node]:
            if layer is not None and type(walk.readers.get(kid)) in _SAVED_READERS:
                address, nbytes = _memory(walk.objects[kid])
                saved[layer] += nbytes * (address not in counted)
                counted.add(address)
    return saved


def by_weights(walk: Walk | Heap, names: Mapping[int, str]) -> Callable[[int], str | None]:
    """Finds a node's layer after the fact: that of its weights, or else that of the operation before it."""
    found: dict[int, str | None] = {}

    def own_layer(node: int) -> str | None:
        level = [node]
        for _ in range(_DEEPEST_WEIGHT):
            level = [kid for each in level for kid in walk.kids[each] if kid in walk.readers]
            ids = (id(walk.objects[each]) for each in level)
            if name := next((names[key] for key in ids if key in names), None):
                return name
            level = [each for each in level if len(walk.kids[each]) == 1]
        return None

    def layer_of(node: int) -> str | None:
        before = [kid for kid in walk.kids[node] if found.get(kid)]
        latest = max(before, key=lambda kid: autograd.sequence_number(walk.objects[kid]), default=node)
        found[node] = own_layer(node) or found.get(latest)
        return found[node]

    return layer_of


def rows(title: str, model: object, saved: Mapping[str, int], is_training: bool) -> list[Layer]:
    """The model, then its parts in order. The largest are expanded while the table stays short."""
    names, counted = layer_names(title, model), set[int]()
    totals: dict[str, list[int]] = {}
    kinds, children = {}, dict[str, list[str]]()
    for _, module in reversed(list(models.submodules(model))):
        path, own = names[id(module)], [tensor for _, tensor in models.own_state(module)]
        own = [tensor for tensor in own if id(tensor) not in counted]
        counted.update(map(id, own))
        inner = (names[id(child)] for _, child in models.table(module, "_modules") if id(child) in names)
        children[path] = [each for each in dict.fromkeys(inner) if each in totals and each.startswith(path)]
        # In training, each trainable weight gets a gradient, whether or not it has one at this moment.
        trained = [each for each in own if tensors.field(each, "requires_grad")]
        sizes = [_bytes(own), _bytes(trained if is_training else map(tensors.grad, own)), saved.get(path, 0)]
        totals[path] = list(map(sum, zip(sizes, *(totals[each] for each in children[path]), strict=True)))
        kinds[path] = type(module).__name__
    column = 2 if totals[title][2] else 0  # activations, or else parameters
    least = 0 if len(totals) <= _MOST_ROWS else totals[title][column] / 10
    shown, collapsed = [title], {title}
    while collapsed:
        path = max(collapsed, key=lambda each: (totals[each][column], each))
        collapsed.remove(path)
        parts = [each for each in children[path] if any(totals[each])]
        if path == title or (totals[path][column] >= least and len(shown) + len(parts) <= _MOST_ROWS):
            largest = sorted(parts, key=lambda each: -totals[each][column])[: _MOST_ROWS - 1]
            parts, at = [each for each in parts if each in largest], shown.index(path) + 1
            shown[at:at] = parts
            collapsed.update(parts)
    return [Layer(path, kinds[path], *totals[path]) for path in shown]


def _bytes(found: Iterable[Any]) -> int:
    return sum(tensors.shown_bytes(each) for each in found if _memory(each)[1])


def _memory(obj: Any) -> tuple[int, int]:
    """(address, bytes) of a storage or of a tensor's storage. Zeros if there is no plain storage."""
    if models.is_tensor(obj):
        obj = tensors.field(obj, "untyped_storage")() if tensors.is_strided(obj) else None
    extent = None if obj is None else tensors.StorageReader().extent(obj)
    return (extent.address, extent.nbytes) if extent else (0, 0)
