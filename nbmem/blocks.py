"""The pieces that every display is made of, and how each is written as text and as static HTML.

In their text, `backticks` mark code. Untrusted notebooks lose `<style>`, SVG and `var()`, so all styles are
literal and inline. Text keeps the theme's own colour and greys are translucent, which suits light and dark.
"""

from __future__ import annotations

import functools
import platform
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from nbmem import wording

VERDICT_LABELS = {"leak": "LEAK", "suspect": "SUSPECT", "cache": "NOT A LEAK"}
_TEXT_WIDTH = 110
_TEXT_BAR_WIDTH = 40
_BACKGROUND = "rgba(128,128,128,0.15)"
_BLUE, _PALE_BLUE, _RED, _AMBER, _GREEN = "#3b82c4", "rgba(59,130,196,0.3)", "#d1412f", "#e0a020", "#2f9e78"
_GREY = "#6b7280"
_COLOURS = {
    "in use": _BLUE,
    "leaked": _RED,
    "suspect": _AMBER,
    "cached": _GREEN,
    "fragmented": "#8fcdb6",
    "workspace": "#9a7fc9",
    "unattributed": "#9aa0a6",
    "libraries": "#7d8ba3",
    "context": _GREY,
    "weights": _BLUE,
    "gradients": "#9a7fc9",
    "optimizer state": _GREEN,
    "activations": _AMBER,
    "other": "#9aa0a6",
    "workers": "#b5835a",
    "other processes": "#c97fb0",
}
_BADGES = {"leak": (_RED, "#ffffff"), "suspect": (_AMBER, "#000000"), "cache": (_GREEN, "#000000")}
_BADGE = "font-size:85%;font-weight:700;padding:1px 6px;border-radius:3px"
_LINE_STYLES = {"heading": "font-weight:600;margin:2px 0", "quiet": "opacity:0.75", "": ""}
_CODE = (
    f"font-family:monospace;font-size:95%;color:inherit;background-color:{_BACKGROUND};"
    "padding:0 3px;border-radius:3px;white-space:pre-wrap"
)


@dataclass
class Line:
    text: str
    style: str = ""  # "heading", "quiet" or none


class Part(NamedTuple):
    label: str
    nbytes: int
    kind: str  # It chooses the colour.


@dataclass
class DeviceBar:
    title: str
    parts: Sequence[Part]
    total: int  # the bar's full length


class MiniBar(NamedTuple):
    """A small bar in a table: `solid` out of 1, then paler up to `pale`."""

    solid: float
    pale: float


def mini_bars(sizes: Sequence[tuple[int, int]]) -> list[MiniBar]:
    """A bar for each (solid, pale) pair of sizes, scaled so that the longest is full."""
    longest = max(1, *(pale for _, pale in sizes))
    return [MiniBar(solid / longest, pale / longest) for solid, pale in sizes]


@dataclass
class Table:
    columns: Sequence[str]  # A title that starts with > is aligned right, and one with ` holds code.
    rows: Sequence[Sequence[str]]
    bars: Sequence[MiniBar] = ()


@dataclass
class FindingBox:
    verdict: str
    title: str
    summary: str
    paths: Sequence[str]
    advice: str
    commands: Sequence[str]
    code: str = ""  # It comes after the advice.


@dataclass
class Fold:
    """Only `line` shows until the reader opens it. Text has only the line."""

    line: Line
    inside: Sequence[Block]


Block = Line | DeviceBar | Table | FindingBox | Fold


@functools.singledispatch
def layout(result: object) -> list[Block]:
    """The blocks of a result. `render/__init__.py` has the function for each type of result."""
    raise TypeError(f"{type(result).__name__} has no layout")


def as_text(blocks: Sequence[Block]) -> str:
    # A dict key must not be able to send escape codes to the terminal.
    lines = (line for block in blocks for line in _text_lines(block))
    return "\n".join("".join(c if c.isprintable() else "?" for c in line).rstrip() for line in lines)


