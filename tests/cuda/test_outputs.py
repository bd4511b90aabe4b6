"""With a GPU, every display keeps its memory apart from RAM."""

import re

BOTH = "(mib(64), torch.ones(2**23))"  # 64 MiB on the GPU, and 32 MiB of RAM
APART = "64 MiB on cuda:0 and 32 MiB of RAM"


def numbers_in(text):
    return [int(each) for each in re.findall(r"(?:LEAK|SUSPECT)\W+#(\d+)", text)]


def test_a_report_and_its_cleanup(notebook):
    notebook.run(BOTH)
    report = notebook.run("%memreport").text
    assert report.startswith(f"{APART} is leaked") and f"safely frees {APART}." in report
    assert report.count("IPython keeps every result") == 1 and "The same cause as #1." in report
    assert not re.search(r"(?<![\d.])96 MiB", report.partition("Other processes")[0])
    assert notebook.run("%memclean").text.startswith("Freed 64 MiB of GPU memory and 32 MiB of RAM.")


def test_other_holders_and_a_del_that_frees_nothing(notebook):
    notebook.cells(f"pair = {BOTH}; alias = other = pair", "%memtrack on")
    assert f"`pair` ({APART}) was not freed" in notebook.run("del pair").text
    assert f"`alias` ({APART})" in notebook.run("%memwhy alias").text
    assert f"`other` still holds {APART}" in notebook.run("%memclean alias").text


def test_tracked_runs(notebook):
    assert f"new in `kept` ({APART})" in notebook.run(f"%%memtrack\nkept = [{BOTH}]").text
    lines = notebook.run(f"%%memtrack --repeat 2\nkept.append({BOTH})").text.splitlines()
    assert lines[1:3] == [
        "Kept on cuda:0 by each of 2 runs: +64 MiB, +64 MiB",
        "Kept in RAM by each of 2 runs: +32 MiB, +32 MiB",
    ]


def test_a_cleanup_of_only_cache_says_what_went_back(notebook):
    notebook.run("mib(412);")
    assert re.fullmatch(
        r"Gave back 412 MiB of GPU memory( and .* of RAM)?\.\n", notebook.run("%memclean").text
    )


def test_a_larger_cache_is_numbered_after_a_leak(notebook):
    notebook.cells("row = mib(64)[:1]", "mib(400);")
    text = notebook.run("%memreport").text
    assert "SUSPECT  #1  64 MiB" in text and "NOT A LEAK  #2  400 MiB" in text
    assert numbers_in(text) == list(range(1, len(numbers_in(text)) + 1))
    assert notebook.run("%memwhy 2").text.startswith("NOT A LEAK  #2")


def test_a_cache_in_a_fold_takes_no_number_from_the_last_report(notebook):
    notebook.cells("row = mib(64)[:1]", "%memreport")
    assert "is only cache" in notebook.run("%%memtrack\nmib(400);").text
    assert "Copy the slice in row" in notebook.run("%memclean 1").text


def test_an_out_of_memory_error_numbers_only_its_devices_findings(notebook):
    notebook.run("in_ram = torch.ones(2**25)[:1]; row = mib(64)[:1]")
    outcome = notebook.run("mib(2**22)", raises=True)
    assert re.findall(r"<b>#(\d+)", outcome.bundles[-1]["text/html"]) == ["1"]
    assert "Copy the slice in row" in notebook.run("%memclean 1").text


def test_memwhy_says_that_a_model_is_parked_in_ram(notebook):
    notebook.cells("model = nn.Linear(1024, 1024, bias=False, device=DEVICE)", "%mempark model")
    assert "It has 4.0 MiB parked in RAM from cuda:0." in notebook.run("%memwhy model").text
    assert re.search(r"model +4.0 MiB +in RAM from cuda:0", notebook.run("%mempark").text)
