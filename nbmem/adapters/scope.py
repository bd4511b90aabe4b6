"""Where walks start and stop: the user's names, and the places where IPython keeps things unasked."""

from __future__ import annotations

import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from nbmem import lazy
from nbmem.heap import frames, inert
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.slots import Slot, key_step
from nbmem.heap.terms import Reader

if TYPE_CHECKING:
    from nbmem.adapters import arrays, tensors
    from nbmem.heap import referrers, walk
else:
    arrays, tensors = lazy.Module("nbmem.adapters.arrays"), lazy.Module("nbmem.adapters.tensors")
    referrers, walk = lazy.Module("nbmem.heap.referrers"), lazy.Module("nbmem.heap.walk")

UNDERSCORES = ("_", "__", "___")
_NUMBERED_OUTPUT = re.compile(r"_\d+")
_SHELL = "get_ipython()"
_SHELL_PARTS = (
    "displayhook",
    "InteractiveTB",
    "history_manager",
    "last_execution_result",
    "kernel",
    "parent",
)


class Entry(NamedTuple):
    owner: Owner
    path: str
    slot: Slot


_modules_seen: tuple[list[int], list[int]] = [], []


def _module_namespaces() -> list[int]:
    """The id of each module's globals. It is worked out again only when the modules have changed."""
    global _modules_seen
    modules = list(sys.modules.values())
    if (ids := list(map(id, modules))) != _modules_seen[0]:
        _modules_seen = (
            ids,
            [id(inert.module_vars(each)) for each in modules if inert.is_a(each, types.ModuleType)],
        )
    return _modules_seen[1]


