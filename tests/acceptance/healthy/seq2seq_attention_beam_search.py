# title = "Reverse sentences with attention, teacher forcing and beam search"
# needs = ["matplotlib"]
# %%
import random

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

torch.manual_seed(104)
random.seed(104)
PAD, START, VOCAB, HIDDEN = 0, 1, 3000, 160
# %%
sentences = [torch.randint(2, VOCAB, (random.randint(6, 14),)) for _ in range(160)]


def collate(batch):
    source = pad_sequence(batch, batch_first=True)
    target = pad_sequence([s.flip(0) for s in batch], batch_first=True)
    return source, target


loader = DataLoader(sentences, batch_size=32, shuffle=True, collate_fn=collate)
# %%
class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN, padding_idx=PAD)
        self.gru = nn.GRU(HIDDEN, HIDDEN, batch_first=True)

    def forward(self, source):
        lengths = (source != PAD).sum(1)
        packed = pack_padded_sequence(self.embed(source), lengths, batch_first=True, enforce_sorted=False)
        outputs, last = self.gru(packed)
        return pad_packed_sequence(outputs, batch_first=True)[0], last[0]
# %%
class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, HIDDEN, padding_idx=PAD)
        self.query = nn.Linear(HIDDEN, HIDDEN)
        self.score = nn.Linear(HIDDEN, 1, bias=False)
        self.cell = nn.GRUCell(2 * HIDDEN, HIDDEN)
        self.out = nn.Linear(HIDDEN, VOCAB)
        self.out.weight = self.embed.weight

    def forward(self, token, hidden, memory, mask):
        scores = self.score(torch.tanh(memory + self.query(hidden)[:, None])).squeeze(2)
        weights = scores.masked_fill(~mask, -1e9).softmax(1)
        context = (weights[..., None] * memory).sum(1)
        hidden = self.cell(torch.cat([self.embed(token), context], 1), hidden)
        return self.out(hidden) / HIDDEN**0.5, hidden, weights
# %%
encoder, decoder = Encoder(), Decoder()
optimizers = [torch.optim.Adam(part.parameters(), lr=2e-3) for part in (encoder, decoder)]
# %%
def decode(source, target, forcing):
    memory, hidden = encoder(source)
    token = torch.full((len(source),), START)
    all_logits, all_weights = [], []
    for position in range(target.shape[1]):
        logits, hidden, weights = decoder(token, hidden, memory, source != PAD)
        all_logits.append(logits)
        all_weights.append(weights)
        token = target[:, position] if random.random() < forcing else logits.argmax(1)
    return torch.stack(all_logits, 2), torch.stack(all_weights, 1)
# %%
source, target = next(iter(loader))
logits, attention = decode(source, target, forcing=1.0)
logits.shape, attention.shape
# %%
F.cross_entropy(logits, target, ignore_index=PAD).item()
# %%
forcing, losses = 1.0, []
# %%
for source, target in loader:
    logits, attention = decode(source, target, forcing)
    loss = F.cross_entropy(logits, target, ignore_index=PAD)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.item())
forcing *= 0.7
# %%
plt.hist([len(s) for s in sentences], bins=9)
plt.show()
# %%
for source, target in loader:
    logits, attention = decode(source, target, forcing)
    loss = F.cross_entropy(logits, target, ignore_index=PAD)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    losses.append(loss.item())
forcing *= 0.7
# %%
plt.matshow(attention[0].detach())
plt.show()
# %%
@torch.inference_mode()
def beam_search(sentence, width):
    memory, hidden = encoder(sentence[None])
    beams = [(0.0, [START], hidden)]
    for _ in sentence:
        grown = []
        for score, tokens, state in beams:
            logits, state, _ = decoder(torch.tensor(tokens[-1:]), state, memory, sentence[None] != PAD)
            best = logits[0].log_softmax(0).topk(width)
            for value, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                grown.append((score + value, [*tokens, index], state))
        beams = sorted(grown, key=lambda beam: -beam[0])[:width]
    return beams[0][1][1:]
# %%
encoder.eval()
decoder.eval()
{width: beam_search(sentences[0], width) for width in (1, 4)}
