"""The memory limit that a container or batch scheduler puts on this process (Linux only)."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_NO_LIMIT = 2**60  # cgroup v1 writes "unlimited" as a number near 2**63


def limit(root: Path = Path("/")) -> int | None:
    """The tightest limit on this process's cgroup or any ancestor, in v1 or v2. `root` is for tests."""
    try:
        limits = [_read_limit(file) for file in _limit_files(root)]
    except (OSError, ValueError, IndexError):
        return None
    return min(filter(None, limits), default=None)


def _limit_files(root: Path) -> Iterator[Path]:
    groups = {}
    for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        version = system[0]
        if version not in groups or (version == "cgroup" and "memory" not in system[-1].split(",")):
            continue
        mounted_group, mount_point = unescape(mount[3]), root / unescape(mount[4]).lstrip("/")
        # A container often has only its own group mounted, while /proc shows the host's path to it.
        own = groups[version]
        inside = own.relative_to(mounted_group) if own.is_relative_to(mounted_group) else PurePosixPath()
        for folder in (inside, *inside.parents):
            yield mount_point / folder / ("memory.max" if version == "cgroup2" else "memory.limit_in_bytes")


def unescape(field: str) -> str:
    """Mount tables write spaces and the like as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_limit(file: Path) -> int | None:
    try:
        value = int(file.read_text())
    except (OSError, ValueError):  # absent at the root, or "max"
        return None
    return value if value < _NO_LIMIT else None
