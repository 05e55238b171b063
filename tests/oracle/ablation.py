"""The four modes of ablation for any family, as edits of what transformers' own router returns."""

import copy
from contextlib import ExitStack

import anatomy
import interventions
import torch


def without_by_bias(router, hidden, masked):
    bias = router.e_score_correction_bias
    router.e_score_correction_bias = bias.index_fill(0, masked, -torch.inf)
    _, weights, experts = router.forward(hidden)
    router.e_score_correction_bias = bias
    return weights, experts


def without_by_logit(router, hidden, masked):
    """Groups must keep their size, so one more input, always 1, takes the masked logits out of the softmax."""
    wider = copy.deepcopy(router)
    column = torch.zeros(len(router.weight), 1).index_fill(0, masked, -1e30)
    wider.weight.data, wider.hidden_dim = torch.cat([router.weight, column], 1), router.hidden_dim + 1
    return wider.forward(torch.nn.functional.pad(hidden, (0, 1), value=1.0))[1:]


def without_by_removal(router, hidden, masked):
    smaller = copy.deepcopy(router)
    # Gemma's `scale` is the one parameter that has no row for each expert.
    by_expert = [parameter for name, parameter in smaller.named_parameters() if name != "scale"]
    kept = torch.tensor([expert for expert in range(len(by_expert[0])) if expert not in masked])
    for parameter in by_expert:
        parameter.data = parameter.data[kept]
    _, weights, experts = smaller.forward(hidden)
    return weights, kept[experts]


def without(router, arguments, masked):
    """The router's own choice, from a checkpoint that lacks those experts."""
    if len(arguments) == 2:
        # MiniMax passes the bias to its router.
        return router.forward(arguments[0], arguments[1].index_fill(0, masked, -torch.inf))[1:]
    if hasattr(router, "e_score_correction_bias"):
        return without_by_bias(router, arguments[0], masked)
    if anatomy.is_deepseek_v2(router):
        return without_by_logit(router, arguments[0], masked)
    return without_by_removal(router, arguments[0], masked)


def route_around(router, weights, left, experts):
    """The surviving experts share the whole weight. Gemma's scale for each expert applies after that."""
    scales = router.per_expert_scale[experts] if hasattr(router, "per_expert_scale") else 1.0
    shares, left = weights / scales, left / scales
    return (left / left.sum(1, keepdim=True) * shares.sum(1, keepdim=True)).nan_to_num(0.0) * scales


def ablate(model, mode, cells, only_row=None):
    """Each cell is (layer, expert, replacement), and only `swap` reads the replacement."""
    if model.config.model_type == "granitemoe":
        return interventions.ablate(model, mode, cells, only_row)

    def in_layer(layer):
        swaps = {expert: replacement for own, expert, replacement in cells if own == layer}
        targets = torch.tensor(list(swaps))

        def edit(router, arguments, output):
            logits, weights, experts = output
            left = weights * ~torch.isin(experts, targets)
            if mode == "mask":
                edited = without(router, arguments, targets)
            elif mode == "swap":
                edited = weights, experts.clone().apply_(lambda expert: swaps.get(expert, expert))
            elif mode == "route-around" and anatomy.renormalises(router):
                edited = route_around(router, weights, left, experts), experts
            else:
                edited = left, experts
            rows = torch.arange(len(experts))[:, None]
            applies = rows >= 0 if only_row is None else rows == only_row
            return logits, *(
                torch.where(applies, new, old) for new, old in zip(edited, [weights, experts], strict=True)
            )

        return anatomy.router(anatomy.moe_blocks(model)[layer]).register_forward_hook(edit)

    stack = ExitStack()
    for layer in {cell[0] for cell in cells}:
        stack.enter_context(in_layer(layer))
    return stack
