"""RAM meters, and their limits from fixture files. No cgroup is created or changed."""

import builtins
import contextlib
import multiprocessing
import os
import sqlite3
import subprocess
import sys

import psutil
import pytest

from nbmem.devices.host import limits, malloc, workers
from nbmem.guard.unfinished import Files
from support import needs_glibc, needs_linux
from support.kernel import MIB
from support.limits import LIGHT, LimitedKernel, anonymous

V2 = "30 23 0:26 {root} /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw\n"
V1 = (
    "33 25 0:28 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
    "34 25 0:29 {root} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"
)
UNLIMITED = "9223372036854771712"


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "expected"),
    [
        ("0::/", V2.format(root="/"), {"memory.max": "1000\n"}, 1000),
        ("0::/", V2.format(root="/"), {"memory.max": "max\n"}, None),
        ("0::/job/step", V2.format(root="/"), {"job/memory.max": "700", "job/step/memory.max": "max"}, 700),
        ("0::/job/step", V2.format(root="/"), {"job/memory.max": "700", "job/step/memory.max": "600"}, 600),
        ("0::/job", V2.format(root="/"), {"other/memory.max": "5"}, None),
        ("0::/pods/a b", V2.format(root=r"/pods/a\040b"), {"memory.max": "800"}, 800),
        (
            "4:memory:/docker/abc\n1:cpu:/",
            V1.format(root="/docker/abc"),
            {"memory/memory.limit_in_bytes": "900"},
            900,
        ),
        ("4:memory:/", V1.format(root="/"), {"memory/memory.limit_in_bytes": UNLIMITED}, None),
        (
            "4:memory:/slurm/job\n0::/",
            V1.format(root="/") + V2.format(root="/"),
            {"memory/memory.limit_in_bytes": UNLIMITED, "memory/slurm/job/memory.limit_in_bytes": "400"},
            400,
        ),
        ("nonsense", "more nonsense", {}, None),
    ],
)
@needs_linux
def test_cgroup_limit(tmp_path, groups, mounts, files, expected):
    contents = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
    for name, text in (contents | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert limits.cgroup_limit(tmp_path) == expected


def test_no_proc_means_no_cgroup(tmp_path):
    assert limits.cgroup_limit(tmp_path) is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("104857600", 100 * MIB),
        ("100M", 100 * MIB),
        ("0.125 GiB", 128 * MIB),
        ("", 200 * MIB),
        ("0", 200 * MIB),
        ("lots", 200 * MIB),
        ("201M", 200 * MIB),
        ("9000T", 200 * MIB),
    ],
)
def test_mem_limit(monkeypatch, value, expected):
    """The machine seems to have 200 MiB, which is less than any container that can run these tests."""
    small = psutil.virtual_memory()._replace(total=200 * MIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: small)
    monkeypatch.setenv("MEM_LIMIT", value)
    assert limits.tightest_limit() == expected


@needs_linux
def test_without_linux_sources_fields_are_unknown_and_nothing_raises(script, monkeypatch):
    real_open = builtins.open
    script.run("x = mib(1); nbmem.report()")  # What nbmem learns once, it must learn with /proc.

    def open_without_proc(path, *args, **kwargs):
        if str(path).endswith(("/self/maps", "/self/mem", "/pagemap", "smaps_rollup")):
            raise FileNotFoundError(path)
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(builtins, "open", open_without_proc)
    monkeypatch.setattr(malloc, "_libc", lambda: None)
    script.run("x = mib(4); y = torch.from_numpy(np.ones(2**19))")
    cpu = script.value("nbmem.report()").devices["cpu"]
    assert cpu.cached is None and "glibc" in cpu.unknown["cached"]
    assert cpu.live >= 8 * MIB and cpu.live + cpu.fragmented + cpu.libraries + cpu.unattributed == cpu.used
    assert script.value("nbmem.cleanup('x')").freed["cpu"] == 4 * MIB


@needs_glibc
def test_pages_that_were_never_written_are_not_promised_back(script):
    script.run("x = np.zeros(2**27)")
    result = script.value("nbmem.cleanup('x', dry_run=True)")
    assert result.predicted["cpu"] == 1024 * MIB
    assert result.predicted_returned["cpu"] < malloc.cached() + 32 * MIB


