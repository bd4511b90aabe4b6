import gc
import textwrap

import pytest

from support import gpu
from support.kernel import PRELUDE, Kernel


@pytest.fixture(scope="session")
def simulated_environment():
    return gpu.simulated_environment()


@pytest.fixture(scope="session")
def gpu_environment():
    return {} if gpu.has_real_gpu() else gpu.simulated_environment()


@pytest.fixture(scope="module")
def shared_kernel():
    with Kernel() as kernel:
        kernel.warm_up()
        yield kernel


@pytest.fixture
def notebook(shared_kernel):
    """A real kernel with nbmem loaded and an empty namespace. `mib(n)` makes a tensor of n MiB."""
    shared_kernel.start_over()
    return shared_kernel


class Script:
    """A plain module's globals in this process, with no IPython."""

    def __init__(self):
        self.names = {"__name__": "script", "DEVICE": "cpu"}
        self.run("\n".join(line for line in PRELUDE.splitlines() if "postpone" not in line))

    def run(self, code):
        exec(textwrap.dedent(code), self.names)

    def value(self, expression):
        return eval(expression, self.names)

    def holders(self):
        return {holder.name: holder for holder in self.value("nbmem.report()").holders}


@pytest.fixture
def new_script(tmp_path, monkeypatch):
    from nbmem.session import session

    monkeypatch.setattr(session.settings, "undo_folder", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Script()  # its imports come first
    gc.collect()
    gc.freeze()  # hides pytest's own heap, and what other tests left, from every look
    yield Script
    session.store.forget()
    gc.unfreeze()


@pytest.fixture
def script(new_script):
    made = new_script()
    gc.disable()  # so that garbage waits to be found
    yield made
    gc.enable()
    made.names.clear()
