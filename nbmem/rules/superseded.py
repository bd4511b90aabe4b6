"""Superseded: optimizers, models and checkpoints that something newer has replaced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from nbmem import thresholds, wording
from nbmem.actions import Action, changes, cut_of, remedies
from nbmem.actions.remedies import Remedy
from nbmem.analysis import Snapshot, how_it_was_dropped
from nbmem.heap import Cut, Kind, Owner, names, safe_access
from nbmem.heap.safe_access import CONTAINERS
from nbmem.history import DroppedName
from nbmem.libraries.torch import models, tensors
from nbmem.rules import IF_DONE, Diagnosis, Priority, awaiting_backward, rule
from nbmem.wording import holding


@rule(Priority.ORPHANED_OPTIMIZER, "stale-optimizer", "graph")
def find_orphaned_optimizers(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """An optimizer that trains parameters that no model has any longer.

    In [1]: model = nn.Linear(1024, 1024); optimizer = torch.optim.Adam(model.parameters())
    In [2]: model = nn.Linear(1024, 1024)
    """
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
    return any(usage.from_parameters or usage.used_in is None for usage in snapshot.usages([node]))


def _without_a_model(snapshot: Snapshot, node: int, remedy: Remedy) -> Diagnosis:
    name = snapshot.paths.to(node)
    summary = f"No model has the parameters that `{name}` trains, so it has probably outlived its model."
    return Diagnosis.with_remedy("stale-optimizer", "suspect", name, summary, remedy, IF_DONE, stale=True)


def _orphaned(snapshot: Snapshot, node: int, remedy: Remedy, dropped: DroppedName | None) -> Diagnosis:
    name = snapshot.paths.to(node)
    holders = snapshot.names_of(snapshot.would_free(cut_of(remedy.changes))) or [name]
    summary = (
        f"`{name}` belongs to a model that is gone.{how_it_was_dropped(dropped)} "
        f"{holding(holders, 'still hold')} its weights"
    )
    summary += " and the optimizer's state." if models.table(snapshot.objects[node], "state") else "."
    advice = remedy.advice()
    untrained = dropped is not None and _is_untrained(snapshot, dropped.name)
    if dropped and untrained:
        summary += f" It does not train the new `{dropped.name}`: "
        summary += f"`{name}.step()` silently updates the old one."
        advice = _new_optimizer_advice(snapshot, node, dropped.name)
    edits = any(parent not in snapshot.tensors for parent, _ in cut_of(remedy.changes).edges)
    # Removing the name of anything but an optimizer or a scheduler, such as a trainer, is not safe.
    own_nodes = snapshot.optimizers | snapshot.where(models.is_scheduler)
    wrappers = set(remedy.removed) - {r.path for n in own_nodes for r in snapshot.heap.roots_at.get(n, ())}
    return Diagnosis(
        kind="stale-optimizer",
        verdict="leak",
        subject=name,
        summary=summary,
        advice=advice,
        action=remedy.action(),
        buffers=set()
        if remedy.changes
        else snapshot.would_free(snapshot.heap.cut_of(snapshot.users_of([node]))),
        safe=not (remedy.blanked or edits or wrappers),
        stale=True,
        always_show=untrained,
    )


def _is_untrained(snapshot: Snapshot, name: str) -> bool:
    roots = snapshot.heap.roots_of.get(Owner(Kind.NAME, name))
    if not roots or roots[0].node not in snapshot.modules:
        return False
    return snapshot.trained.isdisjoint(snapshot.weights(roots[0].node))


def _new_optimizer_advice(snapshot: Snapshot, node: int, model_name: str) -> str:
    cls = snapshot.heap.title(node)
    prefix = "torch.optim." if safe_access.is_instance(snapshot.objects[node], "torch.optim", cls) else ""
    return f"Make a new one: `{snapshot.paths.to(node)} = {prefix}{cls}({model_name}.parameters(), ...)`."


def _with_replaced_layer(snapshot: Snapshot, node: int, lost: set[int]) -> Diagnosis:
    """A layer was replaced after the optimizer was made."""
    name, heap = snapshot.paths.to(node), snapshot.heap
    model = next(
        m
        for m in sorted(snapshot.models | snapshot.modules, key=lambda m: m not in snapshot.models)
        if m in snapshot.outside_training and snapshot.weights(m) & snapshot.trained_by(node)
    )
    model_name = snapshot.paths.to(model)
    pairs = models.optimizer_state(snapshot.objects[node])
    states = snapshot.nodes(state for parameter, state in pairs if snapshot.nodes([parameter]) <= lost)
    edges = ((p, each) for each in lost | states for p in heap.parents[each] if p not in snapshot.graph_nodes)
    return Diagnosis(
        kind="stale-optimizer",
        verdict="suspect",
        subject=name,
        summary=f"`{name}` still has {wording.count(len(lost), 'parameter')} that `{model_name}` "
        "no longer has. It does not train whatever replaced them.",
        advice=_new_optimizer_advice(snapshot, node, model_name),
        buffers=snapshot.would_free(Cut.of_edges(edges)),
        always_show=True,
    )


@rule(Priority.REPLACED_OPTIMIZER, "stale-optimizer")
def find_replaced_optimizers(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Another optimizer has taken over its parameters, and it has lost its name or sits idle.

    In [1]: model = nn.Linear(8, 8); optimizer = torch.optim.Adam(model.parameters())
    In [2]: scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    In [3]: optimizer = torch.optim.SGD(model.parameters())
    """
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
        is_scheduled = bool(dropped and schedulers)
        remedy = remedies.let_go(snapshot, {node, *schedulers})
        advice = remedy.advice()
        if is_scheduled:
            summary += f" `{snapshot.paths.to(min(schedulers))}` silently schedules the old optimizer."
            advice += f" Then make a new scheduler for `{successor}`."
        yield Diagnosis(
            kind="stale-optimizer",
            verdict="leak" if is_scheduled else "suspect",
            subject=name,
            summary=summary,
            advice=advice,
            action=remedy.action(),
            stale=True,
            always_show=is_scheduled,
        )


