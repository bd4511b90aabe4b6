"""Predictions against what really dies, on random heaps. Deaths are seen through weak references."""

import functools
import gc
import os
import weakref

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nbmem import thresholds
from nbmem.heap import batches, walk
from nbmem.libraries.torch import autograd

PRELUDE = """
import itertools, json, types
from torch.utils.checkpoint import checkpoint
def new(): return torch.rand(256, 256)
def array(): return note(np.random.rand(256, 256).astype('float32'))
def train(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(new()).sum().backward()
    optimizer.step()
    return optimizer
def closure(value): return lambda: value
def cycle(value):
    box = types.SimpleNamespace(value=value)
    box.me = box
    return box
def boxed(value):
    box = note(np.empty(1, object))
    box[0] = value
    return box
def assigned(value):
    target = new()
    target[:] = value.exp()
    return target
def second_order(model):
    model(new()).tanh().sum().backward(create_graph=True)
def hooked(model, value):
    model.weight.register_hook(lambda grad: (value, None)[1])
def on_cpu(model):
    with torch.autograd.graph.save_on_cpu():
        return model(new()).exp()
json.outside = []
t0, a0, m0, x0 = new(), array(), nn.Linear(256, 256), None
"""
# A name's first letter is its kind. {t}, {a} and {m} stand for an existing name, and {x} for any.
ORDINARY = [
    ("t", "new()"),
    ("t", "{t}.T"),
    ("t", "{t}.detach()"),
    ("t", "{t}[:1].expand(256, 256)"),
    ("t", "{t} * {t}"),
    ("t", "{m}({t}.detach()).relu()"),
    ("t", "{t}.tanh()"),
    ("t", "{m}.weight"),
    ("t", "torch.from_numpy({a})"),
    ("a", "array()"),
    ("a", "{a}.T"),
    ("a", "{t}.detach().numpy()"),
    ("m", "nn.Linear(256, 256)"),
    ("m", "{m}"),
    ("x", "nn.Sequential({m}, nn.Linear(256, 256))"),
    ("x", "train({m})"),
    ("x", "{m}.state_dict()"),
    ("x", "{t}.sum()"),
    ("x", "[{x}, {x}]"),
    ("x", "dict(key={x})"),
    ("x", "closure({x})"),
    ("x", "cycle({x})"),
    ("x", "cycle({x}) and None"),
    ("x", "boxed({x})"),
    ("x", "json.outside.append({x})"),
]
SMALL_PINS = [
    ("x", "{t}[0]"),
    ("x", "[{a}[:2]]"),
    ("x", "({t}[1], {m}(new()).tanh().sum())"),
    ("x", "[{m}(new()).exp().mean() for _ in range(2)]"),
    ("x", "train(nn.Linear(256, 256))"),
]
EXOTIC = [
    ("t", "checkpoint({m}, {t}, use_reentrant=False)"),
    ("t", "assigned({t})"),
    ("t", "torch.from_dlpack({t}.detach())"),
    ("t", "on_cpu({m})"),
    ("x", "second_order({m})"),
    ("x", "hooked({m}, {x})"),
    ("x", "{t}.grad_fn"),
]


MANY = [
    ("x", "[new() for _ in range(5)]"),
    ("x", "[array(), array(), array(), {a}, {a}[1:]]"),
    ("x", "[0, {x}, {t}, cycle(new()), (new(), {x})]"),
    ("x", "[{t}[n] for n in range(5)]"),
    ("x", "[{m}({t}).tanh().sum() for _ in range(5)]"),
    ("x", "[(out := {m}(new()).exp(), (out * out).sum()) for _ in range(5)]"),
    ("x", "list(itertools.accumulate([{t}] * 5, lambda total, each: {m}(total * each)))"),
    ("x", "dict(enumerate(zip(rows := [new() for _ in range(6)], rows[1:])))"),
    ("x", "[types.SimpleNamespace(value={t}.detach(), me=None) for _ in range(5)]"),
]


@pytest.fixture
def batching_everything(monkeypatch):
    """Lists of four count as long, and graphs of two nodes as large."""
    for module, name, value in (
        (walk, "_LONG", 3),
        (walk, "CHUNK", 3),
        (batches, "_MOST_GRAPH_NODES", 3),
        (thresholds, "NUMBERED_GRAPH_NODES", 2),
    ):
        monkeypatch.setattr(module, name, value)
    attached, attach = [], batches._Candidate.attach
    monkeypatch.setattr(batches._Candidate, "attach", lambda self: attached.append(attach(self)))
    yield
    assert len(attached) > 100


