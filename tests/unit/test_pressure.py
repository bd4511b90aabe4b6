"""The limits at which RAM runs out, from fixture files, and the guard's decisions, from numbers."""

import pytest

from nbmem.devices.host.limits import Limit, Ram
from nbmem.errors import NbmemError
from nbmem.guard.trend import Trend
from nbmem.settings import Nbmem
from nbmem.wording import GIB, KIB, MIB, parse_limit
from support import needs_linux

UNLIMITED = 2**63 - 4096
V2 = "0::/job/step", "30 23 0:26 / /cg rw - cgroup2 cgroup2 rw"
V1 = "4:memory:/job/step", "34 25 0:29 / /cg rw - cgroup cgroup rw,memory"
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


MEMINFO = "MemTotal: 100 kB\nMemFree: 1 kB\nMemAvailable: {} kB\nSwapTotal: {} kB\nSwapFree: {} kB"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes up the files of a machine with 100 KiB of RAM. The process is in the cgroup /job/step."""
    for name in ("MEM_LIMIT", "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"):
        monkeypatch.delenv(name, raising=False)

    def make(version, in_group, others=()):
        files = {"proc/self/cgroup": version[0], "proc/self/mountinfo": version[1]}
        files |= {"proc/meminfo": MEMINFO.format(60, 8, 2)} | dict(others)
        for name, text in (files | {f"cg/job/step/{name}": text for name, text in in_group.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return Ram(Nbmem(), tmp_path)

    return make


def in_parent(files):
    return {f"../{name}": text for name, text in files.items()}


def inherited(limit, with_swap):
    statistics = f"hierarchical_memory_limit {limit}\nhierarchical_memsw_limit {with_swap}\n"
    return V1_FILES | {
        "memory.limit_in_bytes": UNLIMITED,
        "memory.stat": statistics + V1_FILES["memory.stat"],
    }


@needs_linux
@pytest.mark.parametrize(
    ("version", "files", "expected"),
    [
        (V2, V2_FILES | {"memory.swap.max": 0}, (500, 1000)),
        (V2, V2_FILES | {"memory.swap.max": 200, "memory.swap.current": 50}, (550, 1200)),
        (V2, V2_FILES | {"memory.swap.max": "max", "memory.high": "max"}, (500, 1000 + 2048)),
        (V2, V2_FILES | {"memory.swap.max": 0, "memory.max": 1500, "memory.high": 1000}, (500, 1000)),
        (V2, V2_FILES | {"memory.swap.max": 0, "memory.max": "max", "memory.high": 1000}, (500, 1000)),
        (V2, V2_FILES | in_parent({"memory.swap.max": 0}), (500, 1000)),
        (V2, V2_FILES | in_parent({"memory.swap.max": 300, "memory.swap.current": 200}), (500, 1100)),
        (V2, in_parent(V2_FILES) | {"memory.swap.max": 0}, (500, 1000)),
        (V1, V1_FILES | {"memory.memsw.limit_in_bytes": 1500}, (550, 1500)),
        (V1, V1_FILES | {"memory.memsw.limit_in_bytes": 1000}, (550, 1000)),
        (V1, V1_FILES, (550, 1000 + 50 + 2048)),
        (V1, inherited(1000, 1200), (550, 1200)),
        (V1, inherited(1000, UNLIMITED), (550, 1000 + 50 + 2048)),
    ],
)
def test_the_limit_that_kills(machine, version, files, expected):
    container, whole = machine(version, files).limits(0)
    assert (container.used, container.total) == expected
    assert (container.without_swap().used, container.without_swap().total) == (500, 1000)
    assert (whole.room, whole.total) == (62 * KIB, 108 * KIB)
    assert (whole.without_swap().room, whole.without_swap().total) == (60 * KIB, 100 * KIB)


@needs_linux
def test_a_kill_at_a_parents_limit_is_counted_in_v1(machine):
    files = in_parent(V1_FILES | {"memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 0"})
    ram = machine(V1, files | {"memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3"})
    assert list(ram.kills_so_far().values()) == [3, 0]


OOMD_SETTINGS = {
    "etc/systemd/oomd.conf": "[OOM]\nSwapUsedLimit=50%",
    "usr/lib/systemd/oomd.conf.d/10-a.conf": "[OOM]\nSwapUsedLimit=80%\n#SwapUsedLimit=90%",
}


@needs_linux
@pytest.mark.parametrize(
    ("command", "memory", "settings", "room"),
    [
        ("earlyoom -r 3600", (60, 0, 0), {}, 50),
        ("earlyoom", (60, 50, 30), {}, 50 + 25),
        ("earlyoom", (60, 50, 1), {}, 50),
        ("earlyoom", (5, 50, 30), {}, 25),
        ("earlyoom -m 2,1 -s100", (60, 50, 30), {}, 58),
        ("earlyoom -m 4 -M 3 --sort-by-rss", (60, 0, 0), {}, 57),
        ("earlyoom -M 30", (60, 0, 0), {}, 30),
        ("earlyoom --dryrun", (60, 0, 0), {}, None),
        ("systemd-oomd", (60, 50, 30), {}, 50 + 25),
        ("systemd-oomd", (60, 50, 30), OOMD_SETTINGS, 40 + 20),
        ("systemd-oomd", (60, 0, 0), {}, None),
        ("less earlyoom", (60, 0, 0), {}, None),
    ],
)
def test_a_daemon_that_kills_before_linux_does(machine, command, memory, settings, room):
    name = command.split()[0]
    files = {"proc/7/comm": f"{name}\n", "proc/7/cmdline": f"/usr/bin/{command} ".replace(" ", "\0")}
    *daemons, _ = machine(V2, {}, files | settings | {"proc/meminfo": MEMINFO.format(*memory)}).limits(0)
    found = [(name in each.name, each.kills, round(each.room / KIB)) for each in daemons]
    assert found == ([(True, True, room)] if room else [])


@needs_linux
@pytest.mark.parametrize(
    ("variables", "files", "mib"),
    [
        ({"SLURM_MEM_PER_NODE": "300"}, {}, [300]),
        ({"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "4"}, {}, [200]),
        ({"SLURM_MEM_PER_NODE": "0"}, {}, []),
        ({"SLURM_MEM_PER_NODE": "lots"}, {}, []),
        ({"SLURM_MEM_PER_NODE": "300"}, V2_FILES, []),
    ],
)
def test_slurms_limit_only_warns_and_gives_way_to_a_cgroup(machine, monkeypatch, variables, files, mib):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [each.total // MIB for each in machine(V2, files).limits(0) if not each.kills] == mib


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
