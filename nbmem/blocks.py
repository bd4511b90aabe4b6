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
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from typing import NamedTuple

from nbmem import wording

VERDICT_LABELS = {"leak": "LEAK", "suspect": "SUSPECT", "cache": "NOT A LEAK"}
OPEN_ROWS = 8  # Most tables fold their further rows.
_TEXT_WIDTH = 110
_NO_BREAK = "\0"  # It stands for a space at which text must not wrap.
_TEXT_BAR_WIDTH = 40
_OPEN_PATHS = 3  # A finding's further paths are folded.
_OPEN_BRANCHES = 8  # So are a tree's further holders.
_ROOMY_COLUMNS = 5  # A table with more only fits 600 pixels if its cells wrap sooner.
_CODE_WIDTHS = {3: 40, 4: 36, 5: 18}  # By the number of columns: so many characters of code never wrap.
_LONG_WORD = 14
_CUT_LABEL = "cut here"
_TREE_LINE = "2px solid #9aa0a6"
_COLUMN_HELP = {
    "Frees": "What dropping this holder alone would free",
    "Reaches": "All that it leads to, with what it shares with other holders",
    "Cell": "The cell that made most of it",
}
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
_LINE_STYLES = {"heading": "font-weight:600", "quiet": "opacity:0.75", "": ""}
_PAGE = "line-height:1.5;max-width:960px;overflow-wrap:break-word"
_CODE = (
    f"font-family:monospace;font-size:95%;color:inherit;background-color:{_BACKGROUND};"
    "padding:0 3px;border-radius:3px;white-space:pre-wrap"
)


@dataclass
class Line:
    text: str
    style: str = ""  # "heading", "quiet" or none
    aside: str = ""  # It follows on the same line, and is quiet.


class Part(NamedTuple):
    label: str
    nbytes: int
    kind: str  # It chooses the colour.
    meaning: str = ""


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
    folded: Collection[int] = ()  # HTML has these rows in a fold below the others. Text has all rows.
    noun: str = "more row"  # what the fold calls each of them

    def without_empty_columns(self) -> Table:
        kept = [at for at in range(len(self.columns)) if at == 0 or any(row[at] for row in self.rows)]
        rows = [[row[at] for at in kept] for row in self.rows]
        return replace(self, columns=[self.columns[at] for at in kept], rows=rows)


@dataclass
class FindingBox:
    verdict: str
    title: str
    summary: str
    paths: Sequence[str]
    advice: str
    commands: Sequence[str]
    code: str = ""  # It comes after the advice.
    is_folded: bool = False  # HTML shows only the verdict and the title, until the reader opens it.


@dataclass
class Branch:
    """A reference in a `Tree`, with those that go on from its target."""

    step: str  # a name, an attribute or a key
    target: str  # what it refers to
    is_cut: bool = False
    note: str = ""
    below: list[Branch] = field(default_factory=list)


@dataclass
class Tree:
    """The references from some holders down to one object. Its HTML wraps, however narrow its place is."""

    holders: Sequence[Branch]
    subject: str
    inside: Sequence[Branch] = ()  # They go on from the subject.


@dataclass
class Fold:
    """Only `line` shows until the reader opens it. Text cannot be opened, and has `line` and `in_text`."""

    line: Line
    inside: Sequence[Block]
    in_text: Sequence[Block] = ()


