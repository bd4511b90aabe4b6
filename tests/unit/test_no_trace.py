"""Looking runs none of the user's code, keeps nothing alive and changes nothing."""

import gc
import threading
import warnings

import pytest

from support.kernel import MIB

TRAPS = """
sprung = []
def trap(name):
    def spring(*args, **kwargs):
        sprung.append(name)
        raise RuntimeError(name)
    return spring

METHODS = '''__repr__ __str__ __eq__ __ne__ __bool__ __len__ __iter__ __getitem__ __contains__
    __getattribute__ __getattr__ __dir__ __sizeof__ __format__ __reduce_ex__
    items keys values get'''.split()

class Meta(type(torch.Tensor), type):
    pass

class PlainMeta(type):
    pass

def trapped(base):
    return (Meta if base is torch.Tensor else PlainMeta)('Trapped', (base,), {})

bases = object, dict, list, tuple, set, str, nn.Linear, torch.Tensor, np.ndarray, Exception
classes = [trapped(base) for base in bases]
Object, Dict, List, Tuple, Set, Str, Linear, Tensor, Array, Error = classes
plain, model = Object(), Linear(1024, 256, bias=False)
plain.data = mib(1)
optimizer = torch.optim.Adam(model.parameters())
key = Object()
things = [
    plain, Dict(a=mib(1)), List([mib(1)]), Tuple([mib(1)]), Set([mib(1)]), {key: mib(1), Str('k'): mib(1)},
    mib(1).as_subclass(Tensor), np.ones(2**17).view(Array), Error(mib(1)),
]
stray = Object(); stray.me, stray.data = stray, mib(1); del stray
gone = nn.Linear(1, 1); dead_proxy = weakref.proxy(gone); things.append(dead_proxy); del gone
live_proxy = weakref.proxy(plain)
Tensor.__torch_function__ = classmethod(trap('__torch_function__'))
for name in ('grad', 'grad_fn', 'shape', 'base', 'nbytes', 'dtype', 'training'):
    for cls in (Tensor, Array, Linear):
        setattr(cls, name, property(trap(name)))
for cls in classes:
    for name in [*METHODS, '__hash__']:
        setattr(cls, name, trap(name))
for name in ('__hash__', '__eq__', '__getattribute__', '__repr__', '__instancecheck__', '__subclasscheck__'):
    setattr(Meta, name, trap('Meta.' + name))
    setattr(PlainMeta, name, trap('Meta.' + name))
class Liar:
    __class__ = property(trap('__class__'))
    __dict__ = property(trap('__dict__'))
liar = Liar(); liar.data = mib(1)
"""
DISARM = """
for name in ('__hash__', '__eq__', '__getattribute__', '__repr__', '__instancecheck__', '__subclasscheck__'):
    delattr(Meta, name)
    delattr(PlainMeta, name)
for cls in classes:
    for name in [*METHODS, '__hash__']:
        delattr(cls, name)
"""
LOOKS = """
report = nbmem.report()
shown = str(report), report._repr_html_(), report.to_dict()
for each in (things, plain, model, liar, dead_proxy, live_proxy, Object):
    str(nbmem.why(each))
del each
nbmem.cleanup('things', 'model', dry_run=True)
"""


def test_booby_traps_stay_unsprung(script):
    script.run(TRAPS)
    try:
        script.run(LOOKS)
        holders = script.holders()
    finally:
        script.run(DISARM)
    assert script.names["sprung"] == []
    assert holders["things"].reachable == 10 * MIB
    assert holders["liar"].retained == holders["model"].reachable == MIB


def test_booby_traps_in_a_kernel_with_tracking_on(notebook):
    notebook.cells("%memtrack on", TRAPS, "%%memtrack\nthings += [mib(1)]; model, liar;", LOOKS)
    outcome = notebook.run("del plain\n%memwhy plain\n%memreport")
    assert notebook.value("sprung") == []
    assert "things[0]" in outcome.text and "nbmem could not" not in outcome.text
    notebook.run(DISARM)


def test_nothing_is_kept_alive_even_without_the_collector(script):
    script.run("""
        model = nn.Linear(1024, 1024).eval()
        out = model(torch.ones(512, 1024)).relu()[:1]
        array = np.ones(2**20)
        watches = [weakref.ref(each.untyped_storage()) for each in (model.weight, out)]
        watches += [weakref.ref(model), weakref.ref(array)]
        with nbmem.track(show=False) as tracked:
            results = nbmem.report(), nbmem.why(model), nbmem.cleanup('model', dry_run=True)
        try:
            nbmem.cleanup('modle')
        except nbmem.NbmemError as caught:
            error = caught
        del model, out, array
    """)
    assert not gc.isenabled()
    assert script.value("[watch() for watch in watches]") == [None] * 4


def test_a_function_can_still_free_its_own_locals(script):
    script.run("""
        def work():
            big = mib(4)
            watch = weakref.ref(big.untyped_storage())
            names = [holder.name for holder in nbmem.report().holders]
            del big
            return names, watch()
    """)
    names, survivor = script.value("work()")
    assert "big" in names and survivor is None


def test_saved_tensor_hooks_and_checkpoints_do_not_run(script):
    script.run("""
        from torch.utils.checkpoint import checkpoint
        calls = []
        def block(x):
            calls.append('block')
            return x.exp().sin()
        x = mib(1).requires_grad_()
        y = checkpoint(block, x, use_reentrant=False).sum()
        unpack = lambda t: calls.append('unpack') or t
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), unpack):
            z = x.exp().sum()
        nbmem.report()
        assert calls == ['block']
        (y + z).backward()
    """)
    assert sorted(script.value("calls")) == ["block", "block", "unpack"]


def test_state_is_left_as_found(script):
    import random

    import torch

    script.run("x = mib(1).requires_grad_(); y = x * 2; a = np.ones(10); t = mib(1)")

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), gc.get_threshold(), list(warnings.filters)

    before = state()
    gc.enable()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        script.run("nbmem.report(); nbmem.why(y)")
    assert gc.isenabled() and state() == before
    # Both refuse an object that has a weak reference.
    script.run("a.resize(20, refcheck=False); torch.utils.swap_tensors(t, mib(2))")
    assert script.value("len(a), len(t)") == (20, 2 * 2**18)


@pytest.mark.parametrize("cycles", [1, 40], ids=["few strays", "many strays"])
def test_other_threads_can_build_tuples_meanwhile(script, cycles):
    script.run(f"for _ in range({cycles}): loop = [mib(1)]; loop.append(loop)\ndel loop")
    done, errors = threading.Event(), []

    def build():
        try:
            while not done.is_set():
                tuple(number for number in range(20_000))
        except SystemError as error:
            errors.append(error)

    builder = threading.Thread(target=build)
    builder.start()
    try:
        for _ in range(8):
            script.run("nbmem.report()")
    finally:
        done.set()
        builder.join()
    assert errors == []
