# title = "Check that accumulated micro-batches equal one large batch, then train that way"
# needs = []
# %%
import torch
from torch import nn

torch.manual_seed(18)
# %%
clips = torch.randn(64, 1, 16000)
keyword = torch.randint(8, (64,))
# %%
model = nn.Sequential(
    nn.Conv1d(1, 16, 9, stride=4, padding=4),
    nn.ReLU(),
    nn.AvgPool1d(16),
    nn.Flatten(),
    nn.Linear(4000, 320),
    nn.ReLU(),
    nn.Linear(320, 8),
)
loss_fn = nn.CrossEntropyLoss()
# %%
full_loss = loss_fn(model(clips), keyword)
full_loss.backward()
reference = {name: p.grad.clone() for name, p in model.named_parameters()}
# %%
model.zero_grad()
micro = list(zip(clips.chunk(4), keyword.chunk(4), strict=True))
# %%
for xb, yb in micro[:2]:
    (loss_fn(model(xb), yb) / 4).backward()
print("half way:", model[4].weight.grad.norm().item())
# %%
for xb, yb in micro[2:]:
    (loss_fn(model(xb), yb) / 4).backward()
print("all four:", model[4].weight.grad.norm().item())
# %%
max((p.grad - reference[name]).abs().max().item() for name, p in model.named_parameters())
# %%
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-3, total_steps=6)
optimizer.zero_grad()
# %%
%%time
accumulate = 2
for epoch in range(2):
    total = torch.zeros(())
    for i, (xb, yb) in enumerate(micro, start=1):
        loss = loss_fn(model(xb), yb) / accumulate
        loss.backward()
        total += loss.detach()
        if i % accumulate == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    print(epoch, total.item())
