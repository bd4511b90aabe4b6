"""Python data and Python's own buffers. The true sizes come from the allocators' own counts."""

import pytest

from support import needs_glibc
from support.kernel import MIB

pytestmark = needs_glibc
RECORDS = "[{'id': n, 'text': f'record {n} ' * 3, 'score': n / 7} for n in range(60_000)]"
CLASSES = """
    import array, collections, dataclasses, io, os, random, pandas as pd
    @dataclasses.dataclass
    class Row:
        number: int
        text: str
    class Slim:
        __slots__ = ("text",)
        def __init__(self, text): self.text = text
    class Node:
        def __init__(self, parent, depth):
            self.parent, self.label = parent, f"node at {depth}" * 9
            self.children = [Node(self, depth - 1) for _ in range(4 * bool(depth))]
    Pair = collections.namedtuple("Pair", "a b")
"""
ESTIMATED = {
    "records": RECORDS,
    "few records": "[{'id': n, 'text': str(n) * 900} for n in range(3000)]",
    "a short list": "[str(n) * 90_000 for n in range(100)]",
    "uneven text": "['x' * int(random.Random(n).lognormvariate(5, 1)) for n in range(50_000)]",
    "a pattern": "['x' * (n % 500 + 900) if n % 10 == 0 else None for n in range(100_000)]",
    "tokens": "[list(range(1000, 1100 + n % 50)) for n in range(4000)]",
    "one object many times": "['y' * 1000] * 2_000_000",
    "a dict": "{f'key {n}': n / 3 for n in range(150_000)}",
    "a set": "{f'key {n}' for n in range(150_000)}",
    "a deque": "collections.deque(Pair(n / 3, str(n)) for n in range(100_000))",
    "a dict of lists": "collections.defaultdict(list, {n: [k / 3 for k in range(99)] for n in range(4000)})",
    "instances": "[Row(n, f'text {n}') for n in range(100_000)]",
    "few instances": "[Row(n, f'text {n}' * 90) for n in range(10_000)]",
    "slots": "[Slim(f'text {n}') for n in range(100_000)]",
    "a tree with cycles": "Node(None, 7)",
    "an object column": "pd.DataFrame({'text': [f'text {n}' * 9 for n in range(90_000)]}, dtype=object)",
    "a column of lists": "pd.Series([f'some text {n}'.split() for n in range(60_000)])",
}
COUNTED = {
    "bytes": "os.urandom(2**24)",
    "bytearray": "bytearray(os.urandom(2**24))",
    "str": "os.urandom(2**23).hex()",
    "BytesIO": "io.BytesIO(os.urandom(2**24))",
    "array": "array.array('b', os.urandom(2**24))[:]",  # The copy has no spare capacity.
    "many bytes": "[os.urandom(2**18) for _ in range(2**6)]",
    "a view of bytes": "np.frombuffer(os.urandom(2**24), 'uint8')",
}


def holders(kernel):
    return {each["name"]: each for each in kernel.report()["holders"]}


def freed_by(kernel, code):
    kernel.run("gc.collect(); before = in_use('heaps')")
    kernel.run(f"{code}; gc.collect();")
    return kernel.value("before - in_use('heaps')")


@pytest.mark.parametrize("kind", ESTIMATED)
def test_python_data_is_estimated_within_a_tenth(notebook, kind):
    notebook.run(CLASSES)
    cell = notebook.run(f"data = {ESTIMATED[kind]}").count
    row = holders(notebook)["data"]
    assert (row["about"], row["cell"]) == (True, cell)
    assert row["retained"] == pytest.approx(freed_by(notebook, "del data"), rel=0.1)


@pytest.mark.parametrize("kind", COUNTED)
def test_pythons_own_buffers_are_counted_freed_and_brought_back(notebook, kind):
    notebook.cells(
        CLASSES, f"data = {COUNTED[kind]}", "import pickle; digest = hash(pickle.dumps(data)[: 2**23])"
    )
    row = holders(notebook)["data"]
    assert (row["retained"], row["about"]) == (16 * MIB, False)
    assert freed_by(notebook, "result = nbmem.cleanup('data')") == pytest.approx(16 * MIB, abs=MIB)
    assert notebook.value("[result.predicted['cpu'], result.freed['cpu']]") == [16 * MIB] * 2
    notebook.cells("%memundo", "assert hash(pickle.dumps(data)[: 2**23]) == digest")


def test_a_model_stays_exact(notebook):
    notebook.run("model = nn.Sequential(*[nn.Linear(256, 256, bias=False) for _ in range(600)])")
    notebook.run(
        "model = nn.Sequential(nn.Sequential(model)); optimizer = torch.optim.SGD(model.parameters())"
    )
    row = holders(notebook)["model"]
    assert (row["reachable"], row["about"]) == (150 * MIB, False)


@pytest.mark.parametrize("data", [RECORDS, "[Row(n, f'text {n}' * 90) for n in range(10_000)]"])
@pytest.mark.parametrize(
    "other",
    [
        "data[: len(data) * 3 // 4]",
        "dict(enumerate(data))",
        "[each['text'] if type(each) is dict else each.text for each in data]",
    ],
)
def test_shared_items_are_promised_to_neither_holder(notebook, data, other):
    notebook.cells(CLASSES, f"data = {data}", f"other = {other}")
    rows = holders(notebook)
    tolerance = rows["data"]["reachable"] / 12
    assert rows["data"]["retained"] == pytest.approx(freed_by(notebook, "del data"), abs=tolerance)
    assert rows["other"]["reachable"] == pytest.approx(freed_by(notebook, "del other"), abs=tolerance)


