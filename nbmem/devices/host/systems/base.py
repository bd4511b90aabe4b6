"""What nbmem asks of an operating system, and the answers that any Unix gives."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from nbmem.wording import KIB


class Machine(NamedTuple):
    """The whole machine's memory, in bytes."""

    available: int  # physical RAM that can be had without swapping
    total: int  # physical RAM
    room: int  # what can be had before the system kills or refuses
    limit: int  # where it does
    free_swap: int = 0


class Mapping(NamedTuple):
    """A range of addresses that shows a file, or shared memory."""

    start: int
    end: int
    is_file: bool
    is_private: bool = False  # A write makes a copy of the page in RAM, and leaves the file alone.


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def own_process() -> psutil.Process:
    return _process(os.getpid())


class System:
    """A call that the system refuses gives None or nothing. Only `resident` and `machine` must succeed."""

    name = sys.platform
    measure = "resident size"  # what the system calls `anonymous`
    has_hard_limit = False  # Only on Linux does RLIMIT_DATA cover `mmap`.
    has_memray = False
    torch_has_mimalloc = False  # Where malloc can be measured, that is found out instead.
    spare_folders: tuple[str, ...] = ("/var/tmp",)  # They are on a disk even where the temporary one is not.
    deletes_on_close = False  # A file can be marked to go when it is closed, even by a kill.

    def machine(self, meminfo: Path, own: int) -> Machine:
        """`own` is what this process and its workers use. Only Linux reads the file `meminfo`."""
        memory = psutil.virtual_memory()
        return Machine(memory.available, memory.total, memory.available, memory.total)

    # This process

    def resident(self) -> int:
        return int(own_process().memory_info().rss)

    def highest_resident(self) -> int:
        """The highest `resident` so far. It is never reset: that would change the user's `ru_maxrss`."""
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB

    def anonymous(self, pid: int | None = None) -> int | None:
        """What limits count of a process, by default this one. It is quick. None if the process has ended."""
        with contextlib.suppress(psutil.Error, OSError):
            return int(psutil.Process(pid).memory_info().rss) or None
        return None

    def swapped(self) -> int | None:
        """The part of `anonymous` that is in swap and not in `resident`."""
        return None

    def writable_address_space(self) -> int | None:
        """What has been asked for, written to or not."""
        return None

    # Its children

    def may_have_children(self) -> bool:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # This reaps no child.
        except ChildProcessError:
            return False
        except (AttributeError, OSError):  # The system has no such call.
            pass
        return True

    def newest_pid(self) -> int | None:
        """With this and `parent`, new children are found without a scan of all processes."""
        return None

    def parent(self, pid: int) -> int | None:
        """None unless `pid` is a process. It may be a thread."""
        return None

    def start_time(self, process: psutil.Process) -> float:
        """In seconds, from whatever moment makes it stay the same when the clock is set."""
        return process.create_time()

    def program(self, pid: int) -> str:
        with contextlib.suppress(psutil.Error, OSError):
            return psutil.Process(pid).name()
        return ""

    def private_and_share(self, pid: int) -> tuple[int, int] | None:
        """What a child has to itself, and its share of the pages that forks share. It may be slow."""
        nbytes = self.anonymous(pid)
        return None if nbytes is None else (nbytes, 0)

    def charged_to(self, pid: int) -> int | None:
        """What a child has to itself, with its share of all shared memory. It may be slow."""
        measured = self.private_and_share(pid)
        return None if measured is None else sum(measured)

    def charged_to_forks(self) -> int:
        """The part of this process's `anonymous` that is also in the shares of its children."""
        return 0

    # Its address space

    def mappings(self, addresses: Iterable[int]) -> list[Mapping]:
        """In address order, at least the mappings that hold one of `addresses`."""
        found: list[Mapping] = []
        for address in sorted(addresses):
            if (not found or address >= found[-1].end) and (mapping := self._mapping_at(address)):
                found.append(mapping)
        return found

    def _mapping_at(self, address: int) -> Mapping | None:
        return None

    def written_bytes(self, address: int, nbytes: int) -> int | None:
        """How much of a privately mapped file has been written to, and so has turned into ordinary RAM.

        Fine-tuning does this to weights that were loaded from a safetensors file.
        """
        return None

    def absent_bytes(self, address: int, nbytes: int) -> int | None:
        """How much of this range is not resident: never written, given back, or in swap."""
        return None

    # Its files

    def descriptors(self) -> list[int]:
        """The numbers of its open files."""
        with contextlib.suppress(OSError):
            return list(map(int, os.listdir("/dev/fd")))
        return []

    def overwrites(self, descriptor: int) -> bool:
        """Whether one of `descriptors` is open for writing, other than at its end. It may raise OSError."""
        import fcntl

        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        return bool(flags & (os.O_WRONLY | os.O_RDWR)) and not flags & os.O_APPEND

    def path(self, descriptor: int) -> str | None:
        """The path of one of `descriptors`. It may raise OSError."""
        return None
