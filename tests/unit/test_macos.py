"""The code for macOS, on Linux, against a stand-in for libproc. This checks layouts and logic, not macOS."""

import ctypes
import os
import subprocess
import sys

import psutil
import pytest

from nbmem.devices.host import workers
from nbmem.devices.host.limits import Ram
from nbmem.devices.host.systems import SYSTEM, macos
from nbmem.settings import Nbmem
from nbmem.wording import GIB, MIB
from support import native, needs_linux

pytestmark = needs_linux


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ctypes.PyDLL(native.build("libproc", tmp_path_factory.mktemp("macos")))


@pytest.fixture
def set_figures(library, monkeypatch):
    def set_figures(**figures):
        for name, value in figures.items():
            ctypes.c_uint64.in_dll(library, name).value = value

    set_figures(own_pid=os.getpid(), footprint=0, others_footprint=0, file_size=0)
    monkeypatch.setattr(macos, "_libproc", lambda: library)
    monkeypatch.setattr(SYSTEM, "__class__", macos.MacOS)
    return set_figures


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def test_ram_is_the_footprint_of_the_kernel_and_its_workers(script, set_figures, library, child):
    assert ctypes.sizeof(macos._Usage) == ctypes.c_uint64.in_dll(library, "usage_size").value
    set_figures(footprint=5 * GIB, highest_footprint=7 * GIB, others_footprint=300 * MIB)
    report = script.value("nbmem.report()")
    cpu, in_workers = report.devices["cpu"], 300 * MIB * len(psutil.Process().children(recursive=True))
    assert (cpu.used, cpu.workers, cpu.counted) == (5 * GIB, in_workers, 5 * GIB + in_workers)
    assert {each.pid: each.private for each in workers.Workers().read()}[child.pid] == 300 * MIB
    assert SYSTEM.highest_resident() == 7 * GIB


def test_the_limit_is_physical_ram_however_much_is_available(set_figures, tmp_path):
    total = psutil.virtual_memory().total
    set_figures(footprint=total - 10 * MIB)
    (limit,) = Ram(Nbmem(), tmp_path).limits()
    assert (limit.total, limit.room, limit.others) == (total, 10 * MIB, 0)


def test_only_what_lies_in_a_file_is_mapped(script, set_figures):
    script.run("import mmap; whole = mmap.mmap(-1, 7 * 2**20); views = memoryview(whole)")
    script.run("parts = [np.frombuffer(views[a * 2**20 : b * 2**20]) for a, b in ((0, 1), (1, 3), (3, 7))]")
    start = script.value("parts[1].ctypes.data")
    set_figures(footprint=GIB, file_address=start, file_size=2 * MIB)
    for offset, expected in ((-1, []), (0, [start]), (2 * MIB - 1, [start]), (2 * MIB, [])):
        assert [each.start for each in SYSTEM.mappings([start + offset])] == expected
    script.run("del whole, views, parts[2], parts[0]")
    assert script.value("nbmem.report()").devices["cpu"].mapped == 2 * MIB


def test_a_failed_call_gives_unknown_and_takes_nothing_else_down(script, set_figures, child):
    script.run("x = mib(4)")
    report = script.value("nbmem.report()")
    cpu = report.devices["cpu"]
    assert (cpu.counted, cpu.workers) == (None, None) and "footprint" in cpu.unknown["counted"]
    assert cpu.used == pytest.approx(psutil.Process().memory_info().rss, abs=32 * MIB)
    assert " resident of " in str(report)
    assert script.value("nbmem.cleanup('x')").freed["cpu"] == 4 * MIB
