"""Kernels in which glibc's malloc does not have the tensors."""

import ctypes.util

import pytest

from support import native, needs_glibc, require
from support.kernel import MIB, Kernel
from support.limits import anonymous

pytestmark = needs_glibc
START = "%load_ext nbmem\nimport nbmem, os, torch"


def test_what_tcmalloc_keeps_is_found_and_given_back():
    if not (library := ctypes.util.find_library("tcmalloc_minimal")):
        native.missing("tcmalloc", "libtcmalloc-minimal4")
    with Kernel(LD_PRELOAD=library) as kernel:
        kernel.run(START)
        pid = kernel.value("os.getpid()")

        def returned_by(code):
            before = anonymous(pid)
            kernel.run(code)
            return (before - anonymous(pid)) / MIB

        for uses_the_fix in (True, False):
            kernel.run("x = torch.ones(300 * 2**18)")
            assert returned_by("del x") < 30
            (finding,) = kernel.report()["findings"]
            assert (finding["kind"], finding["bytes"] / MIB) == ("malloc-cache", pytest.approx(300, abs=30))
            assert returned_by(finding["fix"] if uses_the_fix else "%memclean") == pytest.approx(300, abs=30)
            assert kernel.report()["findings"] == []
        kernel.run("x = torch.ones(100 * 2**18)")
        predicted = kernel.value("nbmem.cleanup('x', dry_run=True).predicted_returned['cpu']") / MIB
        assert returned_by("%memclean x") == pytest.approx(predicted, abs=20) == pytest.approx(100, abs=20)


def test_tensors_in_an_allocator_of_their_own(tmp_path):
    require("pyarrow")
    with Kernel(LD_PRELOAD=native.build("tensor_allocator", tmp_path)) as kernel:
        kernel.cells(START, "import pyarrow, sqlite3; table = pyarrow.repeat(1, 2**20)")
        made = kernel.cells("connection = sqlite3.connect(':memory:')", "x = torch.ones(300 * 2**18)")[1]
        assert kernel.value("2**41 < x.data_ptr() < 2**45")
        report = kernel.report()
        assert report["findings"] == [] and report["devices"]["cpu"]["cached"] < 64 * MIB
        assert {each["name"]: each["cell"] for each in report["holders"]}["x"] == made.count
        assert kernel.value("nbmem.cleanup('x', dry_run=True).predicted_returned.get('cpu')") is None
        # RAM stays level although a buffer has gone, which must not be taken for the database's growth.
        kernel.run("del x; connection.execute('select 1');")
        assert [each["name"] for each in kernel.report()["holders"]] == ["table"]
        assert "has not gone back" in kernel.cells("x = torch.ones(2**24)", "%memclean x --no-undo")[1].text
