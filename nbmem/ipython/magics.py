"""The magics. They parse, call the session and display; nothing else."""

from __future__ import annotations

import builtins
import contextlib
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    Magics,
    cell_magic,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display
from traitlets import TraitError

from nbmem import lazy
from nbmem.errors import NbmemError, suggestion
from nbmem.guard import hard_limit
from nbmem.ipython import idle
from nbmem.ipython.guarding import Guard
from nbmem.ipython.hooks import CellHooks
from nbmem.session import session

if TYPE_CHECKING:
    from nbmem import api, render
    from nbmem.guard import messages
    from nbmem.ipython import fit_cell, track_options
    from nbmem.records import Explanation
    from nbmem.render import shown
else:
    api = lazy.Module("nbmem.api")
    render = lazy.Module("nbmem.render")
    messages = lazy.Module("nbmem.guard.messages")
    fit_cell = lazy.Module("nbmem.ipython.fit_cell")
    track_options = lazy.Module("nbmem.ipython.track_options")
    shown = lazy.Module("nbmem.render.shown")

FLAGS = {
    "memclean": ("--stale", "--dry-run", "--no-undo"),
    "memundo": ("--forget",),
    "memplot": ("-o",),
    "mempanel": (),
    "memreport": (),
    "memmark": ("--since", "--rollback", "--keep"),
    "memguard": ("--hard",),
    "memfit": (),
}


@contextlib.contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except NbmemError as error:
        raise UsageError(str(error)) from None


def _parse(magic: str, line: str, takes_targets: bool = False) -> tuple[set[str], list[str]]:
    """The flags and the other words. Commas between words and a closing comment are fine."""
    words = re.sub(r"#(?!\d).*", "", line).replace(",", " ").split()  # `#2` is a finding, as displayed
    allowed = FLAGS[magic]
    for word in words:
        if word not in allowed and (word.startswith("-") or not takes_targets):
            otherwise = (
                f"It takes {', '.join(allowed)}." if allowed else f"It takes no options; see %{magic}?"
            )
            raise UsageError(f"%{magic} does not know {word}. {suggestion(word, allowed, otherwise)}")
    return set(words) & set(allowed), [word.strip("'\"") for word in words if word not in allowed]


def _finding_number(word: str) -> int | None:
    digits = word.removeprefix("#")
    return int(digits) if digits.isdecimal() else None


