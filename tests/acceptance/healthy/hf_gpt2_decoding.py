# title = "Logits, greedy decoding and a few training steps on a small GPT-2"
# needs = ["transformers"]
# %%
import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(7)
# %%
config = GPT2Config(vocab_size=12000, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
lm = GPT2LMHeadModel(config).eval()
lm.lm_head.weight is lm.transformer.wte.weight
# %%
prompt = torch.randint(1, 12000, (2, 48))
out = lm(prompt)
out.logits.shape
# %%
next_logits = out.logits[0, -1]
top = next_logits.softmax(-1).topk(5)
top.indices
# %%
for temperature in (0.5, 1.0, 2.0):
    print(temperature, (next_logits / temperature).softmax(-1).max().item())
# %%
tokens = prompt[:1, :16]
with torch.no_grad():
    for _ in range(6):
        step = lm(tokens)
        tokens = torch.cat([tokens, step.logits[:, -1:].argmax(-1)], dim=1)
tokens[0, 16:]
# %%
opt = torch.optim.AdamW(lm.parameters(), lr=3e-3)
# %%
lm.train()
for _ in range(3):
    out = lm(prompt, labels=prompt)
    opt.zero_grad()
    out.loss.backward()
    opt.step()
lm.eval()
print("perplexity", out.loss.exp().item())
# %%
tokens = prompt[:1, :16]
with torch.no_grad():
    for _ in range(6):
        step = lm(tokens)
        tokens = torch.cat([tokens, step.logits[:, -1:].argmax(-1)], dim=1)
tokens[0, 16:]
# %%
lm.generate(prompt[:1], max_new_tokens=4, do_sample=True, top_k=20, pad_token_id=0)[0, -4:]
