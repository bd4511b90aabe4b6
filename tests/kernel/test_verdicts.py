"""A finding says only what was seen, whatever the variables are called."""

import pytest

from nbmem.ipython.magics import MemoryMagics
from nbmem.tracking.mentions import OWN_MAGICS
from support import needs_glibc
from support.kernel import MIB

HELPERS = """
import collections, copy
def Net(width=1024): return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
def train(net, optimizer):
    optimizer.zero_grad(); net(torch.ones(net[0].in_features)).backward(); optimizer.step()
batch = torch.ones(512, 1024)
"""


@pytest.fixture
def notebook(shell):
    shell.run(HELPERS)
    return shell


def said(notebook):
    return " ".join(each["summary"] for each in notebook.accusations())


@pytest.mark.parametrize(
    ("cell", "verdict"),
    [
        ("kept = [model(batch).mean() for _ in range(3)]", "leak"),
        ("kept = sum(nn.functional.mse_loss(model(batch), batch[:, :1]) for _ in range(9))", "leak"),
        ("kept = [model(batch).log_softmax(0)[0, 0] for _ in range(9)]", "suspect"),
        ("kept = [model(batch) for _ in range(3)]", "suspect"),
        ("kept = model.eval()(batch)", "suspect"),
        ("kept = Net()(batch)", "suspect"),
    ],
)
def test_a_graph_is_only_a_leak_if_no_backward_needs_it_to_wait(notebook, cell, verdict):
    notebook.cells("model = Net()", cell)
    (finding,) = notebook.accusations()
    assert (finding["kind"], finding["verdict"]) == ("graph", verdict)
    assert finding["advice"].startswith("If no backward is coming") == (verdict == "suspect")


def test_a_graph_that_has_no_memory_does_not_hide_another(notebook):
    notebook.run("shapes = nn.Linear(4, 4, device='meta')(torch.ones(4, device='meta'))")
    notebook.cells("model = Net()", "kept = [model(batch).mean() for _ in range(3)]")
    assert [each["kind"] for each in notebook.accusations()] == ["graph"]


@pytest.mark.parametrize(("cell", "verdict"), [("del model", "leak"), ("model = Net()", "suspect")])
def test_only_a_del_proves_that_a_model_should_be_gone(notebook, cell, verdict):
    notebook.cells("model = Net(); out = model(batch[0])", cell)
    assert [each["verdict"] for each in notebook.accusations()] == [verdict]


# The training bug

TRAINED = "model = Net({0}); opt = torch.optim.{1}; train(model, opt)"
NOT_STEPPED = {
    "reloaded for inference": ["train(model, opt); model = Net(4).eval(); model(torch.ones(4));"],
    "optimizer to come": ["model = Net(4)"],
    "optimizer made in the next cell": ["model = Net(4)", "opt = torch.optim.SGD(model.parameters())"],
    "only looked at": ["model = Net(4)", "print(opt); opt.zero_grad(); model(torch.ones(4)).backward()"],
    "another one trains it": [
        "model = Net(4); new = torch.optim.SGD(model.parameters())",
        "train(model, new)",
    ],
    "new layer": ["model[2] = nn.Linear(4, 1)"],
    "new optimizer, old scheduler": [
        "sched = torch.optim.lr_scheduler.StepLR(opt, 1)",
        "opt = torch.optim.SGD(model.parameters())",
        "train(model, opt)",
    ],
}
STEPPED = {
    "in a later cell": ["model = Net(4)", "train(model, opt)"],
    "in the same cell": ["model = Net(4); train(model, opt)"],
    "by a scaler": ["model = Net(4)", "torch.amp.GradScaler('cpu', enabled=False).step(opt)"],
    "beside an unused one at the address of one that was stepped": [
        "model = Net(4); others = [torch.optim.SGD(model.parameters()) for _ in range(50)]",
        "addresses = {id(each) for each in others if not each.step()}; others.clear(); gc.collect()\n"
        "others = [object.__new__(torch.optim.SGD) for _ in range(20_000)]\n"
        "others = next(each for each in others if id(each) in addresses)\n"
        "others.__init__(model.parameters())",
        "train(model, opt)",
    ],
    "after a new layer": ["model[2] = nn.Linear(4, 1)", "train(model, opt)"],
}


