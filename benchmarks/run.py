"""Measures nbmem beside its peers in real kernels, and prints ratios. See docs/performance.md.

python benchmarks/run.py [reports] [scale] [cells] [loops] [load] [history] [parking]
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("NBMEM_TEST_TIMEOUT", "900")  # The largest heaps take minutes.
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.gpu import has_real_gpu, simulated_environment
from support.kernel import Kernel

BERT = """
import torch, transformers
model = transformers.BertModel(transformers.BertConfig(**vars().get("config", {})))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1, 8, dtype=torch.long)).pooler_output.sum().backward()
optimizer.step()
"""
TOOLS = """
import contextlib, gc, io, re, signal, statistics, time, warnings
import nbmem, torch
warnings.simplefilter("ignore")

def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start

def median(work):
    seconds = [timed(work)]
    while len(seconds) < 7 and sum(seconds) < 15:
        seconds.append(timed(work))
    return statistics.median(seconds)

def within(limit, work):
    "The seconds that it takes, or what stopped it."
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(limit)
    try:
        return timed(work)
    except KeyboardInterrupt:
        return "over"
    except Exception:
        return "fails"
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)

def folk():
    [o for o in gc.get_objects() if torch.is_tensor(o)]

def memlab():
    from pytorch_memlab import MemReporter
    with contextlib.redirect_stdout(io.StringIO()):
        MemReporter().report()

def one_path():
    import objgraph
    objgraph.find_backref_chain(next(model.parameters()), objgraph.is_proper_module)

def asizeof():
    from pympler.asizeof import asizeof
    asizeof(model, optimizer, globals().get("rows"))

def extra_mib(work):
    def read(name):
        return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024
    __import__("ctypes").CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = read("VmRSS")
    work()
    return read("VmHWM") - before

def seconds_and_mib(work):
    seconds = []
    extra = extra_mib(lambda: seconds.append(timed(work)))
    return seconds[0], extra
"""


class Heap(NamedTuple):
    """What is added to BERT and Adam. The targets are in folk scans and in MiB."""

    template: str
    count: int = 0
    scans: float | None = None
    first_scans: float | None = None
    mib: float | None = None

    def code(self, factor: int) -> str:
        return self.template.format(count=self.count * factor)


FIGURES = """
import numpy
from matplotlib.figure import Figure
rows = [Figure() for _ in range({count})]
for figure in rows:
    for axes in figure.subplots(10, 10).flat:
        axes.imshow(numpy.ones((28, 28)))
    figure.draw_without_rendering()
