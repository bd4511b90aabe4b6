# title = "A toy diffusion denoiser with a moving average of its weights"
# needs = []
# leaks = ["stale-optimizer"]
# %%
from copy import deepcopy

import torch
from torch import nn

torch.manual_seed(11)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# %%
clean = torch.randn(600, 3072, device=device).tanh()
alpha_bar = torch.cumprod(1 - torch.linspace(1e-3, 0.2, 20, device=device), 0)
# %%
class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time = nn.Embedding(20, 256)
        self.down = nn.Linear(3072, 256)
        self.up = nn.Linear(256, 3072)

    def forward(self, x, t):
        return self.up(nn.functional.silu(self.down(x) + self.time(t)))
# %%
model = Denoiser().to(device)
# %%
ema = deepcopy(model).eval()
# %%
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)
# %%
for x0 in clean[:128].split(32):
    t = torch.randint(20, (32,), device=device)
    noise = torch.randn_like(x0)
    a = alpha_bar[t, None]
    loss = (model(a.sqrt() * x0 + (1 - a).sqrt() * noise, t) - noise).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    with torch.no_grad():
        for slow, fast in zip(ema.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
loss.item(), scheduler.get_last_lr()
# %%
torch.manual_seed(12)  # is the result luck? Start over from other weights.
# %%
model = Denoiser().to(device)
# %%
ema = deepcopy(model).eval()
# %%
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=8)
# %%
for x0 in clean[:128].split(32):
    t = torch.randint(20, (32,), device=device)
    noise = torch.randn_like(x0)
    a = alpha_bar[t, None]
    loss = (model(a.sqrt() * x0 + (1 - a).sqrt() * noise, t) - noise).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    with torch.no_grad():
        for slow, fast in zip(ema.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
loss.item(), scheduler.get_last_lr()
# %%
for x0 in clean[:128].split(32):
    t = torch.randint(20, (32,), device=device)
    noise = torch.randn_like(x0)
    a = alpha_bar[t, None]
    loss = (model(a.sqrt() * x0 + (1 - a).sqrt() * noise, t) - noise).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
    with torch.no_grad():
        for slow, fast in zip(ema.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
loss.item(), scheduler.get_last_lr()
# %%
with torch.inference_mode():
    x = torch.randn(8, 3072, device=device)
    for i in (19, 12, 5):
        x = x - (1 - alpha_bar[i]).sqrt() * ema(x, torch.full((8,), i, device=device))
x.std()
