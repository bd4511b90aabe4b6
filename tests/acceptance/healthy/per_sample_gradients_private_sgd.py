# title = "Per-sample gradients with torch.func, for private training and influence scores"
# needs = ["matplotlib"]
# %%
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, jvp, vmap

torch.manual_seed(110)
# %%
labels = torch.randint(10, (3000,))
digits = torch.randn(3000, 400) + 0.4 * torch.randn(10, 400)[labels]
# The first eight labels are wrong on purpose.
labels[:8] = (labels[:8] + 1) % 10
# %%
net = nn.Sequential(nn.Linear(400, 128), nn.Tanh(), nn.Linear(128, 10))
# These share their storage with the network, so they follow its updates.
params = {name: p.detach() for name, p in net.named_parameters()}
# %%
def sample_loss(params, x, y):
    return F.cross_entropy(functional_call(net, params, (x[None],)), y[None])


per_sample = vmap(grad(sample_loss), in_dims=(None, 0, 0))
# %%
grads = per_sample(params, digits[:48], labels[:48])
{name: tuple(g.shape) for name, g in grads.items()}
# %%
# The slow way takes one backward pass for each sample, through one shared graph.
losses = F.cross_entropy(net(digits[:48]), labels[:48], reduction="none")
looped = torch.stack([torch.autograd.grad(one, net[0].weight, retain_graph=True)[0] for one in losses])
# %%
losses.mean().backward()
print(torch.allclose(looped, grads["0.weight"], atol=1e-5))
print(torch.allclose(looped.mean(0), net[0].weight.grad, atol=1e-5))
del looped
# %%
def lengths(grads):
    return torch.stack([g.flatten(1).norm(dim=1) for g in grads.values()]).norm(dim=0)


plt.hist(lengths(grads), bins=15)
plt.show()
# %%
CLIP, NOISE, BATCH = 2.0, 0.6, 48
optimizer = torch.optim.SGD(net.parameters(), lr=0.2, momentum=0.5)
snapshots = []
# %%
for _ in range(25):
    rows = torch.randint(2500, (BATCH,))
    grads = per_sample(params, digits[rows], labels[rows])
    shrink = (CLIP / lengths(grads)).clamp(max=1)
    for name, p in net.named_parameters():
        p.grad = (torch.tensordot(shrink, grads[name], 1) + CLIP * NOISE * torch.randn_like(p)) / BATCH
    optimizer.step()
snapshots.append({name: p.clone() for name, p in params.items()})
# %%
(net(digits[2500:]).argmax(1) == labels[2500:]).float().mean()
# %%
print(f"Each step sees {BATCH / 2500:.1%} of the data and adds noise of {CLIP * NOISE / BATCH:.3f}.")
# %%
for _ in range(25):
    rows = torch.randint(2500, (BATCH,))
    grads = per_sample(params, digits[rows], labels[rows])
    shrink = (CLIP / lengths(grads)).clamp(max=1)
    for name, p in net.named_parameters():
        p.grad = (torch.tensordot(shrink, grads[name], 1) + CLIP * NOISE * torch.randn_like(p)) / BATCH
    optimizer.step()
snapshots.append({name: p.clone() for name, p in params.items()})
# %%
(net(digits[2500:]).argmax(1) == labels[2500:]).float().mean()
# %%
# Wrong labels should have the largest gradients across the snapshots.
influence = sum(lengths(per_sample(state, digits[:96], labels[:96])) ** 2 for state in snapshots)
influence.topk(8).indices.sort().values
# %%
# Power iteration on Hessian-vector products estimates the sharpest curvature.
def batch_loss(params):
    return F.cross_entropy(functional_call(net, params, (digits[:512],)), labels[:512])


direction = {name: torch.randn_like(p) for name, p in params.items()}
for _ in range(10):
    _, product = jvp(grad(batch_loss), (params,), (direction,))
    sharpness = sum(v.square().sum() for v in product.values()).sqrt()
    direction = {name: v / sharpness for name, v in product.items()}
sharpness