@magics_class
class MemoryMagics(Magics):
    shell: Any

    def __init__(self, shell: Any, hooks: CellHooks) -> None:
        super().__init__(shell)
        self.hooks = hooks
        self._panel: Any = None
        self._mark: Any = None

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def memtrack(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Run code as usual, then show its change and peak, what survived it, and any new leak.

        ::

            %%memtrack
            for x, y in batches:
                losses.append(criterion(model(x), y))

            %memtrack model = build_model()

            %memtrack on      a one-line summary under every cell that moves memory
            %memtrack off

        Options::

            --repeat N          run it N times, and tell warm-up from a leak
            --lines             change and peak for each line
            -f FUNCTION         for the lines of this function too
            --modules           parameters, gradients and saved activations by module
            --scope             afterwards remove the variables that it created, with undo
            --keep NAME...      except these
            --max-kept SIZE     fail if it keeps more
            --max-peak SIZE     fail if it peaks higher
            -o                  return the record
        """
        if cell is not None:
            return self._run_tracked(line, cell, local_ns, first_line=2)
        options, statement = track_options.split(line)
        switch = statement.partition("#")[0].strip()
        if switch in ("on", "off") and not options:
            self.hooks.summarise_every_cell = switch == "on"
            return None
        is_unknown_word = switch.isidentifier() and switch not in {
            **vars(builtins),
            **self.shell.user_ns,
            **(local_ns or {}),
        }
        if not switch or switch.startswith("--") or is_unknown_word:
            hint = suggestion(
                switch.lower().lstrip("-"),
                ["on", "off", *self.shell.user_ns],
                "To track a cell, start it with %%memtrack.",
            )
            raise UsageError(f"%memtrack takes a statement, on or off. {hint}")
        return self._run_tracked(options, statement, local_ns, first_line=1)

    def _run_tracked(
        self, options: str, source: str, local_ns: dict[str, Any] | None, first_line: int
    ) -> Any:
        """For a statement, and for a cell with options. A plain `%%memtrack` cell goes through `hooks`."""
        with _one_line_errors():
            arguments = track_options.parse(options)
            return track_options.run(
                self.shell, arguments, source, local_ns or self.shell.user_ns, first_line
            )

    @line_magic
    def memmark(self, line: str) -> None:
        """Set a mark; later, see what was made since and still lives, or roll back to it.

        ::

            %memmark
            %memmark --since
            %memmark --rollback               remove the variables created since; %memundo brings them back
            %memmark --rollback --keep best   all but these
        """
        flags, words = _parse("memmark", line, takes_targets=True)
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
            with _one_line_errors():
                render.show(self._mark.since() if "--since" in flags else self._mark.rollback(words))

    @line_magic
    def memreport(self, line: str) -> None:
        """Show where all memory is now: each device, the findings, and who holds what. It frees nothing.

        ::

            %memreport
            %memreport report.html     save it too, as one file to attach to a bug report; or as .json

        "Frees" is what dropping that holder alone would free. "Reaches" includes what it shares with others.
        """
        path, report = " ".join(_parse("memreport", line, takes_targets=True)[1]), api.report()
        if path:
            with _one_line_errors():
                report.save(path)
        render.show(report)
        if path:
            print(f"Saved to {path}.")

    @no_var_expand
    @line_magic
    def memwhy(self, line: str) -> None:
        """Show every path that holds an object, and what dropping each would free.

        ::

            %memwhy model.encoder     any expression
            %memwhy model             also after `del model`
            %memwhy 2                 finding 2 of the last report
        """
        with _one_line_errors():
            render.show(self._explain(line.strip()))

    def _explain(self, expression: str) -> Explanation:
        namespace = self.shell.user_ns
        if (number := _finding_number(expression)) is not None:
            return session.ask.why_finding(shown.finding(number))
        if not expression or expression.startswith("--"):
            raise UsageError(
                "%memwhy takes an expression, a deleted name or a finding's number, as in %memwhy model."
            )
        session.before_look()
        departed = {departure.name for departure in session.history.departures}
        if expression in departed and namespace.get(expression) is None:
            return session.ask.why_gone(expression)
        box, problem = [], ""
        try:
            box.append(eval(expression, self.shell.user_global_ns, namespace))
        except NameError as error:
            hint = suggestion(
                error.name or expression, [*namespace, *departed], "%memreport lists what holds memory."
            )
            problem = f"There is no variable {error.name or expression}. {hint}"
        except Exception as error:
            problem = (
                f"Cannot evaluate {expression} ({type(error).__name__}: {error}). Give a Python expression."
            )
        if problem:
            raise UsageError(problem.partition("\n")[0])
        return session.ask.why(box, expression)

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
        flags, words = _parse("memclean", line, takes_targets=True)
        with _one_line_errors():
            targets = [
                word if (number := _finding_number(word)) is None else shown.finding(number) for word in words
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
        flags, _ = _parse("memundo", line)
        with _one_line_errors():
            render.show(session.store.forget() if flags else api.undo())

    @no_var_expand
    @cell_magic
    def memfit(self, line: str, cell: str) -> None:
        """Find the largest value of a variable at which this cell fits in memory. Nothing is trained.

        ::

            %%memfit batch_size
            for x, y in DataLoader(dataset, batch_size=batch_size):
                criterion(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()

        It tries tiny values, ends each trial after its second optimizer step, and puts everything back.
        """
        name, scope = " ".join(_parse("memfit", line, takes_targets=True)[1]), session.scope()
        with _one_line_errors():
            step = fit_cell.as_step(self.shell, name, cell)
            values = [
                scope.namespace[each] for each in scope.names() if each not in self.shell.user_ns_hidden
            ]
            render.show(session.ask.fit(step, name, scope.namespace, values))

    @line_magic
    def memguard(self, line: str) -> None:
        """Show or set the guard, which stops a growing cell before the kernel is killed for lack of RAM.

        ::

            %memguard               show it
            %memguard 12G           also stop at this size; 1.5 GiB, 512mb and 90% work too
            %memguard 12G --hard    also refuse any one allocation that would pass it (Linux)
            %memguard on            only stop where the system would kill, which is the default
            %memguard off
        """
        flags, _ = _parse("memguard", line, takes_targets=True)
        setting = line.partition("#")[0].replace("--hard", "").strip().strip("'\"")
        if flags and (setting == "off" or not hard_limit.IS_AVAILABLE):
            raise UsageError("--hard needs Linux, and a guard that is on. Leave it out.")
        if setting or flags:
            try:
                session.settings.guard = setting or session.settings.guard.replace("off", "on")
            except TraitError as error:
                raise UsageError(f"{error} {suggestion(setting, ['on', 'off'], '')}".strip()) from None
            session.settings.guard_is_hard = bool(flags)
            for watcher in self.hooks.watchers:
                if isinstance(watcher, Guard):
                    watcher.rearm()
        print(messages.status(session.settings.guard, session.settings.guard_is_hard, session.lines()))

    @line_magic
    def mempanel(self, line: str) -> None:
        """Open the memory panel: live memory, findings, and one-click cleanup with undo.

        ::

            %mempanel
            %mempanel off

        It docks in the right sidebar of JupyterLab 4 and Notebook 7, and shows under the cell elsewhere.
        """
        _, words = _parse("mempanel", line, takes_targets=True)
        if words not in ([], ["on"], ["off"]):
            raise UsageError(f"%mempanel does not know {' '.join(words)}. Run %mempanel, or %mempanel off.")
        if self._panel and (words == ["off"] or not self._panel.is_open):
            self.hooks.watchers.remove(self._panel)
            self._panel.close()
            self._panel = None
        if words == ["off"]:
            return
        if (loop := idle.loop_of(self.shell)) is None:
            render.show(api.report())
            return
        if self._panel is None:
            from nbmem.ipython.panel.controller import Panel  # ipywidgets is slow to import

            self._panel = Panel(session, self.hooks, loop)
            self.hooks.watchers.append(self._panel)
        display(self._panel.bundle(), raw=True)

    @line_magic
    def memplot(self, line: str) -> Any:
        """Plot memory by cell and by holder, with each cell's peak.

        ::

            %memplot
            %memplot memory.pdf      save it too, in any format that matplotlib writes
            figure = %memplot -o     return the matplotlib figure instead of showing it
        """
        flags, words = _parse("memplot", line, takes_targets=True)
        path, is_terminal = os.path.expanduser(" ".join(words)), not hasattr(self.shell, "kernel")
        if is_terminal and not (path or flags):
            raise UsageError("A terminal cannot show the figure. Give it a file, as in %memplot memory.png.")
        if not session.history.cells:
            raise UsageError("No cell has finished since %load_ext nbmem. Run one, then %memplot.")
        from nbmem.render import plot  # imports matplotlib

        figure = plot.figure(session.history.cells)
        if path:
            with _one_line_errors():
                plot.save(figure, path)
        if flags:
            return figure
        saved = f"Saved to {path}." if path else "A plot of memory by cell and by holder."
        display({"text/plain": saved, **({} if is_terminal else {"image/png": plot.png(figure)})}, raw=True)
        return None
