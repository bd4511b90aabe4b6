from pathlib import Path

import pytest

from support import needs_linux
from support.kernel import MIB, CellError, eventually
from support.limits import LIGHT, LimitedKernel, anonymous

pytestmark = needs_linux
START = """
%load_ext nbmem
import asyncio, mmap, multiprocessing, os, threading, time, nbmem, numpy as np
precious = np.arange(10)

def chunk():
    time.sleep(0.004)
    return np.ones(2**17)  # 1 MiB
"""


@pytest.fixture
def kernel():
    with LimitedKernel(*LIGHT) as started:
        started.run(START)
        yield started


def stopped(kernel, code):
    outcome = kernel.run(code, raises=True)
    assert outcome.error.startswith("MemoryGuardError")
    assert kernel.value("int(precious.sum())") == 45
    return outcome


def test_without_the_guard_the_kernel_is_killed(kernel):
    kernel.limit(300)
    kernel.run("%memguard off")
    with pytest.raises(CellError, match="died"):
        kernel.run("rows = [chunk() for _ in range(400)]")


@pytest.mark.parametrize(
    ("code", "culprit"),
    [
        ("rows = []\nwhile True: rows.append(chunk())", "rows is growing"),
        ("rows = []\nwhile True: rows.append(np.ones(2**15))", "rows is growing"),
        ("def f():\n  texts = []\n  while True: texts.append(chunk().tobytes())\nf()", "texts in f() is"),
        (
            "def f():\n  d = {}\n  while True: d[len(d)] = [0.5] * 500; len(d) % 250 or chunk()\nf()",
            "d in f() is growing",
        ),
        (
            "class Log:\n  def __init__(self): self.seen = {'x': []}\n"
            "def f(fixed):\n  log = Log()\n  while True: log.seen['x'].append(chunk())\n"
            "f([chunk() for _ in range(100)])",
            "log.seen['x'] in f() is growing",
        ),
        (
            "def source():\n  kept = []\n  while True: kept.append(np.ones(2**17)); yield\n"
            "for _ in source(): time.sleep(0.004)",
            "kept in source() is growing",
        ),
        ("rows = []\nwhile True: rows.append(np.ones(2**17)); await asyncio.sleep(0.001)", "rows is growing"),
        ("rows = [chunk() for _ in range(2000)]", "No variable was seen to keep growing"),
    ],
)
def test_a_growing_cell_is_stopped_and_the_holder_named(kernel, code, culprit):
    kernel.limit(
        400 if "chunk" in code or "time.sleep" in code else 1200
    )  # Fast growth needs a wider margin.
    outcome = stopped(kernel, code)
    assert culprit in outcome.error
    assert outcome.text.count("nbmem: RAM is at") == 1
    assert "Out of RAM" in outcome.text


def test_a_job_that_climbs_to_90_percent_and_stays_finishes(kernel):
    limit = kernel.limit(600)
    outcome = kernel.run(f"""
        import psutil
        def used(): return (info := psutil.Process().memory_info()).rss - info.shared
        rows = []
        while used() < {0.9 * limit}: rows.append(np.ones(2**17))
        for _ in range(200): chunk()
    """)
    assert outcome.text.count("nbmem: RAM is at") == 1


def test_a_warning_keeps_nothing_alive(kernel):
    kernel.limit(300)
    outcome = kernel.run("""
        import gc, weakref; gc.disable()
        def work():
            rows = [chunk()]
            for _ in range(250): rows.append(chunk())
            return weakref.ref(rows[0])
        print(work()() is None)
    """)
    assert "`rows` in work() is growing" in outcome.text
    assert outcome.stdout == "True\n"


def test_near_the_limit_cells_that_do_not_grow_still_run(kernel):
    kernel.limit(350)
    stopped(kernel, "rows = []\nwhile True: rows.append(chunk())")
    assert kernel.run("for _ in range(100): chunk()").text == ""
    assert "rows" in kernel.run("%memreport").text
    assert "Freed" in kernel.run("%memclean rows").text
    kernel.run("rows = [chunk() for _ in range(200)]")


def test_a_cell_that_swallows_the_error_is_stopped_again(kernel):
    kernel.limit(900)
    loop = "while True: rows.append(chunk())"
    stopped(
        kernel,
        f"rows = []\ntry:\n  {loop}\nexcept MemoryError:\n  {loop}",
    )


def test_it_never_fires_between_cells_or_in_a_forked_child(kernel):
    kernel.run("%memguard 200MiB")
    kernel.run("""
        rows = []
        def fill(into): into.extend(chunk() for _ in range(250))
        def between_cells():
            while not os.path.exists('start'): time.sleep(0.01)
            fill(rows); os.remove('start')
        thread = threading.Thread(target=between_cells); thread.start()
    """)
    start = Path(kernel.scratch.name, "start")
    start.touch()
    eventually(lambda: not start.exists())
    assert anonymous(kernel.process.pid) > 250 * MIB
    kernel.run("%memguard on\nthread.join(); rows.clear()")
    kernel.run(
        "%memguard 200MiB\nchild = multiprocessing.get_context('fork').Process(target=fill, args=([],))"
    )
    kernel.run("child.start(); child.join()", raises=None)
    kernel.run("%memguard on")
    assert kernel.value("[child.join(), child.exitcode]") == [None, 0]


