"""The findings that the user was last shown, so that `%memclean 2` means the 2 on their screen."""

from __future__ import annotations

from nbmem.errors import NbmemError
from nbmem.readings import Result
from nbmem.records import Finding, OutOfMemory, Report, Tracked

_by_number: dict[int, Finding] = {}


def remember(result: Result) -> None:
    if isinstance(result, Report):
        forget()
    findings = result.findings if isinstance(result, (Report, Tracked, OutOfMemory)) else [result]
    _by_number.update((each.number, each) for each in findings if isinstance(each, Finding))


def forget() -> None:
    _by_number.clear()


def finding(number: int) -> Finding:
    if number not in _by_number:
        raise NbmemError(f"No finding {number} has been shown. Run %memreport to list the findings.")
    return _by_number[number]
