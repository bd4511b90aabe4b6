"""Out of memory on a 1 GiB device. Always on cudasim, since a GPU's size cannot be ordered."""

import re
import textwrap

import pytest

from support.gpu import GpuKernel, prepare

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
    with GpuKernel(simulated_environment, CUDASIM_CAPACITY_MIB="1024") as kernel:
        yield kernel


@pytest.fixture
def notebook(small_gpu):
    prepare(small_gpu).run(
        "os.environ.update(CUDASIM_FOREIGN_MIB='0', CUDASIM_NVML_PROCESSES='')\n"
        "torch.cuda.set_per_process_memory_fraction(1.0)"
    )
    return small_gpu


def explained(notebook, code):
    outcome = notebook.run(code, raises=True)
    assert outcome.error.startswith("OutOfMemoryError")
    return outcome.text.partition("Out of memory on cuda:0. ")[2]


def follow_advice(notebook, text):
    assert len(text.splitlines()) <= 5
    for command in re.findall(r"`(%mem(?:clean|undo|park)[^`]*)`", text.replace("`%memundo` brings", "")):
        notebook.run(command)


@pytest.mark.parametrize("code", ["search([])", "trials = []; search(trials)"])
def test_a_search_whose_destroy_is_empty(notebook, code):
    notebook.cells(VGG, "other = VGG().cuda(); other(mib(1)[:2048]).sum().backward()")
    text = explained(notebook, code)
    number, held = re.search(r"`trials`.* keeps (\d) trained VGG models.* with (\d+) MiB", text).groups()
    assert 128 * (int(number) - 1) < int(held) <= 128 * int(number)  # The last may be half made.
    assert "would be enough" not in text and "other" not in text.replace("another", "")
    follow_advice(notebook, text)
    notebook.run("search([], 3); other")


def test_a_stale_optimizer_is_in_the_way(notebook):
    notebook.cells(STEP.format("nn.Linear(4096, 4096)", 4096) + "step(2)", "del model")
    text = explained(notebook, "x = torch.empty(2**27, device='cuda')")
    assert "A request for 512 MiB failed.\nStale memory: 256 MiB" in text and "That would be enough" in text
    follow_advice(notebook, text)
    notebook.run("x = torch.empty(2**27, device='cuda')")


def test_it_says_when_cleaning_would_not_be_enough(notebook):
    notebook.cells("x = mib(64); few = x[:3]", "del x")
    text = explained(notebook, "mib(800)")
    assert "The job is too large" in text and "memfit" not in text
    assert "frees 64 MiB. That would not be enough" in text
    follow_advice(notebook, text)
    explained(notebook, "mib(800)")


def test_the_previous_error_is_in_the_way(notebook):
    notebook.run("def train(n): first = mib(400); mib(n)")
    assert "too large" in explained(notebook, "train(400)")
    text = explained(notebook, "train(400)")
    assert "previous error's traceback still held 400 MiB" in text and "would be enough" not in text
    notebook.run("%memclean")
    explained(notebook, "train(400)")
    text = explained(notebook, "train(1)")
    assert "That would be enough" in text
    follow_advice(notebook, text)
    notebook.run("train(1)")


LOADS = {
    "layer by layer": "return nn.Sequential(*[nn.Linear(2048, 2048, device='cuda') for _ in range(n)])",
    "into a list": "layers = []\n    for _ in range(n): layers.append(nn.Linear(2048, 2048, device='cuda'))"
    "\n    return nn.Sequential(*layers)",
    "moved": "return nn.Sequential(*[nn.Linear(2048, 2048, device='meta') for _ in range(n)])"
    ".to_empty(device='cuda')",
}


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("name", ["sketcher", "painter"])
def test_a_second_model_does_not_fit_beside_the_first(notebook, load, name):
    notebook.cells(f"def load(n):\n    {LOADS[load]}", "painter = load(26); data = mib(40)", "painter")
    cell = f"{name} = load(26); len(data)"
    text = explained(notebook, cell)
    assert re.match(r"`painter` and `Out\[\d+\]` hold 416 MiB", text.splitlines()[1])
    assert "That would be enough" in text and not re.search("trial|memfit|data", text)
    follow_advice(notebook, text)
    notebook.run(cell)


@pytest.mark.parametrize("load", LOADS)
def test_a_model_that_is_too_large_by_itself(notebook, load):
    notebook.cells(f"def load(n):\n    {LOADS[load]}", "small = load(3)")
    text = explained(notebook, "model = load(60)")
    assert text.splitlines()[1].startswith("The job is too large")
    assert not re.search("trial|memfit|batch|would be enough", text)


def test_what_the_cell_uses_is_not_offered(notebook):
    notebook.cells("data = mib(400)\ndef size(): return len(data)")
    text = explained(notebook, "torch.empty(size(), device='cuda')")
    assert "too large" in text and "%memclean" not in text
    assert "It also uses `data`, which holds 400 MiB." in text


def test_its_command_does_not_go_on_to_offer_what_the_cell_uses(notebook):
    notebook.run("model = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 10)).cuda()")
    text = explained(notebook, "rows = []\nwhile True: rows.append(model(mib(2).view(-1, 512)))")
    command = re.search(r"`(%memclean .*sys.last_traceback)`", text)[1]
    assert "model" not in notebook.run(command).text


