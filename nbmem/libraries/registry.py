"""The libraries that nbmem knows. To add one, write its file and list it here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import TypeVar

from nbmem.heap import gc_queries
from nbmem.libraries import Library
from nbmem.libraries.ipython import IPython
from nbmem.libraries.matplotlib import Matplotlib
from nbmem.libraries.numpy import NumPy
from nbmem.libraries.pandas import Pandas
from nbmem.libraries.stdlib import StandardLibrary
from nbmem.libraries.torch import Torch
from nbmem.libraries.torchmetrics import TorchMetrics

LIBRARIES: list[Library] = [
    Torch(),
    TorchMetrics(),
    NumPy(),
    Pandas(),
    Matplotlib(),
    IPython(),
    StandardLibrary(),
]
Answer = TypeVar("Answer")


def imported() -> list[Library]:
    return [library for library in LIBRARIES if library.is_imported()]


def first(answers: Iterable[Answer | None]) -> Answer | None:
    """The answer of the first library that has one."""
    return next((answer for answer in answers if answer is not None), None)


@contextlib.contextmanager
def reading_the_heap() -> Iterator[None]:
    """Walk and read objects inside this. A garbage collection meanwhile would change the graph."""
    with gc_queries.collector_paused(), contextlib.ExitStack() as stack:
        for library in imported():
            stack.enter_context(library.while_reading())
        yield
