"""The magics that free memory, and bring it back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    line_magic,
    magics_class,
)

from nbmem import lazy
from nbmem.ipython.magics.common import Family, finding_number, one_line_errors, parse
from nbmem.session import session

if TYPE_CHECKING:
    from nbmem import api, render
    from nbmem.render import shown
else:
    api = lazy.Module("nbmem.api")
    render = lazy.Module("nbmem.render")
    shown = lazy.Module("nbmem.render.shown")


@magics_class
class MemoryFreeing(Family):
    _mark: Any = None

    @line_magic
    def memclean(self, line: str) -> None:
        """Free memory, and show what was predicted beside what was measured. %memundo brings it back.

        ::

            %memclean                  only what is safe: old outputs, the last traceback, garbage,
                                       optimizers whose model is gone, and the allocators' caches
            %memclean --stale          stale models too, with their optimizers
            %memclean 2 3              the fixes for findings 2 and 3 of the last report
            %memclean model optimizer  remove these names
            %memclean --dry-run        only show what would happen
            %memclean --no-undo        save nothing to disk
        """
        flags, words = parse("memclean", line, takes_targets=True)
        with one_line_errors():
            targets = [
                word if (number := finding_number(word)) is None else shown.finding(number) for word in words
            ]
            stale, dry_run, undo = "--stale" in flags, "--dry-run" in flags, "--no-undo" not in flags
            render.show(session.ask.cleanup(targets, stale, dry_run, undo, announce=print))

    @line_magic
    def memundo(self, line: str) -> None:
        """Bring back what the last cleanup removed. Run it again for the one before.

        ::

            %memundo
            %memundo --forget     delete all saved copies instead
        """
        flags, _ = parse("memundo", line)
        with one_line_errors():
            render.show(session.store.forget() if flags else api.undo())

    @line_magic
    def memmark(self, line: str) -> None:
        """Set a mark; later, see what was made since and still lives, or roll back to it.

        ::

            %memmark
            %memmark --since
            %memmark --rollback               remove the variables created since; %memundo brings them back
            %memmark --rollback --keep best   all but these
        """
        flags, words = parse("memmark", line, takes_targets=True)
        if flags not in (set(), {"--since"}, {"--rollback"}, {"--rollback", "--keep"}) or bool(words) != (
            "--keep" in flags
        ):
            raise UsageError("Write %memmark, %memmark --since, or %memmark --rollback [--keep NAME...].")
        if not flags:
            self._mark = api.mark()
            print("Marked. `%memmark --since` shows what is newer, and `%memmark --rollback` removes it.")
        elif self._mark is None:
            raise UsageError("There is no mark yet. Set one with %memmark.")
        else:
            with one_line_errors():
                render.show(self._mark.since() if "--since" in flags else self._mark.rollback(words))
