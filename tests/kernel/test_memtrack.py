"""A tracked cell behaves like an untracked one, and says what survived."""

import pytest

from support.kernel import MIB

VALIDATION = """
model = nn.Sequential(nn.Linear(8, 1024), nn.ReLU(), nn.Linear(1024, 1))
batches = torch.ones(4, 1024, 8)
val_losses = []
"""


def test_the_main_job(notebook):
    notebook.run(VALIDATION)
    outcome = notebook.run("%%memtrack\nfor x in batches:\n    val_losses.append(model(x).mean())")
    lines = outcome.text.splitlines()
    assert lines[1:] == [
        "LEAK  #1  16 MiB of RAM",
        "    `val_losses` holds 16 B of values, but also the autograd graphs of 4 separate forward passes. "
        "Each has all",
        "    that it saved for backward.",
        "      val_losses[0].grad_fn -> result saved by ReluBackward0   (and 3 more buffers)",
        "    Run `for i in range(4): val_losses[i] = val_losses[i].detach()`. "
        "If only the values matter, keep `.item()`",
        "    or `.detach()`, or use `torch.no_grad()`. "
        "For training, run the backward of each pass as it comes:",
        "    gradients add up.",
        "    %memclean 1  Detach val_losses (cannot be undone)",
        "Survived      Size  What",
        "val_losses  16 MiB  list of 4 items: saved for backward",
    ]
    assert "text/html" in outcome.bundles[0]
    before = notebook.value("in_use()")
    assert "Freed 16 MiB" in notebook.run("%memclean 1").text
    assert before - notebook.value("in_use()") == pytest.approx(16 * MIB, abs=2 * MIB)
    assert notebook.value("[loss.requires_grad for loss in val_losses]") == [False] * 4


def test_a_healthy_cell_gets_one_line_and_old_findings_stay_out(notebook):
    notebook.run("mib(8)")
    (line,) = notebook.run("%%memtrack\nweights = mib(6); mib(3);").text.splitlines()
    assert "new in `weights` 6.0 MiB" in line and "Out" not in line


@pytest.mark.parametrize(
    "body",
    [
        "x = 20\nx + 1",
        "x = 20\nx + 1;",
        "print('a')\ntext = '''one\n    two'''\ntext",
        "\n\n    x = 1\n    x + 1",
        "import asyncio\nawait asyncio.sleep(0.01)\n'awaited'",
        "%precision 3\n!echo hello\n1 / 3",
        "%%capture captured\nprint('hidden')",
        "x = 1\ndef f():\n    return 1 / 0\n\nf()",
        "x = 1\nx +* 2",
        "from __future__ import annotations\ndef f(a: Undefined): pass\nf.__annotations__",
        "# only a comment",
    ],
)
def test_same_behaviour_as_untracked(notebook, body):
    def behaviour(outcome):
        return outcome.result, outcome.stdout, outcome.error.partition("(")[0]

    tracked = notebook.run(f"%%memtrack\n{body}", raises=None)
    assert behaviour(tracked) == behaviour(notebook.run(body, raises=None))
    assert "RAM" in tracked.bundles[-1]["text/plain"]


def test_the_result_lands_in_out_once(notebook):
    outcome = notebook.run("%%memtrack\n6 * 7")
    assert notebook.value(f"Out[{outcome.count}], _") == [42, 42]
    assert notebook.run("pass").count == outcome.count + 2


def test_a_cell_that_raises_has_its_own_line_numbers_and_its_report(notebook):
    outcome = notebook.run(
        "%%memtrack\nkept = mib(4)\ndef f():\n    local = mib(8)\n    1 / 0\nf()", raises=True
    )
    assert "----> 5     1 / 0" in outcome.traceback and "----> 6 f()" in outcome.traceback
    assert "nbmem" not in outcome.traceback
    assert "kept" in outcome.text and "keeps the variables of `f()` alive" in outcome.text
    assert notebook.value("nbmem.cells()[-1].failed")


def test_an_interrupted_cell_gets_its_report(notebook):
    code = "%%memtrack\nimport time\nkept = mib(4)\nprint('ready', flush=True)\nwhile True: time.sleep(0.01)"
    outcome = notebook.run(code, raises=True, interrupt_at="ready")
    assert outcome.error.startswith("KeyboardInterrupt") and "`kept` 4.0 MiB" in outcome.text


@pytest.mark.parametrize(
    "first_lines", ["%%memtrack\n%%time", "%%time\n%%memtrack", "%%memtrack  # why\n%%capture"]
)
def test_with_other_cell_magics(notebook, first_lines):
    outcome = notebook.run(f"{first_lines}\nkept = mib(4)")
    assert outcome.text.count("`kept` 4.0 MiB") == 1
    assert ("Wall time" in outcome.text) == ("time" in first_lines)


def test_called_from_code(notebook):
    outcome = notebook.run("get_ipython().run_cell_magic('memtrack', '', 'kept = mib(4)\\nlen(kept)')")
    assert outcome.result == str(2**20) and "`kept` 4.0 MiB" in outcome.text


def test_a_statement(notebook):
    assert "`kept` 4.0 MiB" in notebook.run("name = 'x'\n%memtrack kept = {name: mib(4), '$name': 1}").text
    assert notebook.value("list(kept)") == ["x", "$name"]
    outcome = notebook.run("result = %memtrack mib(20)")
    assert "LEAK" not in outcome.text and "SUSPECT" not in outcome.text
    assert notebook.value("result.nbytes") == 20 * MIB
    assert notebook.run("def f(n):\n    y = %memtrack n + 1\n    return y\nf(1)").result == "2"


def test_a_statement_that_raises(notebook):
    notebook.run("def f():\n    local = mib(8)\n    1 / 0")
    outcome = notebook.run("%memtrack f()", raises=True)
    assert outcome.error.startswith("ZeroDivisionError") and "keeps the variables of `f()`" in outcome.text
    assert notebook.value("nbmem.cleanup().freed['cpu']") >= 8 * MIB


def test_on_and_off(notebook):
    on, quiet, moving, awaiting, off, after = notebook.cells(
        "%memtrack on",
        "x = 1",
        "a = mib(16)",
        "import asyncio\nb = await asyncio.sleep(0, mib(16))",
        "%memtrack off",
        "c = mib(16)",
    )
    assert on.text.startswith("Tracking is on") and off.text.startswith("Tracking is off")
    assert quiet.text == after.text == ""
    assert moving.text.count("\n") == 1 and "`a` 16 MiB" in moving.text
    assert "`b` 16 MiB" in awaiting.text


def test_track_in_a_function(notebook):
    notebook.run("""
        def test():
            earlier = np.ones(2**20)
            with nbmem.track(show=False) as tracked:
                later = mib(4)
            return [(row.name, row.retained) for row in tracked.survivors]
    """)
    assert notebook.value("test()") == [["later", 4 * MIB]]


def test_what_several_names_share_is_listed_once(notebook):
    text = notebook.run("""
        %%memtrack
        model = nn.Linear(1024, 1024, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        loss = model(torch.ones(1024)).sum()
        loss.backward()
        optimizer.step()
    """).text
    assert "new in `model` 8.0 MiB and `optimizer` 4.0 MiB" in text


def test_a_replacement_of_the_same_size_is_a_survivor(notebook):
    notebook.run("t, a = mib(4), np.ones(2**20)")
    text = notebook.run("%%memtrack\ndel t, a\nt, a = mib(4), np.ones(2**20)").text
    assert "`a` 8.0 MiB and `t` 4.0 MiB" in text
