# title = "Sweep the learning rate, restore the weights, and train with warm-up and decay"
# needs = []
# %%
import copy

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.optim import lr_scheduler

%matplotlib inline
torch.manual_seed(26)
# %%
X = torch.randn(1000, 1600)
y = X[:, :6].argmax(1)
model = nn.Sequential(nn.Linear(1600, 800), nn.ReLU(), nn.Linear(800, 6))
# %%
def one_step():
    rows = torch.randint(len(X), (24,))
    loss = nn.functional.cross_entropy(model(X[rows]), y[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
# %%
initial_state = copy.deepcopy(model.state_dict())
# %%
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
scheduler = lr_scheduler.ExponentialLR(optimizer, gamma=3)
rates, losses = [], []
for _ in range(14):
    rates.append(scheduler.get_last_lr()[0])
    losses.append(one_step())
    scheduler.step()
    if losses[-1] > 4 * min(losses):
        break
# %%
plt.figure(figsize=(3, 2))
plt.plot(torch.tensor(rates).log10(), losses)
plt.xlabel("log10 of the rate");
# %%
best_lr = rates[losses.index(min(losses))] / 10
best_lr
# %%
model.load_state_dict(initial_state)
optimizer = torch.optim.SGD(model.parameters(), lr=best_lr, momentum=0.9)
# %%
warm_up = lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=2)
decay = lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)
scheduler = lr_scheduler.ChainedScheduler([warm_up, decay])
# %%
for _ in range(4):
    print(f"{scheduler.get_last_lr()[0]:.1e} {one_step():.3f}")
    scheduler.step()
# %%
model.load_state_dict(initial_state)
optimizer = torch.optim.SGD(model.parameters(), lr=best_lr, momentum=0.9)
# %%
warm_up = lr_scheduler.ConstantLR(optimizer, factor=0.3, total_iters=2)
decay = lr_scheduler.StepLR(optimizer, step_size=3)
scheduler = lr_scheduler.ChainedScheduler([warm_up, decay])
# %%
for _ in range(4):
    print(f"{scheduler.get_last_lr()[0]:.1e} {one_step():.3f}")
    scheduler.step()
