"""What the guard says: whom it blames, the command that it offers, and where its traceback ends.

The margins here are about 35 MiB, which growth at full speed can cross while the sampler waits for a core.
So the loops grow slowly, and test_guard.py has the fast ones.
"""

import re

import pytest

from support import needs_linux
from support.kernel import MIB
from support.limits import LimitedKernel, anonymous

pytestmark = needs_linux
START = """
%load_ext nbmem
import collections, multiprocessing, sys, threading, time, traceback, types, nbmem, numpy as np, torch
from torch import nn

def chunk(mib=1):
    time.sleep(0.003 * mib)
    return np.ones(mib * 2**17)

def pace(count, every):
    count % every or time.sleep(0.003)

def fill(into):
    while True: into.append(chunk())
"""


@pytest.fixture(scope="module")
def shared():
    with LimitedKernel() as started:
        started.run(START)
        started.warm_up()
        started.run("torch.optim.Adam(nn.Linear(1, 1).parameters()).step()")
        yield started


@pytest.fixture
def kernel(shared):
    yield shared
    shared.lift_limit()
    shared.cells("%reset -f\n%xmode Context", "%memundo --forget\n%memclean --no-undo", START)


def stop(kernel, code):
    outcome = kernel.run(code, raises=True)
    assert outcome.error.startswith("MemoryGuard")
    return outcome


# Blame


@pytest.mark.parametrize("room", [25, 200])
@pytest.mark.parametrize(
    "code",
    ["[slowly() for _ in range(999)]", "alias = feats; new = chunk(6); [slowly(2) for _ in range(999)]"],
    ids=["untouched", "a new name"],
)
def test_a_variable_that_does_not_grow_is_only_called_the_largest(kernel, code, room):
    kernel.run("feats = [np.ones(2**17) for _ in range(300)]")
    # With little room, a busy machine could pass the limit between two of the guard's samples.
    kernel.run(f"def slowly(mib=1): return time.sleep(0.5 * mib / {room}) or chunk(mib)")
    kernel.limit(room)
    outcome = stop(kernel, code)
    assert "is growing" not in outcome.error + outcome.text
    assert "The largest holder is feats, with about 300 MiB" in outcome.error


def test_nbmems_own_variables_are_never_named(kernel):
    """Its history has the size of each list that was deleted."""
    kernel.cells("words = [str(n) * 200 for n in range(150_000)]", "len(words)", "del words")
    kernel.limit(200)
    error = stop(kernel, "[chunk() for _ in range(999)]").error
    assert "No variable was seen to keep growing" in error and "largest holder" not in error


def test_a_variable_too_deep_to_measure_is_not_suspected_in_a_cell_that_ignores_it(kernel):
    kernel.run("chain = None\nfor _ in range(20_000): chain = [chain]")
    kernel.limit(100)
    assert "chain" not in stop(kernel, "[chunk() for _ in range(999)]").error


