import contextlib
import re

import pytest

from support.browser import Server, Tab

expect = pytest.importorskip("playwright.sync_api").expect

both_front_ends = pytest.mark.parametrize("front_end", ["lab", "notebook"])
START = "%load_ext nbmem\n%mempanel\nimport numpy as np, os, time, weakref"
WAIT_FOR = "while not os.path.exists({!r}): time.sleep(0.05)"
NOT_A_DOUBLE_CLICK = 600  # milliseconds
TWO_PAGES = "globals().update({f'x{n}': np.ones(n * 2**17) for n in range(1, 15)})"


def started(open_tab, front_end="lab"):
    tab = open_tab(front_end)
    tab.run(START)
    expect(tab.panel).to_be_visible()
    return tab


@contextlib.contextmanager
def during_cell(tab, go, first="", then=""):
    """A cell runs `first`, waits for as long as the block lasts, and then runs `then`."""
    tab.start(f"{first}\nprint('waiting', flush=True)\n{WAIT_FOR.format(str(go))}\n{then}")
    expect(tab.page.get_by_text("waiting", exact=True)).to_be_visible()
    try:
        yield
    finally:
        go.touch()


def missing(tab):
    return tab.value("[n for n in range(1, 15) if f'x{n}' not in globals()]")


def widget_errors(tab):
    """JupyterLab has errors of its own on a reload, such as those of requests that were cut off."""
    return [each for each in tab.errors if re.search("(?i)nbmem|widget|model|comm\\b|TypeError", each)]


def restart(tab):
    tab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    tab.wait_until_ready()


@both_front_ends
def test_clean_up_and_undo(open_tab, front_end):
    tab = started(open_tab, front_end)
    tab.run("""
        import torch
        model = torch.nn.Linear(1024, 1024, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
        watch, digest = weakref.ref(model.weight.untyped_storage()), hash(model.weight.data.numpy().tobytes())
    """)
    tab.run("del model")
    expect(tab.panel.locator(".nbmem-finding").first).to_contain_text(
        "optimizer belongs to a model that is gone"
    )
    expect(tab.panel.locator(".nbmem-device")).to_contain_text("16 MiB is leaked")
    assert tab.value("watch() is not None")

    tab.button("Clean up 16 MiB").dblclick()
    expect(tab.panel).to_contain_text("Freed 16 MiB of RAM")
    assert tab.value("[watch() is None, 'optimizer' in globals()]") == [True, False]

    tab.button("Undo").click()
    expect(tab.panel).to_contain_text("Brought back optimizer")
    expect(tab.button("Undo")).to_be_hidden()
    assert tab.value("hash(optimizer.param_groups[0]['params'][0].data.numpy().tobytes()) == digest")


@both_front_ends
def test_it_opens_once_survives_a_reload_and_clears_on_restart(open_tab, front_end):
    tab = started(open_tab, front_end)
    tab.run("%mempanel\n%mempanel\ndata = np.ones(2**20); watch = weakref.ref(data)")
    expect(tab.holder("data")).to_be_visible()
    expect(tab.page.locator(".nbmem-panel")).to_have_count(1)
    box = tab.dock.bounding_box()
    assert 700 < box["x"] <= 1400 - box["width"]
    assert tab.dock.evaluate("dock => dock.scrollWidth <= dock.clientWidth && dock.offsetWidth >= 300")

    tab.command("notebook:clear-all-cell-outputs")
    tab.reload()
    tab.wait_until_ready()
    tab.button("Free", tab.holder("data")).click()
    expect(tab.panel).to_contain_text("Freed 8.0 MiB")
    assert tab.value("watch() is None")

    restart(tab)
    expect(tab.page.locator(".nbmem-panel")).to_have_count(0)
    expect(tab.dock).to_contain_text("Run %mempanel")
    tab.run(START)
    expect(tab.panel).to_contain_text("No variable holds much yet")
    tab.run("%mempanel off")
    expect(tab.dock.get_by_text("Run %mempanel")).to_be_visible()
    assert widget_errors(tab) == []


def test_a_saved_notebook_shows_the_report_of_its_ended_kernel(open_tab):
    tab = started(open_tab)
    output, dated = tab.page.locator(".jp-OutputArea-output"), re.compile(r"as it was on \d.*No leaks found")
    expect(output).to_have_text("The memory panel is in the right sidebar.")
    restart(tab)
    expect(output).to_contain_text(dated)
    tab.reload()
    expect(output).to_contain_text(dated)
    tab.wait_until_ready()
    tab.run("pass")
    expect(tab.page.locator(".nbmem-panel")).to_have_count(0)
    expect(tab.page.get_by_text("model not found")).to_have_count(0)


