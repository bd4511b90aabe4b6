"""What the displays say: the answer first, and little else."""

import re
from dataclasses import replace
from html import unescape

import pytest

from nbmem.blocks import DeviceBar, Part, as_text
from nbmem.records import ByName, Cleanup
from support import needs_glibc
from support.kernel import MIB

MODEL = "model = nn.Linear(1024, 1024, bias=False); watch = weakref.ref(model.weight.untyped_storage())"
FAILING = """
def objective():
    m = nn.Linear(2048, 2048, bias=False)
    inner()
def inner(): 1 / 0
def study(): objective()
"""


def at_a_glance(html):
    """The words that show before any fold is opened."""
    innermost_fold = r"<details><summary[^>]*>((?:(?!<details>).)*?)</summary>(?:(?!<details>).)*?</details>"
    while "<details>" in html:
        html = re.sub(innermost_fold, r" \1 ", html, flags=re.DOTALL)
    return " ".join(unescape(re.sub("<[^>]*>", "", re.sub("</(div|t[dh])>", " ", html))).split())


def html_of(outcome):
    return outcome.bundles[-1]["text/html"]


def tree_of(text):
    return [line for line in text.splitlines() if line.lstrip("| ").startswith("+-") or line == "v"]


def numbers_in(text):
    return [int(each) for each in re.findall(r"^(?:LEAK|SUSPECT|NOT A LEAK)  #(\d+)", text, re.MULTILINE)]


def test_a_cleanup_is_one_line_that_opens_to_its_steps_and_figures(notebook):
    notebook.run("data = mib(8)")
    outcome = notebook.run("%memclean data")
    assert at_a_glance(html_of(outcome)) == "Freed 8.0 MiB of RAM. Undo with %memundo."
    assert "Remove data" in html_of(outcome) and "Predicted" in html_of(outcome)
    assert outcome.text.splitlines() == ["Freed 8.0 MiB of RAM. Undo with `%memundo`.", "- Remove data"]


def cleanup(freed, returned, predicted=None, **fields):
    def in_bytes(sizes):
        return ByName({name: round(mib * MIB) for name, mib in (dict.fromkeys(returned, 0) | sizes).items()})

    figures = map(in_bytes, (predicted or freed, freed, returned, returned))
    return replace(Cleanup((), *figures), **fields)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (cleanup({}, {"cuda:0": 882, "cpu": 721}), "Gave back 882 MiB of GPU memory and 721 MiB of RAM."),
        (cleanup({"cpu": 0.001}, {"cpu": 412}), "Gave back 412 MiB of RAM."),
        (cleanup({}, {"cuda:0": 10, "cuda:1": 20}), "Gave back 10 MiB on cuda:0 and 20 MiB on cuda:1."),
        (cleanup({}, {"cpu": 0.1}), "Nothing that nbmem can measure was freed."),
        (cleanup({"cpu": 64}, {"cpu": 66}, _about=True), "Freed about 64 MiB of RAM."),
        (
            cleanup({"cpu": 8}, {"cpu": 0.5}, _is_partial=True),
            "Freed at least 8.0 MiB of RAM.",
        ),
        (
            cleanup({"cpu": 64}, {"cpu": 200}),
            "Freed 64 MiB of RAM. With the cache, that gave back 200 MiB of RAM.",
        ),
        (
            cleanup({"cpu": 8}, {"cpu": 8}, {"cpu": 16}),
            "Freed 8.0 MiB of RAM.\nMore was predicted: 16 MiB of RAM.",
        ),
        (
            cleanup({"cuda:0": 64}, {"cuda:0": 4}),
            "Freed 64 MiB of GPU memory.\n"
            "Of what was freed, 60 MiB of GPU memory has not gone back to the system.",
        ),
        (
            cleanup({}, {"cpu": 412}, dry_run=True),
            "This would give back about 412 MiB of RAM. Nothing has been changed.",
        ),
    ],
)
def test_what_a_cleanup_says(result, text):
    assert repr(result) == text


