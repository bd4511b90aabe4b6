"""Moves a storage's bytes to another device or to a file, while its tensors stay the same objects.

Assigning to `tensor.data` keeps a tensor's identity, gradient, hooks and version. The caller must give every
tensor that is on the storage, or the others are cut off from it.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from nbmem.heap import Unwalked, safe_access
from nbmem.libraries import CHUNK, DataFile
from nbmem.libraries.torch import saving, tensors
from nbmem.libraries.torch.tensors import field

_HOOK_KEY = -1  # torch numbers the user's hooks from zero.
_ABOUT_DEVICES = re.compile(r"(?i)device|cuda|cpu")
_RAW_POINTERS = ("__cuda_array_interface__", "__array_interface__")
Advance = Callable[[int], None]


def storage_of(tensor: Any) -> Any:
    return field(tensor, "untyped_storage")()


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """Move storages inside this, so that none of the user's modes applies."""
    with tensors.no_overrides(), tensors.no_inference_mode():
        yield


def wait_for(device: str) -> None:
    """Another stream may still be writing to a storage, or be about to read it."""
    if device != "cpu":
        sys.modules["torch"].accelerator.synchronize(device)


def copy_to_device(storage: Any, device: str, advance: Advance) -> Any:
    source = saving.as_bytes(storage)
    copy = saving.as_bytes(sys.modules["torch"].UntypedStorage(len(source), device=device))
    for start in range(0, len(source), CHUNK):
        advance(len(copy[start : start + CHUNK].copy_(source[start : start + CHUNK])))
    return storage_of(copy)


def copy_to_file(storage: Any, folder: Path, advance: Advance) -> Any:
    """A private mapping of a file that has no name, so the disk space goes with the storage."""
    descriptor, path = tempfile.mkstemp(".parked", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            saving.write_storage(DataFile(file, advance), storage)
            file.flush()
            os.fsync(descriptor)  # A full disk may only raise an error now.
        mapped = sys.modules["torch"].UntypedStorage.from_file(path, False, storage.nbytes())
        return storage_of(saving.as_bytes(mapped))  # In torch 2.6, tensors give another object than `mapped`.
    finally:
        with contextlib.suppress(OSError):  # Windows refuses. There it goes with the folder.
            os.unlink(path)


def point_to(storage: Any, group: list[Any]) -> None:
    """Give each tensor the same place in `storage` that it has in its own."""
    views = [_view_like(tensor, storage) for tensor in group]  # If this fails, nothing has changed yet.
    for tensor, view in zip(group, views, strict=True):
        sys.modules["torch"]._C.TensorBase.data.__set__(tensor, view)


def _view_like(tensor: Any, storage: Any) -> Any:
    torch = sys.modules["torch"]
    layout = [field(tensor, name)() for name in ("storage_offset", "size", "stride")]
    with torch.inference_mode(field(tensor, "is_inference")()):
        view = torch.empty(0, dtype=field(tensor, "dtype"), device=storage.device).set_(storage, *layout)
    torch._C._set_conj(view, field(tensor, "is_conj")())
    torch._C._set_neg(view, field(tensor, "is_neg")())
    return view


def is_plain(tensor: Any) -> bool:
    """Whether `point_to` can handle it."""
    return tensors.is_strided(tensor) and not field(tensor, "is_quantized")


def is_special_ram(tensor: Any) -> bool:
    """Whether it is pinned, or shared with other processes. A copy would be neither."""
    is_pinned = sys.modules["torch"].cuda.is_initialized() and field(tensor, "is_pinned")()
    return bool(is_pinned or storage_of(tensor).is_shared())


def exposes_a_pointer(obj: object) -> bool:
    """Whether it is like an array of NumPy's, CuPy's or Numba's, which keep the address of what they wrap."""
    if safe_access.is_a(obj, sys.modules["torch"]._C.TensorBase):
        return False
    classes = safe_access.class_mro(type(obj))
    return any(name in safe_access.class_vars(cls) for cls in classes for name in _RAW_POINTERS)


def is_about_devices(error: BaseException) -> bool:
    """Whether it may be torch's complaint about a tensor on the wrong device."""
    is_torchs = safe_access.is_a(error, (RuntimeError, ValueError, AssertionError))
    return is_torchs and any(type(each) is str and _ABOUT_DEVICES.search(each) for each in error.args)


class CallHook(Unwalked):
    """Calls a function with a module, before that module's own hooks and its `forward`."""

    def __init__(self, callback: Callable[[Any], None]) -> None:
        self._callback = callback

    def add_to(self, module: object) -> None:
        # This does what `register_forward_pre_hook` does, which a subclass may have replaced.
        if (table := safe_access.attribute(module, "_forward_pre_hooks")) is not None:
            table[_HOOK_KEY] = self
            table.move_to_end(_HOOK_KEY, last=False)

    def is_on(self, module: object) -> bool:
        return _HOOK_KEY in (safe_access.attribute(module, "_forward_pre_hooks") or ())

    def remove_from(self, module: object) -> None:
        (safe_access.attribute(module, "_forward_pre_hooks") or {}).pop(_HOOK_KEY, None)

    def __call__(self, module: object, arguments: object) -> None:
        compiler = sys.modules["torch"].compiler
        if not compiler.is_compiling():
            # Under `torch.compile`, torch would otherwise try to compile each function that this calls.
            (compiler.disable(self._callback) if "torch._dynamo" in sys.modules else self._callback)(module)

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved or copied module must not depend on nbmem. `{}.get(module, arguments)` changes nothing."""
        return getattr, ({}, "get")
