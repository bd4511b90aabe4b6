"""Keeps `%load_ext nbmem` quick: what recording a plain cell does not need is imported on first use."""

from __future__ import annotations

import importlib
from typing import Any


class Module:
    """Use it as `if TYPE_CHECKING: import x`, `else: x = lazy.Module("x")`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)
