# title = "Try three widths by rerunning the model cell, then the optimizer cell"
# needs = []
# leaks = ["stale-optimizer"]
# %%
import torch
from torch import nn, optim

torch.manual_seed(4)
# %%
features = torch.randn(1024, 1536)
price = features[:, :20].sum(1, keepdim=True) + 0.1 * torch.randn(1024, 1)
results = {}
# %%
width = 768
# %%
model = nn.Sequential(nn.Linear(1536, width), nn.GELU(), nn.Linear(width, 1))
print(model)
# %%
loss_fn = nn.MSELoss()
optimizer = optim.AdamW(model.parameters(), lr=1e-3)
# %%
for xb, yb in zip(features[:128].split(32), price[:128].split(32), strict=True):
    pred = model(xb)
    loss = loss_fn(pred, yb)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    results[width] = loss_fn(model(features[-64:]), price[-64:]).item()
results
# %%
width = 1024
# %%
model = nn.Sequential(nn.Linear(1536, width), nn.GELU(), nn.Linear(width, 1))
print(model)
# %%
loss_fn = nn.MSELoss()
optimizer = optim.AdamW(model.parameters(), lr=1e-3)
# %%
for xb, yb in zip(features[:128].split(32), price[:128].split(32), strict=True):
    pred = model(xb)
    loss = loss_fn(pred, yb)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    results[width] = loss_fn(model(features[-64:]), price[-64:]).item()
results
# %%
width = 1280
# %%
model = nn.Sequential(nn.Linear(1536, width), nn.GELU(), nn.Linear(width, 1))
print(model)
# %%
loss_fn = nn.MSELoss()
optimizer = optim.AdamW(model.parameters(), lr=1e-3)
# %%
for xb, yb in zip(features[:128].split(32), price[:128].split(32), strict=True):
    pred = model(xb)
    loss = loss_fn(pred, yb)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    results[width] = loss_fn(model(features[-64:]), price[-64:]).item()
results
# %%
min(results, key=results.get)
