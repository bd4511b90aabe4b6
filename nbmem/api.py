"""The public functions."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbmem.cleaning import CleanupRequest
from nbmem.devices import registry as backends
from nbmem.errors import NbmemError
from nbmem.heap import frames
from nbmem.parking.manager import parking
from nbmem.records import (
    Cells,
    Cleanup,
    Explanation,
    Finding,
    Fit,
    Holder,
    Layer,
    Moved,
    Report,
    Tracked,
    Undo,
)
from nbmem.runs import Mark, Options, Run, as_names
from nbmem.runs.breakdowns import code_of
from nbmem.session import session
from nbmem.wording import parse_budget


def report() -> Report:
    """Where all memory is now: `.devices`, `.holders` and `.findings`. It frees nothing.

    A holder with `about` has an estimated size. Memory that nothing explains is `unattributed`.
    """
    return session.report()


def _references_from_the_caller(obj: object) -> int:
    """Whether a call leaves its argument on the caller's stack, which depends on the version of Python."""
    box = [obj]
    del obj
    control = [object()]
    return sys.getrefcount(box[0]) - sys.getrefcount(control[0])


def why(obj: object) -> Explanation:
    """The `.paths` that hold `obj` or its buffers, and what dropping each would free."""
    box = [obj]
    del obj
    return session.why(box, own_references=_references_from_the_caller(object()))


def cleanup(
    *targets: str | int | Finding, stale: bool = False, dry_run: bool = False, undo: bool = True
) -> Cleanup:
    """Free memory, and say what was predicted and what was measured.

    With no target it takes only the safe findings; `stale` adds stale models. A target is a variable's name,
    a finding, or the number of one that was shown. What it removes is saved to disk for `undo()`, unless
    `undo` is False. Every cleanup also collects garbage and empties the allocators' caches.
    """
    resolved: list[Any] = [session.history.shown.get(each) if type(each) is int else each for each in targets]
    wrong = [type(each).__name__ for each in resolved if not issubclass(type(each), (str, Finding))]
    del targets
    if wrong:
        del resolved  # Otherwise this error's traceback would hold the model.
        raise NbmemError(
            f"cleanup() takes names and findings, not a {wrong[0]}. Quote the name: cleanup('model')."
        )
    return session.cleanup(CleanupRequest(resolved, stale, dry_run, undo))


def undo(*names: str) -> Undo:
    """Bring back what the last cleanup removed, or undo the cleanups that removed these names."""
    given = [names]
    del names
    return session.undo(_only_names("undo", given))


def park(*names: str, disk: bool = False) -> Moved:
    """Move these variables' tensors from the GPU to RAM, or with `disk` from either to a private file.

    They come back before a cell that uses them, or when one of their modules is called. In a script, call
    `wake` before any other use. With no name, the result's `.parked` lists what is parked.
    """
    given = [names]
    del names
    return parking.park(_only_names("park", given), disk)


def wake(*names: str) -> Moved:
    """Bring back now what is parked of these variables."""
    given = [names]
    del names
    return parking.wake(_only_names("wake", given))


def _only_names(function: str, given: list[tuple[str, ...]]) -> tuple[str, ...]:
    """It empties `given`, since an error's traceback would otherwise hold a model that was passed."""
    if wrong := [type(each).__name__ for each in given[0] if not issubclass(type(each), str)]:
        given.clear()
        raise NbmemError(f"{function}() takes names, not a {wrong[0]}. Quote the name: {function}('model').")
    return given.pop()


def cells() -> Cells:
    """The change, peak and time of each cell since `%load_ext nbmem` (the last 10,000 of them)."""
    return Cells(session.history.cells)


def read_snapshot(path: str | os.PathLike[str]) -> Report:
    """The breakdown of a memory snapshot that PyTorch has dumped. It runs no code from the file."""
    return backends.read_snapshot(path, session.settings.threshold)._in(session.history.shown)


def fit(step: Callable[[int], object]) -> Fit:
    """The largest `.batch_size` at which `step(batch_size)` fits its device, and `.peak_for(n)` in bytes.

    It calls `step` with tiny sizes, and ends each trial after its second optimizer step. Weights, gradients,
    optimizer, scheduler and scaler state and random state are left as they were.
    """
    if not callable(step):
        kind = type(step).__name__
        raise NbmemError(f"fit() takes a function of the batch size, not a {kind}: fit(lambda n: train(n)).")
    scope = session.scope()
    namespace = getattr(step, "__globals__", scope.namespace)
    names = scope.names() if namespace is scope.namespace else list(namespace)
    values = [namespace[name] for name in names if not name.startswith("__")]
    return session.fit(step, "batch_size", namespace, [step, *values])


class Tracking:
    """What `track()` gives. When the block has ended, it has the attributes of its `result`."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @property
    def result(self) -> Tracked:
        if self._run.result is None:
            raise NbmemError("The result is only ready after the `with nbmem.track()` block. Read it there.")
        return self._run.result

    @property
    def survivors(self) -> tuple[Holder, ...]:
        return self.result.survivors

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.result.findings

    @property
    def modules(self) -> tuple[Layer, ...]:
        return self.result.modules

    def to_dict(self) -> dict[str, Any]:
        return self.result.to_dict()

    def __repr__(self) -> str:
        return repr(self.result) if self._run.result else "<nbmem.track(): still running>"

    def _repr_html_(self) -> str | None:
        return self.result._repr_html_() if self._run.result else None


@contextlib.contextmanager
def track(
    *,
    show: bool = True,
    modules: bool = False,
    lines: bool = False,
    functions: Iterable[Callable[..., object]] = (),
    scope: bool = False,
    keep: str | Iterable[str] = (),
    max_kept: int | str | None = None,
    max_peak: int | str | None = None,
) -> Iterator[Tracking]:
    """`%%memtrack` for scripts and tests, with the same options. The report comes even if the block raises.

    with nbmem.track(show=False, max_kept="1MiB") as tracked:
        validate()
    """
    frame, codes = frames.caller(), list(map(code_of, functions))
    if scope and frame and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        raise NbmemError("scope=True removes global variables. A function's own go when it returns.")
    if keep and not scope:
        raise NbmemError("keep only applies to scope=True. Add that.")
    kept, peak = (None if each is None else parse_budget(each) for each in (max_kept, max_peak))
    options = Options(show, modules, lines or bool(codes), codes, [], scope, as_names(keep), kept, peak)
    run = Run(session, options)
    try:
        with run.tracking():
            run.begin(frame if lines else None)
            yield Tracking(run)
            run.end()
    finally:
        del frame


def mark() -> Mark:
    """Note this moment. `.since()` shows what is newer and still lives, and `.rollback()` removes that."""
    return Mark(session)
