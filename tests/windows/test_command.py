"""The `nbmem` command, and a script, on Windows Python, under Wine."""

import nbformat

from support.kernel import MIB, eventually
from support.windows import run_python

KILLED = """
import nbmem, pathlib, psutil
x = bytearray(2**23)
nbmem.cleanup("x")
print(sum(path.stat().st_size for path in pathlib.Path().glob("nbmem/undo-*/*")), flush=True)
psutil.Process().kill()
"""


def test_no_copy_for_undo_is_left_on_disk_after_a_kill(tmp_path):
    done = run_python(tmp_path, "-c", KILLED)
    assert done.returncode != 0 and int(done.stdout) >= 8 * MIB, done.stderr
    (folder,) = tmp_path.glob("nbmem/undo-*")  # A normal end would have removed it.
    eventually(lambda: [path.name for path in folder.iterdir()] == [".nbmem"])


def test_check_prints_a_cell_that_the_code_page_lacks(tmp_path):
    sigma = "\N{GREEK SMALL LETTER SIGMA}"
    cells = [nbformat.v4.new_code_cell(f"{sigma} = bytearray(2**25)")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    done = run_python(tmp_path, "-m", "nbmem", "check", "a.ipynb", PYTHONIOENCODING="cp1252")
    output = (done.stdout + done.stderr).decode("cp1252")
    assert done.returncode == 0 and "No leaks found" in output and "= bytearray(2**25)" in output, output
