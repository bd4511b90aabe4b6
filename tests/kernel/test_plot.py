import base64
import re

import pytest

LAYERS = """
def heights(figure):
    '''MiB by label, for each of the last four cells.'''
    found = {}
    for layer in figure.axes[0].collections:
        spans = [path.vertices[:, 1] for path in layer.get_paths()]
        found[layer.get_label()] = [round(ys.max() - ys.min()) for ys in spans][-4:]
    return found
"""


def test_memory_by_cell_and_holder(notebook):
    notebook.run(LAYERS)
    notebook.cells("a = mib(16); alias = a", "_b = [mib(32), a[:4]]", "del a, alias; _b[0]", "del _b")
    found = notebook.value("heights(get_ipython().run_line_magic('memplot', '-o'))")
    named = [sum(found.get(name, [0] * 4)[at] for name in ("a", "alias")) for at in range(4)]
    assert named == [16, 16, 0, 0]
    assert found["_b"] == [0, 32, 48, 0]
    assert found["held by no name"] == [0, 0, 0, 32]


def test_it_shows_a_picture_and_leaves_pyplot_alone(notebook):
    notebook.run("import matplotlib, matplotlib.pyplot as plt; matplotlib.use('svg'); a = mib(16)")
    (bundle,) = notebook.run("%memplot\npass").bundles
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert notebook.value("[plt.get_fignums(), matplotlib.get_backend()]") == [[], "svg"]


def test_the_title_names_the_peak(notebook):
    cell = notebook.run("import time; a = mib(400); time.sleep(0.3); del a").count
    assert titled(notebook).endswith(f"in cell {cell}")


def titled(notebook):
    notebook.run("figure = %memplot -o")
    return notebook.value("figure.axes[0].get_title('left')")


def test_the_title_blames_the_cell_that_raised_the_peak(notebook):
    notebook.run("import time; a = mib(100); time.sleep(0.3); del a")
    raising, *_ = notebook.cells("a = mib(400)", "b = mib(2)", "pass", "del a, b")
    assert re.fullmatch(
        rf"RAM (peaked at|rose to at least) [\d.]+ .iB in cell {raising.count}", titled(notebook)
    )
    marks = notebook.value(
        "[int(x) for line in figure.axes[0].lines if 'peak' in line.get_label() for x in line.get_xdata()]"
    )
    last_del = len(notebook.value("nbmem.cells().to_dict()")["cells"]) - 4
    assert last_del - 4 in marks and last_del not in marks


def test_a_peak_from_before_loading_is_blamed_on_no_cell(notebook):
    _, first, _ = notebook.cells("a = mib(400)", "%reload_ext nbmem", "del a")
    assert titled(notebook).endswith(f" before cell {first.count}")


def test_saving(notebook, tmp_path):
    notebook.run(f"%memplot {tmp_path}/my plot.pdf")
    assert (tmp_path / "my plot.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("line", "message"),
    [("plot.xyz", "Use .png"), ("plot", "plot.png"), ("no/such/plot.png", "Cannot write"), ("--o", "-o")],
)
def test_mistakes(notebook, line, message):
    assert message in notebook.run(f"%memplot {line}", raises=True).error
