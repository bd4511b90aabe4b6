# title = "Matrix factorisation with sparse embeddings and two optimizers, then nearest neighbours"
# needs = []
# %%
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(30)
# %%
n_users, n_films = 30_000, 20_000
users, films = torch.randint(n_users, (400_000,)), torch.randint(n_films, (400_000,))
stars = ((users + films) % 5 + 1).float()
# %%
class Recommender(nn.Module):
    def __init__(self, size=64):
        super().__init__()
        self.user = nn.Embedding(n_users, size, sparse=True)
        self.film = nn.Embedding(n_films, size, sparse=True)
        self.head = nn.Linear(size, 1)

    def forward(self, u, f):
        return self.head(self.user(u) * self.film(f)).squeeze(1) + 3


model = Recommender()
# %%
# Start the film vectors from ones that were learned elsewhere.
pretrained = torch.randn(n_films, 64) * 0.1
model.film.weight.data.copy_(pretrained)
# %%
sparse_opt = torch.optim.SparseAdam([model.user.weight, model.film.weight], lr=0.01)
dense_opt = torch.optim.Adam(model.head.parameters(), lr=0.01)
# %%
for rows in torch.randperm(len(stars))[:20_000].split(4000):
    loss = F.mse_loss(model(users[rows], films[rows]), stars[rows])
    sparse_opt.zero_grad()
    dense_opt.zero_grad()
    loss.backward()
    sparse_opt.step()
    dense_opt.step()
model.eval()
loss.item()
# %%
vectors = model.film.weight
print("moved by", (vectors - pretrained).norm(dim=1).mean().item())
unit = F.normalize(vectors, dim=1)
# %%
def similar(film, k=5):
    return (unit @ unit[film]).topk(k + 1).indices[1:].tolist()
# %% [raises]
simlar(7)
# %%
similar(7)
# %%
everything = torch.arange(n_films)
predicted = model(torch.full_like(everything, 12), everything)
predicted.topk(5)
# %%
coords = torch.pca_lowrank(vectors.detach(), q=2)[0]
coords[similar(7)]
