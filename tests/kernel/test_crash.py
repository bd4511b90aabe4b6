"""What a kernel says of the one before it."""

import json
import os
import signal
import time

import psutil
import pytest

from nbmem.devices.host.limits import Limit
from nbmem.guard import crash
from support import needs_linux
from support.kernel import MIB, CellError, Kernel
from support.limits import LIGHT, LimitedKernel, anonymous
from support.vscode import start_as_vscode

pytestmark = needs_linux
KILL = "import os; os.kill(os.getpid(), 9)"
GROW = (
    "def predict():\n  preds = []\n  while True: preds.append(np.ones(2**17)); time.sleep(0.003)\npredict()"
)


@pytest.fixture
def home(tmp_path):
    return {"XDG_CACHE_HOME": str(tmp_path), "JPY_SESSION_NAME": "train.ipynb"}


def records(tmp_path):
    return list(tmp_path.glob("nbmem/crashes/*"))


def die_of(kernel, code):
    with pytest.raises(CellError, match="died"):
        kernel.run(code)


def new_kernel(variables):
    """The variables are set after the fork, so that all these kernels come from one process."""
    kernel = LimitedKernel(*LIGHT)
    kernel.run(f"import os; os.environ.update({variables!r})")
    return kernel


def greeting(variables, in_vscode=None):
    with new_kernel(variables) as kernel:
        if in_vscode:
            start_as_vscode(kernel, in_vscode)
        return kernel.run("%load_ext nbmem").text + kernel.run("pass\n%unload_ext nbmem").text


def fill_ram(kernel):
    kernel.cells("%load_ext nbmem", "import time, numpy as np; table = np.ones(2**23)")
    kernel.limit(500 - anonymous(kernel.process.pid) // MIB, guard=False)
    die_of(kernel, GROW)


def test_a_kill_at_the_limit_is_told_once_and_only_to_its_notebook(home, tmp_path):
    with new_kernel(home | {"MEM_LIMIT": "500M"}) as kernel:
        fill_ram(kernel)
    (record,) = records(tmp_path)
    assert (record.stat().st_size, record.stat().st_mode & 0o777) == (4096, 0o600)
    assert greeting(home | {"JPY_SESSION_NAME": "other.ipynb"}) == ""
    text = greeting(home)
    for expected in ("probably ran out of memory", "into cell 5", "def predict():", "of 500 MiB (MEM_LIMIT)"):
        assert expected in text
    assert "`preds` in predict()" in text
    assert "`table` 64 MiB" in text
    assert "--hard" in text
    assert greeting(home) == ""


def test_a_kill_with_memory_to_spare_is_not_blamed_on_it(home):
    with new_kernel(home) as kernel:
        kernel.run("%load_ext nbmem")
        die_of(kernel, KILL)
    with Kernel(**home, NBMEM_AUTOLOAD="1") as kernel:
        text = kernel.run("pass").text
    assert "The previous kernel died" in text
    assert "ran out" not in text


def test_a_normal_end_and_a_living_kernel_leave_nothing_to_tell(home, tmp_path):
    with Kernel(**home) as kernel:
        kernel.cells("%load_ext nbmem", "%reload_ext nbmem")
        kernel.run("import multiprocessing as mp; p = mp.get_context('fork').Process(); p.start(); p.join()")
        assert greeting(home) == ""
        assert len(records(tmp_path)) == 1
    assert records(tmp_path) == []


def test_an_unwritable_folder_costs_only_the_record(tmp_path):
    (tmp_path / "file").touch()
    with new_kernel({"XDG_CACHE_HOME": str(tmp_path / "file")}) as kernel:
        assert kernel.run("%load_ext nbmem\nimport time, numpy as np").text == ""
        kernel.limit(400)
        assert "preds in predict()" in kernel.run(GROW, raises=True).error


# VS Code, imitated by its messages and signals


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])  # The second is like `taskkill /F`.
@pytest.mark.parametrize("is_running", [False, True], ids=["idle", "running"])
def test_a_restart_in_vscode_is_no_crash(tmp_path, ending, is_running):
    home, number = {"XDG_CACHE_HOME": str(tmp_path)}, getattr(signal, ending)
    with new_kernel(home) as kernel:
        start_as_vscode(kernel, "/work/train.ipynb")
        kernel.cells("%load_ext nbmem", "%reset -f")
        if is_running:
            die_of(kernel, f"import os, time; os.kill(os.getpid(), {number}); time.sleep(3600)")
        else:
            kernel.process.send_signal(number)
            kernel.process.wait()
    assert [json.loads(each.read_text())["running"] for each in records(tmp_path)] == [is_running]
    assert greeting(home, in_vscode="/work/train.ipynb") == ""
    assert records(tmp_path) == []


