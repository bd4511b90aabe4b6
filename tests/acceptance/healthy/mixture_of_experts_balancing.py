# title = "A mixture of experts whose layers hand over their own auxiliary losses"
# needs = ["matplotlib"]
# %%
import copy

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import SWALR, AveragedModel

torch.manual_seed(107)
WIDTH, EXPERTS = 128, 6
# %%
# Each cluster of inputs follows a linear rule of its own.
cluster = torch.randint(4, (8192,))
inputs = torch.randn(8192, WIDTH) + torch.randn(4, WIDTH)[cluster]
targets = torch.einsum("ni,cio->nco", inputs, torch.randn(4, WIDTH, 16) / 16)[torch.arange(8192), cluster]
# %%
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        expert = nn.Sequential(nn.Linear(WIDTH, 384), nn.GELU(), nn.Linear(384, WIDTH))
        self.experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(EXPERTS))
        self.register_buffer("load", torch.zeros(EXPERTS))
        self.aux_loss = None

    def forward(self, x):
        scores = self.router(x)
        probs = scores.softmax(1)
        gates, chosen = probs.topk(2)
        share = torch.bincount(chosen.flatten(), minlength=EXPERTS) / chosen.numel()
        if self.training:
            self.load.lerp_(share, 0.3)
            z_loss = scores.logsumexp(1).square().mean()
            self.aux_loss = EXPERTS * (share * probs.mean(0)).sum() + 0.01 * z_loss
        out = x
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            out = out.index_add(0, rows, gates[rows, slots, None] * expert(x[rows]))
        return out
# %%
model = nn.Sequential(Mixture(), nn.LayerNorm(WIDTH), Mixture(), nn.Linear(WIDTH, 16))
mixtures = [layer for layer in model if isinstance(layer, Mixture)]
# The average is made now and updated only near the end of training.
averaged = AveragedModel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
# %%
task_loss = F.mse_loss(model(inputs[:512]), targets[:512])
balance_loss = sum(layer.aux_loss for layer in mixtures)
task_loss.item(), balance_loss.item()
# %%
# See how hard each loss pulls on the first router before choosing a weight.
for name, term in (("task", task_loss), ("balance", balance_loss)):
    (pull,) = torch.autograd.grad(term, mixtures[0].router.weight, retain_graph=True)
    print(name, pull.norm().item())
# %%
BALANCE = 0.02
(task_loss + BALANCE * balance_loss).backward()
optimizer.step()
# %%
log = {"task": [], "balance": [], "load": []}


def train_step():
    rows = torch.randint(7168, (256,))
    task = F.mse_loss(model(inputs[rows]), targets[rows])
    balance = sum(layer.aux_loss for layer in mixtures)
    optimizer.zero_grad()
    (task + BALANCE * balance).backward()
    optimizer.step()
    log["task"].append(task.item())
    log["balance"].append(balance.item())
    log["load"].append(mixtures[0].load.clone())
# %%
for _ in range(15):
    train_step()
# %%
plt.stackplot(range(len(log["load"])), torch.stack(log["load"]).T)
plt.show()
# %%
per_expert = sum(p.numel() for p in mixtures[0].experts[0].parameters())
print(f"Each input uses {2 * per_expert:,} of a layer's {EXPERTS * per_expert:,} expert weights.")
# %%
BALANCE = 0.1
for _ in range(15):
    train_step()
# %%
schedule = SWALR(optimizer, swa_lr=1e-3, anneal_epochs=3)
for _ in range(12):
    train_step()
    schedule.step()
    averaged.update_parameters(model)
# %%
with torch.no_grad():
    for name, candidate in (("last", model), ("averaged", averaged)):
        print(name, F.mse_loss(candidate.eval()(inputs[7168:]), targets[7168:]).item())
# %%
favourite = mixtures[0].router(inputs[7168:]).argmax(1)
torch.bincount(cluster[7168:] * EXPERTS + favourite, minlength=4 * EXPERTS).view(4, EXPERTS)
