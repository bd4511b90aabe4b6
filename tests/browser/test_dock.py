import pytest

expect = pytest.importorskip("playwright.sync_api").expect

both_front_ends = pytest.mark.parametrize("front_end", ["lab", "notebook"])
START = "%load_ext nbmem\n%mempanel\nimport numpy as np, os, time, weakref"
WAIT_FOR_GO = "print('waiting')\nwhile not os.path.exists({!r}): time.sleep(0.05)"


def started(open_tab, front_end="lab"):
    tab = open_tab(front_end)
    tab.run(START)
    expect(tab.panel).to_be_visible()
    return tab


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
    tab.command("docmanager:save")
    tab.page.reload()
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


def test_a_saved_notebook_shows_the_report_of_its_ended_kernel(open_tab):
    tab = started(open_tab)
    expect(tab.page.get_by_text("The memory panel is in the right sidebar")).to_be_visible()
    tab.command("docmanager:save")
    restart(tab)
    tab.page.reload()
    expect(tab.page.locator(".jp-OutputArea-output")).to_contain_text("No leaks found")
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


@both_front_ends
def test_html_in_a_key_stays_text(open_tab, front_end):
    tab = started(open_tab, front_end)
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


def test_during_a_cell_the_chart_moves_and_a_click_waits(open_tab, tmp_path):
    tab = started(open_tab)
    tab.run("data = np.ones(2**20); watch = weakref.ref(data)")
    expect(tab.holder("data")).to_be_visible()
    tab.start(WAIT_FOR_GO.format(str(tmp_path / "go")) + "\nprint('data' in globals())")
    expect(tab.panel.locator(".nbmem-cells span").last).to_have_text("3")
    line = tab.panel.locator("polyline")
    expect(line).not_to_have_attribute("points", line.get_attribute("points"))
    tab.button("Free", tab.holder("data")).click()
    expect(tab.panel.get_by_role("status").first).to_contain_text("Queued: Free")
    (tmp_path / "go").touch()
    assert tab.finish() == "waiting\nTrue\n"
    expect(tab.panel).to_contain_text("Freed 8.0 MiB")
    expect(tab.panel).not_to_contain_text("Queued")
    assert tab.value("watch() is None")


def test_clicks_during_a_cell_all_count_and_a_double_click_is_one(open_tab, tmp_path):
    tab = started(open_tab)
    tab.run("globals().update({f'x{n}': np.ones(n * 2**17) for n in range(1, 15)})")
    expect(tab.panel).to_contain_text("1 to 10 of 14")
    tab.button("Free", tab.holder("x14")).dblclick(delay=100)
    expect(tab.panel).to_contain_text("1 to 10 of 13")
    expect(tab.panel.locator(".nbmem-outcome")).to_have_count(1)

    tab.start(WAIT_FOR_GO.format(str(tmp_path / "go")))
    expect(tab.page.get_by_text("waiting", exact=True)).to_be_visible()
    tab.button("Next").click()
    for name in ("x13", "x12"):
        tab.button("Free", tab.holder(name)).click()
    (tmp_path / "go").touch()
    for name, size in (("x13", "13 MiB"), ("x12", "12 MiB")):
        expect(tab.panel.locator(".nbmem-outcome", has_text=f"Free {name}")).to_contain_text(f"Freed {size}")
    assert tab.value("[n for n in range(1, 15) if f'x{n}' not in globals()]") == [12, 13, 14]


def test_by_keyboard_alone(open_tab):
    tab = started(open_tab)
    tab.run("alpha = np.ones(2**20); beta = np.ones(2**21)")
    expect(tab.holder("beta")).to_be_visible()
    tab.panel.get_by_label("Filter").focus()
    tab.page.keyboard.type("alp")
    expect(tab.holder("beta")).to_have_count(0)
    for key in ("Tab", "Tab", "Enter"):
        tab.page.keyboard.press(key)
    expect(tab.holder("alpha")).to_contain_text("is held by")
    for key in ("Tab", "Space"):
        tab.page.keyboard.press(key)
    expect(tab.panel).to_contain_text("Freed 8.0 MiB")
    assert tab.value("['alpha' in globals(), 'beta' in globals()]") == [False, True]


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
