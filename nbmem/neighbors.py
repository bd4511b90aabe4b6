"""Who else uses this machine's GPUs and RAM: `%memtop`, and the same rows in a report.

It only reads. Of another user's process it takes the pid, the user and the program's name. Of the user's own
it adds one variable of the environment, and the record that a kernel with nbmem keeps.
"""

from __future__ import annotations

import contextlib
import heapq
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import psutil

from nbmem import thresholds
from nbmem.devices import Backend, Share
from nbmem.devices import registry as backends
from nbmem.devices.host import Host, process
from nbmem.devices.host.kernel_records import LiveKernel, live_kernels
from nbmem.devices.host.limits import Limit
from nbmem.records import ByName, Neighbor, Top
from nbmem.wording import gpus_first

_MOST_IN_RAM = 8


def top(own_notebook: bool) -> Top:
    """With `own_notebook`, this process is listed too."""
    shares = _shares(backends.BACKENDS)
    rows = _rows(each for each in shares if own_notebook or each.pid != os.getpid())
    totals, used = {each.device: each.total for each in shares}, dict[str, int | None]()
    for device in totals:
        sizes = [each.nbytes for each in shares if each.device == device and each.nbytes is not None]
        used[device] = sum(sizes) if sizes else None
    return Top(rows, ByName(totals), ByName(used), os.getpid())


def that_matter(limit: Limit) -> tuple[Neighbor, ...]:
    """The other processes on the GPUs, and in RAM if they have much of it."""
    is_crowded = limit.others >= thresholds.OTHERS_SHARE_OF_RAM * limit.total
    shares = _shares(each for each in backends.BACKENDS if is_crowded or not isinstance(each, Host))
    if not shares:
        return ()
    own = {os.getpid()}
    with contextlib.suppress(psutil.Error, OSError):
        own.update(each.pid for each in (psutil.Process().children(recursive=True) if is_crowded else ()))
    rows = _rows(each for each in shares if each.pid not in (own if each.device == "cpu" else {os.getpid()}))
    in_use = backends.usage()
    # Where the driver hides the pids, the rest of a GPU that this process uses includes its own part.
    rows = tuple(row for row in rows if row.pid is not None or row.device not in in_use)
    return tuple(row for row in rows if row.notebook or (row.bytes or 0) >= thresholds.NOTICEABLE_NEIGHBOR)


def _shares(chosen: Iterable[Backend]) -> list[Share]:
    return [share for backend in chosen for share in backend.neighbors()]


def _rows(shares: Iterable[Share]) -> tuple[Neighbor, ...]:
    by_device, kernels, rows = defaultdict(list), live_kernels(), []
    for share in shares:
        by_device[share.device].append(share)
    for device in gpus_first(sorted(by_device)):
        found = by_device[device]
        if device == "cpu":
            sizes = heapq.nlargest(_MOST_IN_RAM, (each.nbytes or 0 for each in found))
            least = max(sizes[-1], thresholds.NOTICEABLE_NEIGHBOR)
            found = [
                each for each in found if (each.nbytes or 0) >= least or each.pid in {*kernels, os.getpid()}
            ]
        else:  # The driver may hide a kernel's pid, but its record tells that it is there.
            listed, first = {each.pid for each in found if each.is_local}, found[0]
            hidden = (pid for pid, each in kernels.items() if first.key in each.cached and pid not in listed)
            found += [Share(device, first.key, first.total, pid, None) for pid in hidden]
        found.sort(key=lambda each: -(each.nbytes or 0))
        rows += [_describe(each, kernels) for each in found if each.pid is not None or each.nbytes != 0]
    return tuple(rows)


def _describe(share: Share, kernels: dict[int, LiveKernel]) -> Neighbor:
    row = Neighbor(share.pid, None, None, None, share.device, share.nbytes)
    if share.pid is None or not share.is_local:
        return row
    with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
        other = psutil.Process(share.pid)
        row = replace(row, command=other.name())
        row = replace(row, user=other.username())
        if process.is_users(share.pid):
            row = replace(row, notebook=other.environ().get("JPY_SESSION_NAME") or None)
    if kernel := kernels.get(share.pid):
        cached = kernel.cached.get(share.key)
        cached = cached and min(cached, share.nbytes or cached)
        row = replace(row, notebook=row.notebook or kernel.notebook or None, cached=cached, idle=kernel.idle)
    return row