@rule(Priority.OPTIMIZER_STATE, "optimizer-state")
def find_state_left_behind(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Moving a model off a GPU does not move its optimizer's state.

    In [1]: model = nn.Linear(1024, 1024, device=gpu); optimizer = torch.optim.Adam(model.parameters())
    In [2]: model.weight.sum().backward(); optimizer.step(); model = model.cpu()
    """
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
            yield Diagnosis(
                kind="optimizer-state",
                verdict="leak",
                subject=name,
                summary=f"The model has moved to {moved_to}, but the state of `{name}` has stayed behind.",
                advice=f"Move it as well with `{name}.load_state_dict({name}.state_dict())`, "
                "or drop the optimizer.",
                action=Action(f"Move the state of {name} to {moved_to}", list(filter(None, made))),
            )


@rule(Priority.OLD_TRIAL, "old-trials", "graph")
def find_old_trials(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """Several models of one class that only a container has.

    In [1]: results = [(nn.Linear(1024, 1024), score) for score in (0.7, 0.9, 0.8)]
    In [2]: best = max(results, key=lambda pair: pair[1])[0]
    """
    heap = snapshot.heap
    collections: dict[tuple[Owner, str], set[int]] = defaultdict(set)
    for node in sorted(snapshot.models & snapshot.outside_training):
        if snapshot.is_named(node) and node not in snapshot.user_nodes:
            collections[snapshot.paths.route(node).root.owner, heap.title(node)].add(node)
    for (owner, title), nodes in collections.items():
        root = snapshot.node_of(owner)
        of_class = {node for node in snapshot.models if heap.title(node) == title and snapshot.is_named(node)}
        siblings = of_class & heap.below([root])
        if len(siblings) < thresholds.TRIAL_MODELS or root in snapshot.modules:
            continue
        has_winner = any(_was_picked(snapshot, node) for node in siblings - nodes)
        if _are_trials(snapshot, owner, nodes, has_winner, has_successor=of_class != siblings):
            remedy = remedies.retire(snapshot, nodes, _unshared_weights(snapshot, nodes), in_place=True)
            trials = wording.count(len(nodes), f"{title} model")
            summary = f"`{owner.name}` keeps {trials} that nothing else uses."
            advice = "Keep the scores and only the best model, or save each trial to disk. "
            advice += remedy.advice("For now, run" if has_winner else "Give the best one a name, then run")
            action = Action(f"Take {wording.count(len(nodes), 'model')} out of {owner.name}", remedy.changes)
            yield Diagnosis("old-trials", "suspect", owner.name, summary, advice, action, stale=True)
            yield from awaiting_backward(snapshot, remedy)


def _unshared_weights(snapshot: Snapshot, nodes: set[int]) -> set[int]:
    others = (snapshot.models & snapshot.outside_training) - nodes
    return set().union(*map(snapshot.weights, nodes)).difference(*map(snapshot.weights, others))


def _are_trials(
    snapshot: Snapshot, owner: Owner, nodes: set[int], has_winner: bool, has_successor: bool
) -> bool:
    """Whether they are trials and not an ensemble, which keeps being used as a whole once it is built."""
    usage, idle = snapshot.history.names.get(owner.name), snapshot.idle(nodes)
    uses, runs = (usage.uses_since_growth, len(usage.grew_in)) if usage else (0, 0)
    if all(_has_score(snapshot, node) for node in nodes):
        return has_winner or idle > 0 or not uses
    is_piling_up = runs >= thresholds.TRIAL_MODELS and not uses
    is_decided = has_winner and (idle > 0 or uses <= 1)
    return is_piling_up or is_decided or (has_successor and idle >= thresholds.IDLE_CELLS)


def _was_picked(snapshot: Snapshot, node: int) -> bool:
    """Whether a name was given to this model on purpose, and is not just left over from a loop."""
    made_in = max(snapshot.cells_that_made(snapshot.buffers_of(snapshot.weights(node))), default=0)
    for root in snapshot.heap.roots_at[node]:
        usage = snapshot.history.names.get(root.path)
        is_later = usage is not None and not usage.is_loop_variable and (usage.bound_in or 0) > made_in
        if is_later or "best" in root.path:
            return True
    return False


def _has_score(snapshot: Snapshot, node: int) -> bool:
    """Whether the model sits in a small record, next to a number."""
    for parent in snapshot.heap.parents[node]:
        record = snapshot.objects[parent]
        if type(record) is list or safe_access.is_a(record, tuple):
            fields = list(record)
        else:
            by_name = record if safe_access.is_a(record, dict) else safe_access.instance_vars(record)
            fields = list(dict.values(by_name))
        if sum(map(models.is_module, fields)) == 1 and any(safe_access.is_a(each, float) for each in fields):
            return True
    return False


@rule(Priority.SUPERSEDED, "stale-model", "graph")
def find_idle_models(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A model that sits idle while a newer one of its kind is in use.

    In [1]: first, second = nn.Linear(1024, 1024), nn.Linear(1024, 1024)
    In [2-7]: second.reset_parameters()
    """
    named = filter(snapshot.is_named, snapshot.models & snapshot.outside_training)
    oldest_first = sorted(named, key=lambda node: _oldest_serial(snapshot, node))
    idle = {}
    for node in oldest_first:
        optimizers = (o for o in snapshot.optimizers if snapshot.trained_by(o) & snapshot.weights(node))
        idle[node] = snapshot.idle([node, *optimizers])
    for position, node in enumerate(oldest_first):
        if idle[node] < thresholds.IDLE_CELLS or node not in snapshot.user_nodes:
            continue
        architecture = _architecture(snapshot, node)
        in_use = (other for other in oldest_first[position + 1 :] if idle[other] < thresholds.IDLE_CELLS)
        newer = [other for other in in_use if _architecture(snapshot, other) == architecture]
        if newer:
            name = snapshot.paths.to(node)
            remedy = remedies.retire(snapshot, {node}, _unshared_weights(snapshot, {node}))
            summary = (
                f"`{name}` has not been used for {wording.count(idle[node], 'cell')}, while "
                f"`{snapshot.paths.to(newer[-1])}`, a newer {architecture[0]}, has."
            )
            yield Diagnosis.with_remedy("stale-model", "suspect", name, summary, remedy, IF_DONE, stale=True)
            yield from awaiting_backward(snapshot, remedy)


def _architecture(snapshot: Snapshot, node: int) -> tuple[object, ...]:
    """A model's class. For torch's own classes, such as `Sequential`, its layout is included too."""
    model = snapshot.objects[node]
    if not safe_access.class_module(type(model)).startswith("torch."):
        return (safe_access.type_name(model),)
    state = models.state(model)
    shapes = [tensors.field(each, "shape") for each in state.values() if tensors.is_strided(each)]
    matrices = [shape for shape in shapes if len(shape) > 1]
    ends = (matrices[0][1], matrices[-1][0]) if matrices else ()  # the sizes of its input and its output
    return (safe_access.type_name(model), *state, *ends)


def _oldest_serial(snapshot: Snapshot, model: int) -> int:
    buffers = snapshot.buffers_of(snapshot.weights(model))
    return min((snapshot.births[each].serial for each in buffers), default=0)


@rule(Priority.SUPERSEDED, "checkpoint")
def find_loaded_checkpoints(snapshot: Snapshot) -> Iterator[Diagnosis]:
    """A state dict that has been copied into a model. One that was never loaded is there on purpose.

    In [1]: model, checkpoint = nn.Linear(1024, 1024), nn.Linear(1024, 1024).state_dict()
    In [2]: model.load_state_dict(checkpoint)
    """
    heap, data = snapshot.heap, snapshot.tensors | snapshot.arrays
    for name, usage in snapshot.history.names.items():
        roots = heap.roots_of.get(Owner(Kind.NAME, name))
        if not usage.loaded_from or not roots or not safe_access.is_a(snapshot.objects[roots[0].node], dict):
            continue
        inside = heap.below([roots[0].node], avoid=snapshot.modules | snapshot.optimizers)
        dicts = (node for node in inside if snapshot.is_a(node, dict))
        states = [node for node in dicts if snapshot.kid_in(node, data) is not None]
        for model in snapshot.named(snapshot.models):
            keys = models.state(snapshot.objects[model]).keys()
            matching = [node for node in states if _matches_model(snapshot.objects[node], set(keys))]
            holders = snapshot.users_of(heap.below(matching) - heap.below([model]))
            if holders and all(snapshot.is_a(snapshot.node_of(each), CONTAINERS) for each in holders):
                remedy = remedies.remove_names(snapshot, holders)
                summary = (
                    f"{holding(names(holders), 'still hold')} a checkpoint that has been loaded into "
                    f"`{snapshot.paths.to(model)}`, which has its own copy."
                )
                yield Diagnosis.with_remedy("checkpoint", "suspect", name, summary, remedy)
                break


def _matches_model(state: dict[object, object], model_keys: set[str]) -> bool:
    """Whether most keys are the model's, with or without a prefix such as `module.`."""
    keys = [key for key in dict.keys(state) if type(key) is str]
    return 2 * sum(key in model_keys or key.partition(".")[2] in model_keys for key in keys) > len(keys)
