"""Parking on a 1 GiB device, always on cudasim. It keeps the bytes of copies, but computes nothing."""

import re

import pytest

from support.gpu import GpuKernel, prepare

LOAD = """
    def load(n=26):
        layers = [nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(n)]
        return nn.Sequential(*layers).requires_grad_(False)
    def taken(): return torch.cuda.memory_allocated() >> 20
    def place(name): return next(globals()[name].parameters()).device.type
    x = torch.ones(4, 2048, device="cuda"); load(1)(x);
"""


@pytest.fixture(scope="module")
def small_gpu(simulated_environment):
    with GpuKernel(simulated_environment, CUDASIM_CAPACITY_MIB="1024") as kernel:
        kernel.warm_up()
        yield kernel


@pytest.fixture
def notebook(small_gpu):
    prepare(small_gpu).run(LOAD)
    return small_gpu


def places(kernel, *names):
    return kernel.value(f"list(map(place, {names}))")


def test_two_models_that_do_not_fit_together_take_turns(notebook):
    notebook.run("painter = load()")
    advice = notebook.run("sketcher = load()", raises=True).text
    notebook.cells(
        *re.findall(r"`(%mem(?:park|clean)[^`]*)`", advice), "sketcher = load()", "%mempark sketcher"
    )
    notebook.run("def sketch(): return sketcher(x).shape")
    assert notebook.run("painter(x);").text.endswith("Woke `painter` (416 MiB to cuda:0).\n")
    turns = [("sketch();", "painter"), ("painter(x);", "sketcher"), ("globals()['sketcher'](x);", "painter")]
    for cell, other in turns * 2:
        was_awake = places(notebook, other) == ["cuda"]
        lines = re.findall(r"^Woke.*", notebook.run(cell).text, re.M)
        assert [f"parked `{other}` again" in line for line in lines] == [True] * was_awake
        assert places(notebook, other) == ["cpu"] and 416 <= notebook.value("taken()") < 440


@pytest.mark.parametrize("option", ["", "--disk"])
def test_all_that_trains_with_it_leaves_and_comes_back_bit_for_bit(notebook, option):
    notebook.run("""
        before = taken()
        model = nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2048), nn.LSTM(2048, 8)).cuda()
        model[1].weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters())
        loss = model[:2](x).sum(); loss.backward(); optimizer.step()
        def everything():
            state = (each for entry in optimizer.state.values() for each in entry.values())
            return [*model.parameters(), model[0].weight.grad, *state]
        for each in everything(): each.data.copy_(torch.rand(each.shape))
        del each
        def digest():
            return [(id(t), t.device.type, hash(t.detach().cpu().numpy().tobytes())) for t in everything()]
        torch._C._cuda_clearCublasWorkspaces()
    """)
    expected, held = notebook.value("digest(), taken()")
    assert "stays" not in notebook.run(f"%mempark model {option}").text
    assert notebook.value("taken(), emptied()") == [0, 0] and held >= 64
    rows = {(row["name"], row["parked"]) for row in notebook.report()["holders"]}
    assert rows >= {(name, "disk" if option else "ram") for name in ("model", "optimizer")}
    assert notebook.value("digest(), taken()") == [expected, held]
    notebook.run("optimizer.zero_grad(); model[:2](x).sum().backward(); optimizer.step()")
    assert notebook.value("len({each.untyped_storage().data_ptr() for each in model[2].parameters()})") == 1


def test_the_least_recently_used_goes_first_and_only_what_was_parked_before(notebook):
    notebook.cells("big = load(14)", "%mempark big", "a, b, never, rebound = (load(9) for _ in range(4))")
    notebook.cells("%mempark a b rebound", "rebound = load(9)", "a(x);", "b(x);", "a(x);")
    names = "big", "a", "b", "never", "rebound"
    assert "parked `b` again" in notebook.run("big(x);").text
    assert places(notebook, *names) == ["cuda", "cuda", "cpu", "cuda", "cuda"]
    outcome = notebook.run("a(x), big(x), b(x)", raises=True)
    assert outcome.text.count("Could not wake `b`: that needs 144 MiB") == 1
    assert places(notebook, *names) == ["cuda", "cuda", "cpu", "cuda", "cuda"]


