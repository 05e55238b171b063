"""Expected values for `score`, `ablate`, `sweep` and `prune`, each from a whole run of its own."""

import checkpoints
import interventions as hooks
import torch
from fixtures import ROOT, logits_of, save
from generation import chat_ids, random_tokens
from transformers import AutoTokenizer

MODES = ["zero", "route-around", "swap", "mask"]
# What a sweep's swaps run instead.
REPLACEMENT = 6
SET = [(0, 1), (1, 2), (1, 3), (2, 0)]
PRUNED = [(0, 1), (0, 6), (1, 0), (1, 3), (2, 2), (2, 5)]
QUESTION = [{"role": "user", "content": "the sea"}]
ITEMS = [
    {"text": "the heron waits in the rain", "domain": "a"},
    # It crosses the edge of a cache block.
    {"input_ids": random_tokens(70), "domain": "b"},
    {"prompt": "the river runs to th", "continuation": "e sea and the hills", "domain": "a"},
    {"prompt": "a heron stands in", "choices": [" the night", " x", " the shallow water"], "answer": 2, "domain": "b"},
    {"messages": [*QUESTION, {"role": "assistant", "content": "returns"}], "domain": "a"},
    {"prompt": "the light", "choices": [" of the morning", " in"], "answer": 1},
    {"input_ids": [7, 9], "domain": "b"},
]


def sequences(item, tokenizer):
    """Each is its tokens, and the index of the first that is scored."""
    if "input_ids" in item:
        return [(item["input_ids"], 1)]
    if "text" in item:
        return [(tokenizer(item["text"])["input_ids"], 1)]
    if "messages" in item:
        before, tokens = chat_ids(tokenizer, QUESTION), chat_ids(tokenizer, item["messages"], open_answer=False)
        # The space that opens the answer joins its first word.
        return [(tokens, next(at for at, token in enumerate(tokens) if tokens[: at + 1] != before[: at + 1]))]
    endings = item.get("choices") or [item["continuation"]]
    encoded = [tokenizer(item["prompt"] + ending) for ending in endings]
    return [(joined["input_ids"], joined.char_to_token(len(item["prompt"]))) for joined in encoded]


def predictions(logits, tokens, first):
    logits, gold = logits[first - 1 : -1].double(), torch.tensor(tokens[first:])[:, None]
    return {
        "log_probabilities": logits.log_softmax(-1),
        "nll": -logits.log_softmax(-1).gather(1, gold)[:, 0],
        "margin": logits.gather(1, gold)[:, 0] - logits.scatter(1, gold, -torch.inf).amax(-1),
        "argmax": logits.argmax(-1),
    }


def ablated_logits(model, tokens, mode, cells, scope):
    if scope == "sequence":
        with hooks.ablate(model, mode, cells):
            return logits_of(model, tokens)
    rows = []
    for position in range(len(tokens)):
        with hooks.ablate(model, mode, cells, only_row=position):
            rows.append(logits_of(model, tokens[: position + 1])[-1])
    return torch.stack(rows)


def effect(model, corpus, mode, cells, scope="sequence"):
    """For each sequence, the sums of the change in NLL, the KL and the flips."""
    cells, sums = [(*cell, REPLACEMENT) for cell in cells] if mode == "swap" else cells, []
    for tokens, first in corpus:
        before = predictions(logits_of(model, tokens), tokens, first)
        after = predictions(ablated_logits(model, tokens, mode, cells, scope), tokens, first)
        kl = before["log_probabilities"].exp() * (before["log_probabilities"] - after["log_probabilities"])
        changes = [after["nll"] - before["nll"], kl, after["argmax"] != before["argmax"]]
        sums.append([round(change.sum().item(), 7) for change in changes])
    return sums


