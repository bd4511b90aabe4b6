"""Moves the bytes of storages and arrays to a file and back, a little at a time: memory is short."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import IO, Any

from nbmem.adapters import arrays
from nbmem.wording import MIB

_CHUNK = 16 * MIB
Progress = Callable[[int], None]  # called with the number of bytes that were just moved


def as_bytes(storage: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _memory(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


def _write(file: IO[bytes], address: int, nbytes: int, progress: Progress) -> None:
    for start in range(0, nbytes, _CHUNK):
        progress(file.write(_memory(address + start, min(_CHUNK, nbytes - start))))


def _read(file: Any, address: int, nbytes: int, progress: Progress) -> None:
    for start in range(0, nbytes, _CHUNK):
        length = min(_CHUNK, nbytes - start)
        if file.readinto(_memory(address + start, length)) != length:
            raise EOFError("the saved copy is cut short")
        progress(length)


def write_storage(file: IO[bytes], storage: Any, progress: Progress) -> tuple[Any, ...]:
    """Returns the arguments for `read_storage`."""
    flat = as_bytes(storage)
    for start in range(0, len(flat), _CHUNK):
        part = flat[start : start + _CHUNK].cpu()
        _write(file, part.data_ptr(), len(part), progress)
    return len(flat), str(storage.device)


def read_storage(file: IO[bytes], progress: Progress, nbytes: int, device: str) -> Any:
    torch = sys.modules["torch"]
    storage = torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()
    read_into(file, storage, progress)
    return storage


def read_into(file: IO[bytes], storage: Any, progress: Progress) -> None:
    torch, flat = sys.modules["torch"], as_bytes(storage)
    for start in range(0, len(flat), _CHUNK):
        part = flat[start : start + _CHUNK]
        staged = part if part.is_cpu else torch.empty(len(part), dtype=torch.uint8, device="cpu")
        _read(file, staged.data_ptr(), len(part), progress)
        if staged is not part:
            part.copy_(staged)


def write_array(file: IO[bytes], array: Any, progress: Progress) -> tuple[Any, ...]:
    """`array` is a bare ndarray with no gaps. Returns the arguments for `read_array`."""
    _write(file, array.ctypes.data, array.nbytes, progress)
    return array.shape, array.dtype, array.strides


def read_array(file: IO[bytes], progress: Progress, shape: Any, dtype: Any, strides: Any) -> Any:
    array = arrays.array_type()(shape, dtype, strides=strides)
    _read(file, array.ctypes.data, array.nbytes, progress)
    return array
