"""The `nbmem` command on Windows Python, under Wine."""

import nbformat

from support.windows import run_python


def test_check_prints_a_cell_that_the_code_page_lacks(tmp_path):
    sigma = "\N{GREEK SMALL LETTER SIGMA}"
    cells = [nbformat.v4.new_code_cell(f"{sigma} = bytearray(2**25)")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    done = run_python(tmp_path, "-m", "nbmem", "check", "a.ipynb", PYTHONIOENCODING="cp1252")
    output = (done.stdout + done.stderr).decode("cp1252")
    assert done.returncode == 0 and "No leaks found" in output and "= bytearray(2**25)" in output, output
