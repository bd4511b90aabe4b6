"""The panel's behaviour, driven through the widget protocol. tests/browser covers the dock."""

import os
import re
import subprocess
import sys

import nbformat
import pytest

from support.kernel import Kernel, environment_in, execute
from support.widgets import WIDGET_TYPE, Widgets, clean_a_then_b

WATCHED = "data = mib(4); watch = weakref.ref(data.untyped_storage())"
STALE_OPTIMIZER = """
model = nn.Linear(512, 512, bias=False); optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(512)).sum().backward(); optimizer.step()
"""


@pytest.fixture
def panel(notebook):
    yield Widgets(notebook)
    notebook.listener = None


def test_stale_things_come_first_and_clean_up_takes_only_what_is_safe(notebook, panel):
    notebook.cells(STALE_OPTIMIZER, "del model", "big = mib(32); few = big[:4]", "del big", "mib(8)")
    panel.expect("Clean up 12 MiB")
    panel.until(lambda: len(panel.rows("finding")) == 3)
    assert "optimizer belongs to a model that is gone" in panel.text(panel.rows("finding")[0])
    before = notebook.value("in_use()")
    panel.click("Clean up")
    panel.expect("Freed 12 MiB of RAM")
    assert before - notebook.value("in_use()") == pytest.approx(12 * 2**20, abs=2**20)
    assert notebook.value("few.untyped_storage().nbytes()") == 32 * 2**20


def test_an_action_that_loses_something_needs_confirming(notebook, panel):
    notebook.run("def rows():\n    table = mib(4)\n    yield from (1, 2)\nstream = rows(); next(stream);")
    notebook.cells(*["pass"] * 4)
    button = panel.click("Close")
    panel.click(button)
    panel.expect("This cannot be undone")
    panel.click("Cancel")
    panel.until(lambda: "cannot be undone" not in panel.text())
    assert notebook.value("sum(f.kind == 'generator' for f in nbmem.report().findings)") == 1
    panel.click(button)
    panel.click("Confirm")
    panel.expect("Freed 4.0 MiB")
    assert notebook.value("list(stream)") == []


def test_a_double_click_on_undo_takes_back_one_cleanup(notebook, panel):
    clean_a_then_b(notebook, panel)
    undo = panel.click("Undo")
    panel.until(lambda: panel.rows("holder"))
    panel.click(undo, after=0.15)
    assert notebook.value("['a' in globals(), 'b' in globals()]") == [False, True]


@pytest.mark.parametrize("how", ["await", "subshell"])
@pytest.mark.parametrize("rebinds", [False, True])
def test_a_click_during_a_cell_waits_and_is_rechecked(notebook, panel, how, rebinds):
    if notebook.value("__import__('ipykernel').version_info[0]") < 7:
        pytest.skip("this ipykernel hands over no click until the cell has ended")
    subshell = None
    if how == "subshell":
        notebook.client.control_channel.send(notebook.client.session.msg("create_subshell_request"))
        subshell = notebook.client.get_control_msg(timeout=60)["content"]["subshell_id"]
    notebook.run(WATCHED)
    free = panel.find("Remove data")
    # From 7.4 on, ipykernel hands a click to the shell that last used the widget. Have it forget which.
    comm = f"get_ipython().kernel.comm_manager.comms[{free!r}]"
    notebook.run(f"vars({comm}).pop('_reply_subshell_id', None);")
    then = "was_there = 'data' in globals()" + ("; del data; data = mib(4)" if rebinds else "")
    with panel.during_cell(then, "await asyncio.sleep" if how == "await" else "time.sleep"):
        panel.click(free, subshell=subshell)
        panel.expect("Queued: Free data")
    assert notebook.value("[was_there, 'data' in globals(), watch() is None]") == [True, rebinds, True]
    panel.expect("data has changed since it was shown" if rebinds else "Freed 4.0 MiB")


