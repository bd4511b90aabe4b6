"""What a stop leaves behind. Every kernel here is killed from outside when it passes the limit."""

import re

import pytest

from support import needs_linux
from support.kernel import MIB
from support.limits import LIGHT, WITH_TORCH, LimitedKernel, anonymous

pytestmark = needs_linux
START = """
%load_ext nbmem
import asyncio, os, pickle, subprocess, sys, threading, time, weakref, nbmem, numpy as np
rows = []

def chunk(mib=1):
    time.sleep(0.004 * mib)
    return np.ones(mib * 2**17)

def room():
    '''In MiB.'''
    pages = open('/proc/self/statm').read().split()
    return (LIMIT - (int(pages[1]) - int(pages[2])) * os.sysconf('SC_PAGESIZE')) / 2**20

def fill_until(mib):
    while room() > mib:
        rows.append(chunk())
"""
TORCH = "import torch; from torch import nn"
with_torch = pytest.mark.parametrize("kernel", [WITH_TORCH], indirect=True, ids=["torch"])


@pytest.fixture
def kernel(request):
    with LimitedKernel(*getattr(request, "param", LIGHT)) as started:
        started.run(START)
        yield started


def limit(kernel, room_in_mib=400):
    """With that much room, the guard's margin is 32 to 60 MiB."""
    size = kernel.limit(room_in_mib)
    kernel.run(f"LIMIT = {size}")
    return size


def explanation(kernel, code):
    """Without a limit of the kernel's own, the other processes on a busy machine would be the cause."""
    limit(kernel, 1000)
    return kernel.run(code, raises=True).text


@with_torch
def test_a_list_of_tiny_graphs_is_named_and_there_is_room_to_explain(kernel):
    kernel.run(f"{TORCH}\nm, x, losses = nn.Linear(4, 4), torch.ones(2, 4), []")
    start, size = anonymous(kernel.process.pid), limit(kernel, 300)
    error = kernel.run(
        """
        try:
            for i in range(10**6): losses.append(m(x).mean())
        except nbmem.MemoryGuardError as stop:
            print(stop); left = room()
        """
    ).stdout
    held = int(re.search(r"losses is growing, and holds about (\d+) MiB", error)[1])
    left = kernel.value("left")
    assert left > 24
    assert held == pytest.approx((size - start) / MIB - left, rel=0.3)


@pytest.mark.parametrize(
    "heap",
    [
        "data = [[n] for n in range(2_500_000)]",
        "data = np.empty(10**6, object)\nfor n in range(10**6): data[n] = [n]",
        "def tree(depth): return [tree(depth - 1) for _ in range(4)] if depth else np.ones(1)\n"
        "a, b, c, d, e, f, g, h = (tree(8) for _ in range(8))",
    ],
)
def test_the_stop_itself_takes_little_memory_whatever_the_heap(kernel, heap):
    kernel.run(heap)
    limit(kernel, 200)
    kernel.run("""
        import tracemalloc
        fill_until(70)
        try:
            tracemalloc.start()
            while True: rows.append(chunk())
        except nbmem.MemoryGuardError:
            now, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
    """)
    assert kernel.value("peak - now") < 8 * MIB


@pytest.mark.parametrize("item", ["{'id': len(rows), 'text': os.urandom(900).hex()}", "os.urandom(2**20)"])
def test_python_data_that_fills_ram_is_named_by_the_error_and_by_its_explanation(kernel, item):
    limit(kernel)
    outcome = kernel.run(f"while True: rows.append({item})", raises=True)
    assert "rows is growing" in outcome.error and "Results are piling up: `rows`" in outcome.text


def test_a_variable_too_deep_to_weigh_is_still_mentioned(kernel):
    limit(kernel)
    error = kernel.run(
        """
        chain = None
        for _ in range(20_000): chain = [chain]
        while True: chain = [chain, os.urandom(2000)]
        """,
        raises=True,
    ).error
    assert "It may be in chain" in error


