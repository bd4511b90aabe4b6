"""Where IPython keeps the user's objects by itself: outputs, the last traceback, `%run` scripts and widgets.

`shell` is None in a script, where only the last traceback applies.
"""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from nbmem import wording
from nbmem.heap import Entry, Kind, Owner, Reader, safe_access
from nbmem.heap.slots import Slot
from nbmem.heap.walk import IGNORED
from nbmem.libraries import Library, RegistryAdvice

UNDERSCORES = ("_", "__", "___")
_NUMBERED_OUTPUT = re.compile(r"_\d+")
_SHELL = "get_ipython()"
_SHELL_PARTS = "displayhook", "InteractiveTB", "history_manager", "last_execution_result", "kernel", "parent"


class IPython(Library):
    module = "sys"  # The last traceback is kept even without IPython.

    def reader_for(self, cls: type) -> Reader | None:
        # The formatter of tracebacks keeps the parse trees of whole files in these.
        return IGNORED if issubclass(cls, safe_access.loaded("executing", "Source") or ()) else None

    def roots(self, shell: Any) -> Iterator[Entry]:
        yield from _traceback(shell)
        if shell is not None:
            yield from _history(shell)
            for position, (file, variables) in enumerate(_scripts(shell).items()):
                owner = Owner(Kind.SCRIPT, f"%run {file}")
                prefix = f"list({_SHELL}._main_mod_cache.values())[{position}]"
                for name in list(variables):
                    yield Entry(owner, f"{prefix}.{name}", Slot(variables, name))

    def namespaces(self, shell: Any) -> dict[str, object]:
        parts = {f"{_SHELL}.{name}": getattr(shell, name, None) for name in _SHELL_PARTS}
        # Every traceback of a cell leads to the kernel's application, through its `excepthook`.
        parts[f"{_SHELL}.kernel.parent"] = getattr(parts[f"{_SHELL}.kernel"], "parent", None)
        return {} if shell is None else {_SHELL: shell, **parts}

    def registry_advice(self, objects: list[Any], dropped_note: str) -> RegistryAdvice | None:
        widgets = (obj for obj in objects if safe_access.is_instance(obj, "ipywidgets", "Widget"))
        if not (kinds := wording.listing(sorted(map(safe_access.type_name, widgets)))):
            return None
        return RegistryAdvice(
            summary="ipywidgets keeps every widget, and its callbacks, until you close it. "
            f"This hangs from an old {kinds}.{dropped_note}",
            advice="Call `.close()` on a widget before you replace it.",
        )


def containers(shell: Any) -> list[object]:
    """IPython's own dicts and lists. Their entries are roots, so walks do not enter them."""
    inputs = map(shell.user_ns.get, ("_ih", "_dh"))
    return [shell.user_ns_hidden, _outputs(shell), *_scripts(shell).values(), *inputs]


def is_initial_name(shell: Any, name: str) -> bool:
    """Whether it is one of the names that every notebook starts with, such as `In` or `exit`."""
    return shell is not None and shell.user_ns_hidden.get(name, shell) is shell.user_ns.get(name)


def is_output(shell: Any, name: str) -> bool:
    """Whether IPython bound this name to a cell's result, and the user has not rebound it."""
    if shell is None or not _is_output_name(name):
        return False
    value = shell.user_ns.get(name)
    return value is shell.user_ns_hidden.get(name, shell) or value is vars(shell.displayhook).get(name, shell)


def last_outcome(shell: Any) -> dict[str, Slot]:
    """The slots that hold the result and the error of the last cell that ended."""
    variables = safe_access.instance_vars(shell and shell.last_execution_result)
    return {name: Slot(variables, name) for name in ("result", "error_in_exec") if name in variables}


def _is_output_name(name: str) -> bool:
    return name in UNDERSCORES or bool(_NUMBERED_OUTPUT.fullmatch(name))


def _outputs(shell: Any) -> Any:
    return getattr(shell.history_manager, "output_hist", {})


def _scripts(shell: Any) -> dict[str, dict[str, Any]]:
    return {file: safe_access.module_vars(module) for file, module in shell._main_mod_cache.items()}


def _history(shell: Any) -> Iterator[Entry]:
    """IPython keeps one output in several places, which all get the first one's name as their owner."""
    outputs, names, hidden = _outputs(shell), shell.user_ns, shell.user_ns_hidden
    found = [(f"Out[{number}]", Slot(outputs, number)) for number in list(outputs)]
    found += [(key, Slot(names, key)) for key in list(names) if type(key) is str and is_output(shell, key)]
    for name in filter(_is_output_name, list(hidden)):
        found.append((f"{_SHELL}.user_ns_hidden[{name!r}]", Slot(hidden, name)))
    found += [(f"{_SHELL}.displayhook.{name}", Slot(vars(shell.displayhook), name)) for name in UNDERSCORES]
    if result := last_outcome(shell).get("result"):
        found.append((f"{_SHELL}.last_execution_result.result", result))
    first_path: dict[int, str] = {}
    for path, slot in found:
        yield Entry(Owner(Kind.OUTPUT, first_path.setdefault(id(slot.read()), path)), path, slot)


def _traceback(shell: Any) -> Iterator[Entry]:
    found = [(f"sys.{name}", Slot(vars(sys), name)) for name in ("last_traceback", "last_value", "last_exc")]
    if shell is not None:
        formatter = vars(shell.InteractiveTB)
        found.append((f"{_SHELL}.InteractiveTB.tb", Slot(formatter, "tb")))
        if error := last_outcome(shell).get("error_in_exec"):
            found.append((f"{_SHELL}.last_execution_result.error_in_exec", error))
        if safe_access.instance_vars(formatter.get("pdb")):  # After %debug, the debugger keeps the frames.
            found.append((f"{_SHELL}.InteractiveTB.pdb", Slot(formatter, "pdb")))
    unset = (type, types.NoneType)  # `MISSING` is a class.
    found = [(path, slot) for path, slot in found if not safe_access.is_a(slot.read(), unset)]
    return (Entry(Owner(Kind.TRACEBACK, found[0][0]), path, slot) for path, slot in found)
