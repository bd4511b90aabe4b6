"""The report, the guard, the panel and the plot give the same level of RAM: the one that limits count."""

import re

import pytest

from nbmem.records import Device
from nbmem.render.devices import device_bar
from support import needs_glibc
from support.kernel import MIB
from support.limits import LimitedKernel, anonymous
from support.widgets import Widgets

PLOT = """
def plotted():
    '''The last stack's top and any line across it, in MiB, and then the title and the legend.'''
    axes = get_ipython().run_line_magic('memplot', '-o').axes[0]
    top = max(layer.get_paths()[-1].vertices[:, 1].max() for layer in axes.collections)
    lines = [float(line.get_ydata()[-2]) for line in axes.lines if 'used' in line.get_label()]
    legend = [text.get_text() for text in axes.get_legend().get_texts()]
    return float(top), lines, axes.get_title('left'), legend
"""


@pytest.fixture
def kernel():
    with LimitedKernel(MEM_LIMIT=str(600 * MIB)) as started:
        started.cells("%load_ext nbmem\nimport multiprocessing, time, numpy as np", PLOT, "plotted();")
        yield started


def mib(pattern, text):
    return int(re.search(pattern.format(r"(\d+) MiB"), text)[1])


def assert_all_say(kernel, level):
    report = kernel.run("%memreport").text
    legend = re.search(r"\]\n((?: +[\d.]+ .*\n)+)", report)[1]  # It can take several lines.
    parts = re.findall(r"([\d.]+) MiB", legend)
    figures = [
        mib("RAM  {} used of 600 MiB", report),
        sum(map(float, parts)),
        mib("RAM is at {}", kernel.run("%memguard").text),
        kernel.report()["devices"]["cpu"]["counted"] / MIB,
    ]
    top, lines, _, _ = kernel.value("plotted()")
    assert [*figures, *(lines or [top])] == pytest.approx([level / MIB] * 5, abs=20)
    return report


@needs_glibc
def test_pages_of_files_do_not_count(kernel, tmp_path):
    (tmp_path / "data").write_bytes(bytes(600 * MIB))
    kernel.run(
        f"kept = np.ones(50 * 2**17); data = np.memmap({str(tmp_path / 'data')!r}, mode='r'); data.max()"
    )
    assert "600 MiB is mapped from files" in assert_all_say(kernel, anonymous(kernel.process.pid))
    assert mib("(?:peaked at|rose to at least) {}", kernel.value("plotted()")[2]) < 300
    assert kernel.report()["devices"]["cpu"]["used"] > 650 * MIB


@needs_glibc
@pytest.mark.parametrize(
    ("code", "unwritten"),
    [("np.empty(40 * 2**17)", 40), ("np.empty(900 * 2**17)", 900), ("np.zeros(900 * 2**17); e.sum()", None)],
)
def test_pages_that_were_never_written_do_not_count(kernel, code, unwritten):
    kernel.run(f"kept = np.ones(50 * 2**17); e = {code}")
    level = anonymous(kernel.process.pid)
    shown = mib("Another {} is allocated but never written", assert_all_say(kernel, level))
    assert unwritten is None or shown == pytest.approx(unwritten, abs=3)
    top, _, _, legend = kernel.value("plotted()")
    assert top < level / MIB + 40 or "never written" in " ".join(legend)


@needs_glibc
def test_workers_count(kernel):
    kernel.run("""
        fork = multiprocessing.get_context('fork'); ready = fork.Event()
        def work(): kept = np.ones(150 * 2**17); ready.set(); time.sleep(300)
        worker = fork.Process(target=work, daemon=True); worker.start(); ready.wait()
    """)
    try:
        kernel.cells("%memreport", "plotted();")  # Pages that the kernel writes to stop being shared.
        level = 0
        for pid in (kernel.process.pid, kernel.value("worker.pid")):
            with open(f"/proc/{pid}/smaps_rollup") as rollup:
                level += 1024 * int(re.search(r"Pss_Anon:\s+(\d+)", rollup.read())[1])
        assert_all_say(kernel, level)
    finally:
        kernel.run("worker.kill(); worker.join()")


@needs_glibc
def test_the_panel_has_the_same_figure(kernel, tmp_path):
    (tmp_path / "data").write_bytes(bytes(200 * MIB))
    kernel.run(
        f"e = np.empty(300 * 2**17); data = np.memmap({str(tmp_path / 'data')!r}, mode='r'); data.max()"
    )
    panel = Widgets(kernel)
    panel.expect("allocated but never written")
    figures = [mib(pattern, panel.text()) for pattern in ("{} used of 600 MiB", "now {}", "top {}")]
    assert figures == pytest.approx([anonymous(kernel.process.pid) / MIB] * 3, abs=20)


def test_swap_is_not_said_to_be_used_of_the_limit():
    ram = Device("cpu", 500 * MIB, 480 * MIB, 600 * MIB, counted=700 * MIB, swapped=250 * MIB, unwritten=0)
    assert device_bar(ram, ()).title == "RAM  450 MiB used of 500 MiB, and 250 MiB in swap"
