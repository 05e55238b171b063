"""What transformers computes with the tiny checkpoint of each family, layout and format."""

from contextlib import ExitStack

import anatomy
import checkpoints
import random_models
import torch
from ablation import ablate
from fixtures import ROOT, greedy, logits_of, save
from measurement import MODES, predictions
from precision import mean_kl
from transformers import AutoTokenizer
from variants import FORMATS, VARIANTS

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Longer than every window, and than a block of the cache.
TOKENS = torch.randint(53, (90,), generator=torch.Generator().manual_seed(5)).tolist()
CELLS = [(1, 2, 0), (2, 0, 5), (2, 3, 5)]
# They cross four of the snapshots that kengine takes of a recurrent state.
LONG_TOKENS = torch.randint(53, (300,), generator=torch.Generator().manual_seed(6)).tolist()


def own_stages(model):
    """The stages of layer 1 at the first five positions. One that the family lacks is left out."""
    seen = {}
    with anatomy.keep_stages(anatomy.layers(model)[1], seen):
        logits_of(model, TOKENS[:5])
    if "shared_gate" in seen:
        seen["moe_shared"] = seen.pop("shared_gate").sigmoid() * seen["moe_shared"]
    if "routed" in seen:
        seen["moe_out"] = seen.pop("routed") + seen["moe_shared"]
    return {stage: values.flatten(0, -2).clone() for stage, values in seen.items()}


def nlls(model, tokens=TOKENS):
    return predictions(logits_of(model, tokens), tokens, 1)["nll"].float()


def traits(model):
    """What a test of every family would otherwise have to list by name."""
    blocks = list(anatomy.moe_blocks(model).values())
    router = anatomy.router(blocks[0]) if blocks else None
    groups = getattr(router, "num_group", None) or 1
    return {
        "recurrent": bool(anatomy.recurrent_mixers(model)),
        "reaches_others": groups > 1 or not anatomy.renormalises(router),
        "groups": groups,
        "experts": anatomy.expert_count(blocks[0]) if blocks else 0,
    }


def at_token_scope(model):
    """The KL of masking one expert of layer 1, token by token. An expert that no token chose would test nothing."""
    for expert in [2, 1, 0]:
        rows = []
        for position in range(len(TOKENS) - 1):
            with ablate(model, "mask", [(1, expert, 0)], only_row=position):
                rows.append(logits_of(model, TOKENS[: position + 1])[-1])
        kl = mean_kl(logits_of(model, TOKENS[:-1]), torch.stack(rows))
        if kl > 1e-4:
            return {"token_scope_kl": kl, "token_scope_expert": expert}
    raise AssertionError("no expert changes enough")


def write_families():
    facts, tensors = {"input_ids": TOKENS, "models": {}}, {}
    for name in VARIANTS:
        model = random_models.write(name, ROOT / "models" / name)
        generated, tensors[f"{name} decode"] = greedy(model, TOKENS, 4)
        facts["models"][name], tensors[name] = {"generated_ids": generated} | traits(model), nlls(model)
        tensors |= {f"{name} {stage}": values for stage, values in own_stages(model).items()}
        if name == "llama":
            continue
        for mode in MODES:
            with ablate(model, mode, CELLS):
                tensors[f"{name} {mode}"] = nlls(model)
            assert (tensors[f"{name} {mode}"] - tensors[name]).abs().max() > 0.01, f"{name} {mode} changes too little"
        facts["models"][name] |= at_token_scope(model)
    save("families", facts, tensors)


def assert_remembers(name, model):
    """An engine that lost the state at a snapshot would pass the tests if the state faded before the next one."""
    mixers, inputs = anatomy.recurrent_mixers(model), {}
    assert max(mixers) > max(cell[0] for cell in CELLS), f"no recurrent layer of {name} follows the ablated ones"
    with ExitStack() as stack:
        for layer, mixer in mixers.items():
            stack.enter_context(anatomy.keep_input(mixer, inputs, layer))
        logits_of(model, LONG_TOKENS[:150])
    for layer, mixer in mixers.items():
        # Both runs share their last 86 inputs, and the outputs are compared from the 64th of those on.
        whole, cut = mixer(inputs[layer])[:, 128:], mixer(inputs[layer][:, 64:])[:, 64:]
        assert (whole - cut).norm() > 0.02 * whole.norm(), f"layer {layer} of {name} forgets too soon"


def write_long():
    facts, tensors = {"input_ids": LONG_TOKENS, "models": {}}, {}
    for name in VARIANTS:
        model = random_models.load(name)
        if not anatomy.recurrent_mixers(model):
            continue
        assert_remembers(name, model)
        facts["models"][name], tensors[name] = traits(model), nlls(model, LONG_TOKENS)
        with ablate(model, "mask", CELLS):
            tensors[f"{name} mask"] = nlls(model, LONG_TOKENS)
    save("long", facts, tensors)


def write_formats():
    facts, tensors = {"input_ids": TOKENS, "models": {}}, {}
    for name, (format_name, _) in FORMATS.items():
        model = random_models.write(name, ROOT / "models" / name)
        generated, tensors[f"{name} decode"] = greedy(model, TOKENS, 4)
        facts["models"][name], tensors[name] = {"format": format_name, "generated_ids": generated}, nlls(model)
    save("formats", facts, tensors)


def write_smol():
    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), checkpoints.load(SMOL)
    passage, messages = (ROOT / "passage.txt").read_text().strip(), [{"role": "user", "content": "Name three rivers."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    facts = {"model": SMOL, "messages": messages, "input_ids": prompt, "generated_ids": greedy(model, prompt, 12)[0]}
    save("smol", facts, {"nll": nlls(model, tokenizer(passage)["input_ids"])})
