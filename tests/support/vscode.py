"""The messages that VS Code's Jupyter extension sends to a kernel for itself. VS Code does not run here."""

from support.kernel import TIMEOUT


def run_hidden(kernel, code):
    """Returns the outputs, which the user would never see."""
    messages = []
    reply = kernel.client.execute_interactive(
        code,
        silent=False,
        store_history=False,
        stop_on_error=False,
        allow_stdin=False,
        output_hook=messages.append,
        timeout=TIMEOUT,
    )
    assert reply["content"]["status"] == "ok", reply["content"]
    return [each["content"] for each in messages if each["msg_type"] not in ("status", "execute_input")]


def start_as_vscode(kernel, notebook):
    """It names the notebook in a variable, and other hidden code can come before that."""
    return run_hidden(kernel, "import sys as _sys") + run_hidden(kernel, f"__vsc_ipynb_file__ = {notebook!r}")
