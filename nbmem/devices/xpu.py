"""Intel's GPUs."""

from __future__ import annotations

import re

from nbmem.devices.counters import CudaLike


class Xpu(CudaLike):
    kind = "xpu"
    errors = re.compile(r"XPU out of memory|(UR_RESULT|ZE_RESULT|PI)_ERROR_OUT_OF_DEVICE_MEMORY")
