# title = "Unroll an LSTM cell, sum the loss over time, and call backward a few cells later"
# needs = []
# %%
import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(16)
# %%
vocab, batch, steps = 8000, 16, 16
text = torch.randint(vocab, (batch, 2 * steps + 1))
# %%
embed = nn.Embedding(vocab, 128)
cell = nn.LSTMCell(128, 64)
readout = nn.Linear(64, vocab)
params = [*embed.parameters(), *cell.parameters(), *readout.parameters()]
# %%
h, c = torch.zeros(batch, 64), torch.zeros(batch, 64)
loss, states = 0, []
# %%
for t in range(steps):
    h, c = cell(embed(text[:, t]), (h, c))
    h.retain_grad()
    states.append(h)
    loss += F.cross_entropy(readout(h), text[:, t + 1])
# %%
print("per token:", loss.item() / steps, "chance:", math.log(vocab))
# %%
# The same sum is about to be extended over the second half of the text.
len(states), states[-1].shape
# %%
for t in range(steps, 2 * steps):
    h, c = cell(embed(text[:, t]), (h, c))
    h.retain_grad()
    states.append(h)
    loss += F.cross_entropy(readout(h), text[:, t + 1])
# %%
optimizer = torch.optim.SGD(params, lr=0.1)
# %%
optimizer.zero_grad()
loss.backward()
# %%
[round(s.grad.norm().item(), 4) for s in states[::4]]
# %%
print("norm before clipping", nn.utils.clip_grad_norm_(params, 1.0))
optimizer.step()
# %%
h, c = torch.zeros(batch, 64), torch.zeros(batch, 64)
loss, states = 0, []
# %%
for t in range(steps):
    h, c = cell(embed(text[:, t]), (h, c))
    h.retain_grad()
    states.append(h)
    loss += F.cross_entropy(readout(h), text[:, t + 1])
# %%
optimizer.zero_grad()
loss.backward()
# %%
print("norm before clipping", nn.utils.clip_grad_norm_(params, 1.0))
optimizer.step()
