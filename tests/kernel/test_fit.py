import pytest

from support import needs_linux

TRAINING = """
import copy, random
from torch import save
model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.Dropout(), nn.Linear(256, 1))
average = copy.deepcopy(model)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
scaler = torch.amp.GradScaler("cpu", growth_interval=1)
dataset = torch.utils.data.TensorDataset(torch.randn(500, 64))
rng, losses, step_count, batch_size = np.random.default_rng(), [], 0, 32

def step(x):
    global step_count
    random.random(), np.random.rand(), rng.random()
    optimizer.zero_grad(set_to_none=False)
    loss = model.train()(x).square().mean()
    scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); scheduler.step()
    for mean, weight in zip(average.parameters(), model.parameters()): mean.data.lerp_(weight.data, 0.1)
    losses.append(loss.item()); step_count += 1

def everything():
    parts = [each.state_dict() for each in (model, average, optimizer, scheduler, scaler)]
    parts += [[p.grad for p in model.parameters()]]
    parts += [[(id(p), id(p.grad), p.data_ptr()) for p in model.parameters()]]
    parts += [torch.get_rng_state(), random.getstate(), np.random.get_state(), rng.bit_generator.state]
    parts += [losses, step_count, batch_size, model.training, sorted(n for n in globals() if n[0] != "_")]
    torch.set_printoptions(threshold=10**9, precision=12)
    try: return hash(repr(parts))
    finally: torch.set_printoptions(profile="default")
"""
CELL = """%%memfit batch_size
batch_size = 256
save(model.state_dict(), "checkpoint.pt")
for epoch in range(10**9):
    for (x,) in torch.utils.data.DataLoader(dataset, batch_size, shuffle=True):
        print("chatter"); step(x); os.write(marks, b".")
"""


@pytest.mark.parametrize("steps_before", [0, 2])
def test_the_real_training_cell_leaves_everything_as_found(notebook, steps_before):
    notebook.run(f"{TRAINING}\nfor _ in range({steps_before}): step(torch.randn(8, 64))\nmodel.eval();")
    notebook.run(
        "import os; marks = os.open('marks', os.O_RDWR | os.O_CREAT | os.O_TRUNC)"
        "\nopen('checkpoint.pt', 'w').write('best');"
    )
    before = notebook.value("everything()")
    text = notebook.run(CELL).text
    assert "is the largest that safely fits RAM" in text
    assert "chatter" not in text
    assert notebook.value("everything()") == before
    # Three trials, in each of which only the first step got past `optimizer.step()`.
    assert notebook.value("[open('checkpoint.pt').read(), open('marks').read()]") == ["best", "..."]


@pytest.mark.parametrize("ending", ["raise ValueError('mine')", "raise KeyboardInterrupt"])
def test_so_does_one_that_fails(notebook, ending):
    notebook.run(TRAINING)
    before = notebook.value("everything()")
    notebook.run(f"%%memfit batch_size\nstep(torch.randn(batch_size, 64))\n{ending}", raises=True)
    assert notebook.value("everything()") == before


def test_a_save_after_the_step_is_never_reached_and_backups_can_go_to_disk(notebook):
    notebook.run(f"{TRAINING}\nopen('checkpoint.pt', 'w').write('best');")
    before = notebook.value("everything()")
    notebook.run("%memguard off\n%env MEM_LIMIT=1M")
    notebook.run("%%memfit n\nstep(torch.randn(n, 64)); torch.save(model, 'checkpoint.pt')")
    notebook.run("%memguard on\ndel sys.modules['os'].environ['MEM_LIMIT']")
    assert notebook.value("[everything(), open('checkpoint.pt').read()]") == [before, "best"]


def test_a_graph_that_awaits_its_backward_survives(notebook):
    notebook.run("""
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters())
        def step(n): model(torch.ones(n, 8)).sum().backward(); optimizer.step()
        loss = model(torch.ones(1, 8)).sum()
        nbmem.fit(step); loss.backward()
    """)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("torch.ones(n, 100) * 2", 2 * 400 * 5000),
        ("x = torch.ones(n, 10); x @ x.T", 4 * 5000**2 + 40 * 5000),
        ("torch.stack([torch.ones(100) + 1 for _ in range(n)])", 2 * 400 * 5000),
        ("torch.ones(10**5).sum(); torch.ones(n, 100)", 400 * 5000),
    ],
)
def test_the_peak_is_extrapolated(notebook, body, expected):
    notebook.run(f"def step(n): {body}\nfit = nbmem.fit(step)")
    assert notebook.value("fit.peak_for(5000)") == pytest.approx(expected, rel=0.01)
    assert notebook.value("fit.peak_for(fit.batch_size) <= fit.room < fit.peak_for(fit.batch_size * 5 // 4)")


@needs_linux
def test_swap_is_not_room(notebook):
    notebook.run("""
        from pathlib import Path
        from nbmem.devices.host.limits import Ram
        from nbmem.session import session
        gib = {"MemTotal": 8, "MemFree": 1, "MemAvailable": 2, "SwapTotal": 50, "SwapFree": 50}
        Path("proc").mkdir(exist_ok=True)
        Path("proc/meminfo").write_text("".join(f"{name}: {n * 2**20} kB\\n" for name, n in gib.items()))
        session.ram = Ram(session.settings, root=Path.cwd())
        fit = nbmem.fit(lambda n: torch.ones(n, 1000))
    """)
    assert 2**30 < notebook.value("4000 * fit.batch_size") < 2 * 2**30
    assert notebook.report()["devices"]["cpu"]["free"] == 2 * 2**30


def test_the_peak_is_split_by_role(notebook):
    notebook.run("""
        model = nn.Linear(500, 500, bias=False); optimizer = torch.optim.Adam(model.parameters())
        def step(n): model(torch.ones(n, 500)).exp().sum().backward(); optimizer.step()
        fit = nbmem.fit(step)
    """)
    split = notebook.value("dict(fit.split_for(10**5))")
    assert split == pytest.approx(
        {
            "weights": 10**6,
            "gradients": 10**6,
            "optimizer_state": 2 * 10**6,
            "activations": 6 * 10**8,
            "other": 0,
        },
        rel=0.01,
    )
    assert notebook.value("__import__('pickle').loads(__import__('pickle').dumps(fit)).to_dict()['curve']")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("%%memfit\npass", "one variable"),
        ("%%memfit batchsize\ntorch.ones(batch_size)", "Did you mean batch_size?"),
        ("%%memfit n\nn; torch.ones(100)", "did not depend on n"),
        ("%%memfit n\ntorch.ones(n, 2**46)", "Even n = 2 runs out of memory"),
        ("%%memfit n\nawait n", "cannot await"),
        ("nbmem.fit(3)", "takes a function"),
    ],
)
def test_mistakes(notebook, code, message):
    assert message in notebook.run(code, raises=True).error
