"""nbmem against PyTorch's real caching allocator."""

from types import SimpleNamespace

import pytest
import torch

from nbmem.devices.cuda import settings
from support.kernel import MIB

CHURN = """
import random
chance, held, wrong, cached = random.Random(0), [], [], []
torch.ones(8, 8, device='cuda') @ torch.ones(8, 8, device='cuda')
for trial in range(25):
    sizes = (int(2 ** chance.uniform(6, 26.5)) for _ in range(12))
    held += [torch.empty(size, dtype=torch.uint8, device='cuda') for size in sizes]
    held = [tensor for tensor in held if chance.random() < 0.5]
    device, reserved, allocated = gpu(), torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    cached.append(emptied())
    in_blocks = device['live'] + device['workspace'] + device['unattributed']
    found = parts(device), device['cached'], in_blocks, device['unattributed']
    if found != (reserved, cached[-1], allocated, 0):
        wrong.append((device, reserved, cached[-1]))
"""


LARGE_PAGES = "expandable_segments:True,large_segment_size_mb:32"


@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "max_split_size_mb:32", LARGE_PAGES])
def test_the_parts_add_up_and_cached_is_what_empty_cache_returns(start, settings):
    if settings == LARGE_PAGES and torch.__version__ < "2.12":
        pytest.skip("This torch may not have that setting.")
    kernel = start(PYTORCH_CUDA_ALLOC_CONF=settings)
    kernel.run(CHURN)
    assert (
        kernel.value("torch.cuda.memory._snapshot()['allocator_settings']['PYTORCH_CUDA_ALLOC_CONF']")
        == settings
    )
    assert kernel.value("wrong") == []
    assert sum(map(bool, kernel.value("cached"))) > 15
    result = kernel.value("nbmem.cleanup('held', undo=False).to_dict()")
    assert result["predicted_returned"]["cuda:0"] == result["returned"]["cuda:0"] > 0


def test_what_a_batch_of_tensors_gives_back_is_predicted(notebook):
    notebook.run("rows = [torch.empty(2**14, device='cuda') for _ in range(3000)]")
    reserved = notebook.value("torch.cuda.memory_reserved()")
    predicted = notebook.value("nbmem.cleanup('rows', undo=False).predicted_returned['cuda:0']")
    assert predicted == reserved - notebook.value("torch.cuda.memory_reserved()") > 180 * MIB


def test_cache_is_not_a_leak(notebook):
    (line,) = notebook.run("%%memtrack\nmib(200);").text.splitlines()
    assert line.startswith("cuda:0 +0 B, peak +200 MiB") and line.endswith("is only cache")
    assert notebook.accusations() == []
    result = notebook.value("nbmem.cleanup().to_dict()")
    assert (result["freed"]["cuda:0"], result["returned"]["cuda:0"]) == (0, 200 * MIB)
    assert notebook.value("torch.cuda.memory_reserved()") == 0


def test_fragmentation_names_what_pins_it(notebook):
    notebook.cells("mib(200);", "pins = {'small': mib(2)}")
    (finding,) = (each for each in notebook.report()["findings"] if each["device"] == "cuda:0")
    assert (finding["kind"], finding["verdict"], finding["bytes"]) == ("fragmentation", "cache", 198 * MIB)
    assert finding["paths"] == ["pins['small']"]
    assert "no automatic fix" in notebook.run("%memreport\n%memclean 1", raises=True).error


def test_fragmentation_counts_every_mostly_empty_segment(notebook):
    notebook.run("scores = [mib(2) for _ in range(100)][::10]; torch.cuda.empty_cache()")
    (finding,) = (each for each in notebook.report()["findings"] if each["device"] == "cuda:0")
    stuck = notebook.value("torch.cuda.memory_reserved() - torch.cuda.memory_allocated()")
    assert finding["bytes"] == stuck == 180 * MIB
    assert "10 mostly empty segments" in finding["summary"]


