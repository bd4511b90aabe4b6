"""The driver's view of a GPU: what nvidia-smi shows."""

from __future__ import annotations

import contextlib
import os
from typing import Any, NamedTuple


class DriverView(NamedTuple):
    own: int | None = None
    others: int | None = None
    reason: str = ""  # why a figure is None


def read(uuid: str | None, reserved: int) -> DriverView:
    """This process's and everybody else's use of a GPU on which PyTorch has `reserved` bytes."""
    if uuid is None:
        return DriverView(reason="this PyTorch does not tell which physical GPU it uses")
    try:
        import pynvml
    except ImportError:
        return DriverView(reason="NVML's bindings are missing (pip install nvidia-ml-py)")
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return DriverView(reason=f"NVML did not start ({error})")
    try:
        return _query(pynvml, _handle(pynvml, uuid), reserved)
    except pynvml.NVMLError as error:
        return DriverView(reason=f"NVML refused to list this GPU's processes ({error})")
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _handle(pynvml: Any, uuid: str) -> Any:
    # By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _query(pynvml: Any, handle: Any, reserved: int) -> DriverView:
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    sizes = {process.pid: process.usedGpuMemory for process in processes}
    if not sizes or None in sizes.values():
        return DriverView(reason="the driver hides memory by process (usual on Windows, WSL and containers)")
    # In a container NVML lists the host's pids. Only one process may be large enough to be this one.
    candidates = [pid for pid, used in sizes.items() if used >= reserved]
    if os.getpid() not in candidates and len(candidates) != 1:
        return DriverView(reason="NVML lists pids from outside this container, and several could be this one")
    own = sizes[os.getpid() if os.getpid() in candidates else candidates[0]]
    try:
        # Version 2 leaves out the driver's own reserve, and covers processes that are not listed.
        everybody = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
    except pynvml.NVMLError:
        everybody = sum(sizes.values())
    return DriverView(own, max(0, everybody - own))
