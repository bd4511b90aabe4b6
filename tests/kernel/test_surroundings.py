"""nbmem beside other magics, threads, workers and torch's modes, and with faults of its own."""

import subprocess
import sys

import pytest

from support.forked import ForkedKernel
from support.kernel import MIB, Kernel, environment_in, eventually

MODEL = "model = nn.Sequential(nn.Linear(512, 512, bias=False), nn.ReLU()); x = torch.ones(1024, 512)"


def retained(notebook, name):
    return notebook.value(f"sum(h.retained for h in nbmem.report().holders if h.name == {name!r})")


def test_threads_that_change_containers_and_build_tuples(notebook):
    notebook.run("""
        import collections, threading
        data, errors, done = mib(4), [], threading.Event()
        table, rows, ring = {}, [torch.ones(1) for _ in range(3000)], collections.deque(maxlen=300)
        def churn():
            try:
                while not done.is_set():
                    for n in range(300):
                        table[n] = tuple(np.ones(2) for _ in range(20))
                        ring.append(torch.ones(2)); rows.append(rows.pop(0)); globals()[f"v{n}"] = [n]
                    table.clear(); [globals().pop(f"v{n}", None) for n in range(300)]
            except BaseException as error: errors.append(repr(error))
        interval = sys.getswitchinterval(); sys.setswitchinterval(1e-4)
        threads = [threading.Thread(target=churn) for _ in range(2)]
        for thread in threads: thread.start()
    """)
    try:
        for _ in range(3):
            assert retained(notebook, "data") == 4 * MIB
            notebook.cells("len(table), len(ring), len(rows);", "%memclean --dry-run", "%memwhy ring")
    finally:
        notebook.run("done.set(); [thread.join() for thread in threads]; sys.setswitchinterval(interval)")
    assert notebook.value("errors") == []


@pytest.mark.parametrize(
    "look", ["%memreport", "keep_in_a_library()\n%memreport", "import _asyncio\n%memwhy _asyncio"]
)
def test_a_look_after_an_await_leaves_the_interpreter_sound(look):
    with Kernel() as kernel:
        kernel.run("""
            %load_ext nbmem
            import asyncio, gc, logging, numpy
            def keep_in_a_library(): logging.kept = [[numpy.ones(2**17)] for _ in range(40)]
            await asyncio.gather(*(asyncio.sleep(0.001) for _ in range(3)));
        """)
        kernel.run(look)
        # With an iterator freed twice, a collection never ends, and two futures can get the same one.
        assert kernel.value("[gc.collect(), len({*[iter(asyncio.Future()) for _ in range(300)]})][1]") == 300


def test_forked_workers(notebook):
    notebook.run("""
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, index): return table[index] + len(nbmem.cells()) * 0
        table = torch.arange(8.0); saved = mib(2)
    """)
    notebook.run("%memclean saved")
    loader = "torch.utils.data.DataLoader(Rows(), num_workers=2, multiprocessing_context='fork')"
    assert notebook.run(f"%%memtrack\nsum(batch.item() for batch in {loader})").result == "28.0"
    assert "Brought back saved" in notebook.run("%memundo").text


@pytest.mark.parametrize(
    "magic", ["%%time", "%%capture", "%%prun -q", "%%memtrack\n%%time", "%%time\n%%memtrack"]
)
def test_other_cell_magics(notebook, magic):
    count = notebook.run(f"{magic}\ndata = mib(4)").count
    assert notebook.value("[h.cell for h in nbmem.report().holders if h.name == 'data']") == [count]
    assert notebook.value(f"[c.cell for c in nbmem.cells()].count({count})") == 1


