"""The installed package, and the docs against the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbmem
from nbmem import cli
from nbmem.ipython import track_options
from nbmem.ipython.magics.common import FLAGS
from nbmem.settings import Nbmem
from support.kernel import Kernel

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(tmp_path, source):
    pytest.importorskip("hatchling")

    def pip(command, *arguments):
        options = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
        subprocess.run([sys.executable, "-m", "pip", command, *options, *map(str, arguments)], check=True)

    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    pip("install", "--target", tmp_path / "site", package)
    assert (tmp_path / "site" / "nbmem" / "py.typed").exists()
    assert (tmp_path / "site/share/jupyter/labextensions/nbmem/static/dock.js").exists()
    assert (tmp_path / "site/etc/ipython/startup/50-nbmem.py").exists()
    with Kernel(PYTHONPATH=str(tmp_path / "site")) as kernel:
        kernel.cells("%load_ext nbmem", "import nbmem, torch; model = torch.nn.Linear(1, 1024)")
        assert Path(kernel.value("nbmem.__file__")).is_relative_to(tmp_path)
        code = "%%memtrack\nlosses = [model(torch.ones(1024, 1)).exp().sum() for _ in range(3)]"
        assert "`losses` holds 12 B of values, but also 3 autograd graphs" in kernel.run(code).text


def test_the_reference_is_complete():
    reference = (ROOT / "docs" / "reference.md").read_text()
    check = cli.parser()._subparsers._group_actions[0].choices["check"]
    flags = [*track_options.FLAGS, *(flag for each in FLAGS.values() for flag in each)]
    flags += {flag for action in check._actions for flag in action.option_strings} - {"-h", "--help"}
    for name in (*nbmem.__all__, *FLAGS, *flags, *Nbmem.class_trait_names(config=True)):
        assert name in reference
    assert set(re.findall(r"(?<=`)--?[a-z][a-z-]*", reference)) == set(flags)


def test_every_kind_of_finding_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "nbmem" / "findings").glob("*.py"))
    lines = re.findall(r"\bkind ?= ?(\".*)", source)
    kinds = {kind for line in lines for kind in re.findall(r'"([a-z-]+)"', line)}
    assert kinds == set(re.findall(r"^\| `([a-z-]+)`", (ROOT / "docs" / "findings.md").read_text(), re.M)) - {
        "leak",
        "suspect",
        "cache",
    }


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"^.*bin/pytest.*$", (ROOT / "README.md").read_text(), re.M)[0]
    assert command in (ROOT / ".ci" / "run").read_text()
