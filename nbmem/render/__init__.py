"""Text and HTML, from records alone. `layout` says what to show; `text` and `html` say how."""

from __future__ import annotations

import sys

from nbmem.records import Result
from nbmem.render import html, layout, text


def as_text(result: Result) -> str:
    return text.render(layout.blocks(result))


def as_html(result: Result) -> str:
    return html.render(layout.blocks(result))


def show(result: Result) -> None:
    """Display it in IPython, or print it anywhere else."""
    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        from IPython.display import display

        display({"text/plain": str(result), "text/html": as_html(result)}, raw=True)
    else:
        print(result)
