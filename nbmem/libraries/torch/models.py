"""What modules, optimizers and schedulers are made of, read without calling their methods."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

from nbmem.heap import frames, safe_access, slots
from nbmem.heap.safe_access import is_instance

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")


def is_module(obj: object) -> bool:
    return is_instance(obj, "torch.nn", "Module")


def is_parameter(obj: object) -> bool:
    return is_instance(obj, "torch.nn", "Parameter")


def is_tensor(obj: object) -> bool:
    return is_instance(obj, "torch._C", "TensorBase")


def is_optimizer(obj: object) -> bool:
    return is_instance(obj, "torch.optim", "Optimizer")


def is_optimizer_state(obj: object) -> bool:
    """Whether it is like an optimizer's `state`, which has an entry for each parameter."""
    return type(obj) is defaultdict and is_parameter(next(iter(obj), None))


def is_optimizers_frame(frame: FrameType) -> bool:
    return frames.frame_module(frame).startswith("torch.optim.")


def is_scheduler(obj: object) -> bool:
    return is_instance(obj, "torch.optim.lr_scheduler", "LRScheduler")


def is_training(module: object) -> bool:
    return bool(safe_access.attribute(module, "training"))


def table(obj: object, name: str) -> list[tuple[Any, Any]]:
    """The items of a dict that `obj` has as an attribute."""
    found = safe_access.attribute(obj, name)
    return list(dict.items(found)) if safe_access.is_a(found, dict) else []


def submodules(module: object) -> Iterator[tuple[str, Any]]:
    """(prefix of its state's names, module) for the module and all of its descendants."""
    waiting, seen = [("", module)], {id(module)}
    for prefix, each in waiting:
        yield prefix, each
        for name, child in table(each, "_modules"):
            if id(child) not in seen and type(name) is str and is_module(child):
                seen.add(id(child))
                waiting.append((f"{prefix}{name}.", child))


def own_state(module: object) -> list[tuple[str, Any]]:
    pairs = table(module, "_parameters") + table(module, "_buffers")
    return [(name, tensor) for name, tensor in pairs if type(name) is str and is_tensor(tensor)]


def state(module: object) -> dict[str, Any]:
    """The parameters and buffers, by the names that `state_dict()` would give them."""
    return {prefix + name: tensor for prefix, each in submodules(module) for name, tensor in own_state(each)}


def parameter_groups(optimizer: object) -> list[list[Any]]:
    groups = safe_access.attribute(optimizer, "param_groups")
    if type(groups) is not list:
        return []
    lists = (dict.get(group, "params") if safe_access.is_a(group, dict) else None for group in groups)
    return [params if type(params) is list else [] for params in lists]


def trained_by(optimizer: object) -> list[Any]:
    return [tensor for group in parameter_groups(optimizer) for tensor in group if is_tensor(tensor)]


def optimizer_settings(optimizer: object) -> dict[str, Any] | None:
    """The keyword arguments that make another like it, or None if they cannot be written as literals."""
    classes = map(safe_access.class_vars, safe_access.class_mro(type(optimizer)))
    constructor = next(names["__init__"] for names in classes if "__init__" in names)
    if type(constructor) is not FunctionType:
        return None
    defaults, found = dict(table(optimizer, "defaults")), {}
    for each in list(inspect.signature(constructor, follow_wrapped=False).parameters.values())[2:]:
        if each.name in defaults:
            if not slots.is_literal(value := defaults[each.name]):
                return None
            if each.name == "lr" or not slots.is_literal(each.default) or value != each.default:
                found[each.name] = value
        elif each.default is each.empty:
            return None
    return found


def optimizer_state(optimizer: object) -> Iterator[tuple[Any, Any]]:
    """(parameter, one of its state tensors)."""
    for parameter, entry in table(optimizer, "state"):
        for value in list(dict.values(entry)) if safe_access.is_a(entry, dict) else ():
            if is_tensor(value) and is_tensor(parameter):
                yield parameter, value


def children(module: object) -> list[Any]:
    return [child for _, child in table(module, "_modules")]


def is_forward_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_wrapped_call_impl"


def forward_calls(frame: FrameType) -> list[FrameType]:
    """The calls of modules that `frame` is a part of, innermost first. Each has its module as `self`."""
    return list(filter(is_forward_call, frames.stack(frame)))
