"""Runs inside a kernel on CUDA, and lets another backend read that GPU. This is not MPS, and not an XPU.

It tests nbmem's side only: what it makes of the counters of a real caching allocator, and when it reads them.
"""

import torch

from nbmem.devices import registry
from nbmem.devices.host import Host
from nbmem.devices.mps import Mps
from nbmem.devices.xpu import Xpu

RECOMMENDED = 600 * 2**20
calls = []  # Each of these would have started Metal.


def as_mps():
    """The native functions behind `torch.mps` are replaced. The tensors, and so the name, stay CUDA's."""
    functions = {
        "_mps_currentAllocatedMemory": torch.cuda.memory_allocated,
        "_mps_driverAllocatedMemory": torch.cuda.memory_reserved,
        "_mps_recommendedMaxMemory": lambda: RECOMMENDED,
        "_mps_emptyCache": torch.cuda.empty_cache,
        "_mps_get_default_generator": lambda: torch.cuda.default_generators[0],
    }
    for name, function in functions.items():
        setattr(torch._C, name, lambda name=name, function=function: calls.append(name) or function())
    backend = Mps()
    backend.name = "cuda:0"
    registry.BACKENDS[:] = [Host(), backend]


def as_xpu():
    backend = Xpu()
    backend.kind = "cuda"
    registry.BACKENDS[:] = [Host(), backend]
