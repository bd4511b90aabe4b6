"""JAX's arrays, and the jitted functions that keep the arrays which they read as globals."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from nbmem.devices import cuda
from nbmem.heap import Allocation, Extent, Reader, safe_access
from nbmem.heap.walk import Walk
from nbmem.libraries import Library, is_from


class Jax(Library):
    module = "jax._src.array"

    def reader_for(self, cls: type) -> Reader | None:
        if cls is safe_access.loaded(self.module, "ArrayImpl"):
            return JaxArrayReader()
        return JittedReader() if _is_jitted(cls) else None

    def describe(self, obj: Any) -> str | None:
        if self.length(obj) is None:
            return "jitted function" if _is_jitted(type(obj)) else None
        return f"JAX {obj.aval.dtype} array {'x'.join(map(str, obj.aval.shape))}"

    def length(self, obj: Any) -> int | None:
        return int(obj.aval.size) if type(obj) is safe_access.loaded(self.module, "ArrayImpl") else None

    def is_opaque(self, cls: type) -> bool | None:
        return False if is_from(cls, "jaxlib") else None  # The others are devices, shardings and the like.

    def can_pickle(self, obj: Any) -> bool | None:
        if _is_jitted(type(obj)):
            return False  # Its pickle has neither its code nor the arrays that it was traced with.
        return None if self.length(obj) is None else True

    def unnamed_objects(self, walk: Walk, notes: dict[str, Any]) -> Iterable[object]:
        # `jax.live_arrays` would start a backend.
        backends = safe_access.loaded("jax._src.xla_bridge", "_backends") or {}
        # A compiled program has its own array for each constant, which goes with the jitted function.
        jitted = (node for node, reader in walk.readers.items() if type(reader) is JittedReader)
        constants = (kid for node in jitted for kid in walk.kids[node] if (node, kid) in walk.hidden_edges)
        known = {each for node in constants for each in _allocations(walk.objects[node])}
        live = (array for backend in list(backends.values()) for array in backend.live_arrays())
        return [array for array in live if not known or known.isdisjoint(_allocations(array))]


def _allocations(obj: object) -> Iterable[Allocation]:
    return (
        JaxArrayReader().allocations(obj) if type(obj) is safe_access.loaded(Jax.module, "ArrayImpl") else ()
    )


def _is_jitted(cls: type) -> bool:
    return safe_access.class_name(cls) == "PjitFunction" and is_from(cls, "jaxlib")


class JaxArrayReader(Reader):
    has_allocations, effort = True, 2

    def allocations(self, obj: Any) -> Iterator[Allocation]:
        with contextlib.suppress(RuntimeError):  # It was deleted or donated, or computing it has failed.
            for shard in () if obj.is_deleted() else obj._arrays:
                device, address = shard.device, shard.unsafe_buffer_pointer()
                extent = Extent("cpu", address, shard.on_device_size_in_bytes(), own=False)
                if device.platform != "cpu":
                    name = cuda.device_name(device.platform, device.local_hardware_id)
                    extent = extent._replace(device=name, own=True, pool="JAX")
                yield from [Allocation.at("arrays", extent)] if extent.nbytes else ()

    def native_holders(self, obj: Any, hidden_edges_in: int) -> int:
        # Several of JAX's caches refer to a constant, and all of them let go with the jitted function.
        return -sys.maxsize if hidden_edges_in else 0


class JittedReader(Reader):
    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        traces = self._traces.get(id(safe_access.attribute(obj, "_fun")), ())
        return [(" -> a constant", constant) for trace in traces for constant in trace.consts]

    def is_opaque(self, obj: Any) -> bool:
        return True  # Its compiled programs have copies of the constants.

    @cached_property
    def _traces(self) -> dict[int, list[Any]]:
        """By the id of a function. The cache lists a weak reference to each function before its results."""
        cache = safe_access.loaded("jax._src.interpreters.partial_eval", "trace_to_jaxpr")
        found: dict[int, list[Any]] = defaultdict(list)
        function = 0
        for each in gc.get_referents(cache):
            if type(each) is weakref.ref:
                function = id(each())
            elif (
                type(each) is tuple
                and each
                and safe_access.is_instance(each[0], "jax._src.core", "ClosedJaxpr")
            ):
                found[function].append(each[0])
        return found
