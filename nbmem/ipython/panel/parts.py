"""What the panel is made of, as plain data. `widgets` draws it with ipywidgets, and the dock by itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Text:
    html: str
    classes: str = ""


@dataclass(frozen=True)
class Button:
    """A button with a `job` waits for the kernel, and that text names it meanwhile."""

    key: str  # A click is reported by it.
    label: str
    classes: str = ""
    tooltip: str = ""
    job: str = ""
    disabled: bool = False
    closes: bool = False  # It only removes the notice that it is in, which the dock can do at once.


@dataclass(frozen=True)
class Box:
    classes: str
    children: Sequence[Part]
    key: str = ""  # It tells a row from the others. Without one, a part is known by its position.


@dataclass(frozen=True)
class Pages:
    """A list that is shown `length` rows at a time. With `orders`, it can be filtered and sorted."""

    rows: Sequence[Box]
    length: int
    words: Sequence[str] = ()  # for each row, what the filter searches
    orders: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by label, the positions of the rows


Part = Text | Button | Box | Pages


def keys_in(*parts: Part) -> Iterator[str]:
    for part in parts:
        if isinstance(part, (Button, Box)):
            yield part.key
        if isinstance(part, (Box, Pages)):
            yield from keys_in(*(part.children if isinstance(part, Box) else part.rows))
