import collections
import gzip
import json
import os
import pickle
import random
from pathlib import Path

import pytest
import torch

import nbmem
from support.kernel import MIB

WORKSPACE = 8_519_680
USER_STACK = [
    {"filename": "/env/site-packages/torch/nn/modules/linear.py", "line": 125, "name": "forward"},
    {"filename": "/project/train.py", "line": 12, "name": "step"},
]


def segment(address, *blocks, **fields):
    """A positive size is an allocated block, and a negative one a free block."""
    states = [
        {"size": abs(n), "requested_size": abs(n), "state": "active_allocated" if n > 0 else "inactive"}
        for n in blocks
    ]
    frames = fields.pop("frames", [])
    return {
        "device": 0,
        "address": address * 2**32,
        "total_size": sum(map(abs, blocks)),
        "segment_type": "large",
        "blocks": [state | {"frames": frames} for state in states],
        **fields,
    }


SNAPSHOT = {
    "segments": [
        segment(1, -100 * MIB),
        segment(2, 2 * MIB, -198 * MIB, frames=USER_STACK),
        segment(3, WORKSPACE, WORKSPACE - 20 * MIB),
        segment(4, -50 * MIB, segment_pool_id=(1, 0)),
        segment(5, 10 * MIB, -60 * MIB, 30 * MIB, device=1, is_expandable=True),
    ]
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "snapshot.pickle").write_bytes(content)
        return nbmem.read_snapshot(tmp_path / "snapshot.pickle")

    return read


@pytest.mark.parametrize("protocol", range(6))
def test_breakdown(read, protocol):
    report = read(pickle.dumps(SNAPSHOT, protocol))
    unknown = dict.fromkeys(["limit", "used", "free", "context", "other_processes"])
    assert report.to_dict()["devices"] == {
        "cuda:0": unknown
        | {
            "live": 2 * MIB,
            "cached": 100 * MIB,
            "fragmented": 218 * MIB - WORKSPACE,
            "workspace": WORKSPACE + 50 * MIB,
            "private_pools": 50 * MIB,
            "unattributed": 0,
        },
        "cuda:1": unknown
        | {"live": 0, "cached": 40 * MIB, "fragmented": 20 * MIB, "workspace": 0, "unattributed": 40 * MIB},
    }
    assert report.findings[0].paths == ("train.py:12 in step", "<cuBLAS workspace>")
    assert [finding.action for finding in report.findings] == [None] * 3
    assert "would have returned 100 MiB on cuda:0 and 40 MiB on cuda:1." in str(report)


def test_a_bare_list_of_segments(read):
    assert read(pickle.dumps(SNAPSHOT["segments"])).devices["cuda:0"].cached == 100 * MIB


class Payload:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


@pytest.mark.parametrize("protocol", range(6))
def test_a_file_that_names_a_class_is_refused_unrun(read, tmp_path, protocol):
    for extra in (Payload(str(tmp_path / "ran")), collections.OrderedDict()):
        with pytest.raises(nbmem.NbmemError, match="names a class or function"):
            read(pickle.dumps(SNAPSHOT | {"extra": extra}, protocol))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (pickle.dumps(SNAPSHOT)[:-40], "truncated"),
        (json.dumps(SNAPSHOT).encode(), "not a CUDA memory snapshot"),
        (gzip.compress(pickle.dumps(SNAPSHOT), mtime=0), "archive"),
        (pickle.dumps({"weights": [1, 2]}), "a pickle, but not"),
        (pickle.dumps({"segments": [{"address": "x"}]}), "a pickle, but not"),
        (pickle.dumps({"segments": [segment(1, MIB, total_size=5)]}), "a pickle, but not"),
        (pickle.dumps(None), "a pickle, but not"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_files(read, content, message):
    with pytest.raises(nbmem.NbmemError, match=f"{message}.*_dump_snapshot"):
        read(content)


def test_wrong_paths(tmp_path):
    torch.save(torch.ones(1), tmp_path / "model.pt")
    for path, message in (
        (tmp_path / "absent", "No such file"),
        (tmp_path, "Cannot open"),
        (tmp_path / "model.pt", "checkpoint"),
        (3, "path"),
    ):
        with pytest.raises(nbmem.NbmemError, match=message):
            nbmem.read_snapshot(path)


def test_damage_anywhere_gives_a_report_or_a_clear_error(read):
    content, chance, refused = pickle.dumps(SNAPSHOT), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[chance.randrange(len(content))] = chance.randrange(256)
        try:
            str(read(damaged))
        except nbmem.NbmemError:
            refused += 1
    assert refused > 100


RECORDED = Path(__file__).parents[3] / "shared" / "gpu-snapshots"


@pytest.mark.skipif(not RECORDED.is_dir(), reason="recordings from real GPUs are not part of the project")
@pytest.mark.parametrize(
    ("name", "allocated", "cached", "fragmented", "workspaces"),
    [
        ("training_context_1024", 6_874_481_152, 11_582_570_496, 6_721_355_264, 2),
        ("inference_context_1024", 1_703_677_952, 1_486_880_768, 13_889_536, 1),
        ("training_context_128", 6_816_891_392, 343_932_928, 74_350_080, 2),
    ],
)
def test_recordings_from_real_gpus(read, name, allocated, cached, fragmented, workspaces):
    device = read(pickle.dumps(json.loads((RECORDED / f"{name}.json").read_text()))).devices["cuda:0"]
    assert (device.cached, device.fragmented, device.workspace) == (
        cached,
        fragmented,
        workspaces * WORKSPACE,
    )
    assert device.live + device.workspace + device.unattributed == allocated