def test_it_follows_the_active_notebook(open_tab, server):
    tab = started(open_tab)
    tab.run("data = np.ones(2**20); first = np.ones(2**18)")
    expect(tab.holder("first")).to_be_visible()
    tab.command("docmanager:open", path=server.new_notebook())
    tab.wait_until_ready()
    expect(tab.panel).to_have_count(0)
    tab.run(f"{START}\ndata = np.ones(2**21)")
    expect(tab.holder("data")).to_contain_text("16 MiB")
    expect(tab.holder("first")).to_have_count(0)
    tab.button("Free", tab.holder("data")).click()
    expect(tab.panel).to_contain_text("Freed 16 MiB")
    assert not tab.value("'data' in globals()")

    tab.command("docmanager:open", path=tab.name)
    expect(tab.holder("data")).to_contain_text("8.0 MiB")
    assert tab.value("data.nbytes") == 8 * 2**20


def test_html_in_a_key_stays_text(open_tab):
    tab = started(open_tab)
    key = '<img src=x onerror=window.broken=1>"$x$`<b>'
    tab.run(
        f"data = np.ones(2**20); cache = {{{key!r}: data[:4]}}; globals()['<img src=y>'] = np.ones(2**18)"
    )
    tab.run("del data")
    finding = tab.panel.locator(".nbmem-finding").first
    finding.get_by_text("Path and advice").click()
    path = f"cache[{key!r}]".replace("`", r"\x60")  # Backticks mark code in nbmem's sentences.
    expect(finding.locator(".nbmem-path").first).to_contain_text(path)
    tab.button("Why", tab.holder("cache")).click()
    expect(tab.holder("cache")).to_contain_text("<img src=x onerror")
    expect(tab.holder("<img src=y>")).to_be_visible()
    assert tab.dock.locator("img").count() == 0
    assert tab.page.evaluate("window.broken") is None


def test_during_a_cell_the_bar_moves_and_a_click_waits(open_tab, tmp_path):
    tab = started(open_tab)
    tab.run("data = np.ones(2**20); watch = weakref.ref(data)")
    expect(tab.holder("data")).to_be_visible()
    with during_cell(tab, tmp_path / "go", "more = np.ones(2**25)", "print('data' in globals())"):
        expect(tab.panel.locator(".nbmem-cells span").last).to_have_text("3")
        expect(tab.panel.locator(".nbmem-device")).to_contain_text(re.compile(r"25\d MiB added by this cell"))
        line = tab.panel.locator("polyline")
        expect(line).not_to_have_attribute("points", line.get_attribute("points"))
        tab.button("Free", tab.holder("data")).click()
        expect(tab.panel.get_by_role("status")).to_have_text("Queued: Free data")
    assert tab.finish() == "waiting\nTrue\n"
    expect(tab.panel).to_contain_text("Freed 8.0 MiB")
    expect(tab.panel).not_to_contain_text("Queued")
    assert tab.value("watch() is None")


@both_front_ends
def test_clicks_paging_and_a_reload_during_one_cell(open_tab, front_end, tmp_path):
    tab = started(open_tab, front_end)
    tab.run(TWO_PAGES)
    expect(tab.panel).to_contain_text("1 to 10 of 14")
    tab.button("Free", tab.holder("x14")).dblclick(delay=100)
    expect(tab.panel).to_contain_text("1 to 10 of 13")
    expect(tab.panel.locator(".nbmem-outcome")).to_have_count(1)

    tab.page.wait_for_timeout(NOT_A_DOUBLE_CLICK)
    names, queued = tab.panel.locator(".nbmem-name"), tab.panel.locator(".nbmem-queued-click")
    with during_cell(tab, tmp_path / "go"):
        tab.button("Free", tab.holder("x13")).click()
        tab.button("Next").click()
        expect(names).to_have_text(["x3", "x2", "x1"])
        for name in ("x3", "x2"):
            tab.button("Free", tab.holder(name)).click()
        tab.panel.get_by_label("Filter").fill("X1")
        tab.panel.get_by_label("Sort by").select_option("Name")
        expect(names).to_have_text(["x1", "x10", "x11", "x12", "x13"])

        tab.reload()
        expect(queued.get_by_role("status")).to_have_text([f"Queued: Free x{n}" for n in (13, 3, 2)])
        expect(tab.panel.locator(".nbmem-heading", has_text="Holders")).to_contain_text("from before cell 3")
        line = tab.panel.locator("polyline")
        expect(line).not_to_have_attribute("points", line.get_attribute("points"))
        tab.button("Cancel", queued.nth(1)).click()
        tab.button("Free", tab.holder("x12")).click()
        expect(queued).to_have_count(3)
    for name, size in (("x13", "13 MiB"), ("x2", "2.0 MiB"), ("x12", "12 MiB")):
        expect(tab.panel.locator(".nbmem-outcome", has_text=f"Free {name}")).to_contain_text(f"Freed {size}")
    expect(queued).to_have_count(0)
    if front_end == "lab":  # A second view must not find the cancelled click.
        tab.command("docmanager:clone")
        expect(tab.holder("x11")).to_be_visible()
    assert missing(tab) == [2, 12, 13, 14]
    assert widget_errors(tab) == []


