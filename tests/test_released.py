"""What the released version wrote can still be read. See released/README.md."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from support import needs_linux
from support.kernel import Kernel

FOLDER = Path(__file__).parent / "released"
DICTS = json.loads((FOLDER / "results.json").read_text())
# Something that each result knows, and that both its text and its HTML must show.
SHOWN = {
    "report": ["20 MiB", "param_groups", "12-14", "171 MiB"],
    "report on cuda": ["402 MiB", "300 MiB", "32 MiB optimizer state"],
    "finding": ["16 MiB", "9 more buffers", "Remove opt"],
    "explanation": ["8.0 MiB", "head.base"],
    "tracked": ["5.0 MiB a run", "losses.append(net(x).sum())", "net[2]", "Remove x"],
    "dry run": ["would free 20 MiB", "Drop Out[10]"],
    "cleanup": ["Freed 24 MiB", "Remove opt and head"],
    "undo": ["opt and head"],
    "cells": ["small = torch.ones(2**20)", "failed"],
    "cell": ["+1.1 MiB"],
    "fit": ["1326759", "16.4 GiB", "3.3 GiB"],
    "crash": ["496 MiB of 500 MiB", "def predict():"],
    "out of memory": ["1024.0 TiB", "34 MiB of leaks"],
    "out of memory on cuda": ["314 MiB", "62 MiB short"],
}
# Only the HTML has a fold, and so only it shows these.
FOLDED = {"out of memory": ["171 MiB"], "out of memory on cuda": ["sys.last_traceback", "352 MiB"]}


def load(name):
    return pickle.loads((FOLDER / "results.pickle").read_bytes())[name]


def without_new_keys(now, then):
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_new_keys(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_new_keys, now, then))
    return now


@pytest.mark.parametrize("name", DICTS)
def test_a_pickled_result_has_its_data_and_displays_and_pickles_again(name):
    loaded = load(name)
    for result in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert result == loaded
        assert without_new_keys(json.loads(json.dumps(result.to_dict())), DICTS[name]) == DICTS[name]
        for shown in (repr(result), result._repr_html_()):
            assert [each for each in SHOWN[name] if each not in shown] == []
        assert [each for each in FOLDED.get(name, []) if each not in result._repr_html_()] == []


def test_a_saved_report_has_all_that_it_had(tmp_path):
    load("report").save(tmp_path / "report.json")
    now, then = (json.loads((folder / "report.json").read_text()) for folder in (tmp_path, FOLDER))
    assert without_new_keys(now, then) == then


@needs_linux
def test_a_crash_record_is_told_by_the_next_kernel(tmp_path):
    (tmp_path / "nbmem/crashes").mkdir(parents=True)
    shutil.copyfile(FOLDER / "crash.json", tmp_path / "nbmem/crashes/crash.json")
    with Kernel(XDG_CACHE_HOME=str(tmp_path), JPY_SESSION_NAME="train.ipynb") as kernel:
        text = kernel.run("%load_ext nbmem").text
    for expected in ("probably ran out of memory", "into cell 4", "`table` 64 MiB", *SHOWN["crash"]):
        assert expected in text
