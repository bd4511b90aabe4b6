# title = "Distil a wide teacher into a student, and compare with a student trained alone"
# needs = []
# %%
import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(10)
# %%
X = torch.randn(512, 4096)
y = X[:, :10].argmax(1)
batches = list(zip(X[:48].split(16), y[:48].split(16), strict=True))


def mlp(width):
    return nn.Sequential(nn.Linear(4096, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))
# %%
def train(net):
    opt = torch.optim.SGD(net.parameters(), lr=0.05)
    net.train()
    for xb, yb in batches:
        opt.zero_grad()
        F.cross_entropy(net(xb), yb).backward()
        opt.step()


@torch.no_grad()
def accuracy(net):
    net.eval()
    return (net(X[-32:]).argmax(1) == y[-32:]).float().mean().item()
# %%
teacher = mlp(1280)
train(teacher)
accuracy(teacher)
# %%
student = mlp(256)
baseline = copy.deepcopy(student)  # the same starting point, for a fair comparison
# %%
train(baseline)
accuracy(baseline)
# %%
T, alpha = 4.0, 0.7
optimizer = torch.optim.SGD(student.parameters(), lr=0.05)
# %%
for xb, yb in batches:
    with torch.no_grad():
        soft = F.softmax(teacher(xb) / T, dim=1)
    logits = student(xb)
    kd = F.kl_div(F.log_softmax(logits / T, dim=1), soft, reduction="batchmean") * T**2
    loss = alpha * kd + (1 - alpha) * F.cross_entropy(logits, yb)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
# %%
for name, net in [("teacher", teacher), ("alone", baseline), ("distilled", student)]:
    print(f"{name:10}{sum(p.numel() for p in net.parameters()):>10,}{accuracy(net):8.2f}")
