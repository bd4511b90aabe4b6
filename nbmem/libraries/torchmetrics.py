"""torchmetrics, many of whose metrics keep every prediction until they are reset."""

from __future__ import annotations

from typing import Any

from nbmem.heap.safe_access import is_instance
from nbmem.libraries import Library


class TorchMetrics(Library):
    module = "torchmetrics"

    def emptying_method(self, obj: Any) -> str | None:
        return "reset" if is_instance(obj, self.module, "Metric") else None
