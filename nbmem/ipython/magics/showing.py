"""The magics that show where memory is."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    line_magic,
    magics_class,
    no_var_expand,
)
from IPython.display import display

from nbmem import lazy
from nbmem.errors import suggestion
from nbmem.ipython.magics.common import Family, finding_number, one_line_errors, parse
from nbmem.session import session

if TYPE_CHECKING:
    from nbmem import api, render
    from nbmem.ipython import idle
    from nbmem.records import Explanation
    from nbmem.render import shown
else:
    api = lazy.Module("nbmem.api")
    render = lazy.Module("nbmem.render")
    idle = lazy.Module("nbmem.ipython.idle")
    shown = lazy.Module("nbmem.render.shown")


@magics_class
class MemoryShowing(Family):
    _panel: Any = None

    @line_magic
    def memreport(self, line: str) -> None:
        """Show where all memory is now: each device, the findings, and who holds what. It frees nothing.

        ::

            %memreport
            %memreport report.html     save it too, as one file to attach to a bug report; or as .json

        "Frees" is what dropping that holder alone would free. "Reaches" includes what it shares with others.
        """
        path, report = " ".join(parse("memreport", line, takes_targets=True)[1]), api.report()
        if path:
            with one_line_errors():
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
        with one_line_errors():
            render.show(self._explain(line.strip()))

    def _explain(self, expression: str) -> Explanation:
        namespace = self.shell.user_ns
        if (number := finding_number(expression)) is not None:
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
    def mempanel(self, line: str) -> None:
        """Open the memory panel: live memory, findings, and one-click cleanup with undo.

        ::

            %mempanel
            %mempanel off

        It docks in the right sidebar of JupyterLab 4 and Notebook 7, and shows under the cell elsewhere.
        """
        _, words = parse("mempanel", line, takes_targets=True)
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
        flags, words = parse("memplot", line, takes_targets=True)
        path, is_terminal = os.path.expanduser(" ".join(words)), not hasattr(self.shell, "kernel")
        if is_terminal and not (path or flags):
            raise UsageError("A terminal cannot show the figure. Give it a file, as in %memplot memory.png.")
        if not session.history.cells:
            raise UsageError("No cell has finished since %load_ext nbmem. Run one, then %memplot.")
        from nbmem.render import plot  # imports matplotlib

        figure = plot.figure(session.history.cells)
        if path:
            with one_line_errors():
                plot.save(figure, path)
        if flags:
            return figure
        saved = f"Saved to {path}." if path else "A plot of memory by cell and by holder."
        display({"text/plain": saved, **({} if is_terminal else {"image/png": plot.png(figure)})}, raw=True)
        return None