"""
LOSSES = """
net, x = torch.nn.Linear(8, 1), torch.ones(4, 8)
rows = [torch.nn.functional.mse_loss(net(x), torch.ones(4, 1)) for _ in range({count})]
"""
TENSORS = "rows = [torch.ones(4) for _ in range({count})]"
HEAPS = {
    "Nothing": Heap("pass", scans=1, first_scans=2),
    "A 10 by 10 grid of images": Heap(FIGURES, 1, scans=2, mib=64),
    "60,000 losses": Heap(LOSSES, 60_000, scans=5, mib=64),
    "A graph of 1,000,000 nodes": Heap(
        "rows = sum([torch.ones(1, requires_grad=True)] * {count})", 10**6, mib=128
    ),
    "100,000 small tensors": Heap(TENSORS, 100_000, scans=3),
    "5,000,000 small lists": Heap("rows = [[n] for n in range({count})]", 5_000_000, scans=1),
    "A buffer that a library holds": Heap(
        "import logging; logging.x = [[torch.ones({count})]]", 2**24, scans=6
    ),
}
# This has ten times BERT's tensors, and not ten times its bytes.
DEEP_BERT = "config = dict(num_hidden_layers=120, hidden_size=240, intermediate_size=960)"
PEERS = {"pytorch_memlab": "memlab", "objgraph": "one_path", "pympler": "asizeof"}
PEER_SECONDS = 20
FORWARD = "model(torch.ones(1, 8, dtype=torch.long)).pooler_output.sum()"
CELLS = {  # what comes first, and the cell
    "reads BERT and Adam": ("import numpy, time", "model.training, optimizer.defaults"),
    "changes them": ("pass", "optimizer.defaults; model.pooler.dense.weight.grad = torch.ones(768, 768)"),
    "keeps a forward pass": ("pass", f"loss = {FORWARD}"),
    "takes a step": ("pass", f"optimizer.zero_grad(); loss = {FORWARD}; loss.backward(); optimizer.step()"),
    "makes 1,000 tensors": ("del loss", "rows = [torch.ones(4) for _ in range(1000)]"),
    "makes 3,000 tensors": ("pass", "rows = [torch.ones(4) for _ in range(3000)]"),
    "makes 3,000 arrays": ("pass", "rows = [numpy.ones(4) for _ in range(3000)]"),
    "makes a deep graph": ("pass", "rows = sum([model.pooler.dense.bias[0]] * 20_000)"),
    "gives a library a tensor": (
        "import logging; del rows",
        "logging.x = torch.ones(2**22), vars(logging).get('x')",
    ),
    "adds to 5 million lists": (HEAPS["5,000,000 small lists"].code(1), "rows.append(torch.ones(2**21))"),
    "adds to 100,000 tensors": (HEAPS["100,000 small tensors"].code(1), "rows.append(torch.ones(2**21))"),
    "follows a million freed tensors": (
        "rows = [torch.ones(4) for _ in range(10**6)]; rows = []",
        "new = torch.ones(4)",
    ),
}
LOOPS = {
    "training loop": "for _ in range(600): optimizer.zero_grad(); net(x).sum().backward(); optimizer.step()",
    "pure-Python loop": "total = 0\nfor n in range(40_000_000): total += n",
}
SMALL_NET = """
import torch
net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
optimizer, x = torch.optim.Adam(net.parameters()), torch.ones(64, 256)
"""
MOVES = """
import transformers
model = transformers.BertModel(transformers.BertConfig()).cuda()
sizes = [each.nbytes / 2**20 for each in model.parameters()]
moves = {
    "cpu": lambda: (model.cpu(), torch.cuda.empty_cache()),
    "cuda": model.cuda,
    "park": lambda: nbmem.park("model"),
    "wake": lambda: nbmem.wake("model"),
    "disk": lambda: nbmem.park("model", disk=True),
    "read": lambda: nbmem.wake("model"),
    "report": nbmem.report,
}

def gpu_mib(work):
    torch.cuda.reset_peak_memory_stats()
    work()
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20

def round_of(measure):
    return {name: measure(lambda: (work(), torch.cuda.synchronize())) for name, work in moves.items()}
"""
IPYEXPERIMENTS = "import ipyexperiments; experiment = ipyexperiments.IPyExperimentsCPU()"
_BYTECODE = tempfile.TemporaryDirectory()


def kernel_with(*cells: str, **variables: str) -> Kernel:
    """With compiled bytecode, as after an ordinary install."""
    kernel = Kernel(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=_BYTECODE.name, **variables)
    kernel.cells(*cells)
    return kernel


def has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def row(work: str, value: float, unit: str, target: float | None = None, **beside: str) -> None:
    goal = "" if target is None else f"{'within' if value <= target else 'MISSES'} {target:g}{unit}"
    others = "; ".join(f"{name} {figure}" for name, figure in beside.items())
    print(f"{work:<58}{f'{value:.{3 if target == 1.02 else 2}f}{unit}':>10}  {goal:<16}{others}", flush=True)


def in_turns(runs: dict[str, tuple[Kernel, str]], times: int) -> dict[str, float]:
    """The median time of each cell, as its front end sees it. Taking turns evens out the machine's moods."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(times):
        for name, (kernel, cell) in runs.items():
            start = time.perf_counter()
            kernel.run(cell)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


@contextlib.contextmanager
def kernels(setups: dict[str, str], common: str) -> Iterator[dict[str, Kernel]]:
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(kernel_with(setup, common)) for name, setup in setups.items()}