def test_workers_count(kernel):
    kernel.run("%memguard 400MiB")
    outcome = kernel.run("""
        def fill(): rows = [chunk() for _ in range(300)]; time.sleep(60)
        pool = [multiprocessing.get_context('fork').Process(target=fill, daemon=True) for _ in range(2)]
        for child in pool: child.start()
        for child in pool: child.join()
    """, raises=True)  # fmt: skip
    # The workers go on growing, so the guard may stop this cell too.
    kernel.run("%memguard off\nfor child in pool: child.kill()", raises=None)
    assert outcome.error.startswith("MemoryGuardError")
    assert "The growth is in 2 workers" in outcome.error
    assert "worker processes hold" in outcome.text
    assert kernel.value("int(precious.sum())") == 45


def test_file_pages_do_not_count(kernel, tmp_path):
    (tmp_path / "data").write_bytes(bytes(300 * MIB))
    kernel.limit(100)
    assert (
        kernel.run(
            f"data = np.memmap({str(tmp_path / 'data')!r}, mode='r'); data.max(); time.sleep(0.3)"
        ).text
        == ""
    )


def test_memory_that_malloc_keeps_is_given_back_instead(kernel):
    kernel.limit(500)
    kernel.run("""
        pins = []
        for size in (20, 40, 80):  # thousands of bytes, so that no hole can be used again
            pieces = [(bytearray(size * 1000), pins.append(bytearray(600))) for _ in range(220_000 // size)]
            del pieces
        rows = [chunk() for _ in range(350)]
    """)


def test_mem_limit_alone_only_warns():
    with LimitedKernel(MEM_LIMIT=str(300 * MIB)) as kernel:
        kernel.run(START)
        text = kernel.run("rows = []\nfor _ in range(350): rows.append(chunk())").text
    assert text.count("nbmem: RAM is at") == 1
    assert "(MEM_LIMIT)" in text
    assert "`rows` is growing" in text


def test_it_is_on_by_default_at_a_cgroups_limit(kernel, tmp_path):
    files = {
        "proc/self/cgroup": "0::/",
        "proc/self/mountinfo": "30 23 0:26 / /cgroup rw - cgroup2 cgroup2 rw",
        "cgroup/memory.max": 900 * MIB,
        "cgroup/memory.swap.max": 0,
        "cgroup/memory.current": 0,
        "cgroup/memory.stat": f"inactive_file {800 * MIB}",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    kernel.run(f"""
        import pathlib
        from nbmem.session import session
        root = pathlib.Path({str(tmp_path)!r})
        def charge(mib):
            (root / "new").write_text(str((1300 + mib) * 2**20))
            (root / "new").replace(root / "cgroup/memory.current")
        charge(0); session.ram.__init__(session.settings, root); time.sleep(0.6)
    """)
    outcome = stopped(kernel, "rows = []\nfor n in range(500): rows.append(chunk()); charge(n)")
    assert "of 900 MiB (the container's limit)" in outcome.error
    assert 320 < kernel.value("len(rows)") < 400


def test_one_huge_allocation_needs_the_hard_limit(kernel):
    limit = kernel.limit(300)
    before = kernel.value("__import__('resource').getrlimit(2)")
    kernel.run(f"%memguard {limit} --hard")
    outcome = kernel.run("np.ones(400 * 2**17)", raises=True)
    assert "A request for 400 MiB failed" in outcome.text
    kernel.run("data = np.ones(100 * 2**17)")
    kernel.run("%memguard on")
    assert kernel.value("__import__('resource').getrlimit(2)") == before
    with pytest.raises(CellError, match="died"):
        kernel.run(f"%memguard {limit}\nnp.ones(1200 * 2**17)")


def test_showing_and_setting(kernel):
    assert "The guard is on" in kernel.run("%memguard").text
    for setting, shown in {"1G": "1.0 GiB", "1.5 GiB": "1.5 GiB", "512mb": "512 MiB"}.items():
        assert f"of {shown} (the limit set" in kernel.run(f"%memguard {setting}").text
    for setting, message in {
        "12": "ambiguous",
        "1,5G": "ambiguous",
        "120%": "1% to 100%",
        "of": "off?",
    }.items():
        assert message in kernel.run(f"%memguard {setting}", raises=True).error
    assert "of 512 MiB" in kernel.run("%memguard").text
    assert "less than is in use" in kernel.run("%memguard 10M").text
    assert "is off" in kernel.run("%config Nbmem.guard = False\n%memguard").text
    assert kernel.value("issubclass(nbmem.MemoryGuardError, MemoryError)")
