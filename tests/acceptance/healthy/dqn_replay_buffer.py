# title = "Deep Q-learning with a bounded replay buffer and a target network"
# needs = []
# %%
import random
from collections import deque, namedtuple

import torch
import torch.nn.functional as F
from torch import nn

random.seed(22)
torch.manual_seed(22)
# %%
Transition = namedtuple("Transition", "state action reward next_state")
memory = deque(maxlen=300)


def env_step(state, action):
    reward = float(state[0, 0, action] > 0.5)
    return torch.cat([state[1:], torch.rand(1, 64, 64)]), reward
# %%
def q_network():
    return nn.Sequential(nn.AvgPool2d(2), nn.Flatten(), nn.Linear(4096, 256), nn.ReLU(), nn.Linear(256, 4))


online, target = q_network(), q_network()
target.load_state_dict(online.state_dict())
target.eval()
optimizer = torch.optim.RMSprop(online.parameters(), lr=1e-4)
# %%
def choose(state, epsilon):
    if random.random() < epsilon:
        return random.randrange(4)
    with torch.no_grad():
        return online(state[None]).argmax().item()


state, epsilon, losses = torch.rand(4, 64, 64), 1.0, []
# %%
for _ in range(120):
    action = choose(state, epsilon)
    next_state, reward = env_step(state, action)
    memory.append(Transition(state, action, reward, next_state))
    state = next_state
epsilon *= 0.8
len(memory)
# %%
for _ in range(3):
    batch = Transition(*zip(*random.sample(memory, 32), strict=True))
    states, next_states = torch.stack(batch.state), torch.stack(batch.next_state)
    q = online(states).gather(1, torch.tensor(batch.action)[:, None]).squeeze(1)
    expected = torch.tensor(batch.reward) + 0.99 * target(next_states).max(1).values.detach()
    loss = F.smooth_l1_loss(q, expected)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
target.load_state_dict(online.state_dict())
# %%
for _ in range(120):
    action = choose(state, epsilon)
    next_state, reward = env_step(state, action)
    memory.append(Transition(state, action, reward, next_state))
    state = next_state
epsilon *= 0.8
len(memory)
# %%
for _ in range(3):
    batch = Transition(*zip(*random.sample(memory, 32), strict=True))
    states, next_states = torch.stack(batch.state), torch.stack(batch.next_state)
    q = online(states).gather(1, torch.tensor(batch.action)[:, None]).squeeze(1)
    expected = torch.tensor(batch.reward) + 0.99 * target(next_states).max(1).values.detach()
    loss = F.smooth_l1_loss(q, expected)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
target.load_state_dict(online.state_dict())
# %%
for _ in range(120):
    action = choose(state, epsilon)
    next_state, reward = env_step(state, action)
    memory.append(Transition(state, action, reward, next_state))
    state = next_state
epsilon *= 0.8
len(memory)
# %%
for _ in range(3):
    batch = Transition(*zip(*random.sample(memory, 32), strict=True))
    states, next_states = torch.stack(batch.state), torch.stack(batch.next_state)
    q = online(states).gather(1, torch.tensor(batch.action)[:, None]).squeeze(1)
    expected = torch.tensor(batch.reward) + 0.99 * target(next_states).max(1).values.detach()
    loss = F.smooth_l1_loss(q, expected)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
target.load_state_dict(online.state_dict())
# %%
print([round(value, 3) for value in losses])
online(state[None])
