"""The doctor's independent readings. They come straight from torch, NVML and the system, never from nbmem."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import subprocess
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import psutil
import torch

MIB = 2**20
_CONTEXT = 768 * MIB  # A large one takes this much.
_HEAP_OF_MPS = 1024 * MIB  # A tensor of 10 MiB or more opens one.


class Meter:
    """An accelerator with torch's usual counters. A reading is None where the device has no such figure."""

    # Where the readings come from: `allocated`; `level` and `reserved`; `process`; `free_and_total`.
    counter, total_counter, driver, free_counter = "allocator", "allocator", "driver", "driver"
    parks_on_disk = False
    slack = MIB  # Readings of `reserved` and `level` may differ from nbmem's by this much.

    def __init__(self, name: str) -> None:
        self.name, self._module = name, getattr(torch, name.partition(":")[0])

    def title(self) -> str:
        return str(self._module.get_device_name(self.name))

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        """Makes sure that `allocated` counts the tensor."""
        return tensor

    def allocated(self) -> int:
        """The bytes of the tensors that are alive."""
        return int(self._module.memory_allocated(self.name))

    def level(self) -> int:
        """What a cell's change and peak are counted in."""
        return self.allocated()

    def reserved(self) -> int:
        """What has been taken from the driver or the system, caches included."""
        return int(self._module.memory_reserved(self.name))

    def process(self) -> int | None:
        """All that this process uses."""
        return None

    def free_and_total(self) -> tuple[int, int] | None:
        try:
            free, total = self._module.mem_get_info(self.name)
        except RuntimeError:  # Some of Intel's GPUs do not tell.
            return None
        return free, total

    def has_room(self, nbytes: int) -> bool:
        free, _ = self.free_and_total() or (nbytes, 0)
        return free >= nbytes

    def set_a_cap(self) -> None:
        """Then a huge request fails at once. Otherwise expandable segments first take all that is free."""
        if set_fraction := getattr(self._module, "set_per_process_memory_fraction", None):
            set_fraction(0.5, torch.device(self.name).index)

    def fill_cache(self, nbytes: int) -> object:
        """Leaves about that much in the allocator's cache, for as long as the result is kept."""
        torch.empty(nbytes, dtype=torch.uint8, device=self.name)
        return None

    def fragment(self, nbytes: int) -> tuple[object, int]:
        """Something small that keeps about that much from being returned, and its own size."""
        self.fill_cache(nbytes)
        return torch.empty(2 * MIB, dtype=torch.uint8, device=self.name), 2 * MIB


class CudaMeter(Meter):
    """NVIDIA's GPUs, and AMD's under ROCm."""

    driver = "NVML"

    def title(self) -> str:
        driver = _ask_nvml("nvmlSystemGetDriverVersion") or "unknown"
        return f"{super().title()}, driver {driver}, {torch.cuda.get_allocator_backend()} allocator"

    def process(self) -> int | None:
        listed = _ask_nvml("nvmlDeviceGetComputeRunningProcesses", self._uuid()) or []
        sizes: dict[int, int | None] = {each.pid: each.usedGpuMemory for each in listed}
        # In a container the pids are the host's, but a process that is alone on the GPU must be this one.
        return sizes.popitem()[1] if len(sizes) == 1 else sizes.get(os.getpid())

    def free_and_total(self) -> tuple[int, int] | None:
        figures, memory = super().free_and_total(), _ask_nvml("nvmlDeviceGetMemoryInfo", self._uuid())
        # The Windows driver tells CUDA what it could get by evicting other processes.
        if figures and memory and (sys.platform == "win32" or "microsoft" in platform.release().lower()):
            return min(figures[0], memory.free), figures[1]
        return figures

    def has_room(self, nbytes: int) -> bool:
        """NVML is asked first, since even a context could take what another process is about to need."""
        memory = _ask_nvml("nvmlDeviceGetMemoryInfo", self._uuid())
        return (memory is None or memory.free >= nbytes + _CONTEXT) and super().has_room(nbytes)

    def _uuid(self) -> str:
        return f"GPU-{getattr(torch.cuda.get_device_properties(self.name), 'uuid', '')}"


def _ask_nvml(function: str, uuid: str = "") -> Any:
    with contextlib.suppress(Exception):  # The bindings, the driver or the function may each be missing.
        import pynvml

        pynvml.nvmlInit()
        return getattr(pynvml, function)(*([pynvml.nvmlDeviceGetHandleByUUID(uuid)] if uuid else []))
    return None


class MpsMeter(Meter):
    slack = 8 * MIB  # The driver's figure includes buffers of Metal's own.

    def title(self) -> str:
        return "Apple's GPU"

    def allocated(self) -> int:
        torch.mps.synchronize()
        return torch.mps.current_allocated_memory()

    def reserved(self) -> int:
        torch.mps.synchronize()
        return torch.mps.driver_allocated_memory()

    def process(self) -> int:
        return self.reserved()

    def free_and_total(self) -> None:
        return None

    def has_room(self, nbytes: int) -> bool:
        return psutil.virtual_memory().available >= nbytes + _HEAP_OF_MPS

    def set_a_cap(self) -> None:
        """Metal has one for a single buffer."""


class RamMeter(Meter):
    """No allocator counts tensors in RAM on every system, so weak references tell which are alive."""

    counter, total_counter, driver, free_counter = "weak references", "system", "system", "system"
    parks_on_disk = True
    slack = 12 * MIB  # A report itself moves the resident size by several MiB.

    def __init__(self) -> None:
        super().__init__("cpu")
        self._storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def title(self) -> str:
        return ""

    def watch(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        self._storages[id(storage)] = storage
        return tensor

    def allocated(self) -> int:
        return sum(each.nbytes() for each in self._storages.values())

    def level(self) -> int:
        return self.process()

    def reserved(self) -> int:
        return self.process()

    def process(self) -> int:
        return _footprint() if sys.platform == "darwin" else psutil.Process().memory_info().rss

    def free_and_total(self) -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.available, memory.total

    def fill_cache(self, nbytes: int) -> object:
        # malloc keeps pieces this small, and the last one stops it from giving the others back by itself.
        return [bytearray(b"x") * 2**15 for _ in range(nbytes // 2**15)][-1]

    def fragment(self, nbytes: int) -> tuple[object, int]:
        kept = [b"%400d" % number for number in range(nbytes // sys.getsizeof(bytes(400)))][::500]
        return kept, sum(map(sys.getsizeof, kept))


def _footprint() -> int:
    """What Activity Monitor shows, and `top` under MEM."""
    command = ["/usr/bin/top", "-l", "1", "-s", "0", "-pid", str(os.getpid()), "-stats", "mem"]
    number, unit = re.findall(r"^(\d+)([KMG])", subprocess.check_output(command, text=True), re.M)[-1]
    return int(int(number) * 1024 ** " KMG".index(unit))


def every_device() -> Iterator[Meter]:
    """RAM comes first, while no accelerator has started."""
    yield RamMeter()
    yield from (CudaMeter(f"cuda:{index}") for index in range(torch.cuda.device_count()))
    yield from (Meter(f"xpu:{index}") for index in range(torch.xpu.device_count()))
    if torch.backends.mps.is_available():
        yield MpsMeter("mps:0")


def has_started_a_gpu() -> bool:
    return bool(torch.cuda.is_initialized() or torch.xpu.is_initialized())
