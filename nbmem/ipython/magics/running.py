"""The magics that watch code as it runs."""

from __future__ import annotations

import builtins
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    cell_magic,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from traitlets import TraitError

from nbmem import lazy
from nbmem.errors import suggestion
from nbmem.guard import hard_limit
from nbmem.ipython.guarding import Guard
from nbmem.ipython.magics.common import Family, one_line_errors, parse
from nbmem.session import session

if TYPE_CHECKING:
    from nbmem import render
    from nbmem.guard import messages
    from nbmem.ipython import fit_cell, track_options
else:
    render = lazy.Module("nbmem.render")
    messages = lazy.Module("nbmem.guard.messages")
    fit_cell = lazy.Module("nbmem.ipython.fit_cell")
    track_options = lazy.Module("nbmem.ipython.track_options")


@magics_class
class MemoryRunning(Family):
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
        with one_line_errors():
            arguments = track_options.parse(options)
            return track_options.run(
                self.shell, arguments, source, local_ns or self.shell.user_ns, first_line
            )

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
        name, scope = " ".join(parse("memfit", line, takes_targets=True)[1]), session.scope()
        with one_line_errors():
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
        flags, _ = parse("memguard", line, takes_targets=True)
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
