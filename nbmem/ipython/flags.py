"""Reads the arguments of every magic.

People type them as they type Python, or copy them from an output. So a closing comment or semicolon is fine,
and so are quotes or backticks around a word, and the dashes and quotes that a word processor makes.
"""

from __future__ import annotations

import re
from itertools import takewhile
from typing import Literal, NamedTuple

from nbmem.errors import NbmemError, suggestion

_WORD = re.compile(r""""[^"]*"(?!\S)|'[^']*'(?!\S)|\S+""")
_UNIT = re.compile(r"(?<=[\d.]) +(?=[kmgt]i?b\b)", re.IGNORECASE)
_QUOTES = "'\"`\u2018\u2019\u201c\u201d"
_LONG_DASH = re.compile(r"(?<!\S)[\u2013\u2014]-?(?=[a-z])")
_COMMENT = re.compile(r"#(?!\d+(\.\d+)?(?![^\s,;`'\"])).*")  # `#2` is a finding, as it is displayed.
# A finding's number, then any strings and other characters.
_BEFORE_A_COMMENT = re.compile(r"""([`\u2018\u201c]?#\d+\b)?("(\\.|[^"\\])*"|'(\\.|[^'\\])*'|[^#])*""")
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
    "memdoctor": Syntax({}, "nothing"),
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
    """The flags that were given, each with its values, and the other words."""
    syntax, flags, others = SYNTAX[magic], dict[str, list[str]](), list[str]()
    words = _words(_LONG_DASH.sub("--", line), syntax)
    while words:
        word = words.pop(0)
        flag, has_value, value = word.partition("=")
        if (count := syntax.flags.get(flag)) is None or (has_value and not count):
            if word.startswith("-") or syntax.takes == "nothing":
                options = ", ".join(syntax.flags)
                known = f"It takes {options}." if options else f"It takes no options; see %{magic}?"
                raise NbmemError(f"%{magic} does not know {word}. {suggestion(word, syntax.flags, known)}")
            others.append(word)
            continue
        values = [value.strip(_QUOTES)] if has_value else []
        while len(values) != count and words and not re.match(r"-\D", words[0]):
            values.append(words.pop(0))
        if count and not values:
            raise NbmemError(f"%{magic}: {flag} expected one argument. %{magic}? lists the options.")
        flags.setdefault(flag, []).extend(values)
    return flags, others


def _words(line: str, syntax: Syntax) -> list[str]:
    if syntax.takes == "file":  # A file's name can have commas and # in it.
        kept = " ".join(takewhile(lambda word: not word.startswith("#"), _WORD.findall(line)))
        words = _WORD.findall(kept.rstrip("; "))
    elif syntax.takes == "names":
        line = _COMMENT.sub("", line).strip("; ")
        is_in_brackets = line[:1] + line[-1:] in ("()", "[]")
        words = (line[1:-1] if is_in_brackets else line).replace(",", " ").split()
    else:
        line = line.partition("#")[0].strip("; ")
        words = (line if syntax.takes == "text" else _UNIT.sub("", line)).split()
    return [word.strip(_QUOTES) for word in words]


def expression(line: str) -> str:
    """The argument of `%memwhy`. A `#` inside a string is no comment."""
    text = _BEFORE_A_COMMENT.match(line.strip())[0].strip("; ")  # type: ignore[index]
    inner = text[1:-1]
    is_quoted = bool(inner) and text[0] in _QUOTES and text[-1] in _QUOTES and text[0] not in inner
    return inner.strip() if is_quoted or (text == f"({inner})" and inner.strip().isidentifier()) else text


def switch(line: str) -> bool | None:
    """True for `on` and False for `off`, however they are typed. None for anything else."""
    return {"on": True, "off": False}.get(expression(line).lower())


def split_statement(line: str) -> tuple[str, str]:
    """The options and the statement of `%memtrack`. There, `--keep` takes one word, such as `a,b`."""
    rest, flags = line.strip(), SYNTAX["memtrack"].flags
    while (word := rest.partition(" ")[0]).partition("=")[0] in flags:
        rest = rest.removeprefix(word).lstrip()
        if flags.get(word):
            rest = rest.partition(" ")[2].lstrip()
    return line.strip().removesuffix(rest), rest
