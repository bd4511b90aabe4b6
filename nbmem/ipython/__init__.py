"""The IPython extension. Loading it imports neither torch nor matplotlib.

`magics` parse their `flags`, call the session and display the result. `hooks` run before and after every
cell, and `frontends` tells cells from the other code that a front end sends. `user_code` has the magics that
run the user's own code, `panel` is the sidebar, and `checking` is the kernel's side of `nbmem check`.
"""

from __future__ import annotations

import sys
from typing import Any

from traitlets import TraitError

from nbmem.cleaning.store import remove_abandoned_folders
from nbmem.ipython.hooks import CellHooks
from nbmem.ipython.magics import MemoryMagics
from nbmem.session import session
from nbmem.settings import Nbmem


def keep_loaded(shell: Any) -> None:
    """From now on, `%unload_ext nbmem` and `%reload_ext nbmem` do nothing."""
    shell.meta.nbmem_stays_loaded = True


def load(shell: Any) -> None:
    if "nbmem_stays_loaded" in shell.meta:
        return
    unload(shell)
    session.reset(shell, _settings(shell))
    shell.configurables.append(session.settings)
    hooks = CellHooks(shell, session)
    shell.register_magics(MemoryMagics(shell, hooks))
    hooks.install()
    remove_abandoned_folders(session.settings.undo_folder)


def _settings(shell: Any) -> Nbmem:
    try:
        return Nbmem(parent=shell)
    except TraitError as error:
        print(f"nbmem is using its default settings: {error}", file=sys.stderr)
        return Nbmem()


def unload(shell: Any) -> None:
    if "nbmem_stays_loaded" in shell.meta:
        return
    manager = shell.magics_manager
    if (magics := manager.registry.pop(MemoryMagics.__name__, None)) is None:
        return
    magics.hooks.uninstall()
    for kind, table in magics.magics.items():
        for name in table:
            manager.magics[kind].pop(name, None)
    shell.configurables[:] = [each for each in shell.configurables if each not in (magics, session.settings)]
    session.reset(None, session.settings)
