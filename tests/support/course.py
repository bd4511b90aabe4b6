"""What the lessons claim, and the wrong answers that their exercises must reject. test_course.py runs them.

A claim is a phrase of the prose, and what the code cell above or below that prose must show for it. In both,
`{}` stands for a number with its unit, and these numbers must be equal. The prose may also say "more than".
In what the cell shows, `...` stands for any text.
"""

from typing import NamedTuple


class Evidence(NamedTuple):
    offset: int  # It counts code cells from the prose: -1 is the one above, and 1 the one below.
    patterns: tuple[str, ...]
    in_code: bool  # A number that only describes the cell, such as a batch size, is in its code.


def above(*patterns, cells=1, in_code=False):
    return Evidence(-cells, patterns, in_code)


def below(*patterns, cells=1, in_code=False):
    return Evidence(cells, patterns, in_code)


CLAIMS = {
    "1-tour": {
        "and its *peak*": above("kept, peak"),
        "`model` has {}": above("`model` {}"),
        "do {} validation losses": below("graphs of {} separate"),
        "their values take {}": above("holds {} of values"),
        "but they keep {}": above("LEAK #1 {}"),
        "A *buffer* there": above("buffers"),
        "and the graphs go": below("RAM -"),
        "the holders are `optimizer`": above("optimizer", "Out["),
        "*Libraries* are Python": above("libraries"),
        "`scores` with its {}": above("LEAK #1 {} ... scores"),
        "the optimizer of the model that you deleted": above("`optimizer` belongs to a model that is gone"),
        "**Frees** is": above("Frees Reaches"),
        "`batches` reaches {}": above("batches 0 B {}"),
        "but frees {}": above("batches {}"),
        "is now `recovered_scores`": above("recovered_scores"),
    },
    "2-why-del-freed-nothing": {
        "a tensor of {}": above("`features` {}"),
        "This is a SUSPECT": above("SUSPECT ... `dataset` still holds"),
        "shows who has it": below("dataset ... ['train']"),
        "the link that it marks": below("['train'] ... cut here"),
        "and the memory goes.": below("RAM -", cells=2),
        "displays, in `Out`": above("Out["),
        "drops the large ones": below("Out["),
        "all {} are still here": above("LEAK #1 {} ... `evaluate()`"),
        "frees such a cycle": above("in a cycle"),
        "You can run it yourself": below("RAM -"),
    },
    "3-autograd-and-views": {
        "weights take {}": below("model Sequential {}"),
        "**Answer:** {}. Each": above("`loss` {}"),
        "its output, which takes {}": above("model[1] ReLU 0 B 0 B {}", "model[3] ReLU 0 B 0 B {}"),
        "so it adds nothing": above("model[2] Linear 64 KiB 64 KiB 0 B"),
        "so memory ends up lower": above("RAM -"),
        "runs the cell {} times": below("each of {} runs", cells=2),
        "it leaks {} a run": above("leaks {} a run"),
        "stops the saving": below("It is steady", cells=2),
        "which is {} of values": below("holds {} in"),
        "**Answer:** all {}": above("SUSPECT #1 {}"),
        "lets the rest go": below("RAM -"),
    },
    "4-cache-or-leak": {
        "In all, {} is free": above("In all, {} is free"),
        "**Answer:** only {}": above("would have returned {}", "{} cached"),
        "The other {} is": above("{} fragmented", "#2 {}"),
        "lies in {} segments": above("{} mostly empty segments"),
        "only every {}": below("scores[::{}]", in_code=True),
        "`scores` has {}": above("`scores` {}"),
        'it is "only cache"': above("is only cache"),
        "gives back far more": below("Freed 20 MiB ... With the cache, that gave back"),
        "new tensors of {}": below("tensors of {}", cells=2),
    },
    "5-stale-models": {
        "`model` has {}": above("`model` {}"),
        "`optimizer` has another {}": above("`optimizer` {}"),
        "all {} stay": above("LEAK #1 {}"),
        "there is no error to tell you": above("The loss does not move."),
        "its optimizer together": below("It learns."),
        "has {} trials": below("list of {} items"),
        "so {} for": above("SUSPECT #1 {}"),
        "for {} trials": above("keeps {} Sequential models"),
        "Only the best model is left": above("removed ... kept ... removed ... removed ... removed"),
        "what removing them freed": below("Freed ... candidate"),
        "brings its {} back": above("Woke `best` ({}"),
        "back, unchanged": above("The same result: True"),
    },
    "6-out-of-memory": {
        "only {} MiB above": below("// 2**20 + {}", in_code=True),
        "only {} of weights": above("{} of weights"),
        "a batch of {} small images": below("torch.randn({},", in_code=True),
        "**Answer:** the activations": above("activations for backward"),
        "the list `predictions`": above("piling up: `predictions` in predict()"),
        "**Answer:** in the workers": above("DataLoader: worker processes"),
        "copy stays empty": above("0 images are cached"),
        "the {} trials not fit": below("for _ in range({}):", in_code=True),
        "`trials` keeps every model": above("`trials` in search() keeps"),
        "hold {} rows": below("its bound is {}"),
        "only {} so far": below("waiting {} deque"),
        "would take {}": above("heading for {}"),
        "the largest that fits": below("safely fits", cells=2),
        "a budget of {}": below('max_peak="{}"', cells=2, in_code=True),
    },
    "7-text-tables-and-outputs": {
        "This text takes {}": above("`text` {}"),
        "**Answer:** more than {}": above("`words` about {}"),
        "`tokens` takes {}": above("`tokens` {}"),
        "this table takes {}": above("{}, says pandas"),
        "it holds more than {}": above("`table` (about {}"),
        "Now the table takes {}": above("`table` ({}"),
        "`Out` still has its {}": above("{} of RAM IPython keeps"),
        "less than {} MiB": below("budget_in_mib={}", cells=3, in_code=True),
    },
}

