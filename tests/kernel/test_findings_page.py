"""Runs each example in docs/findings.md: the finding appears, and the fix frees what the finding said.

The README's example is written the same way, with its output.
"""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

from nbmem.devices.registry import BACKENDS
from nbmem.rules.registry import RULES
from support import needs_glibc, require
from support.forked import ForkedKernel
from support.gpu import GpuKernel
from support.kernel import MIB

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "findings.md").read_text()
BLOCK = re.compile(r"^```ipython ?(\w*)\n(.*?)^```", re.M | re.S)
CELL = re.compile(r"^In \[(\d+)(?:-(\d+))?\]: (.*(?:\n   \.\.\.: .*)*)", re.M)
MPS = '.to("mps")'  # Such an example runs on CUDA, with a stand-in for the counters of MPS.
SETUP = BLOCK.search(PAGE)[2]


class Example(NamedTuple):
    kind: str
    rule: str  # It is empty for a cache, which a device finds.
    cause: str
    fix: str


def read_examples():
    for kind, section in re.findall(r"^### `([a-z-]+)`$(.*?)(?=^###? |\Z)", PAGE, re.M | re.S):
        for rule, block in BLOCK.findall(section):
            yield Example(kind, rule, *block.split("# Fix\n"))


EXAMPLES = list(read_examples())


def run(kernel, cells):
    """`In [2-4]` is run three times. A cell may only fail if it says which error it raises."""
    for first, last, code in CELL.findall(cells):
        error = code.partition("# raises ")[2]
        for _ in range(int(first), int(last or first) + 1):
            assert kernel.run(code.replace("\n   ...: ", "\n"), raises=bool(error)).error.startswith(error)


def measurement(finding):
    """An expression for the memory that the finding is about, which does not use nbmem."""
    is_cache, process = finding["verdict"] == "cache", "__import__('psutil').Process()"
    if finding["device"] != "cpu":
        return "torch.cuda.memory_reserved()" if is_cache else "torch.cuda.memory_allocated()"
    if finding["kind"] == "workers":
        return f"sum(child.memory_full_info().uss for child in {process}.children())"
    return f"{process}.memory_info().rss" if is_cache else "__import__('probe').in_use('heaps')"


@pytest.fixture
def kernel(request, example):
    if "pyarrow" in example.cause:
        require("pyarrow")
    if example.kind == "spill":
        with GpuKernel(request.getfixturevalue("simulated_environment"), CUDASIM_SPILL="1") as started:
            yield started
    elif ".cuda()" in example.cause or MPS in example.cause:
        with GpuKernel(request.getfixturevalue("gpu_environment")) as started:
            if MPS in example.cause:
                started.run("__import__('stand_ins').as_mps()")
            yield started
    else:
        # Each example gets a new kernel, since what an allocator keeps depends on all that ran before.
        with ForkedKernel("torch._dynamo", "pandas", "frozen") as started:
            started.warm_up()
            started.run("__import__('probe').postpone_full_collections()\n%reset -f")
            yield started


@needs_glibc
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda each: f"{each.kind}-{each.rule}".strip("-"))
def test_an_example(kernel, example):
    def findings():
        found = kernel.report()["findings"]
        return [each for each in found if each["verdict"] != "cache" or each["kind"] == example.kind]

    kernel.run(SETUP)
    run(kernel, example.cause.replace(MPS, ".cuda()"))
    (finding,) = findings()
    assert finding["kind"] == example.kind
    if example.rule:
        assert example.kind not in kinds_without(kernel, example.rule)

    before = kernel.value(measurement(finding))
    run(kernel, example.fix)
    freed = before - kernel.value(measurement(finding))
    assert findings() == []
    assert finding["bytes"] > 8 * MIB
    # Caches and workers are measured in resident pages, which other things move too.
    is_resident = not example.rule or example.kind == "workers"
    assert freed == pytest.approx(finding["bytes"], abs=finding["bytes"] / 3 if is_resident else 4 * MIB)


def kinds_without(kernel, rule):
    """What nbmem finds while that rule is taken out of the registry."""
    kernel.run(f"""
        from nbmem.rules.registry import RULES
        all_rules = RULES[:]
        RULES[:] = [each for each in RULES if each.find.__name__ != {rule!r}]
    """)
    kinds = [finding["kind"] for finding in kernel.accusations()]
    kernel.run("RULES[:] = all_rules")
    return kinds


def test_every_kind_and_every_rule_has_an_example():
    kinds = {kind for rule in RULES for kind in rule.kinds}
    kinds |= {kind for backend in BACKENDS for kind in backend.cache_kinds}
    assert {example.kind for example in EXAMPLES} == kinds
    assert {example.rule for example in EXAMPLES} - {""} == {rule.find.__name__ for rule in RULES}
    assert set(re.findall(r"\[`([a-z-]+)`\]\(#", PAGE)) == kinds, "the table at the top lists them all"
    assert PAGE.count("# Fix") == len(EXAMPLES) == PAGE.count("```") // 2 - 1, "no example is left out"


@needs_glibc
def test_the_readmes_example_prints_what_it_shows():
    shown, printed = BLOCK.search((ROOT / "README.md").read_text())[2], ""
    with ForkedKernel("torch._dynamo", "pandas", "frozen") as kernel:
        for cell in CELL.finditer(shown):
            outcome = kernel.run(cell[3].replace("\n   ...: ", "\n"))
            prompt = f"Out[{outcome.count}]: " if outcome.result else ""
            printed += f"{cell[0]}\n{prompt}{outcome.text}"
    # How much malloc had cached varies from run to run.
    assert re.sub(r" With the cache, that gave back .*? of RAM\.", "", printed) == shown
