"""Every click in the panel ends in its own true outcome, however late it reaches the kernel."""

from pathlib import Path

import pytest

from support.kernel import MIB
from support.widgets import Widgets, clean_a_then_b

STALE_OPTIMIZER = """
model = nn.Linear(512, 512, bias=False); optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(512)).sum().backward(); optimizer.step()
"""
TWO_PAGES = "globals().update({f'x{n}': mib(1) for n in range(10, 24)}); data = mib(4)"
PAUSED_GENERATOR = "def rows():\n    table = mib(4)\n    yield from (1, 2)\nstream = rows(); next(stream);"
# Saving `slow` for undo lasts until the file `saving` is removed, so that no timing is involved.
SLOW_TO_SAVE = """
import os, time
from nbmem.session import session
def save_slowly(plan, *arguments, save=session.store.save):
    if "Remove slow" in plan.steps:
        open("saving", "w").close()
        while os.path.exists("saving"): time.sleep(0.02)
    return save(plan, *arguments)
slow = mib(8); session.store.save = save_slowly
"""


@pytest.fixture
def panel(notebook):
    yield Widgets(notebook)
    notebook.listener = None


@pytest.fixture
def saving(notebook):
    file = Path(notebook.scratch.name, "saving")
    yield file
    file.unlink(missing_ok=True)
    notebook.run("from nbmem.session import session; vars(session.store).pop('save', None);")


def defined(notebook, *names):
    return notebook.value(f"[name for name in {names!r} if name in globals()]")


def wait_for_outcomes(panel, number):
    panel.until(lambda: len(panel.outcomes()) >= number)
    return panel.outcomes()


@pytest.mark.parametrize(
    ("label", "name", "again"),
    [
        ("Remove data, with undo", "data", "data is already gone"),
        ("Remove optimizer", "optimizer", "Remove optimizer no longer applies"),
        ("Clean up 4.0 MiB", "optimizer", "Remove optimizer no longer applies"),
    ],
)
def test_a_repeated_click_leaves_the_real_outcome_in_sight(notebook, panel, label, name, again):
    notebook.cells(STALE_OPTIMIZER, "del model; data = mib(4)")
    panel.find("Remove data")
    button, before = panel.find(label), notebook.value("in_use()")
    with panel.during_cell():
        panel.click(button)
        panel.click(button)
    panel.expect("Freed 4.0 MiB")
    panel.click(button)
    panel.expect(again)
    assert "Nothing was freed" not in panel.text()
    assert before - notebook.value("in_use()") == pytest.approx(4 * MIB, abs=MIB)
    assert not defined(notebook, name)


def test_two_clicks_have_two_outcomes(notebook, panel):
    notebook.run("a = mib(4); b = mib(2)")
    buttons = panel.find("Remove a"), panel.find("Remove b")
    with panel.during_cell():
        for button in buttons:
            panel.click(button, after=0.2)
    panel.expect("Freed 2.0 MiB")
    assert "Freed 4.0 MiB" in panel.text()
    first, second = panel.outcomes()
    assert "Free a\nFreed 4.0 MiB" in first
    assert "Free b\nFreed 2.0 MiB" in second
    assert not defined(notebook, "a", "b")


@pytest.mark.parametrize("move", ["Next", "Previous", "Filter", "Sort by"])
def test_a_click_on_a_row_that_is_about_to_leave_the_page_counts(notebook, panel, move):
    notebook.run(f"{TWO_PAGES}; zeta = mib(8); tiny = torch.ones(9)")
    panel.expect("1 to 10 of 17")
    name = {"Previous": "tiny", "Sort by": "zeta"}.get(move, "data")
    if move == "Previous":
        panel.click("Next")
    why, free = panel.find(f"Show what holds {name}"), panel.find(f"Remove {name}")
    with panel.during_cell():
        if move == "Filter":
            panel.set(move, value="x1")
        elif move == "Sort by":
            panel.set(move, index=panel.states[panel.find(move)]["_options_labels"].index("Name"))
        else:
            panel.click(move)
        panel.click(why)
        panel.click(free)
    panel.expect(f"✓ Remove {name}")
    assert f"Why {name}\n{name} (" in panel.text()
    assert not defined(notebook, name)


def test_clicks_that_wait_behind_a_slow_one_count_and_clear_nothing(notebook, panel, saving):
    notebook.cells(TWO_PAGES, SLOW_TO_SAVE)
    slow, data, x10, turn = map(panel.find, ["Remove slow", "Remove data", "Remove x10", "Next"])
    with panel.during_cell():
        for button in (turn, data, slow, turn, x10):
            panel.click(button)
    panel.until(saving.exists)
    panel.listen(11)  # longer than an outcome or a row is kept while the kernel is idle
    saving.unlink()
    assert [each.split("\n")[0] for each in wait_for_outcomes(panel, 3)] == [
        "Free data",
        "Free slow",
        "Free x10",
    ]
    assert not defined(notebook, "data", "slow", "x10")