def test_in_vscode_a_kill_at_the_limit_is_told_in_the_first_real_cell_of_its_notebook(tmp_path):
    home = {"XDG_CACHE_HOME": str(tmp_path)}
    with new_kernel(home | {"MEM_LIMIT": "500M"}) as kernel:
        start_as_vscode(kernel, "/work/train.ipynb")
        fill_ram(kernel)
    assert greeting(home, in_vscode="/other/train.ipynb") == ""
    with Kernel(**home, NBMEM_AUTOLOAD="1") as kernel:
        assert start_as_vscode(kernel, "/work/train.ipynb") == []
        assert "probably ran out of memory" in kernel.run("pass").text


# Records, written and read in this process

FULL, ROOMY = Limit("the limit", 950 * MIB, 1000 * MIB), Limit("the limit", 300 * MIB, 1000 * MIB)


class Terminal:
    """As much of a shell as a `Recorder` reads."""

    parent = None

    def __init__(self):
        self.user_ns = {}


@pytest.fixture
def leave(home, tmp_path, monkeypatch):
    """Leaves the record of a dead kernel, with some fields changed. A field that is None is left out."""
    for name, value in home.items():
        monkeypatch.setenv(name, value)

    def write(limit=FULL, is_running=True, **changes):
        recorder = crash.Recorder(Terminal())
        recorder.begin(7, "fit()", {"/job": 2})
        recorder.write(limit, {"`model`": 100 * MIB}, 0, is_running)
        with open(recorder.path) as file:
            record = json.load(file) | changes
        recorder.close()
        record = {key: value for key, value in record.items() if value is not None}
        (tmp_path / "nbmem/crashes/dead.json").write_text(json.dumps(record))
        return record

    return write


def told(kills=2):
    recorder = crash.Recorder(Terminal())
    try:
        return str(recorder.take_previous({"/job": kills}) or "")
    finally:
        recorder.close()


@pytest.mark.parametrize(
    ("limit", "is_running", "kills", "expected"),
    [
        (ROOMY, False, 2, ""),
        (ROOMY, False, 3, "The previous kernel probably ran out of memory"),
        (FULL, False, 2, "The previous kernel probably ran out of memory"),
        (FULL._replace(others=930 * MIB), False, 2, ""),
        (FULL._replace(others=930 * MIB), True, 2, "The previous kernel died"),
    ],
)
def test_an_idle_kernels_end_is_told_only_if_the_figures_point_to_memory(
    leave, limit, is_running, kills, expected
):
    leave(limit, is_running)
    assert told(kills).partition(" on ")[0] == expected


def test_without_a_lock_a_pid_that_was_reused_is_not_the_kernel(leave):
    started = psutil.Process().create_time()
    for alive in ({}, {"started": None}):
        leave(locked=False, pid=os.getpid(), **alive)
        assert told() == ""
    for reused in ({"started": 0.01}, {"started": None, "time": started - 60}):
        leave(locked=False, pid=os.getpid(), **reused)
        assert "RAM was at 950 MiB of 1000 MiB" in told()


def test_with_no_names_only_the_same_connection_file_is_the_same_notebook(leave, monkeypatch):
    monkeypatch.delenv("JPY_SESSION_NAME")
    leave(kernel="kernel-1.json")
    assert told() == ""
    leave()
    assert "into cell 7" in told()


def test_the_hard_limit_is_offered_only_where_it_works(leave, monkeypatch):
    monkeypatch.setattr(crash.SYSTEM, "has_hard_limit", False)
    leave()
    text = told()
    assert "%memguard" in text and "--hard" not in text


def test_torn_and_unknown_records_are_skipped(leave, tmp_path):
    good = leave()
    bad = [json.dumps(good)[:60], "", "[]", "\0" * 4096, "[" * 5000, json.dumps(good | {"format": 2})]
    bad += [
        json.dumps(good | {key: value})
        for key in good
        for value in ([[]], {"a": []})
        if key not in ("source", "limit_name", "running", "locked", "kills", "cached")
    ]
    bad += [json.dumps(good | {"time": value}) for value in (1e300, float("nan"))]
    for text in bad:
        (tmp_path / "nbmem/crashes/dead.json").write_text(text)
        assert told() == "", text


def test_a_record_of_format_1_is_read(leave, tmp_path):
    (tmp_path / "nbmem/crashes").mkdir(parents=True)
    record = {
        **{"format": 1, "notebook": "train.ipynb", "kernel": "", "pid": 1, "locked": True, "kills": {}},
        **{"cell": 7, "source": "fit(<b>)", "time": time.time(), "running": True, "burst": 0},
        **{
            "climb": [[0, 2**30], [90, 23 * 2**29]],
            "limit": 12 * 2**30,
            "limit_name": "the container's limit",
        },
        "holders": [["`model`", 2**30]],
    }
    (tmp_path / "nbmem/crashes/a.json").write_text(json.dumps(record))
    assert "RAM was at 11.5 GiB of 12.0 GiB" in told()
