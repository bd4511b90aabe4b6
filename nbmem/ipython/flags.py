"""Reads the arguments of every magic."""

from __future__ import annotations

import re
from itertools import takewhile
from typing import Literal, NamedTuple

from nbmem.errors import NbmemError, suggestion

_WORD = re.compile(r""""[^"]*"(?!\S)|'[^']*'(?!\S)|\S+""")
_UNIT = re.compile(r"(?<=[\d.]) +(?=[kmgt]i?b\b)", re.IGNORECASE)
_MANY = -1  # The flag takes every word up to the next flag.


class Syntax(NamedTuple):
    flags: dict[str, int]  # how many words each flag takes
    takes: Literal["nothing", "names", "file", "text"]


SYNTAX = {
    "memclean": Syntax({"--stale": 0, "--dry-run": 0, "--no-undo": 0}, "names"),
    "memundo": Syntax({"--forget": 0, "--list": 0}, "names"),
    "mempark": Syntax({"--disk": 0}, "names"),
    "memwake": Syntax({}, "names"),
    "memtop": Syntax({}, "nothing"),
    "memplot": Syntax({"-o": 0}, "file"),
    "mempanel": Syntax({}, "names"),
    "memreport": Syntax({}, "file"),
    "memmark": Syntax({"--since": 0, "--rollback": 0, "--keep": 0}, "names"),
    "memguard": Syntax({"--hard": 0}, "text"),
    "memfit": Syntax({}, "names"),
    "memtrack": Syntax(
        dict.fromkeys(("--modules", "--lines", "--scope", "-o"), 0)
        | dict.fromkeys(("--repeat", "-f", "--max-kept", "--max-peak"), 1)
        | {"--keep": _MANY},
        "nothing",
    ),
}


def parse(magic: str, line: str) -> tuple[dict[str, list[str]], list[str]]:
    """The flags that were given, each with its values, and the other words. A closing comment is fine."""
    syntax, flags, others = SYNTAX[magic], dict[str, list[str]](), list[str]()
    words = _words(line, syntax)
    while words:
        word = words.pop(0)
        flag, has_value, value = word.partition("=")
        if (count := syntax.flags.get(flag)) is None or (has_value and not count):
            if word.startswith("-") or syntax.takes == "nothing":
                options = ", ".join(syntax.flags)
                known = f"It takes {options}." if options else f"It takes no options; see %{magic}?"
                raise NbmemError(f"%{magic} does not know {word}. {suggestion(word, syntax.flags, known)}")
            others.append(word.strip("'\""))
            continue
        values = [value] if has_value else []
        while len(values) != count and words and not re.match(r"-\D", words[0]):
            values.append(words.pop(0))
        if count and not values:
            raise NbmemError(f"%{magic}: {flag} expected one argument. %{magic}? lists the options.")
        flags.setdefault(flag, []).extend(values)
    return flags, others


def _words(line: str, syntax: Syntax) -> list[str]:
    if syntax.takes == "file":  # A file's name can have commas and # in it.
        return list(takewhile(lambda word: not word.startswith("#"), _WORD.findall(line)))
    if syntax.takes == "names":  # `#2` is a finding, as it is displayed.
        return re.sub(r"#(?!\d).*", "", line).replace(",", " ").split()
    line = line.partition("#")[0]
    return line.split() if syntax.takes == "text" else _UNIT.sub("", line).split()


def split_statement(line: str) -> tuple[str, str]:
    """The options and the statement of `%memtrack`. There, `--keep` takes one word, such as `a,b`."""
    rest, flags = line.strip(), SYNTAX["memtrack"].flags
    while (word := rest.partition(" ")[0]).partition("=")[0] in flags:
        rest = rest.removeprefix(word).lstrip()
        if flags.get(word):
            rest = rest.partition(" ")[2].lstrip()
    return line.strip().removesuffix(rest), rest
