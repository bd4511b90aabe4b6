"""VS Code's hidden code, JupyterLab's subshells, and Colab's displays. None of these programs runs here."""

import pytest

from support import needs_linux
from support.kernel import MIB, TIMEOUT
from support.limits import LIGHT, LimitedKernel
from support.vscode import run_hidden

pytestmark = needs_linux
START = "import threading, time, nbmem, numpy as np"


@pytest.fixture
def kernel():
    with LimitedKernel(*LIGHT) as started:
        started.run(START)
        yield started


def recorded(kernel):
    return kernel.value("[each.source for each in nbmem.cells()]")


def test_hidden_code_is_no_cell(kernel):
    run_hidden(kernel, "%load_ext nbmem")
    kernel.cells("%memtrack on", "data = np.ones(2**21)")
    assert run_hidden(kernel, "copy = data.copy()") == []
    run_hidden(kernel, "%%capture\n%memguard 1GiB --hard")
    limits = "import resource; assert resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY"
    run_hidden(kernel, limits)
    kernel.run(limits, raises=True)
    assert recorded(kernel) == ["%memtrack on", "data = np.ones(2**21)", limits[:60]]
    assert {each["name"] for each in kernel.report()["holders"]} == {"data", "copy"}
    assert "kept" in str(run_hidden(kernel, "%%memtrack\nkept = data.copy()"))


def test_hidden_code_wakes_nothing(notebook):
    notebook.cells("weights = mib(8)", "%mempark weights --disk")
    run_hidden(notebook, "print(type(weights))")
    assert [each["parked"] for each in notebook.report()["holders"]] == ["disk"]


class Subshell:
    def __init__(self, kernel):
        self._client = client = kernel.client
        if "kernel subshells" not in client.kernel_info(reply=True)["content"].get("supported_features", ()):
            pytest.skip("subshells need ipykernel 7")
        client.control_channel.send(client.session.msg("create_subshell_request", {}))
        self._id = client.get_control_msg(timeout=TIMEOUT)["content"]["subshell_id"]

    def send(self, code):
        request = self._client.session.msg("execute_request", {"code": code, "silent": False})
        request["header"]["subshell_id"] = self._id
        self._client.shell_channel.send(request)
        return request["header"]["msg_id"]


def printed_for(request, messages):
    own = (each["content"] for each in messages if each["parent_header"].get("msg_id") == request)
    return "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in own)


# It is still inside nbmem when the cell starts to grow.
SLOW_REPORT = "with nbmem.session.session.snapshot(): print('inside'); go.set(); done.wait()"


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (["%memguard on\n%memguard {limit}", "%%memtrack\nextra = np.ones(2**21)", "go.set()"], "extra"),
        (["pass", SLOW_REPORT], "inside"),
    ],
    ids=["cells", "a report"],
)
def test_a_subshell_leaves_the_running_cell_guarded_and_recorded(kernel, codes, expected):
    subshell, messages, requests = Subshell(kernel), [], []
    kernel.run("%load_ext nbmem\ngo, done, rows = threading.Event(), threading.Event(), []")
    limit = kernel.limit(300)

    def listen(message):
        messages.append(message)
        if message["content"].get("text", "").startswith("started"):
            requests.extend(subshell.send(code.format(limit=limit)) for code in codes)

    kernel.listener = listen
    first = "print('started', flush=True); go.wait()"
    growing = "try:\n  while True: rows.append(np.ones(2**17)); time.sleep(0.004)\nfinally: done.set()"
    outcome = kernel.run(f"{first}\n{growing}", raises=True)
    assert outcome.error.startswith("MemoryGuardError") and "rows is growing" in outcome.error
    assert "nbmem: RAM is at" in outcome.text
    cell = kernel.value("[(each.source, each.cell, each.failed) for each in nbmem.cells()][-1]")
    number = next(each["content"]["execution_count"] for each in messages if "code" in each["content"])
    assert cell == [first, number, True]
    in_subshell = printed_for(requests[1], messages)
    assert expected in in_subshell and "nbmem could not" not in in_subshell


# A stand-in with the names and shapes of two of Colab's modules, each of which keeps one frame for a button.
STAND_IN = """
import types, pandas as pd

def install():
    names = "", "._interactive_table_hint_button", "._quickchart_hint_button"
    _, tables, charts = modules = [types.ModuleType("google.colab" + name) for name in names]
    sys.modules.update({module.__name__: module for module in modules})
    tables._last_noninteractive_df = {}
    charts._df_cache = types.SimpleNamespace(_last_noninteractive_df={})
    exec('''
def html(frame):
    for cache, kept in zip(caches(), (frame.copy(deep=False), frame)):
        cache.clear()
        cache[f"df-{id(frame)}"] = kept
    return "<table></table>"

def caches():
    return _last_noninteractive_df, charts._df_cache._last_noninteractive_df
''', vars(tables))
    tables.charts = charts
    get_ipython().display_formatter.formatters["text/html"].for_type(pd.DataFrame, tables.html)

install()
"""
CACHES = "sys.modules['google.colab._interactive_table_hint_button'].caches()"


@pytest.fixture
def colab(notebook):
    notebook.run(STAND_IN)
    yield notebook
    notebook.run("""
        get_ipython().display_formatter.formatters['text/html'].pop(pd.DataFrame)
        for name in [name for name in sys.modules if name.startswith('google.colab')]: del sys.modules[name]
    """)


# `df[:5]` is a view, as `df.head()` is before pandas 3.
@pytest.mark.parametrize(
    ("shown", "way"), [("df[:5]", "%memclean"), ("display(df)", "%memclean"), ("display(df)", "its fix")]
)
def test_a_displayed_frame_is_output_history_and_a_cleanup_frees_it(colab, shown, way):
    colab.cells("df = pd.DataFrame({'a': np.ones(2**22)})", shown)
    assert colab.accusations() == []
    colab.run("del df")
    (finding,) = colab.accusations()
    assert (finding["kind"], finding["safe"]) == ("output-history", True)
    assert finding["bytes"] == pytest.approx(32 * MIB, rel=0.01)
    assert "_last_noninteractive_df" in finding["summary"]
    before = colab.value("in_use()")
    colab.run(finding["fix"] if way == "its fix" else way)
    assert before - colab.value("in_use()") == pytest.approx(32 * MIB, rel=0.1)
    assert colab.value(f"list({CACHES})") == [{}, {}]
    assert colab.accusations() == []
    if way == "%memclean":
        colab.run("%memundo")
        assert colab.value(f"[frame.a.iloc[0] for cache in {CACHES} for frame in cache.values()]") == [1, 1]
