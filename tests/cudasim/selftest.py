"""Checks the rig against the real PyTorch and pynvml:  ./run python -m pytest selftest.py"""

import ctypes
import functools
import gc
import os
import signal
import subprocess
import sys
import tempfile
import traceback

import pynvml
import pytest
import torch
from torch import cuda, nn

if not os.environ.get("CUDASIM"):
    raise RuntimeError("start these tests through the `run` script")

MIB = 2**20
CONTEXT = 300 * MIB
WORKSPACE = 8 * MIB + 128 * 1024  # PyTorch's cuBLAS workspace at compute capability 8.0
sim = ctypes.CDLL(None)


def machine(**knobs):
    """Runs the test in a forked child, which gets fresh GPUs: this process never touches CUDA."""

    def decorate(test):
        @functools.wraps(test)
        def forked(*args, **kwargs):
            with tempfile.TemporaryFile("w+") as report:
                pid = os.fork()
                if pid == 0:
                    try:
                        os.environ.update({name: str(value) for name, value in knobs.items()})
                        test(*args, **kwargs)
                        os._exit(0)
                    except BaseException:
                        traceback.print_exc(file=report)
                        report.flush()
                    finally:
                        os._exit(1)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                report.seek(0)
                if status:
                    pytest.fail(report.read() or f"exit status {status}", pytrace=False)

        return forked

    return decorate


def block(mib, device="cuda"):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=device)


def nvml(index=0):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(index)


def processes(index=0):
    return {p.pid: p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(nvml(index))}


def live_blocks():
    return [b for s in cuda.memory_snapshot() for b in s["blocks"] if b["state"] == "active_allocated"]


def rss():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def train_step(model, optimizer, batch, autocast=None):
    with torch.autocast("cuda", dtype=autocast, enabled=autocast is not None):
        output = model(batch)
        loss = (output[0] if isinstance(output, tuple) else output).float().mean()
    loss.backward()
    optimizer.step()
    assert isinstance(loss.item(), float)


# Data


@machine(CUDASIM_DEVICES=2)
def test_copies_preserve_data():
    data = torch.randn(300, 1000)
    assert cuda.is_available()
    assert torch.equal(data.cuda().clone().to("cuda:1").cpu(), data)
    sparse = torch.zeros(MIB, device="cuda")
    sparse[500_000:500_003] = torch.tensor([1.0, 2.0, 3.0])
    assert sparse.clone().cpu().nonzero().flatten().tolist() == [500_000, 500_001, 500_002]


@machine()
def test_stale_blocks_do_not_leak_into_fills_or_counts():
    stale = [torch.full((128,), 3.3).cuda() for _ in range(200)]
    del stale
    assert torch.zeros(3, device="cuda").tolist() == [0, 0, 0]
    assert torch.full((2,), 1.5, dtype=torch.half, device="cuda").tolist() == [1.5, 1.5]
    assert torch.randn(4 * MIB, device="cuda").nonzero().numel() == 0
    assert torch.randn(100, device="cuda").unique().numel() == 0
    assert "cuda:0" in repr(torch.randn(100, 100, device="cuda"))


@machine()
def test_device_memory_is_not_resident():
    source = torch.ones(64 * MIB, dtype=torch.uint8)
    block(1)
    before = rss()
    held = [source.cuda(), torch.ones(2**30, device="cuda").clone()]
    assert cuda.memory_allocated() == sum(t.nbytes for t in held)
    assert rss() - before < 32 * MIB


