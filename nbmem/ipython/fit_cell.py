"""Turns the body of `%%memfit` into a function of the variable that is being tried."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from typing import Any

from IPython.utils.capture import capture_output

from nbmem.errors import NbmemError, suggestion


class _WithoutAssignments(ast.NodeTransformer):
    """The cell's own `batch_size = 256` gets the value of the trial instead."""

    def __init__(self, name: str) -> None:
        self._name = name

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            return node
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                node.value = self._replaced(target, node.value)
            return node
        return super().generic_visit(node)

    def _replaced(self, target: ast.expr, value: ast.expr) -> ast.expr:
        if isinstance(target, ast.Name) and target.id == self._name:
            return ast.copy_location(ast.Name(self._name, ast.Load()), value)
        if (
            isinstance(target, ast.Tuple)
            and isinstance(value, ast.Tuple)
            and len(target.elts) == len(value.elts)
        ):
            value.elts = list(map(self._replaced, target.elts, value.elts))
        return value


def as_step(shell: Any, name: str, cell: str) -> Callable[[int], None]:
    if not name.isidentifier():
        raise NbmemError("%%memfit takes the name of one variable, as in %%memfit batch_size.")
    source = shell.transform_cell(cell)
    filename = shell.compile.cache(source, shell.execution_count)
    tree = shell.compile.ast_parse(source, filename=filename)
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if name not in mentioned and name not in shell.user_ns:
        hint = suggestion(name, mentioned, "Give the variable that holds the batch size.")
        raise NbmemError(f"This cell has no variable {name}. {hint}")
    code = compile(
        _WithoutAssignments(name).visit(tree), filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True
    )
    if code.co_flags & inspect.CO_COROUTINE:
        raise NbmemError("%%memfit cannot await. Move that part to an earlier cell.")

    def step(size: int) -> None:
        shell.user_ns[name] = size
        with capture_output():
            exec(code, shell.user_global_ns, shell.user_ns)

    return step
