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
_COLOURS = {
    "in use": _BLUE,
    "leaked": _RED,
    "suspect": _AMBER,
    "cached": _GREEN,
    "fragmented": "#8fcdb6",
    "cuBLAS workspace": "#9a7fc9",
    "unattributed": "#9aa0a6",
    "CUDA context": "#6b7280",
    "workers": "#b5835a",
    "other processes": "#c97fb0",
}
_BADGES = {"leak": (_RED, "#ffffff"), "suspect": (_AMBER, "#000000"), "cache": (_GREEN, "#000000")}
_LINE_STYLES = {"heading": "font-weight:600;margin:2px 0", "quiet": "opacity:0.75", "": ""}
_CODE = f"font-family:monospace;font-size:95%;color:inherit;background-color:{_TRACK};padding:0 3px;border-radius:3px;white-space:pre-wrap"


def render(blocks: Sequence[Block]) -> str:
    # The classes keep MathJax away from a `$` in a name or a key.
    opening = '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5;max-width:960px">'
    return f"{opening}{''.join(map(_block, blocks))}</div>"


def _code(text: str) -> str:
    return f'<code style="{_CODE}">{escape(text)}</code>'


def _inline(text: str) -> str:
    pieces = re.split("`([^`]*)`", text)
    marked = (
        _code(piece) if at % 2 else escape(piece).replace("  ", "&ensp;") for at, piece in enumerate(pieces)
    )
    return "".join(marked)


def _block(block: Block) -> str:
    if isinstance(block, Line):
        return f'<div style="{_LINE_STYLES[block.style]}">{_inline(block.text)}</div>'
    if isinstance(block, Fold):
        summary = f'<summary style="cursor:pointer;{_LINE_STYLES[block.line.style]}">{_inline(block.line.text)}</summary>'
        return f"<details>{summary}{''.join(map(_block, block.inside))}</details>"
    if isinstance(block, DeviceBar):
        return _device(block)
    return _table(block) if isinstance(block, Table) else _verdict(block)


def _bar(pieces: Iterable[tuple[float, str, str]], style: str) -> str:
    """Each piece is (its share of the width, its colour, its tooltip)."""
    inner = "".join(
        f'<div title="{escape(tooltip)}" style="width:{100 * share:.2f}%;min-width:1px;background-color:{colour}"></div>'
        for share, colour, tooltip in pieces
        if share > 0
    )
    return f'<div style="display:flex;overflow:hidden;border-radius:3px;background-color:{_TRACK};{style}">{inner}</div>'


def _device(block: DeviceBar) -> str:
    labels = [f"{wording.size(part.nbytes)} {part.label}" for part in block.parts]
    colours = [_COLOURS[part.label] for part in block.parts]
    whole = max(1, sum(part.nbytes for part in block.parts))
    pieces = zip((part.nbytes / whole for part in block.parts), colours, labels, strict=True)
    # The thin bar is against the limit. The thick one spreads what is used over the full width.
    fullness = (
        _bar(
            [(whole / block.total, _COLOURS["CUDA context"], "used")],
            "width:120px;height:6px;margin-left:12px",
        )
        if block.total > whole
        else ""
    )
    legend = " ".join(
        f'<span style="white-space:nowrap;margin-right:12px"><span style="color:{colour}">&#9632;</span> {escape(label)}</span>'
        for colour, label in zip(colours, labels, strict=True)
    )
    title = f'<div style="display:flex;align-items:center"><div>{_inline(block.title)}</div>{fullness}</div>'
    return f'<div style="margin:8px 0 4px 0">{title}{_bar(pieces, "height:14px;margin:2px 0")}<div style="font-size:92%">{legend}</div></div>'


def _verdict(block: Verdict) -> str:
    colour, ink = _BADGES[block.verdict]
    style = f"background-color:{colour};color:{ink};font-size:85%;font-weight:700;padding:1px 6px;border-radius:3px"
    lines = [
        f'<div><span style="{style}">{VERDICT_LABELS[block.verdict]}</span>&ensp;<b>{_inline(block.title)}</b></div>',
        f"<div>{_inline(block.summary)}</div>",
        *(f'<div style="opacity:0.75;margin-left:16px">{_inline(path)}</div>' for path in block.paths),
        *(f"<div>{_inline(text)}</div>" for text in (block.advice, block.command) if text),
    ]
    return (
        f'<div style="margin:10px 0;padding-left:10px;border-left:3px solid {colour}">{"".join(lines)}</div>'
    )


def _table(table: Table) -> str:
    def cell(tag: str, title: str, content: str) -> str:
        style = "text-align:right;white-space:nowrap" if title.startswith(">") else "text-align:left"
        return f'<{tag} style="{style};max-width:none;padding:2px 8px">{content}</{tag}>'

    def row(cells: Iterable[str]) -> str:
        return (
            f'<tr style="background-color:transparent;border-bottom:1px solid {_TRACK}">{"".join(cells)}</tr>'
        )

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
    return (
        f'<table style="{style}"><thead>{row(head)}</thead><tbody>{"".join(map(row, body))}</tbody></table>'
    )


def _share(share: Share) -> str:
    return _bar(
        [(share.solid, _BLUE, ""), (share.pale - share.solid, _PALE_BLUE, "")], "width:100px;height:8px"
    )
