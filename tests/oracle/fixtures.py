"""Where fixtures go, and the plainest way to get numbers out of a model."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

ROOT = Path(__file__).parent.parent / "fixtures"


def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def greedy(model, prompt, count):
    """The new tokens and the logits that chose them. There is no cache: each step starts over."""
    tokens, rows = list(prompt), []
    for _ in range(count):
        rows.append(logits_of(model, tokens)[-1])
        tokens.append(rows[-1].argmax().item())
    return tokens[len(prompt) :], torch.stack(rows)


def save(name, facts, tensors=None):
    folder = ROOT / "expected"
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
    (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if tensors:
        save_file({key: value.contiguous() for key, value in tensors.items()}, folder / f"{name}.safetensors")
