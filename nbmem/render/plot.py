"""`%memplot`'s figure. It never goes through pyplot, so no figure stays open and the backend is untouched."""

from __future__ import annotations

import base64
import io
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from nbmem import wording
from nbmem.errors import NbmemError
from nbmem.heap import DISK
from nbmem.records import NO_NAME, Cell
from nbmem.wording import gpus_first

# Okabe and Ito's palette, which people with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442")
_UNNAMED_STYLE = {"color": "#d55e00", "hatch": "//", "label": "held by no name"}
_FONT_SIZE = 13
_SAME_LEVEL = 0.02  # A level within this share of the peak only differs from it by small things.
_MOST_GAPS = 120  # With more cells than this, bars are too thin for gaps between them.


def figure(cells: Sequence[Cell]) -> Figure:
    cells = list(cells)
    devices = gpus_first(device for cell in cells for device in cell.change)
    devices += [DISK] if any(on == DISK for cell in cells for _, on in cell._held) else []
    fig = Figure(figsize=(11, max(5.5, 3.2 * len(devices))), layout="constrained")
    all_axes = fig.subplots(len(devices), sharex=True, squeeze=False)[:, 0]
    for axes, device in zip(all_axes, devices, strict=True):
        _draw(axes, device, cells)
    all_axes[-1].set_xlabel("Cell", fontsize=_FONT_SIZE)
    all_axes[-1].xaxis.set_major_locator(MaxNLocator(25, integer=True, min_n_ticks=1))
    labels = {at: str(cell.cell or "") for at, cell in enumerate(cells)}
    all_axes[-1].xaxis.set_major_formatter(FuncFormatter(lambda at, _: labels.get(at, "")))
    return fig


def png(fig: Figure) -> str:
    image = io.BytesIO()
    fig.savefig(image, format="png", dpi=100)
    return base64.b64encode(image.getvalue()).decode()


def save(fig: Figure, path: str) -> None:
    if not os.path.splitext(path)[1]:
        raise NbmemError(f"{path} has no file type. Write {path}.png, or .pdf or .svg.")
    try:
        fig.savefig(path, dpi=200)
    except OSError as error:
        raise NbmemError(f"Cannot write {path} ({error.strerror}). Choose another place.") from None
    except ValueError:
        raise NbmemError(f"matplotlib cannot write a file like {path}. Use .png, .pdf or .svg.") from None


def _draw(axes: Any, device: str, cells: Sequence[Cell]) -> None:
    levels, peaks, are_exact = zip(*(_figures(cell, device) for cell in cells), strict=True)
    unit, unit_name = (wording.GIB, "GiB") if max(peaks) >= 2 * wording.GIB else (wording.MIB, "MiB")
    layers = _layers(device, cells, max(peaks))
    named = [sum(sizes[at] for sizes, _ in layers) for at in range(len(cells))]
    rest = [max(0, level - held) for level, held in zip(levels, named, strict=True)]
    in_ram = "Python, workers and the rest" if any(cell.workers for cell in cells) else "Python and the rest"
    label = in_ram if device == "cpu" else "the rest"
    below = [0.0] * len(cells)
    for sizes, style in [(rest, {"color": "#c4c8ce", "label": label}), *layers]:
        above = [bottom + nbytes / unit for bottom, nbytes in zip(below, sizes, strict=True)]
        _band(axes, below, above, style)
        below = above
    heights = [level / unit for level in levels]
    # A cell that only frees memory has its starting level as its peak, and gets no mark for that.
    raised = (peak if _has_raised(cell, device) else 0 for cell, peak in zip(cells, peaks, strict=True))
    _mark_peaks(axes, [peak / unit for peak in raised], heights)
    _mark_levels(axes, device, heights, below)
    top = max(range(len(cells)), key=peaks.__getitem__)
    how_high = f"{'peaked at' if are_exact[top] else 'rose to at least'} {wording.size(peaks[top])}"
    title = f"{wording.device_name(device)} {how_high}{_when(device, cells[: top + 1], levels, peaks[top])}"
    axes.set_title(
        "Parked on disk" if device == DISK else title, loc="left", fontsize=_FONT_SIZE + 3, fontweight="bold"
    )
    axes.set_ylabel(unit_name, fontsize=_FONT_SIZE)
    height = 1.06 * max(1, *below, peaks[top] / unit)
    axes.set(xlim=(-0.6, len(cells) - 0.4), ylim=(0, height), axisbelow=True)
    axes.tick_params(labelsize=_FONT_SIZE)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    handles = [*axes.lines, *reversed(axes.collections)]  # top to bottom, as they are stacked
    # The labels are set afterwards, since matplotlib would leave out a name that starts with an underscore.
    blanks = [" "] * len(handles)
    legend = axes.legend(
        handles, blanks, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=_FONT_SIZE
    )
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), usetex=False)


