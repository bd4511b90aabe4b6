"""`nbmem check`. It runs in this process, which saves its imports, unless the test is about the program."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from nbmem import check as command
from nbmem import cli
from support.kernel import TIMEOUT, environment_in

START = "data = bytearray(open('data', 'rb').read()) * 2**23"
LEAK = "class Result:\n  def __init__(self): self.data = data * 2\nResult()"
PROGRAM = sys.executable, "-m", "nbmem", "check"


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    for name, value in environment_in(str(tmp_path)).items():
        monkeypatch.setenv(name, value)

    def run(*arguments):
        status = cli.main(["check", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def code(source, **fields):
    return {"cell_type": "code", "source": source, "metadata": {}, "outputs": []} | fields


def write(folder, *cells, kernelspec=None, name="a.ipynb"):
    (folder / "data").write_bytes(b"1")
    text = {"cell_type": "markdown", "source": "Hello", "metadata": {}}
    cells = [text, *(code(each) if type(each) is str else each for each in cells)]
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {"kernelspec": kernelspec}, "cells": cells}
    (folder / name).write_text(json.dumps(notebook))
    return folder / name


SUSPECT = "import numpy as np; data = np.array(data)", "data = data[:2]"
# It is a leak only because the cells show that the name was deleted.
DELETED = "import numpy as np; table = np.array(data); get = (lambda kept: lambda: kept)(table)", "del table"


@pytest.mark.parametrize(
    ("cells", "options", "status", "expected"),
    [
        (SUSPECT, [], 0, "SUSPECT"),
        (SUSPECT, ["--strict"], 1, "SUSPECT"),
        ([*DELETED, "%reload_ext nbmem", "%unload_ext nbmem"], [], 1, "LEAK"),
        (["%config Nbmem.walk_seconds = 0", "rows = [[n] for n in range(10**5)]"], [], 1, "partial"),
        ([LEAK, "raise SystemExit(1)"], [], 5, "Cell 3 raised SystemExit"),
        ([LEAK, "exit()", "pass"], [], 5, "Cell 3 ended the kernel with exit()"),
        (["import os; os._exit(1)"], [], 5, "The kernel died in cell 2"),
        (["import nbmem, os; nbmem.session.session.report = lambda: os._exit(1)"], [], 5, "died after"),
        (["import nbmem; nbmem.session.session.report = None"], [], 6, "nbmem failed in the kernel"),
    ],
)
def test_outcomes(check, tmp_path, cells, options, status, expected):
    path = write(tmp_path, START, *cells)
    before = path.read_bytes()
    found, output = check(path, *options)
    assert (found, expected in output) == (status, True), output
    assert f"[1/{len(cells) + 1}] data = bytearray" in output
    assert path.read_bytes() == before


def test_a_cell_that_takes_too_long(check, tmp_path):
    status, output = check(write(tmp_path, "import time; time.sleep(3600)"), "--timeout", 1)
    assert (status, "Cell 1 took too long" in output) == (5, True)


def test_memory_by_cell_and_a_saved_report_of_an_odd_notebook(check, tmp_path):
    odd = [
        code(["x = 1\n", "y = 2"], metadata={"tags": None}),
        code("1 / 0", metadata={"tags": ["raises-exception"]}),
        code("exit()", metadata={"tags": ["skip-execution"]}),
        "display({'text/plain': 3}, raw=True)",
        "get_ipython().display_formatter.active_types = ['text/html']",
    ]
    path = write(tmp_path, START, *odd, *["pass"] * 45, kernelspec={"name": "gone"})
    status, output = check(path, "--save", tmp_path / "out.json", "--kernel", "python3")
    assert (status, "No leaks found" in output, output.count("  pass")) == (0, True, 45), output
    holder = json.loads((tmp_path / "out.json").read_text())["holders"][0]
    assert holder["retained"] == pytest.approx(8 * 2**20, abs=100)


@pytest.mark.parametrize("kernelspec", [None, "python3", [], {}, {"name": None}, {"name": 3}])
def test_a_kernelspec_that_names_no_kernel(tmp_path, kernelspec):
    cells, name = command._read(write(tmp_path, "1", " ", kernelspec=kernelspec))
    assert ([cell["source"] for cell in cells], name) == (["1"], "")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (None, "There is no kernel odd"),
        ("{", "kernel.json of odd is broken"),
        ('{"argv": ["R"], "language": "R", "display_name": ""}', "runs R"),
        ('{"argv": ["./missing"], "language": "python", "display_name": ""}', "did not start"),
        ('{"argv": [], "language": "python", "display_name": ""}', "did not start"),
    ],
)
def test_a_kernel_that_cannot_be_used(check, tmp_path, monkeypatch, spec, expected):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    if spec:
        (tmp_path / "kernels/odd").mkdir(parents=True)
        (tmp_path / "kernels/odd/kernel.json").write_text(spec)
    status, output = check(write(tmp_path, "1", kernelspec={"name": "odd"}))
    assert (status, expected in output) == (4, True), output


PORT_TAKEN_ONCE = """
import json, os, runpy, socket, sys
if not os.path.exists("taken"):
    open("taken", "w").close()
    taken = socket.create_server(("127.0.0.1", json.load(open(sys.argv[2]))["shell_port"]))
