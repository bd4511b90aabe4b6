"""Gives a notebook's variables other names, which suggest meanings that they do not have."""

import ast

from IPython.core.inputtransformer2 import TransformerManager

WORDS = ("asbestos", "best", "old", "tmp_model", "loss", "cache", "checkpoint", "optimizer", "trials")


def parse(cell: str) -> tuple[str, ast.Module]:
    code = TransformerManager().transform_cell(cell)
    return code, ast.parse(code)


class Renamer:
    """Arguments and the attributes of classes keep their names, since other code may spell those."""

    def __init__(self, cells: list[str]) -> None:
        nodes = [node for cell in cells for node in ast.walk(parse(cell)[1])]
        bound = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        bodies = (each for n in nodes if isinstance(n, ast.ClassDef) for each in n.body)
        attributes = {t.id for each in bodies if isinstance(each, ast.Assign) for t in each.targets}
        bound -= {n.name for n in nodes if isinstance(n, ast.ExceptHandler)}
        names = sorted(bound - attributes - {n.arg for n in nodes if isinstance(n, ast.arg)} - {"_"})
        # The new names sort in the opposite order.
        self.names = {old: f"v{99 - at}_{WORDS[at % len(WORDS)]}" for at, old in enumerate(names)}

    def __call__(self, cell: str) -> str:
        code, tree = parse(cell)
        lines = code.splitlines()
        found = [n for n in ast.walk(tree) if isinstance(n, ast.Name) and n.id in self.names]
        for node in sorted(found, key=lambda n: -n.col_offset):
            line = lines[node.lineno - 1]
            lines[node.lineno - 1] = (
                line[: node.col_offset] + self.names[node.id] + line[node.end_col_offset :]
            )
        code = "\n".join(lines)
        for old, new in self.names.items() if "run_line_magic" in code else ():
            code = code.replace(f"{{{old}}}", f"{{{new}}}")
        return code
