"""A script in gVisor's real sandbox. It has no network, and no cgroup is made for it."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from support import native
from support.kernel import TIMEOUT, environment_in

SCRIPT = """
import json, os, time
import nbmem
from nbmem.devices.host.systems import SYSTEM
from nbmem.devices.host.workers import Workers

inherited, workers = bytearray(b"x" * 2**26), Workers()
workers.estimate(0)
go, ready = os.pipe(), os.pipe()
if not (child := os.fork()):
    os.read(go[0], 1)
    own = b"y" * (96 * 2**20)
    os.write(ready[1], b".")
    os.read(go[0], 1)
    os._exit(0)
time.sleep(2)  # the longest pause between two searches for workers
at_first = workers.estimate(0)
os.write(go[1], b"."), os.read(ready[0], 1)
later, in_report = workers.estimate(0), nbmem.report().devices["cpu"].workers
os.write(go[1], b"."), os.waitpid(child, 0)

small = [bytearray(b"z" * 2**16) for _ in range(5000)]
kept = small[::100]
del small
nbmem.cleanup()
print(json.dumps([SYSTEM.name, [at_first, later, in_report], nbmem.report().to_dict()]))
"""


def test_workers_have_a_size_and_trimmed_pages_are_no_cache(tmp_path):
    if not shutil.which("runsc"):
        native.missing("gVisor", "runsc")
    if os.getuid():
        pytest.skip("runsc needs root")
    sandbox = ["runsc", "--ignore-cgroups", "--network=none", f"--root={tmp_path}", "do"]
    command, environment = [*sandbox, sys.executable, "-c", SCRIPT], environment_in(str(tmp_path))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    name, in_workers, report = json.loads(done.stdout)
    assert name == "gVisor"
    assert [nbytes / 2**20 for nbytes in in_workers] == pytest.approx([0, 96, 96], abs=16)
    assert report["findings"] == [] and report["devices"]["cpu"]["cached"] is None
    assert "gVisor" in report["unknown"]["cpu"]["cached"]
