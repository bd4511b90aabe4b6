"""Superseded: optimizers whose model has been deleted, replaced, changed or moved."""

from __future__ import annotations

from collections.abc import Iterator

from nbmem import wording
from nbmem.actions import changes
from nbmem.adapters import models, tensors
from nbmem.findings import remedies
from nbmem.findings.evidence import Diagnosis, Evidence, cut_of, holding, names, told
from nbmem.findings.remedies import Remedy
from nbmem.heap.owners import Kind, Owner
from nbmem.heap.terms import Cut
from nbmem.heap.walk import reach
from nbmem.names import Departure

_IDLE_OPTIMIZER = 5  # cells


def stale_optimizers(evidence: Evidence) -> Iterator[Diagnosis]:
    in_use = evidence.modules & evidence.outside_training
    owned = evidence.nodes(t for node in in_use for _, t in models.own_state(evidence.objects[node]))
    handled: set[int] = set()
    for node in sorted(filter(evidence.is_named, evidence.optimizers)):
        trained = evidence.trained_by(node)
        lost = trained - evidence.outside_training
        departure = evidence.departure_behind(evidence.buffers_of(lost), role="model")
        # Plain tensors that only an optimizer has may be a master copy, or the very thing being optimised.
        if not lost or trained <= handled or not all(models.is_parameter(evidence.objects[n]) for n in lost):
            continue
        if trained & owned:
            yield _out_of_step(evidence, node, lost)
        elif 2 * len(lost) >= len(trained):
            had_a_model = departure is not None or _had_a_model(evidence, lost)
            if had_a_model or _may_have_had_a_model(evidence, node):
                handled |= trained
                remedy = remedies.retire(evidence, {node}, trained, is_safe=had_a_model)
                if had_a_model:
                    yield _orphan(evidence, node, remedy, departure)
                else:
                    yield _without_a_model(evidence, node, remedy)
                yield from remedies.awaiting_backward(evidence, remedy)


def _had_a_model(evidence: Evidence, lost: set[int]) -> bool:
    """For when no deletion was seen. `Adam([nn.Parameter(a), nn.Parameter(b)])` never had one."""
    if any(not lost.isdisjoint(evidence.weights(model)) for model in evidence.models):
        return True  # only an output, a traceback or garbage still has it
    # A script has no cells in which to see a deletion, so weights that nothing else leads to must do.
    is_script = evidence.snapshot.scope.shell is None
    return is_script and evidence.buffers_of(lost).isdisjoint(evidence.outside_training)


def _may_have_had_a_model(evidence: Evidence, node: int) -> bool:
    """The model may have gone before nbmem was loaded, or within the cell that made the optimizer."""
    return any(usage.from_parameters or usage.used_in is None for usage in evidence.usages([node]))


def _without_a_model(evidence: Evidence, node: int, remedy: Remedy) -> Diagnosis:
    name = evidence.paths.to(node)
    return Diagnosis(
        kind="stale-optimizer",
        verdict="suspect",
        subject=name,
        summary=f"No model has the parameters that `{name}` trains, so it has probably outlived its model.",
        advice=remedy.advice("If you are done with it, run"),
        action=remedy.label(),
        changes=remedy.changes,
        stale=True,
    )


def _orphan(evidence: Evidence, node: int, remedy: Remedy, departure: Departure | None) -> Diagnosis:
    name = evidence.paths.to(node)
    holders = names(evidence.users_of(evidence.freed(cut_of(remedy.changes)))) or [name]
    summary = (
        f"`{name}` belongs to a model that is gone.{told(departure)} "
        f"{holding(holders, 'still hold')} its weights"
    )
    summary += " and the optimizer's state." if models.table(evidence.objects[node], "state") else "."
    advice = remedy.advice()
    untrained = departure is not None and _is_untrained(evidence, departure.name)
    if departure and untrained:
        summary += (
            f" It does not train the new `{departure.name}`: `{name}.step()` silently updates the old one."
        )
        advice = (
            f"Make a new one: `{name} = {_constructor(evidence, node)}({departure.name}.parameters(), ...)`."
        )
    edits = any(parent not in evidence.tensors for parent, _ in cut_of(remedy.changes).edges)
    wrappers = set(remedy.removed) - {
        root.path
        for each in {*evidence.optimizers, *evidence.where(models.is_scheduler)}
        for root in evidence.heap.roots_at.get(each, ())
    }
    return Diagnosis(
        kind="stale-optimizer",
        verdict="leak",
        subject=name,
        summary=summary,
        advice=advice,
        action=remedy.label(),
        changes=remedy.changes,
        buffers=None if remedy.changes else evidence.freed(evidence.heap.cut_of(evidence.users_of([node]))),
        safe=not (remedy.blanked or edits or wrappers),
        stale=True,
        always_show=untrained,
    )


