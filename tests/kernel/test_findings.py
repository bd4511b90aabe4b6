"""Other forms of each idea than the acceptance cases have, and notebooks that must not be accused."""

import pytest

from support import needs_glibc
from support.kernel import MIB

HELPERS = """
import collections, copy, functools, queue, types
import pandas as pd

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(1024, 2048, bias=False), nn.Linear(2048, 1, bias=False)
    def forward(self, x):
        return self.head(self.body(x).relu())

def step(net, opt):
    net(torch.ones(1, 1024)).sum().backward()
    opt.step()
    opt.zero_grad()

def array(n):
    return np.ones(n * 2**17)

library = types.ModuleType('library')
exec('''
class Accelerator:
    def __init__(self): self._models = []
    def prepare(self, model):
        self._models.append(model)
        return model
class Trainer:
    def __init__(self, model): self.model = model
''', vars(library))
batch = torch.ones(1024, 1024)
"""
ADAM = "model = Net(); opt = torch.optim.Adam(model.parameters()); step(model, opt)"
IDLE = ["pass"] * 5
TEN = "for _ in range(10):\n    loss = model(batch).mean()\n    "

# name: (kind, MiB, text in the summary or paths, cells)
LEAKS = {
    "scheduler alone keeps the optimizer": (
        "stale-optimizer",
        24,
        "sched.optimizer",
        [ADAM + "; sched = torch.optim.lr_scheduler.StepLR(opt, 1)", "del model, opt"],
    ),
    "optimizer in a dict": (
        "stale-optimizer",
        24,
        "opts['a']",
        [ADAM + "; opts = {'a': opt}; del opt", "del model"],
    ),
    "optimizer used after the model was replaced": (
        "stale-optimizer",
        24,
        "does not train the new `model`",
        [ADAM, "model = Net()", "step(model, opt)"],
    ),
    "optimizer and output share a model": ("stale-optimizer", 24, "Out[", [ADAM, "model", "del model"]),
    "everything in one cell": ("stale-optimizer", 24, "opt", [ADAM + "; del model"]),
    "alias of a deleted model": ("stale-model", 8, "best", ["model = Net()", "best = model", "del model"]),
    "model set to None": (
        "stale-model",
        8,
        "trainer",
        ["model = Net(); trainer = library.Trainer(model)", "model = None"],
    ),
    "trainer of a replaced model": (
        "stale-model",
        8,
        "trainer",
        ["model = Net(); trainer = library.Trainer(model)", "model = Net()"],
    ),
    "deleted model in a list": (
        "stale-model",
        8,
        "models[0]",
        ["model = Net(); models = [model, 'note']", "del model"],
    ),
    "a library's private list": (
        "stale-model",
        16,
        "._models",
        ["acc = library.Accelerator()", *["model = acc.prepare(Net())"] * 3],
    ),
    "state dict of a deleted model": (
        "outlived",
        8,
        "weights",
        ["model = Net(); weights = model.state_dict()", "del model"],
    ),
    "deleted array in a dict": (
        "outlived",
        8,
        "config['x']",
        ["x = array(8); config = {'x': x, 'lr': 1}", "del x"],
    ),
    "deleted frame in an object": (
        "outlived",
        8,
        "loader",
        ["df = pd.DataFrame(array(8)); loader = types.SimpleNamespace(df=df)", "del df"],
    ),
    "trials in tuples": (
        "old-trials",
        24,
        "trials",
        ["trials = [(i / 10, Net()) for i in range(4)]", "best = trials[0][1]"],
    ),
    "trials in a dict": (
        "old-trials",
        24,
        "runs",
        ["runs = {}", "runs[1] = Net()", "runs[2] = Net()", "runs[3] = Net()"],
    ),
    "scheduler of a replaced optimizer": (
        "stale-optimizer",
        16,
        "still schedules the old",
        [
            ADAM + "; sched = torch.optim.lr_scheduler.StepLR(opt, 1)",
            "opt = torch.optim.SGD(model.parameters())",
        ],
    ),
    "warm-up optimizer": (
        "stale-optimizer",
        16,
        "`sgd` now trains",
        [ADAM, "sgd = torch.optim.SGD(model.parameters())", *["step(model, sgd)"] * 5],
    ),
    "checkpoint of arrays": (
        "checkpoint",
        8,
        "saved",
        [
            "model = Net(); saved = {k: v.numpy().copy() for k, v in model.state_dict().items()}",
            "model.load_state_dict({k: torch.tensor(v) for k, v in saved.items()});",
        ],
    ),
    "loop variable": (
        "outlived",
        8,
        "`member`",
        ["nets = [Net(), Net()]", "for member in nets: member.eval()", "del nets"],
    ),
    "winner picked from unscored trials": (
        "old-trials",
        16,
        "nets",
        ["nets = {n: Net() for n in range(3)}", "chosen = nets[1]"],
    ),
    "mutable default": (
        "closure",
        8,
        "default argument",
        ["def note(x, seen=[]): seen.append(x)", *["note(mib(4))"] * 2],
    ),
    "thread-local": (
        "thread-local",
        8,
        "scratch",
        ["import threading; scratch = threading.local(); scratch.x = array(8)", "pass"],
    ),
    "failed task": (
        "future",
        8,
        "task",
        [
            "import asyncio\nasync def job():\n    x = array(8)\n    1 / 0",
            "task = asyncio.ensure_future(job()); await asyncio.wait([task]);",
            "pass",
        ],
    ),
    "partial": ("closure", 8, "score", ["x = array(8); score = functools.partial(np.dot, x)", "del x"]),
    "bound method": ("closure", 8, "predict", ["model = Net(); predict = model.forward", "del model"]),
    "default argument": ("closure", 8, "f.__defaults__", ["x = mib(8)\ndef f(data=x): pass", "del x"]),
    "cache of arrays": (
        "function-cache",
        12,
        "load",
        ["load = functools.cache(lambda i: array(4))", "load(1);", "load(2);", "load(3);"],
    ),
    "hook closure": (
        "hook",
        16,
        "_forward_hooks",
        [
            "model = Net()\ndef watch(seen):\n"
            "    model.register_forward_hook(lambda m, i, o: seen.append(mib(8)))\nwatch([])",
            *["model(batch[:1]).item();"] * 2,
        ],
    ),
    "exc_info": (
        "saved-exception",
        8,
        "info",
        ["def f():\n    x = array(8)\n    1 / 0\ntry: f()\nexcept Exception: info = sys.exc_info()"],
    ),
    "array slice": ("slice", 16, "head", ["head = array(16)[:10]"]),
    "slices in tuples": ("slice", 16, "rows[0][0]", ["rows = [(mib(8)[:4], 'label') for _ in range(2)]"]),
    "rows of a frame": (
        "slice",
        16,
        "df",
        ["df = pd.DataFrame(array(16).reshape(-1, 4))", "df = df.iloc[:5]"],
    ),
    "slice in a module's buffer": (
        "slice",
        16,
        "model.mean",
        ["model = Net(); model.register_buffer('mean', mib(16)[:4])"],
    ),
    "slices with their graphs": (
        "graph",
        32,
        "firsts",
        ["model = Net(); firsts = [model.body(batch).relu()[0] for _ in range(4)]"],
    ),
    "graph in eval mode": ("graph", 8, "eval mode", ["model = Net().eval(); scores = model(batch)"]),
    "idle graph": ("graph", 8, "loss", ["model = Net(); loss = model(batch).sum()", *IDLE]),
    "running total": (
        "graph",
        24,
        "total",
        ["model = Net(); total = 0", *["total += model(batch).sum()"] * 3],
    ),
    "graph in a module's buffer": (
        "graph",
        16,
        "model.average",
        [
            "model = Net(); model.register_buffer('average', torch.zeros(()))",
            *["model.average = model.average + model(batch).mean()"] * 2,
        ],
    ),
    "running total in one cell": (
        "graph",
        80,
        "10 separate forward passes",
        ["model = Net(); opt = torch.optim.SGD(model.parameters()); total = 0", TEN + "total += loss"],
    ),
    "running mean in an attribute": (
        "graph",
        80,
        "meter.mean",
        [
            "model = Net(); meter = types.SimpleNamespace(mean=0)",
            TEN + "meter.mean = 0.9 * meter.mean + 0.1 * loss * len(batch)",
        ],
    ),
    "running total under autocast": (
        "graph",
        60,
        "10 separate",
        [
            "model = Net().requires_grad_(); total = 0",
            "with torch.autocast('cpu'):\n    for _ in range(10): total += model(batch).float().mean()",
        ],
    ),
    "results joined by cat": (
        "graph",
        80,
        "10 separate",
        [
            "model = Net(); out = torch.empty(0, 1)",
            "for _ in range(10): out = torch.cat([out, model(batch)])",
        ],
    ),
    "losses in tuples": (
        "graph",
        32,
        "log[0][1]",
        ["model = Net(); log = [(step, model(batch).sum(), 'train') for step in range(4)]"],
    ),
    "losses in named tuples, under keys that are objects": (
        "graph",
        32,
        "log",
        [
            "model = Net(); Row = collections.namedtuple('Row', 'loss step')",
            "log = {object(): Row(model(batch).sum(), step) for step in range(4)}",
        ],
    ),
    "losses under awkward keys": (
        "graph",
        40,
        "log",
        [
            "model = Net()\n"
            "log = {k: model(batch).sum() for k in ('a`b', 'it\\'s', '{0}', '[\\n', float('nan'))}"
        ],
    ),
    "losses that were also displayed": (
        "graph",
        24,
        "losses",
        ["model = Net(); i = 'mine'; losses = [model(batch).sum() for _ in range(3)]", "losses[0]"],
    ),
    "slice in a frozen dataclass": (
        "slice",
        16,
        "row.head",
        ["import dataclasses; row = dataclasses.make_dataclass('Row', ['head'], frozen=True)(mib(16)[:4])"],
    ),
    "slice that was also displayed": ("slice", 16, "head", ["head = mib(16)[:4]", "head"]),
    "deleted model under two keys": (
        "stale-model",
        8,
        "saved",
        ["m = Net(); saved = {'best': m, 'last': m, 'epoch': 3}", "del m"],
    ),
    "deleted model in a list of tuples": (
        "stale-model",
        8,
        "runs",
        ["m = Net(); runs = [('a', m), (m,), (m, 1, m)]; first = runs[0]", "del m"],
    ),
    "deleted model under a key with a backtick": (
        "stale-model",
        8,
        "saved",
        ["m = Net(); saved = {'a`b': m}", "del m"],
    ),
    "deleted model in a cycle": (
        "stale-model",
        8,
        "kept",
        ["m = Net(); m.me = [m]; kept = {'m': m}; gc.collect(1)", "del m"],
    ),
    "growing by cat in an attribute": (
        "growing",
        16,
        "log.seen",
        ["log = types.SimpleNamespace(seen=mib(4))", *["log.seen = torch.cat([log.seen, mib(4)])"] * 3],
    ),
    "growing by a function of the user's": (
        "growing",
        12,
        "seen",
        ["from torch import cat as join; seen = torch.empty(0)", *["seen = join([seen, mib(4)])"] * 3],
    ),
    "growing list that is copied each time": (
        "growing",
        12,
        "rows",
        ["rows = []", *["rows = copy.deepcopy(rows) + [mib(4)]"] * 3],
    ),
    "checkpoint that training has moved on from": (
        "checkpoint",
        8,
        "`model`",
        [
            "saved = {'epoch': 3, 'weights': Net().state_dict()}",
            "model = Net(); resume = model.load_state_dict; resume(saved['weights']); del resume",
            "opt = torch.optim.SGD(model.parameters()); step(model, opt)",
        ],
    ),
    "gradients after local training": (
        "gradients",
        8,
        ".grad",
        ["model = Net(); model(batch[:1]).backward()", "model.eval();"],
    ),
    "growing list of arrays": (
        "growing",
        12,
        "outputs",
        ["outputs = []", *["outputs.append(array(4))"] * 3, "len(outputs)"],
    ),
    "growing attribute": (
        "growing",
        12,
        "log.rows['x']",
        [
            "log = types.SimpleNamespace(rows=collections.defaultdict(list))",
            *["log.rows['x'].append(mib(4))"] * 3,
        ],
    ),
    "growing by cat": (
        "growing",
        12,
        "seen",
        ["seen = torch.empty(0)", *["seen = torch.cat([seen, mib(4)])"] * 3],
    ),
}