@pytest.mark.parametrize("width", [512, 1024])
def test_a_training_loop_that_levels_off_near_the_limit_blames_nothing(kernel, width):
    kernel.run(f"""
        feats = np.ones(400 * 2**17)
        model = nn.Sequential(*(nn.Linear({width}, {width}) for _ in range(8)))
        opt, losses, x = torch.optim.Adam(model.parameters()), [], torch.ones(200, {width})
    """)
    kernel.limit(width // 4 + 40)
    text = kernel.run("""
        for _ in range(5):
            opt.zero_grad()
            loss = model(x).sum(); time.sleep(0.05)
            loss.backward(); time.sleep(0.05)
            opt.step(); time.sleep(0.05)
            losses.append(loss.item())
    """).text
    assert "nbmem: RAM is at" in text or width == 512
    assert "is growing" not in text


@pytest.mark.parametrize(
    ("code", "culprit"),
    [
        ("kept = [chunk() for _ in range(130)]\nlater = []\nfill(later)", "later"),
        ("by_class = {0: [], 1: []}\nfill(by_class[0])", "by_class"),
        ("data = bytearray()\nwhile True: data += chunk().tobytes()", "data"),
    ],
    ids=["after the warning", "of a fixed length", "no container"],
)
def test_what_does_grow_is_named(kernel, code, culprit):
    kernel.limit(320)
    assert f" {culprit} is growing" in stop(kernel, code).error


def test_a_quick_cell_is_not_blamed_for_its_workers(kernel):
    kernel.run("""
        fork = multiprocessing.get_context('fork')
        requests, done = fork.Semaphore(0), fork.Semaphore(0)
        def work():
            kept = []
            while requests.acquire(): kept.append(np.ones(20 * 2**17)); done.release()
        worker = fork.Process(target=work, daemon=True); worker.start()
    """)
    kernel.run(f"%memguard {anonymous(kernel.process.pid) + 150 * MIB}")
    try:
        outcomes = [kernel.run("requests.release(); done.acquire();", raises=None) for _ in range(8)]
    finally:
        kernel.run("worker.kill(); worker.join()")
    text = "".join(outcome.error + outcome.text for outcome in outcomes)
    assert "Workers grew by about" in text
    assert not re.search(r"ran to its end|added \d\d MiB", text)


# The command

TINY = "m, x, losses = nn.Linear(4, 4), torch.ones(2, 4), []\n"
LEAKS = {
    "a global": ("feats = []\nwhile True: feats.append(chunk())", "%memclean feats"),
    "two names": ("a = b = []\nwhile True: b.append(chunk())", "%memclean a b"),
    "an argument": ("feats = []\nfill(feats)", "%memclean feats sys.last_traceback"),
    "an attribute": (
        "run = types.SimpleNamespace(log={'x': []})\nfill(run.log['x'])",
        "run.log['x'].clear()\n%memclean",
    ),
    "also an attribute": (
        "feats = []\nrun = types.SimpleNamespace(all=feats)\nfill(feats)",
        "run.all.clear()\n%memclean",
    ),
    "a local": ("fill([])", "%memclean"),
    "the largest": (
        "feats = [chunk() for _ in range(130)]\n[chunk() for _ in range(999)]",
        "%memclean feats",
    ),
    "small objects": (
        "rows = []\nwhile True: rows.append([str(len(rows))] * 40); pace(len(rows), 4000)",
        "%memclean rows --no-undo",
    ),
    "many tensors": (
        "rows = []\nwhile True: rows.append(torch.ones(2**13)); pace(len(rows), 32)",
        "%memclean rows --no-undo",
    ),
    "text": (
        "rows = []\nwhile True: rows.append('é' * 2**17 + str(len(rows))); pace(len(rows), 8)",
        "%memclean rows --no-undo",
    ),
    "graphs": (f"{TINY}while True: losses.append(m(x).mean())", "%memclean losses --no-undo"),
}


def command_in(error):
    return error.partition(":\n")[2]


@pytest.mark.parametrize("kind", LEAKS)
def test_the_command_of_a_stop_frees_the_memory(kernel, kind):
    code, expected = LEAKS[kind]
    kernel.limit(220)
    command = command_in(stop(kernel, code).error)
    assert command == expected
    before = anonymous(kernel.process.pid)
    kernel.run(command)
    assert before - anonymous(kernel.process.pid) > 100 * MIB


def test_saving_text_for_undo_near_the_limit_is_refused_before_it_passes_it(kernel):
    kernel.run("rows = ['é' * 2**17 + str(n) for n in range(2000)]")
    kernel.limit(100)
    before = anonymous(kernel.process.pid)
    outcome = kernel.run("%memclean rows", raises=None)
    assert "--no-undo" in outcome.error + outcome.text
    assert anonymous(kernel.process.pid) - before < 70 * MIB
    kernel.run("assert len(rows) == 2000")


def test_a_list_that_a_cell_has_shown_is_freed_too(kernel):
    shown = kernel.run("feats = []; feats").count
    kernel.limit(220)
    command = command_in(stop(kernel, "while True: feats.append(chunk())").error)
    assert command == f"%memclean feats Out[{shown}]"
    before = anonymous(kernel.process.pid)
    kernel.run(command)
    assert before - anonymous(kernel.process.pid) > 100 * MIB


def test_a_stop_after_a_small_cell_has_a_command_too(kernel):
    kernel.run("feats = [np.ones(2**17) for _ in range(200)]")
    kernel.limit(50)
    errors = (kernel.run("feats.append(np.ones(3 * 2**17))", raises=None).error for _ in range(20))
    command = command_in(next(filter(None, errors)))
    before = anonymous(kernel.process.pid)
    kernel.run(command)
    assert before - anonymous(kernel.process.pid) > 190 * MIB


# The traceback

FOREIGN_FRAME = r"nbmem/|skipping hidden|File .*site-packages"
STOPS = {
    "in a library": "rows, noise = [], np.random.rand(2**16)\n"
    "while True: rows.append(np.sort(noise, kind='stable'))",
    "swallowed": "rows = []\nwhile True:\n  try: fill(rows)\n  except Exception: pass",
    "in a handler": "rows = []\ntry: fill(rows)\nexcept MemoryError: fill(rows)",
    "after a save": "rows = []\nwhile True:\n  with open('saved', 'wb') as f: rows.append(chunk())",
    "before a step": "m = nn.Linear(3000, 3000); m(torch.ones(3000)).sum().backward()\n"
    "torch.optim.Adam(m.parameters()).step()",
    "in a hook of nbmem": "%%memtrack --lines\nrows = []\n"
    "while True: rows.append(torch.ones(2**18)); [torch.ones(1) for _ in range(50)]",
}


def assert_ends_in_a_cell(kernel, outcome):
    assert not re.search(FOREIGN_FRAME, outcome.traceback), outcome.traceback
    assert "MemoryGuard" in outcome.traceback
    # `%debug` starts in the last frame of one of these, depending on the version of IPython.
    for tb in ("sys.last_value.__traceback__", "get_ipython().InteractiveTB.tb"):
        assert kernel.value(f"list(traceback.walk_tb({tb}))[-1][0].f_globals is globals()")


@pytest.mark.parametrize("kind", STOPS)
def test_the_traceback_ends_in_the_users_line(kernel, kind):
    kernel.limit(150)
    assert_ends_in_a_cell(kernel, stop(kernel, STOPS[kind]))


def test_in_every_mode_of_tracebacks(kernel):
    kernel.limit(150)
    for mode in ("Plain", "Verbose", "Docs", "Minimal"):
        kernel.run(f"%xmode {mode}")
        outcome = stop(kernel, "rows = []\nwhile True: rows.append(chunk())")
        assert not re.search(FOREIGN_FRAME, outcome.traceback)
        kernel.run("%memclean rows --no-undo")


@pytest.mark.skipif("sys.version_info < (3, 11)")
@pytest.mark.parametrize("kind", ["in a library", "after a save", "before a step"])
def test_a_stop_that_is_caught_has_no_frame_of_nbmem(kernel, kind):
    kernel.limit(150)
    code = f"try: exec({STOPS[kind]!r})\nexcept MemoryError: print(traceback.format_exc())"
    shown = kernel.run(code).stdout
    assert "MemoryGuardError" in shown and "nbmem/" not in shown
