# title = "A physics-informed network for Burgers' equation, with Adam and then L-BFGS"
# needs = ["matplotlib"]
# %%
import math

import matplotlib.pyplot as plt
import torch
from torch import nn

torch.manual_seed(102)
VISCOSITY = 0.01 / math.pi
# %%
def sample_interior(count):
    return (2 * torch.rand(count, 1) - 1).requires_grad_(), torch.rand(count, 1).requires_grad_()


x, t = sample_interior(1500)
x_start = torch.linspace(-1, 1, 200)[:, None]
u_start = -torch.sin(math.pi * x_start)
# %%
class Solution(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.Tanh(),
            nn.Linear(width, width), nn.Tanh(),
            nn.Linear(width, width), nn.Tanh(),
            nn.Linear(width, 1),
        )

    def forward(self, x, t):
        # The factor in front makes the solution vanish at both walls.
        return (1 - x**2) * self.layers(torch.cat([x, t], 1))


net = Solution()
net
# %%
def derivative(output, variable):
    return torch.autograd.grad(output.sum(), variable, create_graph=True)[0]
# %%
# Build the residual once by hand, one derivative at a time.
u = net(x, t)
u_t, u_x = derivative(u, t), derivative(u, x)
u_x.grad_fn is not None
# %%
u_xx = derivative(u_x, x)
u_xx.abs().max().item()
# %%
# As a check on the helper, the second derivative of a sine is its negative.
angle = torch.linspace(0, 3, 7, requires_grad=True)
torch.allclose(derivative(derivative(angle.sin(), angle), angle), -angle.sin())
# %%
(u_t + u * u_x - VISCOSITY * u_xx).square().mean().backward()
print([round(p.grad.norm().item(), 4) for p in net.parameters()])
del u, u_t, u_x, u_xx
# %%
def residual(x, t):
    u = net(x, t)
    u_x = derivative(u, x)
    return derivative(u, t) + u * u_x - VISCOSITY * derivative(u_x, x)


def total_loss():
    start_error = net(x_start, torch.zeros_like(x_start)) - u_start
    return residual(x, t).square().mean() + 10 * start_error.square().mean()
# %%
optimizer = torch.optim.Adam(net.parameters(), lr=3e-3)
history = []
for _ in range(25):
    optimizer.zero_grad()
    loss = total_loss()
    loss.backward()
    optimizer.step()
    history.append(loss.item())
# %%
optimizer = torch.optim.LBFGS(net.parameters(), max_iter=18, history_size=50, line_search_fn="strong_wolfe")


def closure():
    optimizer.zero_grad()
    value = total_loss()
    value.backward()
    history.append(value.item())
    return value
# %%
optimizer.step(closure)
# %%
plt.semilogy(history)
plt.show()
# %%
optimizer.step(closure)
# %%
# Find where the equation is satisfied worst. This needs gradients, so no_grad cannot be used.
x_test, t_test = sample_interior(4000)
errors = residual(x_test, t_test).detach().abs().squeeze(1)
worst = errors.topk(100).indices
print(x_test[worst].mean().item(), t_test[worst].mean().item())
# %%
grid_x, grid_t = torch.meshgrid(torch.linspace(-1, 1, 200), torch.linspace(0, 1, 100), indexing="ij")
with torch.no_grad():
    field = net(grid_x.reshape(-1, 1), grid_t.reshape(-1, 1)).view(200, 100)
plt.pcolormesh(grid_t, grid_x, field, cmap="coolwarm")
plt.show()
