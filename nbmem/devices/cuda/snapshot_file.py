"""Reads the files of `torch.cuda.memory._dump_snapshot`, which are pickles, without running them."""

from __future__ import annotations

import io
import os
import pickle
import pickletools
from collections import Counter
from dataclasses import replace
from typing import Any

from nbmem.devices.cuda.allocator import DEFAULT_POOL, Allocator, parse_segment
from nbmem.devices.cuda.settings import DEFAULT_WORKSPACE, advice_on_fragmentation
from nbmem.errors import NbmemError
from nbmem.records import ByName, Device, Finding, Holder, Report, numbered
from nbmem.wording import count

_UNKNOWN = dict.fromkeys(
    ("limit", "used", "free", "context", "other_processes"), "a snapshot file holds only PyTorch's own memory"
)
_HOW = "Write one with torch.cuda.memory._dump_snapshot(path)."
_IMPORTING_OPCODES = {"GLOBAL", "STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4"}
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "/lib/python")


def report(path: str | os.PathLike[str], threshold: int) -> Report:
    """A file has no variable names. If it has stacks, the line that allocated a block is its holder."""
    allocators, origins, settings = _read(path)
    devices, rows, findings = {}, list[Holder](), list[Finding]()
    for index, allocator in allocators.items():
        known, name = [block for block in allocator.blocks if block.address in origins], f"cuda:{index}"
        parts = allocator.breakdown(block.address for block in known)
        devices[name] = Device(name, unknown=ByName(_UNKNOWN), **parts)
        sizes, counts = Counter[str](), Counter(origins[block.address] for block in known)
        for block in known:
            sizes[origins[block.address]] += block.size
        for line, nbytes in sizes.most_common():
            rows.append(Holder(line, name, nbytes, nbytes, None, count(counts[line], "block")))
        findings += allocator.findings(
            devices[name],
            threshold,
            lambda address, _: origins.get(address),
            advice_on_fragmentation(settings),
        )
    without_actions = (replace(finding, safe=False, action=None) for finding in findings)
    return Report(ByName(devices), tuple(rows), numbered(without_actions), _from_file=True)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _read(path: str | os.PathLike[str]) -> tuple[dict[int, Allocator], dict[int, str], str]:
    """The allocators by GPU, the line that allocated each block by its address, and the settings."""
    try:
        name = os.fspath(path)
        with open(os.path.expanduser(name), "rb") as file:
            content = file.read()
    except TypeError:
        raise NbmemError(f"read_snapshot takes a file's path, not a {type(path).__name__}. {_HOW}") from None
    except OSError as error:
        raise NbmemError(f"Cannot open {name}: {error.strerror}. {_HOW}") from None
    data = _unpickle(content, name)
    try:
        # Early versions of PyTorch, and `memory_snapshot()`, give the bare list of segments.
        data = {"segments": data} if isinstance(data, list) else data
        settings = str(data.get("allocator_settings", {}).get("PYTORCH_CUDA_ALLOC_CONF", ""))
        return *_interpret(data["segments"], settings), settings
    except (TypeError, KeyError, ValueError, AttributeError, IndexError, OverflowError):
        raise NbmemError(f"{name} is a pickle, but not a CUDA memory snapshot. {_HOW}") from None


def _unpickle(content: bytes, name: str) -> Any:
    if not content.startswith(pickle.PROTO):
        if content.startswith((b"PK", b"\x1f\x8b")):
            raise NbmemError(f"{name} is an archive or a checkpoint, not a CUDA memory snapshot. {_HOW}")
        if not content.startswith((b"(", b"c", b"]", b"}")):  # how the oldest pickle protocols start
            raise NbmemError(f"{name} is {'not a CUDA memory snapshot' if content else 'empty'}. {_HOW}")
    try:
        # Reading the opcodes first also stops damaged lengths and indices from causing huge allocations.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name in _IMPORTING_OPCODES:
                raise NbmemError(
                    f"{name} names a class or function, so loading it could run code, and nbmem refuses it. "
                    f"Snapshots hold only plain data. {_HOW}"
                )
            if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
                raise ValueError("memo index out of range")
        return _DataOnly(io.BytesIO(content)).load()
    except NbmemError:
        raise
    except Exception:
        raise NbmemError(f"{name} is truncated or damaged. Copy it again. {_HOW}") from None


def _interpret(raw_segments: Any, settings: str) -> tuple[dict[int, Allocator], dict[int, str]]:
    segments, origins = [], {}
    for raw in raw_segments:
        segments.append(parse_segment(raw, settings))
        allocated = (block for block in raw["blocks"] if block["state"] == "active_allocated")
        for block, raw_block in zip(segments[-1].blocks, allocated, strict=True):
            if raw_block.get("frames") and block.requested != DEFAULT_WORKSPACE:
                origins[block.address] = _origin(raw_block["frames"])
    # A file does not say which private pools were still in use, so none is promised as cache.
    held = {segment.pool for segment in segments} - {DEFAULT_POOL}
    allocators = {
        index: Allocator((s for s in segments if s.device == index), held, {DEFAULT_WORKSPACE})
        for index in sorted({segment.device for segment in segments})
    }
    return allocators, origins


def _origin(frames: list[dict[str, Any]]) -> str:
    """The innermost line of the user's own Python code, or failing that of any."""
    python = [f for f in frames if f["filename"].endswith((".py", ">"))] or frames
    own = [f for f in python if not any(folder in f["filename"] for folder in _LIBRARY_FOLDERS)]
    frame = (own or python)[0]
    return f"{os.path.basename(frame['filename'])}:{int(frame['line'])} in {str(frame['name'])[:60]}"
