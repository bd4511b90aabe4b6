"""Batches change what a snapshot costs, and nothing that it says. Deaths are seen through weak references."""

import re
import tracemalloc

import pytest

from nbmem.libraries.torch import autograd
from support.kernel import MIB

PRELUDE = """
import collections, dataclasses, itertools, sys, types, weakref
from nbmem import reports
from nbmem.analysis.scan import Purpose
from nbmem.cleaning import CleanupRequest
from nbmem.session import session

N = 2500
library = sys.modules["library"] = types.ModuleType("library")
net, x = nn.Linear(64, 64), torch.ones(4, 64)
Step = collections.namedtuple("Step", "state action following")

@dataclasses.dataclass
class Record:
    value: object
    owner: object = None

class Keeps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.value = value
        return value * 2

def new(): return torch.rand(256)
def loss(): return nn.functional.mse_loss(net(x).tanh(), torch.ones(4, 64))
def trained(result):
    result.backward()
    return result
def in_cycle(record):
    record.owner = [record]
    return record
def ask(question, **purpose):
    with session.snapshot(Purpose(**purpose)) as snapshot:
        return question(snapshot)
def report_and_nodes(snapshot): return reports.report(snapshot), len(snapshot.objects) - earlier
def storages(tensors): return [weakref.ref(each.untyped_storage()) for each in tensors]
def alive(watches): return sum(each() is not None for each in watches)
earlier = ask(lambda snapshot: len(snapshot.objects))
"""
HEAPS = {
    "a replay buffer": (
        "states = [new() for _ in range(N + 1)]\n"
        "rows = collections.deque(map(Step, states, range(N), states[1:])); del states"
    ),
    "instances": "rows = [Record(np.ones(128), owner=Record) for _ in range(N)]",
    "instances in cycles": "rows = {n: in_cycle(Record(new())) for n in range(N)}",
    "rows of a named tensor": "table = torch.ones(N, 256); rows = list(zip(table, itertools.count()))",
    "rows of a named array": "table = np.ones((N, 128)); rows = list(table)",
    "tensors with gradients": (
        "rows = [new().requires_grad_() for _ in range(N)]\nfor n in range(N): rows[n].grad = new()"
    ),
    "records with text": "rows = [{'text': 'word ' * 200 + str(n), 'value': new()} for n in range(N)]",
    "records that share settings": "options = {'rate': 1}; rows = [(new(), options) for _ in range(N)]",
    "one large item": "rows = [new() for _ in range(N)]; rows[1500] = mib(4)",
    "a library has one too": "rows = [(new(),) for _ in range(N)]; library.kept = rows[1500]",
}
GRAPHS = {
    "losses": "rows = [loss() for _ in range(N)]",
    "losses after backward": "rows = [trained(loss()) for _ in range(N)]",
    "outputs that their graphs saved": "rows = [net(x).sigmoid() for _ in range(N)]",
    "outputs and losses": "rows = [{'out': (y := net(x)), 'loss': (y * y).sum()} for _ in range(N)]; del y",
    "a running total": "rows = sum(loss() for _ in range(N))",
    "a stack": "rows = torch.stack([loss() for _ in range(N)])",
    "records of losses": "rows = [{'step': n, 'loss': loss()} for n in range(N)]",
    "outputs and losses apart": "outs = [net(x) for _ in range(N)]; rows = [(y * y).sum() for y in outs]",
    "losses and their total": "rows = [loss() for _ in range(N)]; total = sum(rows)",
}
FIGURE = """
from matplotlib.figure import Figure
def plot():
    figure = Figure()
    for axes in figure.subplots(2, 3).flat:
        axes.imshow(np.ones((350, 350)))
    figure.draw_without_rendering()
    return figure
"""


@pytest.fixture
def heap(script):
    script.run(PRELUDE)
    yield script
    script.run("del sys.modules['library']")


def assert_same(report, whole):
    def findings(each):
        found = (f for f in each.findings if f.verdict != "cache")
        return [(f.kind, f.verdict, f.bytes, re.sub("about |at least ", "", f.summary), f.fix) for f in found]

    assert findings(report) == findings(whole)
    assert "rows" in [row.name for row in whole.holders]
    assert {row.name: (row.retained, row.reachable) for row in report.holders} == {
        row.name: pytest.approx((row.retained, row.reachable), rel=0.02 * row.about) for row in whole.holders
    }


@pytest.fixture
def graphs(heap):
    if not autograd.can_read_saved_tensors():
        pytest.skip("This torch's graphs are not batched.")
    return heap


def both_ways(heap):
    """A report with its number of nodes, and the same without batches."""
    return heap.value("ask(report_and_nodes)"), heap.value("ask(report_and_nodes, batches=False)")


