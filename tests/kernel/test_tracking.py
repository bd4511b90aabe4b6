"""Always-on tracking: which cell made a buffer, and each cell's change, peak and time."""

import pytest

from support import needs_glibc
from support.forked import ForkedKernel
from support.kernel import MIB, Kernel, eventually


def made_in(notebook):
    return {holder["name"]: holder["cell"] for holder in notebook.report()["holders"]}


def test_each_buffer_knows_its_cell(notebook):
    cells = notebook.cells(
        "tensor = mib(2); model = nn.Linear(1024, 1024); box = []; holder = {}",
        "array = np.ones(2**20)",
        "def fill():\n    global made\n    made = mib(2)\n    box.append(mib(2))",
        "fill()",
        "%%time\nholder['x'] = mib(2)",
        "alias, view = tensor, array[1:]",
        "mib(2)",
        "library = sys.modules['library'] = type(sys)('library'); library.spare = mib(32)",
        "pass",
    )
    first = cells[0].count
    expected = {"tensor": 0, "model": 0, "alias": 0, "array": 1, "view": 1, "made": 3, "box": 3, "holder": 4}
    expected |= {f"Out[{first + 6}]": 6, "library.spare": 7}
    found = made_in(notebook)
    notebook.run("del sys.modules['library']")
    assert {name: found[name] - first for name in expected} == expected


@pytest.mark.parametrize("make", ["mib(8)", "np.ones(2**20)"])
def test_a_new_buffer_at_an_old_address_is_new(notebook, make):
    *_, renamed = notebook.cells(f"a = {make}", "del a", f"b = {make}")
    assert made_in(notebook)["b"] == renamed.count
    again = notebook.run(f"del b\nb = {make}")
    assert made_in(notebook)["b"] == again.count
    notebook.cells("c = b", "del b")
    assert made_in(notebook)["c"] == again.count


def test_too_much_to_walk_gets_the_cells_that_touched_it(notebook):
    dates = "{h.name: [h.retained, h._made_in] for h in nbmem.report().holders}"
    _, once, first, last, _ = notebook.cells(
        "pass",
        "once = [torch.ones(8) for _ in range(20_000)]",
        "twice = [torch.ones(8) for _ in range(10_000)]",
        "twice += [torch.ones(8) for _ in range(10_000)]",
        "pass",
    )
    assert notebook.value(dates) == {
        "once": [20_000 * 32, str(once.count)],
        "twice": [20_000 * 32, f"{first.count}-{last.count}"],
    }


def test_what_may_be_older_than_tracking_is_not_given_a_cell():
    from nbmem.analysis.holders import made_in

    assert [made_in([span]) for span in ((None, 7), (7, 7), (None, None))] == ["up to 7", "7", ""]


def test_part_of_what_was_too_much_to_walk_is_not_taken_for_new(notebook):
    made, _, _ = notebook.cells("rows = [torch.ones(8) for _ in range(20_000)]", "pass", "rows = rows[:50]")
    (dates,) = notebook.value("[h._made_in for h in nbmem.report().holders if h.name == 'rows']")
    assert dates.startswith(f"{made.count}-")


@pytest.mark.parametrize("items", [600, 2000, 5000])
@pytest.mark.parametrize(
    ("setup", "target", "kind"),
    [
        ("kept = []", "kept", "growing"),
        ("import collections; kept = collections.deque()", "kept", "growing"),
        ("log = {'outputs': [], 'name': 'run'}", "log['outputs']", "growing"),
        ("class Log:\n    kept = []\nlog = Log()", "log.kept", "class-attribute"),
    ],
)
def test_a_growing_container_is_found_however_long(notebook, setup, target, kind, items):
    notebook.cells(setup, *[f"{target}.extend(torch.ones(256) for _ in range({items}))"] * 3)
    (finding,) = notebook.accusations()
    assert (finding["kind"], finding["bytes"]) == (kind, 3 * items * 1024)
    notebook.run(f"watch = weakref.ref({target}[-1].untyped_storage())")
    number = notebook.run("%memreport").text.partition("SUSPECT  #")[2].split()[0]
    notebook.run(f"%memclean {number} --no-undo")
    assert notebook.value(f"[watch() is None, len({target})]") == [True, 0]


@pytest.mark.parametrize(
    "cell", ["rows[-1] = torch.ones(256)", "rows.append(rows.pop(0) + 1)", "rows.reverse()", "del rows[:100]"]
)
def test_a_long_list_that_changes_without_growing_is_fine(notebook, cell):
    notebook.cells("rows = [torch.ones(256) for _ in range(5000)]", *[cell] * 5)
    assert notebook.accusations() == []


