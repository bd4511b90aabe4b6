"""What `%%memfit` shows."""

from __future__ import annotations

from nbmem import wording
from nbmem.records import Fit
from nbmem.render.blocks import Block, DeviceBar, Line, Part, Share, Table
from nbmem.wording import device_name, size


def fit_blocks(fit: Fit) -> list[Block]:
    peak = fit.peak_for(fit.batch_size)
    parts = [Part(role.replace("_", " "), nbytes) for role, nbytes in fit.split.items() if nbytes]
    rows, shares = [], []
    for batch_size, nbytes in fit.curve:
        verdict = "fits" if batch_size < fit.batch_size else "tight" if nbytes <= fit.room else "too large"
        rows.append(
            (
                f"{batch_size:,}",
                size(nbytes),
                "the largest safe one" if batch_size == fit.batch_size else verdict,
            )
        )
        shares.append(Share(share := min(1, nbytes / max(1, fit.room)), share))
    return [
        Line(
            f"`{fit.name} = {fit.batch_size}` is the largest that safely fits {device_name(fit.device)}.",
            "heading",
        ),
        DeviceBar(f"Peak  {size(peak)}, with room for {size(fit.room)}", parts, max(peak, fit.room)),
        Table((f">{fit.name}", ">Peak", ""), rows, shares),
        *map(Line, fit.notes),
        Line(
            f"Extrapolated from trials at {wording.listing(map(str, fit.trials))}. Nothing was trained.",
            "quiet",
        ),
    ]