def reports(factor: int = 1) -> None:
    for name, heap in HEAPS.items():
        config = DEEP_BERT if factor > 1 and not heap.count else "pass"
        with kernel_with(
            "%load_ext nbmem", TOOLS, config, BERT, heap.code(factor), "gc.collect();"
        ) as kernel:
            folk = kernel.value("median(folk)")  # A report leaves more objects for it to scan.
            first, extra = kernel.value("seconds_and_mib(lambda: globals().update(made=nbmem.report()))")
            later, is_partial = kernel.value("median(nbmem.report), made.partial")
            beside = {"report": f"{later:.2f} s{', partial' * is_partial}", "folk scan": f"{folk:.2f} s"}
            for peer, work in PEERS.items():
                if has(peer):
                    kernel.run(f"import {peer}")
                    took = kernel.value(f"within({PEER_SECONDS}, {work})")
                    words = {"over": f"over {PEER_SECONDS / folk:.0f}x", "fails": "fails"}
                    beside[peer] = words.get(took) or f"{took / folk:.1f}x"
        targets = (heap.scans, heap.first_scans, heap.mib) if factor == 1 else (None, None, None)
        row(
            f"Report beside BERT: {name}{f', times {factor}' * (factor > 1)}",
            later / folk,
            "x",
            targets[0],
            **beside,
        )
        row("  the first in a process", first / folk, "x", targets[1])
        row("  its extra memory", extra, " MiB", targets[2])
    cleanup(factor)


def cleanup(factor: int) -> None:
    """The first look in a process also makes an object for each tensor's storage."""
    count, make = 1_000_000 * factor, "t = torch.ones(2**20)"
    with kernel_with("%load_ext nbmem", TOOLS, TENSORS.format(count=count), make) as kernel:
        _, first_mib = kernel.value("seconds_and_mib(lambda: nbmem.cleanup('t'))")
        kernel.run(make)
        report = kernel.value("timed(nbmem.report)")
        seconds, extra = kernel.value("seconds_and_mib(lambda: nbmem.cleanup('t'))")
    targets = (2, 64) if factor == 1 else (None, None)
    row(
        f"%memclean t beside {count:,} tensors, in reports",
        seconds / report,
        "x",
        targets[0],
        report=f"{report:.1f} s",
    )
    row("  its extra memory", extra, " MiB", targets[1])
    row("  as the first look in a process", first_mib, " MiB", targets[1])


def scale() -> None:
    """The same at ten times the size, which takes 12 GiB of RAM."""
    reports(10)


def cells() -> None:
    setups = {"plain": "pass", "nbmem": "%load_ext nbmem"}
    with kernels(setups | ({"peer": IPYEXPERIMENTS} if has("ipyexperiments") else {}), SMALL_NET) as started:
        peer = started.pop("peer", None)
        took = in_turns({name: (kernel, "n = 1") for name, kernel in started.items()}, 500)
        beside = {"untracked": f"{took['plain'] * 1000:.1f} ms"}
        if peer:
            beside["ipyexperiments"] = f"{in_turns({'': (peer, 'n = 1')}, 10)[''] / took['plain']:.0f}x"
        row("A trivial cell", took["nbmem"] / took["plain"], "x", 1.3, **beside)
    with kernels(setups, BERT) as started:
        for name, (setup, cell) in CELLS.items():
            for kernel in started.values():
                kernel.run(setup)
            # Two processes differ by more than the target in a long cell, so each takes off its own time.
            timed = f"start = time.perf_counter()\n{cell}\nprint(time.perf_counter() - start)"
            around: dict[str, list[float]] = {each: [] for each in started}
            inside = []
            for _ in range(11):
                for each, kernel in started.items():
                    start = time.perf_counter()
                    inside.append(float(kernel.run(timed).stdout))
                    around[each].append(time.perf_counter() - start - inside[-1])
            added = statistics.median(around["nbmem"]) - statistics.median(around["plain"])
            target = round(max(50, 20 * statistics.median(inside)))
            row(f"Added to a cell that {name}", 1000 * added, " ms", target)


