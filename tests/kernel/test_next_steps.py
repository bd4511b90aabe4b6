"""`%memwhy`, `%memclean` and `%memtrack on` say what to run next, and running that works."""

import re

import pytest

MODEL = "model = nn.Linear(1024, 1024); watch = weakref.ref(model.weight.untyped_storage())"
HOLDERS = {
    "nothing": "pass",
    "an optimizer": "opt = torch.optim.Adam(model.parameters()); model.weight.sum().backward(); opt.step()",
    "a dict": "runs = {'first': model, 'note': 'kept'}",
    "a tuple in a list": "runs = [(model, 'kept')]",
    "an output": "model",
    "a loss": "loss = model(torch.ones(1024)).sum()",
    "a function": "predict = lambda x, model=model: model(x)",
    "a state dict": "weights = model.state_dict()",
}


@pytest.fixture
def notebook(shell):
    return shell


def follow(notebook, text):
    notebook.run(re.findall(r"`([^`]+)`", text.strip().splitlines()[-1])[-1])
    assert notebook.value("watch() is None")
    assert "kept" in notebook.value("str(globals().get('runs', 'kept'))")


@pytest.mark.parametrize("holder", HOLDERS)
def test_memwhy_ends_with_the_next_step(notebook, holder):
    notebook.cells(MODEL, HOLDERS[holder])
    follow(notebook, notebook.run("%memwhy model").text)


@pytest.mark.parametrize("holder", list(HOLDERS)[1:])
@pytest.mark.parametrize("joined", [False, True], ids=["later", "same cell"])
def test_memclean_acts_on_what_holds_a_deleted_name(notebook, holder, joined):
    cells = [HOLDERS[holder], "del model"]
    notebook.cells(MODEL, *(["\n".join(cells)] if joined and holder != "an output" else cells))
    said = notebook.run("%memclean model").text
    if holder == "a state dict" and joined:  # It was handed over, so removing it takes asking by name.
        notebook.run(re.search(r"`(%memclean weights)`", said)[1])
    assert notebook.value("watch() is None")
    assert "kept" in notebook.value("str(globals().get('runs', 'kept'))")
    assert "already gone" in notebook.run("%memclean model").text


def test_memclean_takes_no_model_apart_for_a_deleted_layer(notebook):
    notebook.cells(MODEL, "whole = nn.Sequential(model)", "del model")
    assert "`%memclean whole`" in notebook.run("%memclean model").text
    notebook.run("whole(torch.ones(1024));")


def test_memwhy_counts_only_the_memory_that_was_asked_about(notebook):
    notebook.cells(MODEL, HOLDERS["an optimizer"])
    assert notebook.value("[dict(each.frees) for each in nbmem.why(model).paths]") == [{}, {}]
    notebook.run("parts = {'a': mib(2), 'b': mib(4)}")
    assert notebook.value("nbmem.why(parts['a']).paths[0].frees['cpu']") == 2 * 2**20


def test_a_plain_memclean_says_which_command_takes_the_rest(notebook):
    notebook.cells(MODEL, HOLDERS["a dict"], "del model")
    (line,) = (each for each in notebook.run("%memclean").text.splitlines() if "still leaked" in each)
    follow(notebook, line)


def test_that_leaves_the_numbers_on_the_screen_alone(notebook):
    notebook.cells("row = mib(8)[:1]")
    number = re.search(r"%memclean (\d)  Copy", notebook.run("%memreport").text)[1]
    notebook.cells("larger = mib(16)[:1]", "%memclean", f"%memclean {number}")
    assert notebook.value("[each.untyped_storage().nbytes() for each in (row, larger)]") == [4, 2**24]


@pytest.mark.parametrize("holder", list(HOLDERS)[1:])
@pytest.mark.parametrize("drop", ["del model", "model = None", "model = nn.Linear(1024, 1024)"])
def test_a_del_that_frees_nothing_says_so_at_once(notebook, holder, drop):
    notebook.cells(MODEL, HOLDERS[holder], "%memtrack on")
    (line,) = (each for each in notebook.run(drop).text.splitlines() if "was not freed" in each)
    assert "`model` (" in line and "still hold" in line
    follow(notebook, line)


@pytest.mark.parametrize(
    "cell",
    [
        "del model",
        "model = nn.Linear(1024, 1024)",
        "model = nn.Sequential(model, nn.Linear(1024, 2))",
        "item = items[1]",
        "for item in items: pass",
        "array = array.reshape(2, -1)",
        "del array",
        "%memclean item",
    ],
)
def test_other_cells_get_no_such_line(notebook, cell):
    notebook.cells(MODEL, "items = [mib(2), mib(2)]; item = items[0]; array = np.ones(2**20)", "%memtrack on")
    assert "was not freed" not in notebook.run(cell).text


def test_a_new_value_that_is_built_on_the_old_one_is_not_named_as_its_holder(notebook):
    notebook.cells("h = torch.ones(2**20, requires_grad=True)", "%memtrack on")
    assert "was not freed" not in notebook.run("h = h.sum()\nfor _ in range(3000): h = h + 1").text


def test_an_action_names_each_place_that_it_clears(notebook):
    notebook.cells(MODEL, "saved = {'best': model, 'last': model}", "del model")
    assert "Clear saved['best'] and saved['last']" in notebook.run("%memreport").text


def test_without_memtrack_on_a_del_is_silent(notebook):
    notebook.cells(MODEL, HOLDERS["a dict"])
    assert notebook.run("del model").text == ""