HEALTHY = {
    "model used through a function": [
        "old = Net()\ndef teach(): return old(batch[:1]).item()",
        "new = Net()",
        *["teach(), new(batch[:1]).item();"] * 7,
    ],
    "model used through a method": [
        "old = Net()\nclass Loop:\n    @torch.no_grad()\n    def run(self): old(batch[:1]); new(batch[:1])",
        "new = Net(); loop = Loop()",
        *["loop.run()"] * 7,
    ],
    "model used under a magic": ["old = Net()", "new = Net()", *["%time old.eval(), new.eval();"] * 7],
    "two different idle models": [
        "encoder = Net()",
        "decoder = nn.Linear(1024, 1024)",
        *["decoder.eval();"] * 7,
    ],
    "ensemble": [
        "ensemble = [Net() for _ in range(4)]",
        *["sum(net(batch[:1]).item() for net in ensemble);"] * 3,
    ],
    "splits of a dataset, each made in its own cell": [
        "splits = {}",
        *(f"splits[{name!r}] = [mib(1) for _ in range(4)]" for name in ("train", "valid", "test")),
    ],
    "folds in use": [
        "folds = []\nfor _ in range(4):\n    net = Net()\n    folds.append(net)",
        "for each in folds: each.eval()",
        *IDLE,
    ],
    "frozen encoder and a head": [
        "encoder = nn.Sequential(nn.Linear(1024, 2048))",
        "head = nn.Sequential(nn.Linear(2048, 2))",
        *["head.eval();"] * 6,
    ],
    "saliency": ["model = Net().eval(); batch.requires_grad_(); score = model(batch).sum()"],
    "lazy loader": ["load = functools.lru_cache(1)(lambda: array(8))", "load();", "pass"],
    "best weights kept for later": [ADAM, "best = copy.deepcopy(model.state_dict())", *IDLE],
    "best model kept while the name is reused": ["model = Net()", "best = model", "model = Net()"],
    "handed over, then deleted": ["x = mib(8)", "data = torch.utils.data.TensorDataset(x); del x"],
    "deleted, but its holder is in use": [
        "x = mib(8); data = torch.utils.data.TensorDataset(x)",
        "del x",
        "data[0];",
    ],
    "result stored, name reused": ["preds = array(8); results = {'a': preds}", "preds = array(8)"],
    "split, then deleted": ["x = mib(16)", "train, test = x[: 3 * 2**20], x[3 * 2**20 :]", "del x"],
    "backbone under a new head": [
        "backbone = Net(); model = nn.Sequential(backbone, nn.ReLU())",
        "del backbone",
    ],
    "trainer deleted, model kept": ["model = Net(); trainer = library.Trainer(model)", "del trainer"],
    "compiled": ["model = Net()", "model = torch.compile(model, backend='eager')"],
    "optimising a tensor": [
        "image = mib(8).requires_grad_(); opt = torch.optim.Adam([image])",
        "image.sum().backward(); opt.step()",
    ],
    "forward stepped through": [
        "model = Net(); hidden = model.body(batch).relu()",
        "loss = model.head(hidden).sum()",
    ],
    "eval mode with an optimizer": [ADAM, "model.eval(); loss = model(batch).sum(); out = model(batch)"],
    "a loss in eval mode": ["model = Net().eval(); loss = model(batch).mean()"],
    "a loop that ends in eval": [
        ADAM,
        "for _ in range(2):\n    out = model(batch); out.sum().backward(retain_graph=True)\nmodel.eval();",
    ],
    "cells between forward and backward": ["model = Net(); loss = model(batch).sum()", *IDLE[:3]],
    "unrolled sequence": [
        "cell = nn.GRUCell(8, 256); h, loss, losses = torch.zeros(256, 256), 0, []",
        "for t in range(20):\n"
        "    h = cell(torch.ones(256, 8), h); losses.append(h.mean()); loss += losses[-1]",
    ],
    "a few passes for one backward": ["model = Net(); loss = sum(model(batch).mean() for _ in range(4))"],
    "one pass through many branches": [
        "heads = [nn.Linear(1024, 256) for _ in range(10)]",
        "losses = [head(batch).relu().mean() for head in heads]; loss = sum(losses)",
    ],
    "layer by layer under one name": [
        "layers = [nn.Linear(1024, 1024) for _ in range(3)]; x = batch",
        *[f"x = layers[{n}](x).relu()" for n in range(3)],
    ],
    "frozen for now": [ADAM, "model(batch[:1]).backward(); model.requires_grad_(False);"],
    "head replaced, optimizer in the next cell": [ADAM, "model.head = nn.Linear(2048, 2)"],
    "small model reloaded": [
        "model = nn.Linear(2, 2); opt = torch.optim.Adam(model.parameters())",
        "opt.step(); model = nn.Linear(2, 2)",
        "print(opt); opt.zero_grad(); model(torch.ones(2)).sum().backward()",
    ],
    "model used under another library's magic": [
        "get_ipython().register_magic_function(lambda line: None, magic_name='memit')",
        "old = Net()",
        "new = Net()",
        *["%memit old(batch)\nnew.eval();"] * 7,
    ],
    "a wider dtype": ["x = mib(4).to(torch.uint8)", "x = x.half()", "x = x.float()", "x = x.double()"],
    "gradients accumulating": ["model = Net()", *["model(batch[:1]).backward()"] * 4],
    "generator in use": [
        "def read():\n    shard = mib(8)\n    yield from range(9)\nstream = read()",
        *["next(stream);"] * 3,
    ],
    "closure in use": ["draw = (lambda data: lambda: len(data))(mib(8))", *["draw();"] * 5],
    "constant on a class": ["class Codec:\n    table = mib(8)\ncodec = Codec()", *IDLE],
    "named splits": ["data = {}", "data['train'] = mib(4)", "data['val'] = mib(4)", "data['test'] = mib(4)"],
    "new columns": [
        "df = pd.DataFrame({'a': array(4)})",
        "df['b'] = df.a * 2",
        "df['c'] = df.a * 3",
        "df['d'] = df.a * 4",
    ],
    "ring buffer": ["ring = []", *["ring.append(mib(2)); del ring[:-3]"] * 5],
    "bounded queue": ["jobs = queue.Queue(maxsize=9)", *["jobs.put(mib(2))"] * 4],
    "dataset built over cells, then used": [
        "images = []",
        *["images.append(mib(2))"] * 3,
        *["torch.stack(images).sum().item();"] * 2,
    ],
    "small things": [
        "torch.ones(100)",
        "piece = torch.ones(1000)[:1]",
        "loss = nn.Linear(4, 4).eval()(torch.ones(4))",
        *IDLE,
    ],
    "layer used in two ways": ["model = Net(); nn.utils.parametrizations.weight_norm(model.body);", *IDLE],
    "scripted, in training": [
        "model = torch.jit.trace(Net(), batch[:1]); opt = torch.optim.Adam(model.parameters())",
        *["step(model, opt)"] * 2,
    ],
    "scripted": ["model = torch.jit.trace(Net(), batch[:1])", *IDLE],
}


