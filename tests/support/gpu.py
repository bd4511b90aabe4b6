"""Finds something to run CUDA tests on: a GPU, or else PyTorch's real allocator over tests/cudasim."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.forked import ForkedKernel

CUDASIM = Path(__file__).parent.parent / "cudasim"
_TRY_CUDA = "import json, os, torch; torch.ones(1, device='cuda'); print(json.dumps(dict(os.environ)))"


def _try_cuda(*launcher):
    """The environment in which CUDA worked, or the reason that it did not."""
    try:
        done = subprocess.run(
            [*launcher, sys.executable, "-c", _TRY_CUDA],
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHON": sys.executable},
        )
    except OSError as error:
        return str(error)
    if done.returncode:
        return (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
    variables = json.loads(done.stdout.splitlines()[-1])
    return {name: value for name, value in variables.items() if os.environ.get(name) != value}


@functools.cache
def _simulated():
    return _try_cuda("bash", str(CUDASIM / "run")) if sys.platform == "linux" else "cudasim needs Linux"


@functools.cache
def has_real_gpu():
    return isinstance(_try_cuda(), dict)


def simulated_environment():
    found = _simulated()
    if isinstance(found, str):
        give_up = pytest.fail if os.environ.get("NBMEM_REQUIRE_CUDA") else pytest.skip
        give_up(f"cudasim does not run here: {found}")
    return found


HELPERS = """
import ctypes, os
sim = ctypes.CDLL(None)

def gpu(index=0):
    return nbmem.report().to_dict()['devices'][f'cuda:{index}']

def parts(device):
    return sum(device[name] for name in ('live', 'workspace', 'unattributed', 'cached', 'fragmented'))

def emptied():
    before = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    return before - torch.cuda.memory_reserved()
"""


class GpuKernel(ForkedKernel):
    """Forked from a process that has imported torch and not touched CUDA, so each has GPUs of its own.

    `variables` are set after that import. That is soon enough for all but the choice of allocator.
    """

    def __init__(self, environment, **variables):
        super().__init__("torch._dynamo", "pandas", "frozen", **environment)
        self.run(f"__import__('os').environ.update({variables!r})")
        self.warm_up()


def prepare(kernel):
    kernel.start_over("cuda")
    kernel.run(HELPERS)
    return kernel
