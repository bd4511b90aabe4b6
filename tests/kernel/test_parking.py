"""Parking on disk, with real arithmetic. RAM is read from the system, and disk space from the mappings."""

import re

import pytest
import torch

from support import needs_glibc
from support.kernel import MIB
from support.widgets import Widgets

pytestmark = needs_glibc
IS_OLD_TORCH = torch.__version__ < "2.8"
HELPERS = """
    import copy, io, os, threading, time, types
    def ram():
        __import__("ctypes").CDLL(None).malloc_trim(0)
        return int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]) / 1024
    def on_disk():
        spans = (line.split()[0].split("-") for line in open("/proc/self/maps") if ".parked" in line)
        return round(sum(int(end, 16) - int(start, 16) for start, end in spans) / 2**20)
    def net(): return nn.Sequential(nn.Linear(1024, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 1024))
    def train(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 1024)).square().mean()
            loss.backward()
            optimizer.step()
        return loss
"""
TRAINED = "model = net(); optimizer = torch.optim.Adam(model.parameters()); loss = train(model, optimizer)"


@pytest.fixture
def notebook(notebook):
    notebook.run(HELPERS)
    return notebook


def on_disk(kernel):
    return kernel.value("on_disk()")


def test_training_goes_on_as_if_it_had_never_been_parked(notebook):
    def weights_after(between):
        notebook.run(f"torch.manual_seed(0); {TRAINED}")
        for _ in range(3):
            notebook.cells(between, "loss = train(model, optimizer)")
        return notebook.value("[hash(each.numpy().tobytes()) for each in model.state_dict().values()]")

    assert weights_after("%mempark model --disk\nassert on_disk() == 64") == weights_after("pass")


def test_ram_is_given_back_and_deleting_frees_the_copy(notebook):
    made = notebook.run(TRAINED).count
    before = notebook.value("ram()")
    assert "Parked `model` on disk: 64 MiB from RAM" in notebook.run("%mempark model --disk").text
    assert before - notebook.value("ram()") == pytest.approx(64, abs=4)
    report = notebook.report()
    rows = {row["name"]: (row["parked"], row["cell"]) for row in report["holders"]}
    assert rows["model"] == rows["optimizer"] == ("disk", made)
    assert "32 MiB  on disk  Sequential" in notebook.run("%mempark").text
    assert "Parked on disk" in notebook.run("figure = %memplot -o\nfigure.axes[-1].get_title('left')").result
    if not IS_OLD_TORCH:
        assert notebook.run("loss.item();").text == "" and on_disk(notebook) == 64
    notebook.run("del model, optimizer, loss")
    assert on_disk(notebook) == 0 and "Nothing is parked" in notebook.run("%mempark").text


def test_identity_ties_views_and_hooks_are_kept(notebook):
    notebook.run("""
        model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)); model[1].weight = model[0].weight
        calls = []
        model.register_forward_pre_hook(lambda *_: calls.append("forward"))
        model[0].weight.register_hook(lambda _: calls.append("backward"))
        weight, row, state = model[0].weight, model[0].weight[3], model.state_dict()
        version, waves = weight._version, torch.randn(2**16, dtype=torch.cfloat)
        with torch.inference_mode(): inferred = torch.ones(2**18)
        box = dict(model=model, waves=waves.conj()[::2].detach(), inferred=inferred)
        box["wide"] = mib(1)[:1].expand(9)
        expected = waves.conj()[::2].resolve_conj()
    """)
    assert "stays" not in notebook.run("%mempark box --disk").text
    assert "Woke `box`" in notebook.run("%memwake box").text and on_disk(notebook) == 0
    notebook.run("""
        assert model[1].weight is weight and weight._version == version and weight.is_leaf
        assert inferred.is_inference() and torch.equal(box["waves"], expected)
        assert box["wide"].stride() == (0,)
        (model(torch.ones(512)).sum() + row.sum()).backward()
        state["0.weight"].fill_(7)
        assert row.sum() == 7 * 512 and calls == ["forward", "backward"]
        assert [len(each._forward_pre_hooks) for each in model.modules()] == [1, 0, 0]
    """)