@pytest.mark.parametrize(
    "code",
    [
        "for _ in range(3): subprocess.run(['sleep', '0.5'], preexec_fn=lambda: time.sleep(0.5))",
        "for _ in range(20): subprocess.run(['sleep', '0.05'], preexec_fn=lambda: time.sleep(0.05))",
    ],
)
def test_a_fork_is_not_a_second_copy_of_the_kernel(kernel, code):
    kernel.run("data = np.ones(400 * 2**17)")
    limit(kernel, 200)
    assert "nbmem" not in kernel.run(code).text


def test_a_child_that_runs_in_the_kernels_own_memory_adds_nothing(kernel):
    """`posix_spawn` uses `vfork`, and this child then waits to open a pipe."""
    kernel.run("""
        import ctypes
        data, libc, actions = np.ones(400 * 2**17), ctypes.CDLL(None), ctypes.create_string_buffer(1024)
        os.mkfifo('pipe')
        libc.posix_spawn_file_actions_init(actions)
        libc.posix_spawn_file_actions_addopen(actions, 0, b'pipe', os.O_RDONLY, 0)
        arguments = None, b'true', actions, None, (ctypes.c_char_p * 2)(b'true'), None
        spawner = threading.Thread(target=libc.posix_spawnp, args=arguments)
    """)
    limit(kernel, 200)
    outcome = kernel.run("""
        try: spawner.start(); time.sleep(1)
        finally: open('pipe', 'w').close(); spawner.join()
    """)
    assert outcome.text == ""


# Saves

STATE = """
import io, json, zipfile
class Part:
    '''Saving one takes a MiB, which `rows` keeps, so the stop is bound to be due inside the save.'''
    def __reduce__(self):
        rows.append(chunk())
        return bytes, (bytes(20_000),)

def parts(count=10):
    return [Part() for _ in range(count)]
"""
UNPICKLE = "pickle.load(open('saved', 'rb'))"
SAVES = {
    "torch": (TORCH, "torch.save(parts(), 'saved')", "torch.load('saved', weights_only=False)"),
    "pickle": ("", "with open('saved', 'wb') as f: pickle.dump(parts(), f)", UNPICKLE),
    "pickle, with no name for the file": ("", "pickle.dump(parts(), open('saved', 'wb'))", UNPICKLE),
    "numpy": ("", "np.save('saved', np.array(parts()))", "np.load('saved.npy', allow_pickle=True)"),
    "joblib": ("import joblib", "joblib.dump(parts(), 'saved')", "joblib.load('saved')"),
    "a text file": (
        "",
        "with open('saved', 'w') as f: f.write(json.dumps([len(pickle.dumps(p)) for p in parts()]))",
        "json.load(open('saved'))",
    ),
    "a loop in a with block": (
        "",
        "with zipfile.ZipFile('saved', 'w') as z:\n"
        "        for n, part in enumerate(parts()):\n"
        "            z.writestr(str(n), pickle.dumps(part))",
        "zipfile.ZipFile('saved').namelist()",
    ),
}


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [(WITH_TORCH if "torch" in each else LIGHT, each) for each in SAVES],
    indirect=["kernel"],
    ids=SAVES,
)
def test_a_stop_waits_for_the_end_of_a_save(kernel, kind):
    if kind == "joblib":
        pytest.importorskip("joblib")
    setup, save, load = SAVES[kind]
    kernel.cells(setup, STATE)
    limit(kernel)
    error = kernel.run(f"fill_until(90)\nwhile True:\n    {save}", raises=True).error
    assert error.startswith("MemoryGuardError")
    assert "Your variables are intact" in error
    assert kernel.value(f"len({load})") == 10


def test_a_stop_waits_while_pickle_copies_arrays_with_no_python_code_running(kernel):
    kernel.run("state = [chunk() for _ in range(16)]")
    limit(kernel)
    kernel.run(
        """
        fill_until(80)
        while True:
            rows.append(chunk())
            with open('saved', 'wb') as f:
                pickle.dump(state, f, protocol=4)
        """,
        raises=True,
    )
    assert kernel.value(f"[f.closed, len({UNPICKLE})]") == [True, 16]