def loops() -> None:
    """In one kernel, by loading and unloading: two processes can differ by more than the target."""
    memray = "import memray\nwith memray.Tracker(destination=memray.FileDestination('out', True)): loop()"
    for name, body in LOOPS.items():
        with kernel_with(SMALL_NET, f"def loop():\n{textwrap.indent(body, '    ')}", "loop()") as kernel:

            def seconds(cell: str = "loop()", kernel: Kernel = kernel) -> tuple[float, float]:
                """As the front end sees it, and how much of that the loop's thread spent on the processor."""
                time.sleep(0.7)  # the panel refreshes
                start = time.perf_counter()
                busy = kernel.run(f"busy = time.thread_time()\n{cell}\nprint(time.thread_time() - busy)")
                return time.perf_counter() - start, float(busy.stdout.split()[0])

            kernel.run("import time")
            plain, tracked = [], []
            for _ in range(15):
                plain.append(seconds())
                kernel.run("%load_ext nbmem\n%mempanel")
                tracked.append(seconds())
                kernel.run("%unload_ext nbmem")
            usual, beside = statistics.median(whole for whole, _ in plain), {}
            if has("memray"):
                beside["memray"] = f"{seconds(memray)[0] / usual:.2f}x"
            if has("ipyexperiments"):
                kernel.run(IPYEXPERIMENTS)
                beside["ipyexperiments"] = f"{in_turns({'': (kernel, 'loop()')}, 1)[''] / usual:.2f}x"
            low, ratio, high = statistics.quantiles(a[0] / b[0] for a, b in zip(tracked, plain, strict=True))
            beside["quartiles"] = f"{low:.2f} to {high:.2f}"
            row(f"A {name}, with the guard and the panel", ratio, "x", 1.02, **beside)
            waits = [statistics.median(whole / busy for whole, busy in runs) for runs in (tracked, plain)]
            row("  the same, per second of its own processor time", waits[0] / waits[1], "x", 1.02)


def load() -> None:
    seconds: dict[str, list[float]] = {"%load_ext nbmem": [], "import numpy": []}
    for _ in range(8):
        for statement, times in seconds.items():
            with kernel_with("import time") as kernel:
                kernel.run(f"start = time.perf_counter()\n{statement}\ntook = time.perf_counter() - start")
                times.append(kernel.value("took"))
    own, numpys = (statistics.median(times[1:]) for times in seconds.values())
    row(
        "%load_ext nbmem, against import numpy",
        own / numpys,
        "x",
        3,
        **{"import numpy": f"{numpys * 1000:.0f} ms"},
    )


def history() -> None:
    with kernels({"plain": "pass", "nbmem": "%load_ext nbmem"}, "import numpy") as started:
        runs = {name: (kernel, "x = numpy.ones(8)") for name, kernel in started.items()}
        early, _, late = (in_turns(runs, times) for times in (500, 9000, 500))
        ratios = [each["nbmem"] / each["plain"] for each in (early, late)]
        added = {"added": " and ".join(f"{1000 * (e['nbmem'] - e['plain']):.1f} ms" for e in (early, late))}
        row("The cost of cell 10,000 / that of the first", ratios[1] / ratios[0], "x", **added)


def parking() -> None:
    """On a GPU if there is one, and otherwise on cudasim."""
    variables = {} if has_real_gpu() else simulated_environment()
    with kernel_with("%load_ext nbmem", TOOLS, MOVES, **variables) as kernel:
        rounds = [kernel.value("round_of(timed)") for _ in range(12)][1:]
        took = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
        for own, plain in (("park", "cpu"), ("wake", "cuda")):
            beside = {name: f"{1000 * took[name]:.0f} ms" for name in (own, plain, "report")}
            ratio = (took[own] - took["report"]) / took[plain]
            row(f"nbmem.{own}() less one report / model.{plain}()", ratio, "x", 1.2, **beside)
        row("To disk / model.cpu()", took["disk"] / took["cpu"], "x")
        row("From disk / model.cuda()", took["read"] / took["cuda"], "x")
        ram, gpu, sizes = kernel.value("round_of(extra_mib), round_of(gpu_mib), sizes")
        largest = round(max(sizes))
        row("Extra RAM to park, beyond the copy", ram["park"] - sum(sizes), " MiB", largest)
        row("Extra RAM to park on disk", ram["disk"], " MiB", largest)
        row("Extra RAM to wake, from either place", max(ram["wake"], ram["read"]), " MiB", largest)
        row("Extra GPU memory to wake", max(gpu["wake"], gpu["read"]), " MiB", largest)


SECTIONS: dict[str, Callable[[], None]] = {
    each.__name__: each for each in (reports, scale, cells, loops, load, history, parking)
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - SECTIONS.keys():
        sys.exit(f"There is no section {unknown.pop()}. Choose from {', '.join(SECTIONS)}.")
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
