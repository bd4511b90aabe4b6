"""Superseded: optimizers whose model is gone or has moved, or that a newer one has replaced."""

from __future__ import annotations

from collections.abc import Iterator

from nbmem import thresholds, wording
from nbmem.actions import Action, changes, code, code_of, cut_of, remedies
from nbmem.actions.remedies import Remedy
from nbmem.analysis import Snapshot, how_it_was_dropped
from nbmem.heap import Cut, Kind, Owner, safe_access
from nbmem.heap.slots import literal
from nbmem.history import DroppedName
from nbmem.libraries.torch import models, tensors
from nbmem.rules import IF_DONE, Diagnosis, Priority, awaiting_backward, rule
from nbmem.wording import holding


@rule(Priority.ORPHANED_OPTIMIZER, "stale-optimizer", "graph")
def find_orphaned_optimizers(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """An optimizer that trains parameters that no model has any longer."""
    in_use = snapshot.modules & snapshot.outside_training
    owned = snapshot.nodes(t for node in in_use for _, t in models.own_state(snapshot.objects[node]))
    handled: set[int] = set()
    for node in snapshot.named(snapshot.optimizers):
        trained = snapshot.trained_by(node)
        lost = trained - snapshot.outside_training
        dropped = snapshot.dropped_name_behind(snapshot.buffers_of(lost), role="model")
        # Plain tensors that only an optimizer has may be a master copy, or the very thing being optimised.
        if not lost or trained <= handled or not all(models.is_parameter(snapshot.objects[n]) for n in lost):
            continue
        if trained & owned:
            yield _with_replaced_layer(snapshot, node, lost)
        elif 2 * len(lost) >= len(trained):
            had_a_model = dropped is not None or _had_a_model(snapshot, lost)
            if had_a_model or _may_have_had_a_model(snapshot, node):
                handled |= trained
                remedy = remedies.retire(snapshot, {node}, trained, is_safe=had_a_model)
                if had_a_model:
                    yield _orphaned(snapshot, node, remedy, dropped)
                else:
                    yield _without_a_model(snapshot, node, remedy)
                yield from awaiting_backward(snapshot, remedy)


def _had_a_model(snapshot: Snapshot, lost: set[int]) -> bool:
    """Whether it had a model whose deletion was not seen. `Adam([nn.Parameter(a)])` never had one."""
    if any(not lost.isdisjoint(snapshot.weights(model)) for model in snapshot.models):
        return True  # Only an output, a traceback or garbage still has that model.
    # A script has no cells in which to see a deletion, so it is enough that nothing else has the weights.
    is_script = snapshot.scope.shell is None
    return is_script and snapshot.buffers_of(lost).isdisjoint(snapshot.outside_training)


def _may_have_had_a_model(snapshot: Snapshot, node: int) -> bool:
    """The model may have gone before nbmem was loaded, or within the cell that made the optimizer."""
    return any(usage.bound_beside_a_drop or usage.used_in is None for usage in snapshot.usages([node]))


def _without_a_model(snapshot: Snapshot, node: int, remedy: Remedy) -> Diagnosis:
    name = snapshot.paths.to(node)
    summary = f"No model has the parameters that `{name}` trains, so it has probably outlived its model."
    return Diagnosis.with_remedy("stale-optimizer", "suspect", name, summary, remedy, IF_DONE, stale=True)


def _orphaned(snapshot: Snapshot, node: int, remedy: Remedy, dropped: DroppedName | None) -> Diagnosis:
    name, heap = snapshot.paths.to(node), snapshot.heap
    holders = snapshot.names_of(snapshot.would_free(cut_of(remedy.changes))) or [name]
    summary = (
        f"`{name}` belongs to a model that is gone.{how_it_was_dropped(dropped)} "
        f"{holding(holders, 'still hold')} its weights"
    )
    summary += " and the optimizer's state." if models.table(snapshot.objects[node], "state") else "."
    found = Diagnosis.with_remedy("stale-optimizer", "leak", name, summary, remedy, stale=True)
    edits = any(parent not in snapshot.tensors for parent, _ in cut_of(remedy.changes).edges)
    # Removing the name of anything but an optimizer or a scheduler, such as a trainer, is not safe.
    own_nodes = snapshot.optimizers | snapshot.where(models.is_scheduler)
    wrappers = set(remedy.removed) - {r.path for n in own_nodes for r in heap.roots_at.get(n, ())}
    found.safe = not (remedy.blanked or edits or wrappers)
    if not remedy.changes:
        found.buffers = snapshot.would_free(heap.cut_of(snapshot.users_of([node])))
    roots = heap.roots_of.get(Owner(Kind.NAME, dropped.name), []) if dropped else []
    for model in (root.node for root in roots if root.node in snapshot.modules):
        if dropped and (cell := _stepped_in_vain(snapshot, node, snapshot.weights(model), dropped.cell)):
            found.summary += f" It was stepped in cell {cell}, but does not train the new `{dropped.name}`: "
            found.summary += f"`{name}.step()` silently updates the old one, if anything."
            found.is_training_bug, found.advice = True, "Make a new optimizer whenever you make a new model."
            if new := _new_optimizer(snapshot, node, model):
                others = [change for change in remedy.changes if node not in change.cut.targets]
                found.fix = "\n".join(filter(None, [new, code_of(snapshot, others)]))
    return found


def _stepped_in_vain(snapshot: Snapshot, optimizer: int, weights: set[int], since: int | None) -> int | None:
    """The cell of its last step, if that came after `weights` took over, and no other trained them."""
    objects, stepped_in = snapshot.objects, snapshot.history.stepped_in
    cell = stepped_in(objects[optimizer])
    others = (each for each in snapshot.optimizers if stepped_in(objects[each]))
    if not weights or any(snapshot.trained_by(each) & weights for each in others):
        return None
    # Within one cell the order is unknown, but only training gives the new weights their gradients.
    gradients = snapshot.buffers_of(snapshot.nodes(tensors.grad(objects[node]) for node in weights))
    has_trained = any(snapshot.births[each].last == cell for each in gradients)
    return cell if cell > (since or 0) or (cell == since and has_trained) else None


def _new_optimizer(snapshot: Snapshot, node: int, model: int) -> str | None:
    """Code that replaces an optimizer by one with the same settings for `model`."""
    optimizer = snapshot.objects[node]
    parameters = code.one_line(code.on(snapshot, model, "{0}.parameters()"))
    settings = models.optimizer_settings(optimizer)
    if parameters is None or settings is None:
        return None
    arguments = ", ".join([parameters, *(f"{key}={literal(value)}" for key, value in settings.items())])
    cls, namespace = safe_access.type_name(optimizer), snapshot.scope.namespace
    is_torchs = safe_access.loaded("torch.optim", cls) is type(optimizer)
    has_torch = is_torchs and namespace.get("torch") is safe_access.loaded("torch")
    places = [root for root in snapshot.heap.roots_at.get(node, ()) if root.owner.kind is Kind.NAME]
    if not places:  # A trainer or the like may have other references to it.
        return None
    names = [code.variable(root.path) for root in places]
    return f"{' = '.join(names)} = {f'torch.optim.{cls}' if has_torch else f'type({names[0]})'}({arguments})"


def _with_replaced_layer(snapshot: Snapshot, node: int, lost: set[int]) -> Diagnosis:
    """A layer was replaced or removed after the optimizer was made."""
    name, heap, trained = snapshot.paths.to(node), snapshot.heap, snapshot.trained_by(node)
    model = next(
        m
        for m in sorted(snapshot.models | snapshot.modules, key=lambda m: m not in snapshot.models)
        if m in snapshot.outside_training and snapshot.weights(m) & trained
    )
    pairs = models.optimizer_state(snapshot.objects[node])
    states = snapshot.nodes(state for parameter, state in pairs if snapshot.nodes([parameter]) <= lost)
    edges = ((p, each) for each in lost | states for p in heap.parents[each] if p not in snapshot.graph_nodes)
    summary = f"`{name}` still has {wording.count(len(lost), 'parameter')} that "
    summary += f"`{snapshot.paths.to(model)}` no longer has."
    new = {
        n for n in snapshot.weights(model) - trained if tensors.field(snapshot.objects[n], "requires_grad")
    }
    made_in = max((snapshot.births[each].last or 0 for each in snapshot.buffers_of(new)), default=0)
    if cell := _stepped_in_vain(snapshot, node, new, made_in):
        summary += f" It was stepped in cell {cell}, but does not train what replaced them."
    is_only_holder = all(snapshot.node_of(owner) == node for owner in snapshot.users_of([node]))
    return Diagnosis(
        kind="stale-optimizer",
        verdict="suspect",
        subject=name,
        summary=summary,
        advice="Make a new optimizer whenever you replace a layer.",
        buffers=snapshot.would_free(Cut.of_edges(edges)),
        fix=_new_optimizer(snapshot, node, model) if is_only_holder else None,
        is_training_bug=bool(cell),
    )


@rule(Priority.REPLACED_OPTIMIZER, "stale-optimizer", guesses_intent=True)
def find_replaced_optimizers(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Another optimizer has taken over its parameters, and it has lost its name or sits idle."""
    named = snapshot.named(snapshot.optimizers)
    were_optimizers = (each for each in snapshot.history.dropped_names if each.value.role == "optimizer")
    dropped_names = {snapshot.survivor_of(each): each for each in were_optimizers}
    for node in named:
        weights, idle = snapshot.trained_by(node), snapshot.idle([node])
        dropped = None if node in snapshot.user_nodes else dropped_names.get(node)
        others = (other for other in named if other != node and other in snapshot.user_nodes)
        successors = [other for other in others if weights and weights <= snapshot.trained_by(other)]
        in_use = [other for other in successors if snapshot.idle([other]) < thresholds.IDLE_CELLS]
        schedulers = snapshot.schedulers_of([node])
        was_replaced = dropped and successors and (schedulers or idle)
        if not was_replaced and not (in_use and idle >= thresholds.IDLE_CELLS):
            continue
        name, successor = snapshot.paths.to(node), snapshot.paths.to((in_use or successors)[0])
        summary = f"`{successor}` now trains the parameters of `{name}`, which keeps its state."
        summary += how_it_was_dropped(dropped) or f" It has not been used for {wording.count(idle, 'cell')}."
        remedy = remedies.let_go(snapshot, {node, *schedulers})
        found = Diagnosis.with_remedy("stale-optimizer", "suspect", name, summary, remedy, stale=True)
        if dropped and schedulers:
            found.summary += f" `{snapshot.paths.to(min(schedulers))}` still schedules the old optimizer."
            found.advice = f"`{successor}` needs a scheduler of its own."
            stepped_in = snapshot.history.stepped_in(snapshot.objects[(in_use or successors)[0]])
            used_in = (usage.used_in for usage in snapshot.usages(schedulers))
            found.is_training_bug = stepped_in >= (dropped.cell or 1) and stepped_in in used_in
        yield found


@rule(Priority.OPTIMIZER_STATE, "optimizer-state")
def find_state_left_behind(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Moving a model off a GPU does not move its optimizer's state."""
    for node in snapshot.named(snapshot.optimizers):
        made, moved_to = [], ""
        for parameter, state in models.optimizer_state(snapshot.objects[node]):
            target, current = tensors.field(parameter, "device"), tensors.field(state, "device")
            index = snapshot.heap.index.get(id(state))
            if current.type != "cpu" and current != target and target.type != "meta" and index is not None:
                made.append(changes.make_independent(snapshot, index, copy_values=True, device=target))
                moved_to = wording.device_name(tensors.device_name(target))
        if made:
            name = snapshot.paths.to(node)
            move = code.one_line(code.on(snapshot, node, "{0}.load_state_dict({0}.state_dict())"))
            yield Diagnosis(
                kind="optimizer-state",
                verdict="leak",
                subject=name,
                summary=f"The model has moved to {moved_to}, but the state of `{name}` has stayed behind.",
                advice="",
                action=Action(f"Move the state of {name} to {moved_to}", list(filter(None, made)), move),
                lead="To move it too, run",
            )
