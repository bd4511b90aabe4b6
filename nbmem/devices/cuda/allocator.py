"""Arithmetic on a snapshot of PyTorch's CUDA caching allocator, live or from a file."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbmem import thresholds, wording
from nbmem.devices import HolderAt, cache_finding
from nbmem.devices.cuda.settings import large_segment_size
from nbmem.records import Device, Finding
from nbmem.wording import MIB

_EMPTY_CACHE = "import torch; torch.cuda.empty_cache()"
DEFAULT_POOL = (0, 0)
ROUNDING = 512  # The allocator rounds each request up to a multiple of this.
SMALL_SEGMENT = 2 * MIB
_MOST_BLOCKS = 20  # the paths in a finding about fragmentation


class Block(NamedTuple):
    """An allocated block. `size` is `requested`, rounded up by the allocator."""

    address: int
    size: int
    requested: int


@dataclass(frozen=True)
class Segment:
    device: int
    address: int
    size: int
    blocks: tuple[Block, ...]
    pool: tuple[int, ...]
    page: int | None  # Expandable segments are given back page by page, and others only whole.

    def releasable(self, freeing: Collection[int] = ()) -> int:
        """What `empty_cache()` would give back once the blocks at the addresses `freeing` are free."""
        blocks = [block for block in self.blocks if block.address not in freeing]
        if not blocks:
            return self.size
        if self.page is None:
            return 0
        starts = [0, *(block.address + block.size - self.address for block in blocks)]
        ends = [*(block.address - self.address for block in blocks), self.size]
        pages = (end // self.page + -start // self.page for start, end in zip(starts, ends, strict=True))
        return self.page * sum(whole for whole in pages if whole > 0)

    @property
    def allocated(self) -> int:
        return sum(block.size for block in self.blocks)


def parse_segment(raw: Mapping[str, Any], settings: str) -> Segment:
    pages = {"small": SMALL_SEGMENT, "large": large_segment_size(settings)}
    blocks, address = [], int(raw["address"])
    for block in raw["blocks"]:
        # Blocks that wait for another stream count as free: `empty_cache()` waits for them.
        if block["state"] == "active_allocated":
            blocks.append(Block(address, int(block["size"]), int(block.get("requested_size", block["size"]))))
        address += int(block["size"])
    if address - raw["address"] != raw["total_size"]:
        raise ValueError("a segment's blocks do not add up to its size")
    return Segment(
        device=int(raw.get("device", 0)),
        address=int(raw["address"]),
        size=int(raw["total_size"]),
        blocks=tuple(blocks),
        pool=tuple(map(int, raw.get("segment_pool_id", DEFAULT_POOL))),
        page=pages[raw["segment_type"]] if raw.get("is_expandable") else None,
    )


class Allocator:
    """One device's segments. Those of `held_pools` (CUDA graphs, MemPool) survive `empty_cache()`."""

    def __init__(
        self,
        segments: Iterable[Segment],
        held_pools: Collection[tuple[int, ...]],
        workspace_sizes: Collection[int],
    ) -> None:
        self.segments = list(segments)
        self.releasing = [segment for segment in self.segments if segment.pool not in held_pools]
        self.blocks = sorted(block for segment in self.segments for block in segment.blocks)
        self.workspace_sizes = workspace_sizes

    def block_at(self, address: int) -> Block | None:
        """The block that contains `address`: a dlpack view points into the middle of one."""
        at = bisect.bisect(self.blocks, address, key=lambda block: block.address) - 1
        inside = at >= 0 and address < self.blocks[at].address + self.blocks[at].size
        return self.blocks[at] if inside else None

    def cached(self, freeing: Iterable[int] = ()) -> int:
        starts = {block.address for block in map(self.block_at, freeing) if block}
        return sum(segment.releasable(starts) for segment in self.releasing)

    def breakdown(self, known_addresses: Iterable[int]) -> dict[str, int]:
        """Five parts that add up to the reserved bytes, and `private_pools` if `workspace` has any."""
        known = set(map(self.block_at, known_addresses))
        parts = {"live": 0, "workspace": 0, "unattributed": 0, "cached": self.cached()}
        for block in self.blocks:
            other = "workspace" if block.requested in self.workspace_sizes else "unattributed"
            parts["live" if block in known else other] += block.size
        parts["fragmented"] = (
            sum(segment.size - segment.allocated for segment in self.releasing) - parts["cached"]
        )
        if in_pools := sum(segment.size for segment in self.segments) - sum(parts.values()):
            parts |= {"workspace": parts["workspace"] + in_pools, "private_pools": in_pools}
        return parts

    def emptiest(self) -> list[tuple[int, Segment]]:
        """(free bytes that cannot be returned, segment) where those exceed the bytes in use. Worst first."""
        stuck = [(s.size - s.allocated - s.releasable(), s) for s in self.releasing]
        return sorted((pair for pair in stuck if pair[0] > pair[1].allocated), key=lambda pair: -pair[0])

    def findings(
        self, device: Device, threshold: int, holder_at: HolderAt, prevention: str
    ) -> Iterator[Finding]:
        if device.cached and device.cached >= threshold:
            summary = "PyTorch has cached this and will reuse it. nvidia-smi counts it as used."
            advice = "Only if another process needs it, run `torch.cuda.empty_cache()`."
            label = "Empty the CUDA cache"
            yield cache_finding(
                "cuda-cache", device.name, device.cached, summary, advice, label, _EMPTY_CACHE
            )
        emptiest = self.emptiest()
        if (stuck := sum(nbytes for nbytes, _ in emptiest)) < max(threshold, thresholds.NOTICEABLE_CACHE):
            return
        pinning = [block for _, each in emptiest for block in sorted(each.blocks, key=lambda b: -b.size)]
        paths = [
            holder_at(block.address, block.size)
            or ("<cuBLAS workspace>" if block.requested in self.workspace_sizes else "<unknown holder>")
            for block in pinning[:_MOST_BLOCKS]
        ]
        yield Finding(
            kind="fragmentation",
            verdict="cache",
            device=device.name,
            bytes=stuck,
            paths=tuple(dict.fromkeys(paths)),
            cell=None,
            summary="This is free, but `empty_cache()` cannot return it: "
            f"{wording.size(sum(b.size for b in pinning))} in {wording.count(len(pinning), 'block')} pin "
            f"{wording.count(len(emptiest), 'mostly empty segment')}. "
            "PyTorch will reuse it for whatever fits.",
            advice="Drop those tensors, or move them to the CPU, empty the cache and move them back. "
            + prevention,
            _buffers=len(pinning),
        )
