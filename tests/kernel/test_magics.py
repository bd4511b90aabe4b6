"""%memreport, %memwhy and %memclean, and what a mistake gets."""

import pytest

from nbmem.ipython.flags import SYNTAX
from support.kernel import MIB

TRAINED = """
model = nn.Linear(1024, 1024, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
model(torch.ones(1024)).sum().backward()
optimizer.step()
"""


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%memwhy modle", "no variable modle. Did you mean model?"),
        ("%memwhy model.wieght", "Cannot evaluate model.wieght (AttributeError"),
        ("%memwhy", "as in %memwhy model"),
        ("%memwhy model optimizer", "one object at a time, as in %memwhy model."),
        ("%memwhy model, optimizer", "one object at a time, as in %memwhy model."),
        ("%memwhy 7", "No finding 7 has been shown. Run %memreport"),
        ("%memclean model optimiser", "no variable optimiser. Did you mean optimizer?"),
        ("%memclean model.weight", "not a variable's name"),
        ("%memclean Out", "belongs to IPython"),
        ("%memclean model --dryrun", "Did you mean --dry-run?"),
        ("%memclean -f", "It takes --stale, --dry-run, --no-undo."),
        ("%memreport --all", "takes no options"),
        ("%memundo model", "No saved cleanup has removed model. %memundo --list"),
        ("%memundo -l", "It takes --"),
        ("%memtrack", "takes a statement, on or off"),
        ("%memtrack of", "Did you mean off?"),
        ("%memtrack --lines on", "%memtrack on takes no options"),
        ("%%memtrack on --lines\ndel model", "on a line of its own, with one % and no options"),
        ("%memtrack await model", "Start the cell with %%memtrack"),
        ("%%memtrack --verbose\ndel model", "does not know --verbose"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(notebook, code, message):
    notebook.run("model = nn.Linear(1, 1); optimizer = None")
    outcome = notebook.run(code, raises=True)
    assert outcome.error.startswith("UsageError") and message in outcome.error and "\n" not in outcome.error
    assert outcome.traceback == ""
    assert notebook.value("'model' in globals()")


SPELLINGS = [
    "{}  # it's gone?",
    "{} #2nd try",
    "{};",
    "{} ; # done",
    "'{}'",
    '"{}"',
    "`{}`",
    "\u201c{}\u201d",
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_magic_takes_comments_quotes_and_semicolons(notebook, spelling, tmp_path):
    def run(magic, word, body=""):
        return notebook.run(f"{magic} {spelling.format(word)}{body}").text

    notebook.cells("data = mib(4); gone = mib(2); box = [gone]; n = 4", "del gone")
    assert run("%memwhy", "data").startswith("`data` (4.0 MiB of RAM) is held by its name alone.")
    assert run("%memwhy", "gone").startswith("`gone` (2.0 MiB of RAM) is held by `box`.")
    assert "Saved to" in run("%memreport", tmp_path / "report.json") and (tmp_path / "report.json").exists()
    assert run("%memwhy", "#1").startswith("Finding 1")
    assert "Parked `data`" in run("%mempark --disk", "data")
    assert "Woke `data`" in run("%memwake", "data")
    assert "Freed 4.0 MiB" in run("%memclean", "data")
    assert "Brought back data" in run("%memundo", "data")
    assert "The guard is off" in run("%memguard", "OFF") and "The guard is on" in run("%memguard", "on")
    assert "Tracking is on" in run("%memtrack", "on") and "Tracking is off" in run("%memtrack", "Off")
    assert "of 2 runs" in run("%%memtrack --repeat", 2, "\npass")
    run("%%memtrack --scope --keep", "kept", "\nkept = other = 1")
    notebook.cells("%memmark", "first = second = 1.5")
    run("%memmark --rollback --keep", "first")
    assert (
        notebook.value("[name in globals() for name in ('kept', 'other', 'first', 'second')]")
        == [True, False] * 2
    )


@pytest.mark.parametrize("line", ["(a, b)", "['a', 'b']", "a b \u2014no-undo", "a b \u2013-no-undo"])
def test_names_in_brackets_and_long_dashes(notebook, line):
    notebook.run("a = mib(2); b = mib(2)")
    assert "Freed 4.0 MiB" in notebook.run(f"%memclean {line}").text


def test_a_hash_in_a_key_is_no_comment(notebook):
    notebook.run("runs = {'#1; best': mib(2)}")
    assert "`runs['#1; best']` (2.0 MiB" in notebook.run("%memwhy runs['#1; best']  # why?").text


@pytest.mark.parametrize("code", ["%memwhy count", "%memwhy name", "%memwhy None", "nbmem.why('name')"])
def test_a_small_value_is_not_traced_into_other_modules(notebook, code):
    notebook.run("count = 5; name = 'name'")
    answer, *rest = notebook.run(code).text.splitlines()
    assert answer.endswith(" B, and holds nothing else.")
    assert rest == ["For the variable, leave out the quotes: `nbmem.why(name)`."] * code.startswith("nbmem")


def test_memtrack_on_works_as_a_cell_magic_too(notebook):
    assert notebook.run("%%memtrack on").text.startswith("Tracking is on")
    assert "new in `a` 16 MiB" in notebook.run("a = mib(16)").text
    assert notebook.run("%%memtrack off\nb = mib(16)").text.splitlines() == [
        "Tracking is off: cells no longer get a line."
    ]
    assert notebook.value("'b' in globals()")


@pytest.mark.parametrize("magic", SYNTAX)
def test_help_has_an_example_and_every_flag(notebook, magic):
    kind = "cell" if magic == "memfit" else "line"
    text = notebook.value(f"get_ipython().find_magic({magic!r}, {kind!r}).__doc__")
    assert f"%{magic}" in text and all(flag in text for flag in SYNTAX[magic].flags)


def test_why_a_deleted_name_is_still_here(notebook):
    _, shown, deleted, why = notebook.cells(TRAINED, "model", "del model", "%memwhy model")
    assert f"is held by `Out[{shown.count}]`, and shares memory with `optimizer`" in why.text
    assert f"You deleted `model` in cell {deleted.count}." in why.text
    assert "Dropping both frees all of it" in why.text
    notebook.run("%memclean --no-undo")
    assert "Nothing is left of `model`" in notebook.run("%memwhy model").text


def test_why_a_finding(notebook):
    shown = notebook.run("mib(64)")
    notebook.run("%memreport")
    assert f"Finding 1 (64 MiB of RAM) is held by `Out[{shown.count}]`" in notebook.run("%memwhy 1").text


def test_the_safe_cleanup_takes_only_what_is_safe(notebook):
    small, named, *_ = notebook.cells(
        "torch.ones(3)", "kept = mib(8); kept", "mib(16)", "piece = mib(32)[:1]"
    )
    notebook.run("def f():\n    local = mib(4)\n    1 / 0\nf()", raises=True)
    before = notebook.value("in_use()")
    assert "This would free 20 MiB" in notebook.run("%memclean --dry-run").text
    assert notebook.value("in_use()") == pytest.approx(before, abs=2 * MIB)
    text = notebook.run("%memclean").text
    assert before - notebook.value("in_use()") == pytest.approx(20 * MIB, abs=3 * MIB)
    assert text.splitlines()[0] == "Freed 20 MiB of RAM. Undo with `%memundo`."
    assert notebook.value(f"sorted(Out) == [{small.count}, {named.count}] and 'piece' in globals()")
    assert "No traceback" in notebook.run("%tb").text
    notebook.run("'underscore still updates'")
    assert notebook.value("_") == "underscore still updates"


def test_removing_a_name_says_first_who_else_holds_it(notebook):
    notebook.run(TRAINED)
    lines = notebook.run("%memclean model").text.splitlines()
    assert lines[0].startswith("`optimizer` still holds 8.0 MiB of it.") and "%memclean optimizer" in lines[0]
    assert lines[1].startswith("Nothing that nbmem can measure was freed.")


def test_removing_a_name_leaves_its_aliases(notebook):
    notebook.run("a = b = mib(2); number = 5")
    notebook.run("%memclean a, number  # done with these")
    assert notebook.value("[name in globals() for name in ('a', 'b', 'number')]") == [False, True, False]


def test_a_number_means_the_finding_that_was_last_shown(notebook):
    notebook.cells("first = mib(64)[:1]", "%memreport", "second = mib(128)[:1]", "unseen = nbmem.report()")
    assert "Freed 64 MiB" in notebook.run("%memclean #1").text
    assert "no longer applies" in notebook.run("%memclean 1").text
    assert notebook.value("second.untyped_storage().nbytes()") == 128 * MIB
    notebook.run("nbmem.report()")
    assert "Freed 128 MiB" in notebook.run("%memclean 1").text


def test_a_plan_is_rechecked_before_it_is_applied(notebook):
    shown = notebook.run("mib(64)")
    notebook.cells("finding = nbmem.report().findings[0]", f"wanted = Out[{shown.count}]")
    result = notebook.value("nbmem.cleanup(finding).to_dict()")
    assert result["freed"]["cpu"] < MIB and "no longer applies" in result["notes"][0]
    assert notebook.value(f"{shown.count} in Out")


def test_passing_the_object_instead_of_its_name(notebook):
    notebook.run("model = nn.Linear(1, 1)")
    assert "Quote the name" in notebook.run("nbmem.cleanup(model)", raises=True).error


def test_the_threshold(notebook):
    notebook.cells("mib(4)", "%config Nbmem.threshold = '8 MiB'")
    assert notebook.accusations() == []
    notebook.run("%config Nbmem.threshold = 2**20")
    assert [finding["kind"] for finding in notebook.accusations()] == ["output-history"]
    assert "Write it like" in notebook.run("%config Nbmem.threshold = 'big'", raises=None).text
    assert "default settings" in notebook.run("%reload_ext nbmem").text


def test_memory_after_post_mortem_debugging_is_freed(notebook):
    notebook.run("def f():\n    local = mib(16)\n    1 / 0\nf()", raises=True)
    notebook.run("""
        import io
        shell = get_ipython()
        usual, shell.InteractiveTB.debugger_cls = shell.InteractiveTB.debugger_cls, lambda **_: quitting()
        def quitting():
            from IPython.core.debugger import Pdb
            debugger = Pdb(stdin=io.StringIO('local.shape\\nq\\n'))
            debugger.use_rawinput = False
            return debugger
    """)
    assert "torch.Size" in notebook.run("%debug").text
    notebook.run("shell.InteractiveTB.debugger_cls = usual")
    assert "Freed 16 MiB" in notebook.run("%memclean").text