def test_many_page_turns_keep_the_widgets_bounded_and_the_first_page_working(notebook, panel):
    notebook.run("globals().update({f'x{n}': torch.ones(n + 1) for n in range(500)})")
    free, turn = panel.find("Remove x499"), panel.find("Next")
    with panel.during_cell():
        for _ in range(40):
            panel.click(turn)
        panel.click(free)
    panel.expect("✓ Remove x499")
    assert len(panel.states) < 350
    panel.until(lambda: len(panel.states) < 120)


@pytest.mark.parametrize("arrives", ["during the cell", "after the refresh"])
@pytest.mark.parametrize("change", ["results.append(mib(8))", "results = [mib(4), mib(8)]"])
def test_a_holder_that_has_changed_is_asked_about_again(notebook, panel, change, arrives):
    notebook.run("results = [mib(4)]")
    free = panel.find("Remove results")
    with panel.during_cell(change):
        if arrives == "during the cell":
            panel.click(free)
    if arrives == "after the refresh":
        panel.expect("frees 12 MiB")
        panel.click(free)
    panel.expect("results has changed since it was shown, and now holds 12 MiB")
    assert notebook.value("len(results)") == 2
    before = notebook.value("in_use()")
    panel.click("Free results (12 MiB)")
    panel.expect("Freed 12 MiB")
    assert before - notebook.value("in_use()") == pytest.approx(12 * MIB, abs=MIB)


def test_a_late_clean_up_takes_only_what_its_button_showed(notebook, panel):
    notebook.cells(STALE_OPTIMIZER, "del model")
    button = panel.find("Clean up 4.0 MiB")
    notebook.run("def fail(batch): 1 / 0\nfail(mib(8))", raises=True)
    panel.find("Clean up 12 MiB")
    panel.click(button)
    panel.expect("Freed 4.0 MiB")
    assert notebook.value("sys.last_traceback.tb_next.tb_next.tb_frame.f_locals['batch'].numel()") == 2**21


def test_a_late_click_on_a_finding_that_has_grown_leaves_it_alone(notebook, panel):
    notebook.cells("big = mib(8); few = [big[:4]]", "del big")
    button = panel.find("Copy")
    notebook.cells("big = mib(16); few.append(big[:4])", "del big")
    panel.expect("24 MiB is probably unwanted")
    panel.click(button)
    panel.expect("so it was left alone")
    assert notebook.value("[each.untyped_storage().nbytes() for each in few]") == [8 * MIB, 16 * MIB]


def test_a_late_undo_cannot_take_back_a_newer_cleanup(notebook, panel):
    undo = clean_a_then_b(notebook, panel)
    panel.click(undo)
    panel.expect("Nothing was undone")
    assert not defined(notebook, "a", "b")


def test_undo_clicked_twice_during_a_cell_takes_back_one_cleanup(notebook, panel):
    clean_a_then_b(notebook, panel)
    undo = panel.find("Undo")
    with panel.during_cell():
        panel.click(undo)
        panel.click(undo)
    panel.expect("Brought back b")
    panel.click(undo)
    panel.expect("already been undone")
    assert defined(notebook, "a", "b") == ["b"]


def test_the_answer_to_why_outlasts_the_refresh_after_the_cell(notebook, panel):
    notebook.run("data = mib(4)")
    why = panel.find("Show what holds data")
    with panel.during_cell("alias = data"):
        panel.click(why)
        panel.click(why)
    panel.find("Remove alias")
    assert "is held by" in panel.text()


@pytest.mark.parametrize("order", [("Close", "Next"), ("Next", "Close")])
def test_a_question_stays_in_sight_when_its_finding_leaves_the_page(notebook, panel, order):
    notebook.run(PAUSED_GENERATOR.replace("mib(4)", "mib(16)"))
    for n in range(6):
        notebook.cells(f"big = mib(2); few{n} = big[:4]", "del big")
    panel.expect("1 to 6 of")
    buttons = [panel.find(label) for label in order]
    with panel.during_cell():
        for button in buttons:
            panel.click(button)
    panel.expect("7 to ")
    panel.click("Confirm")
    panel.expect("Freed 16 MiB")
    assert notebook.value("list(stream)") == []


def test_each_failed_save_has_its_own_way_on(notebook, panel):
    notebook.run("a = (row for row in [mib(4)]); b = (row for row in [mib(2)])")
    buttons = panel.find("Remove a"), panel.find("Remove b")
    with panel.during_cell():
        for button in buttons:
            panel.click(button)
    panel.find("Free b anyway")
    panel.listen(3.5)  # long enough for a click to clear an outcome that asks nothing
    panel.click("Free a anyway")
    panel.expect("Freed 4.0 MiB")
    assert defined(notebook, "a", "b") == ["b"]
    panel.click("Free b anyway")
    panel.expect("Freed 2.0 MiB")


