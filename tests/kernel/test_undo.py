"""Cleanup really frees the memory, and undo brings back the very same thing."""

import os
import signal
import stat
import time
from pathlib import Path

import pytest

from nbmem.cleaning import store
from support import needs_linux
from support.kernel import MIB, Kernel

TRAINING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(4096, 64), nn.LSTM(64, 64)
        self.norm, self.out = nn.BatchNorm1d(64), nn.Linear(64, 4096, bias=False)
        self.out.weight = self.embed.weight
        self.gain, self.settings = 2, settings
        self.activation = lambda x: self.gain * x.tanh()
    def forward(self, tokens):
        return self.out(self.norm(self.activation(self.rnn(self.embed(tokens))[0])))

def build(optimizer_class):
    torch.manual_seed(0)
    net = Net()
    net.rnn.weight_hh_l0.register_hook(lambda grad: grad * 0.5)
    net.embed.weight.note = 'tied'
    opt = optimizer_class(net.parameters(), lr=0.1)
    return net, opt, torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.5**step)

def train(net, opt, sched):
    def closure():
        opt.zero_grad()
        loss = net(torch.arange(8)).square().mean()
        loss.backward()
        return loss
    opt.step(closure)
    sched.step()

def same(a, b):
    pairs = zip(a.state_dict().values(), b.state_dict().values(), strict=True)
    grads = zip(a.parameters(), b.parameters(), strict=True)
    return all(torch.equal(x, y) for x, y in pairs) and all(torch.equal(x.grad, y.grad) for x, y in grads)