def test_clean_up_leaves_what_appeared_after_the_click(notebook, panel):
    notebook.cells(STALE_OPTIMIZER, "del model")
    button = panel.find("Clean up 4.0 MiB")
    with panel.during_cell("def fail(batch): 1 / 0\nfail(mib(8))"):
        panel.click(button)
    panel.expect("Freed 4.0 MiB")
    assert notebook.value("sys.last_traceback.tb_next.tb_next.tb_frame.f_locals['batch'].numel()") == 2**21


def test_an_error_does_not_make_a_holder_of_the_kernel(notebook, panel):
    notebook.run("data = mib(4)")
    notebook.run("1 / 0", raises=True)
    assert [row["name"] for row in notebook.report()["holders"]] == ["data"]


def test_a_thousand_holders_take_a_page_of_widgets(notebook, panel):
    notebook.run("globals().update({f'x{n}': torch.ones(n + 1) for n in range(1000)})")
    panel.expect("1 to 10 of 1,000")
    assert len(panel.states) < 150
    assert panel.text(panel.rows("holder")[0]).split()[0].startswith("x999")
    panel.click("Next")
    panel.expect("11 to 20 of 1,000")
    panel.set("Filter", value="X12")
    panel.expect("1 to 10 of 11")
    panel.set("Sort by", index=panel.states[panel.find("Sort by")]["_options_labels"].index("Name"))
    panel.until(lambda: panel.text(panel.rows("holder")[0]).split()[0] == "x12frees")
    panel.until(lambda: len(panel.states) < 120)


def test_a_holder_tells_when_it_was_made_and_used(notebook, panel):
    made, used = notebook.cells("data = mib(4)", "data.sum().item()")
    panel.expect(f"From cell {made.count}, last used in {used.count}")
    assert "frees 4.0 MiB\nfloat32 tensor 1048576 · RAM" in panel.text()


def test_a_late_click_cannot_reach_the_row_that_took_its_place(notebook, panel):
    notebook.run("first = mib(4); second = mib(2)")
    button = panel.find("Remove first")
    notebook.run("del first")
    panel.until(lambda: len(panel.rows("holder")) == 1)
    panel.send(button, {"method": "custom", "content": {"event": "click"}})
    assert notebook.value("'second' in globals()")
    panel.expect("first is already gone")


def test_it_holds_nothing_and_says_nothing_while_idle(notebook, panel):
    notebook.run(WATCHED)
    why = panel.click("Show what holds data")
    panel.expect("is held by its name")
    assert notebook.run("del data; print(watch() is None)").stdout == "True\n"
    panel.expect("No variable holds much yet")
    panel.until(lambda: why not in panel.states)
    panel.listen(0.5)
    heard = panel.messages
    panel.listen(2.5)
    assert panel.messages == heard


def test_a_refresh_gives_way_to_the_next_cell(notebook, panel, tmp_path):
    # The look is stretched until the next cell is waiting, so that no timing is involved.
    notebook.run(f"""
        import os, time
        from nbmem.ipython.panel import has_work_waiting
        from nbmem.session import session
        def stall():
            del session.catch_up
            open({str(tmp_path / "looking")!r}, "w").close()
            while not has_work_waiting(get_ipython().kernel.io_loop): time.sleep(0.01)
        data = mib(4); session.catch_up = stall
    """)
    panel.until((tmp_path / "looking").exists)
    notebook.run("pass")
    assert not panel.rows("holder")
    panel.until(lambda: panel.rows("holder"))


def test_a_failed_save_shows_in_the_panel_and_offers_a_way_on(notebook, panel):
    notebook.run(f"{WATCHED}; rows = (row for row in [data]); del data")
    panel.click("Remove rows, with undo")
    panel.expect("Nothing was removed: rows cannot be saved for undo")
    assert notebook.value("watch() is not None")
    panel.click("Free rows anyway")
    panel.expect("Freed 4.0 MiB")
    assert notebook.value("watch() is None")


