import base64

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
    notebook.run("figure = %memplot -o")
    assert notebook.value("figure.axes[0].get_title('left')").endswith(f"in cell {cell}")


def test_saving(notebook, tmp_path):
    notebook.run(f"%memplot {tmp_path}/my plot.pdf")
    assert (tmp_path / "my plot.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("line", "message"),
    [("plot.xyz", "Use .png"), ("plot", "plot.png"), ("no/such/plot.png", "Cannot write"), ("--o", "-o")],
)
def test_mistakes(notebook, line, message):
    assert message in notebook.run(f"%memplot {line}", raises=True).error
