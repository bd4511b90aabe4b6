"""What a cleanup removes is freed and comes back, or else the cleanup says so beforehand."""

import re

import pytest

from support import needs_linux
from support.kernel import MIB
from support.limits import LimitedKernel

RAM = "(lambda lines: int(lines.split('RssAnon:')[1].split()[0]) * 1024)(open('/proc/self/status').read())"
FAISS = "import faiss; x = faiss.IndexFlatL2(256); x.add(np.random.default_rng(0).random((2**16, 256), 'f4'))"
OTHER_LIBRARIES = {
    "faiss": (FAISS, "x.ntotal, x.search(np.ones((1, 256), 'f4'), 3)[1].tolist()"),
    "PIL": (
        "from PIL import Image; x = [Image.new('RGB', (512, 512), (n, 2, 3)) for n in range(64)]\n"
        "x[9].label = 'cat'; x.append(x[9])",
        "[each.getpixel((5, 5)) for each in x], x[9].label, x[9] is x[-1]",
    ),
    "polars": (
        "import polars as pl; x = {'frame': pl.DataFrame({'a': np.arange(2**23)})}",
        "x['frame']['a'].sum(), x['frame'].columns",
    ),
    "builtins": (
        "x = {n: [f'{n} {i}' * 200 for i in range(300)] for n in range(200)}",
        "len(x), x[150][200]",
    ),
    "io": ("import io; x = [io.BytesIO(bytes(bytearray(b'a') * 2**25)), bytearray(b'b') * 2**25]", "x[1][9]"),
}


@needs_linux
@pytest.mark.parametrize("library", OTHER_LIBRARIES)
def test_objects_of_other_libraries_are_freed_and_come_back(notebook, library):
    pytest.importorskip(library)
    make, describe = OTHER_LIBRARIES[library]
    notebook.cells(make, "%memclean")
    expected, before = notebook.value(describe), notebook.value(RAM)
    assert notebook.run("%memclean x").text.startswith("Freed")
    assert before - notebook.value(RAM) > 40 * MIB
    notebook.run("%memundo")
    assert notebook.value(describe) == expected


@needs_linux
@pytest.mark.parametrize("second", ["del alias", "%memclean alias"])
def test_an_index_goes_when_its_last_name_does(notebook, second):
    pytest.importorskip("faiss")
    notebook.cells("import faiss", FAISS, "alias = x; watch = weakref.ref(x)")
    held = re.search(r"`alias` still holds about (\d+) MiB", notebook.run("%memclean x").text)
    assert int(held[1]) == pytest.approx(64, rel=0.25)  # Its size is measured from the cell's growth.
    notebook.cells(second, "assert watch() is None", "%memundo", "%memundo", "assert x.ntotal == 2**16")


def test_what_cannot_be_saved_is_refused_or_named(notebook):
    notebook.run(
        "import sqlite3; db = sqlite3.connect(':memory:'); both = [mib(4), sqlite3.connect(':memory:')]"
    )
    error = notebook.run("%memclean db", raises=True).error
    assert "a Connection cannot be saved" in error and "--no-undo" in error
    said = notebook.run("%memclean both").text
    assert "Freed 4.0 MiB" in said and "so it stays in memory" in said
    notebook.cells("%memundo", "db.execute('select 1'); both[1].execute('select 1');")


@needs_linux
def test_saving_an_index_is_refused_when_its_copies_would_not_fit():
    pytest.importorskip("faiss")
    with LimitedKernel() as kernel:
        kernel.cells("import faiss, numpy as np", "%load_ext nbmem", "part = np.ones((2**17, 256), 'f4')")
        kernel.run("x = faiss.IndexFlatL2(256); x.add(part)")
        kernel.limit(150)
        assert "too little RAM" in kernel.run("%memclean x", raises=True).error
        kernel.cells("assert x.ntotal == 2**17", "%memclean x --no-undo")


@pytest.mark.parametrize(("key", "name"), [("R²", "R2"), ("½", "1_2"), ("৴ x", "x"), ("é", "é")])
def test_any_key_gives_a_name_that_can_be_typed(notebook, key, name):
    notebook.cells("model = nn.Linear(1024, 1024)", f"best = {{{key!r}: model}}", "del model", "%memreport")
    notebook.cells("%memclean 1", f"best[{key!r}] = 0.93", "%memundo")
    assert notebook.value(f"best[{key!r}], recovered_best_{name}.in_features") == [0.93, 1024]


def test_a_second_interrupt_ends_an_undo_that_hangs(notebook):
    notebook.run("""
        import os, signal, time
        class Stubborn(list):
            def insert(self, *arguments):
                for attempt in range(2): os.kill(os.getpid(), signal.SIGINT); time.sleep(0.1)
                reached.append('the end')
        rows, reached = Stubborn(), []
    """)
    notebook.cells(*["rows.append(mib(2))"] * 3, "%memreport", "%memclean 1")
    assert notebook.run("%memundo", raises=True).error.startswith("KeyboardInterrupt")
    notebook.cells("assert not reached; del Stubborn.insert", "%memundo", "assert len(rows) == 3")


