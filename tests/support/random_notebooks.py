"""Seeded random notebooks, made from the cells that people write around a model."""

import random
import string

PRELUDE = """
import collections, copy, functools, pandas as pd, variables
%config Nbmem.threshold = '16KiB'
torch.manual_seed(0)
nbmem.thresholds.LEAST_ON_DISK = 1  # These tensors are small, so that the test is quick.
def matrix(): return torch.randn(96, 96)
def mlp(): return nn.Sequential(nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 96))
def fail(net, batch):
    activation, history = net(batch), [0.5]
    raise ValueError(len(history))
def recorder(kept): return lambda module, inputs, out: kept.append(out.detach())
def shift(by): return lambda module, inputs, out: out + by
class Run:
    def __init__(self, **parts): vars(self).update(parts)
"""

# `{model}` is a variable of that kind that exists, `{+model}` one to assign, and `{-model}` one to delete.
# The numbers are weights.
CELLS = {
    # Models and optimizers
    "{+model} = mlp()": 2,
    "{+model} = mlp(); {+opt} = torch.optim.Adam({model}.parameters())": 5,
    "{+model} = nn.Linear(96, 96); {+opt} = torch.optim.SGD({model}.parameters(), 0.01)": 3,
    "{+opt} = torch.optim.SGD({model}.parameters(), 0.01, momentum=0.9)": 2,
    "{+opt} = torch.optim.Adam([nn.Parameter({x}.detach()), nn.Parameter(matrix())])": 1,
    "{+model} = copy.deepcopy({model}) if not {model}._forward_hooks else mlp()": 1,
    "{+model} = {model}": 1,
    "{+model} = nn.Sequential({model}, nn.Linear(96, 96))": 1,
    "{+scheduler} = torch.optim.lr_scheduler.StepLR({opt}, 1, 0.5)": 2,
    "{scheduler}.step()": 1,
    "{model}.eval();": 1,
    "{model}.requires_grad_(False);": 0.5,
    "{+state} = {model}.state_dict()": 2,
    "{model}.load_state_dict({state});": 1,
    "{opt}.step()": 2,
    "{opt}.zero_grad()": 1,
    # Forward and backward
    "{+x} = matrix()": 3,
    "{+x} = matrix().requires_grad_()": 3,
    "{+out} = {model}({x})": 4,
    "{+out} = {model}({out})": 1,
    "{+loss} = {model}({x}).pow(2).mean()": 4,
    "{+loss} = {out}.pow(2).mean()": 2,
    "{+loss} = {loss} + {out}.sum()": 1,
    "{opt}.zero_grad(); {+loss} = {model}({x}).pow(2).mean(); {loss}.backward(); {opt}.step()": 5,
    "{loss}.backward()": 2,
    "{loss}.backward(retain_graph=True)": 1,
    "({loss} + {x}.sum()).backward()": 2,
    "print(torch.autograd.grad({loss}, {out}, retain_graph=True)[0].sum().item())": 1,
    "{out}.retain_grad()": 1,
    "with torch.no_grad(): {+out} = {model}({x})": 1,
    # Views, arrays and tables
    "{+view} = {x}[:2]": 2,
    "{+view} = {out}.t()[3]": 1,
    "{+view} = next({model}.parameters()).detach()[0]": 1,
    "with torch.no_grad(): {view}.add_(1)": 2,
    "{+array} = {x}.detach().numpy()": 1,
    "{+array} = matrix().double().numpy().copy()": 1,
    "{+array} = {array}[1:9]": 1,
    "{+view} = torch.from_numpy({array})": 1,
    "{array}[0] += 1": 2,
    "{+frame} = pd.DataFrame({array}, copy=True)": 2,
    "{+frame} = {frame}.iloc[:5]": 1,
    "{frame}.iloc[0, 0] = 7": 1,
    "{frame}['total'] = {frame}.sum(axis=1)": 1,
    # Containers
    "{+rows} = []": 2,
    "{+rows} = collections.deque(maxlen=3)": 1,
    "{rows}.append({loss})": 2,
    "{rows}.append({out})": 1,
    "{rows}.append({model})": 1,
    "for i in range(3): {rows}.append({model}({x}).mean())": 2,
    "sum(each for each in {rows} if torch.is_tensor(each)).sum().backward()": 1,
    "{+box} = dict(model={model}, optimizer={opt})": 1,
    "{+box} = dict(optimizer={opt}, state={opt}.state_dict())": 1,
    "{+box} = dict(pair=({x}, {loss}))": 1,
    "{box}['best'] = {model}": 1,
    "{+run} = Run(opt={opt}, data={x})": 1,
    "{+run} = Run(net={model}); {run}.me = {run}": 1,
    # Hooks and functions
    "{+handle} = {model}.register_forward_hook(recorder({rows}))": 1,
    "{+handle} = {model}.register_forward_hook(shift(matrix()))": 1,
    "{+handle} = next({model}.parameters()).register_hook({rows}.append)": 1,
    "{+handle} = {out}.register_hook(lambda gradient: gradient * 2)": 1,
    "{handle}.remove()": 1,
    "{+function} = functools.partial({model}, {x})": 1,
    "def {+function}(data={x}): return {model}(data)": 1,
    "{+out} = {function}()": 2,
    # Outputs and errors
    "{model}({x})": 2,
    "matrix()": 1,
    "{opt}": 1,
    "{+kept} = _": 1,
    "fail({model}, {x})": 2,
    "fail(mlp(), matrix())": 1,
    "try: fail({model}, {x})\nexcept ValueError as error: {+kept} = error": 1,
    # Deletions
    "del {-model}": 8,
    "del {-opt}, {-model}": 1,
    "del {-x}": 1,
    "del {-out}": 1,
    "del {-loss}": 1,
    "del {-array}": 1,
}


def generate(chance: random.Random, length: int) -> list[str]:
    """Some of the cells raise, as some of anybody's do."""
    cells, defined = ["x, rows = matrix().requires_grad_(), []"], {"x", "rows"}
    while len(cells) < length:
        (template,) = chance.choices(list(CELLS), CELLS.values())
        cells += filter(None, [_fill(template, chance, defined)])
    return cells


def _fill(template: str, chance: random.Random, defined: set[str]) -> str | None:
    """None if the cell needs a kind of variable that the notebook does not have."""
    code, after, assigned, used = "", set(defined), {}, {}
    for text, field, _, _ in string.Formatter().parse(template):
        code += text
        if not field:
            continue
        kind = field.lstrip("+-")
        names = [kind, f"{kind}2"]
        if field.startswith("+"):
            name = assigned[kind] = chance.choice(names)
            after.add(name)
        elif kind in assigned and ";" in code:  # An earlier statement of this cell has just assigned it.
            name = assigned[kind]
        elif existing := [each for each in names if each in defined]:
            name = used.setdefault(kind, chance.choice(existing))
        else:
            return None
        after -= {name} if field.startswith("-") else set()
        code += name
    defined.clear()
    defined.update(after)
    return code
