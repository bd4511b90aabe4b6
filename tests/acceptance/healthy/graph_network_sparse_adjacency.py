# title = "Node classification with a sparse adjacency matrix, then a mask that explains it"
# needs = []
# %%
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(105)
NODES, CLASSES = 6000, 6
# %%
# Most edges join two nodes of the same community.
community = torch.arange(NODES) % CLASSES
heads = torch.randint(NODES, (30000,))
jumps = CLASSES * torch.randint(1, 200, (30000,)) + (torch.rand(30000) < 0.2)
edges = torch.stack([heads, (heads + jumps) % NODES])
edges = torch.cat([edges, edges.flip(0), torch.arange(NODES).expand(2, -1)], 1)
features = torch.randn(NODES, 256) + 0.1 * torch.randn(CLASSES, 256)[community]
train_mask = torch.rand(NODES) < 0.1
# %%
def normalized(edges):
    scale = torch.bincount(edges[0], minlength=NODES).clamp(min=1).float().rsqrt()
    values = scale[edges[0]] * scale[edges[1]]
    return torch.sparse_coo_tensor(edges, values, (NODES, NODES), check_invariants=True).coalesce()


adjacency = normalized(edges)
adjacency
# %%
print(f"A dense matrix would take {NODES**2 * 4 / 2**20:.0f} MiB.")
torch.bincount(edges[0]).float().quantile(torch.tensor([0.1, 0.5, 0.9]))
# %%
class GCN(nn.Module):
    def __init__(self, hidden=96):
        super().__init__()
        self.first, self.second = nn.Linear(256, hidden), nn.Linear(hidden, CLASSES)

    def forward(self, x, propagate):
        x = F.dropout(propagate(self.first(x)).relu(), 0.3, self.training)
        return propagate(self.second(x))


model = GCN()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
# %%
@torch.no_grad()
def accuracy():
    model.eval()
    guesses = model(features, adjacency.matmul).argmax(1)
    return (guesses == community)[~train_mask].float().mean().item()


accuracy()
# %%
model.train()
for _ in range(10):
    optimizer.zero_grad()
    out = model(features, adjacency.matmul)
    loss = F.cross_entropy(out[train_mask], community[train_mask])
    loss.backward()
    optimizer.step()
# %%
accuracy()
# %%
# Train further, and drop a fifth of the edges at each step.
model.train()
for _ in range(8):
    thinned = normalized(edges[:, torch.rand(edges.shape[1]) > 0.2])
    optimizer.zero_grad()
    out = model(features, thinned.matmul)
    loss = F.cross_entropy(out[train_mask], community[train_mask])
    loss.backward()
    optimizer.step()
# %%
accuracy()
# %%
# As a baseline, smooth the features over zero to three hops and use the nearest class mean.
hops = [features]
for _ in range(3):
    hops.append(adjacency @ hops[-1])
# %%
for depth, smoothed in enumerate(hops):
    means = torch.stack([smoothed[train_mask & (community == c)].mean(0) for c in range(CLASSES)])
    print(depth, (torch.cdist(smoothed, means).argmin(1) == community)[~train_mask].float().mean().item())
# %%
# Freeze the network and learn which edges its answer for one node depends on.
model.eval().requires_grad_(False)
model.zero_grad()
rows, columns = adjacency.indices()
edge_logits = nn.Parameter(torch.zeros(len(rows)))
mask_optimizer = torch.optim.Adam([edge_logits], lr=0.3)


def masked_propagate(x):
    weights = adjacency.values() * edge_logits.sigmoid()
    return torch.zeros_like(x).index_add(0, rows, weights[:, None] * x[columns])
# %%
for _ in range(4):
    mask_optimizer.zero_grad()
    evidence = model(features, masked_propagate)[17].log_softmax(0)[community[17]]
    (edge_logits.sigmoid().mean() - evidence).backward()
    mask_optimizer.step()
# %%
adjacency.indices()[:, edge_logits.topk(5).indices].T.tolist()
