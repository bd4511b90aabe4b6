import contextlib

import pytest

from support.gpu import GpuKernel, prepare


@pytest.fixture(scope="module")
def shared_kernel(gpu_environment):
    with GpuKernel(gpu_environment) as kernel:
        yield kernel


@pytest.fixture
def notebook(shared_kernel):
    """On a GPU if there is one, and otherwise on cudasim."""
    prepare(shared_kernel).run(
        "torch.cuda.is_initialized() and torch._C._cuda_clearCublasWorkspaces(); emptied();"
    )
    return shared_kernel


def starter(environment):
    with contextlib.ExitStack() as kernels:
        yield lambda **variables: prepare(kernels.enter_context(GpuKernel(environment, **variables)))


@pytest.fixture
def start(gpu_environment):
    """Starts a kernel with more environment variables."""
    yield from starter(gpu_environment)


@pytest.fixture
def simulate(simulated_environment):
    """The same, always on cudasim: for conditions that cannot be ordered from a real driver."""
    yield from starter(simulated_environment)