@pytest.mark.parametrize("name", NOT_STEPPED)
def test_no_training_bug_until_the_old_optimizer_is_stepped(notebook, name):
    notebook.cells(TRAINED.format(4, "Adam(model.parameters())"), *NOT_STEPPED[name])
    assert notebook.accusations() == []


def test_a_large_old_optimizer_is_a_leak_but_no_training_bug(notebook):
    notebook.cells(TRAINED.format(1024, "Adam(model.parameters())"), "model = Net()")
    assert "model that is gone" in said(notebook) and "step" not in said(notebook)


@pytest.mark.parametrize("name", STEPPED)
def test_the_training_bug_is_shown_at_any_size(notebook, name):
    notebook.cells(TRAINED.format(4, "Adam(model.parameters())"), *STEPPED[name])
    assert "It was stepped in cell" in said(notebook) and "does not train" in said(notebook)


@pytest.mark.parametrize("width", [4, 1024])
def test_memtrack_warns_in_the_cell_that_first_steps_the_old_optimizer(notebook, width):
    notebook.cells(TRAINED.format(width, "Adam(model.parameters())"), f"model = Net({width})")
    assert "does not train the new `model`" in notebook.run("%%memtrack\ntrain(model, opt)").text


@pytest.mark.parametrize(
    "optimizer",
    [
        "AdamW(model.parameters(), 0.1, betas=(0.5, 0.9))",
        "SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)",
        "RMSprop(model.parameters())",
    ],
)
@pytest.mark.parametrize("also", ["pass", "del torch"])
def test_its_fix_makes_an_optimizer_that_trains_the_new_model(notebook, optimizer, also):
    notebook.cells(
        TRAINED.format(4, optimizer), "settings = dict(opt.defaults)", *STEPPED["in a later cell"], also
    )
    (finding,) = notebook.accusations()
    assert finding["fix"] in finding["advice"]
    notebook.cells(finding["fix"], "import torch; before = model[2].bias.item(); train(model, opt)")
    assert notebook.value("model[2].bias.item() != before and opt.defaults == settings")
    assert notebook.accusations() == []


def test_a_scheduler_that_drives_the_old_optimizer(notebook):
    cells = NOT_STEPPED["new optimizer, old scheduler"]
    notebook.cells(TRAINED.format(4, "Adam(model.parameters())"), *cells, "train(model, opt); sched.step()")
    assert "`sched` still schedules the old optimizer" in said(notebook)


def test_the_hook_that_sees_steps_goes_on_unloading(notebook):
    hooks = "len(sys.modules['torch.optim.optimizer']._global_optimizer_post_hooks)"
    assert notebook.value(hooks) == 1
    notebook.run("%unload_ext nbmem")
    assert notebook.value(hooks) == 0
    notebook.run("%load_ext nbmem")


# Checkpoints


@pytest.mark.parametrize("joined", [False, True], ids=["two cells", "one cell"])
def test_a_checkpoint_is_compared_with_the_model_that_got_it(notebook, joined):
    cells = ["weights = copy.deepcopy(model.state_dict())", "twin = Net(); twin.load_state_dict(weights);"]
    notebook.cells("model = Net()", *(["\n".join(cells)] if joined else cells))
    assert "weights of `twin`" in said(notebook) and "`model`" not in said(notebook)


def test_a_checkpoint_that_was_only_mentioned_is_not_accused(notebook):
    notebook.cells(
        "net, a = Net(), Net().state_dict(); b = copy.deepcopy(a); b['2.weight'] += 1",
        "net.load_state_dict(a); print(len(b))",
    )
    assert [each["fix"] for each in notebook.accusations()] == ["del a"]


# Names and words


