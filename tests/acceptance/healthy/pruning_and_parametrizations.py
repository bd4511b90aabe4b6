# title = "Prune a layer in rounds, then constrain others with parametrizations"
# needs = []
# leaks = ["output-history"]
# %%
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

torch.manual_seed(29)
# %%
model = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
x, y = torch.randn(16, 1024), torch.randint(10, (16,))
first, second = model[0], model[2]
# %%
prune.ln_structured(first, "weight", amount=0.25, n=2, dim=0)
print([name for name, _ in first.named_parameters()], [name for name, _ in first.named_buffers()])
print(f"sparsity {(first.weight == 0).float().mean():.0%}")
# %%
first.weight[:4, :4]
# %%
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
# %%
model.train()
for _ in range(2):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
model.eval()
loss.item()
# %%
prune.ln_structured(first, "weight", amount=0.25, n=2, dim=0)
print([name for name, _ in first.named_parameters()], [name for name, _ in first.named_buffers()])
print(f"sparsity {(first.weight == 0).float().mean():.0%}")
# %%
model.train()
for _ in range(2):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
model.eval()
loss.item()
# %%
prune.remove(first, "weight")
list(first.state_dict())
# %%
class LowRankUpdate(nn.Module):
    def __init__(self, size, rank=4):
        super().__init__()
        self.a = nn.Parameter(torch.randn(rank, size) * 0.02)
        self.b = nn.Parameter(torch.zeros(size, rank))

    def forward(self, weight):
        return weight + self.b @ self.a


parametrize.register_parametrization(second, "weight", LowRankUpdate(1024))
second.parametrizations.weight.original.requires_grad_(False)
parametrizations.spectral_norm(model[4])
# %%
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
# %%
model.train()
for _ in range(2):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
model.eval()
loss.item()
# %%
W = second.weight
(W - second.parametrizations.weight.original).norm()
# %%
parametrize.remove_parametrizations(second, "weight")
torch.allclose(second.weight, W)