def test_items_that_a_library_has_too_are_not_promised(notebook):
    notebook.run(f"import json; data = {RECORDS}; json.kept = data[:]")
    row = holders(notebook)["data"]
    notebook.run("del json.kept")
    assert row["at_least"] and row["retained"] < MIB < 15 * MIB < row["reachable"]


def test_a_slice_is_not_new_memory_and_explains_a_del(notebook):
    notebook.run(f"data = {RECORDS}")
    notebook.run("with nbmem.track(show=False) as tracked: train = data[:50_000]")
    assert notebook.value("sum(each.reachable for each in tracked.survivors)") < MIB
    notebook.run("del data")
    assert "`data` (about 1" in (text := notebook.run("%memwhy data").text) and "held by `train`" in text


@pytest.mark.parametrize(
    ("keep", "holder"),
    [("data", "Out["), ("box = {'a': data}", "box"), ("library.kept = data", "library.kept")],
)
def test_memwhy_finds_a_deleted_list(notebook, keep, holder):
    notebook.run("library = sys.modules['library'] = type(sys)('library')")
    notebook.cells(f"data = {RECORDS}", keep, "del data")
    text, findings = notebook.run("%memwhy data").text, notebook.accusations()
    notebook.run("vars(library).pop('kept', None);")
    assert "`data` (about 2" in text and f"held by `{holder}" in text
    assert [holder in each["paths"][0] for each in findings] == [True]


def test_a_copy_of_a_slice_of_text_keeps_its_own_items(notebook):
    notebook.run("part = np.array([f'text {n}' * 20 for n in range(90_000)], object)[:36_000]")
    (finding,) = notebook.accusations()
    assert finding["bytes"] == pytest.approx(freed_by(notebook, finding["fix"]), rel=0.1)


def test_a_deleted_list_in_a_cycle_is_garbage(notebook):
    notebook.cells(f"data = {RECORDS}; data.append(data); gc.collect(1);", "del data")
    assert [each["kind"] for each in notebook.accusations()] == ["garbage"]


def test_a_list_that_takes_the_id_of_a_dead_one_is_new(notebook):
    notebook.run(f"data = {RECORDS}")
    cell = notebook.run(f"del data; data = {RECORDS}").count
    assert holders(notebook)["data"]["cell"] == cell


def test_a_log_that_grows_is_a_finding_with_an_estimated_prediction(notebook):
    notebook.cells("log = []", *[f"log += {RECORDS}"] * 3)
    (finding,) = notebook.accusations()
    assert finding["kind"] == "growing"
    assert "about" in notebook.run("%memreport").text.partition("SUSPECT")[2].splitlines()[0]
    assert "would free about" in notebook.run(f"%memclean {finding['number']} --dry-run").text
    freed = freed_by(notebook, f"nbmem.cleanup({finding['number']})")
    assert finding["bytes"] == pytest.approx(freed, rel=0.1)
    notebook.cells("%memundo", "assert len(log) == 180_000 and log[60_001]['id'] == 1")


def test_the_plot_follows_a_list_as_it_grows_and_is_emptied(notebook):
    def held():
        return notebook.value("nbmem.cells()[-1]._held.get(('log', 'cpu'), 0)")

    notebook.run(f"log = {RECORDS}")
    once = held()
    notebook.run(f"log += {RECORDS}")
    assert held() == pytest.approx(2 * once, rel=0.1) and once > 15 * MIB
    notebook.run("log.clear()")
    assert held() == 0


def test_no_sizeof_of_the_users_is_run(notebook):
    notebook.run("""
        calls = []
        def trap(self, *_): calls.append(self)
        traps = dict.fromkeys(["__sizeof__", "__len__", "__iter__", "__getitem__", "keys", "values"], trap)
        classes = [type("Trap", (base,), traps) for base in (object, list, dict, str, bytearray, tuple, set)]
        data = [[cls() for _ in range(count)] for cls in classes for count in (5, 30_000)]
        other = [each[:] for each in data[:6]]
    """)
    assert holders(notebook)["data"]["about"]
    assert notebook.value("len(calls)") == 0


def test_small_and_unknown_sizes_are_never_called_nothing(notebook):
    notebook.run("import sqlite3; few = [1, 2]; database = sqlite3.connect(':memory:')")
    small, unknown = (notebook.run(f"%memwhy {name}").text for name in ("few", "database"))
    assert "under 256 KiB" in small and "size unknown" in unknown
    assert "nothing" not in small + unknown


def test_arenas_that_a_few_objects_pin_are_fragmentation(notebook):
    notebook.cells(f"data = [{RECORDS} for _ in range(4)]", "kept = [each[::200] for each in data]; del data")
    report = notebook.report()
    (finding,) = (each for each in report["findings"] if each["kind"] == "fragmentation")
    assert finding["verdict"] == "cache" and finding["bytes"] > 60 * MIB
    assert report["devices"]["cpu"]["fragmented"] >= finding["bytes"]