def test_workspaces_raw_blocks_and_dlpack_views(start):
    kernel = start(TORCH_CUBLAS_WORKSPACE_CACHE="1")  # torch 2.16 keeps workspaces only when asked to
    kernel.run("""
        raw = torch.cuda.caching_allocator_alloc(30 * 2**20)
        view = torch.from_dlpack(mib(20)[1000:])
        torch.ones(64, 64, device='cuda').mm(torch.ones(64, 64, device='cuda'));
    """)
    device, allocated = kernel.value("gpu(), torch.cuda.memory_allocated()")
    assert (device["live"], device["unattributed"]) == (20 * MIB, 30 * MIB)
    assert device["workspace"] == allocated - 50 * MIB > 0


@pytest.mark.parametrize(
    ("variable", "value", "mib"), [("CUBLAS_WORKSPACE_CONFIG", ":4096:3", 12), ("CUDASIM_SM", "120", 32)]
)
def test_the_workspace_where_torch_does_not_tell_its_size(simulate, variable, value, mib):
    if variable == "CUDASIM_SM" and torch.__version__ < "2.14":
        pytest.skip("This torch may give the smaller workspace to that GPU.")
    kernel = simulate(TORCH_CUBLAS_WORKSPACE_CACHE="1", **{variable: value})
    kernel.run("""
        torch.ones(64, 64, device='cuda').mm(torch.ones(64, 64, device='cuda'))
        vars(torch._C).pop('_cuda_getCublasWorkspaceSize', None);
    """)
    assert kernel.value("gpu()['workspace'], gpu()['unattributed']") == [mib * MIB, 0]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Older versions count pinned memory differently.")
def test_the_pinned_cache(notebook):
    ram = "nbmem.report().devices['cpu'].pinned_cache"
    notebook.run("mib(1); x = torch.empty(2**24, pin_memory=True)")
    assert notebook.value(ram) is None
    notebook.run("del x")
    assert notebook.value(ram) == 64 * MIB and "64 MiB pinned cache" in notebook.run("%memreport").text
    assert notebook.value("nbmem.cleanup().returned['cpu']") > 60 * MIB and notebook.value(ram) is None


def test_a_reset_of_the_peak_makes_it_a_lower_bound(notebook):
    def peak_of(code):
        notebook.cells("mib(1); torch.cuda.reset_peak_memory_stats()", code)
        cell = notebook.value("nbmem.cells()[-1].to_dict()")
        return cell["peak"]["cuda:0"] / MIB, "cuda:0" in cell["peak_at_least"]

    assert peak_of("mib(150); torch.cuda.reset_peak_memory_stats(); mib(120);") in [(120, True), (150, True)]
    assert peak_of("%%memtrack\nmib(150); torch.cuda.reset_peak_memory_stats(); mib(120);") == (150, False)
    # This reset is hidden, as a library's would be. Two more samples are taken before and after it.
    notebook.run("""
        import threading
        from nbmem.session import session
        def wait():
            sampled = threading.Semaphore(0)
            session.tracker.sample = sampled.release
            sampled.acquire(), sampled.acquire()
            del session.tracker.sample
        reset = torch.cuda.reset_peak_memory_stats
    """)
    assert peak_of("mib(150); wait(); reset(); wait(); mib(120);") == (150, True)


def test_a_graphs_pool_is_cache_only_once_the_graph_is_gone(start):
    kernel = start()
    kernel.run("graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph):\n    mib(100)")
    kernel.run("del torch._C._CUDAGraph, torch._C._MemPool")  # nbmem needs neither name.
    device, reserved = kernel.value("gpu(), torch.cuda.memory_reserved()")
    assert device["workspace"] >= device["private_pools"] >= 100 * MIB > 10 * device["fragmented"]
    assert kernel.value("parts(gpu())") == reserved and "graph pools" in kernel.run("%memreport").text
    assert kernel.value("gpu()['cached'] == emptied()")
    kernel.run("del graph")
    cached, returned = kernel.value("gpu()['cached'], emptied()")
    assert cached == returned >= 100 * MIB