@needs_linux
def test_ipythons_history_is_not_taken_for_a_save(tmp_path):
    files = Files()
    with contextlib.closing(sqlite3.connect(tmp_path / "history.sqlite")) as history:
        history.execute("create table cells(source)")
        history.execute("insert into cells values ('x = 1')")
        with open(tmp_path / "state.pickle", "wb"):
            assert files.being_written() == ["`state.pickle`"]


def _hold(nbytes, ready, done):
    own = b"x" * nbytes
    ready.wait()
    done.wait()
    return own


@needs_linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_count_their_own_pages_and_not_the_shared_ones():
    context = multiprocessing.get_context("fork")
    shared = b"s" * (200 * MIB)
    ready, done = context.Barrier(3), context.Event()
    before = workers.added_ram()
    children = [context.Process(target=_hold, args=(50 * MIB, ready, done)) for _ in range(2)]
    for child in children:
        child.start()
    try:
        ready.wait()
        added = workers.added_ram() - before
    finally:
        done.set()
        for child in children:
            child.join()
    assert 95 * MIB < added < 100 * MIB + len(shared) / 4


@needs_glibc
def test_malloc_cache_predicts_the_trim_and_then_falls(notebook):
    notebook.cells("small = [torch.ones(2**13) for _ in range(8000)]", "kept = small[::100]; del small")
    cached = notebook.report()["devices"]["cpu"]["cached"]
    resident = "__import__('psutil').Process().memory_info().rss"
    before = notebook.value(resident)
    notebook.run("%memclean")
    returned = before - notebook.value(resident)
    assert returned > 200 * MIB
    assert cached == pytest.approx(returned, rel=0.15)
    assert notebook.report()["devices"]["cpu"]["cached"] < cached / 8


BLOCKS = """
import ctypes, mmap
from concurrent.futures import ThreadPoolExecutor

def blocks(mib):
    return [bytearray(2048) for _ in range(mib * 512)]

def leave_holes():
    return blocks(200)[::500]
"""
# OpenBLAS maps 32 MiB for each of its threads, and each starts where an arena could with a chance of 1 in 32.
UNWRITTEN_MAPPING = """
region = mmap.mmap(-1, 2**27, mmap.MAP_PRIVATE, mmap.PROT_READ)
start = -(-__import__("numpy").frombuffer(region).ctypes.data // 2**26) * 2**26
assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), 2**25, mmap.PROT_READ | mmap.PROT_WRITE)
"""


@needs_glibc
@pytest.mark.parametrize(
    "cells",
    [
        ["kept = leave_holes()"],
        ["kept = leave_holes()", UNWRITTEN_MAPPING],
        ["kept = ThreadPoolExecutor().submit(leave_holes).result()"],
        ["kept = leave_holes()", "ThreadPoolExecutor().submit(lambda: len(blocks(40))).result()"],
    ],
    ids=["alone", "beside a library's mapping", "in a thread", "after a thread gave its own back"],
)
def test_malloc_cache_counts_each_heap_and_nothing_else(cells):
    with LimitedKernel(*LIGHT) as kernel:
        kernel.cells("%load_ext nbmem", "%memclean", BLOCKS, *cells)
        cached = kernel.report()["devices"]["cpu"]["cached"]
        before = anonymous(kernel.process.pid)
        kernel.run("%memclean")
        returned = before - anonymous(kernel.process.pid)
        assert returned > 150 * MIB
        assert cached == pytest.approx(returned, abs=16 * MIB)
        assert kernel.report()["devices"]["cpu"]["cached"] < 16 * MIB


@needs_linux
@pytest.mark.skipif(sys.version_info < (3, 13), reason="Python has no mimalloc before 3.13")
def test_fragmentation_is_unknown_with_the_allocator_of_free_threaded_python():
    code = "import nbmem; r = nbmem.report().devices['cpu']; print(r.fragmented, 'fragmented' in r.unknown)"
    printed = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONMALLOC": "mimalloc"}
    )
    assert printed.split() == [b"None", b"True"]
