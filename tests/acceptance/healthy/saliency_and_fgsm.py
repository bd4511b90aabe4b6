# title = "A saliency map and a fast gradient sign attack on a model in eval mode"
# needs = ["torchvision"]
# %%
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torchvision.models import squeezenet1_1

%matplotlib inline
torch.manual_seed(23)
# %%
model = squeezenet1_1(weights=None)
model.eval();
# %%
image = torch.rand(1, 3, 160, 160)
image.requires_grad_()
scores = model(image)
# %%
label = scores.argmax(1)
scores.softmax(1).topk(3)
# %%
print("explaining class", label.item())
# %%
scores[0, label.item()].backward()
saliency = image.grad.abs().amax(1)[0]
# %%
plt.figure(figsize=(2, 2))
plt.imshow(saliency, cmap="hot")
plt.axis("off")
plt.show()
# %%
image.grad = None
loss = F.cross_entropy(model(image), label)
loss
# %%
(direction,) = torch.autograd.grad(loss, image)
direction = direction.sign()
# %%
confidence = {}
for eps in (0.01, 0.05, 0.2):
    adversarial = (image + eps * direction).clamp(0, 1)
    output = model(adversarial)
    confidence[eps] = output.softmax(1)[0, label].item()
# %%
confidence
# %%
print("fooled:", (output.argmax(1) != label).item())
print("largest change:", (adversarial - image).abs().max().item())
