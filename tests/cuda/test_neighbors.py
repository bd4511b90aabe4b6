"""Two kernels on one ledger of cudasim's, so that each sees the other through NVML."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from support.kernel import MIB, Kernel

SECRET = "do-not-show-this"


@pytest.fixture(scope="module")
def machine(simulated_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("machine")
    variables = {"CUDASIM_LEDGER": str(folder / "ledger"), "XDG_CACHE_HOME": str(folder), "TOKEN": SECRET}
    return simulated_environment | variables | {"CUDASIM_CAPACITY_MIB": "2048", "CUDASIM_DEVICES": "2"}


@pytest.fixture(scope="module")
def yesterday(machine):
    """It has 1100 MiB: its context, 200 in use and 600 of cache."""
    with Kernel(**machine, JPY_SESSION_NAME="work/yesterday <b>.ipynb") as kernel:
        kernel.run("%load_ext nbmem\nimport os, torch")
        kernel.run("kept = torch.empty(50 * 2**20, device='cuda'); torch.empty(150 * 2**20, device='cuda');")
        yield kernel.value("os.getpid()")


@pytest.fixture
def today(machine, yesterday):
    with Kernel(**machine, JPY_SESSION_NAME="today.ipynb") as kernel:
        kernel.run("%load_ext nbmem\nimport ctypes, os, sys")
        yield kernel


def top(machine, *options, **variables):
    command = [sys.executable, "-m", "nbmem", "top", *options]
    return subprocess.check_output(command, env=os.environ | machine | variables, text=True)


def on_gpus(machine, **variables):
    return [row for row in json.loads(top(machine, "--json", **variables)) if row["device"] != "cpu"]


def test_it_is_named_before_the_first_cuda_call_and_under_the_error(today, yesterday):
    outcome = today.run("%memtop")
    assert "cuda:0: 1.1 GiB used of 2.0 GiB" in outcome.text and "cuda:1: 0 B used" in outcome.text
    assert f"`yesterday <b>.ipynb` (pid {yesterday}): 1.1 GiB, 600 MiB of it cache, idle for" in outcome.text
    assert "today.ipynb (this one)" in outcome.text and "<b>." not in outcome.bundles[0]["text/html"]
    (row,) = (each for each in today.report()["neighbors"] if each["device"] != "cpu")
    assert row.pop("idle") > 0 and row == {
        "pid": yesterday,
        "user": psutil.Process().username(),
        "command": psutil.Process(yesterday).name(),
        "notebook": "work/yesterday <b>.ipynb",
        "device": "cuda:0",
        "bytes": 1100 * MIB,
        "cached": 600 * MIB,
    }
    assert today.value("'torch' in sys.modules, ctypes.CDLL(None).cudasim_has_context(0)") == [False, 0]

    text = today.run("import torch; torch.empty(200 * 2**20, device='cuda')", raises=True).text
    assert "Another process: 1.1 GiB" in text and "`yesterday <b>.ipynb`" in text and "today" not in text
    assert "yesterday <b>.ipynb" in today.run("%memreport").text
    today.run("%memtop")
    assert today.value("ctypes.CDLL(None).cudasim_has_context(1)") == 0


def test_no_room_even_for_a_context(today):
    today.run("os.environ['CUDASIM_FOREIGN_MIB'] = '800'")
    text = today.run("import torch; torch.ones(1, device='cuda')", raises=True).text
    assert "`yesterday <b>.ipynb`" in text and "5000000" in text


def test_the_command(machine, yesterday):
    text, as_json = top(machine), top(machine, "--json")
    assert "yesterday <b>.ipynb" in text and SECRET not in text + as_json
    (in_ram,) = (row for row in json.loads(as_json)[1:] if row["pid"] == yesterday)
    assert in_ram["bytes"] == pytest.approx(psutil.Process(yesterday).memory_full_info().uss, rel=0.7)
    assert [row["device"] for row in on_gpus(machine, CUDA_VISIBLE_DEVICES="1,0")] == ["cuda:1"]
    assert [row["device"] for row in on_gpus(machine, CUDA_VISIBLE_DEVICES="1")] == ["gpu:0"]
    assert "NVML shows no GPU" in top(machine, CUDASIM_NVML_INIT_ERROR="9")


@pytest.mark.parametrize("view", ["hostpid", "nomemory", "empty", "unsupported"])
def test_what_is_hidden_is_unknown(machine, yesterday, view):
    whole, kernel = on_gpus(machine, CUDASIM_NVML_PROCESSES=view)
    assert (whole["bytes"], whole["user"], whole["notebook"]) == (1100 * MIB, None, None)
    assert (kernel["pid"], kernel["bytes"], kernel["cached"]) == (yesterday, None, 600 * MIB)


def test_a_process_without_nbmem_and_a_damaged_record(machine, yesterday):
    code = "import torch; torch.ones(1, device='cuda:1'); print(flush=True); input()"
    environment = os.environ | machine | {"JPY_SESSION_NAME": "plain.ipynb"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, SECRET], env=environment, **pipes) as other:
        other.stdout.readline()
        old = {"format": 1, "pid": other.pid, "time": 1e9, "notebook": "old.ipynb", "running": False}
        for name, record in (("old", old), ("odd", old | {"time": "?"}), ("list", [])):
            with open(f"{machine['XDG_CACHE_HOME']}/nbmem/crashes/{name}.json", "w") as file:
                json.dump(record, file)
        row = on_gpus(machine)[-1]
        other.communicate(b"\n")
    assert (row["pid"], row["device"], row["notebook"]) == (other.pid, "cuda:1", "plain.ipynb")
    assert (row["cached"], row["idle"]) == (None, None) and SECRET not in str(row)
