"""Runs the tests on each supported set of versions, each in a virtual environment of its own.

python tests/versions.py                    all of them
python tests/versions.py colab -- -k undo   one, with arguments for pytest
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COLAB = (
    "ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 traitlets==5.7.1 jupyter_client==7.4.9 "
    "psutil==5.9.5 matplotlib==3.10.0 numpy==2.1.3 torch==2.11.0"
)
# name: (Pythons, of which the first one found is used; what is there before nbmem is installed)
SETS = {
    "newest": ("3.15 3.14 3.13", ""),
    "colab": ("3.13", COLAB),
    "python3.10": ("3.10", ""),
    "python3.12": ("3.12", ""),
    "python3.13": ("3.13", ""),
    "free-threaded": ("3.14t", "torch"),
    "oldest-torch": ("3.10", "torch==2.6.0 ipykernel<7"),  # see the `test` extra
}
# The `test` extra without the front ends, which would upgrade Colab's pins. The browser tests then skip.
TEST_TOOLS = "hatchling hypothesis ipykernel nbclient pandas pytest pytest-xdist tqdm"


def find_python(*versions: str) -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"), "versions")
    places = {pyenv, Path(sys.base_prefix).parent, ROOT / ".venvs" / "pythons"}
    for version in versions:
        others = sorted(each for place in places for each in place.glob(f"{version}*/bin/python"))
        for candidate in (shutil.which(f"python{version}"), *others):
            if candidate and subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
                return str(candidate)
    sys.exit(f"Python {version} was not found. Put python{version} on PATH, or install it with pyenv.")


def installed(python: Path) -> dict[str, str]:
    listing = subprocess.check_output([python, "-m", "pip", "list", "--format=json"])
    return {each["name"]: each["version"] for each in json.loads(listing)}


def passes(name: str, pytest_arguments: list[str]) -> bool:
    versions, pins = SETS[name]
    folder = ROOT / ".venvs" / name
    python = folder / "bin" / "python"
    subprocess.run([find_python(*versions.split()), "-m", "venv", folder], check=True)
    install = [python, "-m", "pip", "install", "--quiet"]
    if pins:
        subprocess.run([*install, *pins.split(), *TEST_TOOLS.split()], check=True)
    before = installed(python)
    subprocess.run([*install, "-e", ROOT if pins else f"{ROOT}[test]"], check=True)
    after = installed(python)
    used = [f"{each} {after[each]}" for each in ("torch", "ipython", "ipykernel", "ipywidgets")]
    print(f"{name}:", subprocess.check_output([python, "-V"], text=True).strip(), *used, sep="  ", flush=True)
    if pins and (changed := [each for each in before.keys() - {"nbmem"} if after.get(each) != before[each]]):
        print(f"Installing nbmem changed {', '.join(changed)}.")
        return False
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    if pins:
        environment.pop("NBMEM_REQUIRE_BROWSER", None)
    environment.pop("NBMEM_REQUIRE_LIBRARIES", None)
    return (
        subprocess.run(
            [python, "-m", "pytest", "-n3", *pytest_arguments], cwd=ROOT, env=environment
        ).returncode
        == 0
    )


if __name__ == "__main__":
    arguments = [*sys.argv[1:], "--"]
    names, for_pytest = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 : -1]
    if unknown := set(names) - SETS.keys():
        sys.exit(f"There is no set {unknown.pop()}. Choose from {', '.join(SETS)}.")
    results = {name: passes(name, for_pytest) for name in names or SETS}
    for name, has_passed in results.items():
        print(f"{name}: {'passed' if has_passed else 'FAILED'}")
    sys.exit(not all(results.values()))
