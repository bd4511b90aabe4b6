# title = "Grad-CAM with a forward hook and a backward hook, for two different images"
# needs = []
# %%
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn

%matplotlib inline
torch.manual_seed(25)
# %%
model = nn.Sequential()
model.add_module("stem", nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU()))
model.add_module("block", nn.Sequential(nn.Conv2d(8, 24, 1), nn.ReLU()))
model.add_module("pool", nn.AdaptiveAvgPool2d(8))
model.add_module("head", nn.Sequential(nn.Flatten(), nn.Linear(24 * 64, 1000)))
model.eval()
# %%
captured = {}


def keep_activation(module, args, output):
    captured["activation"] = output


def keep_gradient(module, grad_input, grad_output):
    captured["gradient"] = grad_output[0]


handles = [
    model.block.register_forward_hook(keep_activation),
    model.block.register_full_backward_hook(keep_gradient),
]
# %%
img = torch.rand(1, 3, 224, 224)
logits = model(img)
captured["activation"].shape
# %%
class_id = logits.argmax().item()
class_id
# %%
model.zero_grad()
logits[0, class_id].backward()
# %%
importance = captured["gradient"].mean((2, 3), keepdim=True)
cam = F.relu((importance * captured["activation"]).sum(1))[0]
cam = (cam / (cam.max() + 1e-12)).detach()
# %%
plt.figure(figsize=(2, 2))
plt.imshow(img[0].permute(1, 2, 0))
plt.imshow(cam, alpha=0.5, cmap="jet")
plt.axis("off")
plt.show()
# %%
img = torch.rand(1, 3, 224, 224)
logits = model(img)
captured["activation"].shape
# %%
class_id = logits.argmax().item()
class_id
# %%
model.zero_grad()
logits[0, class_id].backward()
# %%
importance = captured["gradient"].mean((2, 3), keepdim=True)
cam = F.relu((importance * captured["activation"]).sum(1))[0]
cam = (cam / (cam.max() + 1e-12)).detach()
# %%
plt.figure(figsize=(2, 2))
plt.imshow(img[0].permute(1, 2, 0))
plt.imshow(cam, alpha=0.5, cmap="jet")
plt.axis("off")
plt.show()
# %%
for handle in handles:
    handle.remove()
