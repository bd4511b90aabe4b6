"""Runs the user's own code for `%%memtrack` and `%%memfit`.

IPython itself runs a `%%memtrack` cell, as an ordinary one with its first line commented out. So its last
expression, its line numbers and `await` all behave as they do untracked. The hooks start the `Run`.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

from nbmem.errors import NbmemError, suggestion
from nbmem.ipython import flags
from nbmem.parking.manager import parking
from nbmem.runs import Options, Run
from nbmem.runs.breakdowns import code_of
from nbmem.session import session
from nbmem.wording import parse_budget

_MEMTRACK = re.compile(r"\s*%%memtrack(?P<options>[\s#].*)?", re.DOTALL)
_SEPARATORS = str.maketrans(",'\"", "   ")  # as in `--keep 'a','b'`
_CALL = "get_ipython().meta.nbmem_cell"  # `meta` is where IPython lets extensions keep things.


def comment_out_memtrack(lines: list[str]) -> list[str]:
    if not lines or not (match := _MEMTRACK.fullmatch(lines[0])):
        return lines
    if flags.switch(match["options"] or "") is not None:  # `%%memtrack on` can only mean `%memtrack on`.
        return [lines[0].lstrip()[1:], *lines[1:]]
    body = list(itertools.dropwhile(str.isspace, lines[1:]))
    if body and body[0].lstrip().startswith("%%"):  # Another cell magic has to be on the first line.
        return body
    indent = body[0][: -len(body[0].lstrip())] if body else ""
    code = [line for line in body if line.strip() and not line.lstrip().startswith("#")]
    # A closing semicolon would make IPython hide the record that `-o` returns.
    end = ["\npass\n"] if "-o" in (match["options"] or "").split() and code and ";" in code[-1] else []
    return ["# %%memtrack\n", *(line.removeprefix(indent) for line in lines[1:]), *end]


def first_line(source: str) -> str:
    lines = (line.strip() for line in source.splitlines() if line.strip() and not _MEMTRACK.fullmatch(line))
    return next(lines, "")[:60]


class TrackedCode:
    """A `Run` with a magic's options. The code calls `begin`, `end` and `finish`, or `run_here` does."""

    def __init__(self, shell: Any, options: str, source: str, local_ns: dict[str, Any]) -> None:
        if {"on", "off"} & set(options.partition("#")[0].split()[:1]):
            raise NbmemError(
                "Put %memtrack on or %memtrack off on a line of its own, with one % and no options."
            )
        given = flags.parse("memtrack", options)[0]
        self.run = Run(session, _options(given, source, shell.user_global_ns, local_ns))
        self._returns_record = "-o" in given
        self._hides_value = self._returns_record or source.rstrip().endswith(";")
        self._needs_calls = bool(given.keys() - {"--modules"})
        self.is_finished = False

    @classmethod
    def of_cell(cls, shell: Any, cell: str) -> TrackedCode | Refused | None:
        """None unless the cell starts with `%%memtrack`."""
        line, _, body = cell.lstrip().partition("\n")
        if not (match := _MEMTRACK.fullmatch(line)) or flags.switch(match["options"] or "") is not None:
            return None
        try:
            return cls(shell, match["options"] or "", body, shell.user_ns)
        except NbmemError as error:
            return Refused(str(error))

    def rewrite(self, tree: ast.Module) -> None:
        """Add the calls to a cell, unless it is enough for the hooks to finish the run afterwards."""
        if not self._needs_calls:
            return
        body, end = list(tree.body), _statement("end()", line=0)  # Line 0 is left out of `--lines`.
        if body and isinstance(last := body[-1], ast.Expr):
            call = ast.Call(_statement("end", last.lineno).value, [last.value], [])
            end = ast.copy_location(ast.Expr(ast.copy_location(call, last)), body.pop())
        tree.body = [_statement("begin()"), *body, end] * self.run.options.repeat + [_statement("finish()")]

    def begin(self) -> None:
        if not self.is_finished:
            self.run.begin(file=sys._getframe(1).f_code.co_filename)

    def end(self, value: object = None) -> None:
        session.in_flight["result"] = None if self._hides_value else value
        del value  # It must be gone before the holders are measured.
        self.run.end()

    def finish(self) -> object:
        """Returns the value of the last expression, or with `-o` the record."""
        __tracebackhide__ = True
        box = [session.in_flight.get("result")]  # Popping it leaves this frame no reference to the value.
        if not self.is_finished:
            self.is_finished = True
            with session.faults.contained("track this cell"):
                self.run.finish()
            self.run.check_budgets()
        return self.run.result if self._returns_record else box.pop()

    def run_here(self, shell: Any, source: str, local_ns: dict[str, Any], first_line: int) -> object:
        """Run a statement, or a cell that other code has passed to the magic. Neither can await."""
        tree, file = _parse(shell, source, first_line)
        tree = shell.transform_ast(tree)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        parts = [(tree, "exec"), *([(ast.Expression(last.value), "eval")] if last else [])]
        refusal = "This form cannot await. Start the cell with %%memtrack."
        codes, box = [_compile(part, file, mode, refusal) for part, mode in parts], [None]
        with self.run.tracking():
            for _ in range(self.run.options.repeat):
                box[0] = None
                self.run.begin(file=file)
                for code in codes:
                    box[0] = eval(code, shell.user_global_ns, local_ns)
                self.end(box.pop())
                box.append(session.in_flight["result"])
        return self.run.result if self._returns_record else box.pop()


