"""Knowledge of libraries that makes a path easier to read."""

from __future__ import annotations

import keyword
import re
from typing import Any

from nbmem.adapters import arrays, models, tensors
from nbmem.heap import inert

_KEY = re.compile(r"\['(\w+)'\]")


def cost(obj: Any) -> float | None:
    """A model's own path to a weight reads better than an optimizer's or a graph's, however long it is."""
    if models.is_module(obj):
        return 0.1
    if models.is_optimizer(obj):
        return 8
    if inert.is_a(obj, dict) and models.is_tensor(next(iter(dict.keys(obj)), None)):
        return 4  # Python has no way to spell a key
    if models.is_tensor(obj):
        return 1 if tensors.grad_fn(obj) is None else 8
    return None


def shorten(root: str, objects: list[object], steps: list[str]) -> None:
    """Respell `steps` in place. Step n leads from object n to object n + 1."""
    holder: object = None
    for at, step in enumerate(steps[:-1]):
        holder = holder if type(objects[at]) is dict else objects[at]
        if step[1:] in models.MEMBER_TABLES and models.is_module(holder):
            _as_member(holder, steps, at)
        elif step == ".state" and models.is_optimizer(holder) and steps[at + 1].startswith(" -> value"):
            optimizer = root + "".join(steps[:at])
            if " " not in optimizer and (parameter := _parameter_with(holder, objects[at + 2])):
                steps[at + 1] = f"[{optimizer}{parameter}]"
        elif step == "._mgr" and arrays.is_pandas(holder):
            inside = range(at + 1, len(objects))
            end = next((n for n in inside if inert.is_a(objects[n], arrays.array_type())), at + 1)
            steps[at:end] = [" -> values", *[""] * (end - at - 1)]


def _as_member(module: object, steps: list[str], at: int) -> None:
    """`._modules['fc']` as `.fc`, and `._modules['0']` as `[0]`."""
    key = _KEY.fullmatch(steps[at + 1])
    if key and key[1].isidentifier() and not keyword.iskeyword(key[1]):
        steps[at : at + 2] = "", f".{key[1]}"
    elif key and any(models.is_instance(module, "torch.nn", name) for name in ("Sequential", "ModuleList")):
        names = [name for name, _ in models.table(module, "_modules")]
        if steps[at] == "._modules":
            steps[at : at + 2] = "", f"[{names.index(key[1])}]"


def _parameter_with(optimizer: object, state: object) -> str | None:
    parameter = next((key for key, entry in models.table(optimizer, "state") if entry is state), None)
    for number, group in enumerate(models.parameter_groups(optimizer)):
        for position, each in enumerate(group):
            if each is parameter:
                return f".param_groups[{number}]['params'][{position}]"
    return None
