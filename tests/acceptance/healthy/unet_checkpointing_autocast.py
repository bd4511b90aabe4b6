# title = "A U-Net trained with activation checkpointing and autocast"
# needs = ["matplotlib"]
# %%
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(106)
# %%
def draw_discs(count, size=48):
    ys, xs = torch.meshgrid(torch.arange(size), torch.arange(size), indexing="ij")
    cy, cx = (size * torch.rand(2, count, 1, 1, 1)).unbind()
    masks = ((ys - cy).hypot(xs - cx) < size / 4).float()
    return masks + 0.7 * torch.randn(count, 3, size, size), masks


scans, masks = draw_discs(256)
# %%
def block(channels_in, channels_out):
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1), nn.GroupNorm(4, channels_out), nn.SiLU(),
        nn.Conv2d(channels_out, channels_out, 3, padding=1), nn.GroupNorm(4, channels_out), nn.SiLU(),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 32)])
        self.bottom = block(32, 128)
        self.up = nn.ModuleList([block(160, 32), block(48, 16), block(24, 8)])
        self.head = nn.Conv2d(8, 1, 1)
        self.recompute = False

    def run(self, stage, x):
        return checkpoint(stage, x, use_reentrant=False) if self.recompute and self.training else stage(x)

    def forward(self, x):
        skips = []
        for stage in self.down:
            skips.append(self.run(stage, x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.run(self.bottom, x)
        for stage in self.up:
            x = self.run(stage, torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)
# %%
unet = UNet()
sum(p.numel() for p in unet.parameters())
# %%
def segmentation_loss(logits, target):
    probs = logits.float().sigmoid()
    dice = 1 - 2 * (probs * target).sum() / (probs.sum() + target.sum() + 1)
    return dice + F.binary_cross_entropy_with_logits(logits.float(), target)


def saved_mib():
    sizes = []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        unet(scans[:8])
    return sum(sizes) / 2**20
# %%
saved_mib()
# %%
unet.recompute = True
saved_mib()
# %%
# Recomputing the activations must not change the gradients.
gradients = {}
for unet.recompute in (False, True):
    loss = segmentation_loss(unet(scans[:4]), masks[:4])
    gradients[unet.recompute] = torch.autograd.grad(loss, list(unet.parameters()))
max((a - b).abs().max().item() for a, b in zip(gradients[False], gradients[True], strict=True))
# %%
optimizer = torch.optim.AdamW(unet.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
# %%
with torch.autocast("cpu", dtype=torch.bfloat16):
    logits = unet(scans[:4])
    loss = segmentation_loss(logits, masks[:4])
logits.dtype, loss.dtype
# %%
{dtype: torch.finfo(dtype).eps for dtype in (torch.float32, torch.float16, torch.bfloat16)}
# %%
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()
optimizer.zero_grad()
# %%
for rows in torch.randperm(224)[:16].split(4):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits = unet(scans[rows])
        loss = segmentation_loss(logits, masks[rows])
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(f"{loss.item():.3f}")
# %%
unet.eval()
with torch.no_grad():
    predicted = (unet(scans[224:]) + unet(scans[224:].flip(3)).flip(3)) > 0
((predicted & masks[224:].bool()).sum() / (predicted | masks[224:].bool()).sum()).item()
# %%
fig, axes = plt.subplots(1, 3, figsize=(6, 2))
for ax, picture in zip(axes, (scans[224, 0], masks[224, 0], predicted[0, 0]), strict=True):
    ax.imshow(picture)
plt.show()