def test_a_dataset_that_only_long_cells_can_afford_to_walk_is_not_growing(notebook):
    notebook.cells("import time; rows = []", *["rows += [torch.ones(256) for _ in range(750)]"] * 2)
    for _ in range(2):
        notebook.cells("rows[0] = torch.ones(256); time.sleep(2)", "rows[0] = torch.ones(256)")
    assert notebook.accusations() == []


def test_a_model_too_large_for_a_cells_budget_is_still_known_whole(notebook):
    notebook.cells(
        "model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32)) for _ in range(800)])",
        "model[0][0].bias = nn.Parameter(torch.ones(32))",
        "sys.modules['library'] = type(sys)('library'); sys.modules['library'].model = model",
    )
    deleted = notebook.run("del model")
    why = notebook.run("%memwhy model").text
    notebook.run("del sys.modules['library']")
    assert f"cell {deleted.count}" in why and "library.model" in why
    assert f"{800 * 33 * 32 * 4 / MIB:.1f} MiB" in why


@pytest.mark.parametrize("between", ["pass", "gc.collect(1)", "gc.collect()"])
def test_a_librarys_tensor_is_dated_whether_or_not_the_collector_ran(notebook, between):
    _, made, *_ = notebook.cells(
        "library = sys.modules['library'] = type(sys)('library'); old = mib(8)",
        f"library.spare = mib(32); {between}",
        "rows = [bytes(1000) for _ in range(20_000)]",
        "pass",
    )
    found = made_in(notebook)
    notebook.run("del sys.modules['library']")
    assert found["library.spare"] == made.count


@needs_glibc
def test_cells_do_not_ask_malloc_while_that_is_slow():
    with Kernel() as kernel:
        kernel.cells(
            "%load_ext nbmem\nimport torch, nbmem\nfrom nbmem.devices.host import malloc",
            "asked, ask = [], malloc._info; malloc._info = lambda: asked.append(1) or ask()",
            "asked.clear(); small = torch.ones(4)",
        )
        assert kernel.value("len(asked)") > 0
        kernel.cells("rows = [torch.ones(4) for _ in range(200_000)]; del rows[::2]", "small = torch.ones(4)")
        made = kernel.run("asked.clear(); large = torch.ones(2**22)")
        assert kernel.value("len(asked)") == 0
        assert made_in(kernel)["large"] == made.count


def test_a_huge_dataset_does_not_blur_the_rest(notebook):
    *_, made = notebook.cells(
        "rows = [[n] for n in range(10**6)]", "len(rows); model = nn.Linear(1024, 1024)"
    )
    assert made_in(notebook)["model"] == made.count


@pytest.fixture
def new_notebook():
    """An earlier test may have set a higher record for the shared kernel's RAM."""
    with ForkedKernel("torch._dynamo", "pandas", "frozen") as kernel:
        kernel.start_over()
        yield kernel


def test_change_peak_and_time(new_notebook):
    notebook = new_notebook
    outcomes = notebook.cells(
        "import time; kept = mib(64); mib(512); time.sleep(0.2)",
        "temporary = mib(128); time.sleep(0.5); del temporary",
        "%%capture\nx = 1",
        "del kept",
    )
    records = notebook.value("nbmem.cells().to_dict()['cells']")[-4:]
    assert [record["cell"] for record in records] == [outcome.count for outcome in outcomes]
    assert [record["change"]["cpu"] / MIB for record in records] == pytest.approx([64, 0, 0, -64], abs=8)
    assert [record["peak"]["cpu"] / MIB for record in records[:2]] == pytest.approx([576, 128], abs=8)
    assert [record["peak_at_least"] for record in records[:2]] == [[], ["cpu"]]
    assert records[1]["seconds"] >= 0.5
    assert "del kept" in notebook.run("nbmem.cells()").result


def test_tracking_keeps_nothing_alive(notebook):
    notebook.cells(
        "%memtrack on",
        "%%memtrack\nmodel, array = nn.Linear(1024, 1024), np.ones(2**20)\n"
        "out = model(mib(4).view(-1, 1024))",
        "refs = [*map(weakref.ref, (model, model.weight.untyped_storage(), array, out.untyped_storage()))]",
        "%memreport\n%memwhy model\n%memclean model --dry-run",
    )
    notebook.run("%memclean modle", raises=True)
    notebook.run("gc.disable(); del model, array, out; alive = [w() is not None for w in refs]; gc.enable()")
    assert notebook.value("alive") == [False] * 4


@pytest.mark.parametrize(
    "step",
    ["h = h.tanh()", "h = h.sin()", "h, c = h * c, c + h", "h = h + (weight * 2).exp()"],
    ids=["saves its result", "saves its input", "two strands", "running total"],
)
def test_a_very_deep_graph_can_still_be_freed(notebook, step):
    notebook.run("weight = torch.ones(2**18, requires_grad=True)[:4]; h = c = weight * mib(1)[:4]")
    notebook.run("watch = weakref.ref(h.grad_fn._saved_other.untyped_storage())")
    notebook.cells(*[f"for _ in range(8000): {step}"] * 6)
    predicted = notebook.value("nbmem.cleanup('h', 'c', dry_run=True).predicted['cpu']")
    assert predicted >= MIB
    notebook.run("del h, c")
    assert notebook.value("watch() is None")