NODES = """
class Node:
    def __init__(self, name): self.name, self.friends, self.data = name, set(), mib(1)
    def __hash__(self): return hash({})
    def __eq__(self, other): return self is other
a, b = Node('a'), Node('b')
a.other, b.other = b, a
"""


@pytest.mark.parametrize("kind", ["set", "frozenset", "dict.fromkeys"])
def test_objects_that_hash_on_a_field_and_hold_each_other(notebook, kind):
    notebook.cells(NODES.format("self.name"), f"a.friends, b.friends = {kind}([b]), {kind}([a])")
    assert "Freed 2.0 MiB" in notebook.run("%memclean a b").text
    notebook.cells("%memundo", "assert b in a.friends and a in b.friends and list(vars(a))[1] == 'friends'")


def test_a_hash_that_undo_could_not_compute_is_refused_beforehand(notebook):
    notebook.cells(NODES.format("self.other.name"), "a.friends.add(b); b.friends.add(a)")
    assert "its hash depends on itself" in notebook.run("%memclean a b", raises=True).error


def test_a_bounded_deque_ends_as_if_it_had_not_been_cleaned(notebook):
    notebook.run("import collections\ndef keep(n, seen=collections.deque(maxlen=3)): seen.append(mib(2) * n)")
    notebook.cells("keep(1)", "keep(2)", "keep(3)", "%memreport", "%memclean 1", "keep(4)")
    assert "recovered_keep_defaults_0" in notebook.run("%memundo").text
    assert notebook.value("[int(each[0]) for each in keep.__defaults__[0]]") == [2, 3, 4]
    assert notebook.value("[int(each[0]) for each in recovered_keep_defaults_0]") == [1]


def test_one_failed_undo_never_blocks_another(notebook):
    notebook.run("""
        import functools
        def load(data):
            if is_broken: raise OSError('not now')
            return data
        class Fussy(functools.partial):
            def __reduce__(self): return load, self.args
        older, newer, is_broken = mib(2), Fussy(print, mib(2)), True
    """)
    notebook.cells("%memclean older", "%memclean newer")
    assert "goes on to the cleanup before" in notebook.run("%memundo", raises=True).error
    said = notebook.run("%memundo").text
    assert "Brought back older." in said and "Remove newer: Undo failed (OSError: not now)" in said
    notebook.cells("is_broken = False", "%memundo", "assert len(older) == len(newer) == 2**19")


def test_a_container_that_refuses_its_items_loses_none(notebook):
    notebook.run(
        "class Closed(list):\n    def insert(self, *arguments): raise TypeError('no')\nrows = Closed()"
    )
    notebook.cells(*["rows.append(mib(2))"] * 3, "%memreport", "%memclean 1")
    assert "because rows refused it" in notebook.run("%memundo").text
    assert notebook.value("len(recovered_rows)") == 3


@pytest.mark.parametrize(
    ("register", "call"),
    [
        ("model.register_forward_hook", "model(torch.ones(1024));"),
        ("model.weight.register_hook", "model(torch.ones(1024)).sum().backward()"),
    ],
)
def test_a_hooks_handle_still_removes_it(notebook, register, call):
    notebook.run(f"""
        def make(data): return lambda *arguments: calls.append(len(data))
        model, calls = nn.Linear(1024, 1024), []
        handle = {register}(make(mib(4)))
    """)
    assert "Freed 8.0 MiB" in notebook.run("%memclean model").text
    notebook.cells("%memundo", call, "handle.remove()", call, "assert calls == [2**20]")


def test_hooks_come_back_in_their_order(notebook):
    notebook.run("""
        def recorder(kept): return lambda module, inputs, out: kept.append(mib(2)) or out + 1
        model = nn.Identity()
        model.register_forward_hook(recorder([])); model.register_forward_hook(lambda m, i, out: out * 10);
    """)
    notebook.cells(*["model(0);"] * 3, "%memreport", "%memclean 1", "assert model(0) == 0")
    notebook.cells("%memundo", "assert model(0) == 10")


@pytest.mark.parametrize(
    ("source", "view", "names"),
    [
        ("bytearray(2**21)", "np.frombuffer(buf, 'u1')", "x"),
        ("bytearray(2**21)", "np.frombuffer(buf, 'u1')", "x buf"),
        ("bytearray(2**21)", "np.frombuffer(memoryview(buf), 'u1')[:]", "x"),
        ("array.array('B', bytes(2**21))", "np.frombuffer(buf, 'u1')", "x"),
        ("mmap.mmap(-1, 2**21)", "np.ndarray(2**21, 'u1', buf)", "x"),
        ("bytearray(2**21)", "torch.frombuffer(buf, dtype=torch.uint8)", "x"),
    ],
)
def test_a_view_of_a_buffer_still_writes_to_it(notebook, source, view, names):
    notebook.cells("import array, mmap", f"buf = {source}; x = {view}", f"%memclean {names}")
    notebook.cells("%memundo", "x[5] = 7; assert buf[5] == 7")