@pytest.mark.parametrize("name", [*HEAPS, *GRAPHS])
def test_a_report_says_the_same_with_far_fewer_nodes(request, name):
    heap = request.getfixturevalue("graphs" if name in GRAPHS else "heap")
    heap.run({**HEAPS, **GRAPHS}[name])
    (report, nodes), (whole, all_nodes) = both_ways(heap)
    assert_same(report, whole)
    assert nodes < all_nodes / 2 or name.endswith("apart")
    # Reading a graph changes what the collector sees of its tensors.
    assert heap.value("ask(report_and_nodes)")[1] < nodes + 500


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("table = torch.ones(N * 8, 256); rows = list(table[:N]); del table", "slice"),
        ("table = torch.ones(N * 8, 256); rows = list(table[:N]); row = rows[0]; del table", "slice"),
        ("table = np.ones((N * 8, 128)); rows = list(table[:N]); row = rows[-1]; del table", "slice"),
        ("rows = [[np.ones(1024)[:2], n] for n in range(N)]", "slice"),
        ("rows = [lambda value=new(): value for _ in range(N)]", None),
        ("rows = [loss() for _ in range(N)]; library.kept = [each.grad_fn for each in rows[5:2000]]", None),
        ("rows = [(h := net(x).tanh()) + Keeps.apply(h) for _ in range(N)]; del h", "graph"),
        ("with torch.autograd.graph.save_on_cpu(): rows = [loss() for _ in range(N)]", None),
    ],
)
def test_what_a_batch_would_hide_is_still_seen(heap, code, kind):
    heap.run(code)
    (report, _), (whole, _) = both_ways(heap)
    assert_same(report, whole)
    assert kind is None or [each.kind for each in report.findings][:1] == [kind]


@pytest.mark.parametrize("how", ["nbmem.cleanup(finding)", "exec(finding.fix)"])
@pytest.mark.parametrize("item", ["{}", "{{'step': 1, 'loss': {}}}"])
def test_batched_losses_are_detached(graphs, item, how):
    graphs.run(f"""
        rows = [{item.format("loss()")} for _ in range(N)]
        def losses(): return [each if torch.is_tensor(each) else each['loss'] for each in rows]
        values = [each.item() for each in losses()]
        watches = storages(each.grad_fn._saved_target for each in losses()) + storages(losses())
        finding = nbmem.report().findings[0]
    """)
    assert graphs.value("finding.verdict, finding.bytes") == ("leak", 2500 * (3 * 1024 - 4))
    result = graphs.value(how)
    assert graphs.value("alive(watches), any(each.requires_grad for each in losses())") == (0, False)
    assert graphs.value("[each.item() for each in losses()] == values")
    assert result is None or result.freed["cpu"] == 2500 * (3 * 1024 - 4)


def test_a_storage_that_another_member_keeps_is_not_promised(graphs):
    graphs.run("""
        rows = [{'loss': (y := loss()), 'value': y.detach()} for _ in range(N)]; del y
        finding, watches = nbmem.report().findings[0], storages(each['value'] for each in rows)
        exec(finding.fix)
    """)
    assert graphs.value("alive(watches), any(each['loss'].requires_grad for each in rows)") == (2500, False)
    assert graphs.value("finding.bytes") == pytest.approx(2500 * 2 * 1024, abs=100)
    assert len(graphs.value("finding.fix")) < 300


def test_the_passes_of_a_few_long_sequences_are_not_multiplied(graphs):
    graphs.run("""
        def run():
            state = x
            for _ in range(700):
                state = net(state).tanh()
            return state.sum()
        rows = [run() for _ in range(8)]
    """)
    (report, nodes), (whole, all_nodes) = both_ways(graphs)
    assert_same(report, whole)
    assert nodes < all_nodes / 2
    assert " 8 separate" in report.findings[0].summary


def test_a_model_goes_with_the_batched_losses_that_keep_its_weights(graphs):
    graphs.run("""
        from nbmem.cleaning import training
        net = nn.Sequential(net, nn.Linear(64, 4096), nn.Linear(4096, 64))
        optimizer = torch.optim.SGD(net.parameters())
        rows, watches = [trained(loss()) for _ in range(1100)], storages(net.parameters())
        merged = ask(lambda snapshot: training.merge_rows(snapshot, reports.report(snapshot).holders))
        result = session.cleanup(CleanupRequest([row for row in merged if row.name == "net"]))
    """)
    assert graphs.value("alive(watches), len(rows)") == (0, 1100)
    assert graphs.value("result.freed")["cpu"] > 4 * MIB


