# title = "MAML: differentiate through an inner gradient step"
# needs = []
# %%
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

torch.manual_seed(20)
# %%
def sample_task(ways=5):
    centres = torch.randn(ways, 2048)
    return centres + torch.randn_like(centres), centres + torch.randn_like(centres), torch.arange(ways)
# %%
net = nn.Sequential(nn.Linear(2048, 512), nn.ReLU(), nn.Linear(512, 5))
meta_opt = torch.optim.Adam(net.parameters(), lr=1e-3)
inner_lr = 0.05
# %%
support, query, labels = sample_task()
weights = dict(net.named_parameters())
inner_loss = F.cross_entropy(net(support), labels)
grads = torch.autograd.grad(inner_loss, list(weights.values()), create_graph=True)
grads[0].grad_fn
# %%
fast = {name: w - inner_lr * g for (name, w), g in zip(weights.items(), grads, strict=True)}
fast["0.weight"].is_leaf
# %%
outer_loss = F.cross_entropy(functional_call(net, fast, query), labels)
print(f"before adapting {inner_loss.item():.3f}, after {outer_loss.item():.3f}")
# %%
outer_loss.backward()
meta_opt.step()
# %%
def adapt(x, y, second_order=True):
    own = dict(net.named_parameters())
    slopes = torch.autograd.grad(F.cross_entropy(net(x), y), list(own.values()), create_graph=second_order)
    return {name: w - inner_lr * g for (name, w), g in zip(own.items(), slopes, strict=True)}
# %%
for _ in range(3):
    meta_loss = 0.0
    for _task in range(3):
        support, query, labels = sample_task()
        fast = adapt(support, labels)
        meta_loss = meta_loss + F.cross_entropy(functional_call(net, fast, query), labels) / 3
    meta_opt.zero_grad()
    meta_loss.backward()
    meta_opt.step()
    print(meta_loss.item())
# %%
support, query, labels = sample_task()
fast = adapt(support, labels, second_order=False)
functional_call(net, fast, query).argmax(1)
