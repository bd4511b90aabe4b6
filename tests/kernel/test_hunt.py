import json
import re

import pytest

from support import needs_glibc
from support.kernel import MIB


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("history.append(mib(24))", "leaks 24 MiB a run, into `history`"),
        ("history.append(torch.ones(256)); out = mib(8)", "leaks 1.0 KiB a run, into `history`"),
        ("history.append(b'x' * 2**25)", "MiB a run, into `history`"),
        ("out = mib(8)", "steady after the first run"),
        ("history[:] = [*history[-1:], mib(4)]", "steady after run 2"),
        ("mib(8).sum().item()", "steady from the start"),
        ("cycle = [mib(4)]; cycle.append(cycle)", "steady after the first run"),
    ],
)
def test_repeat(notebook, code, answer):
    notebook.run("history, runs = [], 0")
    assert answer in notebook.run(f"%%memtrack --repeat 5\nruns += 1\n{code}").text
    assert notebook.value("runs") == 5


@needs_glibc
def test_lines_of_the_cell_and_of_functions(notebook):
    notebook.run("def work(n):\n    scratch = np.ones(n * 2**17)\n    return mib(2)")
    notebook.run("""
        %%memtrack --lines -f work -f inner -o
        def inner():
            return mib(64).sum()
        rows = [mib(8)]
        for n in range(3):
            rows.append(work(32))
        total = inner()
        del rows[0]
    """)
    lines = notebook.value("_.to_dict()['lines']")
    found = {
        (e["function"], e["number"]): (e["hits"], *(round(e[k]["cpu"] / MIB) for k in ("change", "peak")))
        for e in lines
    }
    assert found["", 4] == (1, 8, 8)
    assert found["", 6] == (3, 6, 34)
    assert found["", 7] == found["inner", 3] == (1, 0, 64)
    assert found["", 8] == (1, -8, 0)
    assert found["work", 2] == (3, 96, 32)
    assert "rows = [mib(8)]" in [each["source"] for each in lines]
    assert notebook.value("sys.gettrace() is None")


@needs_glibc
def test_lines_of_a_with_block(notebook):
    notebook.run(
        "def f():\n  with nbmem.track(lines=True) as t:\n    a = mib(4)\n    del a\n  return t\nt = f()"
    )
    assert notebook.value(
        "[round(e.change['cpu'] / 2**20) for e in t.result.lines if e.number in (3, 4)]"
    ) == [4, -4]


def test_an_error_under_options_has_the_right_line(notebook):
    outcome = notebook.run("%%memtrack --lines --scope\ndata = mib(4)\n1 / 0", raises=True)
    assert re.search(r"-> 3 1 / 0", outcome.traceback)
    assert "its variables were left" in outcome.text
    assert notebook.value("[sys.gettrace() is None, 'data' in globals()]") == [True, True]


BORN = """
import json as j; from math import tau as TAU; from string import *
import functools
@functools.cache
def helper(): pass
class Net: pass
alias, renamed, data, best, count = earlier, other, mib(8), mib(1), 0
other = mib(2); watches.append(weakref.ref(data.untyped_storage()))
"""


@pytest.mark.parametrize(
    "cells",
    [
        [f"%%memtrack --scope --keep best{BORN}"],
        ["%memmark", BORN, "%memmark --rollback --keep best"],
        ["mark = nbmem.mark()", BORN, "mark.rollback(keep='best')"],
        [f"with nbmem.track(scope=True, keep=['best']): exec({BORN.replace(' as TAU', '; TAU = 0')!r})"],
    ],
)
def test_a_scope_removes_only_what_was_created(notebook, cells):
    notebook.run("earlier, other, watches, zero = mib(1), mib(1), [], 0")
    assert "Freed 8.0 MiB" in notebook.cells(*cells)[-1].text
    names = ["j", "digits", "helper", "Net", "alias", "renamed", "other", "best", "data", "count"]
    assert notebook.value(f"[name for name in {names} if name not in globals()]") == ["data", "count"]
    assert notebook.value("['TAU' in globals(), watches[0]() is None]") == ["track(" not in cells[0], True]
    notebook.run("%memundo")
    assert notebook.value("[data.numel(), count]") == [2**21, 0]


def test_a_misspelt_keep_removes_nothing(notebook):
    assert "Did you mean best?" in notebook.run("%%memtrack --scope --keep bestt\nbest = mib(1)").text
    assert notebook.value("'best' in globals()")


def test_since_a_mark(notebook):
    notebook.cells("old, rows = mib(16), []", "%memmark", "rows.append(mib(2)); gone = mib(4)", "del gone")
    assert "new in `rows` 2.0 MiB" in notebook.run("%memmark --since").text


@pytest.mark.parametrize(
    ("options", "code", "breach"),
    [
        ("--max-kept 4MiB", "data = mib(8)", "kept 8.0 MiB on RAM, over its --max-kept of 4.0 MiB"),
        ("--max-kept 4MiB", "data = b'x' * 2**26", "kept 6"),
        ("--max-kept 0", "old = mib(8); mib(64).sum();", ""),
        ("--max-kept 1MiB --scope", "data = mib(8)", ""),
        ("--max-peak 10 MiB", "mib(20).sum();", "peaked at 20 MiB"),
        ("--max-peak 30mb", "mib(20).sum();", ""),
    ],
)
def test_budgets(notebook, options, code, breach):
    notebook.run("old = mib(8)")
    outcome = notebook.run(f"%%memtrack {options}\n{code}", raises=bool(breach))
    assert breach in outcome.error
    assert outcome.error.startswith("MemoryBudgetError") == bool(breach)


