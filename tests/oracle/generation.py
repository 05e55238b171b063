"""Expected values for `kengine run`."""

from datetime import datetime
from unittest.mock import patch

import checkpoints
import interventions as hooks
import torch
from fixtures import ROOT, greedy, save
from transformers import AutoTokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
# The layer that the tests' probe edits.
LAYER = 1


def random_tokens(count):
    return torch.randint(2, checkpoints.VOCABULARY, (count,), generator=torch.Generator().manual_seed(count)).tolist()


def chat_ids(tokenizer, messages, open_answer=True, day=(2025, 1, 1)):
    with patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(*day)
        return tokenizer.apply_chat_template(messages, add_generation_prompt=open_answer, return_dict=True)["input_ids"]


def write_checkpoints():
    facts, tensors = {}, {}
    for name in checkpoints.VARIANTS:
        checkpoints.write(name, ROOT / "models" / name)
        # Decoding crosses the edge of a cache block at 320.
        prompt = random_tokens(314)
        generated, tensors[name] = greedy(checkpoints.load(ROOT / "models" / name), prompt, 10)
        facts[name] = {"input_ids": prompt, "generated_ids": generated}
    save("checkpoints", facts, tensors)


def write_hooks():
    model, prompt, steps = checkpoints.load(ROOT / "models/tiny"), random_tokens(5), 4
    edit = hooks.test_edit

    def shifted(experts):
        return (experts + 1) % model.config.num_local_experts

    def select(logits, _, experts):
        return hooks.weigh(logits, shifted(experts)), shifted(experts)

    def force(logits, _, experts):
        experts = logits.index_fill(1, torch.tensor([4]), torch.inf).topk(experts.shape[1]).indices
        return hooks.weigh(logits, experts), experts

    cases = {
        "edit-scores": lambda: hooks.at_scores(model, LAYER, edit),
        "edit-routing": lambda: hooks.at_routing(model, LAYER, lambda _, weights, ids: (weights / 2, shifted(ids))),
        "select": lambda: hooks.at_routing(model, LAYER, select),
        "force": lambda: hooks.at_routing(model, LAYER, force),
        "edit-contribution": lambda: hooks.at_contribution(model, LAYER, lambda _, __, values: edit(values)),
        "edit-logits": lambda: hooks.at_logits(model, edit),
    }
    for stage in hooks.STAGES:
        cases[f"edit-stage {stage}"] = lambda stage=stage: hooks.at_stage(model, stage, LAYER, edit)
    cells = [(0, 1), (1, 2), (1, 3)]
    for mode in ["zero", "route-around", "mask"]:
        cases[f"ablate {mode} 0:1,1:2,1:3"] = lambda mode=mode: hooks.ablate(model, mode, cells)
    cases["ablate swap 0:1:4,1:2:3,1:3:5"] = lambda: hooks.ablate(model, "swap", [(0, 1, 4), (1, 2, 3), (1, 3, 5)])
    # All but one expert, so that some tokens are left with none.
    cases["ablate route-around 1:0,1:1,1:2,1:3,1:4,1:5"] = lambda: hooks.ablate(
        model, "route-around", [(1, expert) for expert in range(6)]
    )

    generated, untouched = greedy(model, prompt, steps)
    tensors, edited = hooks.read_everything(model, prompt + generated[:-1]), {}
    for name, attach in cases.items():
        with attach():
            edited[name], tensors[name] = greedy(model, prompt, steps)
        assert (tensors[name] - untouched).abs().amax(dim=1).min() > 0.01, f"{name} changes too little to be tested"
    save("hooks", {"input_ids": prompt, "generated_ids": generated, "edited": edited}, tensors)


def write_text():
    tokenizer, model = AutoTokenizer.from_pretrained(ROOT / "models/tiny"), checkpoints.load(ROOT / "models/tiny")
    prompt = "the heron wäits 🐟"
    messages = [{"role": role, "content": " the rain "} for role in ["user", "assistant", "user"]]
    generated, _ = greedy(model, tokenizer(prompt)["input_ids"], 12)
    facts = {
        "prompt": prompt,
        "input_ids": tokenizer(prompt)["input_ids"],
        "generated_ids": generated,
        "text": tokenizer.decode(generated, skip_special_tokens=True),
        "chat_ids": chat_ids(tokenizer, [{"role": "user", "content": prompt}]),
        "messages": messages,
        "messages_ids_on_2031-02-03": chat_ids(tokenizer, messages, day=(2031, 2, 3)),
    }
    save("text", facts)


def write_granite():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE, revision=GRANITE_REVISION)
    model = checkpoints.load(GRANITE)
    passage = (ROOT / "passage.txt").read_text().strip()
    question = [{"role": "user", "content": "Name three rivers of Europe."}]
    items = {"passage": {"text": passage}, "chat": {"messages": question}, "code": {"text": "def fibonacci(n):\n"}}
    facts, tensors = {}, {}
    for name, item in items.items():
        prompt = tokenizer(item["text"])["input_ids"] if "text" in item else chat_ids(tokenizer, item["messages"])
        output = model.generate(
            torch.tensor([prompt]), max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        generated = output.sequences[0, len(prompt) :].tolist()
        best = torch.cat(output.logits).double().log_softmax(dim=-1).topk(50)
        tensors |= {f"{name}.ids": best.indices.float(), f"{name}.log_probabilities": best.values.float()}
        text = tokenizer.decode(generated, skip_special_tokens=True)
        facts[name] = {"item": item, "input_ids": prompt, "generated_ids": generated, "text": text}
    save("granite", facts, tensors)
