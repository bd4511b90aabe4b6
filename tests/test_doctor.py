"""`nbmem doctor` passes where nbmem is right, fails where it is wrong, and can be pasted anywhere."""

import getpass
import os
import re
import subprocess
import sys
import textwrap

from support.gpu import GpuKernel
from support.kernel import Kernel

FIGURES = {
    *("Size of a variable", "Change in a cell", "Peak of a cell", "Used by this process", "Free"),
    *("Leak in an old output", "Leak in autograd graphs", "Cache", "Fragmented", "Request that failed"),
    *("Cleanup: predicted", "Cleanup: freed", "Cleanup: given back", "Removed with undo", "Brought back"),
    *("Parked", "Woken by a cell"),
}
ALL_ROWS = {("RAM", each) for each in FIGURES} | {("cuda:0", each) for each in FIGURES}
ALL_ROWS.add(("cuda:0", "Workspace for matrices"))


def verdicts(text):
    found = {}
    for table in text.split("\n\n"):
        header, *lines = table.splitlines()
        for line in lines if header.endswith("Verdict") else ():
            if not line.startswith(" "):
                found[header.split()[0], line.split("  ")[0]] = line.split()[-1]
    return found


def with_fault(folder, code):
    """An environment in which the doctor's child process runs `code` before anything else."""
    guarded = textwrap.indent(textwrap.dedent(code), "    ")
    condition = "import sys\nif 'nbmem.doctor.experiment' in sys.orig_argv:"
    (folder / "sitecustomize.py").write_text(condition + guarded)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


def doctor(folder, variables):
    return subprocess.run(
        [sys.executable, "-m", "nbmem", "doctor"],
        env=os.environ | {"XDG_CACHE_HOME": str(folder), "SECRET": "swordfish"} | variables,
        cwd=folder,
        capture_output=True,
        text=True,
    )


def assert_all(text, verdict):
    found = verdicts(text)
    # Inside a container's limit, the system's figure for free RAM cannot be compared.
    if "a limit applies" in text:
        found["RAM", "Free"] = verdict
    assert {row: found.get(row) for row in ALL_ROWS} == dict.fromkeys(ALL_ROWS, verdict), text


def test_every_figure_agrees_and_nothing_private_is_printed_or_left(tmp_path, gpu_environment):
    done = doctor(tmp_path, gpu_environment | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 0, done.stdout
    assert_all(done.stdout, "ok")
    assert re.search(r"^torch: \d.*\nPackages: ipython \d.*\nLimit on RAM: [\d.]+ .iB", done.stdout, re.M)
    assert not re.search(rf"[/\\]|swordfish|\b{getpass.getuser()}\b", done.stdout + done.stderr)
    assert [each for each in tmp_path.rglob("*") if each.is_file()] == []


def test_every_figure_that_is_wrong_is_a_mismatch(tmp_path, gpu_environment):
    fault = """
        import dataclasses
        from collections.abc import Mapping
        from nbmem import api, records
        from nbmem.devices import registry

        def skewed(value):
            if type(value) is int:
                return value + value // 4
            if isinstance(value, Mapping):
                return {key: skewed(each) for key, each in value.items()}
            if isinstance(value, tuple):
                return getattr(value, "_make", tuple)(map(skewed, value))
            if isinstance(value, records.Record):
                return dataclasses.replace(value, **skewed(vars(value)))
            return value

        for name in ("report", "cells", "cleanup", "park", "failed_allocation"):
            module = api if hasattr(api, name) else registry
            right = getattr(module, name)
            setattr(module, name, lambda *given, right=right, **named: skewed(right(*given, **named)))
    """
    done = doctor(tmp_path, gpu_environment | with_fault(tmp_path, fault))
    assert done.returncode == 1
    assert_all(done.stdout, "MISMATCH")
    assert done.stdout.endswith("Please paste this output into a bug report.\n")


def test_the_magic_reports_faults_and_a_crash_without_their_messages(tmp_path):
    fault = """
        import os, torch
        from nbmem import api, records
        from nbmem.devices import registry
        from nbmem.devices.host.limits import Ram
        from nbmem.session import session

        def fail(*_):
            raise OSError("/home/somebody/secret")

        # This is how a daemon such as earlyoom lowers what is free.
        shared = Ram._shared
        Ram._shared = lambda *given: (
            each._replace(in_ram=(each.in_ram[0], each.in_ram[1] * 9 // 10)) for each in shared(*given)
        )
        del torch._C._DisableTorchDispatch
        api.undo = session.release_undo_leftovers = fail
        api.park = lambda *_, **__: records.Moved("Nothing was parked.")
        registry.failed_allocation = lambda error: error and os._exit(9)
    """
    with Kernel(**with_fault(tmp_path, fault)) as kernel:
        kernel.may_fail = True
        text = kernel.run("%load_ext nbmem\n%memdoctor").text
        assert not kernel.value("'torch' in __import__('sys').modules")
    found = verdicts(text)
    assert (found["RAM", "Size of a variable"], found["RAM", "Parked"]) == ("ok", "MISMATCH")
    assert found["RAM", "Free"] == "unchecked"
    assert found["RAM", "Undo"] == "FAILED" and "Undo: OSError in experiment.undo, line" in text
    assert re.search(r"nbmem could not [\w ']+ \(OSError\)", text) and "secret" not in text
    assert "Missing private API: torch._C._DisableTorchDispatch, for " in text
    assert "its process ended early, with status 9" in text


def test_it_does_not_start_without_room():
    with Kernel() as kernel:
        refusal = kernel.run("%load_ext nbmem\n%memguard 500MiB\n%memdoctor", raises=True)
    assert "needs 1.0 GiB of RAM" in refusal.error


def test_a_nearly_full_gpu_is_left_alone(simulated_environment):
    with GpuKernel(simulated_environment, CUDASIM_DEVICES="2", CUDASIM_CAPACITY_MIB="900,2000") as kernel:
        kernel.run("import ctypes; from nbmem.doctor import meters")
        assert kernel.value("[each.has_room(2**28) for each in meters.every_device()]") == [True, False, True]
        assert kernel.value("[ctypes.CDLL(None).cudasim_has_context(n) for n in (0, 1)]") == [0, 1]


def test_its_impossible_request_takes_nothing_with_expandable_segments(simulated_environment):
    with GpuKernel(simulated_environment, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as kernel:
        kernel.run("import torch; from nbmem.doctor import experiment, meters; torch.ones(1, device='cuda');")
        step = "experiment.Experiment(None, meters.CudaMeter('cuda:0')).out_of_memory()"
        assert kernel.value(f"[row.verdict for row in {step}]") == ["ok"]
        assert kernel.value("torch.cuda.max_memory_reserved()") == 2 * 2**20
