"""Paths read as a person would write them, and run."""

import pytest

from support.kernel import MIB

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(), nn.Linear(8, 8))
        self.register_buffer('mean', torch.ones(8))
model = Net()
optimizer = torch.optim.Adam(model.parameters())
model.layers(torch.ones(8)).sum().backward()
optimizer.step()
"""


@pytest.mark.parametrize(
    ("code", "path"),
    [
        ("x = {'a': [0, (mib(1),)]}", "x['a'][1][0]"),
        ("x = {('k', 2): mib(1)}", "x[('k', 2)]"),
        ("import collections; x = collections.deque([1, mib(1)])", "x[1]"),
        ("import types; x = types.SimpleNamespace(a=mib(1))", "x.a"),
        ("class A: pass\nx = A(); x.t = mib(1)", "x.t"),
        ("class A: pass\nx = A(); setattr(x, 'a b', mib(1))", "x.__dict__['a b']"),
        ("class A: __slots__ = ('t',)\nx = A(); x.t = mib(1)", "x.t"),
        ("class A: table = [mib(1)]", "A.table[0]"),
        ("x = (lambda t: lambda: t)(mib(1))", "x.__closure__[0].cell_contents"),
        ("def x(t=mib(1)): pass", "x.__defaults__[0]"),
        ("import functools; x = functools.partial(print, end=mib(1))", "x.keywords['end']"),
        ("def g():\n    t = mib(1)\n    yield\nx = g(); next(x)", "x.gi_frame.f_locals['t']"),
        ("x = np.empty((2, 2), object); x[1, 0] = mib(1)", "x.flat[2]"),
        (MODEL, "model.layers[1].weight"),
        (MODEL, "model.layers[1].weight.grad"),
        (MODEL, "model.mean"),
        (MODEL, "optimizer.state[optimizer.param_groups[0]['params'][1]]['exp_avg']"),
    ],
)
def test_the_path_to_an_expression_is_that_expression(script, code, path):
    script.run(code)
    assert script.value(f"nbmem.why({path})").paths[0].path == path


def test_the_holder_of_a_named_object_points_inside_it(script):
    script.run("config = {'small': mib(1), 'large': [mib(4)]}")
    assert script.value("nbmem.why(config)").note == "Its largest buffer is `config['large'][0]`."


def test_every_holder_is_listed_with_what_it_would_free(script):
    script.run("t = mib(4); twice = {'a': t, 'b': t, 'c': mib(2)}; view = t.detach()[:5]")
    why = script.value("nbmem.why(t)")
    assert [(p.path, dict(p.frees), p.shares_only) for p in why.paths] == [
        ("t", {}, False),
        ("twice['a']", {}, False),
        ("twice['b']", {}, False),
        ("view", {}, True),
    ]
    assert why.together == why.size == {"cpu": 4 * MIB}
    script.run("del t, view")
    paths = script.value("nbmem.why(twice['a'])").paths
    assert [dict(p.frees) for p in paths] == [{"cpu": 4 * MIB}] * 2


def test_a_temporary_has_no_holder(script):
    assert script.value("nbmem.why(mib(1))").paths == ()


def test_a_graph_is_spelled_in_words_where_python_ends(script):
    script.run("loss = (mib(2) * torch.ones(1, requires_grad=True)).exp().sum(); losses = [loss, loss.exp()]")
    script.run("ref = weakref.ref(loss.grad_fn.next_functions[0][0]._saved_result.untyped_storage())")
    assert script.value("nbmem.why(ref())").paths[0].path == "loss.grad_fn -> result saved by ExpBackward0"


def test_the_real_root_of_what_no_name_reaches(script):
    script.run("""
        import types
        library = sys.modules['some_library'] = types.ModuleType('some_library')
        exec("class Registry:\\n    items = {}\\ncache = []", vars(library))
        library.cache.append({'deep': [mib(20)]})
        library.Registry.items['k'] = np.ones(3 * 2**20)
        del library
    """)
    try:
        findings = script.value("nbmem.report()").findings
        assert {(f.paths[0], f.bytes / MIB) for f in findings if f.verdict != "cache"} == {
            ("some_library.cache[0]['deep'][0]", 20),
            ("some_library.Registry.items['k']", 24),
        }
    finally:
        script.run("del sys.modules['some_library']")


@pytest.mark.parametrize("payload", ["mib(8)", "np.ones(2**20)", "{'untracked': np.ones(2**20)}"])
def test_garbage_is_called_garbage_and_left_for_cleanup(script, payload):
    script.run(f"""
        class Loop: pass
        x = Loop()
        x.me, x.data = x, {payload}
        watch = weakref.ref(x)
        del x
    """)
    (finding,) = (f for f in script.value("nbmem.report()").findings if f.verdict != "cache")
    assert (finding.kind, finding.bytes, finding.safe) == ("garbage", 8 * MIB, True)
    assert finding.paths[0].startswith("<unreachable Loop>.data")
    assert script.value("watch() is not None")
    assert script.value("nbmem.cleanup()").freed["cpu"] == 8 * MIB
    assert script.value("watch() is None")


def test_garbage_does_not_pass_for_an_outside_holder(script):
    script.run("x = mib(4); loop = [x]; loop.append(loop); del loop")
    assert script.holders()["x"].retained == 4 * MIB


def test_garbage_at_the_end_of_a_long_chain(script):
    # Importing a library from inside a constructor leaves such a chain of frames behind.
    script.run("""
        def descend(depth, held):
            if depth:
                return descend(depth - 1, None)
            frame = sys._getframe()
        x = mib(4)
        descend(100, x)
    """)
    assert script.holders()["x"].retained == 4 * MIB


def test_many_separate_cycles(script):
    script.run("for _ in range(60): loop = [mib(1)]; loop.append(loop)\ndel loop")
    assert script.value("nbmem.cleanup(dry_run=True)").predicted["cpu"] == 60 * MIB
