"""The markup inside the panel's parts. The classes are styled in `ipython/panel/style.css`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from html import escape

from nbmem import wording
from nbmem.blocks import VERDICT_LABELS, Block, Line, as_html, inline, tag
from nbmem.records import Cleanup, Explanation, Finding, Holder, Moved, Undo
from nbmem.render import reports as report_layouts
from nbmem.render import runs as run_layouts
from nbmem.wording import about, by_device, device_name, gpus_first, size

NOTHING_IS_SAFE = "Nothing can be freed without your choosing it."
_CELLS = re.compile(r"(<code.*?</code>|<[^>]*>)|\b[Cc]ell \d+|\b[Cc]ells \d+(?:(?:, | and | to |-)\d+)+")


def line(text: str, classes: str = "") -> str:
    html = inline(text, lambda code: tag("code", "", escape(code)))
    return tag("div", classes, _with_cell_links(html)) if text else ""


def cell_link(cell: int | str | None) -> str:
    """The dock scrolls to the cell. Elsewhere it is plain text."""
    return tag("span", "cell", str(cell), data_cell=str(cell)) if cell else ""


def _with_cell_links(html: str) -> str:
    def link_numbers(match: re.Match[str]) -> str:
        return match[1] or re.sub(r"\d+", lambda number: cell_link(number[0]), match[0])

    return _CELLS.sub(link_numbers, html)


def heading(text: str, age: str = "") -> str:
    title = tag("span", "title", escape(text), role="heading", aria_level="2")
    return tag("div", "heading spread", title, line(age, "small age"))


def clean_up_label(frees: Mapping[str, int], safe: Iterable[Finding]) -> str:
    cached: Counter[str] = Counter()
    for each in safe:
        cached[each.device] += each.bytes * (each.verdict == "cache")
    devices, amounts = gpus_first([*frees, *+cached]), []
    for name in devices:
        figures = [size(frees[name])] if frees.get(name) else []
        figures += [f"{size(cached[name])} cache"] if cached[name] else []
        amounts.append(" + ".join(figures) + wording.where_on(name, devices))
    return f"Clean up {', '.join(amounts)}".strip()


def finding(found: Finding) -> str:
    amount = about(found._about) + by_device({found.device: found.bytes}) if found.bytes else "a bug"
    amount = f"heading for {size(found.projected)}" if found.projected else amount
    badge = tag("span", f"badge badge-{found.verdict}", VERDICT_LABELS[found.verdict])
    return tag("div", "", badge, f"<b>{escape(amount)}</b>") + line(found.summary)


def finding_details(found: Finding) -> str:
    paths = (tag("code", "path", escape(path)) for path in report_layouts.finding_paths(found))
    title = "Path and advice" if found.paths else "Advice"
    code = report_layouts.code_below(found)
    below = tag("code", "path fix", escape(code)) if code else ""
    return tag("details", "", f"<summary>{title}</summary>", *paths, line(found.advice), below)


def holder(row: Holder) -> str:
    # Names often differ only at their end, so they wrap and are never cut short.
    names = (tag("code", "name", escape(name).replace("_", "_<wbr>"), title=name) for name in row._names)
    frees = tag("span", "quiet small", "frees at least " if row.at_least else f"frees {about(row.about)}")
    meaning = "What dropping them together would free" if row._with else "What dropping it alone would free"
    amount = tag("span", "", frees, f"<b>{size(row.retained)}</b>", title=meaning)
    kinds = " + ".join(dict.fromkeys(each._type for each in (row, *row._with)))
    notes = [f"{kinds} · {device_name(row.device)}"]
    if row.parked:
        amount = tag("b", "", f"{size(sum(nbytes for _, nbytes in row._parked_sizes))} parked")
        notes = [f"{kinds} · parked {wording.listing(place for place, _ in row._parked_sizes)}"]
    if row._shared_with and not row.parked:
        shared = size(row.reachable - row.retained)
        notes.append(f"Shares {shared} with {wording.listing(row._shared_with, 3)}")
    made = f"From cell {cell_link(row.cell)}" if row.cell else "Undated"
    if row._made_in and not row.cell:
        made = _with_cell_links(f"From cells {row._made_in}")
    used = f", last used in {cell_link(row._used_in)}" if row._used_in else ""
    lines = (tag("div", "quiet small", each) for each in (*map(escape, notes), made + used))
    return tag("div", "spread", tag("span", "", " + ".join(names)), amount) + "".join(lines)


def _lines(blocks: Iterable[Block]) -> str:
    return "".join(line(block.text) for block in blocks if isinstance(block, Line))


def explanation(why: Explanation) -> str:
    return tag("div", "small", _with_cell_links(as_html(report_layouts.explanation_blocks(why))))


def notice(kind: str, label: str, *content: str) -> str:
    """`kind` is "done", "question", "waiting" or "error". `label` names the click that it answers, if any."""
    title = tag("div", "quiet small", escape(label)) if label else ""
    role = "alert" if kind == "error" else "status"
    return tag("div", f"notice notice-{kind}", title, *content, role=role)


def message(kind: str, label: str, text: str) -> str:
    return notice(kind, label, line(text))


def cleanup(label: str, result: Cleanup) -> str:
    freed = {name: nbytes for name, nbytes in result.freed.items() if nbytes > 0}
    if freed or result.steps:
        answer = run_layouts.headline(result)
    elif result.notes:
        answer = ""  # The notes say why nothing was done, which may be that an earlier click did it.
    else:
        has_returned = any(nbytes >= wording.MIB for nbytes in result.returned.values())
        answer = run_layouts.headline(result) if has_returned else "There was no cache left to give back."
    return notice(
        "done" if answer else "question",
        label,
        line(answer, "sentence"),
        *(tag("div", "small", "✓ ", escape(step)) for step in result.steps),
        _lines(run_layouts.cleanup_blocks(result)[1:]),
    )


def moved(label: str, result: Moved) -> str:
    kind = "done" if result.moved else "question"
    return notice(kind, label, line(result.summary, "sentence"), *map(line, result.notes))


def undo(label: str, result: Undo) -> str:
    return notice("done", label, _lines(run_layouts.undo_blocks(result)))
