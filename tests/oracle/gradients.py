"""Autograd's gradients at kengine's stages, and what they predict for the ablation of each expert."""

from contextlib import ExitStack

import ablation
import anatomy
import checkpoints
import random_models
import torch
from families import TOKENS
from fixtures import ROOT, logits_of, save
from measurement import MODES, predictions
from variants import VARIANTS

PROMPT_LENGTH = 3
REPLACEMENT = 0
MASKED = [(0, 1), (1, 3), (2, 5)]
# Renormalising moves the last bits even of the weights that an ablation leaves alone.
ROUNDING = 1e-6


def load(name):
    if name not in VARIANTS:
        return checkpoints.load(ROOT / "models" / name)
    return random_models.load(name)


def ablate(model, mode, cells):
    return ablation.ablate(model, mode, [(*cell, REPLACEMENT) for cell in cells])


def scored(model):
    # The last token is not fed, but `predictions` expects a row for it, which it drops.
    logits = logits_of(model, TOKENS[:-1])
    return predictions(torch.cat([logits, logits[-1:]]), TOKENS, PROMPT_LENGTH)


def differentiate(model, loss_of):
    """The gradient at each stage by name, and by layer what `estimates` needs: the input and the experts' gradient."""
    stages, sums, inputs = {}, {}, {}
    with torch.enable_grad(), ExitStack() as stack:
        bottom = anatomy.layers(model)[0]
        stack.enter_context(anatomy.keep_input(bottom, stages, "embed"))
        stack.enter_context(anatomy.keep_output(anatomy.mixer(bottom), stages, "layers.0.attn_out"))
        for layer, block in anatomy.moe_blocks(model).items():
            name = f"layers.{layer}.moe_out"
            if anatomy.is_gemma(block):
                stack.enter_context(anatomy.keep_input(block.router, inputs, layer))
                stack.enter_context(anatomy.keep_input(block.post_feedforward_layernorm, stages, name))
                stack.enter_context(anatomy.keep_output(block.experts, sums, layer))
            else:
                # What is added to the experts' sum, such as a shared expert, does not change the gradient.
                stack.enter_context(anatomy.keep_input(block, inputs, layer))
                stack.enter_context(anatomy.keep_output(block, stages, name))
                stack.enter_context(anatomy.keep_output(block, sums, layer))
        loss = loss_of(scored(model))
        gradients = [values.flatten(0, -2) for values in torch.autograd.grad(loss, [*stages.values(), *sums.values()])]
    at_sums = zip(sums, gradients[len(stages) :], strict=True)
    by_layer = {layer: (inputs[layer].detach(), gradient) for layer, gradient in at_sums}
    return dict(zip(stages, gradients[: len(stages)], strict=True)), by_layer


def forward(block, hidden):
    """Gemma has no module for its experts' branch, and the estimates stop before the norm at the end of it."""
    if not anatomy.is_gemma(block):
        return anatomy.first(block(hidden))
    _, weights, experts = block.router(hidden)
    return block.experts(block.pre_feedforward_layernorm_2(hidden), experts, weights)


def run_block(block, hidden):
    """Its output, and each token's weight for every expert, so that the order of the slots does not count."""
    routes = []
    with block.experts.register_forward_pre_hook(lambda _, arguments: routes.extend(arguments[1:])):
        output = forward(block, hidden).flatten(0, -2).double()
    experts, weights = routes
    return output, weights.new_zeros(len(output), anatomy.expert_count(block)).scatter_add(1, experts, weights)


def estimates(model, mode, by_layer, masked=()):
    """For each cell, the sums of g·d and of its square over the tokens, and how many of them it changes."""
    rows = []
    for layer, block in anatomy.moe_blocks(model).items():
        hidden, gradient = by_layer[layer]
        with ablate(model, "mask", masked):
            before, old = run_block(block, hidden)
        for expert in range(anatomy.expert_count(block)):
            if (layer, expert) in masked or (mode == "swap" and expert == REPLACEMENT):
                rows.append([0.0, 0.0, 0.0])
                continue
            with ablate(model, mode, [*masked, (layer, expert)]):
                after, new = run_block(block, hidden)
            products = (gradient * (after - before)).sum(1)
            # Granite's `zero` acts after the routing, so only the choice of the expert shows it.
            changed = ((new - old).abs() > ROUNDING * old).any(1) | (old[:, expert] > 0)
            rows.append([products.sum().item(), products.square().sum().item(), changed.sum().item()])
    return torch.tensor(rows)


def kl_estimates(model):
    untouched = scored(model)["log_probabilities"]
    with ablate(model, "mask", MASKED):
        _, by_layer = differentiate(
            model, lambda masked: (untouched.exp() * (untouched - masked["log_probabilities"])).sum()
        )
    return estimates(model, "mask", by_layer, MASKED)[:, :1]


def write_gradients():
    facts, tensors = {"prompt_length": PROMPT_LENGTH, "masked": MASKED, "models": {}}, {}
    for name in ["tiny", *VARIANTS]:
        model = load(name)
        blocks = anatomy.moe_blocks(model)
        modes = MODES if blocks else []
        facts["models"][name] = {
            "tokens": TOKENS,
            "expert_layers": list(blocks),
            "experts": max(map(anatomy.expert_count, blocks.values()), default=0),
            "modes": modes,
            "impossible_modes": [mode for mode in MODES if mode not in modes],
        }
        gradients, by_layer = differentiate(model, lambda columns: columns["nll"].sum())
        tensors |= {f"{name} {stage}": values.clone() for stage, values in gradients.items()}
        tensors |= {f"{name} {mode}": estimates(model, mode, by_layer) for mode in modes}
    tensors["tiny kl"] = kl_estimates(load("tiny"))
    assert all(values.isfinite().all() and values.any() for values in tensors.values())
    save("gradients", facts, tensors)
