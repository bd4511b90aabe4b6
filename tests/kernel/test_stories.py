"""Five public reports of running out of memory, in small. The GPU's are in tests/cuda/test_shortage.py."""

import re

import pytest

from support import needs_linux
from support.kernel import MIB
from support.limits import LimitedKernel

pytestmark = needs_linux


@pytest.fixture
def kernel():
    with LimitedKernel() as started:
        started.run("%load_ext nbmem\nimport collections, io, time, nbmem, numpy as np")
        yield started


def in_mib(amount, unit):
    return float(amount) * {"MiB": 1, "GiB": 1024}[unit]


def test_an_encoder_too_large_for_its_container(kernel):
    pytest.importorskip("torchvision")
    kernel.run(
        "import torch, torchvision; encoder = torchvision.models.resnet50()"
        "\nencoder(torch.ones(2, 3, 32, 32));"
    )
    kernel.limit(700)
    outcome = kernel.run("encoder(torch.randn(12, 3, 224, 224)).sum().backward()", raises=True)
    assert "activations of a forward pass through ResNet" in outcome.error
    assert "the most in `encoder.layer1`" in outcome.text and "Saved activations" not in outcome.text
    folded = outcome.bundles[-1]["text/html"].partition("<details")[2]
    rows = "\n".join(" ".join(re.findall(">([^<]+)<", row)) for row in folded.split("<tr"))
    saved = {
        row[0]: in_mib(*row[1:]) for row in re.findall(r"^(encoder\S*) .* ([\d.]+) ([MG]iB)$", rows, re.M)
    }
    assert saved["encoder"] > 400
    assert max(saved.keys() - {"encoder"}, key=saved.get) == "encoder.layer1"


def test_predictions_that_pile_up_in_a_local(kernel):
    pytest.importorskip("tqdm")
    kernel.run("""
        from tqdm import tqdm
        def predict(batches):
            predictions = []
            for _ in tqdm(range(batches), file=io.StringIO()):
                predictions.append(np.ones(2**17))
                time.sleep(0.01)
            return np.vstack(predictions)
    """)
    start = kernel.limit(400) / MIB - 400
    outcome = kernel.run("predict(3000)", raises=True)
    warning = outcome.text.partition("\n")[0]
    assert "`predictions` in predict() is growing" in warning
    assert 0 < in_mib(*re.search(r"by ([\d.]+) (\w+)/s: it reaches the limit in", warning).groups()) < 125
    assert in_mib(*re.search(r"needs about ([\d.]+) (\w+)", outcome.error).groups()) == pytest.approx(
        start + 3000, rel=0.15
    )
    kernel.run("%memclean")
    assert "recovered_predictions" in kernel.run("%memundo").text


def test_a_shuffle_buffer_that_counts_batches(kernel):
    kernel.run("%memguard 2G")
    kernel.run("""
        class Reader:
            def __init__(self): self._shuffling_buffer_capacity, self._items = 15_000, []
        reader, window, fine = Reader(), collections.deque(maxlen=15_000), collections.deque(maxlen=100)
        texts = __import__("queue").Queue(15_000)
        for n in range(4):
            reader._items.append({"image": np.ones((64, 1024))})
            window.append(np.ones((32, 1024))); fine.append(np.ones((32, 1024))); texts.put(bytes(2**18 + n))
    """)
    found = {each["paths"][0]: each["projected"] for each in kernel.accusations()}
    expected = {"reader._items": 15_000 * 2**19, "window": 15_000 * 2**18, "texts.queue": 15_000 * 2**18}
    assert found == pytest.approx(expected, rel=0.01)
    assert "heading for 7.3 GiB" in kernel.run("%memreport").text


def test_loader_workers_that_eat_the_ram(kernel):
    kernel.run("""
        import torch
        class Cached(torch.utils.data.Dataset):
            seen = []
            def __len__(self): return 60
            def __getitem__(self, index):
                self.seen.append(np.ones(2**18)); time.sleep(0.01)
                return index
        options = dict(num_workers=3, persistent_workers=True, multiprocessing_context="fork")
        loader = torch.utils.data.DataLoader(Cached(), **options)
    """)
    assert "workers up to" in kernel.run("%%memtrack\nlist(loader);").text
    before = kernel.report()["workers"]
    kernel.run("list(loader);")
    after = {each["pid"]: each for each in kernel.report()["workers"]}
    assert after.keys() == {child.pid for child in kernel.process.children()}
    for each in before:
        for field in ("private", "growth"):
            assert 38 * MIB < after[each["pid"]][field] - (each[field] or 0) < 60 * MIB
    assert "Private memory" in kernel.run("%memreport").text


def test_growth_outside_buffers_is_pointed_out_while_it_lasts(kernel):
    kernel.run("empty = np.empty(2**24); import pandas")
    kernel.cells("empty[:] = 1", "many = [np.ones(100) for _ in range(10)]; full = np.ones(2**24)")
    assert kernel.report()["notes"] == []
    outcome = kernel.run("%%memtrack\ntexts = [str(n) * 20 for n in range(10**6)]")
    assert "new in `texts` about" in outcome.text and kernel.report()["notes"] == []
    outcome = kernel.run("%%memtrack\npandas.unseen = [str(n) * 20 for n in range(10**6)]")
    for text in (outcome.text, kernel.run("%memreport").text):
        assert f"in cell {outcome.count}, and nothing that nbmem can see explains it" in text
        assert "memray" in text
    assert kernel.accusations() == []
    kernel.run("del pandas.unseen")
    assert kernel.report()["notes"] == []
