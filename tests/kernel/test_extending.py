"""A library, a device, an action and a rule each take one file in `tests/toys`, and a line in a registry."""

import re
from pathlib import Path

import pytest

from support import needs_glibc
from support.kernel import MIB
from support.widgets import Widgets


@pytest.fixture
def register(notebook):
    def add(toy, package, registry, entry):
        notebook.run(f"""
            sys.path.append({str(Path(__file__).parent.parent / "toys")!r})
            import {toy} as toy
            __import__("nbmem.{package}.registry", fromlist="_").{registry}.append(toy.{entry})
        """)
        added.append(f"import sys; sys.modules['nbmem.{package}.registry'].{registry}.pop();")

    added = []
    yield add
    notebook.listener = None
    notebook.cells(*added)


def number_of(notebook, kind):
    found = notebook.value(
        "[(each.kind, each.number) for r in [nbmem.report()] if str(r) for each in r.findings]"
    )
    return dict(found)[kind]


@needs_glibc
def test_a_new_library(notebook, register):
    register("toy_library", "libraries", "LIBRARIES", "Blobs()")
    made = notebook.run("%%memtrack\nkept = toy.Blob(2**23, fill=7)")
    assert "new in `kept` 8.0 MiB" in made.text
    notebook.cells("toy.Blob(2**22)", "toy.spare = gone = toy.Blob(2**21)", "del gone")
    report = notebook.report()
    (row,) = (each for each in report["holders"] if each["name"] == "kept")
    assert (row["retained"], row["cell"]) == (8 * MIB, made.count)
    assert row["description"].startswith("Blob of 8388608 bytes")
    leaks = {each["kind"]: each["bytes"] for each in report["findings"] if each["verdict"] == "leak"}
    assert leaks == {"output-history": 4 * MIB, "library": 2 * MIB}

    notebook.cells("del toy.spare", "%memclean --no-undo")
    assert notebook.value("sum(toy.alive.values())") == 8 * MIB
    assert "Freed 8.0 MiB" in notebook.run("%memclean kept").text
    assert notebook.value("sum(toy.alive.values())") == 0
    notebook.run("%memundo")
    assert notebook.value("[kept.read() == bytes([7]) * 2**23, sum(toy.alive.values())]") == [True, 8 * MIB]


def test_a_new_device(notebook, register):
    register("toy_device", "devices", "BACKENDS", "Toy()")
    cell = notebook.run("%%memtrack\ntoy.driver.allocate(40 * 2**20); toy.driver.free(30 * 2**20)")
    assert "toy:0 +10 MiB kept, peak +40 MiB" in cell.text
    figures = {"limit": 64, "used": 40, "live": 0, "cached": 30, "unattributed": 10}
    assert notebook.report()["devices"]["toy:0"] == {name: n * MIB for name, n in figures.items()}
    assert re.search(r"NOT A LEAK  #\d  30 MiB on toy:0", notebook.run("%memreport").text)

    error = notebook.run("toy.driver.allocate(60 * 2**20)", raises=True)
    assert "Out of memory on toy:0. A request for 60 MiB failed." in error.text
    result = notebook.value("nbmem.cleanup().to_dict()")
    assert result["predicted_returned"]["toy:0"] == result["returned"]["toy:0"] == 30 * MIB
    assert notebook.value("toy.driver.cached") == 0


SLICE = "row = mib(8)[:4]; watch = weakref.ref(row.untyped_storage())"
STATE = "[watch() is None, 'row' in globals()]"


def test_a_new_action_comes_after_the_rules_own(notebook, register):
    register("toy_action", "actions", "ACTIONS", "RemoveHolders")
    notebook.run(SLICE)
    notebook.run("(finding,) = (each for each in nbmem.report().findings if each.kind == 'slice')")
    labels = notebook.value("[each.label for each in (finding.action, *finding.actions)]")
    assert labels == ["Copy the slice in row", "Copy the slice in row", "Remove row"]
    number = number_of(notebook, "slice")
    assert f"%memclean {number}.2  Remove row" in notebook.run("%memreport").text
    assert "has no action 3" in notebook.run(f"%memclean {number}.3", raises=True).error

    notebook.run(f"%memclean {number}.2")
    assert notebook.value(STATE) == [True, False]
    notebook.cells("%memundo", "watch = weakref.ref(row.untyped_storage())")
    notebook.run(f"%memclean {number_of(notebook, 'slice')}")
    assert notebook.value(STATE) == [True, True]


def test_a_new_action_gets_a_button(notebook, register):
    register("toy_action", "actions", "ACTIONS", "RemoveHolders")
    panel = Widgets(notebook)
    notebook.run("rows = [mib(8)[:4]]; watch = weakref.ref(rows[0].untyped_storage())")
    panel.click("Remove rows")
    panel.expect("Freed 8.0 MiB")
    assert notebook.value("[watch() is None, 'rows' in globals()]") == [True, False]


def test_a_new_rule(notebook, register):
    register("toy_rule", "rules", "RULES", "find_doubles")
    notebook.run(
        "wide = mib(2).double(); watch = weakref.ref(wide.untyped_storage()); row = mib(8).double()[:4]"
    )
    # The rule matches `row` too, but the rule for slices has a better priority.
    assert {(each["kind"], *each["paths"], each["bytes"] // MIB) for each in notebook.accusations()} == {
        ("doubles", "wide", 4),
        ("slice", "row", 15),
    }
    notebook.run(f"%memclean {number_of(notebook, 'doubles')}")
    assert notebook.value("watch() is None")


def test_the_order_of_the_registry_decides_nothing(notebook):
    notebook.cells(
        "model = nn.Linear(1024, 1024); optimizer = torch.optim.Adam(model.parameters()); losses = []",
        *["losses.append(model(torch.ones(1024, 1024)).exp()[0])"] * 3,
        "runs = {'first': model}; del model",
        "from nbmem.rules.registry import RULES",
    )
    usual = notebook.accusations()
    notebook.run("RULES.reverse()")
    reverse = notebook.accusations()
    notebook.run("RULES.reverse()")
    assert usual and [each | {"number": 0} for each in usual] == [each | {"number": 0} for each in reverse]
