# title = "Optimise an image to match the content of one picture and the style of another"
# needs = []
# %%
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(24)
# %%
content_img, style_img = torch.rand(1, 3, 320, 320), torch.rand(1, 3, 320, 320) ** 3
# %%
features = nn.Sequential(
    nn.Conv2d(3, 12, 3, padding=1),
    nn.ReLU(),
    nn.AvgPool2d(4),
    nn.Conv2d(12, 24, 3, padding=1),
    nn.ReLU(),
).eval()
features.requires_grad_(False)
# %%
def extract(x):
    maps = []
    for layer in features:
        x = layer(x)
        if isinstance(layer, nn.ReLU):
            maps.append(x)
    return maps


def gram(fmap):
    flat = fmap.flatten(2)[0]
    return flat @ flat.T / flat.shape[1]
# %%
content_maps = extract(content_img)
style_grams = [gram(m) for m in extract(style_img)]
[m.shape for m in content_maps]
# %%
style_weight = 10
# %%
canvas = content_img.clone().requires_grad_()
# %%
optimizer = torch.optim.Adam([canvas], lr=0.03)
# %%
for step in range(3):
    maps = extract(canvas)
    content_loss = F.mse_loss(maps[-1], content_maps[-1])
    style_loss = sum(F.mse_loss(gram(m), g) for m, g in zip(maps, style_grams, strict=True))
    total = content_loss + style_weight * style_loss
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
    print(step, f"{content_loss.item():.2e} {style_loss.item():.2e}")
# %%
style_weight = 1000
# %%
canvas = content_img.clone().requires_grad_()
# %%
optimizer = torch.optim.Adam([canvas], lr=0.03)
# %%
for step in range(3):
    maps = extract(canvas)
    content_loss = F.mse_loss(maps[-1], content_maps[-1])
    style_loss = sum(F.mse_loss(gram(m), g) for m, g in zip(maps, style_grams, strict=True))
    total = content_loss + style_weight * style_loss
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
    print(step, f"{content_loss.item():.2e} {style_loss.item():.2e}")
# %%
# Polish with a second-order method, which needs a closure.
optimizer = torch.optim.LBFGS([canvas], max_iter=3, history_size=3)


def closure():
    optimizer.zero_grad()
    value = style_weight * F.mse_loss(gram(extract(canvas)[0]), style_grams[0])
    value.backward()
    return value


optimizer.step(closure)
# %%
result = canvas.detach().clamp(0, 1)[0].permute(1, 2, 0).numpy()
result.shape
