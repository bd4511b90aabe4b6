"""A cleanup does what was shown, and only that."""

import pytest


def names(notebook, *wanted):
    return notebook.value(f"[name for name in {wanted} if name in globals()]")


@pytest.mark.parametrize(("number", "removed", "left"), [(1, "first", "second"), (2, "second", "first")])
def test_two_findings_about_one_deleted_name_are_told_apart(notebook, number, removed, left):
    notebook.cells("model = nn.Linear(2048, 2048)", "first = model", "del model")
    notebook.cells("model = nn.Linear(1024, 1024)", "second = model", "del model", "%memreport")
    assert f"Remove {removed}" in notebook.run(f"%memclean {number}").text
    assert names(notebook, "first", "second") == [left]


def test_a_finding_does_not_pass_to_new_memory_under_the_same_names(notebook):
    leak = ["model = nn.Linear(1024, 1024)", "alias = model", "del model"]
    notebook.cells(*leak, "%memreport", *leak)
    assert "no longer applies" in notebook.run("%memclean 1").text
    assert names(notebook, "alias") == ["alias"]


@pytest.mark.parametrize("count", [1, 1500])
def test_a_list_that_has_grown_since_it_was_shown_is_left_alone(notebook, count):
    grow = f"for i in range({count}): results.append(torch.ones(2**21 // {count}))"
    notebook.cells("results = []", grow, grow, grow, "%memreport", "results.append(torch.ones(8))")
    assert "more than was shown" in notebook.run("%memclean 1").text
    assert notebook.value("len(globals()['results'])") == 3 * count + 1
    notebook.cells("%memreport", "%memclean 1")
    assert notebook.value("len(results)") == 0


def test_a_holder_that_joined_after_the_report_is_not_removed(notebook):
    notebook.cells("model = nn.Linear(1024, 1024)", "a = model", "box = [model]", "del model", "%memreport")
    notebook.run("globals()['late'] = globals()['a']")
    notebook.run("%memclean 1")
    assert names(notebook, "late") == ["late"]


def test_a_finding_from_before_a_reload_does_not_match_other_memory(notebook):
    leak = ["model = nn.Linear(1024, 1024)", "alias = model", "del model"]
    notebook.cells(*leak, "old = nbmem.report().findings[0]", "%reload_ext nbmem", *leak)
    assert notebook.value("nbmem.cleanup(old).steps") == []
    assert names(notebook, "alias") == ["alias"]
