"""One kernel on Windows Python, under Wine. Its memory is measured from outside, by Linux."""

import pytest

from support import native
from support.kernel import MIB
from support.limits import anonymous
from support.windows import WindowsKernel, python_command

RAM, PAGE_FILE = 1280, 384  # MiB
PRELUDE = """
import gc, mmap, subprocess, sys, time
import nbmem, numpy as np, psutil, torch

def mib(n, value=1):
    # Multiplying would leave a temporary in mimalloc's cache, which goes back at a time of its own.
    return torch.full([n * 2**18], float(value))
"""
# This is what psutil does where Windows' performance counters are turned off.
NO_COUNTERS = """
import psutil
def fail(): raise RuntimeError("PdhAddEnglishCounterW failed. Performance counters may be disabled.")
psutil.swap_memory = fail
"""


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    python_command()
    library = native.build("small_machine", tmp_path_factory.mktemp("wine"))
    with WindowsKernel(LD_PRELOAD=library, RAM_MIB=str(RAM), SWAP_MIB=str(PAGE_FILE)) as kernel:
        kernel.cells(NO_COUNTERS, "%load_ext nbmem", PRELUDE)
        kernel.run("gc.collect(); gc.freeze()")  # Each report is then much quicker.
        assert kernel.value("sys.platform, round(psutil.virtual_memory().total / 2**20)") == ["win32", RAM]
        yield kernel


@pytest.fixture
def kernel(started):
    started.run(f"%reset -f\n%memundo --forget\n%memclean\n{PRELUDE}")
    return started


def level(kernel):
    return anonymous(kernel.pid) / MIB


def test_a_leak_is_found_freed_and_brought_back(kernel):
    shown = kernel.cells("big = mib(128, 3)", "big", "del big")[1]
    report = kernel.report()
    (finding,) = report["findings"]
    assert (finding["verdict"], finding["bytes"]) == ("leak", 128 * MIB)
    assert f"Out[{shown.count}]" in finding["summary"]
    before, cpu = level(kernel), report["devices"]["cpu"]
    assert cpu["counted"] / MIB == pytest.approx(before, abs=16)
    assert (round(cpu["limit"] / MIB), cpu["cached"]) == (RAM, None)
    assert "Freed 128 MiB of RAM" in kernel.run("%memclean").text
    assert before - level(kernel) == pytest.approx(128, abs=16)
    kernel.run("%memundo")
    assert kernel.value(f"Out[{shown.count}].unique().tolist()") == [3]


def test_mapped_files_are_not_ram(kernel):
    kernel.run("np.save('array.npy', np.ones(2**23)); torch.save(mib(32), 'weights.pt'); gc.collect();")
    kernel.run("""
        array, weights = np.load("array.npy", mmap_mode="r"), torch.load("weights.pt", mmap=True)
        shared = np.frombuffer(mmap.mmap(-1, 16 * 2**20))
    """)
    cpu = kernel.report()["devices"]["cpu"]
    assert (cpu["mapped"] // MIB, cpu["live"] // MIB) == (64 + 32, 16)


def test_parking_on_disk_frees_ram(kernel):
    kernel.run("weights = mib(64, 5)")
    before = level(kernel)
    kernel.run("%mempark weights --disk")
    assert before - level(kernel) == pytest.approx(64, abs=16)
    assert kernel.value("weights.unique().tolist()") == [5]


def test_workers_have_a_size_and_are_not_sought_at_every_sample(kernel):
    kernel.run("""
        program = "data = b'x' * 2**27; print(flush=True); input()"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        child = subprocess.Popen([sys.executable, "-c", program], **pipes)
        child.stdout.readline();
    """)
    try:
        assert 128 <= kernel.report()["devices"]["cpu"]["workers"] / MIB < 128 + 48
    finally:
        kernel.run("child.kill(); child.wait();")
    scans = "scans, children, start = [], psutil.Process.children, time.monotonic()"
    counting = "psutil.Process.children = lambda *a, **k: scans.append(1) or children(*a, **k)"
    kernel.cells(f"{scans}\n{counting}", "time.sleep(1)", "psutil.Process.children = children")
    assert kernel.value("len(scans) / (time.monotonic() - start)") < 10


def test_the_batch_that_fits_is_within_physical_ram(kernel):
    kernel.run("""
        time.sleep(1)  # Wine renews the machine's figures only once a second.
        def step(batch_size):
            (torch.ones(batch_size, 2**18) * 2).sum()
        fit = nbmem.fit(step)
    """)
    free = RAM - level(kernel)
    assert 0.5 * free < 2 * kernel.value("fit.batch_size") < free


def test_advice_is_for_windows(kernel):
    assert "Leave it out" in kernel.run("%memguard 1G --hard", raises=None).text
    kernel.run("import ctypes; msvcrt = ctypes.cdll.msvcrt; msvcrt.malloc.restype = ctypes.c_void_p")
    kernel.run("block = ctypes.memset(ctypes.c_void_p(msvcrt.malloc(2**27)), 1, 2**27)")
    text = kernel.cells("%memreport", "msvcrt.free(ctypes.c_void_p(block));")[0].text
    assert "nothing that nbmem can see explains it" in text and "memray" not in text


@pytest.mark.parametrize("code", ["torch.ones(2**47)", "raise __import__('ctypes').WinError(1455)"])
def test_running_out_is_explained(kernel, code):
    assert "Out of RAM." in kernel.run(code, raises=True).text


def test_the_default_guard_stops_a_cell_at_the_commit_limit(kernel):
    """Wine renews the machine's figures only once a second, so the leak is slow."""
    limit = RAM + PAGE_FILE
    kernel.run(f"ballast = np.ones({int(limit - 300 - level(kernel))} * 2**17)\ntime.sleep(1)")
    leak = "kept = []\nfor _ in range(250):\n    kept.append(np.ones(2**18)); time.sleep(0.05)"
    outcome = kernel.run(leak, raises=True)
    assert outcome.error.startswith("MemoryGuardError") and "kept" in outcome.error
    assert limit - 200 < level(kernel) < limit + 32
    kernel.run("del ballast, kept; time.sleep(1)")
