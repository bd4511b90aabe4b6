"""What the history remembers of each name that reaches tensors or arrays."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# By the id of a long container: its length, and the cells that added more than tracking could walk.
Lengths = dict[int, tuple[int, tuple[int, ...]]]


@dataclass(eq=False, repr=False)
class Value:
    """What a name was bound to when it was last walked."""

    identity: int
    type_name: str
    watch: weakref.ref[Any] | None
    serials: frozenset[int]  # of the buffers that it reached
    nbytes: int
    unwatched: frozenset[int]  # ids of the arrays among them
    role: str  # "model", "optimizer" or ""
    has_model: bool  # it is one, or it reaches one as a trainer does


@dataclass(eq=False, repr=False)
class Usage:
    """A name's story. Times are ticks; see `History.tick`."""

    value: Value
    bound: int
    used: int
    used_in: int | None  # the same, as an execution count
    grew_in: list[int] = field(default_factory=list)  # execution counts
    bound_in: int | None = None  # an execution count
    joins: int = 0  # how many of those made it anew with `cat` or the like
    uses_since_growth: int = 0
    is_loop_variable: bool = False
    loaded_from: bool = False  # a cell has used it together with `load_state_dict`
    from_parameters: bool = False  # the cell that bound it asked some model for its parameters
    lengths: Lengths = field(default_factory=dict)


class Departure(NamedTuple):
    """The user deleted or rebound a name that reached buffers."""

    name: str
    value: Value
    deleted: bool  # or else rebound
    cell: int | None
    heirs: frozenset[str]  # names that took the buffers over in that cell, or used them afterwards in it
    in_panel: bool = False  # a button removed it, after `cell`
