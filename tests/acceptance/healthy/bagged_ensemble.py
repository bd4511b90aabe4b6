# title = "Four networks on bootstrap samples, averaged in a loop and with vmap"
# needs = []
# %%
import torch
from torch import nn
from torch.func import functional_call, stack_module_state

torch.manual_seed(13)
# %%
X = torch.randn(800, 2048)
y = X[:, :3].sum(1, keepdim=True).sin()
X_train, y_train, X_test, y_test = X[:768], y[:768], X[768:], y[768:]
# %%
def make_member():
    return nn.Sequential(nn.Linear(2048, 512), nn.Tanh(), nn.Linear(512, 1))


members, optimizers = [], []
# %%
for _ in range(4):
    net = make_member()
    members.append(net)
    optimizers.append(torch.optim.RMSprop(net.parameters(), lr=1e-4))
len(members)
# %%
bags = [torch.randint(768, (96,)) for _ in members]
[bag.unique().numel() for bag in bags]
# %%
for net, opt, bag in zip(members, optimizers, bags, strict=True):
    for rows in bag.split(32):
        opt.zero_grad()
        loss = nn.functional.mse_loss(net(X_train[rows]), y_train[rows])
        loss.backward()
        opt.step()
    net.eval()
# %%
preds = torch.stack([net(X_test) for net in members])
mean, spread = preds.mean(0), preds.std(0)
# %%
print("members ", [round((p - y_test).square().mean().item(), 3) for p in preds])
print("ensemble", (mean - y_test).square().mean().item(), "spread", spread.mean().item())
# %%
weights, buffers = stack_module_state(members)
weights["0.weight"].shape
# %%
with torch.no_grad():
    batched = torch.vmap(lambda w, b: functional_call(members[0], (w, b), (X_test,)))(weights, buffers)
torch.allclose(batched, preds, atol=1e-4)
