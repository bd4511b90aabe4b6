"""NumPy's arrays. The garbage collector neither lists them nor sees their bases."""

from __future__ import annotations

import functools
import mmap
import sys
from collections.abc import Callable, Container, Iterator
from typing import Any

from nbmem import thresholds
from nbmem.devices.host import malloc, process
from nbmem.devices.host.systems import SYSTEM
from nbmem.heap import (
    LARGE_BUFFER,
    Allocation,
    Extent,
    Reader,
    batches,
    frames,
    gc_queries,
    no_address,
    safe_access,
)
from nbmem.heap.safe_access import ATOM_IDS, has_large_text, is_instance, is_large_text
from nbmem.heap.walk import Walk
from nbmem.libraries import IN_IMPORTS, OWN_PICKLING, DataFile, Library, Recipe, matplotlib, recipe, stdlib
from nbmem.wording import MIB

_NO_ARRAYS_AT = "unexplained RAM when the last search for arrays found none"
_SAMPLE = 10_000
_MANY = 500  # With more unnamed arrays than this, a second search is quicker than walking their plots.
_LEAST_UNNAMED = MIB  # Libraries' own constant arrays add up to less than this.


class NumPy(Library):
    module = "numpy"

    def is_imported(self) -> bool:
        return array_type() is not None

    def reader_for(self, cls: type) -> Reader | None:
        return ArrayReader(can_batch=cls is array_type()) if issubclass(cls, array_type()) else None

    def describe(self, obj: Any) -> str | None:
        if not is_array(obj):
            return None
        return f"{field(obj, 'dtype').name} array {'x'.join(map(str, field(obj, 'shape')))}"

    def length(self, obj: Any) -> int | None:
        return int(field(obj, "size")) if is_array(obj) else None

    def reduce(self, obj: Any, file: DataFile, lender_of: Callable[[Any], Any]) -> Recipe | None:
        return _array_recipe(obj, file, lender_of) if is_array(obj) else None

    def unnamed_objects(self, walk: Walk, notes: dict[str, Any]) -> Iterator[object]:
        """The search is slow, so it is made only when the RAM that nothing explains has grown."""
        if walk.skipped:
            return
        in_ram = [each for each in walk.extents.values() if each.device == "cpu" and each.own]
        overhead = thresholds.MOST_OVERHEAD * sum(each.overhead for each in walk.batches.values())
        counted = overhead + sum(each.nbytes for each in in_ram if not each.about)
        unexplained = (malloc.in_use() or SYSTEM.resident()) - counted
        if _NO_ARRAYS_AT not in notes and _is_all_explained(overhead + sum(e.nbytes for e in in_ram), notes):
            notes[_NO_ARRAYS_AT] = unexplained
        searched_at = notes.get(_NO_ARRAYS_AT)
        if searched_at is not None and unexplained < searched_at + thresholds.WORTH_A_HEAP_SEARCH:
            notes[_NO_ARRAYS_AT] = min(searched_at, unexplained)
            return

        def choose(found: list[Any]) -> list[Any]:
            found = batches.not_in_batches(walk, found)
            unnamed = [array for array in found if id(array) not in walk.index]
            if sum(field(each, "nbytes") for each in unnamed if is_self_contained(each)) >= _LEAST_UNNAMED:
                return found
            # These are libraries' small constants, which one report would count and the next would not.
            return [array for array in found if id(array) in walk.index or not is_self_contained(array)]

        classes, before = safe_access.subclasses(array_type()), set(walk.extents)
        found, containers = gc_queries.untracked(classes, choose, known=walk.objects)
        if sum(id(array) not in walk.index for array in found) > _MANY and (
            axes := matplotlib.unwalked_axes(walk)
        ):
            # They are probably the parts of plots, which are batched if the walk comes to the plots first.
            del found, containers
            yield from axes
            walk.drain()
            found, containers = gc_queries.untracked(classes, choose, known=walk.objects)
        listed = {key: cls for key, cls in classes.items() if safe_access.is_heap_type(cls)}
        yield from (*found, *batches.not_in_batches(walk, containers), *gc_queries.instances(listed))
        walk.drain()
        new_bytes = sum(walk.extents[node].nbytes for node in walk.extents.keys() - before)
        notes[_NO_ARRAYS_AT] = unexplained if new_bytes < _LEAST_UNNAMED else None


