# title = "Save weights and a checkpoint, reload them for inference and to resume"
# needs = []
# %%
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(3)
# %%
def build():
    return nn.Sequential(nn.Linear(2048, 768), nn.BatchNorm1d(768), nn.ReLU(), nn.Linear(768, 5))


X, y = torch.randn(640, 2048), torch.randint(5, (640,))
model = build()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
# %%
def fit(model, optimizer, steps):
    model.train()
    for i in range(steps):
        rows = slice(32 * i, 32 * i + 32)
        loss = nn.functional.cross_entropy(model(X[rows]), y[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()


fit(model, optimizer, 4)
# %%
for key, value in model.state_dict().items():
    print(f"{key:24}{tuple(value.shape)}")
# %%
torch.save(model.state_dict(), "weights.pt")
torch.save({"step": 4, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, "resume.pt")
Path("resume.pt").stat().st_size / Path("weights.pt").stat().st_size
# %% [raises]
loaded = biuld()
loaded.load_state_dict(torch.load("weights.pt"))
loaded.eval()
# %%
loaded = build()
loaded.load_state_dict(torch.load("weights.pt"))
loaded.eval()
# %%
sample = X[-64:]
scores = loaded(sample)
scores.softmax(1)[0]
# %%
model.eval()
torch.allclose(model(sample), scores)
# %%
# As if on another day: start from nothing and carry on training.
model = build()
optimizer = torch.optim.Adam(model.parameters())
checkpoint = torch.load("resume.pt")
model.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
print("resuming after step", checkpoint["step"])
# %%
fit(model, optimizer, 3)
# %%
del checkpoint
Path("resume.pt").unlink()
Path("weights.pt").unlink()