Block = Line | DeviceBar | Table | FindingBox | Tree | Fold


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
        yield f"{block.text} {block.aside}"
    elif isinstance(block, Fold):
        for each in (block.line, *block.in_text):
            yield from _text_lines(each)
    elif isinstance(block, Tree):
        yield from _text_branches(block.holders, "")
        yield from ("v", block.subject)
        yield from _text_branches(block.inside, "   ")
    elif isinstance(block, DeviceBar):
        filled = -(-_TEXT_BAR_WIDTH * sum(part.nbytes for part in block.parts) // max(1, block.total))
        yield f"{block.title}  [{'#' * filled:<{_TEXT_BAR_WIDTH}}]"
        legend = (f"{wording.size(part.nbytes)} {part.label}" for part in legend_of(block))
        yield from _wrapped(", ".join(each.replace(" ", _NO_BREAK) for each in legend))
    elif isinstance(block, Table):
        yield from _text_table(block)
    else:
        yield from _text_finding(block)


def legend_of(block: DeviceBar) -> list[Part]:
    """A part under a thousandth of the bar is not worth naming, unless it is a problem."""
    whole = sum(part.nbytes for part in block.parts)
    return [part for part in block.parts if 1000 * part.nbytes >= whole or part.kind in ("leaked", "suspect")]


def _text_branches(branches: Sequence[Branch], indent: str) -> Iterator[str]:
    """It keeps to ASCII, which every terminal can print."""
    for branch in branches:
        target = f" -> {branch.target}" if branch.target else ""
        marks = [
            *([f"<== {_CUT_LABEL}"] if branch.is_cut else []),
            *([f"({branch.note})"] if branch.note else []),
        ]
        yield "   ".join([f"{indent}+- {branch.step}{target}", *marks])
        # The outermost line goes on down to the subject.
        goes_on = not indent or branch is not branches[-1]
        yield from _text_branches(branch.below, indent + ("|  " if goes_on else "   "))


def _wrapped(text: str) -> list[str]:
    # Code stays on one line, so that it can be copied.
    unbreakable = re.sub("`[^`]*`", lambda code: code[0].replace(" ", _NO_BREAK), text)
    lines = textwrap.wrap(unbreakable, _TEXT_WIDTH - 4, break_long_words=False, break_on_hyphens=False)
    return ["    " + line.replace(_NO_BREAK, " ") for line in lines]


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
    opening = f'<div class="tex2jax_ignore mathjax_ignore" style="{_PAGE}">'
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
        return _styled("div", "", _html_line(block))
    if isinstance(block, Fold):
        return _fold(_html_line(block.line), *map(_html_block, block.inside))
    if isinstance(block, DeviceBar):
        return _html_device(block)
    if isinstance(block, Tree):
        return _html_tree(block)
    return _html_table(block) if isinstance(block, Table) else _html_finding(block)


def _html_line(line: Line) -> str:
    text = _styled("span", _LINE_STYLES[line.style], inline(line.text))
    return f"{text} {_quiet(line.aside)}" if line.aside else text


def _quiet(text: str) -> str:
    return _styled("span", _LINE_STYLES["quiet"], inline(text))


def _fold(summary: str, *content: str) -> str:
    return _styled("details", "", _styled("summary", "cursor:pointer", summary), *content)


def _first_open(items: Sequence[str], most: int, noun: str) -> str:
    """The first `most` pieces of HTML, and the others in a fold. A fold for one would save no room."""
    if len(items) <= most + 1:
        return "".join(items)
    return "".join(items[:most]) + _fold(
        _quiet(f"and {wording.count(len(items) - most, noun)}"), *items[most:]
    )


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
    pieces = [(n / whole, _COLOURS[kind], f"{wording.size(n)} {label}") for label, n, kind, _ in block.parts]
    title = [_styled("div", "", inline(block.title))]
    if block.total > whole:
        title.append(_bar([(whole / block.total, _GREY, "used")], "width:120px;height:6px;margin-left:12px"))
    legend = (
        _styled(
            "span",
            "white-space:nowrap;margin-right:12px",
            _styled("span", f"color:{_COLOURS[part.kind]}", "&#9632; "),
            escape(f"{wording.size(part.nbytes)} {part.label}"),
            tooltip=part.meaning,
        )
        for part in legend_of(block)
    )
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
    title = f"{badge}&ensp;{_styled('b', '', inline(block.title))}"
    paths = [_styled("div", "", _quiet(path)) for path in block.paths]
    body = (
        _styled("div", "", inline(block.summary)),
        _styled("div", "margin-left:16px", _first_open(paths, _OPEN_PATHS, "more path")),
        _styled("div", "", inline(block.advice)),
        _styled("pre", f"{_CODE};margin:2px 0 2px 16px", escape(block.code)) if block.code else "",
        *(_styled("div", "", inline(text)) for text in block.commands),
    )
    content = _fold(title, *body) if block.is_folded else _styled("div", "", title) + "".join(body)
    return _styled("div", f"margin:10px 0;padding-left:10px;border-left:3px solid {colour}", content)


def _html_tree(tree: Tree) -> str:
    """The lines are borders. One runs down the left side, from all the holders to an arrow at the subject."""
    holders = [_html_branch(branch, is_last=False) for branch in tree.holders]
    box = f"display:inline-block;padding:1px 8px;border:2px solid {_BLUE};border-radius:6px"
    return _styled(
        "div",
        "margin:6px 0",
        _styled("div", "margin-left:12px", _first_open(holders, _OPEN_BRANCHES, "more holder")),
        _styled("div", "width:26px;text-align:center;line-height:0.8;color:#9aa0a6", "&#9660;"),
        _styled("div", box, escape(tree.subject)),
        _styled("div", "margin-left:12px", _html_branches(tree.inside)),
    )


def _html_branches(branches: Sequence[Branch]) -> str:
    return "".join(_html_branch(branch, branch is branches[-1]) for branch in branches)


def _html_branch(branch: Branch, is_last: bool) -> str:
    words = [_code(branch.step)]
    if branch.target:
        words.append(f"&rarr;&nbsp;{escape(branch.target)}")
    if branch.is_cut:
        style = f"background-color:{_RED};color:#ffffff;white-space:nowrap;{_BADGE}"
        words.append(_styled("span", style, f"&#9986; {_CUT_LABEL}"))
    if branch.note:
        words.append(_styled("span", _LINE_STYLES["quiet"], escape(f"({branch.note})")))
    # The line passes a branch that has others after it, and ends in a corner at the last.
    down = f"border-left:{_TREE_LINE}"
    across = f"3px dashed {_RED}" if branch.is_cut else _TREE_LINE
    corner = f"width:14px;min-width:14px;height:0.8em;border-bottom:{across};{down if is_last else ''}"
    content = _styled("div", "padding:1px 0", " ".join(words))
    content += _styled("div", "margin-left:4px", _html_branches(branch.below))
    return _styled(
        "div",
        f"display:flex;{'' if is_last else down}",
        _styled("div", corner),
        _styled("div", "min-width:0;margin-left:3px", content),
    )


def _html_table(table: Table) -> str:
    shown = [at for at in range(len(table.rows)) if at not in table.folded]
    if len(table.folded) <= 1:  # A fold for one row would save no room.
        return _html_rows(table, range(len(table.rows)))
    summary = _quiet(f"and {wording.count(len(table.folded), table.noun)}")
    return _html_rows(table, shown) + _fold(summary, _html_rows(table, sorted(table.folded)))


def _html_rows(table: Table, positions: Iterable[int]) -> str:
    is_crowded = len(table.columns) > _ROOMY_COLUMNS

    def cell(name: str, title: str, content: str, tooltip: str = "") -> str:
        style = "text-align:right" if title.startswith(">") else "text-align:left"
        if title.startswith("`"):  # Long names and code give way, so that a narrow table still fits.
            characters = min(longest[title], _CODE_WIDTHS.get(len(table.columns), 12))
            style += f";word-break:break-all;min-width:{0.6 * characters:.1f}em"
        return _styled(name, f"{style};max-width:none;padding:2px 6px", content, tooltip=tooltip)

    def value(title: str, text: str) -> str:
        if title.startswith("`"):
            return _code(text) if text else ""
        if not title.startswith(">"):  # A long word, such as a class's name, may be split.
            words = text.split(" ")
            return " ".join(
                _styled("span", "word-break:break-all", escape(word))
                if len(word) > _LONG_WORD
                else escape(word)
                for word in words
            )
        # A figure stays on one line. Where room is short, its "at least" may go above it.
        before = "at least " if is_crowded and text.startswith("at least ") else ""
        return before + _styled("span", "white-space:nowrap", escape(text.removeprefix(before)))

    def row(cells: Iterable[str]) -> str:
        return _styled("tr", f"background-color:transparent;border-bottom:1px solid {_BACKGROUND}", *cells)

    longest = {
        title: max(map(len, texts)) + 2 for title, *texts in zip(table.columns, *table.rows, strict=True)
    }
    names = [title.lstrip(">`") for title in table.columns]
    head = [
        cell("th", title, escape(name), _COLUMN_HELP.get(name, "") if "Frees" in names else "")
        for title, name in zip(table.columns, names, strict=True)
    ]
    if table.bars:
        head.insert(1, cell("th", "", ""))
    body = []
    for at in positions:
        cells = [
            cell("td", title, value(title, text))
            for title, text in zip(table.columns, table.rows[at], strict=True)
        ]
        if table.bars:
            solid, pale = table.bars[at]
            bar = _bar([(solid, _BLUE, ""), (pale - solid, _PALE_BLUE, "")], "width:56px;height:8px")
            cells.insert(1, cell("td", "", bar))
        body.append(row(cells))
    style = "margin:4px 0;border-collapse:collapse;table-layout:auto;font-size:92%"
    return _styled("table", style, _styled("thead", "", row(head)), _styled("tbody", "", *body))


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