def test_what_a_button_removed_is_not_blamed_on_a_cell(notebook, panel):
    notebook.run("big = mib(8); few = big[:4]")
    panel.click("Remove big, with undo")
    panel.expect("few still holds 8.0 MiB of it")
    panel.expect("You freed big in the panel")


@pytest.mark.parametrize(
    ("code", "names", "frees"),
    [
        ("", ["model", "optimizer"], 4),
        ("loss = model(torch.ones(512)).sum(); loss.backward()", ["model", "optimizer"], 4),
        ("plan = torch.optim.lr_scheduler.StepLR(optimizer, 3)", ["model", "optimizer", "plan"], 4),
        (
            "net = model; second = torch.optim.SGD(net.parameters())",
            ["model", "net", "optimizer", "second"],
            4,
        ),
        ("runs = [model]", ["model", "optimizer"], 2),
        ("pending = model(torch.ones(512)).sum()", ["model", "optimizer"], 2),
    ],
)
def test_a_model_and_what_trains_it_are_shown_and_freed_together(notebook, panel, code, names, frees):
    notebook.cells(STALE_OPTIMIZER, f"other = nn.Linear(256, 256)\n{code}")
    panel.find("Remove other")
    assert panel.text(panel.rows("holder")[0]).strip().startswith(f"{' + '.join(names)}frees {frees}.0 MiB")
    before = notebook.value("[in_use(), sorted(globals()), model.weight.sum().item()]")
    panel.click("Remove model")
    panel.expect(f"Freed {frees}.0 MiB")
    assert before[0] - notebook.value("in_use()") == pytest.approx(frees * 2**20, abs=2**20)
    assert sorted(set(before[1]) - set(notebook.value("list(globals())"))) == names
    panel.click("Undo")
    panel.expect("Brought back")
    notebook.run("assert optimizer.param_groups[0]['params'][0] is model.weight")
    assert notebook.value("model.weight.sum().item()") == before[2]


def test_a_model_can_be_kept_without_its_optimizer(notebook, panel):
    notebook.run(STALE_OPTIMIZER + "plan = torch.optim.lr_scheduler.StepLR(optimizer, 3)")
    before = notebook.value("in_use()")
    panel.click("Drop only the optimizer (2.0 MiB)")
    panel.expect("Freed 2.0 MiB")
    assert before - notebook.value("in_use()") == pytest.approx(2 * 2**20, abs=2**20)
    assert notebook.value("[name in globals() for name in ('model', 'optimizer', 'plan')]") == [
        True,
        False,
        False,
    ]


def test_two_models_on_one_backbone_can_be_freed_apart(notebook, panel):
    notebook.run("""
        backbone = nn.Linear(512, 512, bias=False).requires_grad_(False)
        old, new = (nn.Sequential(backbone, nn.Linear(512, 1024, bias=False)) for _ in range(2))
        old_optimizer, new_optimizer = (torch.optim.Adam(each.parameters()) for each in (old, new))
        head = old[1]; watch = weakref.ref(head.weight.untyped_storage())
    """)
    panel.find("Remove new and new_optimizer,")
    panel.click("Remove old, head and old_optimizer,")
    panel.expect("Freed 2.0 MiB")
    assert notebook.value("[watch() is None, new[0] is backbone]") == [True, True]


def test_a_model_can_be_freed_after_a_queued_click_took_its_optimizer(notebook, panel):
    notebook.run(STALE_OPTIMIZER + "watch = weakref.ref(model.weight.untyped_storage())")
    buttons = panel.find("Drop only"), panel.find("Remove model and optimizer")
    with panel.during_cell():
        for button in buttons:
            panel.click(button)
    panel.expect("✓ Remove model")
    assert notebook.value("watch() is None")


def test_a_model_stays_if_its_optimizer_has_changed_since_the_click(notebook, panel):
    notebook.run(STALE_OPTIMIZER)
    free = panel.find("Remove model and optimizer")
    with panel.during_cell("optimizer = torch.optim.SGD(model.parameters())"):
        panel.click(free)
    panel.expect("optimizer has changed since it was shown")
    assert notebook.value("'model' in globals()")
    panel.until(lambda: panel.outcomes()[0].startswith("Before cell"))


