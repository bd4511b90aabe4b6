"""Other libraries' objects, with the real libraries. True sizes come from the allocators or the system."""

import pytest

from support import PROMPT_RETURN, needs_glibc, require
from support.kernel import MIB, PRELUDE, Kernel

pytestmark = needs_glibc
MODULES = "pyarrow", "datasets", "polars", "PIL", "sklearn", "jax", "tensorflow", "keras", "faiss"
IMPORTS = """
    import datasets, faiss, io, jax.numpy as jnp, keras, os, pandas as pd, polars as pl, pyarrow as pa
    import tensorflow as tf
    from PIL import Image
    from sklearn.ensemble import ExtraTreesRegressor
    def texts(count):
        return [f"{n:07} " + "word " * 40 for n in range(count)]
    def rows(count, width):
        return np.random.default_rng(0).random((count, width), dtype="float32")
    def flat_index(count):
        index = faiss.IndexFlatL2(256)
        index.add(rows(count, 256))
        return index
    def started(dataset):
        iterator = iter(dataset)
        next(iterator)
        return iterator
    def images(count, side):
        return tf.data.Dataset.range(count).map(lambda n: tf.fill((side, side), tf.cast(n, "float32")))
    def parquet(frame):
        frame.to_parquet("table.parquet")
        return pd.read_parquet("table.parquet")
    class Row:
        def __init__(self, n): self.number, self.text = n, f"row {n}"
"""
# Each makes 100 MiB. The second expression reads it, and None means that it cannot be saved.
KINDS = {
    "raw": ("os.urandom(100 * 2**20)", "{}[-9:].hex()"),
    "editable": ("bytearray(os.urandom(100 * 2**20))", "{}[-9:].hex()"),
    "text": ("os.urandom(50 * 2**20).hex()", "{}[-9:]"),
    "stream": ("io.BytesIO(os.urandom(100 * 2**20))", "{}.getvalue()[-9:].hex()"),
    "table": ("pa.table({'a': pa.array(np.arange(25 * 2**19)).cast('float64')})", "{}['a'][-1].as_py()"),
    "strings": ("pd.DataFrame({'a': texts(480_000)}, dtype='string[pyarrow]')", "{}['a'].iloc[-1]"),
    "objects": ("pd.DataFrame({'a': texts(380_000)}, dtype=object)", "{}['a'].iloc[-1]"),
    "numbers": ("parquet(pd.DataFrame({'a': np.arange(25 * 2**19)}))", "int({}['a'].iloc[-1])"),
    "dataset": ("datasets.Dataset.from_dict({'a': texts(490_000)})", "{}[-1]"),
    "frame": ("pl.DataFrame({'a': texts(440_000), 'b': pl.int_range(440_000, eager=True)})", "{}.row(-1)"),
    "pictures": ("[Image.new('RGB', (512, 512), (n, 1, 1)) for n in range(100)]", "{}[7].getpixel((1, 1))"),
    "forest": ("ExtraTreesRegressor(48).fit(rows(15_000, 2), range(15_000))", "{}.predict([[0, 1]])[0]"),
    "jax_array": ("jnp.arange(25 * 2**20).block_until_ready()", "int({}[-1])"),
    "tf_tensor": ("tf.range(25 * 2**20)", "int({}[-1])"),
    "network": (
        "keras.Sequential([keras.Input((5120,)), keras.layers.Dense(5120)])",
        "float({}(np.ones((1, 5120)))[0, 0])",
    ),
    "records": ("[{'id': n, 'text': f'text {n}' * 3} for n in range(330_000)]", "{}[-1]"),
    "mapping": ("{f'key {n}': n / 3 for n in range(800_000)}", "{}['key 7']"),
    "unique": ("{f'key {n}' for n in range(1_100_000)}", "len({})"),
    "instances": ("[Row(n) for n in range(530_000)]", "{}[-1].text"),
    "index": ("flat_index(102_400)", "float({}.reconstruct(7)[7])"),
    "iterator": ("started(images(10**6, 256).shuffle(400))", None),
}
ESTIMATED = {"objects", "records", "mapping", "unique", "instances", "index", "iterator"}


@pytest.fixture(scope="module")
def shared_kernel():
    require(*MODULES)
    with Kernel(**PROMPT_RETURN) as kernel:
        kernel.cells("import numpy as np", IMPORTS)
        kernel.warm_up()
        yield kernel


@pytest.fixture
def notebook(shared_kernel):
    shared_kernel.start_over()
    shared_kernel.run(IMPORTS)
    return shared_kernel


def holders(kernel):
    return {each["name"]: each for each in kernel.report()["holders"]}


def freed_by(kernel, code, name=""):
    scale = "rss" if name == "frame" else "heaps"
    kernel.run(f"gc.collect(); before = in_use({scale!r})")
    kernel.run(f"{code}; gc.collect();")
    return kernel.value(f"before - in_use({scale!r})")


