"""No cleanup changes a later result silently, or breaks an object."""

import pytest

MODEL = "torch.manual_seed(0); model = nn.Linear(600, 600); opt = torch.optim.{}(model.parameters())"
SGD = MODEL.format("SGD")
ADAM = MODEL.format("Adam") + "; model(torch.ones(600)).sum().backward(); opt.step()"
WATCH = "watch = weakref.ref(model.weight.untyped_storage())"


def has(notebook, name):
    return notebook.value(f"{name!r} in globals()")


@pytest.mark.parametrize("cleanup", ["%memclean", "%memclean --stale", "%memclean\n%memundo"])
@pytest.mark.parametrize("optimizer", [SGD, ADAM], ids=["SGD", "Adam"])
@pytest.mark.parametrize(
    ("forward", "later"),
    [
        (
            "x = torch.ones(600, requires_grad=True); loss = model(x).pow(2).sum()",
            "(loss + x.sum()).backward() or x.grad.sum().item()",
        ),
        (
            "box = {'x': torch.ones(600, requires_grad=True)}; loss = model(box['x'] * 2).pow(2).sum()",
            "loss.backward() or box['x'].grad.sum().item()",
        ),
        (
            "head = nn.Linear(600, 1); loss = head(model(torch.ones(600))).sum()",
            "loss.backward() or head.weight.grad.sum().item()",
        ),
        (
            "hidden = model(torch.ones(600)); loss = hidden.pow(2).sum()",
            "torch.autograd.grad(loss, hidden)[0].sum().item()",
        ),
        (
            "out = model(torch.ones(600)); out.sum().backward(); loss = out.pow(2).sum()",
            "torch.autograd.grad(loss, out)[0].sum().item()",
        ),
        (
            "seen = []; model.bias.register_hook(seen.append); loss = model(torch.ones(600)).sum()",
            "loss.backward() or len(seen)",
        ),
        (
            "loss = model(torch.ones(600)).sum()",
            "loss.backward() or loss.grad_fn.next_functions[0][0].name()",
        ),
        ("out = model(torch.ones(600)); out.retain_grad()", "out.sum().backward() or out.grad.sum().item()"),
    ],
    ids=[
        "input",
        "input in a dict",
        "another model",
        "intermediate",
        "intermediate of a spent graph",
        "hook",
        "only the old weights",
        "retained",
    ],
)
def test_a_backward_gives_what_it_would_have(notebook, forward, later, optimizer, cleanup):
    notebook.cells(optimizer, forward, "del model")
    expected = notebook.value(later)
    notebook.cells(optimizer, forward, "del model", cleanup)
    assert notebook.value(later) == expected
    assert has(notebook, "opt") == (optimizer == SGD or "undo" in cleanup)  # SGD has no state to gain


def test_a_graph_that_was_spared_is_offered_by_itself(notebook):
    notebook.cells(SGD, WATCH, "x = torch.ones(600, requires_grad=True); loss = model(x).sum()", "del model")
    (finding,) = notebook.accusations()
    assert "still reach `x`" in finding["summary"] and not finding["safe"]
    assert finding["action"] == {"label": "Remove opt, detach loss", "lossless": False}
    notebook.cells("%memreport", "%memclean 1", "assert watch() is None")


def test_a_loss_that_has_had_its_backward_does_not_stop_the_one_click(notebook):
    step = "out = model(torch.ones(600)); loss = out.pow(2).sum(); loss.backward(); value = loss.item()"
    notebook.cells(SGD, WATCH, step, "del model", "%memclean")
    notebook.run("assert watch() is None and loss.item() == value and loss.requires_grad")
    mixed = "(loss + torch.ones(1, requires_grad=True).sum()).backward()"  # it raises without a cleanup too
    assert "nbmem cleanup freed" in notebook.run(mixed, raises=True).error


@pytest.mark.parametrize("result", ["model(torch.ones(600))", "model(torch.ones(2, 600))[0]"])
def test_a_backward_into_a_freed_graph_is_never_silent(notebook, result):
    notebook.cells(SGD, WATCH, f"out = {result}", "new = nn.Linear(600, 600)", *["new.eval();"] * 6)
    assert "will not bring back the autograd graphs" in notebook.run("%memclean --stale").text
    notebook.run("assert watch() is None; y = torch.ones(600, requires_grad=True)")
    assert "nbmem cleanup freed" in notebook.run("(out * y).sum().backward()").text
    notebook.cells("assert torch.equal(y.grad, out)", "%memundo")
    assert "Run its forward pass again" in notebook.run("out.sum().backward()", raises=True).error