def test_a_table_keeps_the_attributes_that_it_was_given(notebook):
    notebook.run("import pandas as pd; df = pd.DataFrame({'a': np.ones(2**18)}); df.name = 'train'")
    notebook.run(
        "df.attrs['unit'] = 'm'; column = pd.Series(np.ones(2**18), name='y'); column.source = 'file'"
    )
    assert "Freed 4.0 MiB" in notebook.run("%memclean df column").text
    notebook.run("%memundo")
    assert notebook.value("df.name, df.attrs, column.name, column.source") == [
        "train",
        {"unit": "m"},
        "y",
        "file",
    ]


@pytest.mark.parametrize(
    "ending",
    [
        "self.finalizer = weakref.finalize(self, os.rmdir, self.folder)",
        "Cache.__del__ = lambda s: os.rmdir(s.folder)",
    ],
)
@pytest.mark.parametrize("inspected", ["pass", "vars(x);"])
def test_an_objects_last_action_waits_until_undo_is_given_up(notebook, ending, inspected):
    notebook.run(f"""
        import os, tempfile
        class Cache:
            def __init__(self):
                self.folder, self.data = tempfile.mkdtemp(dir='.'), mib(4)
                {ending}
        x = Cache(); folder, watch = x.folder, weakref.ref(x.data.untyped_storage())
    """)
    notebook.cells(inspected, "%memclean x", "assert watch() is None and os.path.isdir(folder)", "%memundo")
    notebook.cells("assert os.path.isdir(x.folder) and x.data.sum() == 2**20", "%memclean x")
    notebook.cells("%memundo --forget", "assert not os.path.exists(folder)")


def test_an_array_with_a_finalizer_is_refused(notebook):
    notebook.run("x, ended = np.ones(2**18), []; weakref.finalize(x, ended.append, 1);")
    assert "would run its weakref.finalize" in notebook.run("%memclean x", raises=True).error
    notebook.cells("assert not ended", "%memclean x --no-undo", "assert ended")


@pytest.mark.parametrize(
    ("cells", "lossless"),
    [
        (["model = nn.Linear(8, 8)", "losses = [model(mib(2).view(-1, 8)).sum() for i in range(3)]"], False),
        (["errors = []\ntry: (lambda x: 1 / 0)(mib(2))\nexcept Exception as e: errors.append(e)"], False),
        (["def fail(activation): raise ValueError", "fail(mib(2).requires_grad_().exp())"], False),
        ([], None),
        (["piece = mib(4)[:2]"], True),
    ],
    ids=["detach", "saved exception", "traceback", "nothing to do", "copy a slice"],
)
def test_undo_after_a_cleanup_with_no_way_back_says_so(notebook, cells, lossless):
    notebook.cells("earlier = mib(2)", "%memclean earlier")
    for cell in cells:
        notebook.run(cell, raises=None)
    actions = [finding["action"]["lossless"] for finding in notebook.accusations()]
    assert actions == ([] if lossless is None else [lossless])
    notebook.run("nbmem.cleanup(*nbmem.report().findings);")
    notebook.run("%memundo")
    assert notebook.value("'earlier' in globals()") == (lossless is None)


SEARCH = """
import torch
class Search:
    def run(self, rate):
        self.scores = [0.5]
        history, best, note = [0.9, 0.7], 0.7, 'second try'
        embeddings = torch.ones(2**20)
        activation = torch.ones(2**20, requires_grad=True).exp()
        loss = activation.sum()
        batches = (each for each in [torch.ones(2**18)])
        raise ValueError
"""


@pytest.mark.parametrize("where", ["notebook", "file"])
def test_the_results_in_a_traceback_come_back_and_the_rest_is_named(notebook, where):
    if where == "file":
        notebook.cells(f"%%writefile my_search.py\n{SEARCH}", "from my_search import Search")
    else:
        notebook.run(SEARCH)
    notebook.run("Search().run(0.1)", raises=True)
    said = notebook.run("%memclean").text
    assert "Freed 13 MiB" in said
    assert "Undo will not bring back the traceback, `activation` and `batches`." in said
    notebook.run("%memundo")
    names = "history", "best", "note", "rate", "search.scores", "embeddings.sum().item()", "loss.item() > 0"
    values = notebook.value(", ".join(f"recovered_{name}" for name in names))
    assert values == [[0.9, 0.7], 0.7, "second try", 0.1, [0.5], 2**20, True]
