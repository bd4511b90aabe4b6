"""earlyoom and systemd-oomd, which kill a process before Linux would: once both RAM and swap are low."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nbmem.devices.host.systems.base import Machine
from nbmem.devices.host.systems.proc_files import read_small_file
from nbmem.wording import KIB

_DEFAULT_SHARE = 0.1  # Both act when this much is left.
_OOMD_FOLDERS = "usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd"  # The last one wins.
_OOMD_SETTING = re.compile(rb"^\s*SwapUsedLimit\s*=\s*(\d+(?:\.\d+)?)%", re.MULTILINE)


class Reserve(NamedTuple):
    """How much a daemon keeps free: a share of the whole, but at most so many bytes."""

    share: float
    most: float = math.inf

    def of(self, whole: int) -> int:
        return int(min(self.share * whole, self.most))


class Daemon(NamedTuple):
    name: str
    ram: Reserve
    swap: Reserve
    needs_swap: bool

    def room(self, machine: Machine) -> int | None:
        """How much more can be used before it kills. None if it never does on this machine."""
        swap = machine.limit - machine.total
        if self.needs_swap and not swap:
            return None
        in_ram = machine.available - self.ram.of(machine.total)
        return max(0, in_ram) + max(0, machine.free_swap - self.swap.of(swap))


def running(root: Path) -> Iterator[Daemon]:
    """Those that this process can see, which in a container is none. `root` is for tests."""
    with contextlib.suppress(OSError):
        for pid in filter(str.isdigit, os.listdir(root / "proc")):
            name = read_small_file(f"{root}/proc/{pid}/comm").strip()
            if name == b"earlyoom":
                line = read_small_file(root / "proc" / pid / "cmdline").replace(b"\0", b" ")
                if b" --dryrun" not in line:
                    yield Daemon("earlyoom", _earlyooms(line, b"m"), _earlyooms(line, b"s"), needs_swap=False)
            elif name == b"systemd-oomd":
                reserve = _oomds(root)
                yield Daemon("systemd-oomd", reserve, reserve, needs_swap=True)


def _earlyooms(line: bytes, letter: bytes) -> Reserve:
    """The option in lower case is a percentage, and in upper case a size. Of the two, the lower counts."""
    percent, kib = (re.findall(rb" -%s *(\d+(?:\.\d+)?)" % each, line) for each in (letter, letter.upper()))
    if not (percent or kib):
        return Reserve(_DEFAULT_SHARE)
    return Reserve(float(percent[-1]) / 100 if percent else 1, float(kib[-1]) * KIB if kib else math.inf)


def _oomds(root: Path) -> Reserve:
    folders = [root / folder for folder in _OOMD_FOLDERS]
    drop_ins = {path.name: path for folder in folders for path in folder.glob("oomd.conf.d/*.conf")}
    files = [*(folder / "oomd.conf" for folder in folders), *(drop_ins[name] for name in sorted(drop_ins))]
    percents = _OOMD_SETTING.findall(b"\n".join(map(read_small_file, files)))
    return Reserve(1 - float(percents[-1]) / 100 if percents else _DEFAULT_SHARE)