def test_a_notebook_with_100_mib_of_each_kind():
    require(*MODULES)
    with Kernel(**PROMPT_RETURN) as kernel:
        kernel.cells("%load_ext nbmem", PRELUDE, IMPORTS)
        kernel.warm_up()
        before = kernel.report()["devices"]["cpu"]
        cells = {name: kernel.run(f"{name} = {code}").count for name, (code, _) in KINDS.items()}
        report = kernel.report()
        rows, after = {each["name"]: each for each in report["holders"]}, report["devices"]["cpu"]
        errors = {name: rows[name]["retained"] / freed_by(kernel, f"del {name}", name) - 1 for name in KINDS}
    unattributed = (after["unattributed"] - before["unattributed"]) / (after["used"] - before["used"])
    print(f"Unattributed: {unattributed:.1%}.", *(f"{name} {error:+.1%}" for name, error in errors.items()))
    assert {name: error for name, error in errors.items() if abs(error) > 0.25} == {}
    assert unattributed < 0.1
    assert {name for name in KINDS if rows[name]["about"]} == ESTIMATED
    assert {name: rows[name]["cell"] for name in KINDS} == cells
    assert [each for each in report["findings"] if each["verdict"] != "cache"] == []


@pytest.mark.parametrize(
    "name", [name for name in list(KINDS)[4:] if name not in ("mapping", "unique", "instances")]
)
def test_an_old_output_is_freed_as_promised_and_comes_back(notebook, name):
    code, read = KINDS[name]
    notebook.run(f"data = {code}")
    value = read and notebook.value(read.format("data"))
    # The box keeps the display short.
    cell = notebook.run("box = Row(0); box.data = data; box").count
    notebook.run("del data, box")
    (finding,) = notebook.accusations()
    assert (finding["kind"], finding["safe"], finding["action"]["lossless"]) == (
        "output-history",
        *[read is not None] * 2,
    )
    assert f"held by `Out[{cell}]`" in notebook.run("%memwhy data").text
    clean = "result = nbmem.cleanup(*[f for f in nbmem.report().findings if f.verdict == 'leak'])"
    assert finding["bytes"] == pytest.approx(freed_by(notebook, clean, name), rel=0.25)
    assert notebook.value("result.freed['cpu']") == pytest.approx(finding["bytes"], rel=0.02)
    if read:
        notebook.run("%memundo")
        assert notebook.value(read.format(f"Out[{cell}].data")) == value


@pytest.mark.parametrize(
    ("make", "share"),
    [
        ("np.arange(2**22)", "pa.array(data)"),
        ("pa.array(np.arange(2**22)).cast('float64')", "pl.from_arrow(data)"),
        ("pa.array(np.arange(2**22)).cast('float64')", "data.to_numpy()"),
        ("pa.table({'a': texts(160_000)})", "datasets.Dataset(data)"),
        ("pd.DataFrame({'a': texts(160_000)}, dtype='string[pyarrow]')", "data.copy()"),
        ("pl.select(a=pl.int_range(2**22))", "data.with_columns(b=pl.col('a'))"),
        ("pl.select(a=pl.int_range(2**22))", "data['a'].to_numpy()"),
        ("jnp.arange(2**23).block_until_ready()", "np.asarray(data)"),
        ("tf.range(2**23)", "tf.reshape(data, (2, -1))"),
        ("os.urandom(2**25)", "pa.py_buffer(data)"),
    ],
)
def test_a_shared_buffer_counts_once(notebook, make, share):
    notebook.cells(f"data = {make}", f"other = {share}")
    report = notebook.report()
    rows = {each["name"]: each for each in report["holders"]}
    assert report["devices"]["cpu"]["live"] == pytest.approx(32 * MIB, rel=0.05)
    assert rows["data"]["retained"] < MIB and rows["other"]["reachable"] > 30 * MIB


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("table", "pa.chunked_array([texts(160_000)]).slice(9, 5)"),
        ("strings", "pd.DataFrame({'a': texts(160_000)}, dtype='string[pyarrow]').head()"),
        ("frame", "pl.select(a=pl.int_range(2**22)).head()"),
        ("frame", "pl.Series(texts(150_000)).tail()"),
    ],
)
def test_a_small_slice_that_pins_a_table_is_found_and_copied(notebook, name, code):
    notebook.run(f"previews = [{code}]; shown = repr(previews[0]).partition('\\n')[2]")
    (finding,) = notebook.accusations()
    assert finding["kind"] == "slice"
    assert finding["bytes"] == pytest.approx(freed_by(notebook, finding["fix"], name), rel=0.25)
    notebook.run("assert repr(previews[0]).partition('\\n')[2] == shown")


def test_each_index_has_its_own_size_again_after_undo(notebook):
    shown = notebook.run("flat_index(2**14)").count
    notebook.cells("index = flat_index(2**15)", f"%memclean index Out[{shown}]", "%memundo")
    notebook.run(f"index.ntotal, Out[{shown}].ntotal;")
    sizes = {name: row["retained"] / MIB for name, row in holders(notebook).items()}
    assert sizes == pytest.approx({"index": 32, f"Out[{shown}]": 16}, rel=0.15)


