"""Not leaks: memory that an allocator keeps for reuse."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from nbmem import wording
from nbmem.meters.allocator import Allocator, Block
from nbmem.records import Action, Device, Finding
from nbmem.wording import MIB

_NOTICEABLE = 32 * MIB  # allocators always have some slack
_MOST_SEGMENTS = 5


def cache_findings(
    device: Device, allocator: Allocator | None, threshold: int, holder_of: Callable[[Block], str | None]
) -> Iterator[Finding]:
    if device.name == "cpu":
        if device.cached and device.cached >= max(threshold, _NOTICEABLE):
            yield Finding(
                kind="malloc-cache",
                verdict="cache",
                device="cpu",
                bytes=device.cached,
                paths=(),
                cell=None,
                summary="About this much has been freed, and is kept by malloc, which will reuse it.",
                advice="`%memclean` gives it back to the system.",
                safe=True,
                action=Action("Trim malloc", True),
            )
        return
    if device.cached and device.cached >= threshold:
        yield Finding(
            kind="cuda-cache",
            verdict="cache",
            device=device.name,
            bytes=device.cached,
            paths=(),
            cell=None,
            summary="PyTorch has cached this and will reuse it. nvidia-smi counts it as used.",
            advice="Only if another process needs it, run `torch.cuda.empty_cache()`.",
            safe=True,
            action=Action("Empty the CUDA cache", True),
        )
    emptiest = allocator.emptiest()[:_MOST_SEGMENTS] if allocator else []
    stuck = sum(nbytes for nbytes, _ in emptiest)
    if allocator and stuck >= max(threshold, _NOTICEABLE):
        blocks = [block for _, segment in emptiest for block in sorted(segment.blocks, key=lambda b: -b.size)]
        pins = [
            holder_of(block)
            or ("<cuBLAS workspace>" if block.requested in allocator.workspace_sizes else "<unknown holder>")
            for block in blocks[:20]
        ]
        yield Finding(
            kind="fragmentation",
            verdict="cache",
            device=device.name,
            bytes=stuck,
            paths=tuple(dict.fromkeys(pins)),
            cell=None,
            summary="This is free, but `empty_cache()` cannot return it: "
            f"{wording.size(sum(b.size for b in blocks))} in "
            f"{wording.count(len(blocks), 'block')} pin "
            f"{wording.count(len(emptiest), 'mostly empty segment')}. "
            "PyTorch will reuse it for whatever fits.",
            advice="Drop those tensors, or move them to the CPU, empty the cache and move them back. "
            "To prevent it, start "
            "with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`.",
            _buffers=len(blocks),
        )
