"""Programs and C libraries that some tests need from the system."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


def missing(what, package):
    """Skips the test. With NBMEM_REQUIRE_LIBRARIES, as in CI, fails instead."""
    end = pytest.fail if os.environ.get("NBMEM_REQUIRE_LIBRARIES") else pytest.skip
    end(f"{what} is not installed. On Debian, run: apt-get install {package}")


def build(name, folder):
    """Compiles `tests/standins/NAME.c` into a shared library in `folder`, and returns its path."""
    if not shutil.which("gcc"):
        missing("gcc", "gcc")
    source, library = Path(__file__).parents[1] / f"standins/{name}.c", f"{folder}/{name}.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wall", "-Werror", "-o", library, source, "-ldl"], check=True)
    return library
