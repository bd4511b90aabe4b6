"""What nvidia-smi shows: each process's part of each GPU. NVML needs no CUDA context, and no torch.

Its indices ignore CUDA_VISIBLE_DEVICES, so GPUs are told apart by UUID. In a container, its pids are the
host's.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from nbmem import thresholds
from nbmem.devices import Share
from nbmem.devices.cuda import settings
from nbmem.devices.host import process

Sizes = dict[int, int | None]  # by pid


class DriverView(NamedTuple):
    own: int | None = None
    others: int | None = None
    reason: str = ""  # why a figure is None


class _Unavailable(Exception):
    pass


@contextlib.contextmanager
def _started() -> Iterator[Any]:
    try:
        import pynvml
    except ImportError:
        raise _Unavailable("NVML's bindings are missing (pip install nvidia-ml-py)") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise _Unavailable(f"NVML did not start ({error})") from None
    try:
        yield pynvml
    except pynvml.NVMLError as error:
        raise _Unavailable(f"NVML refused to list this GPU's processes ({error})") from None
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def read_driver(uuid: str, reserved: int) -> DriverView:
    """This process's and everybody else's use of a GPU on which PyTorch has `reserved` bytes."""
    if settings.is_rocm():
        return DriverView(reason="PyTorch does not tell an AMD GPU's memory by process")
    if not uuid:
        return DriverView(reason="this PyTorch does not tell which physical GPU it uses")
    try:
        with _started() as pynvml:
            return _query(pynvml, uuid, reserved)
    except _Unavailable as error:
        return DriverView(reason=str(error))


def unclaimed(uuid: str) -> int | None:
    """What no process has of a GPU. NVML tells that even where it hides sizes by process."""
    with contextlib.suppress(_Unavailable), _started() as pynvml:
        total, used = _total_and_used(pynvml, _handle(pynvml, uuid))
        return None if total is None or used is None else max(0, total - used)
    return None


def _handle(pynvml: Any, uuid: str) -> Any:
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def _query(pynvml: Any, uuid: str, reserved: int) -> DriverView:
    handle = _handle(pynvml, uuid)
    sizes = {each.pid: each.usedGpuMemory for each in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    if not sizes or None in sizes.values():
        return DriverView(reason="the driver hides memory by process (usual on Windows, WSL and containers)")
    if (pid := _own_pid(sizes, reserved)) is None:
        return DriverView(reason="NVML lists pids from outside this container, and several could be this one")
    _, used = _total_and_used(pynvml, handle)
    return DriverView(sizes[pid], max(0, (used or sum(sizes.values())) - sizes[pid]))


def _own_pid(sizes: Sizes, reserved: int) -> int | None:
    """With the host's pids, this process is known only if no other is as large."""
    candidates = [pid for pid, used in sizes.items() if used is None or used >= reserved]
    if os.getpid() in candidates:
        return os.getpid()
    return candidates[0] if len(candidates) == 1 else None


def _total_and_used(pynvml: Any, handle: Any) -> tuple[int | None, int | None]:
    try:
        # Version 2 leaves out the driver's own reserve, and covers processes that are not listed.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:
        return None, None
    return memory.total - memory.reserved, memory.used


def shares(names: Mapping[str, str] | None, reserved: Mapping[str, int]) -> list[Share]:
    """Both arguments are by UUID. `names` is None until PyTorch has chosen its GPUs.

    A GPU that nobody uses has one share, with no pid and no bytes.
    """
    found: list[Share] = []
    with contextlib.suppress(_Unavailable), _started() as pynvml:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
        uuids = [pynvml.nvmlDeviceGetUUID(each).removeprefix("GPU-") for each in handles]
        names = _names_to_come(uuids) if names is None else names
        for index, (handle, uuid) in enumerate(zip(handles, uuids, strict=True)):
            name = names.get(uuid, f"gpu:{index}")
            found += _shares_of(pynvml, handle, name, uuid, reserved.get(uuid))
    return found


def _shares_of(pynvml: Any, handle: Any, name: str, uuid: str, reserved: int | None) -> Iterator[Share]:
    sizes: Sizes = {}
    for query in (pynvml.nvmlDeviceGetGraphicsRunningProcesses, pynvml.nvmlDeviceGetComputeRunningProcesses):
        with contextlib.suppress(pynvml.NVMLError):
            sizes.update((each.pid, each.usedGpuMemory) for each in query(handle))
    total, used = _total_and_used(pynvml, handle)
    own = None if reserved is None else _own_pid(sizes, reserved)
    are_local = reserved is None or own == os.getpid()
    for pid, nbytes in sizes.items():
        is_local = pid == own or (are_local and _may_use_a_gpu(pid))
        yield Share(name, uuid, total, os.getpid() if pid == own else pid, nbytes, is_local)
    # With sizes hidden, the rest includes those of the processes that are listed.
    rest = None if used is None else max(0, used - sum(filter(None, sizes.values())))
    if not sizes or (rest and rest >= thresholds.NOTICEABLE_NEIGHBOR):
        yield Share(name, uuid, total, None, rest)


def _may_use_a_gpu(pid: int) -> bool:
    """False if it is a process of the user's that only happens to have the number of one on the host."""
    if sys.platform != "linux" or not process.is_users(pid):
        return True
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        return any(b"libcuda" in line or b"nvidia" in line for line in maps)
    return False


def _names_to_come(uuids: list[str]) -> dict[str, str]:
    """CUDA takes the entries of CUDA_VISIBLE_DEVICES, up to the first that names no GPU."""
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(uuids))))).split(",")
    names: dict[str, str] = {}
    for entry in map(str.strip, entries):
        matches = [
            uuid
            for index, uuid in enumerate(uuids)
            if entry == str(index) or (entry.startswith("GPU-") and f"GPU-{uuid}".startswith(entry))
        ]
        if len(matches) != 1:
            break
        names[matches[0]] = f"cuda:{len(names)}"
    return names
