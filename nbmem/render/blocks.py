"""The pieces that every display is made of. In their text, `backticks` mark code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Line:
    text: str
    style: str = ""  # "heading", "quiet" or none


class Part(NamedTuple):
    label: str
    nbytes: int


@dataclass
class DeviceBar:
    title: str
    parts: Sequence[Part]
    total: int  # the bar's full length


class Share(NamedTuple):
    """A small bar in a table: `solid` out of 1, then paler up to `pale`."""

    solid: float
    pale: float


@dataclass
class Table:
    columns: Sequence[str]  # a title that starts with > is aligned right, and one with ` holds code
    rows: Sequence[Sequence[str]]
    shares: Sequence[Share] = ()


@dataclass
class Verdict:
    """A finding."""

    verdict: str
    title: str
    summary: str
    paths: Sequence[str]
    advice: str
    command: str


@dataclass
class Fold:
    """Only `line` shows until the reader opens it. Text has only the line."""

    line: Line
    inside: Sequence[Block]


Block = Line | DeviceBar | Table | Verdict | Fold
VERDICT_LABELS = {"leak": "LEAK", "suspect": "SUSPECT", "cache": "NOT A LEAK"}
