"""The command. `nbmem check` fails if a notebook leaks, and the others are `%memtop` and `%memdoctor`."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from nbmem import check, console, doctor, neighbors

_INTERRUPTED = 130


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="nbmem", description="Find memory leaks in notebooks.")
    commands = top.add_subparsers(dest="command", required=True)
    about = "run a notebook in a fresh kernel, and fail if it leaks"
    checking = commands.add_parser("check", help=about, description=about)
    checking.add_argument("notebook", type=Path)
    checking.add_argument("--kernel", help="the kernel to use instead of the notebook's own")
    checking.add_argument("--timeout", type=int, metavar="SECONDS", help="the longest that a cell may take")
    checking.add_argument("--strict", action="store_true", help="fail on suspects as well as leaks")
    checking.add_argument("--save", type=Path, metavar="FILE", help="also save the report, as .html or .json")
    checking.set_defaults(run=check.run)
    about = "show which notebooks and other processes use each GPU, and the most RAM"
    listing = commands.add_parser("top", help=about, description=about)
    listing.add_argument("--json", action="store_true", help="print the rows as a JSON list")
    listing.set_defaults(run=_top)
    about = "check nbmem's figures on this machine against independent ones, and fail on a mismatch"
    commands.add_parser("doctor", help=about, description=about).set_defaults(run=doctor.run)
    return top


def main(arguments: list[str] | None = None) -> int:
    console.accept_any_text()
    options = parser().parse_args(arguments)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return _INTERRUPTED


def _top(options: argparse.Namespace) -> int:
    found = neighbors.top(own_notebook=False)
    text = json.dumps(found.to_dict()["neighbors"], indent=1) if options.json else str(found)
    console.say(text, sys.stdout)
    return 0
