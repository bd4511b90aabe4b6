"""The libraries that nbmem knows. To add one, write its file and list it here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from itertools import compress, count
from typing import TypeVar

from nbmem.heap import gc_queries
from nbmem.heap.walk import Walk
from nbmem.libraries import Library, stdlib
from nbmem.libraries.arrow import Arrow
from nbmem.libraries.colab import Colab
from nbmem.libraries.ipython import IPython
from nbmem.libraries.jax import Jax
from nbmem.libraries.matplotlib import Matplotlib
from nbmem.libraries.numpy import NumPy
from nbmem.libraries.pandas import Pandas
from nbmem.libraries.pillow import Pillow
from nbmem.libraries.polars import Polars
from nbmem.libraries.sklearn import ScikitLearn
from nbmem.libraries.stdlib import StandardLibrary
from nbmem.libraries.tensorflow import TensorFlow
from nbmem.libraries.torch import Torch
from nbmem.libraries.torchmetrics import TorchMetrics

LIBRARIES: list[Library] = [
    Torch(),
    TorchMetrics(),
    NumPy(),
    Pandas(),
    Arrow(),
    Polars(),
    Pillow(),
    ScikitLearn(),
    Jax(),
    TensorFlow(),
    Matplotlib(),
    IPython(),
    Colab(),
    StandardLibrary(),
]
Answer = TypeVar("Answer")


def imported() -> list[Library]:
    return [library for library in LIBRARIES if library.is_imported()]


def first(answers: Iterable[Answer | None]) -> Answer | None:
    """The answer of the first library that has one."""
    return next((answer for answer in answers if answer is not None), None)


def is_opaque(cls: type) -> bool:
    """Whether its instances may keep memory that nothing can look into, as a FAISS index does."""
    answer = first(each.is_opaque(cls) for each in imported())
    return stdlib.is_native(cls) if answer is None else answer


def opaque_nodes(walk: Walk) -> set[int]:
    """They include whatever has a measured size, which after an undo is a native object's wrapper."""
    objects, readers = walk.objects, walk.readers
    keys = list(map(id, map(type, objects)))
    classes = dict(zip(keys, map(type, objects), strict=True))
    opaque = {key for key, cls in classes.items() if is_opaque(cls)}
    found = set(compress(count(), map(opaque.__contains__, keys))) - readers.keys()
    found.update(walk.index[key] for key in walk.policy.known.keys() & walk.index.keys())
    return (
        found
        | walk.unreadable
        | {node for node, reader in readers.items() if reader.is_opaque(objects[node])}
    )


def can_pickle(obj: object) -> bool | None:
    return first(each.can_pickle(obj) for each in imported())


@contextlib.contextmanager
def reading_the_heap() -> Iterator[None]:
    """Walk and read objects inside this. A garbage collection meanwhile would change the graph."""
    with gc_queries.collector_paused(), contextlib.ExitStack() as stack:
        for library in imported():
            stack.enter_context(library.while_reading())
        yield