@pytest.mark.parametrize(
    "use",
    [
        "model",
        "alias",
        "box.parts[0]",
        "through_two_functions()",
        "Runner().run()",
        "method",
        "%time len(model)",
        "%timeit -n1 -r1 len(model)",
        "%%memtrack\nlen(model)",
        "%%capture\nlen(model)",
        "Out[shown]",
        "globals()['model'](torch.ones(2, 1024))",
        "globals()['model'].forward(torch.ones(2, 1024))",
        "def call(): globals()['model'](torch.ones(2, 1024))\n"
        "threads = [threading.Thread(target=call) for _ in range(2)]\n"
        "for each in threads: each.start()\nfor each in threads: each.join()",
    ],
)
def test_it_wakes_for(notebook, use):
    notebook.run("""
        alias = model = net(); box, method = types.SimpleNamespace(parts=[model]), model.eval
        def through_two_functions(): return inner()
        def inner(): return len(model)
        class Runner:
            def run(self): return len(model)
    """)
    notebook.run(f"shown = {notebook.run('model').count}")
    notebook.run("%mempark model --disk")
    assert on_disk(notebook) == 16
    notebook.run(use)
    assert on_disk(notebook) == 0


@pytest.mark.parametrize(
    "code",
    ["%memwhy model", "%memreport", "def later(): return model", "other = net(); len(other)", "'model'"],
)
def test_it_stays_parked_for(notebook, code):
    notebook.cells("model = net()", "%mempark model --disk", code)
    assert on_disk(notebook) == 16


def test_a_name_with_too_many_tensors_to_walk_before_a_cell(notebook):
    notebook.cells("rows = [*(torch.ones(4) for _ in range(20_000)), mib(8)]", "%mempark rows --disk")
    assert on_disk(notebook) == 8
    notebook.run("len(rows)")
    assert on_disk(notebook) == 0


@pytest.mark.parametrize(
    ("make", "reason", "check"),
    [
        (
            "data.requires_grad_(); loss = data.square().sum()",
            "an autograd graph has saved it. Graphs are held by `loss`",
            "loss.backward(); assert data.grad[0] == 2",
        ),
        ("array = data.numpy()", "shares its memory", "array[0] = 5; assert data[0] == 5"),
        (
            "array = np.ones(2**20, 'f'); data = torch.from_numpy(array)",
            "shares its memory",
            "array[0] = 5; assert data[0] == 5",
        ),
        (
            "capsule = torch.utils.dlpack.to_dlpack(data)",
            "cannot see",
            "torch.from_dlpack(capsule)[0] = 5; assert data[0] == 5",
        ),
        ("storage = data.untyped_storage()", "storage is held", "storage.fill_(0); assert data[0] == 0"),
        ("data.share_memory_()", "shared with other processes", "assert data.is_shared()"),
        ("data = data.to_sparse()", "sparse", "assert data.to_dense()[0] == 1"),
        (
            "stop = threading.Event(); threading.Thread(target=lambda data=data: stop.wait()).start()",
            "running thread",
            "stop.set()",
        ),
    ],
    ids=["graph", "numpy", "from_numpy", "dlpack", "storage", "shared", "sparse", "thread"],
)
def test_what_cannot_be_moved_stays_and_says_why(notebook, make, reason, check):
    notebook.cells("data = mib(4)", make, "both = [data, mib(2)]")
    text = notebook.run("%mempark both --disk").text
    moved = on_disk(notebook)
    notebook.run(check)
    assert moved == 2 and re.search(rf"MiB stays in RAM, since .*{re.escape(reason)}", text)


def test_what_seems_to_be_in_the_way_and_is_not(notebook):
    notebook.run("""
        model = net(); torch.save(mib(4), "saved.pt")
        data = [model, torch.load("saved.pt"), mib(4), torch.from_numpy(np.ones(2**19))]
        data[2].numpy()
        gc.disable(); cycle = [model(torch.ones(2, 1024))]; cycle.append(cycle); del cycle
    """)
    text = notebook.run("%mempark data --disk\ngc.enable()").text
    assert "stays" not in text and on_disk(notebook) == 28


@pytest.mark.skipif(IS_OLD_TORCH, reason="it cannot tell who owns the mapping, so the weights stay")
def test_weights_that_lie_in_one_checkpoint_file(notebook):
    notebook.run("""
        torch.save(net().state_dict(), "net.pt")
        model = net(); model.load_state_dict(torch.load("net.pt", mmap=True), assign=True)
    """)
    assert "mapped from files already" in notebook.run("%mempark model --disk").text
    notebook.run("for each in model.parameters(): each.data.add_(1)\ndel each; first = model[0]")
    assert "shares its memory" in notebook.run("%mempark first --disk").text
    before = notebook.value("ram()")
    assert "stays" not in notebook.run("%mempark model --disk").text
    assert before - notebook.value("ram()") == pytest.approx(16, abs=3)


def test_an_array_made_from_it_unseen_keeps_it_parked(notebook):
    notebook.cells("data = mib(4)", "%mempark data --disk", "array = globals()['data'].numpy()")
    assert "stays parked, since an array" in notebook.run("data[0] = 5; assert array[0] == 5").text
    notebook.cells("del array", "assert data[0] == 5")
    assert on_disk(notebook) == 0


