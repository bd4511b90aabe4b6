import importlib.util
from pathlib import Path

import pytest

from acceptance.judge import judge, parse
from support import needs_glibc

CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))
NO_BUTTON = {"abandoned_prefetch_thread", "atexit_handler_keeps_engine", "widget_callback_keeps_old_volume"}
pytestmark = needs_glibc


def play(path, device, environment):
    expected, _ = parse(path)
    for module in expected["needs"]:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")
    faults, was_freed = judge(path, device, environment)
    assert faults == []
    assert was_freed == (expected["verdict"] == "leak" and path.stem not in NO_BUTTON)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_on_the_cpu(path):
    play(path, "cpu", {})


@pytest.mark.parametrize("path", [p for p in CASES if "DEVICE" in p.read_text()], ids=lambda path: path.stem)
def test_on_cuda(path, gpu_environment):
    play(path, "cuda", gpu_environment)
