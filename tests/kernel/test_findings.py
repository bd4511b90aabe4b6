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
        "silently schedules the old",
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
    "idle graph": ("graph", 8, "loss", ["model = Net(); loss = model(batch).sum()", "pass"]),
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


@pytest.mark.parametrize(
    "name",
    [
        "alias of a deleted model",
        "deleted array in a dict",
        "array slice",
        "running total",
        "rows of a frame",
        "growing attribute",
    ],
)
def test_the_advice_is_code_that_works(notebook, name):
    notebook.cells(HELPERS, *LEAKS[name][3])
    (finding,) = notebook.accusations()
    notebook.run(next(code for code in finding["advice"].split("`")[1::2] if "..." not in code))
    notebook.run("gc.collect();")
    assert notebook.accusations() == []


def test_an_optimizer_that_trains_the_wrong_model_is_flagged_at_any_size(notebook):
    notebook.cells(
        "model = nn.Linear(2, 2); opt = torch.optim.SGD(model.parameters())", "model = nn.Linear(2, 2)"
    )
    (finding,) = notebook.accusations()
    assert "does not train the new `model`" in finding["summary"]
    assert "opt = torch.optim.SGD(model.parameters(), ...)" in finding["advice"]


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
    notebook.cells(HELPERS, "model = Net(); loss = model(batch).sum()", *["%memreport"] * 3)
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
