# title = "A variational autoencoder, its two loss terms and a walk in latent space"
# needs = []
# %%
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(9)
data = (torch.rand(768, 96 * 96) > 0.7).float()
# %%
class VAE(nn.Module):
    def __init__(self, pixels=96 * 96, hidden=96, z=16):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(pixels, hidden), nn.ReLU(), nn.Linear(hidden, 2 * z))
        self.decoder = nn.Sequential(nn.Linear(z, hidden), nn.ReLU(), nn.Linear(hidden, pixels))

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)
        self.kl = 0.5 * (mu**2 + logvar.exp() - 1 - logvar).sum(1).mean()
        z = mu + torch.randn_like(mu) * (logvar / 2).exp()
        return self.decoder(z), mu
# %%
vae = VAE()
opt = torch.optim.Adam(vae.parameters(), lr=1e-3)
# %%
x = data[:128]
recon, mu = vae(x)
recon.shape, mu.shape
# %%
rec_loss = F.binary_cross_entropy_with_logits(recon, x, reduction="sum") / len(x)
print(f"reconstruction {rec_loss.item():.1f}, KL {vae.kl.item():.3f}")
# %%
beta = 0.5  # weight of the KL term
# %%
for x in data[:512].split(128):
    recon, mu = vae(x)
    rec_loss = F.binary_cross_entropy_with_logits(recon, x, reduction="sum") / len(x)
    loss = rec_loss + beta * vae.kl
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(round(loss.item(), 1))
# %%
vae.eval()
recon, mu = vae(data[-128:])
((recon > 0) == data[-128:].bool()).float().mean()
# %%
path = torch.stack([torch.lerp(mu[0], mu[1], t) for t in torch.linspace(0, 1, 8)])
frames = vae.decoder(path).sigmoid().view(8, 96, 96).detach().numpy()
frames.mean(axis=(1, 2))
# %%
with torch.no_grad():
    dreamed = vae.decoder(torch.randn(128, 16)).sigmoid()
dreamed.std()
