"""How the user and the system have set up the allocator, cuBLAS and the driver."""

from __future__ import annotations

import os
import platform
import re
import sys
from typing import Any

from nbmem.devices.counters import ask
from nbmem.wording import KIB, MIB

DEFAULT_WORKSPACE = 2 * 4096 * KIB + 8 * 16 * KIB  # CUBLAS_WORKSPACE_CONFIG=:4096:2:16:8
_NEWER_WORKSPACE = 32 * MIB
_WORKSPACE_OF_AN_MI300 = 128 * MIB
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def of_allocator(torch: Any) -> str:
    """Such as 'expandable_segments:True'. The variables may have changed since PyTorch read them."""
    in_force: str | None = ask(torch._C, "_accelerator_getAllocatorSettings")
    return next(filter(None, map(os.environ.get, _VARIABLES)), "") if in_force is None else in_force


def large_segment_size(settings: str) -> int:
    """The least that the allocator takes for a large block, and the page size of expandable segments."""
    match = re.search(r"large_segment_size_mb\s*:\s*([1-9]\d*)", settings)
    return (int(match[1]) if match else 20) * MIB


def workspace_sizes(torch: Any, index: int) -> set[int]:
    getters = ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")
    cublas, cublas_lt = (ask(torch._C, name) for name in getters)
    if cublas is not None:
        return {cublas, cublas_lt} - {None}
    libraries = ("CUBLAS", "HIPBLAS", "ROCBLAS") if is_rocm() else ("CUBLAS",)
    chosen = next(filter(None, (os.environ.get(f"{each}_WORKSPACE_CONFIG") for each in libraries)), "")
    if pairs := re.findall(r":(\d+):(\d+)", chosen):
        return {sum(int(kib) * KIB * int(count) for kib, count in pairs)}
    properties = torch.cuda.get_device_properties(index)
    if is_rocm() and getattr(properties, "gcnArchName", "").startswith(("gfx94", "gfx95")):
        return {_WORKSPACE_OF_AN_MI300}
    if (major := properties.major) == 9 or is_rocm():
        return {_NEWER_WORKSPACE}
    # PyTorch gave the larger size to the generations after Hopper one release at a time.
    return {DEFAULT_WORKSPACE, _NEWER_WORKSPACE} if major > 9 else {DEFAULT_WORKSPACE}


def is_rocm() -> bool:
    return bool(getattr(sys.modules.get("torch.version"), "hip", None))


def has_windows_driver() -> bool:
    """WSL uses the driver of the Windows that it runs on."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def advice_on_fragmentation(settings: str) -> str:
    """Expandable segments are not built for Windows, and only some versions of WSL and ROCm have them."""
    if has_windows_driver() or is_rocm() or re.search(r"expandable_segments\s*:\s*True", settings):
        return "To prevent it, make long-lived tensors before large temporary ones."
    return "To prevent it, start the kernel with `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
