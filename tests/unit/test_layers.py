import ast
from pathlib import Path

import nbmem

# A layer may import only those before it. docs/architecture.md describes each.
LAYERS = [
    *(
        "lazy",
        "errors",
        "wording",
        "settings",
        "readings",
        "records",
        "names",
        "history",
        "meters",
        "heap",
        "adapters",
        "holders",
    ),
    *(
        "devices",
        "actions",
        "findings",
        "survey",
        "cleaning",
        "shortage",
        "tracking",
        "guard",
        "fitting",
        "render",
        "session",
        "operations",
        "hunt",
        "api",
    ),
    *("ipython", "cli", "__main__"),
]
PACKAGE = Path(nbmem.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_one_way():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        if layer == "render":
            allowed = ["errors", "wording", "readings", "records", "render"]
        if layer == "session":
            allowed.append("operations")  # on first use
        for module in imported(path):
            assert module[0] != "nbmem" or module[1] in allowed, f"{path} imports {module}"
            heavy = ("torch", "numpy", "pandas", *([] if path.name == "plot.py" else ["matplotlib"]))
            heavy = heavy[layer == "fitting" :]  # which is only imported when it is asked for
            assert module[0] not in heavy, f"{path} imports {module}"


def test_no_submodule_hides_a_public_name():
    assert not set(nbmem.__all__) & set(LAYERS)
    assert all(callable(getattr(nbmem, name)) for name in nbmem.__all__)
