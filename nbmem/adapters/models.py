"""What modules, optimizers and schedulers are made of, read without calling their methods."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbmem.heap import inert

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MEMBER_TABLES = ("_modules", "_parameters", "_buffers")


def is_instance(obj: object, module: str, name: str) -> bool:
    # `type.__subclasscheck__` skips the metaclass, whose own check could run the user's code.
    cls = inert.loaded(module, name)
    return cls is not None and type.__subclasscheck__(cls, type(obj))


def is_module(obj: object) -> bool:
    return is_instance(obj, "torch.nn", "Module")


def is_parameter(obj: object) -> bool:
    return is_instance(obj, "torch.nn", "Parameter")


def is_tensor(obj: object) -> bool:
    return is_instance(obj, "torch._C", "TensorBase")


def is_optimizer(obj: object) -> bool:
    return is_instance(obj, "torch.optim", "Optimizer")


def is_scheduler(obj: object) -> bool:
    return is_instance(obj, "torch.optim.lr_scheduler", "LRScheduler")


def table(obj: object, name: str) -> list[tuple[Any, Any]]:
    """The items of a dict that `obj` has as an attribute."""
    found = inert.attribute(obj, name)
    return list(dict.items(found)) if inert.is_a(found, dict) else []


def submodules(module: object) -> Iterator[tuple[str, Any]]:
    """(prefix of its state's names, module) for the module and all below it."""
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
    """What `state_dict()` would name."""
    return {prefix + name: tensor for prefix, each in submodules(module) for name, tensor in own_state(each)}


def parameter_groups(optimizer: object) -> list[list[Any]]:
    groups = inert.attribute(optimizer, "param_groups")
    lists = (
        dict.get(g, "params") if inert.is_a(g, dict) else None
        for g in (groups if type(groups) is list else ())
    )
    return [params if type(params) is list else [] for params in lists]


def trained_by(optimizer: object) -> list[Any]:
    return [tensor for group in parameter_groups(optimizer) for tensor in group if is_tensor(tensor)]


def optimizer_state(optimizer: object) -> Iterator[tuple[Any, Any]]:
    """(parameter, one of its state tensors)."""
    for parameter, entry in table(optimizer, "state"):
        for value in list(dict.values(entry)) if inert.is_a(entry, dict) else ():
            if is_tensor(value) and is_tensor(parameter):
                yield parameter, value