def test_a_graph_that_keeps_the_other_model_is_named(notebook):
    notebook.cells("a = load().requires_grad_()", "%mempark a", "b = load()", "%mempark b", "y = a(x)")
    text = notebook.run("b(x)", raises=True).text
    assert "Could not wake `b`" in text and "Graphs are held by `y`" in text
    notebook.cells("del y", "b(x);")


def test_a_wake_up_that_fails_halfway_goes_back(notebook):
    notebook.cells("model = load()", "%mempark model", "pins = [mib(4) for _ in range(140)][::5]")
    before = notebook.value("taken()")
    assert "Could not wake `model`" in notebook.run("%memwake model", raises=True).error
    assert notebook.value("taken()") == before
    notebook.cells("del pins", "model(x);")


def test_a_miss_gives_torchs_error_and_the_command(notebook):
    notebook.cells("data = mib(4)", "%mempark data")
    outcome = notebook.run("globals()['data'] + mib(4)", raises=True)
    assert "same device" in outcome.error
    notebook.cells(re.search(r"`(%memwake data)`", outcome.text)[1], "globals()['data'] + mib(4);")
    assert "%memwake" not in notebook.run("mib(1) + mib(1).cpu()", raises=True).text


def test_a_captured_graph_keeps_all_in_place(notebook):
    notebook.run("""
        model, graph = load(1), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): y = model(x)
    """)
    assert "16 MiB stays on cuda:0, since a captured CUDA graph" in notebook.run("%mempark model").text
    notebook.cells("del graph, y", "%mempark model")
    assert places(notebook, "model") == ["cpu"]


def test_too_little_ram_moves_nothing(notebook):
    notebook.run("model = load()")
    notebook.run(f"%memguard {notebook.report()['devices']['cpu']['counted'] + 2**28}")
    error = notebook.run("%mempark model", raises=True).error
    assert "Nothing was parked: it needs 416 MiB of RAM" in error and "--disk" in error
    assert notebook.value("taken()") >= 416
    notebook.cells("%mempark model --disk", "assert taken() < 32", "model(x);", "%memguard on")


def test_from_ram_to_disk_and_through_undo(notebook):
    notebook.cells("model = load(2)", "%mempark model")
    assert notebook.value("nbmem.cells()[-1]._held['model (parked)', 'cpu']") == 2**25
    notebook.cells("%mempark model --disk", "%memclean model", "%memundo")
    assert places(notebook, "model") == ["cpu"]
    notebook.run("globals()['model'](x);")
    assert places(notebook, "model") == ["cuda"]


def test_an_object_around_a_transformer(notebook):
    pytest.importorskip("transformers")
    notebook.run("""
        import transformers
        config = transformers.BertConfig(num_hidden_layers=1, vocab_size=512)
        class Trainer:
            def __init__(self):
                self.parts = {"model": transformers.BertForMaskedLM(config).cuda().eval()}
                self.optimizer = torch.optim.Adam(self.parts["model"].parameters())
            def __call__(self): self.parts["model"](torch.ones(1, 8, dtype=int, device="cuda"))
        before = taken(); trainer = Trainer(); trainer();
    """)
    assert "stays" not in notebook.run("%mempark trainer").text and notebook.value("taken() - before") == 0
    notebook.run("trainer();")


def test_the_way_to_disk_and_back_needs_no_room_in_ram(simulated_environment):
    with GpuKernel(simulated_environment) as kernel:
        prepare(kernel).run("""
            def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
            model = nn.Sequential(*(nn.Linear(768, 3072, device="cuda") for _ in range(40)))
            torch.empty(30 * 2**18)  # From now on, malloc keeps freed blocks of up to this size.
            nbmem.report(); open("/proc/self/clear_refs", "w").write("5")
        """)
        before = kernel.value("peak()")
        kernel.cells("%mempark model --disk", "%memwake model", "%memclean model", "%memundo")
        assert kernel.value("peak()") - before < 64 and kernel.value("model[0].weight.is_cuda")
