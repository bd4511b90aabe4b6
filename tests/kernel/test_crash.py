import json
import time

import pytest

from support import needs_linux
from support.kernel import MIB, CellError, Kernel
from support.limits import LimitedKernel, anonymous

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


def greeting(variables):
    with Kernel(**variables) as kernel:
        return kernel.run("%load_ext nbmem").text + kernel.run("pass").text


def crash(home):
    with Kernel(**home) as kernel:
        kernel.run("%load_ext nbmem")
        die_of(kernel, KILL)


def test_a_kill_at_the_limit_is_told_once_and_only_to_its_notebook(home, tmp_path):
    with LimitedKernel(**home, MEM_LIMIT="500M") as kernel:
        kernel.cells("%load_ext nbmem", "import time, numpy as np; table = np.ones(2**23)")
        kernel.limit(500 - anonymous(kernel.process.pid) // MIB, guard=False)
        die_of(kernel, GROW)
    (record,) = records(tmp_path)
    assert (record.stat().st_size, record.stat().st_mode & 0o777) == (4096, 0o600)
    assert greeting(home | {"JPY_SESSION_NAME": "other.ipynb"}) == ""
    text = greeting(home)
    for expected in ("probably ran out of memory", "into cell 4", "def predict():", "of 500 MiB (MEM_LIMIT)"):
        assert expected in text
    assert "`preds` in predict()" in text
    assert "`table` 64 MiB" in text
    assert greeting(home) == ""


def test_a_kill_with_memory_to_spare_is_not_blamed_on_it(home):
    crash(home)
    text = greeting(home | {"NBMEM_AUTOLOAD": "1"})
    assert "The previous kernel died" in text
    assert "ran out" not in text


def test_a_normal_end_and_a_living_kernel_leave_nothing_to_tell(home, tmp_path):
    with Kernel(**home) as kernel:
        kernel.cells("%load_ext nbmem", "%reload_ext nbmem")
        kernel.run("import multiprocessing as mp; p = mp.get_context('fork').Process(); p.start(); p.join()")
        assert greeting(home) == ""
        assert len(records(tmp_path)) == 1
    assert records(tmp_path) == []


def test_torn_and_unknown_records_are_skipped(home, tmp_path):
    crash(home)
    (record,) = records(tmp_path)
    good = json.loads(record.read_text())
    bad = [record.read_text()[:60], "", "[]", "\0" * 4096, "[" * 5000, json.dumps(good | {"format": 2})]
    bad += [
        json.dumps(good | {key: value})
        for key in good
        for value in ([[]], {"a": []})
        if key not in ("source", "limit_name", "running", "locked", "kills", "started", "cached")
    ]
    bad += [json.dumps(good | {"time": value}) for value in (1e300, float("nan"))]
    record.unlink()
    for number, text in enumerate(bad):
        record.with_name(f"{number}.json").write_text(text)
    assert greeting(home) == ""


def test_a_record_of_format_1_is_read(home, tmp_path):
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
    assert "RAM was at 11.5 GiB of 12.0 GiB" in greeting(home)


def test_an_unwritable_folder_costs_only_the_record(tmp_path):
    (tmp_path / "file").touch()
    with LimitedKernel(XDG_CACHE_HOME=str(tmp_path / "file")) as kernel:
        assert kernel.run("%load_ext nbmem\nimport time, numpy as np").text == ""
        kernel.limit(400)
        assert "preds in predict()" in kernel.run(GROW, raises=True).error
