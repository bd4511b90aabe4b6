"""Loading and unloading. Neither imports torch or matplotlib."""

from __future__ import annotations

import sys
from typing import Any

from traitlets import TraitError

from nbmem.cleaning import folder
from nbmem.history import History
from nbmem.ipython.aftermath import Aftermath
from nbmem.ipython.guarding import Guard
from nbmem.ipython.hooks import CellHooks
from nbmem.ipython.magics import FAMILIES
from nbmem.ipython.removed_names import RemovedNames
from nbmem.meters.pressure import Pressure
from nbmem.session import session
from nbmem.settings import Nbmem


def load(shell: Any) -> None:
    unload(shell)
    session.shell, session.settings, session.history = shell, _settings(shell), History()
    shell.configurables.append(session.settings)
    hooks = CellHooks(shell, session)
    session.pressure = Pressure()
    hooks.add_watcher(lambda: Guard(session, shell))
    hooks.add_watcher(lambda: Aftermath(session))
    hooks.add_watcher(lambda: RemovedNames(session, shell))
    shell.register_magics(*(family(shell, hooks) for family in FAMILIES))
    hooks.install()
    folder.sweep(session.settings.undo_folder)


def _settings(shell: Any) -> Nbmem:
    try:
        return Nbmem(parent=shell)
    except TraitError as error:
        print(f"nbmem is using its default settings: {error}", file=sys.stderr)
        return Nbmem()


def unload(shell: Any) -> None:
    """Saved copies stay, so that `%reload_ext` never costs the user an undo."""
    manager = shell.magics_manager
    families = [manager.registry.pop(each.__name__) for each in FAMILIES if each.__name__ in manager.registry]
    if not families:
        return
    families[0].hooks.uninstall()
    for family in families:
        for kind, table in family.magics.items():
            for name in table:
                manager.magics[kind].pop(name, None)
    ours = {*map(id, families), id(session.settings)}
    shell.configurables[:] = [each for each in shell.configurables if id(each) not in ours]
    session.shell, session.history = None, History()
    if shown := sys.modules.get("nbmem.render.shown"):
        shown.forget()
