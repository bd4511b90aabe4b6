"""The limits at which RAM runs out: the machine's, a container's, and the user's own.

Page cache and the pages of files do not count against them.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from nbmem.devices.host import process
from nbmem.devices.host.process import read_small_file, sum_figures
from nbmem.devices.host.workers import Workers
from nbmem.settings import Nbmem
from nbmem.wording import MIB, parse_limit

CHOSEN = "the limit set with %memguard"
_NO_LIMIT = 2**60  # cgroup v1 writes "unlimited" as a number near 2**63.
HAS_HARD_LIMIT = sys.platform == "linux"  # Elsewhere RLIMIT_DATA does not cover `mmap`.
_LEAST_ROOM = 16 * MIB  # A hard limit leaves this much, so that a cell can still run `del`.


class Limit(NamedTuple):
    name: str
    used: int
    total: int
    kills: bool = True
    others: int = 0  # the part of `used` that is not this process or its workers

    @property
    def room(self) -> int:
        return self.total - self.used


def nearest_that_kills(limits: Iterable[Limit]) -> Limit:
    """`limits` must come nearest first, and include the machine's."""
    return next(limit for limit in limits if limit.kills)


class Ram:
    """How near this process and its workers are to each limit."""

    def __init__(self, settings: Nbmem, root: Path = Path("/")) -> None:
        """`root` is for tests."""
        self._settings, self.workers = settings, Workers()
        self._groups, self._meminfo = limited_groups(root), root / "proc/meminfo"

    def level(self, pause_factor: float) -> int:
        """What this process and its workers use. `Workers.estimate` explains the argument."""
        return process.anonymous() + self.workers.estimate(pause_factor)

    def left(self) -> int:
        """The room for nbmem's own work. A `%memguard` limit that usage is far beyond cannot be real."""
        real = (each for each in self.limits() if each.name != CHOSEN or -each.room < each.total // 4)
        return nearest_that_kills(real).room

    def limits(self, level: int | None = None) -> list[Limit]:
        """All the limits, the one with the least room first."""
        own = self.level(pause_factor=0) if level is None else level
        setting = self._settings.guard
        whole = tightest_limit() if "%" in setting else 0
        chosen = None if setting in ("on", "off") else parse_limit(setting, whole)
        available, total, free_swap, swap = process.machine_memory(self._meminfo)
        found = [Limit("this machine's memory", total + swap - available - free_swap, total + swap)]
        for group in self._groups:
            if figures := group.usage_and_limit(free_swap):
                found.append(Limit("the container's limit", *figures))
        found = [shared._replace(others=max(0, shared.used - own)) for shared in found]
        if chosen:
            found.append(Limit(CHOSEN, own, chosen))
        if advised := process.advised_limit():
            found.append(Limit("MEM_LIMIT", own, advised, kills=False))
        return sorted(found, key=lambda limit: limit.room)

    def kills_so_far(self) -> dict[str, int]:
        """How many processes Linux has killed for memory, in each cgroup that has a limit."""
        return {str(group.folder): group.kills() for group in self._groups}


def tightest_limit() -> int:
    """The lowest of physical RAM, the cgroup's limit and JupyterHub's MEM_LIMIT."""
    return min(filter(None, [psutil.virtual_memory().total, cgroup_limit(), process.advised_limit()]))


class Cgroup(NamedTuple):
    """This process's cgroup or one of its ancestors."""

    folder: Path
    is_v2: bool

    def limit(self) -> int | None:
        return self._number("memory.max" if self.is_v2 else "memory.limit_in_bytes")

    def usage_and_limit(self, free_swap: int) -> tuple[int, int] | None:
        """Linux kills a process when these two meet. They include swap, and leave out the page cache."""
        limit, usage = self.limit(), self._number("memory.current" if self.is_v2 else "memory.usage_in_bytes")
        if limit is None or usage is None:
            return None
        statistics = read_small_file(self.folder / "memory.stat")
        if self.is_v2:
            cache = sum_figures(statistics, "active_file", "inactive_file", "slab_reclaimable")
            swapped, most_swap = self._number("memory.swap.current") or 0, self._number("memory.swap.max")
        else:
            cache = sum_figures(statistics, "total_active_file", "total_inactive_file")
            # In practice nearly all of Linux's own memory is caches of the file system.
            cache += self._number("memory.kmem.usage_in_bytes") or 0
            swapped = sum_figures(statistics, "total_swap")
            with_swap = self._number("memory.memsw.limit_in_bytes")
            most_swap = 0 if self._number("memory.swappiness") == 0 else with_swap and with_swap - limit
        swap = swapped + free_swap if most_swap is None else min(most_swap, swapped + free_swap)
        return max(0, usage - cache) + swapped, limit + swap

    def kills(self) -> int:
        events = read_small_file(self.folder / ("memory.events" if self.is_v2 else "memory.oom_control"))
        return sum_figures(events, "oom_kill")

    def _number(self, name: str) -> int | None:
        text = read_small_file(self.folder / name).strip()  # It may say "max", and is absent at the root.
        return int(text) if text.isdigit() and int(text) < _NO_LIMIT else None


def limited_groups(root: Path = Path("/")) -> list[Cgroup]:
    """This process's cgroups that have a limit, in v1 or v2. `root` is for tests."""
    try:
        return [group for group in _groups(root) if group.limit()]
    except (OSError, ValueError, IndexError):
        return []


def cgroup_limit(root: Path = Path("/")) -> int | None:
    return min(filter(None, map(Cgroup.limit, limited_groups(root))), default=None)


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
        mounted_group, mount_point = unescape(mount[3]), root / unescape(mount[4]).lstrip("/")
        # A container often has only its own group mounted, while /proc shows the host's path to it.
        own = groups[version]
        inside = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield Cgroup(mount_point / folder, is_v2=version == "cgroup2")


def unescape(field: str) -> str:
    """Mount tables write spaces and the like as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


class HardLimit:
    """An RLIMIT_DATA, at which an allocation fails instead of getting the process killed."""

    def __init__(self) -> None:
        self._original: tuple[int, int] | None = None

    def impose(self, room: int) -> None:
        """It counts address space, which is far more than what is used, so it is set relative to now."""
        import resource

        self.lift()
        original = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = process.writable_address_space() + max(room, _LEAST_ROOM)
        if original[0] == resource.RLIM_INFINITY or wanted < original[0]:
            self._original = original
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, original[1]))

    def lift(self) -> None:
        if self._original:
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, self._original)
            self._original = None
