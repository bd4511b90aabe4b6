import gc
import os
import textwrap

import pytest

from support import gpu
from support.forked import ForkedKernel
from support.kernel import PRELUDE
from support.selections import PINS, QUICK, SLOW_UNITS
from support.shell import Shell

os.environ["OMP_NUM_THREADS"] = "1"  # As in the kernels: torch's idle threads would spin.


def pytest_itemcollected(item):
    name = item.nodeid.removeprefix("tests/")
    is_light = name.startswith("unit/") and "notebook" not in item.fixturenames
    is_quick = (is_light or name.startswith(QUICK)) and not name.startswith(SLOW_UNITS)
    if not is_quick:
        item.add_marker(pytest.mark.slow)
    is_first_case = not hasattr(item, "callspec") or not any(item.callspec.indices.values())
    if is_first_case and (is_quick or name.startswith(PINS)):
        item.add_marker(pytest.mark.pins)


@pytest.fixture(scope="session")
def simulated_environment():
    return gpu.simulated_environment()


@pytest.fixture(scope="session")
def gpu_environment():
    return {} if gpu.has_real_gpu() else gpu.simulated_environment()


@pytest.fixture(scope="module")
def shared_kernel():
    with ForkedKernel("torch._dynamo", "pandas", "frozen") as kernel:
        kernel.warm_up()
        yield kernel


@pytest.fixture
def notebook(shared_kernel):
    """A real kernel with nbmem loaded and an empty namespace. `mib(n)` makes a tensor of n MiB."""
    shared_kernel.start_over()
    return shared_kernel


@pytest.fixture(scope="module")
def shared_shell():
    with Shell() as shell:
        yield shell


@pytest.fixture
def shell(shared_shell):
    """Like `notebook`, but in this process: for tests that need IPython and nothing of a kernel."""
    shared_shell.run("%reset -f")
    shared_shell.warm_up()  # It also hides what pytest has made since the last test.
    shared_shell.start_over()
    return shared_shell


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
    session.history.library_notes.clear()  # They are about an earlier test's heap.
    Script()  # its imports come first
    gc.collect()
    # This hides pytest's heap from every look. It stays frozen, so the next collection is quick.
    gc.freeze()
    yield Script
    session.store.forget()


@pytest.fixture
def script(new_script):
    made = new_script()
    gc.disable()  # so that garbage waits to be found
    yield made
    gc.enable()
    made.names.clear()