@pytest.mark.parametrize(
    ("save", "told"),
    [
        ("np.save('saved', np.array(parts(1000)))", "A save had to be cut short, in numpy's save"),
        ("pickle.dump(parts(1000), open('saved', 'wb'))", "saved was still open for writing"),
    ],
)
def test_a_save_that_cannot_fit_is_cut_and_the_error_says_so(kernel, save, told):
    kernel.run(STATE)
    limit(kernel)
    outcome = kernel.run(save, raises=True)
    assert told in outcome.error
    assert "intact" not in outcome.error
    assert save in outcome.traceback


def test_a_save_that_fits_in_the_margin_and_keeps_nothing_is_not_followed_by_a_stop(kernel):
    kernel.run("""
        class Large:
            def __reduce__(self):
                copy = [chunk() for _ in range(int(room()) - 15)]
                time.sleep(0.3)
                return int, (7,)
    """)
    limit(kernel)
    kernel.run("fill_until(70)")
    kernel.run("for _ in range(2):\n    with open('saved', 'wb') as f: pickle.dump(Large(), f)\ndone = True")
    assert kernel.value(f"[done, {UNPICKLE}, sys.gettrace()]") == [True, 7, None]


@pytest.mark.parametrize(
    ("before", "opening"),
    [("", "open('log', 'w')"), ("", "open('log', 'ab')"), ("earlier = open('log', 'wb')", "earlier")],
)
def test_a_log_that_stays_open_does_not_delay_the_stop(kernel, before, opening):
    kernel.run(before)
    limit(kernel, 600)
    error = kernel.run(
        f"with {opening} as log:\n    while True: rows.append(chunk()); os.write(log.fileno(), b'.')",
        raises=True,
    ).error
    assert "Your variables are intact" in error


@pytest.mark.parametrize(
    ("name", "size"), [("saved", 10**8), ("journal", 0)], ids=["the same file", "another file's inode"]
)
def test_a_save_is_not_taken_for_the_log_whose_descriptor_it_gets(kernel, name, size):
    """`dup2` and `rename` force what the system often does by itself, once a file is closed or deleted."""
    kernel.cells(STATE, f"f = open({name!r}, 'wb'); f.truncate({size})")
    limit(kernel)
    error = kernel.run(
        """
        os.rename(f.name, 'saved')
        with open('saved', 'wb') as anew: os.dup2(anew.fileno(), f.fileno())
        pickle.dump(parts(1000), f)
        """,
        raises=True,
    ).error
    assert "saved was still open for writing" in error


def test_a_stop_that_has_waited_still_leaves_with_blocks_properly(kernel):
    kernel.run(STATE)
    limit(kernel)
    kernel.run(
        """
        lock = threading.Lock()
        fill_until(90)
        while True:
            with lock:
                np.save('saved', np.array(parts()))
        """,
        raises=True,
    )
    assert kernel.value("lock.locked()") is False


# Steps

TRAINING = f"""
{TORCH}
def make(optimizer, layers, width):
    global model, opt, x
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    opt, x = optimizer(model.parameters()), torch.ones(1, width)
    model(x).sum().backward()

class Slow(torch.optim.Optimizer):
    '''Like Adam, it makes its state piece by piece. Each step adds 1 to every weight.'''
    def __init__(self, parameters, keeps=0, state=0):
        super().__init__(parameters, dict(keeps=keeps, state=state))

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]['params']:
            if not (state := self.state[p]):
                state['first'] = chunk(self.defaults['state'])
                state['count'] = 0
            state['count'] += 1
            rows.append(chunk(self.defaults['keeps']))
            p += 1

make(torch.optim.Adam, 1, 4); opt.step()
"""


@pytest.fixture(scope="module")
def kernel_with_torch():
    with LimitedKernel(*WITH_TORCH) as started:
        started.cells(START, TRAINING)
        yield started


