# title = "Three architectures side by side, each with its own numbered variables"
# needs = ["pandas"]
# %%
import time

import pandas as pd
import torch
from torch import nn

torch.manual_seed(28)
# %%
images, labels = torch.rand(256, 3, 48, 48), torch.randint(160, (256,))
loss_fn = nn.CrossEntropyLoss()
# %%
def run(model, optimizer):
    began = time.perf_counter()
    model.train()
    for xb, yb in zip(images[:48].split(16), labels[:48].split(16), strict=True):
        loss = loss_fn(model(xb), yb)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model.eval()
    with torch.inference_mode():
        test_loss = loss_fn(model(images[-32:]), labels[-32:])
    return {"train": loss.item(), "test": test_loss.item(), "seconds": time.perf_counter() - began}
# %%
model_0 = nn.Sequential(nn.Flatten(), nn.Linear(6912, 160))
model_0
# %%
optimizer = torch.optim.SGD(model_0.parameters(), lr=0.01)
results_0 = run(model_0, optimizer)
# %%
model_1 = nn.Sequential(nn.Flatten(), nn.Linear(6912, 256), nn.ReLU(), nn.Linear(256, 160))
model_1
# %%
optimizer = torch.optim.Adam(model_1.parameters())
results_1 = run(model_1, optimizer)
# %%
model_2 = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LazyLinear(160))
model_2(images[:2]).shape  # a first call fixes the lazy layer's size
# %%
optimizer = torch.optim.Adam(model_2.parameters())
results_2 = run(model_2, optimizer)
# %%
scores = pd.DataFrame([results_0, results_1, results_2], index=["linear", "mlp", "cnn"])
scores.sort_values("test")
# %%
candidates = {"linear": model_0, "mlp": model_1, "cnn": model_2}
guesses = {name: m(images[-8:]).argmax(1).tolist() for name, m in candidates.items()}
pd.DataFrame(guesses)
# %%
best = candidates[scores.test.idxmin()]
torch.save(best.state_dict(), "best.pt")