def test_a_tensor_that_comes_back_without_its_graph_says_so(notebook):
    notebook.cells("x = mib(2).requires_grad_(); y = x * 2", "%memclean y", "%memundo")
    assert "nbmem cleanup freed" in notebook.run("(y + x).sum().backward()", raises=True).error


@pytest.mark.parametrize(
    ("make", "place"),
    [
        ("{'optimizer': opt}", "ckpt['optimizer']"),
        ("[1, opt]", "ckpt[1]"),
        ("(1, opt)", "ckpt[1]"),
        ("{'a': [(opt,)]}", "ckpt['a'][0][0]"),
        ("type('Run', (), {'opt': opt})", "ckpt.opt"),
        ("__import__('argparse').Namespace(opt=opt)", "ckpt.opt"),
    ],
)
def test_the_safe_cleanup_edits_no_container_or_attribute(notebook, make, place):
    notebook.cells(ADAM, f"ckpt = {make}", "del model, opt", "%memclean")
    notebook.run(f"assert len({place}.state_dict()['state']) == 2")
    assert [finding["safe"] for finding in notebook.accusations()] == [False]


@pytest.mark.parametrize("cleanup", ["%memclean", "%memclean --stale"])
@pytest.mark.parametrize("also", ["pass", "del a, b"])
def test_an_optimizer_that_never_had_a_model_stays(notebook, also, cleanup):
    notebook.cells(
        "a, b = mib(2), mib(2)",
        "opt = torch.optim.Adam([nn.Parameter(a), nn.Parameter(b)])",
        "sum(each.sum() for each in opt.param_groups[0]['params']).backward(); opt.step()",
        also,
        *["pass"] * 6,
        cleanup,
    )
    assert has(notebook, "opt")


def test_a_deletion_that_was_not_seen_is_only_a_guess(notebook):
    notebook.cells(ADAM + "; del model", "%memclean")
    assert [(each["verdict"], each["safe"]) for each in notebook.accusations()] == [("suspect", False)]
    notebook.run("%memclean --stale")
    assert not has(notebook, "opt")


def test_deleting_what_had_the_model_counts_as_deleting_it(notebook):
    make = "nets = [nn.Linear(600, 600)]; opt = torch.optim.SGD(nets[0].parameters())"
    notebook.cells(make, "del nets", "%memclean")
    assert not has(notebook, "opt")


@pytest.mark.parametrize("cleanup", ["%memclean", "%memclean --stale"])
def test_under_the_threshold_things_are_left_alone(notebook, cleanup):
    make = "model = nn.Linear(4, 4); opt = torch.optim.SGD(model.parameters())"
    notebook.cells(make, "model = nn.Linear(4, 4)", "opt.step()")  # The step gets it a finding at any size.
    notebook.run(cleanup)
    assert has(notebook, "opt") and [each["safe"] for each in notebook.accusations()] == [False]


def test_a_name_error_says_which_cleanup_did_it_and_the_way_back(notebook):
    *_, cleanup = notebook.cells(ADAM, "x, y = mib(2), mib(2)", "del model", "%memclean")
    said = notebook.run("(lambda: opt.step())()", raises=True).text
    assert said == f"nbmem: a cleanup in cell {cleanup.count} removed `opt`. `%memundo` brings it back.\n"
    notebook.cells("%memclean x", "%memclean y --no-undo")
    assert "`%memundo opt` brings" in notebook.run("opt", raises=True).text
    assert "No copy was kept" in notebook.run("y", raises=True).text
    notebook.cells("%memundo\ndel x", "y = 1", "del y")
    assert [notebook.run(name, raises=True).text for name in ("x", "y", "model")] == [""] * 3


def test_a_dropped_underscore_is_an_error_and_not_another_value(notebook):
    notebook.cells("mib(2)", "%memclean")
    assert "removed `_`" in notebook.run("print(len(_))", raises=True).text
    notebook.cells("%memundo", "assert len(_) == 2**19", "7", "assert _ == 7 and len(__) == 2**19")