def test_tracking_alone_leaves_a_deep_graph_safe_to_free(notebook):
    notebook.cells(
        "h = torch.ones(4, requires_grad=True)", *["for _ in range(3000): h = h.tanh()"] * 25, "del h"
    )
    assert notebook.value("'h' in globals()") is False


def test_a_graph_that_tracking_only_ever_sees_a_little_of_is_safe_to_free():
    """Each cell also reads a table, so large that the short walk has room for little more than 300 steps."""
    table = "table = [[[None] * {} for _ in range(40)] for _ in range(40)]"
    steps = "len(table)\nfor _ in range({}): total = total + 1"

    def is_too_wide(width):
        kernel.cells(table.format(width), "total = torch.zeros(2**19, requires_grad=True)")
        # The line gives no size if the walk did not get to the end.
        return kernel.run(steps.format(300)).text.endswith("new in `total`\n")

    with Kernel() as kernel:
        kernel.cells("%load_ext nbmem\nimport torch", "%memtrack on")
        too_wide = next(filter(is_too_wide, range(128)), 0)
        assert too_wide > 0
        kernel.cells(
            "%memtrack off", table.format(too_wide - 1), "total = torch.zeros(1, requires_grad=True)"
        )
        kernel.cells(*[steps.format(200)] * 250)
        assert kernel.run("del total; print('alive')").stdout == "alive\n"


def test_a_cells_line_gives_no_size_that_the_short_walk_could_not_weigh(notebook):
    notebook.run("%memtrack on")
    assert "new in `small` 4.0 MiB" in notebook.run("small = mib(4)").text
    deep = notebook.run("h = torch.ones(2**10, requires_grad=True)\nfor _ in range(20_000): h = h.tanh()")
    assert deep.text.endswith("new in `h`\n")
    notebook.cells("h = h.detach()", "rows = [mib(2), [torch.ones(1) for _ in range(5000)]]")
    notebook.run("rows[1].insert(0, mib(8))")
    # The 8 MiB are seen for the first time now, and are not new.
    assert notebook.run("del rows[1][1:]; rows.append(mib(16))").text.endswith("new in `rows`\n")
    assert "new in `rows` 4.0 MiB" in notebook.run("rows.append(mib(4))").text


def test_a_failure_inside_nbmem_warns_once_and_spares_the_cell(notebook, monkeypatch):
    monkeypatch.setattr(notebook, "may_fail", True)
    first, *later = notebook.cells(
        "from nbmem.tracking import CellTracker as Tracker\n"
        "real, Tracker.end_cell = Tracker.end_cell, lambda *_: 1 / 0",
        "1 + 1",
        "Tracker.end_cell = real",
    )
    assert "nbmem could not record this cell (ZeroDivisionError" in first.text
    assert [outcome.text for outcome in later] == ["2\n", ""]


HOOKS = """[
    {name: len(hooks) for name, hooks in get_ipython().events.callbacks.items()},
    len(get_ipython().ast_transformers), len(get_ipython().input_transformers_cleanup),
    sum('nbmem' in type(each).__module__ for each in get_ipython().configurables),
    sorted(get_ipython().magics_manager.magics['line']),
    sorted(get_ipython().magics_manager.magics['cell']),
]"""
THREADS = "sum(thread.name.startswith('nbmem') for thread in __import__('threading').enumerate())"


def test_loading_is_silent_and_light_and_unloading_leaves_nothing():
    with Kernel() as kernel:
        before = kernel.value(HOOKS)
        assert kernel.run("%load_ext nbmem").text == ""
        loaded = kernel.value(HOOKS)
        assert "No leaks found" in kernel.run("%memreport\n%memclean").text
        assert kernel.value("sorted({'torch', 'matplotlib', 'numpy'} & set(__import__('sys').modules))") == []
        kernel.cells("%reload_ext nbmem", "%load_ext nbmem")
        assert kernel.value(HOOKS) == loaded != before
        eventually(lambda: kernel.value(THREADS) == 1)  # An earlier cell's sampler takes a moment to end.
        kernel.run("%unload_ext nbmem")
        assert kernel.value(HOOKS) == before
        eventually(lambda: kernel.value(THREADS) == 0)

        kernel.run("import numpy as np; old = np.ones(2**20)")
        loading = kernel.run("%load_ext nbmem\nnew = np.ones(2**20)")
        assert made_in(kernel) == {"old": None, "new": loading.count}