def test_a_tracked_cell_numbers_its_new_findings_from_one(notebook):
    notebook.run("old = mib(64)[:1]")
    assert numbers_in(notebook.run("%%memtrack\nsmall = mib(4)[:1]; large = mib(8)[:1]").text) == [1, 2]
    assert "Freed 8.0 MiB" in notebook.run("%memclean 1").text
    assert notebook.value("old.untyped_storage().nbytes()") == 64 * MIB


def test_what_a_cleanup_has_left_is_in_the_order_of_its_numbers(notebook):
    notebook.cells("small = mib(4)[:1]", "%memreport", "large = mib(8)[:1]")
    assert re.findall(r"%memclean (\d)`  Copy the slice in (\w+)", notebook.run("%memclean").text) == [
        ("1", "small"),
        ("2", "large"),
    ]


def test_a_report_has_no_rows_of_a_few_bytes_and_no_idle_columns(notebook):
    notebook.run("tiny = torch.ones(3)")
    assert "tiny" not in notebook.run("%memreport").text
    notebook.run("data = mib(8); small = torch.ones(1000)")
    text = notebook.run("%memreport").text
    assert re.search(r"^Holder +Frees +Cell +What\ndata +8.0 MiB +\d+ +float32 tensor 2097152$", text, re.M)
    assert "small" not in text
    notebook.run("alias = data")
    assert re.search(r"^data +0 B +8.0 MiB .*shared with alias", notebook.run("%memreport").text, re.M)


def test_long_lists_fold_and_the_text_has_all_of_them(notebook):
    notebook.run("for n in range(14): globals()[f'part{n}'] = mib(15 - n)[: 1 if n < 7 else None]")
    outcome = notebook.run("%memreport")
    shown = at_a_glance(html_of(outcome))
    assert "#4" in shown and "#5" not in shown and "3 smaller findings" in shown
    assert "part7" in shown and "part8" not in shown and "and 6 more holders" in shown
    assert numbers_in(outcome.text)[:7] == [1, 2, 3, 4, 5, 6, 7]
    assert "part13" in outcome.text and "part13" in html_of(outcome)


@needs_glibc
def test_long_code_shows_the_lines_that_moved_memory(notebook):
    outcome = notebook.run("%%memtrack --lines\n" + "idle = 1\n" * 30 + "data = mib(8)")
    shown = at_a_glance(html_of(outcome))
    assert "data = mib(8)" in shown and shown.count("idle") < 5 and outcome.text.count("idle = 1") == 30


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("study()", "last error > objective() > m.weight"),
        ("try: study()\nexcept Exception as e: errors = [e]", "errors[0] > objective() > m.weight"),
        ("def load():\n    shard = mib(16)\n    yield\nfeed = load(); next(feed)", "feed > load() > shard"),
    ],
)
def test_a_path_through_a_call_names_the_function(notebook, code, path):
    notebook.run(FAILING + code, raises=None)
    notebook.cells(*["pass"] * 6)
    report, why = notebook.cells("%memreport", "%memwhy 1")
    assert path in report.text and path in at_a_glance(html_of(report))
    assert re.search(r"\+- \w+\(\) > \w+ -> ", why.text)
    assert not re.search("tb_next|f_locals", report.text + why.text + html_of(report) + html_of(why))
    (python,) = notebook.accusations()[0]["paths"]
    assert notebook.value(f"{python}.nbytes") == 16 * MIB


def test_the_last_error_can_be_called_that(notebook):
    notebook.run(FAILING + "study()", raises=True)
    assert "16 MiB of RAM" in notebook.run("%memwhy last error").text
    assert "Freed 16 MiB" in notebook.run("%memclean last error").text