def test_a_click_clears_old_outcomes_and_dismiss_clears_its_own(notebook, panel):
    notebook.run("a = mib(4); b = mib(2); c = mib(1)")
    panel.click("Remove a")
    panel.until(lambda: len(panel.rows("holder")) == 2)
    panel.listen(3.5)
    panel.click("Remove b")
    panel.expect("Freed 2.0 MiB")
    assert "Freed 4.0 MiB" not in panel.text()
    dismiss = panel.find("Dismiss")
    panel.click("Remove c")
    panel.expect("Freed 1.0 MiB")
    panel.click(dismiss)
    panel.until(lambda: "Freed 2.0 MiB" not in panel.text())
    assert "Freed 1.0 MiB" in panel.text()
    panel.click("Dismiss")
    panel.until(lambda: not panel.outcomes())


def test_a_double_click_spares_the_row_that_moved_under_the_pointer(notebook, panel):
    notebook.run("first = mib(4); second = mib(2)")
    panel.click("Remove first")
    panel.until(lambda: len(panel.rows("holder")) == 1)
    panel.click("Remove second", after=0.15)
    panel.expect("double click")
    assert defined(notebook, "first", "second") == ["second"]


def test_clicks_on_another_thread_each_have_an_outcome(notebook, panel):
    if notebook.value("__import__('ipykernel').version_info[0]") < 7:
        pytest.skip("this ipykernel has no subshells")
    notebook.client.control_channel.send(notebook.client.session.msg("create_subshell_request"))
    subshell = notebook.client.get_control_msg(timeout=60)["content"]["subshell_id"]
    notebook.run(f"{TWO_PAGES}; results = [mib(2)]")
    buttons = [panel.find(label) for label in ("Remove data", "Next", "Remove results", "Remove x10")]
    # From 7.4 on, ipykernel hands a click to the shell that last used the widget. Have it forget which.
    comms = "get_ipython().kernel.comm_manager.comms"
    notebook.run(f"for each in {buttons}: vars({comms}[each]).pop('_reply_subshell_id', None)")
    with panel.during_cell("results.append(mib(8))"):
        for button in buttons:
            panel.click(button, subshell=subshell)
        panel.until(lambda: len(panel.rows("queued-click")) == 3)
    data, results, x10 = wait_for_outcomes(panel, 3)
    assert "Freed 4.0 MiB" in data
    assert "now holds 10 MiB" in results
    assert "Freed 1.0 MiB" in x10
    assert defined(notebook, "data", "results", "x10") == ["results"]


@pytest.mark.parametrize("next_cell", [False, True])
def test_an_interrupt_stops_the_queued_clicks_and_says_so(notebook, panel, saving, next_cell):
    if notebook.value("__import__('ipykernel').version_info[0]") < 7:
        pytest.skip("this ipykernel hands over no click until the cell has ended")
    notebook.cells(SLOW_TO_SAVE, "data = mib(4)")
    buttons = panel.find("Remove slow"), panel.find("Remove data")
    with panel.during_cell(sleep="await asyncio.sleep"):
        for button in buttons:
            panel.click(button)
        panel.expect("Queued: Free data")
        if next_cell:
            notebook.client.execute("ran = True")
    panel.until(saving.exists)
    notebook.manager.interrupt_kernel()
    slow, data = wait_for_outcomes(panel, 2)
    assert "Free slow\nInterrupted. Nothing was removed." in slow
    assert "Free data\nInterrupted before it began" in data
    assert defined(notebook, "slow", "data", "ran") == ["slow", "data", *["ran"] * next_cell]
    panel.click("Remove data")
    panel.expect("Freed 4.0 MiB")


def test_a_click_that_the_kernel_has_queued_can_be_cancelled(notebook, panel):
    if notebook.value("__import__('ipykernel').version_info[0]") < 7:
        pytest.skip("this ipykernel hands over no click until the cell has ended")
    notebook.run("a = mib(4); b = mib(2)")
    buttons = panel.find("Remove a"), panel.find("Remove b")
    with panel.during_cell(sleep="await asyncio.sleep"):
        for button in buttons:
            panel.click(button)
        panel.expect("Queued: Free b")
        panel.click("Cancel")
        panel.until(lambda: "Queued: Free a" not in panel.text())
    panel.expect("Freed 2.0 MiB")
    assert defined(notebook, "a", "b") == ["a"]


def test_an_interrupt_that_comes_too_late_does_not_deny_the_removal(notebook, panel):
    notebook.run("""
        import signal
        from nbmem.session import session
        def interrupt_at_the_end(*arguments, **options):
            del session.cleanup
            session.cleanup(*arguments, **options)
            signal.raise_signal(signal.SIGINT)
        data = mib(4); watch = weakref.ref(data.untyped_storage()); session.cleanup = interrupt_at_the_end
    """)
    panel.click("Remove data")
    panel.expect("Interrupted, but it is already gone")
    assert notebook.value("['data' in globals(), watch() is None]") == [False, True]
