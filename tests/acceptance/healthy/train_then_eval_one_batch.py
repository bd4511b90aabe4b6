# title = "Train a classifier, end in eval mode, look at one batch and train some more"
# needs = []
# %%
import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

%matplotlib inline
torch.manual_seed(2)
device = "cuda" if torch.cuda.is_available() else "cpu"
# %%
pixels = torch.rand(160, 3, 64, 64)
targets = torch.randint(4, (160,))
classes = ["oak", "elm", "ash", "fir"]
train_loader = DataLoader(TensorDataset(pixels[:96], targets[:96]), batch_size=32, shuffle=True)
test_loader = DataLoader(TensorDataset(pixels[96:], targets[96:]), batch_size=32)
# %%
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 12, 3, padding=1)
        self.drop = nn.Dropout(0.2)
        self.fc1 = nn.Linear(12 * 16 * 16, 384)
        self.fc2 = nn.Linear(384, 4)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 4)
        return self.fc2(self.drop(F.relu(self.fc1(x.flatten(1)))))


net = Net().to(device)
net
# %%
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
history = []
# %%
net.train()
running = 0.0
for images, labels in train_loader:
    images, labels = images.to(device), labels.to(device)
    optimizer.zero_grad()
    outputs = net(images)
    loss = criterion(outputs, labels)
    loss.backward()
    optimizer.step()
    running += loss.item()
history.append(running / len(train_loader))
net.eval()
# %%
images, labels = next(iter(test_loader))
outputs = net(images.to(device))
_, predicted = torch.max(outputs, 1)
# %%
print("truth:", [classes[i] for i in labels[:6]])
print("guess:", [classes[i] for i in predicted[:6]])
# %%
net.train()
running = 0.0
for images, labels in train_loader:
    images, labels = images.to(device), labels.to(device)
    optimizer.zero_grad()
    outputs = net(images)
    loss = criterion(outputs, labels)
    loss.backward()
    optimizer.step()
    running += loss.item()
history.append(running / len(train_loader))
net.eval()
# %%
images, labels = next(iter(test_loader))
outputs = net(images.to(device))
_, predicted = torch.max(outputs, 1)
# %%
print("truth:", [classes[i] for i in labels[:6]])
print("guess:", [classes[i] for i in predicted[:6]])
# %%
correct = 0
with torch.no_grad():
    for xb, yb in test_loader:
        correct += (net(xb.to(device)).argmax(1).cpu() == yb).sum().item()
correct / len(test_loader.dataset)
# %%
plt.plot(history, marker="o")
plt.xlabel("epoch")
plt.show()
