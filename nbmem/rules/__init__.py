"""Rules: each takes a snapshot, and says which memory is probably unwanted, why, and how to free it.

A `Rule` is a function under `@rule` that yields a `Diagnosis` for each case. `registry` lists the rules, runs
them, and turns each diagnosis into a `Finding`, which has no live objects. Several rules can match one
buffer. It goes to the rule with the best `Priority`, and the others do not see it.

A `leak` needs proof: nothing can name the memory, the user deleted it, or its holder cannot use it. Anything
else is a guess about intent, and so a `suspect`, which the safe cleanup never takes. No rule reads a
variable's spelling or the words in a cell.

docs/findings.md has a few cells that trigger each rule, under the rule's name, and the tests run those.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

from nbmem.actions import Action, remedies
from nbmem.actions.remedies import Remedy
from nbmem.analysis import Snapshot
from nbmem.history import DroppedName
from nbmem.wording import holding

IF_DONE = "If you are done with it, run"  # It leads the advice where only the user can know.


class Priority(IntEnum):
    """A rule comes earlier if its cause is more specific and its fix is narrower.

    Rules may share a priority only if they never match the same buffer.
    """

    UNNAMED = auto()  # No variable leads to it, so freeing it costs the user nothing.
    THROWAWAY = auto()  # The user never meant to keep it.
    EXTERNAL = auto()  # A library or a thread has it, so removing variables would not help.
    ORPHANED_OPTIMIZER = auto()  # It is a training bug too, which matters more than who else holds it.
    REPLACED_OPTIMIZER = auto()  # Its model lives on, so only its state is at stake.
    OPTIMIZER_STATE = auto()  # Moving the state is only worth it if the optimizer stays.
    INDIRECT = auto()  # A closure or a hook is a more exact cause than "it is still held".
    OUTLIVED = auto()  # The user's own `del` is better evidence than idleness.
    WORKERS = auto()  # They only go with their loader, whatever else it has.
    OLD_TRIAL = auto()  # A whole search is one finding, and not one for each model.
    SUPERSEDED = auto()  # Removing a model frees its graphs and gradients too.
    GRAPH = auto()  # Detaching also copies the small slices.
    TABLE_SLICE = auto()  # Copying a whole table copies the slices of arrays in it too.
    DRAGGED_ALONG = auto()  # These free a part of a variable, and keep its value.
    WILL_NOT_FIT = auto()  # A container with a bound is meant to grow.
    GROWING = auto()  # This only knows that something grows, and not why.


@dataclass
class Diagnosis:
    """A finding while it still has live objects."""

    kind: str
    verdict: str  # "leak" or "suspect"
    subject: str  # With `kind` and its memory, this is its identity from one report to the next.
    summary: str
    advice: str  # How to avoid it. `findings_of` adds the code that frees it, after `lead`.
    action: Action | None = None  # The rule's own way to free it.
    buffers: set[int] = field(default_factory=set)  # If empty, they are those that `action` frees.
    lead: str = "Run"  # If it is empty, the advice shows no code.
    fix: str | None = None  # Code to use in place of the action's.
    safe: bool = False  # `%memclean` takes it.
    stale: bool = False  # `%memclean --stale` takes it.
    is_training_bug: bool = False  # Then it is shown at any size.
    when_full: tuple[str, int] | None = None  # The device and size of a bounded container, once full.
    actions: list[Action] = field(default_factory=list, init=False)  # `diagnose` lists all that apply.

    @classmethod
    def with_remedy(
        cls,
        kind: str,
        verdict: str,
        subject: str,
        summary: str,
        remedy: Remedy,
        lead: str = "Run",
        stale: bool = False,
    ) -> Diagnosis:
        return cls(kind, verdict, subject, summary, "", remedy.action(), lead=lead, stale=stale)


Finder = Callable[[Snapshot], Iterable[Diagnosis]]


@dataclass(frozen=True)
class Rule:
    find: Finder
    priority: Priority
    kinds: tuple[str, ...]  # Each has a section in docs/findings.md.
    guesses_intent: bool  # Then what it finds is at most a suspect.


def rule(priority: Priority, *kinds: str, guesses_intent: bool = False) -> Callable[[Finder], Rule]:
    return lambda find: Rule(find, priority, kinds, guesses_intent)


def leak_if_deleted(dropped: DroppedName | None) -> str:
    """A `del` shows that the user wants the memory gone. Reusing a name does not."""
    return "leak" if dropped and dropped.deleted else "suspect"


def awaiting_backward(snapshot: Snapshot, remedy: Remedy) -> Iterator[Diagnosis]:
    """The graphs that `retire` left attached. Yield this after the diagnosis that has `remedy`."""
    if not remedy.awaiting:
        return
    holders = snapshot.names_of(remedy.awaiting)
    detaches = filter(None, (remedies.detach(snapshot, node) for node in remedy.awaiting))
    paths = [snapshot.paths.to(node) for node in remedy.awaiting]
    with_graphs = replace(remedy, changes=[*remedy.changes, *detaches], detached=paths)
    summary = (
        f"{holding(holders, 'keep')} the weights of an old model in an autograd graph. "
        f"A backward can still reach {remedy.backward_reaches} through it, so only this action detaches it."
    )
    lead = "If no backward is coming, run"
    yield Diagnosis.with_remedy("graph", "suspect", holders[0], summary, with_graphs, lead)
