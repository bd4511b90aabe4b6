"""Budgets, interrupts, and the short cuts that large heaps take."""

import re

import pytest

from support import needs_glibc, needs_linux
from support.kernel import MIB, Kernel
from support.limits import LIGHT, LimitedKernel

HOLDERS = "{h.name: [h.retained, h.reachable] for h in %s.holders if h.name in ('rows', 'other')}"


@pytest.fixture
def budget(notebook):
    yield lambda setting: notebook.run(f"%config Nbmem.{setting}")
    notebook.run("%config Nbmem.walk_seconds = 60\n%config Nbmem.walk_memory = '2GiB'")


@pytest.mark.parametrize("setting", ["walk_seconds = 0", "walk_memory = '1MiB'"])
def test_past_its_budget_a_walk_is_partial_and_removes_only_what_is_named(notebook, budget, setting):
    notebook.cells("rows = [torch.ones(4)[1:] for _ in range(5000)]; data = mib(4)", "mib(4)")
    budget(setting)
    report = notebook.report()
    assert report["partial"]
    assert all(each["at_least"] for each in report["holders"])
    assert [each for each in report["findings"] if each["verdict"] != "cache"] == []
    assert "partial" in notebook.run("%memreport").text
    assert "rows" in [each["name"] for each in report["holders"]]
    assert "walk was partial" in notebook.run("%memclean").text
    assert notebook.value("['data' in globals(), len(Out)]") == [True, 1]
    notebook.cells("watch = weakref.ref(data.untyped_storage())", "%memclean data", "assert watch() is None")
    notebook.cells("%memundo", "assert data.sum() == 2**20", "%memclean rows --no-undo")
    assert notebook.value("'rows' in globals()") is False


@pytest.mark.parametrize("other_name", ["pass", "again = rows", "rows"])
def test_the_command_of_a_partial_report_frees_the_largest_holder(notebook, budget, other_name):
    notebook.cells(
        "rows = [torch.ones(2**10) for _ in range(5000)]; watch = weakref.ref(rows[9])", other_name
    )
    budget("walk_seconds = 0")
    text = notebook.run("%memreport").text
    assert "largest holder is `rows`" in text
    notebook.run(re.search("`(%memclean .*?)`", text)[1])
    assert notebook.value("watch() is None")


@pytest.mark.parametrize(
    "twist",
    [
        "other = None",
        "other = rows[1500]",
        "other = rows[1500][0]",
        "other = rows[1500][0][1:]",
        "other = rows[1500][0].detach()",
        "other = rows[1500][0].numpy()",
        # Some of these lie between the members of a batch, wherever malloc has put those.
        "other = [row[0].numpy() for row in rows[7::20]]",
        "other = [torch.from_numpy(row[1]['a']) for row in rows[7::20]]",
        "other = rows[1500][0].untyped_storage()",
        "other = rows[1500][1]['a'][1:]",
        "other = mib(1); rows[1500][0].note = other",
        "other = torch.ones(64); rows[1500][0].grad = other",
        "other = None; rows[1500] = rows[1501]",
        "other = None; rows[1500] = (rows[1501][0].detach(), 1)",
    ],
)
def test_a_batch_has_the_size_of_its_members(notebook, twist):
    notebook.run(f"rows = [(torch.ones(64), {{'a': np.ones(32), 'n': n}}) for n in range(3000)]; {twist}")
    notebook.run("""
        from nbmem import reports
        from nbmem.analysis.scan import Purpose
        from nbmem.session import session
        def ask(question, **purpose):
            with session.snapshot(Purpose(**purpose)) as snapshot:
                return question(snapshot)
    """)
    assert notebook.value(HOLDERS % "nbmem.report()") == notebook.value(
        HOLDERS % "ask(reports.report, batches=False)"
    )
    assert notebook.value("ask(lambda snapshot: len(snapshot.heap.buffers))") < 3000


@pytest.mark.parametrize("item", ["torch.ones(2**10)", "np.ones(2**9)"])
def test_a_batch_has_the_cell_that_made_most_of_it(notebook, item):
    notebook.run(f"rows = [{item} for _ in range(10)]")
    notebook.run(f"rows += [{item} for _ in range(1100)]; cell = len(In) - 1")
    assert notebook.value("[h.cell for h in nbmem.report().holders if h.name == 'rows'] == [cell]")


@pytest.mark.parametrize("needle", ["mib(8)", "np.ones(2**20)"])
def test_a_buffer_among_a_great_many_plain_lists_is_found_and_undone(notebook, needle):
    notebook.run(f"rows = [[n] for n in range(200_000)]; rows[77_777].append({needle})")
    in_lists = 200_000 * (64 + 16 + 32 + 8)  # a list, its array, a number, and a place in `rows`
    assert notebook.value(HOLDERS % "nbmem.report()") == {
        "rows": [pytest.approx(8 * MIB + in_lists, rel=0.15)] * 2
    }
    assert "Freed about" in notebook.run("%memclean rows").text
    notebook.run("%memundo")
    assert notebook.value("[len(rows), rows[77_777][1].nbytes]") == [200_000, 8 * MIB]