def _is_all_explained(found: float, notes: dict[str, Any]) -> bool:
    """Whether what a walk has found and the imports leave too little RAM for a first search to matter."""
    # More than the usual size of imports may be a module's data, and their size is only rough.
    imports = min(notes[IN_IMPORTS], thresholds.RAM_PER_EARLIER_IMPORT * len(sys.modules))
    rest = process.anonymous() - (malloc.cached() or 0) - imports - found
    return bool(found > imports and rest < thresholds.UNSEARCHED_SHARE * found)


def array_type() -> Any:
    return safe_access.loaded("numpy", "ndarray")


def is_array(obj: object) -> bool:
    return safe_access.is_a(obj, array_type() or ())


def _is_tensor(obj: object) -> bool:
    """`tensor.numpy()` gives an array whose base is the tensor."""
    return is_instance(obj, "torch", "Tensor")


def _is_from_arrow(base: object) -> bool:
    """pandas' columns from a Parquet file are like this. If a table shares one, the address shows that."""
    return (
        frames.module_of(type(base)) == "builtins"
        and safe_access.type_name(base) == "PyCapsule"
        and "arrow::" in repr(base)
    )


def field(array: Any, name: str) -> Any:
    """An array's attribute, bypassing whatever its subclass defines."""
    return _getter(name)(array)


@functools.cache
def _getter(name: str) -> Any:
    return getattr(array_type(), name).__get__


def is_self_contained(array: Any) -> bool:
    """Whether it holds nothing but its own numbers."""
    return bool(field(array, "flags").owndata and not field(array, "dtype").hasobject)


def plain(array: Any) -> Any:
    """A view that is a bare ndarray. It keeps `array` alive, so do not store it."""
    return array_type().view(array, array_type())