class Refused(NamedTuple):
    """A `%%memtrack` cell with wrong options. None of it runs."""

    message: str

    def rewrite(self, tree: ast.Module) -> None:
        tree.body = [_statement("fail()")]

    def fail(self) -> NoReturn:
        raise UsageError(self.message)


def _statement(call: str, line: int = 1) -> ast.Expr:
    statement = ast.Expr(ast.parse(f"{_CALL}.{call}", mode="eval").body)
    for node in ast.walk(statement):
        vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return statement


def _options(
    given: dict[str, list[str]], source: str, global_ns: dict[str, Any], local_ns: dict[str, Any]
) -> Options:
    repeat, functions = given.get("--repeat", ["1"])[-1], given.get("-f", [])
    if "--repeat" in given and not (repeat.isdecimal() and int(repeat) >= 2):
        raise NbmemError("--repeat needs at least 2 runs, and 5 tell warm-up from growth better.")
    if "--keep" in given and "--scope" not in given:
        raise NbmemError("--keep only applies to --scope. Add that.")
    defined = re.findall(r"^\s*(?:async\s+)?def\s+(\w+)", source, re.MULTILINE)
    existing = [each for each in functions if each.rpartition(".")[2] not in defined]
    kept, peak = (
        parse_budget(given[flag][-1]) if flag in given else None for flag in ("--max-kept", "--max-peak")
    )
    return Options(
        modules="--modules" in given,
        lines="--lines" in given or bool(functions),
        codes=[_code_named(each, global_ns, local_ns) for each in existing],
        named=[each.rpartition(".")[2] for each in functions if each not in existing],
        scope="--scope" in given,
        keep=tuple(" ".join(given.get("--keep", ())).translate(_SEPARATORS).split()),
        max_kept=kept,
        max_peak=peak,
        repeat=int(repeat),
    )


def _code_named(expression: str, global_ns: dict[str, Any], local_ns: dict[str, Any]) -> Any:
    try:
        function = eval(expression, global_ns, local_ns)
    except Exception as error:
        hint = suggestion(expression, local_ns, "Give a function, a method or a module.")
        raise NbmemError(f"-f {expression}: {error}. {hint}") from None
    return code_of(function)


def _parse(shell: Any, source: str, first_line: int = 1) -> tuple[Any, str]:
    """The tree, and the file name under which tracebacks find the source."""
    source = "\n" * (first_line - 1) + shell.transform_cell(source)
    file = shell.compile.cache(source, shell.execution_count)
    return shell.compile.ast_parse(source, filename=file), file


def _compile(tree: Any, file: str, mode: str, if_it_awaits: str) -> Any:
    code = compile(tree, file, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    if code.co_flags & inspect.CO_COROUTINE:
        raise NbmemError(if_it_awaits)
    return code


def as_step(shell: Any, name: str, cell: str) -> Callable[[int], None]:
    """The body of `%%memfit`, as a function of the variable that is being tried."""
    if not name.isidentifier():
        raise NbmemError("%%memfit takes the name of one variable, as in %%memfit batch_size.")
    tree, file = _parse(shell, cell)
    mentioned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if name not in mentioned and name not in shell.user_ns:
        hint = suggestion(name, mentioned, "Give the variable that holds the batch size.")
        raise NbmemError(f"This cell has no variable {name}. {hint}")
    parking.before_code(tree)
    refusal = "%%memfit cannot await. Move that part to an earlier cell."
    code = _compile(_WithoutAssignments(name).visit(tree), file, "exec", refusal)

    def step(size: int) -> None:
        shell.user_ns[name] = size
        with capture_output():
            exec(code, shell.user_global_ns, shell.user_ns)

    return step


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
        if not (isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)):
            return value
        if len(target.elts) == len(value.elts):
            value.elts = list(map(self._replaced, target.elts, value.elts))
        return value
