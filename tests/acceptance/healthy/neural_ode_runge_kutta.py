# title = "A neural ODE, differentiated through a Runge-Kutta solver"
# needs = ["matplotlib"]
# %%
import matplotlib.pyplot as plt
import torch
from torch import nn

torch.manual_seed(103)
DT = 0.1
# %%
def euler(f, y):
    return y + DT * f(y)


def rk4(f, y):
    k1 = f(y)
    k2 = f(y + DT / 2 * k1)
    k3 = f(y + DT / 2 * k2)
    k4 = f(y + DT * k3)
    return y + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def solve(f, y, steps, method=rk4):
    path = [y]
    for _ in range(steps):
        path.append(method(f, path[-1]))
    return torch.stack(path)
# %%
def pendulum(y):
    angle, speed = y.unbind(-1)
    return torch.stack([speed, -angle.sin() - 0.2 * speed], -1)


truth = solve(pendulum, torch.randn(6000, 2), 100)
truth.shape
# %%
plt.plot(truth[:, :6, 0], truth[:, :6, 1])
plt.show()
# %%
def make_field(width):
    return nn.Sequential(
        nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    )


def fit(steps, horizon):
    losses = []
    for _ in range(steps):
        start = torch.randint(100 - horizon, ()).item()
        target = truth[start : start + horizon + 1, torch.randint(5000, (96,))]
        loss = (solve(field, target[0], horizon) - target).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
# %%
field = make_field(640)
optimizer = torch.optim.Adam(field.parameters(), lr=1e-3)
# %%
fit(3, horizon=4)
# %%
# That was slow for a system with two variables, so start again with a narrower field.
field = make_field(160)
optimizer = torch.optim.Adam(field.parameters(), lr=3e-3)
# %%
curves = {horizon: fit(8, horizon) for horizon in (4, 8, 12)}
# %%
# Unroll a long trajectory in the open to see how the gradient travels back in time.
states = [truth[0, :128].clone().requires_grad_()]
for _ in range(20):
    states.append(rk4(field, states[-1]))
    states[-1].retain_grad()
# %%
# Meanwhile, compare the two solvers on plain exponential decay.
for method in (euler, rk4):
    end = solve(torch.neg, torch.ones(1), 10, method)[-1]
    print(method.__name__, (end - torch.tensor(-1.0).exp()).item())
# %%
# Continue the same trajectory for ten more steps.
for _ in range(10):
    states.append(rk4(field, states[-1]))
    states[-1].retain_grad()
# %%
final_error = (states[-1] - truth[30, :128]).square().mean()
final_error.backward()
plt.plot([state.grad.norm().item() for state in states])
plt.show()
# %%
curves[16] = fit(6, 16)
# %%
with torch.no_grad():
    forecast = solve(field, truth[0, 5000:5200], 100)
(forecast - truth[:, 5000:5200]).abs().mean(dim=(1, 2))[::20]