def test_the_tree_marks_what_the_next_step_cuts(notebook):
    holders = "runs = {'best': model, 'last': model}; optimizer = torch.optim.SGD(model.parameters(), lr=1)"
    *_, why = notebook.cells(MODEL, holders, "del model", "%memwhy model")
    assert why.text.splitlines()[:8] == [
        "`model` (4.0 MiB of RAM) is held by `runs`, and shares memory with `optimizer`.",
        "+- runs -> dict of 2 items",
        "|  +- ['best'] -> this Linear   <== cut here",
        "|  +- ['last'] -> this Linear   <== cut here",
        "+- optimizer -> SGD   <== cut here",
        "|  +- .param_groups[0]['params'][0] -> float32 tensor 1024x1024   (shares its memory)",
        "v",
        "Linear: 4.0 MiB of RAM",
    ]
    assert html_of(why).count("cut here") == 3 and not re.search(r"<style|<svg|<script|var\(", html_of(why))
    notebook.run("runs['best'] = runs['last'] = None; del optimizer; gc.collect();")
    assert notebook.value("watch() is None")


def test_a_name_is_not_said_to_be_held_by_itself(notebook):
    notebook.run("a = mib(8)")
    assert notebook.run("%memwhy a").text.splitlines() == [
        "`a` (8.0 MiB of RAM) is held by its name alone.",
        "+- a -> this float32 tensor 2097152   <== cut here",
        "v",
        "float32 tensor 2097152: 8.0 MiB of RAM",
        "To free it: `%memclean a`",
    ]
    notebook.run("b = a")
    assert notebook.run("%memwhy a").text.startswith("`a` (8.0 MiB of RAM) is held by its name and `b`.")


def test_two_names_for_one_container_share_the_link_in_it(notebook):
    notebook.run("runs = alias = [mib(2)]")
    assert tree_of(notebook.run("%memwhy runs[0]").text)[:3] == [
        "+- runs -> list of 1 item",
        "|  +- [0] -> this float32 tensor 524288   <== cut here",
        "+- alias -> the same object as runs",
    ]


def test_the_tree_goes_on_to_a_link_inside_the_object(notebook):
    notebook.cells(MODEL, "losses = [model(mib(2).view(-1, 1024)).exp().sum() for _ in range(4)]")
    tree = tree_of(notebook.run("%memwhy losses").text)
    (cut,) = (at for at, line in enumerate(tree) if "cut here" in line)
    assert cut > tree.index("v") and ".grad_fn" in tree[cut]


def test_the_tree_stays_small(notebook):
    notebook.run("""
        class Node: pass
        chain = end = Node()
        for _ in range(500): end.next = end = Node()
        end.data = data = mib(2); del end
        for n in range(40): globals()[f'alias{n}'] = data
    """)
    outcome = notebook.run("%memwhy data")
    assert len(tree_of(outcome.text)) < 32 and "more steps" in outcome.text and "more paths" in outcome.text
    assert at_a_glance(html_of(outcome)).count("cut here") == 8


def test_what_is_parked_on_disk_has_its_size_and_stays_parked(notebook):
    notebook.cells(MODEL, "%mempark model --disk")
    assert notebook.run("%memwhy model").text.startswith("`model` (4.0 MiB parked on disk) is held by")
    assert "`%memwake model`" in notebook.run("%memwhy model").text
    assert notebook.run("%mempark").text.splitlines()[1:] == [
        "Holder   Parked  Where    What",
        "model   4.0 MiB  on disk  Linear",
    ]
    assert re.search(r"^model +on disk .*4.0 MiB parked on disk", notebook.run("%memreport").text, re.M)


def test_parking_is_not_offered_for_a_deleted_name(notebook):
    notebook.cells(MODEL, "runs = [model]", "del model")
    text = notebook.run("%memreport").text
    assert "%memclean 1" in text and "%mempark" not in text


@pytest.mark.parametrize("width", range(1, 12, 2))
def test_a_long_legend_wraps_only_between_its_parts(width):
    parts = [Part("x" * width, MIB, "cached"), *[Part("pinned cache", 64 * MIB, "cached")] * 9]
    _, *legend = as_text([DeviceBar("RAM", parts, 1024 * MIB)]).splitlines()
    assert len(legend) > 1
    assert sum(line.count("64 MiB pinned cache") for line in legend) == 9
