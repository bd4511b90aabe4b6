# title = "A two-layer network from raw tensors, with the learning rate tuned by rerunning"
# needs = []
# leaks = ["output-history"]
# %%
import torch

torch.manual_seed(1)
# %%
n, d, hidden = 512, 3072, 512
X = torch.randn(n, d)
Y = (X[:, :10] * 2).argmax(1)
X.shape, Y[:8]
# %%
W1 = (torch.randn(d, hidden) / d**0.5).requires_grad_()
b1 = torch.zeros(hidden, requires_grad=True)
W2 = (torch.randn(hidden, 10) / hidden**0.5).requires_grad_()
b2 = torch.zeros(10, requires_grad=True)
params = [W1, b1, W2, b2]
sum(p.numel() for p in params)
# %%
def net(xb):
    return (xb @ W1 + b1).clamp(min=0) @ W2 + b2


def nll(logits, yb):
    logp = logits - logits.logsumexp(1, keepdim=True)
    return -logp[range(len(yb)), yb].mean()
# %%
preds = net(X[:32])
loss = nll(preds, Y[:32])
loss  # should be near log(10)
# %%
lr = 3.0
# %%
for step in range(8):
    ix = torch.randint(n, (32,))
    preds = net(X[ix])
    loss = nll(preds, Y[ix])
    loss.backward()
    with torch.no_grad():
        for p in params:
            p -= lr * p.grad
            p.grad.zero_()
    print(step, round(loss.item(), 3))
# %%
lr = 0.05
# %%
W1 = (torch.randn(d, hidden) / d**0.5).requires_grad_()
b1 = torch.zeros(hidden, requires_grad=True)
W2 = (torch.randn(hidden, 10) / hidden**0.5).requires_grad_()
b2 = torch.zeros(10, requires_grad=True)
params = [W1, b1, W2, b2]
sum(p.numel() for p in params)
# %%
for step in range(8):
    ix = torch.randint(n, (32,))
    preds = net(X[ix])
    loss = nll(preds, Y[ix])
    loss.backward()
    with torch.no_grad():
        for p in params:
            p -= lr * p.grad
            p.grad.zero_()
    print(step, round(loss.item(), 3))
# %%
for step in range(8):
    ix = torch.randint(n, (32,))
    preds = net(X[ix])
    loss = nll(preds, Y[ix])
    loss.backward()
    with torch.no_grad():
        for p in params:
            p -= lr * p.grad
            p.grad.zero_()
    print(step, round(loss.item(), 3))
# %%
(net(X[:128]).argmax(1) == Y[:128]).float().mean()
