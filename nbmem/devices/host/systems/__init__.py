"""What differs by operating system. `base.System` is the interface, and each other file is one system.

Every file can be imported on every system, so that tests can run it on made-up input.
"""

from __future__ import annotations

import sys

from nbmem.devices.host.systems.base import System
from nbmem.devices.host.systems.gvisor import GVisor, is_gvisor
from nbmem.devices.host.systems.linux import Linux
from nbmem.devices.host.systems.macos import MacOS
from nbmem.devices.host.systems.windows import Windows

_BY_PLATFORM: dict[str, type[System]] = {"linux": Linux, "darwin": MacOS, "win32": Windows}

SYSTEM: System = GVisor() if is_gvisor() else _BY_PLATFORM.get(sys.platform, System)()
