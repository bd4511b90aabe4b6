# title = "LoRA by hand on 8-bit weights, with a custom autograd Function and two adapters"
# needs = []
# %%
import io

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(109)
# %%
# This network stands in for a pretrained one.
model = nn.Sequential(nn.Linear(512, 1536), nn.GELU(), nn.Linear(1536, 1536), nn.GELU(), nn.Linear(1536, 10))
model.requires_grad_(False)
inputs = torch.randn(2048, 512)
tasks = {"first": inputs[:, :10].argmax(1), "second": inputs[:, -10:].argmin(1)}
reference = model(inputs[:64])
# %%
class Int8Linear(torch.autograd.Function):
    """Multiply by an 8-bit matrix, without saving a float copy of it for the backward pass."""

    @staticmethod
    def forward(ctx, x, codes, scale):
        ctx.save_for_backward(codes, scale)
        return x @ (codes * scale).T

    @staticmethod
    def backward(ctx, grad):
        codes, scale = ctx.saved_tensors
        return grad @ (codes * scale), None, None


def quantize(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scale).round().to(torch.int8), scale
# %%
point = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
torch.autograd.gradcheck(Int8Linear.apply, (point, *quantize(torch.randn(4, 5, dtype=torch.float64))))
# %%
class LoRALinear(nn.Module):
    def __init__(self, linear, rank=16):
        super().__init__()
        codes, scale = quantize(linear.weight)
        self.register_buffer("codes", codes)
        self.register_buffer("scale", scale)
        self.bias = linear.bias
        self.down = nn.Parameter(torch.randn(rank, linear.in_features) / linear.in_features**0.5)
        self.up = nn.Parameter(torch.zeros(linear.out_features, rank))

    def forward(self, x):
        return Int8Linear.apply(x, self.codes, self.scale) + self.bias + x @ self.down.T @ self.up.T
# %%
for index in (0, 2, 4):
    model[index] = LoRALinear(model[index])
(model(inputs[:64]) - reference).abs().max().item()
# %%
def adapter_state():
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def use(name):
    model.load_state_dict(adapters[name], strict=False)


adapters = {"blank": adapter_state()}
sum(value.numel() for value in adapters["blank"].values())
# %%
task = "first"
# %%
use("blank")
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
for rows in torch.randperm(1792).split(128):
    loss = F.cross_entropy(model(inputs[rows]), tasks[task][rows])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
adapters[task] = adapter_state()
loss
# %%
for rank in (4, 16, 64):
    print(f"Rank {rank} trains {2 * rank / 1536:.1%} as many weights as the middle layer has.")
# %%
task = "second"
# %%
use("blank")
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
for rows in torch.randperm(1792).split(128):
    loss = F.cross_entropy(model(inputs[rows]), tasks[task][rows])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
adapters[task] = adapter_state()
loss
# %%
for name in adapters:
    use(name)
    with torch.no_grad():
        guesses = model(inputs[1792:]).argmax(1)
    print(name, {key: (guesses == labels[1792:]).float().mean().item() for key, labels in tasks.items()})
# %%
@torch.no_grad()
def merged(layer):
    if not isinstance(layer, LoRALinear):
        return layer
    linear = nn.Linear(*layer.codes.shape[::-1])
    linear.weight.copy_(layer.codes * layer.scale + layer.up @ layer.down)
    linear.bias.copy_(layer.bias)
    return linear


use("first")
deployed = nn.Sequential(*map(merged, model)).eval()
# %%
torch.allclose(deployed(inputs[:8]), model(inputs[:8]), atol=1e-3)
# %%
for name, state in (("adapter", adapters["first"]), ("merged", deployed.state_dict())):
    with io.BytesIO() as file:
        torch.save(state, file)
        print(name, f"{file.tell() / 2**20:.1f} MiB")
