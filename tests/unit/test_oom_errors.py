"""Which errors are about memory. The words are those in the source of PyTorch, Triton and cuDNN."""

import pytest

from nbmem.devices import registry
from nbmem.devices.mps import Mps
from nbmem.wording import GIB, MIB

FIGURES = (
    "out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 16.00 GiB of which 512.00 MiB "
    "is free. Of the allocated memory 14.00 GiB is allocated by PyTorch, and 20.00 MiB is reserved by "
    "PyTorch but unallocated."
)
WORKER = "DataLoader worker (pid 77) is killed by signal: "


@pytest.fixture(autouse=True)
def leave_mps_unused(monkeypatch):
    monkeypatch.setattr(Mps, "note_in_use", lambda self, name: None)


def parse(text):
    return registry.failed_allocation(RuntimeError(text))


@pytest.mark.parametrize(("start", "device"), [("CUDA", "cuda:1"), ("HIP", "cuda:1"), ("XPU", "xpu:1")])
def test_an_allocators_figures(start, device):
    assert parse(f"{start} {FIGURES}")[:5] == (device, 2 * GIB, 512 * MIB, 14 * GIB, 20 * MIB)


@pytest.mark.parametrize("unit", ["GiB", "GB"])
def test_the_figures_of_mps(unit):
    start = f"MPS backend out of memory (MPS allocated: 8.00 {unit}, other allocations: 1.00 {unit}"
    end = f"). Tried to allocate 2.00 {unit} on private pool."
    found = parse(f"{start}, max allowed: 10.00 {unit}{end}")
    assert (*found[:4], found.cap) == ("mps:0", 2 * GIB, GIB, 8 * GIB, 10 * GIB)
    assert parse(start + end)[:4] == ("mps:0", 2 * GIB, None, 8 * GIB)
    assert parse(f"Invalid buffer size: 14.50 {unit}")[:2] == ("mps:0", 14.5 * GIB)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", "cuda:0"),
        ("HIP error: out of memory", "cuda:0"),
        ("CUDA driver error: out of memory", "cuda:0"),
        ("Triton Error [CUDA]: out of memory", "cuda:0"),
        ("Triton Error [HIP]:  Code: 2, Messsage: out of memory", "cuda:0"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "cuda:0"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "cuda:0"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "cpu"),
        ("level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", "xpu:0"),
        ("bad allocation", "cpu"),
        ("Caught RuntimeError in DataLoader worker process 0.\nRuntimeError: bad allocation\n", "cpu"),
        ("Couldn't map view of shared file <torch_1_2_0>, error code: <1455>", "cpu"),
        ("unable to allocate shared memory(shm) for file </torch_1_2_0>: Success (0)", "shared-memory"),
        ("Couldn't open shared file mapping: <torch_1_2_0>, error code: <1455>", "cpu"),
        (f"{WORKER}Killed. ", "worker-killed"),
        (f"{WORKER}Killed: 9. ", "worker-killed"),
        (f"{WORKER}Bus error. It is possible that dataloader's workers are out of", "shared-memory"),
        ("unable to write to file </torch_1_2_0>: No space left on device (28)", "shared-memory"),
        (
            "unable to allocate shared memory(shm) for file </torch_1_2_0>: No space left on device",
            "shared-memory",
        ),
        (f"{WORKER}Segmentation fault. ", None),
        ("unable to write to file </data/model.pt>: No space left on device (28)", None),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376.", None),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", None),
        ("a bad allocation of seats", None),
    ],
)
def test_other_words(text, expected):
    found = parse(text)
    assert (found and (found.cause.name if found.cause else found.device)) == expected
