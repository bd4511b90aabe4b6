"""Windows Python under Wine, which `tests/windows/setup` builds."""

import os
import subprocess
from pathlib import Path

import pytest
from jupyter_client import BlockingKernelClient

from support.kernel import TIMEOUT, Kernel, connect, environment_in, eventually

_PROJECT = Path(__file__).parents[2]


def windows_path(path):
    """Wine shows the whole of Linux's file system as drive Z."""
    return "Z:" + str(path).replace("/", "\\")


def python_command():
    """Skips the test if Windows Python is not built. With NBMEM_REQUIRE_WINDOWS, as in CI, fails instead."""
    folder = Path(os.environ.get("NBMEM_WINDOWS_FOLDER") or _PROJECT / ".venvs/windows").absolute()
    if not (folder / "python/Lib/site-packages/torch").is_dir():
        end = pytest.fail if os.environ.get("NBMEM_REQUIRE_WINDOWS") else pytest.skip
        end(f"There is no Windows Python in {folder}. On Debian, run: tests/windows/setup")
    return [str(_PROJECT / "tests/windows/python"), str(folder)]


def _environment(folder, variables):
    paths = {name: windows_path(folder) for name in ("IPYTHONDIR", "XDG_CACHE_HOME")}
    return environment_in(folder) | paths | variables


def run_python(folder, *arguments, **variables):
    """Run Windows Python to its end, with its files in `folder`. The output is bytes."""
    return subprocess.run(
        [*python_command(), *arguments],
        env=_environment(str(folder), variables),
        cwd=folder,
        capture_output=True,
        timeout=TIMEOUT,
    )


class _Manager:
    """As much of jupyter_client's as `Kernel` uses. Cells cannot be interrupted."""

    def __init__(self, process, client):
        self._process, self._client = process, client

    def is_alive(self):
        return self._process.poll() is None

    def shutdown_kernel(self, now):
        if now:
            self._process.kill()
        else:
            self._client.shutdown()
        self._process.wait(TIMEOUT)


class WindowsKernel(Kernel):
    """`pid` is its pid on Linux, by which a test can measure it independently."""

    def _start(self, folder, variables):
        file = Path(folder, "kernel.json")
        command = [*python_command(), "-m", "ipykernel_launcher", "-f", windows_path(file)]
        quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        process = subprocess.Popen(command, env=_environment(folder, variables), cwd=folder, **quiet)
        self.pid, client = process.pid, BlockingKernelClient()
        try:
            # The kernel chooses its own ports, since another test could take ones that were chosen for it.
            eventually(lambda: process.poll() is not None or (file.exists() and "}" in file.read_text()))
            client.load_connection_file(str(file))
            connect(client, hb=False)
        except BaseException:
            process.kill()
            raise
        return _Manager(process, client), client

    def __exit__(self, *_):
        self.manager.shutdown_kernel(now=True)
        self.client.stop_channels()
        self.scratch.cleanup()
