"""`nbmem doctor` and `%memdoctor`: nbmem's figures on this machine, beside independent ones.

`experiment` runs in a child process, so that a crash or a GPU's context never reaches the user's kernel. It
reads its independent figures from `meters`, and sends back `rows`. `machine` describes what is installed.
The output is meant for a bug report, so it has no paths, names of users, or messages of errors.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from nbmem import console
from nbmem.blocks import Block, Line, Table, as_text
from nbmem.doctor import rows
from nbmem.doctor.rows import FAILED, MISMATCH, OK, UNCHECKED, UNKNOWN, Row
from nbmem.errors import NbmemError
from nbmem.session import session
from nbmem.wording import GIB, MIB, TIB, count, device_name, size

STARTING = "Checking nbmem's figures in a child process. It takes under a minute."
_LEAST_RAM = GIB  # torch's import takes half of this.
_MOST_SECONDS = 600  # It is only there to end a hang.
_COLUMNS = (">nbmem", ">Independent", "From", "Verdict")


def run(options: argparse.Namespace) -> int:
    console.say(STARTING, sys.stderr)
    try:
        found = examine()
    except NbmemError as error:
        console.say(str(error), sys.stderr)
        return 2
    console.say(describe(found), sys.stdout)
    return int(any(row.verdict in (MISMATCH, FAILED) for row in found))


def examine() -> list[Row]:
    if (left := session.ram.left()) < _LEAST_RAM:
        raise NbmemError(
            f"The doctor needs {size(_LEAST_RAM)} of RAM, and {size(max(0, left))} is left. Free some first."
        )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        file = Path(folder, "rows")
        file.touch()
        problem = _run_experiment(file)
        return [*rows.read(file), *([Row("", "Experiment", FAILED, note=problem)] if problem else [])]


def _run_experiment(file: Path) -> str:
    """Returns why it did not finish."""
    variables = {
        # A notebook may have found nbmem or torch through `sys.path`, and not where they are installed.
        "PYTHONPATH": os.pathsep.join(os.path.abspath(each) for each in sys.path if each),
        "IPYTHONDIR": str(file.parent),
        "JPY_SESSION_NAME": "nbmem doctor",  # Otherwise it would take the notebook's crash record.
        "MallocLargeCache": "0",  # Otherwise macOS keeps large blocks that were freed in the footprint.
    }
    try:
        status = subprocess.run(
            [sys.executable, "-m", "nbmem.doctor.experiment", file.name],
            cwd=file.parent,
            env=os.environ | variables,
            input=b"",
            capture_output=True,
            timeout=_MOST_SECONDS,
        ).returncode
    except subprocess.TimeoutExpired:
        return f"it was stopped after {_MOST_SECONDS // 60} minutes."
    return f"its process ended early, with status {status}." if status else ""


def describe(found: list[Row]) -> str:
    blocks: list[Block] = [Line(f"{row.figure}: {row.note}") for row in found if not row.device]
    for device in dict.fromkeys(row.device for row in found if row.device):
        here = [row for row in found if row.device == device]
        cells = [(row.figure, _mib(row.ours), _mib(row.theirs), row.source, row.verdict) for row in here]
        blocks += [Line(""), Table((device_name(device), *_COLUMNS), cells)]
        blocks += [Line(f"  {row.figure}: {row.note}") for row in here if row.note]
    return as_text([*blocks, Line(""), Line(_conclusion(Counter(row.verdict for row in found)))])


def _mib(nbytes: int | None) -> str:
    """It is finer than `size`, so that a difference shows."""
    if nbytes is None:
        return "-"
    return f"{nbytes / MIB:,.1f} MiB" if nbytes < TIB else size(nbytes)


def _conclusion(verdicts: Counter[str]) -> str:
    others = [f"{verdicts[each]} {each}" for each in (MISMATCH, FAILED, UNKNOWN, UNCHECKED) if verdicts[each]]
    tally = ", ".join([f"{count(verdicts[OK], 'figure')} ok", *others])
    advice = "Please paste this output into a bug report."
    return f"{tally}. {advice if verdicts[MISMATCH] or verdicts[FAILED] else 'No mismatch.'}"
