"""The memory limits of a container or a batch job, from Linux's control groups, v1 or v2."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nbmem.devices.host.systems.proc_files import read_small_file, sum_figures

_NO_LIMIT = 2**60  # cgroup v1 writes "unlimited" as a number near 2**63.


class GroupUsage(NamedTuple):
    used: int  # RAM, without the page cache
    limit: int
    swapped: int
    most_swap: int


class Cgroup(NamedTuple):
    """This process's cgroup or one of its ancestors."""

    folder: Path
    is_v2: bool
    is_own: bool

    def limit(self) -> int | None:
        """Above `memory.high` nothing is killed, but Linux slows the process almost to a stop."""
        if self.is_v2:
            return _lowest(self._number("memory.max"), self._number("memory.high"))
        return _lowest(self._number("memory.limit_in_bytes"), self._inherited("hierarchical_memory_limit"))

    def usage(self, free_swap: int) -> GroupUsage | None:
        limit, usage = self.limit(), self._number("memory.current" if self.is_v2 else "memory.usage_in_bytes")
        if limit is None or usage is None:
            return None
        statistics = read_small_file(self.folder / "memory.stat")
        if self.is_v2:
            cache = sum_figures(statistics, "active_file", "inactive_file", "slab_reclaimable")
            swapped, allowed = self._number("memory.swap.current") or 0, None
        else:
            cache = sum_figures(statistics, "total_active_file", "total_inactive_file")
            # In practice nearly all of Linux's own memory is caches of the file system.
            cache += self._number("memory.kmem.usage_in_bytes") or 0
            swapped = sum_figures(statistics, "total_swap")
            own, inherited = "memory.memsw.limit_in_bytes", "hierarchical_memsw_limit"
            with_swap = _lowest(self._number(own), self._inherited(inherited))
            allowed = 0 if self._number("memory.swappiness") == 0 else with_swap and with_swap - limit
        most_swap = swapped + free_swap if allowed is None else min(allowed, swapped + free_swap)
        return GroupUsage(max(0, usage - cache), limit, swapped, most_swap)

    def swap_left(self) -> int | None:
        """None if it has no limit on swap alone, which only v2 offers."""
        most = self._number("memory.swap.max")
        return most and max(0, most - (self._number("memory.swap.current") or 0))

    def kills(self) -> int:
        events = read_small_file(self.folder / ("memory.events" if self.is_v2 else "memory.oom_control"))
        return sum_figures(events, "oom_kill")

    def _inherited(self, name: str) -> int | None:
        """v1 tells a group the lowest limit of its ancestors, even where a container hides them."""
        found = sum_figures(read_small_file(self.folder / "memory.stat"), name) if self.is_own else 0
        return found if 0 < found < _NO_LIMIT else None

    def _number(self, name: str) -> int | None:
        text = read_small_file(self.folder / name).strip()  # It may say "max", and is absent at the root.
        return int(text) if text.isdigit() and int(text) < _NO_LIMIT else None


class Cgroups:
    """All the groups that this process is in. `root` is for tests."""

    def __init__(self, root: Path = Path("/")) -> None:
        try:
            groups = list(_groups(root))
        except (OSError, ValueError, IndexError):
            groups = []
        self._limited = [group for group in groups if group.limit()]
        self._limiting_swap = [group for group in groups if group.swap_left() is not None]
        # In v1 a kill counts only in the victim's own group, whichever group's limit caused it.
        self._counting_kills = [group for group in groups if group.is_own or group in self._limited]

    def limit(self) -> int | None:
        return _lowest(*map(Cgroup.limit, self._limited))

    def usages(self, free_swap: int) -> Iterable[GroupUsage]:
        """One for each group that limits RAM. Any of the groups can limit swap for all of them."""
        left = map(Cgroup.swap_left, self._limiting_swap if self._limited else ())
        free_swap = _lowest(free_swap, *left) or 0
        return filter(None, [group.usage(free_swap) for group in self._limited])

    def kills(self) -> dict[str, int]:
        """How many processes Linux has killed for memory, by folder."""
        return {str(group.folder): group.kills() for group in self._counting_kills}


def _lowest(*numbers: int | None) -> int | None:
    return min((each for each in numbers if each is not None), default=None)


def _groups(root: Path) -> Iterator[Cgroup]:
    groups = {}
    for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        version = system[0]
        if version not in groups or (version == "cgroup" and "memory" not in system[-1].split(",")):
            continue
        mounted_group, mount_point = _unescape(mount[3]), root / _unescape(mount[4]).lstrip("/")
        # A container often has only its own group mounted, while /proc shows the host's path to it.
        own = groups[version]
        inside = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield Cgroup(mount_point / folder, is_v2=version == "cgroup2", is_own=folder == inside)


def _unescape(field: str) -> str:
    """Mount tables write spaces and the like as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
