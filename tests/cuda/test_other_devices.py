"""The backends for MPS and XPU, on a stand-in for their counters. See support/stand_ins.py."""

import pytest

from support.kernel import MIB

MPS_ERROR = (
    "MPS backend out of memory (MPS allocated: {} MiB, other allocations: {} MiB, max allowed: 1020.00 MiB). "
    "Tried to allocate 300.00 MiB on private pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper "
    "limit for memory allocations (may cause system failure)."
)
TRAINING = """
model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 8)).cuda()
optimizer = torch.optim.SGD(model.parameters())
def step(n): model(torch.randn(n, 512, device='cuda')).sum().backward(); optimizer.step()
"""


@pytest.fixture
def mps(simulate):
    kernel = simulate()
    kernel.run("import stand_ins; stand_ins.as_mps()")
    return kernel


def test_mps_is_left_alone_until_a_tensor_is_on_it_and_then_is_a_device(mps):
    mps.cells("%%memtrack\nx = torch.ones(2**20)", "%memreport\n%memclean\n%memtop")
    mps.run("def step(n): torch.ones(n, 100)\nnbmem.fit(step);")
    assert mps.value("stand_ins.calls") == [] and list(mps.report()["devices"]) == ["cpu"]

    mps.cells("kept = mib(100)", "gone = mib(200); more = mib(40); del gone")
    first, second = mps.value("[cell.to_dict() for cell in nbmem.cells()[-2:]]")
    assert first["change"]["cuda:0"] == 100 * MIB and "cuda:0" in first["peak_at_least"]
    assert second["change"]["cuda:0"] == 40 * MIB and "cuda:0" in second["peak_at_least"]
    report = mps.report()
    sizes = {name: nbytes / MIB for name, nbytes in report["devices"]["cuda:0"].items() if nbytes}
    assert sizes == {"limit": 600, "used": 340, "live": 140, "cached": 200, "free": 260}
    assert report["devices"]["cpu"]["accelerators"] == 340 * MIB
    (finding,) = (each for each in report["findings"] if each["device"] == "cuda:0")
    assert (finding["verdict"], finding["fix"]) == ("cache", "import torch; torch.mps.empty_cache()")
    assert mps.value("nbmem.cleanup().returned['cuda:0'], torch.cuda.memory_reserved()") == [
        200 * MIB,
        140 * MIB,
    ]

    mps.cells("kept", "del kept")
    assert [(each["verdict"], each["bytes"]) for each in mps.accusations()] == [("leak", 100 * MIB)]
    mps.run("emptied(); os.environ['PYTORCH_MPS_HIGH_WATERMARK_RATIO'] = '0.5'")
    assert mps.value("gpu()['free']") == 160 * MIB

    mps.run("def fail(): raise RuntimeError('no')\ntorch._C._mps_recommendedMaxMemory = fail")
    assert mps.value("gpu()['limit'], gpu()['free'], gpu()['used']") == [None, None, 140 * MIB]
    mps.run("torch._C._mps_driverAllocatedMemory = torch._C._mps_emptyCache = fail")
    assert mps.value("gpu()['used'], gpu()['live']") == [None, 140 * MIB]
    assert "MPS cache could not be emptied" in mps.run("%memclean").text


def test_its_errors_are_explained(mps):
    def explained(message):
        return mps.run(f"raise RuntimeError({message!r})", raises=True).text

    assert "larger than Metal allows for a single buffer" in explained("Invalid buffer size: 14.50 GiB")
    mps.run("spare = mib(800)")
    text = explained(MPS_ERROR.format(800, 20))
    assert "A request for 300 MiB failed.\n`spare` holds 800 MiB" in text and "100 MiB short" in text
    mps.run("del spare")
    assert "Not tensors: Metal has 900 MiB" in explained(MPS_ERROR.format(20, 900))


def test_a_batch_is_fitted_to_what_metal_recommends(mps):
    mps.cells(TRAINING, "before = torch.cuda.get_rng_state(); fit = nbmem.fit(step)")
    mps.run("assert fit.device == 'cuda:0' and torch.equal(before, torch.cuda.get_rng_state())")
    mps.run("torch.cuda.reset_peak_memory_stats(); step(fit.batch_size); step(fit.batch_size)")
    assert 0.75 < mps.value("torch.cuda.max_memory_allocated() / stand_ins.RECOMMENDED") < 1


def test_a_fit_is_the_first_to_see_mps_and_keeps_its_random_state(mps):
    mps.run(f"""%unload_ext nbmem{TRAINING}before = torch.cuda.get_rng_state(); nbmem.fit(step);""")
    mps.run("assert torch.equal(before, torch.cuda.get_rng_state())")


def test_a_heap_that_one_tensor_keeps_is_room_and_is_not_offered_twice(mps):
    def caches():
        return [each["bytes"] / MIB for each in mps.report()["findings"] if each["kind"] == "device-cache"]

    mps.cells("mib(400); kept = mib(16)", "%memclean")
    assert mps.value("torch.cuda.memory_reserved()") == 400 * MIB and caches() == []
    mps.run("def step(n): torch.ones(n, 2**18, device='cuda')")
    assert mps.value("nbmem.fit(step).room") == 600 * MIB
    mps.run("mib(500);")
    assert caches() == [500]


def test_memfit_refuses_an_unknown_device_at_its_first_operator(mps):
    mps.cells(TRAINING, "del stand_ins.registry.BACKENDS[1]")
    cell = """
        %%memfit n
        os.environ['GOT'] = 'started'
        try: step(n)
        except Exception: pass
        os.environ['GOT'] = 'on'
    """
    assert "cannot tell how much room cuda:0 has" in mps.run(cell, raises=True).error
    assert mps.value("os.environ['GOT']") == "started"


def test_an_xpu_gets_what_the_counters_give(simulate):
    kernel = simulate(CUDASIM_DEVICES="2", CUDASIM_CAPACITY_MIB="2048", CUDASIM_FOREIGN_MIB="500")
    kernel.cells("import stand_ins; stand_ins.as_xpu()", "kept = mib(100); mib(200);")
    cell = kernel.value("nbmem.cells()[-1].to_dict()")
    assert cell["peak"]["cuda:0"] == 300 * MIB and "cuda:0" not in cell["peak_at_least"]
    sizes = {name: nbytes / MIB for name, nbytes in kernel.value("gpu()").items() if nbytes}
    assert sizes == {"limit": 2048, "used": 300, "live": 100, "cached": 200, "outside": 800, "free": 948}
    assert kernel.value("nbmem.cleanup().returned['cuda:0'], sim.cudasim_has_context(1)") == [200 * MIB, 0]
