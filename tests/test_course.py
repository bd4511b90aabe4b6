"""Runs every lesson, and then its exercise again with the solution that it gives."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from support.kernel import environment_in

FOLDER = Path(__file__).parent.parent / "notebooks"
# What each lesson's prose relies on the reader's seeing.
SHOWN = {
    "1": [
        "new in `optimizer`",
        "autograd graphs of 12 separate forward passes",
        "You deleted `model`",
        "Freed",
        "Brought back",
    ],
    "2": ["dataset['train']", "is held by `Out[", "`evaluate()`", "in a cycle"],
    "3": ["8.0 MiB", "leaks 16 MiB a run, into `losses`", "It is steady", "512 KiB in 8 slices"],
    "4": ["would have returned 400 MiB", "180 MiB fragmented", "Freed 20 MiB"],
    "5": [
        "does not train the new `model`",
        "`results` keeps 4 Sequential models",
        "Take 3 models|Take 4 models",
        "Parked `best` on disk: 16 MiB|Parked `best` on disk: 32 MiB",
        "MiB to RAM).True",
    ],
    "6": [
        "activations for backward",
        "`predictions` in predict()",
        "keeps 3 trained Sequential models|keeps 4 trained Sequential models",
        "heading for 3.7 GiB",
        "Private memory",
        "safely fits",
    ],
}


def text_of(cell):
    return "".join(
        each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell.get("outputs", [])
    )


def tagged(notebook, tag):
    return [at for at, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", [])]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_lesson(path, tmp_path):
    notebook = nbformat.read(path, 4)
    (exercise,), (solution,) = tagged(notebook, "exercise"), tagged(notebook, "solution")
    answer = notebook.cells[solution].source.split("```python\n")[1].partition("```")[0]
    setup = notebook.cells[exercise - 1].source if notebook.cells[exercise - 1].cell_type == "code" else ""
    notebook.cells += map(nbformat.v4.new_code_cell, (setup, answer, notebook.cells[exercise + 1].source))
    environment = environment_in(str(tmp_path)) | {"CUDA_VISIBLE_DEVICES": ""}
    NotebookClient(notebook, timeout=300).execute(cwd=FOLDER, env=environment)

    assert text_of(notebook.cells[exercise + 1]).startswith("Hint:")
    assert text_of(notebook.cells[-1]).startswith("Solved.")
    for at in tagged(notebook, "raises-exception"):
        assert "error" in [each.output_type for each in notebook.cells[at].outputs]
    shown = " ".join(" ".join(map(text_of, notebook.cells)).split())
    assert "nbmem could not" not in shown
    for expected in SHOWN[path.name[0]]:
        assert any(each in shown for each in expected.split("|"))
