# title = "Early stopping that keeps the best weights, with a plateau scheduler"
# needs = []
# %%
import copy

import matplotlib
import matplotlib.pyplot as plt
import torch
from torch import nn

matplotlib.use("Agg")
torch.manual_seed(15)
# %%
X, y = torch.randn(700, 2048), torch.randint(3, (700,))
X_val, y_val = X[-64:], y[-64:]
# %%
class EarlyStopper:
    def __init__(self, patience):
        self.patience, self.waited = patience, 0
        self.best_loss, self.best_state = float("inf"), None

    def should_stop(self, val_loss, model):
        if val_loss < self.best_loss:
            self.best_loss, self.waited = val_loss, 0
            self.best_state = copy.deepcopy(model.state_dict())
        else:
            self.waited += 1
        return self.waited >= self.patience
# %%
model = nn.Sequential(nn.Linear(2048, 768), nn.ReLU(), nn.Dropout(0.3), nn.Linear(768, 3))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
criterion = nn.CrossEntropyLoss()
# %%
stopper = EarlyStopper(patience=3)
log = {"train": [], "val": []}
# %%
for epoch in range(8):
    model.train()
    rows = torch.randint(600, (48,))
    loss = criterion(model(X[rows]), y[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        val_loss = criterion(model(X_val), y_val)
    scheduler.step(val_loss)
    log["train"].append(loss.item())
    log["val"].append(val_loss.item())
    if stopper.should_stop(val_loss.item(), model):
        print("stopped in epoch", epoch)
        break
# %%
fig, ax = plt.subplots(figsize=(4, 3))
for name, values in log.items():
    ax.plot(values, label=name)
ax.legend()
fig.savefig("curves.png")
plt.close(fig)
# %% [raises]
model.load_state_dict(stopper.best_stat)
# %%
model.load_state_dict(stopper.best_state)
# %%
check = criterion(model(X_val), y_val)
check.item(), stopper.best_loss
