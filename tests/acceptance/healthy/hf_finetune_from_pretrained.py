# title = "Fine-tune a small BERT that from_pretrained left in eval mode"
# needs = ["transformers"]
# %%
import shutil

import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel

torch.manual_seed(6)
# %%
# Stand in for a model hub with a local folder.
config = BertConfig(
    vocab_size=20000, hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=512
)
BertModel(config).save_pretrained("small-bert")
# %%
model = BertForSequenceClassification.from_pretrained("small-bert", num_labels=3)
model.training, model.num_parameters()
# %%
def make_batch(size=8, length=48):
    ids = torch.randint(5, 20000, (size, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids[:, 1] % 3}


batch = make_batch()
{key: value.shape for key, value in batch.items()}
# %%
outputs = model(**batch)
outputs.loss, outputs.logits.shape
# %%
model.config.id2label = {0: "negative", 1: "neutral", 2: "positive"}
[model.config.id2label[i] for i in outputs.logits.argmax(-1).tolist()]
# %%
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
# %%
# One step, spelled out, on the loss from above.
outputs.loss.backward()
optimizer.step()
optimizer.zero_grad()
# %%
# Dropout stays off, which keeps so short a run repeatable.
for step in range(3):
    outputs = model(**make_batch())
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, outputs.loss.item())
# %%
with torch.no_grad():
    probs = model(batch["input_ids"]).logits.softmax(-1)
probs[:2]
# %%
shutil.rmtree("small-bert", ignore_errors=True)