@pytest.mark.parametrize(
    "target", ["'rows'", "next(row for row in nbmem.report().holders if row.name == 'rows')"]
)
@pytest.mark.parametrize("undo", [True, False])
def test_removing_batched_items_frees_them(heap, target, undo):
    heap.run("rows = [Record(new()) for _ in range(N)]; watches = storages(each.value for each in rows)")
    total = heap.value("sum(each.value.sum().item() for each in rows)")
    result = heap.value(f"session.cleanup(CleanupRequest([{target}], undo={undo}))")
    assert heap.value("alive(watches)") == 0
    assert result.freed["cpu"] == result.predicted["cpu"] == 2500 * 1024
    if undo:
        heap.run("nbmem.undo()")
        assert heap.value("sum(each.value.sum().item() for each in rows)") == total


@pytest.mark.parametrize("pending", ["loss()", "net.weight.sum()"])
def test_a_graph_that_awaits_its_backward_stays_among_spent_ones(graphs, pending):
    graphs.run(f"""
        from nbmem.cleaning import training
        optimizer, rows = torch.optim.SGD(net.parameters()), [trained(loss()) for _ in range(1100)]
        rows[500] = {pending}
        merged = ask(lambda snapshot: training.merge_rows(snapshot, reports.report(snapshot).holders))
        session.cleanup(CleanupRequest([row for row in merged if row.name == "net"], undo=False))
    """)
    assert graphs.value("'net' in globals(), 'Freed' in rows[500].grad_fn.name()") == (
        False,
        False,
    )


@pytest.mark.parametrize("kept", ["rows[1500:]", "rows[:1500] + rows[3000:]", "rows[1::2]"])
def test_a_batch_that_dies_in_part_is_not_all_called_freed(graphs, kept):
    graphs.run(f"""
        rows = [loss() for _ in range(3 * N)]
        total, targets = sum({kept}), storages(each.grad_fn._saved_target for each in rows)
    """)
    result = graphs.value("nbmem.cleanup('rows', undo=False)")
    # Each loss has 1 KiB itself, and its graph has two more buffers of that size.
    freed = 1024 * (3 * 7500 - 2 * graphs.value("alive(targets)"))
    assert 0 < result.freed["cpu"] <= freed
    assert result.freed["cpu"] == freed or str(result).startswith(("Freed at least", "Gave back"))


def test_hooks_that_share_a_long_list_are_found(heap):
    heap.run("""
        layers = nn.Sequential(*(nn.Tanh() for _ in range(10)), nn.Linear(1024, 1))
        def record(kept):
            for layer in layers[:10]: layer.register_forward_hook(lambda *args: kept.append(args[2]))
        record([])
        for _ in range(200): layers(torch.ones(1024))
    """)
    assert heap.value("[each.kind for each in nbmem.report().findings]")[:1] == ["hook"]


def test_a_cleanup_gives_no_nodes_to_what_it_leaves(heap):
    heap.run("rows, data = [new() for _ in range(N)], mib(1)")
    assert heap.value("ask(report_and_nodes, to_remove=['data'])")[1] < 500
    assert heap.value("nbmem.cleanup('data').freed")["cpu"] == MIB


def test_an_item_that_is_asked_about_has_its_path(heap):
    heap.run("rows = [{'value': new()} for _ in range(N)]")
    assert [each.path for each in heap.value("nbmem.why(rows[1500]['value'])").paths] == [
        "rows[1500]['value']"
    ]


def test_a_plots_parts_are_batched_and_sized(heap):
    heap.run(f"{FIGURE}\nplot(); gc.collect()")
    tracemalloc.start()
    heap.run("figure = plot(); gc.collect()")
    traced = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    (report, nodes), (_, all_nodes) = both_ways(heap)
    assert nodes < all_nodes / 10
    assert report.holders[0].retained == pytest.approx(traced, rel=0.25)
    heap.run("watch = weakref.ref(figure.axes[0].images[0].get_array())")
    assert heap.value("nbmem.cleanup('figure', undo=False).freed")["cpu"] == pytest.approx(traced, rel=0.25)
    assert heap.value("watch()") is None


def test_a_plots_shared_constants_do_not_stop_it_being_freed(heap):
    heap.run(f"{FIGURE}\nfigure = plot()")
    assert str(heap.value("nbmem.why(figure)")).rstrip().endswith("To free it: `%memclean figure`")


def test_a_part_that_is_held_elsewhere_keeps_the_plot(heap):
    heap.run(f"{FIGURE}\nfigure = plot(); library.kept = figure.axes[0].xaxis.get_major_ticks()[0].label1")
    assert heap.value("nbmem.cleanup('figure', dry_run=True, undo=False).predicted")["cpu"] == 0
    assert heap.holders()["library.kept"].reachable > MIB


def test_a_plot_with_no_name_is_batched_too(heap):
    heap.run(f"{FIGURE}\nlibrary.kept = plot(); session.history.library_notes.clear()")
    (report, nodes), (_, all_nodes) = both_ways(heap)
    assert "library.kept" in [row.name for row in report.holders]
    assert nodes < all_nodes / 5
