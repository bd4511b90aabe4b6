"""The opt-in limit that also refuses one huge allocation: RLIMIT_DATA, for as long as a cell runs."""

from __future__ import annotations

import sys

from nbmem.meters import host
from nbmem.wording import MIB

IS_AVAILABLE = sys.platform == "linux"  # elsewhere it does not cover `mmap`
_LEAST_ROOM = 16 * MIB  # so that a cell can still say `del`


class HardLimit:
    def __init__(self) -> None:
        self._original: tuple[int, int] | None = None

    def impose(self, room: int) -> None:
        """It counts address space, which is far more than what is used, so it is set relative to now."""
        import resource

        self.lift()
        original = resource.getrlimit(resource.RLIMIT_DATA)
        wanted = host.writable_address_space() + max(room, _LEAST_ROOM)
        if original[0] == resource.RLIM_INFINITY or wanted < original[0]:
            self._original = original
            resource.setrlimit(resource.RLIMIT_DATA, (wanted, original[1]))

    def lift(self) -> None:
        if self._original:
            import resource

            resource.setrlimit(resource.RLIMIT_DATA, self._original)
            self._original = None
