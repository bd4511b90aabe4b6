"""What the driver and NVML can throw at nbmem. These conditions are modelled by cudasim."""

import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from support.gpu import CUDASIM, prepare
from support.kernel import MIB, Kernel

EVERYTHING = "%%memtrack\nnbmem.report(); nbmem.why(mib); nbmem.cleanup();"


@pytest.mark.skipif(version("torch")[:5] != "2.14.", reason="cudasim's own figures are those of torch 2.14")
def test_the_simulator_itself(simulated_environment):
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", str(CUDASIM / "selftest.py")]
    done = subprocess.run(command, env=os.environ | simulated_environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("missing", ["", "_cuda_hasPrimaryContext"])
def test_no_context_is_opened_and_devices_are_matched_by_uuid(simulate, missing):
    kernel = simulate(
        CUDASIM_DEVICES="3", CUDASIM_CAPACITY_MIB="1024,2048,4096", CUDASIM_FOREIGN_MIB="10,20,30"
    )
    kernel.run(f"vars(torch._C).pop({missing!r}, None);")
    contexts = "[sim.cudasim_has_context(index) for index in range(3)]"
    kernel.run(EVERYTHING)
    assert kernel.value(f"{contexts}, torch.cuda.is_initialized()") == [[0, 0, 0], False]
    assert list(kernel.report()["devices"]) == ["cpu"]

    # It is not too late to choose the GPUs, and the second of these is NVML's first.
    kernel.run("os.environ['CUDA_VISIBLE_DEVICES'] = '2,0'; x = torch.empty(25 * 2**20, device='cuda:1')")
    kernel.cells(EVERYTHING, "%memclean x", "%memundo")
    assert kernel.value(contexts) == [1, 0, 0]
    assert list(kernel.report()["devices"]) == ["cpu", "cuda:1"]
    sizes = {name: nbytes / MIB for name, nbytes in kernel.value("gpu(1)").items() if nbytes}
    assert sizes == {
        "limit": 1024,
        "used": 400,
        "free": 614,
        "live": 100,
        "context": 300,
        "other_processes": 10,
    }


def test_what_nvml_hides_is_unknown_with_a_reason(simulate):
    kernel = simulate(CUDASIM_RESERVED_MIB="250")
    kernel.run("x = mib(400); sim.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(64 * 2**20));")

    def seen(**knobs):
        knobs = {f"CUDASIM_{name}": str(value) for name, value in knobs.items()}
        kernel.run(f"os.environ.update({knobs})")
        report, text = kernel.report(), kernel.run("%memreport").text
        kernel.run(f"for name in {list(knobs)}: del os.environ[name]")
        device, reasons = report["devices"]["cuda:0"], report["unknown"].get("cuda:0", {})
        assert device["live"] == 400 * MIB
        taken = 764 + int(knobs.get("CUDASIM_FOREIGN_MIB", 0))
        assert device["free"] == (16384 - taken) * MIB and f"{(16384 - taken) / 1024:.1f} GiB free" in text
        if "used" in reasons:  # The GPU does not look empty for that.
            assert device["outside"] == (taken - 400) * MIB and "outside PyTorch" in text
        assert reasons.keys() == {name for name, nbytes in device.items() if nbytes is None}
        assert all(reason in text for reason in reasons.values())
        return reasons.get("used") or [device[name] / MIB for name in ("used", "context", "other_processes")]

    assert seen(FOREIGN_MIB=1000) == [764, 364, 1000]
    assert seen(FOREIGN_MIB=1000, NVML_NO_MEMORY_INFO=1) == [764, 364, 1000]
    assert seen(NVML_PROCESSES="hostpid") == [764, 364, 0]
    assert seen(NVML_PROCESSES="hostpid", FOREIGN_MIB=100) == [764, 364, 100]
    assert "container" in seen(NVML_PROCESSES="hostpid", FOREIGN_MIB=1000)
    assert "hides" in seen(NVML_PROCESSES="nomemory", FOREIGN_MIB=9000)
    assert "hides" in seen(NVML_PROCESSES="empty")
    assert "refused" in seen(NVML_PROCESSES="unsupported")
    assert "did not start" in seen(NVML_INIT_ERROR=9)
    kernel.run("sys.modules['pynvml'] = None")
    assert "nvidia-ml-py" in seen()
    kernel.run("torch.version.hip = '7.0'")  # Only the label is ROCm's.
    assert "AMD" in seen(FOREIGN_MIB=1000)
    assert "cuda:0: 764 MiB used of 16.0 GiB" in kernel.run("%memtop").text


def test_free_is_what_can_still_be_had(simulate):
    kernel = simulate(CUDASIM_CAPACITY_MIB="2048", CUDASIM_FOREIGN_MIB="600")
    for fraction, expected in ((1.0, 1048), (0.25, 412)):
        kernel.run(f"x = mib(100); emptied(); torch.cuda.set_per_process_memory_fraction({fraction})")
        assert kernel.value("gpu()['free'], nbmem.devices.registry.room('cuda:0')") == [expected * MIB] * 2
        kernel.run(f"mib({expected + 2})", raises=True)
        kernel.run(f"mib({expected}); del x; emptied();")


def test_advice_and_the_spill_under_the_windows_driver(simulate):
    """Only the system's name is WSL's, and the spill is cudasim's model of it."""
    kernel = simulate(CUDASIM_CAPACITY_MIB="1024", CUDASIM_SPILL="1")

    def findings():
        return {each["kind"]: each for each in kernel.report()["findings"] if each["device"] == "cuda:0"}

    kernel.cells("mib(200);", "pin = mib(2); x = mib(520)")
    assert findings().keys() == {"fragmentation"} and "expandable" in findings()["fragmentation"]["advice"]
    kernel.run("import platform; platform.release = lambda: '5.15.167.4-microsoft-standard-WSL2'")
    found = findings()
    assert "expandable" not in found["fragmentation"]["advice"]
    assert found["spill"]["verdict"] == "suspect" and "likely" in found["spill"]["summary"]
    text = kernel.run("%memreport").text
    assert text.startswith("No leaks found; cuda:0 has likely spilled into RAM") and "522 MiB in use" in text
    assert "likely moved" in kernel.run("%memwhy 1").text
    assert "no automatic fix" in kernel.run("%memclean 1", raises=True).error
    kernel.run("del x; emptied();")
    assert "spill" not in findings()


def test_another_librarys_pool_is_not_called_a_context(simulate):
    """cudasim cannot run JAX or TensorFlow, so a small library reports its arrays as theirs do."""
    kernel = simulate()
    kernel.run("""
        from nbmem.heap import Extent, Reader
        from nbmem.libraries import Library, registry
        class Array: pass
        class ArrayReader(Reader):
            def extent(self, obj): return Extent("cuda:0", pool.value, 40 * 2**20, own=True, pool="Arrays")
        class Arrays(Library):
            module = "builtins"
            def reader_for(self, cls): return ArrayReader() if cls is Array else None
        x, pool = mib(100), ctypes.c_void_p()
        sim.cudaMalloc(ctypes.byref(pool), ctypes.c_size_t(256 * 2**20))
        registry.LIBRARIES.append(Arrays())
    """)
    kernel.run("array = Array()")
    report = kernel.report()
    device = report["devices"]["cuda:0"]
    assert [device[name] / MIB for name in ("used", "live", "libraries")] == [656, 140, 516]
    assert device["context"] is None and "Arrays" in report["unknown"]["cuda:0"]["context"]
    assert [(row["name"], row["device"]) for row in report["holders"]] == [
        ("x", "cuda:0"),
        ("array", "cuda:0"),
    ]


def test_no_visible_gpu(simulate):
    kernel = simulate(CUDA_VISIBLE_DEVICES="")
    kernel.cells("assert not torch.cuda.is_available()", EVERYTHING)
    assert list(kernel.report()["devices"]) == ["cpu"]


@pytest.fixture
def with_malloc_async(gpu_environment):
    with Kernel(**gpu_environment, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync") as kernel:
        yield prepare(kernel)


def test_cuda_malloc_async(with_malloc_async):
    kernel = with_malloc_async
    texts = [outcome.text for outcome in kernel.cells("x = mib(40)", "%%memtrack\ny = mib(20)", "%memreport")]
    assert (
        "cuda:0 +20 MiB" in texts[1] and "keeps no snapshot" in texts[2] and "could not" not in "".join(texts)
    )
    device = kernel.value("gpu()")
    assert (device["live"], device["cached"], device["fragmented"]) == (60 * MIB, None, None)
    assert kernel.value("nbmem.cleanup('x').freed['cuda:0']") == 40 * MIB


def test_after_a_device_side_assert(simulate):
    kernel = simulate()
    kernel.cells("x = mib(40); mib(100);", "sim.cudasim_set_fault(710);")
    assert "could not" not in kernel.run("%%memtrack\npass").text
    assert kernel.value("gpu()['live'], gpu()['free']") == [40 * MIB, None]
    assert "did not answer" in kernel.report()["unknown"]["cuda:0"]["free"]
    assert "could not be emptied" in kernel.run("%memclean").text
    assert "Nothing was removed" in kernel.run("%memclean x", raises=True).error


def test_a_saved_copy_outlasts_running_out_of_memory(simulate):
    kernel = simulate(CUDASIM_CAPACITY_MIB="500")
    kernel.cells("x = [mib(60), mib(60)]", "%memclean x", "y = mib(100)")
    error = kernel.run("%memundo", raises=True).error
    assert "OutOfMemoryError" in error and "The saved copy is kept" in error
    assert kernel.value("torch.cuda.memory_allocated()") == 100 * MIB
    kernel.cells("del y", "%memundo", "assert len(x) == 2")
