"""The limits at which RAM runs out: the machine's, a daemon's, a container's, and the user's own.

Page cache and the pages of files do not count against them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from nbmem.devices.host import oom_daemons, process
from nbmem.devices.host.cgroups import Cgroups
from nbmem.devices.host.systems import SYSTEM
from nbmem.devices.host.workers import Workers
from nbmem.settings import Nbmem
from nbmem.wording import MIB, parse_limit

CHOSEN = "the limit set with %memguard"
_LEAST_ROOM = 16 * MIB  # A hard limit leaves this much, so that a cell can still run `del`.


class Limit(NamedTuple):
    name: str
    used: int
    total: int
    kills: bool = True
    others: int = 0  # the part of `used` that is not this process or its workers
    in_ram: tuple[int, int] | None = None  # `used` and `total` without swap, if they include it

    @property
    def room(self) -> int:
        return self.total - self.used

    def without_swap(self) -> Limit:
        """What a job has to fit in to run at full speed."""
        used, total = self.in_ram or (self.used, self.total)
        return self._replace(used=used, total=total, others=min(self.others, used), in_ram=None)


def nearest_that_kills(limits: Iterable[Limit]) -> Limit:
    """`limits` must come nearest first, and include the machine's."""
    return next(limit for limit in limits if limit.kills)


class Ram:
    """How near this process and its workers are to each limit."""

    def __init__(self, settings: Nbmem, root: Path = Path("/")) -> None:
        """`root` is for tests."""
        self._settings, self.workers = settings, Workers()
        self._meminfo, self._groups = root / "proc/meminfo", Cgroups(root)
        self._daemons, self._in_cgroup = list(oom_daemons.running(root)), self._groups.limit()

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
        found = [shared._replace(others=max(0, shared.used - own)) for shared in self._shared(own)]
        if chosen:
            found.append(Limit(CHOSEN, own, chosen))
        found += [Limit(name, own, size, kills=False) for name, size in _announced(self._in_cgroup).items()]
        return sorted(found, key=lambda limit: limit.room)

    def _shared(self, own: int) -> Iterator[Limit]:
        """The limits that count other processes too."""
        machine = SYSTEM.machine(self._meminfo, own)
        used, in_ram = machine.limit - machine.room, machine.total - min(machine.available, machine.room)
        yield Limit("this machine's memory", used, machine.limit, in_ram=(in_ram, machine.total))
        for daemon in self._daemons:
            if (room := daemon.room(machine)) is not None:
                most_ram = machine.total - daemon.ram.of(machine.total)
                yield Limit(f"where {daemon.name} kills", used, used + room, in_ram=(in_ram, most_ram))
        for group in self._groups.usages(machine.free_swap):
            with_swap = group.used + group.swapped, group.limit + group.most_swap
            yield Limit("the container's limit", *with_swap, in_ram=(group.used, group.limit))

    def kills_so_far(self) -> dict[str, int]:
        return self._groups.kills()


def tightest_limit() -> int:
    """The lowest of physical RAM, the cgroup's limit, and what JupyterHub or Slurm announces."""
    in_cgroup = cgroup_limit()
    return min(filter(None, [psutil.virtual_memory().total, in_cgroup, *_announced(in_cgroup).values()]))


def cgroup_limit(root: Path = Path("/")) -> int | None:
    return Cgroups(root).limit()


def _announced(in_cgroup: int | None) -> dict[str, int]:
    """The limits that environment variables tell of, by name. Whether they are enforced cannot be seen."""

    def number(name: str) -> int:
        text = os.environ.get(name, "")
        return int(text) if text.isdecimal() else 0

    found = {"MEM_LIMIT": process.advised_limit()}
    if not in_cgroup:  # Where Slurm makes a cgroup, that has the real limit.
        by_cpu = number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
        found["the Slurm job's memory"] = (number("SLURM_MEM_PER_NODE") or by_cpu) * MIB
    return {name: size for name, size in found.items() if size}


class HardLimit:
    """An RLIMIT_DATA, at which an allocation fails instead of getting the process killed."""

    def __init__(self) -> None:
        self._original: tuple[int, int] | None = None

    def impose(self, room: int) -> None:
        """It counts address space, which is far more than what is used, so it is set relative to now."""
        if not SYSTEM.has_hard_limit:  # `%memguard` refuses the option there, but a config file can set it.
            return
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
