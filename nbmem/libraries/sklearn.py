"""scikit-learn's trees, which keep their nodes in C. Its other estimators keep NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbmem.heap import Allocation, Extent, Reader, safe_access
from nbmem.libraries import Library, derives_from
from nbmem.libraries import numpy as arrays


class ScikitLearn(Library):
    module = "sklearn.tree._tree"

    def reader_for(self, cls: type) -> Reader | None:
        return TreeReader() if derives_from(cls, self.module, "Tree") else None


class TreeReader(Reader):
    has_allocations, effort = True, 2

    def allocations(self, obj: Any) -> Iterator[Allocation]:
        state = safe_access.loaded(ScikitLearn.module, "Tree").__getstate__(obj)  # Its arrays are views.
        for array in (state["nodes"], state["values"]):
            if array.nbytes:
                yield Allocation.at("trees", Extent("cpu", arrays.start_of(array), array.nbytes, own=True))
