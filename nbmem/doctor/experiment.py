"""The doctor's child process. It runs cells in a real IPython shell with nbmem loaded, on each device."""

from __future__ import annotations

import contextlib
import gc
import io
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbmem import api
from nbmem.devices import registry as backends
from nbmem.doctor import machine, meters, rows
from nbmem.doctor.rows import FAILED, MISMATCH, OK, UNCHECKED, UNKNOWN, Row
from nbmem.records import Device
from nbmem.session import session
from nbmem.wording import KIB, MIB, size

BLOCK = 64 * MIB  # It is too large for glibc to keep, and no allocator rounds it up.
_ROOM = 4 * BLOCK
_ROUNDING = 64 * KIB  # Small tensors, such as the losses, are rounded up by the allocator.
_IMPOSSIBLE = 2**50  # It is beyond any address space, so asking for it always fails.
_PACKAGE = Path(__file__).parent.parent


class Experiment:
    """Each of `STEPS` starts from an empty notebook and an empty cache, and yields its comparisons."""

    def __init__(self, shell: InteractiveShell, meter: meters.Meter) -> None:
        self.shell, self.meter, self.device = shell, meter, meter.name
        self.is_usable = False

    def warm_up(self) -> Iterator[Row]:
        """A device's first use loads code, which no step should be charged for."""
        with contextlib.suppress(RuntimeError):
            self.is_usable = self.meter.has_room(_ROOM) and bool(len(self.block()))
        if not self.is_usable:
            yield Row(self.device, "Everything", UNCHECKED, note="the device is full, busy or out of order")
            return
        if title := self.meter.title():
            yield Row("", self.device, note=title)
        self.start_over()
        self.cell("x = block()")

    def afresh(self, step: Callable[[Experiment], Iterator[Row]]) -> Iterator[Row]:
        self.start_over()
        yield from step(self)

    def start_over(self) -> None:
        self.shell.reset(new_session=False)
        api.cleanup(undo=False)
        session.store.forget()
        self.shell.push({"torch": torch, "meter": self.meter, "block": self.block}, interactive=False)

    def cell(self, code: str) -> None:
        self.shell.run_cell(code, store_history=True).raise_error()

    def block(self) -> torch.Tensor:
        """The same bytes each time. All are written, since a page takes no RAM until then."""
        values = torch.arange(BLOCK // 4, dtype=torch.int32)
        return self.meter.watch(values.to(self.device))

    def size_of(self, name: str) -> int:
        holders = api.report().holders
        return sum(each.retained for each in holders if (each.name, each.device) == (name, self.device))

    def breakdown(self) -> Device:
        return api.report().devices.get(self.device) or Device(self.device)

    def compare(self, figure: str, ours: int | None, theirs: int | None, source: str, slack: int) -> Row:
        if ours is None or theirs is None:
            verdict = UNKNOWN if ours is None else UNCHECKED
        else:
            verdict = OK if abs(ours - theirs) <= slack else MISMATCH
        return Row(self.device, figure, verdict, ours, theirs, "" if theirs is None else source)

    def in_tensors(self, figure: str, ours: int | None, theirs: int) -> Row:
        return self.compare(figure, ours, theirs, self.meter.counter, _ROUNDING)

    def in_total(self, figure: str, ours: int | None, theirs: int) -> Row:
        """For what is counted in `Meter.level` or `Meter.reserved`."""
        return self.compare(figure, ours, theirs, self.meter.total_counter, self.meter.slack)

    def has_its_values(self, figure: str, name: str) -> Row:
        """nbmem's size for the variable, against how much of it is a block as it was made."""
        ours, tensor = self.size_of(name), self.shell.user_ns[name]
        is_whole = tensor.device == torch.device(self.device) and torch.equal(
            tensor.cpu(), self.block().cpu()
        )
        return _of_a_block(self.compare(figure, ours, BLOCK if is_whole else 0, "equal values", 0))

    def allocate(self) -> Iterator[Row]:
        allocated, level = self.meter.allocated(), self.meter.level()
        self.cell("x = block()")
        change, grown = api.cells()[-1].change.get(self.device, 0), self.meter.level() - level
        yield self.in_tensors("Size of a variable", self.size_of("x"), self.meter.allocated() - allocated)
        yield self.in_total("Change in a cell", change, grown)

    def peak(self) -> Iterator[Row]:
        level, readings = self.meter.level(), []

        def pause() -> None:
            readings.append(self.meter.level())
            time.sleep(0.5)  # Where a device keeps no peak, nbmem's sampler needs time to see it.

        self.shell.push({"pause": pause}, interactive=False)
        self.cell("x = block(); y = block(); pause(); del x, y")
        yield self.in_total("Peak of a cell", api.cells()[-1].peak.get(self.device, 0), readings[0] - level)

    def totals(self) -> Iterator[Row]:
        self.cell("x = block()")
        yield _best_of_three(self._used)
        yield _best_of_three(self._free)

    def _used(self) -> Row:
        device, meter = self.breakdown(), self.meter
        row = self.compare("Used by this process", device.used, meter.process(), meter.driver, meter.slack)
        return _with_reason(row, device, "used")

    def _free(self) -> Row:
        before, device, after = self.meter.free_and_total(), self.breakdown(), self.meter.free_and_total()
        if not (before and after):
            return self.compare("Free", device.free, None, "", 0)
        free, total = after
        if self.device == "cpu" and _has_a_limit_below(free, total):
            note = "a limit applies, which the system's own figure leaves out"
            return Row(self.device, "Free", UNCHECKED, device.free, note=note)
        slack = self.meter.slack + total // 200 + abs(free - before[0])
        row = self.compare("Free", device.free, free, self.meter.free_counter, slack)
        return _with_reason(row, device, "free")

    def leak_in_an_output(self) -> Iterator[Row]:
        before = self.meter.allocated()
        self.cell("x = block()\nx")
        self.cell("del x")
        leaks = (each for each in api.report().findings if each.verdict == "leak")
        leaked = sum(each.bytes for each in leaks if each.device == self.device)
        yield self.in_tensors("Leak in an old output", leaked, self.meter.allocated() - before)
        allocated, reserved = self.meter.allocated(), self.meter.reserved()
        done = api.cleanup(undo=False)
        freed, returned = allocated - self.meter.allocated(), reserved - self.meter.reserved()
        yield self.in_tensors("Cleanup: predicted", done.predicted.get(self.device, 0), freed)
        yield _of_a_block(self.in_tensors("Cleanup: freed", done.freed.get(self.device, 0), freed))
        yield self.in_total("Cleanup: given back", done.returned.get(self.device, 0), returned)

    def leak_in_graphs(self) -> Iterator[Row]:
        self.cell(f"w = torch.ones({BLOCK // 16}, device=meter.name, requires_grad=True)")
        before = self.meter.allocated()
        self.cell("losses = [meter.watch(w.exp()).sum() for _ in range(4)]")
        found = (each for each in api.report().findings if each.verdict != "cache")
        held = sum(each.bytes for each in found if each.device == self.device)
        yield self.in_tensors("Leak in autograd graphs", held, self.meter.allocated() - before)

    def cache(self) -> Iterator[Row]:
        before = self.breakdown().cached
        self.cell(f"x = meter.fill_cache({BLOCK})")
        device, reserved = self.breakdown(), self.meter.reserved()
        api.cleanup(undo=False)
        row = self.in_total("Cache", _gain(before, device.cached), reserved - self.meter.reserved())
        yield _with_reason(row, device, "cached")

    def fragmentation(self) -> Iterator[Row]:
        before, reserved = self.breakdown().fragmented, self.meter.reserved()
        self.cell(f"x, nbytes = meter.fragment({BLOCK})")
        api.cleanup(undo=False)
        device, stuck = self.breakdown(), self.meter.reserved() - reserved - self.shell.user_ns["nbytes"]
        row = self.in_total("Fragmented", _gain(before, device.fragmented), stuck)
        yield _with_reason(row, device, "fragmented")

    def park(self) -> Iterator[Row]:
        self.cell("x = block()")
        api.cleanup(undo=False)
        level, moved = self.meter.level(), api.park("x", disk=self.meter.parks_on_disk).moved
        yield _of_a_block(self.in_total("Parked", moved.get(self.device, 0), level - self.meter.level()))
        self.cell("len(x);")
        yield self.has_its_values("Woken by a cell", "x")

    def undo(self) -> Iterator[Row]:
        self.cell("x = block()")
        allocated, freed = self.meter.allocated(), api.cleanup("x").freed.get(self.device, 0)
        yield _of_a_block(self.in_tensors("Removed with undo", freed, allocated - self.meter.allocated()))
        api.undo()
        yield self.has_its_values("Brought back", "x")

    def workspace(self) -> Iterator[Row]:
        if (before := self.breakdown().workspace) is not None:
            allocated = self.meter.allocated()
            self.cell("x = torch.ones(8, 8, device=meter.name); torch.addmm(x[0], x @ x, x); del x")
            ours = _gain(before, self.breakdown().workspace)
            yield self.in_tensors("Workspace for matrices", ours, self.meter.allocated() - allocated)

    def out_of_memory(self) -> Iterator[Row]:
        self.meter.set_a_cap()
        try:
            torch.empty(_IMPOSSIBLE, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            failed = backends.failed_allocation(error)
            ours = failed.nbytes if failed and failed.device == self.device else 0
            yield self.compare("Request that failed", ours, _IMPOSSIBLE, "the request", _IMPOSSIBLE // 100)

    STEPS = (
        allocate,
        peak,
        totals,
        leak_in_an_output,
        leak_in_graphs,
        cache,
        fragmentation,
        park,
        undo,
        workspace,
        out_of_memory,
    )


def _best_of_three(measure: Callable[[], Row]) -> Row:
    """Other processes can change a total between nbmem's reading and the independent one."""
    for _ in range(3):
        if (row := measure()).verdict != MISMATCH:
            break
    return row


def _has_a_limit_below(free: int, total: int) -> bool:
    """Whether a limit comes before physical RAM: a container's, a daemon's, or the commit limit."""
    return any(
        limit.without_swap().total < 0.99 * total or (limit.total != total and limit.room < free)
        for limit in session.ram.limits()
    )


def _gain(before: int | None, after: int | None) -> int | None:
    return None if after is None else after - (before or 0)


def _of_a_block(row: Row) -> Row:
    """If nbmem does nothing and says so, the two figures agree, but it has not worked."""
    has_worked = (row.theirs or 0) > BLOCK // 2
    return row if has_worked else row._replace(verdict=MISMATCH, note=f"it should be {size(BLOCK)}")


def _with_reason(row: Row, device: Device, field: str) -> Row:
    return row._replace(note=device.unknown.get(field, "")) if row.verdict == UNKNOWN else row


def _contained(device: str, name: str, step: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """A step's rows, and one more if it raised or nbmem warned of a fault of its own."""
    figure, printed = name.replace("_", " ").capitalize(), io.StringIO()
    try:
        with contextlib.redirect_stderr(printed):
            yield from step()
    except Exception as error:
        yield Row(device, figure, FAILED, note=_kind_and_place(error))
    for job, kind in re.findall(r"^nbmem could not (.*?) \((\w+): ", printed.getvalue(), re.M):
        yield Row(device, figure, FAILED, note=f"nbmem could not {job} ({kind})")


def _kind_and_place(error: Exception) -> str:
    """An error's message is left out, since it may have a path in it."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [each for each in frames if Path(each.filename).is_relative_to(_PACKAGE)][-1]
    return f"{type(error).__name__} in {Path(last.filename).stem}.{last.name}, line {last.lineno}"


def _on_device(experiment: Experiment) -> Iterator[Row]:
    yield from _contained(experiment.device, "warm up", experiment.warm_up)
    for step in Experiment.STEPS if experiment.is_usable else ():
        yield from _contained(experiment.device, step.__name__, partial(experiment.afresh, step))


def _everything() -> Iterator[Row]:
    yield from machine.describe()
    shell: Any = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    gc.collect()
    gc.freeze()  # Each of the many reports would otherwise go through all of torch's own objects.
    shell.run_line_magic("load_ext", "nbmem")
    api.report()
    if meters.has_started_a_gpu():
        yield Row("", "A report", MISMATCH, note="it started a GPU, which it must not do.")
    for meter in meters.every_device():
        yield from _on_device(Experiment(shell, meter))


if __name__ == "__main__":
    for each_row in _contained("", "experiment", _everything):
        rows.append(Path(sys.argv[1]), each_row)
