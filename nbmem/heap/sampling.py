"""Estimates the plain data under a node: the numbers, text and small containers that a walk leaves out.

An object with three references counts a third for each, so the estimates of all its holders add up to its
size. Where it matters who those holders are, `Sampler.search` finds them.
"""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from operator import not_
from typing import Any, NamedTuple

from nbmem.heap import Unwalked, checkpoint, safe_access
from nbmem.heap.walk import CONTAINER_TYPES, Walk

SHORT = 32  # The parts of an object this short, such as its attributes, differ too much to be sampled.
_PARTS_PER_ITEM = 24  # About this many objects are looked at inside each sampled item.
_DEEPEST = 12
_COMMON = 64  # An object with more references is a constant, such as a key, and its holders do not matter.
_CHUNK = 4096
_ALIGNMENT = 16
_POINTER = 8
_GC_HEADER = sys.getsizeof([]) - [].__sizeof__()
_CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_SIZED_BASES = (str, bytes, int, *_CONTAINERS)
_NOT_DATA = (*safe_access.CODE_TYPES, types.FrameType, types.CodeType, types.MethodType, Unwalked)
_OWN_REFERENCES = max(map(sys.getrefcount, [object()])) - 1  # what `map` adds to the count


class Shared(NamedTuple):
    """A sampled object that has several holders."""

    key: int  # its id
    references: int
    nbytes: float  # one holder's part of it and of its contents, scaled up from the sample


@dataclass(slots=True)
class Estimate:
    """There is one for each node, and RAM may be nearly full, so it is kept small."""

    nbytes: float = 0  # what only this node holds, itself included
    shared: tuple[Shared, ...] = ()
    has_buffers: bool = False  # A sample met a tensor or the like, which is not counted here.
    classes: tuple[type, ...] = ()  # those in the sample that are not built in

    @property
    def total(self) -> float:
        return self.nbytes + sum(each.nbytes for each in self.shared) if self.shared else self.nbytes

    @property
    def in_shared(self) -> float:
        """The whole size of the objects that it shares."""
        return sum(each.nbytes * each.references for each in self.shared)


def container_base(cls: type) -> Any:
    """The built-in container that `cls` is or derives from, or None."""
    return next((base for base in _CONTAINERS if issubclass(cls, base)), None)


def size_function(cls: type) -> Callable[[Any], int]:
    """What gives the bytes of one instance without its contents. A class's own `__sizeof__` is never run."""
    if not safe_access.is_heap_type(cls) and any(issubclass(cls, base) for base in _SIZED_BASES):
        return sys.getsizeof
    is_collected = safe_access.class_flags(cls) & safe_access.COLLECTED_TYPE
    header = _GC_HEADER if is_collected else 0
    if base := next((each for each in _SIZED_BASES if issubclass(cls, each)), None):
        return lambda obj: base.__sizeof__(obj) + header
    fixed: int = vars(type)["__basicsize__"].__get__(cls) + header
    if sys.version_info >= (3, 11) and is_collected and vars(type)["__dictoffset__"].__get__(cls):
        # Python keeps an instance's attributes in an array beside it. Before 3.11 they are in its dict.
        return lambda obj: fixed + _POINTER * (len(gc.get_referents(obj)) + 4)
    return lambda obj: fixed


class _Class(NamedTuple):
    size_of: Callable[[Any], int] | None  # None if its instances are not plain data
    base: Any  # see `container_base`
    has_parts: bool
    has_reader: bool