def elements(array: Any) -> list[tuple[str, Any]]:
    """(step in a path, object) for the elements of an object array, apart from numbers and text."""
    if field(array, "dtype").kind != "O":
        return []
    # A column of text is judged by a sample. The search of the heap finds whatever that misses.
    sample = plain(array).flat[:: 1 + field(array, "size") // _SAMPLE].tolist()
    if ATOM_IDS.issuperset(map(id, map(type, sample))) and not has_large_text(sample):
        return []
    items = plain(array).ravel().tolist()
    step = "[{}]" if field(array, "ndim") == 1 else ".flat[{}]"
    return [
        (step.format(at), item)
        for at, item in enumerate(items)
        if id(type(item)) not in ATOM_IDS or is_large_text(item)
    ]


class ArrayReader(Reader):
    noun, effort = "arrays", 4

    def __init__(self, can_batch: bool = False) -> None:
        self.can_batch = can_batch

    def hidden_edges(self, obj: Any) -> list[tuple[str, Any]]:
        base = field(obj, "base")
        edges = elements(obj) if field(obj, "flags").owndata else []
        return edges if base is None else [(".base", base), *edges]

    def extent(self, obj: Any) -> Extent | None:
        nbytes, base = field(obj, "nbytes"), field(obj, "base")
        if not nbytes or (base is not None and (is_array(base) or _is_tensor(base))):
            return None
        if field(obj, "flags").owndata:
            return Extent("cpu", self.start(obj), nbytes, own=True)
        # Bytes and maps are freed with the array if nothing else holds them. Other bases may not be.
        control = object()
        own_references = 2 if safe_access.attribute(obj, "_mmap") is base else 1
        alone = sys.getrefcount(base) - sys.getrefcount(control) <= own_references
        certain = alone and (
            safe_access.is_exactly(base, (bytes, bytearray, mmap.mmap)) or _is_from_arrow(base)
        )
        # A broadcast or strided array spans other bytes than its `nbytes` says.
        shape, strides = field(obj, "shape"), field(obj, "strides")
        offsets = [stride * (n - 1) for n, stride in zip(shape, strides, strict=True)]
        first = self.start(obj) + sum(offset for offset in offsets if offset < 0)
        span = sum(map(abs, offsets)) + field(obj, "itemsize")
        return Extent("cpu", first, span, own=False, certain=certain)

    def items(self, obj: Any) -> Any:
        has_objects = field(obj, "dtype").kind == "O" and field(obj, "flags").owndata
        return plain(obj).ravel("K") if has_objects else None

    def shown_bytes(self, obj: Any) -> int:
        return int(field(obj, "nbytes"))

    def batchable(self, objects: list[Any], bases: Container[int] | None) -> list[Any]:
        """Those that have a few numbers of their own, or are views of another array."""
        array = array_type()
        return [
            each
            for each in objects
            if not each.dtype.hasobject
            and (
                each.flags.owndata and each.nbytes < LARGE_BUFFER
                if (base := each.base) is None
                else type(base) is array and (bases is None or id(base) in bases)
            )
        ]

    def children(self, objects: list[Any]) -> list[Any]:
        return list(map(_getter("base"), objects))

    def memory_of(self, objects: list[Any]) -> Iterator[Allocation]:
        owners = [each for each in objects if each.base is None and each.nbytes]
        if owners and (one := self.extent(middle := owners[len(owners) // 2])):
            extent = Extent("cpu", no_address(middle), sum(map(_getter("nbytes"), owners)), own=True)
            yield Allocation(self.noun, extent, len(owners), (middle, one))

    def start(self, obj: Any) -> int:
        return int(field(obj, "__array_interface__")["data"][0])


def start_of(owner: Any) -> int:
    """The address of an array, a `bytearray` or the like, or a tensor's storage."""
    if is_array(owner):
        return ArrayReader().start(owner)
    span = stdlib.writable_range(owner)
    return span.start if span else int(owner.data_ptr())


def flat_bytes(owner: Any) -> Any:
    if is_array(owner):
        return plain(owner).ravel("K").view("uint8")
    if stdlib.writable_range(owner):
        return memoryview(owner).cast("B")
    torch = sys.modules["torch"]  # Otherwise it is a tensor's storage.
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(owner).numpy()


def _array_recipe(array: Any, file: DataFile, lender_of: Callable[[Any], Any]) -> Recipe | None:
    bare = plain(array)
    variables, is_writeable = dict(safe_access.instance_vars(array)), bare.flags.writeable
    if bare.dtype.kind == "O":
        items = bare.ravel().tolist()
        return recipe(_new_objects, (type(array), bare.shape), _fill_array, (variables, is_writeable, items))
    if bare.dtype.hasobject or not bare.nbytes:
        return OWN_PICKLING
    owner = array
    while is_array(field(owner, "base")):
        owner = field(owner, "base")
    base = field(owner, "base")
    if _is_tensor(base):
        lender = sys.modules["torch"].Tensor.untyped_storage(base)
    else:
        lender = owner if base is None else lender_of(owner)
    if lender is not None and lender is not array:
        make: Any = _new_view
        source, position = lender, start_of(array) - start_of(lender)
    else:
        bare = bare if base is None else sys.modules["numpy"].ascontiguousarray(bare)
        make = _read_array
        source, position = file, file.write(bare.ctypes.data, bare.nbytes)
    arguments = (type(array), source, position, bare.shape, bare.dtype, bare.strides)
    return recipe(make, arguments, _fill_array, (variables, is_writeable, None))


def _read_array(cls: type, file: DataFile, position: int, shape: Any, dtype: Any, strides: Any) -> Any:
    array = array_type()(shape, dtype, strides=strides)
    file.read(position, array.ctypes.data, array.nbytes)
    return _as_class(cls, array)


def _as_class(cls: type, array: Any) -> Any:
    return array if cls is array_type() else array.view(cls)


def _new_objects(cls: type, shape: Any) -> Any:
    return _as_class(cls, array_type()(shape, object))


def _new_view(cls: type, owner: Any, offset: int, shape: Any, dtype: Any, strides: Any) -> Any:
    return _as_class(cls, array_type()(shape, dtype, flat_bytes(owner), offset, strides))


def _fill_array(array: Any, state: tuple[dict[str, Any], bool, list[Any] | None]) -> None:
    variables, is_writeable, items = state
    safe_access.instance_vars(array).update(variables)
    if items:
        flat = plain(array).reshape(-1)
        for position, item in enumerate(items):
            flat[position] = item
    if not is_writeable:
        array.flags.writeable = False
