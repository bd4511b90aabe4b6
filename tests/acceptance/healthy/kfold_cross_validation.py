# title = "K-fold cross-validation with out-of-fold predictions, then a final fit"
# needs = ["pandas"]
# %%
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

rng = np.random.default_rng(14)
torch.manual_seed(14)
# %%
genes = rng.standard_normal((120, 10000), dtype=np.float32)
sick = (genes[:, :5].sum(1) > 0).astype(np.float32)
dataset = TensorDataset(torch.from_numpy(genes), torch.from_numpy(sick))
# %%
folds = np.array_split(rng.permutation(len(dataset)), 3)
[len(f) for f in folds]
# %%
def new_model():
    return nn.Sequential(nn.Linear(10000, 128), nn.ReLU(), nn.Linear(128, 1), nn.Flatten(0))


criterion = nn.BCEWithLogitsLoss()
decay, report = 0.0, []
# %%
oof = np.zeros(len(dataset))
for k, held_out in enumerate(folds):
    rest = np.setdiff1d(np.arange(len(dataset)), held_out)
    loader = DataLoader(Subset(dataset, rest.tolist()), batch_size=40, shuffle=True)
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=decay)
    for xb, yb in loader:
        optimizer.zero_grad()
        loss = criterion(model(xb), yb)
        loss.backward()
        optimizer.step()
    model.eval()
    oof[held_out] = model(torch.from_numpy(genes[held_out])).sigmoid().detach().numpy()
    report.append({"decay": decay, "fold": k, "acc": ((oof[held_out] > 0.5) == sick[held_out]).mean()})
# %%
decay = 0.01
# %%
oof = np.zeros(len(dataset))
for k, held_out in enumerate(folds):
    rest = np.setdiff1d(np.arange(len(dataset)), held_out)
    loader = DataLoader(Subset(dataset, rest.tolist()), batch_size=40, shuffle=True)
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, weight_decay=decay)
    for xb, yb in loader:
        optimizer.zero_grad()
        loss = criterion(model(xb), yb)
        loss.backward()
        optimizer.step()
    model.eval()
    oof[held_out] = model(torch.from_numpy(genes[held_out])).sigmoid().detach().numpy()
    report.append({"decay": decay, "fold": k, "acc": ((oof[held_out] > 0.5) == sick[held_out]).mean()})
# %%
table = pd.DataFrame(report)
table.groupby("decay").acc.agg(["mean", "std"])
# %%
decay = float(table.groupby("decay").acc.mean().idxmax())
final_model = new_model()
optimizer = torch.optim.Adam(final_model.parameters(), lr=1e-3, weight_decay=decay)
for xb, yb in DataLoader(dataset, batch_size=40):
    optimizer.zero_grad()
    loss = criterion(final_model(xb), yb)
    loss.backward()
    optimizer.step()
# %%
final_model.eval()
final_model[0].weight.abs().mean(0).topk(5).indices
