"""The magics. They parse, call the session and display the result."""

from __future__ import annotations

import builtins
import functools
import os
import re
from collections.abc import Callable
from typing import Any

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

from nbmem import doctor, neighbors, render, reports
from nbmem.cleaning import CleanupRequest
from nbmem.devices.host.systems import SYSTEM
from nbmem.errors import NbmemError, suggestion
from nbmem.guard import messages
from nbmem.heap.paths import LAST_ERROR
from nbmem.ipython import flags
from nbmem.ipython.hooks import CellHooks
from nbmem.ipython.user_code import TrackedCode, as_step
from nbmem.parking.manager import parking
from nbmem.records import Explanation, Finding, Notice
from nbmem.runs import Mark
from nbmem.session import session

_FINDING = re.compile(r"#?(?P<number>\d+)(\.(?P<action>\d+))?")
_TRACEBACK = "sys.last_traceback"
_SEVERAL_NAMES = re.compile(r"(\w+)(?: +|(?: *, *\w+)* *, *)\w+")
_TRACKING_IS_ON = (
    "Tracking is on: a cell that moves memory gets a line, and so does a `del` that frees nothing. "
    "`%memtrack off` ends that."
)


def _with_one_line_errors(magic: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(magic)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        try:
            return magic(*arguments, **options)
        except NbmemError as error:
            raise UsageError(str(error)) from None

    return wrapper


def _finding(word: str) -> Finding | None:
    """The finding shown as `2` or `#2`. `2.3` chooses its third action. None for other words."""
    if not (match := _FINDING.fullmatch(word)):
        return None
    finding = session.history.shown.get(int(match["number"]))
    if match["action"] and not 1 <= int(match["action"]) <= len(finding.actions):
        raise NbmemError(f"Finding {finding.number} has no action {match['action']}. %memreport lists them.")
    return finding._choose(int(match["action"] or 1) - 1)


@magics_class
class MemoryMagics(Magics):
    shell: Any

    def __init__(self, shell: Any, hooks: CellHooks) -> None:
        super().__init__(shell)
        self.hooks = hooks
        self._panel: Any = None
        self._mark: Mark | None = None

    @line_magic
    @_with_one_line_errors
    def memreport(self, line: str) -> None:
        """Show where all memory is now: each device, the findings, and who holds what. It frees nothing.

        ::

            %memreport
            %memreport report.html     save it too, as one file to attach to a bug report; or as .json

        "Frees" is what dropping that holder alone would free. "Reaches" includes what it shares with others.
        """
        path, report = " ".join(flags.parse("memreport", line)[1]), session.report()
        if path:
            report.save(path)
        render.show(report)
        if path:
            print(f"Saved to {path}.")

    @no_var_expand
    @line_magic
    @_with_one_line_errors
    def memwhy(self, line: str) -> None:
        """Draw the references that hold an object, mark the ones to cut, and give the next step.

        ::

            %memwhy model.encoder     any expression
            %memwhy model             also after `del model`
            %memwhy 2                 finding 2 of the last report
        """
        render.show(self._explain(flags.expression(line)))

    def _explain(self, expression: str) -> Explanation | Finding:
        namespace = self.shell.user_ns
        if match := _FINDING.fullmatch(expression.removeprefix("finding ")):
            finding = session.history.shown.get(int(match["number"]))
            with session.snapshot() as snapshot:
                return reports.why_finding(snapshot, finding)
        if expression in (LAST_ERROR, _TRACEBACK):  # The user may not have imported `sys`.
            with session.snapshot() as snapshot:
                return reports.why_holder(snapshot, _TRACEBACK)
        if not expression or expression.startswith("--"):
            raise UsageError(
                "%memwhy takes an expression, a deleted name or a finding's number, as in %memwhy model."
            )
        if several := _SEVERAL_NAMES.fullmatch(expression):
            raise UsageError(f"%memwhy takes one object at a time, as in %memwhy {several[1]}.")
        session.catch_up()
        deleted = {dropped.name for dropped in session.history.dropped_names}
        if expression in deleted and namespace.get(expression) is None:
            with session.snapshot() as snapshot:
                return reports.why_deleted(snapshot, expression)
        box, problem = [], ""
        try:
            box.append(eval(expression, self.shell.user_global_ns, namespace))
        except NameError as error:
            name = error.name or expression
            hint = suggestion(name, [*namespace, *deleted], "%memreport lists what holds memory.")
            problem = f"There is no variable {name}. {hint}"
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            problem = f"Cannot evaluate {expression} ({reason}). Give a Python expression."
        if problem:
            raise UsageError(problem.partition("\n")[0])
        return session.why(box, expression)

    @line_magic
    @_with_one_line_errors
    def mempanel(self, line: str) -> None:
        """Open the memory panel: live memory, findings, and one-click cleanup with undo.

        ::

            %mempanel
            %mempanel off

        It docks in the right sidebar of JupyterLab 4 and Notebook 7, and shows under the cell elsewhere.
        """
        _, words = flags.parse("mempanel", line)
        words = [word.lower() for word in words]
        if words not in ([], ["on"], ["off"]):
            raise UsageError(f"%mempanel does not know {' '.join(words)}. Run %mempanel, or %mempanel off.")
        if self._panel and (words == ["off"] or not self._panel.is_open):
            self.hooks.watchers.remove(self._panel)
            self._panel.close()
            self._panel = None
        if words == ["off"]:
            return
        if (loop := _event_loop(self.shell)) is None:
            render.show(session.report())
            return
        if self._panel is None:
            from nbmem.ipython.panel import Panel  # ipywidgets is slow to import.

            self._panel = Panel(session, self.hooks, loop)
            self.hooks.watchers.append(self._panel)
        display(self._panel.bundle(), raw=True)

    @line_magic
    @_with_one_line_errors
    def memplot(self, line: str) -> Any:
        """Plot memory by cell and by holder, with each cell's peak.

        ::

            %memplot
            %memplot memory.pdf      save it too, in any format that matplotlib writes
            figure = %memplot -o     return the matplotlib figure instead of showing it
        """
        given, words = flags.parse("memplot", line)
        path, is_terminal = os.path.expanduser(" ".join(words)), not hasattr(self.shell, "kernel")
        if is_terminal and not (path or given):
            raise UsageError("A terminal cannot show the figure. Give it a file, as in %memplot memory.png.")
        if not session.history.cells:
            raise UsageError("No cell has finished since %load_ext nbmem. Run one, then %memplot.")
        from nbmem.render import plot  # matplotlib is slow to import.

        figure = plot.figure(session.history.cells)
        if path:
            plot.save(figure, path)
        if given:
            return figure
        saved = f"Saved to {path}." if path else "A plot of memory by cell and by holder."
        display({"text/plain": saved, **({} if is_terminal else {"image/png": plot.png(figure)})}, raw=True)
        return None

    @line_magic
    @_with_one_line_errors
    def memclean(self, line: str) -> None:
        """Free memory, and say how much that was. %memundo brings it back.

        ::

            %memclean                  only what is safe: old outputs, the last traceback, garbage,
                                       optimizers whose model is gone, and the allocators' caches
            %memclean --stale          stale models too, with their optimizers
            %memclean 2 3              the fixes for findings 2 and 3 of the last report
            %memclean model optimizer  remove these names
            %memclean model            after `del model`, free what still holds it
            %memclean --dry-run        only show what would happen
            %memclean --no-undo        save nothing to disk
        """
        given, words = flags.parse("memclean", line)
        if words == LAST_ERROR.split() and words[0] not in self.shell.user_ns:  # as paths call it
            words = [_TRACEBACK]
        targets = [_finding(word) or word for word in words]
        stale, dry_run, undo = "--stale" in given, "--dry-run" in given, "--no-undo" not in given
        render.show(session.cleanup(CleanupRequest(targets, stale, dry_run, undo, announce=print)))

    @line_magic
    @_with_one_line_errors
    def memundo(self, line: str) -> None:
        """Bring back what the last cleanup removed. Run it again for the one before.

        ::

            %memundo
            %memundo model        undo the cleanup that removed this name, in any order
            %memundo --list       show what can come back
            %memundo --forget     delete all saved copies instead
        """
        given, words = flags.parse("memundo", line)
        if len(given) + bool(words) > 1:
            raise UsageError("Write %memundo [NAME...], %memundo --list, or %memundo --forget.")
        if given:
            render.show(session.store.describe() if "--list" in given else session.store.forget())
        else:
            render.show(session.undo(words))

    @line_magic
    @_with_one_line_errors
    def mempark(self, line: str) -> None:
        """Make room without deleting anything. What is parked comes back before a cell that uses it.

        ::

            %mempark model            from the GPU to RAM, with its gradients and its optimizer's state
            %mempark model --disk     from the GPU or from RAM to a private file
            %mempark                  list what is parked

        If there is no room to wake it, what you have parked before is parked again.
        """
        given, words = flags.parse("mempark", line)
        if given and not words:
            raise UsageError("--disk needs a name, as in %mempark model --disk.")
        render.show(parking.park(words, disk=bool(given)))

    @line_magic
    @_with_one_line_errors
    def memwake(self, line: str) -> None:
        """Bring back what %mempark has moved, without waiting for a cell that uses it.

        ::

            %memwake model
        """
        render.show(parking.wake(flags.parse("memwake", line)[1]))

    @line_magic
    @_with_one_line_errors
    def memtop(self, line: str) -> None:
        """Show which notebooks and other processes use each GPU, and the most RAM. It starts no GPU.

        ::

            %memtop
        """
        flags.parse("memtop", line)
        render.show(neighbors.top(own_notebook=True))

    @line_magic
    @_with_one_line_errors
    def memdoctor(self, line: str) -> None:
        """Check nbmem's figures on this machine against independent ones. It leaves this kernel alone.

        ::

            %memdoctor

        The output has no paths or names of users, so it can be pasted into a bug report.
        """
        flags.parse("memdoctor", line)
        print(doctor.STARTING, flush=True)
        print(doctor.describe(doctor.examine()))

    @line_magic
    @_with_one_line_errors
    def memmark(self, line: str) -> None:
        """Set a mark; later, see what was made since and still lives, or roll back to it.

        ::

            %memmark
            %memmark --since
            %memmark --rollback               remove the variables created since; %memundo brings them back
            %memmark --rollback --keep best   all but these
        """
        given, words = flags.parse("memmark", line)
        forms: Any = [], ["--since"], ["--rollback"], ["--keep", "--rollback"]
        if sorted(given) not in forms or bool(words) != ("--keep" in given):
            raise UsageError("Write %memmark, %memmark --since, or %memmark --rollback [--keep NAME...].")
        if not given:
            self._mark = Mark(session)
            render.show(
                Notice(
                    "Marked. `%memmark --since` shows what is newer, and `%memmark --rollback` removes it."
                )
            )
        elif self._mark is None:
            raise UsageError("There is no mark yet. Set one with %memmark.")
        else:
            render.show(self._mark.since() if "--since" in given else self._mark.rollback(words))

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    @_with_one_line_errors
    def memtrack(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        """Run code as usual, then show its change and peak, what survived it, and any new leak.

        ::

            %%memtrack
            for x, y in batches:
                losses.append(criterion(model(x), y))

            %memtrack model = build_model()

            %memtrack on      a line under every cell that moves memory, and under a `del` that frees nothing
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
        shell, variables = self.shell, local_ns or self.shell.user_ns
        if cell is not None:  # Other code is running it. A cell of its own goes through the hooks instead.
            return TrackedCode(shell, line, cell, variables).run_here(shell, cell, variables, 2)
        options, statement = flags.split_statement(line)
        word = statement.partition("#")[0].strip()
        # `ON` can also be a variable of the user's.
        if (is_on := flags.switch(statement)) is not None and (word.islower() or word not in variables):
            if options:
                raise UsageError(f"%memtrack {word} takes no options. They are for one cell or statement.")
            self.hooks.summarise_every_cell = is_on
            render.show(Notice(_TRACKING_IS_ON if is_on else "Tracking is off: cells no longer get a line."))
            return None
        is_unknown_name = word.isidentifier() and word not in {*vars(builtins), *shell.user_ns, *variables}
        if not word or word.startswith("--") or is_unknown_name:
            choices = ["on", "off", *shell.user_ns]
            hint = suggestion(word.lower().lstrip("-"), choices, "To track a cell, start it with %%memtrack.")
            raise UsageError(f"%memtrack takes a statement, on or off. {hint}")
        return TrackedCode(shell, options, statement, variables).run_here(shell, statement, variables, 1)

    @no_var_expand
    @cell_magic
    @_with_one_line_errors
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
        name, scope = " ".join(flags.parse("memfit", line)[1]), session.scope()
        step = as_step(self.shell, name, cell)
        values = [scope.namespace[each] for each in scope.names() if each not in self.shell.user_ns_hidden]
        render.show(session.fit(step, name, scope.namespace, values))

    @line_magic
    @_with_one_line_errors
    def memguard(self, line: str) -> None:
        """Show or set the guard, which stops a growing cell before the kernel is killed for lack of RAM.

        ::

            %memguard               show it
            %memguard 12G           also stop at this size; 1.5 GiB, 512mb and 90% work too
            %memguard 12G --hard    also refuse any one allocation that would pass it (Linux)
            %memguard on            only stop where the system would kill, which is the default
            %memguard off
        """
        given, words = flags.parse("memguard", line)
        setting, is_hard = " ".join(words), "--hard" in given
        setting = setting.lower() if flags.switch(setting) is not None else setting
        if is_hard and setting == "off":
            raise UsageError("--hard needs a guard that is on. Leave it out.")
        if is_hard and not SYSTEM.has_hard_limit:
            raise UsageError(f"--hard needs Linux: {SYSTEM.name} cannot refuse one allocation. Leave it out.")
        if setting or is_hard:
            try:
                session.settings.guard = setting or session.settings.guard.replace("off", "on")
            except TraitError as error:
                raise UsageError(f"{error} {suggestion(setting, ['on', 'off'], '')}".strip()) from None
            session.settings.guard_is_hard = is_hard
            if session.guard:
                session.guard.rearm()
        print(messages.status(session.settings.guard, session.settings.guard_is_hard, session.ram.limits()))


def _event_loop(shell: Any) -> Any:
    """The main thread's tornado loop, or None where nobody could click: a terminal, nbconvert, papermill."""
    kernel = getattr(shell, "kernel", None)
    # nbclient, which runs notebooks for those tools, takes no input and keeps no history.
    takes_input = getattr(kernel, "_allow_stdin", True)
    is_batch = not takes_input and str(shell.history_manager.hist_file) == ":memory:"
    return None if is_batch else getattr(kernel, "io_loop", None)
