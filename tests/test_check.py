"""`nbmem check`, as a program."""

import json
import subprocess
import sys

import nbformat
import pytest

from support.kernel import environment_in

START = "import numpy as np; data = np.load('data.npy').repeat(2**20)"


def check(folder, *arguments):
    command = [sys.executable, "-m", "nbmem", "check", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment_in(str(folder)))
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def write(folder, *sources, kernel="python3"):
    pytest.importorskip("numpy").save(folder / "data.npy", [1.0])
    cells = [nbformat.v4.new_markdown_cell("Hello"), *map(nbformat.v4.new_code_cell, sources)]
    metadata = {"kernelspec": {"name": kernel, "display_name": ""}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), folder / "a.ipynb")
    return folder / "a.ipynb"


@pytest.mark.parametrize(
    ("last", "options", "code", "expected"),
    [
        ("data.sum()", [], 0, "No leaks found"),
        ("data * 2", [], 1, "Only `Out[2]` still holds this"),
        ("data = data[:2]", [], 0, "SUSPECT"),
        ("data = data[:2]", ["--strict"], 1, "SUSPECT"),
        ("1 / 0", [], 5, "Cell 2 raised ZeroDivisionError"),
        ("import os; os._exit(1)", [], 5, "The kernel died in cell 2"),
        ("import time; time.sleep(3600)", ["--timeout", 20], 5, "took too long"),
    ],
)
def test_outcomes(tmp_path, last, options, code, expected):
    path = write(tmp_path, START, last)
    before = path.read_bytes()
    status, output = check(tmp_path, path, *options)
    assert (status, expected in output) == (code, True), output
    assert "[1/2] import numpy" in output
    assert path.read_bytes() == before


def test_memory_by_cell_and_a_saved_report(tmp_path):
    _, output = check(tmp_path, write(tmp_path, START, *["pass"] * 45), "--save", tmp_path / "out.json")
    assert output.count("  pass") == 45
    assert json.loads((tmp_path / "out.json").read_text())["holders"][0]["retained"] == 8 * 2**20


def test_a_missing_kernel(tmp_path):
    path = write(tmp_path, "1", kernel="gone")
    status, output = check(tmp_path, path)
    assert (status, "There is no kernel gone" in output) == (4, True)
    assert check(tmp_path, path, "--kernel", "python3")[0] == 0


@pytest.mark.parametrize("content", [None, b"", b"{", b"[]", b"\xff\x00", b'{"nbformat": 4, "cells": [3]}'])
def test_a_broken_file(tmp_path, content):
    if content is not None:
        (tmp_path / "a.ipynb").write_bytes(content)
    assert check(tmp_path, tmp_path / "a.ipynb")[0] == 3
