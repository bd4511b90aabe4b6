"""The exceptions that nbmem raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable


class NbmemError(ValueError):
    """A request that nbmem cannot carry out. The message is one line and names the remedy."""


class CannotSave(NbmemError):
    """A cleanup was refused because there would have been no way back."""

    def __str__(self) -> str:
        return f"Nothing was removed: {self.args[0]}. To go ahead with no way back, add --no-undo."


class MemoryGuardError(MemoryError):
    """Raised in a cell that was about to get the kernel killed. The message names what was growing."""


class MemoryGuardInterrupt(BaseException):
    """Raised in a cell that caught a `MemoryGuardError` and went on. `except Exception` does not catch it."""


class MemoryBudgetError(AssertionError):
    """Tracked code kept or peaked at more than it was allowed. The message has the report."""


def brief(error: BaseException) -> str:
    if isinstance(error, MemoryGuardError):
        return "RAM was about to run out"
    return f"{type(error).__name__}: " + str(error).partition("\n")[0][:200]


def suggestion(word: str, choices: Iterable[str], otherwise: str) -> str:
    """A 'Did you mean' sentence if one of `choices` is close to `word`."""
    import difflib

    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"Did you mean {close[0]}?" if close else otherwise
