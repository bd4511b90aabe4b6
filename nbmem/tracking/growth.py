"""How much more memory is in use than at the last reading, on all devices together."""

from __future__ import annotations

from nbmem.meters import cuda, host, malloc


class GrowthMeter:
    """In RAM it goes by malloc's own count. When that is slow to get, the resident size has to do."""

    def __init__(self) -> None:
        self._on_gpus, self._resident, self._in_malloc = self._read(0)

    def since_last(self, cell_seconds: float) -> int:
        on_gpus, resident, in_malloc = self._on_gpus, self._resident, self._in_malloc
        self._on_gpus, self._resident, self._in_malloc = self._read(cell_seconds)
        in_ram = self._in_malloc - in_malloc if self._in_malloc and in_malloc else self._resident - resident
        return in_ram + self._on_gpus - on_gpus

    @staticmethod
    def _read(cell_seconds: float) -> tuple[int, int, int | None]:
        on_gpus = sum(each.allocated for each in cuda.counters().values())
        return on_gpus, host.resident(), malloc.in_use() if malloc.is_quick_after(cell_seconds) else None
