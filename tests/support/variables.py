"""Runs inside the kernel: describes every variable by its value, without nbmem's help."""

import collections
import functools
import json
import types
import zlib

import numpy as np
import pandas as pd
import torch
from IPython import get_ipython

MARK = "\nvariables: "
_ignored = set()


def print_after_each_cell():
    """A cell of its own would make the notebook's variables look idle for longer."""
    shell = get_ipython()
    _ignored.clear()
    _ignored.update(shell.user_ns)
    if _print not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _print)


def _print(result):
    namespace = get_ipython().user_ns
    names = [name for name in namespace if name not in _ignored and not name.startswith("_")]
    print(MARK + json.dumps({name: repr(_describe(namespace[name], ())) for name in names}))


def _describe(value, above):
    if id(value) in above:
        return "itself"

    def each(values):
        return [_describe(part, (*above, id(value))) for part in values]

    if isinstance(value, torch.Tensor):
        gradient = value.grad if value.is_leaf or value.retains_grad else None
        return str(value.dtype), value.requires_grad, value.is_leaf, *each([value.detach().numpy(), gradient])
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, pd.DataFrame):
        return list(value.columns), *each([value.to_numpy()])
    if isinstance(value, torch.nn.Module):
        return value.training, len(value._forward_hooks), each([*value.children(), *value.parameters(False)])
    if isinstance(value, torch.optim.Optimizer):
        return each([value.param_groups, value.state_dict()["state"]])
    if isinstance(value, dict):
        return list(value), each(value.values())
    if isinstance(value, list | tuple | collections.deque):
        return type(value).__name__, each(value)
    if isinstance(value, functools.partial):
        return each([value.func, value.args])
    if isinstance(value, types.FunctionType):
        return each([value.__defaults__])
    if isinstance(value, torch.optim.lr_scheduler.LRScheduler) or type(value).__module__ == "__main__":
        return each([dict(sorted(vars(value).items()))])
    return value if isinstance(value, int | float | str | None) else type(value).__name__