def test_enough_allows_for_what_the_cell_left_behind(notebook):
    notebook.run("spare = mib(200)")
    cell = "first = mib(300); second = mib(300)"
    text = explained(notebook, cell)
    assert "That would be enough" in text
    follow_advice(notebook, text)
    notebook.run(cell)


SUM = """total = 0
for _ in range(250):
    loss = model(torch.ones(1024, 8, device='cuda')).mean(); total += loss"""


@pytest.mark.parametrize(
    "cell", [SUM, f"def run():\n{textwrap.indent(SUM, '    ')}\nrun()"], ids=["cell", "function"]
)
def test_a_running_total_of_losses(notebook, cell):
    notebook.run("model = nn.Sequential(nn.Linear(8, 1024), nn.ReLU(), nn.Linear(1024, 1)).cuda()")
    text = explained(notebook, cell)
    assert "graphs are piling up: `total`" in text and ".item()" in text and "would be enough" not in text
    follow_advice(notebook, text)
    assert notebook.value("torch.cuda.memory_allocated()") < 40 * 2**20


def test_a_long_sequence_gets_both_remedies(notebook):
    notebook.run("cell = nn.RNNCell(8, 1024).cuda(); x, h = torch.ones(1024, 8, device='cuda'), None")
    text = explained(notebook, "for _ in range(250): h = cell(x, h)")
    assert "too large" in text and "`.detach()`" in text and "one long sequence" in text


def test_results_that_pile_up(notebook):
    text = explained(notebook, "extra, feats = mib(64), []\nwhile True: feats.append(mib(4))")
    assert "piling up: `feats`" in text and not re.search("memfit|would be enough", text)
    follow_advice(notebook, text)
    assert notebook.value("torch.cuda.memory_allocated()") < (64 + 40) * 2**20


def test_another_library_in_the_kernel(notebook):
    notebook.run("""
        import ctypes
        runtime, block = ctypes.CDLL(None), ctypes.c_void_p()
        assert runtime.cudaMalloc(ctypes.byref(block), ctypes.c_size_t(500 * 2**20)) == 0
    """)
    text = explained(notebook, "mib(400)")
    hidden = explained(notebook, "os.environ['CUDASIM_NVML_PROCESSES'] = 'nomemory'; mib(400)")
    notebook.run("runtime.cudaFree(block); mib(400);")
    assert text.splitlines()[1].startswith("Another library in this kernel: 800 MiB")
    assert hidden.splitlines()[1].startswith(
        "Not PyTorch: 800 MiB is held by another library in this kernel, or"
    )
    assert "End those" not in hidden


@pytest.mark.parametrize(
    "pins",
    ["[mib(4) for _ in range(160)][::5]", "[torch.empty(2**14, device='cuda') for _ in range(10_240)][::5]"],
    ids=["a few", "a batch"],
)
def test_fragmentation(notebook, pins):
    notebook.run(f"pins = {pins}")
    text = explained(notebook, "mib(256)")
    assert "Fragmentation" in text
    assert "That would be enough" in text
    follow_advice(notebook, text)
    notebook.run("mib(256).shape, len(pins)")


def test_another_process(notebook):
    notebook.run("os.environ['CUDASIM_FOREIGN_MIB'] = '500'")
    assert "Another process: 500 MiB" in explained(notebook, "mib(300)")
    assert "The job is too large" in explained(notebook, "mib(900)")


@pytest.mark.parametrize("view", ["", "nomemory"])
def test_a_memory_fraction_is_not_blamed_on_others(notebook, view):
    notebook.run(f"os.environ.update(CUDASIM_FOREIGN_MIB='300', CUDASIM_NVML_PROCESSES={view!r})")
    text = explained(notebook, "torch.cuda.set_per_process_memory_fraction(0.25); x = mib(200); mib(100)")
    assert "caps it at 256 MiB of the device's 1.0 GiB" in text and "process:" not in text
    assert "Not PyTorch" not in text


def test_an_error_with_new_words_is_known_by_its_class(notebook):
    outcome = notebook.run("x = mib(1); raise torch.OutOfMemoryError('It is full.')", raises=True)
    assert outcome.text.startswith("Out of memory on cuda:0.")


def test_parking_is_offered_beside_another_process(notebook):
    notebook.run("os.environ['CUDASIM_FOREIGN_MIB'] = '400'; painter = nn.Linear(8192, 8192, device='cuda')")
    text = explained(notebook, "mib(150)")
    assert "Another process: 400 MiB" in text and "Or make room here: `painter` holds 256 MiB" in text
    notebook.cells(re.search(r"%mempark[^`]+", text)[0], "mib(150);")


def test_the_first_tensor_on_the_device_is_too_large(simulated_environment):
    with GpuKernel(simulated_environment, CUDASIM_CAPACITY_MIB="1024") as kernel:
        kernel.run("%load_ext nbmem\nimport torch")
        assert "The job is too large" in explained(kernel, "big = torch.empty(200 * 2**20, device='cuda')")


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
    cell = "steps = 5\nrows = 256\nfor _ in range(steps): step(rows)"
    text = explained(notebook, cell)
    assert "The job is too large" in text
    assert "the most in `model.layers" in text
    assert "`%%memfit rows`" in text
    early = notebook.run(f"%%memfit rows\n{cell}", raises=None)
    assert "%memclean" in early.text + early.error
    notebook.run("%memclean")
    size = re.search(r"rows = (\d+)", notebook.run(f"%%memfit rows\n{cell}").text)[1]
    notebook.run(cell.replace("256", size))