@dataclass(eq=False, repr=False)
class Scope:
    """Live objects, so it must not outlast the call that made it."""

    shell: Any
    namespace: dict[str, Any]
    caller: types.FrameType | None = None  # the function that called nbmem: its variables count as names
    extra: list[Entry] = field(default_factory=list)
    in_flight: dict[str, Any] = field(default_factory=dict)  # a tracked run's "result" or "error"

    @classmethod
    def of(cls, shell: Any) -> Scope:
        """The notebook, or in a script the module and function that called nbmem."""
        caller = frames.caller()
        if shell is not None:
            in_notebook = caller is not None and caller.f_globals is shell.user_global_ns
            return cls(shell, shell.user_ns, caller if in_notebook else None)
        return cls(None, caller.f_globals if caller else {}, caller)

    def places(self) -> dict[int, referrers.Place]:
        found = {id(self.namespace): referrers.Place(Kind.NAME, "", self.namespace)}
        if self.shell is None:
            main = inert.module_vars(sys.modules["__main__"])
            found.setdefault(id(main), referrers.Place(Kind.NAME, "__main__", main))
        parts = {f"sys.{name}": getattr(sys, name) for name in ("stdin", "stdout", "stderr")}
        parts["logging.Logger.manager"] = inert.loaded("logging", "Logger", "manager")  # every logger has it
        if self.shell is not None:
            parts[_SHELL] = self.shell
            parts.update({f"{_SHELL}.{name}": getattr(self.shell, name, None) for name in _SHELL_PARTS})
        for prefix, part in parts.items():
            variables = inert.instance_vars(part)
            if variables:
                found[id(part)] = found[id(variables)] = referrers.Place(Kind.LIBRARY, prefix, variables)
        return found

    def new_walk(
        self, budget: float = float("inf"), leaves: Callable[[type], bool] | None = None
    ) -> walk.Walk:
        """`leaves` picks classes whose instances get a node though they hold nothing."""
        stops = {
            id(sys.modules),
            id(inert.unlistable()),
            id(self.in_flight),
            *self.places(),
            *_module_namespaces(),
        }
        stops.update(id(frame) for _, frame in frames.running())
        stops.update(map(id, frames.stack(sys._getframe(1))))  # nbmem's own, which a traceback can lead to
        stops.update(id(entry.slot.container) for entry in self.extra)
        if self.shell is not None:
            stops.update(map(id, [self.shell.user_ns_hidden, self._outputs(), *self._scripts().values()]))
            stops.update(id(self.namespace.get(name)) for name in ("_ih", "_dh"))
        own_name = self.namespace.get("__name__")
        user_modules = {"__main__", own_name if type(own_name) is str else ""} - {""}
        return walk.Walk(
            lambda cls: (
                tensors.reader_for(cls)
                or arrays.reader_for(cls)
                or (Reader() if leaves and leaves(cls) else None)
            ),
            stops,
            user_modules,
            budget,
            tensors.protect_deep_graphs,
        )

    def names(self) -> list[str]:
        return [key for key in list(self.namespace) if type(key) is str and not self.is_output(key)]

    def entries(self) -> Iterator[Entry]:
        for name in self.names():
            yield Entry(Owner(Kind.NAME, name), name, Slot(self.namespace, name))
        yield from self._traceback()
        if self.shell is not None:
            yield from self._history()
        yield from self._scripts_and_extras()

    def values(self, but: Iterable[str]) -> list[object]:
        """What `entries` hold, atoms aside, without making an entry for each name that IPython adds."""
        named = self.namespace.copy()
        for name in but:
            named.pop(name, None)
        found = [*named.values()]
        if self.shell is not None:
            found += self._outputs().values()
            found += self.shell.user_ns_hidden.values()
            found += map(vars(self.shell.displayhook).get, UNDERSCORES)
        found += (
            e.slot.read() for e in (*self._traceback(), *self.last_outcome(), *self._scripts_and_extras())
        )
        atoms = set(map(id, inert.ATOMS))
        # Most are the inputs' text, which the first test drops quickly.
        return [value for value in found if type(value) is not str and id(type(value)) not in atoms]

    def _scripts_and_extras(self) -> Iterator[Entry]:
        if self.shell is not None:
            for file, variables in self._scripts().items():
                prefix = f"{_SHELL}._main_mod_cache{key_step(file)}"
                owner = Owner(Kind.SCRIPT, f"%run {file}")
                for name in list(variables):
                    yield Entry(owner, f"{prefix}.{name}", Slot(variables, name))
        yield from self.extra
        for key in self.in_flight:
            owner = Owner(Kind.TRACEBACK if key == "error" else Kind.LOCAL, f"<the {key}>")
            yield Entry(owner, owner.name, Slot(self.in_flight, key))

    def last_outcome(self) -> list[Entry]:
        """The result and the error of the cell that ended last."""
        variables = inert.instance_vars(self.shell and self.shell.last_execution_result)
        slots = {name: Slot(variables, name) for name in ("result", "error_in_exec") if name in variables}
        kinds = {"result": Kind.HISTORY, "error_in_exec": Kind.TRACEBACK}
        paths = {name: f"{_SHELL}.last_execution_result.{name}" for name in slots}
        return [Entry(Owner(kinds[name], paths[name]), paths[name], slot) for name, slot in slots.items()]

    def is_ipythons(self, name: str) -> bool:
        """Whether it is one of the names that every notebook starts with, such as `In` or `exit`."""
        return self.shell is not None and self.shell.user_ns_hidden.get(name, self) is self.namespace.get(
            name
        )

    def is_output(self, name: str) -> bool:
        """Whether IPython bound this name to a cell's result, and the user has not rebound it."""
        if self.shell is None or not (name in UNDERSCORES or _NUMBERED_OUTPUT.fullmatch(name)):
            return False
        value = self.namespace.get(name)
        displayed = vars(self.shell.displayhook).get(name, self)
        return value is self.shell.user_ns_hidden.get(name, self) or value is displayed

    def _outputs(self) -> dict[int, Any]:
        outputs: dict[int, Any] = getattr(self.shell.history_manager, "output_hist", {})
        return outputs

    def _scripts(self) -> dict[str, dict[str, Any]]:
        return {file: inert.module_vars(module) for file, module in self.shell._main_mod_cache.items()}

    def _history(self) -> Iterator[Entry]:
        shell, outputs = self.shell, self._outputs()
        found = [(f"Out[{number}]", Slot(outputs, number)) for number in list(outputs)]
        found += [
            (name, Slot(self.namespace, name))
            for name in list(self.namespace)
            if type(name) is str and self.is_output(name)
        ]
        found += [
            (f"{_SHELL}.user_ns_hidden[{name!r}]", Slot(shell.user_ns_hidden, name))
            for name in list(shell.user_ns_hidden)
            if name in UNDERSCORES or _NUMBERED_OUTPUT.fullmatch(name)
        ]
        found += [
            (f"{_SHELL}.displayhook.{name}", Slot(vars(shell.displayhook), name)) for name in UNDERSCORES
        ]
        found += [entry[1:] for entry in self.last_outcome() if entry.owner.kind is Kind.HISTORY]
        first_path: dict[int, str] = {}
        for path, slot in found:
            yield Entry(Owner(Kind.HISTORY, first_path.setdefault(id(slot.read()), path)), path, slot)

    def _traceback(self) -> Iterator[Entry]:
        found = [
            (f"sys.{name}", Slot(vars(sys), name)) for name in ("last_traceback", "last_value", "last_exc")
        ]
        if self.shell is not None:
            found.append((f"{_SHELL}.InteractiveTB.tb", Slot(vars(self.shell.InteractiveTB), "tb")))
            found += [entry[1:] for entry in self.last_outcome() if entry.owner.kind is Kind.TRACEBACK]
            # After %debug, the debugger goes on holding the frames.
            debugger = inert.instance_vars(vars(self.shell.InteractiveTB).get("pdb"))
            if debugger:
                found.append((f"{_SHELL}.InteractiveTB.pdb", Slot(vars(self.shell.InteractiveTB), "pdb")))
        found = [(path, slot) for path, slot in found if not inert.is_a(slot.read(), (type, types.NoneType))]
        for path, slot in found:
            yield Entry(Owner(Kind.TRACEBACK, found[0][0]), path, slot)
