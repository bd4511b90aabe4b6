"""What a tensor gets in place of an autograd graph that nbmem has freed.

A plain `detach()` would let a later `(loss + other).backward()` run on with a part of its gradients missing.
So the tensor keeps a `grad_fn`, which holds nothing and speaks up when a backward reaches it.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

_MESSAGE = "An nbmem cleanup freed the autograd graph of a tensor in this backward"


def mark(tensor: Any, state: dict[str, bool]) -> None:
    """Give a detached tensor that `grad_fn`. It raises if `state` has "raises" by then, and else prints."""
    torch = sys.modules["torch"]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        # The values do not change, so a graph that has saved this tensor must not think that they did.
        torch.autograd._unsafe_preserve_version_counter(tensor),
    ):
        _function().apply(
            tensor, torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True), state
        )


@functools.cache
def _function() -> Any:
    base = sys.modules["torch"].autograd.Function
    return type(
        "GraphFreed", (base,), {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    )


def _forward(ctx: Any, tensor: Any, anchor: Any, state: dict[str, bool]) -> Any:
    ctx.state = state
    ctx.mark_dirty(tensor)
    return tensor


def _backward(ctx: Any, gradient: Any) -> tuple[None, None, None]:
    if ctx.state.get("raises"):
        raise RuntimeError(f"{_MESSAGE}, and undo cannot restore that. Run its forward pass again.")
    # Many notebooks turn warnings off, so this is printed.
    print(f"{_MESSAGE}. It only led to a model that is gone.", file=sys.stderr)
    return None, None, None
