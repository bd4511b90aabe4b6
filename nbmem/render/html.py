"""Blocks as static HTML.

Untrusted notebooks lose `<style>`, SVG and `var()`, so all styles are literal and inline. Text keeps the
theme's own colour, and greys are translucent, so the same markup suits light and dark themes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from html import escape

from nbmem import wording
from nbmem.render.blocks import VERDICT_LABELS, Block, DeviceBar, Fold, Line, Share, Table, Verdict

_TRACK = "rgba(128,128,128,0.15)"
_BLUE, _PALE_BLUE, _RED, _AMBER, _GREEN = "#3b82c4", "rgba(59,130,196,0.3)", "#d1412f", "#e0a020", "#2f9e78"
_GREY = "#6b7280"
_COLOURS = {
    "in use": _BLUE,
    "leaked": _RED,
    "suspect": _AMBER,
    "cached": _GREEN,
    "fragmented": "#8fcdb6",
    "cuBLAS workspace": "#9a7fc9",
    "unattributed": "#9aa0a6",
    "CUDA context": _GREY,
    "weights": _BLUE,
    "gradients": "#9a7fc9",
    "optimizer state": _GREEN,
    "activations": _AMBER,
    "other": "#9aa0a6",
    "workers": "#b5835a",
    "other processes": "#c97fb0",
}
_BADGES = {"leak": (_RED, "#ffffff"), "suspect": (_AMBER, "#000000"), "cache": (_GREEN, "#000000")}
_LINE_STYLES = {"heading": "font-weight:600;margin:2px 0", "quiet": "opacity:0.75", "": ""}
_CODE = (
    f"font-family:monospace;font-size:95%;color:inherit;background-color:{_TRACK};padding:0 "
    "3px;border-radius:3px;white-space:pre-wrap"
)


def render(blocks: Sequence[Block]) -> str:
    # The classes keep MathJax away from a `$` in a name or a key.
    opening = '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5;max-width:960px">'
    return f"{opening}{''.join(map(_block, blocks))}</div>"


def _tag(name: str, style: str, *content: str, tooltip: str = "") -> str:
    """`content` is HTML, so the caller escapes it."""
    title = f' title="{escape(tooltip)}"' if tooltip else ""
    return f'<{name} style="{style}"{title}>{"".join(content)}</{name}>'


def _code(text: str) -> str:
    return _tag("code", _CODE, escape(text))


def _inline(text: str) -> str:
    pieces = enumerate(re.split("`([^`]*)`", text))
    return "".join(_code(piece) if at % 2 else escape(piece).replace("  ", "&ensp;") for at, piece in pieces)


def _block(block: Block) -> str:
    if isinstance(block, Line):
        return _tag("div", _LINE_STYLES[block.style], _inline(block.text))
    if isinstance(block, Fold):
        summary = _tag(
            "summary", f"cursor:pointer;{_LINE_STYLES[block.line.style]}", _inline(block.line.text)
        )
        return _tag("details", "", summary, *map(_block, block.inside))
    if isinstance(block, DeviceBar):
        return _device(block)
    return _table(block) if isinstance(block, Table) else _verdict(block)


def _bar(pieces: Iterable[tuple[float, str, str]], style: str) -> str:
    """Each piece is (its share of the width, its colour, its tooltip)."""
    inner = (
        _tag("div", f"width:{100 * share:.2f}%;min-width:1px;background-color:{colour}", tooltip=tooltip)
        for share, colour, tooltip in pieces
        if share > 0
    )
    return _tag(
        "div", f"display:flex;overflow:hidden;border-radius:3px;background-color:{_TRACK};{style}", *inner
    )


def _device(block: DeviceBar) -> str:
    """A small bar against the limit, and a wide one that spreads what is used over the full width."""
    whole = max(1, sum(part.nbytes for part in block.parts))
    pieces = [
        (nbytes / whole, _COLOURS[label], f"{wording.size(nbytes)} {label}") for label, nbytes in block.parts
    ]
    title = [_tag("div", "", _inline(block.title))]
    if block.total > whole:
        title.append(_bar([(whole / block.total, _GREY, "used")], "width:120px;height:6px;margin-left:12px"))
    legend = (
        _tag(
            "span",
            "white-space:nowrap;margin-right:12px",
            _tag("span", f"color:{colour}", "&#9632; "),
            escape(label),
        )
        for _, colour, label in pieces
    )
    return _tag(
        "div",
        "margin:8px 0 4px 0",
        _tag("div", "display:flex;align-items:center", *title),
        _bar(pieces, "height:14px;margin:2px 0"),
        _tag("div", "font-size:92%", " ".join(legend)),
    )


def _verdict(block: Verdict) -> str:
    colour, ink = _BADGES[block.verdict]
    badge = (
        f"background-color:{colour};color:{ink};font-size:85%;font-weight:700;padding:1px "
        "6px;border-radius:3px"
    )
    return _tag(
        "div",
        f"margin:10px 0;padding-left:10px;border-left:3px solid {colour}",
        _tag(
            "div",
            "",
            _tag("span", badge, VERDICT_LABELS[block.verdict]),
            "&ensp;",
            _tag("b", "", _inline(block.title)),
        ),
        _tag("div", "", _inline(block.summary)),
        *(_tag("div", "opacity:0.75;margin-left:16px", _inline(path)) for path in block.paths),
        *(_tag("div", "", _inline(text)) for text in (block.advice, block.command) if text),
    )


def _table(table: Table) -> str:
    def cell(name: str, title: str, content: str) -> str:
        align = "text-align:right;white-space:nowrap" if title.startswith(">") else "text-align:left"
        return _tag(name, f"{align};max-width:none;padding:2px 8px", content)

    def row(cells: Iterable[str]) -> str:
        return _tag("tr", f"background-color:transparent;border-bottom:1px solid {_TRACK}", *cells)

    head = [cell("th", title, escape(title.lstrip(">`"))) for title in table.columns]
    body = [
        [
            cell("td", title, _code(text) if title.startswith("`") and text else escape(text))
            for title, text in zip(table.columns, texts, strict=True)
        ]
        for texts in table.rows
    ]
    if table.shares:
        head.insert(1, cell("th", "", ""))
        for cells, share in zip(body, table.shares, strict=True):
            cells.insert(1, cell("td", "", _share(share)))
    style = "margin:6px 0;border-collapse:collapse;table-layout:auto;font-size:inherit"
    return _tag("table", style, _tag("thead", "", row(head)), _tag("tbody", "", *map(row, body)))


def _share(share: Share) -> str:
    return _bar(
        [(share.solid, _BLUE, ""), (share.pale - share.solid, _PALE_BLUE, "")], "width:100px;height:8px"
    )
