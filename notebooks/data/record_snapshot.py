"""Records lesson 4's snapshot. Run it with `tests/cudasim/run python notebooks/data/record_snapshot.py`."""

import pickle
from pathlib import Path

import torch

MIB = 2**18  # float32 values

torch.cuda.memory._record_memory_history(context="state", stacks="python")
weights = torch.empty(200 * MIB, device="cuda")
activations = torch.empty(400 * MIB, device="cuda")
scores = [torch.empty(2 * MIB, device="cuda") for _ in range(50)]
scores = scores[::10]
del activations

snapshot = {"segments": torch.cuda.memory._snapshot()["segments"]}
for segment in snapshot["segments"]:
    for part in (segment, *segment["blocks"]):  # no folder of the recording machine
        part["frames"] = [each | {"filename": Path(each["filename"]).name} for each in part.get("frames", [])]
Path(__file__).with_name("recorded-on-cudasim.pickle").write_bytes(pickle.dumps(snapshot, protocol=4))