def test_the_search_for_arrays_beside_a_huge_list_keeps_nothing_alive(notebook):
    notebook.run("""
        import sys, types
        library = sys.modules['library'] = types.ModuleType('library')
        rows, data, library.cache = [None] * 600_000, mib(8), [np.ones(2**21)]
        rows[77_777], watch = np.ones(2**20), weakref.ref(data)
    """)
    holders = notebook.value("{h.name: h.retained for h in nbmem.report().holders}")
    is_freed = notebook.run("del data, library.cache; print(watch() is None)").stdout == "True\n"
    assert holders == {
        "library.cache": 16 * MIB,
        "rows": pytest.approx(8 * MIB + 8 * 600_000, rel=0.01),
        "data": 8 * MIB,
    }
    assert is_freed


def test_a_large_model_is_walked_again_when_it_may_have_changed(notebook):
    notebook.run("model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(100)]); model.table = mib(8)")
    read = notebook.run("out = model(torch.ones(64)).detach(); new = mib(1)").count
    assert notebook.value("[h._used_in for h in nbmem.report().holders if h.name == 'model']") == [read]
    replaced = notebook.run("model.table = mib(8)").count
    notebook.run("pass")
    assert notebook.value("[h.cell for h in nbmem.report().holders if h.name == 'model']") == [replaced]


@pytest.mark.parametrize("command", ["%memreport", "%memclean rows"])
@pytest.mark.parametrize("checkpoint", [1, 8, 60])
def test_ctrl_c_during_a_walk_leaves_everything_as_it_was(notebook, command, checkpoint):
    notebook.run(f"""
        import itertools, os, signal
        from nbmem.heap import cancelled_if
        rows = [torch.ones(4)[1:] for _ in range(2000)]; watch = weakref.ref(rows[0].untyped_storage())
        def interrupt(calls=itertools.count()):
            if next(calls) == {checkpoint}: signal.raise_signal(signal.SIGINT)
    """)
    outcome = notebook.run(f"with cancelled_if(interrupt):\n    {command}", raises=True)
    assert outcome.error.startswith("KeyboardInterrupt")
    assert notebook.value("[gc.isenabled(), len(rows), torch._C._is_torch_function_enabled()]") == [
        True,
        2000,
        True,
    ]
    assert notebook.run("del rows; print(watch() is None)").stdout == "True\n"


@needs_linux
@pytest.mark.parametrize(
    ("heap", "room_in_mib"),
    [
        ("[[0.5] * 500 for _ in range(100_000)]", 40),
        ("[np.ones(4)[1:] for _ in range(400_000)]", 40),
        ("[np.ones(4)[1:] for _ in range(100_000)]", 150),
        ("[slice([n]) for n in range(400_000)]", 150),
        ("{n: {'a': np.ones(2)[1:]} for n in range(40_000)}", 150),
        ("sum([__import__('torch').ones(1, requires_grad=True)] * 200_000)", 150),
    ],
)
def test_a_report_works_when_memory_is_nearly_full(heap, room_in_mib):
    with LimitedKernel() as kernel:
        kernel.cells("%load_ext nbmem", f"import numpy as np; data = np.ones(2**20); rows = {heap}")
        kernel.limit(room_in_mib)
        assert "data" in kernel.run("%memreport").text


def test_a_cleanup_does_not_spend_its_budget_on_the_source_that_a_traceback_shows(notebook, budget):
    notebook.run("def fail(): data = mib(8); nn.Linear(3, 3)(data)")
    notebook.run("gc.disable(); fail()", raises=True)  # the formatter's garbage leads to its parse trees
    budget("walk_memory = '10MiB'")
    outcome = notebook.run("%memclean --no-undo", raises=None)
    notebook.run("gc.enable()")
    assert "Freed 8.0 MiB" in outcome.text


def test_a_cleanup_works_past_the_line_that_the_user_set(notebook):
    notebook.run("rows = [(torch.ones(4)[1:], n) for n in range(30_000)]; data = mib(8)")
    outcome = notebook.run("%memguard 100MiB\n%memclean data --no-undo", raises=None)
    notebook.run("%memguard on")
    assert "Freed 8.0 MiB" in outcome.text


def test_a_slow_walk_finds_as_much_as_a_quick_one(notebook, budget):
    notebook.run("""
        import itertools, time
        from nbmem.heap import cancelled_if
        rows = [torch.ones(4)[1:] for _ in range(200)]
        def stall(calls=itertools.count()):
            time.sleep(1 if next(calls) == 0 else 0)
    """)
    budget("walk_seconds = 0.5")
    notebook.run("with cancelled_if(stall): result = nbmem.report()")
    assert notebook.value("result.partial") is False