def test_a_queued_confirmation_can_be_cancelled_and_goes_with_its_notebook(open_tab, tmp_path):
    tab = started(open_tab)
    tab.run("rows = (row for row in [np.ones(2**20)])")
    tab.button("Free", tab.holder("rows")).click()
    accept = tab.button("Free rows anyway")
    expect(accept).to_be_visible()
    with during_cell(tab, tmp_path / "go"):
        accept.click()
        expect(tab.panel.get_by_role("status")).to_have_text("Queued: Free rows, with no undo")
        expect(accept).to_have_count(0)
        tab.button("Cancel").click()
        accept.click()
        tab.command("docmanager:save")
        tab.command("application:close")
    tab.command("docmanager:open", path=tab.name)
    tab.wait_until_ready()
    expect(accept).to_be_visible()
    assert tab.value("'rows' in globals()")


def test_a_page_that_is_opened_during_a_cell_gets_the_panel(open_tab, server, tmp_path):
    tab = started(open_tab)
    tab.run(TWO_PAGES)
    expect(tab.holder("x14")).to_be_visible()
    with during_cell(tab, tmp_path / "go"):
        page = tab.page.context.new_page()
        page.goto(server.url(f"lab/workspaces/second/tree/{tab.name}"))
        expect(page.locator("#nbmem-dock")).to_contain_text("1 to 10 of 14")


def test_a_click_runs_before_a_cell_that_is_run_after_it(open_tab, tmp_path):
    tab = started(open_tab)
    tab.run(TWO_PAGES)
    expect(tab.holder("x14")).to_be_visible()
    with during_cell(tab, tmp_path / "go"):
        tab.button("Free", tab.holder("x14")).click()
        tab.start("print('x14' in globals())")
        expect(tab.button("Cancel")).to_have_count(0)
    assert tab.finish() == "False\n"
    expect(tab.panel).not_to_contain_text("Queued")


@both_front_ends
def test_the_icon_and_its_button_start_it(open_tab, front_end):
    tab = open_tab(front_end)
    tab.run("import numpy as np; data = np.ones(2**20)")
    tab.page.get_by_title("Memory", exact=True).first.click()
    tab.button("Start nbmem", tab.dock).dblclick()
    expect(tab.holder("data")).to_contain_text("8.0 MiB")
    tab.run("more = np.ones(2**20)")
    expect(tab.holder("more")).to_contain_text("From cell 2")


def test_the_palette_starts_it_or_says_why_not(open_tab):
    tab = open_tab()

    def choose_in_palette():
        tab.command("apputils:activate-command-palette")
        tab.page.keyboard.type("memory panel")
        tab.page.get_by_role("menuitem", name="Show Memory Panel").click()

    tab.run("import sys; sys.modules['nbmem'] = None")
    choose_in_palette()
    expect(tab.dock).to_contain_text("It needs a Python kernel that has nbmem installed")
    tab.run("del sys.modules['nbmem']")
    choose_in_palette()
    expect(tab.panel).to_contain_text("No variable holds much yet")


def test_a_cells_number_scrolls_to_it_even_after_it_has_run_again(open_tab):
    tab = started(open_tab)
    tab.run("if 'big' in globals(): del big  # the cell to find")
    tab.run("big = np.ones(2**20); few = big[:4]")
    for _ in range(2):
        tab.page.get_by_text("the cell to find").click()
        tab.command("notebook:run-cell")
    tab.run("#\n" * 100 + "pass")
    tab.run("pass")
    cell = tab.page.locator(".jp-Cell", has_text="the cell to find")
    tab.page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(99)")
    expect(cell).not_to_be_in_viewport()
    expect(tab.panel.locator(".nbmem-finding")).to_contain_text("You deleted big in cell 4")
    tab.panel.locator(".nbmem-finding").get_by_role("link", name="4").click()
    expect(cell).to_be_in_viewport()
    tab.panel.locator(".nbmem-cells").get_by_role("link", name="7").press("Enter")
    expect(cell).not_to_be_in_viewport()


def test_names_that_differ_only_at_their_end_can_be_told_apart(open_tab):
    tab = started(open_tab)
    name = "validation_activations_of_the_encoder_layer_"
    tab.run(f"{name}1 = np.ones(2**20); {'x' * 90}2 = np.ones(2**20)")
    names = tab.panel.locator(".nbmem-name")
    expect(names).to_have_count(2)
    for each in names.all():
        assert each.evaluate("""(name) => {
            const [text, dock] = [new Range(), name.closest("#nbmem-dock")];
            text.selectNodeContents(name);
            return text.getBoundingClientRect().right < dock.getBoundingClientRect().right;
        }""")


