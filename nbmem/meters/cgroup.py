"""The memory limit that a container or batch scheduler puts on this process (Linux only)."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nbmem.meters import quick

_NO_LIMIT = 2**60  # cgroup v1 writes "unlimited" as a number near 2**63


class Group(NamedTuple):
    """This process's cgroup or one of its ancestors."""

    folder: Path
    is_v2: bool

    def limit(self) -> int | None:
        return self._number("memory.max" if self.is_v2 else "memory.limit_in_bytes")

    def usage_and_limit(self, free_swap: int) -> tuple[int, int] | None:
        """The two figures that meet when the kernel kills: swap included, and page cache left out."""
        limit, usage = self.limit(), self._number("memory.current" if self.is_v2 else "memory.usage_in_bytes")
        if limit is None or usage is None:
            return None
        statistics = quick.read(self.folder / "memory.stat")
        if self.is_v2:
            cache = quick.total(statistics, "active_file", "inactive_file", "slab_reclaimable")
            swapped, most_swap = self._number("memory.swap.current") or 0, self._number("memory.swap.max")
        else:
            cache = quick.total(statistics, "total_active_file", "total_inactive_file")
            # In practice nearly all of the kernel's own memory is caches of the file system.
            cache += self._number("memory.kmem.usage_in_bytes") or 0
            swapped, both = quick.total(statistics, "total_swap"), self._number("memory.memsw.limit_in_bytes")
            most_swap = 0 if self._number("memory.swappiness") == 0 else both and both - limit
        swap = swapped + free_swap if most_swap is None else min(most_swap, swapped + free_swap)
        return max(0, usage - cache) + swapped, limit + swap

    def kills(self) -> int:
        events = quick.read(self.folder / ("memory.events" if self.is_v2 else "memory.oom_control"))
        return quick.total(events, "oom_kill")

    def _number(self, name: str) -> int | None:
        text = quick.read(self.folder / name).strip()  # absent at the root, or "max"
        return int(text) if text.isdigit() and int(text) < _NO_LIMIT else None


def limited_groups(root: Path = Path("/")) -> list[Group]:
    """Those that have a limit, in v1 or v2. `root` is for tests."""
    try:
        return [group for group in _groups(root) if group.limit()]
    except (OSError, ValueError, IndexError):
        return []


def limit(root: Path = Path("/")) -> int | None:
    return min(filter(None, map(Group.limit, limited_groups(root))), default=None)


def _groups(root: Path) -> Iterator[Group]:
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
        mounted_group, mount_point = unescape(mount[3]), root / unescape(mount[4]).lstrip("/")
        # A container often has only its own group mounted, while /proc shows the host's path to it.
        own = groups[version]
        inside = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield Group(mount_point / folder, is_v2=version == "cgroup2")


def unescape(field: str) -> str:
    """Mount tables write spaces and the like as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