@pytest.fixture
def trainer(kernel_with_torch):
    """These tests share a kernel, because importing torch's optimizers takes seconds."""
    yield kernel_with_torch
    kernel_with_torch.lift_limit()
    kernel_with_torch.run("rows.clear(); make(torch.optim.Adam, 1, 4)\n%memclean --no-undo")


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ("40, 1024", "opt.step()"),
        ("1, 6400", "opt.step()"),
        ("40, 1024", "scaler.step(opt); scaler.update()"),
    ],
)
def test_a_first_step_of_adam_that_cannot_fit_never_starts(trainer, shape, step):
    """The weights take 160 MiB, and so do their gradients. Adam needs twice that again."""
    trainer.run("scaler = torch.amp.GradScaler('cpu', init_scale=2.0); scaler.scale(x);")
    trainer.run("rows = [np.ones(600 * 2**17)]")
    limit(trainer, 530)
    error = trainer.run(f"make(torch.optim.Adam, {shape})\n{step}", raises=True).error
    assert "before an optimizer's step that needs at least" in error
    assert "Your variables are intact" in error
    assert trainer.value("len(opt.state)") == 0
    trainer.run("rows.clear()")
    trainer.run(f"scaler.unscale_(opt)\n{step}")
    assert trainer.value("sorted({int(state['step']) for state in opt.state.values()})") == [1]


def test_a_first_step_of_adam_that_fits_runs(trainer):
    limit(trainer, 880)
    trainer.run("make(torch.optim.Adam, 40, 1024)\nfor _ in range(3): opt.step()")


@pytest.mark.parametrize("step", ["opt.step()", "scaler.scale(x); scaler.step(opt); scaler.update()"])
def test_a_stop_waits_for_the_end_of_any_optimizers_step(trainer, step):
    trainer.run("make(lambda p: Slow(p, keeps=1), 10, 4); scaler = torch.amp.GradScaler('cpu')")
    limit(trainer)
    error = trainer.run(f"fill_until(90)\nwhile True: {step}", raises=True).error
    assert "Your variables are intact" in error
    assert trainer.value("len({state['count'] for state in opt.state.values()})") == 1
    trainer.run(f"rows.clear(); {step}")


def test_a_first_step_that_is_cut_leaves_no_half_made_state(trainer):
    trainer.run("make(lambda p: Slow(p, state=2), 300, 4)")
    limit(trainer)
    error = trainer.run("opt.step()", raises=True).error
    assert "An optimizer's step had to be cut short" in error
    assert "intact" not in error
    trainer.run("opt.defaults['state'] = 0; opt.step()")


def test_a_later_step_that_is_cut_keeps_the_state_of_an_optimizer_that_started_over(trainer):
    trainer.run("make(Slow, 300, 4)")
    limit(trainer)
    code = "opt.step(); opt.step(); opt.state.clear(); opt.step(); opt.defaults['keeps'] = 2; opt.step()"
    assert "An optimizer's step had to be cut short" in trainer.run(code, raises=True).error
    assert trainer.value("len(opt.state)") == 300


def test_the_hook_in_torch_can_be_compiled_keeps_nothing_alive_and_goes_on_unloading(kernel):
    assert not kernel.value("'torch' in sys.modules")
    hooks = "len(sys.modules['torch.optim.optimizer']._global_optimizer_pre_hooks)"
    kernel.run(TRAINING)
    limit(kernel, 600)
    assert kernel.value(hooks) == 1
    kernel.run("torch.compile(opt.step, backend='eager')()")
    kernel.run("make(torch.optim.Adam, 1, 4); opt.step(); gone = weakref.ref(opt); del opt")
    assert kernel.value("gone() is None")
    kernel.run("%unload_ext nbmem")
    assert kernel.value(hooks) == 0


# Stops that are swallowed

SWALLOWING = {
    "except Exception": """
        for i in range(2000):
            try: rows.append(chunk())
            except Exception: bad.append(i)
    """,
    "large items": """
        for i in range(2000):
            try: rows.append(np.concatenate([chunk() for _ in range(2)] * 8)); time.sleep(0.1)
            except Exception: bad.append(i)
    """,
    "in a function": """
        def load(i):
            try: rows.append(chunk())
            except MemoryError: bad.append(i)
        list(map(load, range(2000)))
    """,
    "awaiting": """
        for i in range(2000):
            try: rows.append(np.ones(2**17)); await asyncio.sleep(0.004)
            except Exception: bad.append(i)
    """,
}