def test_a_copy_made_unseen_does_not_need_nbmem(notebook):
    notebook.cells("model = net()", "%mempark model --disk")
    notebook.run("file = io.BytesIO(); torch.save(globals()['model'], file); file.seek(0);")
    notebook.run("assert b'nbmem' not in file.getvalue()")
    notebook.run("assert torch.load(file, weights_only=False)(torch.ones(2, 1024)).shape == (2, 1024)")


def test_a_full_disk_loses_nothing(notebook):
    notebook.run("""
        import resource
        data = [mib(1).cumsum(0), mib(8).cumsum(0)]; sums = [each.sum() for each in data]
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    """)
    error = notebook.run("%mempark data --disk", raises=True).error
    notebook.run("resource.setrlimit(resource.RLIMIT_FSIZE, limits)")
    assert "File too large" in error and "Nothing is lost" in error
    notebook.run("assert sums == [each.sum() for each in data]")
    assert (
        notebook.value("[name for _, _, names in os.walk('nbmem') for name in names if 'parked' in name]")
        == []
    )


def test_an_interrupt_loses_nothing(notebook):
    notebook.run("data = [torch.full((2**20,), float(n)) for n in range(150)]")
    outcome = notebook.run("%mempark data --disk", raises=True, interrupt_at="Parking 600 MiB [#")
    assert outcome.error.startswith("KeyboardInterrupt") and "wakes when it is used" in outcome.text
    assert 0 < on_disk(notebook) < 600
    notebook.run("assert [each[-1] for each in data] == list(range(150))")
    assert on_disk(notebook) == 0


def test_without_room_in_ram_it_works_from_the_disk(notebook):
    notebook.cells("data = mib(128)", "%mempark data --disk")
    notebook.run(f"%memguard {notebook.value('ram()') + 100:.0f}MiB")
    outcome = notebook.run("print(data[-9:].sum().item())")
    notebook.run("%memguard on")
    assert "Could not wake `data`: that needs 128 MiB" in outcome.text and outcome.stdout == "9.0\n"


def test_a_parked_model_is_not_stale_and_a_stale_one_can_be_parked(notebook):
    notebook.cells("old = net()", "new = net()", *["new.eval();"] * 6)
    assert "%mempark old --disk" in notebook.run("%memreport").text
    notebook.run("%mempark old --disk")
    assert notebook.accusations() == []


def test_fitting_wakes_it_first(notebook):
    notebook.cells(TRAINED, "before = model[0].weight.clone().detach()", "%mempark model --disk")
    notebook.run("%%memfit n\nmodel(torch.ones(n + 1, 1024)).sum().backward(); optimizer.step()")
    assert on_disk(notebook) == 0
    notebook.run("assert torch.equal(before, model[0].weight)")


def test_it_outlasts_a_reload(notebook):
    notebook.cells("data = mib(4)", "%mempark data --disk", "%reload_ext nbmem")
    assert "Woke `data`" in notebook.run("len(data)").text


def test_the_buttons(notebook):
    notebook.cells("old = net()", "new = net()", *["new.eval();"] * 6)
    panel = Widgets(notebook)
    panel.click(
        next(each for each in panel.shown() if panel.states[each].get("description") == "Park old on disk")
    )
    panel.expect("Parked `old` on disk".replace("`", ""))
    panel.expect("16 MiB parked")
    panel.click("Park new on disk until")
    panel.click("Wake old now")
    panel.expect("Woke old")
    assert [row["name"] for row in notebook.report()["holders"] if row["parked"]] == ["new"]
    assert on_disk(notebook) == 16


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("%mempark modle", "Did you mean model?"),
        ("%mempark model[0]", "part = model[0]"),
        ("%mempark --disk", "needs a name"),
        ("%mempark model --dsk", "Did you mean --disk?"),
        ("%mempark model", "`%mempark model --disk` moves it"),
        ("%mempark net", "no torch tensors"),
        ("%mempark 'model', model --disk  # twice\n%mempark model --disk", "already parked"),
        ("%memwake", "Give the names"),
        ("%memwake model", "Nothing of `model` is parked"),
        ("nbmem.park(model)", "Quote the name"),
    ],
)
def test_mistakes_name_the_remedy(notebook, code, text):
    notebook.run("model = net()")
    outcome = notebook.run(code, raises=None)
    assert text in outcome.text + outcome.error


def test_in_a_script(script):
    script.run("model = nn.Linear(1024, 1024); x = torch.ones(1024); expected = model(x).detach()")
    assert script.value("nbmem.park('model', disk=True).moved") == {"cpu": 4 * MIB}
    assert script.holders()["model"].parked == "disk"
    assert script.value("torch.equal(model(x), expected)") and script.holders()["model"].parked is None
