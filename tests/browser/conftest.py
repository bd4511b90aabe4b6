import os
import shutil

import pytest

from support.browser import Server, Tab
from support.kernel import TIMEOUT


def unavailable(reason):
    (pytest.fail if os.environ.get("NBMEM_REQUIRE_BROWSER") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        unavailable("chromium is not on PATH")
    try:
        from playwright.sync_api import expect, sync_playwright
    except ImportError:
        unavailable("playwright is not installed")
    expect.set_options(timeout=TIMEOUT * 1000 / 3)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("jupyter"))
    yield started
    started.close()


@pytest.fixture
def open_tab(browser, server):
    context = browser.new_context(viewport={"width": 1400, "height": 1000})
    yield lambda front_end="lab": Tab(context.new_page(), server, front_end)
    context.close()
    server.end_kernels()