def test_a_study_stays_whole(notebook):
    pytest.importorskip("optuna")
    notebook.run("""
        import optuna
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study()
        def objective(trial):
            trial.set_user_attr('predictions', mib(2))
            return trial.suggest_float('x', 0, 1)
    """)
    notebook.cells(*["study.optimize(objective, n_trials=2)"] * 4)
    (finding,) = notebook.accusations()
    assert finding["action"] is None and "delete `study`" in finding["advice"]
    notebook.cells("%memclean --stale", "study.optimize(objective, n_trials=1)")
    assert notebook.value("[len(trial.user_attrs['predictions']) for trial in study.trials]") == [2**19] * 9


@pytest.mark.parametrize(
    ("make", "add", "has_action"),
    [
        ("box = queue.Queue()", "box.put(mib(2))", False),
        ("box = logging.handlers.BufferingHandler(9)", "box.buffer.append(mib(2))", False),
        ("class Own(queue.Queue): pass\nbox = Own()", "box.put(mib(2))", False),
        ("box = nn.ReLU(); box.outputs = []", "box.outputs.append(mib(2))", True),
        (
            "class Own(nn.Module):\n    def keep(self, x): self._kept.append(x)\nbox = Own(); box._kept = []",
            "box.keep(mib(2))",
            True,
        ),
    ],
)
def test_only_the_users_own_containers_are_emptied(notebook, make, add, has_action):
    notebook.cells("import logging.handlers, queue", make, add, add, add)
    actions = [finding["action"] for finding in notebook.accusations()]
    assert any(actions) == has_action


THREAD = """
import threading
stop, started = threading.Event(), threading.Event()
def use(net): net(torch.ones(1024)).sum().item()
def by_name():
    use(old); started.set(); stop.wait(); use(old)
def by_argument(net):
    use(net); started.set(); stop.wait(); use(net)
def through_a_function():
    helper(); started.set(); stop.wait(); helper()
def helper(): use(old)
def fill():
    while not stop.wait(0.001): started.set(); rows.append(None)
"""


@pytest.fixture
def threads(notebook):
    notebook.run(THREAD)
    yield notebook
    notebook.run("stop.set(); thread.join()")


@pytest.mark.parametrize("arguments", ["by_name", "by_argument, args=[old]", "through_a_function"])
def test_what_a_thread_trains_is_left_alone(threads, arguments):
    threads.cells(
        "old = nn.Linear(1024, 1024)",
        f"thread = threading.Thread(target={arguments}, name='trainer'); thread.start(); started.wait();",
        "new = nn.Linear(1024, 1024)",
        *["new.eval();"] * 6,
    )
    said = threads.run("%memclean --stale").text
    # A model that the thread holds itself would not be freed, so that is no finding in the first place.
    assert ("running thread 'trainer' may be using it" in said) == ("args" not in arguments)
    assert "running thread 'trainer'" in threads.run("%memclean old", raises=True).error
    threads.cells(
        "%memclean new", "assert thread.is_alive() and old", "stop.set(); thread.join(); del thread"
    )
    threads.cells("%memclean old", "thread = threading.Thread(); thread.start()")
    assert not has(threads, "old")


def test_a_list_that_a_thread_fills_is_not_emptied(threads):
    threads.cells("rows = []", *["rows.append(mib(2))"] * 3)
    threads.cells("thread = threading.Thread(target=globals()['fill']); thread.start(); started.wait();")
    result = threads.value("nbmem.cleanup(*nbmem.report().findings).to_dict()")
    assert result["steps"] == [] and "Empty rows: left alone" in result["notes"][0]
    assert threads.value("len(rows[0])") == 2**19


def test_what_a_waiting_task_names_is_left_alone(notebook):
    notebook.run("""
        import asyncio
        data, go = mib(2), asyncio.Event()
        async def later():
            await go.wait()
            return len(data)
        task = asyncio.ensure_future(later())
    """)
    assert "unfinished task later()" in notebook.run("%memclean data", raises=True).error
    notebook.cells("go.set(); assert await task == 2**19", "%memclean data")


def test_an_idle_pool_is_in_nobodys_way(notebook):
    notebook.run("""
        from concurrent.futures import ThreadPoolExecutor
        data, pool = mib(2), ThreadPoolExecutor(2)
        pool.submit(lambda: len(data)).result();
    """)
    assert "Freed 2.0 MiB" in notebook.run("%memclean data").text
    notebook.run("pool.shutdown()")