runpy.run_module("ipykernel_launcher", run_name="__main__")
"""


def test_a_kernel_whose_port_was_taken_is_started_again(check, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    command = [sys.executable, "-c", PORT_TAKEN_ONCE, "-f", "{connection_file}"]
    (tmp_path / "kernels/odd").mkdir(parents=True)
    (tmp_path / "kernels/odd/kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
    status, output = check(write(tmp_path, "open('taken').close()", kernelspec={"name": "odd"}))
    assert (status, "No leaks found" in output) == (0, True), output


@pytest.mark.parametrize(
    "content",
    [None, b"", b"{", b"[]", b"\xff\x00", b"[" * 10**5, b'{"nbformat": 4, "cells": [3]}', b'{"nbformat": 9}'],
    ids=range(8),
)
def test_a_broken_file(check, tmp_path, content):
    if content is not None:
        (tmp_path / "a.ipynb").write_bytes(content)
    assert check(tmp_path / "a.ipynb")[0] == 3


@pytest.mark.parametrize(
    ("fields", "cause"), [({"cell_type": "Code"}, "'Code'"), ({"source": 1}, "no source")]
)
def test_a_broken_cell_is_not_skipped(check, tmp_path, fields, cause):
    status, output = check(write(tmp_path, code("1") | fields))
    assert (status, cause in output) == (3, True), output


@pytest.mark.parametrize(
    "name",
    ["out.txt", "gone/out.html", "folder.html", "data/out.json", "a.json", "x" * 300 + ".html"],
    ids=range(6),
)
def test_a_bad_place_to_save_is_refused_before_the_run(check, tmp_path, name):
    (tmp_path / "folder.html").mkdir()
    status, output = check(write(tmp_path, "1", name="a.json"), "--save", tmp_path / name)
    assert (status, "--save" in output, "[1/1]" in output) == (2, True, False)


def test_a_save_that_fails_after_the_run_still_gives_the_report(check, tmp_path):
    path = write(tmp_path, START, LEAK, "import os; os.mkdir('out.html')")
    status, output = check(path, "--save", tmp_path / "out.html")
    assert (status, "Cannot write" in output, "LEAK" in output) == (2, True, True), output


def test_a_fault_of_its_own_is_not_a_leak(check, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_started", None)
    status, output = check(write(tmp_path, "1"), "--save", tmp_path / "out.html")
    assert (status, "The check itself failed (TypeError" in output) == (6, True)
    assert not (tmp_path / "out.html").exists()


def test_the_program_tells_of_a_leak_in_any_encoding(tmp_path):
    environment = environment_in(str(tmp_path)) | {"PYTHONIOENCODING": "cp1252"}
    path = write(tmp_path, START, f"λ = 1\n{LEAK}")
    done = subprocess.run([*PROGRAM, path], capture_output=True, encoding="cp1252", env=environment)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "? = 1" in done.stdout and "Only `Out[2]` still holds this" in done.stdout


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_ends_the_kernel_and_a_closed_pipe_changes_nothing(tmp_path):
    pipes = [tmp_path / "first", tmp_path / "second"]
    for pipe in pipes:
        os.mkfifo(pipe)
    path = write(tmp_path, "open('first').read()", "import time; open('second').read(); time.sleep(3600)")
    program = subprocess.Popen([*PROGRAM, path], stderr=subprocess.PIPE, env=environment_in(str(tmp_path)))
    try:
        assert any(line.startswith(b"[1/2]") for line in program.stderr)
        program.stderr.close()
        (kernel,) = psutil.Process(program.pid).children()
        for pipe in pipes:  # Each write waits for one cell.
            pipe.write_text("")
        program.send_signal(signal.SIGINT)
        assert program.wait(TIMEOUT) == 130
        assert not kernel.is_running()
    finally:
        program.kill()