def test_the_bars_of_a_simulated_gpu(browser, simulated_environment, tmp_path):
    server = Server(tmp_path, **simulated_environment, CUDASIM_CAPACITY_MIB="4096")
    with contextlib.closing(server), browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        tab = Tab(context.new_page(), server, "lab")
        tab.run(f"{START}\nimport torch; mib = lambda n: torch.empty(n * 2**18, device='cuda')")
        tab.run("kept = mib(256)")
        tab.run("mib(2048);")
        tab.run("pass")
        expect(tab.panel.locator(".nbmem-cells")).to_have_text("1234")
        expect(tab.panel).to_contain_text("Time between cells is left out")
        bar = tab.panel.locator(".nbmem-device", has_text="cuda:0")
        expect(bar).to_contain_text("256 MiB allocated and 2.2 GiB reserved. Its peak was 2.2 GiB, in cell 3")
        expect(tab.panel).to_contain_text("cuda:0 allocatednow 256 MiB, top 2.2 GiB")
        expect(tab.panel).to_contain_text("reserved, dashednow 2.2 GiB")
        share = "bar => bar.querySelector('.nbmem-part-cached').offsetWidth / bar.offsetWidth"
        assert bar.evaluate(share) == pytest.approx(0.5, abs=0.02)
        tab.panel.get_by_text("What the parts mean").click()
        expect(tab.panel.get_by_text("What the driver takes for each process")).to_be_visible()
        counters = tab.value("[torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()]")
        assert counters == [2304 * 2**20] * 2

        with during_cell(tab, tmp_path / "go", "mib(3072); more = mib(512)"):
            expect(bar).to_contain_text("512 MiB added by this cell")
            expect(tab.panel).to_contain_text("allocatednow 768 MiB, top 3.2 GiB")
        tab.finish()
        tab.run("del more")
        tab.button("Clean up 3.0 GiB cache on cuda:0").click()
        expect(bar).to_contain_text("256 MiB allocated and 256 MiB reserved")


def test_by_keyboard_alone(open_tab):
    tab = started(open_tab)
    tab.run("alpha = np.ones(2**20); beta = np.ones(2**21)")
    expect(tab.holder("beta")).to_be_visible()
    tab.panel.get_by_label("Filter").focus()
    tab.page.keyboard.type("alp")
    expect(tab.holder("beta")).to_have_count(0)
    tab.run("alpha.sum();")
    tab.panel.get_by_label("Filter").focus()
    expect(tab.holder("alpha")).to_contain_text("last used in 3")
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        tab.page.keyboard.press(key)
    expect(tab.holder("alpha")).to_contain_text("is held by")
    expect(tab.button("Why", tab.holder("alpha"))).to_be_focused()
    tab.button("Dismiss").press("Enter")
    expect(tab.holder("alpha")).not_to_contain_text("is held by")
    tab.button("Why", tab.holder("alpha")).press("Enter")
    expect(tab.holder("alpha")).to_contain_text("is held by")
    tab.panel.get_by_label("Filter").fill("")
    tab.button("Free", tab.holder("beta")).press("Space")
    expect(tab.panel).to_contain_text("Freed 16 MiB")
    expect(tab.holder("alpha")).to_be_focused()
    tab.page.keyboard.press("Space")
    tab.page.wait_for_timeout(NOT_A_DOUBLE_CLICK)
    tab.button("Undo").press("Enter")
    expect(tab.holder("beta")).to_be_visible()
    expect(tab.panel.locator(".nbmem-top:focus-within")).to_have_count(1)
    assert tab.value("['alpha' in globals(), 'beta' in globals()]") == [True, True]


def test_with_no_dock_the_panel_is_inline(open_tab):
    tab = open_tab()
    tab.page.evaluate(
        "jupyterapp.shell.currentWidget.content.rendermime.removeMimeType('application/vnd.nbmem.panel+json')"
    )
    tab.run(f"{START}\ndata = np.ones(2**20); watch = weakref.ref(data)")
    inline = tab.page.locator(".jp-OutputArea .nbmem-panel")
    tab.button("Free", inline).click()
    expect(inline).to_contain_text("Freed 8.0 MiB")
    assert tab.value("watch() is None")
    # A new button ignores the pointer at first. A copy shows that with no timing involved.
    assert (
        tab.button("Undo", inline).evaluate("""(button) => {
        const copy = button.parentElement.appendChild(button.cloneNode());
        return getComputedStyle(copy).pointerEvents;
    }""")
        == "none"
    )
