# title = "A fully connected GAN: one round by hand, then the loop"
# needs = []
# %%
import matplotlib.pyplot as plt
import torch
from torch import nn

%matplotlib inline
torch.manual_seed(8)
# %%
faces = torch.rand(512, 64 * 64) * 2 - 1
latent, bs = 64, 32
fixed_noise = torch.randn(16, latent)
# %%
G = nn.Sequential(nn.Linear(latent, 256), nn.ReLU(), nn.Linear(256, 4096), nn.Tanh())
D = nn.Sequential(nn.Linear(4096, 256), nn.LeakyReLU(0.2), nn.Linear(256, 1))
# %%
opt_g = torch.optim.Adam(G.parameters(), lr=2e-4, betas=(0.5, 0.999))
opt_d = torch.optim.Adam(D.parameters(), lr=2e-4, betas=(0.5, 0.999))
bce = nn.BCEWithLogitsLoss()
ones, zeros = torch.ones(bs, 1), torch.zeros(bs, 1)
# %%
fake = G(torch.randn(bs, latent))
fake.shape
# %%
# The discriminator's turn. detach() keeps this loss away from the generator.
d_loss = bce(D(faces[:bs]), ones) + bce(D(fake.detach()), zeros)
d_loss.backward()
opt_d.step()
# %%
# The generator's turn, on the same fakes.
g_loss = bce(D(fake), ones)
g_loss.backward()
opt_g.step()
# %%
curves, snapshots = {"D": [], "G": []}, []
# %%
for real in faces[:96].split(bs):
    fake = G(torch.randn(bs, latent))
    opt_d.zero_grad()
    d_loss = bce(D(real), ones) + bce(D(fake.detach()), zeros)
    d_loss.backward()
    opt_d.step()
    opt_g.zero_grad()
    g_loss = bce(D(fake), ones)
    g_loss.backward()
    opt_g.step()
    curves["D"].append(d_loss.item())
    curves["G"].append(g_loss.item())
with torch.no_grad():
    snapshots.append(G(fixed_noise).view(-1, 64, 64))
# %%
for real in faces[:96].split(bs):
    fake = G(torch.randn(bs, latent))
    opt_d.zero_grad()
    d_loss = bce(D(real), ones) + bce(D(fake.detach()), zeros)
    d_loss.backward()
    opt_d.step()
    opt_g.zero_grad()
    g_loss = bce(D(fake), ones)
    g_loss.backward()
    opt_g.step()
    curves["D"].append(d_loss.item())
    curves["G"].append(g_loss.item())
with torch.no_grad():
    snapshots.append(G(fixed_noise).view(-1, 64, 64))
# %%
for real in faces[:96].split(bs):
    fake = G(torch.randn(bs, latent))
    opt_d.zero_grad()
    d_loss = bce(D(real), ones) + bce(D(fake.detach()), zeros)
    d_loss.backward()
    opt_d.step()
    opt_g.zero_grad()
    g_loss = bce(D(fake), ones)
    g_loss.backward()
    opt_g.step()
    curves["D"].append(d_loss.item())
    curves["G"].append(g_loss.item())
with torch.no_grad():
    snapshots.append(G(fixed_noise).view(-1, 64, 64))
# %%
G.eval()
samples = G(torch.randn(bs, latent)).view(-1, 64, 64)
# %%
fig, (left, right) = plt.subplots(1, 2, figsize=(6, 2))
left.imshow(torch.cat([s[0] for s in snapshots] + [samples[0].detach()], dim=1), cmap="gray")
right.plot(curves["D"])
right.plot(curves["G"])
plt.show()