settings, calls = {'shared': True}, []
"""


@pytest.mark.parametrize("optimizer", ["Adam", "LBFGS"])
def test_training_goes_on_as_if_nothing_happened(notebook, optimizer):
    notebook.cells(
        TRAINING,
        f"model, opt, sched = build(torch.optim.{optimizer}); twin = build(torch.optim.{optimizer})",
        "handle = model.norm.register_forward_hook(lambda *_: calls.append(1))",
        "train(model, opt, sched); train(*twin)",
        "watches = [weakref.ref(x) for x in (model, opt, model.embed.weight.untyped_storage())]",
        "%memclean model opt sched",
    )
    assert notebook.value("[watch() is None for watch in watches]") == [True] * 3
    assert "Brought back model, opt and sched." in notebook.run("%memundo").text
    notebook.run("""
        assert same(model, twin[0]) and type(model) is Net and model.settings is settings
        assert model.out.weight is model.embed.weight and model.out.weight.note == 'tied'
        assert all(a is b for a, b in zip(model.parameters(), opt.param_groups[0]['params'], strict=True))
        assert sched.optimizer is opt
        calls.clear(); train(model, opt, sched); train(*twin)
        assert calls and same(model, twin[0])
        calls.clear(); handle.remove(); model.gain = 0
        assert model.activation(torch.ones(1)) == 0 and model(torch.arange(2)) is not None and not calls
    """)


@pytest.mark.parametrize(
    ("make", "check"),
    [
        ("torch.rand(512, 512).bfloat16().T[1:]", "torch.equal(x, y) and x.stride() == y.stride()"),
        ("torch.rand(512, 512, dtype=torch.cfloat).conj().detach()", "torch.equal(x, y) and x.is_conj()"),
        ("torch.rand(512, 512).to_sparse()", "torch.equal(x.to_dense(), y.to_dense())"),
        ("torch.rand(512, 512).to_sparse_csr()", "torch.equal(x.to_dense(), y.to_dense())"),
        (
            "(lambda t: [t, t[5:], t.numpy()])(torch.rand(2**18))",
            "(x[0].fill_(7)[5] == x[1][0] == x[2][0]).item()",
        ),
        (
            "(lambda a: [a, a[::-2], torch.from_numpy(a)])(np.random.rand(2**18))",
            "x[0].fill(7) or x[1][0] == x[2][0] == 7",
        ),
        ("np.asfortranarray(np.random.rand(512, 512))", "(x == y).all() and x.flags.f_contiguous"),
        ("np.arange(2**18).astype('datetime64[s]')[3:]", "(x == y).all()"),
        ("np.ma.masked_less(np.random.rand(2**18), 0.5)", "(x.mask == y.mask).all() and x.sum() == y.sum()"),
        ("np.frombuffer(np.random.bytes(2**20), 'u1')", "(x == y).all() and not x.flags.writeable"),
        (
            "pd.DataFrame({'a': np.random.rand(2**17), 'b': 'text', 'c': pd.Categorical([1, 2] * 2**16)})",
            "x.equals(y)",
        ),
        ("collections.deque([torch.rand(2**18)], maxlen=3)", "x.maxlen == 3 and torch.equal(x[0], y[0])"),
        ("collections.namedtuple('Pair', 'a b')(torch.rand(2**18), 2)", "x.b == 2 and torch.equal(x.a, y.a)"),
        (
            "collections.defaultdict(list, a=torch.rand(2**18))",
            "x['new'] == [] and torch.equal(x['a'], y['a'])",
        ),
        ("functools.partial(torch.add, torch.rand(2**18))", "torch.equal(x(1), y(1))"),
        (
            "types.SimpleNamespace(t=torch.rand(2**18), lock=threading.Lock())",
            "x.lock.acquire() and torch.equal(x.t, y.t)",
        ),
        (
            "type('S', (), {'__slots__': ('t',), "
            "'__init__': lambda s: setattr(s, 't', torch.rand(2**18))})()",
            "torch.equal(x.t, y.t)",
        ),
        ("KeyError(torch.rand(2**18))", "torch.equal(x.args[0], y.args[0])"),
        (
            "nn.TransformerEncoderLayer(128, 2).eval()",
            "torch.equal(x(torch.ones(2, 128)), y(torch.ones(2, 128)))",
        ),
    ],
)
def test_round_trip(notebook, make, check):
    notebook.run("import collections, functools, threading, types, pandas as pd")
    for name in "xy":
        notebook.run(f"torch.manual_seed(0); np.random.seed(0); {name} = {make}")
    assert notebook.value("nbmem.cleanup('x').freed['cpu']") >= MIB / 2
    notebook.cells("%memundo", f"assert {check}")


def test_a_fine_tuned_model_from_a_safetensors_file(notebook):
    pytest.importorskip("transformers")
    notebook.cells(
        """
        from transformers import BertConfig, BertModel
        config = BertConfig(vocab_size=2**15, hidden_size=128, num_hidden_layers=1, num_attention_heads=2)
        BertModel(config).save_pretrained('bert')
        """,
        "model = BertModel.from_pretrained('bert')",
        "with torch.no_grad():\n    [weight.add_(1) for weight in model.parameters()]",
        "total = lambda: sum(weight.sum().item() for weight in model.parameters()); expected = total()",
    )
    nbytes = notebook.value("sum(weight.nbytes for weight in model.parameters())")
    result = notebook.value("nbmem.cleanup('model').to_dict()")
    assert result["predicted"]["cpu"] == pytest.approx(nbytes, rel=0.01)
    assert result["returned"]["cpu"] > 0.8 * nbytes
    notebook.cells("%memundo", "assert total() == expected")


def test_dropped_outputs_go_back_into_out(notebook):
    shown = notebook.run("torch.arange(2**20)")
    notebook.run("%memclean")
    assert not notebook.value(f"{shown.count} in Out or '_{shown.count}' in globals()")
    assert f"Brought back Out[{shown.count}]." in notebook.run("%memundo").text
    notebook.run(f"assert Out[{shown.count}] is _{shown.count} and _{shown.count}[-1] == 2**20 - 1")
    assert [finding["kind"] for finding in notebook.accusations()] == ["output-history"]


def test_a_model_from_an_interrupted_function_is_recovered(notebook):
    code = """
        import time
        def wait(module):
            print('ready', flush=True)
            while True: time.sleep(0.01)
        def train():
            net = nn.Linear(1024, 1024)
            adam = torch.optim.Adam(net.parameters())
            net(torch.ones(1024)).sum().backward()
            adam.step()
            total.append(net.weight.sum().item())
            wait(net)
        total = []
        train()
    """
    notebook.run(code, raises=True, interrupt_at="ready")
    assert "Freed 16 MiB" in notebook.run("%memclean").text
    assert "recovered_net" in notebook.run("%memundo").text
    notebook.run("assert recovered_net.weight.sum().item() == total[0]")
    notebook.run("assert recovered_adam.state[recovered_net.weight]['step'] == 1")


def test_a_failed_functions_data_is_recovered_too(notebook):
    code = """
        def embed():
            rows = (row for row in [mib(2)])
            embeddings = [mib(2), np.full(2**18, 7)]
            activation = mib(2).requires_grad_().exp()
            embeddings.to_cvs()
        embed()
    """
    notebook.run(code, raises=True)
    assert "Freed 10 MiB" in notebook.run("%memclean").text
    assert "Brought back recovered_embeddings." in notebook.run("%memundo").text
    assert notebook.value("int(recovered_embeddings[1][-1])") == 7


def test_a_sliding_window_is_saved_at_its_real_size(notebook):
    notebook.run("x = np.lib.stride_tricks.sliding_window_view(np.arange(2**20), 64)")
    assert notebook.value("nbmem.cleanup('x').saved") < 9 * MIB
    notebook.cells(
        "%memundo", "assert x.shape[1] == 64 and x[1000, 5] == 1005 and np.shares_memory(x[0], x[1])"
    )


LINKED = """
model = nn.Linear(1024, 1024, bias=False)
opt = torch.optim.SGD(model.parameters())
expected, watch = model.weight.sum().item(), weakref.ref(model.weight.untyped_storage())
"""


@pytest.mark.parametrize("second", ["%memclean opt", "%memclean opt --no-undo", "del opt"])
def test_what_undo_needs_is_freed_later_and_still_comes_back(notebook, second):
    notebook.cells(LINKED, "%memclean model", second)
    assert notebook.value("watch() is None")
    if second == "%memclean opt":
        assert "1 other cleanup" in notebook.run("%memundo").text
    assert "Brought back model." in notebook.run("%memundo").text
    notebook.run("assert model.weight.sum().item() == expected")
    if second == "%memclean opt":
        notebook.run("assert opt.param_groups[0]['params'][0] is model.weight")
    else:
        notebook.run("assert 'opt' not in globals()")
    assert "nothing to undo" in notebook.run("%memundo").text


def test_undo_never_overwrites(notebook):
    *_, undone = notebook.cells("x = mib(2); recovered_x = 'mine'", "%memclean x", "x = None", "%memundo")
    assert "recovered_x_2 (because x has a new value)" in undone.text
    assert notebook.value("x, recovered_x, len(recovered_x_2)") == [None, "mine", 2**19]


def test_no_undo_saves_nothing_and_reloading_loses_nothing(notebook):
    notebook.cells(
        "x, y = mib(2), mib(2)", "%memclean x", "%memclean y --no-undo", "%reload_ext nbmem", "%memundo"
    )
    assert notebook.value("'x' in globals(), 'y' in globals()") == [True, False]


def saved_files(kernel):
    return list(Path(kernel.scratch.name).glob("nbmem/undo-*/*.*a"))


def assert_refused(notebook, message):
    error = notebook.run("%memclean x y", raises=True).error
    assert "Nothing was removed" in error and message in error and "--no-undo" in error
    assert notebook.value("'x' in globals() and len(y)") == 2**20


def test_an_unpicklable_object_stops_the_cleanup(notebook):
    notebook.run("y = mib(4); x = {'rows': (row for row in [mib(4)])}")
    assert_refused(notebook, "x['rows'] cannot be saved for undo (cannot pickle 'generator' object)")
    assert saved_files(notebook) == []
    assert "Freed 8.0 MiB" in notebook.run("%memclean x y --no-undo").text


@needs_linux
def test_a_full_disk_stops_the_cleanup(notebook):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))"
    notebook.cells("x, y = mib(16), mib(4)", limit.format(10 * MIB))
    try:
        assert_refused(notebook, "File too large")
    finally:
        notebook.run(limit.format("resource.RLIM_INFINITY"))
    assert saved_files(notebook) == []


def test_an_interrupt_stops_the_cleanup(notebook):
    notebook.run("""
        import functools, time
        class Slow(functools.partial):
            def __reduce__(self):
                print('saving', flush=True)
                while True: time.sleep(0.01)
        x = [mib(4), Slow(print, mib(4))]
    """)
    outcome = notebook.run("%memclean x", raises=True, interrupt_at="saving")
    assert outcome.error.startswith("KeyboardInterrupt") and "Nothing was removed" in outcome.text
    assert notebook.value("len(x), gc.isenabled()") == [2, True] and saved_files(notebook) == []
    assert notebook.value("nbmem.cleanup('x', undo=False).freed['cpu']") >= 4 * MIB


def test_at_the_limit_cleanup_refuses_and_evicts_nothing(notebook):
    notebook.cells(
        "first, x, y = mib(8), mib(4), mib(4)", "%config Nbmem.undo_limit = '12MiB'", "%memclean first"
    )
    try:
        assert_refused(notebook, "limit of 12 MiB")
    finally:
        notebook.run("%config Nbmem.undo_limit = '64GiB'")
    assert "Brought back first" in notebook.run("%memundo").text


@pytest.mark.skipif(not store.is_in_ram(Path("/dev/shm")), reason="there is no tmpfs at /dev/shm")
def test_nothing_is_saved_into_ram(notebook):
    notebook.cells("x, y = mib(4), mib(4)", "%config Nbmem.undo_folder = '/dev/shm/nbmem-test'")
    try:
        assert_refused(notebook, "is in RAM")
    finally:
        notebook.run("%config Nbmem.undo_folder = ''")
    assert not os.path.exists("/dev/shm/nbmem-test")


def test_a_long_save_shows_progress(notebook):
    short, long = notebook.cells("x, y = mib(4), mib(260)\n%memclean x", "%memclean y")
    assert (
        "Saving for undo" not in short.text and "Saving for undo 260 MiB [####################]" in long.text
    )


@needs_linux
def test_saved_copies_are_private_and_go_with_the_kernel(tmp_path):
    def save(kernel):
        kernel.cells("%load_ext nbmem", "import numpy; x = numpy.ones(2**20)", "%memclean x")

    def folders():
        return set(tmp_path.glob("nbmem/undo-*"))

    with Kernel(XDG_CACHE_HOME=str(tmp_path)) as killed:
        save(killed)
        (abandoned,) = folders()
        assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [abandoned, *abandoned.iterdir()]} == {
            0
        }
        with Kernel(XDG_CACHE_HOME=str(tmp_path)) as other:
            save(other)
            assert len(folders()) == 2
            os.kill(killed.value("__import__('os').getpid()"), signal.SIGKILL)
            while killed.manager.is_alive():
                time.sleep(0.05)
            other.run("%reload_ext nbmem")
            assert len(folders()) == 1 and abandoned not in folders()
    assert folders() == set()


def test_undo_in_any_order(notebook):
    notebook.run("first, second, third = mib(2) * 1, mib(2) * 2, {'part': mib(2) * 3}")
    cleanups = notebook.cells("%memclean first", "%memclean second", "%memclean third")
    listed = notebook.run("%memundo --list").text.splitlines()
    assert listed[2] == f"`first`: Remove first (cell {cleanups[0].count}, 2.0 MiB on disk)"
    assert "Did you mean first?" in notebook.run("%memundo frist", raises=True).error
    assert "Write %memundo" in notebook.run("%memundo first --forget", raises=True).error
    names = "sorted({'first', 'second', 'third'} & globals().keys())"
    notebook.run("%memundo first")
    assert notebook.value(names) == ["first"]
    assert notebook.value("nbmem.undo('second').remaining") == 1
    notebook.run("%memundo")
    assert notebook.value("[int(each[-1]) for each in (first, second, third['part'])]") == [1, 2, 3]


@pytest.mark.parametrize("removal", ["%memclean model", "del model"])
def test_an_early_cleanup_gets_what_a_later_one_saved_for_it(notebook, removal):
    notebook.run("""
        model, other = nn.Linear(1024, 1024), mib(2); optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1024)).sum().backward(); optimizer.step(); total = model.weight.sum().item()
    """)
    notebook.cells("%memclean optimizer", removal, "%memclean other")
    text = notebook.run("%memundo optimizer").text
    notebook.run("weight = optimizer.param_groups[0]['params'][0]; assert weight.sum().item() == total")
    assert notebook.value("'other' in globals()") is False
    if removal != "del model":
        assert "Remove model was undone too" in text and notebook.value("model.weight is weight")