def test_host_cannot_read_a_device_pointer():
    script = """if True:
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        pointer = ctypes.c_void_p()
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(512)) == 0
        ctypes.string_at(pointer, 1)"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGSEGV


# The caching allocator


@machine()
def test_freed_memory_is_cached_until_empty_cache():
    tensor = block(100)
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (100 * MIB, 100 * MIB)
    del tensor
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (0, 100 * MIB)
    free, total = cuda.mem_get_info()
    assert total - free == CONTEXT + 100 * MIB
    cuda.empty_cache()
    assert cuda.mem_get_info()[0] - free == 100 * MIB
    assert cuda.max_memory_allocated() == 100 * MIB
    cuda.reset_peak_memory_stats()
    assert cuda.max_memory_allocated() == 0


@machine()
def test_a_small_tensor_pins_a_large_segment():
    block(200)
    tensor = block(2)
    cuda.empty_cache()
    assert cuda.memory_stats()["inactive_split_bytes.all.current"] == 198 * MIB
    assert [b["address"] for b in live_blocks()] == [tensor.untyped_storage().data_ptr()]


@machine(CUDASIM_CAPACITY_MIB=1024, CUDASIM_FOREIGN_MIB=200)
def test_out_of_memory():
    observed = []
    tensor = block(500)
    torch._C._cuda_attach_out_of_memory_observer(lambda device, size, *_: observed.append((device, size)))
    with pytest.raises(torch.OutOfMemoryError) as error:
        block(26)
    for part in (
        "allocate 26.00 MiB",
        "24.00 MiB is free",
        "this process has 800.00 MiB",
        "has 200.00 MiB memory",
    ):
        assert part in str(error.value)
    assert observed == [(0, 26 * MIB)]
    del tensor
    block(524)


@machine()
def test_history():
    cuda.memory._record_memory_history(stacks="python")
    tensor = block(30)
    trace = cuda.memory._snapshot()["device_traces"][0]
    assert [event["action"] for event in trace] == ["segment_alloc", "alloc"]
    assert trace[1]["addr"] == tensor.data_ptr()
    assert trace[1]["frames"][0]["name"] == "block"


@machine()
def test_pinned_memory():
    assert torch.ones(3 * MIB, dtype=torch.uint8).pin_memory().is_pinned()
    assert not torch.ones(1).is_pinned()
    cuda.init()
    assert cuda.host_memory_stats()["allocated_bytes.current"] == 4 * MIB
    torch._C._host_emptyCache()
    assert cuda.host_memory_stats()["allocated_bytes.current"] == 0


@machine()
def test_private_pools_survive_empty_cache():
    graph, pool = cuda.CUDAGraph(), cuda.MemPool()
    with cuda.graph(graph):
        block(100)
    graph.replay()
    with cuda.use_mem_pool(pool):
        block(50)
    cuda.empty_cache()
    private = {s["segment_pool_id"]: s["total_size"] for s in cuda.memory_snapshot()}
    assert private == {graph.pool(): 100 * MIB, pool.id: 50 * MIB}
    del graph, pool
    cuda.empty_cache()
    assert cuda.memory_reserved() == 0


@pytest.mark.parametrize("setting, kept", [("expandable_segments:True", 20), ("backend:cudaMallocAsync", 32)])
def test_allocator_settings(setting, kept):
    script = """if True:
        import torch
        torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
        tensor = torch.arange(1 << 19).cuda()
        torch.cuda.empty_cache()
        assert tensor[-1].item() == (1 << 19) - 1
        free, total = torch.cuda.mem_get_info()
        print(torch.cuda.memory_reserved(), total - free)"""
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": setting}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert [int(word) for word in output.split()] == [kept * MIB, kept * MIB + CONTEXT]


# Contexts and NVML


@machine(CUDASIM_DEVICES=2)
def test_contexts_open_on_first_use():
    cuda.is_available(), cuda.get_device_properties(0), cuda.memory_stats(0), cuda.empty_cache(), processes()
    assert [sim.cudasim_has_context(gpu) for gpu in (0, 1)] == [0, 0]
    block(1, "cuda:1")
    assert [sim.cudasim_has_context(gpu) for gpu in (0, 1)] == [0, 1]
    assert not torch._C._cuda_hasPrimaryContext(0)
    cuda.mem_get_info(0)
    assert sim.cudasim_has_context(0)
    assert processes(0) == {os.getpid(): CONTEXT}


@machine(
    CUDASIM_CAPACITY_MIB=4096, CUDASIM_CONTEXT_MIB=400, CUDASIM_FOREIGN_MIB=1000, CUDASIM_RESERVED_MIB=250
)
def test_nvml_agrees_with_cuda():
    block(100)
    free, total = cuda.mem_get_info()
    v1 = pynvml.nvmlDeviceGetMemoryInfo(nvml())
    v2 = pynvml.nvmlDeviceGetMemoryInfo(nvml(), pynvml.nvmlMemory_v2)
    assert (free, total) == (2596 * MIB, 4096 * MIB)
    assert (v1.free, v1.used, v1.total) == (free, 1750 * MIB, 4346 * MIB)
    assert (v2.free, v2.used, v2.reserved) == (free, 1500 * MIB, 250 * MIB)
    assert processes() == {os.getpid(): 500 * MIB, 5_000_000: 1000 * MIB}
    assert pynvml.nvmlDeviceGetName(nvml()) == cuda.get_device_name()
    os.environ["CUDASIM_FOREIGN_MIB"] = "0"
    assert cuda.mem_get_info()[0] == free + 1000 * MIB


@pytest.mark.parametrize("by_uuid", [False, True])
@machine(CUDASIM_DEVICES=3, CUDASIM_CAPACITY_MIB="1024,2048,4096")
def test_visible_devices_remap_cuda_but_not_nvml(by_uuid):
    pynvml.nvmlInit()
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
        pynvml.nvmlDeviceGetUUID(nvml(gpu)) if by_uuid else str(gpu) for gpu in (2, 0)
    )
    block(100)
    properties = cuda.get_device_properties(0)
    assert (cuda.device_count(), pynvml.nvmlDeviceGetCount()) == (2, 3)
    assert properties.total_memory == 4096 * MIB
    assert pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")) == 2
    assert (processes(0), processes(2)) == ({}, {os.getpid(): CONTEXT + 100 * MIB})


@machine(CUDA_VISIBLE_DEVICES="")
def test_no_visible_device():
    assert not cuda.is_available()
    assert processes() == {}


@machine()
def test_nvml_can_hide_things():
    block(100)
    pid, used = os.getpid(), CONTEXT + 100 * MIB
    for view, expected in {"hostpid": {pid + 6_000_000: used}, "nomemory": {pid: None}, "empty": {}}.items():
        os.environ["CUDASIM_NVML_PROCESSES"] = view
        assert processes() == expected
        assert pynvml.nvmlDeviceGetMemoryInfo(nvml()).used == used
    os.environ.update(CUDASIM_NVML_PROCESSES="unsupported", CUDASIM_NVML_NO_MEMORY_INFO="1")
    with pytest.raises(pynvml.NVMLError_NotSupported):
        processes()
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetMemoryInfo(nvml())
    os.environ["CUDASIM_NVML_INIT_ERROR"] = "9"
    with pytest.raises(pynvml.NVMLError_DriverNotLoaded):
        pynvml.nvmlInit()


@machine()
def test_memory_from_outside_pytorch():
    block(20)
    pointer = ctypes.c_void_p()
    assert sim.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(64 * MIB)) == 0
    assert processes()[os.getpid()] - cuda.memory_reserved() == CONTEXT + 64 * MIB
    assert sim.cudaFree(pointer) == 0
    assert processes()[os.getpid()] - cuda.memory_reserved() == CONTEXT


@machine()
def test_device_side_assert():
    tensor = block(30)
    sim.cudasim_set_fault(710)
    with pytest.raises(RuntimeError, match="device-side assert"):
        cuda.mem_get_info()
    assert cuda.memory_allocated() == tensor.nbytes


# Training

MODELS = {
    "linear": lambda: (nn.Linear(256, 256), (8, 256)),
    "conv": lambda: (nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), (4, 3, 32, 32)),
    "transformer": lambda: (nn.TransformerEncoderLayer(64, 4, batch_first=True), (4, 16, 64)),
    "lstm": lambda: (nn.LSTM(8, 16, 2, bidirectional=True, proj_size=4), (4, 4, 8)),
    "resnet18": lambda: (resnet18(), (8, 3, 64, 64)),
}


@pytest.fixture(scope="module")
def warm_imports():
    """Pays once for what each forked child would otherwise import by itself."""
    global resnet18
    resnet18 = pytest.importorskip("torchvision.models").resnet18


@pytest.mark.parametrize("autocast", [None, torch.float16], ids=["fp32", "autocast"])
@pytest.mark.parametrize("name", MODELS)
@machine()
def test_training_is_steady_and_leaves_only_workspaces(warm_imports, name, autocast):
    model, shape = MODELS[name]()
    optimizer = torch.optim.Adam(model.cuda().parameters())
    requested = []
    for _ in range(3):
        optimizer.zero_grad()
        train_step(model, optimizer, torch.randn(shape, device="cuda"), autocast)
        requested.append(cuda.memory_stats()["requested_bytes.all.current"])
    assert requested[1] == requested[2] >= 4 * sum(p.nbytes for p in model.parameters())
    del model, optimizer
    gc.collect()
    assert all(b["requested_size"] == WORKSPACE for b in live_blocks())
    torch._C._cuda_clearCublasWorkspaces()
    cuda.empty_cache()
    assert cuda.memory_reserved() == 0


@machine(CUDASIM_DEVICES=2)
def test_each_device_gets_a_forward_and_a_backward_workspace(warm_imports):
    for device in ("cuda:0", "cuda:1"):
        model = nn.Linear(64, 64).to(device)
        train_step(
            model, torch.optim.SGD(model.parameters(), momentum=0.9), torch.randn(4, 64, device=device)
        )
        del model
        gc.collect()
        assert cuda.memory_allocated(device) == 2 * WORKSPACE


# Jupyter


@machine()
def test_kernel_shows_up_in_a_shared_ledger(tmp_path):
    from jupyter_client.manager import run_kernel

    os.environ["CUDASIM_LEDGER"] = str(tmp_path / "ledger")
    with run_kernel(kernel_name="python3", startup_timeout=120) as kernel:

        def execute(code):
            reply = kernel.execute_interactive(code, timeout=120, output_hook=lambda message: None)
            return reply["content"].get("ename")

        assert execute("import torch; assert torch.cuda.is_available()") is None
        assert processes() == {}
        assert execute("torch.randn(25 << 20, device='cuda')") is None
        assert execute("torch.cuda.empty_cache()") is None
        assert list(processes().values()) == [CONTEXT + 100 * MIB]  # held by Out[...]
        assert execute("torch.empty(1 << 40, device='cuda')") == "OutOfMemoryError"
    assert processes() == {}