def _text_lines(block: Block) -> Iterator[str]:
    if isinstance(block, Line):
        yield block.text
    elif isinstance(block, Fold):
        yield block.line.text
    elif isinstance(block, DeviceBar):
        filled = -(-_TEXT_BAR_WIDTH * sum(part.nbytes for part in block.parts) // max(1, block.total))
        yield f"{block.title}  [{'#' * filled:<{_TEXT_BAR_WIDTH}}]"
        yield from _wrapped(", ".join(f"{wording.size(part.nbytes)} {part.label}" for part in block.parts))
    elif isinstance(block, Table):
        yield from _text_table(block)
    else:
        yield from _text_finding(block)


def _wrapped(text: str) -> list[str]:
    # Code stays on one line, so that it can be copied.
    unbreakable = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(unbreakable, _TEXT_WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return ["    " + line.replace("\0", " ") for line in lines]


def _text_finding(block: FindingBox) -> Iterator[str]:
    yield f"{VERDICT_LABELS[block.verdict]}  {block.title}"
    yield from _wrapped(block.summary)
    yield from (f"      {path[1:].replace('`', '', 1)}" for path in block.paths)
    yield from _wrapped(block.advice)
    yield from (f"        {line}" for line in block.code.splitlines())
    yield from (f"    {command.replace('`', '', 2)}" for command in block.commands)


def _text_table(table: Table) -> Iterator[str]:
    rows = [[title.lstrip(">`") for title in table.columns], *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, table.columns, strict=True)
        yield "  ".join(
            text.rjust(width) if title.startswith(">") else text.ljust(width) for text, width, title in cells
        )


def tag(name: str, classes: str, *content: str, **attributes: str) -> str:
    """`content` is HTML, so the caller escapes it. An attribute `aria_label` becomes `aria-label`."""
    pairs = {"class": " ".join(f"nbmem-{each}" for each in classes.split()), **attributes}
    spelled = "".join(f' {key.replace("_", "-")}="{escape(value)}"' for key, value in pairs.items() if value)
    return f"<{name}{spelled}>{''.join(content)}</{name}>"


def as_html(blocks: Sequence[Block]) -> str:
    # The classes keep MathJax away from a `$` in a name or a key.
    opening = '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5;max-width:960px">'
    return f"{opening}{''.join(map(_html_block, blocks))}</div>"


def _styled(name: str, style: str, *content: str, tooltip: str = "") -> str:
    return tag(name, "", *content, style=style, title=tooltip)


def _code(text: str) -> str:
    return _styled("code", _CODE, escape(text))


def inline(text: str, as_code: Callable[[str], str] = _code) -> str:
    """A line's text as HTML."""
    pieces = enumerate(re.split("`([^`]*)`", text))
    return "".join(
        as_code(piece) if at % 2 else escape(piece).replace("  ", "&ensp;") for at, piece in pieces
    )


def _html_block(block: Block) -> str:
    if isinstance(block, Line):
        return _styled("div", _LINE_STYLES[block.style], inline(block.text))
    if isinstance(block, Fold):
        style = f"cursor:pointer;{_LINE_STYLES[block.line.style]}"
        summary = _styled("summary", style, inline(block.line.text))
        return _styled("details", "", summary, *map(_html_block, block.inside))
    if isinstance(block, DeviceBar):
        return _html_device(block)
    return _html_table(block) if isinstance(block, Table) else _html_finding(block)


def _bar(pieces: Iterable[tuple[float, str, str]], style: str) -> str:
    """Each piece is (its share of the width, its colour, its tooltip)."""
    inner = (
        _styled("div", f"width:{100 * share:.2f}%;min-width:1px;background-color:{colour}", tooltip=tooltip)
        for share, colour, tooltip in pieces
        if share > 0
    )
    outer = f"display:flex;overflow:hidden;border-radius:3px;background-color:{_BACKGROUND};{style}"
    return _styled("div", outer, *inner)


def _html_device(block: DeviceBar) -> str:
    """A small bar against the limit, and a wide one that spreads what is used over the full width."""
    whole = max(1, sum(part.nbytes for part in block.parts))
    pieces = [(n / whole, _COLOURS[kind], f"{wording.size(n)} {label}") for label, n, kind in block.parts]
    title = [_styled("div", "", inline(block.title))]
    if block.total > whole:
        title.append(_bar([(whole / block.total, _GREY, "used")], "width:120px;height:6px;margin-left:12px"))
    entries = (_styled("span", f"color:{colour}", "&#9632; ") + escape(label) for _, colour, label in pieces)
    legend = (_styled("span", "white-space:nowrap;margin-right:12px", entry) for entry in entries)
    return _styled(
        "div",
        "margin:8px 0 4px 0",
        _styled("div", "display:flex;align-items:center", *title),
        _bar(pieces, "height:14px;margin:2px 0"),
        _styled("div", "font-size:92%", " ".join(legend)),
    )


def _html_finding(block: FindingBox) -> str:
    colour, text_colour = _BADGES[block.verdict]
    badge_style = f"background-color:{colour};color:{text_colour};{_BADGE}"
    badge = _styled("span", badge_style, VERDICT_LABELS[block.verdict])
    return _styled(
        "div",
        f"margin:10px 0;padding-left:10px;border-left:3px solid {colour}",
        _styled("div", "", badge, "&ensp;", _styled("b", "", inline(block.title))),
        _styled("div", "", inline(block.summary)),
        *(_styled("div", "opacity:0.75;margin-left:16px", inline(path)) for path in block.paths),
        _styled("div", "", inline(block.advice)),
        _styled("pre", f"{_CODE};margin:2px 0 2px 16px", escape(block.code)) if block.code else "",
        *(_styled("div", "", inline(text)) for text in block.commands),
    )


def _html_table(table: Table) -> str:
    def cell(name: str, title: str, content: str) -> str:
        align = "text-align:right;white-space:nowrap" if title.startswith(">") else "text-align:left"
        return _styled(name, f"{align};max-width:none;padding:2px 8px", content)

    def row(cells: Iterable[str]) -> str:
        return _styled("tr", f"background-color:transparent;border-bottom:1px solid {_BACKGROUND}", *cells)

    head = [cell("th", title, escape(title.lstrip(">`"))) for title in table.columns]
    body = [
        [
            cell("td", title, _code(text) if title.startswith("`") and text else escape(text))
            for title, text in zip(table.columns, texts, strict=True)
        ]
        for texts in table.rows
    ]
    if table.bars:
        head.insert(1, cell("th", "", ""))
        for cells, (solid, pale) in zip(body, table.bars, strict=True):
            bar = _bar([(solid, _BLUE, ""), (pale - solid, _PALE_BLUE, "")], "width:100px;height:8px")
            cells.insert(1, cell("td", "", bar))
    style = "margin:6px 0;border-collapse:collapse;table-layout:auto;font-size:inherit"
    return _styled("table", style, _styled("thead", "", row(head)), _styled("tbody", "", *map(row, body)))


def as_page(blocks: Sequence[Block]) -> str:
    """A whole file to attach to a bug report, with the versions in use."""
    loaded = [name for name in ("nbmem", "torch", "numpy", "IPython") if name in sys.modules]
    versions = [f"{name} {sys.modules[name].__version__}" for name in loaded]
    footer = escape(", ".join([*versions, f"Python {platform.python_version()} on {platform.system()}"]))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="color-scheme" content="light dark">'
        '<title>nbmem report</title><body style="font:14px system-ui,sans-serif;margin:24px">'
        f'{as_html(blocks)}<p style="opacity:0.75">{footer}</p></body></html>'
    )
