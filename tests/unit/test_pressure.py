"""The limits at which RAM runs out, from fixture files, and the guard's decisions, from numbers."""

import pytest

from nbmem.devices.host.limits import Limit, Ram
from nbmem.errors import NbmemError
from nbmem.guard.trend import Trend
from nbmem.settings import Nbmem
from nbmem.wording import GIB, MIB, parse_limit
from support import needs_linux

V2 = "0::/job", "30 23 0:26 / /cg rw - cgroup2 cgroup2 rw"
V1 = "4:memory:/job", "34 25 0:29 / /cg rw - cgroup cgroup rw,memory"
V2_FILES = {
    "memory.max": 1000,
    "memory.current": 900,
    "memory.stat": "file 500\nactive_file 100\ninactive_file 300\nshmem 100",
}
V1_FILES = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 900,
    "memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 300\ntotal_swap 50",
}


@needs_linux
@pytest.mark.parametrize(
    ("version", "files", "expected"),
    [
        (V2, V2_FILES | {"memory.swap.max": 0}, (500, 1000)),
        (V2, V2_FILES | {"memory.swap.max": 200, "memory.swap.current": 50}, (550, 1200)),
        (V2, V2_FILES | {"memory.swap.max": "max"}, (500, 1000 + 2048)),
        (V1, V1_FILES | {"memory.memsw.limit_in_bytes": 1000, "memory.stat": ""}, (900, 1000)),
        (V1, V1_FILES | {"memory.memsw.limit_in_bytes": 1500}, (550, 1500)),
        (V1, V1_FILES, (550, 1000 + 50 + 2048)),
    ],
)
def test_the_limit_that_kills(tmp_path, version, files, expected):
    contents = {"proc/self/cgroup": version[0], "proc/self/mountinfo": version[1]}
    contents["proc/meminfo"] = (
        "MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable: 60 kB\nSwapTotal: 8 kB\nSwapFree: 2 kB"
    )
    for name, text in (contents | {f"cg/job/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    container, machine = Ram(Nbmem(), tmp_path).limits(0)
    assert (container.used, container.total) == expected
    assert (machine.room, machine.total) == (62 * 1024, 108 * 1024)


def first_stop(levels, limit=10 * GIB, kills=True):
    trend = Trend(0, levels[0])
    for step, level in enumerate(levels):
        trend.add(step * 0.02, level)
        if trend.must_stop(Limit("", level, limit, kills)):
            return level / limit
    return None


def test_the_faster_it_grows_the_sooner_it_is_stopped():
    assert 0.975 < first_stop(range(GIB, 11 * GIB, MIB)) < 0.976
    assert 0.92 < first_stop(range(GIB, 11 * GIB, 100 * MIB)) < 0.93


def test_what_is_never_stopped():
    assert first_stop([*range(GIB, 9 * GIB, 500 * MIB), *[9 * GIB, 8 * GIB] * 500]) is None
    assert first_stop([10 * GIB - 50 * MIB, 10 * GIB - 40 * MIB] * 500) is None
    assert first_stop(range(11 * GIB, GIB, -MIB)) is None
    assert first_stop(range(GIB, 11 * GIB, MIB), kills=False) is None


def test_limits_as_people_type_them():
    typed = {
        "12G": 12 * GIB,
        "1.5 GiB": 1536 * MIB,
        "512mb": 512 * MIB,
        "90%": 900,
        "50 %": 500,
        "2000000000": 2 * 10**9,
    }
    assert {text: parse_limit(text, 1000) for text in typed} == typed
    for text in ("12", "0.9", "1,5G", "0.9%", "-1G", "0G", "lots", "G", ""):
        with pytest.raises(NbmemError):
            parse_limit(text, 1000)
