"""Reports from other processes, on clusters of this machine alone."""

import subprocess
import sys

import pytest

from support.kernel import MIB, Kernel, environment_in


def test_with_no_ipython(tmp_path):
    code = (
        "import sys, nbmem, numpy; data = numpy.ones(2**20); print(nbmem.report(), 'IPython' in sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], text=True, env=environment_in(str(tmp_path))
    )
    assert "data" in output
    assert output.endswith("False\n")


def test_ipyparallel():
    pytest.importorskip("ipyparallel")
    with Kernel() as kernel:
        kernel.run(
            "import ipyparallel as ipp; cluster = ipp.Cluster(n=2); client = cluster.start_and_connect_sync()"
        )
        try:
            kernel.run("client.activate(); client[:].scatter('rank', [1, 2], flatten=True, block=True)")
            text = kernel.run(
                "%%px\nimport nbmem, numpy\ndata = numpy.ones(rank * 2**20)\nnbmem.report()"
            ).text
            kernel.run("import nbmem; reports = client[:].apply_sync(nbmem.report)")
            sizes = kernel.value("[{h.name: h.retained for h in each.holders}['data'] for each in reports]")
        finally:
            kernel.run("cluster.stop_cluster_sync()")
    assert "8.0 MiB" in text
    assert "16 MiB" in text
    assert sizes == [8 * MIB, 16 * MIB]


def test_dask():
    pytest.importorskip("distributed")
    with Kernel() as kernel:
        kernel.run("""
            import nbmem, numpy
            from distributed import Client, wait
            client = Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        """)
        try:
            kernel.run(
                "kept = client.submit(numpy.ones, 2**23); wait(kept); reports = client.run(nbmem.report)"
            )
            reports = kernel.value("[each.to_dict() for each in reports.values()]")
        finally:
            kernel.run("client.close()")
    assert sorted(each["devices"]["cpu"]["live"] // MIB for each in reports) == [0, 64]
    assert [f for each in reports for f in each["findings"] if f["verdict"] != "cache"] == []
