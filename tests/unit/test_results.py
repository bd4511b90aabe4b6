"""Results are plain data, and display as text and HTML."""

import dataclasses
import json
import pickle
import re
from html.parser import HTMLParser

import pytest

from nbmem import NbmemError, wording
from nbmem.records import Action, ByName, Cell, Cells, Device, Finding, Holder, Report
from support.kernel import MIB

REPORT = Report(
    ByName({"cuda:0": Device("cuda:0", 1000 * MIB, 500 * MIB, 150 * MIB, 50 * MIB, context=300 * MIB)}),
    (Holder("losses", "cuda:0", 100 * MIB, 150 * MIB, 3, "list of 12 items", _made_in="3"),),
    (
        Finding(
            "graph",
            "leak",
            "cuda:0",
            100 * MIB,
            ("losses[0].grad_fn",),
            3,
            "Why.",
            "How.",
            False,
            Action("Detach losses", True),
            number=1,
        ),
    ),
)
HOSTILE = '<img src=x onerror="alert(1)">&$x$\x1b[2J'


def test_a_report_as_text():
    assert repr(REPORT).splitlines() == [
        "100 MiB is leaked.",
        "LEAK  #1  100 MiB on cuda:0",
        "    Why.",
        "      losses[0].grad_fn",
        "    How.",
        "    %memclean 1  Detach losses",
        "cuda:0  500 MiB used of 1000 MiB  [####################                    ]",
        "    50 MiB in use, 100 MiB leaked, 50 MiB cached, 300 MiB CUDA context",
        "Holder    Frees  Reaches  Cell  What",
        "losses  100 MiB  150 MiB     3  list of 12 items",
    ]


def test_bars_are_proportional_and_survive_an_untrusted_notebook():
    html = REPORT._repr_html_()
    widths = dict(re.findall(r'width:([\d.]+)%[^>]*title="([^"]*)"', html))
    assert (
        widths.items()
        >= {"60.00": "300 MiB CUDA context", "20.00": "100 MiB leaked", "50.00": "used"}.items()
    )
    assert not re.search(r"<style|<svg|<script|var\(", html)


def every_result(script):
    script.names["key"] = HOSTILE
    script.run("""
        model = nn.Linear(1, 1)
        with nbmem.track(show=False) as tracked:
            globals()[key] = {key: [model(mib(1)[:, None]).sum() for _ in range(4)]}
            odd = type(key, (), {})()
            odd.data = mib(2)
        report = nbmem.report()
        graph = next(each for each in report.findings if each.kind == 'graph')
        results = [tracked.result, report, graph, nbmem.why(globals()[key][key])]
        results += [nbmem.cleanup(key, dry_run=True), nbmem.cleanup(key), nbmem.undo()]
    """)
    run = Cell(1, 0.5, ByName({"cpu": 0}), ByName({"cpu": 1}), ByName({"cpu": 2}), source=HOSTILE)
    return [*script.names["results"], Cells([run])]


class Markup(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.text += text


def test_names_keys_and_source_stay_text(script):
    for result in every_result(script):
        markup = Markup(result._repr_html_())
        assert "img" not in markup.tags
        assert '<img src=x onerror="alert(1)">' in markup.text
        assert "\x1b" not in repr(result)


def test_results_are_frozen_picklable_and_json_ready(script):
    for result in every_result(script):
        pickled = pickle.dumps(result)
        assert b"torch" not in pickled.replace(b"torch.no_grad", b"").replace(b"torch.cuda", b"")
        assert pickle.loads(pickled) == result and repr(pickle.loads(pickled)) == repr(result)
        assert json.loads(json.dumps(result.to_dict())) == result.to_dict()
        if dataclasses.is_dataclass(result):
            with pytest.raises(dataclasses.FrozenInstanceError):
                setattr(result, dataclasses.fields(result)[0].name, None)
    with pytest.raises(TypeError):
        REPORT.devices["cpu"] = None


def test_the_schema(script):
    data = every_result(script)[1].to_dict()
    assert data["schema"] == 1
    assert list(data["devices"]["cpu"]) == [
        "limit",
        "used",
        "live",
        "cached",
        "mapped",
        "workers",
        "fragmented",
        "unattributed",
        "counted",
        "swapped",
        "unwritten",
        "libraries",
        "free",
    ]
    assert data["holders"][0].keys() >= {"name", "device", "retained", "reachable", "cell"}
    finding = next(each for each in data["findings"] if each["kind"] == "graph")
    assert finding.keys() >= {
        "verdict",
        "device",
        "bytes",
        "paths",
        "cell",
        "summary",
        "advice",
        "safe",
        "projected",
    }
    assert finding["action"].keys() == {"label", "lossless"}


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [
        (0, "0 B"),
        (48, "48 B"),
        (1536, "1.5 KiB"),
        (MIB - 1, "1.0 MiB"),
        (-96 * MIB, "-96 MiB"),
        (1946 * MIB, "1.9 GiB"),
        (None, "unknown"),
    ],
)
def test_sizes_read_well(nbytes, text):
    assert wording.size(nbytes) == text


@pytest.mark.parametrize("text", ["512MiB", "512 mb", "512M", " 0.5 GiB ", ".5g", "536870912", "512Mi"])
def test_sizes_as_people_type_them(text):
    assert wording.parse_size(text) == 512 * MIB


@pytest.mark.parametrize("text", ["", "big", "1,5G", "-1", "5 PB"])
def test_a_bad_size_names_the_remedy(text):
    with pytest.raises(NbmemError, match="Write it like"):
        wording.parse_size(text)