def test_autoreload_and_run(notebook):
    if "imp" in notebook.run("%load_ext autoreload", raises=None).error:
        pytest.skip("this IPython's autoreload does not run on this Python")
    source = "import torch\nclass Net(torch.nn.Linear):\n    def version(self): return {}"
    notebook.cells("%autoreload 2", f"open('net.py', 'w').write({source.format(1)!r});", "import net")
    notebook.run("model = net.Net(1024, 1024, bias=False)")
    notebook.run(
        f"import os; open('net.py', 'w').write({source.format(22)!r}); os.utime('net.py', (2e9, 2e9))"
    )
    assert notebook.run("%%memtrack\nmodel.version()").result == "22"
    notebook.cells("%memclean model", "%memundo", "%autoreload 0")
    assert notebook.value("model.version()") == 22
    notebook.cells(
        "open('job.py', 'w').write('import torch; made = torch.ones(2**20)');", "%run job.py", "del made"
    )
    assert [each["kind"] for each in notebook.accusations()] == ["script"]


def test_debug_and_reset(notebook):
    notebook.run("def fail(batch): 1 / 0")
    notebook.run("%%memtrack\nfail(mib(4))", raises=True)
    answers = "iter(['p batch.numel()', 'q'])"
    notebook.run(f"from unittest import mock; typed = {answers}")
    session = notebook.run(
        "with mock.patch('builtins.input', lambda *_: next(typed)): get_ipython().debugger(True)"
    )
    assert "1048576" in session.text
    assert "Freed 4.0 MiB" in notebook.run("%memclean").text
    notebook.cells(
        "data = mib(4); sys.watch = weakref.ref(data.untyped_storage())", "%reset -f", "import nbmem, sys"
    )
    assert notebook.value("sys.__dict__.pop('watch')() is None")
    count = notebook.run("import torch; data = torch.ones(2**20)").count
    assert notebook.value("[h.cell for h in nbmem.report().holders if h.name == 'data']") == [count]


def test_loading_twice_reloading_and_unloading_leave_nothing():
    state = """[
        {name: len(each) for name, each in shell.events.callbacks.items()}, len(shell.ast_transformers),
        len(shell.input_transformers_cleanup), len(shell.configurables), str(signal.getsignal(signal.SIGURG)),
        sorted(name for table in shell.magics_manager.magics.values() for name in table if "mem" in name),
        [thread.name for thread in threading.enumerate() if "nbmem" in thread.name],
    ]"""
    with Kernel() as kernel:
        kernel.run("import signal, threading; shell = get_ipython()\n%config\n%time pass")
        before = kernel.value(state)
        kernel.cells(
            "%load_ext nbmem", "%load_ext nbmem", "%reload_ext nbmem", "%mempanel", "%reload_ext nbmem"
        )
        assert kernel.run("%%memtrack\npass").text.count("RAM") == 1
        kernel.run("%unload_ext nbmem")
        eventually(lambda: kernel.value(state) == before)  # The sampler takes a moment to end.


def test_a_kernel_in_which_torch_is_never_imported():
    with Kernel() as kernel:
        kernel.cells("%load_ext nbmem", "%memreport", "%memtrack on", "%memguard", "%mempanel", "%memclean")
        assert not kernel.value(
            "{'torch', 'numpy', 'matplotlib'} & set(__import__('sys').modules) and 1 or 0"
        )
        kernel.cells(
            "import numpy; data = numpy.ones(2**20); few = data[:2]", "del data", "%memwhy data", "%memplot"
        )
        assert "Freed 8.0 MiB" in kernel.run("%memclean few").text
        kernel.cells("%memundo", "%%memtrack\npass")
        kernel.run("bytearray(2**60)", raises=True)
        assert not kernel.value("'torch' in __import__('sys').modules")


def test_terminal_ipython(tmp_path):
    typed = [
        "%load_ext nbmem",
        "import numpy",
        "%memtrack data = numpy.ones(2**20)",
        "%memclean data",
        "%memundo",
    ]
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner", "--no-confirm-exit"]
    lines = "\n".join([*typed, "bytearray(2**60)", "%memplot", ""])
    done = subprocess.run(
        command, input=lines, env=environment_in(str(tmp_path)), capture_output=True, text=True
    )
    for expected in (
        "new in `data` 8.0 MiB",
        "Freed 8.0 MiB",
        "Brought back data",
        "Out of RAM",
        "memory.png",
    ):
        assert expected in done.stdout + done.stderr