@pytest.mark.parametrize("kind", SWALLOWING)
def test_the_stop_after_a_swallowed_one_passes_except_exception(kernel, kind):
    limit(kernel)
    kernel.run("bad = []")
    outcome = kernel.run(SWALLOWING[kind], raises=True)
    assert kernel.value("len(bad)") <= 1
    if kernel.value("bad"):  # The first stop may have landed outside the `try`.
        assert outcome.error.startswith("MemoryGuardInterrupt")
        assert "An earlier stop was swallowed" in outcome.error
    assert "rows is growing" in outcome.error
    assert "Out of RAM" in outcome.text
    assert kernel.value("sys.gettrace()") is None


@pytest.mark.parametrize(
    "code",
    [
        """
        while True:
            try: fill_until(-100)
            except: pass
        """,
        """
        def work():
            while True:
                try: fill_until(-100)
                except BaseException: pass
        while True:
            try:
                with lock:
                    try: work()
                    except: pass
            except: pass
        """,
    ],
)
def test_a_bare_except_does_not_get_the_kernel_killed(kernel, code):
    limit(kernel)
    kernel.run("lock = threading.Lock()")
    assert kernel.run(code, raises=True).error.startswith("MemoryGuardInterrupt")
    assert kernel.value("[lock.locked(), sys.gettrace()]") == [False, None]


def test_finally_blocks_run_to_their_end_after_the_second_stop(kernel):
    limit(kernel)
    kernel.run(
        """
        done = []
        try:
            while True:
                try: fill_until(-100)
                except Exception: pass
        finally:
            for n in range(3):
                done.append(n)
        """,
        raises=True,
    )
    assert kernel.value("done") == [0, 1, 2]


def test_a_cell_that_catches_the_stop_and_makes_room_goes_on(kernel):
    limit(kernel)
    outcome = kernel.run("""
        def attempt(count):
            kept = []
            try:
                for _ in range(count): kept.append(chunk())
            except nbmem.MemoryGuardError:
                first = weakref.ref(kept[0])
                del kept
                print(first() is None)
        for count in (1000, 200): attempt(count)
        print(sys.gettrace())
    """)
    assert outcome.stdout == "True\nNone\n"


@pytest.mark.parametrize(
    ("finalizer", "is_waited_for"),
    [
        ("Finished()", True),
        ("weakref.finalize(Item(), finish)", True),
        ("item = Item(); reference = weakref.ref(item, lambda _: finish()); del item", False),
    ],
)
def test_a_stop_that_is_due_in_a_finalizer_ends_the_cell(kernel, finalizer, is_waited_for):
    kernel.run("""
        events = []
        def finish():
            events.append('start'); rows.extend(chunk() for _ in range(4)); events.append('end')
        class Item: pass
        class Finished:
            def __del__(self): finish()
    """)
    limit(kernel)
    error = kernel.run(f"while True: {finalizer}", raises=True).error
    assert error.startswith("MemoryGuardError" if is_waited_for else "MemoryGuard")
    assert not is_waited_for or kernel.value("events[-1]") == "end"


# Pools

JOBS = """
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool
def job(_=None):
    time.sleep(0.02)
    return chunk()
"""


@pytest.mark.parametrize(
    ("code", "afterwards"),
    [
        (
            "ex = ThreadPoolExecutor(2); futures = [ex.submit(job) for _ in range(900)]; wait(futures)",
            "ex.submit(job).result(); ex.shutdown()",
        ),
        ("with ThreadPoolExecutor(2) as ex: futures = [ex.submit(job) for _ in range(900)]", "ex.shutdown()"),
        (
            "import multiprocessing; ex = ProcessPoolExecutor(2, multiprocessing.get_context('fork'))\n"
            "with ex: futures = [ex.submit(job) for _ in range(900)]",
            "",
        ),
        (
            "ex, loop = ThreadPoolExecutor(2), asyncio.get_running_loop()\n"
            "await asyncio.gather(*(loop.run_in_executor(ex, job) for _ in range(900)))",
            "ex.shutdown()",
        ),
        (
            "pool = ThreadPool(2); results = [pool.apply_async(job) for _ in range(900)]; results[-1].wait()",
            "pool.apply(job); pool.close(); pool.join()",
        ),
    ],
    ids=["waiting", "with", "processes", "awaiting", "ThreadPool"],
)
def test_queued_jobs_do_not_run_on_after_a_stop(kernel, code, afterwards):
    kernel.run(JOBS)
    limit(kernel)
    error = kernel.run(code, raises=True).error
    assert error.startswith("MemoryGuardError")
    cancelled = int(re.search(r"cancelled (\d+) queued jobs", error)[1])
    assert 450 < cancelled < 900
    kernel.run(afterwards)
    if "futures" in code:
        assert kernel.value("sum(each.cancelled() for each in futures)") == cancelled