@pytest.fixture
def notebook(shell):
    return shell


@needs_glibc
@pytest.mark.parametrize("name", LEAKS)
def test_leak(notebook, name):
    kind, size, text, cells = LEAKS[name]
    notebook.cells(HELPERS, "gc.collect();", *cells)
    (finding,) = notebook.accusations()
    assert finding["kind"] == kind
    assert finding["bytes"] / MIB == pytest.approx(size, abs=0.2)
    assert text in " ".join([finding["summary"], *finding["paths"]])
    press = "nbmem.cleanup(*[f for f in nbmem.report().findings if f.verdict != 'cache']).to_dict()"
    before, result, after = notebook.value(f"in_use(), {press}, in_use()")
    assert (
        result["predicted"]["cpu"] == result["freed"]["cpu"] == pytest.approx(finding["bytes"], abs=MIB / 4)
    )
    assert before - after == pytest.approx(finding["bytes"], abs=4 * MIB)
    assert notebook.accusations() == []


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(notebook, name):
    if name.startswith("scripted") and not notebook.value("hasattr(torch.jit, 'trace')"):
        pytest.skip("this torch has no TorchScript")
    notebook.cells(HELPERS, *HEALTHY[name])
    assert notebook.accusations() == []


@needs_glibc
@pytest.mark.parametrize("name", LEAKS)
def test_the_fix_frees_what_was_promised(notebook, name):
    notebook.cells(HELPERS, "gc.collect();", *LEAKS[name][3])
    (finding,) = notebook.accusations()
    assert "nbmem" not in finding["fix"] or any(
        word in name for word in ("output", "slice that was also", "private")
    )
    before, mine = notebook.value("in_use(), globals().get('i')")
    notebook.run(finding["fix"])
    assert before - notebook.value("in_use()") == pytest.approx(finding["bytes"], abs=3 * MIB)
    assert notebook.accusations() == [] and mine in (None, notebook.value("globals().get('i')"))


