"""Explanations of failed allocations in RAM, and `%%memtrack --modules`."""

import pytest

from support import needs_linux

MLP = """
model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256), nn.Tanh())
x = torch.ones(512, 256)
"""


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("np.ones(2**47)", "A request for 1024.0 TiB failed"),
        ("torch.ones(2**47)", "A request for 512.0 TiB failed"),
        ("bytearray(2**60)", "Out of RAM."),
        (
            "try: torch.ones(2**47)\nexcept RuntimeError as e: raise ValueError from e",
            "No cleanup would be enough",
        ),
    ],
)
def test_it_is_explained_unasked_and_the_frames_stay(notebook, code, expected):
    notebook.run(f"def train(batch): exec({code!r})")
    assert expected in notebook.run("train(mib(4))", raises=True).text
    assert notebook.value("sys.last_traceback.tb_next.tb_next.tb_frame.f_locals['batch'].numel()") == 2**20


@pytest.mark.parametrize(
    "code", ["1 / 0", "raise RuntimeError('out of memory lane')", "raise RuntimeError(3)"]
)
def test_other_errors_get_nothing(notebook, code):
    assert notebook.run(code, raises=True).text == ""


@needs_linux
@pytest.mark.parametrize(
    ("signal", "expected"),
    [
        ("SIGKILL", "killed from outside.\nThe likely cause is that RAM"),
        ("SIGBUS", "through /dev/shm, which has"),
    ],
)
def test_a_worker_that_gets_a_signal(notebook, signal, expected):
    notebook.run(f"import os, signal\ndef die(batch): os.kill(os.getpid(), signal.{signal})")
    cell = "for _ in torch.utils.data.DataLoader(range(4), num_workers=1, collate_fn=die): pass"
    text = notebook.run(cell, raises=True).text
    assert expected in text and "Out of RAM" not in text


@pytest.mark.parametrize(("cell", "is_about_them"), [("", False), ("sum(losses); ", True)])
def test_older_graphs_only_explain_a_cell_that_reads_them(notebook, cell, is_about_them):
    notebook.cells(MLP, "losses = [model(x.repeat(4, 1)).sum() for _ in range(12)]")
    text = notebook.run(f"{cell}torch.ones(2**47)", raises=True).text
    advice = next(line for line in text.splitlines() if "No cleanup would be enough" in line)
    assert ("no_grad" in advice) == is_about_them


def test_modules_count_each_saved_buffer_once(notebook):
    notebook.run(MLP)
    notebook.run("with nbmem.track(modules=True, show=False) as tracked: model(x).sum().backward()")
    rows = notebook.value("{m.name: [m.parameters, m.gradients, m.activations] for m in tracked.modules}")
    first, second = 4 * 257 * 1024, 4 * 1025 * 256
    assert rows == {
        "model": [first + second, first + second, 3 * 2**20],
        "model[0]": [first, first, 2**19],
        "model[1]": [0, 0, 2**21],
        "model[2]": [second, second, 0],
        "model[3]": [0, 0, 2**19],
    }


def test_modules_leave_no_hook_and_keep_autograds_checks(notebook):
    notebook.run(MLP)
    outcome = notebook.run("%%memtrack --modules\nout = model(x)\nout.add_(1).sum().backward()", raises=True)
    assert "modified by an inplace operation" in outcome.error
    assert "Saved activations" in outcome.text
    assert notebook.value(
        "[len(v) for k, v in vars(nn.modules.module).items() if k.startswith('_global_forward')]"
    )[:2] == [0, 0]
    assert "No module was called" in notebook.run("%%memtrack --modules\n1").text
    assert "--modules" in notebook.run("%%memtrack --module\n1", raises=True).error