# Each is a part of the hint that it must get, and the replacements that turn the printed solution into it.
WRONG_ANSWERS = {
    "1-tour": [
        ("not the sum", {"total +=": "total ="}),
        ("pile up", {".item()": "", "return total": "return total.item()"}),
        ("pile up", {".item()": "", "total = 0": "total = 0\n    model.eval()"}),
    ],
    "2-why-del-freed-nothing": [
        ("a row of a tensor", {".clone()": ".detach()"}),
        ("index still refers", {', index["vectors"]': ""}),
        ("something else", {"del embeddings, ": "del "}),
        ("removed too much", {'query["vector"].clone()': "None"}),
        ("removed too much", {'index["vectors"]': "index"}),
    ],
    "3-autograd-and-views": [
        ("still a view", {".clone()": ""}),
        ("still have their graphs", {".detach()": ""}),
        ("for each layer", {"        rows.append": "    rows.append"}),
    ],
    "4-cache-or-leak": [
        ("a single gap", {"400 // 10 + 5 * (18 // 10)": "490 // 10"}),
        ("only the empty segment", {" + 5 * (18 // 10)": ""}),
    ],
    "5-stale-models": [
        ("lowest loss", {"return losses, best": "return losses, model"}),
        ("lowest loss", {"min(losses)": "max(losses)"}),
        (
            "old trials stay",
            {
                "[], None": "[], []",
                "if losses[-1] == min(losses):\n            best = model": "best.append(model)",
                "return losses, best": "return losses, best[losses.index(min(losses))]",
            },
        ),
    ],
    "6-out-of-memory": [
        ("called 0 times", {"rows.split(512)": "[rows[:512]]", "optimizer.step()": ""}),
        ("all the rows", {"rows.split(512)": "[rows[:512]]"}),
        ("all the rows", {"model(piece)": "optimizer.zero_grad(); model(piece)"}),
        ("all the rows", {"optimizer.zero_grad()": ""}),
        ("called 16 times", {"optimizer.step()": "    optimizer.step()"}),
        ("over the budget", {"split(512)": "split(4096)"}),
    ],
    "7-text-tables-and-outputs": [
        ("'position' have changed", {"int16": "int8"}),
        ("largest part is 'word'", {"category": "string"}),
        ("largest part is 'position'", {"int16": "int64"}),
        ("every row", {"pages.astype": "pages.drop_duplicates().astype"}),
    ],
}