def test_peaks_are_exact_and_the_users_counters_are_left_alone(notebook):
    notebook.cells(
        "torch.cuda.reset_peak_memory_stats(); mib(300);", "%%memtrack\nkept = mib(20); mib(100);", "mib(40);"
    )
    notebook.run("%memreport\n%memclean")
    record, tracked, untracked = notebook.value("nbmem.cells().to_dict()['cells']")[-4:-1]
    assert record["peak"]["cuda:0"] == 300 * MIB
    assert (tracked["change"]["cuda:0"], tracked["peak"]["cuda:0"]) == (20 * MIB, 120 * MIB)
    assert ["cuda:0" in cell["peak_at_least"] for cell in (record, tracked, untracked)] == [
        False,
        False,
        True,
    ]
    assert notebook.value("torch.cuda.max_memory_allocated(), torch._C._cuda_isHistoryEnabled()") == [
        300 * MIB,
        False,
    ]


@pytest.mark.parametrize("first_line", ["", "%%memtrack\n"], ids=["before", "inside"])
def test_the_users_own_recording_goes_on(notebook, first_line):
    notebook.cells(
        f"{first_line}mib(1); torch.cuda.memory._record_memory_history(stacks='python')",
        "%%memtrack\nx = mib(30)",
    )
    notebook.run(
        "mib(50); torch.cuda.memory._dump_snapshot('dump.pickle'); "
        "torch.cuda.memory._record_memory_history(None)"
    )
    from_file, live = notebook.value("nbmem.read_snapshot('dump.pickle').to_dict(), gpu()")
    for name in ("live", "cached", "fragmented", "workspace", "unattributed"):
        assert from_file["devices"]["cuda:0"][name] == live[name]
    assert from_file["holders"][0]["name"].endswith("in mib")


def test_undo_returns_to_the_same_device(notebook):
    notebook.run("values = torch.rand(5 * 2**20); x = values.cuda()")
    notebook.run("%memclean x")
    assert notebook.value("torch.cuda.memory_reserved()") == 0
    notebook.cells("%memundo", "assert x.is_cuda and torch.equal(x.cpu(), values)")


def test_optimizer_state_left_on_the_gpu(notebook):
    notebook.run("""
        model = nn.Linear(1024, 1024, bias=False).cuda()
        opt = torch.optim.Adam(model.parameters())
        model(torch.ones(1, 1024, device='cuda')).sum().backward()
        opt.step()
        model.cpu();
    """)
    (finding,) = notebook.accusations()
    assert (finding["kind"], finding["device"], finding["bytes"]) == ("optimizer-state", "cuda:0", 8 * MIB)
    result = notebook.value(f"nbmem.cleanup(nbmem.report().findings[{finding['number'] - 1}]).to_dict()")
    assert result["predicted"] == result["freed"] == {"cpu": -8 * MIB, "cuda:0": 8 * MIB}
    notebook.run("assert gpu()['live'] == 0; opt.step()")


@pytest.mark.parametrize(
    ("gpu", "variable", "mib"),
    [("gfx90a", "", 32), ("gfx942:sramecc+", "", 128), ("gfx942", "HIPBLAS", 8), ("gfx90a", "ROCBLAS", 8)],
)
def test_the_workspace_that_rocms_source_gives(monkeypatch, gpu, variable, mib):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.delattr(torch._C, "_cuda_getCublasWorkspaceSize", raising=False)
    monkeypatch.delattr(torch._C, "_cuda_getCublasLtWorkspaceSize", raising=False)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=9, gcnArchName=gpu)
    )
    monkeypatch.setenv(f"{variable}_WORKSPACE_CONFIG", ":4096:2")
    assert settings.workspace_sizes(torch, 0) == {mib * MIB}