class Sampler:
    """It looks at up to `sample_size` items of each long container, and always at the same ones."""

    def __init__(self, walk: Walk, sample_size: int) -> None:
        self._walk, self.sample_size = walk, sample_size
        self._classes: dict[int, _Class] = {}
        self._random, self._is_seeded = random.Random(), False
        self._estimate, self._shared, self._met = Estimate(), list[Shared](), dict[int, type]()

    def lengths(self) -> list[int]:
        """How many items each node has, if it is a container or an object array."""
        objects = self._walk.objects
        keys = list(map(id, map(type, objects)))
        classes = dict(zip(keys, map(type, objects), strict=True))
        bases = {key: base for key, cls in classes.items() if (base := self._class(cls).base)}
        found = [
            bases[key].__len__(obj) if key in bases else 0 for key, obj in zip(keys, objects, strict=True)
        ]
        for node, reader in self._walk.readers.items():
            found[node] = 0 if (items := reader.items(objects[node])) is None else len(items)
        return found

    def measure(self, node: int, length: int, kids_with_buffers: int) -> Estimate:
        """The objects that only keep track of buffers are not counted, so that a model's size stays exact."""
        self._estimate, self._is_seeded = Estimate(), False
        most = self.sample_size if length > SHORT else SHORT
        obj, reader = self._walk.objects[node], self._walk.readers.get(node)
        if reader:
            parts, scale = self._from_sequence(reader.items(obj), most)
            self._estimate.nbytes = self._contents(parts, scale, 0, _PARTS_PER_ITEM)[0]
        elif kids_with_buffers and length <= SHORT:
            # A model has thousands of these, and what they hold beside nodes is nearly all constants.
            index = self._walk.index
            parts = [
                each
                for each in gc.get_referents(obj)
                if sys.getrefcount(each) < _COMMON
                and id(each) not in index
                and (id(type(each)) not in CONTAINER_TYPES or each)
            ]
            self._estimate.nbytes = self._contents(parts, 1, 0, _PARTS_PER_ITEM)[0] if parts else 0
        elif size_of := self._class(type(obj)).size_of:
            parts, scale = self._sample(obj, most)
            inside, with_buffers = self._contents(parts, scale, 0, _PARTS_PER_ITEM)
            share = max(with_buffers * scale, kids_with_buffers) / (length if length > SHORT else 1)
            self._estimate.nbytes = inside + size_of(obj) * max(0, 1 - share)
        self._estimate.shared, self._estimate.classes = tuple(self._shared), tuple(self._met.values())
        self._shared, self._met = [], {}
        return self._estimate

    def _contents(
        self, parts: list[Any], weight: float, depth: int, budget: int, sharers: int = 1
    ) -> tuple[float, int]:
        """The unshared bytes in `parts`, each of which stands for `weight`, and how many have buffers.

        `sharers` is the product of the reference counts on the way here, which stops it circling in a cycle.
        """
        index, boundaries, estimate = self._walk.index, self._walk.boundaries, self._estimate
        counts, keys = list(map(sys.getrefcount, parts)), list(map(id, parts))
        repeats = Counter(keys) if len(set(keys)) < len(keys) else None
        total, with_buffers = 0.0, 0
        for part, key, count in zip(parts, keys, counts, strict=True):
            if key in index or key in boundaries:
                continue
            size_of, base, has_parts, has_reader = self._classes.get(id(type(part))) or self._class(
                type(part)
            )
            if size_of is None:
                with_buffers += has_reader
                estimate.has_buffers |= has_reader
                continue
            references = max(1, count - _OWN_REFERENCES - (repeats[key] if repeats else 1))
            share = weight / references
            nbytes = share * (-(-size_of(part) // _ALIGNMENT) * _ALIGNMENT)
            if not base and id(type(part)) not in safe_access.ATOM_IDS:
                self._met[id(type(part))] = type(part)
            if has_parts and depth < _DEEPEST and sharers <= _COMMON:
                inner, scale = self._sample(part, max(2, budget))
                each = budget // max(1, len(inner))
                inside, found = self._contents(inner, share * scale, depth + 1, each, sharers * references)
                nbytes, with_buffers = inside + (0 if found else nbytes), with_buffers + bool(found)
            if 1 < references <= _COMMON:
                self._shared.append(Shared(key, references, nbytes))
            else:
                total += nbytes
        return total, with_buffers

    def _sample(self, obj: Any, most: int) -> tuple[list[Any], float]:
        """Some of the objects that `obj` holds, and how many each of them stands for."""
        base = self._class(type(obj)).base
        if base is None:
            return gc.get_referents(obj), 1
        if type(obj) is list or type(obj) is tuple:
            return self._from_sequence(obj, most)
        length = base.__len__(obj)
        step = max(1, length // most)
        start = self._generator().randrange(step) if step > 1 else 0
        parts = []
        with contextlib.suppress(RuntimeError):  # Another thread may change it before the first item.
            parts = list(islice(base.__iter__(obj), start, None, step))
            scale = length / max(1, len(parts))
            if base is dict:  # The collector does not list keys that are strings.
                parts += islice(dict.values(obj), start, None, step)
        return parts, scale if parts else 1

    def _from_sequence(self, items: Sequence[Any] | None, most: int) -> tuple[list[Any], float]:
        if items is None or (length := len(items)) <= most:
            return [] if items is None else list(items), 1
        # Even steps could fall in with a pattern in the data.
        step, draw = length / most, self._generator().random
        try:
            return [items[int((n + draw()) * step)] for n in range(most)], step
        except IndexError:  # Another thread has shortened it.
            return [], 1

    def _generator(self) -> random.Random:
        if not self._is_seeded:  # Seeding takes longer than measuring most nodes does.
            self._random.seed(0)
            self._is_seeded = True
        return self._random

    def _class(self, cls: type) -> _Class:
        if (found := self._classes.get(id(cls))) is None:
            has_reader = self._walk.reader_of(cls) is not None
            size_of = None if has_reader or issubclass(cls, _NOT_DATA) else size_function(cls)
            has_parts = bool(size_of and safe_access.class_flags(cls) & safe_access.COLLECTED_TYPE)
            found = self._classes[id(cls)] = _Class(size_of, container_base(cls), has_parts, has_reader)
        return found

    def search(self, node: int, wanted: Collection[int]) -> Iterator[list[int]]:
        """For each chunk of the node's plain data, the ids in `wanted`, once for each reference."""
        obj, reader = self._walk.objects[node], self._walk.readers.get(node)
        items = reader.items(obj) if reader else self._parts([obj])
        waiting = [] if items is None else [(iter(items), 0)]
        while waiting:
            checkpoint()
            items_left, depth = waiting[-1]
            try:
                chunk = list(islice(items_left, _CHUNK))
            except RuntimeError:  # Another thread has changed a dict or a set.
                chunk = []
            if len(chunk) < _CHUNK:
                waiting.pop()
            yield list(filter(wanted.__contains__, map(id, chunk)))
            classes = dict(zip(map(id, map(type, chunk)), map(type, chunk), strict=True))
            inner = {key for key, cls in classes.items() if self._class(cls).has_parts}
            if inner and depth < _DEEPEST // 2:
                chunk = list(compress(chunk, map(inner.__contains__, map(id, map(type, chunk)))))
                by_id = dict(zip(map(id, chunk), chunk, strict=True))
                for stops in (self._walk.index, self._walk.boundaries):
                    by_id = dict(compress(by_id.items(), map(not_, map(stops.__contains__, by_id))))
                waiting.append((self._parts(list(by_id.values())), depth + 1))

    @staticmethod
    def _parts(objects: list[Any]) -> Iterator[Any]:
        """All that the objects hold. Lists and dicts are not copied, since they can be huge."""
        classes = list(map(id, map(type, objects)))
        lists, dicts = (list(compress(objects, map(id(cls).__eq__, classes))) for cls in (list, dict))
        others = compress(objects, map(not_, map({id(list), id(dict)}.__contains__, classes)))
        return chain.from_iterable(
            chain(lists, dicts, map(dict.values, dicts), map(gc.get_referents, others))
        )
