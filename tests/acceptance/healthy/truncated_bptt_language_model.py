# title = "A word-level GRU trained with truncated backpropagation through time"
# needs = []
# leaks = ["output-history"]
# %%
import torch
from torch import nn

torch.manual_seed(17)
# %%
corpus = torch.randint(10000, (600_000,))
stream = corpus.view(8, -1).t().contiguous()
bptt = 16
stream.shape
# %%
class WordModel(nn.Module):
    def __init__(self, vocab=10000, size=112):
        super().__init__()
        self.embed = nn.Embedding(vocab, size)
        self.gru = nn.GRU(size, size)
        self.decode = nn.Linear(size, vocab)
        self.decode.weight = self.embed.weight

    def forward(self, words, hidden=None):
        seq, hidden = self.gru(self.embed(words), hidden)
        return self.decode(seq), hidden
# %%
model = WordModel()
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.8)
criterion = nn.CrossEntropyLoss()
hidden, position = None, 0
# %%
model.train()
for _ in range(3):
    words = stream[position : position + bptt]
    following = stream[position + 1 : position + bptt + 1]
    if hidden is not None:
        hidden = hidden.detach()
    output, hidden = model(words, hidden)
    loss = criterion(output.flatten(0, 1), following.flatten())
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    position += bptt
scheduler.step()
print(position, loss.item())
# %%
@torch.no_grad()
def babble(first, length=8):
    model.eval()
    said, state = [first], None
    for _ in range(length):
        scores, state = model(torch.tensor([[said[-1]]]), state)
        said.append(torch.multinomial(scores[0, 0].softmax(0), 1).item())
    return said
# %%
babble(42)
# %%
model.train()
for _ in range(3):
    words = stream[position : position + bptt]
    following = stream[position + 1 : position + bptt + 1]
    if hidden is not None:
        hidden = hidden.detach()
    output, hidden = model(words, hidden)
    loss = criterion(output.flatten(0, 1), following.flatten())
    model.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    optimizer.step()
    position += bptt
scheduler.step()
print(position, loss.item())
# %%
babble(42)
# %%
output, _ = model(stream[-bptt - 1 : -1])
criterion(output.flatten(0, 1), stream[-bptt:].flatten())
