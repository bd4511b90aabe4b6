# title = "A shared encoder trained with a triplet loss, then used for retrieval"
# needs = []
# %%
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(19)
# %%
people = torch.randn(40, 1, 1, 64, 64)
photos = people + 0.5 * torch.randn(40, 8, 1, 64, 64)


def triplets(n=32):
    who = torch.randint(40, (n,))
    other = (who + torch.randint(1, 40, (n,))) % 40
    return photos[who, 0], photos[who, 1], photos[other, 2]
# %%
encoder = nn.Sequential(
    nn.Conv2d(1, 16, 4, stride=2, padding=1),
    nn.PReLU(),
    nn.AvgPool2d(2),
    nn.Flatten(),
    nn.Linear(4096, 256),
)
optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-4)
# %%
anchor, positive, negative = triplets()
za = encoder(anchor)
# %%
zp = encoder(positive)
zn = encoder(negative)
# %% [raises]
d_pos, d_neg = F.pairwise_distance(za, zp), F.pairwise_distance(za, z_n)
d_pos.mean(), d_neg.mean()
# %%
d_pos, d_neg = F.pairwise_distance(za, zp), F.pairwise_distance(za, zn)
d_pos.mean(), d_neg.mean()
# %%
margin = 3.0
loss = F.relu(d_pos - d_neg + margin).mean()
criterion = nn.TripletMarginLoss(margin)
torch.isclose(loss, criterion(za, zp, zn))
# %%
loss.backward()
optimizer.step()
# %%
for _ in range(3):
    optimizer.zero_grad()
    loss = criterion(*map(encoder, triplets()))
    loss.backward()
    optimizer.step()
encoder.eval();
# %%
gallery = []
with torch.no_grad():
    for shot in range(3, 7):
        gallery.append(encoder(photos[:, shot]))
gallery = torch.cat(gallery)
# %%
queries = encoder(photos[:, 7])
distances = torch.cdist(queries, gallery)
# %%
(distances.argmin(1) % 40 == torch.arange(40)).float().mean()
