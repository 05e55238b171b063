"""Fails unless transformers loads a checkpoint that `prune` wrote, and it acts as the masked original does.

python tests/oracle/check_pruned.py FOLDER
"""

import json
import sys
from pathlib import Path

import checkpoints
import families
import interventions as hooks
import torch
from fixtures import logits_of
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    pruning, tokens = json.loads((folder / "pruning.json").read_text()), families.TOKENS
    name = pruning["model"]["name"].split("@")[0]
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    _, original_report = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    # transformers reads no layers for multi-token prediction, so those that are kept are as unexpected as before.
    report["unexpected_keys"] -= original_report["unexpected_keys"]
    assert not any(report.values()), report
    with torch.no_grad():
        pruned, original = logits_of(checkpoints.load(folder), tokens), checkpoints.load(name)
        assert not torch.allclose(pruned, logits_of(original, tokens), atol=1e-2), "pruning changed nothing"
        ablate = hooks.ablate if original.config.model_type == "granitemoe" else families.ablate
        with ablate(original, "mask", [(*cell, None) for cell in pruning["removed"]]):
            torch.testing.assert_close(pruned, logits_of(original, tokens), atol=1e-3, rtol=0)
    print(f"{folder} is sound")
