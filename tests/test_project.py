"""The installed package, and the docs against the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import nbmem
from nbmem import cli
from support.kernel import Kernel
from support.selections import PINS, QUICK, SLOW_UNITS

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
        assert "`losses` holds 12 B of values, but also the autograd graphs of 3" in kernel.run(code).text


def section(heading):
    """The reference from that heading to the next."""
    reference = (ROOT / "docs" / "reference.md").read_text()
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", reference, re.M | re.S)[1]


def flags_in(text):
    return set(re.findall(r"(?<![^\s`\[])--?[a-z][a-z-]*", text))


def test_the_reference_has_every_magic_with_its_flags():
    magics = "sorted({name for table in get_ipython().magics_manager.magics.values() for name in table})"
    documented = {"memtrack": flags_in(section("Options of `%%memtrack`"))}
    for name, row in re.findall(r"^\| `%+(mem\w+)(.*)", section("Magics"), re.M):
        documented[name] = documented.get(name, set()) | flags_in(row)
    with Kernel() as kernel:
        before = kernel.value(magics)
        kernel.run("%load_ext nbmem")
        taken = {}
        for name in set(kernel.value(magics)) - set(before):
            is_for_cells = kernel.value(f"bool(get_ipython().find_cell_magic({name!r}))")
            mistake = f"%%{name} --qqqqqqqq\npass" if is_for_cells else f"%{name} --qqqqqqqq"
            taken[name] = flags_in(kernel.run(mistake, raises=True).error.partition("It takes")[2])
    assert documented == taken


def test_the_reference_has_every_setting():
    with Kernel() as kernel:
        listed = kernel.run("%load_ext nbmem\n%config Nbmem").text
    first_column = " ".join(re.findall(r"^\|([^|]*)", section("Settings"), re.M))
    assert set(re.findall(r"`(\w+)`", first_column)) == set(re.findall(r"^Nbmem\.(\w+)=", listed, re.M))


def test_the_reference_has_every_flag_of_the_command(capsys):
    for command in ("check", "top", "doctor"):
        with pytest.raises(SystemExit, match="0"):
            cli.main([command, "--help"])
    assert flags_in(section("The command")) == flags_in(capsys.readouterr().out) - {"-h", "--help"}


def test_the_reference_has_every_public_name():
    text = (ROOT / "docs" / "reference.md").read_text()
    qualified = set(re.findall(r"[` ]nbmem\.(\w+)", text))
    classes = set(re.findall(r"`([A-Z]\w+)`", section("Python API")))
    assert qualified == set(nbmem.__all__) - (classes - qualified)


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"^.*bin/pytest.*$", (ROOT / "README.md").read_text(), re.M)[0]
    assert command in (ROOT / ".ci" / "run").read_text()


def test_ci_and_the_quick_loop_name_only_tests_that_exist():
    for entry in (*QUICK, *SLOW_UNITS, *PINS):
        file, _, name = entry.partition("::")
        assert f"def {name}" in (ROOT / "tests" / file).read_text(), entry
