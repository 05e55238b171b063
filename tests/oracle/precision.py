"""How far transformers' own bf16 is from its f32."""

import json

import checkpoints
import interventions as hooks
import torch
from fixtures import ROOT, logits_of, save
from generation import GRANITE


def mean_kl(exact, rounded):
    exact, rounded = exact.double().log_softmax(-1), rounded.double().log_softmax(-1)
    return (exact.exp() * (exact - rounded)).sum(-1).mean().item()


def write_precision():
    facts = json.loads((ROOT / "expected/hooks.json").read_text())
    tokens, types = facts["input_ids"] + facts["generated_ids"][:-1], [torch.float32, torch.bfloat16]
    exact, rounded = (hooks.read_everything(checkpoints.load(ROOT / "models/tiny", dtype), tokens) for dtype in types)
    stages = [name for name in exact if name.split(".")[-1] in [*hooks.STAGES, "logits"]]
    errors = {name: ((rounded[name] - exact[name]).norm() / exact[name].norm()).item() for name in stages}

    passage = json.loads((ROOT / "expected/granite.json").read_text())["passage"]["input_ids"]
    kl = mean_kl(*(logits_of(checkpoints.load(GRANITE, dtype), passage[:-1]) for dtype in types))
    save("precision", {"tiny_errors": errors, "granite_kl": kl})
