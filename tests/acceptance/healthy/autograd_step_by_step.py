# title = "Autograd one step at a time, with detours between forward and backward"
# needs = []
# %%
import math

import torch

torch.manual_seed(0)
# %%
x = torch.randn(2048, 1024, requires_grad=True)
x.is_leaf, x.grad is None
# %%
y = torch.tanh(x) + 2
y.grad_fn
# %%
z = y * y * 3
out = z.mean()
out
# %%
# Follow the chain of backward functions from the result to the leaf.
node = out.grad_fn
while node is not None:
    print(type(node).__name__)
    node = node.next_functions[0][0] if node.next_functions else None
# %%
# A detour: tensors do not track gradients unless asked to.
a = torch.ones(3, 3)
print(a.requires_grad)
a.requires_grad_()
print((a * 2).requires_grad)
# %%
def by_hand(v):
    return 6 * (math.tanh(v) + 2) * (1 - math.tanh(v) ** 2)


[round(by_hand(v), 3) for v in (-1, 0, 1)]
# %%
# Another detour: finite differences should agree with the formula.
h = 1e-5
3 * ((math.tanh(h) + 2) ** 2 - (math.tanh(-h) + 2) ** 2) / (2 * h)
# %%
print(f"x has {x.numel():,} entries, so each gradient is tiny")
# %%
out.backward()
x.grad[0, :4] * x.numel()
# %%
[by_hand(v) for v in x[0, :4].tolist()]
# %%
# Gradients add up, unless they are cleared. Keep the graph to go through it twice.
x.grad.zero_()
energy = x.sin().pow(2).sum()
energy.backward(retain_graph=True)
first = x.grad[0, 0].item()
# %%
print("after one pass:", first)
# %%
energy.backward()
x.grad[0, 0].item() / first
# %%
with torch.no_grad():
    print((x * 2).requires_grad)
print(x.detach().requires_grad)
