# title = "Clean a table with pandas and NumPy, then fit a network on it"
# needs = ["pandas", "pyarrow"]
# leaks = ["output-history"]
# %%
import gc

import numpy as np
import pandas as pd
import torch
from torch import nn

torch.manual_seed(27)
# %%
rng = np.random.default_rng(27)
raw = pd.DataFrame(rng.normal(size=(40_000, 24)), columns=[f"sensor_{i}" for i in range(24)])
raw["site"] = rng.choice(["north", "south", "harbour"], len(raw))
raw["demand"] = 3 * raw.sensor_0 - raw.sensor_1**2 + rng.normal(size=len(raw))
raw.loc[::50, "sensor_2"] = np.nan
raw.head()
# %%
raw.isna().sum().nlargest(3)
# %%
raw = raw.dropna()
len(raw)
# %%
rng = np.random.default_rng(27)
raw = pd.DataFrame(rng.normal(size=(40_000, 24)), columns=[f"sensor_{i}" for i in range(24)])
raw["site"] = rng.choice(["north", "south", "harbour"], len(raw))
raw["demand"] = 3 * raw.sensor_0 - raw.sensor_1**2 + rng.normal(size=len(raw))
raw.loc[::50, "sensor_2"] = np.nan
raw.head()
# %%
# Dropping rows threw data away; fill the gaps instead.
df = raw.fillna({"sensor_2": raw.sensor_2.median()})
del raw
# %% [raises]
df = pd.get_dumies(df, columns=["site"], dtype=float)
# %%
df = pd.get_dummies(df, columns=["site"], dtype=float)
df.shape
# %%
y = df.pop("demand").to_numpy(np.float32, copy=True)
X = df.to_numpy()
X = (X - X.mean(0)) / X.std(0)
X = X.astype(np.float32)
# %%
order = rng.permutation(len(X))
X_train, X_test = X[order[:32_000]], X[order[32_000:]]
y_train, y_test = y[order[:32_000]], y[order[32_000:]]
columns = list(df.columns)
del df, X
gc.collect()
# %%
X_train, X_test = torch.from_numpy(X_train), torch.from_numpy(X_test)
y_train, y_test = torch.from_numpy(y_train)[:, None], torch.from_numpy(y_test)[:, None]
# %%
model = nn.Sequential(nn.Linear(len(columns), 48), nn.ReLU(), nn.Linear(48, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
# %%
for _ in range(5):
    y_pred = model(X_train)
    loss = nn.functional.mse_loss(y_pred, y_train)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
loss
# %%
model.eval()
test_pred = model(X_test)
rmse = (test_pred - y_test).square().mean().sqrt()
print(f"RMSE {rmse:.2f}")
# %%
pd.DataFrame({"truth": y_test[:, 0].numpy(), "guess": test_pred[:, 0].detach().numpy()}).head()
