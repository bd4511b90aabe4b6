"""Whose code something is. The user's is all that is neither an installed package nor Python's own."""

from __future__ import annotations

import functools
import sys
import sysconfig
from pathlib import PurePath
from types import FrameType

from nbmem.heap import frames, inert


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    path = PurePath(file)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib")) or file.startswith("<frozen")


def is_users_frame(frame: FrameType) -> bool:
    # Generated code, such as a dataclass's `__init__`, has no file of its own, but its module has.
    files = frame.f_code.co_filename, frame.f_globals.get("__file__")
    return not frames.is_own(frame) and not any(type(file) is str and is_installed(file) for file in files)


def module_of(cls: type) -> str:
    """Unlike `inert.class_module`, this knows the modules of classes that are written in C."""
    if inert.class_flags(cls) & inert.HEAP_TYPE:
        return inert.class_module(cls)
    return str(vars(type)["__module__"].__get__(cls))


def is_users_class(cls: type) -> bool:
    module = module_of(cls)
    if module == "__main__":
        return True
    file = inert.loaded(module, "__file__")
    if type(file) is str:
        return not is_installed(file)
    return bool(inert.class_flags(cls) & inert.HEAP_TYPE) and module not in sys.stdlib_module_names
