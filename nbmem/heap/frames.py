"""Running functions: their variables, which the garbage collector does not list, and whose code they are.

The user's code is all that is neither an installed package nor Python's own.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any

from nbmem.heap import safe_access

# The kernel's own code. The guard leaves its variables, jobs and statements alone.
_KERNEL_PACKAGES = (
    *("IPython", "ipykernel", "ipykernel_launcher", "traitlets", "tornado", "zmq", "asyncio", "selectors"),
    *("threading", "runpy", "tqdm", "debugpy", "jedi", "parso", "prompt_toolkit"),
)


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A function's variables. Before Python 3.13 reading them leaves a copy on the frame; that is undone."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    view = frame.f_locals
    variables = dict(view)
    # A debugger writes the copy back, and `locals()` returns it. In those cases it must stay intact.
    traced = frame.f_trace or threading.gettrace() or threading.getprofile()
    if type(view) is dict and not traced and sys.getrefcount(view) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return variables


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_own(frame: FrameType) -> bool:
    """Whether it is nbmem's, or that of `contextlib`, through which `track()` runs."""
    return frame_module(frame).partition(".")[0] in ("nbmem", "contextlib")


def caller() -> FrameType | None:
    """The innermost frame that is not nbmem's."""
    return next((frame for frame in stack(sys._getframe(1)) if not is_own(frame)), None)


def running() -> list[tuple[int, FrameType]]:
    """(thread id, frame) for everything that is running, nbmem aside. Innermost frames come first."""
    tops = sys._current_frames()
    found = [(thread, frame) for thread, top in tops.items() for frame in stack(top) if not is_own(frame)]
    tops.clear()  # It holds this very frame, which would make a cycle.
    return found


@contextlib.contextmanager
def clearing_frames() -> Iterator[None]:
    """Clear an exception's frames, which would keep the snapshot, and so every object in it, alive."""
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        link = error.__context__
        # Stop at an exception that the user is handling: its frames are not nbmem's to clear.
        while link and link.__traceback__ and is_own(link.__traceback__.tb_frame):
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


def frame_module(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def is_kernel_module(module: str) -> bool:
    return module.partition(".")[0] in _KERNEL_PACKAGES


def is_kernel_frame(frame: FrameType) -> bool:
    return is_kernel_module(frame_module(frame))


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    path = PurePath(file)
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib")) or file.startswith("<frozen")


def is_users_frame(frame: FrameType) -> bool:
    # Generated code, such as a dataclass's `__init__`, has no file of its own, but its module has.
    files = frame.f_code.co_filename, frame.f_globals.get("__file__")
    return not is_own(frame) and not any(type(file) is str and is_installed(file) for file in files)


def module_of(cls: type) -> str:
    """Unlike `safe_access.class_module`, this knows the modules of classes that are written in C."""
    if safe_access.is_heap_type(cls):
        return safe_access.class_module(cls)
    return str(vars(type)["__module__"].__get__(cls))


def is_users_class(cls: type) -> bool:
    module = module_of(cls)
    if module == "__main__":
        return True
    file = safe_access.loaded(module, "__file__")
    if type(file) is str:
        return not is_installed(file)
    return safe_access.is_heap_type(cls) and module not in sys.stdlib_module_names