def test_deleted_items_are_found_among_many(notebook):
    notebook.cells(
        "few = [torch.ones(2**10) for _ in range(300)]", "rows = [torch.ones(4) for _ in range(3000)]"
    )
    notebook.cells("rows[1500:1500] = few", "del few")
    assert notebook.run("%memwhy few").text.startswith("`few` (1.2 MiB of RAM) is held by `rows`.")


@needs_linux
def test_many_nodes_are_named_as_what_takes_the_ram():
    with Kernel() as kernel:  # What earlier tests leave in malloc would change how far the level falls.
        kernel.cells("%load_ext nbmem", "import nbmem, torch")
        kernel.run("total = sum([torch.ones(1, requires_grad=True)] * 200_000)")
        (note,) = [each for each in kernel.report()["notes"] if "autograd nodes in `total`" in each]
        measured = kernel.run("""
            import ctypes, psutil
            def level():
                ctypes.CDLL(None).malloc_trim(0)
                return psutil.Process().memory_info().rss / 2**20
            before = level()
            del total
            print(before - level())
        """)
    assert float(note.split()[1]) == pytest.approx(float(measured.stdout), rel=0.25)


@pytest.mark.parametrize(
    "graph",
    [
        "rows = list(itertools.accumulate([weight] * N))",
        "rows = list(itertools.accumulate([weight] * N))[::-1]",
        "rows = torch.stack(list(itertools.accumulate([weight] * N)))",
        "rows = sum([weight * 2 for _ in range(N)])",
        "rows = functools.reduce(lambda two, _: (two[1] - two[0], two[0] + two[1]), range(N), [weight] * 2)",
    ],
)
def test_a_deep_graph_of_any_shape_can_be_freed_after_a_report(notebook, graph):
    notebook.run("import functools, itertools; N, weight = 45_000, torch.zeros(1, requires_grad=True)")
    notebook.cells(graph, "nbmem.report();", "watch = weakref.ref(weight.untyped_storage())")
    # A list lets go of its last item first, so it is freed both ways round.
    notebook.run("if type(rows) is list: rows.reverse()\ndel rows, weight")
    assert notebook.value("watch() is None")


def test_a_deep_graph_that_several_threads_made_can_be_freed(notebook):
    notebook.run("""
        import threading
        total = torch.zeros(1, requires_grad=True)
        def extend():
            global total
            for _ in range(500): total = total + 1
        for _ in range(90):
            thread = threading.Thread(target=extend); thread.start(); thread.join()
    """)
    assert notebook.run("nbmem.mark(); del total; print('alive')").stdout == "alive\n"


@needs_linux
@pytest.mark.parametrize(("in_library", "searches"), [(0, 0), (48, 1)])
def test_the_first_search_for_arrays_is_made_only_if_ram_is_unexplained(in_library, searches):
    with Kernel() as kernel:
        kernel.cells("%load_ext nbmem", "import json, nbmem, numpy as np")
        kernel.run(f"""
            from nbmem.heap import gc_queries
            calls, search = [], gc_queries.untracked
            gc_queries.untracked = lambda *args, **kwargs: calls.append(1) or search(*args, **kwargs)
            data, json.kept = np.ones(1024 * 2**17), np.ones({in_library} * 2**17)
        """)
        holders = kernel.value("[h.name for h in nbmem.report().holders]")
        assert (kernel.value("len(calls)"), "json.kept" in holders) == (searches, bool(in_library))
        kernel.run("json.later = np.ones(8 * 2**17)")
        assert "json.later" in kernel.value("[h.name for h in nbmem.report().holders]")


@needs_glibc
def test_unnamed_arrays_are_found_after_more_than_their_size_was_freed():
    with LimitedKernel(*LIGHT) as kernel:
        kernel.run("%load_ext nbmem\nimport ctypes, gc, numpy as np; gc.disable(); libc = ctypes.CDLL(None)")
        kernel.run("libc.strdup.restype = ctypes.c_void_p; native = libc.strdup(b'x' * 2**26)")
        assert kernel.report()["holders"] == []
        kernel.cells("libc.free(ctypes.c_void_p(native));", "a = [np.ones(2**21)]; a.append(a); del a")
        assert [each["retained"] for each in kernel.report()["holders"]] == [16 * MIB]


def test_the_first_instance_of_a_class_of_tensors_is_found(notebook):
    notebook.run("""
        import sys, types
        library = sys.modules['library'] = types.ModuleType('library')
        Kind = type('Kind', (torch.Tensor,), {})
    """)
    notebook.cells(
        "nbmem.report();", "nbmem.report();", "library.kept = [torch.Tensor._make_subclass(Kind, mib(2))]"
    )
    holders = notebook.value("[h.name for h in nbmem.report().holders]")
    notebook.run("del library.kept")
    assert "library.kept" in holders


def test_a_buffer_in_a_parse_tree_still_has_its_holder(notebook):
    notebook.run("import ast; rows = [ast.Expr(ast.Constant(mib(8)))]")
    assert notebook.value(HOLDERS % "nbmem.report()") == {"rows": [8 * MIB, 8 * MIB]}
