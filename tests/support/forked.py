"""A real kernel that starts with its imports done, because importing torch takes longer than most tests."""

import functools
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from jupyter_client import BlockingKernelClient, write_connection_file

from support.kernel import TIMEOUT, Kernel, address, connect, environment_in


@functools.cache
def _server(imports, variables):
    """It ends when pytest does, which closes its input."""
    scratch = tempfile.TemporaryDirectory()
    server = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("fork_server.py"), *imports],
        env=environment_in(scratch.name) | dict(variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    return server, scratch


class _Manager:
    """As much of jupyter_client's as `Kernel` uses."""

    def __init__(self, pid):
        self._process = psutil.Process(pid)

    def is_alive(self):
        return self._process.is_running()

    def interrupt_kernel(self):
        os.killpg(self._process.pid, signal.SIGINT)

    def shutdown_kernel(self, now):
        if self.is_alive():
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(TIMEOUT)


class ForkedKernel(Kernel):
    """A new process each time, which has never run a cell or imported nbmem."""

    def __init__(self, *imports: str, **variables: str) -> None:
        self._imports = imports
        super().__init__(**variables)

    def _start(self, folder, variables):
        if sys.platform != "linux":  # Elsewhere, a fork is not safe.
            return super()._start(folder, variables)
        file = str(Path(folder, "kernel.json"))
        write_connection_file(file, key=secrets.token_hex().encode(), **address())
        server, _ = _server(self._imports, frozenset(variables.items()))
        print(json.dumps([folder, environment_in(folder) | variables]), file=server.stdin, flush=True)
        manager, client = _Manager(int(server.stdout.readline())), BlockingKernelClient()
        client.load_connection_file(file)
        connect(client, hb=False)
        return manager, client
