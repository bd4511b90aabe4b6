"""Every buffer is found once, and a retained size is what really dies."""

import pytest

from support import needs_glibc, needs_linux
from support.forked import ForkedKernel
from support.kernel import MIB


def sizes(script, name):
    holder = script.holders()[name]
    return holder.retained / MIB, holder.reachable / MIB


@pytest.mark.parametrize(
    ("code", "retained", "reachable"),
    [
        ("x = mib(4)", 4, 4),
        ("x = mib(4)[:10]", 4, 4),
        ("x = mib(4); y = x[:10]", 0, 4),
        ("x = mib(4); y = x.detach()", 0, 4),
        ("x = mib(4); x = [x, x, x.view(2, -1), {'a': (x,)}]", 4, 4),
        ("x = mib(4).untyped_storage()", 4, 4),
        ("x = mib(4).requires_grad_(); x.sum().backward()", 8, 8),
        ("x = np.ones(2**19)", 4, 4),
        ("x = np.ones(2**19)[::2][:3]", 4, 4),
        ("x = {'only': ({'arrays': np.ones(2**19)},)}", 4, 4),
        ("x = np.frombuffer(bytes(4 * 2**20))", 4, 4),
        ("x = np.ma.masked_array(np.ones(2**19))", 4, 4),
        ("x = mib(4).numpy()", 4, 4),
        ("y = mib(4); x = y.numpy()", 0, 4),
        ("x = torch.from_numpy(np.ones(2**19))", 4, 4),
        ("y = np.ones(2**19); x = torch.from_numpy(y[5:])", 0, 4),
        ("x = np.ones(2**19); y = torch.from_numpy(x)", 0, 4),
        ("x = [np.ones(2**19)]; x.append(torch.from_numpy(x[0]))", 4, 4),
        ("x = mib(4); y = torch.from_dlpack(x[10:])", 0, 4),
        ("x = mib(4).share_memory_()", 4, 4),
        ("x = (lambda t: lambda: t)(mib(4))", 4, 4),
        ("x = [[[1, 2]] * 3 for _ in range(1200)] + [[[mib(4)]]]", 4, 4),
        ("import json; x = json.spare = mib(4)", 0, 4),
    ],
)
def test_sizes(script, code, retained, reachable):
    script.run(code)
    try:
        assert sizes(script, "x") == (retained, reachable)
    finally:
        script.run("import json; vars(json).pop('spare', None)")


def test_a_buffer_with_many_views_counts_once_in_live(script):
    before = script.value("nbmem.report()").devices["cpu"].live
    script.run(
        "a = np.ones(2**20); t = torch.from_numpy(a); v = t[5:].numpy(); u = mib(4); w = u[1:].detach()"
    )
    assert script.value("nbmem.report()").devices["cpu"].live - before == 12 * MIB


def test_pandas_and_object_arrays(script):
    script.run("""
        import pandas as pd
        frame = pd.DataFrame(np.ones((2**16, 8)))
        boxes = np.empty(2, object)
        boxes[1] = mib(2)
    """)
    assert sizes(script, "frame")[0] == pytest.approx(4, abs=0.01)
    boxes = script.holders()["boxes"]
    assert (boxes.retained, boxes.at_least) == (2 * MIB + 16, False)


def test_tensors_that_only_a_graph_holds(script):
    script.run("weight = torch.ones(1, requires_grad=True); loss = (weight + mib(4)).exp().sin().sum()")
    assert script.holders()["loss"].retained == 4 * MIB + 4
    script.run("loss.backward()")
    assert script.holders()["loss"].retained == 4


@pytest.mark.parametrize("unpack", ["store.pop", "lambda key: store.pop(key)"])
@pytest.mark.parametrize("operation", ["weight.sin()", "weight.exp()", "Square.apply(weight)"])
def test_a_saved_tensors_hook_never_runs(script, operation, unpack):
    script.run(f"""
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): ctx.save_for_backward(x); return x * x
            @staticmethod
            def backward(ctx, gradient): return 2 * ctx.saved_tensors[0] * gradient
        store, weight = {{}}, mib(1).requires_grad_()
        def pack(tensor): store[len(store)] = tensor.detach(); return len(store) - 1
        with torch.autograd.graph.saved_tensors_hooks(pack, {unpack}):
            loss = {operation}.sum()
            nbmem.report()
    """)
    script.holders()
    assert script.value("list(store)") == [0]
    script.run("loss.backward()")
    assert script.value("list(store)") == []


def test_private_torch_attributes_are_still_there():
    import torch

    from nbmem.libraries.torch import autograd

    assert autograd.can_read_saved_tensors() or torch.__version__ < "2.8"
    assert hasattr(torch._C, "_storage_Use_Count") and hasattr(torch._C.TensorBase, "_use_count")


def test_a_report_works_without_the_private_switch_for_dispatch(script, monkeypatch):
    monkeypatch.delattr("torch._C._DisableTorchDispatch")
    script.run("x = mib(4)")
    assert script.holders()["x"].retained == 4 * MIB


