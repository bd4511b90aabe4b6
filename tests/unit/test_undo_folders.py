"""Which of undo's folders a sweep removes."""

import os
import socket
import time
from pathlib import Path

import psutil
import pytest

from nbmem.cleaning import store
from nbmem.devices.host import process
from support import needs_linux

STARTED = process.started()


def make_folder(place, pid, marker):
    folder = place / f"undo-{socket.gethostname()}-{pid}-abc"
    folder.mkdir()
    (folder / ".nbmem").write_text(marker)
    (folder / "a.data").write_text("a copy")
    return folder


@pytest.mark.parametrize(
    ("pid", "marker", "stays"),
    [
        (os.getpid(), str(STARTED), True),
        (os.getpid(), str(STARTED - 3600), False),  # An earlier process had this pid.
        (os.getpid(), "", True),  # as version 0.1.0 wrote it
        (os.getpid(), "nonsense", True),
        (2**30, "", False),
        (2**70, "", False),
    ],
    ids=["alive", "reused pid", "old and alive", "damaged", "old and dead", "no pid"],
)
def test_a_folder_goes_when_its_process_has_ended(tmp_path, pid, marker, stays):
    folder = make_folder(tmp_path, pid, marker)
    store.remove_abandoned_folders(str(tmp_path))
    assert folder.exists() == stays


@needs_linux
def test_a_new_folder_says_when_its_process_started_whatever_the_clock_says(tmp_path, monkeypatch):
    folder, since_boot = (
        store.create_folder(str(tmp_path)),
        psutil.Process().create_time() - psutil.boot_time(),
    )
    assert float((folder / ".nbmem").read_text()) == pytest.approx(since_boot, abs=2)
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() + 3600)
    store.remove_abandoned_folders(str(tmp_path))
    assert folder.exists()


def test_a_file_that_is_in_use_goes_in_a_later_sweep(tmp_path, monkeypatch):
    def refuse_data(path, **options):
        if Path(path).suffix == ".data":
            raise PermissionError("The file is being used by another process")
        unlink(path, **options)

    folder, unlink = make_folder(tmp_path, 2**30, ""), Path.unlink
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse_data)
        store.remove_abandoned_folders(str(tmp_path))
    assert sorted(os.listdir(folder)) == [".nbmem", "a.data"]
    store.remove_abandoned_folders(str(tmp_path))
    assert not folder.exists()