class Deaths(TorchDispatchMode):
    """Notes every storage that an operator allocates, and every array that it is given."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def note(self, owner):
        is_storage = isinstance(owner, torch.UntypedStorage)
        if id(owner) not in self.sizes and (not is_storage or owner.resizable()):
            watch = weakref.ref(owner, functools.partial(self.sizes.pop, id(owner)))
            self.sizes[id(owner)] = watch, owner.nbytes() if is_storage else owner.nbytes
        return owner

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor):
                self.note(leaf.untyped_storage())
        return result

    def alive(self):
        return sum(nbytes for _, nbytes in list(self.sizes.values()))


def heaps(operations):
    picks = st.lists(st.integers(0, 30), min_size=2, max_size=2)
    steps = st.lists(st.tuples(st.sampled_from(operations), picks), min_size=4, max_size=14)
    return st.tuples(steps, st.lists(st.booleans(), min_size=18, max_size=18).filter(any))


def build(script, heap):
    """Returns the scales, and the names to remove."""
    deaths, names = Deaths(), ["t0", "a0", "m0", "x0"]
    script.names["note"] = deaths.note
    with deaths:
        script.run(PRELUDE)
        for number, ((kind, template), picks) in enumerate(heap[0], 1):
            for pick in picks:
                for letter in "tamx":
                    fitting = [name for name in names if letter in ("x", name[0])]
                    template = template.replace(f"{{{letter}}}", fitting[-1 - pick % len(fitting)], 1)
            names.append(f"{kind}{number}")
            script.run(f"{names[-1]} = {template}")
    return deaths, [name for name, is_chosen in zip(names, heap[1], strict=False) if is_chosen] or names


def collect():
    while gc.collect():
        pass


def tear_down(script):
    script.run("del json.outside")
    script.names.clear()
    collect()
    gc.freeze()  # an uncollectable cycle must not count in the next heap


def promised_and_died(new_script, heap):
    script = new_script()
    gc.disable()
    try:
        deaths, names = build(script, heap)
        before = deaths.alive()
        promised = script.value(f"nbmem.cleanup(*{names}, dry_run=True, undo=False)").predicted["cpu"]
        script.run(f"del {', '.join(names)}")
        collect()
        return promised, before - deaths.alive()
    finally:
        gc.enable()
        tear_down(script)


def check(examples):
    return settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )


def test_ordinary_heaps_are_predicted_exactly(new_script):
    outcomes = []

    @seed(1)
    @check(300)
    @given(heaps(ORDINARY))
    def never_too_much(heap):
        promised, died = promised_and_died(new_script, heap)
        outcomes.append((promised, died))
        assert promised <= died

    never_too_much()
    exact = sum(promised == died for promised, died in outcomes)
    print(f"exact in {exact} of {len(outcomes)} heaps")
    assert sum(died > 0 for _, died in outcomes) > len(outcomes) / 2
    # Under a dispatch mode such as `Deaths`, an older torch saves outputs as views that nothing can see.
    assert exact >= (0.98 if autograd.can_read_saved_tensors() else 0.8) * len(outcomes)


@pytest.mark.filterwarnings("ignore:Using backward")
@seed(2)
@check(150)
@given(heap=heaps(ORDINARY + EXOTIC * 2))
def test_exotic_heaps_are_never_promised_too_much(new_script, heap):
    promised, died = promised_and_died(new_script, heap)
    assert promised <= died


@pytest.mark.filterwarnings("ignore:Using backward")
@seed(5)
@check(int(os.environ.get("NBMEM_TEST_HEAPS", 150)))
@given(heap=heaps(ORDINARY + EXOTIC + MANY * 3))
def test_batches_are_never_promised_too_much(new_script, batching_everything, heap):
    promised, died = promised_and_died(new_script, heap)
    assert promised <= died


DIGEST = """
def digest(value, depth=0):
    if isinstance(value, torch.Tensor):
        grad = digest(value.grad) if value.is_leaf else None
        return type(value), value.stride(), value.detach().clone().numpy().tobytes(), grad
    if isinstance(value, np.ndarray):
        return [digest(item) for item in value] if value.dtype == object else (value.strides, value.tobytes())
    if isinstance(value, (nn.Module, torch.optim.Optimizer)):
        return type(value), digest(value.state_dict())
    if isinstance(value, (dict, list)):
        return [digest(item) for item in (value.values() if isinstance(value, dict) else value)]
    if isinstance(value, types.SimpleNamespace):
        return value.me is value, digest(value.value)
    return digest(value()) if callable(value) else value
"""


@seed(3)
@check(100)
@given(heap=heaps(ORDINARY))
def test_cleanup_frees_what_it_promised_and_undo_restores_it(new_script, heap):
    script = new_script()
    try:
        deaths, names = build(script, heap)
        script.run(DIGEST)
        values = script.value(f"digest([{', '.join(names)}])")
        collect()
        before = deaths.alive()
        result = script.value(f"nbmem.cleanup(*{names})")
        assert result.predicted["cpu"] <= result.freed["cpu"] == before - deaths.alive()
        assert not script.names.keys() & set(names)
        script.run("nbmem.undo()")
        assert script.value(f"digest([{', '.join(names)}])") == values
    finally:
        tear_down(script)


@pytest.mark.filterwarnings("ignore:Using backward")
@seed(4)
@check(75)
@given(heap=heaps(ORDINARY + SMALL_PINS * 3 + EXOTIC))
def test_every_findings_action_frees_at_least_what_it_says(new_script, heap):
    check_findings(new_script, heap)


@pytest.mark.filterwarnings("ignore:Using backward")
@seed(6)
@check(int(os.environ.get("NBMEM_TEST_HEAPS", 50)))
@given(heap=heaps(ORDINARY + SMALL_PINS + EXOTIC + MANY * 3))
def test_so_does_an_action_on_batches(new_script, batching_everything, heap):
    check_findings(new_script, heap)


def check_findings(new_script, heap):
    from nbmem.session import session

    script = new_script()
    try:
        deaths, names = build(script, heap)
        script.run(f"del {', '.join(names)}")
        collect()
        session.settings.threshold = 1024
        for finding in script.value("nbmem.report()").findings:
            if finding.action and finding.verdict != "cache":
                script.names["finding"], before = finding, deaths.alive()
                result = script.value("nbmem.cleanup(finding)")
                assert result.predicted["cpu"] <= result.freed["cpu"]
                assert "failed" not in " ".join(result.notes)
                assert not result.steps or before - deaths.alive() >= finding.bytes
    finally:
        session.settings.threshold = 2**20
        tear_down(script)
