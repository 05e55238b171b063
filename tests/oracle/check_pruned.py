"""Fails unless transformers loads a checkpoint that `prune` wrote, and it acts as the masked original does.

python tests/oracle/check_pruned.py FOLDER
"""

import json
import sys
from pathlib import Path

import checkpoints
import torch
from ablation import ablate
from families import TOKENS
from fixtures import logits_of


def load(name_or_folder):
    model, report = checkpoints.load_with_report(name_or_folder)
    # transformers unpacks INT4 experts to bf16, whatever type it is asked for.
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    return model, report


def check(folder):
    pruning = json.loads((folder / "pruning.json").read_text())
    pruned, report = load(folder)
    original, original_report = load(pruning["model"]["name"].split("@")[0])
    # transformers reads no layers for multi-token prediction, so those that are kept are as unexpected as before.
    report["unexpected_keys"] -= original_report["unexpected_keys"]
    # A multimodal model is loaded whole, so this also fails if a tower's tensors were dropped.
    assert not any(report.values()), report
    logits = logits_of(pruned, TOKENS)
    assert not torch.allclose(logits, logits_of(original, TOKENS), atol=1e-2), "pruning changed nothing"
    with ablate(original, "mask", [(*cell, None) for cell in pruning["removed"]]):
        torch.testing.assert_close(logits, logits_of(original, TOKENS), atol=1e-3, rtol=0)
    print(f"{folder} is sound")


if __name__ == "__main__":
    with torch.no_grad():
        check(Path(sys.argv[1]))