@pytest.mark.parametrize("later", [False, True])
def test_no_name_makes_a_winner(notebook, later):
    found = []
    for name in ("best", "asbestos", "winner"):
        cells = ["nets = [Net() for _ in range(3)]", f"{name} = nets[1]"]
        notebook.cells(*(cells if later else ["; ".join(cells)]))
        found.append([each["kind"] for each in notebook.accusations()])
        notebook.run(f"del nets, {name}")
    assert found == [["old-trials"] * later] * 3


def test_only_nbmems_own_magics_leave_a_name_idle():
    assert set(OWN_MAGICS) == {name for table in MemoryMagics.magics.values() for name in table}


def test_a_librarys_own_tables_are_not_accused_at_any_threshold(notebook):
    notebook.cells(
        "%config Nbmem.threshold = '1KiB'",
        "import colorsys; colorsys._tables = [np.ones(2**17), torch.ones(2**14)]",
        "class Image: pass\nimage = Image(); image.table = colorsys._tables[1]",
        "image = Image()",
    )
    found = notebook.accusations()
    notebook.run("del colorsys._tables")
    assert found == []


FIGURE = "ax = Figure().subplots(); ax.imshow(np.ones(({0}, {0})))"


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        (FIGURE.format(1024), []),
        (FIGURE.format(3072), ["garbage"]),
        ("ring = [torch.ones(256) for _ in range(2000)]; ring.append(ring)", ["garbage"]),
        ("ring = [mib(2)]; ring.append(ring)", ["garbage"]),
        ("ring = type('Ring', (), {})(); ring.ring, ring.data = ring, np.ones(2**20)", ["garbage"]),
        ("frame, data = sys._getframe(), np.ones(2**20)", ["garbage"]),
    ],
)
def test_the_garbage_of_a_library_is_only_shown_when_it_is_large(notebook, body, kinds):
    notebook.cells("from matplotlib.figure import Figure", f"def work(): {body}; gc.collect(1)\nwork()")
    assert [each["kind"] for each in notebook.accusations()] == kinds


@pytest.mark.parametrize("base", ["tuple", "list", "collections.deque"])
def test_a_report_runs_no_code_of_a_containers_subclass(notebook, base):
    notebook.cells(
        f"calls = []\nclass Row({base}): pass\n"
        "names = '__iter__ __len__ __getitem__ __contains__ __bool__ __repr__ __eq__ __reversed__'\n"
        "for name in names.split():\n"
        "    setattr(Row, name, lambda *_, name=name: calls.append(name))",
        "model = Net(); trials = [Row([Net(), 0.5]) for _ in range(3)]; kept = Row([model]); rows = []",
        "losses = Row([Net()(batch).mean(), mib(8)[:1], np.ones(2**20)[:1]]); del model",
        *["rows.append(Row([mib(2)]))"] * 3,
    )
    assert len(notebook.accusations()) >= 3
    assert notebook.value("calls") == []


# A model that was merged, as peft does it

MERGED = """
class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.adapter = base.requires_grad_(False), nn.Linear(1024, 512)
class Trainer:
    def __init__(self, model): self.model, self.opt = model, torch.optim.SGD(model.adapter.parameters())
base = Net(); model = Adapted(base); trainer = Trainer(model); watch = weakref.ref(base)
"""


def test_stale_takes_a_merged_model_in_one_pass(notebook):
    notebook.cells(MERGED, "model = model.base", "del model", "%memclean --stale")
    assert notebook.value("watch() is None")


@needs_glibc
def test_what_undo_refers_to_does_not_hide_what_a_del_frees(notebook):
    notebook.cells(MERGED, "%memclean model trainer")
    (row,) = (each for each in notebook.report()["holders"] if each["name"] == "base")
    frees = notebook.value("nbmem.why(base).paths[0].frees['cpu']")
    before = notebook.value("in_use()")
    notebook.run("del base")
    assert row["retained"] == frees == pytest.approx(before - notebook.value("in_use()"), abs=MIB)