def test_an_optimizer_that_misses_a_new_layer(notebook):
    notebook.cells(HELPERS, ADAM, "model.body = nn.Linear(1024, 2048)")
    (finding,) = notebook.accusations()
    assert "1 parameter that `model` no longer has" in finding["summary"]
    assert (finding["bytes"] // MIB, finding["safe"]) == (24, False)


def test_stale_takes_idle_models_with_their_optimizers(notebook):
    notebook.cells(HELPERS, ADAM, "newer = Net(); piece = mib(8)[:1]", *["newer.eval();"] * 5)
    assert notebook.value("nbmem.cleanup().freed['cpu']") < MIB
    assert "Freed 24 MiB" in notebook.run("%memclean --stale").text
    assert notebook.value("[n for n in ('model', 'opt', 'newer', 'piece') if n in globals()]") == [
        "newer",
        "piece",
    ]


def test_asking_nbmem_does_not_make_things_idle(notebook):
    notebook.cells(HELPERS, "model = Net(); loss = model(batch).sum()", *["%memreport"] * 6)
    assert notebook.accusations() == []


def test_a_scripts_globals_that_its_functions_need_are_left_alone(notebook):
    notebook.run(
        "%%writefile tool.py\nimport torch\ntable, spare = torch.ones(2**21), torch.ones(2**22)\n"
        "def size(): return len(table)"
    )
    notebook.cells("%run tool.py", "del table, spare")
    (finding,) = notebook.accusations()
    assert (finding["kind"], finding["bytes"]) == ("script", 16 * MIB)
    notebook.run("nbmem.cleanup(*nbmem.report().findings);")
    assert notebook.value("size()") == 2**21


@pytest.mark.parametrize("between", ["gc.collect()", "pass"])
def test_the_fix_for_a_cycle_with_no_name_finds_it_again_and_then_does_nothing(notebook, between):
    """A collection changes the order in which a search of the heap meets the weight and its gradient."""
    notebook.run(f"""
        gc.disable()
        weight = nn.Parameter(mib(8)); {between}
        watch = weakref.ref(weight.untyped_storage())
        weight.grad = torch.autograd.grad((weight * weight).sum(), weight, create_graph=True)[0]
        del weight
    """)
    (finding,) = notebook.accusations()
    notebook.cells("gc.enable(); gc.collect();", "mib(2)")
    assert finding["paths"] == ["<Parameter in an uncollectable cycle>"]
    assert "Freed 16 MiB" in notebook.run(finding["fix"]).text
    assert notebook.value("watch() is None")
    assert notebook.run(finding["fix"]).text == ""
    assert notebook.value("sum(map(torch.is_tensor, Out.values()))") == 1