@pytest.mark.parametrize("setting", ["gc.freeze()", "gc.disable()"])
def test_a_frozen_or_disabled_collector(notebook, setting):
    notebook.run(f"data = mib(4); rows = [mib(2)]; watch = weakref.ref(data.untyped_storage()); {setting}")
    before = setting != "gc.disable()"
    notebook.run("%reload_ext nbmem")
    assert retained(notebook, "rows") == 2 * MIB
    assert "Freed 4.0 MiB" in notebook.run("%memclean data").text
    assert notebook.value("[watch() is None, gc.isenabled(), gc.get_freeze_count() > 0]") == [
        True,
        before,
        True,
    ]
    notebook.run("gc.enable()")


@pytest.mark.parametrize(
    ("code", "mib"),
    [
        ("out = torch.compile(model, backend='eager')(x)", 2),
        ("import torch.utils.checkpoint as c; out = c.checkpoint(model, x, use_reentrant=False)", 2),
        ("with torch.autocast('cpu'): out = model(x)", 1),
        ("with torch.inference_mode(): out = model(x); nbmem.report()", 2),
    ],
)
@pytest.mark.parametrize("option", ["", " --modules"])
def test_torchs_modes(notebook, code, mib, option):
    notebook.run(MODEL)
    notebook.run(f"%%memtrack{option}\n{code}")
    assert notebook.accusations() == []
    predicted, before = retained(notebook, "out"), notebook.value("in_use()")
    notebook.run("watch = weakref.ref(out.untyped_storage()); nbytes = out.nbytes; del out")
    assert notebook.value("[watch() is None, nbytes]") == [True, mib * MIB]
    assert predicted <= before - notebook.value("in_use()") + MIB / 2


@pytest.mark.parametrize("name", ["Out", "_", "nbmem", "_oh", "In"])
def test_a_variable_with_one_of_ipythons_names(name):
    with Kernel() as kernel:
        kernel.cells(
            "%load_ext nbmem",
            f"import numpy, weakref; {name} = numpy.ones(2**20); watch = weakref.ref({name})",
        )
        kernel.run("%%memtrack\npass")
        assert (name, 8 * MIB) in [(each["name"], each["reachable"]) for each in kernel.report()["holders"]]
        kernel.run("%memclean")
        assert kernel.value(f"watch() is {name}")
        if name != "_oh":
            assert "Freed 8.0 MiB" in kernel.run(f"%memclean {name}").text


@pytest.fixture
def own_kernel():
    """`faults` cannot find the functions that another test has frozen."""
    with ForkedKernel("torch._dynamo", "pandas", "frozen") as kernel:
        kernel.warm_up()
        kernel.start_over()
        yield kernel


def test_a_fault_in_a_hook_never_fails_the_cell_and_is_told_once(own_kernel):
    """Each function that the hooks are seen to call is broken in turn."""
    work = "time.sleep(0.05); data = mib(1)\n6 * 7"
    cells = [f"%%memtrack\n{work}", f"%%memtrack\n{work}", f"%%time\n{work}"]
    cells += ["with nbmem.track(show=False): answer = 6 * 7\nanswer"]

    def between(first, last, cells=cells):
        """The cells' results, and how many warnings there were."""
        own_kernel.cells("%reload_ext nbmem", "%mempanel", "import faults, time")
        outcomes = [own_kernel.run(code, raises=None) for code in (first, *cells, last)]
        warnings = sum(each.text.count("nbmem could not") for each in outcomes)
        return [each.error or each.result for each in outcomes[1:-1]], warnings

    assert between("faults.watch()", "faults.stop_watching()") == (["42"] * 4, 0)
    own_kernel.may_fail = True
    met = 0
    for name in own_kernel.value("sorted(faults.seen)"):
        found = between(f"faults.spoil({name!r})", "faults.mend()", [*cells, "%memtrack 6 * 7"])
        was_met = own_kernel.value("faults.was_met")  # Some functions do not run every time.
        assert found == (["42"] * 5, int(was_met)), name
        met += was_met
    assert met >= 20