def test_queued_jobs_do_not_run_on_while_the_warning_is_prepared(kernel):
    """Measuring so many variables for the warning takes longer than the jobs take to reach the limit."""
    kernel.run(JOBS)
    kernel.run("""
        def tree(depth): return [tree(depth - 1) for _ in range(4)] if depth else np.ones(1)
        globals().update({f'v{n}': tree(4) for n in range(900)})
        rows = [np.ones(420 * 2**17)]
        def large_job(): time.sleep(0.05); return np.ones(4 * 2**17)
    """)
    limit(kernel, 160)
    code = "with ThreadPoolExecutor(2) as ex: futures = [ex.submit(large_job) for _ in range(200)]"
    error = kernel.run(code, raises=True).error
    assert error.startswith("MemoryGuardError")
    assert f"cancelled {kernel.value('sum(each.cancelled() for each in futures)')} queued jobs" in error


def test_queued_saves_are_not_cancelled(kernel):
    kernel.run(JOBS)
    limit(kernel)
    error = kernel.run(
        """
        def checkpoint(): np.save('second', np.arange(2))
        ex, go = ThreadPoolExecutor(1), threading.Event()
        ex.submit(go.wait); ex.submit(np.save, 'first', np.arange(1)); ex.submit(checkpoint); ex.submit(job)
        fill_until(-100)
        """,
        raises=True,
    ).error
    assert "cancelled 1 queued job." in error
    kernel.run("go.set(); ex.shutdown()")
    assert kernel.value("[len(np.load(name)) for name in ('first.npy', 'second.npy')]") == [1, 2]


# Small cells


def test_small_cells_are_warned_at_each_halving_and_stopped_in_the_margin(kernel):
    size, rooms = limit(kernel), []
    while not (outcome := kernel.run("rows.append(np.ones(3 * 2**17))", raises=None)).error:
        if "nbmem: RAM is at" in outcome.text:
            assert "`rows`" in outcome.text
            rooms.append(size - anonymous(kernel.process.pid))
    assert len(rooms) in (2, 3)
    assert rooms[1] == pytest.approx(rooms[0] / 2, rel=0.15)
    assert outcome.error.startswith("MemoryGuardError")
    assert "MemoryGuardError" in outcome.traceback
    assert "Out of RAM" in outcome.text
    assert kernel.run("count = len(rows)").text == ""
    # The first of these may fit into memory that the explanation has freed.
    later = (kernel.run("rows.append(np.ones(3 * 2**17))", raises=None).error for _ in range(6))
    assert any("ran to its end" in error for error in later)
    kernel.cells("%memreport", "del rows[0]", "%memclean rows --no-undo")
    assert kernel.run("rows = [np.ones(3 * 2**17)]").text == ""


# The way out

TINY = f"{TORCH}\nm, x = nn.Linear(4, 4), torch.ones(2, 4)"


@pytest.mark.parametrize("room", [300, 100])
@with_torch
def test_after_a_stop_the_largest_holder_is_named_and_can_be_removed(kernel, room):
    kernel.cells(TINY, "losses = []")
    size = limit(kernel, room)
    outcome = kernel.run("for i in range(10**6): losses.append(m(x).mean())", raises=True)
    assert "%memclean losses --no-undo" in outcome.text
    assert re.search("^losses ", kernel.run("%memreport").text, re.MULTILINE)
    assert "--no-undo" in kernel.run("%memclean losses", raises=True).error
    kernel.run("%memclean losses --no-undo")
    assert size - anonymous(kernel.process.pid) > 0.6 * room * MIB


