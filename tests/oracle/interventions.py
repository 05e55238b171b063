"""Readings and edits at each of kengine's hooks, made with PyTorch hooks on transformers' own modules."""

from contextlib import ExitStack

import torch

LAYER_STAGES = ["attn_in", "attn_out", "resid_mid", "moe_in", "router", "moe_out", "resid_out"]
STAGES = ["embed", *LAYER_STAGES, "final_norm"]


def test_edit(values):
    """What the tests' probe does to a tensor."""
    return values * 0.5 + 0.01 * (torch.arange(values.shape[-1]) % 7)


def moe(model, layer):
    return model.model.layers[layer].block_sparse_moe


def weigh(logits, experts):
    return torch.softmax(logits.gather(1, experts), dim=-1)


def at_routing(model, layer, edit):
    """`edit(logits, weights, experts)` returns the new weights and experts."""
    return moe(model, layer).router.register_forward_hook(lambda _, __, out: (out[0], *edit(*out)))


def at_scores(model, layer, edit):
    def reroute(logits, _, experts):
        logits = edit(logits)
        experts = logits.topk(experts.shape[1]).indices
        return weigh(logits, experts), experts

    return at_routing(model, layer, reroute)


def at_contribution(model, layer, edit):
    """`edit(expert, rows, values)` returns the new weighted output for the rows that chose the expert."""

    def by_expert(module, arguments, _):
        hidden, experts, weights = arguments
        total = torch.zeros_like(hidden)
        for expert in experts.unique().tolist():
            rows = (experts == expert).any(dim=1).nonzero()[:, 0]
            total[rows] += edit(expert, rows, module.forward(hidden, experts, weights * (experts == expert))[rows])
        return total

    return moe(model, layer).experts.register_forward_hook(by_expert)


def at_stage(model, stage, layer, edit):
    def after(module):
        return module.register_forward_hook(lambda _, __, out: edit(out))

    def before(module):
        # In place, because the residual stream is this very tensor.
        return module.register_forward_pre_hook(lambda _, arguments: arguments[0].copy_(edit(arguments[0])))

    block = model.model.layers[layer]
    return {
        "embed": lambda: before(model.model.layers[0]),
        "attn_in": lambda: after(block.input_layernorm),
        "attn_out": lambda: block.self_attn.register_forward_hook(lambda _, __, out: (edit(out[0]), *out[1:])),
        "resid_mid": lambda: before(block.post_attention_layernorm),
        "moe_in": lambda: after(block.post_attention_layernorm),
        "router": lambda: at_scores(model, layer, edit),
        "moe_out": lambda: after(block.block_sparse_moe),
        "resid_out": lambda: after(block),
        "final_norm": lambda: after(model.model.norm),
    }[stage]()


def at_logits(model, edit):
    return model.register_forward_hook(lambda _, __, out: setattr(out, "logits", edit(out.logits)))


def ablate(model, mode, cells, only_row=None):
    """Each cell is (layer, expert) or (layer, expert, replacement)."""

    def applies(rows):
        return (rows == only_row if only_row is not None else rows >= 0)[:, None]

    def in_layer(layer):
        targets = {cell[1]: cell[-1] for cell in cells if cell[0] == layer}

        def is_cell(experts):
            return torch.isin(experts, torch.tensor(list(targets))) & applies(torch.arange(len(experts)))

        def zero(expert, rows, values):
            return values * ~applies(rows) if expert in targets else values

        def route_around(_, weights, experts):
            left = weights * ~is_cell(experts)
            return (left / left.sum(dim=1, keepdim=True)).nan_to_num(0.0), experts

        def swap(_, weights, experts):
            swapped = experts.clone().apply_(lambda expert: targets.get(expert, expert))
            return weights, torch.where(is_cell(experts), swapped, experts)

        def mask(logits):
            return logits.masked_fill(is_cell(torch.arange(logits.shape[1]).expand_as(logits)), -torch.inf)

        attach, edit = {
            "zero": (at_contribution, zero),
            "route-around": (at_routing, route_around),
            "swap": (at_routing, swap),
            "mask": (at_scores, mask),
        }[mode]
        return attach(model, layer, edit)

    stack = ExitStack()
    for layer in {cell[0] for cell in cells}:
        stack.enter_context(in_layer(layer))
    return stack


def read_everything(model, tokens):
    """Every stage, routing and contribution of one forward pass, by name."""
    seen = {}

    def keep(name, values):
        seen[name] = values.reshape(-1, values.shape[-1]).clone()
        return values

    def watch(layer):
        def routing(_, weights, experts):
            keep(f"layers.{layer}.experts", experts.float())
            return keep(f"layers.{layer}.weights", weights), experts

        def contribution(expert, _, values):
            return keep(f"layers.{layer}.contribution.{expert}", values)

        for stage in LAYER_STAGES:
            yield at_stage(model, stage, layer, lambda values, stage=stage: keep(f"layers.{layer}.{stage}", values))
        yield at_routing(model, layer, routing)
        yield at_contribution(model, layer, contribution)

    with ExitStack() as stack:
        for layer in range(model.config.num_hidden_layers):
            for hook in watch(layer):
                stack.enter_context(hook)
        for stage in ["embed", "final_norm"]:
            stack.enter_context(at_stage(model, stage, 0, lambda values, stage=stage: keep(stage, values)))
        keep("logits", model(torch.tensor([tokens])).logits)
    return seen


def read_routes(model, tokens):
    """Each layer's experts and weights as its experts receive them, so after any edit."""
    routes = []
    with ExitStack() as stack:
        for layer in range(model.config.num_hidden_layers):
            experts = moe(model, layer).experts
            stack.enter_context(experts.register_forward_pre_hook(lambda _, arguments: routes.append(arguments[1:])))
        model(torch.tensor([tokens]))
    return routes