def _when(device: str, cells: Sequence[Cell], levels: Sequence[int], peak: int) -> str:
    """Words for the cell that raised memory to `peak`. The last of `cells` may only have started there."""
    at = len(cells) - 1
    while at > 0 and levels[at - 1] >= peak * (1 - _SAME_LEVEL):
        at -= 1
    word = "in" if _has_raised(cells[at], device) else "before"
    return f" {word} cell {cells[at].cell}" if cells[at].cell else ""


def _has_raised(cell: Cell, device: str) -> bool:
    least = min(wording.MIB, _SAME_LEVEL * cell.start.get(device, 0))
    return cell.peak.get(device, 0) > least or (device == "cpu" and cell.workers > 0)


def _figures(cell: Cell, device: str) -> tuple[int, int, bool]:
    """The level at the cell's end, its peak, and whether that peak is exact."""
    if device == "cpu" and cell._counted:
        return cell._counted
    if device == DISK:
        level = sum(nbytes for (_, on), nbytes in cell._held.items() if on == DISK)
        return level, level, True
    start = cell.start.get(device, 0)
    return (
        start + cell.change.get(device, 0),
        start + cell.peak.get(device, 0),
        device not in cell.peak_at_least,
    )


def _layers(device: str, cells: Sequence[Cell], peak: int) -> list[tuple[list[int], dict[str, str]]]:
    """The sizes and the style of each name that ever held 0.5% of the peak, in order of appearance."""
    largest: Counter[str] = Counter()
    for cell in cells:
        sizes = {name: n for (name, on), n in cell._held.items() if on == device and n * 200 > peak}
        largest |= Counter(sizes)
    has_unnamed = largest.pop(NO_NAME, 0)
    chosen = dict(largest.most_common(len(_COLOURS)))
    names = (name for name in largest if name in chosen)
    styles = {name: {"color": colour, "label": name} for name, colour in zip(names, _COLOURS, strict=False)}
    styles |= {NO_NAME: _UNNAMED_STYLE} if has_unnamed else {}
    return [([cell._held.get((name, device), 0) for cell in cells], style) for name, style in styles.items()]


def _band(axes: Any, below: list[float], above: list[float], style: dict[str, str]) -> None:
    """All of a layer's bars as one shape: thousands of separate bars take minutes to draw."""
    half = 0.4 if len(below) <= _MOST_GAPS else 0.5
    xs = [at + offset for at in range(len(below)) for offset in (-half, half, half)]
    axes.fill_between(
        xs,
        [bottom for bottom in below for _ in range(3)],
        [top for top in above for _ in range(3)],
        where=[True, True, False] * len(below) if half < 0.5 else None,
        facecolor=style["color"],
        edgecolor="white",
        linewidth=0,
        hatch=style.get("hatch"),
        label=style["label"],
    )


def _mark_levels(axes: Any, device: str, levels: list[float], tops: list[float]) -> None:
    """Draw the level across each bar whose names add up to more, and say why they do."""
    taller = [at for at, top in enumerate(tops) if top > 1.001 * levels[at]]
    xs = [x for at in taller for x in (at - 0.5, at + 0.5, at + 0.5)]
    ys = [y for at in taller for y in (levels[at], levels[at], float("nan"))]
    why = (
        "was never written, as after\nnp.empty, and takes no RAM"
        if device == "cpu"
        else "is not allocated now"
    )
    if taller:
        label = f"{wording.device_name(device)} used. The excess\n{why}"
        axes.plot(xs, ys, color=axes.xaxis.label.get_color(), linewidth=2.5, label=label)


def _mark_peaks(axes: Any, peaks: list[float], tops: list[float]) -> None:
    """Draw a line from each bar up to its cell's peak."""
    risen = [at for at, peak in enumerate(peaks) if peak - tops[at] > max(*peaks, *tops) / 100]
    xs = [x for at in risen for x in (at, at, at)]
    ys = [y for at in risen for y in (tops[at], peaks[at], float("nan"))]
    if risen:
        colour = axes.xaxis.label.get_color()  # This also suits a dark style.
        axes.plot(xs, ys, color=colour, linewidth=1, marker="v", markevery=(1, 3), label="peak in the cell")