def test_graphs_are_said_to_be_unsized_without_the_private_names_of_saved_tensors():
    with ForkedKernel("torch") as kernel:
        kernel.run("""
            import gc, nbmem, torch
            for cls in vars(torch._C._functions).values():
                table = gc.get_referents(vars(cls))[0] if isinstance(cls, type) else {}
                for name in [each for each in table if each.startswith("_raw_saved_")]:
                    del table[name]
            w = torch.ones(2**21, requires_grad=True)
            losses = [w.exp().sum() for _ in range(4)]
        """)
        report = kernel.report()
    assert [each["at_least"] for each in report["holders"] if each["name"] == "losses"] == [True]
    assert any("autograd graphs" in note and "`losses`" in note for note in report["notes"])


def test_a_long_graph_needs_no_recursion(script):
    script.run("""
        x = torch.ones(64, requires_grad=True)
        for _ in range(5000):
            x = x.tanh()
    """)
    assert script.holders()["x"].retained == 5001 * 256


def test_names_that_share_free_it_only_together(script):
    script.run("""
        model = nn.Linear(1024, 1024, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        model(torch.ones(1024)).sum().backward()
        optimizer.step()
    """)

    def predicted(names):
        return script.value(f"nbmem.cleanup({names}, dry_run=True)").predicted["cpu"] / MIB

    assert [predicted("'model'"), predicted("'optimizer'"), predicted("'model', 'optimizer'")] == [0, 4, 12]


@needs_glibc
def test_a_slice_of_an_unseen_array_is_not_promised(script):
    script.run(
        "raw = np.ones(2**20); a, b = torch.from_numpy(raw[:2**19]), torch.from_numpy(raw[2**19:]); del raw"
    )
    for name in "ab":
        holder = script.holders()[name]
        assert (holder.retained, holder.reachable, holder.at_least) == (0, 4 * MIB, True)


def test_an_invisible_cycle_is_not_promised(script):
    script.run("x = np.empty(2, object); x[0], x[1] = x, mib(4)")
    assert sizes(script, "x")[0] == 0
    script.run("x[0] = None")


@needs_linux
def test_files_are_mapped_until_they_are_written_privately(script, tmp_path):
    (tmp_path / "data").write_bytes(bytes(8 * MIB))
    before = script.value("nbmem.report()").devices["cpu"]
    script.run(f"""
        shared = torch.from_numpy(np.memmap({str(tmp_path / "data")!r}, mode='r+'))
        private = torch.from_file({str(tmp_path / "data")!r}, shared=False, size=8 * 2**20, dtype=torch.uint8)
        shared.sum(), private.sum()
    """)

    def growth():
        now = script.value("nbmem.report()").devices["cpu"]
        return (now.live - before.live) / MIB, (now.mapped - before.mapped) / MIB

    assert growth() == (0, 16)
    script.run("private[: 2 * 2**20] += 1")
    assert growth() == (2, 14)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("code", "least", "most"),
    [
        ("x = torch.empty(2**30, device='meta')", 0, 0),
        ("from torch._subclasses import FakeTensorMode\nwith FakeTensorMode(): x = torch.empty(2**30)", 0, 0),
        ("x = nn.LazyLinear(10)", 0, 0),
        ("x = mib(1).to_sparse()", 3, 3),
        ("x = mib(1).view(512, 512).to_sparse_csr()", 3, 5.1),
        ("x = mib(1).view(512, 512).to_sparse_bsc((2, 2))", 1, 2.1),
        ("x = torch.nested.nested_tensor([mib(1), mib(2)])", 3, 3),
        ("x = torch.nested.nested_tensor([mib(1), mib(2)], layout=torch.jagged)", 3, 3.01),
        ("x = mib(2).to_mkldnn() if torch.backends.mkldnn.is_available() else mib(2)", 2, 2),
        ("x = torch.masked.masked_tensor(mib(4), mib(4).bool())", 5, 5),
        ("x = mib(4).as_subclass(type('Mine', (torch.Tensor,), {}))", 4, 4),
        ("with torch.inference_mode(): x = mib(4)[1:]", 4, 4),
        ("x = []\ntorch.func.vmap(lambda row: x.append(row) or row)(torch.ones(2, 2))", 0, 0.01),
        ("x = (mib(1).view(2, -1).requires_grad_() * 2).unbind(); x[0]._base.add_(1)", 1, 3),
        ("x = np.ones((0, 5)), torch.ones(0), np.ones(()), np.array(['a'])", 0, 0.01),
    ],
)
def test_unusual_tensors(script, code, least, most):
    script.run(code)
    holder = script.holders().get("x")
    assert least <= (holder.reachable if holder else 0) / MIB <= most


def test_other_devices_are_listed_with_what_is_unknown():
    from nbmem.devices.registry import ledgers
    from nbmem.heap import Extent

    buffers = [Extent("mps:0", 4096, 300, own=True), Extent("mps:0", 8192, 200, own=True)]
    found = {name: ledger.breakdown() for name, ledger in ledgers(buffers).items()}
    assert found["mps:0"].to_dict() == {"limit": None, "used": None, "free": None, "live": 500}
    assert set(found["mps:0"].unknown) == {"limit", "used", "free"}
