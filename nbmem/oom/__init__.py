"""Explains an out-of-memory error: its cause, and then one command.

A `Failure` has the figures: what the failed cell made, what was there before it, and whether a cleanup lets
that cell get further. Each function in `causes` says how many bytes one cause explains, and the largest wins.
With none, the job is too large.
"""

from __future__ import annotations

from nbmem import reports
from nbmem.analysis import Snapshot
from nbmem.devices import FailedAllocation
from nbmem.devices.host.limits import Limit
from nbmem.oom import causes
from nbmem.oom.failure import EarlierError, Failure
from nbmem.records import OutOfMemory

_MINOR_HOLDER = 50  # A holder with under 1/50 of the memory in use is not worth listing.


def explain(
    snapshot: Snapshot, request: FailedAllocation, limit: Limit, earlier: EarlierError | None
) -> OutOfMemory | None:
    """`limit` is the nearest RAM limit. `earlier` is the error whose traceback was held during this cell."""
    report = reports.report(snapshot)
    if request.device not in report.devices:
        return None
    failure = Failure(snapshot, report, request, limit, earlier)
    cause = causes.main_cause(failure)
    more = [
        *causes.about_neighbors(failure, cause),
        *filter(None, [cause.alternative, causes.about_cap(failure)]),
    ]
    on_device = (row for row in report.holders if row.device == request.device)
    holders = [row for row in on_device if _MINOR_HOLDER * row.reachable >= failure.used]
    return OutOfMemory(
        device=failure.device,
        requested=request.nbytes,
        cause=cause.name,
        summary=cause.summary,
        advice="\n".join([cause.advice, *more]),
        findings=failure.findings,
        holders=tuple(sorted(holders, key=lambda row: -row.retained - row.reachable / 8)[:5]),
        modules=failure.layers if cause.name == "too-large" else (),
        workers=report.workers if request.device == "cpu" else (),
        neighbors=failure.neighbors,
        _in_traceback=failure.in_traceback,
        _headline=request.cause.headline if request.cause else "",
    )
