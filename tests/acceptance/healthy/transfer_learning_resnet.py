# title = "Freeze a ResNet, replace its head, then unfreeze the last stage"
# needs = ["torchvision"]
# leaks = ["output-history"]
# %%
import torch
from torch import nn
from torchvision import models
from torchvision.transforms import v2

torch.manual_seed(5)
# %%
photos = torch.randint(256, (96, 3, 128, 128), dtype=torch.uint8)
is_moth = torch.randint(2, (96,))
prepare = v2.Compose([v2.RandomCrop(32), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)])
# %%
model = models.resnet18(weights=None)  # stands in for pretrained weights
model.fc
# %%
for param in model.parameters():
    param.requires_grad = False
# %%
model.fc = nn.Linear(model.fc.in_features, 2)
optimizer = torch.optim.Adam(model.fc.parameters(), lr=1e-3)
[name for name, p in model.named_parameters() if p.requires_grad]
# %%
model.train()
for start in (0, 4):
    inputs, labels = prepare(photos[start : start + 4]), is_moth[start : start + 4]
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    print(f"loss {loss:.3f}")
model.eval();
# %%
model.layer4.requires_grad_(True)
sum(p.numel() for p in model.parameters() if p.requires_grad)
# %%
optimizer = torch.optim.SGD(
    [{"params": model.layer4.parameters(), "lr": 1e-4}, {"params": model.fc.parameters()}],
    lr=1e-2,
    momentum=0.9,
)
# %%
model.train()
for start in (0, 4):
    inputs, labels = prepare(photos[start : start + 4]), is_moth[start : start + 4]
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    print(f"loss {loss:.3f}")
model.eval();
# %%
logits = model(prepare(photos[-4:]))
logits.softmax(1)
# %%
for row in logits.argmax(1):
    print(["butterfly", "moth"][row])
