"""Objects that nothing can look into, RAM that nothing explains, and workers. These need no other library."""

import sys

import psutil
import pytest

from support import needs_glibc
from support.kernel import MIB, Kernel

pytestmark = needs_glibc
DATABASES = """
    import ctypes, sqlite3
    def fill(connection, size):
        connection.execute("create table if not exists pages(content)")
        connection.executemany("insert into pages values (zeroblob(4000))", [()] * (size * 256))
        connection.commit()
        return connection
    def new(size):
        return fill(sqlite3.connect(":memory:"), size)
"""
LOADER = """
    gathered = []
    def gather(batch):
        gathered.append(b"x" * 2**25)
        return batch
    def new_loader(**options):
        return torch.utils.data.DataLoader(range(4), num_workers=2, collate_fn=gather, **options)
"""


def sizes(kernel, field="retained"):
    return {each["name"]: each[field] / MIB for each in kernel.report()["holders"]}


def close_to(size):
    return pytest.approx(size, rel=0.15)


@pytest.fixture
def databases(notebook):
    notebook.run(DATABASES)
    return notebook


@pytest.mark.skipif(sys.version_info < (3, 11), reason="connections are in no cycle there")
def test_its_size_follows_what_cells_do_to_it(databases):
    databases.run("first = new(40)")
    assert sizes(databases) == {"first": close_to(40)}
    databases.cells("second = new(20); first.total_changes;", "fill(first, 20); data = mib(30)")
    assert sizes(databases) == {"first": close_to(60), "second": close_to(20), "data": 30}
    databases.cells("gc.disable()", *["second = new(20)"] * 3, "del second; second = new(30)")
    assert sizes(databases)["<garbage>"] == close_to(80)  # Each connection is in a cycle.
    databases.cells("gc.enable(); gc.collect();", "%memreport", "first.total_changes;", "first.close()")
    assert {name: size for name, size in sizes(databases).items() if size > 4} == {
        "second": close_to(30),
        "data": 30,
    }


def test_what_one_cell_gave_to_two_is_shared(databases):
    databases.run("first, second = new(20), new(20)")
    assert sizes(databases) == {"first": 0, "second": 0}
    assert sizes(databases, "reachable") == {"first": close_to(40), "second": close_to(40)}
    assert all(each["at_least"] for each in databases.report()["holders"])


def test_a_new_cursor_is_not_promised_the_memory_of_its_connection(databases):
    databases.cells("database = new(0)", "cursor = database.cursor(); fill(cursor.connection, 40);")
    assert sizes(databases)["cursor"] == 0 and sizes(databases, "reachable")["database"] == close_to(40)


def test_tensors_and_python_data_are_not_charged_to_it(databases):
    databases.run("database = new(0)")
    databases.run("database.total_changes; rows = [torch.ones(1000) for _ in range(20_000)]")
    databases.run("database.total_changes; texts = [str(n) * 9 for n in range(900_000)]")
    databases.run("database.total_changes; del rows, texts")
    assert sizes(databases) == {}


def test_one_that_cannot_be_saved_is_not_safe_and_says_that_there_is_no_undo(databases):
    databases.cells("new(40)", "mib(8)", "before = in_use()")
    unsafe, safe = databases.accusations()
    assert (unsafe["kind"], unsafe["safe"], unsafe["action"]["lossless"]) == ("output-history", False, False)
    assert (safe["safe"], safe["bytes"]) == (True, 8 * MIB)
    assert "(cannot be undone)" in databases.run("%memclean").text
    assert databases.value("before - in_use()") / MIB == close_to(8)
    assert (
        "Undo will not bring back" in databases.run("print(nbmem.cleanup(nbmem.report().findings[0]))").text
    )
    assert databases.value("before - in_use()") / MIB == close_to(48)


def test_growth_with_no_object_is_unexplained_and_imports_are_not():
    with Kernel() as kernel:
        kernel.cells("%load_ext nbmem", "import ctypes, sqlite3; database = sqlite3.connect(':memory:')")
        before = kernel.report()["devices"]["cpu"]
        kernel.run("import torch")
        after = kernel.report()["devices"]["cpu"]
        assert after["libraries"] - before["libraries"] > 0.9 * (after["used"] - before["used"])
        assert kernel.run("%memreport").text.startswith(("No leaks found.", "No leaks found;"))
        kernel.run("libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_void_p")
        cell = kernel.run("ctypes.memset(libc.malloc(2**27), 1, 2**27);").count
        text = kernel.run("%memreport").text
        assert "is unexplained" in text.splitlines()[0] and f"MiB in cell {cell}" in text
        assert "Size unknown" in text and "`database`" in text
        parts = kernel.report()["devices"]["cpu"]
        names = "live", "cached", "fragmented", "libraries", "unattributed"
        assert sum(map(parts.get, names)) == parts["used"]


def test_what_malloc_kept_before_loading_is_not_taken_for_libraries():
    with Kernel() as kernel:
        kernel.run("import numpy as np; pieces = [np.ones(2**13) for _ in range(2000)]; del pieces[:-1]")
        kernel.cells("%load_ext nbmem", "import ctypes; libc = ctypes.CDLL(None)")
        kernel.run("libc.malloc.restype = ctypes.c_void_p; libc.malloc_trim(0)")
        kernel.run("ctypes.memset(libc.malloc(2**26), 1, 2**26);")
        assert kernel.report()["devices"]["cpu"]["unattributed"] / MIB == close_to(64)


def workers_of(kernel):
    children = psutil.Process(kernel.value("__import__('os').getpid()")).children()
    return [each for each in children if each.status() != psutil.STATUS_ZOMBIE]


def test_a_displayed_loader_keeps_its_workers_until_the_safe_cleanup(notebook):
    notebook.cells(LOADER, "loader = new_loader(persistent_workers=True); list(loader); loader")
    private = sum(each.memory_full_info().uss for each in workers_of(notebook))
    report = notebook.report()
    assert sizes(notebook, "reachable")["loader"] == close_to(private / MIB) and private > 128 * MIB
    assert report["devices"]["cpu"]["live"] < MIB and notebook.accusations() == []
    notebook.run("loader = None")
    assert [(each["kind"], each["safe"]) for each in notebook.accusations()] == [("output-history", True)]
    notebook.run("%memclean")
    assert workers_of(notebook) == []
    notebook.cells("%memundo", "assert list(Out[max(Out)]) == [[0], [1], [2], [3]]")


@pytest.mark.parametrize(
    ("start", "can_be_undone"),
    [("loader = new_loader(persistent_workers=True)", True), ("loader = iter(new_loader())", False)],
)
def test_the_workers_of_a_loop_that_was_stopped_are_a_finding(notebook, start, can_be_undone):
    notebook.cells(LOADER, start)
    notebook.run("for batch in loader:\n    if batch == [1]: raise KeyboardInterrupt", raises=True)
    (finding,) = notebook.accusations()
    assert (finding["kind"], finding["action"]["lossless"]) == ("workers", can_be_undone)
    assert len(workers_of(notebook)) == 2
    notebook.run("nbmem.cleanup(*[each for each in nbmem.report().findings if each.kind == 'workers']);")
    assert workers_of(notebook) == []
    notebook.run("%memundo")
    assert notebook.value("len(list(globals().get('loader', ())))") == (4 if can_be_undone else 0)
