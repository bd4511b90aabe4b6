"""Tells whether a state dict has the same values as a model, as it does right after it has been loaded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from nbmem.heap import safe_access
from nbmem.libraries import numpy as arrays
from nbmem.libraries.torch import models, tensors

_MOST_ENTRIES = 50  # A checkpoint has its state dicts among its first few entries, and a trainer its model.
_SAMPLE = 64  # This many values from the middle of each weight are compared.


def find_copies(read: Mapping[str, Any], touched: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """(a variable that a cell `read`, a variable that it `touched`) for each state dict and its model."""
    states = [(name, state) for name, value in read.items() for state in _state_dicts(value)]
    for model_name, value in touched.items() if states else ():
        parts = islice(dict.values(safe_access.instance_vars(value)), _MOST_ENTRIES)
        for model in [value] if models.is_module(value) else filter(models.is_module, parts):
            weights = models.state(model)
            yield from ((name, model_name) for name, state in states if _is_copy(state, weights))


def _state_dicts(value: Any) -> Iterator[dict[str, Any]]:
    if safe_access.is_a(value, dict):
        for each in (value, *islice(dict.values(value), _MOST_ENTRIES)):
            key, first = next(iter(dict.items(each)), (0, 0)) if safe_access.is_a(each, dict) else (0, 0)
            if type(key) is str and (models.is_tensor(first) or arrays.is_array(first)):
                yield each


def _is_copy(state: dict[str, Any], weights: dict[str, Any]) -> bool:
    """Most keys must be the model's, with or without a prefix such as `module.`."""
    if dict.__len__(state) > 2 * len(weights):
        return False
    named = [(key, value) for key, value in dict.items(state) if type(key) is str]
    pairs = [(value, weights.get(key, weights.get(key.partition(".")[2]))) for key, value in named]
    pairs = [(value, weight) for value, weight in pairs if weight is not None]
    return 2 * len(pairs) > len(named) and all(_is_equal(value, weight) for value, weight in pairs)


def _is_equal(value: Any, weight: Any) -> bool:
    try:
        if arrays.is_array(value):
            middle = arrays.field(value, "size") // 2
            saved = tensors.loaded_torch().from_numpy(arrays.plain(value).flat[middle : middle + _SAMPLE])
        else:
            saved = _sample(value)
        current = _sample(weight)
        return bool(saved.to(current.dtype).equal(current))
    except (RuntimeError, TypeError):  # It is no tensor, or its values cannot be read.
        return False


def _sample(tensor: Any) -> Any:
    """It allocates nothing on a GPU, where that would move the user's peak counter."""
    plain = tensors.field(tensor, "detach")()
    middle = plain.numel() // 2
    return plain.view(-1)[middle : middle + _SAMPLE].cpu()
