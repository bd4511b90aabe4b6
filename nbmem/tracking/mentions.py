"""Which names a cell's code reads, writes and deletes."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable

_WORD = re.compile(r"[^\W\d]\w*")
_MAGIC_CALLS = ("run_line_magic", "run_cell_magic")
OWN_MAGICS = (
    *("memclean", "memfit", "memguard", "memmark", "mempanel", "mempark", "memplot"),
    *("memdoctor", "memreport", "memtop", "memtrack", "memundo", "memwake", "memwhy"),
)


class Mentions:
    """Each dict maps a name to the position of a mention, in the order in which the code runs."""

    def __init__(self) -> None:
        self.first_read: dict[str, int] = {}
        self.last_read: dict[str, int] = {}
        self.first_write: dict[str, int] = {}
        self.deleted: dict[str, int] = {}
        self.loop_variables: set[str] = set()
        self.words: set[str] = set()  # attributes and keyword arguments
        self.imported: set[str] = set()
        self.drops_a_value = False  # It deletes or rebinds a name that it has bound itself.
        self._positions = itertools.count()

    def read(self, name: str) -> None:
        self.last_read[name] = next(self._positions)
        self.first_read.setdefault(name, self.last_read[name])

    def note_function(self, written: Iterable[str], words: Iterable[str]) -> None:
        """Record a function that the cell uses. When its writes happen is unknown, so they count as last."""
        self.words.update(words)
        for name in written:
            self.read(name)
            self.first_write.setdefault(name, next(self._positions))

    def is_fresh(self, name: str) -> bool:
        """Whether the code gave the name a value without looking at the old one first."""
        return name in self.first_write and self.first_write[name] < self.first_read.get(name, float("inf"))

    def note(self, tree: ast.AST) -> None:
        waiting, local = [tree], set[ast.AST]()
        while waiting:
            node = waiting.pop()
            local.update(_local_names(node))
            if node not in local:
                waiting += reversed(self._visit(node))

    def _visit(self, node: ast.AST) -> list[ast.AST]:
        """Returns the children to visit next."""
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Load):
                self.read(node.id)
            else:
                self.drops_a_value |= node.id in self.first_write
                self.first_write.setdefault(node.id, next(self._positions))
                if isinstance(node.ctx, ast.Del):
                    self.deleted[node.id] = next(self._positions)
        elif isinstance(node, ast.Attribute):
            self.words.add(node.attr)
        elif isinstance(node, ast.alias):
            self.imported.add(node.asname or node.name)
        elif isinstance(node, ast.For):
            self.loop_variables.update(each.id for each in _names_in(node.target))
            return [node.iter, node.target, *node.body, *node.orelse]
        elif isinstance(node, ast.Assign):
            return [node.value, *node.targets]
        elif isinstance(node, (ast.AnnAssign, ast.NamedExpr)):
            return [*filter(None, [node.value]), node.target]
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self.read(node.target.id)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            return [*node.decorator_list, node.args]  # Its body counts when the function is used.
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MAGIC_CALLS:
            constants = (arg.value for arg in node.args if isinstance(arg, ast.Constant))
            self._note_magic([value for value in constants if type(value) is str])
        return list(ast.iter_child_nodes(node))

    def _note_magic(self, arguments: list[str]) -> None:
        # Asking nbmem about a name is not using it, and the code of the others arrives as a tree anyway.
        if not arguments or arguments[0] in (*OWN_MAGICS, "time", "capture", "xdel"):
            return
        for word in _WORD.findall(" ".join(arguments[1:])):
            self.read(word)
            self.words.add(word)


def _names_in(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def _local_names(node: ast.AST) -> list[ast.Name]:
    """The mentions inside a comprehension, lambda or class that are not of the notebook's variables."""
    if isinstance(node, ast.ClassDef):
        return [each for each in _names_in(node) if isinstance(each.ctx, ast.Store)]
    if isinstance(node, ast.Lambda):
        bound = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
        outer = set(_names_in(node.args))
    elif isinstance(node, (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)):
        bound = {each.id for loop in node.generators for each in _names_in(loop.target)}
        outer = set(_names_in(node.generators[0].iter))
    else:
        return []
    return [each for each in _names_in(node) if each.id in bound and each not in outer]