def test_a_budget_in_a_test_fails_with_the_report(notebook):
    error = notebook.run("with nbmem.track(show=False, max_kept=2**20): data = mib(8)", raises=True).error
    assert "new in `data` 8.0 MiB" in error


def test_o_returns_the_record(notebook):
    notebook.run("record = %memtrack -o --repeat 2 data = mib(4)")
    assert notebook.value("[record.survivors[0].name, record.repeats.steady_after]") == ["data", 1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%memtrack --repeat 1\n1", "at least 2"),
        ("%%memtrack --repeat\n1", "expected one argument"),
        ("%%memtrack --line\n1", "Did you mean --lines?"),
        ("%%memtrack --keep a\n1", "--scope"),
        ("%%memtrack --max-kept 5\n1", "ambiguous"),
        ("%%memtrack -f mibb\n1", "Did you mean mib?"),
        ("%%memtrack -f len\n1", "no lines"),
        ("%%memtrack --repeat few\n1", "at least 2"),
        ("%memmark --since", "no mark"),
        ("%memmark now", "Write %memmark"),
        ("%memreport out.txt", ".html or .json"),
        ("%memreport no/such/out.json", "Cannot write"),
    ],
)
def test_mistakes(notebook, code, message):
    error = notebook.run(code, raises=True).error
    assert error.startswith("UsageError")
    assert message in error


def test_saved_reports_stand_alone_and_have_no_values(notebook, tmp_path):
    notebook.cells("big = torch.full((2**20,), 31337.25); few = {'<script>': big[:2]}", "del big")
    notebook.cells(f"%memreport {tmp_path}/a.html", f"nbmem.report().save(r'{tmp_path}/a.json')")
    page, data = (tmp_path / "a.html").read_text(), (tmp_path / "a.json").read_text()
    assert json.loads(data)["findings"][0]["paths"][0].startswith("few['<script>']")
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<link|src=|http|31337\.2", page)
    assert "31337.2" not in data


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--repeat 4", "leaks 8.0 MiB a run, into `rows`"),
        pytest.param("--lines", "+8.0 MiB  rows.append(await make())", marks=needs_glibc),
        ("-f make", "+8.0 MiB      data = mib(8)"),
        ("--modules", "No module was called"),
        ("--scope", "Remove extra"),
        ("--scope --keep extra", "`rows` 8.0 MiB"),
        ("--max-kept 1MiB", "MemoryBudgetError: This code kept 8.0 MiB"),
        pytest.param("--max-peak 1MiB", "MemoryBudgetError: This code peaked at 8", marks=needs_glibc),
        ("--max-kept 9MiB", "\n41\n"),
    ],
)
def test_every_option_works_with_await(notebook, options, expected):
    notebook.run("import asyncio; rows = []")
    notebook.run("async def make():\n    await asyncio.sleep(0.01)\n    data = mib(8)\n    return data")
    cell = f"%%memtrack {options}\nrows.append(await make())\nextra = 40\nawait asyncio.sleep(0, 41)"
    outcome = notebook.run(cell, raises="Error" in expected)
    text = outcome.text + outcome.error
    if options.startswith(("--lines", "-f", "--max-peak")):
        # These are measured in the whole process, where the event loop also allocates a little.
        text = re.sub(r"\d+\.\d(?= MiB)", lambda size: f"{float(size[0]):.0f}.0", text)
    assert text.count(expected) == 1
    assert notebook.value("[len(rows), sys.gettrace() is None]") == [4 if "repeat" in options else 1, True]


@pytest.mark.parametrize("ending", ["", "\ndata;", "\ndata;  # hidden\n\n# done"])
def test_o_makes_the_record_a_cells_result(notebook, ending):
    outcome = notebook.run(f"%%memtrack -o\nimport asyncio\ndata = await asyncio.sleep(0, mib(4)){ending}")
    assert notebook.value(f"Out[{outcome.count}].survivors[0].name") == "data"


@pytest.mark.parametrize("cell", ["%%memtrack --repeat 3\n%%time", "%%time\n%%memtrack --repeat 3"])
def test_options_with_another_cell_magic(notebook, cell):
    notebook.run("rows = []")
    assert notebook.run(f"{cell}\nrows.append(mib(2))").text.count("leaks 2.0 MiB a run") == 1
    assert notebook.value("len(rows)") == 3


@pytest.mark.parametrize("line", ["%reload_ext nbmem", "%reset -f", "%memtrack x = 1"])
def test_a_tracked_cell_goes_on_whatever_it_does_to_nbmem(notebook, line):
    outcome = notebook.run(f"%%memtrack --repeat 2 --lines\n{line}\nprint('ran')\n6 * 7")
    assert (outcome.stdout.count("ran"), outcome.result) == (2, "42")
    assert notebook.value("__import__('sys').gettrace() is None")


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("a,b.json", "a,b.json"),
        ("run#2.json  # the second", "run#2.json"),
        ("my report.json", "my report.json"),
        ("'two  spaces #1.json'", "two  spaces #1.json"),
    ],
)
def test_a_file_gets_the_name_that_was_typed(notebook, tmp_path, typed, name):
    notebook.run(f"import os; home = os.getcwd(); os.chdir({str(tmp_path)!r})")
    notebook.cells(f"%memreport {typed}", "os.chdir(home)")
    assert [each.name for each in tmp_path.iterdir()] == [name]
