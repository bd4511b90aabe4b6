# title = "Contrastive pretraining with four views, a queue of negatives and a linear probe"
# needs = ["torchvision", "matplotlib"]
# %%
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

torch.manual_seed(101)
# %%
# Each class is a coarse pattern, enlarged and covered with noise.
patterns = F.interpolate(torch.rand(8, 3, 4, 4), size=32, mode="bilinear")
labels = torch.randint(8, (640,))
images = (patterns[labels] + 0.15 * torch.randn(640, 3, 32, 32)).clamp(0, 1)
images.shape
# %%
large_crop = v2.Compose([v2.RandomResizedCrop(32, scale=(0.5, 1.0)), v2.RandomHorizontalFlip()])
small_crop = v2.RandomResizedCrop(16, scale=(0.15, 0.5))


def make_views(batch):
    return [crop(batch) for crop in (large_crop, large_crop, small_crop, small_crop)]
# %%
fig, axes = plt.subplots(1, 4, figsize=(6, 2))
for ax, view in zip(axes, make_views(images[:1]), strict=True):
    ax.imshow(view[0].permute(1, 2, 0).clamp(0, 1))
plt.show()
# %%
backbone = nn.Sequential(
    nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Conv2d(32, 96, 3, 2, 1), nn.BatchNorm2d(96), nn.ReLU(),
    nn.AdaptiveAvgPool2d(2), nn.Flatten(),
)
projector = nn.Sequential(nn.Linear(384, 2048), nn.ReLU(), nn.Linear(2048, 128))
optimizer = torch.optim.SGD([*backbone.parameters(), *projector.parameters()], lr=0.03, momentum=0.9)
queue = F.normalize(torch.randn(8192, 128), dim=1)
# %%
def info_nce(anchor, positive, negatives, temperature=0.2):
    logits = anchor @ torch.cat([positive, negatives]).T / temperature
    return F.cross_entropy(logits, torch.arange(len(anchor)))
# %%
# Try the loss on one batch before training.
embeddings = [F.normalize(projector(backbone(v)), dim=1) for v in make_views(images[:64])]
[tuple(z.shape) for z in embeddings]
# %%
print("A random guess would score", torch.tensor(8192.0 + 64).log().item())
# %%
loss = sum(info_nce(z, embeddings[0], queue) for z in embeddings[1:]) / 3
loss.backward()
print(loss.item(), backbone[0].weight.grad.norm().item())
# %%
curve = []
for rows in torch.randperm(512).split(64):
    embeddings = [F.normalize(projector(backbone(v)), dim=1) for v in make_views(images[rows])]
    loss = sum(info_nce(z, embeddings[0], queue) for z in embeddings[1:]) / 3
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    queue = torch.cat([embeddings[0].detach(), queue])[:8192]
    curve.append(loss.item())
# %%
plt.plot(curve)
plt.xlabel("step")
plt.show()
# %%
# The loss is still falling, so run another epoch.
for rows in torch.randperm(512).split(64):
    embeddings = [F.normalize(projector(backbone(v)), dim=1) for v in make_views(images[rows])]
    loss = sum(info_nce(z, embeddings[0], queue) for z in embeddings[1:]) / 3
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    queue = torch.cat([embeddings[0].detach(), queue])[:8192]
    curve.append(loss.item())
# %%
backbone.eval()
with torch.no_grad():
    features = torch.cat([backbone(batch) for batch in images.split(128)])
# %%
probe = nn.Linear(384, 8)
probe_optimizer = torch.optim.Adam(probe.parameters(), lr=0.01)
for _ in range(60):
    probe_loss = F.cross_entropy(probe(features[:512]), labels[:512])
    probe_optimizer.zero_grad()
    probe_loss.backward()
    probe_optimizer.step()
# %%
(probe(features[512:]).argmax(1) == labels[512:]).float().mean()