def _is_untrained(evidence: Evidence, name: str) -> bool:
    roots = evidence.heap.roots_of.get(Owner(Kind.NAME, name))
    if not roots or roots[0].node not in evidence.modules:
        return False
    return evidence.trained.isdisjoint(evidence.weights(roots[0].node))


def _constructor(evidence: Evidence, node: int) -> str:
    title = evidence.heap.title(node)
    return (
        f"torch.optim.{title}" if models.is_instance(evidence.objects[node], "torch.optim", title) else title
    )


def _out_of_step(evidence: Evidence, node: int, lost: set[int]) -> Diagnosis:
    """A layer was replaced after the optimizer was made."""
    name, heap = evidence.paths.to(node), evidence.heap
    model = next(
        m
        for m in sorted(evidence.models | evidence.modules, key=lambda m: m not in evidence.models)
        if m in evidence.outside_training and evidence.weights(m) & evidence.trained_by(node)
    )
    model_name = evidence.paths.to(model)
    states = evidence.nodes(
        state
        for key, state in models.optimizer_state(evidence.objects[node])
        if evidence.nodes([key]) <= lost
    )
    edges = frozenset(
        (parent, each)
        for each in lost | states
        for parent in heap.parents[each]
        if parent not in evidence.graph_nodes
    )
    return Diagnosis(
        kind="stale-optimizer",
        verdict="suspect",
        subject=name,
        summary=f"`{name}` still has {wording.count(len(lost), 'parameter')} that `{model_name}` no "
        "longer has. It does not "
        "train whatever replaced them.",
        advice=f"Make a new one: `{name} = {_constructor(evidence, node)}({model_name}.parameters(), ...)`.",
        buffers=evidence.freed(Cut(edges=edges)),
        always_show=True,
    )


def replaced_optimizers(evidence: Evidence) -> Iterator[Diagnosis]:
    """Another optimizer has taken over its parameters: it has lost its name, or it sits idle."""
    named = sorted(filter(evidence.is_named, evidence.optimizers))
    departures = {
        evidence.survivor_of(d): d for d in evidence.history.departures if d.value.role == "optimizer"
    }
    for node in named:
        weights, idle = evidence.trained_by(node), evidence.idle([node])
        departure = None if node in evidence.user_nodes else departures.get(node)
        successors = [
            other
            for other in named
            if other != node
            and other in evidence.user_nodes
            and weights
            and weights <= evidence.trained_by(other)
        ]
        in_use = [other for other in successors if evidence.idle([other]) < _IDLE_OPTIMIZER]
        schedulers = evidence.where(models.is_scheduler) & reach([node], evidence.heap.parents)
        if not ((departure and successors and (schedulers or idle)) or (in_use and idle >= _IDLE_OPTIMIZER)):
            continue
        name, successor = evidence.paths.to(node), evidence.paths.to((in_use or successors)[0])
        summary = f"`{successor}` now trains the parameters of `{name}`, which keeps its state."
        summary += told(departure) or f" It has not been used for {wording.count(idle, 'cell')}."
        drives_it = bool(departure and schedulers)
        if drives_it:
            summary += f" `{evidence.paths.to(min(schedulers))}` silently schedules the old optimizer."
        remedy = remedies.let_go(evidence, {node, *schedulers})
        yield Diagnosis(
            kind="stale-optimizer",
            verdict="leak" if drives_it else "suspect",
            subject=name,
            summary=summary,
            advice=remedy.advice() + (f" Then make a new scheduler for `{successor}`." if drives_it else ""),
            action=remedy.label(),
            changes=remedy.changes,
            stale=True,
            always_show=drives_it,
        )


def state_left_behind(evidence: Evidence) -> Iterator[Diagnosis]:
    """`model.cpu()` moves the weights, and not the optimizer's state."""
    for node in sorted(filter(evidence.is_named, evidence.optimizers)):
        made, moved_to = [], ""
        for parameter, state in models.optimizer_state(evidence.objects[node]):
            home, there = tensors.field(parameter, "device"), tensors.field(state, "device")
            if (
                there.type != "cpu"
                and there != home
                and home.type != "meta"
                and id(state) in evidence.heap.index
            ):
                made.append(
                    changes.stand_alone(
                        evidence, evidence.heap.index[id(state)], copy_values=True, device=home
                    )
                )
                moved_to = wording.device_name(tensors.device_name(home))
        if made:
            name = evidence.paths.to(node)
            yield Diagnosis(
                kind="optimizer-state",
                verdict="leak",
                subject=name,
                summary=f"The model has moved to {moved_to}, but the state of `{name}` has stayed behind.",
                advice=f"Move it as well with `{name}.load_state_dict({name}.state_dict())`, "
                "or drop the optimizer.",
                action=f"Move the state of {name} to {moved_to}",
                changes=list(filter(None, made)),
            )
