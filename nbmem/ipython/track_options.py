"""`%%memtrack`'s options, and running code under them."""

from __future__ import annotations

import argparse
import ast
import inspect
import re
from typing import Any, NoReturn

from nbmem import wording
from nbmem.errors import NbmemError, suggestion
from nbmem.hunt import lines
from nbmem.hunt.run import Options, Run
from nbmem.session import session


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NbmemError(f"%%memtrack: {message}. %memtrack? lists the options.")


PARSER = _Parser(add_help=False, allow_abbrev=False)
PARSER.add_argument("--modules", action="store_true")
PARSER.add_argument("--repeat", type=int)
PARSER.add_argument("--lines", action="store_true")
PARSER.add_argument("-f", action="append", default=[])
PARSER.add_argument("--scope", action="store_true")
PARSER.add_argument("--keep", action="extend", nargs="+", default=[])
PARSER.add_argument("--max-kept")
PARSER.add_argument("--max-peak")
PARSER.add_argument("-o", action="store_true")
FLAGS = {flag: action for action in PARSER._actions for flag in action.option_strings}
_UNIT = re.compile(r"(?<=[\d.]) +(?=[kmgt]i?b\b)", re.IGNORECASE)


def parse(line: str) -> argparse.Namespace:
    found, unknown = PARSER.parse_known_args(_UNIT.sub("", line.partition("#")[0]).split())
    if unknown:
        hint = suggestion(unknown[0], FLAGS, f"It takes {', '.join(FLAGS)}.")
        raise NbmemError(f"%memtrack does not know {unknown[0]}. {hint}")
    if found.repeat is not None and found.repeat < 2:
        raise NbmemError("--repeat needs at least 2 runs, and 5 tell warm-up from growth better.")
    if found.keep and not found.scope:
        raise NbmemError("--keep only applies to --scope. Add that.")
    return found


def split(line: str) -> tuple[str, str]:
    """(options, statement) of `%memtrack`. There, `--keep` takes one word, such as `a,b`."""
    rest = line.strip()
    while (word := rest.partition(" ")[0]).partition("=")[0] in FLAGS:
        rest = rest.removeprefix(word).lstrip()
        if word in FLAGS and FLAGS[word].nargs != 0:
            rest = rest.partition(" ")[2].lstrip()
    return line.strip().removesuffix(rest), rest


def run(
    shell: Any, arguments: argparse.Namespace, source: str, local_ns: dict[str, Any], first_line: int
) -> Any:
    """Returns the last expression's value, or with `-o` the record."""
    source = "\n" * (first_line - 1) + shell.transform_cell(source)
    filename = shell.compile.cache(source, shell.execution_count)
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename=filename))
    defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    parts = [(tree, "exec"), *([(ast.Expression(last.value), "eval")] if last else [])]
    codes = [compile(part, filename, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True) for part, mode in parts]
    if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
        raise NbmemError("This form cannot await. Start the cell with %%memtrack and no options.")
    named = [name for each in arguments.f if (name := each.rpartition(".")[2]) in defined]
    existing = [each for each in arguments.f if each.rpartition(".")[2] not in defined]
    options = Options(
        modules=arguments.modules,
        lines=arguments.lines or bool(arguments.f),
        codes=[*codes, *(_code_named(each, shell.user_global_ns, local_ns) for each in existing)],
        named=named,
        scope=arguments.scope,
        keep=tuple(" ".join(arguments.keep).replace(",", " ").split()),
        max_kept=None if arguments.max_kept is None else wording.parse_budget(arguments.max_kept),
        max_peak=None if arguments.max_peak is None else wording.parse_budget(arguments.max_peak),
        repeat=arguments.repeat or 1,
    )
    tracked, box = Run(session, options), [None]
    with tracked.tracking():
        for _ in range(options.repeat):
            session.in_flight.clear()
            box[0] = None
            with tracked.once():
                for code in codes:
                    box[0] = eval(code, shell.user_global_ns, local_ns)
                if arguments.o or source.rstrip().endswith(";"):
                    box[0] = None
                session.in_flight["result"] = box[0]
    return tracked.result if arguments.o else box.pop()


def _code_named(expression: str, variables: dict[str, Any], local_ns: dict[str, Any]) -> Any:
    try:
        function = eval(expression, variables, local_ns)
    except Exception as error:
        hint = suggestion(expression, local_ns, "Give a function, a method or a module.")
        raise NbmemError(f"-f {expression}: {error}. {hint}") from None
    return lines.code_of(function)
