"""Reads the small file that each kernel with nbmem keeps. `guard.crash` writes it."""

from __future__ import annotations

import contextlib
import json
import os
import stat
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from nbmem.devices.host import process

FORMAT = 1
RECORD_SIZE = 4096  # one page, always written whole


class LiveKernel(NamedTuple):
    notebook: str
    idle: float  # seconds since its last cell, or zero while one runs
    cached: dict[str, int]  # by `Share.key`


def folder() -> Path:
    return process.cache_folder() / "crashes"


def own_prefix() -> str:
    """A process must not open its own record a second time, since closing that would release its lock."""
    return f"{os.getpid()}-"


def files() -> list[tuple[Path, float]]:
    """The user's own records with their ages, newest first."""
    ages = {}
    with contextlib.suppress(OSError):
        for path in (each for each in folder().iterdir() if each.suffix == ".json"):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and (sys.platform == "win32" or status.st_uid == os.getuid()):
                    ages[path] = time.time() - status.st_mtime
    return sorted(ages.items(), key=lambda pair: pair[1])


def parse(data: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        record = json.loads(data)
        if type(record) is dict and record.get("format") == FORMAT:
            return record
    return None


def is_alive(record: dict[str, Any]) -> bool:
    """Whether its kernel runs on this machine. The pid may since have gone to another process."""
    pid, started = int(record["pid"]), record.get("started") or None
    with contextlib.suppress(psutil.Error, OSError):
        if started is None and psutil.Process(pid).create_time() > record["time"]:
            return False
    return process.is_running(pid, started)


def live_kernels() -> dict[int, LiveKernel]:
    """By pid, the user's other kernels that are running on this machine."""
    found: dict[int, LiveKernel] = {}
    malformed = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
    for path, _ in files():
        with contextlib.suppress(OSError, psutil.Error, *malformed):
            if path.name.startswith(own_prefix()):
                continue
            with open(path, "rb") as file:
                record = parse(file.read(2 * RECORD_SIZE)) or {}
            if is_alive(record):
                idle = 0.0 if record["running"] else max(0.0, time.time() - record["time"])
                cached = {key: int(nbytes) for key, nbytes in record.get("cached", {}).items()}
                found.setdefault(record["pid"], LiveKernel(str(record["notebook"]), idle, cached))
    return found
