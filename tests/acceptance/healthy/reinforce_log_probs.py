# title = "REINFORCE from pixels, with log-probabilities that wait for the end of the episode"
# needs = []
# %%
import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(21)
# %%
class Corridor:
    """Sixteen agents at once; each is paid for stepping towards the brighter half of its screen."""

    def reset(self):
        self.screen = torch.rand(16, 1, 80, 80)
        return self.screen

    def step(self, action):
        brighter = self.screen[..., 40:].mean((1, 2, 3)) > self.screen[..., :40].mean((1, 2, 3))
        return self.reset(), (action == brighter).float()


env = Corridor()
# %%
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(6400, 200), nn.ReLU(), nn.Linear(200, 2))
        self.log_probs, self.rewards = [], []

    def act(self, obs):
        dist = Categorical(logits=self.layers(obs))
        action = dist.sample()
        self.log_probs.append(dist.log_prob(action))
        return action


policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)
# %%
obs = env.reset()
for _ in range(16):
    obs, reward = env.step(policy.act(obs))
    policy.rewards.append(reward)
len(policy.log_probs)
# %%
print("mean reward", torch.stack(policy.rewards).mean().item())
policy.log_probs[0][:4]
# %%
gamma = 0.95
# %%
returns, future = [], 0
for reward in reversed(policy.rewards):
    future = reward + gamma * future
    returns.insert(0, future)
returns = torch.stack(returns)
returns = (returns - returns.mean()) / (returns.std() + 1e-8)
# %%
policy_loss = -(torch.stack(policy.log_probs) * returns).mean()
optimizer.zero_grad()
policy_loss.backward()
optimizer.step()
policy.log_probs.clear()
policy.rewards.clear()
# %%
obs = env.reset()
for _ in range(16):
    obs, reward = env.step(policy.act(obs))
    policy.rewards.append(reward)
len(policy.log_probs)
# %%
# Two episodes per update give a steadier gradient, so play one more first.
print(len(policy.rewards), "steps so far")
# %%
obs = env.reset()
for _ in range(16):
    obs, reward = env.step(policy.act(obs))
    policy.rewards.append(reward)
len(policy.log_probs)
# %%
returns, future = [], 0
for reward in reversed(policy.rewards):
    future = reward + gamma * future
    returns.insert(0, future)
returns = torch.stack(returns)
returns = (returns - returns.mean()) / (returns.std() + 1e-8)
# %%
policy_loss = -(torch.stack(policy.log_probs) * returns).mean()
optimizer.zero_grad()
policy_loss.backward()
optimizer.step()
policy.log_probs.clear()
policy.rewards.clear()
# %%
policy.eval()
policy.layers(env.reset()).softmax(1).mean(0)
