from pathlib import Path

import pytest

from acceptance.judge import judge, parse
from support import needs_glibc, require
from support.forked import ForkedKernel

CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))
LIBRARIES = sorted((Path(__file__).parent / "libraries").glob("*.py"))
MODULES = {"pillow": "PIL", "scikit-learn": "sklearn", "tensorflow-cpu": "tensorflow"}
HEALTHY = sorted((Path(__file__).parent / "healthy").glob("*.py"))
NO_BUTTON = {
    "abandoned_prefetch_thread",
    "atexit_handler_keeps_engine",
    "widget_callback_keeps_old_volume",
    "keras_history_keeps_deleted_model",
}
pytestmark = needs_glibc


def require_for(expected):
    require(*(MODULES.get(name, name) for name in expected["needs"]))


@pytest.fixture(scope="module")
def shared_kernel():
    """Reports are much quicker once the libraries' own objects are hidden from the collector."""
    with ForkedKernel("torch._dynamo", "pandas", "frozen") as kernel:
        kernel.run("import matplotlib.pyplot")
        kernel.run("import torchvision; from transformers import BertModel, GPT2Model", raises=None)
        kernel.warm_up()
        yield kernel


def play(path, device, environment):
    expected, _ = parse(path)
    require_for(expected)
    faults, was_freed = judge(path, device, environment)
    assert faults == []
    assert was_freed == (expected["verdict"] == "leak" and path.stem not in NO_BUTTON)


@pytest.mark.parametrize("path", CASES + LIBRARIES, ids=lambda path: path.stem)
def test_on_the_cpu(path):
    play(path, "cpu", {})


@pytest.mark.parametrize("path", [p for p in CASES if "DEVICE" in p.read_text()], ids=lambda path: path.stem)
def test_on_cuda(path, gpu_environment):
    play(path, "cuda", gpu_environment)


@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.stem)
def test_a_healthy_notebook_has_no_leak_after_any_cell(notebook, path):
    expected, cells = parse(path)
    require_for(expected)
    kinds = set()
    for tag, code in cells:
        notebook.run(code, raises=tag == "raises")
        kinds |= {each["kind"] for each in notebook.accusations() if each["verdict"] == "leak"}
    assert kinds == set(expected.get("leaks", []))