def test_during_a_cell_the_bar_moves_and_the_rest_is_marked_as_older(notebook, panel):
    last = notebook.run("data = mib(4)")
    panel.find("Remove data")
    # These pages are new for certain, where malloc could reuse some.
    grow = "import mmap; more = mib(1); pages = mmap.mmap(-1, 94 * 2**20, mmap.MAP_PRIVATE)"
    with panel.during_cell(first=f"{grow}; pages[::4096] = bytes(94 * 256)"):
        panel.until(
            lambda: re.search(r"(?s)RAM(.*?) used.*cell9\d MiB added by this cell.*now \1,", panel.text())
        )
        panel.expect(f"Holdersfrom before cell {last.count + 1}")
    panel.find("Remove more")
    panel.until(lambda: "before" not in panel.text())


def test_an_outcome_is_dated_by_the_next_cell_and_goes_with_its_undo(notebook, panel):
    notebook.run(WATCHED)
    free = panel.find("Remove data")
    with panel.during_cell():
        panel.click(free)
        notebook.client.execute("pass")
    panel.until(lambda: re.search(r"Before cell \d+:\nFree data\nFreed 4.0 MiB", panel.text()))
    notebook.run("%memundo")
    panel.find("Remove data")
    assert panel.outcomes() == []


def test_the_panel_leaves_the_numbers_on_the_screen_alone(notebook, panel):
    notebook.cells("big = mib(8); few = big[:4]", "del big", "%memreport", "mib(16)", "%mempanel")
    assert "Freed 8.0 MiB" in notebook.run("%memclean 1").text


@pytest.mark.parametrize("command", ["%mempanel off", "%unload_ext nbmem"])
def test_closing_leaves_no_widget(notebook, panel, command):
    notebook.run(WATCHED)
    panel.find("Remove data")
    notebook.run(command)
    assert panel.states == {}


def test_it_can_be_opened_again_after_all_widgets_were_closed(notebook, panel):
    notebook.run("import ipywidgets; ipywidgets.Widget.close_all()")
    notebook.run(WATCHED)
    Widgets(notebook).find("Remove data")


def test_nbconvert_and_the_terminal_get_the_static_report(tmp_path):
    code = "%load_ext nbmem\nimport numpy; data = numpy.ones(2**20)\n%mempanel"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    execute(notebook, tmp_path, environment_in(str(tmp_path)))
    (output,) = notebook.cells[0].outputs
    assert WIDGET_TYPE not in output.data
    assert "8.0 MiB" in output.data["text/html"]
    command = [sys.executable, "-m", "IPython", "-c", code]
    assert "8.0 MiB" in subprocess.check_output(command, env=environment_in(str(tmp_path)), text=True)


@pytest.mark.parametrize("setting", ["1", "0", ""])
def test_autoload_is_opt_in_and_obeys_config_files(tmp_path, setting):
    if not os.path.exists(os.path.join(sys.prefix, "etc/ipython/startup/50-nbmem.py")):
        pytest.fail("the startup file is not installed; run pip install -e . again")
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default/ipython_config.py").write_text(
        "c.Nbmem.threshold = '3MiB'\nc.InteractiveShellApp.extensions = ['mine']"
    )
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/mine.py").write_text("def load_ipython_extension(shell): pass")
    with Kernel(NBMEM_AUTOLOAD=setting, IPYTHONDIR=str(tmp_path), PYTHONPATH=str(tmp_path / "lib")) as kernel:
        loaded = kernel.value("list(get_ipython().extension_manager.loaded)")
        assert "mine" in loaded
        assert ("nbmem" in loaded) == (setting == "1")
        assert "namespace is empty" in kernel.run("%who").text
        if setting == "1":
            assert kernel.run("%config Nbmem.threshold").result == str(3 * 2**20)
