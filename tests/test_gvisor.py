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
import json, mmap, os, tempfile, time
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

file, before = tempfile.TemporaryFile(), nbmem.report().devices["cpu"]
file.truncate(2**27)
mapped, shared = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), mmap.mmap(-1, 2**25)
mapped[::4096], shared.write(bytes(2**25))
after = nbmem.report().devices["cpu"]
growth = after.used - before.used, after.counted - before.counted

small = [bytearray(b"z" * 2**16) for _ in range(5000)]
kept = small[::100]
del small
nbmem.cleanup()
print(json.dumps([SYSTEM.name, [at_first, later, in_report], growth, nbmem.report().to_dict()]))
"""


def test_workers_count_files_do_not_and_trimmed_pages_are_no_cache(tmp_path):
    if not shutil.which("runsc"):
        native.missing("gVisor", "runsc")
    if os.getuid():
        pytest.skip("runsc needs root")
    sandbox = ["runsc", "--ignore-cgroups", "--network=none", f"--root={tmp_path}", "do"]
    command, environment = [*sandbox, sys.executable, "-c", SCRIPT], environment_in(str(tmp_path))
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    name, in_workers, growth, report = json.loads(done.stdout)
    assert name == "gVisor"
    assert [nbytes / 2**20 for nbytes in in_workers] == pytest.approx([0, 96, 96], abs=16)
    assert [nbytes / 2**20 for nbytes in growth] == pytest.approx([128 + 32, 32], abs=16)
    assert report["findings"] == [] and report["devices"]["cpu"]["cached"] is None
    assert "gVisor" in report["unknown"]["cpu"]["cached"]
