"""How near RAM is to each line at which it runs out. Page cache and file-backed pages do not count."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nbmem import lazy
from nbmem.meters import cgroup, host, quick

if TYPE_CHECKING:
    import psutil
else:
    psutil = lazy.Module("psutil")

CHOSEN = "the limit set with %memguard"


class Line(NamedTuple):
    name: str
    used: int
    limit: int
    kills: bool = True

    @property
    def room(self) -> int:
        return self.limit - self.used


def nearest_that_kills(lines: Iterable[Line]) -> Line:
    """`lines` come nearest first, and always include the machine's."""
    return next(line for line in lines if line.kills)


class Pressure:
    def __init__(self, root: Path = Path("/")) -> None:
        """`root` is for tests."""
        self._groups, self._meminfo = cgroup.limited_groups(root), root / "proc/meminfo"

    def lines(self, own: int, chosen: int | None) -> list[Line]:
        """`own` is what this process and its workers use, and `chosen` the line that the user set for it."""
        available, total, free_swap, swap = _machine(self._meminfo)
        found = [Line("this machine's memory", total + swap - available - free_swap, total + swap)]
        for group in self._groups:
            if figures := group.usage_and_limit(free_swap):
                found.append(Line("the container's limit", *figures))
        if chosen:
            found.append(Line(CHOSEN, own, chosen))
        if advised := host.advised_limit():
            found.append(Line("MEM_LIMIT", own, advised, kills=False))
        return sorted(found, key=lambda line: line.room)

    def kills_so_far(self) -> dict[str, int]:
        """How many processes the kernel has killed for memory, in each cgroup that has a limit."""
        return {str(group.folder): group.kills() for group in self._groups}


def _machine(meminfo: Path) -> tuple[int, int, int, int]:
    available, total, free_swap, swap = quick.figures(
        quick.read(meminfo), "MemAvailable", "MemTotal", "SwapFree", "SwapTotal"
    )
    if available is not None and total is not None:
        return available, total, free_swap or 0, swap or 0
    # macOS and Windows add swap as it is needed, so what they have now is no line. Allow as much as RAM.
    memory, swapped = psutil.virtual_memory(), psutil.swap_memory()
    return memory.available, memory.total, swapped.free + memory.total, swapped.total + memory.total
