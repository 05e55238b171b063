"""PyTorch hooks that copy kengine's stages and routes out of a transformers model."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

_SOFTMAX_FIRST = {"mixtral", "olmoe", "qwen2_moe", "qwen3_moe"}
_GROUPED_SIGMOID = {"deepseek_v3", "glm4_moe", "glm_moe_dsa"}
FAMILIES = _SOFTMAX_FIRST | _GROUPED_SIGMOID | {"gpt_oss", "granitemoe", "kolibri1", "llama"}


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _part(module: Any, *names: str) -> Any:
    return next((part for name in names if (part := getattr(module, name, None)) is not None), None)


def block_of(layer: Any) -> Any:
    return _part(layer, "mlp", "block_sparse_moe")


def router_of(layer: Any) -> Any:
    return _part(block_of(layer), "gate", "router")


def _selection_scores(family: str, router: Any, logits: Tensor) -> Tensor:
    """What top-k compares, which no router returns."""
    if family in _SOFTMAX_FIRST:
        return logits.softmax(-1)
    if family == "kolibri1":
        return logits + router.e_score_correction_bias
    if family not in _GROUPED_SIGMOID:
        return logits
    groups = (logits.sigmoid() + router.e_score_correction_bias).unflatten(1, (router.num_group, -1))
    kept = groups.topk(2).values.sum(-1).topk(router.topk_group).indices
    rejected = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
    return groups.masked_fill(rejected[..., None], -torch.inf).flatten(1)


class Watch(ExitStack):
    """While it is open, it collects the rows of every forward by tensor name."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.rows: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._config = model.config
        layers = model.model.layers
        # Granite scales the embedding after the module.
        self._before(layers[0].input_layernorm, "embed")
        for index, layer in enumerate(layers):
            self._watch_layer(f"layers.{index}.", layer)
        self._after(model.model.norm, "final_norm")

    def keep(self, name: str, values: Tensor) -> None:
        self.rows[name].append(values.detach().reshape(-1, values.shape[-1]).to("cpu", copy=True))

    def _hook(self, module: Any, read: Callable[[Any], object]) -> None:
        def hook(_module: Any, _inputs: Any, output: Any) -> None:
            read(output)

        if module is not None:
            self.enter_context(module.register_forward_hook(hook))

    def _after(self, module: Any, name: str) -> None:
        self._hook(module, lambda output: self.keep(name, _first(output)))

    def _before(self, module: Any, name: str) -> None:
        self.enter_context(module.register_forward_pre_hook(lambda _, inputs: self.keep(name, inputs[0])))

    def _watch_layer(self, prefix: str, layer: Any) -> None:
        block, router = block_of(layer), router_of(layer)
        self._after(layer.input_layernorm, prefix + "attn_in")
        self._hook(_part(layer.self_attn, "indexer"), lambda picks: self._keep_picks(prefix, picks))
        self._after(layer.self_attn, prefix + "attn_out")
        self._after(_part(layer, "post_self_attn_layernorm"), prefix + "attn_post")
        self._before(layer.post_attention_layernorm, prefix + "resid_mid")
        self._after(layer.post_attention_layernorm, prefix + "moe_in")
        self._hook(router, lambda output: self._keep_routes(prefix, router, *output))
        self._after(_part(block, "shared_experts", "shared_expert"), prefix + "moe_shared")
        self._hook(_part(block, "shared_expert_gate"), lambda gate: self._weigh_shared(prefix, gate))
        self._after(block, prefix + "moe_out")
        self._after(_part(layer, "post_mlp_layernorm"), prefix + "moe_post")
        self._after(layer, prefix + "resid_out")

    def _keep_routes(self, prefix: str, router: Any, logits: Tensor, weights: Tensor, experts: Tensor) -> None:
        scores = _selection_scores(self._config.model_type, router, logits.float())
        best_first = scores.gather(1, experts).argsort(descending=True, stable=True)
        self.keep(prefix + "router", logits)
        self.keep(prefix + "scores", scores)
        self.keep(prefix + "experts", experts.gather(1, best_first))
        self.keep(prefix + "weights", weights.gather(1, best_first))

    def _weigh_shared(self, prefix: str, gate: Tensor) -> None:
        self.rows[prefix + "moe_shared"][-1] *= gate.sigmoid().cpu()

    def _keep_picks(self, prefix: str, picks: Tensor) -> None:
        """transformers fills a short row with positions that the token cannot see."""
        picks = picks.reshape(-1, picks.shape[-1]).cpu().long()
        fed = sum(len(rows) for rows in self.rows[prefix + "attn_picks"])
        unseen = (picks < 0) | (picks > fed + torch.arange(len(picks))[:, None])
        width = min(self._config.index_topk, self._config.max_position_embeddings)
        padding = (0, width - picks.shape[1])
        self.keep(prefix + "attn_picks", torch.nn.functional.pad(picks.masked_fill(unseen, -1), padding, value=-1))
