"""Plays a random notebook as it is, with the safe cleanup, with any cleanup and its undo, and with parking.

`NBMEM_TEST_NOTEBOOKS=300 pytest -s tests/kernel/test_random_notebooks.py` plays more of them.
"""

import json
import os
import random
import re
from collections import Counter
from typing import NamedTuple

import pytest

from support.random_notebooks import PRELUDE, generate

SEEDS = range(int(os.environ.get("NBMEM_TEST_NOTEBOOKS", 6)))
LENGTH = 24


@pytest.fixture(scope="module")
def totals():
    counts = Counter()
    yield counts
    print("\n", dict(counts))  # It counts the cleanups that freed something, and parkings that moved it.


def start(kernel):
    kernel.start_over()
    kernel.cells(PRELUDE, "variables.print_after_each_cell()")


class Played(NamedTuple):
    error: str
    printed: str
    text: str
    values: dict  # of every variable, after the cell


def play(kernel, code):
    outcome = kernel.run(code, raises=None)
    printed, _, values = outcome.stdout.rpartition("\nvariables: ")
    return Played(outcome.error, printed, outcome.text, json.loads(values.splitlines()[0]))


def frees_something(kernel, targets):
    return bool(re.search(r"^Freed \d", kernel.run(f"%memclean {targets}").text, re.MULTILINE))


def clean_safely(kernel, chance, names):
    return frees_something(kernel, "")


def clean_and_undo(kernel, chance, names):
    """One or two cleanups of any kind. Only the safe one runs if it says that something will be lost."""
    done = 0
    for _ in range(chance.choice([1, 1, 2])):
        findings = re.findall(r"%memclean (\d+)", kernel.run("%memreport").text)
        targets = chance.choice(["", "--stale", " ".join(findings), *chance.choices(names or [""], k=3)])
        preview = kernel.run(f"%memclean {targets} --dry-run", raises=None)
        if not (preview.error or (targets and "will not bring back" in preview.text)):
            done += frees_something(kernel, targets)
    if done and names:
        kernel.run(f"%memundo {chance.choice(names)}", raises=None)  # No cleanup may have removed that one.
    while "There is nothing to undo" not in kernel.run("%memundo").text:
        pass
    return done


def park(kernel, chance, names):
    """The next cells wake what they use. Some of it may be removed and brought back meanwhile."""
    chosen = chance.sample(names, min(len(names), chance.choice([1, 2, 9])))
    moved = bool(chosen) and "Parked " in kernel.run(f"%mempark {' '.join(chosen)} --disk").text
    if chance.random() < 0.2:
        clean_and_undo(kernel, chance, names)
    return moved


def undo_as_told(kernel, text):
    told = re.search(r"a cleanup in cell \d+ removed `\w+`\. .*`(%memundo[^`]*)`", text)
    assert told, text
    kernel.run(told[1])


@pytest.mark.parametrize("seed", SEEDS)
def test_no_later_cell_can_tell(shared_kernel, totals, seed):
    kernel, chance = shared_kernel, random.Random(seed)
    cells = generate(chance, LENGTH)
    start(kernel)
    expected = [play(kernel, code) for code in cells]
    for clean, share in ((clean_safely, 0.5), (clean_and_undo, 0.2), (park, 0.4)):
        start(kernel)
        for number, (code, usual) in enumerate(zip(cells, expected, strict=True), 1):
            story = "\n".join([f"With {clean.__name__}:", *cells[:number]])
            now = play(kernel, code)
            while clean is clean_safely and now.error.startswith("NameError") and now.error != usual.error:
                undo_as_told(kernel, now.text)
                totals["explained NameErrors"] += 1
                now = play(kernel, code)
            assert now.error.partition(":")[0] == usual.error.partition(":")[0], f"{story}\n{now.error}"
            assert now.printed == usual.printed, story
            for name, value in usual.values.items():
                may_be_removed = clean is clean_safely and name.startswith(("opt", "scheduler"))
                assert now.values.get(name, value if may_be_removed else None) == value, f"{story}\n{name}"
            totals["cells"] += 1
            if chance.random() < share:
                # How often an action draws depends on the collector, which must not change the later ones.
                own_chance = random.Random(chance.random())
                totals[clean.__name__] += clean(kernel, own_chance, sorted(now.values))
