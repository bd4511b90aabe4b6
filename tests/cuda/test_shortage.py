"""Out of memory on a 1 GiB device. Always on cudasim, since a GPU's size cannot be ordered."""

import re

import pytest

from support.gpu import prepare
from support.kernel import Kernel

VGG = """
class VGG(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048))
    def forward(self, x): return self.layers(x)

class Trial:
    def train(self):
        self.net = VGG().cuda(); self.optimizer = torch.optim.Adam(self.net.parameters())
        self.net(torch.ones(64, 2048, device="cuda")).sum().backward(); self.optimizer.step()
    def destroy(self): pass

def search(trials, count=9):
    for _ in range(count):
        trials.append(Trial()); trials[-1].train(); trials[-1].destroy()
"""
MODELS = {
    "mlp": (
        "nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 2048), nn.ReLU(), "
        "nn.Linear(2048, 10))",
        "1024",
    ),
    "resnet": ("__import__('torchvision').models.resnet18()", "3, 128, 128"),
    "transformer": (
        "nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True), 4)",
        "128, 256",
    ),
}
STEP = """
model = {}.cuda(); optimizer = torch.optim.Adam(model.parameters())
def step(n):
    optimizer.zero_grad()
    model(torch.randn(n, {}, device="cuda")).square().mean().backward(); optimizer.step()
"""


@pytest.fixture(scope="module")
def small_gpu(simulated_environment):
    with Kernel(**simulated_environment, CUDASIM_CAPACITY_MIB="1024") as kernel:
        kernel.run("import torch._dynamo")
        yield kernel


@pytest.fixture
def notebook(small_gpu):
    prepare(small_gpu).run(
        "os.environ['CUDASIM_FOREIGN_MIB'] = '0'; torch.cuda.set_per_process_memory_fraction(1.0)"
    )
    return small_gpu


def explained(notebook, code):
    outcome = notebook.run(code, raises=True)
    assert outcome.error.startswith("OutOfMemoryError")
    return outcome.text.partition("Out of memory on cuda:0. ")[2]


def follow_advice(notebook, text):
    for command in re.findall(r"`(%mem(?:clean|undo)[^`]*)`", text.splitlines()[2]):
        notebook.run(command)


@pytest.mark.parametrize("code", ["search([])", "trials = []; search(trials)"])
def test_a_search_whose_destroy_is_empty(notebook, code):
    notebook.run(VGG)
    text = explained(notebook, code)
    held, number = re.search(r"old trials hold (\d+) MiB, in (\d) earlier VGG models", text).groups()
    assert int(held) == 128 * int(number) >= 512
    assert "That would be enough" in text
    follow_advice(notebook, text)
    notebook.run("search([], 3)")


def test_a_stale_optimizer_is_in_the_way(notebook):
    notebook.cells(STEP.format("nn.Linear(4096, 4096)", 4096) + "step(2)", "del model")
    text = explained(notebook, "x = torch.empty(2**27, device='cuda')")
    assert "A request for 512 MiB failed.\nStale memory: 256 MiB" in text
    follow_advice(notebook, text)
    notebook.run("x = torch.empty(2**27, device='cuda')")


def test_it_says_when_cleaning_would_not_be_enough(notebook):
    notebook.cells("x = mib(64); few = x[:3]", "del x")
    text = explained(notebook, "mib(800)")
    assert "The job is too large" in text
    assert "frees 64 MiB of leaks. That would not be enough" in text
    follow_advice(notebook, text)
    explained(notebook, "mib(800)")


def test_the_previous_error_is_in_the_way(notebook):
    notebook.run("def train(n): first = mib(400); mib(n)")
    assert "too large" in explained(notebook, "train(400)")
    assert "previous error's traceback still held 400 MiB" in explained(notebook, "train(1)")


def test_fragmentation(notebook):
    notebook.run("pins = [mib(4) for _ in range(160)][::5]")
    text = explained(notebook, "mib(256)")
    assert "Fragmentation" in text
    assert "That would be enough" in text
    follow_advice(notebook, text)
    notebook.run("mib(256).shape, len(pins)")


def test_another_process(notebook):
    notebook.run("os.environ['CUDASIM_FOREIGN_MIB'] = '500'")
    assert "Another process: 500 MiB" in explained(notebook, "mib(300)")
    assert "The job is too large" in explained(notebook, "mib(900)")


@pytest.mark.parametrize(("kind", "fraction"), [*((kind, 1.0) for kind in MODELS), ("transformer", 0.5)])
def test_the_recommended_batch_runs_and_a_quarter_more_does_not(notebook, kind, fraction):
    if kind == "resnet":
        pytest.importorskip("torchvision")
    notebook.run(STEP.format(*MODELS[kind]) + f"torch.cuda.set_per_process_memory_fraction({fraction})")
    notebook.run("fit = nbmem.fit(step); torch.cuda.reset_peak_memory_stats()")
    notebook.run("for _ in range(5): step(fit.batch_size)")
    assert notebook.value(
        "fit.peak_for(fit.batch_size) / torch.cuda.max_memory_allocated()"
    ) == pytest.approx(1, abs=0.05)
    notebook.run("optimizer.zero_grad(); optimizer.state.clear(); emptied();")
    explained(notebook, "for _ in range(5): step(fit.batch_size * 5 // 4)")


def test_batch_256_does_not_fit_one_gpu(notebook):
    notebook.run(STEP.format(*MODELS["transformer"]))
    cell = "batch_size = 256\nfor _ in range(5): step(batch_size)"
    text = explained(notebook, cell)
    assert "The job is too large" in text
    assert "model.layers[0]" in text
    assert "`%%memfit batch_size`" in text
    early = notebook.run(f"%%memfit batch_size\n{cell}", raises=None)
    assert "%memclean" in early.text + early.error
    notebook.run("%memclean")
    size = re.search(r"batch_size = (\d+)", notebook.run(f"%%memfit batch_size\n{cell}").text)[1]
    notebook.run(cell.replace("256", size))
