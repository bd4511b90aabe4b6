# title = "Gaussian process regression from the kernel matrix up"
# needs = ["matplotlib"]
# %%
import math

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

torch.manual_seed(108)
rng = np.random.default_rng(108)
# %%
days = np.sort(rng.uniform(0, 20, 560))
readings = np.sin(days) + 0.3 * np.cos(3.1 * days) + rng.normal(0, 0.2, len(days))
x_train, y_train = torch.from_numpy(days), torch.from_numpy(readings)
x_grid = torch.linspace(-2, 24, 700, dtype=torch.float64)
# %%
def rbf(distance):
    return torch.exp(-0.5 * distance**2)


def matern(distance):
    return (1 + math.sqrt(3) * distance) * torch.exp(-math.sqrt(3) * distance)


class GP(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        # These are the logarithms of the length scale, the signal variance and the noise variance.
        self.logs = nn.Parameter(torch.tensor([0.0, 0.0, -2.0], dtype=torch.float64))
        self.factor = None

    def kernel(self, a, b):
        return self.logs[1].exp() * self.shape((a[:, None] - b).abs() / self.logs[0].exp())

    def covariance(self):
        return self.kernel(x_train, x_train) + self.logs[2].exp() * torch.eye(len(x_train))

    @torch.no_grad()
    def condition(self):
        self.factor = torch.linalg.cholesky(self.covariance())

    @torch.no_grad()
    def predict(self, x):
        cross = torch.linalg.solve_triangular(self.factor, self.kernel(x_train, x), upper=False)
        white = torch.linalg.solve_triangular(self.factor, y_train[:, None], upper=False)
        return (cross.T @ white).squeeze(1), self.kernel(x, x) - cross.T @ cross
# %%
gp = GP(rbf)
K = gp.covariance()
K.shape, K.requires_grad
# %%
plt.imshow(K.detach())
plt.show()
# %%
L = torch.linalg.cholesky(K)
alpha = torch.cholesky_solve(y_train[:, None], L).squeeze(1)
# %%
nll = 0.5 * y_train @ alpha + L.diagonal().log().sum() + len(y_train) / 2 * math.log(2 * math.pi)
nll
# %%
nll.backward()
gp.logs.grad
# %%
def fit(process, steps=7):
    optimizer = torch.optim.Adam(process.parameters(), lr=0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        factor = torch.linalg.cholesky(process.covariance())
        prior = torch.distributions.MultivariateNormal(torch.zeros_like(y_train), scale_tril=factor)
        loss = -prior.log_prob(y_train)
        loss.backward()
        optimizer.step()
    process.condition()
    return loss.item()
# %%
fit(gp)
# %%
mean, covariance = gp.predict(x_grid)
spread = 2 * covariance.diagonal().clamp(min=0).sqrt()
plt.plot(days, readings, ".", x_grid, mean)
plt.fill_between(x_grid, mean - spread, mean + spread, alpha=0.3)
plt.show()
# %%
# A periodogram gives a second opinion on the length scale.
power = np.abs(np.fft.rfft(np.interp(np.linspace(0, 20, 512), days, readings))) ** 2
20 / (np.argsort(power[1:])[-2:] + 1)
# %%
processes = {"rbf": gp, "matern": GP(matern)}
{name: fit(process) for name, process in processes.items()}
# %%
posteriors = {name: process.predict(x_grid) for name, process in processes.items()}
# %%
for name, (mean, covariance) in posteriors.items():
    root = torch.linalg.cholesky(covariance + 1e-6 * torch.eye(len(x_grid)))
    plt.plot(x_grid, mean + root @ torch.randn_like(mean), label=name)
plt.legend()
plt.show()
# %%
# The factor from the first steps shows how much the fit has changed the determinant.
print(2 * L.diagonal().log().sum().item(), 2 * gp.factor.diagonal().log().sum().item())
