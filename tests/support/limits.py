"""A container's limit, without a cgroup: a thread that kills the test's own kernel at a size."""

import contextlib
import re
import threading
import time

import psutil

from support.forked import ForkedKernel
from support.kernel import MIB, Kernel

LIGHT = "numpy", "nbmem.ipython"  # the imports of a kernel that needs no torch
WITH_TORCH = *LIGHT, "torch._dynamo"


def anonymous(pid):
    with open(f"/proc/{pid}/status") as status:
        return int(re.search(r"RssAnon:\s+(\d+)", status.read())[1]) * 1024


class LimitedKernel(ForkedKernel):
    """With `imports`, it is forked from a process that has done them."""

    def __init__(self, *imports, **variables):
        super().__init__(*imports, **variables)
        self.process = psutil.Process(self.value("__import__('os').getpid()"))
        self._lifted = threading.Event()

    def _start(self, folder, variables):
        return (ForkedKernel if self._imports else Kernel)._start(self, folder, variables)

    def __exit__(self, *details):
        self._lifted.set()
        super().__exit__(*details)

    def limit(self, room_in_mib, guard=True):
        """Kill it once it has taken that much more. Returns the limit in bytes."""
        size = (anonymous(self.process.pid) // MIB + room_in_mib) * MIB
        if guard:
            self.run(f"%memguard {size // MIB}MiB")
        threading.Thread(target=self._watch, args=(size, self._lifted), daemon=True).start()
        return size

    def lift_limit(self):
        self._lifted.set()
        self._lifted = threading.Event()
        self.run("%memguard on")

    def _watch(self, size, lifted):
        with contextlib.suppress(OSError, TypeError, psutil.Error):  # it has ended
            while not lifted.is_set():
                if anonymous(self.process.pid) > size:
                    self.process.kill()
                time.sleep(0.002)
