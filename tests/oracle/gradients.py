"""Autograd's gradients at kengine's stages, and what they predict for the ablation of each expert."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import checkpoints
import families
import interventions as hooks
import torch
from families import TOKENS
from fixtures import ROOT, logits_of, save
from measurement import MODES, predictions

PROMPT_LENGTH = 3
REPLACEMENT = 0
MASKED = [(0, 1), (1, 3), (2, 5)]
# Renormalising moves the last bits even of the weights that an ablation leaves alone.
ROUNDING = 1e-6


def load(name):
    if name not in families.VARIANTS:
        return checkpoints.load(ROOT / "models" / name)
    # Only the writer knows the values that quantised weights stand for, so it writes a copy that must match.
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / name
        families.write_checkpoint(name, folder)
        model = families.load_as_published(name, folder)
        copy, fixture = (place / "model.safetensors" for place in [folder, ROOT / "models" / name])
        assert copy.read_bytes() == fixture.read_bytes(), f"{name} is not what the part `families` writes"
    return model


def is_granite(model):
    return model.config.model_type == "granitemoe"


def moe_blocks(model):
    blocks = [layer.block_sparse_moe if is_granite(model) else layer.mlp for layer in model.model.layers]
    return {layer: block for layer, block in enumerate(blocks) if hasattr(block, "experts")}


def expert_count(block):
    return len((block.router if hasattr(block, "router") else block.gate).weight)


def ablate(model, mode, cells):
    return (hooks if is_granite(model) else families).ablate(model, mode, [(*cell, REPLACEMENT) for cell in cells])


def first(output):
    return output[0] if isinstance(output, tuple) else output


def scored(model):
    # The last token is not fed, but `predictions` expects a row for it, which it drops.
    logits = logits_of(model, TOKENS[:-1])
    return predictions(torch.cat([logits, logits[-1:]]), TOKENS, PROMPT_LENGTH)


def differentiate(model, loss_of):
    """The gradient at each stage by name, and each MoE block's input by layer."""
    stages, inputs = {}, {}

    def keep(layer):
        def hook(_, arguments, output):
            inputs[layer], stages[f"layers.{layer}.moe_out"] = arguments[0].detach(), first(output)

        return hook

    with torch.enable_grad(), ExitStack() as stack:
        bottom = model.model.layers[0]
        for handle in [
            bottom.register_forward_pre_hook(lambda _, arguments: stages.update(embed=arguments[0])),
            bottom.self_attn.register_forward_hook(lambda _, __, out: stages.update({"layers.0.attn_out": out[0]})),
            *[block.register_forward_hook(keep(layer)) for layer, block in moe_blocks(model).items()],
        ]:
            stack.enter_context(handle)
        gradients = torch.autograd.grad(loss_of(scored(model)), list(stages.values()))
    return {stage: values.flatten(0, -2) for stage, values in zip(stages, gradients, strict=True)}, inputs


def run_block(block, hidden):
    """Its output, and each token's weight for every expert, so that the order of the slots does not count."""
    routes = []
    with block.experts.register_forward_pre_hook(lambda _, arguments: routes.extend(arguments[1:])):
        output = first(block(hidden)).flatten(0, -2).double()
    experts, weights = routes
    return output, weights.new_zeros(len(output), expert_count(block)).scatter_add(1, experts, weights)


def estimates(model, mode, gradients, inputs, masked=()):
    """For each cell, the sums of g·d and of its square over the tokens, and how many of them it changes."""
    rows = []
    for layer, block in moe_blocks(model).items():
        with ablate(model, "mask", masked):
            before, old = run_block(block, inputs[layer])
        for expert in range(expert_count(block)):
            if (layer, expert) in masked or (mode == "swap" and expert == REPLACEMENT):
                rows.append([0.0, 0.0, 0.0])
                continue
            with ablate(model, mode, [*masked, (layer, expert)]):
                after, new = run_block(block, inputs[layer])
            products = (gradients[f"layers.{layer}.moe_out"] * (after - before)).sum(1)
            # Granite's `zero` acts after the routing, so only the choice of the expert shows it.
            changed = ((new - old).abs() > ROUNDING * old).any(1) | (old[:, expert] > 0)
            rows.append([products.sum().item(), products.square().sum().item(), changed.sum().item()])
    return torch.tensor(rows)


def kl_estimates(model):
    untouched = scored(model)["log_probabilities"]
    with ablate(model, "mask", MASKED):
        gradients, inputs = differentiate(
            model, lambda masked: (untouched.exp() * (untouched - masked["log_probabilities"])).sum()
        )
    return estimates(model, "mask", gradients, inputs, MASKED)[:, :1]


def write_gradients():
    facts, tensors = {"prompt_length": PROMPT_LENGTH, "masked": MASKED, "models": {}}, {}
    for name in ["tiny", *families.VARIANTS]:
        model = load(name)
        blocks = moe_blocks(model)
        modes = MODES if blocks else []
        facts["models"][name] = {
            "tokens": TOKENS,
            "expert_layers": list(blocks),
            "experts": max(map(expert_count, blocks.values()), default=0),
            "modes": modes,
            "impossible_modes": [mode for mode in MODES if mode not in modes],
        }
        gradients, inputs = differentiate(model, lambda columns: columns["nll"].sum())
        tensors |= {f"{name} {stage}": values.clone() for stage, values in gradients.items()}
        tensors |= {f"{name} {mode}": estimates(model, mode, gradients, inputs) for mode in modes}
    tensors["tiny kl"] = kl_estimates(load("tiny"))
    assert all(values.isfinite().all() and values.any() for values in tensors.values())
    save("gradients", facts, tensors)