def test_parts_that_cover_a_table_are_no_finding(notebook):
    notebook.run("data = pl.select(a=pl.int_range(2**22)); parts = list(data.iter_slices(2**19)); del data")
    assert notebook.accusations() == []


def test_unusual_columns_and_arrays_can_be_read(notebook):
    notebook.run("""
        import datetime, decimal
        values = [True, None, b"a", "a", [1], {"a": 1.5}, datetime.date.today(), decimal.Decimal(1), object()]
        frames = [pl.Series([each] * 9).to_frame() for each in values]
        frames += [pl.DataFrame(), pl.Series(["a"], dtype=pl.Categorical), pl.Series([], dtype=pl.String)]
        tables = [pa.array([each] * 9) for each in values[:-1]] + [pa.array(["a"]).dictionary_encode()]
        tables += [pa.table({}), pa.chunked_array([], "int8"), pa.py_buffer(b"")]
        tensors = [tf.zeros(3, each) for each in ("bfloat16", "string", "bool")]
        tensors += [tf.zeros(0), tf.constant(1)]
        arrays = [jnp.zeros(0), jnp.ones(3, "bfloat16"), jnp.ones(9)]; arrays[-1].delete()
        pictures = [Image.new(mode, (9, 9)) for mode in ("1", "P", "F", "I;16")]; pictures[0].close()
    """)
    assert {"frames", "tables", "tensors", "arrays", "pictures"} <= holders(notebook).keys()


def test_an_object_that_its_reader_cannot_read_is_measured(notebook):
    notebook.run("from nbmem.libraries import pillow; widths = pillow._BYTES_PER_PIXEL")
    notebook.cells("pillow._BYTES_PER_PIXEL = None", "picture = Image.new('RGB', (4096, 4096), 'red')")
    rows = holders(notebook)
    notebook.run("pillow._BYTES_PER_PIXEL = widths")
    row = rows["picture"]
    assert row["about"] and row["retained"] == pytest.approx(64 * MIB, rel=0.25)


def test_what_tensorflow_keeps_is_not_promised_to_the_system():
    require("tensorflow")
    with Kernel(TF_ENABLE_ONEDNN_OPTS="1") as kernel:
        kernel.cells("%load_ext nbmem", PRELUDE, "import tensorflow as tf", "data = tf.range(25 * 2**20)")
        returned = freed_by(kernel, "result = nbmem.cleanup('data', undo=False)")
        assert kernel.value("result.freed['cpu']") == 100 * MIB
        assert kernel.value("result.predicted_returned['cpu']") == pytest.approx(returned, abs=40 * MIB)


def test_a_mapped_dataset_takes_no_ram(notebook):
    notebook.run("datasets.Dataset.from_dict({'a': texts(160_000)}).save_to_disk('saved')")
    notebook.run("data = datasets.load_from_disk('saved')")
    ram = notebook.report()["devices"]["cpu"]
    assert ram["live"] < MIB and ram["mapped"] == pytest.approx(32 * MIB, rel=0.05)


def test_arrows_pool_is_a_cache_that_a_cleanup_gives_back(notebook):
    notebook.run("data = pa.array(np.arange(2**24)).cast('float64'); del data")
    notebook.run("""
        import psutil
        (cache,) = [each for each in nbmem.report().findings if each.kind == "arrow-cache"]
        __import__("ctypes").CDLL(None).malloc_trim(0)
        before = psutil.Process().memory_info().rss
        nbmem.cleanup(cache)
        returned = before - psutil.Process().memory_info().rss
    """)
    assert notebook.value("cache.bytes") == pytest.approx(notebook.value("returned"), rel=0.25)
    assert "arrow-cache" not in [each["kind"] for each in notebook.report()["findings"]]


def test_a_shuffle_buffer_that_will_not_fit_is_announced_before_the_first_batch(notebook):
    text = notebook.run("data = images(10**8, 2048).batch(32).shuffle(15_000).prefetch(1)").text
    assert "shuffle buffer of `data`" in text and "Shuffle before you batch" in text
    assert notebook.run("data.element_spec;").text == ""
    (finding,) = notebook.accusations()
    assert (finding["kind"], finding["projected"]) == ("will-not-fit", 15_000 * 32 * 2048**2 * 4)
    assert notebook.run("%memguard off\nother = data.take(9)").text.count("shuffle") == 0
    notebook.run("%memguard on")


@pytest.mark.parametrize(
    "code", ["images(10**8, 8).shuffle(15_000).batch(32)", "images(9, 99).shuffle(10**9)"]
)
def test_a_shuffle_buffer_that_fits_is_not_mentioned(notebook, code):
    assert notebook.run(f"data = {code}").text == "" and notebook.accusations() == []


def test_nbmem_imports_none_of_them():
    require(*MODULES)
    with Kernel() as kernel:
        kernel.cells(
            "%load_ext nbmem", "data = [str(n) for n in range(10**5)]", "%memreport", "%memclean data"
        )
        assert kernel.value(f"sorted(__import__('sys').modules.keys() & {MODULES!r})") == []
