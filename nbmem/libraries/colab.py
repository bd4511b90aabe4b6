"""Google Colab keeps the last DataFrame that it displayed, for the buttons beside the table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbmem.heap import Entry, Kind, Owner, safe_access
from nbmem.heap.slots import Slot
from nbmem.libraries import Library

_CACHE = "_last_noninteractive_df"  # a dict of one item


class Colab(Library):
    module = "google.colab"

    def roots(self, shell: Any) -> Iterator[Entry]:
        """A cleanup removes the key, which the buttons expect. They would fail on None."""
        for_charts = safe_access.loaded("google.colab._quickchart_hint_button", "_df_cache")
        caches = {
            _CACHE: safe_access.loaded("google.colab._interactive_table_hint_button", _CACHE),
            f"_df_cache.{_CACHE}": safe_access.attribute(for_charts, _CACHE),
        }
        owner = None
        for path, cache in caches.items():
            for key in list(cache) if type(cache) is dict else ():
                owner = owner or Owner(Kind.OUTPUT, path)
                yield Entry(owner, path, Slot(cache, key))