def proxies(model, corpus, layer, expert):
    """The expert is run by itself with a gate of 1. The last token predicts nothing, and is left out."""
    gates, norms = [], []
    for tokens, _ in corpus:
        seen = hooks.read_everything(model, tokens[:-1])
        for row, slot in (seen[f"layers.{layer}.experts"] == expert).nonzero().tolist():
            hidden = seen[f"layers.{layer}.moe_in"][row : row + 1]
            output = hooks.moe(model, layer).experts(hidden, torch.tensor([[expert]]), torch.ones(1, 1))
            gates.append(seen[f"layers.{layer}.weights"][row, slot].item())
            norms.append(output.norm().item())
    gates, norms = torch.tensor(gates), torch.tensor(norms)
    means = {"mean_gate": gates.mean(), "mean_norm": norms.mean(), "reap": (gates * norms).mean()}
    return {"routed": len(gates), **{name: mean.item() for name, mean in means.items()}}


def write_scores():
    tokenizer, model = AutoTokenizer.from_pretrained(ROOT / "models/tiny"), checkpoints.load(ROOT / "models/tiny")
    by_item = [sequences(item, tokenizer) for item in ITEMS]
    corpus = [choices[item.get("answer", 0)] for item, choices in zip(ITEMS, by_item, strict=True)]

    def scored(tokens, first):
        columns = predictions(logits_of(model, tokens), tokens, first)
        return {"input_ids": tokens, "first": first, **{k: columns[k].tolist() for k in ["nll", "margin", "argmax"]}}

    facts = {"items": ITEMS, "untouched": [[scored(*sequence) for sequence in choices] for choices in by_item]}
    with hooks.ablate(model, "mask", PRUNED):
        facts["masked"] = [[scored(*sequence) for sequence in choices] for choices in by_item]
    facts["pruned"] = {"cells": PRUNED, "sums": effect(model, corpus, "mask", PRUNED)}
    cells = [(layer, expert) for layer in range(3) for expert in range(7)]
    facts["proxies"] = {f"{layer}:{expert}": proxies(model, corpus, layer, expert) for layer, expert in cells}
    for mode in MODES:
        for scope in ["sequence", "token"]:
            swept = [cell for cell in cells if mode != "swap" or cell[1] != REPLACEMENT]
            facts[f"{mode} {scope}"] = {"{}:{}".format(*c): effect(model, corpus, mode, [c], scope) for c in swept}
            facts[f"{mode} {scope} set"] = {"cells": SET, "sums": effect(model, corpus, mode, SET, scope)}
    save("scores", facts)


def write_manifest():
    model, tokens = checkpoints.load(ROOT / "models/tiny"), random_tokens(6)
    entries = [
        (7, 1, 0, []),
        (3, 2, 1, [(1, 2, -1), (0, 1, -1)]),
        (2**40, 5, 2, [(0, 1, -1), *[(1, expert, -1) for expert in range(1, 7)]]),
        (0, 1, 3, [(0, 1, 4), (1, 2, 3), (1, 3, 5)]),
    ]
    lines, trace, tensors = [], [], {}
    for index, (item, n_prompt, mode, cells) in enumerate(entries):
        fields = [
            item,
            len(tokens),
            n_prompt,
            mode,
            len(cells),
            *[number for cell in cells for number in cell],
            *tokens,
        ]
        lines.append(" ".join(map(str, fields)))
        with hooks.ablate(model, MODES[max(mode - 1, 0)], [cell if mode == 3 else cell[:2] for cell in cells]):
            tensors[str(item)], routes = logits_of(model, tokens), hooks.read_routes(model, tokens)
        for layer, (experts, weights) in enumerate(routes):
            for row, slots in enumerate(zip(experts.tolist(), weights.tolist(), strict=True)):
                kept = [f"{expert}:{weight:.4f}" for expert, weight in zip(*slots, strict=True) if weight > 0]
                trace.append(" ".join([f"{index * len(routes) + layer} {row} {layer}", *kept]))
    assert any(len(line.split()) == 3 for line in trace), "no token loses all its experts"
    save("manifest", {"lines": lines, "trace": trace}, tensors)
