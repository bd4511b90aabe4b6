"""The packages that run the kernel. The guard leaves their variables, jobs and statements alone."""

from __future__ import annotations

from types import FrameType

_PACKAGES = (
    *("IPython", "ipykernel", "ipykernel_launcher", "traitlets", "tornado", "zmq", "asyncio", "selectors"),
    *("threading", "runpy", "tqdm", "debugpy", "jedi", "parso", "prompt_toolkit"),
)


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""


def includes(module: str) -> bool:
    return module.partition(".")[0] in _PACKAGES


def runs(frame: FrameType) -> bool:
    return includes(module_of(frame))