@pytest.mark.parametrize(
    "growing",
    [
        "kept = []\n    while True: kept.append(m(x).mean())",
        "total = 0\n    while True: total += m(x).mean()",
    ],
    ids=["a list", "one graph"],
)
@with_torch
def test_after_a_stop_in_a_function_its_traceback_can_be_removed(kernel, growing):
    kernel.cells(TINY, f"def train():\n    {growing}")
    size = limit(kernel, 300)
    kernel.run("train()", raises=True)
    assert "`%memclean --no-undo` forgets it" in kernel.run("%memclean").text
    kernel.cells("assert sys.last_traceback", "%memclean --no-undo")
    assert size - anonymous(kernel.process.pid) > 180 * MIB


@pytest.mark.parametrize("backward", ["pass", "loss.backward()"])
@with_torch
def test_a_sum_of_losses_that_is_too_long_to_walk_is_not_a_job_too_large(kernel, backward):
    kernel.cells(TINY, "m(x).mean().backward()")
    size = limit(kernel, 200)
    code = f"total = 0\nwhile True: loss = m(x).mean(); {backward}; total += loss"
    text = kernel.run(code, raises=True).text
    assert "probably piling up: `total` keeps" in text and "`.item()`" in text
    assert "too large" not in text
    kernel.run(re.search("`(%memclean .*?)`", text)[1])
    assert size - anonymous(kernel.process.pid) > 120 * MIB


@pytest.mark.parametrize("is_partial", [False, True], ids=["whole", "partial"])
@pytest.mark.parametrize(
    "growing",
    [
        "kept = again = []\nfor _ in range(N): kept.append(m(x).mean())\nraise MemoryError",
        "kept = 0\nfor _ in range(N): kept += m(x).mean()\nraise MemoryError",
        "def f(kept):\n    for _ in range(N): kept.append(m(x).mean())\n    raise MemoryError\nf([])",
    ],
    ids=["a list with two names", "one graph", "a local"],
)
@with_torch
def test_piled_up_graphs_get_a_command_that_frees_them(kernel, growing, is_partial):
    """The room that a stop leaves decides whether the walk is partial, so both must give one."""
    kernel.cells(TINY, "N = 20_000", f"%config Nbmem.walk_memory = '{8 if is_partial else 512}MiB'")
    text = explanation(kernel, growing)
    assert "probably piling up" in text and kernel.value("nbmem.report().partial") == is_partial
    kernel.cells("watch = weakref.ref(x.untyped_storage()); del x", "assert watch()")
    kernel.cells(re.search("`(%memclean .*?)`", text)[1], "assert watch() is None")


@with_torch
def test_the_command_for_piled_up_graphs_spares_a_model(kernel):
    kernel.cells(TINY, "m.history = []")
    code = "for _ in range(20_000): m.history.append(m(x).mean())\nraise MemoryError"
    text = explanation(kernel, code)
    assert "probably piling up" in text and "%memclean m" not in text


@pytest.mark.parametrize("mib", [256, 1, 0])
@with_torch
def test_a_few_thousand_graphs_are_not_blamed_for_another_allocation(kernel, mib):
    kernel.cells(TINY, "losses = [m(x).mean() for _ in range(3000)]")
    code = f"temporary = np.ones({mib} * 2**17); time.sleep(0.5); del temporary; raise MemoryError"
    assert "The job is too large" in explanation(kernel, code)


@with_torch
def test_a_partial_walk_does_not_prove_that_the_job_is_too_large(kernel):
    kernel.cells(TINY, "out = m(x)", "%config Nbmem.walk_seconds = 0.000001")
    text = explanation(kernel, "raise MemoryError")
    assert "The job may be too large" in text and "leaks were not looked for" in text


def test_a_save_for_undo_that_would_pass_the_limit_is_refused(kernel):
    limit(kernel, 300)
    kernel.run("while True: rows.append({'id': len(rows), 'words': [str(len(rows))]})", raises=True)
    count, blocks = kernel.value("len(rows), sys.getallocatedblocks()")
    assert "--no-undo" in kernel.run("%memclean rows", raises=True).error
    kernel.cells(f"assert len(rows) == {count}", "%memclean rows --no-undo")
    assert blocks - kernel.value("sys.getallocatedblocks()") > 4 * count
